"""Unsupervised seeds by diversity ranking (Kim & Xing, algorithm 2, step 2).

The segments that differ from their image's background are the candidates. They are described by colour
and texture, and clustered around K heat sources that are frequent and mutually dissimilar.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from coseg.core import image_ops
from coseg.core.scene import Scene, Seeds, Segments
from coseg.core.structures import BACKGROUND, UNKNOWN
from coseg.models.background_prior import compute_background_prior
from coseg.models.protocol import average_over_bundles
from coseg.seeding.diversity import compute_absorption_probabilities, rank_by_diversity

# Descriptors. The colour histogram is in 8-bit Lab.
COLOUR_BIN_COUNTS = (8, 12, 12)
COLOUR_BIN_ORIGINS = (0, 80, 88)
COLOUR_BIN_WIDTHS = (32, 8, 8)
MAGNITUDE_BIN_COUNT = 8
ORIENTATION_BIN_COUNT = 4
SEGMENT_DESCRIPTOR_WEIGHT = 0.5  # relative to the descriptor of the segment's connected component

# Candidates
MAX_BACKGROUND_PRIOR = 0.6  # a segment with this prior or more has a foreground score of 0
MIN_SCORE_NORMALISER = 0.3  # foreground scores are divided by the image's maximum, or by this if larger
MIN_CANDIDATE_SCORE = 0.5  # a segment with at most half of this is seeded as background

# Similarity graph
MAX_NODES = 800
NEIGHBOUR_FRACTION = 0.07  # of the nodes, to which each node is linked
MIN_SQUARED_RADIUS = 0.2  # nodes within this squared distance are always linked
GROUND_CONDUCTANCE = 0.002  # of each node, whose edge weights sum to about 1
MAX_CUT_FRACTION = 0.1  # of a cluster's edge weight may lead to other clusters, when K is automatic


def find_diversity_seeds(
    scenes: Sequence[Scene], min_classes: int, max_classes: int, rng: np.random.Generator
) -> Seeds:
    """Seed `scenes` with `min_classes`..`max_classes` clusters of their candidate segments."""
    histograms = [_compute_colour_histograms(scene) for scene in scenes]
    foreground_scores = _compute_foreground_scores(scenes, histograms)
    candidate_masks = [scores > MIN_CANDIDATE_SCORE for scores in foreground_scores]
    descriptors = [
        _describe_candidates(scene, image_histograms, is_candidate)
        for scene, image_histograms, is_candidate in zip(scenes, histograms, candidate_masks, strict=True)
    ]
    segment_labels = [
        np.where(scores > MIN_CANDIDATE_SCORE / 2, UNKNOWN, BACKGROUND).astype(np.uint8)
        for scores in foreground_scores
    ]

    cluster_count = 1
    if any(is_candidate.any() for is_candidate in candidate_masks):
        nodes, image_indices, areas = _sample_nodes(scenes, candidate_masks, descriptors, rng)
        similarity = _build_similarity_graph(nodes, image_indices)
        node_labels = _cluster_nodes(similarity, areas, min_classes, max_classes)
        cluster_count = int(node_labels.max())
        for labels, is_candidate, queries in zip(segment_labels, candidate_masks, descriptors, strict=True):
            labels[is_candidate] = node_labels[image_ops.compute_squared_distances(queries, nodes).argmin(1)]
    label_maps = {
        scene.key: labels[scene.segments.index] for scene, labels in zip(scenes, segment_labels, strict=True)
    }
    return Seeds(max(min_classes, cluster_count), label_maps)


def _compute_colour_histograms(scene: Scene) -> np.ndarray:
    """Return (n, bins) float16: the smoothed, normalised Lab histogram of each segment of `scene`."""
    segment_count = len(scene.segments)
    shape = (segment_count, *COLOUR_BIN_COUNTS)
    colours = image_ops.convert_to_lab(scene.image).reshape(-1, 3)
    bins = (colours - np.array(COLOUR_BIN_ORIGINS)) // COLOUR_BIN_WIDTHS
    flat_indices = np.ravel_multi_index((scene.segments.index.ravel(), *bins.T), shape, mode="clip")
    counts = np.bincount(flat_indices, minlength=segment_count * np.prod(COLOUR_BIN_COUNTS)).reshape(shape)
    smoothed = gaussian_filter(counts.astype(np.float32), 0.6, axes=(1, 2, 3)).reshape(segment_count, -1)
    return (smoothed / smoothed.sum(1, keepdims=True)).astype(np.float16)


def _compute_gradient_histograms(scene: Scene) -> np.ndarray:
    """Return (n, bins): each segment's normalised histogram of lightness gradient magnitude × orientation."""
    lightness = cv2.GaussianBlur(image_ops.convert_to_lab(scene.image)[..., 0].astype(np.float32), (0, 0), 1)
    dx, dy = (cv2.Sobel(lightness, -1, *order, ksize=1) / 2 for order in ((1, 0), (0, 1)))
    magnitude_bins = np.minimum(1.5 * np.log2(1 + np.hypot(dx, dy)), MAGNITUDE_BIN_COUNT - 1).astype(np.uint8)
    orientations = np.round(np.arctan2(dy, dx) / np.pi * ORIENTATION_BIN_COUNT)
    orientation_bins = (orientations % ORIENTATION_BIN_COUNT).astype(np.uint8)
    bin_map = magnitude_bins * ORIENTATION_BIN_COUNT + orientation_bins
    counts = scene.segments.count_labels(bin_map)[:, : MAGNITUDE_BIN_COUNT * ORIENTATION_BIN_COUNT]
    return counts / counts.sum(1, keepdims=True)


def _compute_foreground_scores(scenes: Sequence[Scene], histograms: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return (n,) scores in 0..1 for the segments of each of `scenes`.

    A score is high if the segment's background prior is low, and the colours in its row of `histograms`
    are seldom background in the whole set.
    """
    priors = [
        np.maximum(0, 1 - compute_background_prior(scene.segments) / MAX_BACKGROUND_PRIOR) for scene in scenes
    ]
    areas_by_colour = np.zeros((2, np.prod(COLOUR_BIN_COUNTS)))  # foreground and total
    for scene, prior, image_histograms in zip(scenes, priors, histograms, strict=True):
        areas_by_colour += np.stack([scene.segments.areas * prior, scene.segments.areas]) @ image_histograms
    foreground_probabilities = areas_by_colour[0] / (areas_by_colour[1] + 1e-12)
    scores_by_image = [
        np.sqrt(prior * (image_histograms @ foreground_probabilities))
        for prior, image_histograms in zip(priors, histograms, strict=True)
    ]
    return [scores / max(scores.max(), MIN_SCORE_NORMALISER) for scores in scores_by_image]


def _describe_candidates(scene: Scene, colour_histograms: np.ndarray, is_candidate: np.ndarray) -> np.ndarray:
    """Return (candidates, d) float16 descriptors of the segments of `scene` where `is_candidate` (n,).

    Each joins the segment's `colour_histograms` and gradient histogram to those of its connected
    component. The component lets dissimilar parts of one object rank as one foreground.
    """
    gradient_histograms = _compute_gradient_histograms(scene)
    histograms = np.hstack([colour_histograms, gradient_histograms], dtype=np.float32)[is_candidate]
    components = _find_candidate_components(scene.segments, is_candidate)
    component_histograms = average_over_bundles(
        histograms, scene.segments.areas[is_candidate], components[:, None] == components
    )
    return np.hstack(
        [SEGMENT_DESCRIPTOR_WEIGHT * np.sqrt(histograms), np.sqrt(component_histograms)], dtype=np.float16
    )


def _find_candidate_components(segments: Segments, is_candidate: np.ndarray) -> np.ndarray:
    """Return (candidates,) component indices in the subgraph of `segments` where `is_candidate` (n,)."""
    sources, targets = segments.edges[is_candidate[segments.edges].all(1)].T
    adjacency = csr_array((np.ones(len(sources)), (sources, targets)), (len(segments), len(segments)))
    return connected_components(adjacency, directed=False)[1][is_candidate]


def _sample_nodes(
    scenes: Sequence[Scene],
    candidate_masks: Sequence[np.ndarray],
    descriptors: Sequence[np.ndarray],
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample at most MAX_NODES of the segments of `scenes` in `candidate_masks`, in proportion to area.

    Returns their rows of `descriptors` as (nodes, d) float32, their image indices and their areas.
    """
    areas = np.concatenate(
        [scene.segments.areas[mask] for scene, mask in zip(scenes, candidate_masks, strict=True)]
    )
    locations = [(index, row) for index, rows in enumerate(descriptors) for row in range(len(rows))]
    sample = rng.choice(len(areas), min(MAX_NODES, len(areas)), replace=False, p=areas / areas.sum())
    node_locations = np.array(locations)[sample]
    nodes = np.array([descriptors[image_index][row] for image_index, row in node_locations], np.float32)
    return nodes, node_locations[:, 0], areas[sample]


def _build_similarity_graph(descriptors: np.ndarray, image_indices: np.ndarray) -> np.ndarray:
    """Return (n, n) symmetric conductances between neighbouring `descriptors` (n, d); rows sum to about 1.

    A node's radius is determined by the nodes with other `image_indices` (n,), so that no single image
    forms a cluster.
    """
    distances = image_ops.compute_squared_distances(descriptors, descriptors).astype(np.float64)
    cross_image_distances = np.where(image_indices[:, None] != image_indices, distances, np.inf)
    radii = np.sort(cross_image_distances)[:, int(NEIGHBOUR_FRACTION * len(image_indices))]
    radii = np.maximum(np.where(np.isfinite(radii), radii, np.median(distances, 1)), MIN_SQUARED_RADIUS)
    adjacency = (distances <= np.maximum.outer(radii, radii)) & ~np.eye(len(image_indices), dtype=bool)
    weights = adjacency * np.exp(-2 * distances / np.sqrt(np.outer(radii, radii)))
    degrees = weights.sum(1) + 1e-9
    return weights / np.sqrt(np.outer(degrees, degrees))


def _cluster_nodes(
    similarity: np.ndarray, areas: np.ndarray, min_clusters: int, max_clusters: int
) -> np.ndarray:
    """Return (n,): the heat source, from 1, that a random walk on `similarity` most probably reaches.

    Sources are ranked with `areas` (n,) as masses. Beyond `min_clusters`, and up to `max_clusters`, they
    are added in that order while their clusters stay separated.
    """
    sources, _ = rank_by_diversity(similarity, areas, GROUND_CONDUCTANCE, max_clusters)

    def assign_nodes(source_count: int) -> np.ndarray:
        absorption = compute_absorption_probabilities(similarity, GROUND_CONDUCTANCE, sources[:source_count])
        return absorption[:, 1:].argmax(1)

    def are_clusters_separated(source_count: int) -> bool:
        memberships = np.eye(source_count)[assign_nodes(source_count)]
        cluster_weights = memberships.T @ similarity @ memberships
        return bool((cluster_weights.diagonal() > (1 - MAX_CUT_FRACTION) * cluster_weights.sum(1)).all())

    cluster_count = min_clusters
    while cluster_count < len(sources) and are_clusters_separated(cluster_count + 1):
        cluster_count += 1
    return 1 + assign_nodes(cluster_count)
