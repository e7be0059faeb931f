"""Read Pascal VOC XML files, one per image, and merge them with the masks that CVAT exports with them."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from coseg.core.masks import box_area, crop_mask, intersect_boxes
from coseg.core.structures import ImageRecord
from coseg.errors import CosegError
from coseg.formats import limits
from coseg.formats.labels.class_names import clean_name, read_declared_classes
from coseg.formats.labels.filename_matching import FilenameMatcher
from coseg.formats.labels.label_maps import find_class_table
from coseg.formats.labels.label_set import LabelEntry, ParsedLabels
from coseg.formats.labels.parsing import read_xml, wrap_file_errors
from coseg.formats.labels.rasterise import rasterise_instance
from coseg.formats.labels.shapes import BoxShape, Shape, make_box, make_polygon, parse_points

_MIN_BOX_COVERAGE = 0.6  # fraction of an XML object's box that a mask of the same instance spans


def is_voc_file(file: Path) -> bool:
    return read_xml(file).tag == "annotation"


def read_voc(
    files: list[Path], matcher: FilenameMatcher, mask_labels: ParsedLabels | None = None
) -> ParsedLabels:
    """Read `files`. The shapes in `mask_labels`, from SegmentationClass, replace their XML duplicates."""
    entries = []
    mask_entries = {entry.image: entry for entry in mask_labels.entries} if mask_labels else {}
    for file in files:
        document = read_xml(file)
        image = matcher.find_sidecar_image(file, document.findtext("filename", "").strip())
        if image.problem:
            continue
        is_from_cvat = document.findtext("source/annotation") == "Unknown"
        with wrap_file_errors(file):
            width, height = (document.findtext(f"size/{tag}", "").strip() for tag in ("width", "height"))
            scale = matcher.compute_scale(file, image, float(width or 0), float(height or 0))
            elements = document.findall("object")
            limits.IMAGE_SHAPES.check_value(len(elements))
            index_base = 0 if is_from_cvat else 1
            shapes = [_parse_object(element, image, scale, index_base) for element in elements]
        if mask_entry := mask_entries.pop(image, None):
            mask_shapes = list(mask_entry.shapes or [])
            shapes = [
                xml_shape
                for xml_shape in shapes
                if not any(_is_same_instance(mask_shape, xml_shape) for mask_shape in mask_shapes)
            ]
            shapes += mask_shapes
        elif is_from_cvat and document.findtext("segmented") == "1":
            raise CosegError(
                f"{file}: CVAT stores this photo's brush masks in SegmentationClass, not in the XML; "
                "give the whole export, with its labelmap.txt."
            )
        entries.append(LabelEntry.from_shapes(file, image, shapes))
    class_table = find_class_table(files[0], matcher.label_directory)
    if mask_labels:
        classes = mask_labels.declared_classes
    else:
        classes = read_declared_classes(files[0], matcher) or (class_table.classes if class_table else {})
    return ParsedLabels(entries + list(mask_entries.values()), classes)


def _is_same_instance(mask_shape: Shape, xml_shape: Shape) -> bool:
    """Return whether `mask_shape` has the class of `xml_shape` and spans most of its bounding box."""
    if mask_shape.class_name != xml_shape.class_name or not (mask := rasterise_instance([mask_shape])):
        return False
    box_xyxy = (
        xml_shape.box_xyxy
        if isinstance(xml_shape, BoxShape)
        else (rasterise_instance([xml_shape]) or mask).box_xyxy
    )
    overlap = intersect_boxes(mask.box_xyxy, box_xyxy) and crop_mask(0, 0, mask.crop_to_box(box_xyxy))
    return bool(overlap and box_area(overlap.box_xyxy) >= _MIN_BOX_COVERAGE * box_area(box_xyxy))


def _parse_object(element: Element, image: ImageRecord, scale: np.ndarray, index_base: int) -> Shape:
    """Convert the <object> `element`. `index_base` is the first pixel's coordinate: 1 in VOC, 0 in CVAT.

    VOC's `xmax` and `ymax` are inclusive, so they already equal the zero-based exclusive bounds.
    """
    class_name = clean_name(element.findtext("name", ""))
    if element.find("polygon/x1") is not None:
        children = element.findall("polygon/*")
        vertex_count = len(children) // 2
        limits.SHAPE_VERTICES.check_value(vertex_count)
        # A search per coordinate would be quadratic. Of duplicate tags, the first is used.
        texts = {child.tag: child.text or "" for child in reversed(children)}
        tags = (f"{axis}{vertex_number}" for vertex_number in range(1, vertex_count + 1) for axis in "xy")
        coordinates = [_parse_number(texts.get(tag, ""), f"polygon/{tag}") - index_base for tag in tags]
        return make_polygon(class_name, scale * parse_points(coordinates), image)
    box_tags = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
    left, top, right, bottom = (_parse_number(element.findtext(tag, ""), tag) for tag in box_tags)
    return make_box(class_name, scale * [[left - index_base, top - index_base], [right, bottom]], image)


def _parse_number(text: str, tag: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"an object's {tag} is {text!r}, not a number") from None
