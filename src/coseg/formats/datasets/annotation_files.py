"""Read the files that hold many images' annotations, to preserve the user's edits image by image."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from coseg.errors import CosegError
from coseg.formats.datasets.catalog import SPLITS, DatasetImage, Json
from coseg.formats.datasets.directory import IMAGE_ROLE, IMAGES, DatasetDirectory
from coseg.io.files import hash_json

COCO_FILES = {split: f"annotations/instances_{split}.json" for split in SPLITS}
CVAT_FILE = "annotations.xml"
LABEL_STUDIO_FILE = "tasks.json"
ANNOTATION_FILES = {"coco": [*COCO_FILES.values()], "cvat": [CVAT_FILE], "label-studio": [LABEL_STUDIO_FILE]}
LOCAL_FILES_URL = "/data/local-files/?d="  # how Label Studio serves the files under its document root

# One image's part of a file, without its name and without the ids that depend on other images.
Entry = Json


@dataclass
class AnnotationFile:
    entries: dict[str, Entry]  # by the image's path in the data set
    extras: Json = field(default_factory=dict)  # COCO's other top-level keys


def read_annotation_file(root: Path, name: str) -> AnnotationFile:
    readers: dict[str, Callable[[Path], AnnotationFile]] = {
        CVAT_FILE: _read_cvat,
        LABEL_STUDIO_FILE: _read_label_studio,
    }
    try:
        return readers.get(name, _read_coco)(root / name)
    except (ValueError, KeyError, TypeError, AttributeError, ElementTree.ParseError) as error:
        raise CosegError(
            f"{root / name} was edited and cannot be parsed ({type(error).__name__}: {error}); "
            "repair it, or move it away to get coseg's version"
        ) from None


def _omit_keys(row: Json, *keys: str) -> Json:
    return {key: value for key, value in row.items() if key not in keys}


def _read_coco(path: Path) -> AnnotationFile:
    document, annotations = json.loads(path.read_bytes()), defaultdict(list)
    for row in document["annotations"]:
        annotations[row["image_id"]].append(_omit_keys(row, "id", "image_id"))
    directory = f"{IMAGES}/{path.stem.removeprefix('instances_')}"
    entries = {
        f"{directory}/{row['file_name']}": {
            "image": _omit_keys(row, "id", "file_name"),
            "annotations": annotations[row["id"]],
        }
        for row in document["images"]
    }
    categories = [row | {"id": int(row["id"])} for row in document.get("categories", ())]
    return AnnotationFile(entries, _omit_keys(document, "images", "annotations") | {"categories": categories})


def _read_cvat(path: Path) -> AnnotationFile:
    def convert_element(element: ElementTree.Element) -> Json:
        text, children = (element.text or "").strip(), [*map(convert_element, element)]
        return {"tag": element.tag, "attributes": element.attrib, "text": text, "children": children}

    return AnnotationFile(
        {
            f"{IMAGES}/{image.attrib['name']}": {
                "image": _omit_keys(image.attrib, "id", "name"),
                "shapes": [*map(convert_element, image)],
            }
            for image in ElementTree.parse(path).iterfind("image")
        }
    )


def _read_label_studio(path: Path) -> AnnotationFile:
    entries = {}
    for task in json.loads(path.read_bytes()):
        url = task["data"]["image"]
        name = unquote(url.removeprefix(LOCAL_FILES_URL)) if url.startswith(LOCAL_FILES_URL) else url
        entries[name] = task | {"data": _omit_keys(task["data"], "image")}
    return AnnotationFile(entries)


def hash_entry(entry: Entry) -> str:
    """Return a hash that ignores key order, and whether a whole number is written as a float."""
    return hash_json(json.loads(json.dumps(entry), parse_int=float))


class AnnotationEdits:
    """The user's changes to the annotation files that the data set has before an update."""

    def __init__(self, directory: DatasetDirectory, dataset_format: str) -> None:
        self.files = {
            name: read_annotation_file(directory.path, name)
            for name in ANNOTATION_FILES.get(dataset_format, ())
            if directory.has_edits(name)
        }
        self.edited_images: list[str] = []  # whose entry this update took from the user
        self.rewritten_files: set[str] = set()  # in which `update_entries` changed an entry
        self._catalog = directory.catalog
        self._added: dict[str, dict[str, Entry]] = defaultdict(dict)
        self._entries: dict[str, tuple[str, Entry | None]] = {}  # by image key; None if it was deleted
        keys = {name: file.image_key for name, file in directory.files.items() if file.role == IMAGE_ROLE}
        baselines = {image.key: image.annotations_digest for image in directory.catalog.images}
        for image_name, key in keys.items():
            name = COCO_FILES.get(Path(image_name).parent.name) if dataset_format == "coco" else None
            name = name or next(iter(ANNOTATION_FILES.get(dataset_format, ())), "")
            # Without a baseline, a missing entry may only mean that the file is older than the image.
            if name in self.files and baselines.get(key):
                self._entries[key] = name, None
        coco_keys = {Path(name).name: key for name, key in keys.items() if dataset_format == "coco"}
        unchanged = set()
        for name, file in self.files.items():
            for image_name, entry in file.entries.items():
                image_key = keys.get(image_name) or coco_keys.get(Path(image_name).name)
                if image_key is None:
                    if not image_name.startswith(f"{IMAGES}/") or (directory.path / image_name).is_file():
                        self._added[name][image_name] = entry
                elif hash_entry(entry) == baselines.get(image_key):
                    unchanged.add(image_key)
                else:
                    self._entries[image_key] = name, entry
        for key in unchanged:
            if key in self._entries and self._entries[key][1] is None:
                del self._entries[key]

    def update_entries(self, transform: Callable[[str, Entry], Entry]) -> None:
        """Replace each entry that will be published with `transform(image_key, entry)`.

        The key of an image that the user added is empty.
        """

        def update_entry(name: str, image_key: str, entry: Entry) -> Entry:
            if (updated := transform(image_key, entry)) != entry:
                self.rewritten_files.add(name)
            return updated

        for image in self._catalog.images:
            name, entry = self._entries.get(image.key, ("", None))
            if entry is not None:
                self._entries[image.key] = name, update_entry(name, image.key, entry)
        for name, entries in self._added.items():
            for image_name, entry in entries.items():
                entries[image_name] = update_entry(name, "", entry)

    def get_added_entries(self, name: str) -> dict[str, Entry]:
        """Return the entries of the file `name` for images that coseg did not write."""
        return self._added[name]

    def get_extras(self, name: str) -> dict[str, Any]:
        return self.files[name].extras if name in self.files else {}

    def select_entry(self, image: DatasetImage, generated: Entry) -> Entry | None:
        """Return the user's entry for `image` if there is one, else `generated`. None means deleted."""
        image.annotations_digest = hash_entry(generated)
        _, entry = self._entries.pop(image.key, ("", generated))
        if entry is None or (entry is not generated and hash_entry(entry) != image.annotations_digest):
            self.edited_images.append(image.name)
            return entry
        return generated

    def find_files_with_unused_edits(self) -> set[str]:
        """Return the files that hold edits for images which this update did not publish."""
        return {name for name, entry in self._entries.values() if entry is not None}
