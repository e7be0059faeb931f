"""Allow one run or review at a time in an output directory."""

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from coseg.errors import CosegError
from coseg.formats.discovery import OUTPUT_MARKER

LOCK_FILE = f"{OUTPUT_MARKER}.lock"  # only where the file system has no `flock`
IGNORED_ENTRIES = {".gitkeep", ".DS_Store", ".snakemake", OUTPUT_MARKER}  # these do not count as content
LOCK_TIMEOUT_SECONDS = 1.5  # a run that was just killed takes a moment to release the lock
RETRY_INTERVAL_SECONDS = 0.05


def check_output_directory(directory: Path) -> None:
    """Raise CosegError unless `directory` is new, empty, or already an output directory."""
    names = {path.name for path in directory.iterdir()} if directory.is_dir() else set()
    if OUTPUT_MARKER not in names and names - IGNORED_ENTRIES:
        raise CosegError(
            f"{directory} is not empty and is not a coseg output folder; choose a new or empty one"
        )


@contextmanager
def lock_directory(output_directory: Path) -> Iterator[int]:
    """Create and lock `output_directory`, and yield the lock's file descriptor.

    A child process that inherits the descriptor holds the lock until it exits.
    """
    with ExitStack() as resources:
        try:
            check_output_directory(output_directory)
            output_directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(output_directory / OUTPUT_MARKER, os.O_RDWR | os.O_CREAT, 0o666)
            resources.callback(os.close, descriptor)
            _acquire_lock(output_directory, descriptor, resources)
        except OSError as error:
            raise CosegError(
                f"cannot use {output_directory} as the output folder: {error.strerror}"
            ) from None
        yield descriptor


def _acquire_lock(output_directory: Path, descriptor: int, resources: ExitStack) -> None:
    message = (
        f"another run is using {output_directory}, or a review is; wait for it, or choose another folder"
    )
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise CosegError(message) from None
            time.sleep(RETRY_INTERVAL_SECONDS)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                raise
            break
    from filelock import SoftFileLock, Timeout  # it breaks the lock of a dead process on this host

    lock_file = output_directory / LOCK_FILE
    try:
        resources.enter_context(SoftFileLock(lock_file, timeout=LOCK_TIMEOUT_SECONDS))
    except Timeout:
        raise CosegError(f"{message}; if it was killed on another host, delete {lock_file}") from None
