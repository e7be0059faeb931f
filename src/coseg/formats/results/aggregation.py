"""Combine the shards' export records into the tables of the whole set, and remove stale results.

The tables are `annotations.json`, `objects.parquet` and `photos.csv`.
"""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from coseg import __version__
from coseg.core.structures import ClassNames, ImageRecord
from coseg.formats.results import filenames
from coseg.formats.results.checksums import (
    DATASET_STEM,
    TABLES_STEM,
    list_moved_files,
    publish_files,
    remove_stale_files,
)
from coseg.formats.results.encoding import encode_yolo_config
from coseg.formats.results.export import (
    EMPTY,
    NOISE,
    SKIPPED,
    STATUSES,
    EncodedInstance,
    ExportTarget,
    ImageResult,
    read_results,
)
from coseg.formats.results.filenames import escape_name, get_mask_path
from coseg.io import paths
from coseg.io.files import PARTIAL_SUFFIX, replace_atomically


def build_coco_header(class_names: ClassNames) -> dict[str, object]:
    return {
        "info": {"description": "Cosegmentation by coseg", "version": __version__},
        "licenses": [],
        "categories": [
            {"id": class_id, "name": name, "supercategory": ""} for class_id, name in class_names.items()
        ],
    }


def write_coco(
    path: Path,
    class_names: ClassNames,
    images: Sequence[ImageRecord],
    instances: Iterable[tuple[int, EncodedInstance]],
) -> None:
    """Stream `instances`, each paired with its index in `images`, to a COCO file at `path`.

    Each annotation is on a separate line, on which `coseg.formats.datasets.source` relies.
    """
    header = build_coco_header(class_names) | {
        "images": [
            {"id": index + 1, "file_name": image.path, "width": image.width, "height": image.height}
            for index, image in enumerate(images)
            if not image.problem
        ],
    }
    with replace_atomically(path) as partial_file, partial_file.open("w", encoding="ascii") as file:
        file.write(json.dumps(header).removesuffix("}") + ', "annotations": [')
        for instance_id, (index, instance) in enumerate(instances, 1):
            annotation = {
                "id": instance_id,
                "image_id": index + 1,
                "category_id": instance.class_id,
                "segmentation": {
                    "size": [images[index].height, images[index].width],
                    "counts": instance.rle_counts,
                },
                "area": instance.area,
                "bbox": instance.box_xywh,
                "iscrowd": 0,
                "score": instance.confidence,
            }
            file.write((",\n" if instance_id > 1 else "\n") + json.dumps(annotation))
        file.write("\n]}\n")


ROW_GROUP_SIZE = 50_000
INSTANCE_SCHEMA = pa.schema(
    [
        ("id", pa.int64()),
        ("photo", pa.string()),
        ("class", pa.string()),
        *((name, pa.int64()) for name in ("class_id", "area", "x", "y", "width", "height")),
        ("confidence", pa.float64()),
    ],
    metadata={"schema": "1"},
)


def write_instance_table(
    path: Path,
    class_names: ClassNames,
    images: Sequence[ImageRecord],
    instances: Iterable[tuple[int, EncodedInstance]],
) -> None:
    """Stream `instances`, each paired with its index in `images`, to a Parquet file at `path`."""

    def encode_row(instance_id: int, image: ImageRecord, instance: EncodedInstance) -> str:
        names = escape_name(image.path), escape_name(class_names[instance.class_id])
        values = (
            instance_id,
            *names,
            instance.class_id,
            instance.area,
            *instance.box_xywh,
            instance.confidence,
        )
        return json.dumps(dict(zip(INSTANCE_SCHEMA.names, values, strict=True)))

    # Rows go through Arrow's JSON reader because `pa.array` imports pandas, which takes half a second.
    rows = (
        encode_row(instance_id, images[index], instance)
        for instance_id, (index, instance) in enumerate(instances, 1)
    )
    options = pyarrow.json.ParseOptions(explicit_schema=INSTANCE_SCHEMA)
    with (
        replace_atomically(path) as partial_file,
        partial_file.open("wb") as file,
        pyarrow.parquet.ParquetWriter(file, INSTANCE_SCHEMA) as writer,
    ):
        while lines := "\n".join(itertools.islice(rows, ROW_GROUP_SIZE)):
            writer.write_table(pyarrow.json.read_json(io.BytesIO(lines.encode()), parse_options=options))


STATUS_REASONS = {EMPTY: "no foreground found", NOISE: "its foreground does not recur in other groups"}
IMAGE_COLUMNS = (
    "photo",
    "group",
    "status",
    "reason",
    "confidence",
    "mask",
    "width",
    "height",
    "objects",
    "labelled",
)
FORMULA_PREFIXES = ("=", "+", "-", "@")


@dataclass(frozen=True, slots=True)
class ImageRow:
    """A row of photos.csv."""

    image_path: str
    group: str
    status: str
    reason: str
    confidence: float | None = None
    mask_path: str = ""
    width: int | None = None
    height: int | None = None
    instance_count: int = 0
    is_annotated: bool = False

    def list_cells(self) -> list[object]:
        """Return the values of `IMAGE_COLUMNS`."""
        return [
            self.image_path,
            self.group,
            self.status,
            self.reason,
            self.confidence,
            self.mask_path,
            self.width,
            self.height,
            self.instance_count,
            self.is_annotated,
        ]


def make_skipped_row(image: ImageRecord) -> ImageRow:
    return ImageRow(image.path, image.group, SKIPPED, image.problem)


def make_result_row(image: ImageRecord, result: ImageResult) -> ImageRow:
    return ImageRow(
        image.path,
        image.group,
        result.status,
        STATUS_REASONS.get(result.status, ""),
        result.confidence,
        get_mask_path(image.stem),
        image.width,
        image.height,
        len(result.instances),
        result.is_annotated,
    )


def write_image_table(path: Path, rows: Iterable[ImageRow]) -> None:
    with (
        replace_atomically(path) as partial_file,
        partial_file.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(IMAGE_COLUMNS)
        writer.writerows(map(_escape_formula, row.list_cells()) for row in rows)


def _escape_formula(value: object) -> object:
    """Return `value` with a leading apostrophe if a spreadsheet would run it as a formula."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(FORMULA_PREFIXES) or value.startswith(("\t", "\r"))
    return "'" * is_formula + escape_name(value)


@dataclass(frozen=True)
class ExportSummary:
    """Counts and edited files for the run's final message. Paths are relative to the output directory."""

    status_counts: dict[str, int]  # images with each of the four statuses
    class_counts: dict[str, int]  # images that show each class, by name
    edited_exports: list[str]  # edited LabelMe files, left in place
    moved_files: list[str]  # edited files that this run or an earlier one moved to `edited/`


def aggregate_results(
    target: ExportTarget,
    images: Sequence[ImageRecord],
    record_paths: Sequence[Path],
    other_paths: Sequence[str] = (),
) -> ExportSummary:
    """Publish the tables from the shards' `record_paths`. Nothing else may write results meanwhile.

    `other_paths` are published files that belong to no image and are not stale.
    """
    output_directory, class_names, formats = target.output_directory, target.class_names, target.formats
    _remove_partial_files(output_directory)
    rows = {index: make_skipped_row(image) for index, image in enumerate(images) if image.problem}
    class_counts = dict.fromkeys(class_names.values(), 0)
    disabled_prefixes = tuple(f"{name}/" for name in filenames.OPTIONAL_FORMATS if name not in formats)
    current_paths = {*other_paths, *paths.TABLES}
    for index, result in read_results(images, record_paths):
        rows[index] = make_result_row(images[index], result)
        current_paths.update(path for path in result.files if not path.startswith(disabled_prefixes))
        for name in {class_names[class_id] for class_id in result.class_ids}:
            class_counts[name] += 1

    def iterate_instances() -> Iterator[tuple[int, EncodedInstance]]:
        for index, result in read_results(images, record_paths):
            yield from ((index, instance) for instance in result.instances)

    partial_files = {name: output_directory / f".{name}{PARTIAL_SUFFIX}" for name in paths.TABLES}
    coco_file, instance_table, image_table = partial_files.values()
    write_coco(coco_file, class_names, images, iterate_instances())
    write_instance_table(instance_table, class_names, images, iterate_instances())
    write_image_table(image_table, (rows[index] for index in range(len(images))))
    publish_files(output_directory, TABLES_STEM, partial_files)
    for partial_file in partial_files.values():  # one remains if its table is unchanged
        partial_file.unlink(missing_ok=True)
    if filenames.YOLO in formats:
        publish_files(
            output_directory, DATASET_STEM, {filenames.YOLO_DATASET: encode_yolo_config(class_names)}
        )
        current_paths.add(filenames.YOLO_DATASET)
    edited_exports = remove_stale_files(output_directory, current_paths)
    status_counts = {status: sum(row.status == status for row in rows.values()) for status in STATUSES}
    return ExportSummary(status_counts, class_counts, edited_exports, list_moved_files(output_directory))


def _remove_partial_files(output_directory: Path) -> None:
    """Remove the temporary files that killed jobs left."""
    pattern = f".*{PARTIAL_SUFFIX}"
    names = *filenames.RESULT_DIRECTORIES, paths.WORK, paths.MODEL, paths.CORRECTIONS, paths.STATE, paths.LOGS
    nested_files = (file for name in names for file in (output_directory / name).rglob(pattern))
    for partial_file in [*output_directory.glob(pattern), *nested_files]:
        partial_file.unlink()
