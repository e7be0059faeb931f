"""Finished runs as a self-contained data set, for a trainer, an annotation editor or a catalogue."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from coseg.core.parallel import count_usable_cores
from coseg.core.structures import MAX_CLASSES
from coseg.core.text import format_count, format_truncated_list
from coseg.errors import CosegError
from coseg.formats.datasets import legacy, preannotations, training_sets
from coseg.formats.datasets.annotation_files import AnnotationEdits
from coseg.formats.datasets.catalog import SPLIT_FORMATS, SPLITS, DatasetClass, Run, RunImage
from coseg.formats.datasets.class_merging import merge_classes
from coseg.formats.datasets.directory import IMAGE_ROLE, LABEL_ROLE, DatasetDirectory
from coseg.formats.datasets.edited_labels import update_edited_labels
from coseg.formats.datasets.run_merging import publish_images, register_run
from coseg.formats.datasets.source import Source
from coseg.formats.datasets.splitting import update_splits
from coseg.formats.datasets.thresholds import ThresholdRequest, apply_thresholds
from coseg.formats.datasets.writing import ExportContext, WorkerPool
from coseg.io.files import hash_file

WRITERS: dict[str, Callable[[ExportContext], None]] = {
    "yolo": training_sets.write_yolo,
    "coco": training_sets.write_coco,
    "cvat": preannotations.write_cvat,
    "label-studio": preannotations.write_label_studio,
    "cutouts": training_sets.write_cutouts,
}
DEFAULT_VAL_FRACTION = 0.2


@dataclass(frozen=True)
class Dataset:
    """The whole data set after an export. The field names are public, and `str` gives the final message."""

    folder: Path
    photos: int
    objects: int
    sides: dict[str, str]  # "train" or "val" by each image's path in its run; empty without a split
    notices: list[str]

    def __str__(self) -> str:
        sizes = [f"{split} {list(self.sides.values()).count(split)}" for split in SPLITS]
        split_sizes = f" ({', '.join(sizes)})" if self.sides else ""
        counts = (
            f"{format_count(self.objects, 'object')} of {format_count(self.photos, 'photo')}{split_sizes}"
        )
        return "\n".join([f"Wrote {counts} to {self.folder}", *self.notices])


def write_dataset(
    sources: Sequence[Source],
    path: Path,
    dataset_format: str,
    val_fraction: float | None,
    thresholds: ThresholdRequest,
    cores: int | None,
    progress: bool,
) -> Dataset:
    """Add `sources` to the data set at `path`, or update them in it. An error leaves it unchanged."""
    if dataset_format not in WRITERS:
        raise CosegError(f"the format must be one of {', '.join(WRITERS)}, not '{dataset_format}'")
    if val_fraction is not None and not 0 <= val_fraction < 1:
        raise CosegError(
            f"--val is a fraction from 0 to below 1, such as {DEFAULT_VAL_FRACTION}, not {val_fraction:g}"
        )
    workers = WorkerPool(cores or count_usable_cores(), progress)
    with DatasetDirectory(path) as directory:
        for source in sources:
            _check_originals(source, workers)
        catalog = directory.catalog
        unreadable = legacy.migrate_catalog(directory) if directory.files and not catalog.format else set()
        edits = AnnotationEdits(directory, dataset_format)
        context = ExportContext(directory, workers, edits, catalog.get_declared_class_names(), {})
        new_digests = _find_new_digests(directory, sources)
        warnings = _merge_sources(context, sources, dataset_format, thresholds, unreadable)
        if dataset_format in SPLIT_FORMATS:
            if val_fraction is None:
                val_fraction = DEFAULT_VAL_FRACTION if catalog.val_fraction is None else catalog.val_fraction
            warnings += update_splits(context, val_fraction, new_digests)
        elif val_fraction:
            warnings.append(f"A {dataset_format} data set has no split, so --val had no effect.")
        warnings += update_edited_labels(context)
        directory.begin()
        WRITERS[dataset_format](context)
        for name in sorted(edits.find_files_with_unused_edits() | edits.rewritten_files):
            directory.back_up(name)
        directory.commit()
    instance_count = sum(image.record.instance_count for image in catalog.images)
    warnings += _build_file_warnings(context)
    return Dataset(path, len(catalog.images), instance_count, _get_splits_by_path(context), warnings)


def _check_originals(source: Source, workers: WorkerPool) -> None:
    root = source.image_directory
    if not root.is_dir():
        raise CosegError(
            f"the run's photo directory {root} is gone; put it back, or run coseg on its new path"
        )

    def find_problem(image: RunImage) -> str:
        if not (root / image.path).is_file():
            return "is missing"
        return "" if hash_file(root / image.path) == image.digest else "has changed"

    problems = workers.map_items("Checking photos", find_problem, source.selected_images)
    if stale := [f"{image.path} {problem}" for image, problem in problems if problem]:
        raise CosegError(
            f"since the run, in {root}, {format_truncated_list(stale)}; put them back, or run coseg again"
        )


def _find_new_digests(directory: DatasetDirectory, sources: Sequence[Source]) -> list[set[str]]:
    """Return the images that each of `sources` is the first to add."""
    known, new_digests = {image.record.digest for image in directory.catalog.images}, []
    for source in sources:
        new_digests.append({image.digest for image in source.selected_images} - known)
        known |= new_digests[-1]
    return new_digests


def _merge_sources(
    context: ExportContext,
    sources: Sequence[Source],
    dataset_format: str,
    thresholds: ThresholdRequest,
    unreadable: Collection[RunImage],
) -> list[str]:
    """Update the catalog in memory, and return warnings. `unreadable` legacy images lack annotations."""
    directory, catalog = context.directory, context.directory.catalog
    exported: dict[Run, Source] = {}
    threshold_warnings = []
    for source in sources:
        run = register_run(catalog, source, directory.path, exported)
        threshold_warnings += apply_thresholds(run, source, thresholds)
        legacy.take_over_images(directory, run, source)
        exported[run] = source
    for origin in filter(None, (source.origin for source in sources)):
        legacy.link_origin(directory, origin)
    images = publish_images(directory)
    retained = [image for image in images if image.run not in exported]
    run_names = format_truncated_list(list(dict.fromkeys(image.run.name for image in retained)))
    if retained and catalog.format != dataset_format and "cutouts" in (catalog.format, dataset_format):
        raise CosegError(
            f"changing {directory.path} from {catalog.format} to {dataset_format} would lose the photos of "
            f"{run_names}; pass all its output directories together, or export to a new directory"
        )
    if unlabelled := [image.record.path for image in retained if image.record in unreadable]:
        raise CosegError(
            f"the annotations of {format_truncated_list(unlabelled)} in {directory.path} are missing or "
            "unreadable; pass the output directory that they came from too, or delete those photos from the "
            "data set"
        )
    deleted = {
        image.record
        for image in retained
        if dataset_format != "cutouts" and not directory.find_file(image.key, IMAGE_ROLE)
    }
    deleted_digests = {record.digest for record in deleted}
    catalog.format = dataset_format
    catalog.images = [image for image in images if image.record not in deleted]
    deleted_digests -= {image.record.digest for image in catalog.images}
    for run in catalog.runs:
        run.images = [row for row in run.images if row not in deleted and row.digest not in deleted_digests]
    catalog.runs = [run for run in catalog.runs if run.images]
    exported = {run: source for run, source in exported.items() if run.images}

    has_edits = bool(context.edits.files) or any(
        file.role == LABEL_ROLE and directory.is_edited(name) for name, file in directory.files.items()
    )
    for class_id, name in training_sets.read_edited_class_names(context).items():
        if 0 < class_id <= MAX_CLASSES:  # reserves the id of a class that the user added
            row = catalog.classes.setdefault(class_id, DatasetClass(name))
            if class_id not in context.previous_class_names:  # possibly the id of a merged or dropped class
                catalog.classes[class_id] = DatasetClass(
                    name, row.fingerprints if row.name == name else set()
                )
    warnings = merge_classes(catalog, exported, reuse_retired_ids=not has_edits) + threshold_warnings
    if len(retained) > len(deleted):
        warnings.insert(
            0, f"That includes {format_count(len(retained) - len(deleted), 'photo')} kept from {run_names}."
        )
    if deleted:
        paths = format_truncated_list(sorted(record.path for record in deleted))
        warnings.append(f"Dropped the labels of photos that you deleted from the data set: {paths}.")
    return warnings


def _get_splits_by_path(context: ExportContext) -> dict[str, str]:
    splits: dict[str, str] = {}
    for image in context.images if context.splits else ():
        path = image.record.path
        unique_path = image.name + PurePosixPath(path).suffix if path in splits else path
        splits[unique_path] = context.splits[image.key]
    return splits


def _build_file_warnings(context: ExportContext) -> list[str]:
    directory, warnings = context.directory, []
    if directory.removed_count:
        warnings.append(
            f"Removed {format_count(directory.removed_count, 'file')} that an earlier export wrote."
        )
    if directory.user_files:
        names = format_truncated_list(sorted(directory.user_files))
        warnings.append(f"Kept your version of {names}. Delete one to get coseg's.")
    if context.edits.edited_images:
        names = format_truncated_list(sorted(context.edits.edited_images))
        warnings.append(
            f"Kept your edits to the annotations of {names}. Delete the annotation file to get coseg's."
        )
    if directory.backups:
        names = format_truncated_list(sorted(directory.backups))
        warnings.append(f"Backed up edited files that were replaced or removed: {names}.")
    return warnings
