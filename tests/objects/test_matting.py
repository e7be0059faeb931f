"""Cutouts of an object whose true opacity and colour are known."""

import cv2
import numpy as np
import pytest

from coseg.core.masks import crop_mask
from coseg.objects.matting import extract_cutout

RED, GREEN = np.array([200, 40, 30]), np.array([40, 220, 90])


def make_red_on_green(alpha):
    noise = np.random.default_rng(0).normal(0, 2, (*alpha.shape, 3))
    return (alpha[..., None] * RED + (1 - alpha[..., None]) * GREEN + noise).astype(np.uint8)


@pytest.mark.parametrize(("radius", "excess"), [(30, 0), (80, 2), (300, 4)])  # the last spans several tiles
def test_extract_cutout_edge_is_soft_and_accurate_without_fringe(radius, excess):
    distance = np.hypot(*np.mgrid[-radius - 20 : radius + 21, -radius - 20 : radius + 21])
    image = make_red_on_green(np.clip((radius - distance) / 2 + 0.5, 0, 1))
    cutout = extract_cutout(image, crop_mask(0, 0, distance < radius + excess))
    alpha = cutout[..., 3] / 255
    assert (alpha.sum() / np.pi) ** 0.5 == pytest.approx(radius, abs=0.3)
    assert 1 < ((alpha > 0.05) & (alpha < 0.95)).sum() / (2 * np.pi * radius) < 3
    assert np.abs(cutout[alpha > 0][:, :3] - RED).max() < 20
    assert not cutout[alpha == 0].any()


def test_extract_cutout_keeps_colour_of_thin_and_tapering_parts():
    mask = np.zeros((420, 620), np.uint8)
    mask[10:410, 10:400] = mask[50, 400:600] = 1
    cv2.fillPoly(mask, [np.array([[400, 190], [400, 210], [480, 200]])], 1)
    cutout = extract_cutout(make_red_on_green(mask), crop_mask(0, 0, mask > 0))
    assert cutout.shape[1] >= 590
    assert cutout[..., 3].sum() / 255 == pytest.approx(mask.sum(), rel=0.005)
    assert np.abs(cutout[cutout[..., 3] > 0][:, :3] - RED).max() < 20


@pytest.mark.parametrize("size", [1, 16])
def test_extract_cutout_with_single_pixel_and_whole_image(size):
    cutout = extract_cutout(np.full((16, 16, 3), 90, np.uint8), crop_mask(0, 0, np.ones((size, size), bool)))
    assert cutout[:size, :size].tolist() == [[[90, 90, 90, 255]] * size] * size
