"""Import the labels, compare them with those of earlier scans, and apply the changes to the classes."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from coseg.config import Config
from coseg.core.classes import ClassEdits, ClassRecord, is_automatic_name
from coseg.core.structures import BACKGROUND, Arrays, ImageRecord
from coseg.core.text import format_count, format_truncated_list
from coseg.errors import CosegError
from coseg.formats.discovery import list_label_files
from coseg.formats.labels import read_run_labels
from coseg.io import paths
from coseg.io.archive import save_archive
from coseg.objects.inputs import SizeStatistics
from coseg.store.annotation_history import (
    IGNORED,
    AnnotationHistory,
    ClassChecksums,
    hash_annotation,
    hash_label_files,
)
from coseg.store.annotations import pack_annotation
from coseg.store.shards import index_images_by_key


@dataclass(frozen=True)
class ScannedLabels:
    """The labels and the examples as one scan read them."""

    sources: list[str] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    checksums: dict[str, ClassChecksums] = field(default_factory=dict)  # by image key
    files_sha256: str | None = None
    change_time: float = 0  # the latest ctime of the files and sources, which moving an older file in updates
    write_times: dict[str, float] = field(default_factory=dict)  # the mtime of each image's labels, by path
    example_sources: list[str] = field(default_factory=list)
    example_change_time: float = 0  # as `change_time`, which is that of the labels alone
    example_keys: set[str] = field(default_factory=set)  # those of `checksums` that are example images
    has_point_examples: bool = False


@dataclass(frozen=True)
class LabelChanges:
    changed_keys: set[str]  # the images whose labels are new or differ
    new_names: dict[str, str]  # by old name, for classes that were renamed in the label files
    has_new_source: bool  # labels that this call names for the first time date from this call
    has_new_example_source: bool


def import_labels(
    output_directory: Path, config: Config, images: Sequence[ImageRecord], warnings: list[str]
) -> tuple[ScannedLabels, list[ImageRecord], SizeStatistics]:
    """Rasterise the labels and examples into the labels archive. Messages are appended to `warnings`.

    Return the labels' checksums, the `images` that are not label masks, and the annotated instances' sizes.
    """
    archive, sources, image_directory = output_directory / paths.LABELS, config.labels, config.photos
    assert image_directory
    if not config.annotation_sources:
        save_archive(archive, [])
        return ScannedLabels(), list(images), SizeStatistics()
    labels, shapeless_count = read_run_labels(
        sources, image_directory, images, config.shapeless, config.examples, config.has_partial_labels
    )
    if overridden_paths := sorted(labels.overridden_example_paths):
        warnings.append(f"Your labels override the examples of {format_truncated_list(overridden_paths)}.")
    if shapeless_count:
        warnings.append(
            f"Took {format_count(shapeless_count, 'label file')} without shapes as unlabelled photos; "
            "--shapeless empty takes them as empty."
        )
    _check_class_count(config, len(labels.classes))
    images = [image for image in images if image.path not in labels.mask_paths]
    labelled_paths, size_statistics, checksums = set(labels.paths), SizeStatistics(), {}
    example_paths, point_keys = labels.example_paths, set()

    def pack_labels(key: str, image: ImageRecord) -> Arrays:
        annotation = size_statistics.add_annotation(labels.make_annotation(image.path))
        if annotation.has_point_examples:
            point_keys.add(key)
        entry = pack_annotation(annotation, config.working_side)
        checksums[key] = hash_annotation(entry, labels.classes)
        return entry

    labelled_images = sorted(
        (key, image) for key, image in index_images_by_key(images).items() if image.path in labelled_paths
    )
    save_archive(archive, ((key, pack_labels(key, image)) for key, image in labelled_images))
    source_files = [file for source in sources for file in list_label_files(source)]
    example_files = [file for source in config.examples for file in list_label_files(source)]
    file_times = {str(file): file.stat().st_mtime for file in source_files}
    latest_time = max(file_times.values(), default=0)  # for an origin inside a file
    scanned_labels = ScannedLabels(
        sources=list(map(str, sources)),
        class_names=labels.classes,
        checksums=checksums,
        files_sha256=hash_label_files(
            [*source_files, *example_files], image_directory, (image.path for image in images if image.digest)
        ),
        change_time=_get_change_time([*sources, *source_files]),
        write_times={path: file_times.get(labels.get_origin(path), latest_time) for path in labelled_paths},
        example_sources=list(map(str, config.examples)),
        example_change_time=_get_change_time([*config.examples, *example_files]),
        example_keys={key for key, image in labelled_images if image.path in example_paths},
        has_point_examples=bool(point_keys),
    )
    return scanned_labels, images, size_statistics


def _get_change_time(file_paths: Sequence[Path]) -> float:
    return max((path.stat().st_ctime for path in file_paths), default=0)


def _check_class_count(config: Config, class_count: int) -> None:
    option = "labels" if config.labels else "examples"
    is_single_class = config.seeding["method"] == "rectangle"
    if config.k not in ("auto", class_count) and not is_single_class:
        raise CosegError(
            f"the {option} {config.annotation_sources[0]} have {class_count} classes, which fixes K; replace "
            f"-k {config.k} with -k auto, or pass --{option} none"
        )
    if class_count > 1 and is_single_class:
        raise CosegError(f"this preset finds one foreground, and the {option} have {class_count} classes")


def compare_labels(
    labels: ScannedLabels,
    history: AnnotationHistory,
    images: Mapping[str, ImageRecord],
    has_new_source: bool,
    has_new_example_source: bool,
) -> LabelChanges:
    """Find the differences from `history`, and record `labels` in it."""
    new_names = _find_renamed_classes(labels, history, images)
    history.rename_classes(new_names)
    changed_keys = {
        key
        for key, checksums in labels.checksums.items()
        if checksums != history.get_labels(key, images[key].path, key in labels.example_keys)
    }
    for key, checksums in labels.checksums.items():
        history.record_labels(key, images[key].path, checksums, key in labels.example_keys)
    history.class_names = labels.class_names or history.class_names
    return LabelChanges(changed_keys, new_names, has_new_source, has_new_example_source)


def _find_renamed_classes(
    labels: ScannedLabels, history: AnnotationHistory, images: Mapping[str, ImageRecord]
) -> dict[str, str]:
    """A class is renamed if all of its unchanged shapes have one other name, which no other class keeps."""
    successors: dict[str, set[str]] = defaultdict(set)
    for key, checksums in labels.checksums.items():
        previous = history.get_labels(key, images[key].path, key in labels.example_keys) or {}
        for old_name in previous.keys() & set(history.class_names):
            names = {name for name in checksums.keys() - {IGNORED} if checksums[name] == previous[old_name]}
            successors[old_name] |= names
    new_names = {old: min(names) for old, names in successors.items() if len(names) == 1 and old not in names}
    while invalid_names := [
        old
        for old, new in new_names.items()
        if (old in labels.class_names and old not in new_names.values())
        or (new in history.class_names and new not in new_names)
        or list(new_names.values()).count(new) > 1
    ]:
        new_names = {old: new for old, new in new_names.items() if old not in invalid_names}
    return new_names


def check_label_names(
    labels: ScannedLabels, changes: LabelChanges, registry: Sequence[ClassRecord], edits: ClassEdits
) -> None:
    """Refuse a name that means one class in the earlier labels, and may mean another in a new source."""
    if not (changes.has_new_source or changes.has_new_example_source):
        return
    old_names = {
        name for key in labels.checksums.keys() - changes.changed_keys for name in labels.checksums[key]
    }
    new_names = {name for key in changes.changed_keys for name in labels.checksums[key]}
    shared_names = (old_names & new_names) - set(changes.new_names.values())
    ids_by_name = {
        name: class_id for class_id, name in edits.names.items() if edits.resolve_id(class_id) == class_id
    }
    for record in registry:
        if record.name in shared_names and (class_id := ids_by_name.get(record.name, record.id)) != record.id:
            raise CosegError(
                f"'{record.name}' means class {record.id} in your earlier labels, but you have renamed class "
                f"{class_id} to '{record.name}', so it is ambiguous in the new ones; give the classes their "
                "present names in all label files, as `coseg classes` lists them"
            )


def rename_classes(
    registry: Sequence[ClassRecord], edits: ClassEdits, new_names: Mapping[str, str]
) -> tuple[list[ClassRecord], list[str]]:
    """Return the registry with the label files' `new_names`, which replace older names in `edits` too."""
    renamed, messages = [], []
    for record in registry:
        if name := new_names.get(record.name):
            if not is_automatic_name(name) and (old_name := edits.names.pop(record.id, record.name)) != name:
                messages.append(f"Renamed class {record.id} from {old_name} to {name}, as in your labels.")
            record = dataclasses.replace(record, name=name)
        renamed.append(record)
    return renamed, messages


def restore_dropped_classes(
    labels: ScannedLabels,
    changes: LabelChanges,
    registry: Sequence[ClassRecord],
    edits: ClassEdits,
    edits_file: Path,
) -> Iterator[str]:
    """Undo, in `edits`, the drop of each class that newer labels show, and yield a message for it."""
    change_time = max(labels.change_time, labels.example_change_time)
    has_new_source = changes.has_new_source or changes.has_new_example_source
    if not edits.dropped or (change_time < edits_file.stat().st_mtime and not has_new_source):
        return
    labelled_names = {name.casefold() for key in changes.changed_keys for name in labels.checksums[key]}
    current_names = {record.id: edits.names.get(record.id, record.name) for record in registry} | edits.names
    label_names = {record.id: record.name for record in registry}
    spellings = {
        class_id: {name.casefold(), label_names.get(class_id, name).casefold()}
        for class_id, name in current_names.items()
    }
    dropped_ids = [class_id for class_id in sorted(current_names) if edits.resolve_id(class_id) == BACKGROUND]
    labelled_names = labelled_names.difference(
        *(spellings[class_id] for class_id in current_names if class_id not in dropped_ids)
    )
    # A name in the labels means the class that the labels gave it to, before one that was renamed to it.
    ids_by_label_name = {
        label_names[class_id].casefold(): class_id for class_id in dropped_ids if class_id in label_names
    }
    for class_id in dropped_ids:
        if any(
            ids_by_label_name.get(name, class_id) == class_id for name in labelled_names & spellings[class_id]
        ):
            name = current_names[class_id]
            edits.dropped = [dropped for dropped in edits.dropped if dropped != class_id]
            edits.merged.pop(class_id, None)
            yield f"Restored the dropped class {class_id}, {name}, since your new labels show it."
