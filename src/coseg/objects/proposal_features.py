"""Describe proposals for the scorer: an embedding of their appearance, and features of their fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import (
    CroppedMask,
    box_area,
    compute_cell_fractions,
    compute_distance_transform,
    find_overlap_ious,
)
from coseg.core.structures import ClassIndex
from coseg.features.patches import COLOUR_BINS
from coseg.objects.dense_head import DensePrediction
from coseg.objects.inputs import PatchFeatures

if TYPE_CHECKING:
    from scipy import sparse

# A saved model refers to features by index, so their order is fixed.
FEATURE_NAMES = (
    *("mean_score", "foreground_fraction", "core_score", "ring_score", "class_score", "class_purity"),
    *("mean_distance", "core_distance", "ring_distance", "distance_cosine", "distance_correlation"),
    *("log_area", "log_aspect_ratio", "extent", "solidity", "border_fraction", "edge_strength"),
    *("token_coherence", "token_contrast", "quality", "predicted_iou", "is_region", "is_coarse"),
    *("support", "overlap_density"),
)
UNPROMPTED_QUALITY = 0.5  # stands for predicted IoU × stability, which only the segmenter's masks have
# The scales of an embedding's parts, beside a mean token of norm 1.
HISTOGRAM_WEIGHT = 0.5
LAB_WEIGHT = 0.006
SHAPE_WEIGHTS = (0.25, 0.25, 0.5, 0.5)  # log area, absolute log aspect ratio, extent, solidity
MAX_SAMPLED_SIDE = 40  # pixels; a subsample of a larger mask gives the same statistics


def get_feature(features: np.ndarray, name: str) -> np.ndarray:
    return features[:, FEATURE_NAMES.index(name)]


@dataclass(frozen=True)
class MaskDescriptors:
    """What describes n masks whatever the annotations are. The sparse matrices are (n, patches) weights."""

    inside: sparse.csr_array  # the fraction of each patch that the mask covers
    ring: sparse.csr_array  # the patches around it
    core: sparse.csr_array  # its normalised distance transform
    features: dict[str, np.ndarray]
    embeddings: np.ndarray  # (n, d) float16: the mean token, the ring's mean token, colours and shape


def describe_masks(
    masks: Sequence[CroppedMask], canvas: np.ndarray, patches: PatchFeatures
) -> MaskDescriptors:
    inside, ring, core = _build_pooling_matrices(masks, canvas.shape, patches.grid_shape)
    tokens = image_ops.l2_normalise(patches.tokens).reshape(inside.shape[1], -1)
    mean_tokens, ring_tokens = (
        _pool_values(inside, tokens),
        image_ops.l2_normalise(_pool_values(ring, tokens)),
    )
    histograms = _pool_values(inside, np.square(patches.colours.reshape(len(tokens), -1) / np.float32(255)))

    blurred, lab = cv2.GaussianBlur(canvas, (3, 3), 0), image_ops.convert_to_lab(canvas)
    gradients = cv2.morphologyEx(blurred, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)).max(-1)
    shapes = np.reshape([_measure_shape(mask, gradients) for mask in masks], (-1, 6))
    colours = np.reshape([cv2.meanStdDev(lab[mask.roi], mask=_to_bytes(mask)) for mask in masks], (-1, 6))
    directions = image_ops.l2_normalise(mean_tokens)
    features = dict(zip(FEATURE_NAMES[FEATURE_NAMES.index("log_area") :], shapes.T, strict=False))
    features["token_coherence"] = np.linalg.norm(mean_tokens, axis=1)
    features["token_contrast"] = 1 - (directions * ring_tokens).sum(1)
    shapes = np.column_stack([shapes[:, 0], np.abs(shapes[:, 1]), shapes[:, 2:4]])  # no orientation
    others = [HISTOGRAM_WEIGHT * np.sqrt(histograms), LAB_WEIGHT * colours, SHAPE_WEIGHTS * shapes]
    embeddings = np.hstack([directions, ring_tokens, *others]).astype(np.float16)
    return MaskDescriptors(inside, ring, core, features, embeddings)


def get_token_width(embeddings: np.ndarray) -> int:
    """Return the length of each of the two tokens with which the rows of `embeddings` begin."""
    return (embeddings.shape[1] - len(COLOUR_BINS) - 6 - len(SHAPE_WEIGHTS)) // 2


def get_log_areas(embeddings: np.ndarray) -> np.ndarray:
    return embeddings[:, -len(SHAPE_WEIGHTS)] / SHAPE_WEIGHTS[0]


def describe_proposals(
    proposals: Instances[ClassIndex], canvas: np.ndarray, patches: PatchFeatures, prediction: DensePrediction
) -> Instances[ClassIndex]:
    """Return `proposals` with `features`, `embeddings` and the dense head's `class_scores`."""
    descriptors = describe_masks(proposals.masks, canvas, patches)
    inside, ring, core = descriptors.inside, descriptors.ring, descriptors.core
    class_maps = image_ops.resize_planes(prediction.class_scores, patches.grid_shape)
    patch_scores = class_maps.reshape(len(class_maps), -1).T
    foreground, distances = patch_scores.sum(1), prediction.distance_map.ravel().clip(0, 1)
    class_scores = _pool_values(inside, patch_scores)
    norms = np.sqrt(core.power(2).sum(1) * ((inside + ring) @ distances**2) + 1e-6)
    is_prompted = proposals.predicted_ious > 0
    quality = (proposals.predicted_ious * proposals.stability_scores).clip(0, 1)
    features = descriptors.features | {
        "mean_score": _pool_values(inside, foreground),
        "foreground_fraction": _pool_values(inside, foreground > 0.5),
        "core_score": _pool_values(core, foreground),
        "ring_score": _pool_values(ring, foreground),
        "class_score": class_scores.max(1),
        "class_purity": _pool_values(inside, np.eye(len(class_maps))[patch_scores.argmax(1)]).max(1),
        "mean_distance": _pool_values(inside, distances),
        "core_distance": _pool_values(core, distances),
        "ring_distance": _pool_values(ring, distances) / np.maximum(_pool_values(core, distances), 0.1),
        "distance_cosine": core @ distances / norms,
        "distance_correlation": _correlate_distances(descriptors, distances),
        "quality": np.where(is_prompted, quality, UNPROMPTED_QUALITY),
        "predicted_iou": proposals.predicted_ious,
        "is_region": ~is_prompted & ~proposals.is_coarse,
        "is_coarse": proposals.is_coarse,
        **_measure_overlaps(proposals.masks, is_prompted),
    }
    return proposals.replace_columns(
        features=np.column_stack([features[name] for name in FEATURE_NAMES]).astype(np.float32),
        embeddings=descriptors.embeddings,
        class_scores=class_scores.astype(np.float32),
    )


def _to_bytes(mask: CroppedMask) -> np.ndarray:
    return np.ascontiguousarray(mask.pixels).view(np.uint8)


def _pool_values(weights: sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """Return the mean of the per-patch `values` under each row of `weights`."""
    return ((weights @ values.astype(np.float32)).T / (weights.sum(1) + np.float32(1e-6))).T


def _correlate_distances(descriptors: MaskDescriptors, distances: np.ndarray) -> np.ndarray:
    """Return the correlation inside each mask between its own distance transform and the predicted one."""
    inside, core = descriptors.inside, descriptors.core
    areas, squares = inside.sum(1), core.copy()
    squares.data = core.data**2 / np.maximum(inside.data, 1e-6)  # the matrices have one structure
    own_mean, mean = core.sum(1) / areas, _pool_values(inside, distances)
    variances = (squares.sum(1) / areas - own_mean**2) * (_pool_values(inside, distances**2) - mean**2)
    return (core @ distances / areas - own_mean * mean) / np.sqrt(np.maximum(variances, 0) + 1e-6)


def _build_pooling_matrices(
    masks: Sequence[CroppedMask], canvas_shape: image_ops.Shape, grid_shape: image_ops.Shape
) -> list[sparse.csr_array]:
    from scipy import sparse  # slow to load

    patch_indices = np.arange(grid_shape[0] * grid_shape[1]).reshape(grid_shape)
    columns, weights = [np.zeros(0, int)], [np.zeros((3, 0), np.float32)]
    for mask in masks:
        roi, inside = compute_cell_fractions(mask, canvas_shape, grid_shape, margin=1)
        ring = (cv2.dilate(inside, np.ones((3, 3), np.uint8)) - inside) * (1 - inside)
        step = 1 + int(mask.area**0.5 / MAX_SAMPLED_SIDE)
        distances = compute_distance_transform(mask.pixels[::step, ::step])
        distances = cv2.resize(distances / max(distances.max(), 1), mask.pixels.shape[::-1])
        _, core = compute_cell_fractions(replace(mask, pixels=distances), canvas_shape, grid_shape, margin=1)
        columns.append(patch_indices[roi].ravel())
        weights.append(np.reshape([inside, ring, core], (3, -1)))
    structure = np.concatenate(columns), np.cumsum([len(indices) for indices in columns])
    shape = len(masks), patch_indices.size
    return [sparse.csr_array((values, *structure), shape) for values in np.hstack(weights)]


def _measure_shape(mask: CroppedMask, gradients: np.ndarray) -> list[float]:
    """Return the features from "log_area" to "edge_strength"."""
    height, width = mask.pixels.shape
    contours = cv2.findContours(_to_bytes(mask), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    points = np.concatenate(contours)[:, 0]
    xs, ys = (points + np.array([mask.left, mask.top])).T
    is_border = (xs == 0) | (ys == 0) | (xs == gradients.shape[1] - 1) | (ys == gradients.shape[0] - 1)
    return [
        math.log(mask.area / gradients.size),
        math.log(height / width),
        mask.area / box_area(mask.box_xyxy),
        mask.area / (cv2.contourArea(cv2.convexHull(points)) + len(points) / 2 + 1),
        np.count_nonzero(is_border) / len(points),
        math.log((gradients[ys, xs].sum() / len(points) + 1) / (cv2.mean(gradients[mask.roi])[0] + 1)),
    ]


def _measure_overlaps(masks: Sequence[CroppedMask], is_prompted: np.ndarray) -> dict[str, np.ndarray]:
    """Return each mask's best IoU with one from the other source, and log(1 + Σ IoU²) over all masks."""
    pairs, ious = find_overlap_ious(masks)
    is_mixed = is_prompted[pairs[:, 0]] != is_prompted[pairs[:, 1]]
    support, squared_sums = np.zeros((2, len(masks)))
    for indices in pairs.T:
        np.maximum.at(support, indices, ious * is_mixed)
        np.add.at(squared_sums, indices, ious**2)
    return {"support": support, "overlap_density": np.log1p(squared_sums)}
