"""Colour quantisation, to recover a mask after anti-aliasing, blur or lossy compression.

Colour distances are Chebyshev distances in 8-bit levels.
"""

import cv2
import numpy as np

_MAX_PALETTE_SIZE = 32
_MAX_EXACT_DISTANCE = 3  # the noise within a uniform region
_MAX_MATCH_DISTANCE = 20  # a pixel farther than this from every palette colour is a blend
_MIN_WHITE_LEVEL = 247
_MIN_THIN_FOREGROUND_LEVEL = 200  # exclusive; thin white shapes on black peak above this after a blur
_MIN_UNIFORM_PIXELS = 4  # of a palette colour
_MIN_UNIFORM_FRACTION = 0.1  # of the pixels that match a palette colour
_MIN_EXACT_FRACTION = 0.5  # of all pixels
_MAX_BLENDED_FRACTION = 0.75  # of the pixels that are foreground or blended
_MAX_SQUARED_ERROR = 3 * 255**2
_BLACK = np.zeros(3, np.uint8)
_WHITE = np.full(3, 255, np.uint8)


def quantise_mask(rgb: np.ndarray) -> np.ndarray | None:
    """Map each pixel of the (height, width, 3) uint8 `rgb` to the colour of a uniform region.

    Return an array of the same shape, or None if `rgb` looks like a natural image and not a mask.
    """
    is_grey = np.ptp(rgb, axis=2).max() <= _MAX_MATCH_DISTANCE
    palette = _estimate_palette(rgb)
    is_only_black = len(palette) == 1 and palette[0].max() <= _MAX_EXACT_DISTANCE
    if is_grey and is_only_black and rgb.max() > _MIN_THIN_FOREGROUND_LEVEL:
        palette = [_BLACK, _WHITE]  # thin or small shapes have no uniform interior
    if not 1 <= len(palette) <= _MAX_PALETTE_SIZE:
        return None
    indices, distances = _assign_colours(rgb, palette)
    if (distances <= _MAX_EXACT_DISTANCE).mean() < _MIN_EXACT_FRACTION:
        return None
    foreground = indices != np.bincount(indices.ravel()).argmax()
    blended = distances > _MAX_MATCH_DISTANCE
    is_thin_grey = is_grey and foreground.any() and not _erode_mask(foreground, 5).any()
    if blended.sum() > _MAX_BLENDED_FRACTION * (foreground | blended).sum() and not is_thin_grey:
        return None
    for region in (foreground, ~foreground):  # a natural image has shading even far from its edges
        interior = _erode_mask(region, 9)
        if interior.any() and np.quantile(distances[interior], 0.25) > _MAX_EXACT_DISTANCE:
            return None
    palette = list(map(_snap_to_neutral, palette))
    if len(palette) == 1 and 0 < palette[0].mean() < 255:
        return None
    return np.array(palette, np.uint8)[indices]


def _snap_to_neutral(colour: np.ndarray) -> np.ndarray:
    """Undo the slight tint and offset that compression gives a `colour` that was grey, black or white."""
    if np.ptp(colour) <= _MAX_EXACT_DISTANCE:
        colour = np.full(3, colour[1])
    if colour.max() <= _MAX_MATCH_DISTANCE:
        return _BLACK
    return _WHITE if colour.min() >= _MIN_WHITE_LEVEL else colour


def _estimate_palette(rgb: np.ndarray) -> list[np.ndarray]:
    """Return the (3,) colours of the uniform regions in `rgb`, the most frequent first."""
    gradient = cv2.morphologyEx(rgb, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).max(axis=2)
    uniform_pixels = rgb[gradient <= _MAX_EXACT_DISTANCE]
    packed, counts = np.unique(uniform_pixels @ np.array([1 << 16, 1 << 8, 1], np.int32), return_counts=True)
    candidates = (packed[:, None] >> np.array([16, 8, 0]) & 255).astype(np.uint8)
    palette: list[np.ndarray] = []
    while counts.any() and counts.max() >= _MIN_UNIFORM_PIXELS and len(palette) <= _MAX_PALETTE_SIZE:
        colour = candidates[counts.argmax()]
        distances = np.abs(candidates.astype(int) - colour).max(axis=1)
        match_count = (_compute_distances(rgb, colour) <= _MAX_MATCH_DISTANCE).sum()
        if counts[distances <= _MAX_EXACT_DISTANCE].sum() >= _MIN_UNIFORM_FRACTION * match_count:
            palette.append(colour)
        counts[distances <= 2 * _MAX_MATCH_DISTANCE] = 0
    return palette


def _assign_colours(rgb: np.ndarray, palette: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's index in `palette` and its distance from that colour, as (height, width) uint8.

    A blend of two colours may resemble a third, so colours that fill a region nearby take precedence.
    """
    indices, distances = np.zeros((2, *rgb.shape[:2]), np.uint8)
    min_costs = np.full(rgb.shape[:2], np.inf, np.float32)
    for index, colour in enumerate(palette):
        colour_distances = _compute_distances(rgb, colour)
        costs = np.square(rgb - colour.astype(np.float32)).sum(axis=2)
        if len(palette) > 2:
            interior = _erode_mask(colour_distances <= _MAX_MATCH_DISTANCE, 3)
            neighbourhood = cv2.dilate(interior.view(np.uint8), np.ones((11, 11), np.uint8))
            costs[neighbourhood == 0] += _MAX_SQUARED_ERROR
        is_better = costs < min_costs
        indices[is_better] = index
        distances[is_better] = colour_distances[is_better]
        min_costs[is_better] = costs[is_better]
    return indices, distances


def _compute_distances(rgb: np.ndarray, colour: np.ndarray) -> np.ndarray:
    red, green, blue = cv2.split(np.maximum(rgb, colour) - np.minimum(rgb, colour))
    return np.maximum(np.maximum(red, green), blue)


def _erode_mask(mask: np.ndarray, kernel_size: int) -> np.ndarray:
    return cv2.erode(mask.view(np.uint8), np.ones((kernel_size, kernel_size), np.uint8)).view(bool)
