"""One class list for the runs of a data set."""

import pytest
import yaml
from formats.datasets.finished_run import export_results, read_dataset, read_files

from coseg import CosegError

AUTOMATIC = {1: "foreground 1", 3: "foreground 3"}


@pytest.fixture(autouse=True)
def set_fingerprints(first_run, second_run):
    first_run.classes, first_run.fingerprints = {1: "cat", 3: "dog"}, {1: "a", 3: "b"}
    second_run.fingerprints = {1: "c", 3: "d"}


def read_class_names(directory):
    return list(yaml.safe_load((directory / "data.yaml").read_bytes())["names"].values())


def test_classes_match_by_chosen_name_and_keep_their_ids(first_run, second_run, dataset_directory):
    second_run.classes = {1: "dog", 3: "owl"}
    for run in (first_run, second_run, first_run, second_run):
        run.export_dataset(val=0)
    labels = read_dataset(dataset_directory)
    assert (labels["train/a.jpg"], labels["train/x.jpg"]) == (["cat", "dog"], ["dog", "owl"])
    assert read_class_names(dataset_directory) == ["cat", "unused_2", "dog", "owl"]


def test_classes_match_by_fingerprint_after_rename(first_run, second_run, dataset_directory):
    first_run.classes, second_run.classes = dict(AUTOMATIC), dict(AUTOMATIC)
    second_run.fingerprints = first_run.fingerprints
    first_run.export_dataset()
    second_run.export_dataset()
    first_run.classes[1] = "cat"
    first_run.export_dataset()
    assert "'foreground 1' of second-out is called 'cat'" in str(second_run.export_dataset())
    assert list(read_dataset(dataset_directory).values()) == [["cat", "foreground 3"]] * 8


def test_classes_unrelated_automatic_names_fail_until_named(first_run, second_run, dataset_directory):
    first_run.classes = second_run.classes = AUTOMATIC
    first_run.export_dataset()
    before = read_files(dataset_directory)
    with pytest.raises(
        CosegError, match="'foreground 1' is not the same class in first-out and in second-out"
    ):
        second_run.export_dataset()
    assert read_files(dataset_directory) == before
    first_run.classes, second_run.classes = {1: "cat", 3: "dog"}, {1: "dog", 3: "cat"}
    export_results([second_run.publish_results(), first_run.publish_results()], dataset_directory, "yolo")
    assert read_class_names(dataset_directory) == ["cat", "unused_2", "dog"]


def test_classes_conflict_creates_no_directory(first_run, second_run, dataset_directory):
    first_run.classes = second_run.classes = AUTOMATIC
    with pytest.raises(CosegError, match="coseg classes"):
        export_results([first_run.publish_results(), second_run.publish_results()], dataset_directory, "coco")
    assert not dataset_directory.exists()


def test_classes_rename_does_not_relabel_unrelated_run(first_run, second_run):
    second_run.classes = first_run.classes
    first_run.export_dataset()
    second_run.export_dataset()
    first_run.classes = {1: "dog", 3: "cat"}
    with pytest.raises(
        CosegError, match="class 1 is 'cat' in second-out but another class, 'dog', in first-out"
    ):
        first_run.export_dataset()


def test_classes_rename_onto_another_class_is_refused(first_run, second_run):
    second_run.classes = {1: "owl", 3: "dog"}
    first_run.export_dataset()
    second_run.export_dataset()
    second_run.classes[1] = "cat"
    with pytest.raises(CosegError, match="would both be called 'cat'"):
        second_run.export_dataset()


def test_classes_dropped_id_is_not_reused(first_run, second_run, dataset_directory):
    first_run.export_dataset()
    del first_run.classes[3]
    first_run.masks = {path: mask * (mask == 1) for path, mask in first_run.masks.items()}
    first_run.export_dataset()
    second_run.classes = {1: "cat", 3: "owl"}
    second_run.export_dataset()
    assert read_class_names(dataset_directory) == ["cat", "unused_2", "unused_3", "owl"]


def test_classes_added_to_config_by_user_keep_their_ids(first_run, second_run, dataset_directory):
    first_run.export_dataset()
    config_path = dataset_directory / "data.yaml"
    config = yaml.safe_load(config_path.read_bytes())
    config_path.write_text(yaml.safe_dump(config | {"path": "mine", "names": config["names"] | {3: "fox"}}))
    second_run.classes = {1: "cat", 3: "owl"}
    second_run.export_dataset()
    assert read_class_names(dataset_directory) == ["cat", "unused_2", "dog", "fox", "owl"]
    assert yaml.safe_load(config_path.read_bytes())["path"] == "mine"


def test_classes_without_fingerprints_match_by_model_arrays(first_run, second_run, dataset_directory):
    for run in (first_run, second_run):
        run.classes, run.fingerprints = dict(AUTOMATIC), {}
        run.write_model(b"arrays")
        run.export_dataset()
    first_run.fingerprints = {1: "a", 3: "b"}
    first_run.write_model(b"arrays of a rerun")
    for run in (first_run, second_run):
        run.export_dataset()
    assert list(read_dataset(dataset_directory).values()) == [list(AUTOMATIC.values())] * 8
