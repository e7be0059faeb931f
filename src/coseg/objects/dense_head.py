"""The dense head: a ridge regression of each patch's class scores and normalised distance transform."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from coseg.core import image_ops
from coseg.core.masks import compute_cell_fractions, compute_distance_transform, find_class_components
from coseg.models.ridge import compute_normal_equations, scale_colours, solve_normal_equations
from coseg.objects.inputs import PatchFeatures
from coseg.objects.stage_results import DenseTargets, Loaders, NamedArrays

RIDGE_PENALTY = 0.2  # in mean feature variances
CLASS_BALANCE = 0.5  # 0..1: how far rare classes are upweighted
CONTEXT_DIMENSIONS = 48  # principal axes, onto which each of a patch's four neighbours is projected
CONTEXT_WEIGHT = 0.5
FOLD_COUNT = 8
MAX_TARGET_GAIN = 8.0
# A fit to examples alone.
EXAMPLE_RIDGE_PENALTY = 50.0
UNKNOWN_MASS = 2.0  # the total weight of unknown patches, as background, in that of all classes
MAX_SAMPLED_PATCHES = 10_000
BACKGROUND_QUANTILE = 0.25  # of a class's scores, which is taken as 0


@dataclass(frozen=True)
class DensePrediction:
    class_scores: np.ndarray  # (K, h, w), of any size: near 1 on a class; their sum is near 1 on any object
    distance_map: np.ndarray  # (rows, columns): near 1 at an instance's centre, and 0 on its contour

    @classmethod
    def from_semantic_mask(
        cls, semantic_mask: np.ndarray, class_count: int, grid_shape: image_ops.Shape
    ) -> DensePrediction:
        """Derive both maps without a dense head. Scores keep the mask's size, for thin objects."""
        distance_map = np.zeros(semantic_mask.shape, np.float32)
        for _, component in find_class_components(semantic_mask):
            distances = compute_distance_transform(component.pixels)
            distance_map[component.roi] += distances / distances.max()
        fractions = image_ops.compute_label_fractions(semantic_mask, class_count + 1, semantic_mask.shape)
        return cls(fractions[1:], image_ops.resize_array(distance_map, grid_shape))


@dataclass(frozen=True)
class DenseHead:
    context_axes: np.ndarray  # (embedding_width, CONTEXT_DIMENSIONS)
    coefficients: np.ndarray  # (d + 1, K + 1), for new images
    held_out_coefficients: np.ndarray  # (folds, d + 1, K + 1): each fitted without that fold's images
    fingerprints: np.ndarray  # (images,) uint32: the checksum of each training image's tokens
    is_untrained: np.ndarray  # (K,) bool: the classes that have no annotated instance
    is_from_examples: bool = False

    def predict_maps(
        self, patches: PatchFeatures, semantic_mask: np.ndarray | None = None, semantic_weight: float = 0.0
    ) -> DensePrediction:
        """Score a training image with its held-out fit. An untrained class takes its `semantic_mask`."""
        matches = np.flatnonzero(self.fingerprints == _compute_fingerprint(patches))
        coefficients = (
            self.held_out_coefficients[matches[0] % FOLD_COUNT] if len(matches) else self.coefficients
        )
        scores = _build_design_matrix(patches, self.context_axes) @ coefficients
        if (
            self.is_from_examples
        ):  # its classes are not exclusive, so their sum would not be a foreground score
            scores[:, :-1] *= scores[:, :-1] == scores[:, :-1].max(1, keepdims=True)
        if semantic_mask is not None:
            fractions = _compute_patch_fractions(semantic_mask, patches, scores.shape[1] - 1)[:, 1:]
            weights = np.maximum(
                np.float32(semantic_weight), fractions[:, self.is_untrained].sum(1, keepdims=True)
            )
            scores[:, :-1] += weights * (fractions - scores[:, :-1])
        maps = scores.T.reshape(-1, *patches.grid_shape)
        return DensePrediction(maps[:-1], maps[-1])

    def to_arrays(self) -> NamedArrays:
        return {
            "axes": self.context_axes,
            "coefficients": self.coefficients,
            "held_out": self.held_out_coefficients,
            "fingerprints": self.fingerprints,
            "untaught": self.is_untrained,
            "is_from_examples": np.array(self.is_from_examples),
        }

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> DenseHead:
        return cls(
            arrays["axes"],
            arrays["coefficients"],
            arrays["held_out"],
            arrays["fingerprints"],
            arrays["untaught"],
            bool(arrays["is_from_examples"]),
        )


def fit_dense_head(annotated: Loaders[DenseTargets], class_count: int) -> DenseHead:
    """Fit to the `annotated` images. Only their normal equations are kept, so memory is constant."""
    context_axes, label_masses = _compute_statistics((load() for load in annotated), class_count)
    label_weights = ((label_masses.max() / np.maximum(label_masses, 1.0)) ** CLASS_BALANCE).astype(np.float32)
    fold_count = min(FOLD_COUNT, len(annotated))
    fold_equations: list[np.ndarray] = [np.zeros(())] * fold_count
    fingerprints = []
    for index, load in enumerate(annotated):
        targets = load()
        fractions, distances = _render_targets(targets, class_count)
        equations = compute_normal_equations(
            _build_design_matrix(targets.patches, context_axes),
            np.column_stack([fractions[:, 1:], distances]),
            targets.weights.ravel() * (fractions @ label_weights),
        )
        fold_equations[index % fold_count] = fold_equations[index % fold_count] + equations
        fingerprints.append(_compute_fingerprint(targets.patches))
    total_equations = np.sum(fold_equations, 0)
    coefficients = solve_normal_equations(total_equations, RIDGE_PENALTY)

    def fit_without_fold(fold: np.ndarray) -> np.ndarray:
        remainder = total_equations - fold
        has_foreground = remainder[-1, -class_count - 1 : -1].sum() > 1e-3  # else the fold has every instance
        return solve_normal_equations(remainder, RIDGE_PENALTY) if has_foreground else coefficients

    held_out = np.stack([fit_without_fold(fold) for fold in fold_equations])
    return DenseHead(
        context_axes, coefficients, held_out, np.array(fingerprints, np.uint32), label_masses[1:] == 0
    )


def fit_head_to_examples(images: Sequence[DenseTargets], class_count: int) -> DenseHead:
    """Fit to `images` that are mostly unknown, taking what is unknown as background of a small weight.

    Each output is then scaled so that the examples have their target value on average, and the background 0.
    """
    context_axes, label_masses = _compute_statistics(images, class_count)
    class_weights = 1 / np.maximum(label_masses[1:], 0.1)
    unknown_weight = UNKNOWN_MASS * class_count / sum(image.weights.size for image in images)
    equations, example_sums, samples = np.zeros(()), np.zeros(()), []
    for image in images:
        design = _build_design_matrix(image.patches, context_axes)
        fractions, distances = _render_targets(image, class_count)
        targets = np.column_stack([fractions[:, 1:], distances])
        weights = np.maximum(fractions[:, 1:] @ class_weights, unknown_weight)
        equations = equations + compute_normal_equations(design, targets, weights)
        example_sums = example_sums + targets.T @ np.column_stack([design, targets])
        samples.append(design[:: 1 + len(design) * len(images) // MAX_SAMPLED_PATCHES].copy())
    coefficients = solve_normal_equations(equations, EXAMPLE_RIDGE_PENALTY)
    coefficients[-1] -= np.quantile(np.concatenate(samples) @ coefficients, BACKGROUND_QUANTILE, axis=0)
    design_sums, target_sums = np.hsplit(example_sums, [len(coefficients)])
    coefficients *= np.diag(target_sums) / np.maximum(np.diag(design_sums @ coefficients), 1e-9)
    no_folds = np.zeros((0, *coefficients.shape), np.float32), np.zeros(0, np.uint32)
    return DenseHead(context_axes, coefficients, *no_folds, label_masses[1:] == 0, is_from_examples=True)


def _render_targets(targets: DenseTargets, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each patch's label fractions (patches, K + 1) and distance. Smaller instances are in front.

    Both are scaled up on an instance that fills no patch, so that a thin object scores like any other.
    """
    instances, patches = targets.instances, targets.patches
    ordered = instances[np.argsort([-mask.area for mask in instances.masks], kind="stable")]
    distance_map, gains = np.zeros(instances.image_shape, np.float32), np.ones(patches.grid_shape, np.float32)
    for mask in ordered.masks:
        distances = compute_distance_transform(mask.pixels)
        distance_map[mask.roi][mask.pixels] = distances[mask.pixels] / distances.max(initial=1)
        roi, coverage = compute_cell_fractions(mask, instances.image_shape, patches.grid_shape)
        gains[roi][coverage > 0] = min(1 / coverage.max(), MAX_TARGET_GAIN)
    fractions = _compute_patch_fractions(ordered.to_label_map(), patches, class_count)
    gains = np.minimum(gains.ravel(), 1 / np.maximum(1 - fractions[:, 0], 1e-6))
    fractions[:, 1:] *= gains[:, None]
    fractions[:, 0] = np.maximum(1 - fractions[:, 1:].sum(1), 0)
    return fractions, gains * image_ops.resize_array(distance_map, patches.grid_shape).ravel()


def _compute_fingerprint(patches: PatchFeatures) -> int:
    return zlib.crc32(patches.tokens.tobytes())


def _compute_patch_fractions(label_map: np.ndarray, patches: PatchFeatures, class_count: int) -> np.ndarray:
    """Return (patches, K + 1): the fraction of each patch that each label of `label_map` covers."""
    fractions = image_ops.compute_label_fractions(label_map, class_count + 1, patches.grid_shape)
    return fractions.reshape(class_count + 1, -1).T


def _compute_statistics(images: Iterable[DenseTargets], class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal axes of the foreground tokens, and the patch count (K + 1,) of each label."""
    label_masses, scatter = np.zeros(class_count + 1), np.zeros(())
    for targets in images:
        fractions = _compute_patch_fractions(targets.instances.to_label_map(), targets.patches, class_count)
        label_masses += targets.weights.ravel() @ fractions
        tokens = image_ops.l2_normalise(targets.patches.tokens).reshape(len(fractions), -1)
        foreground_tokens = tokens[fractions[:, 0] < 1] - tokens.mean(0)
        scatter = scatter + foreground_tokens.T @ foreground_tokens
    return np.linalg.eigh(scatter)[1][:, -CONTEXT_DIMENSIONS:].astype(np.float32), label_masses


def _build_design_matrix(patches: PatchFeatures, context_axes: np.ndarray) -> np.ndarray:
    """Return (patches, d + 1): the token, the colours, each neighbour's projection and cosine, and a 1."""
    tokens, (rows, columns) = image_ops.l2_normalise(patches.tokens), patches.grid_shape
    padded = np.pad(tokens, ((1, 1), (1, 1), (0, 0)), mode="edge")
    projected = padded @ (context_axes * np.float32(CONTEXT_WEIGHT))
    parts = [tokens, scale_colours(patches.colours)]
    for y, x in ((0, 1), (1, 0), (1, 2), (2, 1)):
        shifted = np.s_[y : y + rows, x : x + columns]
        cosines = np.einsum("yxd,yxd->yx", tokens, padded[shifted])
        parts += [projected[shifted], CONTEXT_WEIGHT * cosines[..., None]]
    return np.concatenate([*parts, np.ones((rows, columns, 1), np.float32)], -1).reshape(rows * columns, -1)
