"""The foreground model protocol (Kim & Xing, section 2.1), and helpers for its implementations."""

from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from coseg.core import image_ops
from coseg.core.scene import Example, Scene
from coseg.core.structures import UNKNOWN

ANNOTATED_SAMPLE_FRACTION = 0.5  # of a label's samples, if it occurs in annotated and unannotated images


@runtime_checkable
class Model(Protocol):
    """A model of the background and all K foregrounds. The config's `options` go to the constructor."""

    def fit(self, examples: Sequence[Example], classes: int, rng: np.random.Generator) -> None:
        """Fit labels 0..`classes` to `examples`, drawing only from `rng`. A label may have no example."""

    def value(self, scene: Scene, bundles: np.ndarray) -> np.ndarray:
        """Return (bundles, classes + 1): each label's value of each bundle of `scene`, per unit of area.

        `bundles` is (bundles, segments) bool. Values are finite, and a margin of about 1 means high
        confidence. Several threads may call this method concurrently.
        """

    def save(self) -> Mapping[str, np.ndarray]:
        """Return all fitted parameters as named numeric arrays."""

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restore the fitted parameters from the `arrays` that `save` returned."""


@runtime_checkable
class DenseModel(Protocol):
    """A model that also scores on a grid, which gives the graph cut finer input than per-segment values."""

    def score_map(self, scene: Scene) -> np.ndarray:
        """Return (classes + 1, rows, columns) scores that cover `scene`, in the units of `Model.value`."""


def average_over_bundles(segment_values: np.ndarray, areas: np.ndarray, bundles: np.ndarray) -> np.ndarray:
    """Average `segment_values` (n, d) over each of `bundles` (bundles, n), weighted by `areas` (n,)."""
    weights = bundles * areas
    return weights @ segment_values / weights.sum(1, keepdims=True)


def build_training_label_map(example: Example, shape: image_ops.Shape) -> np.ndarray:
    """Resize `example.labels` to `shape`, and override it wherever the example's annotation is known."""
    label_map = image_ops.resize_label_map(example.labels, shape)
    if example.scene.annotation is None:
        return label_map
    annotated = image_ops.resize_label_map(example.scene.annotation.mask, shape)
    return np.where(annotated == UNKNOWN, label_map, annotated)


def allocate_samples(
    areas: np.ndarray, examples: Sequence[Example], budgets: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Randomly divide each label's sample `budgets` (labels,) among `examples`, to bound the fitting time.

    `areas` (examples, labels) is each label's area in each image. Returns counts of the same shape.
    """
    is_annotated = np.array([example.given for example in examples])
    weights = np.sqrt(areas, dtype=np.float64)  # sublinear, so that a close-up does not dominate
    subsets = ((is_annotated, ANNOTATED_SAMPLE_FRACTION), (~is_annotated, 1 - ANNOTATED_SAMPLE_FRACTION))
    for subset, fraction in subsets:
        weights[subset] *= fraction / np.maximum(weights[subset].sum(0), 1e-12)
    counts = np.zeros(areas.shape, int)
    for class_index in np.flatnonzero(weights.any(0)):
        probabilities = weights[:, class_index] / weights[:, class_index].sum()
        counts[:, class_index] = rng.multinomial(budgets[class_index], probabilities)
    return counts
