"""Ridge regression on patch features, for seeding, the linear model, neighbours and the detector."""

from collections.abc import Sequence

import numpy as np

from coseg.core import image_ops
from coseg.core.scene import Scene

COLOUR_WEIGHT = 0.3  # the norm of a patch's colour features; its token has norm 1
MAX_BLOCK_ROWS = 4096  # bounds the copies that centring makes


def scale_colours(colours: np.ndarray) -> np.ndarray:
    """Convert the uint8 feature `colours` to float32 with the norm COLOUR_WEIGHT."""
    return colours * np.float32(COLOUR_WEIGHT / 255)


def build_patch_features(scene: Scene) -> np.ndarray:
    """Return (rows × columns, d) float32: each patch's normalised token and its colours."""
    tokens, colours = scene.features["token"], scene.features["colours"]
    features = np.concatenate([image_ops.l2_normalise(tokens), scale_colours(colours)], -1)
    return features.reshape(-1, features.shape[-1])


class PatchTable:
    """The patches of several `scenes` in one table, image after image."""

    def __init__(self, scenes: Sequence[Scene]) -> None:
        self.saliency_maps = [scene.features["saliency"] for scene in scenes]
        self.grid_shapes = [saliency.shape for saliency in self.saliency_maps]
        self.image_indices = np.repeat(
            np.arange(len(scenes)), [rows * columns for rows, columns in self.grid_shapes]
        )
        self.features = np.empty(
            (len(self.image_indices), build_patch_features(scenes[0]).shape[1]), np.float32
        )
        for scene, rows in zip(scenes, self.split_by_image(self.features), strict=True):
            rows[:] = build_patch_features(scene)

    def split_by_image(self, values: np.ndarray) -> list[np.ndarray]:
        """Return a view of the per-patch `values` for each image."""
        return np.split(values, np.cumsum([rows * columns for rows, columns in self.grid_shapes])[:-1])

    def compute_fractions(self, label_maps: Sequence[np.ndarray], label_count: int) -> np.ndarray:
        """Return (patches, label_count): the fraction of each patch that each label covers.

        A row sums to less than 1 where `label_maps` are UNKNOWN.
        """
        fraction_maps = (
            image_ops.compute_label_fractions(label_map, label_count, shape)
            for label_map, shape in zip(label_maps, self.grid_shapes, strict=True)
        )
        return np.concatenate([fractions.reshape(label_count, -1).T for fractions in fraction_maps])


def _solve_ridge(gram: np.ndarray, moments: np.ndarray, penalty: float, *, is_centred: bool) -> np.ndarray:
    """Solve the normal equations of weights that sum to 1. `penalty` is in mean feature variances.

    Unless the features are centred, the last of them is the constant 1, whose coefficient is not penalised.
    """
    if is_centred:
        damping = np.full(len(gram), penalty * np.trace(gram) / len(gram) + 1e-9)
    else:
        mean_variance = (np.diag(gram) - gram[-1] ** 2)[:-1].mean()
        damping = np.append(np.full(len(gram) - 1, penalty * mean_variance), 0) + 1e-6
    return np.linalg.solve(gram + np.diag(damping), moments)


class Ridge:
    """Weighted ridge regression on fixed `features` (n, d) in memory, for any targets and penalty."""

    def __init__(self, features: np.ndarray, weights: np.ndarray | None = None) -> None:
        self._features = features
        weights = np.ones(len(features)) if weights is None else weights
        self._weights = (weights / weights.sum()).astype(np.float32)
        self._mean = self._weights @ features
        self._covariance = np.zeros((features.shape[1],) * 2)
        for block in np.array_split(np.flatnonzero(weights), len(features) // MAX_BLOCK_ROWS + 1):
            centred = (features[block] - self._mean) * np.sqrt(self._weights[block, None])
            self._covariance += centred.T @ centred

    def fit_coefficients(self, targets: np.ndarray, penalty: float) -> np.ndarray:
        """Return (d + 1, ...) coefficients, the intercept last. `penalty` is in mean feature variances."""
        targets = targets.astype(np.float32)
        target_mean = self._weights @ targets
        moments = self._features.T @ ((targets - target_mean).T * self._weights).T
        slopes = _solve_ridge(self._covariance, moments, penalty, is_centred=True)
        return np.concatenate([slopes, [target_mean - self._mean @ slopes]]).astype(np.float32)

    def fit_predict(self, targets: np.ndarray, penalty: float) -> np.ndarray:
        """Fit `targets`, and return the predictions for the same rows."""
        return apply_coefficients(self._features, self.fit_coefficients(targets, penalty))


def compute_normal_equations(features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return both sides (d + 1, d + 1 + outputs) of the normal equations, which add up over batches.

    The last column of `features` (n, d + 1) must be 1.
    """
    root_weights = np.sqrt(weights, dtype=np.float32)[:, None]
    weighted = features * root_weights
    moments = weighted.T @ (targets * root_weights).astype(np.float32)
    return np.hstack([weighted.T @ weighted, moments]).astype(np.float64)


def solve_normal_equations(equations: np.ndarray, penalty: float) -> np.ndarray:
    """Return (d + 1, outputs) coefficients for a sum of `compute_normal_equations`."""
    size = len(equations)
    gram, moments = np.hsplit(equations / max(equations[-1, size - 1], 1e-9), [size])
    return _solve_ridge(gram, moments, penalty, is_centred=False).astype(np.float32)


def apply_coefficients(features: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Apply (d + 1, ...) `coefficients`, the intercept last, to (n, d) `features`."""
    return features @ coefficients[:-1] + coefficients[-1]


def fit_label_scores(
    features: np.ndarray, label_fractions: np.ndarray, weights: np.ndarray, balance: float, penalty: float
) -> np.ndarray:
    """Return (d + 1, labels) coefficients that score each label near 1 on its patches and near 0 elsewhere.

    A row of `label_fractions` (n, labels) sums to the known fraction of its patch. A `balance` of 1 weighs
    all labels equally, however few patches they have, and 0 weighs all patches equally.
    """
    label_masses = weights @ label_fractions
    label_weights = (label_masses.max() / np.maximum(label_masses, 1.0)) ** balance
    targets = label_fractions / np.maximum(label_fractions.sum(1, keepdims=True), 1e-6)
    ridge = Ridge(features, weights * (label_fractions @ label_weights))
    coefficients = ridge.fit_coefficients(targets, penalty)
    coefficients[-1, label_masses == 0] = -1  # a label with no example never has the highest score
    return coefficients
