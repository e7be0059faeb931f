"""Write YOLO and COCO data sets, with a training and a validation split, and data sets of cutouts.

File names are flat, since trainers treat any directory called `images` in a path as the image root.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import yaml

from coseg.formats.datasets.annotation_files import COCO_FILES, Entry
from coseg.formats.datasets.catalog import LEGACY_RUN_ID, SPLITS, TRAIN, VAL, DatasetImage, RunImage
from coseg.formats.datasets.directory import CUTOUT_ROLE, IMAGES, LABEL_ROLE
from coseg.formats.datasets.writing import ExportContext, build_file_stems, encode_json_list, encode_pixels
from coseg.formats.images import decode_upright_rgb, open_image
from coseg.formats.results.aggregation import build_coco_header
from coseg.formats.results.encoding import encode_yolo_config, format_yolo_row
from coseg.formats.results.filenames import make_class_directory_names
from coseg.objects.matting import extract_cutout

YOLO_CONFIG = "data.yaml"


def write_yolo(context: ExportContext) -> None:
    stems = build_file_stems(context.images, flat=True)

    def write_image_files(image: DatasetImage) -> None:
        split, stem = context.splits[image.key], stems[image.key]
        context.write_image(image, f"{IMAGES}/{split}", stem)
        label = _encode_yolo_label(image)
        context.directory.write_image_file(f"labels/{split}/{stem}.txt", label, image.key, LABEL_ROLE)

    for _ in context.map_images("Writing photos", write_image_files, context.images):
        pass
    _write_yolo_config(context)


def _encode_yolo_label(image: DatasetImage) -> bytes:
    width, height = image.record.width, image.record.height
    return "".join(
        format_yolo_row(class_id, instance.compute_polygons(height, truncated=True), (width, height))
        for class_id, instance in image.load_instances()
    ).encode()


def read_yolo_class_names(root: Path) -> dict[int, str]:
    """Return the names in the `data.yaml` of `root` by class id, or none if it cannot be parsed."""
    with suppress(OSError, yaml.YAMLError, TypeError, KeyError, ValueError):
        names = yaml.safe_load((root / YOLO_CONFIG).read_bytes())["names"]
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(index) + 1: str(name) for index, name in pairs if name != f"unused_{int(index) + 1}"}
    return {}


def read_edited_class_names(context: ExportContext) -> dict[int, str]:
    """Return the classes that an edited `data.yaml` or COCO file lists, by id."""
    if context.directory.has_edits(YOLO_CONFIG):
        return read_yolo_class_names(context.directory.path)
    categories = (row for file in context.edits.files.values() for row in file.extras.get("categories", ()))
    return {row["id"]: row.get("name", "") for row in categories}


def read_added_class_names(context: ExportContext) -> dict[int, str]:
    """Return `read_edited_class_names` without the classes that the last export declared for a run."""
    exported_ids = {
        class_id
        for class_id, row in context.directory.catalog.classes.items()
        if class_id in context.previous_class_names and (row.fingerprints or row.merged_into)
    }
    return {key: name for key, name in read_edited_class_names(context).items() if key not in exported_ids}


def _write_yolo_config(context: ExportContext) -> None:
    """Write `data.yaml`. The user's other keys stay, while the classes and splits follow the data set."""
    directory = context.directory
    val_split = VAL if VAL in context.splits.values() else TRAIN  # Ultralytics requires one
    class_names = read_added_class_names(context) | context.class_names
    text = encode_yolo_config(class_names, f"{IMAGES}/{TRAIN}", f"{IMAGES}/{val_split}").decode()
    has_edits = directory.has_edits(YOLO_CONFIG)
    if has_edits:
        with suppress(yaml.YAMLError, TypeError, AttributeError, ValueError):  # it is then only backed up
            generated, edited_text = yaml.safe_load(text), (directory.path / YOLO_CONFIG).read_text()
            edited = yaml.safe_load(edited_text)
            merged = generated | edited
            if context.class_names != context.previous_class_names:
                merged["names"] = generated["names"]
                merged |= {"nc": len(generated["names"])} if "nc" in merged else {}
            if merged["val"] in [f"{IMAGES}/{split}" for split in SPLITS]:
                merged["val"] = generated["val"]
            text = edited_text if merged == edited else yaml.safe_dump(merged, allow_unicode=True)
    directory.write_shared_file(YOLO_CONFIG, [text], has_edits)


def write_coco(context: ExportContext) -> None:
    stems, annotation_ids = build_file_stems(context.images, flat=True), itertools.count(1)
    image_ids = {image.key: image_id for image_id, image in enumerate(context.images, 1)}
    added_image_ids = itertools.count(len(image_ids) + 1)

    def write_image_files(image: DatasetImage) -> tuple[str, Entry]:
        parent = f"{IMAGES}/{context.splits[image.key]}"
        return context.write_image(image, parent, stems[image.key]), _build_coco_entry(image)

    def select_entries(split: str) -> Iterator[tuple[int, str, Entry]]:
        images = [image for image in context.images if context.splits[image.key] == split]
        for image, (name, generated) in context.map_images(f"Writing {split}", write_image_files, images):
            if entry := context.edits.select_entry(image, generated):
                yield image_ids[image.key], name, entry
        for name, entry in context.edits.get_added_entries(COCO_FILES[split]).items():
            yield next(added_image_ids), name.removeprefix(f"{IMAGES}/{split}/"), entry

    def encode_annotations(split: str, image_rows: list[str]) -> Iterator[str]:
        for image_id, name, entry in select_entries(split):
            image_rows.append(json.dumps({"id": image_id, "file_name": name, **entry["image"]}))
            for row in entry["annotations"]:
                yield json.dumps({"id": next(annotation_ids), "image_id": image_id, **row})

    def encode_file(split: str) -> Iterator[str]:
        image_rows: list[str] = []
        yield json.dumps(_build_coco_header(context, split)).removesuffix("}") + ', "annotations": '
        yield from encode_json_list(encode_annotations(split, image_rows))
        yield ', "images": '
        yield from encode_json_list(image_rows)
        yield "}\n"

    for split, name in COCO_FILES.items():
        if split in context.splits.values() or context.edits.get_added_entries(name):
            context.directory.write_shared_file(name, encode_file(split), bool(context.edits.files))


def _build_coco_header(context: ExportContext, split: str) -> dict[str, object]:
    """Keep the user's top-level keys, and the categories that coseg lacks, to which edits may refer."""
    class_names = read_added_class_names(context) | context.class_names
    header = build_coco_header(dict(sorted(class_names.items())))
    return header | context.edits.get_extras(COCO_FILES[split]) | {"categories": header["categories"]}


def _build_coco_entry(image: DatasetImage) -> Entry:
    record = image.record
    annotations = [
        {
            "category_id": class_id,
            "segmentation": [
                polygon.ravel().tolist() for polygon in instance.compute_polygons(record.height)
            ],
            "area": instance.area,
            "bbox": instance.box_xywh,
            "iscrowd": 0,
            "score": instance.score,
        }
        for class_id, instance in image.load_instances()
    ]
    return {"image": {"width": record.width, "height": record.height}, "annotations": annotations}


def write_cutouts(context: ExportContext) -> None:
    """Write a transparent PNG for each instance, in a directory for its class."""
    directory, stems = context.directory, build_file_stems(context.images, flat=True)
    class_directories = make_class_directory_names(context.class_names)
    names_by_key = defaultdict(list)
    for name, file in directory.files.items():
        names_by_key[file.image_key].append(name)

    def write_image_files(image: DatasetImage) -> None:
        if image.run.id == LEGACY_RUN_ID:  # its instances are unknown
            for name in names_by_key[image.key]:
                directory.keep_file(name)
            return
        encoded = encode_cutouts(image.record)
        for instance_id, (class_id, _) in enumerate(image.load_instances(), 1):
            role = f"{CUTOUT_ROLE}-{instance_id}"
            content = next(encoded, None)
            if content is None and (previous := directory.find_file(image.key, role)):
                content = (directory.path / previous).read_bytes()
            if content is not None:
                name = f"{class_directories[class_id]}/{stems[image.key]}-{instance_id}.png"
                directory.write_image_file(name, content, image.key, role)

    for _ in context.map_images("Cutting out", write_image_files, context.images):
        pass


def encode_cutouts(record: RunImage) -> Iterator[bytes]:
    """Yield a PNG for each instance of `record`, or nothing if its run is not being exported."""
    if record.original and record.instance_count:
        with open_image(record.original) as image:
            pixels = decode_upright_rgb(image)
        for instance in record.load_instances():
            yield encode_pixels(extract_cutout(pixels, instance.decode_mask(record.height)), "PNG", image)
