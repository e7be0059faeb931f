"""The default unsupervised seeds: the salient objects that recur across a set of images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from coseg.core.scene import Scene, Seeds
from coseg.core.structures import BACKGROUND, MAX_TINY_SET_SIZE, UNKNOWN
from coseg.models.ridge import PatchTable, Ridge
from coseg.seeding.model_selection import are_distinct_classes
from coseg.seeding.modes import (
    MIN_CONFIDENT_MATCH_FRACTION,
    add_secondary_mode,
    assign_patches,
    find_cross_image_matches,
    find_modes,
    refine_modes,
)
from coseg.seeding.salient_patches import (
    SalientPatches,
    cluster_into_parts,
    compute_interior_saliency,
    compute_objectness,
    select_salient_patches,
)

MIN_FOREGROUND_OBJECTNESS = 0.3
MIN_SEED_OBJECTNESS = 0.4  # a mode's patches below this may be halo, shadow or smoke, and become UNKNOWN
# A mode is retained if this fraction or this number of its images have a match in another image.
MIN_MATCH_FRACTION = 0.25
MIN_MATCH_COUNT = 4


class _PatchClustering(NamedTuple):
    """An assignment of all patches to K modes."""

    patch_labels: np.ndarray  # (patches,) uint8: BACKGROUND or 1..K
    confident_patches: list[SalientPatches]  # the foreground patches of at least MIN_SEED_OBJECTNESS
    matches_by_mode: list[np.ndarray]  # the results of `find_cross_image_matches`


def find_saliency_seeds(
    scenes: Sequence[Scene], min_classes: int, max_classes: int, rng: np.random.Generator
) -> Seeds:
    """Seed `scenes` with as many recurring classes as are distinct, in `min_classes`..`max_classes`.

    A class may occur in no image.
    """
    search = _ModeSearch(scenes, int(rng.integers(2**32)))
    best_count, best_clustering = min_classes, search.cluster_patches(min_classes)
    for mode_count in range(min_classes + 1, max_classes + 1):
        clustering = search.cluster_patches(mode_count)
        if (
            clustering
            and all(matches.mean() >= MIN_CONFIDENT_MATCH_FRACTION for matches in clustering.matches_by_mode)
            and are_distinct_classes(clustering.confident_patches, mode_count)
        ):
            best_count, best_clustering = mode_count, clustering
        elif mode_count > best_count + 1:  # two consecutive counts were rejected
            break
    labels_by_image = search.patches.split_by_image(search.compute_seed_labels(best_clustering))
    images = zip(scenes, labels_by_image, search.patches.grid_shapes, strict=True)
    return Seeds(best_count, {scene.key: labels.reshape(grid_shape) for scene, labels, grid_shape in images})


class _ModeSearch:
    """The patch features, saliency and objectness of a set, which are reused for every candidate K."""

    def __init__(self, scenes: Sequence[Scene], random_seed: int) -> None:
        self.patches = PatchTable(scenes)
        self._random_seed = random_seed
        self._embedding_width = scenes[0].features["token"].shape[-1]
        self._tokens = self.patches.features[:, : self._embedding_width]  # a view without the colour features
        self._ridge = Ridge(self.patches.features)
        self._saliency = compute_interior_saliency(self.patches)
        self._objectness = compute_objectness(self.patches, self._ridge)

    def cluster_patches(self, mode_count: int) -> _PatchClustering | None:
        """Assign the patches to `mode_count` modes, or return None if no patch, or every patch, is salient.

        The first pass rejects the objects that do not recur. The second re-estimates the background
        token with those objects in it.
        """
        foreground, modes = self._objectness > MIN_FOREGROUND_OBJECTNESS, None
        last_pass: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        for _ in range(2):
            if last_pass:
                foreground = self._ridge.fit_predict(last_pass[0] > 0, 1.0) > 0.5
            if foreground.all() or not (foreground * self._saliency).any():
                break
            background_weights = (~foreground / (~foreground).sum()).astype(np.float32)
            background_token = (background_weights @ self.patches.features)[: self._embedding_width]
            # With more modes, the root gives less salient objects more weight against the dominant one.
            weights = foreground * self._saliency ** (1 / mode_count)
            selections = select_salient_patches(self.patches, self._tokens, background_token, weights)
            parts = cluster_into_parts(selections)
            if modes is None:
                modes = find_modes(parts, mode_count, np.random.default_rng(self._random_seed))
                if mode_count == 1:
                    modes = add_secondary_mode(selections, parts, modes[0])
            else:
                # A displaced dominant mode has no parts in the second pass, so it stays fixed.
                modes[:mode_count] = refine_modes(parts, modes)[:mode_count]
            patch_labels = assign_patches(self._tokens, background_token, parts, modes)
            patch_labels[patch_labels > mode_count] = BACKGROUND
            last_pass = patch_labels, background_token, modes[:mode_count]
            del selections  # free the directions before the next pass allocates its own
        return last_pass and self._evaluate_recurrence(*last_pass)

    def _evaluate_recurrence(
        self, patch_labels: np.ndarray, background_token: np.ndarray, modes: np.ndarray
    ) -> _PatchClustering:
        confident_labels = patch_labels * (self._objectness >= MIN_SEED_OBJECTNESS)
        selections = select_salient_patches(self.patches, self._tokens, background_token, confident_labels)
        image_count = len(self.patches.grid_shapes)
        matches_by_mode = [
            find_cross_image_matches(selections, class_index, mode, image_count)
            for class_index, mode in enumerate(modes, 1)
        ]
        return _PatchClustering(patch_labels, selections, matches_by_mode)

    def compute_seed_labels(self, clustering: _PatchClustering | None) -> np.ndarray:
        """Return the (patches,) uint8 labels of `clustering`, with non-recurring modes as background."""
        if clustering is None:
            return np.zeros(len(self._objectness), np.uint8)
        is_recurring = [
            matches.mean() >= MIN_MATCH_FRACTION or matches.sum() >= MIN_MATCH_COUNT
            for matches in clustering.matches_by_mode
        ]
        patch_labels = clustering.patch_labels
        seed_labels = patch_labels * np.append(False, is_recurring)[patch_labels]
        if len(self.patches.grid_shapes) <= MAX_TINY_SET_SIZE and not all(is_recurring):
            # There are too few images to test recurrence, so every salient patch is foreground.
            foreground = self._objectness > MIN_FOREGROUND_OBJECTNESS
            seed_labels = np.where(foreground, np.maximum(patch_labels, 1), patch_labels)
        is_uncertain = (seed_labels > 0) & (self._objectness < MIN_SEED_OBJECTNESS)
        return np.where(is_uncertain, UNKNOWN, seed_labels).astype(np.uint8)
