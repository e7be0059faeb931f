import numpy as np
import pytest

from coseg.core.masks import crop_mask
from coseg.objects.mask_refinement import add_margin, measure_margin


def make_disc(radius, x=50):
    ys, xs = np.mgrid[:100, :140]
    return crop_mask(0, 0, np.hypot(xs - x, ys - 50) <= radius)


@pytest.mark.parametrize("margin", [0, 2, 4])
def test_add_margin_reproduces_measured_margin(margin):
    measured = measure_margin(make_disc(30), make_disc(30 + margin))
    assert measured == pytest.approx(margin, abs=0.3)
    grown = add_margin(make_disc(30), measured, np.zeros((100, 140), bool))
    assert grown.area == pytest.approx(make_disc(30 + margin).area, rel=0.03)


def test_add_margin_leaves_neighbour_intact():
    masks, is_occupied = [make_disc(20), make_disc(20, x=92)], np.zeros((100, 140), bool)
    for mask in masks:
        is_occupied[mask.roi] |= mask.pixels
    first, second = (add_margin(mask, 4, is_occupied).crop_to_box((0, 0, 140, 100)) for mask in masks)
    assert not (first & second).any()
    assert second[masks[1].roi][masks[1].pixels].all() and first.sum() > masks[0].area
