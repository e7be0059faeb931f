"""Score proposals, whatever their source: the geometric mean of their appearance and their fit.

Appearance is a kernel ridge regression on embeddings, to which background, parts and unions are negatives.
Fit is a forest on the features and that regression's held-out scores, or a fixed prior without one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Self

import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.structures import ClassIndex
from coseg.objects.forest import Forest, fit_forest
from coseg.objects.proposal_features import get_feature, get_log_areas, get_token_width
from coseg.objects.stage_results import NamedArrays, ProposalTargets

KERNEL_GAMMA = 0.5  # in exp(-gamma d²)
KERNEL_PENALTY = 0.5  # of a row of weight 1
RING_WEIGHT = 0.5  # the norm of the ring's token, beside a mean token of norm 1
DEFAULT_MAX_SUPPORT_COUNT = 2000  # rows of the kernel regression, whose cost is cubic in them
MATCH_SAMPLING_ODDS = 4  # of a matching proposal, against any other, where there are too many rows
MAX_FOREST_ROWS = 10_000
# The IoUs between which a target rises from 0 to 1.
KERNEL_TARGET_RAMP = (0.3, 0.7)
FOREST_TARGET_RAMP = (0.35, 0.8)
PRIOR_SCORE_RAMP = (0.1, 0.7)  # likewise, the prior in the mean foreground score
PRIOR_STRENGTH = 10  # with this many annotated instances, the forest and the prior weigh the same
CALIBRATION_MIDPOINT = 0.22  # the score of an instance that is as often right as wrong
CALIBRATION_SLOPE = 2.0  # of the log odds in the log score
# A fit to examples alone.
EXAMPLE_WEIGHT = 3.0
UNKNOWN_WEIGHT = 0.03  # of an unknown proposal, as a negative
MAX_NEGATIVE_PRIOR = 0.1  # an unknown proposal with a higher prior score is no negative
SIZE_EVIDENCE = 0.25  # the appearance score that a proposal gains for having the examples' size
SIZE_TOLERANCE = 1.5  # the difference in log area at which it gains half of that
REFERENCE_SCORE = 0.6  # to which the best few unknown proposals of each class are scaled up
REFERENCE_COUNT = 5
MAX_GAIN = 3.0


def compute_prior_scores(features: np.ndarray) -> np.ndarray:
    """Return (n,) 0..1 untrained: a good proposal is foreground, centred, and found by both sources."""
    get_column = partial(get_feature, features)
    foreground = np.interp(get_column("mean_score"), PRIOR_SCORE_RAMP, (0, 1))
    confirmation = (get_column("quality") + get_column("support")) / 2
    return foreground * get_column("distance_cosine") ** 2 * confirmation


def calibrate_scores(scores: np.ndarray) -> np.ndarray:
    """Return the share of instances with each of `scores` that have the right class and an IoU over 0.5."""
    odds = (scores / CALIBRATION_MIDPOINT) ** CALIBRATION_SLOPE
    return odds / (1 + odds)


@dataclass(frozen=True)
class KernelRidge:
    centre: np.ndarray  # (embedding_width,): the mean token of the training rows
    support: np.ndarray  # (n, d) float16: their embeddings
    coefficients: np.ndarray  # (n, K)

    @cached_property
    def _centred_support(self) -> np.ndarray:
        return centre_embeddings(self.support, self.centre)

    def compute_kernel(self, embeddings: np.ndarray) -> np.ndarray:
        centred = centre_embeddings(embeddings, self.centre)
        return np.exp(-KERNEL_GAMMA * image_ops.compute_squared_distances(centred, self._centred_support))


def centre_embeddings(embeddings: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Subtract `centre`, which is what a set's tokens have in common, from both tokens of each embedding."""
    tokens, ring_tokens, others = np.hsplit(embeddings.astype(np.float32), [len(centre), 2 * len(centre)])
    normalise = image_ops.l2_normalise
    return np.hstack([normalise(tokens - centre), RING_WEIGHT * normalise(ring_tokens - centre), others])


@dataclass(frozen=True)
class ProposalScorer:
    """A model of format 1 has no `kernel`. With no `forest` either, it scores by the prior."""

    kernel: KernelRidge | None = None
    forest: Forest | None = None
    forest_weight: float = 0.0  # against the prior
    # Only in a fit to examples alone, for each class: their mean log area, and a factor on the scores.
    log_areas: np.ndarray | None = None
    gains: np.ndarray | None = None

    def score_proposals(
        self, proposals: Instances[ClassIndex], is_untrained: np.ndarray
    ) -> Instances[ClassIndex]:
        """Set the `scores` and update the `class_scores` of described `proposals`.

        Those of a class that `is_untrained` (K,), having no annotated instance, are scored by the prior.
        """
        features, class_scores = proposals.features, proposals.class_scores
        scores = compute_prior_scores(features)
        if self.kernel:
            trained_scores, appearance = self.compute_scores(features, proposals.embeddings)
            scores = np.where(class_scores @ is_untrained > 0.5, scores, trained_scores)
            class_scores = np.where(is_untrained, class_scores, (class_scores + appearance) / 2)
        elif self.forest:
            predicted = self.forest.predict_values(np.column_stack([features, scores]))
            # Trees cannot extrapolate: alone, they would score a region of sky that has an object's shape.
            scores = self._blend_fit(scores, predicted) * (scores * get_feature(features, "quality")) ** 0.25
        return proposals.replace_columns(scores=scores.astype(np.float32), class_scores=class_scores)

    def compute_scores(self, features: np.ndarray, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores (n,) and the kernel regression's class scores (n, K)."""
        assert self.kernel
        appearance = self.kernel.compute_kernel(embeddings) @ self.kernel.coefficients
        evidence, columns = appearance.max(1).clip(0, 1), appearance.argmax(1)
        fit = compute_prior_scores(features)
        if self.forest:
            fit = self._blend_fit(fit, self.forest.predict_values(_join_features(features, appearance)))
        if self.log_areas is not None:  # a few examples do not span their class's appearance
            deviations = (get_feature(features, "log_area") - self.log_areas[columns]) / SIZE_TOLERANCE
            evidence += SIZE_EVIDENCE / (1 + deviations**2)
        scores = np.sqrt(fit * evidence * get_feature(features, "quality"))
        return np.minimum(scores if self.gains is None else scores * self.gains[columns], 1), appearance

    def _blend_fit(self, prior: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return prior + self.forest_weight * (predicted - prior)

    def to_arrays(self) -> NamedArrays:
        arrays = {"forest_weight": np.array(self.forest_weight)}
        if kernel := self.kernel:
            arrays |= {
                "centre": kernel.centre,
                "support": kernel.support,
                "coefficients": kernel.coefficients,
            }
        if self.log_areas is not None and self.gains is not None:
            arrays |= {"log_areas": self.log_areas, "gains": self.gains}
        return {**arrays, **(self.forest.to_arrays() if self.forest else {})}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        return cls(
            KernelRidge(arrays["centre"], arrays["support"], arrays["coefficients"])
            if "support" in arrays
            else None,
            Forest.from_arrays(arrays) if "roots" in arrays else None,
            float(arrays["forest_weight"]),
            arrays.get("log_areas"),
            arrays.get("gains"),
        )


def fit_scorer(
    images: Sequence[ProposalTargets],
    class_count: int,
    rng: np.random.Generator,
    max_support_count: int = DEFAULT_MAX_SUPPORT_COUNT,
) -> ProposalScorer:
    """Fit to the training `images`. Only those that are exhaustively annotated train the forest."""
    selections = [(image, _sample_rows(image, max_support_count // len(images) + 1, rng)) for image in images]
    support, ious, categories, weights = (
        np.concatenate([get_column(image)[rows] for image, rows in selections])
        for get_column in map(attrgetter, ("embeddings", "target_ious", "categories", "weights"))
    )
    if not len(support):
        return ProposalScorer()
    targets = np.eye(class_count + 1)[categories, 1:] * np.interp(ious, KERNEL_TARGET_RAMP, (0, 1))[:, None]
    kernel = KernelRidge(support[:, : get_token_width(support)].mean(0, np.float32), support, targets)
    inverse = np.linalg.inv(kernel.compute_kernel(support) + np.diag(KERNEL_PENALTY / weights))
    coefficients = inverse @ targets.astype(np.float32)

    tables, instance_count = [], 0
    image_indices = np.repeat(np.arange(len(images)), [len(rows) for _, rows in selections])
    for index, image in enumerate(images):
        is_own, proposal_count = image_indices == index, len(image.features)
        # Held out, a class that only this image has would look like nothing, and still be a positive.
        is_known = np.append(True, targets[~is_own].max(0, initial=0) == 1)
        is_usable = (image.weights > 0) & is_known[image.categories]
        if not image.is_exhaustive or not is_usable[:proposal_count].any():
            continue
        # The exact solution without this image's rows, so that the forest sees scores as on a new image.
        residuals = np.linalg.solve(inverse[np.ix_(is_own, is_own)], coefficients[is_own])
        held_out = coefficients - inverse[:, is_own] @ residuals
        appearance = kernel.compute_kernel(image.embeddings[:proposal_count]) @ held_out
        table = np.column_stack(
            [_join_features(image.features, appearance), image.target_ious[:proposal_count]]
        )
        tables.append(rng.permutation(table[is_usable[:proposal_count]])[: MAX_FOREST_ROWS // len(images)])
        instance_count += min(int(is_usable[proposal_count:].sum()), int(np.sum(tables[-1][:, -1] > 0.5)))
    kernel = replace(kernel, coefficients=coefficients)
    if not instance_count:
        return ProposalScorer(kernel)
    table = np.concatenate(tables)
    forest = fit_forest(table[:, :-1], np.interp(table[:, -1], FOREST_TARGET_RAMP, (0, 1)), rng)
    return ProposalScorer(kernel, forest, float(instance_count / (instance_count + PRIOR_STRENGTH)))


def fit_scorer_to_examples(
    images: Sequence[ProposalTargets], class_count: int, rng: np.random.Generator
) -> ProposalScorer:
    """Fit to `images` whose proposals are mostly unknown. Those that the prior rejects are weak negatives."""
    weighted, log_areas, categories, features, embeddings = [], [], [], [], []
    for image in images:
        weights, count = image.weights.copy(), len(image.features)
        is_unknown = weights[:count] == 0
        is_negative = is_unknown & (compute_prior_scores(image.features) < MAX_NEGATIVE_PRIOR)
        weights[:count][is_negative] = UNKNOWN_WEIGHT
        weights[count:] = EXAMPLE_WEIGHT
        weighted.append(replace(image, weights=weights))
        log_areas += get_log_areas(image.embeddings[count:]).tolist()
        categories += image.categories[count:].tolist()
        features.append(image.features[is_unknown])
        embeddings.append(image.embeddings[:count][is_unknown])
    fitted = fit_scorer(weighted, class_count, rng)
    if not fitted.kernel:
        return fitted
    sums, counts = (np.bincount(categories, values, class_count + 1)[1:] for values in (log_areas, None))
    fitted = replace(fitted, log_areas=sums / np.maximum(counts, 1))
    scores, appearance = fitted.compute_scores(np.vstack(features), np.vstack(embeddings))
    scores_by_class = np.sort(scores[:, None] * np.eye(class_count)[appearance.argmax(1)], 0)
    references = scores_by_class[-REFERENCE_COUNT:].sum(0) / REFERENCE_COUNT
    return replace(
        fitted, gains=REFERENCE_SCORE / references.clip(REFERENCE_SCORE / MAX_GAIN, REFERENCE_SCORE)
    )


def _join_features(features: np.ndarray, appearance: np.ndarray) -> np.ndarray:
    best = appearance.max(1)
    columns = [features, compute_prior_scores(features), best, appearance.sum(1)]
    return np.column_stack([*columns, best * get_feature(features, "quality")]).astype(np.float32)


def _sample_rows(image: ProposalTargets, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return about `max_count` rows of `image` that have a weight, with an instance of each class."""
    rows = np.flatnonzero(image.weights)
    if len(rows) <= max_count:
        return rows
    odds = np.where(image.target_ious[rows] > 0.5, MATCH_SAMPLING_ODDS, 1) * image.weights[rows].astype(float)
    first_instances = np.unique(image.categories[len(image.features) :], return_index=True)[1]
    sampled_rows = rng.choice(rows, max_count, replace=False, p=odds / odds.sum())
    return np.union1d(sampled_rows, len(image.features) + first_instances)
