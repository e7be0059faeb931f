"""Class ids, names and the edits of `coseg classes` persist in an output directory."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from runs.commands import compute_scores, get_error_message, list_finished_jobs, read_files
from runs.demo_project import DemoProject, shift_first_vertex

from coseg import load, load_model


def test_class_ids_persist_across_new_images_and_settings(demo_project):
    class_ids = demo_project.find_class_ids()
    rarer_category, source_stem = ("cat", "00") if class_ids["cat"] == {2} else ("cup", "01")
    demo_project.add_image(f"{rarer_category}4", source_stem, mirrored=True)
    demo_project.run_pipeline()
    assert demo_project.find_class_ids() == class_ids
    demo_project.call_command("run", "--config", "out/provenance.json", "-o", "again")
    assert read_files(demo_project.directory / "again/masks") == read_files(
        demo_project.output_directory / "masks"
    )

    assert "Removed class" in demo_project.run_pipeline("-k", 1)
    for index, source_stem in enumerate(["02", "09", "15"] * 2):
        demo_project.add_image(f"bike{index}", source_stem, mirrored=index > 2)
    demo_project.run_pipeline("-k", 3, "--set", "seeding.sample=11")
    assert demo_project.find_class_ids() == class_ids | {"bike": {3}}

    for image_path in demo_project.image_directory.glob("cat*"):
        image_path.unlink()
    assert "Removed the results of" in demo_project.run_pipeline("-k", 2)
    assert demo_project.find_class_ids() == {"cup": class_ids["cup"], "bike": {3}}
    assert load(demo_project.output_directory).classes[2] == "foreground 3"


def test_class_edits_reach_every_output_and_persist(demo_project):
    for index, source_stem in enumerate(["02", "09", "15"]):
        demo_project.add_image(f"bike{index}", source_stem)
    demo_project.run_pipeline("-k", 3, "--export", "yolo")
    masks_before = demo_project.load_masks()
    (cat_id, cup_id, bike_id) = (
        min(demo_project.find_class_ids()[category]) for category in ("cat", "cup", "bike")
    )
    demo_project.call_command(
        "classes",
        "out",
        "--rename",
        f"{bike_id}=thing",
        "--merge",
        f"{bike_id},{cup_id}",
        "--drop",
        f"foreground {cat_id}",
    )
    assert not {"extract_features", "find_seeds", "refine_masks"} & set(
        list_finished_jobs(demo_project.output_directory)
    )
    for stem, mask in demo_project.load_masks().items():
        assert np.array_equal(mask, np.isin(masks_before[stem], (cup_id, bike_id)) * bike_id)

    def assert_published():
        coco = json.loads((demo_project.output_directory / "annotations.json").read_bytes())
        assert [(category["id"], category["name"]) for category in coco["categories"]] == [(bike_id, "thing")]
        assert set(load(demo_project.output_directory).objects["class"]) == {"thing"}
        assert [path.name for path in (demo_project.output_directory / "cutouts").iterdir()] == ["thing"]
        assert (
            yaml.safe_load((demo_project.output_directory / "yolo/data.yaml").read_bytes())["names"][
                bike_id - 1
            ]
            == "thing"
        )
        assert (
            json.loads((demo_project.output_directory / "labelme/cup1.json").read_bytes())["shapes"][0][
                "label"
            ]
            == "thing"
        )
        assert "foreground 1" not in (demo_project.output_directory / "report.html").read_text(
            encoding="utf-8"
        )
        assert demo_project.find_class_ids() == {"cat": {0}, "cup": {bike_id}, "bike": {bike_id}}
        model = load_model(demo_project.output_directory)
        assert [
            instance.name for instance in model.predict(demo_project.image_directory / "cup1.jpg").objects
        ] == ["thing"]
        assert not model.predict(demo_project.image_directory / "cat1.jpg").objects

    assert_published()
    demo_project.add_image("cat4", "00", mirrored=True)
    demo_project.edit_export("cup2", shift_first_vertex)
    demo_project.run_pipeline()
    assert_published()
    assert "thing" in demo_project.call_command("classes", "out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rename 7=x", "the classes are 1 (foreground 1), 2"),
        ("--rename 1", "CLASS=NAME"),
        ("--rename 1=x --rename 2=x", "--merge 1,2"),
        ("--rename 1=background", "drop a class"),
        ("--merge 1", "two or more"),
        ("--drop 1 --drop 2", "no class"),
    ],
)
def test_classes_invalid_edit_changes_nothing(baseline_demo_project, arguments, message):
    files_before = read_files(baseline_demo_project.output_directory)
    assert message in get_error_message("classes", baseline_demo_project.output_directory, *arguments.split())
    assert read_files(baseline_demo_project.output_directory) == files_before


def test_schema_1_directory_loads_evaluates_reproduces_and_reruns(demo_directory, tmp_path):
    """The archive holds a run of release 0.1.0 on four cats and three cups, without its logs and backbone."""
    with tarfile.open(Path(__file__).with_name("schema1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    legacy_project = DemoProject(tmp_path, demo_directory)
    masks_before = legacy_project.load_masks()
    assert legacy_project.load_class_names() == {1: "foreground 1", 2: "foreground 2"}
    assert len(load(legacy_project.output_directory).photos) == 7
    assert compute_scores(legacy_project.output_directory, tmp_path / "truth")["miou"] == pytest.approx(
        0.964, abs=1e-3
    )
    assert "run coseg on it again" in get_error_message(
        "apply", "out", "photos", "-o", "applied", cwd=tmp_path
    )

    command = ["run", "photos", "--config", "out/provenance.json"]
    legacy_project.call_command(*command, "-o", "again")
    assert all(
        (mask == masks_before[stem]).mean() > 0.99
        for stem, mask in legacy_project.load_masks("again").items()
    )

    legacy_project.edit_export("Pets/07", list.clear)
    edited_export = (legacy_project.output_directory / "labelme/Pets/07.json").read_bytes()
    (legacy_project.output_directory / "masks/12.png").write_bytes(b"my own")
    for index, source_stem in enumerate(["01", "08", "14"]):  # cups become the more frequent class
        legacy_project.add_image(f"cup{index}", source_stem, mirrored=True)
    legacy_project.call_command(*command, "-o", "out")
    masks_after = legacy_project.load_masks()
    assert not masks_after["Pets/07"].any()
    assert all(
        (masks_after[stem] == mask).mean() > 0.95 for stem, mask in masks_before.items() if stem != "Pets/07"
    )
    assert (legacy_project.output_directory / "labelme/Pets/07.json").read_bytes() == edited_export
    assert read_files(legacy_project.output_directory / "edited") == {"1/masks/12.png": b"my own"}
    assert (
        load_model(legacy_project.output_directory).names
        == legacy_project.load_class_names()
        == {1: "foreground 1", 2: "foreground 2"}
    )
