"""The refinement energy and its terms: the colour models and the transfers from neighbours."""

import cv2
import numpy as np
import pytest

from coseg.config import resolve_config
from coseg.core import image_ops
from coseg.core.scene import MaskEstimate, Scene
from coseg.core.structures import Foregrounds
from coseg.features.sift import compute_dense_sift
from coseg.features.superpixels import compute_superpixels
from coseg.refinement.colour_models import compute_colour_costs, compute_gmm_costs
from coseg.refinement.energy import refine_estimate
from coseg.refinement.transfers import (
    MAX_SIFT_TRANSFER_COST,
    TransferSource,
    compute_colour_transfer_costs,
    compute_sift_transfer_costs,
)
from coseg.seeding.supervised import make_initial_estimate

IMAGE_SHAPE = (96, 128)
PALETTE = np.array([(110, 110, 110), (210, 40, 40), (40, 60, 210), (40, 200, 60)])  # grey, red, blue, green


def make_label_map(*squares: tuple[int, int, int], side: int = 30) -> np.ndarray:
    """Draw `squares` of `side` pixels, each given as (class_index, top, left)."""
    label_map = np.zeros(IMAGE_SHAPE, np.uint8)
    for class_index, top, left in squares:
        label_map[top : top + side, left : left + side] = class_index
    return label_map


def render_image(label_map: np.ndarray) -> np.ndarray:
    noise = np.random.default_rng(0).normal(0, 4, (*label_map.shape, 3))
    return (PALETTE[label_map] + noise).astype(np.uint8)


def make_scene(key: str, image: np.ndarray) -> Scene:
    return Scene(key, {"image": image_ops.encode_image(image)}, {"sift": compute_dense_sift(image)})


def make_estimate(label_map: np.ndarray) -> MaskEstimate:
    no_foregrounds = Foregrounds(np.zeros(0), np.zeros(0), np.zeros((0, 3)))
    return MaskEstimate.from_mask(label_map, np.zeros((2, 1, 1)), 0.0, no_foregrounds)


def find_min_cost_classes(costs: np.ndarray, class_indices: list[int]) -> np.ndarray:
    return np.array(class_indices)[image_ops.resize_planes(costs, IMAGE_SHAPE).argmin(0)]


def test_histogram_costs_discount_background_inside_oversized_mask() -> None:
    image, label_map = np.full((256, 256, 3), (90, 140, 230), np.uint8), np.zeros((256, 256), np.uint8)
    image[120:136, 60:200], label_map[113:143, 53:207] = (200, 30, 30), 1
    background_costs, foreground_costs = compute_colour_costs(image, label_map, [0, 1])
    assert (foreground_costs - background_costs)[115, 100] > 3
    assert (background_costs - foreground_costs)[128, 100] > 3


def test_gmm_costs_correct_shifted_multiclass_label_map() -> None:
    expected, class_indices = make_label_map((1, 10, 10), (3, 50, 80)), [0, 1, 3]
    shifted = make_label_map((1, 14, 14), (3, 46, 76))
    costs = compute_gmm_costs(make_scene("query", render_image(expected)), shifted, class_indices)
    assert costs.dtype == np.float32
    assert np.array_equal(find_min_cost_classes(costs, class_indices), expected)


def test_colour_transfer_removes_clutter_and_recovers_missed_region() -> None:
    scene = make_scene("query", render_image(make_label_map((1, 10, 10), (1, 55, 10), (3, 50, 80))))
    # One red square is a false negative, and the green square is a false positive.
    previous_estimate = make_estimate(make_label_map((1, 10, 10), (1, 50, 80)))
    source_scene = make_scene("source", render_image(make_label_map((1, 30, 50), (3, 60, 5))))
    source = TransferSource(source_scene, make_label_map((1, 30, 50)), 1, "colour", True)
    costs = compute_colour_transfer_costs(scene, previous_estimate, [source], [0, 1])
    assert np.array_equal(find_min_cost_classes(costs, [0, 1]), make_label_map((1, 10, 10), (1, 55, 10)))


def test_colour_transfer_keeps_class_absent_from_sources() -> None:
    expected, class_indices = make_label_map((1, 10, 10), (2, 50, 80)), [0, 1, 2]
    source_map = make_label_map((2, 30, 50))
    source = TransferSource(make_scene("source", render_image(source_map)), source_map, 2, "colour", True)
    scene = make_scene("query", render_image(expected))
    costs = compute_colour_transfer_costs(scene, make_estimate(expected), [source], class_indices)
    assert np.array_equal(find_min_cost_classes(costs, class_indices), expected)


def test_sift_transfer_warps_mask_regardless_of_colour() -> None:
    rng = np.random.default_rng(0)
    texture = sum(cv2.resize(rng.integers(0, 85, (side, side), np.uint8), (128, 96)) for side in (5, 12, 30))
    source_map, class_indices = make_label_map((2, 20, 30), side=40), [0, 1, 2]
    scene = make_scene("query", np.dstack([np.roll(texture, (12, 16), (0, 1)), 0 * texture, 0 * texture]))
    source_scene = make_scene("source", np.dstack([0 * texture, texture, texture]))
    source = TransferSource(source_scene, source_map, 2, "sift", False)
    costs = compute_sift_transfer_costs(scene, make_estimate(source_map), [source], class_indices)
    # The strips that np.roll wrapped around have no true match, so their costs must be small.
    predicted = image_ops.resize_array(costs[2], source_map.shape) < -0.2 * MAX_SIFT_TRANSFER_COST
    expected = make_label_map((2, 32, 46), side=40) == 2
    assert (predicted & expected).sum() / (predicted | expected).sum() > 0.85
    assert not costs[:2].any()


@pytest.mark.parametrize("compute_costs", [compute_colour_transfer_costs, compute_sift_transfer_costs])
def test_transfer_costs_are_independent_of_source_count(compute_costs) -> None:
    label_map = make_label_map((1, 30, 50))
    scene = make_scene("query", render_image(label_map))
    sources = [
        TransferSource(make_scene(key, render_image(label_map)), label_map, 1, "colour", True)
        for key in "abc"
    ]
    single_source_costs, three_source_costs = (
        compute_costs(scene, make_estimate(label_map), sources[:source_count], [0, 1])
        for source_count in (1, 3)
    )
    assert single_source_costs.any()
    assert three_source_costs == pytest.approx(single_source_costs, abs=1e-3)


@pytest.mark.parametrize("compute_costs", [compute_colour_transfer_costs, compute_sift_transfer_costs])
@pytest.mark.parametrize("shape", [(1, 1), (16, 16), (2, 512)])
def test_costs_are_finite_for_uniform_image_without_background(compute_costs, shape: tuple[int, int]) -> None:
    image, label_map = np.zeros((*shape, 3), np.uint8), np.ones(shape, np.uint8)
    source_scene = make_scene("source", render_image(make_label_map()))
    source = TransferSource(source_scene, 1 + make_label_map(), 1, "colour", True)
    gmm_costs = compute_gmm_costs(make_scene("query", image), label_map, [0, 1])
    transfer_costs = compute_costs(make_scene("query", image), make_estimate(label_map), [source], [0, 1])
    assert gmm_costs.shape == (2, *shape)
    assert np.isfinite(gmm_costs).all()
    assert np.isfinite(transfer_costs).all()


@pytest.mark.parametrize(
    ("shape", "class_index"), [((16, 16), 1), ((96, 128), 1), ((64, 512), 1), ((96, 128), 0), ((512, 3), 0)]
)
def test_refine_estimate_segments_rectangle_and_leaves_uniform_image_empty(
    shape: tuple[int, int], class_index: int
) -> None:
    config, expected = resolve_config({"preset": "multigroup"}), np.zeros(shape, np.uint8)
    expected[shape[0] // 4 : -shape[0] // 4, shape[1] // 4 : -shape[1] // 4] = class_index
    image = PALETTE[expected].astype(np.uint8)
    segments = compute_superpixels(image, config.superpixels)
    superpixel_arrays = {
        "image": image_ops.encode_image(image),
        "index": image_ops.encode_label_map(segments.index),
        "areas": segments.areas,
        "colours": segments.colours,
        "boxes": segments.boxes,
        "edges": segments.edges,
        "seams": segments.pairwise_costs,
    }
    scene = Scene("query", superpixel_arrays, {})
    estimate = refine_estimate(scene, make_initial_estimate(scene, "colour"), [], config.outlines)
    assert np.array_equal(estimate.mask, expected)
