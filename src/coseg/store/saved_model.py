"""A model directory: the description `model.json`, and `arrays.npz`. Neither holds pickled objects."""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coseg import __version__
from coseg.core import settings
from coseg.core.classes import ClassMapping
from coseg.errors import CosegError, DamagedFileError
from coseg.io import paths
from coseg.io.files import hash_file, hash_json

if TYPE_CHECKING:  # the Snakefile reads descriptions, and starts sooner without numpy
    from coseg.method.inference import ModelState

FORMAT_VERSION = 2
DESCRIPTION_FILE = "model.json"
ARRAYS_FILE = "arrays.npz"


@dataclass(frozen=True)
class ModelDescription:
    """The validated content of `model.json`."""

    directory: Path
    method: settings.Method
    weight_checksums: dict[str, str]  # the SHA-256 of each network's weights
    class_mapping: ClassMapping
    arrays_sha256: str
    has_fitted_detector: bool  # whether the model holds a fitted InstanceDetector
    format_version: int

    @property
    def sha256(self) -> str:
        """A checksum of all that decides the results, apart from the classes' ids and names."""
        return hash_json([self.arrays_sha256, self.method])

    def check_unchanged(self, expected_sha256: str) -> None:
        if self.sha256 != expected_sha256:
            raise CosegError(f"the model {self.directory} changed during the run; run the same command again")

    def check_weights(self, weight_checksums: Mapping[str, str]) -> None:
        """Raise CosegError unless the model was fitted with the weights that have `weight_checksums`."""
        for network, sha256 in weight_checksums.items():
            if self.weight_checksums.get(network) != sha256:
                raise CosegError(
                    f"the model {self.directory} was made with other weights (SHA-256 "
                    f"{self.weight_checksums.get(network)}); pass their folder as --weights"
                )


def encode_model(state: ModelState) -> dict[str, bytes]:
    """Return the content of each file of the model, by file name."""
    from coseg.io.archive import write_archive

    arrays = io.BytesIO()
    write_archive(arrays, state.entries.items())
    content = {
        "method": dict(sorted(state.method.items())),
        "weights_sha256": state.weight_checksums,
        "classes": state.class_mapping.to_json(),
        "learned_objects": state.has_fitted_detector,
        "arrays_sha256": hashlib.sha256(arrays.getbuffer()).hexdigest(),
    }
    document = {"format": FORMAT_VERSION, "coseg": __version__, **content, "sha256": hash_json(content)}
    return {ARRAYS_FILE: arrays.getvalue(), DESCRIPTION_FILE: json.dumps(document, indent=1).encode()}


def read_model_description(path: Path) -> ModelDescription:
    """Validate the model at `path`, which is a model directory or an output directory."""
    candidates = path, path / paths.MODEL
    directory = next(
        (candidate for candidate in candidates if (candidate / DESCRIPTION_FILE).is_file()), None
    )
    if directory is None:
        advice = "; run coseg on it again to write one" if (path / paths.PROVENANCE).is_file() else ""
        raise CosegError(f"{path} holds no coseg model: it has no {DESCRIPTION_FILE}{advice}")
    try:
        content: dict[str, Any] = json.loads((directory / DESCRIPTION_FILE).read_bytes())
        version, coseg_version = content.pop("format"), content.pop("coseg")
        if version > FORMAT_VERSION:
            raise CosegError(
                f"the model {directory} has format {version}, from coseg {coseg_version}, and this coseg "
                f"reads up to {FORMAT_VERSION}; upgrade coseg"
            )
        is_intact = content.pop("sha256") == hash_json(content)
    except ValueError, KeyError, TypeError, AttributeError:
        is_intact = False
    if not is_intact:
        raise _make_damage_error(directory, DESCRIPTION_FILE)
    if (
        not (directory / ARRAYS_FILE).is_file()
        or hash_file(directory / ARRAYS_FILE) != content["arrays_sha256"]
    ):
        raise _make_damage_error(directory, ARRAYS_FILE)
    return ModelDescription(
        directory,
        content["method"],
        content["weights_sha256"],
        ClassMapping.from_json(content["classes"]),
        content["arrays_sha256"],
        content["learned_objects"],
        version,
    )


def read_model_state(description: ModelDescription) -> ModelState:
    from coseg.io.archive import read_archive
    from coseg.method.inference import ModelState
    from coseg.store.model_migration import migrate_format_1

    try:
        entries = read_archive(description.directory / ARRAYS_FILE)
    except DamagedFileError:
        raise _make_damage_error(description.directory, ARRAYS_FILE) from None
    if description.format_version == 1:
        migrate_format_1(entries)
    return ModelState(description.method, description.weight_checksums, description.class_mapping, entries)


def _make_damage_error(directory: Path, file_name: str) -> CosegError:
    return CosegError(
        f"the model {directory} is damaged: its {file_name} is missing, cut short or changed; "
        "copy it again, or delete it and rerun the run that made it"
    )
