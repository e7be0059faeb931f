"""Measures from the contrast between an image and its border: an object prior, and image complexity.

Both assume that the border is background, and need no training.
"""

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.core.scene import Segments

# Border contrast
BORDER_WIDTH_FRACTION = 0.07  # of the short side: the strips whose colours model the background
COLOUR_NOISE_VARIANCE = 20.0  # added to the covariance of each strip, in squared 8-bit levels

# Object prior
PRIOR_SIDE = 128  # the long side at which the object prior is computed
BARRIER_PASS_COUNT = 2  # each is a scan in all four directions
CENTRE_BIAS = 0.9  # the fraction by which the saliency is attenuated in the corners
OTSU_THRESHOLD_FACTOR = 0.85  # Otsu's threshold itself excludes the low-contrast parts of an object

# Complexity
COMPLEXITY_SIDE = 64  # the long side at which the border contrast is computed
MERGE_THRESHOLDS = (5.0, 10.0, 20.0, 40.0)  # 8-bit Lab distances below which adjacent segments would merge
CLUTTER_WEIGHT = 0.25


def compute_object_prior(image: np.ndarray) -> np.ndarray:
    """Compute a low-resolution map that is positive where the (h, w, 3) RGB `image` likely has an object.

    Returns (rows, columns) float32 in -1..1.
    """
    small_image = image_ops.resize_array(image, image_ops.shrink_shape(image.shape, PRIOR_SIDE))
    barrier_distances = compute_barrier_distance(image_ops.convert_to_lab(cv2.medianBlur(small_image, 3)))
    contrast = compute_border_contrast(image_ops.convert_to_lab(small_image))
    saliency = _normalise_by_max(barrier_distances) + contrast
    y_offsets, x_offsets = (np.abs(np.arange(0.5, length) * 2 / length - 1) for length in saliency.shape)
    centre_weights = 1 - CENTRE_BIAS * np.hypot(y_offsets[:, None], x_offsets) / np.sqrt(2)
    saliency = _normalise_by_max(saliency * centre_weights)
    return (saliency - OTSU_THRESHOLD_FACTOR * compute_otsu_threshold(saliency)).astype(np.float32)


def compute_image_complexity(image: np.ndarray, segments: Segments) -> float:
    """Estimate how difficult the RGB `image` is to segment, approximating Meng et al. (2013).

    The result ranges from 0, for one uniform object on a uniform background, to 1 + CLUTTER_WEIGHT.
    """
    return _compute_residual_variance(image) + CLUTTER_WEIGHT * _compute_clutter(segments)


def compute_border_contrast(lab: np.ndarray) -> np.ndarray:
    """Sum each pixel's Mahalanobis distances from the border strips of `lab`. Return (h, w) in 0..1."""
    strip_width = max(1, int(BORDER_WIDTH_FRACTION * min(lab.shape[:2])))
    pixels, distances = lab.astype(np.float32), []
    strips = pixels[:strip_width], pixels[-strip_width:], pixels[:, :strip_width], pixels[:, -strip_width:]
    for strip in strips:
        colours = strip.reshape(-1, 3)
        covariance = np.cov(colours, rowvar=False, bias=True) + COLOUR_NOISE_VARIANCE * np.eye(3)
        whitened = (pixels - colours.mean(0)) @ np.linalg.cholesky(np.linalg.inv(covariance))
        distances.append(_normalise_by_max(np.sqrt(np.einsum("hwc,hwc->hw", whitened, whitened))))
    # The object may cover one strip, so each pixel's largest distance is excluded.
    return _normalise_by_max(np.sum(distances, 0) - np.max(distances, 0))


def compute_barrier_distance(lab: np.ndarray) -> np.ndarray:
    """Return the (h, w) minimum barrier distance to the border, summed over the channels of (h, w, c) `lab`.

    The barrier of a path is its maximum value minus its minimum. Paths end at the top, left or right edge,
    since objects often touch the bottom edge. They are found by raster scans, which give an upper bound.
    """
    values = lab.astype(np.float32)
    path_max, path_min = np.full_like(values, np.inf), values.copy()
    for edge in (np.s_[0], np.s_[:, 0], np.s_[:, -1]):
        path_max[edge] = values[edge]
    for rotation_count in range(4 * BARRIER_PASS_COUNT):
        # Rotations are views, so each scan from top to bottom updates `path_max` and `path_min`.
        rotated, upper, lower = (np.rot90(array, rotation_count) for array in (values, path_max, path_min))
        for row in range(1, len(rotated)):
            new_upper = np.maximum(upper[row - 1], rotated[row])
            new_lower = np.minimum(lower[row - 1], rotated[row])
            is_improved = new_upper - new_lower < upper[row] - lower[row]
            np.copyto(upper[row], new_upper, where=is_improved)
            np.copyto(lower[row], new_lower, where=is_improved)
    return (path_max - path_min).sum(2)


def compute_otsu_threshold(values: np.ndarray) -> float:
    """Return the lowest value of the upper class, by Otsu's method on a map of `values` in 0..1."""
    return (cv2.threshold((255 * values).astype(np.uint8), 0, 1, cv2.THRESH_OTSU)[0] + 1) / 255


def _normalise_by_max(values: np.ndarray) -> np.ndarray:
    return values / max(float(values.max()), 1e-6)


def _compute_clutter(segments: Segments) -> float:
    """Return the fraction of the edges of `segments` that survive merging, averaged over the thresholds."""
    colour_differences = segments.colours[segments.edges[:, 0]] - segments.colours[segments.edges[:, 1]]
    is_unmerged = np.linalg.norm(colour_differences, axis=1)[:, None] > MERGE_THRESHOLDS
    return float(is_unmerged.sum() / max(is_unmerged.size, 1))


def _compute_residual_variance(image: np.ndarray) -> float:
    """Return the within-class fraction of the variance of `image`'s border contrast, by Otsu's method."""
    small_image = image_ops.resize_array(image, image_ops.shrink_shape(image.shape, COMPLEXITY_SIDE))
    contrast = compute_border_contrast(image_ops.convert_to_lab(small_image))
    is_high = contrast >= compute_otsu_threshold(contrast)
    if is_high.all() or not is_high.any():
        return 1.0  # an image with no detectable object must not rank as simple
    within_class_variance = (
        contrast[is_high].var() * is_high.mean() + contrast[~is_high].var() * (~is_high).mean()
    )
    return float(within_class_variance / contrast.var())
