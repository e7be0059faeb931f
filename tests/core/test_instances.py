"""The `Instances` container, and the stage results that hold it."""

import numpy as np
import pytest

from coseg.core.classes import ClassMapping
from coseg.core.instances import Instances, build_id_lookup
from coseg.core.masks import CroppedMask
from coseg.objects.stage_results import Detections


@pytest.fixture
def instances() -> Instances:
    masks = [
        CroppedMask(1, 2, np.eye(3, dtype=bool)),
        CroppedMask.from_box((5, 0, 7, 4)),
        CroppedMask(0, 6, np.ones((1, 2), bool)),
    ]
    return Instances((8, 9), masks, categories=[2, 1, 3], scores=np.float32([0.5, 1, 0.25]), is_box=[0, 1, 0])


def test_instances_rejects_column_of_other_length(instances: Instances):
    with pytest.raises(ValueError, match="`scores` must have 3 rows"):
        instances.replace_columns(scores=[1.0])


def test_instances_rejects_missing_column_without_default(instances: Instances):
    with pytest.raises(ValueError, match="no `embeddings`"):
        _ = instances.embeddings


@pytest.mark.parametrize(
    ("selector", "expected"),
    [([2, 0], [3, 2]), (np.array([False, True, True]), [1, 3]), (np.s_[:1], [2]), ([], [])],
)
def test_instances_selects_rows(instances: Instances, selector, expected):
    selected = instances[selector]
    assert selected.categories.tolist() == expected
    assert [mask.area for mask in selected.masks] == [{2: 3, 1: 8, 3: 2}[category] for category in expected]


def test_instances_row_of_box_has_no_mask(instances: Instances):
    assert [row.mask is None for row in instances] == [False, True, False]
    assert Instances.from_rows((8, 9), list(instances)).is_box.tolist() == [False, True, False]


def test_concatenate_fills_defaults_and_checks_shape(instances: Instances):
    combined = instances.concatenate(Instances((8, 9), instances.masks[:1], categories=[4]))
    assert (combined.categories.tolist(), combined.scores.tolist()) == ([2, 1, 3, 4], [0.5, 1, 0.25, 1])
    with pytest.raises(ValueError, match="image_shape"):
        instances.concatenate(Instances((9, 9)))


def test_id_lookup_removes_dropped_class(instances: Instances):
    lookup = build_id_lookup(ClassMapping([7, 0, 4], {4: "cup", 7: "cat"}, {}))
    assert lookup.map_instances(instances).categories.tolist() == [7, 4]
    assert lookup.map_instances(instances, keep_dropped=True).categories.tolist() == [0, 7, 4]


def test_detections_round_trip_keeps_masks_and_precision(instances: Instances):
    restored = Detections.from_arrays(Detections(instances, 0.75).to_arrays())
    assert (restored.confidence, restored.instances.scores.dtype) == (0.75, np.float32)
    assert np.array_equal(restored.instances.to_label_map(), instances.to_label_map())
