"""The GMM model of Kim & Xing's table 2: one Gaussian mixture over RGB colours for each label."""

from collections.abc import Mapping, Sequence

import numpy as np

from coseg.core.scene import Example, Scene
from coseg.errors import CosegError
from coseg.models.background_prior import compute_background_prior
from coseg.models.gaussians import (
    MAX_COLOUR_SAMPLES,
    UNIFORM_LOG_DENSITY,
    compute_log_likelihood,
    fit_gaussians,
)
from coseg.models.protocol import allocate_samples, average_over_bundles, build_training_label_map

PIXELS_PER_SEGMENT = 47  # a prime, so that the samples do not align in columns
NATS_PER_UNIT_VALUE = 4.0  # the margin in mean log-likelihood that means high confidence
BACKGROUND_SAMPLE_COUNT = 1000
BACKGROUND_COMPONENT_COUNT = 5


class ColourMixtureModel:
    """A `Model` with a mixture of `components` Gaussians for each label.

    `outliers` is the weight of a uniform component in each mixture. `own_backdrop` is the weight, in the
    background's mixture, of one that is fitted to the probable background of the image being valued.
    """

    def __init__(self, components: int = 10, outliers: float = 0.05, own_backdrop: float = 0.2) -> None:
        if components < 1:
            raise CosegError(f"model 'gmm': components must be at least 1, got {components}")
        if not 0 < outliers < 1:
            raise CosegError(f"model 'gmm': outliers must be above 0 and below 1, got {outliers}")
        if not 0 <= own_backdrop <= 1:
            raise CosegError(f"model 'gmm': own_backdrop must be from 0 to 1, got {own_backdrop}")
        self._component_count = components
        self._outlier_weight = outliers
        self._image_background_weight = own_backdrop

    def fit(self, examples: Sequence[Example], classes: int, rng: np.random.Generator) -> None:
        images = [example.scene.image for example in examples]
        label_maps = [build_training_label_map(example, example.scene.image.shape) for example in examples]
        areas = np.array([np.bincount(labels.ravel(), minlength=256) / labels.size for labels in label_maps])
        budgets = np.full(classes + 1, MAX_COLOUR_SAMPLES)
        sample_counts = allocate_samples(areas[:, : classes + 1], examples, budgets, rng)
        mixtures = []
        for class_index, counts in enumerate(sample_counts.T):
            samples = [
                rng.choice(images[image_index][label_maps[image_index] == class_index], counts[image_index])
                for image_index in np.flatnonzero(counts)
            ]
            colours = np.concatenate([np.zeros((0, 3)), *samples])
            mixtures.append(fit_gaussians(colours, self._component_count, rng))
        self.mixtures, self._has_examples = np.stack(mixtures), sample_counts.sum(0) > 0

    def value(self, scene: Scene, bundles: np.ndarray) -> np.ndarray:
        """Return (bundles, classes + 1): the colours' mean log-likelihood ratio to a uniform density."""
        colours = _sample_segment_colours(scene).reshape(-1, 3)
        ratios = np.stack([_compute_likelihood_ratios(mixture, colours) for mixture in self.mixtures], 1)
        ratios = ratios * self._has_examples
        background_ratios = _compute_likelihood_ratios(_fit_image_background(scene, colours), colours)
        ratios[:, 0] += self._image_background_weight * (background_ratios - ratios[:, 0])
        log_ratios = np.log(self._outlier_weight + (1 - self._outlier_weight) * ratios)
        segment_means = log_ratios.reshape(len(scene.segments), PIXELS_PER_SEGMENT, -1).mean(1)
        return average_over_bundles(segment_means / NATS_PER_UNIT_VALUE, scene.segments.areas, bundles)

    def save(self) -> Mapping[str, np.ndarray]:
        return {"mixtures": self.mixtures, "seen": self._has_examples}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.mixtures, self._has_examples = arrays["mixtures"], arrays["seen"]


def _compute_likelihood_ratios(mixture: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Return (n,): the density of `colours` (n, 3) under `mixture`, divided by the uniform density."""
    return np.exp(compute_log_likelihood(mixture, colours) - UNIFORM_LOG_DENSITY)


def _fit_image_background(scene: Scene, colours: np.ndarray) -> np.ndarray:
    """Fit a mixture to the `colours` (n × PIXELS_PER_SEGMENT, 3) of `scene` with a high background prior."""
    rng = np.random.default_rng(scene.seed)  # every call on one image must return the same values
    weights = np.repeat(compute_background_prior(scene.segments) ** 4, PIXELS_PER_SEGMENT)
    samples = rng.choice(colours, BACKGROUND_SAMPLE_COUNT, p=weights / weights.sum())
    return fit_gaussians(samples, BACKGROUND_COMPONENT_COUNT, rng)


def _sample_segment_colours(scene: Scene) -> np.ndarray:
    """Return (n, PIXELS_PER_SEGMENT, 3): the colours of evenly spaced pixels in each segment of `scene`."""
    segment_indices = scene.segments.index.ravel()
    pixel_counts = np.bincount(segment_indices)[:, None]
    starts = np.cumsum(pixel_counts)[:, None] - pixel_counts
    offsets = (2 * np.arange(PIXELS_PER_SEGMENT) + 1) * pixel_counts // (2 * PIXELS_PER_SEGMENT)
    return scene.image.reshape(-1, 3)[segment_indices.argsort(kind="stable")[starts + offsets]]
