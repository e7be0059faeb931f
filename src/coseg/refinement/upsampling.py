"""Edge-aware upsampling of a label map from the working size to the full image size.

A cell is one pixel of the working-size label map. Near a boundary, each full-size pixel takes the label
with the best sum of spatial weight (the blurred mask) and similarity to that label's local mean colour.
Where the colours are uninformative, the spatial weight alone gives a smooth contour.
"""

import itertools

import cv2
import numpy as np

from coseg.core import image_ops

TILE_SIDE = 512  # pixels
TILE_MARGIN = 8  # cells around a tile that contribute to its colour estimates
SPATIAL_SIGMA = 0.65  # cells
COLOUR_SIGMA = 2.0  # cells
COLOUR_WEIGHT = 0.8  # below 1, so that colour cannot override the label map far from a boundary
NOISE_SQUARED_DISTANCE = 150.0  # in RGB; smaller colour differences have little effect
MIN_COMPONENT_AREA = 1.5  # cells
REMAP_WIDTH = 1024  # cv2.remap accepts no side above 32767, so point lists are reshaped to this width


def upsample_label_map(label_map: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Upsample the (rows, columns) uint8 `label_map` to the size of the (height, width, 3) RGB `image`."""
    height, width = image.shape[:2]
    if label_map.shape == (height, width):
        return label_map
    # The coordinates of the pixel centres, in cells.
    row_centres = (np.arange(height, dtype=np.float32) + 0.5) * (label_map.shape[0] / height)
    column_centres = (np.arange(width, dtype=np.float32) + 0.5) * (label_map.shape[1] / width)
    upsampled = _sample_nearest(label_map, row_centres, column_centres)
    kernel = cv2.getStructuringElement(cv2.MORPH_CROSS, (5, 5))
    boundary_band = cv2.morphologyEx(label_map, cv2.MORPH_GRADIENT, kernel) > 0
    if not boundary_band.any():
        return upsampled
    small_image = cv2.resize(image, label_map.shape[::-1], interpolation=cv2.INTER_AREA).astype(np.float32)
    cell_area = height * width / label_map.size
    # Detail below a third of a cell is noise and texture, which would make the contours jagged.
    blur_side = int(cell_area**0.5 / 6) * 2 + 1
    for top, left in itertools.product(range(0, height, TILE_SIDE), range(0, width, TILE_SIDE)):
        tile = np.s_[top : top + TILE_SIDE, left : left + TILE_SIDE]
        tile_rows, tile_columns = row_centres[tile[0]], column_centres[tile[1]]
        cell_roi = _get_cell_slice(tile_rows), _get_cell_slice(tile_columns)
        if not boundary_band[cell_roi].any():
            continue
        ys, xs = np.nonzero(_sample_nearest(boundary_band, tile_rows, tile_columns))
        if len(ys):
            colours = cv2.blur(image[tile], (blur_side, blur_side))[ys, xs].astype(np.float32)
            points_xy = np.stack(
                [tile_columns[xs] - cell_roi[1].start, tile_rows[ys] - cell_roi[0].start], axis=1
            )
            upsampled[tile][ys, xs] = _classify_pixels(
                label_map[cell_roi], small_image[cell_roi], points_xy - 0.5, colours
            )
    _remove_small_components(
        upsampled, image_ops.find_present_labels(label_map).tolist(), MIN_COMPONENT_AREA * cell_area
    )
    return upsampled


def _sample_nearest(cells: np.ndarray, row_centres: np.ndarray, column_centres: np.ndarray) -> np.ndarray:
    """Sample `cells` on the grid of `row_centres` and `column_centres`, which ascend and are in cells."""
    first_row, last_row = int(row_centres[0]), int(row_centres[-1])
    sampled_columns = cells[first_row : last_row + 1].take(column_centres.astype(int), axis=1)
    return sampled_columns.take(row_centres.astype(int) - first_row, axis=0)


def _get_cell_slice(centres: np.ndarray) -> slice:
    """Return the cells that cover the ascending pixel `centres` of one axis, padded by TILE_MARGIN."""
    return slice(max(int(centres[0]) - TILE_MARGIN, 0), int(centres[-1]) + 1 + TILE_MARGIN)


def _classify_pixels(
    label_map: np.ndarray, small_image: np.ndarray, points_xy: np.ndarray, colours: np.ndarray
) -> np.ndarray:
    """Return (n,) labels for full-size pixels with (n, 3) `colours`, at (n, 2) `points_xy` in cells.

    `small_image` is float32 RGB at the resolution of `label_map`.
    """
    point_count = len(points_xy)
    remap_grid = np.resize(points_xy, (-(-point_count // REMAP_WIDTH), REMAP_WIDTH, 2))

    def sample_bilinear(field: np.ndarray) -> np.ndarray:
        values = cv2.remap(field, remap_grid, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return values.reshape(-1, *field.shape[2:])[:point_count]

    # Only the two labels of highest spatial weight are candidates, so memory is independent of label count.
    top_labels = np.zeros((2, point_count), np.uint8)
    top_weights = np.zeros((2, point_count), np.float32)
    top_distances = np.zeros((2, point_count), np.float32)
    colour_variance = np.zeros(label_map.shape, np.float32)
    for label in image_ops.find_present_labels(label_map).tolist():
        mask = (label_map == label).astype(np.float32)
        blurred_mask = _apply_gaussian_blur(mask, SPATIAL_SIGMA)
        # Cells on a boundary mix the colours of both sides, so they get little weight in the mean colour.
        cell_weights = mask * np.square(np.square(blurred_mask))
        weight_sums = _apply_gaussian_blur(cell_weights, COLOUR_SIGMA) + 1e-12
        colour_sums = _apply_gaussian_blur(small_image * cv2.merge([cell_weights] * 3), COLOUR_SIGMA)
        mean_colours = colour_sums / cv2.merge([weight_sums] * 3)
        colour_variance += cell_weights * _compute_colour_distances(small_image, mean_colours)
        weights = sample_bilinear(blurred_mask)
        distances = _compute_colour_distances(colours, sample_bilinear(mean_colours))
        exceeds_first, exceeds_second = weights > top_weights
        for top_values, value in ((top_labels, label), (top_weights, weights), (top_distances, distances)):
            top_values[1] = np.where(
                exceeds_first, top_values[0], np.where(exceeds_second, value, top_values[1])
            )
            top_values[0] = np.where(exceeds_first, value, top_values[0])
    noise_level = NOISE_SQUARED_DISTANCE + 2 * sample_bilinear(
        _apply_gaussian_blur(colour_variance, COLOUR_SIGMA)
    )
    colour_margin = (top_distances[0] - top_distances[1]) / (top_distances.sum(axis=0) + noise_level)
    is_overridden = (COLOUR_WEIGHT * colour_margin > top_weights[0] - top_weights[1]) & (top_weights[1] > 0)
    return np.where(is_overridden, top_labels[1], top_labels[0])


def _compute_colour_distances(colours: np.ndarray, reference_colours: np.ndarray) -> np.ndarray:
    """Return the squared distances between corresponding (..., 3) `colours` and `reference_colours`."""
    differences = colours - reference_colours
    return np.einsum("...c,...c->...", differences, differences)


def _apply_gaussian_blur(field: np.ndarray, sigma: float) -> np.ndarray:
    kernel_side = 2 * round(2.5 * sigma) + 1
    return cv2.GaussianBlur(field, (kernel_side, kernel_side), sigma)


def _remove_small_components(label_map: np.ndarray, labels: list[int], min_area: float) -> None:
    """Give the compact components of `labels` under `min_area` pixels an adjacent label, in place.

    The colour test can disconnect such components, which would then be counted as instances.
    """
    for label in labels:
        mask = (label_map == label).view(np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        for contour in contours:
            # Holes have the opposite orientation, so their signed area is positive.
            if not -min_area < cv2.contourArea(contour, oriented=True) <= 0:
                continue
            if max(cv2.boundingRect(contour)[2:]) ** 2 > 9 * min_area:
                continue  # a long, thin structure
            x, y = contour[0, 0]  # the first pixel in raster order
            neighbourhood = label_map[max(y - 1, 0) : y + 2, max(x - 1, 0) : x + 2]
            if len(adjacent_labels := neighbourhood[neighbourhood != label]):
                cv2.drawContours(label_map, [contour], 0, int(adjacent_labels[0]), cv2.FILLED)
