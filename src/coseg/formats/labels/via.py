"""Read the JSON exports, CSV exports and project files of the VGG Image Annotator (VIA) 1 and 2."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from coseg.core.structures import ImageRecord
from coseg.formats import limits
from coseg.formats.labels import shapes
from coseg.formats.labels.class_names import DEFAULT_CLASS_NAME, clean_name, read_declared_classes
from coseg.formats.labels.filename_matching import FilenameMatcher
from coseg.formats.labels.label_set import EmptyEntryKind, LabelEntry, ParsedLabels
from coseg.formats.labels.parsing import (
    FailFastList,
    JsonRecord,
    read_json_value,
    read_text,
    read_text_prefix,
    wrap_file_errors,
)

_SHAPE_COLUMN = "region_shape_attributes"
_CLASS_ATTRIBUTE_NAMES = (  # in order of preference
    {"class", "classes", "class_name", "label", "labels", "category"},
    {"name", "type", "object"},
)


class _ViaRegion(JsonRecord):
    shape_attributes: dict[str, float | FailFastList[float] | str | None]
    region_attributes: dict[str, Any] = Field(default_factory=dict)


class _ViaImage(JsonRecord):
    filename: str
    regions: FailFastList[_ViaRegion] | dict[str, _ViaRegion]  # VIA 1 keys them by index


def is_via_file(file: Path) -> bool:
    prefix = read_text_prefix(file)
    if file.suffix.lower() == ".csv":
        return _SHAPE_COLUMN in prefix.lower()
    return '"_via_' in prefix or '"vid_list"' in prefix or ('"regions"' in prefix and '"filename"' in prefix)


def read_via(files: list[Path], matcher: FilenameMatcher) -> ParsedLabels:
    entries = []
    for file in files:
        regions_by_name: dict[str, list[_ViaRegion]] = defaultdict(list)
        with wrap_file_errors(file):
            for record in _read_image_records(file):
                via_image = _ViaImage.model_validate(record)
                regions = via_image.regions
                regions_by_name[via_image.filename] += (
                    regions.values() if isinstance(regions, dict) else regions
                )
            all_regions = [region for regions in regions_by_name.values() for region in regions]
            class_attribute = _find_class_attribute(all_regions)
        for image_name, regions in regions_by_name.items():
            if not regions and len(matcher.find_candidates(file, image_name)) != 1:
                continue
            origin = f"{file} (image {image_name})"
            image = matcher.find_image(file, image_name, origin)
            if not image.problem:
                with wrap_file_errors(origin):
                    limits.IMAGE_SHAPES.check_value(len(regions))
                    image_shapes = [_convert_region(region, class_attribute, image) for region in regions]
                entries.append(LabelEntry.from_shapes(origin, image, image_shapes))
    return ParsedLabels(entries, read_declared_classes(files[0], matcher), EmptyEntryKind.AUTOMATIC)


def _read_image_records(file: Path) -> Iterator[object]:
    """Yield the unvalidated image records of `file`. A CSV file gives one per region."""
    if file.suffix.lower() == ".csv":
        yield from _read_csv_records(file)
        return
    document = read_json_value(file)
    if isinstance(document, dict) and "project" in document and "metadata" in document:
        raise ValueError("this is a VIA 3 project; only VIA 1 and 2 are supported")
    records = document.get("_via_img_metadata", document) if isinstance(document, dict) else document
    yield from records.values() if isinstance(records, dict) else records


def _read_csv_records(file: Path) -> Iterator[object]:
    lines = read_text(file).splitlines(keepends=True)
    header_index = next(index for index, line in enumerate(lines) if _SHAPE_COLUMN in line.lower())
    delimiter = max(",;\t|", key=lines[header_index].count)
    rows = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
    headings = [cell.strip("# ").lower() for cell in next(rows)]
    for row_number, cells in enumerate(rows, header_index + 2):
        row = dict(zip(headings, cells, strict=False))
        if any(cells) and row.get(_SHAPE_COLUMN) != _SHAPE_COLUMN:  # concatenated exports repeat the header
            with wrap_file_errors(f"{file}, row {row_number}"):
                geometry = json.loads(row.get(_SHAPE_COLUMN) or "{}")
                attributes = json.loads(row.get("region_attributes") or "{}")
            regions = [{"shape_attributes": geometry, "region_attributes": attributes}] if geometry else []
            yield {"filename": row.get("filename", ""), "regions": regions}


def _find_class_attribute(regions: list[_ViaRegion]) -> str | None:
    """Return the attribute of `regions` that is the class, if any. VIA has only user-defined attributes."""
    attributes = sorted(
        {name for region in regions for name in region.region_attributes if _get_values(region, name)}
    )
    for conventional_names in _CLASS_ATTRIBUTE_NAMES:
        if matches := [name for name in attributes if name.lower() in conventional_names]:
            attributes = matches
            break
    if len(attributes) > 1:
        raise ValueError(
            f"the region attributes {attributes[0]!r} and {attributes[1]!r} could each be the class; "
            "rename the right one to 'class', and no other to 'label' or 'category'"
        )
    return attributes[0] if attributes else None


def _get_values(region: _ViaRegion, attribute: str) -> list[str]:
    """Return the non-empty values of `attribute` in `region`. A checkbox attribute may have several."""
    value = region.region_attributes.get(attribute, "")
    options = [key for key, is_checked in value.items() if is_checked] if isinstance(value, dict) else [value]
    return [name for option in options if option is not None and (name := clean_name(str(option)))]


def _get_class_name(region: _ViaRegion, class_attribute: str | None) -> str:
    names = [DEFAULT_CLASS_NAME] if class_attribute is None else _get_values(region, class_attribute)
    if len(names) != 1:
        raise ValueError(f"a region has {len(names)} values for {class_attribute!r}; give it one")
    return names[0]


def _convert_region(region: _ViaRegion, class_attribute: str | None, image: ImageRecord) -> shapes.Shape:
    class_name, geometry = _get_class_name(region, class_attribute), region.shape_attributes

    def get_points(x_key: str, y_key: str) -> np.ndarray:
        columns = [np.array(geometry.get(key), float) for key in (x_key, y_key)]
        return shapes.parse_points(np.column_stack(columns))

    match geometry.get("name"):
        case "rect":
            min_xy = get_points("x", "y")
            return shapes.make_box(class_name, [min_xy, min_xy + get_points("width", "height")], image)
        case "polygon":
            return shapes.make_polygon(class_name, get_points("all_points_x", "all_points_y"), image)
        case "polyline":
            vertices_xy = get_points("all_points_x", "all_points_y")
            is_closed = len(vertices_xy) > 3 and np.abs(vertices_xy[0] - vertices_xy[-1]).max() <= 1
            return (shapes.make_polygon if is_closed else shapes.make_scribble)(
                class_name, vertices_xy, image
            )
        case "circle":
            return shapes.make_ellipse(class_name, get_points("cx", "cy"), get_points("r", "r"), 0, image)
        case "ellipse":
            angle = get_points("theta", "theta")[0, 0] if geometry.get("theta") else 0
            centre_xy, radii = get_points("cx", "cy"), get_points("rx", "ry")
            return shapes.make_ellipse(class_name, centre_xy, radii, angle, image)
        case "point":
            return shapes.make_scribble(class_name, get_points("cx", "cy"), image)
    raise ValueError(
        f"the shape {geometry.get('name')!r} is of an unknown type; "
        "expected rect, polygon, polyline, circle, ellipse or point"
    )
