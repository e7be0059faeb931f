"""Detect noise images, whose foreground does not recur in another group (Meng, Cai & Li, section 4.3).

Each image is described by a *signature*: its foreground's pooled descriptors, or else colour and texture
histograms. It gets two z-scores, whose scales are estimated from the set:

- Its *specificity* is how much closer it and its nearest images are to their own groups than to the other
  groups, relative to random permutations of the groups.
- Its *outlier score* is how far the distance to its matches in other groups exceeds the median distance
  between two images that are not group-specific.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import compress

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.core.structures import Foregrounds
from coseg.features.sift import ORIENTATION_COUNT, compute_dense_sift
from coseg.groups.grouping import invert_grouping

Signature = list[np.ndarray]  # blocks: vectors of unrelated lengths and units, which get equal weight
BinnedChannel = tuple[np.ndarray, Sequence[float]]  # an (h, w) map, and the edges of its histogram bins

# Noise detection
MAX_REFERENCE_IMAGES = 256  # that each image is compared with, which keeps the cost linear
MATCH_COUNT = 3  # nearest images whose distances are averaged, inside or outside a group
SMOOTHING_NEIGHBOUR_COUNT = 6  # nearest images over which the specificity is averaged
PERMUTATION_COUNT = 200  # with a tenth as many, the result for some images depends on the seed
MAD_TO_STD = 1.48  # the ratio for a normal distribution
SPECIFICITY_THRESHOLD = 2.25  # above it, an image is group-specific
DISTINCT_GROUP_THRESHOLD = 1.0  # a group whose lower quartile of specificity exceeds it differs as a whole
# The outlier score above which an image is noise:
ISOLATED_NOISE_THRESHOLD = 2.5  # if it is not group-specific, such as a single unrelated image
SPECIFIC_NOISE_THRESHOLD = -1.0  # if it is group-specific
DISTINCT_GROUP_NOISE_THRESHOLD = 1.0  # if it is group-specific in a distinct group, such as one breed of cat

# The appearance signature
SIGNATURE_SIDE = 192  # the long side at which colour and texture are computed
LIGHTNESS_BIN_EDGES = (62, 128, 192)  # 8-bit Lab
CHROMA_BIN_EDGES = (98, 118, 138, 158)  # 8-bit Lab
GRADIENT_ENERGY_BIN_EDGES = (2, 16, 128)  # squared 8-bit levels per pixel
COHERENCE_BIN_EDGES = (0.4, 0.8)
ORIENTATION_BIN_EDGES = (np.pi / 4, np.pi / 2, 3 * np.pi / 4)  # twice the angle to the horizontal
OCTAVE_COUNT = 3


def find_noise(
    group_by_key: Mapping[str, str], compute_signature: Callable[[str], Signature], seed: int
) -> set[str]:
    """Return the keys of the noise images in `group_by_key`.

    `compute_signature` describes the foreground of an image key, and `seed` seeds the permutations.
    """
    reference_keys = _select_reference_keys(group_by_key)
    reference_groups = [group_by_key[key] for key in reference_keys]
    if len(reference_keys) <= SMOOTHING_NEIGHBOUR_COUNT or len(set(reference_groups)) < 2:
        return set()
    signatures = {key: compute_signature(key) for key in reference_keys}
    references = _ReferenceSet(list(signatures.values()), np.array(reference_groups), seed)
    reference_indices = {key: index for index, key in enumerate(reference_keys)}
    noise_keys: set[str] = set()
    for group, keys in invert_grouping(group_by_key).items():
        scores = [
            references.score_image(
                signatures.get(key) or compute_signature(key), group, reference_indices.get(key)
            )
            for key in keys
        ]
        specificities, outlier_scores = np.transpose(scores)
        is_distinct_group = np.quantile(specificities, 0.25) > DISTINCT_GROUP_THRESHOLD
        specific_threshold = DISTINCT_GROUP_NOISE_THRESHOLD if is_distinct_group else SPECIFIC_NOISE_THRESHOLD
        thresholds = np.where(
            specificities > SPECIFICITY_THRESHOLD, specific_threshold, ISOLATED_NOISE_THRESHOLD
        )
        noise_keys.update(compress(keys, outlier_scores > thresholds))
    return noise_keys


def _select_reference_keys(group_by_key: Mapping[str, str]) -> list[str]:
    """Select up to MAX_REFERENCE_IMAGES keys of `group_by_key`, round-robin over the groups."""
    group_sizes: Counter[str] = Counter()
    rank_in_group = {}
    for key, group in group_by_key.items():
        group_sizes[group] += 1
        rank_in_group[key] = group_sizes[group]
    return sorted(rank_in_group, key=rank_in_group.__getitem__)[:MAX_REFERENCE_IMAGES]


class _ReferenceSet:
    """The images that every image is compared with, and the scales of the two z-scores."""

    def __init__(self, signatures: Sequence[Signature], groups: np.ndarray, seed: int) -> None:
        blocks = [np.stack(vectors) for vectors in zip(*signatures, strict=True)]
        self._block_means = [block.mean(0) for block in blocks]
        self._block_stds = [max(float(np.sqrt(block.var(0).sum())), 1e-6) for block in blocks]
        self._groups = groups
        self._embeddings = np.stack([self._embed_signature(signature) for signature in signatures], 1)
        angular_distances, euclidean_distances = np.stack(
            [self._compute_distances(signature, index) for index, signature in enumerate(signatures)], 1
        )

        self._log_ratios = _compute_log_ratios(angular_distances, groups, groups)
        rng = np.random.default_rng(seed)
        null_specificities = []
        for _ in range(PERMUTATION_COUNT):
            permuted_groups = rng.permutation(groups)
            log_ratios = _compute_log_ratios(angular_distances, permuted_groups, permuted_groups)
            null_specificities.append(_smooth_log_ratios(angular_distances, log_ratios, log_ratios))
        self._null_std = max(float(np.std(null_specificities)), 1e-3)

        specificities = _smooth_log_ratios(angular_distances, self._log_ratios, self._log_ratios)
        is_inlier = specificities <= max(SPECIFICITY_THRESHOLD * self._null_std, np.median(specificities))
        inlier_distances = euclidean_distances[is_inlier][:, is_inlier][np.triu_indices(is_inlier.sum(), 1)]
        self._median_distance = float(np.median(inlier_distances))
        median_deviation = float(np.median(np.abs(inlier_distances - self._median_distance)))
        self._distance_std = max(MAD_TO_STD * median_deviation, 0.05 * self._median_distance)

    def score_image(
        self, signature: Signature, group: str, reference_index: int | None
    ) -> tuple[float, float]:
        """Return the specificity and the outlier score of an image with `signature` in `group`.

        `reference_index` is the image's index in this set, or None if it is not a reference image.
        """
        angular_distances, euclidean_distances = self._compute_distances(signature, reference_index)
        log_ratio = _compute_log_ratios(angular_distances[None], np.array([group]), self._groups)
        match_distance = np.sort(euclidean_distances[self._groups != group])[:MATCH_COUNT].mean()
        specificity = (
            _smooth_log_ratios(angular_distances[None], log_ratio, self._log_ratios)[0] / self._null_std
        )
        return float(specificity), float(match_distance - self._median_distance) / self._distance_std

    def _embed_signature(self, signature: Signature) -> np.ndarray:
        """Standardise `signature`. Return (2, d): with each block L2-normalised, and without.

        The normalised embedding, the direction from the set's mean, separates categories best.
        """
        blocks = zip(signature, self._block_means, self._block_stds, strict=True)
        standardised = [(vector - mean) / std for vector, mean, std in blocks]
        normalised = [image_ops.l2_normalise(vector) for vector in standardised]
        return np.stack([np.concatenate(normalised), np.concatenate(standardised)])

    def _compute_distances(self, signature: Signature, reference_index: int | None) -> np.ndarray:
        """Return the (2, references) distances from `signature` in both embeddings.

        They are positive, and infinite at `reference_index`, so that an image never matches itself.
        """
        differences = self._embeddings - self._embed_signature(signature)[:, None]
        distances = np.linalg.norm(differences, axis=2) + 1e-3
        if reference_index is not None:
            distances[:, reference_index] = np.inf
        return distances


def _compute_log_ratios(
    distances: np.ndarray, groups: np.ndarray, reference_groups: np.ndarray
) -> np.ndarray:
    """Return the (n,) log ratios of each image's mean match distance outside its group to that inside it.

    `distances` is (n, references), `groups` is (n,), and `reference_groups` is (references,).
    """
    is_same_group = groups[:, None] == reference_groups
    partitions = np.sort(
        [np.where(is_same_group, np.inf, distances), np.where(is_same_group, distances, np.inf)], 2
    )
    sizes = np.isfinite(partitions).sum(2)
    # The match count is proportional to the partition's size, so that size alone does not lower the mean.
    match_counts = np.rint(sizes * MATCH_COUNT / np.maximum(sizes.min(0), MATCH_COUNT))
    distance_sums = np.where(np.arange(len(reference_groups)) < match_counts[..., None], partitions, 0).sum(2)
    between_group, within_group = np.where(sizes.all(0), distance_sums / np.maximum(match_counts, 1), 1)
    return np.log(between_group / within_group)


def _smooth_log_ratios(
    distances: np.ndarray, log_ratios: np.ndarray, reference_log_ratios: np.ndarray
) -> np.ndarray:
    """Average the (n,) `log_ratios` with those of the nearest references, giving unscaled specificities."""
    neighbour_indices = np.argsort(distances, 1, kind="stable")[:, :SMOOTHING_NEIGHBOUR_COUNT]
    return (log_ratios + reference_log_ratios[neighbour_indices].sum(1)) / (1 + SMOOTHING_NEIGHBOUR_COUNT)


def compute_pooled_signature(foregrounds: Foregrounds) -> Signature:
    """Return the normalised, area-weighted mean descriptor of `foregrounds`, for learned descriptors."""
    return [image_ops.l2_normalise(foregrounds.areas @ foregrounds.descriptors.astype(np.float32))]


def compute_appearance_signature(image: np.ndarray, label_map: np.ndarray) -> Signature:
    """Describe the colour and texture of the RGB `image`: mean colours alone do not separate categories.

    The histograms cover both the foreground of `label_map` and, as that may be inaccurate, the whole image.
    """
    small_image = image_ops.resize_array(image, image_ops.shrink_shape(image.shape, SIGNATURE_SIDE))
    lab = np.moveaxis(image_ops.convert_to_lab(small_image), 2, 0)
    colour_channels = list(zip(lab, (LIGHTNESS_BIN_EDGES, CHROMA_BIN_EDGES, CHROMA_BIN_EDGES), strict=True))
    octaves = _compute_texture_channels(cv2.cvtColor(small_image, cv2.COLOR_RGB2GRAY).astype(np.float32))
    signature = [_compute_sift_covariance(small_image)]
    for weights in ((label_map > 0).astype(np.float32), np.ones(label_map.shape, np.float32)):
        signature.append(_compute_joint_histogram(colour_channels, weights))
        signature.append(np.concatenate([_compute_joint_histogram(octave, weights) for octave in octaves]))
    return signature


def _compute_texture_channels(grey: np.ndarray) -> list[Sequence[BinnedChannel]]:
    """Compute the energy, coherence and orientation of the structure tensor of `grey`, for each octave."""
    octaves: list[Sequence[BinnedChannel]] = []
    for _ in range(OCTAVE_COUNT):
        dx, dy = cv2.Sobel(grey, -1, 1, 0, scale=1 / 8), cv2.Sobel(grey, -1, 0, 1, scale=1 / 8)
        xx, yy, xy = (cv2.GaussianBlur(product, (0, 0), 2) for product in (dx * dx, dy * dy, dx * dy))
        coherence = np.hypot(xx - yy, 2 * xy) / (xx + yy + 1)
        orientation = np.abs(np.arctan2(2 * xy, xx - yy))
        octaves.append(
            [
                (xx + yy, GRADIENT_ENERGY_BIN_EDGES),
                (coherence, COHERENCE_BIN_EDGES),
                (orientation, ORIENTATION_BIN_EDGES),
            ]
        )
        grey = cv2.pyrDown(grey)
    return octaves


def _compute_joint_histogram(channels: Sequence[BinnedChannel], weights: np.ndarray) -> np.ndarray:
    """Return the L2-normalised square root of the joint histogram of `channels`.

    `weights` is a map of any size that covers the image.
    """
    bin_counts = [len(edges) + 1 for _, edges in channels]
    bin_map = np.ravel_multi_index([np.digitize(values, edges) for values, edges in channels], bin_counts)
    pixel_weights = image_ops.resize_array(weights, bin_map.shape).ravel()
    return image_ops.l2_normalise(
        np.sqrt(np.bincount(bin_map.ravel(), pixel_weights, int(np.prod(bin_counts))))
    )


def _compute_sift_covariance(image: np.ndarray) -> np.ndarray:
    """Return the flattened matrix logarithm of the covariance of `image`'s SIFT, pooled to 2 × 2 cells.

    It describes which gradient orientations occur together.
    """
    pooled = compute_dense_sift(image).reshape(-1, 2, 2, 2, 2, ORIENTATION_COUNT).sum((2, 4))
    covariance = np.cov(np.sqrt(pooled.reshape(len(pooled), -1) / 512), rowvar=False)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return ((eigenvectors * np.log(eigenvalues + 1e-4)) @ eigenvectors.T).ravel()
