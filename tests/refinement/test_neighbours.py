import numpy as np
import pytest

from coseg.core.structures import Foregrounds
from coseg.refinement.neighbours import NeighbourSearch, compute_region_distance

A, B, C = np.eye(3, dtype=np.float32)  # segment descriptors, each √2 from the others


def make_foregrounds(class_index, segment_area, *descriptors):
    segment_count = len(descriptors)
    return Foregrounds(
        np.full(segment_count, class_index, np.uint8),
        np.full(segment_count, segment_area),
        np.array(descriptors).reshape(-1, 3),
    )


def test_region_distance_matches_figure_3_of_the_paper():
    # The foreground contains the object A and the clutter B. A neighbour with only A is an exact match.
    cluttered, equal_areas = np.stack([A, B]), np.ones(2)
    assert compute_region_distance(cluttered, A[None], np.ones(1)) == 0
    assert compute_region_distance(cluttered, np.stack([A, C]), equal_areas) == pytest.approx(2**0.5 / 2)
    assert compute_region_distance(A[None], cluttered, equal_areas) == pytest.approx(2**0.5 / 2)
    assert compute_region_distance(A[None], cluttered, np.array([3.0, 1.0])) == pytest.approx(2**0.5 / 4)


def test_neighbour_search_filters_by_class_group_and_area():
    foregrounds = {
        "query": make_foregrounds(1, 0.1, A, B),
        "pure": make_foregrounds(1, 0.2, A),
        "cluttered": make_foregrounds(1, 0.1, A, C),
        "dissimilar": make_foregrounds(1, 0.2, C),
        "too small": make_foregrounds(1, 0.001, A),
        "empty": make_foregrounds(1, 0),
        "other class": make_foregrounds(2, 0.1, A, B),
        "other group": make_foregrounds(1, 0.1, A, B),
    }
    search = NeighbourSearch(dict.fromkeys(foregrounds, "a") | {"other group": "b"}, foregrounds.__getitem__)

    def find_neighbour_keys(key, group):
        return [neighbour.key for neighbour in search.find_neighbours(key, foregrounds[key], [group], 5)]

    assert find_neighbour_keys("query", "a") == ["pure", "cluttered", "dissimilar"]
    assert find_neighbour_keys("query", "b") == ["other group"]
    assert find_neighbour_keys("empty", "a") == find_neighbour_keys("other class", "b") == []
