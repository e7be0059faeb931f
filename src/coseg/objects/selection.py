"""Select non-overlapping proposals by Kim & Xing's winner determination.

The auction's items are cliques of conflicting proposals, and a proposal bids for all its items or none.
Where proposals nest, the most likely tree keeps every bundle connected, and the solution is exact.
"""

from collections.abc import Sequence

import numpy as np

from coseg.core.masks import CroppedMask, find_overlaps

MIN_BID_SCORE = 0.06  # a proposal with a lower score does not bid
MAX_OVERLAP_FRACTION = 0.25  # of the smaller of two winners
MAX_BIDS_PER_AUCTION = 400  # a larger cluster is solved in parts, which keeps the time linear


def compute_bids(masks: Sequence[CroppedMask], scores: np.ndarray) -> np.ndarray:
    """Return (n,): the bid of each proposal.

    The score is squared so that one good instance outbids its mediocre parts. The bid grows with the side so
    that an instance outbids one good part of it, but so slowly that two good instances outbid their union.
    """
    return (scores >= MIN_BID_SCORE) * scores**2 * np.power([mask.area for mask in masks], 0.25)


def select_winners(masks: Sequence[CroppedMask], bids: np.ndarray, use_auction: bool = True) -> list[int]:
    """Return the sorted indices of `masks` that do not conflict and whose `bids` (n,) have a high sum.

    Without `use_auction`, selection is greedy.
    """
    bidders = np.flatnonzero(bids > 0)
    conflicts: list[set[int]] = [set() for _ in bidders]
    for first, second in _find_conflicts([masks[index] for index in bidders.tolist()]).tolist():
        conflicts[first].add(second)
        conflicts[second].add(first)
    bids, pending, winners = bids[bidders], set(range(len(bidders))), []
    for highest in np.argsort(-bids, kind="stable").tolist():
        # Bundles that the tree left unconnected may still fit between the winners, so they bid again.
        while highest in pending:
            cluster = _collect_cluster(highest, conflicts, pending) if use_auction else [highest]
            cluster_winners = _solve_cluster(cluster, conflicts, bids)
            if bids[cluster_winners].sum() < bids[highest]:  # the tree has split the highest bid's bundle
                cluster_winners = [highest]
            winners += cluster_winners
            for winner in cluster_winners:
                pending -= conflicts[winner] | {winner}
    return sorted(bidders[winners].tolist())


def find_conflicting(masks: Sequence[CroppedMask], other_masks: Sequence[CroppedMask]) -> np.ndarray:
    """Return (n,) bool: whether each of `masks` overlaps one of `other_masks` more than two winners may."""
    is_conflicting = np.zeros(len(masks), bool)
    if other_masks:
        first, second = np.sort(_find_conflicts([*masks, *other_masks])).T
        is_conflicting[first[(first < len(masks)) & (second >= len(masks))]] = True
    return is_conflicting


def _find_conflicts(masks: Sequence[CroppedMask]) -> np.ndarray:
    pairs, intersection_areas = find_overlaps(masks)
    areas = np.array([mask.area for mask in masks], int)
    return pairs[intersection_areas > MAX_OVERLAP_FRACTION * areas[pairs].min(1)]


def _collect_cluster(root: int, conflicts: list[set[int]], pending: set[int]) -> list[int]:
    """Return the `pending` bidders that a breadth-first search of `conflicts` reaches from `root`."""
    cluster, visited = [root], {root}
    for bidder in cluster:
        if len(cluster) >= MAX_BIDS_PER_AUCTION:
            break
        cluster += (neighbours := sorted((conflicts[bidder] & pending) - visited))
        visited.update(neighbours)
    return cluster[:MAX_BIDS_PER_AUCTION]


def _solve_cluster(cluster: list[int], conflicts: list[set[int]], bids: np.ndarray) -> list[int]:
    if len(cluster) == 1:
        return cluster
    from scipy import sparse  # slow to load, as is numba

    from coseg.auction.tree import build_most_likely_tree, determine_winners

    is_conflict = np.array([[other in conflicts[bidder] for other in cluster] for bidder in cluster])
    bundles = _cover_with_cliques(is_conflict)
    item_count = bundles.shape[1]
    incidence = sparse.csr_array(bundles.astype(np.int32))
    edges = np.column_stack(sparse.triu(incidence.T @ incidence, 1).nonzero()).astype(np.int32)
    # A bid of 0 for each single item lets any item stay unassigned.
    bundles = np.concatenate([bundles, np.eye(item_count, dtype=bool)])
    values = np.append(bids[cluster] / bids[cluster].max(), np.zeros(item_count))
    winners = determine_winners(
        bundles, values, *build_most_likely_tree(bundles, values, edges, np.zeros(len(edges)))
    )
    return [cluster[index] for index in np.unique(winners) if index < len(cluster)]


def _cover_with_cliques(is_conflict: np.ndarray) -> np.ndarray:
    """Return (bids, items) bool: maximal cliques that cover every edge of the (bids, bids) `is_conflict`."""
    is_uncovered, cliques = is_conflict.copy(), []
    for bidder in np.argsort(is_conflict.sum(1), kind="stable"):
        while is_uncovered[bidder].any():
            members, is_candidate = [bidder], is_conflict[bidder].copy()
            while is_candidate.any():
                members.append(np.argmax(is_candidate * (1 + is_uncovered[bidder])))
                is_candidate &= is_conflict[members[-1]]
            is_uncovered[np.ix_(members, members)] = False
            cliques.append(np.bincount(members, minlength=len(is_conflict)) > 0)
    return np.column_stack(cliques)
