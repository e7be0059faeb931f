"""Bring an output directory's results up to date before a command reads them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from coseg.config import Config, list_annotation_sources
from coseg.core.classes import ClassEdits
from coseg.errors import CosegError
from coseg.formats.discovery import OUTPUT_MARKER, list_label_files
from coseg.io import paths
from coseg.runner.launcher import Launcher
from coseg.runner.messages import list_warnings
from coseg.runner.rerun_config import configure_rerun, load_settings
from coseg.store.provenance import load_previous_run
from coseg.store.state import has_complete_results


def run_workflow(
    config: Config, cores: int | None, progress: bool, lock_descriptor: int | None = None
) -> None:
    """Run the workflow for `config`. Pass `lock_descriptor` if the caller holds the directory's lock."""
    launcher = Launcher(config, cores, lock_descriptor=lock_descriptor)
    if progress:
        from coseg.runner.progress import run_with_progress  # rich is slow to import

        run_with_progress(launcher)
    else:
        launcher.run_workflow()


def complete_update(output_directory: Path, cores: int | None, progress: bool) -> list[str]:
    """Finish an interrupted update, if there is one. Return the messages for the user."""
    if has_complete_results(output_directory):
        return []
    config = configure_rerun(output_directory)
    try:
        run_workflow(config, cores, progress)
    except CosegError as error:
        raise CosegError(
            f"cannot complete the unfinished run in {output_directory}: {error}; to change its settings, "
            f"give them to `coseg run -o {output_directory}`"
        ) from None
    return [f"Completed the interrupted update of {output_directory}.", *list_warnings(output_directory)]


def update_results(output_directory: Path, cores: int | None, progress: bool) -> list[str]:
    """Also publish the labels and corrections that changed since the last run. Return the messages."""
    if not has_complete_results(output_directory) or not has_unpublished_annotations(output_directory):
        return complete_update(output_directory, cores, progress)
    run_workflow(configure_rerun(output_directory), cores, progress)
    return [
        f"Brought {output_directory} up to date with your labels and corrections.",
        *list_warnings(output_directory),
    ]


def try_update_results(output_directory: Path, cores: int | None, progress: bool) -> list[str]:
    """Try `update_results`, and fall back to complete results if a review is open or images are missing."""
    try:
        return update_results(output_directory, cores, progress)
    except CosegError as error:
        if not has_complete_results(output_directory):
            raise
        return [f"Used the last results in {output_directory}, which cannot be brought up to date: {error}"]


def update_model(model_path: Path, cores: int | None, progress: bool) -> list[str]:
    """Update the output directory that `model_path` names, or whose `model` it is, if any."""
    directory = model_path.parent if model_path.name == paths.MODEL else model_path
    is_run = (directory / OUTPUT_MARKER).exists() and load_settings(directory)
    try:
        return update_results(directory, cores, progress) if is_run else []
    except CosegError as error:  # a model needs nothing else of its run
        return [f"Used the last model in {directory}, which cannot be brought up to date: {error}"]


def has_unpublished_annotations(output_directory: Path) -> bool:
    """Compare by content, so that a copied directory or another version of coseg causes no run."""
    from coseg.ingest.edited_exports import has_new_edits
    from coseg.store import corrections

    provenance = load_previous_run(output_directory) or {}
    published = provenance.get("corrections")
    edits = ClassEdits.from_json(published["classes"]) if published else ClassEdits()
    stored_corrections = corrections.load_corrections(output_directory).values()
    published_checksums = corrections.hash_published_corrections(provenance)
    image_checksums = set(provenance.get("inputs", {}).values())
    applicable = {
        correction.checksum for correction in stored_corrections if correction.sha256 in image_checksums
    }
    return (
        edits != corrections.load_class_edits(output_directory)
        or not applicable <= published_checksums <= {correction.checksum for correction in stored_corrections}
        or has_new_edits(output_directory, stored_corrections)
        or _have_label_files_changed(provenance)
    )


def _have_label_files_changed(provenance: Mapping[str, Any]) -> bool:
    from coseg.store.annotation_history import hash_label_files

    if not (expected := provenance.get("label_files_sha256")):
        return False
    config = provenance["config"]
    with suppress(CosegError, OSError):  # the results of labels that are gone are still valid
        sources = map(Path, list_annotation_sources(config))
        files = [file for source in sources for file in list_label_files(source)]
        return hash_label_files(files, Path(config["photos"]), provenance["inputs"]) != expected
    return False
