"""Tests of the score and area thresholds."""

import numpy as np
import pytest

from coseg.core.instances import GroundTruth, Instances, Segmentation
from coseg.core.masks import CroppedMask
from coseg.core.structures import UNKNOWN
from coseg.method.instance_filter import DETECTOR_MIN_SCORE, filter_instances

IMAGE_SHAPE = (20, 60)
# With the areas 100, 25 and 4.
MASKS = [CroppedMask.from_box(box) for box in ((0, 0, 10, 10), (20, 0, 25, 5), (40, 0, 42, 2))]
SCORES = [DETECTOR_MIN_SCORE / 2, 0.89996, 1.0]
SEGMENTATION = Segmentation.from_instances(
    Instances(IMAGE_SHAPE, MASKS, categories=[1, 2, 1], scores=SCORES), 0.5
)


def list_areas(segmentation):
    assert np.array_equal(segmentation.mask, segmentation.instances.to_label_map())
    return [mask.area for mask in segmentation.instances.masks]


def make_point_map():
    """Return a label map in which only one pixel, of the smallest instance, is known."""
    label_map = np.full(IMAGE_SHAPE, UNKNOWN, np.uint8)
    label_map[0, 40] = 1
    return label_map


@pytest.mark.parametrize(
    ("min_score", "min_area", "has_fitted_detector", "expected"),
    [
        ("auto", 0, False, [100, 25, 4]),
        ("auto", 0, True, [25, 4]),
        (0, 0, True, [100, 25, 4]),
        (0.9, 0, False, [25, 4]),  # the second score is published as 0.9
        (0, 25, True, [100, 25]),
        (0.95, 5, True, []),
    ],
)
def test_filter_instances_applies_both_thresholds(min_score, min_area, has_fitted_detector, expected):
    assert list_areas(filter_instances(SEGMENTATION, min_score, min_area, has_fitted_detector)) == expected


def test_filter_instances_keeps_all_of_labelled_image():
    ground_truth = GroundTruth(SEGMENTATION.mask, SEGMENTATION.instances)
    assert list_areas(filter_instances(SEGMENTATION, 1, 1000, True, ground_truth)) == [100, 25, 4]


def test_filter_instances_keeps_only_examples_of_example_image():
    boxes = Instances(IMAGE_SHAPE, [CroppedMask.from_box((0, 0, 22, 11))], categories=[1], is_box=[True])
    ground_truth = GroundTruth(make_point_map(), boxes, is_exhaustive=False)
    filtered = filter_instances(SEGMENTATION, 1, 1000, True, ground_truth)
    assert (list_areas(filtered), filtered.instances.scores.tolist()) == ([100, 4], [1, 1])


def test_filter_instances_scribbled_image_has_no_automatic_threshold():
    ground_truth = GroundTruth(make_point_map(), None)
    assert list_areas(filter_instances(SEGMENTATION, "auto", 50, True, ground_truth)) == [100, 4]
