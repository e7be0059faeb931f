"""A class id identifies one class, however labels, edits or another model name it."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from runs.commands import mark_slow, read_files

from coseg import CosegError, load
from coseg.core.classes import ClassEdits
from coseg.ingest.class_editing import ClassCommand, edit_classes

RERUN_ARGUMENTS = ("run", "-o", "out")


def test_swapped_names_move_no_pixels_in_later_runs(project):
    project.call_command("classes", "out", "--rename", "1=red", "--rename", "2=green")
    project.classes["green"].name, project.classes["red"].name = "red", "green"
    project.play_move_project()  # which must not make the labels a new source
    project.write_labels(project.images[1], ["red"])
    assert "Published your labels' green as red, red as green" in project.call_command(*RERUN_ARGUMENTS)
    project.check_results()


@pytest.mark.slow
def test_class_renamed_in_label_file_keeps_id_and_corrections(project):
    path = f"{project.images[0].stem}.png"
    with load(project.output_directory).review() as review:
        review.erase(path, [(0, 24), (112, 24)], 3)
    expected = load(project.output_directory).masks[path]
    (file,) = (project.directory / "labels").iterdir()
    file.write_text(file.read_text().replace("red", "crimson"))
    assert "Renamed class 2 from red to crimson" in project.call_command(*RERUN_ARGUMENTS)
    assert load(project.output_directory).names == {1: "green", 2: "crimson"}
    assert np.array_equal(load(project.output_directory).masks[path], expected)


def test_dropped_class_returns_with_new_labels(project):
    assert "which you dropped: red" in project.call_command("classes", "out", "--drop", "red")
    project.write_labels(project.images[1], ["red"])
    assert "Restored the dropped class 2, red" in project.call_command(*RERUN_ARGUMENTS)
    project.check_results()


@pytest.mark.slow
def test_labels_do_not_take_name_of_discovered_class(demo_project):
    (cat_id,) = demo_project.find_class_ids()["cat"]
    demo_project.call_command("classes", "out", "--rename", f"{cat_id}=pet")
    (demo_project.directory / "boxes.csv").write_text("file,class,x1,y1,x2,y2\ncat1.jpg,tabby,50,10,190,130")
    demo_project.run_pipeline("--labels", "boxes.csv", "--detail", "fast")
    assert demo_project.load_class_names() == {3: "tabby"}


def test_edit_classes_ambiguous_reference_is_refused():
    names = {1: "0", 2: "1", 3: "3"}

    def drop_class(reference):
        return edit_classes(ClassEdits(), names, ClassCommand(drops=[reference])).dropped

    with pytest.raises(CosegError, match="write id:1 or name:1"):
        drop_class("1")
    assert [drop_class(reference) for reference in (1, "id:1", "name:1", "0", "3")] == [
        [1],
        [1],
        [2],
        [1],
        [3],
    ]


def test_applied_directory_follows_rename_and_refuses_unrelated_model(demo_project):
    demo_project.call_command("apply", "out", "photos", "-o", "applied")
    applied_directory = demo_project.directory / "applied"
    with load(applied_directory).review() as review:
        review.accept("cat1.jpg")
    expected = demo_project.load_masks("applied")["cat1"]
    stored_corrections = read_files(applied_directory / "corrections")

    demo_project.call_command(
        "run", "photos", "--config", "out/provenance.json", "--set", "repeats=null", "-o", "other", "-k", 3
    )
    message = demo_project.get_error_message("apply", "other", "photos", "-o", "applied")
    assert "about the classes of another model" in message

    demo_project.call_command("classes", "out", "--rename", "1=mine")
    with load(applied_directory).review() as review:
        assert review.names == {1: "foreground 1", 2: "foreground 2"}
    demo_project.output_directory.rename(demo_project.directory / "moved")
    demo_project.call_command("apply", "moved", "photos", "-o", "applied")
    shutil.rmtree(demo_project.directory / "moved")
    demo_project.call_command("classes", "applied", "--rename", "2=yours")
    assert demo_project.load_class_names("applied") == {1: "mine", 2: "yours"}
    assert np.array_equal(demo_project.load_masks("applied")["cat1"], expected)
    assert stored_corrections.items() <= read_files(applied_directory / "corrections").items()
    assert (
        json.loads((applied_directory / "model/model.json").read_bytes())["classes"]["names"]["2"] == "yours"
    )


def test_swapped_name_in_second_label_source_is_refused(project):
    project.call_command("classes", "out", "--rename", "1=red", "--rename", "2=green")
    project.write_labels(project.images[1], ["red"])
    (project.directory / "second").mkdir()
    shutil.move(project.directory / f"labels/{project.images[1].stem}.json", project.directory / "second")
    message = project.get_error_message(*RERUN_ARGUMENTS, "--labels", "labels", "--labels", "second")
    assert "'red' means class 2 in your earlier labels" in message
    assert load(project.output_directory).names == {1: "red", 2: "green"}


@pytest.mark.parametrize(("options", "expected_id"), [(("--merge", "1,2"), 1), mark_slow(("--drop", "2"), 0)])
def test_applied_directory_keeps_model_and_follows_class_edits(project, options, expected_id):
    applied_directory, path = project.directory / "applied", f"{project.images[1].stem}.png"
    project.call_command("apply", "out", "photos", "-o", "applied")
    with closing(load(applied_directory).review()) as review:
        painted = review.paint(path, [(56, 24)], 9, name=2).mask
    assert "from the model" in project.call_command("run", "-o", "applied", "--export", "yolo")
    assert "--reset makes it learn" in project.get_error_message("run", "-o", "applied", "-k", 3)

    project.call_command("classes", "out", *options)
    assert "in your corrections too" in project.call_command("apply", "out", "photos", "-o", "applied")
    assert load(applied_directory).names == {1: "green"}
    assert np.unique(load(applied_directory).masks[path][painted]).tolist() == [expected_id]
