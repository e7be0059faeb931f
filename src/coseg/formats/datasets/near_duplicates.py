"""Near-duplicate detection: an image that was saved again or mirrored, or the same scene a moment later.

Two images are near-duplicates if they match once aligned, also inside their objects' boxes. So a fixed
camera's images of different objects are not.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.fft import dctn
from scipy.spatial import KDTree

from coseg.core import image_ops, masks
from coseg.core.parallel import parallel_map
from coseg.core.structures import BoxXYXY
from coseg.formats.images import decode_upright_rgb, open_image

THUMBNAIL_SIDE = 48
THUMBNAIL_SHAPE = (THUMBNAIL_SIDE, THUMBNAIL_SIDE, 4)  # RGB, and a mask of the objects' boxes
FLIP_AXES: tuple[tuple[int, ...], ...] = ((), (1,), (0,))  # unchanged, left to right, top to bottom
NEIGHBOUR_COUNT = 8  # comparisons per image and round
FREQUENCY_COUNT = 5  # DCT coefficients per axis in a descriptor
MAX_DESCRIPTOR_DISTANCE = 0.7  # between unit vectors
MIN_CHANGE_LEVELS = 20  # in any 8-bit channel
MAX_CHANGED_FRACTION = 0.1  # of all pixels, and of the objects' pixels
MAX_SHIFT_FRACTION = 0.12  # a larger warp could align one object with another of its class
MAX_ROUND_COUNT = 12  # a round typically halves the components of a scene, or better
MAX_PARTITION_COUNT = 6
MAX_PAIRS_PER_COMPONENT_PAIR = 4

Candidate = tuple[int, int, int]  # two thumbnail indices, and an index into FLIP_AXES


def compute_thumbnail(
    path: Path, boxes_xyxy: Sequence[BoxXYXY] = (), shape: image_ops.Shape = (1, 1)
) -> np.ndarray:
    """Return a THUMBNAIL_SHAPE uint8 array. `boxes_xyxy` are on an image of `shape` (height, width)."""
    with open_image(path) as image:
        image.draft("RGB", (4 * THUMBNAIL_SIDE, 4 * THUMBNAIL_SIDE))
        pixels = image_ops.resize_array(decode_upright_rgb(image), THUMBNAIL_SHAPE)
    box_mask = np.zeros(THUMBNAIL_SHAPE[:2], np.uint8)
    for box in boxes_xyxy:
        box_mask[masks.box_to_slices(masks.scale_box(box, shape, THUMBNAIL_SHAPE))] = 1
    return np.dstack([cv2.GaussianBlur(pixels, (0, 0), 0.7), box_mask])


def find_near_duplicates(thumbnails: np.ndarray, thread_count: int) -> list[tuple[float, int, int]]:
    """Return the difference and indices of pairs that connect the near-duplicates among `thumbnails`.

    The nearest neighbours of a frame in a burst are all in that burst. So each later round searches only
    outside the components found so far, as in Borůvka's algorithm.
    """
    descriptors = np.array([_compute_descriptor(thumbnail) for thumbnail in thumbnails])
    descriptors = image_ops.l2_normalise(descriptors)
    indices = np.arange(len(thumbnails))
    components, links = DisjointSet(indices.tolist()), []
    neighbours = list(_find_neighbours(descriptors, indices, indices, NEIGHBOUR_COUNT + 1))
    compared: set[Candidate] = set()
    for round_index in range(MAX_ROUND_COUNT):
        candidates = _select_candidates(neighbours, components, compared)
        component_count = components.n_subsets
        for difference, first, second in _compare_candidates(thumbnails, candidates, thread_count):
            if difference < 1:
                links.append((difference, first, second))
                components.merge(first, second)
        if components.n_subsets == component_count:
            break
        neighbours = list(_find_outside_neighbours(descriptors, components, round_index))
    return links


def _compute_descriptor(thumbnail: np.ndarray) -> np.ndarray:
    return dctn(_convert_to_grey(thumbnail), norm="ortho")[:FREQUENCY_COUNT, :FREQUENCY_COUNT].flatten()[1:]


def _find_neighbours(
    descriptors: np.ndarray, queries: np.ndarray, targets: np.ndarray, count: int
) -> Iterator[np.ndarray]:
    """Yield (n, 4) rows of distance, query index, target index and flip index."""
    if not (len(queries) and len(targets)):
        return
    tree = KDTree(descriptors[targets])
    frequencies = np.indices((FREQUENCY_COUNT, FREQUENCY_COUNT)).reshape(2, -1)[:, 1:]
    for flip_index, axes in enumerate(FLIP_AXES):
        # A flip negates the odd frequencies along its axis.
        points = descriptors[queries] * (-1.0) ** frequencies[list(axes)].sum(0)
        # Approximate, since an exact search in this many dimensions would visit most images for each.
        distances, nearest = tree.query(
            points, count, eps=2, distance_upper_bound=3 * MAX_DESCRIPTOR_DISTANCE
        )
        rows, columns = np.nonzero(distances < MAX_DESCRIPTOR_DISTANCE)
        matches = targets[nearest[rows, columns]]
        yield np.column_stack(
            [distances[rows, columns], queries[rows], matches, np.full(len(rows), flip_index)]
        )


def _find_outside_neighbours(
    descriptors: np.ndarray, components: DisjointSet, seed: int
) -> Iterator[np.ndarray]:
    """Bisect the components by each bit of a random numbering, and query each half against the other."""
    roots = [components[index] for index in range(len(descriptors))]
    _, labels, sizes = np.unique(roots, return_inverse=True, return_counts=True)
    random_ids = np.random.default_rng(seed).permutation(len(sizes))[labels]
    for bit in range(min((len(sizes) - 1).bit_length(), MAX_PARTITION_COUNT)):
        for half in (random_ids >> bit & 1 == 0, random_ids >> bit & 1 == 1):
            queries = np.flatnonzero(half & (sizes[labels] > 1))
            yield from _find_neighbours(descriptors, queries, np.flatnonzero(~half), 2)


def _select_candidates(
    neighbours: list[np.ndarray], components: DisjointSet, compared: set[Candidate]
) -> list[Candidate]:
    """Return the closest pairs that are not in `compared`, and add them to it."""
    rows = np.concatenate([np.zeros((0, 4)), *neighbours])
    candidates = []
    query_counts: Counter[int] = Counter()
    pair_counts: Counter[Candidate] = Counter()
    for row in rows[rows[:, 0].argsort(kind="stable"), 1:].astype(int):
        query, target, flip_index = row.tolist()
        candidate = query, target, flip_index
        pair = components[query], components[target], flip_index
        is_exhausted = (
            query_counts[query] >= NEIGHBOUR_COUNT or pair_counts[pair] >= MAX_PAIRS_PER_COMPONENT_PAIR
        )
        if pair[0] != pair[1] and candidate not in compared and not is_exhausted:
            query_counts[query] += 1
            pair_counts[pair] += 1
            compared.add(candidate)
            candidates.append(candidate)
    return candidates


def _compare_candidates(
    thumbnails: np.ndarray, candidates: list[Candidate], thread_count: int
) -> Iterator[tuple[float, int, int]]:
    def compare_pair(key: str) -> tuple[float, int, int]:
        first, second, flip_index = candidates[int(key)]
        flipped = np.ascontiguousarray(np.flip(thumbnails[second], FLIP_AXES[flip_index]))
        return compute_difference(thumbnails[first], flipped), first, second

    return (link for _, link in parallel_map(compare_pair, map(str, range(len(candidates))), thread_count))


def compute_difference(first: np.ndarray, second: np.ndarray) -> float:
    """Return a value below 1 if the two thumbnails are near-duplicates."""
    unaligned = _compute_warped_difference(first, second, np.eye(2, 3, dtype=np.float32))
    if unaligned < 1:
        return unaligned
    try:
        criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3
        _, warp = cv2.findTransformECC(
            _convert_to_grey(first),
            _convert_to_grey(second),
            np.eye(2, 3, dtype=np.float32),
            cv2.MOTION_AFFINE,
            criteria,
        )
    except cv2.error:  # the alignment did not converge
        return unaligned
    side = THUMBNAIL_SIDE
    corners = np.array([[0, 0, side, side], [0, side, 0, side], [1, 1, 1, 1]])
    is_small_shift = np.abs(warp @ corners - corners[:2]).max() < MAX_SHIFT_FRACTION * side
    return _compute_warped_difference(first, second, warp) if is_small_shift else unaligned


def _compute_warped_difference(first: np.ndarray, second: np.ndarray, warp: np.ndarray) -> float:
    flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, THUMBNAIL_SHAPE[:2]
    warped = cv2.warpAffine(second, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    overlap = cv2.warpAffine(np.full(size, 255, np.uint8), warp, size, flags=flags) == 255
    first_pixels, second_pixels = first[overlap].astype(np.float32), warped[overlap].astype(np.float32)
    first_rgb, second_rgb = (pixels[:, :3] - pixels[:, :3].mean() for pixels in (first_pixels, second_pixels))
    gain = np.clip((first_rgb.std() + 1) / (second_rgb.std() + 1), 0.7, 1 / 0.7)  # exposure compensation
    changed = np.abs(first_rgb - gain * second_rgb).max(1) > MIN_CHANGE_LEVELS
    in_boxes = (first_pixels[:, 3] + second_pixels[:, 3]) > 0
    return max(changed.mean(), changed[in_boxes].mean() if in_boxes.any() else 0) / MAX_CHANGED_FRACTION


def _convert_to_grey(thumbnail: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(thumbnail, cv2.COLOR_RGBA2GRAY).astype(np.float32)
