import numpy as np
import pytest

from coseg.core.masks import CroppedMask, compute_cell_fractions
from coseg.objects.inputs import LazyImage
from coseg.objects.memo import NetworkMemo, QuantisedEmbedding, hash_inputs
from coseg.objects.tiled_predictor import TiledPredictor


class DiscSegmenter:
    """A `PromptableSegmenter` that answers a point with three discs around it, and counts its calls."""

    def __init__(self):
        self.call_count = 0

    def encode_image(self, image):
        self.call_count += 1
        return {"cells": image.reshape(-1, 3).astype(np.float32)}

    def predict_from_points(self, embedding, points):
        self.call_count += 1
        distances = np.hypot(*(np.indices((32, 32))[::-1] + 0.5 - 32 * points[0][:, None, None]))
        return (np.array([2, 4, 8])[:, None, None] - distances)[None], np.array([[0.5, 0.9, 0.7]])


def test_stored_memo_answers_repeated_prompts_identically_without_network():
    pixels, segmenter = np.zeros((60, 80, 3), np.uint8), DiscSegmenter()
    prompts = [((60, 80), (10, 20)), ((60, 80), (20, 10)), ((30, 40), (10, 20))]

    def predict_all(image):
        tables = [
            TiledPredictor(segmenter, image, shape, None).predict_from_point(point)
            for shape, point in prompts
        ]
        return [{name: values.tolist() for name, values in table.to_arrays("").items()} for table in tables]

    first_image, second_image = LazyImage.from_pixels(pixels), LazyImage.from_pixels(pixels)
    expected = predict_all(first_image)
    assert expected[0] != expected[1] != expected[2] != expected[0]
    second_image.memo, segmenter.call_count = NetworkMemo.from_arrays(first_image.memo.to_arrays()), 0
    assert predict_all(second_image) == expected
    assert segmenter.call_count == 0 and not second_image.is_loaded


def test_hash_inputs_distinguishes_masks_with_one_box():
    pixels = np.eye(4, dtype=bool)
    masks = [CroppedMask(0, 0, pixels), CroppedMask(0, 0, pixels[::-1]), CroppedMask(1, 0, pixels)]
    assert len({hash_inputs(8, 8, mask=mask) for mask in masks}) == 3


def test_quantised_embedding_keeps_channels_of_any_scale():
    values = (np.random.default_rng(0).normal(size=(500, 2, 3)) * [0, 0.01, 100] + 5).astype(np.float32)
    restored = QuantisedEmbedding.from_embedding({"keys": values}).dequantise_arrays()["keys"]
    assert restored.dtype == np.float32
    assert (np.abs(restored - values) <= np.ptp(values, 0) / 500 + 1e-5).all()


@pytest.mark.parametrize("seed", range(5))
def test_compute_cell_fractions_equals_block_means(seed):
    rng = np.random.default_rng(seed)
    mask = CroppedMask(*rng.integers(0, 20, 2).tolist(), rng.random(rng.integers(1, 20, 2)) < 0.5)
    roi, fractions = compute_cell_fractions(mask, (40, 45), (10, 9), margin=seed % 2)
    actual = np.zeros((10, 9))
    actual[roi] = fractions
    assert actual == pytest.approx(
        mask.crop_to_box((0, 0, 45, 40)).reshape(10, 4, 9, 5).mean((1, 3)), abs=1e-6
    )
