"""Write and remove published files without losing the user's edits to them.

Each image has a checksum file, which lists the hashes of the files written for it. So shards share no
file, and an image may change shard. A hash is added before its file appears and removed only after the
file is gone, which keeps the checksums valid wherever a run is interrupted.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from coseg.formats.discovery import fold_name, walk_files
from coseg.formats.results.filenames import EDITED, LABELME, hash_stem
from coseg.io.files import hash_file, load_optional_json, save_json, write_bytes
from coseg.io.paths import CHECKSUMS, LISTING, PROVENANCE

# These replace the stem for files that belong to no single image.
DATASET_STEM = ""
MODEL_STEM = "/model"
TABLES_STEM = "/tables"

Checksums = dict[str, list[str]]  # by path in the output directory: the hashes of versions that coseg wrote


def publish_files(output_directory: Path, stem: str, files: Mapping[str, bytes | Path]) -> None:
    """Write the `files` of the image with `stem`, each given as its content or as a temporary file to move.

    An edited file is first moved to `edited/`. An edited LabelMe file stays, and is not replaced.
    """
    # Case-folded, since on some file systems an image that was so renamed has the same output files.
    checksum_file = _locate_checksum_file(output_directory, fold_name(stem))
    legacy_file = _locate_checksum_file(output_directory, stem)  # schema 1 kept the case
    stored = _load_checksums(checksum_file)
    previous = _load_checksums(legacy_file) | stored
    new_checksums = {
        path: hash_file(content) if isinstance(content, Path) else hashlib.sha256(content).hexdigest()
        for path, content in files.items()
    }
    pending = dict(previous)  # accepts both the old and the new version of each file
    for path, checksum in new_checksums.items():
        old_versions = (previous[other] for other in previous if fold_name(other) == fold_name(path))
        pending[path] = sorted({checksum, *itertools.chain(*old_versions)})
    _save_checksums(checksum_file, stored, pending)
    if legacy_file != checksum_file:
        legacy_file.unlink(missing_ok=True)
    for path, content in files.items():
        actual = hash_path(output_directory / path)
        if actual != new_checksums[path] and _release_path(output_directory, path, actual, pending[path]):
            if isinstance(content, Path):
                content.replace(output_directory / path)
            else:
                write_bytes(output_directory / path, content)
    _save_checksums(
        checksum_file, pending, pending | {path: [checksum] for path, checksum in new_checksums.items()}
    )


def record_checksums(output_directory: Path, stem: str, paths: Iterable[str]) -> None:
    """Record the present content of `paths` as coseg's, unless `stem` has checksums already."""
    if not (checksum_file := _locate_checksum_file(output_directory, stem)).exists():
        _save_checksums(checksum_file, {}, {path: [hash_file(output_directory / path)] for path in paths})


def remove_stale_files(output_directory: Path, current_paths: Collection[str]) -> list[str]:
    """Remove the published files outside `current_paths`. Return the edited files that stay in place."""
    edited_paths, listing = [], dict.fromkeys(sorted(current_paths), "")
    paths_by_folded_name = {fold_name(path): path for path in current_paths}
    for checksum_file in (output_directory / CHECKSUMS).glob("*/*.json"):
        stored = _load_checksums(checksum_file)
        remaining = dict(stored)
        for path, expected in stored.items():
            file, is_stale = output_directory / path, path not in current_paths
            if not is_stale and _is_editable_export(path):
                listing[path] = expected[0]
            if is_stale and is_same_file(output_directory, path, paths_by_folded_name.get(fold_name(path))):
                del remaining[path]
            elif is_stale and _release_path(output_directory, path, hash_path(file), expected):
                remove_with_empty_parents(output_directory, path)
                del remaining[path]
            elif _is_editable_export(path) and hash_path(file) not in (None, *expected):
                edited_paths.append(path)
        _save_checksums(checksum_file, stored, remaining)
    save_json(output_directory / LISTING, {"files": listing})
    return sorted(edited_paths)


def has_all_outputs(output_directory: Path) -> bool:
    """Return whether every file that the last finished run published still exists. True before any run."""
    if listing := load_optional_json(output_directory / LISTING):
        return all((output_directory / path).exists() for path in listing["files"])
    return not any((output_directory / path).exists() for path in (LISTING, PROVENANCE))


def find_changed_exports(output_directory: Path) -> dict[str, str]:
    """Return the checksum of each file in `labelme/` that differs from what the last finished run wrote."""
    if not (directory := output_directory / LABELME).is_dir():
        return {}
    expected = (load_optional_json(output_directory / LISTING) or {"files": {}})["files"]
    paths = (f"{LABELME}/{name}" for name in walk_files(directory) if name.lower().endswith(".json"))
    return {
        path: checksum
        for path in paths
        if (checksum := hash_file(output_directory / path)) != expected.get(path)
    }


def list_moved_files(output_directory: Path) -> list[str]:
    """Return every file in `edited/`, so that an interrupted run cannot leave one unreported."""
    files = (path for path in (output_directory / EDITED).rglob("*") if not path.is_dir())
    return sorted(file.relative_to(output_directory).as_posix() for file in files)


def is_same_file(directory: Path, path: str, other_path: str | None) -> bool:
    """Return whether two paths in `directory` name one file, as they may on a case-insensitive disk."""
    with suppress(OSError):
        return other_path is not None and (directory / path).samefile(directory / other_path)
    return False


def hash_path(path: Path) -> str | None:
    """Return the checksum of `path`: None if it is missing, and an invalid one for a link or a directory."""
    if not os.path.lexists(path):
        return None
    if path.is_symlink() or not path.is_file():
        return "not a plain file"
    return hash_file(path)


def remove_with_empty_parents(directory: Path, path: str) -> None:
    """Remove `path` from `directory`, and the subdirectories that this leaves empty."""
    (directory / path).unlink(missing_ok=True)
    with suppress(OSError):  # stops at the first parent that is not empty
        for parent in Path(path).parents[:-1]:
            (directory / parent).rmdir()


def _release_path(output_directory: Path, path: str, actual: str | None, expected: list[str]) -> bool:
    """Return whether `path` may be replaced or removed, after moving an edited version to `edited/`."""
    if actual is None or actual in expected:
        return True
    if _is_editable_export(path):
        return False
    # The number goes in a directory name, since the file name may already have the maximum length.
    candidates = (output_directory / EDITED / str(version) / path for version in itertools.count(1))
    backup = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    backup.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(output_directory / path, backup)
    return True


def _is_editable_export(path: str) -> bool:
    """Edited LabelMe files are corrections, and may be open in the editor, so they are never moved."""
    return path.startswith(f"{LABELME}/")


def _locate_checksum_file(output_directory: Path, stem: str) -> Path:
    return output_directory / CHECKSUMS / f"{hash_stem(stem)}.json"


def _load_checksums(checksum_file: Path) -> Checksums:
    try:
        return json.loads(checksum_file.read_bytes())["files"]
    except FileNotFoundError, ValueError:
        # A power cut can empty the file. Without checksums every file counts as edited, which is safe.
        return {}


def _save_checksums(checksum_file: Path, old: Checksums, new: Checksums) -> None:
    if not new:
        checksum_file.unlink(missing_ok=True)
    elif new != old:
        write_bytes(checksum_file, json.dumps({"schema": 1, "files": new}).encode())
