"""Read CSV files with one box per row. Columns are identified by their headings."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from coseg.core.structures import ImageRecord
from coseg.errors import CosegError
from coseg.formats import limits
from coseg.formats.labels.class_names import DEFAULT_CLASS_NAME, clean_name, read_declared_classes
from coseg.formats.labels.filename_matching import FilenameMatcher
from coseg.formats.labels.label_set import EmptyEntryKind, LabelEntry, ParsedLabels
from coseg.formats.labels.parsing import read_text, read_text_prefix, wrap_file_errors
from coseg.formats.labels.shapes import BoxShape, denormalise_points, make_box

# Each field's headings, without case, spaces and punctuation, in order of preference.
# The field names appear in error messages.
_HEADINGS_BY_FIELD = {
    "photo": "filename filepath imagepath imagename imagefile file path image photo img imageid",
    "class": "classname labelname categoryname class label category name classid categoryid",
    "left": "xmin x1 left bboxx x",
    "top": "ymin y1 top bboxy y",
    "right": "xmax x2 right",
    "bottom": "ymax y2 bottom",
    "width": "bboxwidth bboxw w width",
    "height": "bboxheight bboxh h height",
    "photo width": "imagewidth imgwidth",
    "photo height": "imageheight imgheight",
}
_XYXY_FIELDS = ("left", "top", "right", "bottom")
_XYWH_FIELDS = ("left", "top", "width", "height")
_MAX_HEADER_LINE = 20  # titles may precede the header
_MAX_OVERSHOOT_FRACTION = 0.1  # without a declared size, only the boxes can reveal that an image was resized


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line_number: int  # from 1
    headings: list[str]
    column_indices: dict[str, int]  # by field


def is_box_table(file: Path) -> bool:
    with wrap_file_errors(file):
        return _find_header(read_text_prefix(file)) is not None


def read_box_tables(files: list[Path], matcher: FilenameMatcher) -> ParsedLabels:
    entries = []
    for file in files:
        boxes_by_image: dict[ImageRecord, list[BoxShape]] = defaultdict(list)
        with wrap_file_errors(file):
            rows = list(_read_rows(file))
        for origin, row in rows:
            image = matcher.find_image(file, row["photo"], origin)
            if not image.problem:
                compute_scale = partial(matcher.compute_scale, file, image, origin=origin)
                with wrap_file_errors(origin):
                    boxes_by_image[image] += _parse_row(row, image, compute_scale)
                    limits.IMAGE_SHAPES.check_value(len(boxes_by_image[image]))
        entries += [LabelEntry.from_shapes(file, image, boxes) for image, boxes in boxes_by_image.items()]
    return ParsedLabels(entries, read_declared_classes(files[0], matcher), EmptyEntryKind.EXPLICIT)


def _find_header(text: str) -> _Header | None:
    """Find the first line of `text` whose headings name an image and a box, and its delimiter."""
    for line_number, line in enumerate(text.split("\n", _MAX_HEADER_LINE)[:_MAX_HEADER_LINE], 1):
        for delimiter in ",;\t|":
            headings = [cell.strip() for cell in next(_parse_csv(line, delimiter), [])]
            normalised = [re.sub(r"\(.*\)|[\W_]", "", heading.lower()) for heading in headings]
            column_indices = {
                field: normalised.index(matches[0])
                for field, spellings in _HEADINGS_BY_FIELD.items()
                if (matches := [spelling for spelling in spellings.split() if spelling in normalised])
            }
            if any(column_indices.keys() >= {"photo", *fields} for fields in (_XYXY_FIELDS, _XYWH_FIELDS)):
                # With xyxy boxes, `width` and `height` are the image's size, as in TensorFlow's CSV files.
                for dimension in ("width", "height"):
                    if "right" in column_indices and dimension in normalised:
                        column_indices.setdefault(f"photo {dimension}", normalised.index(dimension))
                return _Header(delimiter, line_number, headings, column_indices)
    return None


def _parse_csv(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _read_rows(file: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the location of each data row of `file`, and its cells by field."""
    text = read_text(file)
    header = _find_header(text)
    if header is None:
        raise CosegError(
            f"{file}: a CSV of boxes needs the headings filename, class, xmin, ymin, xmax and ymax "
            "(or x, y, width and height)."
        )
    body = "".join(text.split("\n", header.line_number)[header.line_number :])
    column_count = len(header.headings)
    for row_number, raw_cells in enumerate(_parse_csv(body, header.delimiter), header.line_number + 1):
        cells = [cell.strip() for cell in raw_cells]
        if not any(cells) or cells == header.headings or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        origin = f"{file}, row {row_number}"
        if any(cells[column_count:]):
            raise CosegError(
                f"{origin}: {len(cells)} cells for {column_count} headings; "
                f"quote values that contain {header.delimiter!r}."
            )
        cells += [""] * (column_count - len(cells))
        row = {field: cells[column_index] for field, column_index in header.column_indices.items()}
        if not row["photo"]:
            raise CosegError(f"{origin}: the row names no photo.")
        _check_thousands_separators(row, header.delimiter, origin)
        yield origin, row


def _check_thousands_separators(row: dict[str, str], delimiter: str, origin: str) -> None:
    separators = ",." if delimiter == ";" else ","  # locales that delimit with ";" write 1.200 for 1200
    for field, text in row.items():
        if field not in ("photo", "class") and re.fullmatch(rf"[1-9][{separators}]\d{{3}}", text):
            raise CosegError(
                f"{origin}: {field} is {text!r}, which could be thousands or a decimal; "
                "write thousands without a separator, or round to two decimals."
            )


def _parse_row(
    row: dict[str, str], image: ImageRecord, compute_scale: Callable[..., np.ndarray]
) -> list[BoxShape]:
    """Return the box in `row`, or [] if it has only a file name, which marks `image` as empty."""
    box_fields = _XYXY_FIELDS if row.keys() >= set(_XYXY_FIELDS) else _XYWH_FIELDS
    if not any(row.get(field) for field in (*box_fields, "class")):
        return []
    declared_size = [
        _parse_number(row, field) if row.get(field) else None for field in ("photo width", "photo height")
    ]
    scale = compute_scale(*declared_size)
    corners_xy = np.array([_parse_number(row, field) for field in box_fields]).reshape(2, 2)
    if corners_xy.max() <= 1 and (corners_xy % 1).any():  # normalised coordinates
        corners_xy = denormalise_points(corners_xy, image)
    else:
        corners_xy *= scale
    if box_fields == _XYWH_FIELDS:
        corners_xy[1] += corners_xy[0]
    max_xy = np.array([image.width, image.height]) * (1 + _MAX_OVERSHOOT_FRACTION)
    if not all(declared_size) and (corners_xy > max_xy).any():
        right, bottom = corners_xy.max(axis=0)
        raise ValueError(
            f"the box reaches ({right:g}, {bottom:g}), far past the upright photo {image.path}, "
            f"which is {image.width}×{image.height}"
        )
    return [make_box(clean_name(row.get("class", DEFAULT_CLASS_NAME)), corners_xy, image)]


def _parse_number(row: dict[str, str], field: str) -> float:
    text = row[field]
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{field} is {text!r}, not a number") from None
