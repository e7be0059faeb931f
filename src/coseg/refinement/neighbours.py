"""The E-step of Meng, Cai & Li: find each foreground's nearest foregrounds, within and across groups."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from coseg.core.image_ops import compute_squared_distances
from coseg.core.structures import Foregrounds

MAX_CANDIDATES = 512  # foregrounds per class and group, which keeps the search linear in the image count
SHORTLIST_FACTOR = 3  # candidates per neighbour, selected by mean descriptor before equation 8 ranks them
MIN_AREA_FRACTION = 0.25  # of the candidates' median area, since equation 8 favours very small regions


class Neighbour(NamedTuple):
    """The foreground of one class in another image."""

    key: str  # of that image
    class_index: int
    group: str
    distance: float  # equation 8


@dataclass(frozen=True)
class _Region:
    """The segments of one class in one image."""

    areas: np.ndarray  # (n,), as fractions of the image
    descriptors: np.ndarray  # (n, d) float32

    @property
    def mean_descriptor(self) -> np.ndarray:
        """The (d,) mean of `descriptors`, weighted by `areas`."""
        return self.areas @ self.descriptors / self.areas.sum()


class _Candidate(NamedTuple):
    """The summary of a region that stays in memory for shortlisting."""

    key: str
    area: float
    mean_descriptor: np.ndarray


class NeighbourSearch:
    """A nearest-neighbour index of the foregrounds of the images in `group_by_key`."""

    def __init__(
        self, group_by_key: Mapping[str, str], load_foregrounds: Callable[[str], Foregrounds]
    ) -> None:
        self._load_regions = lru_cache(2 * MAX_CANDIDATES)(lambda key: _split_by_class(load_foregrounds(key)))
        candidate_lists: dict[tuple[str, int], list[_Candidate]] = {}
        for key, group in group_by_key.items():
            for class_index, region in self._load_regions(key).items():
                candidates = candidate_lists.setdefault((group, class_index), [])
                if len(candidates) < MAX_CANDIDATES:
                    candidates.append(_Candidate(key, float(region.areas.sum()), region.mean_descriptor))
        # By group and class index: the candidates' image keys and their (n, d) mean descriptors.
        self._index: dict[tuple[str, int], tuple[list[str], np.ndarray]] = {}
        for (group, class_index), candidates in candidate_lists.items():
            min_area = MIN_AREA_FRACTION * np.median([candidate.area for candidate in candidates])
            eligible = [candidate for candidate in candidates if candidate.area >= min_area]
            self._index[group, class_index] = (
                [candidate.key for candidate in eligible],
                np.stack([candidate.mean_descriptor for candidate in eligible]),
            )

    def find_neighbours(
        self, query_key: str, foregrounds: Foregrounds, groups: Iterable[str], neighbour_count: int
    ) -> list[Neighbour]:
        """Find the `neighbour_count` nearest foregrounds for each class of `foregrounds` in each of `groups`.

        Neighbours have the class of their query, and are never in its own image, `query_key`.
        """
        neighbours = []
        for group, (class_index, query) in itertools.product(groups, _split_by_class(foregrounds).items()):
            if (group, class_index) not in self._index:
                continue
            keys, mean_descriptors = self._index[group, class_index]
            differences = mean_descriptors - query.mean_descriptor
            order = np.argsort(np.einsum("nd,nd->n", differences, differences), kind="stable")
            shortlist = []
            for key in (keys[row] for row in order[: SHORTLIST_FACTOR * neighbour_count + 1]):
                if key != query_key:
                    region = self._load_regions(key)[class_index]
                    distance = compute_region_distance(query.descriptors, region.descriptors, region.areas)
                    shortlist.append(Neighbour(key, class_index, group, distance))
            neighbours += sorted(shortlist, key=lambda neighbour: neighbour.distance)[:neighbour_count]
        return neighbours


def compute_region_distance(
    query_descriptors: np.ndarray, candidate_descriptors: np.ndarray, candidate_areas: np.ndarray
) -> float:
    """Compute D of equation 8: the mean distance from a candidate's pixel to its best match in the query.

    `query_descriptors` (n, d) and `candidate_descriptors` (m, d) have a row for each segment, and
    `candidate_areas` is (m,). The distance is asymmetric: only the candidate's clutter increases it.
    """
    match_distances = np.sqrt(compute_squared_distances(query_descriptors, candidate_descriptors).min(0))
    return float(match_distances @ candidate_areas / candidate_areas.sum())


def _split_by_class(foregrounds: Foregrounds) -> dict[int, _Region]:
    """Group the segments of `foregrounds` by class index, in ascending order."""
    class_indices, descriptors = foregrounds.class_indices, foregrounds.descriptors.astype(np.float32)
    return {
        class_index: _Region(
            foregrounds.areas[class_indices == class_index], descriptors[class_indices == class_index]
        )
        for class_index in sorted(set(class_indices.tolist()))
    }
