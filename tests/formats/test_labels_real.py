"""The label readers on files that real annotation tools wrote."""

import json
from pathlib import Path

import numpy as np
import pytest
from formats.label_factories import get_boxes, get_label_map
from PIL import Image
from pycocotools.coco import COCO

from coseg.core.structures import UNKNOWN, ImageRecord
from coseg.formats.discovery import drop_suffix, is_image_file, walk_files
from coseg.formats.images import read_upright_size
from coseg.formats.labels import read_labels

SHARED_DIRECTORY = Path(__file__).parents[3] / "shared"
pytestmark = pytest.mark.skipif(
    not SHARED_DIRECTORY.is_dir(), reason="the research data in ../shared is absent"
)


def read_shared_labels(source, image_directory):
    image_directory = SHARED_DIRECTORY / image_directory
    paths = [path for path in walk_files(image_directory) if is_image_file(image_directory / path)]
    images = [
        ImageRecord(path, "", *read_upright_size(image_directory / path), "", drop_suffix(path))
        for path in paths
    ]
    return read_labels(SHARED_DIRECTORY / source, image_directory, images)


def get_name_map(labels, path):
    """Return the (height, width) class name of each pixel of the image `path`."""
    names = np.array(["", *labels.classes, *["?"] * (UNKNOWN - len(labels.classes))])
    return names[get_label_map(labels, path)]


def test_read_labelme_polygons_match_voc_masks():
    polygons, masks = (
        read_shared_labels("formats/labelme", "formats/labelme"),
        read_shared_labels("formats/voc-masks", "formats/labelme"),
    )
    assert polygons.classes == ["bottle", "bus", "car", "chair", "person", "sofa"]
    assert masks.classes[14] == "person"
    assert len(polygons.paths) == len(masks.paths) == 3
    for path in polygons.paths:
        assert (get_name_map(polygons, path) == get_name_map(masks, path)).mean() > 0.98


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("source", "image_directory"),
    [
        ("formats/coco-crowd/instances.json", "formats/coco-crowd"),
        ("formats/coco-polygons/trainval.json", "bench/multi/fruits/photos"),
    ],
)
def test_read_coco_matches_pycocotools(source, image_directory):
    labels, reference = read_shared_labels(source, image_directory), COCO(SHARED_DIRECTORY / source)
    assert len(labels.paths) == len(reference.imgs)
    for image_id, image in reference.imgs.items():
        expected = np.zeros((image["height"], image["width"]), np.uint8)
        for annotation in reference.imgToAnns[image_id]:
            class_index = labels.classes.index(reference.cats[annotation["category_id"]]["name"]) + 1
            expected[reference.annToMask(annotation) > 0] = class_index
        assert np.array_equal(get_label_map(labels, image["file_name"]), expected)


@pytest.mark.parametrize("case", ["dogs-jump", "farm", "fruits", "riders", "sports", "street", "zoo"])
def test_read_labels_parses_benchmark_masks_and_boxes(case):
    directory = SHARED_DIRECTORY / "bench/multi" / case
    masks, boxes = (
        read_shared_labels(directory / "masks", directory / "photos"),
        read_shared_labels(directory / "boxes.json", directory / "photos"),
    )
    document = json.loads((directory / "boxes.json").read_text())
    assert masks.paths == boxes.paths
    assert boxes.classes == [category["name"] for category in document["categories"]]
    assert sum(len(get_boxes(boxes, path)) for path in boxes.paths) == len(document["annotations"])
    for path in masks.paths:
        with Image.open(directory / "masks" / f"{drop_suffix(path)}.png") as expected:
            assert np.array_equal(get_label_map(masks, path), expected)
