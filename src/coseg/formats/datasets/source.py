"""A finished run as the input of an export: its instances, and the identity of its output directory."""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from coseg.core.classes import ClassEdits
from coseg.core.structures import ClassNames, ImageRecord
from coseg.errors import CosegError
from coseg.formats.datasets.catalog import DatasetInstance, RunImage
from coseg.io import paths
from coseg.io.files import write_bytes

# Holds a random identifier that distinguishes an output directory from a later one at the same path.
IDENTITY_FILE = f"{paths.STATE}/identity"


@dataclass(eq=False)
class Source:
    """A context manager that indexes a run's `annotations.json`, to read it one image at a time.

    The file stays open, so a run that replaces it meanwhile changes nothing here.
    """

    output_directory: Path
    image_directory: Path
    image_records: Sequence[ImageRecord]
    selected_paths: Collection[str]  # of the images to export
    class_names: ClassNames
    class_fingerprints: Mapping[int, str]
    # A class's id with the checksum of the model's arrays, which a run shares with its `apply` directories.
    # It relates the classes of version 0.2, which have no fingerprints.
    class_aliases: Mapping[int, str]
    class_edits: ClassEdits
    is_applied: bool  # whether `coseg apply` wrote it
    labelled_paths: Collection[str]  # of the images with labels or a correction
    example_paths: Collection[str]
    # The thresholds that the run has applied.
    min_score: float
    min_area: int
    origin: Source | None = None  # the run whose model was applied, if it still exists; not entered
    images: list[RunImage] = field(init=False, default_factory=list)  # selected or not

    @property
    def selected_images(self) -> list[RunImage]:
        return [image for image in self.images if image.path in self.selected_paths]

    def __enter__(self) -> Self:
        path = self.output_directory / paths.TABLES[0]
        records = [record for record in self.image_records if not record.problem]
        spans: dict[str, array] = defaultdict(lambda: array("q"))  # each line's offset and length
        class_ids: dict[str, set[int]] = defaultdict(set)
        try:
            with path.open("rb") as file:
                header = json.loads(file.readline() + b"]}")
                names = {image["id"]: image["file_name"] for image in header["images"]}
                if not {record.path for record in records} <= set(names.values()):
                    raise ValueError("an image is missing")
                while (line := file.readline()).rstrip() != b"]}":
                    annotation = _parse_line(line)
                    if annotation["category_id"] not in self.class_names:
                        raise ValueError("a class is unknown")
                    spans[names[annotation["image_id"]]].extend((file.tell() - len(line), len(line)))
                    class_ids[names[annotation["image_id"]]].add(annotation["category_id"])
                self._descriptor = os.dup(file.fileno())
        except FileNotFoundError, ValueError, KeyError, TypeError:
            raise CosegError(
                f"{path} is missing, or is not as the run wrote it; move it away, and run coseg again"
            ) from None
        self.images = [
            RunImage(
                record.path,
                record.digest,
                record.width,
                record.height,
                record.stem,
                class_ids[record.path],
                len(spans[record.path]) // 2,
                partial(self._load_instances, spans[record.path]),
                self.image_directory / record.path,
            )
            for record in records
        ]
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def _load_instances(self, spans: array) -> list[DatasetInstance]:
        rows = (
            _parse_line(os.pread(self._descriptor, length, offset))
            for offset, length in zip(spans[::2], spans[1::2], strict=True)
        )
        return [
            DatasetInstance(
                row["category_id"], row["score"], row["area"], row["bbox"], row["segmentation"]["counts"]
            )
            for row in rows
        ]


def _parse_line(line: bytes) -> dict[str, Any]:
    return json.loads(line.rstrip(b",\r\n"))


def read_identity(output_directory: Path) -> str:
    """Return the identifier of `output_directory`, or an empty string if it has none."""
    with suppress(OSError, ValueError):
        return (output_directory / IDENTITY_FILE).read_text().strip()
    return ""


def ensure_identity(output_directory: Path) -> str:
    """Return the identifier, creating it if needed. It is empty if `output_directory` is read-only."""
    if not read_identity(output_directory):
        with suppress(OSError):
            write_bytes(output_directory / IDENTITY_FILE, f"{os.urandom(16).hex()}\n".encode())
    return read_identity(output_directory)
