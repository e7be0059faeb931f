import numpy as np

from coseg.core.instances import Instances
from coseg.core.masks import CroppedMask
from coseg.objects.classifier import InstanceClassifier, fit_classifier
from coseg.objects.embeddings import COLOUR_AND_SIZE_LENGTH, get_mean_tokens
from coseg.objects.stage_results import NO_INSTANCES, ClassExamples, Selection


def make_winners(embeddings, class_scores) -> Instances:
    masks, scores = [CroppedMask.from_box((0, 0, 1, 1))] * len(embeddings), np.full(len(embeddings), 0.9)
    return Instances((1, 1), masks, embeddings=embeddings, class_scores=class_scores, scores=scores)


def fit_two_classes(embeddings, class_indices, unannotated=()) -> InstanceClassifier:
    examples = ClassExamples(embeddings, np.array(class_indices), np.ones(len(embeddings)))
    return fit_classifier([Selection(NO_INSTANCES, examples=examples), *map(Selection, unannotated)], 2)


def test_fit_classifier_improves_with_unannotated_instances():
    rng, expected = np.random.default_rng(0), np.arange(404) % 2
    embeddings = rng.normal(size=(404, 40)) + 0.6 * (2 * expected[:, None] - 1) * (np.arange(40) < 12)
    batches = [make_winners(batch, np.zeros((100, 2))) for batch in np.split(embeddings[4:], 4)]

    def compute_accuracy(unannotated):
        classifier = fit_two_classes(embeddings[:4], expected[:4] + 1, unannotated)
        predicted = np.concatenate([classifier.predict_probabilities(batch).argmax(1) for batch in batches])
        return np.mean(predicted == expected[4:])

    assert compute_accuracy(batches) > max(0.93, compute_accuracy([]) + 0.03)


def test_classifier_untrained_class_follows_class_scores():
    embeddings = np.random.default_rng(0).normal(size=(6, 8))
    winners = make_winners(embeddings[2:], np.array([[0.9, 0], [0.1, 0.8], [0.5, 0.2], [0, 0.9]]))
    classifier = fit_two_classes(embeddings[:2], [1, 1], [winners])
    assert classifier.predict_probabilities(winners).argmax(1).tolist() == [0, 1, 0, 1]


def test_compute_typicality_is_low_for_instance_unlike_every_class():
    embeddings = np.zeros((5, 2 * 3 + COLOUR_AND_SIZE_LENGTH), np.float32)
    get_mean_tokens(embeddings)[:] = [
        [1, 0, 0],
        [0, 1, 0],
        [0.9, 0.1, 0.4],
        [0.1, 0.9, 0.4],
        [0.2, 0.1, 0.97],
    ]
    winners = make_winners(embeddings[2:], np.zeros((3, 2)))
    classifier = fit_two_classes(embeddings[:2], [1, 2])
    class_indices = 1 + classifier.predict_probabilities(winners).argmax(1)
    assert (classifier.compute_typicality(winners, class_indices) < 0.5).tolist() == [False, False, True]
