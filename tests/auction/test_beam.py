from itertools import product

import numpy as np
import pytest

from coseg.auction.beam import find_candidate_bundles


def make_chain_edges(segment_count):
    return np.array([(segment, segment + 1) for segment in range(segment_count - 1)], np.int32)


@pytest.mark.parametrize("seed", range(15))
def test_beam_search_finds_best_connected_bundle_with_wide_beam(seed):
    rng = np.random.default_rng(seed)
    gains, edge_costs, indices = rng.normal(0.3, 1, 7), rng.random(6) * 0.3, np.arange(7)
    intervals = [
        (indices >= first) & (indices <= last) for first, last in product(range(7), repeat=2) if first <= last
    ]

    def compute_value(bundle):
        return gains @ bundle - edge_costs @ (bundle[:-1] ^ bundle[1:])

    candidates = find_candidate_bundles(gains, make_chain_edges(7), edge_costs, 50)

    assert all(any(np.array_equal(bundle, interval) for interval in intervals) for bundle in candidates)
    best_value = max(map(compute_value, [*candidates, *np.eye(7, dtype=bool)]))
    assert best_value == pytest.approx(max(map(compute_value, intervals)))


def test_beam_search_returns_bundles_for_every_instance():
    gains = np.array([3.0] * 3 + [-9.0] * 20 + [1.0] * 2)
    candidates = find_candidate_bundles(gains, make_chain_edges(25), np.zeros(24), 2)
    assert {(0, 1, 2), (23, 24)} <= {tuple(np.flatnonzero(bundle)) for bundle in candidates}
