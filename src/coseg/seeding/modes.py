"""Find the modes of a set's salient patches, one for each foreground, and test whether they recur.

A *mode* is a unit vector around which the directions of object parts cluster. Recurrence is tested by a
vote in which every image has the same weight: its *vote* is the mean of its patches nearest to the mode.
"""

from collections.abc import Sequence

import numpy as np

from coseg.core import image_ops
from coseg.core.structures import MAX_TINY_SET_SIZE
from coseg.seeding.diversity import rank_by_diversity
from coseg.seeding.salient_patches import ObjectParts, SalientPatches, compute_directions, encode_one_hot

# Mode search
WEIGHT_EXPONENT = 2  # a part's weight on its mode is proportional to this power of their cosine
AFFINITY_EXPONENT = 4  # the power of the cosine that links two parts in diversity ranking
RELATIVE_GROUND_CONDUCTANCES = (0.3, 1.0, 3.0)  # times the mean degree; each gives one initialisation
RANDOM_INITIALISATION_COUNT = 8
REFINEMENT_ITERATIONS = 10
MIN_RELATIVE_PATCH_COSINE = 0.49  # of a patch to its mode, relative to the mean of the mode's parts
PATCH_BLOCK_SIZE = 1024  # bounds the size of temporary copies

# Recurrence
PATCHES_PER_VOTE = 12
VOTE_ITERATIONS = 15
MIN_RELATIVE_VOTE_COSINE = 0.6  # for an image to contain a mode; relative to the images' 90th percentile
MIN_SECONDARY_IMAGE_RATIO = 1.4  # images that contain a secondary mode, per image with the dominant one
MIN_MEDIAN_VOTE_COSINE = 0.2  # between the votes of two images; unrelated objects reach 0.12
# The maximum cosine between unrelated images grows with the logarithm of their number.
CHANCE_COSINE_INTERCEPT = 0.36
CHANCE_COSINE_SLOPE = 0.05
MIN_CONFIDENT_MATCH_FRACTION = 0.6  # of a mode's images with a match, for it to recur with confidence


def find_modes(parts: ObjectParts, mode_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the (mode_count, d) modes that fit `parts` best, out of several initialisations."""

    def compute_objective(modes: np.ndarray) -> float:
        return parts.masses @ _find_nearest_modes(parts, modes)[1] ** (WEIGHT_EXPONENT + 1)

    initialisations = _select_initialisations(parts, mode_count, rng)
    candidates = [refine_modes(parts, parts.directions[part_indices]) for part_indices in initialisations]
    return max(candidates, key=compute_objective)


def refine_modes(parts: ObjectParts, modes: np.ndarray) -> np.ndarray:
    """Iteratively move each of `modes` (K, d) to the weighted mean of its nearest `parts`.

    Distant parts have little weight, so an object that occurs once attracts no mode.
    """
    for _ in range(REFINEMENT_ITERATIONS):
        modes = image_ops.l2_normalise(_compute_part_weights(parts, modes) @ parts.directions)
    return modes


def assign_patches(
    tokens: np.ndarray, background_token: np.ndarray, parts: ObjectParts, modes: np.ndarray
) -> np.ndarray:
    """Assign each of `tokens` (patches, d), centred on `background_token`, to the nearest of `modes` (K, d).

    Returns (patches,) uint8 in 1..K, or 0 where a patch is much farther from its mode than the mode's
    `parts` are.
    """
    weights = _compute_part_weights(parts, modes)
    mean_cosines = (weights @ _find_nearest_modes(parts, modes)[1] + 1e-9) / (weights.sum(1) + 1e-9)
    blocks = np.array_split(tokens, len(tokens) // PATCH_BLOCK_SIZE + 1)
    cosines = np.concatenate([compute_directions(block, background_token) @ modes.T for block in blocks])
    mode_indices = cosines.argmax(1)
    is_inlier = cosines.max(1) > MIN_RELATIVE_PATCH_COSINE * mean_cosines[mode_indices]
    return np.where(is_inlier, mode_indices + 1, 0).astype(np.uint8)


def _select_initialisations(parts: ObjectParts, mode_count: int, rng: np.random.Generator) -> list[list[int]]:
    """Return several lists of `mode_count` indices into `parts`: by diversity ranking, and at random."""
    similarity = np.maximum(parts.directions @ parts.directions.T, 0) ** AFFINITY_EXPONENT
    similarity *= np.outer(parts.masses, parts.masses / parts.masses.mean())
    np.fill_diagonal(similarity, 0)
    mean_degree = float(similarity.sum(1).mean()) + 1e-9
    ranked = [
        rank_by_diversity(similarity, parts.masses, conductance * mean_degree, mode_count)[0]
        for conductance in RELATIVE_GROUND_CONDUCTANCES
    ]
    probabilities = parts.masses.astype(np.float64) / parts.masses.sum(dtype=np.float64)
    sampled = [
        rng.choice(len(probabilities), mode_count, p=probabilities).tolist()
        for _ in range(RANDOM_INITIALISATION_COUNT)
    ]
    return ranked + sampled


def _compute_part_weights(parts: ObjectParts, modes: np.ndarray) -> np.ndarray:
    """Return (K, n): the weight of each of `parts` on the nearest of `modes`, and 0 on the others."""
    mode_indices, cosines = _find_nearest_modes(parts, modes)
    return encode_one_hot(mode_indices, len(modes)) * (parts.masses * cosines**WEIGHT_EXPONENT)


def _find_nearest_modes(parts: ObjectParts, modes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of `parts`, the index of the nearest of `modes` and their cosine, clipped at 0."""
    cosines = parts.directions @ modes.T
    return cosines.argmax(1), np.maximum(cosines.max(1), 0)


def find_cross_image_matches(
    selections: Sequence[SalientPatches], class_index: int, mode: np.ndarray, image_count: int
) -> np.ndarray:
    """Test whether each image's vote for `mode` (d,) matches the vote of another image.

    Returns (n,) bool for the n `selections` that contain `class_index`, or one False if n < 2.
    `image_count` is the size of the whole set, which determines the chance level.
    """
    class_selections = [
        selection.select_class(class_index) for selection in selections if class_index in selection.values
    ]
    if len(class_selections) < 2:
        return np.zeros(1, bool)
    return _exceeds_chance_level(_compute_vote_similarity(class_selections, mode), image_count)


def add_secondary_mode(
    selections: Sequence[SalientPatches], parts: ObjectParts, dominant_mode: np.ndarray
) -> np.ndarray:
    """Search `selections` for a less salient mode that far more images contain than `dominant_mode` (d,).

    An example is people in every image, a few of whom ride bicycles. Returns (2, d) with the secondary
    mode first, or (1, d) with `dominant_mode` alone.

    The vote always converges to some mode, so that mode is verified on the `parts` that remain for it: in
    a set of one object it is only a part of the object, and among unrelated objects their common component.
    """
    if len(selections) <= MAX_TINY_SET_SIZE:
        return dominant_mode[None]
    secondary_mode = dominant_mode
    for _ in range(VOTE_ITERATIONS):
        secondary_mode = image_ops.l2_normalise(_compute_votes(selections, secondary_mode).sum(0))
    modes = np.stack([secondary_mode, dominant_mode])
    residual_mode = refine_modes(parts, modes)[0]  # without the parts that are nearer to the dominant mode
    dominant_image_count = _count_images_with_mode(selections, dominant_mode)
    if _count_images_with_mode(selections, residual_mode) > MIN_SECONDARY_IMAGE_RATIO * dominant_image_count:
        similarity = _compute_vote_similarity(selections, residual_mode)
        if (
            np.nanmedian(similarity) > MIN_MEDIAN_VOTE_COSINE
            and _exceeds_chance_level(similarity, len(selections)).mean() >= MIN_CONFIDENT_MATCH_FRACTION
        ):
            return modes
    return dominant_mode[None]


def _exceeds_chance_level(similarity: np.ndarray, image_count: int) -> np.ndarray:
    """Return (n,) bool: whether each row of `similarity` exceeds what `image_count` random images reach."""
    return np.nanmax(similarity, 1) > CHANCE_COSINE_INTERCEPT + CHANCE_COSINE_SLOPE * np.log(image_count)


def _find_voting_patches(selection: SalientPatches, mode: np.ndarray) -> np.ndarray:
    """Return the indices of the PATCHES_PER_VOTE patches of `selection` that are nearest to `mode`."""
    return np.argsort(selection.directions @ -mode, kind="stable")[:PATCHES_PER_VOTE]


def _compute_votes(selections: Sequence[SalientPatches], mode: np.ndarray) -> np.ndarray:
    """Return (n, d): the unit mean direction of the patches nearest to `mode` in each of `selections`."""
    votes = [selection.directions[_find_voting_patches(selection, mode)].mean(0) for selection in selections]
    return image_ops.l2_normalise(np.stack(votes))


def _count_images_with_mode(selections: Sequence[SalientPatches], mode: np.ndarray) -> int:
    cosines = _compute_votes(selections, mode) @ mode
    return int(np.sum(cosines > MIN_RELATIVE_VOTE_COSINE * np.quantile(cosines, 0.9)))


def _compute_vote_similarity(selections: Sequence[SalientPatches], mode: np.ndarray) -> np.ndarray:
    """Return the (n, n) cosines between the votes of `selections` for `mode`, with NaN on the diagonal.

    It uses uncentred tokens, whose cosines are comparable between sets and so with fixed thresholds.
    """
    tokens = [selection.get_tokens(_find_voting_patches(selection, mode)).mean(0) for selection in selections]
    votes = image_ops.l2_normalise(np.stack(tokens))
    return np.where(np.eye(len(votes), dtype=bool), np.nan, votes @ votes.T)
