"""SIFT flow (Liu, Yuen & Torralba): the v(p) of Meng, Cai & Li's equation 6.

It minimises  Σ min(‖s₁(p) − s₂(p + w)‖₁, t) + η Σ (|u| + |v|) + Σ min(α|Δu|, d) + min(α|Δv|, d),
the last sum over 4-neighbours, by coarse-to-fine dual-layer belief propagation. Each component of the flow
w has a layer, and only the matching cost couples the two. A message therefore has one entry for each offset
along one axis.
"""

from dataclasses import dataclass

import numba
import numpy as np

SMOOTHNESS_WEIGHT = 255.0  # α; with the usual 2 · 255, a grid this coarse cannot follow a change of scale
MAX_SMOOTHNESS_COST = 20 * 255.0  # d
DISPLACEMENT_WEIGHT = 0.005 * 255  # η
MAX_TOP_LEVEL_SIDE = 12  # the pyramid halves the grid until its long side is at most this
TOP_LEVEL_SEARCH_RADIUS = 4
TOP_LEVEL_ITERATIONS = 8
SEARCH_RADIUS = 2  # at the lower levels, around the upsampled flow
ITERATIONS = 3  # at the lower levels
DIRECTIONS = ((0, 1), (0, -1), (1, 0), (-1, 0))  # the indices of opposite directions differ in the lowest bit


@dataclass(frozen=True)
class SiftFlow:
    """A dense correspondence from each point p of a query grid to a point of a reference grid."""

    targets: np.ndarray  # (2, rows, columns) int: the row and column of p + w(p), clipped to the grid
    distances: np.ndarray  # (rows, columns) float32: ‖s₁(p) − s₂(p + w)‖₁

    def warp_map(self, reference_map: np.ndarray) -> np.ndarray:
        """Warp the (rows, columns, ...) `reference_map` onto the query grid."""
        return reference_map[self.targets[0], self.targets[1]]


def compute_sift_flow(query: np.ndarray, reference: np.ndarray) -> SiftFlow:
    """Match each descriptor of `query` in `reference`. Both are (rows, columns, d) uint8, of equal shape."""
    shape = query.shape[:2]
    points = np.indices(shape)
    if max(shape) <= MAX_TOP_LEVEL_SIDE:
        initial_flow = np.zeros_like(points)
        radius, iterations = TOP_LEVEL_SEARCH_RADIUS, TOP_LEVEL_ITERATIONS
    else:
        coarse_flow = compute_sift_flow(_downsample_grid(query), _downsample_grid(reference))
        coarse_targets = coarse_flow.targets[:, points[0] // 2, points[1] // 2]
        initial_flow, radius, iterations = 2 * (coarse_targets - points // 2), SEARCH_RADIUS, ITERATIONS
    costs = _compute_matching_costs(query, reference, initial_flow, radius)
    # With t at the median, a point that has no true match takes the flow of its neighbours.
    truncated_costs = np.minimum(costs, np.median(costs[::2, ::2]))
    offsets = propagate_beliefs(truncated_costs, initial_flow, iterations)
    targets = np.clip(points + initial_flow + offsets - radius, 0, np.reshape(shape, (2, 1, 1)) - 1)
    return SiftFlow(targets, costs[points[0], points[1], offsets[0], offsets[1]])


def _downsample_grid(descriptors: np.ndarray) -> np.ndarray:
    """Average 2 × 2 blocks of the (rows, columns, d) uint8 `descriptors`, padding an odd side."""
    padding = [(0, descriptors.shape[0] % 2), (0, descriptors.shape[1] % 2), (0, 0)]
    padded = np.pad(descriptors, padding, "edge").astype(np.uint16)
    row_sums = padded[::2] + padded[1::2]
    return ((row_sums[:, ::2] + row_sums[:, 1::2] + 2) // 4).astype(np.uint8)


@numba.njit(cache=True, nogil=True)
def _compute_matching_costs(
    query: np.ndarray, reference: np.ndarray, initial_flow: np.ndarray, radius: int
) -> np.ndarray:
    """Return (rows, columns, offsets, offsets) L1 distances for flows within `radius` of `initial_flow`."""
    rows, columns, channel_count = query.shape
    offset_count = 2 * radius + 1
    costs = np.empty((rows, columns, offset_count, offset_count), np.float32)
    for row, column, row_offset, column_offset in np.ndindex(rows, columns, offset_count, offset_count):
        target_row = min(max(row + initial_flow[0, row, column] + row_offset - radius, 0), rows - 1)
        target_column = min(
            max(column + initial_flow[1, row, column] + column_offset - radius, 0), columns - 1
        )
        descriptor, match = query[row, column], reference[target_row, target_column]
        distance = 0
        for channel in range(channel_count):
            distance += max(descriptor[channel], match[channel]) - min(descriptor[channel], match[channel])
        costs[row, column, row_offset, column_offset] = distance
    return costs


@numba.njit(cache=True, nogil=True)
def propagate_beliefs(costs: np.ndarray, initial_flow: np.ndarray, iterations: int) -> np.ndarray:
    """Return each point's best row and column offset, (2, rows, columns), by min-sum belief propagation.

    An offset is an index into `costs`, (rows, columns, offsets, offsets). The middle one corresponds to
    `initial_flow`, (2, rows, columns). Each of the `iterations` is a forward and a backward raster scan.
    """
    rows, columns, offset_count, _ = costs.shape
    messages = np.zeros((2, rows, columns, 4, offset_count), np.float32)  # by recipient and direction sent
    beliefs = np.empty((2, offset_count), np.float32)  # of one point's layers, without the matching cost
    min_marginals = np.empty((2, offset_count), np.float32)  # with the matching cost and the other layer
    outgoing_costs = np.empty(offset_count, np.float32)
    best_offsets = np.zeros((2, rows, columns), np.int64)
    for scan_index in range(2 * iterations):
        is_backward = scan_index % 2
        for point_index in range(rows * columns):
            row, column = divmod(rows * columns - 1 - point_index if is_backward else point_index, columns)
            for layer, offset in np.ndindex(2, offset_count):
                displacement = initial_flow[layer, row, column] + offset - offset_count // 2
                beliefs[layer, offset] = DISPLACEMENT_WEIGHT * abs(displacement)
                for direction in range(4):
                    beliefs[layer, offset] += messages[layer, row, column, direction, offset]
                min_marginals[layer, offset] = np.inf
            min_cost = np.inf
            for row_offset, column_offset in np.ndindex(offset_count, offset_count):
                matching_cost = costs[row, column, row_offset, column_offset]
                joint_cost = matching_cost + beliefs[0, row_offset] + beliefs[1, column_offset]
                min_marginals[0, row_offset] = min(min_marginals[0, row_offset], joint_cost)
                min_marginals[1, column_offset] = min(min_marginals[1, column_offset], joint_cost)
                if joint_cost < min_cost:
                    min_cost = joint_cost
                    best_offsets[0, row, column], best_offsets[1, row, column] = row_offset, column_offset
            for direction in (is_backward, is_backward + 2):
                next_row, next_column = row + DIRECTIONS[direction][0], column + DIRECTIONS[direction][1]
                if not (0 <= next_row < rows and 0 <= next_column < columns):
                    continue
                for layer in range(2):
                    for offset in range(offset_count):
                        incoming_cost = messages[layer, row, column, direction ^ 1, offset]
                        outgoing_costs[offset] = min_marginals[layer, offset] - incoming_cost
                    shift = initial_flow[layer, next_row, next_column] - initial_flow[layer, row, column]
                    _compute_message(outgoing_costs, shift, messages[layer, next_row, next_column, direction])
    return best_offsets


@numba.njit(cache=True, nogil=True, inline="always")
def _compute_message(costs: np.ndarray, shift: int, message: np.ndarray) -> None:
    """Set `message[j]` to the minimum over i of `costs[i]` + min(α|j + `shift` − i|, d), less a constant.

    This is a two-pass L1 distance transform, which overwrites `costs`.
    """
    last_offset = len(costs) - 1
    for offset in range(last_offset):
        costs[offset + 1] = min(costs[offset + 1], costs[offset] + SMOOTHNESS_WEIGHT)
    min_cost = costs[last_offset]
    for offset in range(last_offset, 0, -1):
        costs[offset - 1] = min(costs[offset - 1], costs[offset] + SMOOTHNESS_WEIGHT)
        min_cost = min(min_cost, costs[offset - 1])
    for offset in range(last_offset + 1):
        nearest_offset = min(max(offset + shift, 0), last_offset)
        extrapolation_cost = SMOOTHNESS_WEIGHT * abs(offset + shift - nearest_offset)
        message[offset] = min(costs[nearest_offset] - min_cost + extrapolation_cost, MAX_SMOOTHNESS_COST)
