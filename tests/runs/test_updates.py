"""An output directory stays usable and current through interruptions, moves and shorter commands."""

import json
import shutil
from contextlib import closing

import pytest
from runs.commands import COSEG_COMMAND, list_finished_jobs, mark_slow, read_files, run_until_logged

from coseg import load, load_model

RERUN_ARGUMENTS = ("run", "-o", "out")
SWAP_NAMES_ARGUMENTS = ("classes", "out", "--rename", "red=green", "--rename", "green=red")


@pytest.mark.parametrize(
    "command",
    [
        SWAP_NAMES_ARGUMENTS,
        ("dataset", "out", "-o", "set", "--format", "coco"),
        mark_slow(("classes", "out")),
        mark_slow(("evaluate", "out", "truth")),
        mark_slow(("apply", "out/model", "photos", "-o", "applied")),
    ],
)
def test_interrupted_class_command_is_completed_by_any_command(project, command):
    (project.directory / "truth").mkdir()
    shutil.copy(project.output_directory / f"masks/{project.images[1].stem}.png", project.directory / "truth")
    log_file = project.output_directory / "logs/snakemake.log"
    assert not run_until_logged(
        [*COSEG_COMMAND, *SWAP_NAMES_ARGUMENTS], log_file, r"Rule: assign_class_ids\)", cwd=project.directory
    )
    project.call_command(*command)
    assert json.loads((project.output_directory / "provenance.json").read_bytes())["names"] == {
        "1": "red",
        "2": "green",
    }
    project.classes["green"].name, project.classes["red"].name = "red", "green"
    project.check_results()


def test_dataset_and_apply_publish_unfinished_review(project):
    path = f"{project.images[1].stem}.png"
    with closing(load(project.output_directory).review()) as review:
        review.clear(path)
        assert "a review is" in project.get_error_message("dataset", "out", "-o", "set", "--format", "yolo")
        assert "green" in project.call_command("classes", "out")
    assert "Brought" in project.call_command("dataset", "out", "-o", "set", "--format", "yolo", "--val", "0")
    assert not (project.directory / f"set/labels/train/{project.images[1].stem}.txt").read_text()

    (project.output_directory / "corrections/classes.json").write_text('{"names": {"2": "crimson"}}')
    project.call_command("apply", "out", "photos", "-o", "applied")
    assert load_model(project.directory / "applied").names == {1: "green", 2: "crimson"}


def test_rerun_keeps_settings_until_given_again_or_reset(demo_project):
    def get_config():
        return load(demo_project.output_directory).provenance["config"]

    demo_project.run_pipeline("-k", 3, "--seed", 4)
    expected, class_names = get_config(), demo_project.load_class_names()
    demo_project.call_command(*RERUN_ARGUMENTS, "--export", "yolo")
    assert (get_config(), demo_project.load_class_names()) == (
        expected | {"export": ["labelme", "yolo"]},
        class_names,
    )
    assert "find_seeds" not in list_finished_jobs(demo_project.output_directory)
    assert "--reset forgets them" in demo_project.get_error_message(
        *RERUN_ARGUMENTS, "--preset", "multigroup"
    )

    demo_project.run_pipeline("--reset")
    assert get_config() == expected | {"k": "auto", "seed": 0, "export": []}


def test_deleted_work_directory_loses_no_state(project):
    shutil.rmtree(project.output_directory / "work")
    project.check_results()
    (project.directory / f"photos/{project.images.pop().stem}.png").unlink()
    project.call_command(*RERUN_ARGUMENTS, "--set", "outlines.smoothness=1")
    project.check_results()


def test_moved_project_is_exported_without_run(project):
    project.call_command(*RERUN_ARGUMENTS)
    project.play_move_project()
    logs_before = read_files(project.output_directory / "logs")
    assert "of 4 photos" in project.call_command("dataset", "out", "-o", "set", "--format", "yolo")
    assert read_files(project.output_directory / "logs") == logs_before


def test_copied_project_reads_its_own_labels(project):
    """The fixture is a copy, and its original still exists."""
    project.write_labels(project.images[2], ["green"])
    with load(project.output_directory).review():
        project.check_results()


@pytest.mark.slow
def test_copied_output_directory_ignores_unrelated_neighbours(project, demo_project):
    project.call_command(*RERUN_ARGUMENTS)
    (demo_project.directory / "labels").mkdir()
    copied_directory = shutil.copytree(project.output_directory, demo_project.directory / "copy")
    demo_project.call_command("classes", "copy", "--rename", "1=lime")
    config = load(copied_directory).provenance["config"]
    assert [config["photos"], config["labels"]] == [
        str(project.directory / name) for name in ("photos", "labels")
    ]


def test_run_ignores_exported_snakemake_profile(project, tmp_path):
    (tmp_path / "profile").mkdir()
    (tmp_path / "profile/config.yaml").write_text("executor: no-such-cluster\n")
    environment = {"SNAKEMAKE_PROFILE": str(tmp_path / "profile")}
    project.play_add_image()
    project.call_command(*RERUN_ARGUMENTS, "--", "--dry-run", env=environment)
    assert len(load(project.output_directory).masks) == 4
    project.call_command(*RERUN_ARGUMENTS, env=environment)
    project.check_results()


@pytest.mark.slow
def test_invalid_remembered_weights_name_remedy(project):
    (project.directory / "weights").mkdir()
    (project.directory / "weights/model.safetensors").write_text("invalid")
    assert "does not hold the weights" in project.get_error_message(*RERUN_ARGUMENTS, "--weights", "weights")
    assert "to change its settings" in project.get_error_message("classes", "out")
    shutil.rmtree(project.directory / "weights")
    assert "--set weights=null" in project.get_error_message("classes", "out")
    project.call_command(*RERUN_ARGUMENTS, "--set", "weights=null")
    project.check_results()
