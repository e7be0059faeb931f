"""Decode a mask image to a code map: a (height, width) array with one integer code per pixel.

A code is a palette index, a grey level, or `RGB_FLAG | 0xRRGGBB` for a colour that is not grey.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from coseg.core.image_ops import resize_label_map
from coseg.core.structures import ImageRecord
from coseg.formats.images import decode_upright_rgb, open_image
from coseg.formats.labels.quantisation import quantise_mask

WHITE = 255
RGB_FLAG = 1 << 24

_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF", "HEIF")
_MAX_COMPRESSION_ERROR = 12  # levels in any channel
_MAX_UNCHECKED_CODES = 8  # an image with no more codes is taken as piecewise constant
_MAX_PLAUSIBLE_CLASSES = 64  # more codes are instances or a gradient
_MAX_GRADIENT_STEP = 4  # between the codes of adjacent pixels
_MIN_ANTIALIASED_CODES = 5
_MIN_THIN_CODES = 3  # in an anti-aliased mask
_MIN_INTERIOR_FRACTION = 0.25  # of a code's pixels; with less, the code is thin
_MIN_UNCHANGED_FRACTION = 0.9  # of the opaque pixels after quantisation, if their colours are classes
_MIN_BOUNDARY_FRACTION = 0.8  # of the pixels that quantisation changes, if they are anti-aliasing


@dataclass(frozen=True)
class MaskSummary:
    """The size and codes of a mask, without its pixels."""

    size: tuple[int, int]  # width, height
    codes: list[int]  # sorted
    palette: dict[int, int]  # the colour code of each index in use; empty without a palette
    is_exact: bool = True  # False if the colours were estimated by quantisation
    is_high_bit_depth: bool = False  # stored with more than 8 bits


def summarise_mask(file: Path) -> MaskSummary:
    """Summarise `file`. Raise ImageDecodeError if it is corrupt, and ValueError if it is not a mask."""
    return _load_mask(file)[1]


def read_mask(file: Path, image: ImageRecord) -> np.ndarray:
    """Return the code map of `file`, with the codes that `summarise_mask` lists, at the size of `image`."""
    code_map = _load_mask(file)[0]
    if code_map.shape == (image.height, image.width):
        return code_map
    return resize_label_map(code_map, (image.height, image.width))


def read_codes(file: Path) -> np.ndarray:
    """Return the code map of `file` without quantisation, validation or resizing."""
    with open_image(file) as image:
        return _decode_codes(image)


def pack_colour(red: int, green: int, blue: int) -> int:
    return int(_pack_colours(np.array([red, green, blue])))


def unpack_colour(code: int) -> tuple[int, int, int]:
    return (code >> 16 & 255, code >> 8 & 255, code & 255) if code >= RGB_FLAG else (code, code, code)


def snap_colour(code: int, known_codes: list[int]) -> int:
    """Return the nearest of `known_codes` within compression error of the colour `code`, or else `code`."""

    def compute_distance(known_code: int) -> int:
        return max(abs(a - b) for a, b in zip(unpack_colour(code), unpack_colour(known_code), strict=True))

    candidates = (known for known in known_codes if compute_distance(known) <= _MAX_COMPRESSION_ERROR)
    return min(candidates, key=compute_distance, default=code)


def _load_mask(file: Path) -> tuple[np.ndarray, MaskSummary]:
    with open_image(file) as image:
        is_lossy_webp = image.format == "WEBP" and b"VP8L" not in file.read_bytes()
        result = _decode_mask(image, is_lossy=image.format in _LOSSY_FORMATS or is_lossy_webp)
    if isinstance(result, str):  # raised here, since `open_image` would report it as a decoder error
        raise ValueError(result)
    return result


def _decode_mask(image: Image.Image, is_lossy: bool) -> tuple[np.ndarray, MaskSummary] | str:
    """Return the code map of `image` and its summary, or the reason why `image` is not a mask."""
    if image.format == "TIFF" and (page_count := getattr(image, "n_frames", 1)) > 1:
        return f"the TIFF has {page_count} pages; a mask must have one"
    code_map = _decode_codes(image)
    summary = _summarise_codes(code_map)
    is_gradient = len(summary.codes) > _MAX_PLAUSIBLE_CLASSES and _has_small_steps(code_map)
    is_discrete = not is_lossy and not is_gradient and _is_piecewise_constant(code_map, summary.codes)
    if not is_discrete or _has_mostly_thin_codes(code_map, summary.codes):
        quantised = _quantise_codes(image)
        if quantised is not None and (
            not is_discrete or _is_antialiased(_resolve_palette(image, code_map), quantised)
        ):
            if not quantised.any() and code_map.any():
                return "compression has blurred its small values; save it as PNG, or with white objects"
            return quantised, replace(_summarise_codes(quantised), is_exact=False)
    if not is_discrete:
        return f"it has {len(summary.codes)} colours or shades, like a photo; a mask needs flat values"
    palette = {}
    if image.mode == "P":
        colours = np.zeros((256, 3), np.uint8)
        stored_colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
        colours[: len(stored_colours)] = stored_colours
        palette = dict(zip(summary.codes, _pack_colours(colours[summary.codes]).tolist(), strict=True))
    return code_map, replace(summary, palette=palette, is_high_bit_depth=image.mode[0] in "IF")


def _summarise_codes(code_map: np.ndarray) -> MaskSummary:
    height, width = code_map.shape
    return MaskSummary((width, height), _find_unique_codes(code_map.ravel()).tolist(), {})


def _find_unique_codes(codes: np.ndarray) -> np.ndarray:
    """Return `np.unique` of the (n,) `codes`, sorting only the first value of each run."""
    return np.union1d(codes[:1], codes[1:][codes[1:] != codes[:-1]])


def _decode_codes(image: Image.Image) -> np.ndarray:
    if image.mode in ("L", "P", "1"):
        return np.asarray(image.convert("L") if image.mode == "1" else image)
    if image.mode[0] in "IF":
        levels = np.nan_to_num(np.asarray(image), nan=-1)
        if image.mode == "F" and (levels % 1).any():  # probabilities
            return (levels > (0.5 if levels.max() <= 1 else 127)) * np.uint8(WHITE)
        return np.where((levels == 0xFFFF) | (levels < 0), WHITE, levels).astype(np.int32)
    rgba = np.asarray(image.convert("RGBA"))
    opaque = rgba[..., 3] > 127
    code_map = _pack_colours(rgba) * opaque
    is_black_on_transparent = not code_map.any() and not opaque.all()
    return opaque * np.uint8(WHITE) if is_black_on_transparent else code_map


def _pack_colours(colours: np.ndarray) -> np.ndarray:
    """Convert the (..., 3 or 4) RGB or RGBA `colours` to (...) codes."""
    red, green, blue = (colours[..., channel] for channel in range(3))
    packed = RGB_FLAG | red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    return np.where((red == green) & (green == blue), red, packed)


def _resolve_palette(image: Image.Image, code_map: np.ndarray) -> np.ndarray:
    """Return `code_map` with colour codes in place of palette indices, if `image` has a palette."""
    return _decode_codes(image.convert("RGBA")) if image.mode == "P" else code_map


def _quantise_codes(image: Image.Image) -> np.ndarray | None:
    """Return the code map of `image` after colour quantisation, or None if it is not a mask."""
    rgba = np.asarray(image.convert("RGBA")) if image.has_transparency_data else None
    if rgba is None or (opaque := rgba[..., 3] > 127).all():
        quantised = quantise_mask(decode_upright_rgb(image))
        return None if quantised is None else _pack_colours(quantised)
    quantised = quantise_mask(rgba[..., :3] * opaque[..., None])
    if (
        quantised is not None
        and (quantised[opaque] == rgba[opaque, :3]).mean() > _MIN_UNCHANGED_FRACTION
        and quantised[opaque].any(axis=1).all()
    ):
        return _pack_colours(quantised) * opaque  # class colours on a transparent background
    return opaque * np.uint8(WHITE)  # a cutout of the input image, so the alpha channel is the mask


def _is_piecewise_constant(code_map: np.ndarray, codes: list[int]) -> bool:
    """Return whether `codes` are few, or half of the pixels and of the codes lie in uniform 2 × 2 blocks."""
    if len(codes) <= _MAX_UNCHECKED_CODES:
        return True
    block_codes = _find_uniform_blocks(code_map)
    return len(block_codes) >= code_map.size / 2 and len(_find_unique_codes(block_codes)) >= len(codes) / 2


def _has_small_steps(code_map: np.ndarray) -> bool:
    """Return whether adjacent codes mostly differ little, as in a wide blur or a natural image."""
    left, right = code_map[:, :-1], code_map[:, 1:]
    steps = np.abs(left[left != right].astype(np.int64) - right[left != right])
    # Instance ids in raster order have small steps too, but only horizontally.
    above, below = code_map[:-1], code_map[1:]
    steps = np.append(steps, np.abs(above[above != below].astype(np.int64) - below[above != below]))
    return bool(np.quantile(steps, 0.75) <= _MAX_GRADIENT_STEP)


def _has_mostly_thin_codes(code_map: np.ndarray, codes: list[int]) -> bool:
    """Return whether most `codes` occur only in thin bands, as the shades of an anti-aliased edge do."""
    if len(codes) < _MIN_ANTIALIASED_CODES:
        return False
    block_codes, block_counts = np.unique(_find_uniform_blocks(code_map), return_counts=True)
    all_codes, pixel_counts = np.unique(code_map, return_counts=True)
    min_block_counts = _MIN_INTERIOR_FRACTION * pixel_counts[np.searchsorted(all_codes, block_codes)]
    thin_count = len(codes) - np.count_nonzero(block_counts >= min_block_counts)
    return bool(thin_count >= max(_MIN_THIN_CODES, len(codes) / 2))


def _is_antialiased(code_map: np.ndarray, quantised: np.ndarray) -> bool:
    """Return whether `code_map` differs from `quantised` along region boundaries.

    If not, the pixels that differ are thin classes or small instances, and must be preserved.
    """
    if code_map.shape != quantised.shape:
        return False
    changed = code_map != quantised
    # Anti-aliasing has shades on both sides of an edge, unlike small class ids next to 255.
    if len(_find_unique_codes(quantised[changed])) < 2:
        return False
    if len(_find_unique_codes(code_map.ravel())) > _MAX_PLAUSIBLE_CLASSES:  # the blur may be wide
        return True
    foreground = ~changed & (quantised != np.median(quantised))
    neighbourhood = cv2.dilate(foreground.view(np.uint8), np.ones((11, 11), np.uint8))
    return bool(neighbourhood[changed].sum() >= _MIN_BOUNDARY_FRACTION * changed.sum())


def _find_uniform_blocks(code_map: np.ndarray) -> np.ndarray:
    """Return the (n,) codes of the overlapping 2 × 2 blocks of `code_map` that have a single code."""
    top_left = code_map[:-1, :-1]
    return top_left[
        (top_left == code_map[1:, :-1]) & (top_left == code_map[:-1, 1:]) & (top_left == code_map[1:, 1:])
    ]
