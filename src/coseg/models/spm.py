"""The SPM model of Kim & Xing's table 2: an SVM for each label, on spatial pyramids of SIFT words.

The pyramids have two levels, and are compared by the histogram intersection kernel (Lazebnik et al.).
"""

import warnings
from collections.abc import Mapping, Sequence

import numba
import numpy as np

from coseg.core.image_ops import compute_squared_distances
from coseg.core.scene import Example, Scene, Segments
from coseg.errors import CosegError
from coseg.models.protocol import allocate_samples, build_training_label_map

VOCABULARY_SAMPLE_COUNT = 8000  # descriptors that k-means clusters into words
PYRAMID_CELL_COUNT = 5  # the whole rectangle and its four quadrants
# A histogram bin is stored as the index of the nearest level. Levels are densest near 0, where most bins are.
QUANTISATION_LEVELS = (np.linspace(0, 1, 128) ** 2 / 2).astype(np.float32)


class PyramidModel:
    """A `Model` with one-vs-rest SVMs over a vocabulary of `words` visual words.

    `margin` pads each segment's box, in SIFT grid cells. `regions` is the number of training regions over
    all labels, and `cost` is the SVM's C.
    """

    def __init__(self, words: int = 200, margin: int = 2, regions: int = 1000, cost: float = 0.3) -> None:
        if min(words, regions) < 1 or margin < 0 or cost <= 0:
            raise CosegError(
                "model 'spm': words, regions and cost must be above 0, and margin at least 0; "
                f"got {words=}, {regions=}, {cost=}, {margin=}"
            )
        self._word_count, self._margin, self._region_count, self._svm_cost = words, margin, regions, cost

    def fit(self, examples: Sequence[Example], classes: int, rng: np.random.Generator) -> None:
        self._vocabulary = _fit_vocabulary([example.scene for example in examples], self._word_count, rng)
        pyramids, region_labels = self._sample_training_regions(examples, classes, rng)
        coefficients, self._intercepts = _fit_one_vs_rest(pyramids, region_labels, classes, self._svm_cost)
        is_support = coefficients.any(1)
        self._support_vectors, self._coefficients = pyramids[is_support], coefficients[is_support]
        self._kernel_table = build_kernel_table(self._support_vectors, self._coefficients)

    def value(self, scene: Scene, bundles: np.ndarray) -> np.ndarray:
        """Return (bundles, classes + 1): v(S) = Σₜ yₜ·αₜ·K(h(S), h(t)) + b, minus its soft maximum.

        The maximum is over the labels. SVM margins grow with a region's size, so without the subtraction a
        bundle would gain value by absorbing other segments.
        """
        pyramids = self._describe_bundles(scene, bundles)
        decision_values = evaluate_kernel_table(self._kernel_table, pyramids) + self._intercepts
        return decision_values - np.logaddexp.reduce(2 * decision_values, axis=1, keepdims=True) / 2

    def save(self) -> Mapping[str, np.ndarray]:
        return {
            "vocabulary": self._vocabulary,
            "supports": self._support_vectors,
            "coefficients": self._coefficients,
            "offsets": self._intercepts,
        }

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._vocabulary = arrays["vocabulary"]
        self._support_vectors = arrays["supports"]
        self._coefficients = arrays["coefficients"]
        self._intercepts = arrays["offsets"]
        self._kernel_table = build_kernel_table(self._support_vectors, self._coefficients)

    def _describe_bundles(self, scene: Scene, bundles: np.ndarray) -> np.ndarray:
        """Return the spatial pyramid of each of `bundles` (bundles, n) in `scene`."""
        descriptors = _get_descriptors(scene)
        rows, columns, descriptor_size = descriptors.shape
        height, width = scene.segments.index.shape
        scaled_xyxy = scene.segments.boxes * np.tile([columns / width, rows / height], 2)
        boxes_xyxy = np.hstack(
            [np.floor(scaled_xyxy[:, :2]) - self._margin, np.ceil(scaled_xyxy[:, 2:]) + self._margin]
        )
        boxes_xyxy = boxes_xyxy.clip(0, np.tile([columns, rows], 2)).astype(np.int64)
        distances = compute_squared_distances(descriptors.reshape(-1, descriptor_size), self._vocabulary)
        word_map = distances.argmin(1).reshape(rows, columns)
        return compute_spatial_pyramids(word_map, len(self._vocabulary), boxes_xyxy, bundles)

    def _sample_training_regions(
        self, examples: Sequence[Example], class_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the pyramids and class indices of random single-label regions of `examples`."""
        label_areas = [_compute_label_areas(example, class_count) for example in examples]
        # The background is the most varied label, so its budget is doubled.
        regions_per_label = max(1, self._region_count // (class_count + 2))
        budgets = np.r_[2, np.ones(class_count, int)] * regions_per_label
        counts = allocate_samples(np.array([areas.sum(0) for areas in label_areas]), examples, budgets, rng)
        pyramids = [np.zeros((0, PYRAMID_CELL_COUNT * len(self._vocabulary)), np.uint8)]
        region_labels = [np.zeros(0, int)]
        for image_index in np.flatnonzero(counts.any(1)).tolist():
            scene, areas = examples[image_index].scene, label_areas[image_index]
            class_indices = np.repeat(np.arange(class_count + 1), counts[image_index])
            bundles = [_sample_region(scene.segments, areas[:, index], rng) for index in class_indices]
            pyramids.append(self._describe_bundles(scene, np.array(bundles)))
            region_labels.append(class_indices)
        return np.concatenate(pyramids), np.concatenate(region_labels)


def _get_descriptors(scene: Scene) -> np.ndarray:
    return scene.features["sift_words"].astype(np.float32)


def _fit_vocabulary(scenes: Sequence[Scene], word_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (at most word_count, 512): the k-means centres of a sample of the descriptors of `scenes`."""
    from sklearn.cluster import KMeans  # slow to load, and not needed for assignment
    from sklearn.exceptions import ConvergenceWarning

    samples_per_image = -(-VOCABULARY_SAMPLE_COUNT // len(scenes))
    samples = np.concatenate(
        [rng.choice(np.concatenate(_get_descriptors(scene)), samples_per_image) for scene in scenes]
    )
    random_state = int(rng.integers(2**31))
    kmeans = KMeans(
        min(word_count, len(samples)), init="random", n_init=1, max_iter=8, random_state=random_state
    )
    # Textureless images have fewer distinct descriptors than there are words.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return kmeans.fit(samples).cluster_centers_


def _compute_label_areas(example: Example, class_count: int) -> np.ndarray:
    """Return (n, class_count + 1): each label's area in each segment, as a fraction of the image.

    An entry is 0 unless the label is the segment's most frequent, or the segment is the label's largest.
    """
    segments = example.scene.segments
    label_map = build_training_label_map(example, segments.index.shape)
    pixel_counts = segments.count_labels(label_map)[:, : class_count + 1]
    is_maximum = (pixel_counts == pixel_counts.max(1, keepdims=True)) | (pixel_counts == pixel_counts.max(0))
    return pixel_counts * is_maximum / segments.index.size


def _sample_region(segments: Segments, areas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (n,) bool: of the `segments` with positive `areas` (n,), those nearest to a random one.

    The number of segments is log-uniform, so all scales are equally probable.
    """
    centres = segments.boxes[:, :2] + segments.boxes[:, 2:]  # doubled, which does not affect the order
    candidates = np.flatnonzero(areas)
    distances = np.square(centres[candidates] - rng.choice(centres, p=areas / areas.sum())).sum(1)
    region_size = int((len(candidates) + 1) ** rng.random())
    region = np.zeros(len(segments), bool)
    region[candidates[distances.argsort(kind="stable")[:region_size]]] = True
    return region


def _fit_one_vs_rest(
    pyramids: np.ndarray, region_labels: np.ndarray, class_count: int, svm_cost: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fit an SVM with C = `svm_cost` for each label, to t `pyramids` and their `region_labels`.

    Returns the dual coefficients yₜ·αₜ (t, class_count + 1) and intercepts b (class_count + 1,).
    """
    from sklearn.svm import SVC

    kernel = compute_intersection_kernel(pyramids).astype(np.float64)
    coefficients = np.zeros((len(region_labels), class_count + 1))
    intercepts = np.zeros(class_count + 1, np.float32)
    for class_index in range(class_count + 1):
        is_positive = region_labels == class_index
        if is_positive.all() or not is_positive.any():
            intercepts[class_index] = 1 if is_positive.any() else -2
            continue
        svm = SVC(C=svm_cost, kernel="precomputed").fit(kernel, is_positive)
        coefficients[svm.support_, class_index] = svm.dual_coef_[0]
        intercepts[class_index] = svm.intercept_[0]
    return coefficients, intercepts


def compute_spatial_pyramids(
    word_map: np.ndarray, word_count: int, boxes_xyxy: np.ndarray, bundles: np.ndarray
) -> np.ndarray:
    """Compute h(S) of Kim & Xing's table 2 for each of `bundles` (bundles, n).

    `word_map` (rows, columns) has values below `word_count`, and `boxes_xyxy` (n, 4) are the segments'
    boxes on that grid. A bundle counts the words in the union of its boxes: once in total, and once by
    quadrant of its bounding box. Each of the two levels sums to one half.
    Returns (bundles, 5 × word_count) uint8 indices into QUANTISATION_LEVELS.
    """
    rows, columns = np.indices(word_map.shape).reshape(2, 1, -1)
    left, top, right, bottom = boxes_xyxy.T[..., None]
    in_box = (left <= columns) & (columns < right) & (top <= rows) & (rows < bottom)
    coverage = bundles.astype(np.float32) @ in_box.astype(np.float32)
    return _count_words(word_map, word_count, boxes_xyxy, bundles, coverage.reshape(-1, *word_map.shape))


@numba.njit(cache=True, nogil=True)
def _count_words(
    word_map: np.ndarray, word_count: int, boxes_xyxy: np.ndarray, bundles: np.ndarray, coverage: np.ndarray
) -> np.ndarray:
    """Build each bundle's quantised pyramid from the cells where `coverage` (bundles, rows, columns) > 0."""
    pyramids = np.zeros((len(bundles), PYRAMID_CELL_COUNT * word_count), np.uint8)
    for bundle in range(len(bundles)):
        (top, left), right, bottom = word_map.shape, 0, 0
        for segment in range(len(boxes_xyxy)):
            if bundles[bundle, segment]:
                left, top = min(left, boxes_xyxy[segment, 0]), min(top, boxes_xyxy[segment, 1])
                right, bottom = max(right, boxes_xyxy[segment, 2]), max(bottom, boxes_xyxy[segment, 3])
        counts, total = np.zeros(PYRAMID_CELL_COUNT * word_count, np.float32), 0
        for row in range(top, bottom):
            for column in range(left, right):
                if coverage[bundle, row, column]:
                    quadrant = 1 + 2 * (2 * row + 1 > top + bottom) + (2 * column + 1 > left + right)
                    counts[word_map[row, column]] += 1
                    counts[quadrant * word_count + word_map[row, column]] += 1
                    total += 1
        scale = np.float32((len(QUANTISATION_LEVELS) - 1) ** 2 / total)
        for bin_index in range(len(counts)):
            pyramids[bundle, bin_index] = np.int32(np.sqrt(counts[bin_index] * scale) + np.float32(0.5))
    return pyramids


def compute_intersection_kernel(pyramids: np.ndarray) -> np.ndarray:
    """Return (t, t): K(a, b) = Σ min(aᵢ, bᵢ) between all pairs of `pyramids` (t, bins)."""
    kernel = np.zeros((len(pyramids), len(pyramids)), np.float32)
    levels = QUANTISATION_LEVELS[pyramids.T.copy()]  # (bins, t)
    for row, pyramid in enumerate(pyramids):
        nonzero_bins = np.flatnonzero(pyramid)
        kernel[row, row:] = np.minimum(levels[nonzero_bins, row:], levels[nonzero_bins, row, None]).sum(0)
    return np.maximum(kernel, kernel.T)


def build_kernel_table(pyramids: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Tabulate each bin's term of Σₜ cₜ·K(h, hₜ), for `pyramids` hₜ and `coefficients` c (t, labels).

    Returns (bins, levels, labels). The kernel is additive over bins, so the table gives the exact value in
    a time that is independent of t.
    """
    bin_count, level_count = pyramids.shape[1], len(QUANTISATION_LEVELS)
    flat_indices = (pyramids + np.arange(bin_count) * level_count).ravel()
    level_minima = np.minimum.outer(QUANTISATION_LEVELS, QUANTISATION_LEVELS)
    sums_by_label = [
        np.bincount(flat_indices, np.repeat(column, bin_count), bin_count * level_count)
        for column in coefficients.T
    ]
    tables = [sums.reshape(bin_count, -1) @ level_minima for sums in sums_by_label]
    return np.stack(tables, -1).astype(np.float32)


@numba.njit(cache=True, nogil=True)
def evaluate_kernel_table(table: np.ndarray, pyramids: np.ndarray) -> np.ndarray:
    """Return (pyramids, labels): Σₜ cₜ·K(h, hₜ) for each h in `pyramids`, by lookup in `table`."""
    values = np.zeros((len(pyramids), table.shape[2]), np.float32)
    for row in range(len(pyramids)):
        nonzero_bins = np.flatnonzero(pyramids[row])
        for class_index in range(table.shape[2]):
            total = 0.0
            for bin_index in nonzero_bins:
                total += table[bin_index, pyramids[row, bin_index], class_index]
            values[row, class_index] = total
    return values
