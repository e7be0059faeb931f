import numpy as np
import pytest
from method.patch_scenes import DIRECTIONS, make_label_grid, make_patch_scene, make_patch_scenes

from coseg.core.structures import UNKNOWN
from coseg.models.ridge import PatchTable, Ridge
from coseg.seeding.saliency_seeds import find_saliency_seeds
from coseg.seeding.salient_patches import compute_objectness

CLASSES_BY_IMAGE = [(1,), (2,), (1, 2), (), (2, 1), (1,), (2,), (1, 1), (2,)]


def run_seeding(scenes, min_classes=1, max_classes=6):
    """Return the number of classes and the stacked seed maps of `scenes`, with UNKNOWN as background."""
    seeds = find_saliency_seeds(scenes, min_classes, max_classes, np.random.default_rng(0))
    label_maps = np.array([seeds.label_maps[scene.key] for scene in scenes])
    return seeds.class_count, np.where(label_maps == UNKNOWN, 0, label_maps)


def test_objectness_extends_from_salient_part_to_whole_object():
    scenes, ground_truth = make_patch_scenes(*CLASSES_BY_IMAGE)
    patches = PatchTable(scenes)
    foreground = compute_objectness(patches, Ridge(patches.features)) > 0.5
    assert np.array_equal(foreground, np.array(ground_truth).ravel() > 0)


@pytest.mark.parametrize("count_range", [(2, 2), (1, 6)])
def test_saliency_seeds_label_only_recurring_objects(count_range):
    scenes, true_maps = make_patch_scenes(*CLASSES_BY_IMAGE, (3,))
    seeds = find_saliency_seeds(scenes, *count_range, np.random.default_rng(0))
    predicted, ground_truth = np.array([seeds.label_maps[scene.key] for scene in scenes]), np.array(true_maps)
    assert seeds.class_count == 2
    assert {tuple(np.unique(predicted[ground_truth == index])) for index in (1, 2)} == {(1,), (2,)}
    assert not predicted[np.isin(ground_truth, (0, 3))].any()


@pytest.mark.parametrize("class_count", [1, 3, 4])
def test_saliency_seeds_select_true_class_count(class_count):
    image_indices, class_indices = range(max(8, class_count**2)), range(1, class_count + 1)
    pairs = [(1 + index % class_count, 1 + index // class_count % class_count) for index in image_indices]
    scenes, ground_truth = make_patch_scenes(*pairs)
    selected_count, predicted = run_seeding(scenes)
    mapping = [np.unique(predicted[np.array(ground_truth) == index]).tolist() for index in class_indices]
    assert selected_count == class_count
    assert sorted(mapping) == [[index] for index in class_indices]


def test_saliency_seeds_prefer_frequent_secondary_object_to_dominant_one():
    ground_truth = np.array(
        [make_label_grid(0, salient_class) for salient_class in (2, 2, 2, 2, 2, 2, 3, 4, 5, 6)]
    )
    ground_truth[:, 4:8, 3:6] = 1
    scenes = [make_patch_scene(grid, seed) for seed, grid in enumerate(ground_truth)]
    assert np.array_equal(run_seeding(scenes, 1, 1)[1] > 0, ground_truth == 1)


def test_saliency_seeds_prefer_dominant_object_to_common_component_of_unrelated_ones():
    scenes, ground_truth = make_patch_scenes((1,), (1,), (1,), (2,), (3,), (4,), (5,), (6,))
    assert np.array_equal(run_seeding(scenes)[1] > 0, np.array(ground_truth) == 1)


def test_saliency_seeds_merge_similar_modes_only_if_adjacent():
    grid = make_label_grid(1)
    grid[3:9, 7:12] = 2
    directions = DIRECTIONS + DIRECTIONS[3] * np.isin(range(len(DIRECTIONS)), (1, 2))[:, None]
    adjacent_scenes = [make_patch_scene(grid, seed, directions=directions) for seed in range(8)]
    separate_scenes = [
        make_patch_scene(make_label_grid(1, 2), seed, directions=directions) for seed in range(8)
    ]
    class_count, predicted = run_seeding(adjacent_scenes)
    assert run_seeding(separate_scenes)[0] == 2
    assert class_count == 1
    assert (predicted > 0).sum() == 8 * (grid > 0).sum()


@pytest.mark.parametrize("count_range", [(1, 6), (1, 1), (3, 3)])
def test_saliency_seeds_are_empty_for_unrelated_objects(count_range):
    scenes, _ = make_patch_scenes((1,), (2,), (3,), (4,), (5,), (6,))
    assert not run_seeding(scenes, *count_range)[1].any()


@pytest.mark.parametrize("classes_by_image", [[(1,)], [(1,), (2,)]])
def test_saliency_seeds_use_saliency_alone_for_one_or_two_images(classes_by_image):
    scenes, ground_truth = make_patch_scenes(*classes_by_image)
    assert np.array_equal(run_seeding(scenes)[1] > 0, np.array(ground_truth) > 0)


def test_saliency_seeds_accept_any_embedding_width():
    scenes, ground_truth = make_patch_scenes(*CLASSES_BY_IMAGE)
    for scene in scenes:  # prepend zeros, so that a fixed width would select no informative dimension
        tokens = scene.features["token"]
        scene.features = {**scene.features, "token": np.concatenate([np.zeros_like(tokens), tokens], -1)}
    class_count, predicted = run_seeding(scenes)
    assert class_count == 2
    assert np.array_equal(predicted > 0, np.array(ground_truth) > 0)
