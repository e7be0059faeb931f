"""Image keys, which name images inside the artifacts, and the partition of the keys into shards."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from coseg.core.structures import ImageRecord
from coseg.io.archive import load_archive, pack_json, save_archive, unpack_json
from coseg.io.files import hash_json

KEY_LENGTH = 20  # hexadecimal digits
SHARD_NAME_LENGTH = 16


def generate_image_keys(checksums: Iterable[str]) -> Iterator[str]:
    """Yield a unique key for each file checksum, so that no file name affects samples, pools or shards."""
    copy_counts: Counter[str] = Counter()
    for checksum in checksums:
        yield checksum[:KEY_LENGTH] + (f"-{copy_counts[checksum]}" if copy_counts[checksum] else "")
        copy_counts[checksum] += 1


def index_images_by_key(images: Iterable[ImageRecord]) -> dict[str, ImageRecord]:
    """Return the readable `images` by key."""
    readable_images = [image for image in images if not image.problem]
    return dict(
        zip(generate_image_keys(image.digest for image in readable_images), readable_images, strict=True)
    )


def split_into_shards(keys: Iterable[str], size: int) -> dict[str, list[str]]:
    """Bisect `keys` on successive bits until no shard has more than `size`. Return them by shard name.

    The name is a hash of the shard's keys, so adding or removing an image renames only that shard.
    """

    def bisect_keys(members: list[str], bit_index: int) -> Iterator[list[str]]:
        if len(members) > size and bit_index >= 0:
            for bit in (0, 1):
                half = [key for key in members if int(key[:KEY_LENGTH], 16) >> bit_index & 1 == bit]
                yield from bisect_keys(half, bit_index - 1)
        else:  # only copies of one file can still exceed `size`
            yield from (members[start : start + size] for start in range(0, len(members), size))

    shards = bisect_keys(sorted(keys), 4 * KEY_LENGTH - 1)
    return {hash_json(shard)[:SHARD_NAME_LENGTH]: shard for shard in shards}


def serialise_image_record(image: ImageRecord) -> dict[str, Any]:
    """Return the stored form of `image`. The keys are also the manifest's columns."""
    return {
        "path": image.path,
        "digest": image.digest,
        "width": image.width,
        "height": image.height,
        "group": image.group,
        "stem": image.stem,
        "problem": image.problem,
    }


def deserialise_image_record(row: Mapping[str, Any]) -> ImageRecord:
    return ImageRecord(
        row["path"], row["digest"], row["width"], row["height"], row["group"], row["stem"], row["problem"]
    )


def save_shard(path: Path | str, images: Mapping[str, ImageRecord]) -> None:
    rows = {key: serialise_image_record(image) for key, image in images.items()}
    save_archive(path, [("photos", pack_json(rows))])


def load_shard(path: Path | str) -> dict[str, ImageRecord]:
    rows = unpack_json(load_archive(path)["photos"])
    return {key: deserialise_image_record(row) for key, row in rows.items()}
