"""Read YOLO text files, one per image. Each row is a class id and a normalised box or polygon."""

import re
from pathlib import Path

import numpy as np

from coseg.core.structures import ImageRecord
from coseg.formats import limits
from coseg.formats.labels.class_names import CLASS_LIST_FILENAMES, make_placeholder_name, read_class_list
from coseg.formats.labels.filename_matching import FilenameMatcher
from coseg.formats.labels.label_set import LabelEntry, ParsedLabels
from coseg.formats.labels.parsing import read_text, read_text_prefix, wrap_file_errors
from coseg.formats.labels.shapes import Shape, denormalise_points, make_box, make_polygon

_ROW_PATTERN = re.compile(r"^[ \t]*\d+(\.0*)?([ \t]+[-+]?[\d.][-+\d.eE]*){4}", re.MULTILINE)
_CLASS_LIST_PARENT_LEVELS = 2  # from labels/train to data.yaml
_MAX_OVERSHOOT_FRACTION = 0.5  # of the image size; larger coordinates are probably in pixels


def is_yolo_file(file: Path) -> bool:
    return _ROW_PATTERN.search(read_text_prefix(file)) is not None


def read_yolo(files: list[Path], matcher: FilenameMatcher) -> ParsedLabels:
    """Read those of the text `files` that contain YOLO rows or are named after an image."""
    files = [
        file
        for file in files
        if file.name not in CLASS_LIST_FILENAMES
        and (matcher.find_candidates(file, file.stem) or is_yolo_file(file))
    ]
    listed_names = read_class_list(files[0], matcher, _CLASS_LIST_PARENT_LEVELS) if files else {}
    used_names: dict[int, str] = {}
    entries = []
    for file in files:
        image = matcher.find_image(file, file.stem)
        if image.problem:
            continue
        shapes = []
        rows = [line.partition("#")[0].strip() for line in read_text(file).splitlines()]
        limits.IMAGE_SHAPES.check_file(file, sum(map(bool, rows)))
        for line_number, row in enumerate(rows, 1):
            if row:
                with wrap_file_errors(f"{file}, line {line_number}"):
                    yolo_id, points_xy = _parse_row(row)
                    if listed_names and yolo_id not in listed_names:
                        raise ValueError(f"class {yolo_id} is not among the {len(listed_names)} class names")
                    used_names[yolo_id] = listed_names.get(yolo_id, make_placeholder_name(yolo_id + 1))
                    shapes.append(_make_shape(used_names[yolo_id], points_xy, image))
        entries.append(LabelEntry.from_shapes(file, image, shapes))
    classes = {yolo_id + 1: name for yolo_id, name in sorted((listed_names or used_names).items())}
    return ParsedLabels(entries, classes)


def _parse_row(row: str) -> tuple[int, np.ndarray]:
    """Return the zero-based class id in `row`, and its coordinates as (n, 2) pairs."""
    fields = row.split()
    limits.SHAPE_VERTICES.check_value((len(fields) - 1) // 2)
    try:
        yolo_id, *values = map(float, fields)
    except ValueError:
        yolo_id, values = -1.0, []
    if len(values) < 4 or yolo_id < 0 or not yolo_id.is_integer():
        excerpt = " ".join(fields)[:60]
        raise ValueError(f"expected a class number and at least four coordinates, not {excerpt!r}")
    coordinates = values[: len(values) // 2 * 2]  # an unpaired last value is a confidence
    return int(yolo_id), np.array(coordinates).reshape(-1, 2)


def _make_shape(class_name: str, points_xy: np.ndarray, image: ImageRecord) -> Shape:
    """Return a box if the normalised `points_xy` are two, a centre and a size, and otherwise a polygon."""
    if points_xy.min() < -_MAX_OVERSHOOT_FRACTION or points_xy.max() > 1 + _MAX_OVERSHOOT_FRACTION:
        raise ValueError(
            "YOLO coordinates must be fractions of the photo's size, from 0 to 1, "
            f"not from {points_xy.min():g} to {points_xy.max():g}"
        )
    points_xy = denormalise_points(points_xy, image)
    if len(points_xy) > 2:
        return make_polygon(class_name, points_xy, image)
    centre_xy, size = points_xy
    return make_box(class_name, [centre_xy - size / 2, centre_xy + size / 2], image)
