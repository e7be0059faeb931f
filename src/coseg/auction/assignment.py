"""Region assignment in one image, and the stopping rule (Kim & Xing, equation 1 and algorithm 2)."""

from collections.abc import Callable, Sequence

import numpy as np

from coseg.auction.priors import apply_box_prior, compute_handicaps
from coseg.core import image_ops, settings
from coseg.core.scene import MaskEstimate, Scene, Segments
from coseg.models.ensemble import ModelEnsemble

# Maps (bundles, n) bool to (bundles, K + 1) values per unit of area.
ValueFunction = Callable[[np.ndarray], np.ndarray]
DISALLOWED_LABEL_PENALTY = 1e3
BUNDLE_CORRECTION_WEIGHT = 0.3  # of the winning bundles' values in the score map for the graph cut


def assign_image(
    scene: Scene, ensemble: ModelEnsemble, options: settings.Auction, descriptor: str
) -> MaskEstimate:
    """Run one auction round on `scene`, with the values of the fitted `ensemble`.

    `descriptor` names the feature that describes the foreground segments in the result.
    """
    segments = scene.segments
    segment_values = ensemble.compute_values(scene, np.eye(len(segments), dtype=bool))
    allowed_map = scene.compute_allowed_labels(segment_values.shape[1] - 1)
    if allowed_map is None:
        allowed, rarity_cost = np.ones(segment_values.shape, bool), options["rarity_cost"]
    else:
        allowed_fractions = segments.average(np.moveaxis(allowed_map, 0, -1))
        allowed, rarity_cost = image_ops.find_allowed_labels(allowed_fractions, axis=1), 0.0
    handicaps = compute_handicaps(segment_values, segments.areas, rarity_cost)

    def compute_net_values(bundles: np.ndarray) -> np.ndarray:
        return ensemble.compute_values(scene, bundles) - handicaps

    segment_labels, winning_values, objective = assign_segments(
        segments, compute_net_values, segment_values - handicaps, allowed, options
    )
    scores = ensemble.compute_score_map(scene, segment_values)
    if options["bundles"]:
        # Foreground bundles only: a background bundle would erase objects too thin to win a segment.
        is_foreground = (segment_labels > 0)[:, None]
        corrections = BUNDLE_CORRECTION_WEIGHT * (winning_values - segment_values) * is_foreground
        scores += image_ops.resize_planes(corrections.T[:, segments.index[::4, ::4]], scores.shape[1:])
    label_map = segment_labels[segments.index]
    return MaskEstimate.from_mask(
        label_map,
        apply_box_prior(scores, scene.annotation),
        objective,
        scene.describe_foregrounds(label_map, descriptor),
    )


def assign_segments(
    segments: Segments,
    value_function: ValueFunction,
    segment_values: np.ndarray,
    allowed: np.ndarray,
    options: settings.Auction,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Assign one label to each of the n `segments` (algorithm 2, steps 2 to 4).

    `segment_values` (n, K + 1) is `value_function` of each single segment, and `allowed` (n, K + 1) bool
    marks the labels that it may take. If `options["bundles"]` is false, each takes its best allowed label.
    Returns the (n,) uint8 labels, the (n, K + 1) values of each segment's winning bundle, and the objective.
    """
    segment_count, areas, edges = len(segments), segments.areas.astype(np.float64), segments.edges
    scores = segment_values - DISALLOWED_LABEL_PENALTY * ~allowed
    if not options["bundles"]:
        return scores.argmax(1).astype(np.uint8), segment_values, float(areas @ scores.max(1))

    from coseg.auction.beam import find_candidate_bundles  # numba is slow to load
    from coseg.auction.tree import build_most_likely_tree, determine_winners

    edge_costs = options["boundary_cost"] * segments.pairwise_costs.astype(np.float64)
    sorted_scores = np.sort(scores, axis=1)
    best_scores, second_scores = sorted_scores[:, -1:], sorted_scores[:, -2:-1]
    competing_scores = np.where(scores == best_scores, second_scores, best_scores)
    gains = areas[:, None] * (scores - competing_scores)
    bundles_by_label = [
        find_candidate_bundles(label_gains, edges, edge_costs, options["beam"]) for label_gains in gains.T
    ]
    bidders = np.repeat(np.arange(len(bundles_by_label)), [len(bundles) for bundles in bundles_by_label])
    bundles = np.concatenate(bundles_by_label)
    is_allowed = ~(bundles & ~allowed.T[bidders]).any(1)
    bundles, bidders = bundles[is_allowed], bidders[is_allowed]

    # Prepend the single-segment bids. Only the highest on each segment can win, so the rest are omitted.
    unit_values = segment_values
    if len(bundles):
        unit_values = np.concatenate([segment_values, value_function(bundles)])
    bundles = np.concatenate([np.eye(segment_count, dtype=bool), bundles])
    bidders = np.concatenate([scores.argmax(1), bidders])
    memberships = bundles.astype(np.float32)
    boundary_costs = (bundles[:, edges[:, 0]] ^ bundles[:, edges[:, 1]]) @ edge_costs.astype(np.float32)
    bidder_values = unit_values[np.arange(len(unit_values)), bidders].astype(np.float64)
    bid_values = (memberships @ segments.areas) * bidder_values - boundary_costs
    # The tree weights each bid by its surplus over the single-segment bids that it replaces.
    surpluses = bid_values - memberships @ bid_values[:segment_count].astype(np.float32)
    winners = determine_winners(
        bundles, bid_values, *build_most_likely_tree(bundles, surpluses, edges, edge_costs)
    )
    objective = float(bid_values[np.unique(winners)].sum())
    return bidders[winners].astype(np.uint8), unit_values[winners], objective


def select_best_round(objectives: Sequence[float], max_rounds: int) -> int | None:
    """Return the best round, from 1, once `objectives` stop rising or `max_rounds` have run; else None."""
    if len(objectives) > 1 and objectives[-1] <= objectives[-2]:
        return len(objectives) - 1
    return len(objectives) if len(objectives) >= max_rounds else None
