"""SIFT flow, on textures that are warped by a known flow."""

import itertools

import cv2
import numpy as np
import pytest

from coseg.features.sift import DENSE_GRID_SIDE, DENSE_IMAGE_SIDE, compute_dense_sift
from coseg.refinement.sift_flow import (
    DISPLACEMENT_WEIGHT,
    MAX_SMOOTHNESS_COST,
    SMOOTHNESS_WEIGHT,
    compute_sift_flow,
    propagate_beliefs,
)

GRID_STRIDE = DENSE_IMAGE_SIDE // DENSE_GRID_SIDE
GRID_POINTS = np.indices((DENSE_GRID_SIDE, DENSE_GRID_SIDE))
PIXEL_POINTS = np.indices((DENSE_IMAGE_SIDE, DENSE_IMAGE_SIDE))


def make_texture(seed: int, height: int = DENSE_IMAGE_SIDE, width: int = DENSE_IMAGE_SIDE) -> np.ndarray:
    rng = np.random.default_rng(seed)
    octaves = [cv2.resize(rng.random((side, side, 3)), (width, height)) for side in (6, 16, 40)]
    return (85 * sum(octaves)).astype(np.uint8)


def measure_flow_accuracy(true_flow: np.ndarray, gain: float = 1.0) -> float:
    """Warp a texture by the (2, h, w) `true_flow`, in pixels, and multiply its brightness by `gain`.

    Returns the fraction of the points that remain in the image whose flow is recovered to one grid step.
    """
    reference = make_texture(0)
    rows, columns = (PIXEL_POINTS + true_flow).astype(np.float32)
    query = cv2.remap(reference, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
    targets = compute_sift_flow(
        compute_dense_sift((query * gain).astype(np.uint8)), compute_dense_sift(reference)
    ).targets
    grid_centres = np.s_[GRID_STRIDE // 2 :: GRID_STRIDE]
    expected = GRID_POINTS + true_flow[:, grid_centres, grid_centres] / GRID_STRIDE
    is_in_image = ((expected >= 0) & (expected <= DENSE_GRID_SIDE - 1)).all(0)
    return float((np.abs(targets - expected).max(0) <= 1)[is_in_image].mean())


@pytest.mark.parametrize("shift", [(8, -12), (-40, 28), (2, 45)])
def test_sift_flow_recovers_translation_under_brightness_change(shift: tuple[int, int]) -> None:
    true_flow = np.broadcast_to(np.reshape(shift, (2, 1, 1)), PIXEL_POINTS.shape)
    assert measure_flow_accuracy(true_flow, gain=0.5) > 0.9


@pytest.mark.parametrize(("scale", "degrees"), [(1.15, 0), (1, 10), (0.9, -6)])
def test_sift_flow_recovers_scale_and_rotation(scale: float, degrees: float) -> None:
    matrix = cv2.getRotationMatrix2D((0, 0), degrees, scale)[:, :2] - np.eye(2)
    assert measure_flow_accuracy(np.einsum("ij,jhw->ihw", matrix, PIXEL_POINTS - DENSE_IMAGE_SIDE / 2)) > 0.9


def test_sift_flow_recovers_motion_discontinuity() -> None:
    true_flow = np.zeros(PIXEL_POINTS.shape)
    true_flow[1, : DENSE_IMAGE_SIDE // 2], true_flow[1, DENSE_IMAGE_SIDE // 2 :] = 16, -16
    assert measure_flow_accuracy(true_flow) > 0.85


@pytest.mark.parametrize("image", [make_texture(1), np.full((40, 30, 3), 90, np.uint8)])
def test_sift_flow_is_zero_for_identical_images(image: np.ndarray) -> None:
    flow = compute_sift_flow(compute_dense_sift(image), compute_dense_sift(image))
    assert np.array_equal(flow.targets, GRID_POINTS)
    assert not flow.distances.any()


def test_sift_flow_reports_l1_distances_on_odd_sized_grid() -> None:
    query, reference = (compute_dense_sift(make_texture(seed))[:27, :13].copy() for seed in (1, 2))
    flow = compute_sift_flow(query, reference)
    assert np.array_equal(flow.distances, np.abs(query.astype(int) - flow.warp_map(reference)).sum(2))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("shape", [(1, 5), (5, 1)])
def test_propagate_beliefs_is_exact_on_chains(seed: int, shape: tuple[int, int]) -> None:
    rng = np.random.default_rng(seed)
    # A matching cost that is a sum over the two layers gives two independent chains, which have no cycle.
    layer_costs = rng.uniform(0, 2000, (2, 5, 3))
    # The step of 30 exceeds the truncation of the smoothness cost.
    initial_flow = rng.integers(-1, 2, (2, 5)) + np.array([0, 0, 0, 30, 30])

    def compute_energy(layer: int, offsets: tuple[int, ...]) -> float:
        flow = initial_flow[layer] + offsets - 1
        smoothness = np.minimum(SMOOTHNESS_WEIGHT * np.abs(np.diff(flow)), MAX_SMOOTHNESS_COST).sum()
        return (
            layer_costs[layer, range(5), offsets].sum()
            + DISPLACEMENT_WEIGHT * np.abs(flow).sum()
            + smoothness
        )

    costs = (layer_costs[0, :, :, None] + layer_costs[1, :, None]).astype(np.float32).reshape(*shape, 3, 3)
    best_offsets = propagate_beliefs(costs, initial_flow.reshape(2, *shape), 2).reshape(2, 5)
    for layer in range(2):
        min_energy = min(compute_energy(layer, offsets) for offsets in itertools.product(range(3), repeat=5))
        assert compute_energy(layer, tuple(best_offsets[layer])) == pytest.approx(min_energy)
