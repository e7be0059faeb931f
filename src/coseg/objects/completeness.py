"""Find labels that mark only some of their image's objects, by the look-alikes in their background."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from coseg.core.image_ops import l2_normalise
from coseg.core.masks import CroppedMask, compute_cell_fractions
from coseg.models.ridge import scale_colours
from coseg.objects.stage_results import DenseTargets

COLOUR_SCALE = 2.0
MIN_RELATIVE_COSINE = 0.8  # of the median cosine of an instance's own patches, for a patch to look like it
# Ratios of the look-alikes' area to the labelled area. Complete labels of 20 sets had a mean of up to 1.1.
MIN_PARTIAL_RATIO = 2.0
MIN_SPARSE_PARTIAL_RATIO = 0.75  # where no image has more than MAX_SPARSE_COUNT instances of a class
MAX_SPARSE_COUNT = 3
MIN_DOUBTFUL_RATIO = 0.5
MAX_NAMED_IMAGES = 3


@dataclass(frozen=True)
class Completeness:
    partial_keys: tuple[str, ...] = ()  # the images whose labels evidently leave objects out
    doubtful_keys: tuple[str, ...] = ()  # those whose labels may do so

    def format_warnings(self, get_image_name: Callable[[str], str]) -> list[str]:
        def list_names(keys: tuple[str, ...]) -> str:
            names, remaining_count = sorted(map(get_image_name, keys)), len(keys) - MAX_NAMED_IMAGES
            return ", ".join(names[:MAX_NAMED_IMAGES]) + (
                f" and {remaining_count} more" * (remaining_count > 0)
            )

        warnings = []
        if self.partial_keys:
            warnings.append(
                f"The labels of {list_names(self.partial_keys)} leave out many objects like those that they "
                "mark, so they were taken as examples. If they are complete, give "
                "--set objects.partial_labels=false."
            )
        if self.doubtful_keys:
            warnings.append(
                f"The labels of {list_names(self.doubtful_keys)} were taken as complete, but may leave "
                "objects out. If they do, give them as --examples; if not, "
                "--set objects.partial_labels=false turns this warning off."
            )
        return warnings


def check_completeness(images: Mapping[str, DenseTargets]) -> Completeness:
    """Judge the labels of `images` together, since a user labels in one way, and then each by itself."""
    images = {key: image for key, image in images.items() if image.instances}
    if not images:
        return Completeness()
    centre = np.mean([l2_normalise(image.patches.tokens).mean((0, 1)) for image in images.values()], 0)
    areas = np.array([measure_look_alikes(image, centre) for image in images.values()])
    ratios = areas[:, 0] / np.maximum(areas[:, 1], 1)
    keys = np.array(list(images))
    is_sparse = all(
        np.bincount(image.instances.categories).max() <= MAX_SPARSE_COUNT for image in images.values()
    )
    if np.median(ratios) >= (MIN_SPARSE_PARTIAL_RATIO if is_sparse else MIN_PARTIAL_RATIO):
        return Completeness(partial_keys=tuple(keys.tolist()))
    is_partial = ratios >= 2 * MIN_PARTIAL_RATIO
    min_ratio = MIN_DOUBTFUL_RATIO if ratios.mean() >= MIN_DOUBTFUL_RATIO else MIN_PARTIAL_RATIO
    return Completeness(
        tuple(keys[is_partial].tolist()), tuple(keys[~is_partial & (ratios >= min_ratio)].tolist())
    )


def measure_look_alikes(image: DenseTargets, centre: np.ndarray) -> tuple[int, int]:
    """Count the patches that look like one of the instances: in the background, and in the instances."""
    patches, canvas_shape = image.patches, image.instances.image_shape
    tokens = l2_normalise(l2_normalise(patches.tokens) - centre)
    features = l2_normalise(np.concatenate([tokens, COLOUR_SCALE * scale_colours(patches.colours)], -1))
    is_alike, is_near, is_inside = np.zeros((3, *patches.grid_shape), bool)
    for mask, box in zip(image.instances.masks, image.boxes_xyxy.tolist(), strict=True):
        roi, fractions = compute_cell_fractions(mask, canvas_shape, patches.grid_shape)
        cosines = features @ l2_normalise(np.tensordot(fractions, features[roi], 2))
        is_own = fractions >= fractions.max() / 2
        is_alike |= cosines > MIN_RELATIVE_COSINE * np.median(cosines[roi][is_own])
        is_inside[roi] |= is_own
        is_near[compute_cell_fractions(CroppedMask.from_box(box), canvas_shape, patches.grid_shape, 1)[0]] = (
            True
        )
    return int(np.sum(is_alike & ~is_near & (image.weights > 0.5))), int(np.sum(is_alike & is_inside))
