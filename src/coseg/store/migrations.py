"""Upgrade an output directory that versions 0.1 and 0.2 wrote, whose state is in `work/`."""

import shutil
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from coseg.errors import CosegError, DamagedFileError
from coseg.formats.discovery import assign_output_stems, fold_name
from coseg.formats.results import filenames
from coseg.formats.results.checksums import DATASET_STEM, MODEL_STEM, TABLES_STEM, record_checksums
from coseg.io import files, paths
from coseg.store.provenance import load_previous_run
from coseg.store.saved_model import ARRAYS_FILE, DESCRIPTION_FILE, read_model_description
from coseg.store.state import begin_update, has_complete_results, locate_state_file


def migrate_state(output_directory: Path) -> None:
    """Move the state to `paths.STATE`. The caller holds the lock. An interrupted call can be repeated."""
    provenance = load_previous_run(output_directory)
    if provenance and "fingerprints" not in provenance and not (output_directory / paths.SETTINGS).exists():
        if not has_complete_results(output_directory):
            begin_update(output_directory, [])
        _record_label_checksums(output_directory, provenance["inputs"])
        has_checksums = locate_state_file(output_directory, paths.CHECKSUMS).exists()
        if not has_checksums and (output_directory / paths.PROVENANCE).exists():
            _recover_result_checksums(output_directory, provenance["inputs"])
    for path in (paths.CHECKSUMS, paths.CLASS_REGISTRY, paths.PREVIOUS_PROVENANCE, paths.PUBLISHED_MANIFEST):
        source, target = locate_state_file(output_directory, path), output_directory / path
        if source != target:
            files.remove_path(target)
            target.parent.mkdir(exist_ok=True)
            shutil.move(source, target)
    if provenance and "fingerprints" not in provenance:
        _record_table_checksums(output_directory)


def _record_label_checksums(output_directory: Path, image_checksums: dict[str, str]) -> None:
    from coseg.io.archive import load_archive
    from coseg.store.annotation_history import AnnotationHistory, hash_annotation, save_history
    from coseg.store.shards import generate_image_keys

    # Not `load_plan`: this file has the keys of version 0.2.
    plan = files.load_optional_json(output_directory / paths.PLAN)
    if not plan or "correction_files" not in plan:  # schema 1 had no corrections for labels to supersede
        return
    history = AnnotationHistory(class_names=plan["classes"])
    image_paths = dict(zip(generate_image_keys(image_checksums.values()), image_checksums, strict=True))
    with suppress(DamagedFileError):
        for key, entry in load_archive(output_directory / paths.LABELS).items():
            history.record_labels(key, image_paths.get(key, key), hash_annotation(entry, plan["classes"]))
        save_history(output_directory, history)


def _recover_result_checksums(output_directory: Path, image_checksums: dict[str, str]) -> None:
    """Record the unedited results of a directory whose checksums were deleted along with `work/`.

    Masks and LabelMe files are verified by content. Other results are unedited if older than the provenance.
    """
    import numpy as np

    from coseg.formats.labels import labelme
    from coseg.formats.labels.mask_decoding import read_codes
    from coseg.formats.labels.parsing import read_json_object, wrap_file_errors

    areas: dict[str, Counter[int]] = defaultdict(Counter)  # by image path and class id
    with suppress(CosegError, KeyError, TypeError):
        coco = read_json_object(output_directory / paths.TABLES[0])
        image_paths = {image["id"]: image["file_name"] for image in coco["images"]}
        for annotation in coco["annotations"]:
            areas[image_paths[annotation["image_id"]]][annotation["category_id"]] += annotation["area"]
    finish_time = (output_directory / paths.PROVENANCE).stat().st_mtime

    def is_unedited(path: str, image_path: str) -> bool:
        file = output_directory / path
        with suppress(CosegError), wrap_file_errors(file):
            if path.startswith(filenames.MASKS):
                codes = read_codes(file)
                class_ids, counts = np.unique(codes[codes > 0], return_counts=True)
                return dict(zip(class_ids.tolist(), counts.tolist(), strict=True)) == areas[image_path]
            if path.startswith(filenames.LABELME):
                document = labelme.read_document(file)
                return document.coseg is not None and document.digest == document.coseg.shapes_sha256
            return file.stat().st_mtime <= finish_time or path.startswith(filenames.PREVIEWS)
        return False

    class_directories = [directory.name for directory in (output_directory / filenames.CUTOUTS).glob("*/")]
    for image_path, stem in zip(image_checksums, assign_output_stems(list(image_checksums)), strict=True):
        results = [
            filenames.get_mask_path(stem),
            filenames.get_labelme_path(stem),
            filenames.get_yolo_path(stem),
            *filenames.get_preview_paths(stem),
            *(filenames.get_cutout_path(directory, stem) for directory in class_directories),
        ]
        record_checksums(
            output_directory, fold_name(stem), [path for path in results if is_unedited(path, image_path)]
        )
    with suppress(CosegError):  # a model verifies itself
        read_model_description(output_directory / paths.MODEL)
        record_checksums(
            output_directory,
            MODEL_STEM,
            [f"{paths.MODEL}/{name}" for name in (ARRAYS_FILE, DESCRIPTION_FILE)],
        )
    if is_unedited(filenames.YOLO_DATASET, ""):
        record_checksums(output_directory, DATASET_STEM, [filenames.YOLO_DATASET])


def _record_table_checksums(output_directory: Path) -> None:
    """The tables had no checksums. A run writes them before these files, so a newer one was edited."""
    later_files = (output_directory / path for path in (paths.PROVENANCE, paths.SUMMARY))
    finish_time = max((file.stat().st_mtime for file in later_files if file.exists()), default=0)
    tables = (output_directory / path for path in paths.TABLES)
    unedited = [table.name for table in tables if table.is_file() and table.stat().st_mtime <= finish_time]
    record_checksums(output_directory, TABLES_STEM, unedited)
