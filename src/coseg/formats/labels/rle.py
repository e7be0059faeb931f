"""Decode run-length encoded (RLE) masks.

Runs alternate between background and foreground, starting with background. pycocotools' decoder is not
used, because it returns uninitialised memory if the runs cover less than the image.
"""

import io
from collections.abc import Sequence

import numpy as np

from coseg.core.masks import CroppedMask
from coseg.core.structures import BoxXYXY
from coseg.formats import limits


def decode_coco_counts(counts: bytes) -> np.ndarray:
    """Return the (n,) run lengths in COCO's compressed string `counts`, without expanding them.

    Each number is a signed little-endian sequence of 5-bit digits, of which all but the last have bit 0x20
    set. From the fourth number on, it is the difference from the run two before.
    """
    digits = np.frombuffer(counts, np.uint8).astype(np.int64) - ord("0")
    last_indices = np.flatnonzero(digits & 0x20 == 0)
    if not last_indices.size or last_indices[-1] != digits.size - 1:
        raise ValueError("the `counts` of a run-length mask are truncated")
    digit_counts = np.diff(last_indices, prepend=-1)
    first_indices = last_indices + 1 - digit_counts
    exponents = np.arange(digits.size) - first_indices.repeat(digit_counts)
    runs = np.add.reduceat((digits & 0x1F) << 5 * exponents, first_indices)
    runs -= (digits[last_indices] >> 4 & 1) << 5 * digit_counts  # sign extension
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs


def decode_brush_rle(stream: bytes, pixel_count: int) -> np.ndarray:
    """Return the (n,) row-major run lengths of the mask in Label Studio's RLE `stream` of RGBA values.

    The header has the number of values, their bit width, and four bit widths for lengths. Each block has a
    repeat flag, the index of its length's bit width, that length, and its values.
    """
    limits.RLE_LENGTH.check_value(len(stream))
    bits = io.StringIO("".join(f"{byte:08b}" for byte in stream))

    def read_bits(bit_count: int) -> int:
        if len(digits := bits.read(bit_count)) < bit_count:
            raise ValueError(f"a brush mask is truncated after {len(stream)} bytes")
        return int(digits, 2)

    value_count = read_bits(32)
    if value_count != 4 * pixel_count:
        raise ValueError(
            f"a brush mask was made for a photo of another size: expected {pixel_count:,} pixels, "
            f"got {value_count // 4:,}"
        )
    value_width = read_bits(5) + 1
    length_widths = [read_bits(4) + 1 for _ in range(4)]
    values, offsets = [], [0]
    while offsets[-1] < value_count:
        is_repeated = read_bits(1)
        length = read_bits(length_widths[read_bits(2)]) + 1
        for repeat_count in [length] if is_repeated else [1] * length:
            values.append(read_bits(value_width))
            offsets.append(offsets[-1] + repeat_count)
    alpha_counts = np.diff(np.minimum(np.array(offsets) // 4, pixel_count))  # alpha is every fourth value
    alphas, alpha_counts = np.array(values)[alpha_counts > 0], alpha_counts[alpha_counts > 0]
    is_transition = np.diff(alphas > alphas.max() // 2, prepend=False)
    return np.diff((alpha_counts.cumsum() - alpha_counts)[is_transition], prepend=0, append=pixel_count)


def expand_runs(runs: np.ndarray, height: int, width: int) -> np.ndarray:
    """Expand the column-major `runs` to a (height, width) bool mask."""
    return (np.arange(runs.size) % 2 == 1).repeat(runs).reshape(width, height).T


def compute_run_bounds(runs: np.ndarray, height: int) -> BoxXYXY | None:
    """Return the xyxy bounding box of the column-major `runs` without expanding them, or None if empty."""
    ends, lengths = runs.cumsum()[1::2], runs[1::2]
    ends, lengths = ends[lengths > 0], lengths[lengths > 0]
    if not ends.size:
        return None
    first_columns, first_rows = np.divmod(ends - lengths, height)
    last_columns, last_rows = np.divmod(ends - 1, height)
    spans_columns = (first_columns != last_columns).any()
    top, bottom = (0, height) if spans_columns else (int(first_rows.min()), int(last_rows.max()) + 1)
    return int(first_columns[0]), top, int(last_columns[-1]) + 1, bottom


def decode_cropped_mask(counts: str, image_height: int, box_xywh: Sequence[int]) -> CroppedMask:
    """Decode the part of COCO's compressed `counts` inside `box_xywh`. Only its columns are expanded."""
    left, top, width, height = box_xywh
    start, stop = left * image_height, (left + width) * image_height
    ends = decode_coco_counts(counts.encode()).cumsum().clip(start, stop)
    columns = expand_runs(np.diff(ends, prepend=start), image_height, width)
    return CroppedMask(left, top, columns[top : top + height].copy())
