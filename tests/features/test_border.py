import cv2
import numpy as np
import pytest

from coseg.features.border import compute_barrier_distance, compute_image_complexity, compute_object_prior
from coseg.features.superpixels import compute_superpixels


def make_image(clutter_amplitude: int) -> np.ndarray:
    """Draw a red rectangle on random tiles that differ from grey by up to `clutter_amplitude` levels."""
    tiles = 128 + np.random.default_rng(0).integers(-clutter_amplitude, clutter_amplitude + 1, (9, 12, 3))
    image = cv2.resize(tiles.astype(np.uint8), (120, 90), interpolation=cv2.INTER_NEAREST)
    image[30:60, 40:80] = (200, 40, 40)
    return image


def measure_complexity(image: np.ndarray) -> float:
    segments = compute_superpixels(image, {"count": 100, "compactness": 10, "side": 256, "rho": 2})
    return compute_image_complexity(image, segments)


def test_complexity_increases_with_clutter() -> None:
    low, medium, high = (measure_complexity(make_image(amplitude)) for amplitude in (0, 30, 120))
    assert 0 <= low < medium < high


@pytest.mark.parametrize("shape", [(1, 1), (16, 16), (3, 500)])
def test_uniform_image_has_unit_complexity_and_negative_prior(shape: tuple[int, int]) -> None:
    image = np.full((*shape, 3), 77, np.uint8)
    assert measure_complexity(image) == 1
    assert (compute_object_prior(image) < 0).all()


def test_object_prior_is_positive_only_on_object() -> None:
    image = make_image(10)
    assert np.array_equal(compute_object_prior(image) > 0, image[..., 0] == 200)


def test_barrier_distance_excludes_bottom_edge() -> None:
    values = np.full((12, 12, 1), 10, np.uint8)
    values[2:7, 2:7], values[4, 4] = 50, 0  # a bright square that encloses a dark pixel
    values[9:, 4:8] = 30  # a rectangle that touches the bottom edge
    values[7:9, 9:] = 90  # a rectangle that touches the right edge
    expected = np.zeros((12, 12))
    expected[2:7, 2:7], expected[4, 4], expected[9:, 4:8] = 40, 50, 20
    assert np.array_equal(compute_barrier_distance(values), expected)
