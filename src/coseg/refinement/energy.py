"""The M-step of Meng, Cai & Li: minimise the energy of equation 9 for one image with K classes."""

from collections.abc import Sequence

import cv2
import numpy as np

from coseg.core import image_ops, settings
from coseg.core.scene import MaskEstimate, Scene
from coseg.core.structures import BACKGROUND
from coseg.refinement.colour_models import compute_colour_costs, compute_gmm_costs
from coseg.refinement.graph_cut import FORBIDDEN_COST, Smoothness, cut_coarse_to_fine, find_min_cost_labels
from coseg.refinement.transfers import TRANSFER_FUNCTIONS, TransferSource

# Below this long side, in pixels, the pairwise weight is scaled down. Otherwise the cost of a boundary
# would exceed the unary costs of the few pixels that it encloses.
MIN_FULL_SMOOTHNESS_SIDE = 320


def refine_estimate(
    scene: Scene,
    previous_estimate: MaskEstimate,
    sources: Sequence[TransferSource],
    options: settings.Outlines,
    is_low_resolution: bool = False,
) -> MaskEstimate:
    """Refine the mask of `previous_estimate` by one graph cut, with group terms from `sources`.

    If `is_low_resolution`, for a round whose result is only the input of the next, the energy is minimised
    at `options["draft_side"]`. The returned mask always has the shape of the previous one.
    """
    class_count, mask_shape = len(previous_estimate.scores) - 1, previous_estimate.mask.shape
    class_indices = _find_candidate_classes(previous_estimate, include_scores=options["colour_fits"] > 0)
    if len(class_indices) == 1:
        return previous_estimate
    max_side = (is_low_resolution and options["draft_side"]) or max(mask_shape)
    cut_shape = image_ops.shrink_shape(mask_shape, max_side)
    image = image_ops.resize_array(scene.image, cut_shape)
    prior_terms = _compute_prior_terms(scene, previous_estimate, sources, class_indices, options)
    prior_costs = _sum_terms(prior_terms, cut_shape)
    if (is_allowed := scene.compute_allowed_labels(class_count)) is not None:
        prior_costs[image_ops.resize_planes(is_allowed[class_indices], cut_shape) == 0] = FORBIDDEN_COST

    class_lookup, unary_costs = np.array(class_indices, np.uint8), prior_costs
    for _ in range(max(1, options["colour_fits"])):
        label_map = (
            class_lookup.take(find_min_cost_labels(unary_costs))
            if options["colour_fits"]
            else previous_estimate.mask
        )
        colour_costs = _compute_colour_term(scene, image, label_map, class_indices, options["colour_model"])
        unary_costs = prior_costs + options["alpha"] * colour_costs
    pairwise_scale = max(cut_shape) / max(*mask_shape, MIN_FULL_SMOOTHNESS_SIDE)
    smoothness = Smoothness(options["alpha"] * options["smoothness"] * pairwise_scale, options["flat_boost"])
    labels = cut_coarse_to_fine(unary_costs, image, smoothness, options["cut_side"])
    label_map = image_ops.resize_label_map(class_lookup.take(labels), mask_shape)
    foregrounds = scene.describe_foregrounds(label_map, options["descriptor"])
    return MaskEstimate.from_mask(
        label_map, previous_estimate.scores, previous_estimate.objective, foregrounds
    )


def _find_candidate_classes(estimate: MaskEstimate, include_scores: bool) -> list[int]:
    """List the background and the class indices in the mask of `estimate`, in ascending order.

    `include_scores` adds the classes with the top score in any cell: an object that is thinner than the
    segments is missing from the mask, but can still be present in the score map.
    """
    class_indices = {BACKGROUND, *image_ops.find_present_labels(estimate.mask).tolist()}
    if include_scores:
        class_indices.update(image_ops.find_present_labels(find_min_cost_labels(-estimate.scores)).tolist())
    return sorted(class_indices)


def _compute_prior_terms(
    scene: Scene,
    previous_estimate: MaskEstimate,
    sources: Sequence[TransferSource],
    class_indices: list[int],
    options: settings.Outlines,
) -> list[np.ndarray]:
    """Compute the weighted unary terms other than colour: the score map's and those of `sources`.

    Each term is (len(class_indices), rows, columns), at its own resolution.
    """
    terms = [-options["evidence"] * previous_estimate.scores[class_indices]]
    for method, is_same_group in sorted({(source.method, source.is_same_group) for source in sources}):
        if weight := options["beta"] if is_same_group else options["gamma"]:
            term_sources = [
                source
                for source in sources
                if (source.method, source.is_same_group) == (method, is_same_group)
            ]
            terms.append(
                weight * TRANSFER_FUNCTIONS[method](scene, previous_estimate, term_sources, class_indices)
            )
    if options["interior"]:
        return [_amplify_interior_margins(_sum_terms(terms, terms[0].shape[1:]), options["interior"])]
    return terms


def _sum_terms(terms: Sequence[np.ndarray], shape: image_ops.Shape) -> np.ndarray:
    """Resize the (classes, rows, columns) `terms` to `shape` and sum them."""
    return np.sum([image_ops.resize_planes(term, shape) for term in terms], 0)


def _amplify_interior_margins(costs: np.ndarray, weight: float) -> np.ndarray:
    """Lower the cost of each cell's best class by `weight` times its least margin in the 3 × 3 window.

    `costs` is (classes, rows, columns). A patch is uncertain only near a boundary, so the colour term gets
    less influence where all adjacent patches have the same best class.
    """
    sorted_costs = np.sort(costs, axis=0)
    margins = (costs == sorted_costs[0]) * (sorted_costs[1] - sorted_costs[0])
    return costs - weight * np.stack([cv2.erode(margin, np.ones((3, 3), np.uint8)) for margin in margins])


def _compute_colour_term(
    scene: Scene, image: np.ndarray, label_map: np.ndarray, class_indices: Sequence[int], colour_model: str
) -> np.ndarray:
    """Fit `colour_model` to a `label_map` of any size. Return (classes, h, w) costs for `image`."""
    if colour_model == "histogram":
        return compute_colour_costs(image, image_ops.resize_label_map(label_map, image.shape), class_indices)
    costs = compute_gmm_costs(scene, image_ops.resize_label_map(label_map, scene.image.shape), class_indices)
    return image_ops.resize_planes(costs, image.shape)
