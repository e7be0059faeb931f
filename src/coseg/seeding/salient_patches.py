"""Class-agnostic objectness, and the salient patches among which recurring objects are searched for.

A patch's *direction* is its token minus the mean background token, L2-normalised. The subtraction removes
the context that all patches of a scene have in common.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.models.ridge import PatchTable, Ridge

BORDER_SALIENCY = -0.5  # the regression target on an image's border, which subjects seldom touch
OBJECTNESS_RIDGE_PENALTY = 3.0  # strong regularisation generalises the attention on a face to the body
PARTS_PER_IMAGE = 8
KMEANS_ITERATIONS = 3
MIN_IMAGE_SALIENCY = 3.0  # in fully salient patches; an image with less has a total mass below 1


@dataclass(frozen=True)
class SalientPatches:
    """A selection of n patches of one image."""

    value_map: np.ndarray  # (rows, columns): a weight or a class index on the n patches, and 0 elsewhere
    image_tokens: np.ndarray  # (rows × columns, d): a view, since a copy would double the memory
    directions: np.ndarray  # (n, d)

    @property
    def values(self) -> np.ndarray:
        """The (n,) weights or class indices."""
        return self.value_map[self.value_map > 0]

    def get_tokens(self, indices: np.ndarray) -> np.ndarray:
        """Return the (len(indices), d) uncentred tokens at `indices`, which are in 0..n-1."""
        return self.image_tokens[np.flatnonzero(self.value_map > 0)[indices]]

    def select_class(self, class_index: int) -> SalientPatches:
        """Return the patches whose value is `class_index`."""
        value_map = self.value_map * (self.value_map == class_index)
        return SalientPatches(value_map, self.image_tokens, self.directions[self.values == class_index])


@dataclass(frozen=True)
class ObjectParts:
    """Clusters of salient patches, pooled over a set of images."""

    directions: np.ndarray  # (n, d), of unit length
    masses: np.ndarray  # (n,): those of one image sum to about 1, so that recurrence outweighs area


def compute_interior_saliency(patches: PatchTable, border_value: float = 0.0) -> np.ndarray:
    """Return the (patches,) saliency of `patches`, with `border_value` on each image's border."""
    masked_maps = [np.full_like(saliency, border_value) for saliency in patches.saliency_maps]
    for masked_map, saliency in zip(masked_maps, patches.saliency_maps, strict=True):
        interior = tuple(slice(1, -1) if length > 2 else slice(None) for length in saliency.shape)
        masked_map[interior] = saliency[interior]
    return np.concatenate([masked_map.ravel() for masked_map in masked_maps])


def compute_objectness(patches: PatchTable, ridge: Ridge) -> np.ndarray:
    """Regress saliency on the features of `patches`, on which `ridge` must be built.

    Returns (patches,): near 1 for patches similar to those that are salient across the set, else near 0.
    """
    saliency = ridge.fit_predict(
        compute_interior_saliency(patches, BORDER_SALIENCY), OBJECTNESS_RIDGE_PENALTY
    )
    levels = (np.clip(saliency, 0, 1) * 255).astype(np.uint8)
    threshold = cv2.threshold(levels, 0, 255, cv2.THRESH_OTSU)[0]
    return ridge.fit_predict(levels > threshold, OBJECTNESS_RIDGE_PENALTY)


def compute_directions(tokens: np.ndarray, background_token: np.ndarray) -> np.ndarray:
    """Centre `tokens` (n, d) on `background_token` (d,), and L2-normalise them."""
    return image_ops.l2_normalise(tokens - background_token)


def select_salient_patches(
    patches: PatchTable, tokens: np.ndarray, background_token: np.ndarray, values: np.ndarray
) -> list[SalientPatches]:
    """Select the `patches` whose `values` (patches,) are positive, for each image that has any.

    Their directions are computed from `tokens` (patches, d) and `background_token` (d,).
    """
    images = zip(
        patches.split_by_image(tokens), patches.split_by_image(values), patches.grid_shapes, strict=True
    )
    return [
        SalientPatches(
            image_values.reshape(grid_shape),
            image_tokens,
            compute_directions(image_tokens[image_values > 0], background_token),
        )
        for image_tokens, image_values, grid_shape in images
        if image_values.any()
    ]


def cluster_into_parts(selections: Sequence[SalientPatches]) -> ObjectParts:
    """Cluster each of `selections`, whose values are weights, into at most PARTS_PER_IMAGE parts."""
    directions, masses = [], []
    for selection in selections:
        weights = selection.values / max(selection.values.sum(), MIN_IMAGE_SALIENCY)
        memberships = _cluster_directions(selection.directions, PARTS_PER_IMAGE) * weights
        directions.append(image_ops.l2_normalise(memberships @ selection.directions))
        masses.append(memberships.sum(1))
    return ObjectParts(np.concatenate(directions), np.concatenate(masses))


def encode_one_hot(cluster_indices: np.ndarray, cluster_count: int) -> np.ndarray:
    """Encode `cluster_indices` (n,) as a (cluster_count, n) float32 membership matrix."""
    return (cluster_indices == np.arange(cluster_count)[:, None]).astype(np.float32)


def _cluster_directions(directions: np.ndarray, max_cluster_count: int) -> np.ndarray:
    """Run spherical k-means on `directions` (n, d), with farthest-point initialisation.

    Returns the (clusters, n) one-hot memberships of at most `max_cluster_count` non-empty clusters.
    """
    centre_indices = [int(np.argmax(directions @ directions.mean(0)))]
    max_cosines = directions @ directions[centre_indices[0]]
    while len(centre_indices) < min(max_cluster_count, len(directions)):
        centre_indices.append(int(max_cosines.argmin()))
        max_cosines = np.maximum(max_cosines, directions @ directions[centre_indices[-1]])
    centres = directions[centre_indices]
    for _ in range(KMEANS_ITERATIONS):
        memberships = encode_one_hot((directions @ centres.T).argmax(1), len(centres))
        centres = image_ops.l2_normalise(memberships @ directions)
    return memberships[memberships.any(1)]
