"""Tests of reading examples: labels that mark only some objects of an image."""

import numpy as np
import pytest
from formats.label_factories import CAT_POLYGON, CSV_HEADER, DOG_POLYGON, LABEL_MAP

from coseg.core.structures import BACKGROUND, UNKNOWN
from coseg.errors import CosegError
from coseg.store.annotations import StoredAnnotation, pack_annotation

CAT_BOX = {"label": "cat", "shape_type": "rectangle", "points": [[20, 10], [120, 60]]}
CAT_POINT = {"label": "cat", "shape_type": "point", "points": [[50, 30]]}
CAT_SCRIBBLE = {"label": "cat", "shape_type": "line", "points": [[30, 30], [90, 30]]}
CAT_MASK = {"label": "cat", "shape_type": "polygon", "points": CAT_POLYGON}
DOG_MASK = {"label": "dog", "shape_type": "polygon", "points": DOG_POLYGON}
DOG_POINT = {"label": "dog", "shape_type": "point", "points": [[150, 70]]}


def read_examples(workspace, files, **options):
    return workspace.read_run_labels(files, subpaths=(), example_subpaths=("",), **options)[0]


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": {"shapes": [CAT_MASK, DOG_MASK]}, "b.json": {"shapes": []}},
        {"a.png": LABEL_MAP, "b.png": np.zeros_like(LABEL_MAP), "classes.txt": "cat\ndog"},
    ],
    ids=["polygons", "masks"],
)
def test_examples_leave_background_and_empty_files_unknown(workspace, files):
    labels = read_examples(workspace, files, shapeless="empty")
    annotation = labels.make_annotation("a.jpg")
    assert (labels.paths, labels.classes, annotation.is_exhaustive) == (["a.jpg"], ["cat", "dog"], False)
    assert np.array_equal(annotation.mask, np.where(LABEL_MAP, LABEL_MAP, UNKNOWN))
    assert [instance.category for instance in annotation.instances] == [1, 2]


def test_examples_keep_boxes_points_and_drawn_background(workspace):
    background = {"label": "background", "shape_type": "rectangle", "points": [[0, 90], [10, 100]]}
    labels = read_examples(workspace, {"a.json": {"shapes": [CAT_BOX, DOG_POINT, background]}})
    annotation = labels.make_annotation("a.jpg")
    assert [(row.box_xyxy, row.mask) for row in annotation.instances] == [((20, 10, 120, 60), None)]
    assert np.count_nonzero(annotation.mask == BACKGROUND) == 100
    stored = StoredAnnotation(pack_annotation(annotation, 100))
    working = stored.read_working_annotation()
    assert (stored.is_exhaustive, working.is_exhaustive, working.points) == (False, False, ((2, 75, 35),))
    assert len(stored.read_instances((100, 200))) == 1


def test_examples_of_several_sources_add_up_without_duplicates(workspace):
    files = {
        "one/a.json": {"shapes": [CAT_BOX, DOG_MASK]},
        "two/b.csv": CSV_HEADER + "a.jpg,cat,20,10,120,60\na.jpg,cat,0,0,9,9",
    }
    labels, _ = workspace.read_run_labels(files, subpaths=(), example_subpaths=("one", "two"))
    annotation = labels.make_annotation("a.jpg")
    assert sorted(instance.category for instance in annotation.instances) == [1, 1, 2]
    assert annotation.boxes.tolist() == [[1, 0, 0, 9, 9], [1, 20, 10, 120, 60]]
    assert annotation.mask[80, 170] == 2


def test_examples_share_classes_with_labels_and_yield_to_them(workspace):
    files = {
        "all/a.json": {"shapes": [DOG_MASK]},
        "some/a.json": {"shapes": [CAT_BOX]},
        "some/b.json": {"shapes": [CAT_BOX, DOG_MASK]},
    }
    labels, _ = workspace.read_run_labels(files, subpaths=("all",), example_subpaths=("some",))
    assert labels.classes == ["dog", "cat"]
    assert (labels.example_paths, labels.overridden_example_paths) == ({"b.jpg"}, {"a.jpg"})
    assert np.unique(labels.make_annotation("a.jpg").mask).tolist() == [BACKGROUND, 1]
    assert [instance.category for instance in labels.make_annotation("b.jpg").instances] == [2, 1]


@pytest.mark.parametrize(
    ("shape", "are_partial", "is_example", "instance_count"),
    [
        (CAT_POINT, False, True, 0),
        (CAT_SCRIBBLE, False, False, None),
        (CAT_BOX, False, False, 1),
        (CAT_BOX, True, True, 1),
    ],
)
def test_labels_are_examples_if_only_points_or_partial(
    workspace, shape, are_partial, is_example, instance_count
):
    labels, _ = workspace.read_run_labels({"a.json": {"shapes": [shape]}}, are_partial=are_partial)
    annotation = labels.make_annotation("a.jpg")
    assert annotation.is_exhaustive is not is_example
    assert (None if annotation.instances is None else len(annotation.instances)) == instance_count
    assert ("example" in pack_annotation(annotation, 100)) is is_example


def test_examples_without_objects_are_refused(workspace):
    with pytest.raises(CosegError, match="marks no object"):
        read_examples(workspace, {"a.json": {"shapes": []}})
