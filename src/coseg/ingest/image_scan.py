"""List, hash and measure the images, and stop a run that would lose the results of missing ones."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from coseg.config import Config
from coseg.core.structures import ImageRecord
from coseg.core.text import format_count
from coseg.errors import CosegError, DamagedFileError
from coseg.formats.discovery import assign_output_stems, format_input_hint, is_image_file, walk_files
from coseg.formats.images import ImageDecodeError, read_upright_size
from coseg.groups.grouping import get_directory_group
from coseg.io import paths
from coseg.io.archive import load_archive, pack_json, save_archive, unpack_json
from coseg.io.files import compute_stat_signature, hash_file

ALLOW_MISSING_HINT = "or pass --allow-missing to remove their results"


def scan_images(
    output_directory: Path,
    config: Config,
    previous_run: Mapping[str, Any] | None,
    report_progress: Callable[[int, int], None],
    warnings: list[str],
) -> list[ImageRecord]:
    """Return a record, still without a stem, for each image file under `config.photos`.

    `previous_run` is the provenance of the last finished run. Messages are appended to `warnings`.
    """
    image_directory = config.photos
    assert image_directory
    broken_links: list[str] = []
    file_paths = walk_files(image_directory, [output_directory, *filter(None, [config.cache])], broken_links)
    image_paths = [path for path in file_paths if is_image_file(image_directory / path)]
    images = _read_image_records(
        image_directory, image_paths, output_directory / paths.IMAGE_HASHES, report_progress
    )
    if previous_run and not config.allow_missing:
        _check_missing_images(previous_run, image_directory, images)
    if all(image.problem for image in images):
        reason = f" that can be read ({images[0].path}: {images[0].problem})" if images else ""
        hint = next(filter(None, (format_input_hint(Path(path)) for path in file_paths)), "")
        raise CosegError(f"{image_directory} holds no photos{reason or hint}")
    if broken_links:
        warnings.append(
            f"Passed over {format_count(len(broken_links), 'link')} to nothing, "
            f"such as {image_directory / min(broken_links)}."
        )
    return images


def add_output_stems(images: Sequence[ImageRecord]) -> list[ImageRecord]:
    stems = assign_output_stems([image.path for image in images])
    return [replace(image, stem=stem) for image, stem in zip(images, stems, strict=True)]


def _read_image_records(
    image_directory: Path,
    image_paths: Sequence[str],
    cache_file: Path,
    report_progress: Callable[[int, int], None],
) -> list[ImageRecord]:
    """Read only the files whose stat signature is not in `cache_file`, and update it."""
    old_cache = {}
    with suppress(DamagedFileError):
        old_cache = unpack_json(load_archive(cache_file)["files"])
    images, new_cache = [], {}
    for path in image_paths:
        file, group = image_directory / path, get_directory_group(path)
        signature = compute_stat_signature(file)
        try:
            new_cache[signature] = old_cache.get(signature) or _read_checksum_and_size(file)
            checksum, width, height = new_cache[signature]
            images.append(ImageRecord(path, checksum, width, height, group, ""))
        except ImageDecodeError as error:
            images.append(ImageRecord(path, "", 0, 0, group, "", str(error)))
        except OSError as error:
            images.append(ImageRecord(path, "", 0, 0, group, "", os.strerror(error.errno or 0)))
        report_progress(1, len(image_paths))
    save_archive(cache_file, [("files", pack_json(new_cache))])
    return images


def _read_checksum_and_size(file: Path) -> tuple[str, int, int]:
    width, height = read_upright_size(file)
    return hash_file(file), width, height


def _find_missing_images(
    previous_run: Mapping[str, Any], image_directory: Path, images: Sequence[ImageRecord]
) -> list[str]:
    """Return the paths of the inputs of `previous_run` that were neither renamed nor modified in place."""
    readable_images = [image for image in images if not image.problem]
    checksums = {image.digest for image in readable_images}
    is_same_directory = Path(previous_run["config"]["photos"]) == image_directory
    image_paths = {image.path for image in readable_images} if is_same_directory else set()
    return [
        path
        for path, checksum in previous_run["inputs"].items()
        if checksum not in checksums and path not in image_paths
    ]


def _check_missing_images(
    previous_run: Mapping[str, Any], image_directory: Path, images: Sequence[ImageRecord]
) -> None:
    """Raise CosegError if images seem to be unreachable, rather than deleted on purpose."""
    missing_paths = _find_missing_images(previous_run, image_directory, images)
    previous_count = len(previous_run["inputs"])
    ancestors = {ancestor for path in missing_paths for ancestor in (Path(path), *Path(path).parents[:-1])}
    for link in (image_directory / ancestor for ancestor in sorted(ancestors)):
        # The mount point of a disk that is not mounted is missing or empty.
        if link.is_symlink() and not (link.is_file() or any(link.glob("*"))):
            raise CosegError(
                f"the link {link} leads to {link.readlink()}, which is missing or empty, and held photos "
                f"of the last run; mount that disk and run again, {ALLOW_MISSING_HINT}"
            )
    if 2 * len(missing_paths) > previous_count:
        raise CosegError(
            f"{len(missing_paths)} of the last run's {previous_count} photos are not in {image_directory}, "
            f"such as {missing_paths[0]}; put them back, choose another output folder, {ALLOW_MISSING_HINT}"
        )
