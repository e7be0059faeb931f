"""Signatures of the inputs that Snakemake does not track: the user's files and coseg's code."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from coseg import __version__
from coseg.core.install_paths import PACKAGE_DIRECTORY
from coseg.formats.discovery import resolve_label_paths, walk_files
from coseg.io import paths
from coseg.io.files import compute_stat_signature
from coseg.io.sources import find_imported_sources
from coseg.runner.stages import FEATURE_STAGE, NETWORK_STAGE, STAGES, SUPERPIXEL_STAGE
from coseg.store.provenance import EXTRACTION_LIBRARIES, LIBRARIES, get_library_versions

CLASS_LIST_PATTERNS = ("*.txt", "*.names", "*.yaml", "*.yml", "*.labels", "_classes.csv")
CLASS_LIST_LEVELS = 3  # directories above the labels that may hold a class list
# No stage runs these. All other files count, so a file that moves cannot drop out of the signature.
UNHASHED_DIRECTORIES = {"pipeline", "review"}


def compute_directory_signature(directory: Path, excluded: Sequence[Path]) -> str:
    """Return a hash that changes with any file under `directory` but outside `excluded`."""
    broken_links: list[str] = []
    names = walk_files(directory, excluded, broken_links) + sorted(broken_links)
    return _hash_parts(f"{name!a} {compute_stat_signature(directory / name)}".encode() for name in names)


def compute_labels_signature(source: Path, excluded: Sequence[Path]) -> str:
    """Return a hash that changes with the label files of `source`, and with class lists in its parents."""
    label_paths = resolve_label_paths(source)
    signatures = [
        compute_directory_signature(path, excluded) if path.is_dir() else compute_stat_signature(path)
        for path in label_paths
    ]
    if source.is_file():
        signatures.append(compute_stat_signature(source))
    parents = {*source.parents[:CLASS_LIST_LEVELS], *label_paths[0].parents[:CLASS_LIST_LEVELS]}
    class_lists = (
        path for parent in parents for pattern in CLASS_LIST_PATTERNS for path in parent.glob(pattern)
    )
    signatures += map(compute_stat_signature, sorted(class_lists))
    return _hash_parts(map(str.encode, signatures))


def compute_corrections_signature(output_directory: Path) -> str | None:
    directory = output_directory / paths.CORRECTIONS
    return compute_directory_signature(directory, ()) if directory.is_dir() else None


def compute_code_signature() -> str:
    """Return a hash of the package's files, the stage scripts and the libraries' versions."""
    return _hash_code([*sorted(_list_package_files()), *(stage.script for stage in STAGES)], LIBRARIES)


def compute_extraction_signature() -> str:
    """Return a hash of only the code and libraries that networks, superpixels and features depend on."""
    return _hash_code(list_extraction_sources(), EXTRACTION_LIBRARIES)


def list_extraction_sources() -> list[Path]:
    # The store reads the artifacts of every stage, so following it would reach code that extracts nothing.
    extractors = find_imported_sources([SUPERPIXEL_STAGE.script, FEATURE_STAGE.script], ["coseg.store"])
    return list(dict.fromkeys([*extractors, *find_imported_sources([NETWORK_STAGE.script])]))


def _list_package_files() -> Iterator[Path]:
    for directory, subdirectories, names in PACKAGE_DIRECTORY.walk():
        skipped = {"__pycache__", *(UNHASHED_DIRECTORIES if directory == PACKAGE_DIRECTORY else ())}
        subdirectories[:] = set(subdirectories) - skipped
        yield from (directory / name for name in names if not name.startswith("."))


def _hash_code(sources: Iterable[Path], libraries: Iterable[str]) -> str:
    versions = __version__, get_library_versions(libraries)
    return _hash_parts([repr(versions).encode(), *(source.read_bytes() for source in sources)])


def _hash_parts(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part + b"\0")
    return digest.hexdigest()
