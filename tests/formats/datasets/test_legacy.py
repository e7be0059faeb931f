"""Data sets whose journal has schema 2.

schema2.tar.xz holds `photos/`, and a data set of them in each format with `--val 0.5`, written by 7d0abc6.
`a.jpg` has a GPS position, and `c.tiff` was converted.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from formats.datasets.finished_run import (
    CLASSES,
    IMAGE_FORMATS,
    export_results,
    make_mask,
    make_run,
    read_dataset,
    read_files,
)
from PIL import ExifTags, Image

from coseg import CosegError


@pytest.fixture
def open_legacy(run, tmp_path):
    """Return a function that puts the legacy data set of a format in place. `run` is its source."""

    def extract_dataset(dataset_format):
        with tarfile.open(Path(__file__).with_name("schema2.tar.xz")) as archive:
            archive.extractall(tmp_path, filter="data")
        run.masks = dict.fromkeys(("a.jpg", "b.png", "c.tiff", "sub/d.jpg"), make_mask())
        return (tmp_path / dataset_format).rename(run.dataset_directory)

    return extract_dataset


@pytest.mark.parametrize("dataset_format", [*IMAGE_FORMATS, "cutouts"])
def test_legacy_survives_another_run_then_yields_to_its_own(run, open_legacy, tmp_path, dataset_format):
    directory = open_legacy(dataset_format)
    names = read_files(directory).keys()
    other_run = make_run(tmp_path, "other-", 200, "axy")
    for exported_run in (other_run, other_run, run):
        assert exported_run.export_dataset(dataset_format).photos == 7
        assert names <= read_files(directory).keys()
        if dataset_format == "cutouts":
            assert len(read_files(directory)) == 14
        else:
            assert list(read_dataset(directory).values()) == [list(CLASSES.values())] * 7
    del run.masks["c.tiff"]
    assert run.export_dataset(dataset_format).photos == 6


@pytest.mark.parametrize("is_same_run", [False, True])
def test_legacy_update_removes_geotags_losslessly(run, second_run, open_legacy, is_same_run):
    path = open_legacy("cvat") / "images/a.jpg"
    with Image.open(path) as image:
        assert image.getexif().get_ifd(ExifTags.IFD.GPSInfo)
        expected = np.array(image)
    (run if is_same_run else second_run).export_dataset("cvat")
    with Image.open(path) as image:
        assert not image.getexif().get_ifd(ExifTags.IFD.GPSInfo)
        assert np.array_equal(image, expected)


def test_legacy_labels_are_unchanged_by_another_run(second_run, open_legacy):
    directory = open_legacy("yolo")
    labels = read_files(directory / "labels")
    second_run.export_dataset()
    assert labels.items() <= read_files(directory / "labels").items()


@pytest.mark.parametrize("dataset_format", ["yolo", "cvat", "label-studio"])
def test_legacy_converts_without_its_run(second_run, open_legacy, dataset_format):
    directory = open_legacy(dataset_format)
    second_run.export_dataset("coco", val=0)
    assert list(read_dataset(directory).values()) == [list(CLASSES.values())] * 8
    rows = json.loads((directory / "annotations/instances_train.json").read_bytes())["annotations"]
    assert {(row["category_id"], *row["bbox"]) for row in rows} == {(1, 4, 6, 40, 44), (3, 56, 0, 24, 60)}


def test_legacy_renamed_classes_and_images_keep_ids_and_edits(run, open_legacy):
    directory = open_legacy("yolo")
    [label] = directory.glob("labels/*/c.txt")
    label.write_text("2 0 0 1 0 1 1\n")
    run.rename_image("c.tiff", "renamed.tiff")
    run.classes = {1: "cat", 3: "dog"}
    assert run.export_dataset().photos == 4
    assert read_dataset(directory)[f"{label.parent.name}/renamed.png"] == ["dog"]


def test_legacy_automatic_names_need_the_original_run(run, second_run, open_legacy):
    directory = open_legacy("yolo")
    config = directory / "data.yaml"
    config.write_text(config.read_text().replace("ring", "foreground 1"))
    for each_run in (run, second_run):
        each_run.classes[1], each_run.fingerprints = "foreground 1", {1: "a", 3: "b"}
    with pytest.raises(CosegError, match="pass the output directory that it was made from"):
        second_run.export_dataset()
    export_results([second_run.publish_results(), run.publish_results()], directory, "yolo")
    assert list(read_dataset(directory).values()) == [["foreground 1", CLASSES[3]]] * 8


def test_legacy_missing_annotations_need_the_original_run(run, second_run, open_legacy):
    (open_legacy("cvat") / "annotations.xml").unlink()
    with pytest.raises(CosegError, match="are missing or unreadable"):
        second_run.export_dataset("cvat")
    assert run.export_dataset("cvat").objects == 8


@pytest.mark.parametrize("is_rerun", [False, True])
def test_legacy_classes_match_through_origin_of_applied_model(run, second_run, open_legacy, is_rerun):
    directory = open_legacy("yolo")
    config = directory / "data.yaml"
    config.write_text(config.read_text().replace("ring", "foreground 1"))
    run.classes[1] = second_run.classes[1] = "foreground 1"
    run.write_model(b"arrays of a rerun" if is_rerun else b"arrays")
    run.publish_results()
    second_run.write_model(b"arrays")
    second_run.model_directory = run.output_directory / "model"
    if is_rerun:
        with pytest.raises(CosegError, match="after giving the class one name in both"):
            second_run.export_dataset()
        run.classes[1] = second_run.classes[1] = "ring"
        export_results([second_run.publish_results(), run.publish_results()], directory, "yolo")
    for each_run in (second_run, run):
        each_run.export_dataset()
        assert list(read_dataset(directory).values()) == [list(run.classes.values())] * 8


def test_legacy_edited_label_follows_merge(run, open_legacy):
    directory = open_legacy("yolo")
    [label] = directory.glob("labels/*/c.txt")
    label.write_text("2 0 0 1 0 1 1\n")
    run.remove_class(3, 1)
    run.export_dataset()
    assert read_dataset(directory)[f"{label.parent.name}/c.png"] == ["ring"]
