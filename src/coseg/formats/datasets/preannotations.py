"""Pre-annotations for CVAT and Label Studio. Images keep their directories, so an export maps to them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from coseg import __version__
from coseg.formats.datasets.annotation_files import CVAT_FILE, LABEL_STUDIO_FILE, LOCAL_FILES_URL, Entry
from coseg.formats.datasets.catalog import DatasetImage, Json
from coseg.formats.datasets.directory import IMAGES
from coseg.formats.datasets.writing import ExportContext, build_file_stems, encode_json_list
from coseg.formats.results.encoding import format_css_colour
from coseg.formats.results.filenames import escape_name

_FORBIDDEN_IN_XML = re.compile("[\x00-\x1f\ufffe\uffff]")
# The declaration of each CVAT label's attribute. A number's `values` are its minimum, maximum and step.
_SCORE_ATTRIBUTE: Json = {
    "name": "score",
    "mutable": False,
    "input_type": "number",
    "default_value": "1",
    "values": ["0", "1", "0.0001"],
}


def write_cvat(context: ExportContext) -> None:
    """Write CVAT for images 1.1. The polygons of one instance share a group."""
    labels = escape_class_names(context.class_names)
    rows = [
        {"name": name, "color": format_css_colour(class_id), "type": "any"}
        for class_id, name in labels.items()
    ]
    meta = Element("meta")
    task = SubElement(meta, "task")
    _add_text_elements(task, {"name": "coseg", "size": str(len(context.images)), "mode": "annotation"})
    parent = SubElement(task, "labels")
    score_texts = {key: str(value) for key, value in _SCORE_ATTRIBUTE.items()}
    score_texts["values"] = "\n".join(_SCORE_ATTRIBUTE["values"])
    for row in rows:
        label = SubElement(parent, "label")
        _add_text_elements(label, row)
        _add_text_elements(SubElement(SubElement(label, "attributes"), "attribute"), score_texts)

    def encode_file() -> Iterator[str]:
        yield '<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n'
        yield _encode_xml(meta, 1)
        for index, (name, entry) in enumerate(_write_images(context, CVAT_FILE, _build_cvat_entry)):
            image = Element(
                "image", {"id": str(index), "name": name.removeprefix(f"{IMAGES}/"), **entry["image"]}
            )
            image.extend([_build_element(shape) for shape in entry["shapes"]])
            yield _encode_xml(image, 1)
        yield "</annotations>\n"

    context.directory.write_shared_file(CVAT_FILE, encode_file(), bool(context.edits.files))
    raw_labels = json.dumps([row | {"attributes": [_SCORE_ATTRIBUTE]} for row in rows], indent=1)
    context.directory.write_shared_file("labels.json", [raw_labels])


def _build_cvat_entry(image: DatasetImage, labels: Mapping[int, str]) -> Entry:
    shapes, group_count = [], 0
    for class_id, instance in image.load_instances():
        polygons = instance.compute_polygons(image.record.height)
        attributes = {"label": labels[class_id], "source": "auto", "occluded": "0", "z_order": "0"}
        if len(polygons) > 1:
            group_count += 1
            attributes["group_id"] = str(group_count)
        score = {
            "tag": "attribute",
            "attributes": {"name": _SCORE_ATTRIBUTE["name"]},
            "text": f"{instance.score:g}",
            "children": [],
        }
        for polygon in polygons:
            points = {"points": ";".join(f"{x},{y}" for x, y in polygon)}
            shapes.append(
                {"tag": "polygon", "attributes": attributes | points, "text": "", "children": [score]}
            )
    return {"image": {"width": str(image.record.width), "height": str(image.record.height)}, "shapes": shapes}


def write_label_studio(context: ExportContext) -> None:
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true")
    control = SubElement(view, "PolygonLabels", name="label", toName="image")
    for class_id, name in escape_class_names(context.class_names).items():
        SubElement(control, "Label", value=name, background=format_css_colour(class_id))
    context.directory.write_shared_file("label_config.xml", [_encode_xml(view, 0)])

    def encode_task(name: str, entry: Entry) -> str:
        url = LOCAL_FILES_URL + quote(name) if name.startswith(f"{IMAGES}/") else name
        return json.dumps(entry | {"data": {"image": url, **entry["data"]}})

    tasks = (encode_task(*pair) for pair in _write_images(context, LABEL_STUDIO_FILE, _build_task))
    context.directory.write_shared_file(LABEL_STUDIO_FILE, encode_json_list(tasks), bool(context.edits.files))


def _build_task(image: DatasetImage, labels: Mapping[int, str]) -> Entry:
    """Build the Label Studio task of `image`. An instance's further polygons are children of its first."""
    instances, width, height = image.load_instances(), image.record.width, image.record.height
    regions = [
        {
            "id": f"object{instance_id}_{index}",
            **({"parentID": f"object{instance_id}_0"} if index else {}),
            "type": "polygonlabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "score": instance.score,
            "value": {
                "points": (100 * polygon / (width, height)).round(5).tolist(),
                "closed": True,
                "polygonlabels": [labels[class_id]],
            },
        }
        for instance_id, (class_id, instance) in enumerate(instances, 1)
        for index, polygon in enumerate(instance.compute_polygons(height))
    ]
    score = {"score": min(instance.score for _, instance in instances)} if instances else {}
    return {
        "data": {},
        "predictions": [{"model_version": f"coseg {__version__}", **score, "result": regions}],
    }


def _write_images(
    context: ExportContext, file_name: str, build_entry: Callable[[DatasetImage, Mapping[int, str]], Entry]
) -> Iterator[tuple[str, Entry]]:
    """Publish the images, and yield the path and the entry of each for the annotation file `file_name`."""
    stems, labels = build_file_stems(context.images, flat=False), escape_class_names(context.class_names)

    def write_image_entry(image: DatasetImage) -> tuple[str, Entry]:
        return context.write_image(image, IMAGES, stems[image.key]), build_entry(image, labels)

    for image, (name, generated) in context.map_images("Writing photos", write_image_entry, context.images):
        if entry := context.edits.select_entry(image, generated):
            yield f"{IMAGES}/{name}", entry
    yield from context.edits.get_added_entries(file_name).items()


def escape_class_names(class_names: Mapping[int, str]) -> dict[int, str]:
    """Replace what XML cannot hold: white space with a blank, and the rest with a backslash escape."""

    def escape_character(match: re.Match[str]) -> str:
        return " " if match[0].isspace() else match[0].encode("unicode_escape").decode()

    return {
        class_id: _FORBIDDEN_IN_XML.sub(escape_character, escape_name(name))
        for class_id, name in class_names.items()
    }


def _build_element(row: Json) -> Element:
    element = Element(row["tag"], row["attributes"])
    element.text = row["text"] or None
    element.extend([_build_element(child) for child in row["children"]])
    return element


def _add_text_elements(parent: Element, texts: Mapping[str, str]) -> None:
    for tag, text in texts.items():
        SubElement(parent, tag).text = text


def _encode_xml(element: Element, level: int) -> str:
    indent(element, level=level)
    return "  " * level + tostring(element, encoding="unicode") + "\n"
