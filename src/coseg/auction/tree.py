"""The most likely tree (Kim & Xing, equations 2 and 3), and exact winner determination on it (theorem 1)."""

import numba
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree


def build_most_likely_tree(
    bundles: np.ndarray, bid_weights: np.ndarray, edges: np.ndarray, edge_costs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Build the maximum spanning forest of the segments' `edges` (m, 2).

    An edge's weight is the sum of the positive `bid_weights` (bids,) of the `bundles` (bids, n) that
    contain it. Ties go to the higher `edge_costs` (m,), that is, to edges through uniform colour.
    Returns each segment's parent, -1 for a root, and the segments in breadth-first order.
    """
    segment_count, is_positive = bundles.shape[1], bid_weights > 0
    contains_edge = bundles[is_positive][:, edges[:, 0]] & bundles[is_positive][:, edges[:, 1]]
    edge_weights = bid_weights[is_positive] @ contains_edge
    ranked_edges = edges[np.argsort(-edge_weights - 1e-6 * edge_costs, kind="stable")]
    # Edges to a virtual root rank last, and join the forest into one tree.
    root = segment_count
    root_edges = np.column_stack([np.arange(segment_count), np.full(segment_count, root)])
    all_edges = np.concatenate([ranked_edges, root_edges])
    ranks = np.arange(1.0, len(all_edges) + 1)
    graph = csr_array((ranks, all_edges.T.astype(np.int32)), (segment_count + 1, segment_count + 1))
    order, parents = breadth_first_order(minimum_spanning_tree(graph), root, directed=False)
    return np.where(parents == root, -1, parents)[:segment_count].astype(np.int64), order[1:].astype(np.int64)


@numba.njit(cache=True, nogil=True)
def determine_winners(
    bundles: np.ndarray, bid_values: np.ndarray, parents: np.ndarray, order: np.ndarray
) -> np.ndarray:
    """Partition the segments into the `bundles` (bids, n) of the highest total `bid_values` (bids,).

    Only bundles that are connected in the forest of `parents` (n,) can win; `order` (n,) lists parents
    before children. Every segment needs a single-segment bid, so that a partition exists.
    Returns (n,): the index of the bid that wins each segment.
    """
    segment_count = len(parents)
    # For each segment, a linked list of the connected bids that are rooted at it.
    first_bid, next_bid = np.full(segment_count, -1), np.full(len(bundles), -1)
    for bid in range(len(bundles) - 1, -1, -1):
        root_count, root = 0, 0
        for segment in range(segment_count):
            if bundles[bid, segment] and (parents[segment] < 0 or not bundles[bid, parents[segment]]):
                root_count, root = root_count + 1, segment
        if root_count == 1:
            next_bid[bid], first_bid[root] = first_bid[root], bid
    # `child_totals` is the sum of `subtree_values` over a segment's children.
    subtree_values, child_totals = np.zeros(segment_count), np.zeros(segment_count)
    best_bids = np.full(segment_count, -1)
    for root in order[::-1]:
        bid, best_total = first_bid[root], -np.inf
        while bid >= 0:
            total = bid_values[bid]
            for segment in range(segment_count):
                if bundles[bid, segment]:
                    total += child_totals[segment] - subtree_values[segment]
            if total > best_total:
                best_total, best_bids[root] = total, bid
            bid = next_bid[bid]
        subtree_values[root] = best_total
        if parents[root] >= 0:
            child_totals[parents[root]] += best_total
    winners = np.full(segment_count, -1)
    for segment in order:
        parent_bid = winners[parents[segment]] if parents[segment] >= 0 else -1
        is_covered = parent_bid >= 0 and bundles[parent_bid, segment]
        winners[segment] = parent_bid if is_covered else best_bids[segment]
    return winners


def warm_up_jit() -> np.ndarray:
    """Make the first compiled call, which takes numba a third of a second in every new process."""
    return determine_winners(np.ones((1, 1), bool), np.zeros(1), np.full(1, -1), np.zeros(1, np.int64))
