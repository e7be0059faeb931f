import cv2
import numpy as np
import pytest

from coseg.core.image_ops import resize_label_map
from coseg.core.masks import find_class_components
from coseg.formats.results.encoding import encode_previews
from coseg.refinement.upsampling import upsample_label_map

COLOURS = np.array([[40, 110, 50], [210, 80, 60], [70, 90, 220]])


def make_discs():
    expected = np.zeros((900, 1200), np.uint8)
    cv2.circle(expected, (500, 450), 300, 1, cv2.FILLED)
    cv2.circle(expected, (850, 500), 200, 2, cv2.FILLED)
    return expected


def resize_mask(mask, width, height):
    return resize_label_map(mask, (height, width))


def test_upsampling_follows_full_resolution_edges():
    expected = make_discs()
    image = (COLOURS[expected] + np.random.default_rng(0).integers(-25, 25, (*expected.shape, 3))).astype(
        np.uint8
    )
    coarse = resize_mask(expected, 120, 90)
    upsampled = upsample_label_map(coarse, image)
    assert (upsampled != expected).sum() < 0.2 * (resize_mask(coarse, 1200, 900) != expected).sum()
    assert len(list(find_class_components(upsampled))) == 2


def test_upsampling_is_smooth_without_edges():
    expected = make_discs()
    coarse = resize_mask(expected, 120, 90)
    upsampled = upsample_label_map(coarse, np.full((*expected.shape, 3), 128, np.uint8))
    assert (upsampled != expected).sum() < 0.7 * (resize_mask(coarse, 1200, 900) != expected).sum()


@pytest.mark.parametrize(
    ("height", "width", "coarse_shape"), [(16, 16, (8, 8)), (16, 16, (64, 64)), (20, 40000, (1, 512))]
)
def test_upsampling_with_tiny_image_and_panorama(height, width, coarse_shape):
    expected = np.zeros((height, width), np.uint8)
    expected[:, width // 2 :] = 1
    image = COLOURS.astype(np.uint8)[expected]
    upsampled = upsample_label_map(resize_mask(expected, *coarse_shape[::-1]), image)
    assert (upsampled == expected).mean() > 0.999
    assert all(encode_previews(image))


def test_upsampling_keeps_full_resolution_mask():
    mask = np.eye(16, dtype=np.uint8)
    assert upsample_label_map(mask, np.zeros((16, 16, 3), np.uint8)) is mask
