"""Boxes, and masks cropped to their boxes so that the cost of an instance does not grow with its image."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.core.structures import BACKGROUND, UNKNOWN, BoxXYWH, BoxXYXY, Point


@dataclass(frozen=True, eq=False)
class CroppedMask:
    """A binary mask whose top left pixel lies at (`left`, `top`) in its image."""

    left: int
    top: int
    pixels: np.ndarray  # (height, width) bool

    @classmethod
    def from_box(cls, box: BoxXYXY) -> CroppedMask:
        """Return a read-only mask that fills `box` and takes no memory."""
        return cls(box[0], box[1], np.broadcast_to(True, (box[3] - box[1], box[2] - box[0])))

    @cached_property
    def box_xyxy(self) -> BoxXYXY:
        return self.left, self.top, self.left + self.pixels.shape[1], self.top + self.pixels.shape[0]

    @property
    def box_xywh(self) -> BoxXYWH:
        return self.left, self.top, self.pixels.shape[1], self.pixels.shape[0]

    @cached_property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    @property
    def roi(self) -> tuple[slice, slice]:
        """The index of its box in an image."""
        return box_to_slices(self.box_xyxy)

    def contains_point(self, point: Point) -> bool:
        return bool(self.crop_to_box(point_to_box(point))[0, 0])

    def crop_to_box(self, box: BoxXYXY) -> np.ndarray:
        """Return the pixels inside `box`, as a bool array of that size."""
        crop = np.zeros((box[3] - box[1], box[2] - box[0]), bool)
        if intersection := intersect_boxes(self.box_xyxy, box):
            crop[box_to_slices(intersection, box)] = self.pixels[box_to_slices(intersection, self.box_xyxy)]
        return crop

    def translate(self, x_offset: int, y_offset: int) -> CroppedMask:
        return CroppedMask(self.left + x_offset, self.top + y_offset, self.pixels)


def box_to_slices(box: BoxXYXY, origin: BoxXYXY = (0, 0, 0, 0)) -> tuple[slice, slice]:
    """Return the index of `box` in an array whose first pixel is the top left corner of `origin`."""
    return slice(box[1] - origin[1], box[3] - origin[1]), slice(box[0] - origin[0], box[2] - origin[0])


def point_to_box(point: Point) -> BoxXYXY:
    return point[0], point[1], point[0] + 1, point[1] + 1


def get_box_centre(box: BoxXYXY) -> Point:
    return (box[0] + box[2]) // 2, (box[1] + box[3]) // 2


def intersect_boxes(first: BoxXYXY, second: BoxXYXY) -> BoxXYXY | None:
    left, top = max(first[0], second[0]), max(first[1], second[1])
    right, bottom = min(first[2], second[2]), min(first[3], second[3])
    return (left, top, right, bottom) if left < right and top < bottom else None


def merge_boxes(boxes: Iterable[BoxXYXY]) -> BoxXYXY:
    """Return the smallest box that encloses all `boxes`."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def box_area(box: BoxXYXY | None) -> int:
    return (box[2] - box[0]) * (box[3] - box[1]) if box else 0


def box_iou(first: BoxXYXY, second: BoxXYXY) -> float:
    intersection_area = box_area(intersect_boxes(first, second))
    return intersection_area / (box_area(first) + box_area(second) - intersection_area)


def pad_box(box: BoxXYXY, margin: int, image_shape: image_ops.Shape) -> BoxXYXY:
    """Add `margin` pixels to each side of `box`, and clip it to `image_shape`."""
    left, top, right, bottom = box
    return (
        max(left - margin, 0),
        max(top - margin, 0),
        min(right + margin, image_shape[1]),
        min(bottom + margin, image_shape[0]),
    )


def scale_box(box: BoxXYXY, source_shape: image_ops.Shape, target_shape: image_ops.Shape) -> BoxXYXY:
    """Map `box` from `source_shape` into `target_shape`. The result covers at least one pixel."""
    height, width = target_shape[:2]
    x_scale, y_scale = width / source_shape[1], height / source_shape[0]
    left = min(max(round(box[0] * x_scale), 0), width - 1)
    top = min(max(round(box[1] * y_scale), 0), height - 1)
    right = min(max(round(box[2] * x_scale), left + 1), width)
    return left, top, right, min(max(round(box[3] * y_scale), top + 1), height)


def crop_mask(left: int, top: int, pixels: np.ndarray) -> CroppedMask | None:
    """Crop the bool `pixels`, which start at (`left`, `top`), to their box. Return None if none is set."""
    x, y, width, height = cv2.boundingRect(pixels.astype(np.uint8))
    return CroppedMask(left + x, top + y, pixels[y : y + height, x : x + width].copy()) if width else None


def rescale_mask(
    mask: CroppedMask, source_shape: image_ops.Shape, target_shape: image_ops.Shape
) -> CroppedMask:
    """Map `mask` from `source_shape` into `target_shape` with a smooth contour. The result is never empty."""
    if source_shape[:2] == target_shape[:2]:
        return mask
    padded_box = pad_box(mask.box_xyxy, 1, source_shape)
    left, top, right, bottom = scale_box(padded_box, source_shape, target_shape)
    coverage = image_ops.resize_array(
        mask.crop_to_box(padded_box) * np.uint8(255), (bottom - top, right - left)
    )
    scaled_mask = crop_mask(left, top, coverage >= min(128, coverage.max()))
    assert scaled_mask is not None
    return scaled_mask


def merge_masks(masks: Sequence[CroppedMask]) -> CroppedMask:
    box = merge_boxes(mask.box_xyxy for mask in masks)
    union = np.zeros((box[3] - box[1], box[2] - box[0]), bool)
    for mask in masks:
        union[box_to_slices(mask.box_xyxy, box)] |= mask.pixels
    return CroppedMask(*box[:2], union)


def subtract_masks(mask: CroppedMask, other_mask: CroppedMask) -> CroppedMask | None:
    return crop_mask(mask.left, mask.top, mask.pixels & ~other_mask.crop_to_box(mask.box_xyxy))


def compute_distance_transform(pixels: np.ndarray) -> np.ndarray:
    """Return each pixel's distance to the nearest unset pixel of `pixels`, or to beyond their border."""
    return cv2.distanceTransform(np.pad(pixels, 1).astype(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]


def split_instance_map(instance_map: np.ndarray) -> Iterator[CroppedMask]:
    """Yield a mask for each positive value of the (height, width) integer `instance_map`."""
    from scipy.ndimage import find_objects  # slow to load

    for value, roi in enumerate(find_objects(instance_map), 1):
        if roi is not None:
            yield CroppedMask(roi[1].start, roi[0].start, instance_map[roi] == value)


def find_components(pixels: np.ndarray) -> Iterator[CroppedMask]:
    """Yield the 8-connected components of the binary `pixels`."""
    _, component_map, stats, _ = cv2.connectedComponentsWithStats(pixels.astype(np.uint8))
    for index, (left, top, width, height, _) in enumerate(stats[1:].tolist(), 1):
        yield CroppedMask(left, top, component_map[top : top + height, left : left + width] == index)


def split_by_class(label_map: np.ndarray) -> Iterator[tuple[int, CroppedMask]]:
    """Yield each class of `label_map` with the mask of all its pixels."""
    for label in sorted(set(image_ops.find_present_labels(label_map).tolist()) - {BACKGROUND, UNKNOWN}):
        if class_mask := crop_mask(0, 0, label_map == label):
            yield label, class_mask


def find_class_components(label_map: np.ndarray) -> Iterator[tuple[int, CroppedMask]]:
    """Yield the class and the mask of each connected component of `label_map`."""
    for label, class_mask in split_by_class(label_map):
        for component in find_components(class_mask.pixels):
            yield label, component.translate(class_mask.left, class_mask.top)


def remove_small_components(mask: CroppedMask, min_area_fraction: float) -> CroppedMask:
    """Remove the components of `mask` that are smaller than `min_area_fraction` of the largest."""
    label_count, component_map, stats, _ = cv2.connectedComponentsWithStats(mask.pixels.astype(np.uint8))
    if label_count <= 2:
        return mask
    areas = stats[1:, cv2.CC_STAT_AREA]
    is_large = np.append(False, areas >= min_area_fraction * areas.max())
    return crop_mask(mask.left, mask.top, is_large.take(component_map.astype(int))) or mask


def find_overlaps(masks: Sequence[CroppedMask]) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs (m, 2) of overlapping `masks`, each once, and their intersection areas (m,)."""
    boxes_xyxy = np.array([mask.box_xyxy for mask in masks], int).reshape(-1, 4)
    order = np.argsort(boxes_xyxy[:, 0], kind="stable")
    sweep_ends = np.searchsorted(boxes_xyxy[order, 0], boxes_xyxy[order, 2])
    rows = []
    for position, first_index in enumerate(order.tolist()):
        first, candidates = masks[first_index], order[position + 1 : sweep_ends[position]]
        is_near = (boxes_xyxy[candidates, 1] < first.box_xyxy[3]) & (boxes_xyxy[candidates, 3] > first.top)
        for second_index in candidates[is_near].tolist():
            second = masks[second_index]
            box = intersect_boxes(first.box_xyxy, second.box_xyxy)
            assert box is not None
            if area := np.count_nonzero(
                first.pixels[box_to_slices(box, first.box_xyxy)]
                & second.pixels[box_to_slices(box, second.box_xyxy)]
            ):
                rows.append((first_index, second_index, area))
    table = np.array(rows, int).reshape(-1, 3)
    return table[:, :2], table[:, 2]


def find_overlap_ious(masks: Sequence[CroppedMask]) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs (m, 2) of overlapping `masks`, each once, and their IoUs (m,)."""
    pairs, intersection_areas = find_overlaps(masks)
    areas = np.array([mask.area for mask in masks], int)
    return pairs, intersection_areas / (areas[pairs].sum(1) - intersection_areas)


def compute_mask_ious(
    masks: Sequence[CroppedMask], other_masks: Sequence[CroppedMask]
) -> Iterator[tuple[int, int, float]]:
    """Yield the index in `masks`, the index in `other_masks` and the IoU of each overlapping pair."""
    pairs, ious = find_overlap_ious([*masks, *other_masks])
    for (first, second), iou in zip(np.sort(pairs).tolist(), ious, strict=True):
        if first < len(masks) <= second:
            yield first, second - len(masks), iou


def compute_cell_fractions(
    mask: CroppedMask, image_shape: image_ops.Shape, grid_shape: image_ops.Shape, margin: int = 0
) -> tuple[tuple[slice, slice], np.ndarray]:
    """Return the cells of a grid over the image that `mask` touches, plus `margin`, and how much it covers.

    The pixels of `mask` may also be weights.
    """
    slices, assignments = [], []
    for axis, start in enumerate((mask.top, mask.left)):
        cell_count, length = grid_shape[axis], image_shape[axis]
        cells = (2 * np.arange(start, start + mask.pixels.shape[axis]) + 1) * cell_count // (2 * length)
        first, last = max(0, cells[0] - margin), min(cell_count, cells[-1] + margin + 1)
        slices.append(slice(first, last))
        assignments.append((np.arange(first, last)[:, None] == cells) * np.float32(cell_count / length))
    return (slices[0], slices[1]), np.minimum(assignments[0] @ mask.pixels @ assignments[1].T, 1)


def pack_masks(masks: Sequence[CroppedMask], prefix: str = "") -> dict[str, np.ndarray]:
    """Serialise `masks` as two arrays, whose names start with `prefix`."""
    bits = [np.packbits(mask.pixels) for mask in masks]
    return {
        f"{prefix}boxes": np.array([mask.box_xyxy for mask in masks], np.int32).reshape(-1, 4),
        f"{prefix}bits": np.concatenate([np.zeros(0, np.uint8), *bits]),
    }


def unpack_masks(arrays: Mapping[str, np.ndarray], prefix: str = "") -> list[CroppedMask]:
    """Invert `pack_masks`."""
    masks, bits, offset = [], arrays[f"{prefix}bits"], 0
    for left, top, right, bottom in arrays[f"{prefix}boxes"].tolist():
        pixel_count = (right - left) * (bottom - top)
        byte_count = (pixel_count + 7) // 8
        pixels = np.unpackbits(bits[offset : offset + byte_count], count=pixel_count).view(bool)
        masks.append(CroppedMask(left, top, pixels.reshape(bottom - top, -1)))
        offset += byte_count
    return masks
