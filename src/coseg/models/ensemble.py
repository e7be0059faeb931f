"""The weighted ensemble of foreground models: v = α·v₁ + (1 − α)·v₂ in Kim & Xing, section 2.1."""

import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from coseg.core import image_ops, settings
from coseg.core.scene import Example, Scene
from coseg.errors import CosegError
from coseg.models.background_prior import BackgroundPriorModel
from coseg.models.gmm import ColourMixtureModel
from coseg.models.linear import LinearModel
from coseg.models.plugins import import_plugin_class
from coseg.models.protocol import DenseModel, Model

MAX_SCORE_MAP_SIDE = 96  # the long side of a score map that is rasterised from per-segment values


class ModelEnsemble:
    """The weighted sum of the models that `choices` name. `plugins` is the result of `locate_plugins`."""

    def __init__(
        self, choices: Sequence[settings.ModelChoice], plugins: Sequence[Mapping[str, str]] = ()
    ) -> None:
        sys.path += [plugin["folder"] for plugin in plugins if plugin["folder"] not in sys.path]
        weights = [choice.get("weight", 1.0) for choice in choices]
        self._members = [
            (weight, _build_model(choice))
            for weight, choice in zip(weights, choices, strict=True)
            if weight > 0
        ]
        if not self._members:
            raise CosegError(f"auction.models needs a model whose weight is above 0, got weights {weights}")

    def fit(self, examples: Sequence[Example], class_count: int, random_seed: int) -> None:
        """Fit labels 0..`class_count` to `examples`. Each model gets a generator from `random_seed`."""
        for _, model in self._members:
            model.fit(examples, class_count, np.random.default_rng(random_seed))

    def compute_values(self, scene: Scene, bundles: np.ndarray) -> np.ndarray:
        """Return (bundles, K + 1) float32: the weighted sum of the models' values of `bundles` in `scene`."""
        values = np.sum([weight * model.value(scene, bundles) for weight, model in self._members], axis=0)
        if values.ndim != 2 or len(values) != len(bundles) or not np.isfinite(values).all():
            raise ValueError(
                "a model's value() must return finite numbers, shaped (bundles, classes + 1); for "
                f"{len(bundles)} bundles, got shape {values.shape} with {np.sum(~np.isfinite(values))} "
                "non-finite values"
            )
        return values.astype(np.float32)

    def compute_score_map(self, scene: Scene, segment_values: np.ndarray) -> np.ndarray:
        """Return (K + 1, rows, columns) scores that cover `scene`.

        They are the weighted sum of the models' score maps if every model has one, and otherwise the
        rasterised `segment_values` (n, K + 1).
        """
        score_maps = [
            weight * model.score_map(scene)
            for weight, model in self._members
            if isinstance(model, DenseModel)
        ]
        if len(score_maps) == len(self._members):
            grid_shape = score_maps[0].shape[1:]
            return np.sum([image_ops.resize_planes(scores, grid_shape) for scores in score_maps], axis=0)
        segment_map = scene.segments.index
        map_shape = image_ops.shrink_shape(segment_map.shape, MAX_SCORE_MAP_SIDE)
        return segment_values.T[:, image_ops.resize_label_map(segment_map, map_shape)]

    def save(self) -> Iterator[tuple[str, Mapping[str, np.ndarray]]]:
        """Yield each model's archive entry name and arrays, copied so that a later fit cannot alter them."""
        for index, (_, model) in enumerate(self._members):
            yield f"model{index}", {name: np.array(array) for name, array in model.save().items()}

    def load(self, entries: Mapping[str, Mapping[str, np.ndarray]]) -> None:
        """Restore the models from the `entries` that `save` yielded."""
        for index, (_, model) in enumerate(self._members):
            model.load(dict(entries.get(f"model{index}", {})))


def _build_model(choice: settings.ModelChoice) -> Model:
    model_class = _resolve_model_class(choice["use"])
    # Checked before instantiation, since an untrusted saved model can name any class.
    if not issubclass(model_class, Model):
        raise CosegError(f"model '{choice['use']}' needs the methods fit, value, save and load")
    options = choice.get("options", {})
    try:
        return model_class(**options)
    except TypeError as error:
        raise CosegError(f"model '{choice['use']}' does not take its options {options}: {error}") from None


def _resolve_model_class(model_name: str) -> type:
    if model_name == "spm":
        from coseg.models.spm import PyramidModel  # numba is slow to load

        return PyramidModel
    built_in_classes: dict[str, type[Model]] = {
        "linear": LinearModel,
        "gmm": ColourMixtureModel,
        "backdrop": BackgroundPriorModel,
    }
    return built_in_classes.get(model_name) or import_plugin_class(model_name)
