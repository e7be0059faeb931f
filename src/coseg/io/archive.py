"""NPZ files that hold named arrays for each of many entries, such as images, and are accessed by entry."""

import io
import json
import struct
import threading
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from coseg.core.structures import Arrays
from coseg.errors import DamagedFileError
from coseg.io import files

MAX_OPEN_FILES = 128  # half of what macOS allows a process
_read_lock = threading.Lock()  # threads share the open files, and `ZipFile`'s reference count is not atomic


def save_archive(path: Path | str, entries: Iterable[tuple[str, Arrays]]) -> None:
    """Write each entry's arrays as `<entry>/<name>`. `path` is replaced atomically."""
    with files.replace_atomically(Path(path)) as partial_file, partial_file.open("wb") as file:
        write_archive(file, entries)


def write_archive(file: BinaryIO, entries: Iterable[tuple[str, Arrays]]) -> None:
    with zipfile.ZipFile(file, "w") as archive:

        def write_member(name: str, array: ArrayLike) -> None:
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)

        write_member("schema", files.SCHEMA_VERSION)
        for entry, arrays in entries:
            for name, array in arrays.items():
                write_member(f"{entry}/{name}", array)


@contextmanager
def _borrow_zip_file(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with _read_lock:
            status = path.stat()
            yield _open_cached_zip_file(path, status.st_ino, status.st_ctime_ns)
    except FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError, KeyError, struct.error:
        raise DamagedFileError(path) from None


@lru_cache(MAX_OPEN_FILES)
def _open_cached_zip_file(path: Path, *cache_key: int) -> zipfile.ZipFile:
    """`cache_key` identifies the version of the file, so that a replaced one is opened again."""
    return zipfile.ZipFile(path)


class ArchiveEntry(Mapping[str, np.ndarray]):
    """One entry's arrays, read and verified on demand, so that thousands of entries fit in memory."""

    def __init__(self, path: Path, members: dict[str, str]) -> None:
        self._path, self._members = path, members

    def __getitem__(self, name: str) -> np.ndarray:
        member = self._members[name]
        with _borrow_zip_file(self._path) as archive:
            return np.lib.format.read_array(io.BytesIO(archive.read(member)), allow_pickle=False)

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)


def load_archive(path: Path | str) -> dict[str, ArchiveEntry]:
    """Return the entries of `path` without reading their arrays, in the order in which they were written."""
    members: dict[str, dict[str, str]] = {}
    with _borrow_zip_file(Path(path)) as archive:
        for member in archive.namelist():
            entry, _, name = member.removesuffix(".npy").partition("/")
            members.setdefault(entry, {})[name] = member
        schema_entry = ArchiveEntry(Path(path), members.pop("schema"))
    files.check_schema(schema_entry[""].item(), path)
    return {entry: ArchiveEntry(Path(path), entry_members) for entry, entry_members in members.items()}


def read_archive(path: Path) -> dict[str, dict[str, np.ndarray]]:
    return {name: dict(entry) for name, entry in load_archive(path).items()}


def pack_json(value: object) -> Arrays:
    """Return an entry that holds `value` as JSON, which can carry any file name and lists of any length."""
    return {"json": np.frombuffer(json.dumps(value).encode(), np.uint8)}


def unpack_json(entry: ArchiveEntry) -> Any:
    return json.loads(entry["json"].tobytes())
