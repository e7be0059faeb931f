from itertools import combinations

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from coseg.auction.tree import build_most_likely_tree, determine_winners


def is_connected(bundle, parents):
    children = np.flatnonzero(parents >= 0)
    forest = coo_array((np.ones(len(children)), (children, parents[children])), shape=(len(parents),) * 2)
    return connected_components(forest.toarray()[np.ix_(bundle, bundle)], directed=False)[0] == 1


def solve_by_brute_force(bids, remaining):
    """Return the highest total value of (segments, value) `bids` that partition the set `remaining`."""
    if not remaining:
        return 0.0
    return max(
        value + solve_by_brute_force(bids, remaining - segments)
        for segments, value in bids
        if min(remaining) in segments and segments <= remaining
    )


@pytest.mark.parametrize("seed", range(40))
def test_determine_winners_matches_brute_force_on_random_forests(seed):
    rng = np.random.default_rng(seed)
    segment_count = rng.integers(1, 10)
    order, parents = rng.permutation(segment_count), np.full(segment_count, -1)
    for index in range(1, segment_count):
        parents[order[index]] = order[rng.integers(index)] if rng.random() < 0.9 else -1
    bundles = np.concatenate([np.eye(segment_count, dtype=bool), rng.random((60, segment_count)) < 0.4])
    bundles = bundles[bundles.any(1)]
    bid_values = rng.normal(size=len(bundles)) * bundles.sum(1)

    winners = determine_winners(bundles, bid_values, parents, order)

    connected_bids = [
        (frozenset(np.flatnonzero(bundle)), value)
        for bundle, value in zip(bundles, bid_values, strict=True)
        if is_connected(bundle, parents)
    ]
    expected = solve_by_brute_force(connected_bids, frozenset(range(segment_count)))
    assert all(np.array_equal(bundles[bid], winners == bid) for bid in winners)
    assert bid_values[np.unique(winners)].sum() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_most_likely_tree_is_maximum_spanning_tree(seed):
    rng = np.random.default_rng(seed)
    edges = np.array(
        [pair for pair in combinations(range(8), 2) if pair[1] - pair[0] == 1 or rng.random() < 0.4]
    )
    bundles, bid_weights = rng.random((30, 8)) < 0.5, rng.normal(size=30)
    weights = np.zeros((8, 8))
    weights[*edges.T] = 1 + np.maximum(bid_weights, 0) @ (bundles[:, edges[:, 0]] & bundles[:, edges[:, 1]])

    parents, order = build_most_likely_tree(
        bundles, bid_weights, edges.astype(np.int32), np.zeros(len(edges))
    )

    children = order[1:]
    expected = -minimum_spanning_tree(-weights).sum()
    assert (np.argsort(order)[parents[children]] < np.argsort(order)[children]).all()
    assert (weights + weights.T)[children, parents[children]].sum() == pytest.approx(expected)
