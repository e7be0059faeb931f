"""Masks for a user's clicks, boxes and strokes. All coordinates are pixels of the full-resolution image."""

from collections.abc import Sequence

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import (
    CroppedMask,
    box_area,
    box_to_slices,
    compute_distance_transform,
    crop_mask,
    find_components,
    pad_box,
    point_to_box,
    rescale_mask,
    scale_box,
    subtract_masks,
)
from coseg.core.scene import Scene
from coseg.core.structures import BoxXYXY, ClassIndex, Point
from coseg.features.backbones.protocols import Networks
from coseg.objects.box_to_mask import estimate_masks
from coseg.objects.inputs import LazyImage, compute_canvas_shape, compute_grid_shape
from coseg.objects.mask_refinement import refine_boundary, upsample_instance_mask
from coseg.objects.tiled_predictor import TiledPredictor
from coseg.refinement.point_prompts import grow_region

SIZE_PENALTY = 0.15  # the predicted IoU that a mask loses for being e times too large or too small
MAX_OBJECT_AREA_FRACTION = 0.7  # of the image; a larger mask is the last choice
SLIVER_KERNEL = np.ones((3, 3), np.uint8)  # two masks of one object differ by this much along their boundary
MAX_REMOVED_FRACTION = 0.9  # of an instance, by one click


class InteractiveSegmenter:
    """Segments the prompts on one image.

    `object_size` is a typical object's fraction of the image's side, if known, and ranks candidate masks.
    The segmenter's tiles suit objects of `detection_size`.
    """

    def __init__(
        self,
        image: LazyImage,
        scene: Scene,
        networks: Networks,
        object_size: float | None,
        detection_size: float | None,
    ) -> None:
        self._image, self._scene, self._object_size = image, scene, object_size
        grid_shape = compute_grid_shape(image.shape, scene, detection_size or 1.0)
        self._canvas_shape = compute_canvas_shape(image.shape, scene, grid_shape, networks.patch_stride)
        self._canvas, segmenter = image.resize_to(self._canvas_shape), networks.segmenter
        self._predictor = (
            TiledPredictor(segmenter, image, self._canvas_shape, grid_shape) if segmenter else None
        )

    def encode_tiles(self) -> None:
        """Compute the embeddings that the first prompt would otherwise wait for."""
        if self._predictor:
            self._predictor.encode_tiles()

    def segment_box(self, box: BoxXYXY) -> CroppedMask:
        prompt = Instances[ClassIndex](
            self._image.shape, [CroppedMask.from_box(box)], categories=[1], is_box=[True]
        )
        (mask,) = estimate_masks(prompt, np.zeros((1, 1), np.uint8), self._canvas, self._predictor).masks
        pixels = self._refine_and_upsample(mask).crop_to_box(box)
        return crop_mask(*box[:2], pixels) or CroppedMask(*box[:2], ~pixels)

    def segment_point(self, point: Point) -> CroppedMask:
        candidates, canvas_area = self._predict_candidates(point), np.prod(self._canvas_shape)
        if not candidates:
            return self._grow_from_point(point, None)

        def score_candidate(mask: CroppedMask, predicted_iou: float) -> float:
            size = (box_area(mask.box_xyxy) / canvas_area) ** 0.5
            size_error = abs(np.log(size / self._object_size)) if self._object_size else 0.0
            return (
                predicted_iou
                - SIZE_PENALTY * size_error
                - (mask.area > MAX_OBJECT_AREA_FRACTION * canvas_area)
            )

        scores = list(map(score_candidate, candidates.masks, candidates.predicted_ious, strict=True))
        return self._refine_and_upsample(candidates.masks[int(np.argmax(scores))])

    def find_part_to_add(self, mask: CroppedMask, point: Point) -> CroppedMask | None:
        """Return the part that a click at `point`, outside `mask`, adds to it."""
        canvas_mask = rescale_mask(mask, self._image.shape, self._canvas_shape)
        canvas_point = self._map_to_canvas(point)
        extended_masks = self._predict_with_click(canvas_mask, canvas_point, is_positive=True)
        for candidate in (*extended_masks, *_sort_by_area(self._predict_candidates(point).masks)):
            if part := _find_component_at(subtract_masks(candidate, canvas_mask), canvas_point):
                return self._refine_and_upsample(self._dilate_within(part, candidate))
        return self._grow_from_point(point, None)

    def find_part_to_remove(self, mask: CroppedMask, point: Point) -> CroppedMask | None:
        """Return the part that a click at `point`, inside `mask`, removes from it."""
        canvas_mask = rescale_mask(mask, self._image.shape, self._canvas_shape)
        canvas_point = self._map_to_canvas(point)
        reduced_masks = self._predict_with_click(canvas_mask, canvas_point, is_positive=False)
        candidates = [subtract_masks(canvas_mask, reduced_mask) for reduced_mask in reduced_masks]
        candidates += [
            crop_mask(
                canvas_mask.left,
                canvas_mask.top,
                canvas_mask.pixels & candidate.crop_to_box(canvas_mask.box_xyxy),
            )
            for candidate in _sort_by_area(self._predict_candidates(point).masks)
        ]
        for candidate in candidates:
            part = _find_component_at(candidate, canvas_point)
            if part and part.area < MAX_REMOVED_FRACTION * canvas_mask.area:
                # Dilated beyond the instance's boundary, or a sliver of it would remain.
                padded_box = pad_box(part.box_xyxy, 2, self._canvas_shape)
                limit = CroppedMask(
                    *padded_box[:2], part.crop_to_box(padded_box) | ~canvas_mask.crop_to_box(padded_box)
                )
                return rescale_mask(self._dilate_within(part, limit), self._canvas_shape, self._image.shape)
        part = self._grow_from_point(point, mask)
        return part if part.area < MAX_REMOVED_FRACTION * mask.area else None

    def _predict_with_click(
        self, canvas_mask: CroppedMask, click: Point, is_positive: bool
    ) -> Sequence[CroppedMask]:
        if not self._predictor:
            return []
        return self._predictor.predict_from_clicks(_find_anchor(canvas_mask, click), click, is_positive).masks

    def _predict_candidates(self, point: Point) -> Instances[ClassIndex]:
        """Return the segmenter's masks for `point` that come within two pixels of it."""
        if not self._predictor:
            return Instances(self._canvas_shape)
        canvas_point = self._map_to_canvas(point)
        candidates = self._predictor.predict_from_point(canvas_point)
        search_box = pad_box(point_to_box(canvas_point), 2, self._canvas_shape)
        return candidates[np.array([mask.crop_to_box(search_box).any() for mask in candidates.masks], bool)]

    def _grow_from_point(self, point: Point, limit: CroppedMask | None) -> CroppedMask:
        """Segment the object at `point` by the scene's features alone, inside `limit` if it is given."""
        shape = self._scene.image.shape[:2]
        seed_mask, allowed_mask = np.zeros(shape, bool), np.ones(shape, bool)
        seed_mask[box_to_slices(scale_box(point_to_box(point), self._image.shape, shape))] = True
        if limit:
            allowed_mask = seed_mask | rescale_mask(limit, self._image.shape, shape).crop_to_box(
                (0, 0, shape[1], shape[0])
            )
        mask = crop_mask(0, 0, seed_mask | grow_region(self._scene, seed_mask, allowed_mask))
        assert mask
        return upsample_instance_mask(mask, shape, self._image)

    def _dilate_within(self, part: CroppedMask, limit: CroppedMask) -> CroppedMask:
        padded_box = pad_box(part.box_xyxy, 2, self._canvas_shape)
        dilated = cv2.dilate(part.crop_to_box(padded_box).view(np.uint8), SLIVER_KERNEL, iterations=2) > 0
        return crop_mask(*padded_box[:2], dilated & limit.crop_to_box(padded_box)) or part

    def _map_to_canvas(self, point: Point) -> Point:
        (height, width), (canvas_height, canvas_width) = self._image.shape, self._canvas_shape
        return point[0] * canvas_width // width, point[1] * canvas_height // height

    def _refine_and_upsample(self, mask: CroppedMask) -> CroppedMask:
        return upsample_instance_mask(refine_boundary(mask, self._canvas), self._canvas_shape, self._image)


def rasterise_stroke(
    stroke: Sequence[Point], radius: float, image_shape: image_ops.Shape
) -> CroppedMask | None:
    """Return the pixels of `image_shape` that a round brush of `radius` covers along `stroke`."""
    points, margin = np.array(stroke, np.int32), int(radius) + 2
    left, top = np.maximum(points.min(0) - margin, 0).tolist()
    right, bottom = np.minimum(points.max(0) + margin, image_shape[1::-1]).tolist()
    if right <= left or bottom <= top:
        return None
    pixels = np.zeros((bottom - top, right - left), np.uint8)
    polyline = np.vstack([points, points[-1]]) - (left, top)
    cv2.polylines(pixels, [polyline.astype(np.int32)], False, (1,), max(1, round(2 * radius)))
    return crop_mask(left, top, pixels > 0)


def split_mask(mask: CroppedMask, start: Point, end: Point) -> list[CroppedMask]:
    """Return the parts of `mask` on each side of the line through `start` and `end`, the larger first."""
    ys, xs = np.ogrid[mask.roi]
    is_left = (xs - start[0]) * (end[1] - start[1]) > (ys - start[1]) * (end[0] - start[0])
    parts = (crop_mask(mask.left, mask.top, mask.pixels & half_plane) for half_plane in (is_left, ~is_left))
    return sorted(filter(None, parts), key=lambda part: -part.area)


def _sort_by_area(masks: Sequence[CroppedMask]) -> list[CroppedMask]:
    return sorted(masks, key=lambda mask: mask.area)


def _find_anchor(mask: CroppedMask, click: Point) -> Point:
    """Return the point farthest from `click` among those deep inside `mask`."""
    distances = compute_distance_transform(mask.pixels)
    ys, xs = np.nonzero(distances >= 0.7 * distances.max())
    index = np.hypot(xs + mask.left - click[0], ys + mask.top - click[1]).argmax()
    return int(xs[index]) + mask.left, int(ys[index]) + mask.top


def _find_component_at(mask: CroppedMask | None, point: Point) -> CroppedMask | None:
    """Return the component of `mask` that contains `point`, after an opening has removed its slivers."""
    if mask is None:
        return None
    padded = np.pad(mask.pixels, 1).view(np.uint8)
    opened = cv2.morphologyEx(padded, cv2.MORPH_OPEN, SLIVER_KERNEL)[1:-1, 1:-1]
    components = (component.translate(mask.left, mask.top) for component in find_components(opened))
    return next((component for component in components if component.contains_point(point)), None)
