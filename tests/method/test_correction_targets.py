"""The training targets of corrections, and how their new classes change the other images' seeds."""

import numpy as np
import pytest
from method.patch_scenes import DIRECTIONS, make_label_grid, make_patch_scene

from coseg.core.classes import ClassEdits, RunClass
from coseg.core.scene import Seeds
from coseg.core.structures import UNKNOWN
from coseg.method.correction_targets import build_correction_targets, propagate_new_classes


@pytest.mark.parametrize("old_class_is_confirmed", [False, True])
def test_propagate_new_classes_relabels_only_its_objects_on_another_background(old_class_is_confirmed):
    shifted_directions = DIRECTIONS + 0.5 * np.random.default_rng(1).normal(0, 0.05, DIRECTIONS.shape[1])
    label_maps = [make_label_grid(class_index) for class_index in (2, 1, 2, 2, 1, 1)]
    scenes = [
        make_patch_scene(grid, seed, directions=DIRECTIONS if seed else shifted_directions)
        for seed, grid in enumerate(label_maps)
    ]
    expected = {scene.key: grid for scene, grid in zip(scenes, label_maps, strict=True)}
    merged_maps = {key: np.minimum(grid, 1) for key, grid in expected.items()}
    correction_maps = dict(list(expected.items())[: 1 + old_class_is_confirmed])
    run_classes, targets, replaced_indices = build_correction_targets(
        [RunClass(1)], merged_maps.get, ClassEdits(), correction_maps
    )
    seeds = propagate_new_classes(
        scenes, Seeds(1, merged_maps | targets), len(run_classes), targets, replaced_indices
    )
    assert all(np.array_equal(seeds.label_maps[key], grid) for key, grid in expected.items())


def test_correction_targets_give_negatives_only_for_corrected_classes():
    previous_maps = {"both": make_label_grid(1, 2), "twice": make_label_grid(1, 1), "new": make_label_grid(2)}
    correction_maps = {"both": make_label_grid(7), "twice": make_label_grid(7), "new": make_label_grid(9)}
    run_classes, targets, _ = build_correction_targets(
        [RunClass(7), RunClass(5)], previous_maps.get, ClassEdits(), correction_maps
    )
    assert [run_class.id for run_class in run_classes] == [7, 5, 9]
    assert np.array_equal(targets["both"], make_label_grid(1, UNKNOWN))
    assert np.array_equal(targets["twice"], make_label_grid(1))
    assert np.array_equal(targets["new"], make_label_grid(3))
