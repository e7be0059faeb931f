"""Read Label Studio's JSON and JSON-MIN: a list of tasks, with coordinates in per cent of the image size."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from coseg.core.structures import ImageRecord
from coseg.formats import limits
from coseg.formats.discovery import IMAGE_SUFFIXES
from coseg.formats.labels import shapes
from coseg.formats.labels.class_names import DEFAULT_CLASS_NAME, clean_name, read_declared_classes
from coseg.formats.labels.filename_matching import FilenameMatcher, check_image_size
from coseg.formats.labels.label_set import EmptyEntryKind, LabelEntry, ParsedLabels
from coseg.formats.labels.parsing import (
    FailFastList,
    JsonRecord,
    read_json_value,
    read_text_prefix,
    wrap_file_errors,
)
from coseg.formats.labels.rle import compute_run_bounds, decode_brush_rle, expand_runs

_GEOMETRY_KEYS = ("points", "x", "y", "rle", "vertices", "imageDataURL", "sequence")


class _Result(JsonRecord):
    id: str | None = None
    parent_id: str | None = Field(None, alias="parentID")
    value: dict[str, Any] = Field(default_factory=dict)
    original_width: float | None = None
    original_height: float | None = None


class _TaskAnnotation(JsonRecord):
    """An annotation or a prediction."""

    result: FailFastList[_Result] = Field(default_factory=list)
    was_cancelled: bool | None = None
    ground_truth: bool | None = None


class _Task(JsonRecord):
    data: dict[str, Any]
    annotations: FailFastList[_TaskAnnotation] | None = None
    predictions: FailFastList[_TaskAnnotation | int] | None = None  # an export may have only their ids


class _Geometry(JsonRecord):
    """The geometric fields of a result's `value`."""

    points: FailFastList[tuple[float, float]] | None = None
    rle: FailFastList[Annotated[int, Field(ge=0, le=255)]] | None = None
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radius_x: float | None = Field(None, alias="radiusX")
    radius_y: float | None = Field(None, alias="radiusY")
    rotation: float | None = None  # degrees


def is_task_file(file: Path) -> bool:
    prefix = read_text_prefix(file).lstrip()
    if not (prefix.startswith("[") or '"data"' in prefix):  # avoids parsing a large COCO file again
        return False
    return any(_is_task(record) or _find_json_min_regions(record) for record in _read_records(file))


def read_label_studio(files: list[Path], matcher: FilenameMatcher) -> ParsedLabels:
    entries, empty_entry_kind = [], EmptyEntryKind.EXPLICIT
    for file in files:
        for task_number, record in enumerate(_read_records(file), 1):
            origin = f"{file} (task {record.get('id', task_number)})"
            with wrap_file_errors(origin):
                task = _Task.model_validate(record if "data" in record else _convert_json_min(record))
                if (annotation := _select_annotation(task)) is None:
                    continue
                image = matcher.find_image(file, _find_image_name(task, file, matcher), origin)
                if not image.problem:
                    image_shapes = _convert_results(annotation.result, image, origin)
                    entries.append(LabelEntry.from_shapes(origin, image, image_shapes))
            if not task.annotations:  # an empty prediction is not a verified negative example
                empty_entry_kind = EmptyEntryKind.AUTOMATIC
    return ParsedLabels(entries, read_declared_classes(files[0], matcher), empty_entry_kind)


def _read_records(file: Path) -> list[dict[str, Any]]:
    document = read_json_value(file)
    records = document if isinstance(document, list) else [document]
    return [record for record in records if isinstance(record, dict)]


def _is_task(record: dict[str, Any]) -> bool:
    return isinstance(record.get("data"), dict) and ("annotations" in record or "predictions" in record)


def _find_json_min_regions(record: dict[str, Any]) -> list[dict[str, Any]]:
    lists = (value for value in record.values() if isinstance(value, list))
    return [item for items in lists for item in items if isinstance(item, dict) and "original_width" in item]


def _convert_json_min(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a JSON-MIN `record`, which has its data and its regions at the top level, to a task."""
    results = [region | {"value": region} for region in _find_json_min_regions(record)]
    return {"data": record, "annotations": [{"result": results}] if results else []}


def _select_annotation(task: _Task) -> _TaskAnnotation | None:
    """Return the submitted annotation of `task`, preferring ground truth, or else its last prediction."""
    if not task.annotations:
        predictions = [item for item in task.predictions or [] if isinstance(item, _TaskAnnotation)]
        return predictions[-1] if predictions else None
    submitted = [annotation for annotation in task.annotations if not annotation.was_cancelled]
    candidates = [annotation for annotation in submitted if annotation.ground_truth] or submitted
    value_lists = [[result.value for result in annotation.result] for annotation in candidates]
    if any(values != value_lists[0] for values in value_lists):
        raise ValueError(
            f"the task has {len(candidates)} annotations that differ; "
            "mark one as the ground truth, or delete the others"
        )
    return candidates[0] if candidates else None


def _find_image_name(task: _Task, file: Path, matcher: FilenameMatcher) -> str:
    """Find the image's path or URL in the data of `task`. Its key depends on the project's template."""
    if isinstance(name := task.data.get("image"), str):
        return name
    strings = [value for value in task.data.values() if isinstance(value, str)]
    names = [string for string in strings if Path(string.lower()).suffix in IMAGE_SUFFIXES]
    names = names or [string for string in strings if string and matcher.find_candidates(file, string)]
    if len(set(names)) != 1:
        raise ValueError(
            f"the task's `data` names {len(set(names))} photos, not one; put the photo under `image`"
        )
    return names[0]


def _convert_results(results: list[_Result], image: ImageRecord, origin: str) -> list[shapes.Shape]:
    # If the tool and the labels are separate controls, a region has one result for each. Merge their values.
    regions: dict[object, tuple[_Result, dict[str, Any]]] = {}
    for result_index, result in enumerate(results):
        if geometry := [result.value[key] for key in _GEOMETRY_KEYS if key in result.value]:
            check_image_size(image, result.original_width, result.original_height, origin)
            _, merged_value = regions.setdefault((result.id or result_index, repr(geometry)), (result, {}))
            merged_value.update(result.value)
    limits.IMAGE_SHAPES.check_value(len(regions))
    return [
        replace(
            _convert_geometry(_get_class_name(value), _Geometry.model_validate(value), image),
            group_id=result.parent_id or result.id,
        )
        for result, value in regions.values()
    ]


def _get_class_name(value: dict[str, Any]) -> str:
    """Return the class name in a result's `value`, or "" if it has a label control with none selected."""
    name_lists = [item for key, item in value.items() if key.endswith("labels") and isinstance(item, list)]
    if not name_lists:
        return DEFAULT_CLASS_NAME
    names = sorted({clean_name(str(name)) for name_list in name_lists for name in name_list})
    if len(names) > 1:
        raise ValueError(f"a region is labelled both {names[0]!r} and {names[1]!r}; keep one")
    return names[0] if names else ""


def _convert_geometry(class_name: str, geometry: _Geometry, image: ImageRecord) -> shapes.Shape:
    def convert_to_pixels(*percentages: object) -> np.ndarray:
        return shapes.denormalise_points(shapes.parse_points(np.array(percentages, float)) / 100, image)

    if geometry.rle is not None:
        runs = decode_brush_rle(bytes(geometry.rle), image.width * image.height)
        bounds_yxyx = compute_run_bounds(runs, image.width)
        bounds_xyxy = bounds_yxyx and (bounds_yxyx[1], bounds_yxyx[0], bounds_yxyx[3], bounds_yxyx[2])
        decode_mask = partial(_expand_brush_runs, runs, image)
        return shapes.make_bitmap(class_name, decode_mask, (0, 0), image, bounds_xyxy)
    if geometry.points is not None:
        limits.SHAPE_VERTICES.check_value(len(geometry.points))
        return shapes.make_polygon(class_name, convert_to_pixels(*geometry.points), image)
    if geometry.x is None:
        raise ValueError(
            "a region has no `points`, `rle` or `x`; "
            "only polygons, rectangles, ellipses, brush masks and key points can be read"
        )
    anchor_xy, angle = convert_to_pixels(geometry.x, geometry.y)[0], np.radians(geometry.rotation or 0)
    if geometry.radius_x is not None:
        radii = convert_to_pixels(geometry.radius_x, geometry.radius_y)[0]
        return shapes.make_ellipse(class_name, anchor_xy, radii, angle, image)
    if geometry.height is not None:  # not `width`, which key points have too
        max_xy = anchor_xy + convert_to_pixels(geometry.width, geometry.height)[0]
        return shapes.make_rotated_box(class_name, anchor_xy, max_xy, anchor_xy, angle, image)
    return shapes.make_scribble(class_name, anchor_xy, image)


def _expand_brush_runs(runs: np.ndarray, image: ImageRecord) -> np.ndarray:
    return expand_runs(runs, image.width, image.height).T  # the runs are row-major
