"""SAM on prompts whose masks are known."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from skimage import data

from coseg.features.backbones import hiera, mask_decoder
from coseg.features.backbones.sam import MASK_SIDE, PointLabel, SamPredictor, compute_z_order
from coseg.features.backbones.specs import SAM

POINTS = np.array([(x, y) for x in (0.15, 0.38, 0.62, 0.85) for y in (0.15, 0.38, 0.62, 0.85)])


def build_predictor(quantise=True):
    weights = load_file(hf_hub_download(SAM.repository, "model.safetensors", revision=SAM.revision))
    return SamPredictor(hiera.build_graph(weights, quantise), mask_decoder.build_graph(weights, quantise))


def mask_iou(first, second):
    return (first & second).sum((-2, -1)) / np.maximum((first | second).sum((-2, -1)), 1)


def make_disc(x, y, height=MASK_SIDE, width=MASK_SIDE):
    rows, columns = np.mgrid[:height, :width] + 0.5
    return np.hypot(columns / width - x, rows / height - y) < 0.15


@pytest.fixture(scope="module")
def predictor():
    return build_predictor()


@pytest.fixture(scope="module")
def coffee_embedding(predictor):
    return predictor.encode_image(data.coffee())


def test_z_order_visits_each_quadrant_in_turn():
    assert compute_z_order(4).tolist() == [[0, 1, 4, 5], [2, 3, 6, 7], [8, 9, 12, 13], [10, 11, 14, 15]]


@pytest.mark.parametrize("size", [(512, 512), (300, 900), (150, 100)])
def test_point_and_box_prompts_segment_disc(predictor, size):
    centres = np.array([[0.25, 0.6], [0.7, 0.3]])
    image = np.full((*size, 3), 200, np.uint8)
    image[make_disc(*centres[0], *size)] = 200, 30, 30
    image[make_disc(*centres[1], *size)] = 30, 30, 200
    embedding, expected = predictor.encode_image(image), np.array([make_disc(*centre) for centre in centres])
    logits, predicted_ious = predictor.predict_from_points(embedding, centres)
    assert mask_iou(logits[[0, 1], predicted_ious.argmax(1)] > 0, expected).min() > 0.9
    logits, predicted_ious = predictor.predict_from_boxes(
        embedding, np.hstack([centres - 0.15, centres + 0.15])
    )
    assert mask_iou(logits > 0, expected).min() > 0.9
    assert predicted_ious.min() > 0.8


def test_point_and_box_prompts_agree(predictor, coffee_embedding):
    box_mask = predictor.predict_from_boxes(coffee_embedding, np.array([[0.34, 0.25, 0.62, 0.48]]))[0][0] > 0
    point_masks = predictor.predict_from_points(coffee_embedding, np.array([[0.48, 0.37]]))[0][0] > 0
    assert 0.04 < box_mask.mean() < 0.06  # an ellipse in that box covers 0.05
    assert mask_iou(point_masks, box_mask).max() > 0.9


def test_second_point_adds_or_removes_part(predictor, coffee_embedding):
    points = np.array([[[0.48, 0.37], [0.25, 0.7]]] * 2)
    labels = np.array(
        [[PointLabel.POSITIVE, PointLabel.POSITIVE], [PointLabel.POSITIVE, PointLabel.NEGATIVE]]
    )
    masks = predictor.decode_masks(coffee_embedding, points, labels)[0][:, 0] > 0
    assert masks[:, int(0.37 * MASK_SIDE), int(0.48 * MASK_SIDE)].all()
    assert masks[:, int(0.7 * MASK_SIDE), int(0.25 * MASK_SIDE)].tolist() == [True, False]


def test_quantisation_keeps_masks(predictor, coffee_embedding):
    exact = build_predictor(quantise=False)
    expected = exact.predict_from_points(exact.encode_image(data.coffee()), POINTS)[0] > 0
    assert (
        np.median(mask_iou(predictor.predict_from_points(coffee_embedding, POINTS)[0] > 0, expected)) > 0.96
    )


def test_prediction_is_independent_of_batch_and_threads(predictor, coffee_embedding):
    logits, predicted_ious = predictor.predict_from_points(coffee_embedding, POINTS)
    with ThreadPoolExecutor(2) as pool:
        embeddings = list(pool.map(predictor.encode_image, [data.coffee()] * 2))
        single_results = list(pool.map(predictor.predict_from_points, embeddings * 8, POINTS[:, None]))
    assert np.array_equal(logits, np.concatenate([result[0] for result in single_results]))
    assert np.array_equal(predicted_ious, np.concatenate([result[1] for result in single_results]))


def test_empty_prompts_give_no_masks(predictor, coffee_embedding):
    point_logits, _ = predictor.predict_from_points(coffee_embedding, np.empty((0, 2)))
    box_logits, _ = predictor.predict_from_boxes(coffee_embedding, np.empty((0, 4)))
    assert point_logits.shape == (0, 3, MASK_SIDE, MASK_SIDE)
    assert box_logits.shape == (0, MASK_SIDE, MASK_SIDE)
