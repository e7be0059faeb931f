"""A data set's journal, and the transaction that updates it together with the data set's files.

The journal is a hidden file of JSON lines: the catalog, and the hash of each file that coseg wrote.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

from coseg.errors import CosegError
from coseg.formats.datasets.catalog import Catalog, DatasetImage, DatasetInstance, Json, RunImage
from coseg.formats.discovery import DATASET_MARKER, fold_name
from coseg.formats.results.checksums import hash_path, is_same_file, remove_with_empty_parents
from coseg.io.files import remove_path

SCHEMA = 3  # up to 2, a journal has no catalog
STAGING = ".coseg-staging"
_REDO_LOG = "log.json"


@dataclass
class FileRecord:
    digests: set[str] = field(default_factory=set)  # any other content is the user's
    image_key: str = ""  # empty for a file of the whole data set
    role: str = ""  # which of the image's files it is
    has_edits: bool = False  # coseg wrote it, but merged the user's edits into it


def read_journal(file: BinaryIO, path: Path) -> tuple[Catalog, dict[str, FileRecord]]:
    """Parse the journal at `path`. Instances are read on demand, so `file` must stay open."""
    catalog, files = Catalog(), dict[str, FileRecord]()
    is_legacy, is_complete = True, False
    try:
        while line := file.readline():
            try:
                row = json.loads(line)
            except ValueError:
                if is_legacy and b'"runs"' not in line:
                    continue  # an interrupted append: that file counts as the user's, which is safe
                raise
            match row:
                case {"schema": schema}:
                    if schema not in range(1, SCHEMA + 1):
                        raise CosegError(
                            f"{path} has schema version {schema}, and this coseg reads up to {SCHEMA}; "
                            "upgrade coseg"
                        )
                    catalog, is_legacy = Catalog.from_json(row), schema < SCHEMA
                    runs = {run.id: run for run in catalog.runs}
                case {"run": run_id} if not is_legacy:
                    loader = partial(_load_instances, file, file.tell() - len(line), len(line))
                    run, record = runs[run_id], RunImage.from_json(row, loader)
                    run.images.append(record)
                    if "key" in row:
                        image = DatasetImage(row["key"], row["name"], run, record, row["annotations_sha256"])
                        catalog.images.append(image)
                case {"file": str(name), "sha256": str(digest)}:
                    fields = row.get("image", ""), row.get("role", ""), row.get("has_edits", False)
                    files.setdefault(name, FileRecord(set(), *fields)).digests.add(digest)
                case {"end": True}:
                    is_complete = True
        if is_complete == is_legacy:
            raise ValueError("the header or the last line is missing")
    except ValueError, KeyError, TypeError:
        raise CosegError(f"{path} is damaged; restore it, or export the runs to a new directory") from None
    return catalog, files


def _load_instances(file: BinaryIO, offset: int, length: int) -> list[DatasetInstance]:
    row = json.loads(os.pread(file.fileno(), length, offset))
    return [DatasetInstance.from_json(instance) for instance in row["instances"]]


def encode_journal(catalog: Catalog, files: Mapping[str, FileRecord]) -> Iterator[str]:
    return (json.dumps(row) + "\n" for row in _build_rows(catalog, files))


def _build_rows(catalog: Catalog, files: Mapping[str, FileRecord]) -> Iterator[Json]:
    yield {"schema": SCHEMA, **catalog.to_json()}
    published = {image.record: image.to_json() for image in catalog.images}
    for run in catalog.runs:
        for record in run.images:
            yield {"run": run.id, **published.get(record, {}), **record.to_json()}
    for name, file in sorted(files.items()):
        owner = {"image": file.image_key, "role": file.role, "has_edits": file.has_edits}
        yield from ({"file": name, "sha256": digest, **owner} for digest in sorted(file.digests))
    yield {"end": True}


class Transaction:
    """An atomic update of many files under `root`, by a redo log.

    New content is staged in a hidden directory. The update is committed when the log appears there, and the
    next process to open the directory completes it.
    """

    def __init__(self, root: Path) -> None:
        self._root, self._staging = root, root / STAGING
        self._writes: dict[str, tuple[str, str | None]] = {}
        self._removals: dict[str, str] = {}

    def stage_file(self, chunks: Iterable[bytes]) -> Path:
        """Write `chunks` to a new file that is not yet part of the directory."""
        self._staging.mkdir(exist_ok=True)
        path = self._staging / os.urandom(8).hex()
        with path.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        return path

    def schedule_write(self, name: str, staged: Path, expected_digest: str | None) -> None:
        """Schedule replacing `name` with `staged`, provided that it still has `expected_digest`."""
        self._writes[name] = staged.name, expected_digest

    def schedule_removal(self, name: str, expected_digest: str) -> None:
        self._removals[name] = expected_digest

    def commit(self, journal: Iterable[str]) -> None:
        staged_journal = self.stage_file(line.encode() for line in journal)
        log = {"writes": self._writes, "removals": self._removals, "journal": staged_journal.name}
        self.stage_file([json.dumps(log).encode()]).replace(self._staging / _REDO_LOG)
        self.recover()

    def abort(self) -> None:
        if not (self._staging / _REDO_LOG).exists():
            remove_path(self._staging)

    def recover(self) -> None:
        """Apply a committed update, or discard an uncommitted one. Every step is idempotent."""
        if (self._staging / _REDO_LOG).exists():
            log = json.loads((self._staging / _REDO_LOG).read_bytes())
            for name, (staged, expected_digest) in log["writes"].items():
                target = self._root / name
                is_pending = (self._staging / staged).exists() and is_inside(self._root, name)
                if is_pending and hash_path(target) in (None, expected_digest):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    (self._staging / staged).replace(target)
            written = {fold_name(name): name for name in log["writes"]}
            for name, expected_digest in log["removals"].items():
                # On a case-insensitive file system, a renamed file is its own successor.
                is_renamed = is_same_file(self._root, name, written.get(fold_name(name)))
                is_unchanged = hash_path(self._root / name) in (None, expected_digest)
                if is_inside(self._root, name) and is_unchanged and not is_renamed:
                    remove_with_empty_parents(self._root, name)
            if (self._staging / log["journal"]).exists():
                (self._staging / log["journal"]).replace(self._root / DATASET_MARKER)
            (self._staging / _REDO_LOG).unlink()
        remove_path(self._staging)


def is_inside(root: Path, name: str) -> bool:
    """Return whether `name` is under `root` without a symlink, which could lead to the originals."""
    parent = (root / name).parent
    if parent.resolve() != parent or not parent.is_relative_to(root):
        return False
    return next(path for path in (parent, *parent.parents) if path.exists()).is_dir()
