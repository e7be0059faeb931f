import numpy as np
import pytest
from sklearn.linear_model import Ridge as Reference

from coseg.models.ridge import (
    Ridge,
    apply_coefficients,
    compute_normal_equations,
    fit_label_scores,
    solve_normal_equations,
)


def test_weighted_ridge_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(2, 1, (9000, 6)).astype(np.float32), rng.normal(size=(9000, 2))
    targets[:, 0] += features[:, 1]
    weights = rng.random(9000) * (rng.random(9000) < 0.7)
    variance = np.trace(np.cov(features.T, aweights=weights, ddof=0)) / 6
    reference = Reference(0.5 * variance * weights.sum()).fit(features, targets, weights)
    assert Ridge(features, weights).fit_predict(targets, 0.5) == pytest.approx(
        reference.predict(features), abs=1e-3
    )


def test_fit_label_scores_balance_recovers_small_class_and_never_predicts_unused_label():
    labels = np.repeat([0, 1], [2000, 10])
    features = np.random.default_rng(0).normal(labels[:, None] * 1.5, 1, (2010, 8)).astype(np.float32)

    def predict_labels(balance):
        return apply_coefficients(
            features, fit_label_scores(features, np.eye(3)[labels], np.ones(2010), balance, 0.5)
        ).argmax(1)

    assert (predict_labels(0.0)[-10:] == 1).mean() < 0.5
    assert (predict_labels(1.0)[-10:] == 1).mean() >= 0.9
    assert predict_labels(1.0).max() == 1


def test_normal_equations_in_batches_match_centred_ridge():
    rng = np.random.default_rng(0)
    features, targets = rng.normal(2, 1, (400, 6)).astype(np.float32), rng.normal(size=(400, 2))
    weights, design_matrix = rng.random(400), np.column_stack([features, np.ones(400, np.float32)])
    batches = np.split(np.arange(400), 4)
    equations = sum(
        compute_normal_equations(design_matrix[rows], targets[rows], weights[rows]) for rows in batches
    )
    expected = Ridge(features, weights).fit_coefficients(targets, 0.5)
    assert solve_normal_equations(equations, 0.5) == pytest.approx(expected, abs=1e-4)
