"""Seeds from annotations, which need no discovery (Kim & Xing, algorithm 2, step 3).

The default preset also narrows each box to its object, and propagates the seeds to the unannotated images.
Meng, Cai & Li's algorithm 1 starts from an inset rectangle, which acts as a default box in every image.
"""

from collections.abc import Sequence

import numpy as np

from coseg.auction.priors import apply_box_prior
from coseg.core import image_ops
from coseg.core.scene import MaskEstimate, Scene, Seeds
from coseg.core.structures import BACKGROUND, UNKNOWN, Annotation
from coseg.features.border import compute_object_prior
from coseg.models.ridge import PatchTable, Ridge, apply_coefficients, fit_label_scores
from coseg.seeding.salient_patches import compute_objectness

# Propagation
RIDGE_PENALTY = 0.5  # in mean feature variances
BOX_REFINEMENT_ITERATIONS = 3
OBJECTNESS_PRIOR_WEIGHT = 0.5
NEUTRAL_OBJECTNESS = 0.4  # the prior favours the background below this, and the foregrounds above it
MIN_BACKGROUND_PATCHES = 100  # scribbles and frame-filling boxes may annotate fewer

# The inset rectangle
INSET_FRACTION = 0.1  # of the image's width, on every side
OBJECT_PRIOR_SCALE = 4.0  # scales the prior to the range of model scores, from which confidence is computed


def build_supervised_seeds(scenes: Sequence[Scene], class_count: int) -> Seeds:
    """Build seeds of `class_count` classes for the annotated `scenes`, with their boxes filled."""
    label_maps = {scene.key: fill_boxes(scene.annotation) for scene in scenes if scene.annotation}
    return Seeds(class_count, label_maps)


def fill_boxes(annotation: Annotation) -> np.ndarray:
    """Return the label map of `annotation` with the UNKNOWN pixels of each box set to the box's class.

    Where boxes overlap, the smaller one takes precedence.
    """
    label_map, is_unknown = annotation.mask.copy(), annotation.mask == UNKNOWN
    largest_first = sorted(annotation.boxes.tolist(), key=lambda box: (box[1] - box[3]) * (box[4] - box[2]))
    for class_index, left, top, right, bottom in largest_first:
        label_map[top:bottom, left:right][is_unknown[top:bottom, left:right]] = class_index
    return label_map


def propagate_seeds(scenes: Sequence[Scene], seeds: Seeds) -> Seeds:
    """Predict a label map for each of `scenes`, from the `seeds` of the annotated ones with boxes filled."""
    patches, label_count = PatchTable(scenes), seeds.class_count + 1
    unknown_map = np.full((1, 1), UNKNOWN, np.uint8)
    fractions = patches.compute_fractions(
        [seeds.label_maps.get(scene.key, unknown_map) for scene in scenes], label_count
    )
    allowed_maps = [
        _find_allowed_labels(scene, label_count, grid_shape)
        for scene, grid_shape in zip(scenes, patches.grid_shapes, strict=True)
    ]
    objectness = compute_objectness(patches, Ridge(patches.features))
    is_ambiguous = np.concatenate([allowed.sum(0).ravel() > 1 for allowed in allowed_maps])
    has_boxes = np.array([bool(scene.annotation and len(scene.annotation.boxes)) for scene in scenes])
    is_in_box = (fractions.sum(1) > 0.5) & is_ambiguous & has_boxes[patches.image_indices]
    if fractions[:, BACKGROUND].sum() < MIN_BACKGROUND_PATCHES:
        is_likely_background = objectness <= max(NEUTRAL_OBJECTNESS, np.quantile(objectness, 0.2))
        fractions[is_likely_background & (fractions.sum(1) == 0), BACKGROUND] = 1

    def predict_label_maps(balance: float) -> list[np.ndarray]:
        weights = np.ones(len(fractions))
        coefficients = fit_label_scores(patches.features, fractions, weights, balance, RIDGE_PENALTY)
        scores = apply_coefficients(patches.features, coefficients)
        # A model fitted to few examples classifies unseen viewpoints as background; the prior corrects that.
        scores[:, BACKGROUND] += OBJECTNESS_PRIOR_WEIGHT * (NEUTRAL_OBJECTNESS - objectness)
        label_maps = []
        for scene, image_scores, allowed in zip(
            scenes, patches.split_by_image(scores), allowed_maps, strict=True
        ):
            score_map = apply_box_prior(image_scores.T.reshape(allowed.shape), scene.annotation)
            label_maps.append(np.where(allowed, score_map, -np.inf).argmax(0))
        return label_maps

    for _ in range(BOX_REFINEMENT_ITERATIONS if is_in_box.any() else 0):
        patch_labels = np.concatenate([label_map.ravel() for label_map in predict_label_maps(balance=0.0)])
        fractions[is_in_box] = np.eye(label_count)[patch_labels[is_in_box]]
    # Fully balanced, so that a class with one small example is not outweighed.
    seed_maps = {
        scene.key: scene.apply_annotation(label_map.astype(np.uint8))
        for scene, label_map in zip(scenes, predict_label_maps(balance=1.0), strict=True)
    }
    return Seeds(seeds.class_count, seed_maps)


def _find_allowed_labels(scene: Scene, label_count: int, grid_shape: image_ops.Shape) -> np.ndarray:
    """Return (label_count, *grid_shape) bool: the labels that `scene` allows on most of each patch."""
    allowed = scene.compute_allowed_labels(label_count - 1)
    if allowed is None:
        return np.ones((label_count, *grid_shape), bool)
    return image_ops.find_allowed_labels(image_ops.resize_planes(allowed, grid_shape), axis=0)


def make_inset_rectangle(shape: image_ops.Shape) -> np.ndarray:
    """Create a uint8 mask of `shape[:2]` that is 1 in a centred rectangle and 0 in the margins."""
    height, width = shape[:2]
    margin_x = max(1, round(INSET_FRACTION * width))
    margin_y = min(margin_x, height // 4)  # the rectangle of a panorama would otherwise be empty
    mask = np.zeros((height, width), np.uint8)
    mask[margin_y : height - margin_y, margin_x : width - margin_x] = 1
    return mask


def make_initial_estimate(scene: Scene, descriptor: str) -> MaskEstimate:
    """Create the initial estimate of `scene` for a run with no auction rounds.

    The label map is the annotation where there is one, and the inset rectangle elsewhere. `descriptor`
    names the feature that describes the foreground segments.
    """
    label_map = make_inset_rectangle(scene.image.shape)
    if scene.annotation:
        annotated = fill_boxes(scene.annotation)
        label_map = np.where(annotated == UNKNOWN, label_map, annotated)
    # The prior stands in for the models' scores, so every round weights it by `outlines.evidence`.
    prior = OBJECT_PRIOR_SCALE * compute_object_prior(scene.image)
    scores = np.stack([np.zeros_like(prior), prior])
    return MaskEstimate.from_mask(label_map, scores, 0.0, scene.describe_foregrounds(label_map, descriptor))
