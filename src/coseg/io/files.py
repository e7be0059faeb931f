"""Atomic writes, file hashes, and JSON files with a schema version. Imports only the standard library."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from coseg.errors import CosegError, DamagedFileError

SCHEMA_VERSION = 2
PARTIAL_SUFFIX = ".coseg-partial"

StrPath = str | os.PathLike[str]


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A random name, since jobs on several hosts may write the same cache entry.
    partial_file = path.with_name(f".{os.urandom(8).hex()}{PARTIAL_SUFFIX}")
    try:
        yield partial_file
        partial_file.replace(path)
    finally:
        partial_file.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Write `content` to `path` atomically. With `durable`, sync it, so that it survives a power cut."""
    new_directories = [parent for parent in path.parents if not parent.exists()] if durable else []
    with replace_atomically(path) as partial_file, partial_file.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    for entry in (path, *new_directories) if durable else ():
        _sync_directory(entry.parent)


def remove_durably(path: Path) -> None:
    if path.exists():
        path.unlink()
        _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(descriptor)


def remove_path(path: Path) -> None:
    """Remove the file, link or directory tree at `path`, if any."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def hash_json(value: object) -> str:
    """Return the SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path | str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_stat_signature(path: Path) -> str:
    """Return a string that changes with the file. The ctime changes even when an older file is copied in."""
    try:
        status = path.stat()
    except OSError:
        return f"{path!a} missing"
    return f"{path.name!a} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def encode_json(content: Mapping[str, Any]) -> bytes:
    return json.dumps({"schema": SCHEMA_VERSION, **content}, indent=1).encode()


def save_json(path: Path | str, content: Mapping[str, Any], *, durable: bool = False) -> None:
    write_bytes(Path(path), encode_json(content), durable=durable)


def load_json(path: Path | str) -> dict[str, Any]:
    """Return the content of `path` without its schema version, or raise DamagedFileError."""
    if (content := load_optional_json(path)) is None:
        raise DamagedFileError(path)
    return content


def load_optional_json(path: Path | str) -> dict[str, Any] | None:
    """Return the content of `path` without its schema version, or None if it is missing or damaged."""
    try:
        content: dict[str, Any] = json.loads(Path(path).read_bytes())
        version = content.pop("schema")
    except FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError:
        return None
    check_schema(version, path)
    return content


def check_schema(version: object, path: Path | str) -> None:
    if version not in range(1, SCHEMA_VERSION + 1):
        raise CosegError(
            f"{path} has schema version {version}, and this coseg reads up to {SCHEMA_VERSION}; upgrade coseg"
        )
