"""The records in `work/` that any job may read: the scan's `Plan`, and the run's `InputDirectories`.

Every job is a new process, so this module imports neither pydantic, YAML nor numpy. The stored keys are named
after the fields, and rules select them with `declare_settings`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coseg.core.classes import ClassEdits
from coseg.errors import DamagedFileError
from coseg.io import paths
from coseg.io.files import hash_json, load_json


@dataclass(frozen=True)
class ScanRequest:
    """Signatures of all that the scan reads. The scan runs again when any of them changes."""

    settings_signature: str = ""
    images_signature: str | None = None  # None if the directory does not exist
    label_signatures: list[str] = field(default_factory=list)  # for each source of labels or of edits
    exports_signature: str = ""
    corrections_signature: str | None = None  # None if the directory does not exist

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> ScanRequest:
        return cls(
            settings_signature=content["settings_signature"],
            images_signature=content["images_signature"],
            label_signatures=content["label_signatures"],
            exports_signature=content["exports_signature"],
            corrections_signature=content["corrections_signature"],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "settings_signature": self.settings_signature,
            "images_signature": self.images_signature,
            "label_signatures": self.label_signatures,
            "exports_signature": self.exports_signature,
            "corrections_signature": self.corrections_signature,
        }


@dataclass(frozen=True)
class Plan:
    """The result of the scan. The defaults stand in while Snakemake builds its DAG before the scan."""

    request: ScanRequest = field(default_factory=ScanRequest)
    start_time: float = 0  # of the invocation that ran the scan
    seed: int = 0
    warnings: list[str] = field(default_factory=list)  # valid for as long as the inputs are unchanged
    changes: list[str] = field(default_factory=list)  # messages about what this scan did

    image_count: int = 0  # of readable images
    images_sha256: str = ""
    first_key_by_shard: dict[str, str] = field(default_factory=dict)  # in key order

    class_names: list[str] = field(default_factory=list)  # of the labels
    labels_sha256: str = ""  # of the rasterised labels
    label_files_sha256: str | None = None

    corrections_sha256: str = ""  # of what the corrections contribute to training
    correction_checksums: dict[str, str] = field(default_factory=dict)  # of the files in use, by path
    corrected_class_ids: list[int] = field(default_factory=list)
    class_edits: ClassEdits = field(default_factory=ClassEdits)

    instance_size: float | None = None  # of a typical annotated instance, if the run trains on them
    index_patch_count: int | None = None  # all that the proposal index depends on of `instance_size`
    detection_networks: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Plan:
        return cls(
            request=ScanRequest.from_json(content["request"]),
            start_time=content["start_time"],
            seed=content["seed"],
            warnings=content["warnings"],
            changes=content["changes"],
            image_count=content["image_count"],
            images_sha256=content["images_sha256"],
            first_key_by_shard=content["first_key_by_shard"],
            class_names=content["class_names"],
            labels_sha256=content["labels_sha256"],
            label_files_sha256=content["label_files_sha256"],
            corrections_sha256=content["corrections_sha256"],
            correction_checksums=content["correction_checksums"],
            corrected_class_ids=content["corrected_class_ids"],
            class_edits=ClassEdits.from_json(content["class_edits"]),
            instance_size=content["instance_size"],
            index_patch_count=content.get("index_patch_count"),
            detection_networks=content["detection_networks"],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "request": self.request.to_json(),
            "start_time": self.start_time,
            "seed": self.seed,
            "warnings": self.warnings,
            "changes": self.changes,
            "image_count": self.image_count,
            "images_sha256": self.images_sha256,
            "first_key_by_shard": self.first_key_by_shard,
            "class_names": self.class_names,
            "labels_sha256": self.labels_sha256,
            "label_files_sha256": self.label_files_sha256,
            "corrections_sha256": self.corrections_sha256,
            "correction_checksums": self.correction_checksums,
            "correction_checksums_sha256": hash_json(self.correction_checksums),
            "corrected_class_ids": self.corrected_class_ids,
            "class_edits": self.class_edits.to_json(),
            "instance_size": self.instance_size,
            "index_patch_count": self.index_patch_count,
            "detection_networks": self.detection_networks,
        }


@dataclass(frozen=True)
class InputDirectories:
    """The part of the `Invocation` that a job can read without validating the config.

    No rule declares these paths as settings, so moving either directory recomputes nothing.
    """

    image_directory: Path
    cache_directory: Path | None

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> InputDirectories:
        cache_directory = content["cache_directory"]
        return cls(Path(content["image_directory"]), Path(cache_directory) if cache_directory else None)

    def to_json(self) -> dict[str, Any]:
        return {
            "image_directory": str(self.image_directory),
            "cache_directory": str(self.cache_directory) if self.cache_directory else None,
        }


def load_input_directories(output_directory: Path) -> InputDirectories:
    return InputDirectories.from_json(load_json(output_directory / paths.INVOCATION)["input_directories"])


def load_plan(output_directory: Path) -> Plan:
    """Raise DamagedFileError if the plan is missing or corrupt, or has the keys of another version."""
    path = output_directory / paths.PLAN
    with suppress(KeyError, TypeError):
        return Plan.from_json(load_json(path))
    raise DamagedFileError(path)


def load_scanned_request(output_directory: Path) -> ScanRequest | None:
    """Return the request of the last scan, or None if there is no valid plan."""
    with suppress(DamagedFileError):
        return load_plan(output_directory).request
    return None
