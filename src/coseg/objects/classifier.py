"""Classify instances by their embeddings: ridge regression, self-trained on the unannotated images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from coseg.core.image_ops import l2_normalise
from coseg.core.instances import Instances
from coseg.core.structures import ClassIndex
from coseg.models.ridge import Ridge, apply_coefficients
from coseg.objects.embeddings import get_mean_tokens
from coseg.objects.stage_results import ClassExamples, NamedArrays, Selection

RIDGE_PENALTY = 0.15  # in mean feature variances
PSEUDO_LABEL_FRACTIONS = (0.4, 0.55, 0.7, 0.85)  # of each class in each round, the most confident first
MAX_ROWS_PER_IMAGE = 100  # bounds memory
LOGIT_SCALE = 8.0  # converts a score margin to log odds
MIN_CANDIDATE_SCORE = 0.3  # of an unannotated instance, for self-training
MIN_SAME_CLASS_COSINE = 0.7  # between a mean token and a prototype
UNTRAINED_SCORE = -9.0  # of a class with no example, unless its semantic mask covers most of the instance


@dataclass(frozen=True)
class InstanceClassifier:
    """Its methods take instances with `embeddings`, `class_scores` and the proposal scorer's `scores`."""

    coefficients: np.ndarray  # (d + 1, K)
    prototypes: np.ndarray  # (K, embedding_width): directions along which a class's mean tokens average 1
    empty_image_prior: np.ndarray  # 0-d: the smoothed fraction of annotated images that have no instance

    def predict_probabilities(self, instances: Instances[ClassIndex]) -> np.ndarray:
        """Return (n, K) class probabilities."""
        scores = _compute_scores(
            instances.embeddings, instances.class_scores, instances.scores, self.coefficients
        )
        is_untrained = self.coefficients[-1] == UNTRAINED_SCORE
        scores[_find_untrained_matches(instances.class_scores, is_untrained)] = -UNTRAINED_SCORE
        return _compute_softmax(LOGIT_SCALE * scores)

    def compute_typicality(self, instances: Instances[ClassIndex], class_indices: np.ndarray) -> np.ndarray:
        """Return (n,) 0..1: each instance's similarity to its class's prototype; 1 if either is unknown."""
        prototypes, tokens = self.prototypes[class_indices - 1], get_mean_tokens(instances.embeddings)
        return np.where(prototypes.any(1) & tokens.any(1), (tokens * prototypes).sum(1).clip(0, 1), 1)

    def find_similar(
        self, instances: Instances[ClassIndex], class_indices: Sequence[ClassIndex]
    ) -> np.ndarray:
        """Return (n,) bool: whether each instance is similar to any of the classes `class_indices`."""
        prototypes = l2_normalise(self.prototypes[[class_index - 1 for class_index in class_indices]])
        return (get_mean_tokens(instances.embeddings) @ prototypes.T >= MIN_SAME_CLASS_COSINE).any(1)

    def to_arrays(self) -> NamedArrays:
        return {
            "coefficients": self.coefficients,
            "typical": self.prototypes,
            "empty": self.empty_image_prior,
        }

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> InstanceClassifier:
        return cls(arrays["coefficients"], arrays["typical"], arrays["empty"])


def fit_classifier(selections: Iterable[Selection], class_count: int) -> InstanceClassifier:
    """Fit to the examples of `selections`, and then also to pseudo-labels of their winners."""
    examples, candidates = [], []
    for selection in selections:
        if selection.examples:
            examples.append(_limit_examples(selection.examples))
        if selection.winners:
            candidates.append(_select_candidates(selection.winners))
    embeddings, columns, weights = (np.concatenate(arrays) for arrays in zip(*examples, strict=True))
    if candidates:
        candidate_arrays = [np.concatenate(arrays) for arrays in zip(*candidates, strict=True)]
        is_untrained = np.bincount(columns, weights, class_count) == 0
        is_usable = ~_find_untrained_matches(candidate_arrays[1], is_untrained).any(1)
        extra_embeddings, class_scores, proposal_scores = (values[is_usable] for values in candidate_arrays)
        embeddings, example_count = np.concatenate([embeddings, extra_embeddings]), len(embeddings)
        columns, weights = (np.pad(values, (0, len(extra_embeddings))) for values in (columns, weights))
        for fraction in PSEUDO_LABEL_FRACTIONS if is_usable.any() else ():
            coefficients = _fit_coefficients(embeddings, columns, weights, class_count)
            scores = _compute_scores(extra_embeddings, class_scores, proposal_scores, coefficients)
            columns[example_count:], weights[example_count:] = _select_pseudo_labels(
                scores, proposal_scores, fraction
            )
    empty_image_count = sum(not len(image_embeddings) for image_embeddings, _, _ in examples)
    return InstanceClassifier(
        _fit_coefficients(embeddings, columns, weights, class_count),
        _compute_prototypes(embeddings, (columns == np.arange(class_count)[:, None]) * weights),
        np.array((empty_image_count + 0.5) / (len(examples) + 1)),
    )


def _limit_examples(examples: ClassExamples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the embeddings, the score columns (0..K-1) and the weights of the heaviest `examples`."""
    rows = np.argsort(-examples.weights, kind="stable")[:MAX_ROWS_PER_IMAGE]
    return examples.embeddings[rows], examples.class_indices[rows] - 1, examples.weights[rows]


def _select_candidates(winners: Instances[ClassIndex]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the embeddings, class scores and scores of the best `winners` that are embedded."""
    best = winners[np.argsort(-winners.scores, kind="stable")[:MAX_ROWS_PER_IMAGE]]
    best = best[(best.scores >= MIN_CANDIDATE_SCORE) & best.embeddings.any(1)]
    return best.embeddings, best.class_scores, best.scores


def _select_pseudo_labels(
    scores: np.ndarray, proposal_scores: np.ndarray, fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's best column, and a weight of 1 for the most confident `fraction` of each class."""
    columns, ranked = scores.argmax(1), np.sort(np.column_stack([scores, np.zeros(len(scores))]))
    confidences, weights = (ranked[:, -1] - ranked[:, -2]) * proposal_scores, np.zeros(len(scores))
    for column in np.unique(columns):
        is_member = columns == column
        weights[is_member] = confidences[is_member] >= np.quantile(confidences[is_member], 1 - fraction)
    return columns, weights


def _compute_prototypes(embeddings: np.ndarray, member_weights: np.ndarray) -> np.ndarray:
    """Return a prototype for each row of `member_weights` (K, n)."""
    total_weights = np.maximum(member_weights.sum(1, keepdims=True), 1e-9)
    means = member_weights @ get_mean_tokens(embeddings).astype(np.float32) / total_weights
    return (means / np.maximum(np.square(means).sum(1, keepdims=True), 1e-9)).astype(np.float32)


def _find_untrained_matches(class_scores: np.ndarray, is_untrained: np.ndarray) -> np.ndarray:
    return is_untrained & (class_scores > 0.5)


def _compute_scores(
    embeddings: np.ndarray, class_scores: np.ndarray, proposal_scores: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return (n, K). A fragment's crop is uninformative, so `class_scores` count more at a low score."""
    return (
        apply_coefficients(embeddings.astype(np.float32), coefficients)
        + (1 - proposal_scores[:, None]) ** 2 * class_scores
    )


def _compute_softmax(logits: np.ndarray) -> np.ndarray:
    from scipy.special import softmax  # slow to load

    return softmax(logits, axis=1)


def _fit_coefficients(
    embeddings: np.ndarray, columns: np.ndarray, weights: np.ndarray, class_count: int
) -> np.ndarray:
    """Fit one-hot targets for `columns`. Every class has the same total weight, however few its examples."""
    class_masses = np.bincount(columns, weights, class_count)
    if not class_masses.any():
        slopes = np.zeros((embeddings.shape[1], class_count))
        return np.vstack([slopes, np.full(class_count, UNTRAINED_SCORE)]).astype(np.float32)
    ridge = Ridge(embeddings.astype(np.float32), weights / np.maximum(class_masses[columns], 1e-9))
    coefficients = ridge.fit_coefficients(np.eye(class_count, dtype=np.float32)[columns], RIDGE_PENALTY)
    coefficients[-1, class_masses == 0] = UNTRAINED_SCORE
    return coefficients
