import numpy as np
import pytest
from models.synthetic_scenes import make_label_map, make_scene, predict_label_map

from coseg.core.scene import Example
from coseg.core.structures import UNKNOWN
from coseg.errors import CosegError
from coseg.models.spm import (
    QUANTISATION_LEVELS,
    PyramidModel,
    build_kernel_table,
    compute_intersection_kernel,
    compute_spatial_pyramids,
    evaluate_kernel_table,
)


def make_striped_scene(ground_truth):
    """Render class 1 of `ground_truth` as horizontal stripes and class 2 as vertical, in the same greys."""
    rows, columns = np.indices(ground_truth.shape) // 2 % 2
    grey = np.choose(ground_truth, [120, 90 + 60 * rows, 90 + 60 * columns]).astype(np.uint8)
    return make_scene(np.dstack([grey] * 3))


def fit_model(training_map):
    model = PyramidModel(words=30, margin=0, regions=200, cost=3.0)
    model.fit([Example(make_striped_scene(make_label_map(1, 2)), training_map)], 2, np.random.default_rng(0))
    return model


@pytest.fixture(scope="module")
def model():
    return fit_model(make_label_map(1, 2))


def test_spatial_pyramids_count_words_by_quadrant():
    word_map = np.random.default_rng(0).integers(5, size=(10, 12))
    boxes_xyxy = np.array([[2, 1, 6, 4], [4, 3, 10, 9], [0, 0, 12, 1]])
    covered = np.zeros(word_map.shape, bool)
    covered[1:4, 2:6] = covered[3:9, 4:10] = True
    cells = [np.s_[:, :], np.s_[1:5, 2:6], np.s_[1:5, 6:10], np.s_[5:9, 2:6], np.s_[5:9, 6:10]]
    expected = np.concatenate([np.bincount(word_map[cell][covered[cell]], minlength=5) for cell in cells])
    [pyramid] = compute_spatial_pyramids(word_map, 5, boxes_xyxy, np.array([[True, True, False]]))
    np.testing.assert_allclose(QUANTISATION_LEVELS[pyramid], expected / expected.sum(), atol=0.002)


def test_intersection_kernel_and_table_match_sum_of_minima():
    rng = np.random.default_rng(0)
    level_indices = rng.integers(len(QUANTISATION_LEVELS), size=(12, 30))
    pyramids = (level_indices * (rng.random((12, 30)) < 0.6)).astype(np.uint8)
    expected = np.minimum(QUANTISATION_LEVELS[pyramids][:, None], QUANTISATION_LEVELS[pyramids]).sum(-1)
    np.testing.assert_allclose(compute_intersection_kernel(pyramids), expected, atol=1e-5)
    coefficients = rng.normal(size=(8, 3))
    values = evaluate_kernel_table(build_kernel_table(pyramids[:8], coefficients), pyramids[8:])
    np.testing.assert_allclose(values, expected[8:, :8] @ coefficients, atol=1e-5)


def test_spm_distinguishes_textures_of_equal_colour(model):
    expected = make_label_map(2, 1)
    scene = make_striped_scene(expected)
    assert (predict_label_map(model, scene) == expected).mean() > 0.85
    class_bundles = scene.segments.majority(expected) == np.arange(3)[:, None]
    assert model.value(scene, class_bundles).argmax(1).tolist() == [0, 1, 2]


def test_spm_is_deterministic_across_save_and_load(model):
    scene, loaded = make_striped_scene(make_label_map(2, 1)), PyramidModel(margin=0)
    loaded.load(fit_model(make_label_map(1, 2)).save())
    bundles = np.eye(len(scene.segments), dtype=bool)
    np.testing.assert_array_equal(loaded.value(scene, bundles), model.value(scene, bundles))


@pytest.mark.parametrize(
    ("training_map", "expected"),
    [
        (make_label_map(1, UNKNOWN), {0, 1}),
        (make_label_map(), {0}),
        (np.full((1, 1), UNKNOWN, np.uint8), {0}),
    ],
)
def test_spm_never_predicts_class_without_examples(training_map, expected):
    predicted = predict_label_map(fit_model(training_map), make_striped_scene(make_label_map(1, 2)))
    assert set(np.unique(predicted)) == expected


def test_spm_rejects_invalid_options():
    with pytest.raises(CosegError, match="got words=0"):
        PyramidModel(words=0)
