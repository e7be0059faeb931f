"""Rasterise the shapes of one image, from any label format, into its label map and its instances."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from coseg.core import masks
from coseg.core.masks import CroppedMask
from coseg.core.structures import BACKGROUND, UNKNOWN, Annotation, ImageRecord, Instance
from coseg.formats import limits
from coseg.formats.labels.class_names import get_reserved_label
from coseg.formats.labels.shapes import BoxShape, MaskShape, Shape

# If later shapes leave less of an instance visible, it is assumed to be in front of them.
MIN_VISIBLE_FRACTION = 0.1
# If earlier shapes cover less of a scribble, it marks an instance that has no shape.
MIN_SCRIBBLE_COVERAGE = 0.5


def group_shapes(shapes: Sequence[Shape]) -> list[list[Shape]]:
    """Group `shapes` by instance or crowd, in order. Scribbles and reserved classes are omitted."""
    groups: dict[object, list[Shape]] = {}
    for index, shape in enumerate(shapes):
        if get_reserved_label(shape.class_name) is None and not _is_scribble(shape):
            group_key = index if shape.group_id is None else (shape.class_name, shape.group_id)
            groups.setdefault(group_key, []).append(shape)
    return list(groups.values())


def are_only_points(shapes: Sequence[Shape]) -> bool:
    """Return whether `shapes` mark an object, and are all points, apart from ignored regions."""
    return any(get_reserved_label(shape.class_name) is None for shape in shapes) and all(
        _is_ignored(shape) or (isinstance(shape, MaskShape) and len(shape.scribble_xy) == 1)
        for shape in shapes
    )


def check_shape_limits(shapes: Sequence[Shape]) -> None:
    """Raise LimitError if rasterising one image's `shapes` would take too much memory or time."""
    limits.IMAGE_SHAPES.check_value(len(shapes))
    limits.IMAGE_OUTLINE_LENGTH.check_value(
        sum(shape.outline_length for shape in shapes if isinstance(shape, MaskShape))
    )
    shape_area = sum(_compute_box_area([shape]) for shape in shapes)
    # An instance's mask spans all its parts, however small they are.
    limits.IMAGE_BOX_AREA.check_value(max(shape_area, sum(map(_compute_box_area, group_shapes(shapes)))))


def _compute_box_area(parts: Sequence[Shape]) -> int:
    """Return the area of the box that encloses all `parts`."""
    boxes_xyxy = [part.box_xyxy for part in parts if isinstance(part, BoxShape)]
    boxes_xyxy += [part.bounds_xyxy for part in parts if isinstance(part, MaskShape) and part.bounds_xyxy]
    return masks.box_area(masks.merge_boxes(boxes_xyxy)) if boxes_xyxy else 0


def rasterise_instance(parts: Sequence[Shape]) -> CroppedMask | None:
    """Return the union of the masks of `parts`, ignoring occlusion, or None if they cover no pixel."""
    part_masks = [mask for part in parts if isinstance(part, MaskShape) and (mask := part.rasterise_mask())]
    return masks.merge_masks(part_masks) if part_masks else None


def rasterise_shapes(
    shapes: Sequence[Shape],
    image: ImageRecord,
    category_by_name: Mapping[str, int],
    complete: bool = False,
    is_example: bool = False,
) -> Annotation:
    """Rasterise `shapes` at the size of `image`: boxes, then masks, then scribbles, then ignored regions.

    Within each kind, later shapes occlude earlier ones. `complete` means that every instance is annotated,
    as in a correction. A scribble then always refers to the single instance under it. `is_example` means
    that only some instances are annotated, so that the uncovered pixels are UNKNOWN.
    """
    check_shape_limits(shapes)
    groups = group_shapes(shapes)
    instance_ids = {id(part): instance_id for instance_id, parts in enumerate(groups, 1) for part in parts}
    label_map = np.full((image.height, image.width), BACKGROUND, np.uint8)
    instance_map = np.zeros_like(label_map, np.min_scalar_type(len(groups)))
    is_covered = np.zeros_like(label_map, bool)
    has_only_scribbles = {_is_scribble(shape) for shape in shapes if not _is_ignored(shape)} == {True}
    is_partial = is_example or (has_only_scribbles and not complete)  # uncovered pixels are UNKNOWN
    boxes, points = set(), []
    for shape in sorted(shapes, key=_get_z_order):
        reserved_label = get_reserved_label(shape.class_name)
        is_foreground = reserved_label is None
        category = category_by_name[shape.class_name] if reserved_label is None else reserved_label
        if isinstance(shape, BoxShape):
            roi = masks.box_to_slices(shape.box_xyxy)
            label_map[roi] = UNKNOWN if is_foreground else category
            instance_map[roi], is_covered[roi] = 0, True
            if is_foreground:
                boxes.add((category, *shape.box_xyxy))
        elif isinstance(shape, MaskShape) and (mask := shape.rasterise_mask()):
            roi, pixels, scribble_xy = mask.roi, mask.pixels, shape.scribble_xy
            if scribble_xy and category != UNKNOWN and is_covered[roi][pixels].mean() < MIN_SCRIBBLE_COVERAGE:
                is_partial |= is_foreground
                is_point_prompt = is_foreground if complete else len(scribble_xy) == 1
                if is_point_prompt:
                    points.append((category, *scribble_xy[len(scribble_xy) // 2]))
            # A scribble does not occlude an instance of its own class.
            occluded_pixels = pixels & (label_map[roi] != category) if scribble_xy else pixels
            instance_map[roi][occluded_pixels] = instance_ids.get(id(shape), 0)
            label_map[roi][pixels], is_covered[roi][pixels] = category, True
    if is_partial:
        label_map[~is_covered] = UNKNOWN
    instances = None
    if complete or is_example or not is_partial:
        instances = tuple(_extract_visible_instances(groups, category_by_name, label_map, instance_map))
    box_rows = np.array(sorted(boxes), np.int32).reshape(-1, 5)
    return Annotation(label_map, box_rows, tuple(points) if is_partial else (), instances, not is_example)


def _extract_visible_instances(
    groups: Sequence[Sequence[Shape]],
    category_by_name: Mapping[str, int],
    label_map: np.ndarray,
    instance_map: np.ndarray,
) -> Iterator[Instance[int]]:
    """Yield the visible mask, or else the box, of each of `groups` that is not a crowd.

    The (H, W) `instance_map` holds the one-based index of the topmost group at each pixel.
    """
    for instance_id, parts in enumerate(groups, 1):
        category = category_by_name[parts[0].class_name]
        if parts[0].is_crowd:
            continue
        if full_mask := rasterise_instance(parts):
            is_visible = instance_map[full_mask.roi] == instance_id
            if is_visible.sum() < MIN_VISIBLE_FRACTION * full_mask.area:
                label_crop = label_map[full_mask.roi]
                is_visible = full_mask.pixels & (label_crop != BACKGROUND) & (label_crop != UNKNOWN)
            if visible_mask := masks.crop_mask(full_mask.left, full_mask.top, is_visible):
                yield Instance(category, visible_mask.box_xyxy, visible_mask.pixels)
        elif boxes_xyxy := [part.box_xyxy for part in parts if isinstance(part, BoxShape)]:
            yield Instance(category, masks.merge_boxes(boxes_xyxy))


def relabel_by_points(shapes: Sequence[Shape]) -> list[Shape]:
    """Return `shapes` with each point's class assigned to the topmost instance mask that contains it.

    Such points are removed from the result.
    """
    check_shape_limits(shapes)
    points = [shape for shape in shapes if isinstance(shape, MaskShape) and len(shape.scribble_xy) == 1]
    points_xy = np.array([point.scribble_xy[0] for point in points])
    shapes_by_id = {id(shape): shape for shape in shapes}
    for parts in reversed(group_shapes(shapes) if points else []):
        if not (mask := rasterise_instance(parts)):
            continue
        is_in_box = ((points_xy >= mask.box_xyxy[:2]) & (points_xy < mask.box_xyxy[2:])).all(axis=1)
        for point in (points[index] for index in np.flatnonzero(is_in_box)):
            if id(point) in shapes_by_id and mask.contains_point(point.scribble_xy[0]):
                shapes_by_id |= {id(part): replace(part, class_name=point.class_name) for part in parts}
                del shapes_by_id[id(point)]
    return list(shapes_by_id.values())


def _get_z_order(shape: Shape) -> tuple[bool, bool, bool]:
    return _is_ignored(shape), isinstance(shape, MaskShape), _is_scribble(shape)


def _is_scribble(shape: Shape) -> bool:
    return isinstance(shape, MaskShape) and bool(shape.scribble_xy)


def _is_ignored(shape: Shape) -> bool:
    return get_reserved_label(shape.class_name) == UNKNOWN
