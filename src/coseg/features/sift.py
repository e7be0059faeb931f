"""Upright, single-scale SIFT descriptors on regular grids.

Dense grey SIFT is the input of SIFT flow. Colour SIFT, on grey and HSV (Kim & Xing, table 2), is what the
spatial pyramid model quantises into visual words.
"""

import cv2
import numpy as np

from coseg.core import image_ops

# Dense grey SIFT
DENSE_IMAGE_SIDE = 192  # the long side at which the gradients are computed
DENSE_GRID_SIDE = 48  # points per axis at any aspect ratio, so that the grids of any two images correspond
DENSE_CELL_STRIDE = 4  # pixels between the 4 × 4 cells of a descriptor
ORIENTATION_COUNT = 8
NOISE_DESCRIPTOR_NORM = 1.0  # a descriptor with this norm is noise, and is scaled to only half the full norm
MAX_COMPONENT_FRACTION = 0.2  # of a descriptor's norm; larger components are clipped

# Colour SIFT
MAX_COLOUR_SIFT_CELLS = 1600  # per image, at any aspect ratio; each descriptor takes 512 bytes
KEYPOINT_STRIDE = 8  # pixels, in the resized image
KEYPOINT_SIZE = 4.0  # OpenCV makes each of a descriptor's 4 × 4 cells 1.5 times as wide as this
HALF_WEIGHT_GRADIENT = 5.0  # the gradient, in 8-bit levels per pixel, at which a descriptor is halved
CHANNEL_WEIGHTS = (16, 8, 8, 8)  # grey has double weight; 16 scales the square root of a byte to 0..255


def compute_dense_sift(image: np.ndarray) -> np.ndarray:
    """Return (DENSE_GRID_SIDE, DENSE_GRID_SIDE, 128) uint8 descriptors of the (h, w, 3) uint8 RGB `image`."""
    scale = DENSE_IMAGE_SIDE / max(image.shape[:2])
    height, width = (max(1, round(length * scale)) for length in image.shape[:2])
    grey = image_ops.resize_array(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32), (height, width))
    histograms = cv2.GaussianBlur(_compute_oriented_gradients(grey), (0, 0), DENSE_CELL_STRIDE / 2)
    rows, columns = _compute_cell_centres(height), _compute_cell_centres(width)
    cells = histograms[rows[:, None, :, None], columns[None, :, None, :]]
    descriptors = cells.reshape(DENSE_GRID_SIDE, DENSE_GRID_SIDE, -1)
    norms = np.linalg.norm(descriptors, axis=2, keepdims=True)
    clipped = image_ops.l2_normalise(np.minimum(descriptors, MAX_COMPONENT_FRACTION * norms))
    return np.minimum(512 * clipped * norms / (norms + NOISE_DESCRIPTOR_NORM), 255).round().astype(np.uint8)


def _compute_oriented_gradients(grey: np.ndarray) -> np.ndarray:
    """Return (h, w, ORIENTATION_COUNT) gradient magnitudes of `grey`, split over the two nearest bins."""
    dx, dy = cv2.Sobel(grey, -1, 1, 0, scale=1 / 8), cv2.Sobel(grey, -1, 0, 1, scale=1 / 8)
    orientations = np.arctan2(dy, dx) * (ORIENTATION_COUNT / (2 * np.pi))  # in bins
    bin_distances = np.abs(orientations[..., None] - np.arange(ORIENTATION_COUNT, dtype=np.float32))
    bin_weights = np.maximum(1 - np.minimum(bin_distances, np.abs(ORIENTATION_COUNT - bin_distances)), 0)
    return np.hypot(dx, dy)[..., None] * bin_weights


def _compute_cell_centres(length: int) -> np.ndarray:
    """Return the (DENSE_GRID_SIDE, 4) pixel indices of each point's cells, on an axis of `length` pixels."""
    points = (np.arange(DENSE_GRID_SIDE)[:, None] + 0.5) * length / DENSE_GRID_SIDE
    centres = points + DENSE_CELL_STRIDE * (np.arange(4) - 1.5)
    return np.clip(centres.astype(np.intp), 0, length - 1)


def compute_colour_sift(image: np.ndarray) -> np.ndarray:
    """Compute the square roots of SIFT on the grey, hue, saturation and value of the RGB `image`.

    Returns (rows, columns, 512) uint8, with at most MAX_COLOUR_SIFT_CELLS cells.
    """
    height, width = image.shape[:2]
    cell_side = max(
        np.sqrt(height * width / MAX_COLOUR_SIFT_CELLS),
        max(height, width) / MAX_COLOUR_SIFT_CELLS,
        KEYPOINT_STRIDE / 2,
    )
    rows, columns = max(1, int(height / cell_side)), max(1, int(width / cell_side))
    image = image_ops.resize_array(image, (rows * KEYPOINT_STRIDE, columns * KEYPOINT_STRIDE))
    keypoints = [
        cv2.KeyPoint((column + 0.5) * KEYPOINT_STRIDE, (row + 0.5) * KEYPOINT_STRIDE, KEYPOINT_SIZE, 0)
        for row in range(rows)
        for column in range(columns)
    ]
    channels = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), *cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV))]
    extractor = cv2.SIFT.create(sigma=1.0)
    descriptors = [
        np.sqrt(extractor.compute(channel, keypoints)[1]).reshape(rows, columns, -1)
        * (weight * _compute_contrast_weights(channel, (rows, columns)))[..., None]
        for channel, weight in zip(channels, CHANNEL_WEIGHTS, strict=True)
    ]
    return np.concatenate(descriptors, -1).round().astype(np.uint8)


def _compute_contrast_weights(channel: np.ndarray, grid_shape: image_ops.Shape) -> np.ndarray:
    """Return a weight in 0..1 for each cell of `grid_shape`, which grows with the gradient of `channel`.

    SIFT is L2-normalised, which would otherwise amplify the noise of a uniform region into texture.
    """
    magnitudes = np.hypot(*np.gradient(cv2.GaussianBlur(channel.astype(np.float32), (0, 0), 1)))
    cell_magnitudes = image_ops.resize_array(
        cv2.GaussianBlur(magnitudes, (0, 0), 1.5 * KEYPOINT_SIZE), grid_shape
    )
    return cell_magnitudes / (cell_magnitudes + HALF_WEIGHT_GRADIENT)
