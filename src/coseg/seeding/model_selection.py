"""Select K: test that modes are distinct classes of whole objects, not parts or viewpoints of one class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.seeding.salient_patches import SalientPatches

MIN_COMPONENT_PATCHES = 4
MIN_FOREGROUND_FRACTION = 0.1  # of its image's foreground, for a component to count as present
MIN_IMAGE_FRACTION = 0.05  # of the images must contain a class, and at least two
MIN_CONTACT_FRACTION = 0.1  # of a component's adjacent patches, for another class to touch it
# Two classes are dissimilar if the cosine between them, divided by that within them, is below this ratio.
# No change of viewpoint lowers it so far.
MAX_DISSIMILAR_COSINE_RATIO = 0.62
# Parts of one object nearly always touch, so a fraction of each class's components must be isolated.
MIN_ISOLATED_FRACTION = 0.45
MIN_ISOLATED_FRACTION_IF_DISSIMILAR = 0.15
# For similar classes, the cosine distance between them divided by that within them. Classes that co-occur
# need less, since they have the same lighting and viewpoint.
MIN_DISTANCE_RATIO = 1.8
MIN_DISTANCE_RATIO_IF_COOCCURRING = 1.3
FOUR_NEIGHBOURHOOD = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


@dataclass(frozen=True)
class _ClassComponents:
    """The n connected components of one class, over all images."""

    image_indices: np.ndarray  # (n,)
    foreground_fractions: np.ndarray  # (n,): the area, relative to the image's whole foreground
    sizes: np.ndarray  # (n,): the square root of the area in patches
    directions: np.ndarray  # (n, d): the unit mean direction
    contact_fractions: np.ndarray  # (n, K + 1): the fraction of the adjacent patches that each label has

    @property
    def containing_images(self) -> set[int]:
        """The indices of the images in which the class is present."""
        return set(self.image_indices[self.foreground_fractions > MIN_FOREGROUND_FRACTION].tolist())

    def compute_similarity(self, other: _ClassComponents) -> float:
        """Return the weighted mean cosine between these components and `other`'s in different images."""
        in_different_images = self.image_indices[:, None] != other.image_indices
        weights = np.outer(self.foreground_fractions, other.foreground_fractions) * in_different_images
        return max(1e-6, np.average(self.directions @ other.directions.T, weights=weights))

    def compute_isolated_fraction(self, class_index: int) -> float:
        """Return the size-weighted fraction of the components that do not touch `class_index`."""
        return np.average(self.contact_fractions[:, class_index] < MIN_CONTACT_FRACTION, weights=self.sizes)


def are_distinct_classes(selections: Sequence[SalientPatches], class_count: int) -> bool:
    """Test that the classes 1..`class_count`, the values of `selections`, recur and differ pairwise."""
    min_image_count = max(2, MIN_IMAGE_FRACTION * len(selections))
    components_by_class = {}
    for class_index in range(1, class_count + 1):
        components = _find_class_components(selections, class_index, class_count)
        if components is None or len(components.containing_images) < min_image_count:
            return False
        components_by_class[class_index] = components
    return all(_is_distinct_pair(components_by_class, *pair) for pair in combinations(components_by_class, 2))


def _find_class_components(
    selections: Sequence[SalientPatches], class_index: int, class_count: int
) -> _ClassComponents | None:
    """Describe the components of `class_index` in `selections`, or return None if none is large enough."""
    records = []
    for image_index, selection in enumerate(selections):
        label_map = selection.value_map
        class_mask = (label_map == class_index).view(np.uint8)
        component_count, component_map = cv2.connectedComponents(class_mask, connectivity=4)
        for mask in component_map == np.arange(1, component_count)[:, None, None]:
            if (area := mask.sum()) < MIN_COMPONENT_PATCHES:
                continue
            adjacent_labels = label_map[(cv2.dilate(mask.view(np.uint8), FOUR_NEIGHBOURHOOD) > 0) & ~mask]
            contact_counts = np.bincount(adjacent_labels, minlength=class_count + 1)
            contact_fractions = contact_counts / max(1, len(adjacent_labels))
            direction = image_ops.l2_normalise(selection.directions[mask[label_map > 0]].mean(0))
            foreground_fraction = area / len(selection.directions)
            records.append((image_index, foreground_fraction, area**0.5, direction, contact_fractions))
    return _ClassComponents(*map(np.array, zip(*records, strict=True))) if records else None


def _is_distinct_pair(
    components_by_class: Mapping[int, _ClassComponents], first_index: int, second_index: int
) -> bool:
    """Test whether the classes `first_index` and `second_index` are separate in space and in appearance."""
    first, second = components_by_class[first_index], components_by_class[second_index]
    within_cosine = (first.compute_similarity(first) * second.compute_similarity(second)) ** 0.5
    between_cosine = first.compute_similarity(second)
    isolated_fraction = min(
        first.compute_isolated_fraction(second_index), second.compute_isolated_fraction(first_index)
    )
    if between_cosine < MAX_DISSIMILAR_COSINE_RATIO * within_cosine:
        return isolated_fraction >= MIN_ISOLATED_FRACTION_IF_DISSIMILAR
    first_images, second_images = first.containing_images, second.containing_images
    cooccur = 2 * len(first_images & second_images) > min(len(first_images), len(second_images))
    min_ratio = MIN_DISTANCE_RATIO_IF_COOCCURRING if cooccur else MIN_DISTANCE_RATIO
    return isolated_fraction >= MIN_ISOLATED_FRACTION and 1 - between_cosine > min_ratio * (1 - within_cosine)
