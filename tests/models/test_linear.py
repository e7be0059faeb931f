import numpy as np
import pytest
from method.patch_scenes import make_label_grid, make_patch_scene, make_patch_scenes, upsample_grid

from coseg.core.scene import Example, make_mask_annotation
from coseg.models.linear import LinearModel


def fit_model(examples, class_count):
    model = LinearModel()
    model.fit(examples, class_count, np.random.default_rng(0))
    return model


def test_linear_model_predicts_only_trained_classes_after_load():
    scenes, ground_truth = make_patch_scenes((1,), (3,), (3, 1))
    loaded = LinearModel()
    loaded.load(fit_model(list(map(Example, scenes, ground_truth, strict=True)), 3).save())
    assert np.array_equal(
        loaded.score_map(make_patch_scene(make_label_grid(1, 3), 9)).argmax(0), make_label_grid(1, 3)
    )
    assert 2 not in loaded.score_map(make_patch_scene(make_label_grid(2, 4), 9)).argmax(0)


def test_linear_model_value_is_area_weighted_mean_of_segments():
    scenes, ground_truth = make_patch_scenes((1,), (1, 1))
    model, segments = fit_model(list(map(Example, scenes, ground_truth, strict=True)), 1), scenes[0].segments
    segment_values = model.value(scenes[0], np.eye(len(segments), dtype=bool))
    bundle = np.arange(len(segments)) % 3 == 0
    expected = np.average(segment_values[bundle], 0, segments.areas[bundle])
    assert model.value(scenes[0], bundle[None])[0] == pytest.approx(expected, abs=1e-5)


def test_linear_model_weights_annotation_above_conflicting_pseudo_labels():
    scenes, _ = make_patch_scenes((1,))
    annotated_scene = make_patch_scene(
        make_label_grid(1), 8, make_mask_annotation(upsample_grid(make_label_grid(2)))
    )
    model = fit_model(
        [Example(scenes[0], make_label_grid(1)), Example(annotated_scene, make_label_grid(2))], 2
    )
    assert (
        model.score_map(make_patch_scene(make_label_grid(1), 9))[:, make_label_grid(1) > 0].mean(1).argmax()
        == 2
    )
