"""Rasterisation of shapes into instances."""

import numpy as np
from formats.label_factories import (
    CAT_POLYGON,
    DOG_POLYGON,
    LABEL_MAP,
    get_label_map,
    list_instances,
    make_coco,
    make_coco_polygon,
    make_coco_rle,
    make_labelme,
    make_shape,
)

from coseg.core.structures import UNKNOWN

CORNER_SQUARE = [[0, 0], [10, 0], [10, 10], [0, 10]]
ADJACENT_SQUARE = [[10, 0], [20, 0], [20, 10], [10, 10]]
DISTANT_SQUARE = [[190, 90], [200, 90], [200, 100], [190, 100]]


def test_rasterise_separates_touching_shapes(workspace):
    labels = workspace.read_labels(
        {"a.json": make_labelme(make_shape("nut", CORNER_SQUARE), make_shape("nut", ADJACENT_SQUARE))}
    )
    assert list_instances(labels) == [("nut", (0, 0, 10, 10), 100), ("nut", (10, 0, 20, 10), 100)]


def test_rasterise_merges_group_within_each_class(workspace):
    grouped_shapes = (
        make_shape("nut", CORNER_SQUARE, group_id=0),
        make_shape("fig", ADJACENT_SQUARE, group_id=0),
        make_shape("nut", DISTANT_SQUARE, group_id=0),
    )
    labels = workspace.read_labels({"a.json": make_labelme(*grouped_shapes, make_shape("nut", CAT_POLYGON))})
    assert list_instances(labels) == [
        ("nut", (0, 0, 200, 100), 200),
        ("fig", (10, 0, 20, 10), 100),
        ("nut", (20, 10, 120, 60), 5000),
    ]


def test_rasterise_merges_polygons_of_one_annotation(workspace):
    multipolygon = {"segmentation": [np.ravel(CORNER_SQUARE).tolist(), np.ravel(DISTANT_SQUARE).tolist()]}
    labels = workspace.read_labels(
        {"c.json": make_coco([(1, multipolygon), (1, make_coco_polygon(ADJACENT_SQUARE))])}
    )
    assert list_instances(labels) == [("cat", (0, 0, 200, 100), 200), ("cat", (10, 0, 20, 10), 100)]


def test_rasterise_assigns_overlap_to_later_shape(workspace):
    labels = workspace.read_labels(
        {"a.json": make_labelme(make_shape("cat", CAT_POLYGON), make_shape("cat", DOG_POLYGON))}
    )
    assert [area for *_, area in list_instances(labels)] == [5000 - 200, 3200]


def test_rasterise_keeps_fully_occluded_instance(workspace):
    occluded_square = [[30, 20], [40, 20], [40, 30], [30, 30]]
    labels = workspace.read_labels(
        {"a.json": make_labelme(make_shape("tag", occluded_square), make_shape("cat", CAT_POLYGON))}
    )
    assert list_instances(labels)[0] == ("tag", (30, 20, 40, 30), 100)


def test_rasterise_keeps_overlapping_boxes_whole(workspace):
    boxes = [(1, {"bbox": box}) for box in ([20, 10, 100, 50], [60, 30, 100, 50], [70, 35, 10, 10])]
    labels = workspace.read_labels({"c.json": make_coco(boxes)})
    assert [box for _, box, _ in list_instances(labels)] == [
        (20, 10, 120, 60),
        (60, 30, 160, 80),
        (70, 35, 80, 45),
    ]
    assert all(area is None for *_, area in list_instances(labels))


def test_rasterise_labels_crowd_pixels_without_instance(workspace):
    crowds = [
        (2, make_coco_rle(LABEL_MAP == 2, compressed=True)),
        (2, {"bbox": [0, 0, 10, 10], "iscrowd": 1}),
    ]
    labels = workspace.read_labels({"c.json": make_coco([(1, make_coco_polygon(DISTANT_SQUARE)), *crowds])})
    label_map = get_label_map(labels)
    assert list_instances(labels) == [("cat", (190, 90, 200, 100), 100)]
    assert (label_map[70, 150], label_map[5, 5]) == (2, UNKNOWN)


def test_rasterise_scribbles_leave_instances_unknown(workspace):
    labels = workspace.read_labels({"a.json": make_labelme(make_shape("cat", CAT_POLYGON[:2], "line"))})
    assert list_instances(labels) is None
