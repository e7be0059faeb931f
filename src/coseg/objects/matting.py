"""Alpha matting: a cutout with a soft edge, from which the background's colour is removed.

A pixel near the boundary mixes a foreground and a background colour. Both are extrapolated from either side,
and the pixel's position between them is its alpha. Where they are similar, the smoothed mask decides instead.
"""

import itertools

import cv2
import numpy as np

from coseg.core import image_ops, masks
from coseg.core.masks import CroppedMask

BAND_FRACTION = 0.025  # of the square root of the area: how far the true edge may be from the mask's
MIN_BAND_WIDTH = 2  # pixels
MAX_BAND_WIDTH = 10
EQUAL_WEIGHT_CONTRAST = 50  # the RGB distance at which the colours and the mask weigh the same
ALPHA_BLUR_SIGMA = 0.6  # pixels
MAX_ALPHA_SPREAD = 1.1  # pixels beyond the smoothed mask, at which alpha must be 0
ALPHA_NOISE_LEVEL = 0.15  # an alpha within this of 0 or 1 is rounded to it
CELLS_PER_BAND = 3  # the resolution at which colours are extrapolated across a wide band
TILE_SIDE = 512  # pixels; bounds memory, and skips the interior of a large object


def extract_cutout(image: np.ndarray, mask: CroppedMask) -> np.ndarray:
    """Return (height, width, 4) uint8 RGBA of `image`, cropped to `mask`. Transparent pixels are black."""
    band_width = int(np.clip(round(BAND_FRACTION * mask.area**0.5), MIN_BAND_WIDTH, MAX_BAND_WIDTH))
    box = masks.pad_box(mask.box_xyxy, band_width, image.shape)
    cutout = cv2.cvtColor(image[masks.box_to_slices(box)], cv2.COLOR_RGB2RGBA)
    for left, top in itertools.product(range(box[0], box[2], TILE_SIDE), range(box[1], box[3], TILE_SIDE)):
        tile = left, top, min(left + TILE_SIDE, box[2]), min(top + TILE_SIDE, box[3])
        padded_tile = masks.pad_box(tile, 6 * band_width, image.shape)
        tile_mask = mask.crop_to_box(padded_tile)
        if not tile_mask.any():
            cutout[masks.box_to_slices(tile, box)] = 0
        elif not tile_mask.all():
            rgba = _compute_matte(image[masks.box_to_slices(padded_tile)], tile_mask, band_width)
            cutout[masks.box_to_slices(tile, box)] = rgba[masks.box_to_slices(tile, padded_tile)]
    x, y, width, height = cv2.boundingRect(cutout[..., 3].copy())
    return cutout[y : y + height, x : x + width]


def _compute_matte(image: np.ndarray, mask: np.ndarray, band_width: int) -> np.ndarray:
    colours = image.astype(np.float32)
    is_foreground, is_background = _find_interior(mask, band_width), _find_interior(~mask, band_width)
    foreground = _extrapolate_values(colours, is_foreground, band_width)
    background = _extrapolate_values(colours, is_background, band_width)
    # About the distance from the smoothed boundary, in pixels, and positive inside.
    distances = (_apply_blur(mask.astype(np.float32), band_width / 2) - 0.5) * 1.25 * band_width

    # Least squares, regularised towards the mask. A textured foreground makes its colour less informative.
    contrast, residuals = foreground - background, colours - foreground
    squared_contrast = _compute_dot_products(contrast, contrast)
    projection = np.clip(_compute_dot_products(colours - background, contrast), 0, squared_contrast)
    variance = _extrapolate_values(_compute_dot_products(residuals, residuals), is_foreground, band_width)
    prior_weight = EQUAL_WEIGHT_CONTRAST**2 + 2 * variance
    alpha = (projection + prior_weight * np.clip(0.5 + distances / 2, 0, 1)) / (
        squared_contrast + prior_weight
    )
    alpha = (_apply_blur(alpha, ALPHA_BLUR_SIGMA) - ALPHA_NOISE_LEVEL) / (1 - 2 * ALPHA_NOISE_LEVEL)
    # A shadow looks like a dark object fading out, so the edge may not go far beyond the mask's.
    alpha = np.minimum(np.clip(alpha, 0, 1), np.clip(1 + distances / MAX_ALPHA_SPREAD, 0, 1))
    alpha[is_foreground], alpha[is_background] = 1, 0

    # A pixel keeps its colour only where it is opaque.
    purity = np.where(is_foreground, 1, np.clip(4 * _apply_blur(alpha, 1) - 3, 0, 1))[..., None]
    rgba = np.dstack([purity * colours + (1 - purity) * foreground, 255 * alpha]).round().astype(np.uint8)
    return rgba * (rgba[..., 3:] > 0)


def _find_interior(region: np.ndarray, band_width: int) -> np.ndarray:
    """Return the pixels deeper in `region` than `band_width`, and the medial axis of its thinner parts."""
    distances = cv2.distanceTransform(region.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    interior = region & (distances >= np.minimum(band_width + 0.5, _apply_max_filter(distances, band_width)))
    # The axis of a tapering part is nowhere a local maximum.
    is_tapering = _apply_max_filter(interior.astype(np.uint8), band_width + 1) == 0
    return interior | (region & is_tapering & (distances >= _apply_max_filter(distances, 1) - 0.5))


def _apply_max_filter(values: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(values, np.ones((2 * radius + 1,) * 2, np.uint8))


def _apply_blur(values: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(values, (0, 0), sigma)


def _extrapolate_values(values: np.ndarray, is_known: np.ndarray, band_width: int) -> np.ndarray:
    """Return each pixel's Gaussian-weighted mean of the `values` where `is_known` is set."""
    step = max(1, band_width // CELLS_PER_BAND)
    shape = tuple(-(-side // step) for side in is_known.shape)
    sums, weights = (
        _apply_blur(image_ops.resize_array(plane, shape), band_width / step).reshape(*shape, -1)
        for plane in (cv2.copyTo(values, is_known.view(np.uint8)), is_known.astype(np.float32))
    )
    return image_ops.resize_array(sums / np.maximum(weights, 1e-12), is_known.shape).reshape(values.shape)


def _compute_dot_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("yxc,yxc->yx", first, second)
