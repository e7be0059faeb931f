"""Confidence and instances for a semantic mask, without a fitted detector, and COCO's RLE of a mask.

The instances are the mask's connected components. Their scores and the RLE both come from vertical runs.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from coseg.core import image_ops, masks
from coseg.core.instances import Instances, Segmentation
from coseg.core.masks import CroppedMask
from coseg.core.scene import MaskEstimate
from coseg.core.structures import BACKGROUND, ClassId

MIN_COMPONENT_AREA = 0.25  # patches
MAX_FRAGMENT_AREA_RATIO = 0.25  # to a component within one patch of it, for a fragment to be merged into that

LOGIT_SCALE = 4.0  # converts a score margin to log odds
CONFIDENCE_EXPONENT = 0.5  # puts good masks near the top of the range, and preserves their order


def estimate_confidence(estimate: MaskEstimate, saliency: np.ndarray | None) -> tuple[float, np.ndarray]:
    """Return the image's confidence, and the probability of `estimate.mask` on the scores' grid; all 0..1.

    Confidence grows with the product of the mask's soft IoU with the models' scores, the score margin of its
    labels and, if `saliency` is known, its mean saliency. It only ranks images, and is not calibrated.
    """
    scores = estimate.scores
    ranked = np.sort(scores, axis=0)
    margins = scores - np.where(scores == ranked[-1], ranked[-2], ranked[-1])
    margins /= max(1.0, float(np.quantile(ranked[-1] - ranked[-2], 0.9)))  # models differ in their units
    probabilities = (1 + np.tanh(LOGIT_SCALE * margins / 2)) / 2
    fractions = image_ops.compute_label_fractions(estimate.mask, len(scores), scores.shape[1:])
    probability_map = (probabilities * fractions).sum(0)
    class_fractions, class_probabilities = fractions[1:], probabilities[1:]
    if not class_fractions.any():
        return float(probabilities[BACKGROUND].min()) ** CONFIDENCE_EXPONENT, probability_map
    intersection = (class_fractions * class_probabilities).sum()
    soft_iou = intersection / (class_fractions.sum() + class_probabilities.sum() - intersection)
    factors = [soft_iou, np.average(margins[1:], weights=class_fractions)]
    if saliency is not None:
        saliency_map = image_ops.resize_array(saliency, probability_map.shape)
        factors.append(np.average(saliency_map, weights=class_fractions.sum(0)))
    return float(np.clip(factors, 0.01, 1).prod() ** (CONFIDENCE_EXPONENT / len(factors))), probability_map


def split_into_components(
    label_map: np.ndarray, probability_map: np.ndarray, confidence: float, merge_fragments: bool = False
) -> Segmentation:
    """Make each component of `label_map` an instance, scored by its mean of the coarse `probability_map`.

    `merge_fragments` removes the smallest components, and merges fragments into their neighbours.
    """
    components = list(masks.find_class_components(label_map))
    if merge_fragments:
        patch_stride = (label_map.size / probability_map.size) ** 0.5
        components = _merge_fragments(components, label_map.shape, patch_stride)
    instances = Instances[ClassId](
        label_map.shape,
        [mask for _, mask in components],
        categories=[class_id for class_id, _ in components],
        scores=[_average_over_mask(mask, label_map.shape, probability_map) for _, mask in components],
    )
    return Segmentation(instances.to_label_map() if merge_fragments else label_map, instances, confidence)


def _merge_fragments(
    components: Sequence[tuple[int, CroppedMask]], image_shape: image_ops.Shape, patch_stride: float
) -> list[tuple[int, CroppedMask]]:
    groups: list[tuple[int, list[CroppedMask]]] = []  # the largest member comes first
    for class_id, component in sorted(components, key=lambda pair: -pair[1].area):
        if component.area < MIN_COMPONENT_AREA * patch_stride**2:
            break
        search_box = masks.pad_box(component.box_xyxy, round(patch_stride), image_shape)
        for group_class_id, members in groups:
            is_fragment = (
                group_class_id == class_id and component.area < MAX_FRAGMENT_AREA_RATIO * members[0].area
            )
            if is_fragment and members[0].crop_to_box(search_box).any():
                members.append(component)
                break
        else:
            groups.append((class_id, [component]))
    return [(class_id, masks.merge_masks(members)) for class_id, members in groups]


def _average_over_mask(mask: CroppedMask, image_shape: image_ops.Shape, coarse_map: np.ndarray) -> float:
    """Return the mean under `mask` of a `coarse_map` that spans an image of `image_shape`."""
    columns, starts, stops = _find_vertical_runs(mask.pixels)
    rows = np.arange(mask.top, mask.top + len(mask.pixels))
    prefix_sums = np.zeros((len(rows) + 1, coarse_map.shape[1]))
    row_values = coarse_map[rows * coarse_map.shape[0] // image_shape[0]]
    np.cumsum(row_values, axis=0, dtype=float, out=prefix_sums[1:])
    cells = (columns + mask.left) * coarse_map.shape[1] // image_shape[1]
    return float((prefix_sums[stops, cells] - prefix_sums[starts, cells]).sum() / (stops - starts).sum())


def encode_rle(mask: CroppedMask, height: int, width: int) -> str:
    """Return COCO's compressed RLE of `mask` in a `height` × `width` image, in time linear in its box."""
    columns, starts, stops = _find_vertical_runs(mask.pixels)
    offsets = (columns + mask.left) * height + mask.top
    changes, repeats = np.unique(np.concatenate([offsets + starts, offsets + stops]), return_counts=True)
    # A run that ends one column and a run that starts the next are the same run to COCO.
    counts = np.trim_zeros(np.diff(changes[repeats == 1], prepend=0, append=height * width), "b")
    encoded = coco_mask.frPyObjects({"size": [height, width], "counts": counts.tolist()}, height, width)
    return encoded["counts"].decode()


def _find_vertical_runs(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each run's column, first row and end row (exclusive), in column-major order."""
    padded = cv2.transpose(
        cv2.copyMakeBorder(pixels.view(np.uint8), 1, 1, 0, 0, cv2.BORDER_CONSTANT, value=0)
    )
    columns, rows = np.divmod(np.flatnonzero(padded[:, 1:] != padded[:, :-1]), len(pixels) + 1)
    return columns[::2], rows[::2], rows[1::2]
