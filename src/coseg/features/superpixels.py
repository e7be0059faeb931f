"""SLIC superpixels and their adjacency graph (Kim & Xing, section 3.1).

This module is separate because scikit-image is slow to import.
"""

import cv2
import numpy as np
from skimage.segmentation import slic

from coseg.core import image_ops, settings
from coseg.core.scene import Segments

COLOUR_SIGMA = 20.0  # in 8-bit Lab: the pairwise cost of two segments is Gaussian in their colour distance
MIN_MEAN_SEGMENT_AREA = 16  # pixels, which limits the segment count of a very small image


def compute_superpixels(image: np.ndarray, options: settings.Superpixels) -> Segments:
    """Divide the (h, w, 3) uint8 RGB `image` into connected segments, at a long side of `options["side"]`."""
    small_shape = image_ops.shrink_shape(image.shape, options["side"])
    lab = image_ops.convert_to_lab(image_ops.resize_array(image, small_shape))
    isotropic_lab = lab.astype(np.float32) * np.array([100 / 255, 1, 1], np.float32)
    # slic rescales its input to 0..1, so the compactness is divided by the same range.
    compactness = options["compactness"] / max(float(np.ptp(isotropic_lab)), 1.0)
    target_count = min(options["count"], max(1, lab[..., 0].size // MIN_MEAN_SEGMENT_AREA))
    small_map = slic(
        isotropic_lab, target_count, compactness, max_num_iter=5, convert2lab=False, start_label=0
    )
    small_map = np.unique(small_map, return_inverse=True)[1].reshape(small_shape).astype(np.uint16)
    segment_map = image_ops.resize_label_map(small_map, image.shape)
    segment_count = int(small_map.max()) + 1

    pixel_counts = np.bincount(small_map.ravel(), minlength=segment_count)
    colours = np.stack(
        [np.bincount(small_map.ravel(), lab[..., channel].ravel()) / pixel_counts for channel in range(3)], 1
    )
    edges = find_adjacent_pairs(small_map, max(1, round(options["rho"] * small_shape[0] / image.shape[0])))
    contrasts = np.square(colours[edges[:, 0]] - colours[edges[:, 1]]).sum(1) / COLOUR_SIGMA**2
    contact_counts = _count_contacts(small_map, [(0, 1), (1, 0)])[edges[:, 0], edges[:, 1]]
    # In these units, a boundary as long as the side of a mean segment costs that segment's area.
    boundary_lengths = contact_counts / np.sqrt(small_map.size * segment_count)
    areas = np.bincount(segment_map.ravel(), minlength=segment_count) / segment_map.size
    return Segments(
        index=segment_map,
        areas=areas.astype(np.float32),
        colours=colours.astype(np.float32),
        boxes=_compute_boxes_xyxy(segment_map, segment_count),
        edges=edges,
        pairwise_costs=(boundary_lengths * np.exp(-contrasts / 2)).astype(np.float32),
    )


def build_lab_tables() -> None:
    """Make OpenCV build its Lab lookup tables, which would otherwise take 50 ms in every job."""
    image_ops.convert_to_lab(np.zeros((1, 1, 3), np.uint8))


def find_adjacent_pairs(segment_map: np.ndarray, rho: int) -> np.ndarray:
    """Return the (m, 2) pairs of segments in `segment_map` at most `rho` pixels apart, lower index first."""
    offsets = [
        (dy, dx)
        for dy in range(rho + 1)
        for dx in range(-rho, rho + 1)
        if (dy, dx) > (0, 0) and dy**2 + dx**2 <= rho**2
    ]
    return np.argwhere(np.triu(_count_contacts(segment_map, offsets), 1)).astype(np.int32)


def _count_contacts(segment_map: np.ndarray, offsets: list[tuple[int, int]]) -> np.ndarray:
    """Count how often a boundary pixel of one segment has another segment at one of the (dy, dx) `offsets`.

    Returns a symmetric (n, n) matrix for the n segments of `segment_map`.
    """
    segment_count, (height, width) = int(segment_map.max()) + 1, segment_map.shape
    kernel = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    rows, columns = np.nonzero(cv2.morphologyEx(segment_map, cv2.MORPH_GRADIENT, kernel))
    row_starts = segment_map[rows, columns].astype(np.intp) * segment_count  # in the flattened matrix
    pair_indices = [
        row_starts + segment_map[np.minimum(rows + dy, height - 1), np.clip(columns + dx, 0, width - 1)]
        for dy, dx in offsets
    ]
    flat_counts = np.bincount(np.concatenate(pair_indices), minlength=segment_count**2)
    counts = flat_counts.reshape(segment_count, segment_count)
    return counts + counts.T


def _compute_boxes_xyxy(segment_map: np.ndarray, segment_count: int) -> np.ndarray:
    """Return the (segment_count, 4) int32 bounding boxes in `segment_map`, with exclusive ends."""
    height, width = segment_map.shape
    in_row, in_column = np.zeros((segment_count, height), bool), np.zeros((segment_count, width), bool)
    in_row[segment_map, np.arange(height)[:, None]] = in_column[segment_map, np.arange(width)] = True
    ends = width - in_column[:, ::-1].argmax(1), height - in_row[:, ::-1].argmax(1)
    return np.stack([in_column.argmax(1), in_row.argmax(1), *ends], 1).astype(np.int32)
