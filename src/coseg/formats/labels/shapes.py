"""The common shape types of all vector formats, and their constructors.

Coordinates are continuous, as in COCO: pixel (0, 0) spans 0 to 1 on both axes. Angles are clockwise, in
radians. The constructors raise ValueError for a shape that is malformed or far outside the image.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from coseg.core.masks import CroppedMask, crop_mask, intersect_boxes
from coseg.core.structures import BoxXYXY, ImageRecord
from coseg.formats import limits
from coseg.formats.labels.rle import decode_coco_counts, expand_runs

_MAX_COORDINATE_FACTOR = 4  # times the image's long side; rasterising takes memory linear in outline length
_FILL_BYTES_PER_PIXEL = 128  # of outline: pycocotools samples it 5 times per pixel into 6 int arrays
_STROKE_WIDTH_DIVISOR = 200  # of the image's long side
_MIN_STROKE_WIDTH = 3  # pixels
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 360, endpoint=False)


@dataclass(frozen=True)
class Shape:
    """An annotated instance, or one part of it."""

    class_name: str
    _: KW_ONLY
    group_id: int | str | None = None  # shapes with the same class name and group id form one instance
    declared_box_xywh: tuple[float, ...] | None = None  # as in the label file: unrounded and unclipped
    is_crowd: bool = False  # covers many instances that are not separated


@dataclass(frozen=True)
class BoxShape(Shape):
    """A bounding box without a mask."""

    box_xyxy: BoxXYXY


@dataclass(frozen=True)
class MaskShape(Shape):
    """A shape that covers pixels: a polygon, an ellipse, a bitmap or a scribble."""

    rasterise_mask: Callable[[], CroppedMask | None]  # returns None if the shape covers no pixel
    scribble_xy: tuple[tuple[int, int], ...] = ()  # the (x, y) vertices of a scribble; empty for other shapes
    _: KW_ONLY
    bounds_xyxy: BoxXYXY | None = None  # of the mask, known without rasterising; None if empty or a scribble
    outline_length: int = 0  # in pixels; rasterising takes time and memory in proportion


def make_box(class_name: str, corners_xy: ArrayLike, image: ImageRecord) -> BoxShape:
    """Return the bounding box of the (n, 2) `corners_xy`, clipped to `image` and at least 1 × 1 pixels."""
    points_xy = _validate_points(corners_xy, image)
    rounded_xy, image_size = np.floor(points_xy + 0.5).astype(int), np.array([image.width, image.height])
    min_xy, max_xy = rounded_xy.min(axis=0), rounded_xy.max(axis=0)
    if (min_xy > image_size).any() or (max_xy < 0).any():
        raise _make_bounds_error(points_xy, image)
    min_xy = min_xy.clip(0, image_size - 1)
    box_xyxy = *min_xy.tolist(), *max_xy.clip(min_xy + 1, image_size).tolist()
    box_xywh = *points_xy.min(axis=0).tolist(), *np.ptp(points_xy, axis=0).tolist()
    return BoxShape(class_name, box_xyxy, declared_box_xywh=box_xywh)


def make_rotated_box(
    class_name: str,
    min_xy: np.ndarray,
    max_xy: np.ndarray,
    pivot_xy: np.ndarray,
    angle: float,
    image: ImageRecord,
) -> BoxShape:
    """Rotate the box from `min_xy` to `max_xy` by `angle` about `pivot_xy`, and return its bounding box."""
    corners_xy = np.array([min_xy, (max_xy[0], min_xy[1]), max_xy, (min_xy[0], max_xy[1])])
    if angle:
        corners_xy = pivot_xy + _rotate_points(corners_xy - pivot_xy, angle)
    return make_box(class_name, corners_xy, image)


def make_polygon(class_name: str, vertices_xy: ArrayLike, image: ImageRecord) -> MaskShape:
    """Return the filled polygon with the (n, 2) `vertices_xy`."""
    points_xy = _validate_points(vertices_xy, image)
    length = _measure_outline(np.concatenate([points_xy, points_xy[:1]]))
    fill_mask = partial(_fill_polygon, points_xy, length, image)
    return MaskShape(
        class_name, fill_mask, bounds_xyxy=_compute_bounds(points_xy, image), outline_length=length
    )


def make_ellipse(
    class_name: str, centre_xy: np.ndarray, radii: ArrayLike, angle: float, image: ImageRecord
) -> MaskShape:
    """Return a polygon that approximates the ellipse. `radii` is a scalar, or x and y before rotation."""
    offsets_xy = np.column_stack([np.cos(_ELLIPSE_ANGLES), np.sin(_ELLIPSE_ANGLES)]) * radii
    return make_polygon(class_name, centre_xy + _rotate_points(offsets_xy, angle), image)


def make_bitmap(
    class_name: str,
    decode_mask: Callable[[], np.ndarray],
    offset_xy: ArrayLike,
    image: ImageRecord,
    bounds_xyxy: BoxXYXY | None,
) -> MaskShape:
    """Return the bool mask that `decode_mask` gives, with its top left at `offset_xy`, clipped to `image`.

    `bounds_xyxy` encloses the set pixels, relative to `offset_xy`.
    """
    left, top = np.asarray(offset_xy).astype(int).tolist()
    if bounds_xyxy:
        bounds_xyxy = _compute_bounds(np.reshape(bounds_xyxy, (2, 2)) + np.array([left, top]), image)
    return MaskShape(
        class_name, lambda: _clip_bitmap(decode_mask(), left, top, image), bounds_xyxy=bounds_xyxy
    )


def make_scribble(class_name: str, vertices_xy: ArrayLike, image: ImageRecord) -> MaskShape:
    """Return a stroke along the (n, 2) polyline `vertices_xy`. A single vertex is a point annotation."""
    points_xy = _validate_points(vertices_xy, image)
    length = _measure_outline(points_xy)
    pixels_xy = np.floor(points_xy).astype(int).clip(0, (image.width - 1, image.height - 1))
    draw_mask = partial(_draw_stroke, points_xy, image)
    return MaskShape(class_name, draw_mask, tuple(map(tuple, pixels_xy.tolist())), outline_length=length)


def denormalise_points(points_xy: np.ndarray, image: ImageRecord) -> np.ndarray:
    """Scale the (n, 2) `points_xy` from 0..1 to pixels. Rounding removes the error of short decimals."""
    return (points_xy * (image.width, image.height)).round(2)


def parse_points(coordinates: ArrayLike) -> np.ndarray:
    """Reshape `coordinates` to (n, 2) floats. Raise ValueError unless they are one or more finite pairs."""
    values = np.asarray(coordinates, float)
    finite_count = np.count_nonzero(np.isfinite(values))
    if values.size % 2 or not values.size or finite_count < values.size:
        raise ValueError(
            f"a shape's coordinates must be pairs of numbers; got {values.size} values, "
            f"of which {finite_count} are finite numbers"
        )
    return values.reshape(-1, 2)


def _validate_points(coordinates: ArrayLike, image: ImageRecord) -> np.ndarray:
    points_xy = parse_points(coordinates)
    limits.SHAPE_VERTICES.check_value(len(points_xy))
    if np.abs(points_xy).max() > _MAX_COORDINATE_FACTOR * max(image.width, image.height):
        raise _make_bounds_error(points_xy, image)
    return points_xy


def _make_bounds_error(points_xy: np.ndarray, image: ImageRecord) -> ValueError:
    (left, top), (right, bottom) = points_xy.min(axis=0), points_xy.max(axis=0)
    return ValueError(
        f"a shape from ({left:g}, {top:g}) to ({right:g}, {bottom:g}) lies outside the upright photo "
        f"{image.path}, which is {image.width}×{image.height}"
    )


def _measure_outline(points_xy: np.ndarray) -> int:
    """Return the Chebyshev length in pixels of the polyline `points_xy`, and check it against its limit."""
    length = math.ceil(np.abs(points_xy[1:] - points_xy[:-1]).max(axis=1).sum())
    limits.SHAPE_OUTLINE_LENGTH.check_value(length)
    return length


def _compute_bounds(points_xy: np.ndarray, image: ImageRecord) -> BoxXYXY | None:
    (left, top), (right, bottom) = points_xy.min(axis=0).tolist(), points_xy.max(axis=0).tolist()
    bounds_xyxy = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
    return intersect_boxes(bounds_xyxy, (0, 0, image.width, image.height))


def _rotate_points(points_xy: np.ndarray, angle: float) -> np.ndarray:
    return points_xy @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def _clip_bitmap(mask: np.ndarray, left: int, top: int, image: ImageRecord) -> CroppedMask | None:
    """Clip `mask` at (`left`, `top`) to `image`. Editors let the user drag a mask past the border."""
    mask = mask[max(-top, 0) :, max(-left, 0) :]
    left, top = max(left, 0), max(top, 0)
    mask = mask[: max(image.height - top, 0), : max(image.width - left, 0)]
    return crop_mask(left, top, mask) if mask.size else None


def _fill_polygon(vertices_xy: np.ndarray, outline_length: int, image: ImageRecord) -> CroppedMask | None:
    """Rasterise `vertices_xy` in their bounding box, so that the cost is independent of the image size."""
    min_xy = np.floor(vertices_xy.min(axis=0)).astype(int).clip(0)
    max_xy = np.minimum(np.ceil(vertices_xy.max(axis=0)) + 1, (image.width, image.height))
    width, height = (max_xy - min_xy).astype(int).tolist()
    if len(vertices_xy) < 3 or min(width, height) < 1:  # pycocotools would interpret four numbers as a box
        return None
    # pycocotools rounds to fifths of a pixel. Rounding before the translation preserves its tie-breaking.
    local_xy = np.where(min_xy > 0, np.floor(5 * vertices_xy + 0.5) / 5 - min_xy, vertices_xy)
    coordinates = local_xy.ravel().tolist()
    limits.require_memory(_FILL_BYTES_PER_PIXEL * (outline_length + len(vertices_xy)))
    (encoded_mask,) = coco_mask.frPyObjects([coordinates], height, width)
    mask = expand_runs(decode_coco_counts(encoded_mask["counts"]), height, width)
    return crop_mask(int(min_xy[0]), int(min_xy[1]), mask)


def _draw_stroke(vertices_xy: np.ndarray, image: ImageRecord) -> CroppedMask | None:
    stroke_width = max(_MIN_STROKE_WIDTH, max(image.width, image.height) // _STROKE_WIDTH_DIVISOR)
    canvas = Image.new("1", (image.width, image.height))
    context = ImageDraw.Draw(canvas)
    points_xy = [(x, y) for x, y in np.floor(vertices_xy).tolist()]
    context.line(points_xy, fill=1, width=stroke_width)
    for point_xy in points_xy:
        context.circle(point_xy, stroke_width // 2, fill=1)
    return crop_mask(0, 0, np.asarray(canvas) != 0)
