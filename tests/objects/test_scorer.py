import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge

from coseg.core.instances import Instances
from coseg.core.masks import CroppedMask
from coseg.objects import scorer
from coseg.objects.forest import Forest, fit_forest
from coseg.objects.proposal_features import FEATURE_NAMES, get_feature
from coseg.objects.scorer import ProposalScorer, centre_embeddings, fit_scorer
from coseg.objects.stage_results import ProposalTargets

TOKEN_WIDTH, EMBEDDING_WIDTH = 16, 2 * 16 + 28


def make_targets(rng, row_count=120, instance_count=10):
    """Rows of two classes and a distractor, whose dense features all look like an object's."""
    kinds = np.append(rng.integers(3, size=row_count), 1 + np.arange(instance_count) % 2)
    embeddings = rng.normal(0, 0.03, (len(kinds), EMBEDDING_WIDTH))
    embeddings[np.arange(len(kinds)), kinds] += 1
    features = rng.uniform(0.8, 1, (row_count, len(FEATURE_NAMES))).astype(np.float32)
    weights = np.ones(len(kinds), np.float32)
    return ProposalTargets(
        features, embeddings.astype(np.float16), 0.9 * (kinds > 0), kinds, weights, np.zeros(0), True
    )


def make_proposals(targets):
    row_count = len(targets.features)
    return Instances(
        (1, 1),
        [CroppedMask.from_box((0, 0, 1, 1))] * row_count,
        features=targets.features,
        embeddings=targets.embeddings[:row_count],
        class_scores=np.full((row_count, 2), 0.3),
    )


def test_fit_forest_follows_informative_feature():
    rng = np.random.default_rng(0)
    features = rng.random((700, 20)).astype(np.float32)
    targets = np.where(features[:, 7] > 0.5, 0.9, 0.2)
    forest = Forest.from_arrays(fit_forest(features[:600], targets[:600], rng).to_arrays())
    assert np.abs(forest.predict_values(features[600:]) - targets[600:]).mean() < 0.08


def test_fit_scorer_kernel_equals_scikit_learn():
    rng = np.random.default_rng(0)
    targets, queries = make_targets(rng), make_targets(rng).embeddings
    targets.weights[:] = rng.uniform(0.1, 3, len(targets.weights))
    kernel = fit_scorer([targets], 2, rng).kernel
    reference = KernelRidge(scorer.KERNEL_PENALTY, kernel="rbf", gamma=scorer.KERNEL_GAMMA).fit(
        centre_embeddings(targets.embeddings, kernel.centre),
        np.eye(3)[targets.categories, 1:],
        targets.weights,
    )
    expected = reference.predict(centre_embeddings(queries, kernel.centre))
    assert kernel.compute_kernel(queries) @ kernel.coefficients == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("max_support_count", [2000, 90])
def test_scorer_rejects_distractor_that_dense_head_accepts(max_support_count):
    rng = np.random.default_rng(1)
    fitted = fit_scorer([make_targets(rng) for _ in range(3)], 2, rng, max_support_count)
    unseen = make_targets(rng, instance_count=0)
    scored = ProposalScorer.from_arrays(fitted.to_arrays()).score_proposals(
        make_proposals(unseen), np.zeros(2, bool)
    )
    is_object = unseen.categories > 0
    assert scored.scores[is_object].min() > 0.7 and scored.scores[~is_object].max() < 0.2
    assert (1 + scored.class_scores.argmax(1) == unseen.categories)[is_object].all()


def test_scorer_keeps_class_without_annotated_instance():
    rng = np.random.default_rng(2)
    fitted, unseen = fit_scorer([make_targets(rng)], 3, rng), make_targets(rng, instance_count=0)
    proposals = make_proposals(unseen)[unseen.categories == 0][:2]
    proposals = proposals.replace_columns(class_scores=[[0, 0, 0.9], [0.9, 0, 0]])
    scores = fitted.score_proposals(proposals, np.array([False, False, True])).scores
    assert scores[0] > 0.7 and scores[1] < 0.2


def test_unfitted_scorer_rejects_background():
    targets = make_targets(np.random.default_rng(3), 2, 0)
    get_feature(targets.features, "mean_score")[1] = 0.05
    scores = ProposalScorer().score_proposals(make_proposals(targets), np.ones(2, bool)).scores
    assert scores[0] > 0.5 and scores[1] == 0


def test_fit_scorer_keeps_rare_class_when_rows_are_sampled():
    rng = np.random.default_rng(4)
    targets = make_targets(rng, 2000, 200)
    targets.categories[-1], targets.embeddings[-1] = 3, np.eye(EMBEDDING_WIDTH)[5]
    kernel = fit_scorer([targets], 3, rng, max_support_count=20).kernel
    assert (kernel.compute_kernel(targets.embeddings[-1:]) @ kernel.coefficients)[0, 2] > 0.5
