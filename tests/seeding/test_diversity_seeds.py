import numpy as np
import pytest
from models.synthetic_scenes import make_label_map, make_scene, render_image

from coseg.core.structures import UNKNOWN
from coseg.seeding import diversity_seeds
from coseg.seeding.diversity_seeds import find_diversity_seeds

CLASSES_BY_IMAGE = [(1, 2), (2, 3), (3, 1), (1,), (2, 2), (3,), ()]


def make_scenes(classes_by_image):
    return [
        make_scene(render_image(make_label_map(*class_indices), seed), str(seed))
        for seed, class_indices in enumerate(classes_by_image)
    ]


@pytest.fixture(scope="module")
def scenes():
    return make_scenes(CLASSES_BY_IMAGE)


@pytest.mark.parametrize(("k", "max_nodes"), [(3, 800), (None, 800), (3, 60)])
def test_diversity_seeds_match_ground_truth(scenes, monkeypatch, k, max_nodes):
    monkeypatch.setattr(diversity_seeds, "MAX_NODES", max_nodes)
    seeds = find_diversity_seeds(scenes, k or 1, k or 8, np.random.default_rng(0))
    predicted = np.stack([seeds.label_maps[scene.key] for scene in scenes])
    ground_truth = np.stack([make_label_map(*class_indices) for class_indices in CLASSES_BY_IMAGE])
    mapping = np.array([np.bincount(predicted[ground_truth == index]).argmax() for index in range(4)])
    assert seeds.class_count == 3
    assert [mapping[0], *sorted(mapping[1:])] == [0, 1, 2, 3]
    assert (predicted == mapping[ground_truth]).mean() > 0.97
    assert not predicted[-1].any()


def test_diversity_seeds_are_deterministic(scenes):
    first, second = (
        find_diversity_seeds(scenes, 5, 5, np.random.default_rng(1)).label_maps for _ in range(2)
    )
    np.testing.assert_equal(first, second)


def test_diversity_seeds_respect_max_classes(scenes):
    assert find_diversity_seeds(scenes, 1, 2, np.random.default_rng(0)).class_count == 2


@pytest.mark.parametrize(("image_count", "k"), [(1, 1), (1, None), (4, None)])
def test_diversity_seeds_find_single_foreground(image_count, k):
    seeds = find_diversity_seeds(make_scenes([(1,)] * image_count), k or 1, k or 8, np.random.default_rng(0))
    assert seeds.class_count == 1
    assert (seeds.label_maps["0"] == make_label_map(1)).mean() > 0.97


@pytest.mark.parametrize("k", [None, 2])
def test_diversity_seeds_are_empty_for_uniform_image(k):
    scene = make_scene(np.full((40, 60, 3), 90, np.uint8))
    seeds = find_diversity_seeds([scene], k or 1, k or 8, np.random.default_rng(0))
    assert seeds.class_count == (k or 1)
    assert not seeds.label_maps[""].any()


@pytest.mark.parametrize("shape", [(16, 16), (16, 512), (512, 2)])
def test_diversity_seeds_accept_extreme_shapes_and_excess_foregrounds(shape):
    image = np.full((*shape, 3), 90, np.uint8)
    image[shape[0] // 4 : -shape[0] // 4, shape[1] // 4 : -shape[1] // 4] = 250, 20, 20
    seeds = find_diversity_seeds([make_scene(image)], 30, 30, np.random.default_rng(0))
    assert seeds.class_count == 30
    assert seeds.label_maps[""].shape == shape
    assert set(np.unique(seeds.label_maps[""])) <= {*range(31), UNKNOWN}
