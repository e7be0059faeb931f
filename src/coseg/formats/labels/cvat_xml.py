"""Read the format "CVAT for images 1.1": one XML file for all images."""

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from coseg.core.structures import ImageRecord
from coseg.errors import CosegError
from coseg.formats import limits
from coseg.formats.labels import shapes
from coseg.formats.labels.class_names import clean_name, get_reserved_label
from coseg.formats.labels.filename_matching import FilenameMatcher, check_image_size
from coseg.formats.labels.label_set import EmptyEntryKind, LabelEntry, ParsedLabels
from coseg.formats.labels.parsing import read_xml, wrap_file_errors
from coseg.formats.labels.rle import expand_runs


def is_cvat_file(file: Path) -> bool:
    document = read_xml(file)
    return document.tag == "annotations" and any(child.tag in ("image", "track") for child in document)


def read_cvat(files: list[Path], matcher: FilenameMatcher) -> ParsedLabels:
    entries, declared_names = [], []
    for file in files:
        document = read_xml(file)
        if document.find("track") is not None:
            raise CosegError(f"{file} is in CVAT's format for video; export it as 'CVAT for images'.")
        declared_names += [
            clean_name(label.findtext("name", ""))
            for label in document.iterfind("meta//labels/label")
            if label.findtext("type") != "tag"
        ]
        for image_element in document.iterfind("image"):
            if entry := _parse_image(file, image_element, matcher):
                entries.append(entry)
    class_names = [
        name for name in dict.fromkeys(declared_names) if name and get_reserved_label(name) is None
    ]
    return ParsedLabels(entries, dict(enumerate(class_names, 1)), EmptyEntryKind.AUTOMATIC)


def _parse_image(file: Path, image_element: Element, matcher: FilenameMatcher) -> LabelEntry | None:
    """Convert `image_element`. Return None if its image is skipped, or it has no shapes and no match."""
    image_name = image_element.get("name", "")
    elements = [element for element in image_element if element.tag != "tag"]
    if len(matcher.find_candidates(file, image_name)) > 1 and image_element.get("subset"):
        image_name = f"{image_element.get('subset')}/{image_name}"
    if not elements and len(matcher.find_candidates(file, image_name)) != 1:
        return None
    origin = f"{file} (image {image_name})"
    image = matcher.find_image(file, image_name, origin)
    if image.problem:
        return None
    image_shapes = []
    with wrap_file_errors(origin):
        width, height = (float(image_element.get(key) or 0) for key in ("width", "height"))
        check_image_size(image, width, height, origin)
        limits.IMAGE_SHAPES.check_value(len(elements))
        for element in sorted(elements, key=lambda element: int(element.get("z_order", 0))):
            group_id = int(element.get("group_id") or 0) or None
            image_shapes += [replace(shape, group_id=group_id) for shape in _parse_shapes(element, image)]
    return LabelEntry.from_shapes(origin, image, image_shapes)


def _parse_shapes(element: Element, image: ImageRecord) -> list[shapes.Shape]:
    class_name = clean_name(element.get("label", ""))
    angle = np.radians(float(element.get("rotation", 0)))
    match element.tag:
        case "box":
            min_xy, max_xy = _read_points(element, "xtl", "ytl", "xbr", "ybr")
            return [shapes.make_rotated_box(class_name, min_xy, max_xy, (min_xy + max_xy) / 2, angle, image)]
        case "ellipse":
            centre_xy, radii = _read_points(element, "cx", "cy", "rx", "ry")
            return [shapes.make_ellipse(class_name, centre_xy, radii, angle, image)]
        case "polygon":
            return [shapes.make_polygon(class_name, _read_points(element, "points"), image)]
        case "polyline":
            return [shapes.make_scribble(class_name, _read_points(element, "points"), image)]
        case "points":
            points_xy = _read_points(element, "points")
            limits.IMAGE_SHAPES.check_value(len(points_xy))
            return [shapes.make_scribble(class_name, point_xy, image) for point_xy in points_xy]
        case "mask":
            return [_parse_mask(element, class_name, image)]
    raise ValueError(f"a {element.tag} marks no area; use boxes, polygons, ellipses, masks, lines or points")


def _parse_mask(element: Element, class_name: str, image: ImageRecord) -> shapes.Shape:
    offset_xy, size = _read_points(element, "left", "top", "width", "height")
    shapes.make_box(class_name, [offset_xy, offset_xy + size], image)  # validates before rasterisation
    runs = _read_numbers(element, "rle").astype(np.int64)
    width, height = size.astype(int).tolist()
    limits.MASK_SHAPE_PIXELS.check_value(width * height)
    total_length = sum(runs.tolist())  # Python integers cannot overflow
    if (runs < 0).any() or min(width, height) < 1 or total_length != width * height:
        raise ValueError(
            f"the run lengths of a mask must be non-negative and add up to its {width}×{height} pixels; "
            f"their sum is {total_length:,}"
        )
    # Unlike COCO's, these runs are row-major.
    return shapes.make_bitmap(
        class_name, lambda: expand_runs(runs, width, height).T, offset_xy, image, (0, 0, width, height)
    )


def _read_points(element: Element, *attributes: str) -> np.ndarray:
    """Concatenate the numbers in the `attributes` of `element` into (n, 2) points."""
    return shapes.parse_points(np.concatenate([_read_numbers(element, name) for name in attributes]))


def _read_numbers(element: Element, attribute: str) -> np.ndarray:
    text = element.get(attribute, "")
    value_count = text.count(",") + text.count(";") + 1
    if attribute == "rle":
        limits.RLE_LENGTH.check_value(value_count)
    else:
        limits.SHAPE_VERTICES.check_value(value_count // 2)
    try:
        return np.array(text.replace(";", ",").split(","), float)
    except ValueError:
        raise ValueError(f"a {element.tag}'s {attribute} is {text[:40]!r}, not numbers") from None
