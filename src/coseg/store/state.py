"""The state of an output directory: whether its results are complete, and where moved inputs are."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from coseg.io import paths
from coseg.io.files import hash_file, load_optional_json, save_json

PATH_SETTINGS = ("photos", "labels", "examples", "model", "weights", "cache")
MAX_COMPARED_IMAGES = 16  # to recognise the image directory


def locate_state_file(output_directory: Path, path: str) -> Path:
    """Return the file for `path` in `paths.STATE`, or its location in a directory that is not migrated."""
    legacy = output_directory / paths.WORK / Path(path).relative_to(paths.STATE)
    return legacy if legacy.exists() else output_directory / path


def has_complete_results(output_directory: Path) -> bool:
    """Return whether every published file comes from one finished run. `work/` need not exist."""
    required = (
        output_directory / paths.PROVENANCE,
        locate_state_file(output_directory, paths.PUBLISHED_MANIFEST),
    )
    markers = output_directory / paths.PENDING_UPDATE, output_directory / paths.PENDING_CLASS_COMMAND
    # Before the state had its own directory, only a missing summary showed an interrupted update.
    if required[1].parent.name == paths.WORK and not (output_directory / paths.SUMMARY).exists():
        return False
    return all(map(Path.is_file, required)) and not any(map(Path.exists, markers))


def begin_update(output_directory: Path, messages: Sequence[str]) -> list[str]:
    """Mark the results as incomplete. Return `messages` after those of an interrupted update."""
    marker = output_directory / paths.PENDING_UPDATE
    combined = [*(load_optional_json(marker) or {}).get("messages", ()), *messages]
    save_json(marker, {"messages": combined}, durable=True)
    return combined


def end_update(output_directory: Path) -> None:
    (output_directory / paths.PENDING_UPDATE).unlink(missing_ok=True)


def relocate_paths(
    settings: Mapping[str, Any],
    output_directory: Path,
    image_checksums: Mapping[str, str],
    image_directory: Path | None = None,
) -> dict[str, Any]:
    """Return `settings` with each path that moved along with `settings["out"]` at its new location.

    `image_checksums` are the run's inputs by relative path. `image_directory` is the one that the user
    names now, if any. They tell the run's own inputs from unrelated ones with the same names.
    """
    previous_directory = Path(settings.get("out", output_directory))
    if previous_directory == output_directory:
        return dict(settings)

    def count_parent_levels(path: str) -> int:
        return Path(os.path.relpath(path, previous_directory)).parts.count(os.pardir)

    def translate_path(path: str) -> Path:
        return Path(os.path.normpath(output_directory / os.path.relpath(path, previous_directory)))

    # If the images stayed, so did the ancestor that they share with the output directory.
    unmoved_level = float("inf")
    if (previous_images := settings.get("photos")) and Path(previous_images).exists():
        candidate = translate_path(previous_images)
        is_named = image_directory is not None and candidate == Path(os.path.normpath(image_directory))
        if not is_named and not _has_images(candidate, image_checksums):
            unmoved_level = count_parent_levels(previous_images)

    def relocate_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(relocate_value, value))
        if value and translate_path(value).exists():
            has_moved = count_parent_levels(value) < unmoved_level or not Path(value).exists()
            return str(translate_path(value)) if has_moved else value
        return value

    relocated = {name: relocate_value(settings[name]) for name in PATH_SETTINGS if name in settings}
    return {**settings, **relocated, "out": str(output_directory)}


def _has_images(directory: Path, image_checksums: Mapping[str, str]) -> bool:
    existing_paths = (path for path in image_checksums if (directory / path).is_file())
    matches = (
        hash_file(directory / path) == image_checksums[path]
        for path in islice(existing_paths, MAX_COMPARED_IMAGES)
    )
    return any(matches) or (directory.is_dir() and not image_checksums)
