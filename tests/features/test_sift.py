import numpy as np
import pytest

from coseg.features.sift import (
    DENSE_GRID_SIDE,
    DENSE_IMAGE_SIDE,
    MAX_COLOUR_SIFT_CELLS,
    compute_colour_sift,
    compute_dense_sift,
)


@pytest.mark.parametrize(("gradient", "expected_bin"), [((0, 1), 0), ((1, 0), 2), ((0, -1), 4), ((-1, 0), 6)])
def test_dense_sift_of_ramp_fills_one_orientation_bin(gradient: tuple[int, int], expected_bin: int) -> None:
    offsets = np.indices((DENSE_IMAGE_SIDE, DENSE_IMAGE_SIDE)) - DENSE_IMAGE_SIDE // 2
    grey = (np.tensordot(gradient, offsets, 1) + 128).astype(np.uint8)
    descriptors = compute_dense_sift(np.dstack([grey] * 3))
    cells = descriptors[DENSE_GRID_SIDE // 2, DENSE_GRID_SIDE // 2].reshape(16, 8)
    assert np.flatnonzero(cells.any(0)).tolist() == [expected_bin]
    assert np.ptp(cells[:, expected_bin]) == 0


@pytest.mark.parametrize("shape", [(1, 1), (16, 16), (2, 512), (512, 300)])
def test_dense_sift_grid_is_independent_of_image_shape(shape: tuple[int, int]) -> None:
    descriptors = compute_dense_sift(np.random.default_rng(3).integers(0, 256, (*shape, 3), np.uint8))
    assert (descriptors.shape, descriptors.dtype) == ((DENSE_GRID_SIDE, DENSE_GRID_SIDE, 128), np.uint8)


@pytest.mark.parametrize("shape", [(1, 1), (16, 16), (300, 300), (3, 4096)])
def test_colour_sift_is_bounded_in_size_and_zero_on_uniform_image(shape):
    descriptors = compute_colour_sift(np.full((*shape, 3), (10, 200, 90), np.uint8))
    assert 512 <= descriptors.nbytes <= 512 * MAX_COLOUR_SIFT_CELLS
    assert not descriptors.any()
