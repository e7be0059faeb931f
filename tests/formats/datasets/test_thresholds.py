"""Tests of the scores in data sets, and of `min_score` and `min_area`."""

import json
from xml.etree import ElementTree

import pytest
from formats.datasets.finished_run import CLASSES, IMAGE_FORMATS, read_dataset, read_files

from coseg import CosegError
from coseg.formats.labels import read_labels

RING, NUTS = CLASSES.values()  # their instances have 1,360 and 800 pixels


def read_classes(run):
    """Return the class names of each image's instances, by the image's stem."""
    return {name[-5]: names for name, names in read_dataset(run.dataset_directory).items()}


@pytest.mark.parametrize("dataset_format", IMAGE_FORMATS)
def test_dataset_thresholds_are_remembered_for_each_run(first_run, second_run, dataset_format):
    first_run.scores = second_run.scores = {1: 0.5}
    dataset = first_run.export_dataset(dataset_format, min_score=0.75)
    assert dataset.objects == 4
    assert "Left out 4 objects of first-out below --min-score 0.75." in dataset.notices
    assert second_run.export_dataset(dataset_format).objects == 12
    second_run.export_dataset(dataset_format, min_area=801)
    first_run.export_dataset(dataset_format)
    assert read_classes(first_run) == {stem: [NUTS if stem < "w" else RING] for stem in "abcdwxyz"}
    assert first_run.export_dataset(dataset_format, min_score="auto").objects == 12


def test_dataset_thresholds_remove_cutouts(first_run):
    first_run.export_dataset("cutouts")
    first_run.export_dataset("cutouts", min_area=801)
    assert sorted(read_files(first_run.dataset_directory)) == [f"ring/{stem}-1.png" for stem in "abcd"]


def test_dataset_thresholds_keep_drawn_instances(first_run):
    first_run.labelled, first_run.scores = {"a.jpg"}, {1: 1.0}
    first_run.extra_provenance = {"examples": ["b.jpg"]}
    first_run.export_dataset(min_area=5000)
    assert read_classes(first_run) == {"a": [RING, NUTS], "b": [RING], "c": [], "d": []}


def test_dataset_min_score_below_that_of_run_gets_notice(first_run):
    first_run.extra_provenance = {"min_score": 0.4}
    assert "--min-score" not in str(first_run.export_dataset(min_score=0.4))
    command = f"coseg run -o {first_run.output_directory} --min-score 0.1"
    assert command in str(first_run.export_dataset(min_score=0.1))


@pytest.mark.parametrize("options", [{"min_score": 40}, {"min_score": float("nan")}, {"min_area": -1}])
def test_dataset_invalid_threshold_is_refused(first_run, options):
    with pytest.raises(CosegError, match=f"{next(iter(options))} must be"):
        first_run.export_dataset(**options)
    assert not first_run.dataset_directory.exists()


def test_dataset_formats_keep_scores(run):
    run.add_image("a.jpg")
    run.scores, root = {1: 0.4321}, run.dataset_directory
    run.export_dataset("coco", val=0)
    coco_file = root / "annotations/instances_train.json"
    assert [row["score"] for row in json.loads(coco_file.read_bytes())["annotations"]] == [0.4321, 0.75]
    assert (
        len(read_labels(coco_file, run.image_directory, run.images).make_annotation("a.jpg").instances) == 2
    )

    run.export_dataset("cvat")
    document = ElementTree.parse(root / "annotations.xml")
    scores = [element.text for element in document.iterfind("image/polygon/attribute[@name='score']")]
    assert scores == ["0.4321", "0.75", "0.75"]
    assert [name.text for name in document.iterfind("meta//label/attributes/attribute/name")] == ["score"] * 2
    assert json.loads((root / "labels.json").read_bytes())[0]["attributes"][0]["name"] == "score"

    run.export_dataset("label-studio")
    [task] = json.loads((root / "tasks.json").read_bytes())
    assert [region["score"] for region in task["predictions"][0]["result"]] == [0.4321, 0.75, 0.75]
