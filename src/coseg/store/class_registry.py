"""The class registry: every class that an output directory has had, which keeps their ids stable."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from coseg.core.classes import ClassRecord
from coseg.core.structures import ImageRecord
from coseg.formats.discovery import assign_output_stems
from coseg.formats.results.filenames import get_mask_path
from coseg.io import paths
from coseg.io.files import load_json, load_optional_json, save_json
from coseg.method.class_matching import extract_reference_masks
from coseg.store.shards import KEY_LENGTH

MAX_LEGACY_MASKS = 400  # read to build the registry of a directory of schema 1


def save_registry(output_directory: Path, registry: Sequence[ClassRecord]) -> None:
    content = {"register": [record.to_json() for record in registry]}
    save_json(output_directory / paths.CLASS_REGISTRY, content, durable=True)


def load_registry(output_directory: Path) -> list[ClassRecord]:
    return _parse_records(load_json(output_directory / paths.CLASS_REGISTRY)["register"])


def recover_registry(
    output_directory: Path, provenance: Mapping[str, Any] | None, results_directory: Path
) -> list[ClassRecord]:
    """Return the registry of `output_directory`, or else that of the run with this `provenance`.

    Schema 1 had no registry, so one is built from that run's masks, which are in `results_directory`.
    """
    content = load_optional_json(output_directory / paths.CLASS_REGISTRY)
    if content and content["register"]:
        return _parse_records(content["register"])
    if not provenance or "register" in provenance:
        return _parse_records((provenance or {}).get("register", []))
    reference_masks = extract_reference_masks(_read_published_masks(provenance["inputs"], results_directory))
    is_discovered = provenance["config"]["k"] == "auto" and not provenance["labelled"]
    return [
        ClassRecord(class_id, name, [name], reference_masks.get(class_id, {}), is_discovered)
        for class_id, name in enumerate(provenance["classes"], 1)
    ]


def rekey_reference_masks(
    registry: Sequence[ClassRecord], previous_checksums: Mapping[str, str], images: Sequence[ImageRecord]
) -> list[ClassRecord]:
    """Move the reference masks of modified `images` to their new keys. `previous_checksums` are by path."""
    checksums = {image.digest for image in images}
    new_keys = {
        previous_checksums[image.path][:KEY_LENGTH]: image.digest[:KEY_LENGTH]
        for image in images
        if image.digest
        and image.path in previous_checksums
        and previous_checksums[image.path] not in checksums
    }
    return [
        dataclasses.replace(
            record,
            reference_masks={new_keys.get(key, key): mask for key, mask in record.reference_masks.items()},
        )
        for record in registry
    ]


def _parse_records(rows: Iterable[Mapping[str, Any]]) -> list[ClassRecord]:
    return list(map(ClassRecord.from_json, rows))


def _read_published_masks(
    image_checksums: Mapping[str, str], results_directory: Path
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each image's key and its (height, width) map of class ids."""
    from coseg.formats.images import ImageDecodeError, open_image

    stems = assign_output_stems(list(image_checksums))
    for checksum, stem in sorted(zip(image_checksums.values(), stems, strict=True))[:MAX_LEGACY_MASKS]:
        with suppress(ImageDecodeError), open_image(results_directory / get_mask_path(stem)) as mask:
            if mask.mode in ("P", "L"):
                yield checksum[:KEY_LENGTH], np.asarray(mask)
