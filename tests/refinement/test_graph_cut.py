from itertools import product

import numpy as np
import pytest

from coseg.refinement.graph_cut import PairwiseCosts, Smoothness, cut_coarse_to_fine, cut_labels


def make_problem(seed, label_count):
    """Return random arguments for `cut_labels`, on a grid of at most 3 × 3. Odd seeds fix no pixel."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 4, 2)
    pairwise_costs = PairwiseCosts(rng.random((height, width - 1)), rng.random((height - 1, width)))
    initial_labels = rng.integers(label_count, size=(height, width)).astype(np.uint8)
    unary_costs = rng.normal(size=(label_count, height, width))
    is_free = rng.random(initial_labels.shape) < (0.7, 1)[seed % 2]
    return unary_costs, pairwise_costs, initial_labels, is_free


def compute_energy(labels, unary_costs, pairwise_costs):
    pairwise_energy = (
        pairwise_costs.right[labels[:, 1:] != labels[:, :-1]].sum()
        + pairwise_costs.down[labels[1:] != labels[:-1]].sum()
    )
    return np.take_along_axis(unary_costs, labels[None].astype(int), 0).sum() + pairwise_energy


def find_best_move(labels, is_free, choices, unary_costs, pairwise_costs):
    """Try every assignment of `choices` to the free pixels. The choice None keeps a pixel's label."""

    def apply_move(move):
        new_labels = labels.copy()
        new_labels[is_free] = [
            label if choice is None else choice for label, choice in zip(labels[is_free], move, strict=True)
        ]
        return new_labels

    candidates = map(apply_move, product(choices, repeat=is_free.sum()))
    return min(candidates, key=lambda candidate: compute_energy(candidate, unary_costs, pairwise_costs))


@pytest.mark.parametrize("seed", range(30))
def test_cut_labels_with_two_labels_equals_brute_force(seed):
    unary_costs, pairwise_costs, initial_labels, is_free = make_problem(seed, 2)
    expected = find_best_move(initial_labels, is_free, (0, 1), unary_costs, pairwise_costs)
    assert np.array_equal(cut_labels(unary_costs, pairwise_costs, initial_labels, is_free), expected)


@pytest.mark.parametrize("seed", range(20))
def test_cut_labels_with_three_labels_makes_optimal_expansion_moves(seed):
    unary_costs, pairwise_costs, initial_labels, is_free = make_problem(seed, 3)
    expected = initial_labels
    for alpha in (1, 2, 0):
        expected = find_best_move(expected, is_free, (None, alpha), unary_costs, pairwise_costs)
    assert np.array_equal(cut_labels(unary_costs, pairwise_costs, initial_labels, is_free), expected)


def test_cut_coarse_to_fine_follows_edges_below_the_coarse_resolution():
    rows, columns = np.indices((120, 160))
    radius = np.hypot(rows - 61, columns - 77)
    image = np.where((radius < 33)[..., None], 200, 40).repeat(3, 2).astype(np.uint8)
    unary_costs = np.stack([np.zeros(radius.shape), np.clip((radius - 36) / 10, -1, 1)]).astype(np.float32)
    assert np.array_equal(cut_coarse_to_fine(unary_costs, image, Smoothness(20.0), 40), radius < 33)
