import numpy as np
import pytest

from coseg.core.structures import ImageRecord
from coseg.errors import CosegError, DamagedFileError
from coseg.io import files
from coseg.io.archive import load_archive, save_archive
from coseg.store.manifest import load_manifest, save_manifest
from coseg.store.shards import index_images_by_key, split_into_shards


def make_record(name, digest="0"):
    return ImageRecord(name, digest, 4, 3, ".", name)


@pytest.mark.parametrize("count", [1, 16, 17, 300])
def test_split_into_shards_addition_changes_one_shard_and_renaming_none(count):
    def compute_shards(indices, prefix=""):
        records = [make_record(f"{prefix}{index}.jpg", files.hash_json(index)) for index in indices]
        return split_into_shards(index_images_by_key(records), 16)

    shards = compute_shards(range(count))
    assert len({key for keys in shards.values() for key in keys}) == count
    assert max(map(len, shards.values())) <= 16
    assert len(shards.keys() - compute_shards(range(count + 1)).keys()) == 1
    assert compute_shards(reversed(range(count)), "renamed ") == shards


def test_split_into_shards_splits_copies_of_one_image():
    shards = split_into_shards(
        index_images_by_key([make_record(f"{index}.jpg", "ab" * 32) for index in range(40)]), 16
    )
    assert sorted(map(len, shards.values())) == [8, 16, 16]


def test_archive_detects_changed_byte(tmp_path):
    save_archive(tmp_path / "a.npz", [("a", {"x": np.full(64, 7, np.uint8)})])
    (tmp_path / "a.npz").write_bytes(
        (tmp_path / "a.npz").read_bytes().replace(b"\7" * 64, b"\7" * 63 + b"\6")
    )
    with pytest.raises(DamagedFileError):
        load_archive(tmp_path / "a.npz")["a"]["x"]


def test_archive_is_plain_npz_and_written_atomically(tmp_path):
    def generate_failing_entries():
        yield "a", {"x": [1]}
        raise OSError

    path = tmp_path / "shard.npz"
    save_archive(path, [("b", {"x": np.eye(2), "name": "é"}), ("a", {"x": np.zeros((0, 3))})])
    with pytest.raises(OSError):
        save_archive(path, generate_failing_entries())

    entries = load_archive(path)
    assert list(entries) == ["b", "a"]
    assert (entries["b"]["name"], entries["a"]["x"].shape) == ("é", (0, 3))
    assert np.array_equal(np.load(path)["b/x"], entries["b"]["x"])
    assert list(tmp_path.iterdir()) == [path]


def test_archive_from_later_version_is_rejected(tmp_path):
    np.savez(tmp_path / "later.npz", schema=files.SCHEMA_VERSION + 1)
    with pytest.raises(CosegError, match="upgrade coseg"):
        load_archive(tmp_path / "later.npz")


def test_manifest_keeps_any_file_name(tmp_path):
    records = [make_record(name) for name in ("caf\udce9.jpg", "100%25 {a}\n.png", "2024-01-01", "猫.jpg")]
    save_manifest(tmp_path / "manifest.parquet", records)
    assert load_manifest(tmp_path / "manifest.parquet") == records
