"""Compute a shard's superpixels or features, through the cache that runs may share."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from coseg.core.structures import Arrays, ImageRecord
from coseg.errors import CosegError, DamagedFileError
from coseg.formats.images import ImageDecodeError, load_image
from coseg.io import paths
from coseg.io.archive import load_archive, save_archive
from coseg.io.files import hash_file, hash_json
from coseg.method.extraction import make_working_image
from coseg.runner.job import Job
from coseg.store.plan import load_input_directories
from coseg.store.provenance import EXTRACTION_LIBRARIES, get_library_versions
from coseg.store.shards import load_shard


def read_scanned_image(image_directory: Path, record: ImageRecord) -> np.ndarray:
    """Decode the image of `record`, having checked that its file is as the scan found it."""
    if hash_file(image_directory / record.path) != record.digest:  # or its results would get the wrong key
        raise CosegError("it changed during the run; run the same command again")
    return load_image(image_directory / record.path)


def compute_cached_entries(
    job: Job, path_pattern: str, compute_entry: Callable[[np.ndarray], Arrays], parameters: object
) -> None:
    """Save `compute_entry` of each working image of the job's shard. It may also depend on `parameters`.

    An image that cannot be decoded gets the array `problem` instead, and later stages skip it.
    """
    records = load_shard(paths.SHARD.format(shard=job.shard))
    directories = load_input_directories(Path())
    image_directory, cache_directory = directories.image_directory, directories.cache_directory
    working_side = job.settings["working_side"]
    versions = cache_directory and get_library_versions(EXTRACTION_LIBRARIES)  # in conda, a job has its own
    cache_key = hash_json([parameters, working_side, job.settings["extraction_signature"], versions])[:20]

    def load_or_compute(key: str) -> Arrays:
        checksum = records[key].digest
        relative_path = Path(job.stage, cache_key, checksum[:2], f"{checksum}.npz")
        cache_path = cache_directory / relative_path if cache_directory else None
        if cache_path:
            with suppress(DamagedFileError):  # a missing or damaged entry is computed again
                return dict(load_archive(cache_path)["photo"])
        try:
            image = make_working_image(read_scanned_image(image_directory, records[key]), working_side)
        except ImageDecodeError as error:
            return {"problem": str(error)}
        arrays = {"shape": image.shape[:2], **compute_entry(image)}
        if cache_path:
            save_archive(cache_path, [("photo", arrays)])
        return arrays

    entries = job.map_images(load_or_compute, records, lambda key: records[key].path)
    save_archive(path_pattern.format(shard=job.shard), entries)
