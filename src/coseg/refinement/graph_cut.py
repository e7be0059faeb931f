"""Minimise a Potts energy on the 4-connected pixel grid by graph cuts.

A label is an index into the first axis of the (labels, h, w) unary costs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import maxflow
import numpy as np

from coseg.core import image_ops

BAND_RADIUS = 2  # coarse pixels on each side of a boundary that the full-resolution cut may relabel
NOISE_SQUARED_DIFFERENCE = 50.0  # between adjacent RGB pixels, from sensor and compression noise
FORBIDDEN_COST = 1e6  # a unary cost that exceeds the pairwise cost of any boundary


@dataclass(frozen=True)
class PairwiseCosts:
    """The cost of assigning different labels to each pixel and its neighbour."""

    right: np.ndarray  # (h, w - 1)
    down: np.ndarray  # (h - 1, w)


class Smoothness(NamedTuple):
    """The parameters of the contrast-sensitive pairwise term."""

    weight: float  # the cost of a boundary between pixels of equal colour
    flat_boost: float = 0.0  # the multiple of `weight` that is added in uniform regions, such as a clear sky


def compute_pairwise_costs(image: np.ndarray, smoothness: Smoothness) -> PairwiseCosts:
    """Compute V of Meng, Cai & Li's equation 7 for an (h, w, 3) `image`.

    The cost is highest between pixels of equal colour, and decays with their squared difference.
    """
    channels = np.moveaxis(image, -1, 0).astype(np.float32, order="C")
    contrasts = [np.square(np.diff(channels, axis=axis)).sum(0) for axis in (2, 1)]
    pair_count = max(sum(contrast.size for contrast in contrasts), 1)
    mean_contrast = max(sum(float(contrast.sum()) for contrast in contrasts) / pair_count, 1.0)

    def compute_costs(contrast: np.ndarray) -> np.ndarray:
        flat_term = smoothness.flat_boost * np.exp(contrast / (-2 * NOISE_SQUARED_DIFFERENCE))
        return smoothness.weight * (np.exp(contrast / (-2 * mean_contrast)) + flat_term)

    return PairwiseCosts(*map(compute_costs, contrasts))


def cut_coarse_to_fine(
    unary_costs: np.ndarray, image: np.ndarray, smoothness: Smoothness, coarse_side: int
) -> np.ndarray:
    """Cut all of `image` at a long side of `coarse_side`, then at full resolution near the boundaries.

    Returns (h, w) uint8 indices into `unary_costs`, which is (labels, h, w).
    """
    coarse_shape = image_ops.shrink_shape(image.shape, coarse_side)
    scale = max(image.shape[:2]) / max(coarse_shape)
    coarse_costs = image_ops.resize_planes(unary_costs, coarse_shape)
    coarse_smoothness = smoothness._replace(weight=smoothness.weight / scale)
    pairwise_costs = compute_pairwise_costs(image_ops.resize_array(image, coarse_shape), coarse_smoothness)
    labels = cut_labels(
        coarse_costs, pairwise_costs, find_min_cost_labels(coarse_costs), np.ones(coarse_shape, bool)
    )
    if scale == 1:
        return labels
    labels = image_ops.resize_label_map(labels, image.shape)
    is_free = _find_boundary_band(labels, round(BAND_RADIUS * scale))
    return cut_labels(unary_costs, compute_pairwise_costs(image, smoothness), labels, is_free)


def find_min_cost_labels(costs: np.ndarray) -> np.ndarray:
    """Return the (h, w) uint8 argmin of (labels, h, w) `costs`. `np.argmin` is slow on the first axis."""
    labels, min_costs = np.zeros(costs.shape[1:], np.uint8), costs[0]
    for label in range(1, len(costs)):
        labels[costs[label] < min_costs] = label
        min_costs = np.minimum(min_costs, costs[label])
    return labels


def cut_labels(
    unary_costs: np.ndarray, pairwise_costs: PairwiseCosts, initial_labels: np.ndarray, is_free: np.ndarray
) -> np.ndarray:
    """Minimise the energy over the pixels where `is_free`; the others keep their `initial_labels`.

    `unary_costs` is (labels, h, w), and the result is (h, w) uint8. It is the exact minimum for two labels,
    and the result of one sweep of α-expansion for more.
    """
    if len(unary_costs) == 2:
        labels = np.where(is_free, 0, initial_labels).astype(np.uint8)
        return _expand_label(unary_costs, pairwise_costs, labels, is_free, 1)
    labels = initial_labels
    for alpha in [*range(1, len(unary_costs)), 0]:
        labels = _expand_label(unary_costs, pairwise_costs, labels, is_free & (labels != alpha), alpha)
    return labels


def _expand_label(
    unary_costs: np.ndarray,
    pairwise_costs: PairwiseCosts,
    labels: np.ndarray,
    is_free: np.ndarray,
    alpha: int,
) -> np.ndarray:
    """Make the optimal α-expansion move: each free pixel keeps its label or switches to `alpha`."""
    (height, width), free_pixels = labels.shape, np.flatnonzero(is_free)
    if not len(free_pixels):
        return labels
    flat_labels, node_by_pixel = labels.ravel(), np.full(labels.size, -1, np.int32)
    node_by_pixel[free_pixels] = np.arange(len(free_pixels))
    flat_costs = unary_costs.reshape(len(unary_costs), -1)
    switch_costs = (
        flat_costs[alpha, free_pixels].astype(np.float64) - flat_costs[flat_labels[free_pixels], free_pixels]
    )
    graph = maxflow.Graph[float](len(free_pixels), 2 * len(free_pixels))
    nodes = graph.add_nodes(len(free_pixels))
    for edge_costs, offset in ((pairwise_costs.right, 1), (pairwise_costs.down, width)):
        if not edge_costs.size:
            continue
        # An edge joins pixel p to pixel q = p + offset, and matters if either is free.
        is_active = np.zeros((height, width), bool)
        rows, columns = edge_costs.shape
        is_active[:rows, :columns] = is_free[:rows, :columns] | is_free[height - rows :, width - columns :]
        pixels_p = np.flatnonzero(is_active)
        weights = edge_costs[is_active[:rows, :columns]].astype(np.float64)
        nodes_p, nodes_q = node_by_pixel[pixels_p], node_by_pixel[pixels_p + offset]
        labels_p, labels_q = flat_labels[pixels_p], flat_labels[pixels_p + offset]
        current_costs, is_free_pair = weights * (labels_p != labels_q), (nodes_p >= 0) & (nodes_q >= 0)
        for end_nodes, opposite_labels in ((nodes_p, labels_q), (nodes_q, labels_p)):
            # An edge to a fixed pixel reduces to a unary cost. Two free pixels with different labels each
            # save half of the current cost by switching, which the capacity cancels if only one switches.
            cost_changes = np.where(
                is_free_pair, -current_costs / 2, weights * (opposite_labels != alpha) - current_costs
            )
            switch_costs[end_nodes[end_nodes >= 0]] += cost_changes[end_nodes >= 0]
        capacities = (weights - current_costs / 2)[is_free_pair]
        graph.add_edges(nodes_p[is_free_pair], nodes_q[is_free_pair], capacities, capacities)
    graph.add_grid_tedges(nodes, np.maximum(switch_costs, 0), np.maximum(-switch_costs, 0))
    graph.maxflow()
    expanded_labels = labels.copy()
    expanded_labels.ravel()[free_pixels[graph.get_grid_segments(nodes)]] = alpha
    return expanded_labels


def _find_boundary_band(labels: np.ndarray, radius: int) -> np.ndarray:
    """Return an (h, w) bool mask of the pixels of `labels` within `radius` of a different label."""
    kernel = np.ones((2 * radius + 1, 2 * radius + 1), np.uint8)
    return cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, kernel) > 0
