"""Align instance masks with the image's edges, make them disjoint, and upsample them."""

from collections.abc import Sequence

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import (
    CroppedMask,
    box_to_slices,
    crop_mask,
    pad_box,
    remove_small_components,
    rescale_mask,
    scale_box,
)
from coseg.objects.inputs import LazyImage
from coseg.refinement.colour_models import compute_colour_costs
from coseg.refinement.graph_cut import Smoothness, compute_pairwise_costs, cut_labels
from coseg.refinement.upsampling import upsample_label_map

BAND_WIDTH = 6  # pixels that a boundary may move
MAX_COARSE_BAND_WIDTH = 14
COARSE_BAND_FRACTION = 0.12  # of an instance's side
CUT_WEIGHTS = (6.0, 5.0)  # of the old boundary, and of the image's edges
COARSE_CUT_WEIGHTS = (8.0, 20.0)
FULL_SMOOTHNESS_SIDE = 48  # pixels; a smaller instance gets less smoothness, or the cut would round it off
MIN_COMPONENT_AREA_FRACTION = 0.05  # of an instance's largest component
MAX_HOLE_AREA_FRACTION = 0.002  # of an instance's area, for a hole to be filled
MIN_VISIBLE_FRACTION = 0.5  # of a mask; with less left, it is a fragment of the others
MAX_INTERPOLATION_SCALE = 1.25  # beyond it, upsampling is guided by the full-resolution image


def refine_boundary(mask: CroppedMask, canvas: np.ndarray, is_coarse: bool = False) -> CroppedMask:
    """Move the boundary of `mask` onto the nearest edges of `canvas`, and fill its smallest holes.

    A mask that `is_coarse`, having only patch resolution, moves further and uses a colour model too.
    """
    band_width = BAND_WIDTH
    if is_coarse:
        band_width = int(np.clip(COARSE_BAND_FRACTION * mask.area**0.5, BAND_WIDTH, MAX_COARSE_BAND_WIDTH))
    prior_weight, edge_weight = COARSE_CUT_WEIGHTS if is_coarse else CUT_WEIGHTS
    padded_box = pad_box(mask.box_xyxy, (1 + is_coarse) * band_width, canvas.shape)
    initial, crop = mask.crop_to_box(padded_box).view(np.uint8), canvas[box_to_slices(padded_box)]
    inner_distances = cv2.distanceTransform(initial, cv2.DIST_L2, 3)
    distances = inner_distances - cv2.distanceTransform(1 - initial, cv2.DIST_L2, 3)
    costs = np.stack([np.zeros_like(distances), -prior_weight * np.clip(distances / band_width, -1, 1)])
    if is_coarse:
        costs += compute_colour_costs(crop, initial, [0, 1])
    smoothness = Smoothness(edge_weight * min(1.0, mask.area**0.5 / FULL_SMOOTHNESS_SIDE))
    refined = cut_labels(
        costs, compute_pairwise_costs(crop, smoothness), initial, np.abs(distances) < band_width
    )
    _, hole_map, stats, _ = cv2.connectedComponentsWithStats(1 - refined, connectivity=4)
    filled = (refined > 0) | (stats[:, cv2.CC_STAT_AREA] < MAX_HOLE_AREA_FRACTION * mask.area)[hole_map]
    return crop_mask(*padded_box[:2], filled) or mask


def resolve_overlaps(masks: Sequence[CroppedMask], is_occupied: np.ndarray) -> dict[int, CroppedMask]:
    """Return, by index, what the earlier `masks` leave of each. Their pixels are set in `is_occupied`."""
    visible_masks = {}
    for index, mask in enumerate(masks):
        visible = crop_mask(mask.left, mask.top, mask.pixels & ~is_occupied[mask.roi])
        if visible and visible.area >= MIN_VISIBLE_FRACTION * mask.area:
            visible_masks[index] = visible = remove_small_components(visible, MIN_COMPONENT_AREA_FRACTION)
            is_occupied[visible.roi] |= visible.pixels
    return visible_masks


def measure_margin(mask: CroppedMask, outer_mask: CroppedMask) -> float:
    """Return the mean distance in pixels by which `outer_mask` extends beyond `mask`, from their areas."""
    contours, _ = cv2.findContours(mask.pixels.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return (outer_mask.area - mask.area) / max(1.0, sum(cv2.arcLength(contour, True) for contour in contours))


def add_margin(mask: CroppedMask, margin: float, is_occupied: np.ndarray) -> CroppedMask:
    """Extend `mask` by `margin` pixels, except onto `is_occupied`, in which the new pixels are then set."""
    box = pad_box(mask.box_xyxy, int(margin) + 2, is_occupied.shape)
    pixels, roi = mask.crop_to_box(box), box_to_slices(box)
    distances = cv2.distanceTransform((~pixels).view(np.uint8), cv2.DIST_L2, 5)
    pixels |= (distances <= margin + 0.5) & ~is_occupied[roi]
    is_occupied[roi] |= pixels
    return crop_mask(*box[:2], pixels) or mask


def upsample_instances[Category: int](
    instances: Instances[Category], image: LazyImage, is_occupied: np.ndarray | None = None
) -> Instances[Category]:
    """Return `instances` at the resolution of `image`, disjoint, without those that are mostly occluded."""
    masks = [upsample_instance_mask(mask, instances.image_shape, image) for mask in instances.masks]
    visible_masks = resolve_overlaps(
        masks, np.zeros(image.shape, bool) if is_occupied is None else is_occupied
    )
    return instances[list(visible_masks)].replace_masks(visible_masks.values(), image.shape)


def upsample_instance_mask(mask: CroppedMask, canvas_shape: image_ops.Shape, image: LazyImage) -> CroppedMask:
    """Map `mask` from `canvas_shape` to the resolution of `image`."""
    if image.shape[0] > MAX_INTERPOLATION_SCALE * canvas_shape[0]:
        padded_box = pad_box(mask.box_xyxy, BAND_WIDTH, canvas_shape)
        box = scale_box(padded_box, canvas_shape, image.shape)
        pixels = (
            upsample_label_map(mask.crop_to_box(padded_box).view(np.uint8), image.pixels[box_to_slices(box)])
            > 0
        )
        if upsampled := crop_mask(*box[:2], pixels):
            return upsampled
    return rescale_mask(mask, canvas_shape, image.shape)
