"""Objects one or two pixels thick, as readers rasterise their polygons."""

import cv2
import numpy as np
import pytest
from formats.datasets.finished_run import compute_iou
from pycocotools import mask as coco_mask

from coseg.core.masks import crop_mask
from coseg.objects.polygons import trace_polygons


def make_thin_masks():
    masks = {}
    for thickness in (1, 2):
        for name, end in {"row": (70, 5), "column": (5, 50), "diagonal": (50, 50), "slope": (70, 23)}.items():
            line = cv2.line(np.zeros((60, 80), np.uint8), (5, 5), end, 1)
            masks[f"{name}-{thickness}"] = cv2.dilate(line, np.ones((thickness, thickness), np.uint8))
    masks["ring"] = cv2.circle(np.zeros((60, 80), np.uint8), (40, 30), 20, 1)
    masks["pixel"] = np.pad(np.ones((1, 1), np.uint8), ((59, 0), (79, 0)))
    return masks


def fill_with_pycocotools(polygon):
    return coco_mask.decode(coco_mask.frPyObjects([polygon.ravel().tolist()], 60, 80))[..., 0]


@pytest.mark.parametrize("name", make_thin_masks())
def test_trace_polygons_thin_object_survives_pycocotools(name):
    mask = make_thin_masks()[name]
    [polygon] = trace_polygons(crop_mask(0, 0, mask > 0))
    assert compute_iou(fill_with_pycocotools(polygon), mask) >= 0.9


@pytest.mark.parametrize("name", make_thin_masks())
def test_trace_polygons_truncated_thin_object_survives_both_rasterisers(name):
    mask = make_thin_masks()[name]
    [polygon] = trace_polygons(crop_mask(0, 0, mask > 0), truncated=True)
    assert compute_iou(fill_with_pycocotools(polygon), mask) >= 0.55
    assert compute_iou(cv2.fillPoly(np.zeros_like(mask), [polygon.astype(np.int32)], 1), mask) >= 0.7
