"""Migrate a data set whose journal has schema 2, and so lists only files and the split.

Its annotations are read back from the published files into a run of their own. A real run then takes over
the images that it has too.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

import cv2
import numpy as np

from coseg.core.classes import is_automatic_name
from coseg.errors import CosegError
from coseg.formats.datasets.annotation_files import ANNOTATION_FILES, Entry, read_annotation_file
from coseg.formats.datasets.catalog import (
    LEGACY_RUN_ID,
    SPLIT_FORMATS,
    SPLITS,
    DatasetClass,
    DatasetImage,
    DatasetInstance,
    Run,
    RunImage,
    SourceClass,
)
from coseg.formats.datasets.class_merging import get_fingerprint, link_class
from coseg.formats.datasets.directory import CUTOUT_ROLE, IMAGE_ROLE, IMAGES, LABEL_ROLE, DatasetDirectory
from coseg.formats.datasets.near_duplicates import compute_thumbnail
from coseg.formats.datasets.source import Source
from coseg.formats.datasets.training_sets import YOLO_CONFIG, encode_cutouts, read_yolo_class_names
from coseg.formats.datasets.writing import encode_upright_copy, sanitise_stem
from coseg.formats.discovery import drop_suffix
from coseg.formats.images import ImageDecodeError, read_upright_size
from coseg.formats.results.encoding import LABEL_COLOURS

MAX_COPY_DIFFERENCE = 6  # grey levels between the thumbnails of an image and of its recompressed copy
_PARSE_ERRORS = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError),
    *(ElementTree.ParseError, CosegError),
)


def migrate_catalog(directory: DatasetDirectory) -> set[RunImage]:
    """Build the catalog of `directory` from its files. Return the records with unreadable annotations."""
    catalog, run = directory.catalog, Run(LEGACY_RUN_ID, "", "", "")
    catalog.format = _detect_format(directory.files)
    catalog.runs = [run]
    unreadable = set()
    if catalog.format == "cutouts":
        _import_cutouts(directory, run)
    else:
        unreadable = _import_images(directory, run)
    directory.index_files()
    return unreadable


def _detect_format(names: Iterable[str]) -> str:
    names = set(names)
    for dataset_format, files in ANNOTATION_FILES.items():
        if names.intersection(files):
            return dataset_format
    if any(name.startswith("labels/") and name.endswith(".txt") for name in names) or YOLO_CONFIG in names:
        return "yolo"
    if all(re.fullmatch(r"[^/]+/[^/]+-\d+\.png", name) for name in names):
        return "cutouts"
    # An export that was interrupted before its annotation file.
    return "coco" if any(name.startswith(f"{IMAGES}/train/") for name in names) else "cvat"


def _add_image(directory: DatasetDirectory, run: Run, key: str, record: RunImage) -> None:
    run.images.append(record)
    directory.catalog.images.append(DatasetImage(key, record.stem, run, record))


def _import_cutouts(directory: DatasetDirectory, run: Run) -> None:
    """Cutouts have no annotations to read, so only their files are assigned to images."""
    names_by_stem = defaultdict(list)
    for name in directory.files:
        names_by_stem[PurePosixPath(name).stem.rpartition("-")[0]].append(name)
    for stem, names in names_by_stem.items():
        key = f"legacy:{stem}"
        _add_image(directory, run, key, RunImage(stem, key, 0, 0, stem, set(), 0, list))
        for name in names:
            instance_id = PurePosixPath(name).stem.rpartition("-")[2]
            directory.files[name].image_key, directory.files[name].role = key, f"{CUTOUT_ROLE}-{instance_id}"


def _import_images(directory: DatasetDirectory, run: Run) -> set[RunImage]:
    catalog, root = directory.catalog, directory.path
    class_names: dict[int, str] = {}
    entries: dict[str, Entry] = {}
    with suppress(*_PARSE_ERRORS):
        class_names = _read_class_names(root, catalog.format)
    for name in ANNOTATION_FILES.get(catalog.format, ()):
        with suppress(*_PARSE_ERRORS):
            entries |= read_annotation_file(root, name).entries
    for class_id, name in class_names.items():
        catalog.classes[class_id] = DatasetClass(name)
        run.classes[class_id] = SourceClass(name, f"legacy:{class_id}", class_id)
    class_ids = {name: class_id for class_id, name in class_names.items()}

    unreadable = set()
    for name, file in directory.files.items():
        if not name.startswith(f"{IMAGES}/"):
            continue
        key, path = f"legacy:{name}", name.removeprefix(f"{IMAGES}/")
        label_name = f"labels/{drop_suffix(path)}.txt"
        file.image_key, file.role = key, IMAGE_ROLE
        # Schema 2 left an edited label behind when its image changed split.
        orphans = (f"labels/{split}/{PurePosixPath(label_name).name}" for split in SPLITS)
        edited = (other for other in (label_name, *orphans) if other in directory.files)
        label_name = next(filter(directory.is_edited, edited), label_name)
        if label := directory.files.get(label_name):
            label.image_key, label.role = key, LABEL_ROLE
        if catalog.format in SPLIT_FORMATS:
            catalog.splits[key], _, path = path.partition("/")
        record = RunImage(path, min(file.digests), 0, 0, drop_suffix(path), set(), 0, list)
        _add_image(directory, run, key, record)
        try:
            record.width, record.height = size = read_upright_size(root / name)
            if catalog.format == "yolo":
                instances = _parse_yolo((root / label_name).read_text(), size)
            else:
                instances = _ENTRY_PARSERS[catalog.format](entries[name], size, class_ids)
            if not {instance.class_id for instance in instances} <= class_names.keys():
                raise ValueError("a class is unknown")
        except _PARSE_ERRORS:
            # An edited label file is published as it is, so it need not be understood.
            if (root / name).is_file() and not (class_names and directory.is_edited(label_name)):
                unreadable.add(record)
            continue
        record.class_ids, record.instance_count = {row.class_id for row in instances}, len(instances)
        record.load_instances = instances.copy
    return unreadable


def _read_class_names(root: Path, dataset_format: str) -> dict[int, str]:
    if dataset_format == "yolo":
        return read_yolo_class_names(root)
    if dataset_format == "coco":
        files = (
            read_annotation_file(root, name) for name in ANNOTATION_FILES["coco"] if (root / name).exists()
        )
        return {row["id"]: row["name"] for file in files for row in file.extras["categories"]}
    # The editors' formats hold no ids, but a class's colour follows from its id.
    if dataset_format == "cvat":
        labels = ElementTree.parse(root / "annotations.xml").iterfind("meta/task/labels/label")
        colours = {label.findtext("name", ""): label.findtext("color", "") for label in labels}
    else:
        labels = ElementTree.parse(root / "label_config.xml").iterfind("PolygonLabels/Label")
        colours = {label.attrib["value"]: label.attrib["background"] for label in labels}
    return {LABEL_COLOURS.index(bytes.fromhex(colour[1:])): name for name, colour in colours.items()}


def _build_instance(class_id: int, polygons: Sequence[np.ndarray], score: float = 1.0) -> DatasetInstance:
    if min(map(len, polygons)) < 3:
        raise ValueError("a shape is not a polygon")
    points = np.concatenate(polygons)
    low, high = np.floor(points.min(0)).astype(int), np.ceil(points.max(0)).astype(int)
    area = round(sum(cv2.contourArea(polygon.astype(np.float32)) for polygon in polygons))
    coordinates = [polygon.round(2).ravel().tolist() for polygon in polygons]
    return DatasetInstance(
        class_id, score, area, [*low.tolist(), *(high - low).tolist()], polygons=coordinates
    )


def _parse_yolo(text: str, size: tuple[int, int]) -> list[DatasetInstance]:
    rows = [line.split() for line in text.splitlines() if line.strip()]
    return [
        _build_instance(int(row[0]) + 1, [np.array(row[1:], float).reshape(-1, 2) * size]) for row in rows
    ]


def _parse_coco(entry: Entry, _size: tuple[int, int], _class_ids: dict[str, int]) -> list[DatasetInstance]:
    """A shape that is no polygon is the user's, and AnnotationEdits preserves it."""
    return [
        DatasetInstance(row["category_id"], 1.0, row["area"], row["bbox"], polygons=row["segmentation"])
        for row in entry["annotations"]
        if row.get("segmentation") and isinstance(row["segmentation"], list)
    ]


def _parse_cvat(entry: Entry, _size: tuple[int, int], class_ids: dict[str, int]) -> list[DatasetInstance]:
    groups = defaultdict(list)
    for index, shape in enumerate(entry["shapes"]):
        if shape["tag"] == "polygon":
            attributes = shape["attributes"]
            points = np.array(re.split("[,;]", attributes["points"]), float).reshape(-1, 2)
            groups[attributes["label"], attributes.get("group_id", index)].append(points)
    return [_build_instance(class_ids[name], polygons) for (name, _), polygons in groups.items()]


def _parse_label_studio(
    entry: Entry, size: tuple[int, int], class_ids: dict[str, int]
) -> list[DatasetInstance]:
    groups = defaultdict(list)
    for region in entry["predictions"][0]["result"]:
        group = (
            region["value"]["polygonlabels"][0],
            region.get("score", 1.0),
            region.get("parentID", region["id"]),
        )
        groups[group].append(np.array(region["value"]["points"]) * size / 100)
    return [
        _build_instance(class_ids[name], polygons, score) for (name, score, _), polygons in groups.items()
    ]


_ENTRY_PARSERS: dict[str, Callable[[Entry, tuple[int, int], dict[str, int]], list[DatasetInstance]]] = {
    "coco": _parse_coco,
    "cvat": _parse_cvat,
    "label-studio": _parse_label_studio,
}


def take_over_images(directory: DatasetDirectory, run: Run, source: Source) -> None:
    """Hand the legacy images that `source` has to `run`, and the class ids too if they are the majority."""
    catalog = directory.catalog
    legacy_run = next((other for other in catalog.runs if other.id == LEGACY_RUN_ID), None)
    if legacy_run is None:
        return
    records = set(legacy_run.images)
    images = [image for image in catalog.images if image.record in records]
    matches = (_match_cutouts if catalog.format == "cutouts" else _match_copies)(directory, images, source)
    for image, record in matches.items():
        records.remove(image.record)
        image.run, image.record = run, record
        if sanitise_stem(record.stem, flat=True) == sanitise_stem(image.name, flat=True):
            image.name = record.stem  # restores the directories that were joined into the name
        else:
            image.name = ""  # renamed since, so `publish_images` names it anew
    legacy_run.images = [record for record in legacy_run.images if record in records]
    if run.classes or 2 * len(matches) <= len(images):
        return
    for class_id, row in _match_classes(legacy_run, source).items():
        row.fingerprint = get_fingerprint(run, source, class_id)
        link_class(catalog, row, source, class_id)
        run.classes[class_id] = SourceClass(row.name, row.fingerprint, row.dataset_id, set(row.aliases))
    # `merge_classes` detects a merge by comparing the run's previous classes with its current ones.
    for class_id in (
        source.class_edits.merged.keys() & legacy_run.classes.keys()
    ) - source.class_names.keys():
        run.classes[class_id] = legacy_run.classes[class_id]


def link_origin(directory: DatasetDirectory, origin: Source) -> None:
    """Identify the legacy classes with those of `origin` if it has the majority of the legacy images."""
    catalog = directory.catalog
    legacy_run = next((other for other in catalog.runs if other.id == LEGACY_RUN_ID), None)
    if legacy_run is None or not legacy_run.classes:
        return
    records = set(legacy_run.images)
    images = [image for image in catalog.images if image.record in records]
    with suppress(CosegError, OSError), origin:  # it is not being exported, so it may be damaged
        if 2 * len(_match_copies(directory, images, origin)) > len(images):
            for class_id, row in _match_classes(legacy_run, origin).items():
                link_class(catalog, row, origin, class_id)


def _match_classes(legacy_run: Run, source: Source) -> dict[int, SourceClass]:
    """Return the class of `legacy_run` for each class id of `source`, from which it was exported."""
    ids_by_name = {row.name: class_id for class_id, row in legacy_run.classes.items()}
    matches = {}
    for class_id, name in source.class_names.items():
        row = legacy_run.classes.get(class_id)
        if row is None or ids_by_name.get(name, class_id) != class_id:
            continue
        # A new name may be another class, which must not relabel the remaining legacy images.
        if row.name == name or is_automatic_name(row.name) or not legacy_run.images:
            matches[class_id] = row
    return matches


def _match_copies(
    directory: DatasetDirectory, images: Sequence[DatasetImage], source: Source
) -> dict[DatasetImage, RunImage]:
    by_digest = defaultdict(list)
    for image in images:
        by_digest[image.record.digest].append(image)
    by_stem = {sanitise_stem(image.name, flat=True): image for image in images}
    matches: dict[DatasetImage, RunImage] = {}
    for record in source.images:
        stem_match = by_stem.get(sanitise_stem(record.stem, flat=True))
        candidates = sorted(by_digest[record.digest], key=lambda image: image is not stem_match)
        with suppress(ImageDecodeError):
            if not candidates and stem_match and _is_copy(directory, stem_match, record):
                candidates = [stem_match]
            if not candidates and record.original and record.digest in directory.catalog.splits:
                # Converted for the data set, and renamed since.
                candidates = by_digest[hashlib.sha256(encode_upright_copy(record.original)[1]).hexdigest()]
        if match := next((image for image in candidates if image not in matches), None):
            matches[match] = record
    return matches


def _is_copy(directory: DatasetDirectory, image: DatasetImage, record: RunImage) -> bool:
    copy = directory.find_file(image.key, IMAGE_ROLE)
    has_same_size = (image.record.width, image.record.height) == (record.width, record.height)
    if not (copy and record.original and has_same_size):
        return False
    first, second = compute_thumbnail(directory.path / copy), compute_thumbnail(record.original)
    return bool(cv2.absdiff(first, second).max() <= MAX_COPY_DIFFERENCE)


def _match_cutouts(
    directory: DatasetDirectory, images: Sequence[DatasetImage], source: Source
) -> dict[DatasetImage, RunImage]:
    """Match by name, provided that `source` reproduces at least one of the cutouts."""
    by_stem = {sanitise_stem(record.stem, flat=True): record for record in source.images}
    matches = {image: by_stem[image.name] for image in images if image.name in by_stem}
    keys = {digest: file.image_key for file in directory.files.values() for digest in file.digests}
    for image, record in matches.items():
        with suppress(ImageDecodeError):
            if any(keys.get(hashlib.sha256(png).hexdigest()) == image.key for png in encode_cutouts(record)):
                return matches
    return {}
