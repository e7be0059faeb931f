"""Segment point and box prompts from their image alone, so that no later run changes the result."""

import dataclasses

import cv2
import numpy as np

from coseg.auction.priors import apply_box_prior
from coseg.core import image_ops, settings
from coseg.core.instances import Instances
from coseg.core.masks import crop_mask
from coseg.core.scene import MaskEstimate, Scene
from coseg.core.structures import BACKGROUND, UNKNOWN, Annotation, ClassId
from coseg.features.patches import compute_colour_histograms
from coseg.models.ridge import apply_coefficients, build_patch_features, fit_label_scores
from coseg.refinement.energy import refine_estimate
from coseg.seeding.supervised import fill_boxes

MIN_RELATIVE_COSINE = 0.7  # of the median cosine of an object's patches, for a patch to join it
INITIAL_MEDIAN_COSINE = 0.8  # stands for that median while the object is one patch
GROWING_ITERATIONS = 3
COLOUR_GRID_SIDE = 48  # cells along the longer side of a scene that has no patch tokens
MIN_CORE_DISTANCE_FRACTION = 0.25  # of an object's distance transform; the models label the rest of it
BOX_RIDGE_PENALTY = 20.0  # in mean feature variances; a weaker one memorises the background inside a box
BOX_CLASS_BALANCE = 0.5  # the `balance` of `fit_label_scores`
BOX_FIT_COUNT = 3
MIN_BACKGROUND_FRACTION = 0.05  # of the image; with less, only a fully balanced fit finds any in the boxes
# Fixed, so that a change of the run's settings does not change a correction's masks.
GRAPH_CUT_SETTINGS: settings.Outlines = {
    "rounds": 1, "neighbours": 0, "descriptor": "colour", "colour_model": "histogram", "colour_fits": 2,
    "smoothness": 30.0, "flat_boost": 3.0, "cut_side": 256, "draft_side": None, "interior": 0.0,
    "evidence": 11.2, "alpha": 1.0, "beta": 0.0, "gamma": 0.0, "per_group": {},
}  # fmt: skip


def segment_correction(scene: Scene, annotation: Annotation) -> tuple[np.ndarray, Instances[ClassId]]:
    """Return the label map of `annotation` with its boxes and points segmented, and the points' instances.

    Ignored pixels stay UNKNOWN, unless there are points: their objects may be on any UNKNOWN pixel.
    """
    label_map = (segment_boxes if "token" in scene.features else _grow_boxes)(scene, annotation)
    masks, class_ids, is_occupied = [], [], np.zeros(label_map.shape, bool)
    for class_id, x, y in annotation.points:
        if is_occupied[y, x]:  # a second point on one object adds nothing
            continue
        if mask := crop_mask(0, 0, _segment_point(scene, label_map, (class_id, x, y)) & ~is_occupied):
            label_map[mask.roi][mask.pixels], is_occupied[mask.roi][mask.pixels] = class_id, True
            masks.append(mask)
            class_ids.append(class_id)
    if annotation.points:
        label_map = np.where(label_map == UNKNOWN, BACKGROUND, label_map)
    return label_map, Instances(label_map.shape, masks, categories=class_ids)


def segment_boxes(scene: Scene, annotation: Annotation) -> np.ndarray:
    """Return a copy of `annotation.mask` in which each UNKNOWN pixel inside a box has a class or BACKGROUND.

    `annotation` is at the working size, and `scene` must have patch tokens. A ridge regression separates
    the patches inside the boxes from those outside, and a graph cut refines its scores to pixels.
    """
    mask = annotation.mask
    if not len(annotation.boxes):
        return mask.copy()
    # Class indices depend on other images' annotations, and the cut on their order: renumber by position.
    boxes = np.array(sorted(annotation.boxes.tolist(), key=lambda box: box[1:]), np.int32)
    labels = np.array([BACKGROUND, *dict.fromkeys(boxes[:, 0].tolist())], np.uint8)
    local_indices = np.zeros(UNKNOWN + 1, np.uint8)
    local_indices[labels], local_indices[UNKNOWN] = np.arange(len(labels)), UNKNOWN
    boxes[:, 0] = local_indices[boxes[:, 0]]
    local_mask, is_unannotated = local_indices[mask], fill_boxes(annotation) == UNKNOWN
    if annotation.points or not annotation.is_exhaustive:  # the rest is UNKNOWN, but the fit needs negatives
        local_mask[is_unannotated] = BACKGROUND
    local_scene = dataclasses.replace(scene, annotation=Annotation(local_mask, boxes))

    allowed = local_scene.compute_allowed_labels(len(labels) - 1)
    assert allowed is not None and local_scene.annotation
    scores = _fit_box_scores(scene, local_scene.annotation, allowed)
    coarse_mask = np.where(allowed, image_ops.resize_planes(scores, mask.shape), -np.inf).argmax(0)
    coarse_mask = coarse_mask.astype(np.uint8)
    estimate = MaskEstimate.from_mask(
        coarse_mask, scores, 0.0, scene.describe_foregrounds(coarse_mask, "colour")
    )
    refined_mask = labels[refine_estimate(local_scene, estimate, [], GRAPH_CUT_SETTINGS).mask]
    return np.where((mask == UNKNOWN) & ~is_unannotated, refined_mask, mask)


def _fit_box_scores(scene: Scene, annotation: Annotation, allowed: np.ndarray) -> np.ndarray:
    """Return (K + 1, rows, columns) patch scores, given the (K + 1, h, w) `allowed` labels."""
    features, label_count = build_patch_features(scene), len(allowed)
    grid_shape = scene.features["token"].shape[:2]
    filled_mask = fill_boxes(annotation)
    known_fraction = image_ops.resize_array((filled_mask != UNKNOWN).astype(np.float32), grid_shape)
    allowed_fractions = image_ops.resize_planes(allowed & (filled_mask != UNKNOWN), grid_shape)
    prior = _compute_centre_prior(annotation)
    targets = image_ops.resize_planes(
        prior * (filled_mask == np.arange(label_count)[:, None, None]), grid_shape
    )
    has_background = np.mean(filled_mask == BACKGROUND) >= MIN_BACKGROUND_FRACTION
    balance = BOX_CLASS_BALANCE if has_background else 1.0
    for _ in range(BOX_FIT_COUNT):
        targets[BACKGROUND] = np.maximum(known_fraction - targets[1:].sum(0), 0)
        fractions = targets.reshape(label_count, -1).T
        coefficients = fit_label_scores(
            features, fractions, np.ones(len(features)), balance, BOX_RIDGE_PENALTY
        )
        scores = apply_box_prior(
            apply_coefficients(features, coefficients).T.reshape(targets.shape), annotation
        )
        best_labels = np.where(allowed_fractions > 0, scores, -np.inf).argmax(0)
        targets = allowed_fractions * (best_labels == np.arange(label_count)[:, None, None])
    return scores


def _compute_centre_prior(annotation: Annotation) -> np.ndarray:
    """Return (h, w) foreground weights: 1 on exact pixels and at a box's centre, and 0 in its corners."""
    prior = (annotation.mask != UNKNOWN).astype(np.float32)
    for _, left, top, right, bottom in annotation.boxes.tolist():
        box_prior = prior[top:bottom, left:right]
        ys, xs = ((2 * np.arange(length) + 1) / length - 1 for length in box_prior.shape)
        np.maximum(box_prior, np.clip(1.5 - ys[:, None] ** 2 - xs**2, 0, 1), out=box_prior)
    return prior


def _grow_boxes(scene: Scene, annotation: Annotation) -> np.ndarray:
    """Segment the boxes of a `scene` without patch tokens, by growing a region from each one's centre."""
    label_map, is_in_box = annotation.mask.copy(), np.zeros(annotation.mask.shape, bool)
    boxes_by_area = sorted(annotation.boxes.tolist(), key=lambda box: (box[3] - box[1]) * (box[4] - box[2]))
    for label, left, top, right, bottom in boxes_by_area:
        allowed_mask, seed_mask = np.zeros_like(is_in_box), np.zeros_like(is_in_box)
        allowed_mask[top:bottom, left:right] = True
        x_margin, y_margin = (right - left) // 3, (bottom - top) // 3
        seed_mask[top + y_margin : bottom - y_margin, left + x_margin : right - x_margin] = True
        is_in_box |= allowed_mask
        allowed_mask &= label_map == UNKNOWN
        label_map[grow_region(scene, seed_mask, allowed_mask)] = label
    label_map[is_in_box & (label_map == UNKNOWN)] = BACKGROUND
    return label_map


def expand_points(scene: Scene, annotation: Annotation) -> np.ndarray:
    """Return a copy of `annotation.mask` in which the core of each point's object has the point's label."""
    label_map = annotation.mask.copy()
    for label, x, y in sorted(annotation.points, reverse=True):  # BACKGROUND comes last
        mask = _segment_point(scene, label_map, (label, x, y))
        distances = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3)
        label_map[mask & (distances >= MIN_CORE_DISTANCE_FRACTION * distances.max())] = label
    return label_map


def grow_region(scene: Scene, seed_mask: np.ndarray, allowed_mask: np.ndarray) -> np.ndarray:
    """Return the object that contains `seed_mask`, within `allowed_mask`. All three are (h, w) bool."""
    features = _compute_cell_features(scene)
    seed_fractions = image_ops.resize_array(seed_mask.astype(np.float32), features.shape)
    is_seed = seed_fractions >= seed_fractions.max() / 2
    is_allowed = is_seed | (image_ops.resize_array(allowed_mask.astype(np.float32), features.shape) >= 0.5)
    similarity = _compute_similarity(features, is_seed, is_allowed)
    similarity = np.where(is_allowed, similarity, -1).astype(np.float32)
    coarse_mask = (image_ops.resize_array(similarity, allowed_mask.shape) > 0).view(np.uint8)
    scores = np.stack([np.zeros_like(similarity), similarity])
    unannotated_scene = dataclasses.replace(scene, annotation=None)
    estimate = MaskEstimate.from_mask(
        coarse_mask, scores, 0.0, unannotated_scene.describe_foregrounds(coarse_mask, "colour")
    )
    mask = refine_estimate(unannotated_scene, estimate, [], GRAPH_CUT_SETTINGS).mask > 0
    if not mask[seed_mask].any():  # the graph cut smooths away an object that is only a few pixels wide
        mask = coarse_mask > 0
    return image_ops.find_seeded_components(mask & allowed_mask, seed_mask) & allowed_mask


def _compute_similarity(features: np.ndarray, is_seed: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
    """Return (rows, columns) scores, positive on cells like the region that grows from the seed cells."""
    is_border = np.ones(is_seed.shape, bool)
    is_border[1:-1, 1:-1] = False
    # Subtracting the border cells that are least like the seed removes what the whole image has in common.
    border_similarity = features[is_border] @ features[is_seed].mean(0)
    background = features[is_border][border_similarity <= np.quantile(border_similarity, 0.75)].mean(0)
    directions, region = image_ops.l2_normalise(features - background), is_seed
    for _ in range(GROWING_ITERATIONS):
        cosines = directions @ image_ops.l2_normalise(directions[region].mean(0))
        median_cosine = np.median(cosines[region]) if region.sum() > 1 else INITIAL_MEDIAN_COSINE
        similarity = cosines / max(median_cosine, 1e-6) - MIN_RELATIVE_COSINE
        region = image_ops.find_seeded_components((similarity > 0) & is_allowed, is_seed)
    return similarity


def _compute_cell_features(scene: Scene) -> np.ndarray:
    if "token" in scene.features:
        return build_patch_features(scene).reshape(*scene.features["saliency"].shape, -1)
    grid_shape = image_ops.shrink_shape(scene.image.shape, COLOUR_GRID_SIDE)
    return np.sqrt(compute_colour_histograms(scene.image, *grid_shape))


def _segment_point(scene: Scene, label_map: np.ndarray, point: tuple[int, int, int]) -> np.ndarray:
    label, x, y = point
    seed_mask = np.zeros(label_map.shape, bool)
    seed_mask[y, x] = True
    allowed_mask = (label_map == UNKNOWN) | image_ops.find_seeded_components(label_map == label, seed_mask)
    return grow_region(scene, seed_mask, allowed_mask)
