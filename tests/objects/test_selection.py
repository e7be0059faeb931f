"""Winner determination among proposals, against brute force."""

from itertools import combinations

import numpy as np
import pytest

from coseg.core.masks import CroppedMask, find_overlaps
from coseg.objects.box_to_mask import partition_pixels
from coseg.objects.selection import MAX_OVERLAP_FRACTION, compute_bids, select_winners


def make_block(left, top, width, height) -> CroppedMask:
    return CroppedMask(left, top, np.ones((height, width), bool))


def make_random_blocks(rng, count) -> list[CroppedMask]:
    return [
        make_block(*rng.integers(0, 20, 2).tolist(), *rng.integers(1, 14, 2).tolist()) for _ in range(count)
    ]


def make_nested_blocks(rng, left=0, width=64) -> list[CroppedMask]:
    """Return a block and, recursively, its two parts."""
    if width < 12:
        return [make_block(left, 0, width, 8)]
    split = int(rng.integers(width // 3, 2 * width // 3))
    parts = [*make_nested_blocks(rng, left, split), *make_nested_blocks(rng, left + split, width - split)]
    return [make_block(left, 0, width, 8), *parts]


def count_shared_pixels(first: CroppedMask, second: CroppedMask) -> int:
    return int((first.crop_to_box((0, 0, 99, 99)) & second.crop_to_box((0, 0, 99, 99))).sum())


def find_conflicts(masks: list[CroppedMask]) -> set[tuple[int, int]]:
    return {
        (first_index, second_index)
        for (first_index, first), (second_index, second) in combinations(enumerate(masks), 2)
        if count_shared_pixels(first, second) > MAX_OVERLAP_FRACTION * min(first.area, second.area)
    }


@pytest.mark.parametrize("seed", range(8))
def test_select_winners_is_optimal_for_nested_proposals(seed):
    rng = np.random.default_rng(seed)
    masks = make_nested_blocks(rng)[:12]
    bids, conflicts = rng.random(len(masks)) * [mask.area for mask in masks], find_conflicts(masks)
    subsets = (subset for size in range(13) for subset in combinations(range(len(masks)), size))
    expected = max(
        bids[list(subset)].sum() for subset in subsets if conflicts.isdisjoint(combinations(subset, 2))
    )
    assert bids[select_winners(masks, bids)].sum() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("use_auction", [True, False])
def test_select_winners_is_maximal_and_free_of_conflicts(seed, use_auction):
    rng = np.random.default_rng(seed)
    masks = make_random_blocks(rng, 25)
    winners, conflicts = select_winners(masks, 0.1 + rng.random(25), use_auction), find_conflicts(masks)
    assert conflicts.isdisjoint(combinations(winners, 2))
    for loser in set(range(25)) - set(winners):
        assert any((min(loser, winner), max(loser, winner)) in conflicts for winner in winners)


def test_select_winners_prefers_two_instances_to_their_union_unlike_greedy():
    masks = [make_block(0, 0, 20, 10), make_block(0, 0, 10, 10), make_block(10, 0, 10, 10)]
    bids = compute_bids(masks, np.array([0.8, 0.8, 0.8]))
    assert (select_winners(masks, bids), select_winners(masks, bids, use_auction=False)) == ([1, 2], [0])
    assert select_winners(masks, compute_bids(masks, np.array([0.9, 0.6, 0.6]))) == [0]
    assert (
        select_winners(masks, compute_bids(masks, np.full(3, 0.02))) == select_winners([], np.zeros(0)) == []
    )


def test_select_winners_solves_large_cluster_in_parts():
    singles = [make_block(10 * x, 10 * y, 10, 10) for x in range(25) for y in range(20)]
    pairs = [make_block(mask.left, mask.top, *size) for mask in singles for size in ((20, 10), (10, 20))]
    ious = np.array([0.9] * len(singles) + [0.5] * len(pairs))
    assert select_winners(singles + pairs, compute_bids(singles + pairs, ious)) == list(range(500))


@pytest.mark.parametrize("seed", range(4))
def test_find_overlaps_matches_brute_force(seed):
    masks = make_random_blocks(np.random.default_rng(seed), 20)
    actual = {tuple(sorted(pair)): area for pair, area in zip(*find_overlaps(masks), strict=True)}
    expected = {
        pair: count_shared_pixels(masks[pair[0]], masks[pair[1]]) for pair in combinations(range(20), 2)
    }
    assert actual == {pair: area for pair, area in expected.items() if area}


def test_partition_pixels_keeps_duplicate_mask():
    masks = [make_block(3, 4, 10, 10), make_block(3, 4, 10, 10), make_block(8, 4, 10, 10)]
    disjoint_masks = partition_pixels(masks, [0, 1, 2])
    assert [mask.area for mask in disjoint_masks] == [50, 50, 50]
    assert not len(find_overlaps(disjoint_masks)[0])
