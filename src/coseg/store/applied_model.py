"""The model of a `coseg apply` directory: its private copy, and whether another one has the same classes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from coseg.core.classes import ClassEdits, ClassMapping, ClassRecord, is_automatic_name
from coseg.errors import CosegError
from coseg.io import files, paths
from coseg.store.provenance import load_previous_run
from coseg.store.saved_model import ARRAYS_FILE, DESCRIPTION_FILE, read_model_description


def is_model_copy(output_directory: Path, model_directory: Path) -> bool:
    return model_directory.resolve().is_relative_to(output_directory.resolve())


def copy_model(output_directory: Path, model_directory: Path) -> None:
    """Copy `model_directory` into the state, so that reviews and updates do not depend on its source."""
    for name in (ARRAYS_FILE, DESCRIPTION_FILE):
        source, target = model_directory / name, output_directory / paths.APPLIED_MODEL / name
        if not target.is_file() or files.hash_file(target) != files.hash_file(source):
            files.write_bytes(target, source.read_bytes(), durable=True)


def select_applied_model(output_directory: Path, source: Path) -> Path:
    """Return `source` while it holds the model that was applied, and otherwise the directory's copy."""
    try:
        copy = read_model_description(_locate_copy(output_directory))
    except CosegError:
        return source
    applied_classes = (load_previous_run(output_directory) or {}).get("model_classes")
    with suppress(CosegError):
        current = read_model_description(source)
        mapping = ClassMapping.from_json(applied_classes) if applied_classes else copy.class_mapping
        if (current.sha256, current.class_mapping) == (copy.sha256, mapping):
            return source
    return copy.directory


def check_model_classes(
    output_directory: Path,
    model_directory: Path,
    previous_directory: Path,
    registry: Sequence[ClassRecord],
    edits: ClassEdits,
) -> None:
    """Raise CosegError if the model's ids mean other classes than they do in the stored corrections."""
    if is_model_copy(output_directory, model_directory):
        return
    model = read_model_description(model_directory)
    # Models of version 0.2 have no fingerprints, and are recognised by their location or their arrays.
    has_same_origin = model_directory.resolve() == previous_directory.resolve()
    with suppress(CosegError):
        has_same_origin |= (
            model.arrays_sha256 == read_model_description(_locate_copy(output_directory)).arrays_sha256
        )

    def is_same_class(record: ClassRecord) -> bool:
        name = model.class_mapping.names[record.id]
        fingerprint = model.class_mapping.fingerprints.get(record.id)
        if not is_automatic_name(name) and name in (record.name, edits.names.get(record.id)):
            return True
        if fingerprint and record.fingerprint:
            return fingerprint == record.fingerprint
        return has_same_origin and record.id not in edits.added

    # A class that a review added is in the registry only after the next run.
    records = {class_id: ClassRecord(class_id, name) for class_id, name in edits.names.items()}
    records |= {record.id: record for record in registry}
    shared_records = [
        record for class_id, record in sorted(records.items()) if class_id in model.class_mapping.names
    ]
    conflict = next((record for record in shared_records if not is_same_class(record)), None)
    if conflict or (registry and not shared_records):
        cause = f"the model {model_directory} has none of their classes"
        if conflict:
            cause = (
                f"their class {conflict.id} ({edits.names.get(conflict.id, conflict.name)}) is not class "
                f"{conflict.id} ({model.class_mapping.names[conflict.id]}) of {model_directory}"
            )
        raise CosegError(
            f"the corrections in {output_directory} are about the classes of another model: {cause}; "
            "apply this one into a new folder"
        )


def _locate_copy(output_directory: Path) -> Path:
    """Version 0.2 kept no copy but the published model, whose classes include the directory's edits."""
    copy = output_directory / paths.APPLIED_MODEL
    return copy if (copy / DESCRIPTION_FILE).is_file() else output_directory / paths.MODEL
