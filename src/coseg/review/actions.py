"""The review's editing actions, for Python callers and the page, and the validation of their coordinates."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

import numpy as np

from coseg.core.classes import ClassEdits
from coseg.core.masks import CroppedMask, intersect_boxes, subtract_masks
from coseg.core.structures import BoxXYXY, ClassId, Point
from coseg.errors import CosegError
from coseg.ingest.class_editing import ClassCommand, edit_classes, validate_class_name
from coseg.method.class_matching import allocate_class_id
from coseg.objects.interactive import InteractiveSegmenter, rasterise_stroke, split_mask
from coseg.report.prediction import PredictedInstance
from coseg.review import annotations
from coseg.review.annotations import ImageAnnotation, InstanceRows, get_instance
from coseg.review.run_reader import ImageSummary
from coseg.review.session import Session, with_session_lock
from coseg.store.class_registry import load_registry

MAX_COORDINATE_FACTOR = 8  # times the image's long side, since a drag may end outside the image
MIN_REFERENCE_SIDE = 1000  # pixels; replaces the long side of a smaller image in that limit
MAX_STROKE_POINTS = 100_000
MIN_BRUSH_RADIUS = 0.5  # pixels
MAX_BRUSH_RADIUS = 10_000
MAX_QUOTED_LENGTH = 60  # characters of an invalid argument in an error message

Coordinates = Sequence[float]


class Review(Session):
    """A finished run, open for corrections. Each action is synced to disk before it returns.

    `photo` is an image's relative path, `id` an instance's id, and `name` a class's name or id.
    Coordinates are pixels of the upright, full-resolution image.
    """

    @with_session_lock
    def add(
        self, photo: str, name: str | int, *, box: Coordinates | None = None, point: Coordinates | None = None
    ) -> PredictedInstance:
        """Segment the instance in `box` (x, y, width, height) or at `point`. A new `name` creates a class."""
        if (box is None) == (point is None):
            raise CosegError(f"expected either a box or a point, got {'neither' if box is None else 'both'}")
        summary, instances = self.get_summary(photo), self._get_displayed_instances(photo)
        class_id, class_edits = self._resolve_class(name)
        segmenter = self._make_segmenter(photo)
        if box is None:
            mask = segmenter.segment_point(_parse_point(point, summary))
        else:
            mask = segmenter.segment_box(_parse_box(box, summary))
        instance = annotations.create_instance(class_id, mask)
        instances = annotations.insert_instance(instances, instance)
        return self._commit_instances(photo, instances, class_edits)[instance.id]

    @with_session_lock
    def grow(self, photo: str, id: int, point: Coordinates) -> None:
        """Add the part at `point` to the instance `id`."""
        instances, pixel = self._get_displayed_instances(photo), _parse_point(point, self.get_summary(photo))
        target = get_instance(instances, id)
        part = self._make_segmenter(photo).find_part_to_add(target.cropped_mask, pixel)
        if not part or not subtract_masks(part, target.cropped_mask):
            raise CosegError(f"found nothing to add at {pixel}; use the brush")
        for instance in instances:  # only the instance under `point` may lose pixels
            if not instance.cropped_mask.contains_point(pixel):
                part = part and subtract_masks(part, instance.cropped_mask)
        self._commit_instances(photo, annotations.extend_instance(instances, target, [part] if part else []))

    @with_session_lock
    def trim(self, photo: str, id: int, point: Coordinates) -> None:
        """Remove the part at `point` from the instance `id`."""
        instances, pixel = self._get_displayed_instances(photo), _parse_point(point, self.get_summary(photo))
        mask = get_instance(instances, id).cropped_mask
        if not mask.contains_point(pixel):
            raise CosegError(f"the point {pixel} lies outside the object; click on the part to remove")
        if not (part := self._make_segmenter(photo).find_part_to_remove(mask, pixel)):
            raise CosegError(f"found no separate part at {pixel}; use the eraser")
        self._commit_instances(photo, annotations.erase_pixels(instances, part, id))

    @with_session_lock
    def split(self, photo: str, id: int, line: Sequence[Coordinates]) -> None:
        """Split the instance `id` along `line`, which is two points. The larger part keeps the id."""
        instances, points = self._get_displayed_instances(photo), _parse_stroke(line, self.get_summary(photo))
        target = get_instance(instances, id)
        if len(parts := split_mask(target.cropped_mask, points[0], points[-1])) < 2:
            raise CosegError(
                f"the line from {points[0]} to {points[-1]} splits nothing; draw it across the object"
            )
        instances = annotations.replace_instance(instances, annotations.replace_mask(target, parts[0]))
        self._commit_instances(photo, (*instances, annotations.create_instance(target.category, parts[1])))

    @with_session_lock
    def join(self, photo: str, ids: Iterable[int]) -> None:
        """Merge the instances `ids` into the first of them."""
        instances = self._get_displayed_instances(photo)
        members = [get_instance(instances, instance_id) for instance_id in dict.fromkeys(ids)]
        if len(members) < 2:
            raise CosegError(f"expected two or more objects to join, got {len(members)}")
        added_masks = [member.cropped_mask for member in members[1:]]
        self._commit_instances(photo, annotations.extend_instance(instances, members[0], added_masks))

    @with_session_lock
    def paint(
        self,
        photo: str,
        stroke: Sequence[Coordinates],
        radius: float,
        *,
        id: int | None = None,
        name: str | int | None = None,
    ) -> PredictedInstance:
        """Add a brush `stroke` of `radius` to the instance `id`, or to a new instance of the class `name`."""
        instances, mask = self._get_displayed_instances(photo), self._rasterise_stroke(photo, stroke, radius)
        if id is not None:
            target, class_edits = get_instance(instances, id), None
        elif name is not None:
            class_id, class_edits = self._resolve_class(name)
            target = annotations.create_instance(class_id, mask)
        else:
            raise CosegError("expected an object's id or a class's name to paint, got neither")
        instances = annotations.extend_instance(instances, target, [mask])
        return self._commit_instances(photo, instances, class_edits)[target.id]

    @with_session_lock
    def erase(
        self, photo: str, stroke: Sequence[Coordinates], radius: float, *, id: int | None = None
    ) -> None:
        """Subtract a brush `stroke` of `radius` from the instance `id`, or from all instances if None."""
        instances = self._get_displayed_instances(photo)
        instance_id = None if id is None else get_instance(instances, id).id
        mask = self._rasterise_stroke(photo, stroke, radius)
        self._commit_instances(photo, annotations.erase_pixels(instances, mask, instance_id))

    @with_session_lock
    def remove(self, photo: str, id: int) -> None:
        """Remove the instance `id`."""
        instances = self._get_displayed_instances(photo)
        target = get_instance(instances, id)
        self._commit_instances(photo, annotations.remove_instances(instances, [target.id]))

    @with_session_lock
    def relabel(self, photo: str, id: int, name: str | int) -> None:
        """Assign the instance `id` to the class `name`. A new `name` creates a class."""
        instances = self._get_displayed_instances(photo)
        class_id, class_edits = self._resolve_class(name)
        relabelled = replace(get_instance(instances, id), category=ClassId(class_id), score=1.0)
        self._commit_instances(photo, annotations.replace_instance(instances, relabelled), class_edits)

    @with_session_lock
    def clear(self, photo: str) -> None:
        """Remove all instances of `photo`."""
        self._get_displayed_instances(photo)  # validates `photo`, and caches the annotation for undo
        self._commit_instances(photo, ())

    @with_session_lock
    def accept(self, photo: str, *, ids: Iterable[int] | None = None) -> None:
        """Make the instances of `photo` ground truth, which is trained on and which no later run changes.

        Raise CosegError if `ids`, the instances that the caller has seen, are not the current ones.
        """
        instances, state = self._get_displayed_instances(photo), self._state
        if ids is not None and set(ids) != {instance.id for instance in instances}:
            raise CosegError("the photo's objects have changed since they were shown; check them again")
        if state.summaries[photo].state != "accepted":
            acceptance_order = 1 + max((order for order, _ in state.acceptance_history), default=0)
            action_count = state.get_annotation(photo).action_count
            annotation = ImageAnnotation(instances, "accepted", action_count, acceptance_order)
            self._history.apply_edit(state.class_edits, photo, annotation)
        if snapshot := state.get_training_snapshot():
            self._learner.schedule_fit(snapshot)

    @with_session_lock
    def reopen(self, photo: str) -> None:
        """Turn an accepted `photo` into a draft, which is not trained on."""
        if self.get_summary(photo).state == "accepted":
            draft = replace(self._state.get_annotation(photo), state="draft")
            self._history.apply_edit(self._state.class_edits, photo, draft)

    @with_session_lock
    def add_class(self, name: str) -> int:
        """Create the class `name` unless it exists, and return its id."""
        class_id, class_edits = self._resolve_class(str(name))
        if class_edits:
            self._history.apply_edit(class_edits)
        return class_id

    def rename_class(self, which: str | int, name: str) -> None:
        self._edit_classes(ClassCommand(renames=[(which, str(name))]))

    def merge_classes(self, members: Iterable[str | int]) -> None:
        self._edit_classes(ClassCommand(merges=[list(members)]))

    def drop_class(self, which: str | int) -> None:
        self._edit_classes(ClassCommand(drops=[which]))

    @with_session_lock
    def undo(self) -> str | None:
        """Undo the last action. Return the path of the changed image, or None if only classes changed."""
        return self._step_history(is_undo=True)

    @with_session_lock
    def redo(self) -> str | None:
        """Repeat the last undone action. The result is as for `undo`."""
        return self._step_history(is_undo=False)

    def _step_history(self, is_undo: bool) -> str | None:
        if image_path := self._history.step_history(is_undo):
            # Mark the restored instances as current, or `objects` would replace them by new detections.
            self._detection_snapshots[image_path] = self._state.get_training_snapshot()
        return image_path

    @with_session_lock
    def _edit_classes(self, command: ClassCommand) -> None:
        self._history.apply_edit(edit_classes(self._state.class_edits, self.names, command))

    def _resolve_class(self, name_or_id: str | int) -> tuple[int, ClassEdits | None]:
        """Return the class's id and, if the class is new, the class edits that add it."""
        class_names = self.names
        if not isinstance(name_or_id, str):
            if name_or_id not in class_names:
                raise CosegError(f"there is no class {name_or_id!r}; the class ids are {list(class_names)}")
            return name_or_id, None
        name = validate_class_name(name_or_id)
        for normalise in (str, str.casefold):  # an exact match takes precedence
            for class_id, class_name in class_names.items():
                if normalise(class_name) == normalise(name):
                    return class_id, None
        class_edits = deepcopy(self._state.class_edits)
        class_id = allocate_class_id(load_registry(self.output_directory), {*class_names, *class_edits.names})
        class_edits.names[class_id] = name
        class_edits.added.append(class_id)
        return class_id, class_edits

    def _get_displayed_instances(self, image_path: str) -> InstanceRows:
        """Return the instances that `objects` last returned for `image_path`, to which an action applies."""
        if self.get_summary(image_path).path not in self._state.annotations:
            self.objects(image_path)
        return self._state.get_annotation(image_path).list_visible_instances(self._state.class_edits)

    def _commit_instances(
        self, image_path: str, instances: InstanceRows, class_edits: ClassEdits | None = None
    ) -> dict[int, PredictedInstance]:
        """Save `instances` and `class_edits` as one undoable action, and return the instances by id."""
        previous = self._state.get_annotation(image_path)
        status = "draft" if previous.state == "open" else previous.state
        annotation = ImageAnnotation(instances, status, previous.action_count + 1, previous.acceptance_order)
        self._history.apply_edit(class_edits or self._state.class_edits, image_path, annotation)
        return {instance.id: instance for instance in self._make_public_instances(image_path, instances)}

    def _make_segmenter(self, image_path: str) -> InteractiveSegmenter:
        detection_input = self._run.get_input(image_path)
        return InteractiveSegmenter(
            detection_input.image,
            detection_input.scene,
            self._networks,
            self._state.object_size,
            self._state.detection_size,
        )

    def _rasterise_stroke(self, image_path: str, stroke: Sequence[Coordinates], radius: float) -> CroppedMask:
        summary = self.get_summary(image_path)
        points, radius = _parse_stroke(stroke, summary), _parse_radius(radius, summary)
        mask = rasterise_stroke(points, radius, (summary.height, summary.width))
        if mask is None:
            raise CosegError(f"the stroke lies outside {_describe_image(summary)}")
        return mask


def _parse_point(point: object, summary: ImageSummary) -> Point:
    """Return the pixel at `point`, which may lie on the image's right or bottom edge."""
    x, y = _parse_array(point, (2,), summary, "a point is x and y")
    if not (0 <= x <= summary.width and 0 <= y <= summary.height):
        raise CosegError(f"the point lies outside {_describe_image(summary)}: got ({x:g}, {y:g})")
    return min(int(x), summary.width - 1), min(int(y), summary.height - 1)


def _parse_box(box_xywh: object, summary: ImageSummary) -> BoxXYXY:
    """Round `box_xywh` to at least one pixel, and clip it to the image."""
    x, y, width, height = _parse_array(box_xywh, (4,), summary, "a box is x, y, width and height")
    left, top = round(x), round(y)
    box_xyxy = left, top, max(round(x + width), left + 1), max(round(y + height), top + 1)
    clipped_box = intersect_boxes(box_xyxy, (0, 0, summary.width, summary.height))
    if min(width, height) <= 0 or not clipped_box:
        raise CosegError(
            f"the box is empty or lies outside {_describe_image(summary)}: "
            f"got ({x:g}, {y:g}, {width:g}, {height:g})"
        )
    return clipped_box


def _parse_stroke(stroke: object, summary: ImageSummary) -> list[Point]:
    points = _parse_array(
        stroke, (-1, 2), summary, f"a stroke is a list of 1 to {MAX_STROKE_POINTS:,} points"
    )
    return [(x, y) for x, y in np.floor(points).astype(int).tolist()]


def _parse_radius(radius: object, summary: ImageSummary) -> float:
    value = _parse_array(radius, (), summary, "a radius is a number")
    return float(np.clip(value, MIN_BRUSH_RADIUS, MAX_BRUSH_RADIUS))


def _parse_array(
    argument: object, shape: tuple[int, ...], summary: ImageSummary, expected_format: str
) -> np.ndarray:
    """Return `argument` as a non-empty array of bounded floats. Only the rank and last axis of `shape` count.

    `expected_format` starts the error message.
    """
    max_coordinate = MAX_COORDINATE_FACTOR * max(summary.width, summary.height, MIN_REFERENCE_SIDE)
    with suppress(TypeError, ValueError, OverflowError):
        values = np.asarray(argument, float)
        has_shape = values.ndim == len(shape) and values.shape[-1:] == shape[-1:]
        if has_shape and values.size <= 2 * MAX_STROKE_POINTS and np.abs(values).max() <= max_coordinate:
            return values
    raise CosegError(
        f"{expected_format}, in pixels of the photo and within ±{max_coordinate}: "
        f"got {argument!r:.{MAX_QUOTED_LENGTH}}"
    )


def _describe_image(summary: ImageSummary) -> str:
    return f"the photo, which is {summary.width}×{summary.height}"
