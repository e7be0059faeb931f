"""Keep the user's edited labels valid when the classes of a data set are renamed, merged or dropped."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from coseg.core.structures import MAX_CLASSES
from coseg.formats.datasets.annotation_files import Entry
from coseg.formats.datasets.catalog import SPLITS, DatasetClass
from coseg.formats.datasets.directory import LABEL_ROLE
from coseg.formats.datasets.preannotations import escape_class_names
from coseg.formats.datasets.training_sets import read_added_class_names
from coseg.formats.datasets.writing import ExportContext

_LABEL_KEYS = ("label", "polygonlabels", "rectanglelabels", "brushlabels")
_YOLO_CLASS_INDEX = re.compile(rb"^([ \t]*)(\d{1,9})(?:\.0*)?(?=[ \t])", re.MULTILINE)

# Takes the key of an image, which is empty if the user added it, and a class id. Returns the new class id.
_ClassResolver = Callable[[str, int], int]


def update_edited_labels(context: ExportContext) -> list[str]:
    """Apply renames and merges to the edited labels, declare the classes they use, and return warnings."""
    catalog, used_ids = context.directory.catalog, set[int]()
    active_names = catalog.get_class_names()
    merges_by_key = {image.key: image.run.new_merges for image in context.images}

    def resolve_class(image_key: str, class_id: int) -> int:
        class_id = merges_by_key.get(image_key, {}).get(class_id, class_id)
        for _ in catalog.classes:  # bounded, since two runs may merge in opposite directions
            row = catalog.classes.get(class_id)
            if class_id in active_names or row is None or row.merged_into is None:
                break
            class_id = row.merged_into
        used_ids.add(class_id)
        return class_id

    inactive_names = {key: row.name for key, row in catalog.classes.items() if key not in active_names}
    for class_id, name in inactive_names.items():
        if name in active_names.values() and class_id in context.previous_class_names:
            catalog.classes[class_id].name = f"{name} ({class_id})"
    if catalog.format == "yolo":
        used_ids.update(_update_yolo_labels(context, resolve_class))
    elif catalog.format == "coco":
        context.edits.update_entries(partial(_update_coco_entry, resolve_class))
    else:
        _update_named_labels(context, resolve_class, inactive_names)

    undeclared_ids = used_ids - active_names.keys() - read_added_class_names(context).keys()
    catalog.retained_ids = {class_id for class_id in undeclared_ids if 0 < class_id <= MAX_CLASSES}
    for class_id in catalog.retained_ids:
        catalog.classes.setdefault(class_id, DatasetClass(f"class_{class_id}"))
    return [
        f"The class '{catalog.classes[class_id].name}' is in no run, but stays declared because labels "
        "that you edited use it."
        for class_id in sorted(catalog.retained_ids)
    ]


def _update_yolo_labels(context: ExportContext, resolve_class: _ClassResolver) -> set[int]:
    """Schedule the rewrites, and return the class ids in the files that cannot be rewritten."""
    directory, fixed_ids = context.directory, set[int]()
    image_keys = {
        name: image.key
        for image in context.images
        if (name := directory.find_file(image.key, LABEL_ROLE)) and directory.is_edited(name)
    }
    for path in (path for split in SPLITS for path in (directory.path / "labels" / split).rglob("*.txt")):
        name = path.relative_to(directory.path).as_posix()
        if path.is_file() and name not in directory.files:
            image_keys[name] = ""

    def replace_index(image_key: str, match: re.Match[bytes]) -> bytes:
        index = resolve_class(image_key, int(match[2]) + 1) - 1
        return match[0] if index == int(match[2]) else b"%b%d" % (match[1], index)

    for name, image_key in image_keys.items():
        content = (directory.path / name).read_bytes()
        updated = _YOLO_CLASS_INDEX.sub(partial(replace_index, image_key), content)
        if updated != content and not directory.rewrite_user_file(name, updated):
            fixed_ids.update(int(match[2]) + 1 for match in _YOLO_CLASS_INDEX.finditer(content))
    return fixed_ids


def _update_coco_entry(resolve_class: _ClassResolver, image_key: str, entry: Entry) -> Entry:
    annotations = [
        row | {"category_id": resolve_class(image_key, row["category_id"])}
        if isinstance(row.get("category_id"), int)
        else row
        for row in entry["annotations"]
    ]
    return entry | {"annotations": annotations}


def _update_named_labels(
    context: ExportContext, resolve_class: _ClassResolver, inactive_names: Mapping[int, str]
) -> None:
    """Update the entries of CVAT and Label Studio, which refer to a class by name."""
    catalog = context.directory.catalog
    labels = escape_class_names({class_id: row.name for class_id, row in catalog.classes.items()})
    # In ascending priority: a label means the class that had its name when the user edited the file.
    class_ids = {
        label: class_id
        for names in (inactive_names, catalog.get_class_names(), context.previous_class_names)
        for class_id, label in escape_class_names(names).items()
    }

    def replace_labels(image_key: str, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: replace_labels(image_key, child, name) for name, child in value.items()}
        if isinstance(value, list):
            return [replace_labels(image_key, child, key) for child in value]
        if key in _LABEL_KEYS and value in class_ids:
            return labels[resolve_class(image_key, class_ids[value])]
        return value

    context.edits.update_entries(replace_labels)
