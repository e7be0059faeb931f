"""Everything that version 0.2.0 stored still loads.

schema2.tar.xz holds a project that it wrote, without logs and cached features. `out` has boxes as labels, a
detection model, edited classes and corrections of every state. `set` is its YOLO data set, and
`new-out` its model applied and reviewed.
"""

import json
import shutil
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from runs.commands import read_files
from runs.demo_project import DemoProject, mask_iou

from coseg import load, load_model
from coseg.config import merge_settings

CLASS_NAMES = {2: "cat", 3: "mug", 5: "paw", 6: "unseen"}
REVIEW_STATES = {"cat1.jpg": "accepted", "cat3.jpg": "accepted", "cup2.jpg": "accepted", "cup3.jpg": "draft"}
# The settings that the released versions did not have.
NEW_DEFAULTS = {"examples": None, "min_score": "auto", "min_area": 0, "objects": {"partial_labels": "auto"}}


@pytest.fixture
def released_project(demo_directory, tmp_path):
    with tarfile.open(Path(__file__).with_name("schema2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return DemoProject(tmp_path, demo_directory)


def test_released_results_and_model_load_unchanged(released_project):
    files_before = read_files(released_project.directory)
    result, model = load(released_project.output_directory), load_model(released_project.output_directory)
    assert result.names == model.names == CLASS_NAMES
    assert (len(result.photos), len(result.objects)) == (8, 8)
    assert "unseen" in released_project.call_command("classes", "out")
    for stem, name in (("cat4", "cat"), ("cup4", "mug")):
        prediction = model.predict(released_project.directory / f"new-photos/{stem}.jpg")
        assert [instance.name for instance in prediction.objects] == [name]
        assert mask_iou(prediction.mask > 0, released_project.load_masks("new-out")[stem] > 0) > 0.9
    assert read_files(released_project.directory) == files_before


def test_released_dataset_keeps_files_and_split(released_project):
    files_before = read_files(released_project.directory / "set")
    assert "Brought" not in released_project.call_command("dataset", "out", "-o", "set", "--format", "yolo")
    assert read_files(released_project.directory / "set").keys() >= files_before.keys()
    released_project.call_command("dataset", "new-out", "-o", "set", "--format", "yolo")
    added_files = read_files(released_project.directory / "set").keys() - files_before.keys()
    assert {Path(name).name for name in added_files if name.endswith(".jpg")} == {"cat4.jpg", "cup4.jpg"}
    assert read_files(released_project.directory / "set").keys() >= files_before.keys()


def test_released_directory_reruns_with_settings_corrections_and_classes(released_project):
    masks = released_project.load_masks()
    corrections = read_files(released_project.output_directory / "corrections")
    config = load(released_project.output_directory).provenance["config"]
    (released_project.image_directory / "bike2.jpg").unlink()
    (released_project.output_directory / "photos.csv").write_text("mine")
    released_project.call_command("run", "-o", "out")
    paths = {
        key: str(released_project.directory / Path(config[key]).name) for key in ("photos", "labels", "out")
    }
    assert load(released_project.output_directory).provenance["config"] == merge_settings(
        config, paths, NEW_DEFAULTS
    )
    assert released_project.load_class_names() == CLASS_NAMES
    assert read_files(released_project.output_directory / "corrections") == corrections
    assert read_files(released_project.output_directory / "edited") == {"1/photos.csv": b"mine"}
    assert not (released_project.output_directory / "masks/bike2.png").exists()
    with closing(load(released_project.output_directory).review()) as review:
        for path, state in REVIEW_STATES.items():
            assert review.get_summary(path).state == state
            assert np.array_equal(
                released_project.load_masks()[path.removesuffix(".jpg")], masks[path.removesuffix(".jpg")]
            )


@pytest.mark.slow
def test_released_correction_is_superseded_by_changed_labels(released_project):
    label_file = released_project.directory / "labels.csv"
    label_file.write_text(label_file.read_text() + "cup3.jpg,cup,60,30,180,150\n")
    assert "newer labels of cup3.jpg;" in released_project.call_command("run", "-o", "out")
    assert load(released_project.output_directory).provenance["corrected"] == [
        "cat1.jpg",
        "cat3.jpg",
        "cup2.jpg",
    ]


@pytest.mark.slow
def test_released_applied_directory_survives_rename_in_source(released_project):
    accepted_mask = released_project.load_masks("new-out")["cup4"]
    released_project.call_command("classes", "out", "--rename", "mug=beaker")
    with closing(load(released_project.directory / "new-out").review()) as review:
        assert (review.names, review.queue()) == (CLASS_NAMES, ["cat4.jpg"])
    released_project.call_command("apply", "out", "new-photos", "-o", "new-out")
    assert released_project.load_class_names("new-out") == CLASS_NAMES | {3: "beaker"}
    assert np.array_equal(released_project.load_masks("new-out")["cup4"], accepted_mask)
    assert json.loads((released_project.directory / "new-out/provenance.json").read_bytes())["corrected"] == [
        "cup4.jpg"
    ]


def test_released_directory_without_work_tells_results_from_edits(released_project):
    output_directory = released_project.output_directory
    shutil.rmtree(output_directory / "work")
    (released_project.image_directory / "cup1.jpg").rename(released_project.directory / "cup1.jpg")
    labels_file = released_project.directory / "labels.csv"
    labels_file.write_text(labels_file.read_text().replace("cup1.jpg", "cup3.jpg"))
    shutil.copy2(output_directory / "masks/cat3.png", output_directory / "masks/cat2.png")
    released_project.call_command("run", "-o", "out")
    assert not list(output_directory.rglob("cup1.*"))
    assert list(read_files(output_directory / "edited")) == ["1/masks/cat2.png"]
