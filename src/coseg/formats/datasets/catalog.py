"""What a data set records about its runs, so that it can be rewritten without their output directories."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from coseg.core.masks import CroppedMask
from coseg.core.structures import BoxXYXY
from coseg.formats.labels.rle import decode_cropped_mask
from coseg.objects.polygons import trace_polygons

Json = dict[str, Any]

TRAIN = "train"
VAL = "val"
SPLITS = (TRAIN, VAL)
SPLIT_FORMATS = ("yolo", "coco")  # the formats that have splits
LEGACY_RUN_ID = 0  # owns what a journal of schema 2 lists, since that names no run


@dataclass(frozen=True)
class DatasetInstance:
    """An instance with an exact mask in `rle_counts`, or with `polygons` if it is from a legacy data set."""

    class_id: int
    score: float
    area: int
    box_xywh: list[int]
    rle_counts: str = ""  # COCO's compressed RLE
    polygons: list[list[float]] = field(default_factory=list)  # x, y, x, y, ...

    @property
    def box_xyxy(self) -> BoxXYXY:
        x, y, width, height = self.box_xywh
        return x, y, x + width, y + height

    def decode_mask(self, image_height: int) -> CroppedMask:
        return decode_cropped_mask(self.rle_counts, image_height, self.box_xywh)

    def compute_polygons(self, image_height: int, truncated: bool = False) -> list[np.ndarray]:
        if self.rle_counts:
            return trace_polygons(self.decode_mask(image_height), truncated)
        return [np.reshape(polygon, (-1, 2)) for polygon in self.polygons]

    def to_json(self) -> Json:
        shape = {"counts": self.rle_counts} if self.rle_counts else {"polygons": self.polygons}
        return {
            "class_id": self.class_id,
            "score": self.score,
            "area": self.area,
            "bbox": self.box_xywh,
        } | shape

    @classmethod
    def from_json(cls, row: Mapping[str, Any]) -> Self:
        shape = row.get("counts", ""), row.get("polygons", [])
        return cls(row["class_id"], row["score"], row["area"], row["bbox"], *shape)


@dataclass(eq=False)
class RunImage:
    """One run's result for one image, in that run's class ids. The instances stay on disk."""

    path: str  # relative to the run's image directory
    digest: str
    width: int
    height: int
    stem: str
    class_ids: set[int]
    instance_count: int
    load_instances: Callable[[], list[DatasetInstance]]
    original: Path | None = None  # set only for the runs that are being exported

    def to_json(self) -> Json:
        return {
            "path": self.path,
            "sha256": self.digest,
            "width": self.width,
            "height": self.height,
            "stem": self.stem,
            "instances": [instance.to_json() for instance in self.load_instances()],
        }

    @classmethod
    def from_json(cls, row: Mapping[str, Any], load_instances: Callable[[], list[DatasetInstance]]) -> Self:
        class_ids = {instance["class_id"] for instance in row["instances"]}
        fields = row["path"], row["sha256"], row["width"], row["height"], row["stem"]
        return cls(*fields, class_ids, len(row["instances"]), load_instances)


@dataclass
class SourceClass:
    """A class as its run last exported it, and the id that it has in the data set."""

    name: str
    fingerprint: str
    dataset_id: int
    aliases: set[str] = field(default_factory=set)  # see `Source.class_aliases`

    @property
    def identifiers(self) -> set[str]:
        """Two classes that share any of these are the same."""
        return {self.fingerprint, *self.aliases}


@dataclass(eq=False)
class Run:
    """A run that was exported to the data set."""

    id: int
    identity: str  # empty if the output directory was read-only
    # Relative to the data set, which may be sent to others.
    location: str
    image_location: str
    classes: dict[int, SourceClass] = field(default_factory=dict)  # by the run's class id
    images: list[RunImage] = field(default_factory=list)
    # The data set's thresholds for this run's instances, which `images` already satisfy.
    min_score: float = 0.0
    min_area: int = 0
    # Source to target, in the data set's ids: the merges since the run's last export. Not serialised.
    new_merges: dict[int, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "an earlier export" if self.id == LEGACY_RUN_ID else Path(self.location).name

    def to_json(self) -> Json:
        return {
            "id": self.id,
            "identity": self.identity,
            "location": self.location,
            "image_location": self.image_location,
            "min_score": self.min_score,
            "min_area": self.min_area,
            "classes": [
                {
                    "id": class_id,
                    "name": row.name,
                    "fingerprint": row.fingerprint,
                    "dataset_id": row.dataset_id,
                    "aliases": sorted(row.aliases),
                }
                for class_id, row in self.classes.items()
            ],
        }

    @classmethod
    def from_json(cls, row: Mapping[str, Any]) -> Self:
        classes = {
            entry["id"]: SourceClass(
                entry["name"], entry["fingerprint"], entry["dataset_id"], set(entry.get("aliases", ()))
            )
            for entry in row["classes"]
        }
        fields = row["id"], row["identity"], row["location"], row["image_location"], classes
        return cls(*fields, min_score=row.get("min_score", 0.0), min_area=row.get("min_area", 0))


@dataclass
class DatasetClass:
    name: str
    fingerprints: set[str] = field(default_factory=set)  # aliases too
    merged_into: int | None = None  # the id that edited labels get once no run has this class


@dataclass(eq=False)
class DatasetImage:
    """An image that the data set publishes, with the result of the run that exported it last."""

    key: str  # survives renaming, retouching and a change of run
    name: str  # the record's stem, made unique among the runs
    run: Run
    record: RunImage
    annotations_digest: str = ""  # of the entry that coseg generated for a shared annotation file

    @property
    def class_ids(self) -> set[int]:
        return {self.run.classes[class_id].dataset_id for class_id in self.record.class_ids}

    def load_instances(self) -> list[tuple[int, DatasetInstance]]:
        """Return each instance with its class id in the data set."""
        instances = self.record.load_instances()
        return [(self.run.classes[instance.class_id].dataset_id, instance) for instance in instances]

    def to_json(self) -> Json:
        return {"key": self.key, "name": self.name, "annotations_sha256": self.annotations_digest}


@dataclass
class Catalog:
    """The format, splits, classes, runs and images of a data set."""

    format: str = ""
    val_fraction: float | None = None
    splits: dict[str, str] = field(default_factory=dict)  # by digest, image key and "<run id>:<path>"
    classes: dict[int, DatasetClass] = field(default_factory=dict)  # retired ones too, to reserve their ids
    runs: list[Run] = field(default_factory=list)  # the most recently exported last
    images: list[DatasetImage] = field(default_factory=list)
    retained_ids: set[int] = field(default_factory=set)  # of the classes that only edited labels use

    def get_class_names(self) -> dict[int, str]:
        """Return the name of each class that some run has, by id."""
        class_ids = {row.dataset_id for run in self.runs for row in run.classes.values()}
        return {class_id: self.classes[class_id].name for class_id in sorted(class_ids)}

    def get_declared_class_names(self) -> dict[int, str]:
        """Return the name of each class that some run has or an edited label uses, by id."""
        class_ids = self.get_class_names().keys() | self.retained_ids
        return {class_id: self.classes[class_id].name for class_id in sorted(class_ids)}

    def to_json(self) -> Json:
        """Serialise all but the images, which have a journal line each."""
        return {
            "format": self.format,
            "val": self.val_fraction,
            "sides": dict(sorted(self.splits.items())),
            "classes": [
                {
                    "id": class_id,
                    "name": row.name,
                    "fingerprints": sorted(row.fingerprints),
                    "merged_into": row.merged_into,
                }
                for class_id, row in sorted(self.classes.items())
            ],
            "retained_ids": sorted(self.retained_ids),
            "runs": [run.to_json() for run in self.runs],
        }

    @classmethod
    def from_json(cls, header: Mapping[str, Any]) -> Self:
        classes = {
            row["id"]: DatasetClass(row["name"], set(row["fingerprints"]), row.get("merged_into"))
            for row in header.get("classes", ())
        }
        runs = [Run.from_json(row) for row in header.get("runs", ())]
        fields = header.get("format", ""), header.get("val"), header.get("sides", {})
        return cls(*fields, classes, runs, retained_ids=set(header.get("retained_ids", ())))
