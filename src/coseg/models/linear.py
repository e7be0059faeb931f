"""The default foreground model: ridge regression on the backbone's patch features."""

from collections.abc import Mapping, Sequence

import numpy as np

from coseg.core.scene import Example, Scene
from coseg.core.structures import BACKGROUND, UNKNOWN, Annotation
from coseg.models.protocol import average_over_bundles
from coseg.models.ridge import PatchTable, apply_coefficients, build_patch_features, fit_label_scores

ANNOTATED_IMAGE_WEIGHT = 6.0  # relative to a pseudo-labelled image
SUPERVISED_SCORE_SCALE = 4.0  # scores fitted to boxes or masks have more weight against the colour terms
# Added to the background's score, since the token of a patch next to an object partly resembles the object.
# A model learns much of that from annotated masks, but not from saliency, boxes or scribbles.
BACKGROUND_BIAS = 0.2
BACKGROUND_BIAS_WITH_MASKS = 0.1


class LinearModel:
    """A `Model` and `DenseModel` that regresses the labels' area fractions on patch features.

    `penalty` is the ridge penalty. `balance`, from 0 to 1, is how far small classes are upweighted.
    """

    def __init__(self, penalty: float = 0.5, balance: float = 0.6) -> None:
        self._penalty, self._balance = float(penalty), float(balance)

    def fit(self, examples: Sequence[Example], classes: int, rng: np.random.Generator) -> None:
        patches = PatchTable([example.scene for example in examples])
        current_maps = [example.scene.apply_annotation(example.labels) for example in examples]
        seed_maps = [example.labels if example.seed is None else example.seed for example in examples]
        # The seeds remain half of the target: pure self-training erodes small objects in every round.
        targets = (
            patches.compute_fractions(current_maps, classes + 1)
            + patches.compute_fractions(seed_maps, classes + 1)
        ) / 2
        is_annotated = np.array([example.given for example in examples])
        weights = np.where(is_annotated, ANNOTATED_IMAGE_WEIGHT, 1.0)[patches.image_indices]
        coefficients = fit_label_scores(patches.features, targets, weights, self._balance, self._penalty)
        # Corrections only add examples. If they changed the bias or scale, every other mask would change.
        annotations = [
            example.scene.annotation
            for example in examples
            if example.scene.annotation and not example.corrected
        ]
        bias = BACKGROUND_BIAS_WITH_MASKS if _are_dense_masks(annotations) else BACKGROUND_BIAS
        coefficients[-1, BACKGROUND] += bias
        # Points and scribbles do not show an object's extent, so with those the colour terms keep priority.
        has_extent = any(
            len(annotation.boxes) or _are_dense_masks([annotation]) for annotation in annotations
        )
        self._coefficients = coefficients * np.float32(SUPERVISED_SCORE_SCALE if has_extent else 1.0)

    def score_map(self, scene: Scene) -> np.ndarray:
        cache_key = (self, "score_map")
        if cache_key not in scene.memo:
            scores = apply_coefficients(build_patch_features(scene), self._coefficients)
            scene.memo[cache_key] = scores.T.reshape(-1, *scene.features["saliency"].shape)
        return scene.memo[cache_key]

    def value(self, scene: Scene, bundles: np.ndarray) -> np.ndarray:
        cache_key = (self, "segment_values")
        if cache_key not in scene.memo:
            scene.memo[cache_key] = scene.segments.average(np.moveaxis(self.score_map(scene), 0, -1))
        return average_over_bundles(scene.memo[cache_key], scene.segments.areas, bundles)

    def save(self) -> Mapping[str, np.ndarray]:
        return {"coefficients": self._coefficients}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._coefficients = arrays["coefficients"]


def _are_dense_masks(annotations: Sequence[Annotation]) -> bool:
    """Test whether `annotations` have no boxes, and label more than half of their pixels on average."""
    if not annotations or any(len(annotation.boxes) for annotation in annotations):
        return False
    return bool(np.mean([np.mean(annotation.mask != UNKNOWN) for annotation in annotations]) > 0.5)
