import numpy as np
import pytest

from coseg.core.image_ops import l2_normalise
from coseg.seeding.modes import find_modes
from coseg.seeding.salient_patches import ObjectParts


def make_parts(class_by_image):
    """Create four parts per image, near the coordinate axis that `class_by_image` gives."""
    axes = np.eye(32)[np.repeat(class_by_image, 4)]
    directions = l2_normalise(axes + np.random.default_rng(0).normal(0, 0.08, axes.shape))
    return ObjectParts(directions, np.full(len(axes), 0.25, np.float32))


@pytest.mark.parametrize(
    ("class_by_image", "mode_count", "expected"),
    [
        ([0] * 9, 1, {0}),
        ([0] * 6 + [1] * 4 + [2] * 3, 3, {0, 1, 2}),
        ([0] * 6 + [1] * 4 + [2, 3, 4], 2, {0, 1}),
        ([0] * 4 + [1] * 7 + [2] * 3, 1, {1}),
    ],
)
def test_find_modes_returns_most_frequent_classes(class_by_image, mode_count, expected):
    modes = find_modes(make_parts(class_by_image), mode_count, np.random.default_rng(0))
    assert sorted(modes.argmax(1)) == sorted(expected)
    assert modes.max(1).min() > 0.95
