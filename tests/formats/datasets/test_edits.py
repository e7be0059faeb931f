"""Files that the user edited inside a data set."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from formats.datasets.finished_run import (
    CLASSES,
    IMAGE_FORMATS,
    make_image,
    read_dataset,
    read_files,
    read_names,
)

from coseg import CosegError

EDITED_LABEL = "0 0 0 1 0 1 1\n"


def edit_first_image(directory, dataset_format):
    """Leave only the instance of class 1 in a.jpg, which is the first image of the training split."""
    if dataset_format == "yolo":
        (directory / "labels/train/a.txt").write_text(EDITED_LABEL)
    elif dataset_format == "cvat":
        document = ElementTree.parse(directory / "annotations.xml")
        del document.find("image")[1:]
        document.write(directory / "annotations.xml")
    else:
        is_coco = dataset_format == "coco"
        path = directory / ("annotations/instances_train.json" if is_coco else "tasks.json")
        document = json.loads(path.read_bytes())
        if is_coco:
            del document["annotations"][1]
        else:
            del document[0]["predictions"][0]["result"][1:]
        path.write_text(json.dumps(document, indent=2, sort_keys=True))


def read_labels_by_name(directory):
    return {Path(name).name: class_names for name, class_names in read_dataset(directory).items()}


@pytest.mark.parametrize("dataset_format", ["yolo", "coco", "cvat", "label-studio"])
def test_edit_follows_renamed_image_while_others_update(
    first_run, second_run, dataset_directory, dataset_format
):
    first_run.export_dataset(dataset_format, val=0)
    edit_first_image(dataset_directory, dataset_format)
    first_run.rename_image("a.jpg", "renamed.jpg")
    first_run.rename_image("b.jpg", "a.jpg")
    first_run.masks["c.jpg"] = np.zeros((60, 80), np.uint8)
    first_run.classes[1] = second_run.classes[1] = "hoop"
    for run in (first_run, second_run, first_run):
        assert "renamed" in str(run.export_dataset(dataset_format))
        labels = read_labels_by_name(dataset_directory)
        assert (labels["renamed.jpg"], labels["a.jpg"], labels["c.jpg"]) == (
            ["hoop"],
            ["hoop", CLASSES[3]],
            [],
        )
    assert len(labels) == 8


@pytest.mark.parametrize("dataset_format", ["yolo", "coco"])
def test_edit_follows_image_of_another_run_to_new_split(
    first_run, second_run, dataset_directory, dataset_format
):
    first_run.export_dataset(dataset_format, val=0)
    edit_first_image(dataset_directory, dataset_format)
    second_run.export_dataset(dataset_format, val=0.85)
    assert read_dataset(dataset_directory)["val/a.jpg"] == ["ring"]
    second_run.export_dataset(dataset_format, val=0)
    assert read_dataset(dataset_directory)["train/a.jpg"] == ["ring"]


@pytest.mark.parametrize(
    ("dataset_format", "name"), [("yolo", "labels/train/a.txt"), ("coco", "annotations/instances_train.json")]
)
def test_edit_is_reset_by_deleting_its_file(first_run, dataset_directory, dataset_format, name):
    first_run.export_dataset(dataset_format, val=0)
    expected = read_files(dataset_directory)
    edit_first_image(dataset_directory, dataset_format)
    first_run.export_dataset(dataset_format)
    (dataset_directory / name).unlink()
    first_run.export_dataset(dataset_format)
    assert read_files(dataset_directory) == expected


def test_edited_label_returns_after_format_round_trip(first_run, dataset_directory):
    first_run.export_dataset(val=0)
    edit_first_image(dataset_directory, "yolo")
    assert ".coseg-edited/1/labels/train/a.txt" in str(first_run.export_dataset("coco"))
    first_run.export_dataset("cvat")
    first_run.export_dataset()
    assert (dataset_directory / "labels/train/a.txt").read_text() == EDITED_LABEL


@pytest.mark.parametrize(("seed", "class_count"), [(101, 1), (999, 2)])
def test_edited_label_follows_retouched_but_not_replaced_image(
    first_run, dataset_directory, seed, class_count
):
    first_run.export_dataset(val=0)
    edit_first_image(dataset_directory, "yolo")
    first_run.add_image("a.jpg", image=make_image(seed), quality=90)
    first_run.export_dataset()
    assert len(read_dataset(dataset_directory)["train/a.jpg"]) == class_count
    assert [path.read_text() for path in dataset_directory.rglob("a.txt")].count(EDITED_LABEL) == 1


def test_edited_coco_removed_image_is_backed_up(first_run, dataset_directory):
    first_run.export_dataset("coco", val=0)
    edit_first_image(dataset_directory, "coco")
    first_run.export_dataset("coco")
    edited = (dataset_directory / "annotations/instances_train.json").read_bytes()
    del first_run.masks["a.jpg"]
    first_run.export_dataset("coco")
    assert read_names(dataset_directory) == ["b.jpg", "c.jpg", "d.jpg"]
    assert (dataset_directory / ".coseg-edited/2/annotations/instances_train.json").read_bytes() == edited


def test_edited_coco_keeps_added_image(first_run, second_run, dataset_directory):
    first_run.export_dataset("coco", val=0)
    path = dataset_directory / "annotations/instances_train.json"
    document = json.loads(path.read_bytes())
    document["images"].append({"id": 5, "file_name": "x.jpg", "width": 80, "height": 60})
    document["categories"].append({"id": 9, "name": "fox"})
    document["annotations"].append(document["annotations"][0] | {"id": 99, "image_id": 5, "category_id": 9})
    path.write_text(json.dumps(document))
    make_image(999).save(dataset_directory / "images/train/x.jpg")
    second_run.export_dataset("coco")
    labels = read_dataset(dataset_directory)
    assert (len(labels), labels["train/x.jpg"]) == (9, ["fox"])


def test_edited_coco_invalid_json_fails_before_writing(first_run, second_run, dataset_directory):
    first_run.export_dataset("coco", val=0)
    (dataset_directory / "annotations/instances_train.json").write_text("{")
    before = read_files(dataset_directory)
    with pytest.raises(CosegError, match=r"instances_train\.json was edited and cannot be parsed"):
        second_run.export_dataset("coco")
    assert read_files(dataset_directory) == before


def read_declared_classes(directory, dataset_format):
    if dataset_format == "yolo":
        names = yaml.safe_load((directory / "data.yaml").read_bytes())["names"].values()
        return [name for name in names if not name.startswith("unused_")]
    if dataset_format == "coco":
        document = json.loads((directory / "annotations/instances_train.json").read_bytes())
        return [row["name"] for row in document["categories"]]
    if dataset_format == "cvat":
        return [row["name"] for row in json.loads((directory / "labels.json").read_bytes())]
    return [label.get("value") for label in ElementTree.parse(directory / "label_config.xml").iter("Label")]


@pytest.mark.parametrize("dataset_format", IMAGE_FORMATS)
@pytest.mark.parametrize(
    ("target_id", "expected_label", "expected_classes"),
    [(3, CLASSES[3], [CLASSES[3]]), (0, "ring", ["ring", CLASSES[3]])],
    ids=["merge", "drop"],
)
def test_edit_follows_merge_and_retains_dropped_class(
    first_run, dataset_format, target_id, expected_label, expected_classes
):
    directory = first_run.dataset_directory
    first_run.export_dataset(dataset_format, val=0)
    edit_first_image(directory, dataset_format)
    first_run.export_dataset(dataset_format)
    first_run.remove_class(1, target_id)
    for is_first_export in (True, False):
        message = str(first_run.export_dataset(dataset_format))
        assert read_labels_by_name(directory)["a.jpg"] == [expected_label]
        assert read_declared_classes(directory, dataset_format) == expected_classes
        assert ("'ring' is in no run" in message) == (not target_id)
        assert ("Backed up" in message) == (is_first_export and bool(target_id))


def test_merge_spares_other_run_until_it_merges_too(first_run, second_run, dataset_directory):
    first_run.export_dataset(val=0)
    second_run.export_dataset()
    make_image(999).save(dataset_directory / "images/train/added.jpg")
    stems = ("a", "x", "added")
    for stem in stems:
        (dataset_directory / f"labels/train/{stem}.txt").write_text(EDITED_LABEL)
    first_run.remove_class(1, 3)
    assert "stays a class of second-out" in str(first_run.export_dataset())
    labels = read_labels_by_name(dataset_directory)
    assert [labels[f"{stem}.jpg"] for stem in stems] == [[CLASSES[3]], ["ring"], ["ring"]]
    second_run.remove_class(1, 3)
    second_run.export_dataset()
    labels = read_labels_by_name(dataset_directory)
    for stem in stems:
        assert labels[f"{stem}.jpg"] == [CLASSES[3]]
        assert (dataset_directory / f".coseg-edited/1/labels/train/{stem}.txt").read_text() == EDITED_LABEL


def test_edited_label_follows_merge_made_in_another_format(first_run, dataset_directory):
    first_run.export_dataset(val=0)
    edit_first_image(dataset_directory, "yolo")
    first_run.remove_class(1, 3)
    first_run.export_dataset("coco")
    assert ".coseg-edited/2/labels/train/a.txt" in str(first_run.export_dataset())
    assert read_dataset(dataset_directory)["train/a.jpg"] == [CLASSES[3]]


def test_added_class_may_reuse_index_of_merged_class(first_run, dataset_directory):
    first_run.export_dataset(val=0)
    first_run.remove_class(1, 3)
    first_run.export_dataset()
    config_path = dataset_directory / "data.yaml"
    config_path.write_text(config_path.read_text().replace("unused_1", "fox"))
    edit_first_image(dataset_directory, "yolo")
    first_run.export_dataset()
    assert read_dataset(dataset_directory)["train/a.jpg"] == ["fox"]
