"""The conversion of masks to polygons."""

import cv2
import numpy as np
import pytest

from coseg.core.masks import crop_mask, find_class_components
from coseg.core.structures import ImageRecord
from coseg.formats.labels import shapes
from coseg.objects.polygons import trace_polygons


def list_components(mask):
    return [component for _, component in find_class_components(mask)]


@pytest.mark.parametrize("seed", range(4))
def test_trace_polygons_stays_within_pixel_of_ragged_components(seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(90, 120)), (0, 0), 0.5 + seed)
    mask = (noise > -0.6 * noise.std()).astype(np.uint8)
    rasterised = np.zeros_like(mask)
    for component in list_components(mask):
        [polygon] = trace_polygons(component, truncated=True)
        assert len(polygon) >= 3
        cv2.fillPoly(rasterised, [polygon.astype(np.int32)], 1)
    kernel = np.ones((3, 3), np.uint8)
    assert (rasterised <= cv2.dilate(mask, kernel)).all()
    assert (rasterised >= cv2.erode(mask, kernel, borderValue=0)).all()
    assert (rasterised == mask).mean() > 0.9


def trace_and_rasterise(mask):
    """Return the vertex count of `mask`'s polygon, and the mask that a correction reads from it."""
    [polygon] = trace_polygons(crop_mask(0, 0, mask > 0))
    polygon_mask = shapes.make_polygon(
        "a", polygon, ImageRecord("a", "", *mask.shape[::-1], "", "a")
    ).rasterise_mask()
    return len(polygon), polygon_mask.crop_to_box((0, 0, *mask.shape[::-1]))


@pytest.mark.parametrize("radius", [40, 150, 600])
def test_trace_polygons_of_ellipse_has_few_vertices_and_keeps_area(radius):
    mask = np.zeros((3 * radius, 3 * radius), np.uint8)
    cv2.ellipse(mask, (radius * 3 // 2,) * 2, (radius, radius * 2 // 3), 30, 0, 360, 1, cv2.FILLED)
    vertex_count, rasterised = trace_and_rasterise(mask)
    assert vertex_count <= 16
    assert (rasterised & mask).sum() / (rasterised | mask).sum() > 0.965
    assert rasterised.sum() / mask.sum() == pytest.approx(1, abs=0.02)


def test_trace_polygons_of_rectangle_is_exact():
    mask = np.pad(np.ones((70, 200), np.uint8), 5)
    vertex_count, rasterised = trace_and_rasterise(mask)
    assert vertex_count == 4
    assert np.array_equal(rasterised, mask)


def test_trace_polygons_keeps_thin_ring_and_its_hole():
    mask = cv2.circle(np.zeros((500, 500), np.uint8), (250, 250), 200, 1, 12)
    _, rasterised = trace_and_rasterise(mask)
    assert (rasterised & mask).sum() / (rasterised | mask).sum() > 0.93
