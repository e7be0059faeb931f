"""Candidate bundles by beam search (Kim & Xing, algorithm 1)."""

import numba
import numpy as np

MAX_STEPS_WITHOUT_IMPROVEMENT = 6


def find_candidate_bundles(
    gains: np.ndarray, edges: np.ndarray, edge_costs: np.ndarray, beam_width: int
) -> np.ndarray:
    """Return (bundles, n) bool: connected sets of two or more segments on which one label bids.

    A bundle's value is the sum of its segments' `gains` (n,), minus the `edge_costs` (m,) of the `edges`
    (m, 2) that leave it. Each step retains `beam_width` bundles. The search restarts on the segments
    outside the best bundles so far, so that every instance receives bids.
    """
    segment_count = len(gains)
    directed_edges = np.concatenate([edges, edges[:, ::-1]])
    order = np.argsort(directed_edges[:, 0], kind="stable")
    sources, targets = directed_edges[order, 0], directed_edges[order, 1].astype(np.int64)
    offsets = np.searchsorted(sources, np.arange(segment_count + 1))
    costs = np.tile(edge_costs, 2)[order].astype(np.float64)
    segment_values = gains - np.bincount(sources, costs, segment_count)
    segment_hashes = np.random.default_rng(0).integers(2**62, size=segment_count)
    candidates, available = [np.zeros((0, segment_count), bool)], np.ones(segment_count, bool)
    while (origins := available & (gains > 0)).any():
        bundles, best_bundle = _run_beam_search(
            segment_values, offsets, targets, costs, segment_hashes, origins, available, beam_width
        )
        candidates.append(bundles)
        available &= ~best_bundle
    return np.concatenate(candidates)


@numba.njit(cache=True, nogil=True)
def _run_beam_search(
    segment_values: np.ndarray,
    offsets: np.ndarray,
    targets: np.ndarray,
    costs: np.ndarray,
    segment_hashes: np.ndarray,
    origins: np.ndarray,
    available: np.ndarray,
    beam_width: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Grow bundles from the `origins` (n,) over the `available` (n,) segments, one segment per step.

    `segment_values` (n,) are net of all the segment's edge costs, and `offsets`, `targets` and `costs` are
    the adjacency graph in CSR form. Duplicates are detected by the XOR of a bundle's `segment_hashes`
    (Zobrist hashing). Returns the multi-segment bundles of every step's beam, and the best bundle.
    """
    segment_count = len(segment_values)
    candidates = np.zeros((segment_count * beam_width, segment_count), np.bool_)
    beam, best_bundle = np.zeros((beam_width, segment_count), np.bool_), np.zeros(segment_count, np.bool_)
    # The edge costs that adding a segment saves, or -1 where it is not adjacent to the bundle.
    savings = np.full((beam_width, segment_count), -1.0)
    for segment in range(segment_count):
        if origins[segment]:
            savings[0, segment] = 0.0
    values, hashes = np.zeros(beam_width), np.zeros(beam_width, np.int64)
    beam_size, candidate_count, best_value, steps_without_improvement = 1, 0, -np.inf, 0
    for step in range(segment_count):
        next_values, next_hashes = np.full(beam_width, -np.inf), np.zeros(beam_width, np.int64)
        parents, extensions = np.zeros(beam_width, np.int64), np.zeros(beam_width, np.int64)
        for parent in range(beam_size):
            for segment in range(segment_count):
                if savings[parent, segment] < 0 or beam[parent, segment] or not available[segment]:
                    continue
                value = values[parent] + segment_values[segment] + savings[parent, segment]
                bundle_hash = hashes[parent] ^ segment_hashes[segment]
                if value <= next_values[-1] or bundle_hash in next_hashes:
                    continue
                rank = beam_width - 1  # insertion sort, by descending value
                while rank and next_values[rank - 1] < value:
                    next_values[rank], next_hashes[rank] = next_values[rank - 1], next_hashes[rank - 1]
                    parents[rank], extensions[rank] = parents[rank - 1], extensions[rank - 1]
                    rank -= 1
                next_values[rank], next_hashes[rank] = value, bundle_hash
                parents[rank], extensions[rank] = parent, segment
        beam_size = int(np.isfinite(next_values).sum())
        if not beam_size:
            break
        values, hashes, beam = next_values, next_hashes, beam[parents]
        savings = savings[parents] if step else np.full((beam_width, segment_count), -1.0)
        for rank in range(beam_size):
            beam[rank, extensions[rank]] = True
            for edge in range(offsets[extensions[rank]], offsets[extensions[rank] + 1]):
                savings[rank, targets[edge]] = max(savings[rank, targets[edge]], 0.0) + 2 * costs[edge]
            if step:
                candidates[candidate_count] = beam[rank]
                candidate_count += 1
        steps_without_improvement += 1
        if values[0] > best_value:
            best_value, best_bundle, steps_without_improvement = values[0], beam[0].copy(), 0
        if steps_without_improvement >= MAX_STEPS_WITHOUT_IMPROVEMENT:
            break
    return candidates[:candidate_count].copy(), best_bundle
