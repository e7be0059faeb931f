"""A data set's directory: which files are coseg's, and what becomes of those that the user edited."""

import fcntl
import hashlib
import itertools
import os
import re
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from coseg.errors import CosegError
from coseg.formats.datasets.catalog import Catalog
from coseg.formats.datasets.journal import FileRecord, Transaction, encode_journal, is_inside, read_journal
from coseg.formats.discovery import DATASET_MARKER, fold_name
from coseg.formats.results.checksums import hash_path, is_same_file
from coseg.io.files import PARTIAL_SUFFIX, hash_file

IMAGES = "images"
BACKUPS = ".coseg-edited"  # hidden, so that no reader takes its files for labels

# The values of `FileRecord.role`. A cutout's role also has its instance id.
IMAGE_ROLE = "image"
LABEL_ROLE = "label"
CUTOUT_ROLE = "cutout"

_IGNORED_NAMES = {".gitkeep", ".DS_Store"}


class DatasetDirectory:
    """A context manager. The data set does not change before `commit`."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.catalog = Catalog()
        self.files: dict[str, FileRecord] = {}  # before this update, by relative path
        self.user_files: list[str] = []  # published in the user's version
        self.backups: list[str] = []  # made by this update
        self.removed_count = 0
        self._new_files: dict[str, FileRecord] = {}
        self._moved: set[str] = set()
        self._rewrites: dict[str, bytes] = {}  # the new content of files of the user's
        self._backed_up: set[str] = set()
        self._names_by_owner: dict[tuple[str, str], str] = {}
        self._names_by_fold: dict[str, str] = {}
        self._transaction = Transaction(self.path)
        self._resources = ExitStack()
        self._backup_lock = threading.Lock()
        self._is_locked = False

    def __enter__(self) -> Self:
        journal = self.path / DATASET_MARKER
        with ExitStack() as self._resources:
            if journal.is_file():
                self._lock_directory()
                self._transaction.recover()
                file = self._resources.enter_context(journal.open("rb"))
                self.catalog, self.files = read_journal(file, journal)
                self.index_files()
            elif self.path.exists() and (
                not self.path.is_dir() or {entry.name for entry in self.path.iterdir()} - _IGNORED_NAMES
            ):
                raise CosegError(
                    f"{self.path} is not empty and is not a coseg data set; choose a new or empty directory"
                )
            self._resources = self._resources.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            if self._is_locked:
                self._transaction.abort()

    def _lock_directory(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        self._resources.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CosegError(f"another export is writing to {self.path}; wait for it") from None
        except OSError:
            pass  # the file system cannot lock a directory
        self._is_locked = True

    def index_files(self) -> None:
        """Rebuild the look-up tables after a change to `files`."""
        self._names_by_owner = {(file.image_key, file.role): name for name, file in self.files.items()}
        self._names_by_fold = {fold_name(name): name for name in self.files}

    def find_file(self, image_key: str, role: str) -> str | None:
        """Return the relative path of an image's file, if it exists."""
        name = self._names_by_owner.get((image_key, role))
        return name if name and (self.path / name).is_file() else None

    def is_edited(self, name: str) -> bool:
        """Return whether `name` is a file whose content coseg did not write."""
        digests = self.files.get(name, FileRecord()).digests
        return (self.path / name).is_file() and hash_file(self.path / name) not in digests

    def has_edits(self, name: str) -> bool:
        """Return whether `name` is edited, or holds edits that an earlier update merged."""
        is_merged = name in self.files and self.files[name].has_edits and (self.path / name).is_file()
        return is_merged or self.is_edited(name)

    def begin(self) -> None:
        if not self._is_locked:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock_directory()
            (self.path / DATASET_MARKER).touch(exist_ok=False)
        for partial in self.path.glob(f".*{PARTIAL_SUFFIX}"):  # left by a killed export of schema 2
            partial.unlink()

    def rewrite_user_file(self, name: str, content: bytes) -> bool:
        """Have this update back up the user's file `name` and use `content`. Return whether it can."""
        if is_writable := self._is_writable(name):
            self._rewrites[name] = content
        return is_writable

    def write_image_file(self, name: str, content: bytes, image_key: str, role: str) -> None:
        """Publish an image's file as `name`. If the user edited it, that version replaces `content`."""
        digest = hashlib.sha256(content).hexdigest()
        record, previous = FileRecord({digest}, image_key, role), self.find_file(image_key, role)
        current = self._get_digest(name)
        if not self._is_writable(name):
            self.user_files.append(name)
            if previous:
                self.keep_file(previous)
            return
        is_foreign = current not in (None, digest) and not self._resolve_name(name)
        if previous and self.is_edited(previous):
            content, record.digests = (self.path / previous).read_bytes(), self.files[previous].digests
            if previous in self._rewrites:
                content = self._rewrites.pop(previous)
                self.back_up(previous)
            digest = hashlib.sha256(content).hexdigest()
            self.user_files.append(name)
            if is_foreign and current != digest:
                self._rewrites.pop(name, None)
                self.back_up(name)
        elif is_foreign or (self._is_orphan(name) and current != digest):
            self.user_files.append(name)
            digest = current or digest
        if previous:
            self._moved.add(previous)
        self._new_files[name] = record
        if current != digest or self._resolve_name(name) not in (None, name):
            self._transaction.schedule_write(name, self._transaction.stage_file([content]), current)

    def write_shared_file(self, name: str, chunks: Iterable[str], has_edits: bool = False) -> None:
        """Publish a file of the whole data set. `has_edits` says that `chunks` include the user's edits."""
        staged = self._transaction.stage_file(chunk.encode() for chunk in chunks)
        digest, current = hash_file(staged), self._get_digest(name)
        self._new_files[name] = FileRecord({digest}, has_edits=has_edits)
        is_outdated = digest not in self.files.get(name, FileRecord()).digests
        if digest == current:
            return
        if not self._is_writable(name) or (self.is_edited(name) and not is_outdated and not has_edits):
            self.user_files.append(name)
            return
        if self.is_edited(name):
            self.back_up(name)
        self._transaction.schedule_write(name, staged, current)

    def keep_file(self, name: str) -> None:
        self._new_files[name] = self.files[name]
        self._moved.add(name)

    def back_up(self, name: str) -> str | None:
        """Copy `name` under BACKUPS, once per update, and return the copy's relative path."""
        with self._backup_lock:
            if name in self._backed_up:
                return None
            if not is_inside(self.path, f"{BACKUPS}/1"):
                raise CosegError(f"{self.path / BACKUPS} is not a directory; move it away")
            published_name = re.sub(rf"^{re.escape(BACKUPS)}/\d+/", "", name)
            candidates = (f"{BACKUPS}/{version}/{published_name}" for version in itertools.count(1))
            backup = next(
                candidate
                for candidate in candidates
                if candidate not in self.backups and not os.path.lexists(self.path / candidate)
            )
            self._transaction.schedule_write(
                backup, self._transaction.stage_file([(self.path / name).read_bytes()]), None
            )
            self._backed_up.add(name)
            self.backups.append(backup)
            return backup

    def commit(self) -> None:
        """Retire the files that this update did not publish, and apply it."""
        for name, content in self._rewrites.items():
            self.back_up(name)
            staged = self._transaction.stage_file([content])
            self._transaction.schedule_write(name, staged, self._get_digest(name))
        for name, record in self.files.items():
            is_published = name in self._new_files
            if is_published and (name in self._moved or not record.image_key):
                continue
            if not self._is_writable(name) or (current := self._get_digest(name)) is None:
                continue
            if name not in self._moved and (current not in record.digests or record.has_edits):
                if name.startswith(f"{BACKUPS}/"):
                    self._new_files[name] = record
                    continue
                # The record moves too, so the edit returns if its image does.
                if (backup := self.back_up(name)) and record.image_key:
                    self._new_files[backup] = record
            elif not is_published and name not in self._moved:
                self.removed_count += 1
            if not is_published:
                self._transaction.schedule_removal(name, current)
        self._transaction.commit(encode_journal(self.catalog, self._new_files))

    def _get_digest(self, name: str) -> str | None:
        return hash_path(self.path / name)

    def _is_writable(self, name: str) -> bool:
        target = self.path / name
        return is_inside(self.path, name) and not target.is_symlink() and not target.is_dir()

    def _is_orphan(self, name: str) -> bool:
        """Return whether `name` is an edited file that a journal of schema 2 assigns to no image."""
        return name in self.files and not self.files[name].image_key and self.is_edited(name)

    def _resolve_name(self, name: str) -> str | None:
        """Return the recorded name of the file `name`, which may differ in case."""
        if name in self.files:
            return name
        recorded = self._names_by_fold.get(fold_name(name))
        return recorded if is_same_file(self.path, name, recorded) else None
