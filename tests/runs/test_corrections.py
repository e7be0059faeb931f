"""Edits of LabelMe exports become persistent corrections."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from runs.commands import compute_scores, list_finished_jobs, mark_slow, read_files
from runs.demo_project import RUN_ARGUMENTS, make_relabel_edit, mask_iou, shift_first_vertex

from coseg import load


def assert_masks_unchanged(demo_project, masks_before, excluded):
    for stem, mask in demo_project.load_masks().items():
        assert stem in excluded or (mask == masks_before[stem]).mean() > 0.99, stem


def test_correction_moved_vertex_changes_nothing_else(demo_project):
    masks_before, class_names = demo_project.load_masks(), demo_project.load_class_names()
    demo_project.edit_export("cat1", shift_first_vertex)
    edited_export = (demo_project.output_directory / "labelme/cat1.json").read_bytes()
    output = demo_project.run_pipeline("--labels", "out/labelme")
    assert "corrections of 1 photo" in output
    assert_masks_unchanged(demo_project, masks_before, excluded=[])
    assert demo_project.load_class_names() == class_names
    assert load(demo_project.output_directory).provenance["labelled"] == ["cat1.jpg"]
    assert (demo_project.output_directory / "labelme/cat1.json").read_bytes() == edited_export
    assert compute_scores(demo_project.output_directory, demo_project.directory / "truth")["miou"] > 0.9
    demo_project.run_pipeline()
    assert set(list_finished_jobs(demo_project.output_directory)) <= {"scan_inputs", "all"}


def test_correction_emptied_image_persists_and_affects_no_other(demo_project):
    masks_before = demo_project.load_masks()
    demo_project.edit_export("cup1", list.clear)
    demo_project.run_pipeline()
    assert not demo_project.load_masks()["cup1"].any()
    assert_masks_unchanged(demo_project, masks_before, excluded=["cup1"])
    stored_corrections = read_files(demo_project.output_directory / "corrections")

    (demo_project.image_directory / "cup1.jpg").rename(demo_project.image_directory / "mug.jpg")
    shutil.rmtree(demo_project.output_directory / "labelme")
    demo_project.run_pipeline("--seed", 3)
    assert not demo_project.load_masks()["mug"].any()
    assert read_files(demo_project.output_directory / "corrections") == stored_corrections

    demo_project.call_command("run", "--config", "out/provenance.json", "-o", "again")
    assert read_files(demo_project.directory / "again/masks") == read_files(
        demo_project.output_directory / "masks"
    )

    shutil.rmtree(demo_project.output_directory / "work")
    demo_project.run_pipeline()
    assert not demo_project.load_masks()["mug"].any()
    shutil.rmtree(demo_project.output_directory / "corrections")
    demo_project.run_pipeline()
    assert demo_project.load_masks()["mug"].any()


def test_correction_survives_metadata_change_but_not_pixel_change(demo_project):
    demo_project.edit_export("cup1", list.clear)
    demo_project.run_pipeline()
    with (demo_project.image_directory / "cup1.jpg").open("ab") as file:
        file.write(b"a tag")
    demo_project.run_pipeline()
    assert not demo_project.load_masks()["cup1"].any()
    demo_project.add_image("cup1", "01", mirrored=True)
    assert "Set aside 1 correction" in demo_project.run_pipeline()
    assert demo_project.load_masks()["cup1"].any()
    assert len(read_files(demo_project.output_directory / "corrections")) == 1


def test_labels_option_repeats_and_combines_with_corrections(demo_project):
    for stem, category in (("cat1", "cat"), ("cup1", "cup")):
        (demo_project.directory / category).mkdir()
        Image.fromarray((demo_project.read_truth(stem) > 0) * np.uint8(255)).save(
            demo_project.directory / f"{category}/{stem}.png"
        )
        (demo_project.directory / f"{category}/classes.txt").write_text(category)
    class_ids = demo_project.find_class_ids()
    demo_project.run_pipeline("--labels", "cat", "--labels", "cup", "--detail", "fast")
    assert demo_project.load_class_names() == {
        min(category_ids): category for category, category_ids in class_ids.items()
    }
    demo_project.edit_export("cat2", shift_first_vertex)
    demo_project.run_pipeline("--labels", "out/labelme", "--detail", "fast")
    assert load(demo_project.output_directory).provenance["labelled"] == ["cat1.jpg", "cat2.jpg", "cup1.jpg"]
    assert demo_project.find_class_ids() == class_ids

    (demo_project.directory / "cup").rename(demo_project.directory / "moved")
    assert "--labels none" in demo_project.get_error_message(*RUN_ARGUMENTS)


def test_correction_renamed_class_applies_everywhere(demo_project):
    masks_before, class_ids = demo_project.load_masks(), demo_project.find_class_ids()
    demo_project.edit_export("cat1", make_relabel_edit("tabby"))
    demo_project.edit_export("cup2", make_relabel_edit("espresso"))
    assert "to tabby" in demo_project.run_pipeline("--labels", "out/labelme")
    assert demo_project.load_class_names() == {
        min(class_ids["cat"]): "tabby",
        min(class_ids["cup"]): "espresso",
    }
    assert sorted(path.name for path in (demo_project.output_directory / "cutouts").iterdir()) == [
        "espresso",
        "tabby",
    ]
    assert_masks_unchanged(demo_project, masks_before, excluded=[])


def test_correction_new_class_takes_instances_from_old_class(demo_project):
    demo_project.run_pipeline("-k", 1)
    (class_id,) = demo_project.load_class_names()
    assert demo_project.find_class_ids() == {"cat": {class_id}, "cup": {class_id}}
    demo_project.edit_export("cat1", shift_first_vertex)
    demo_project.edit_export("cup1", make_relabel_edit("cup"))
    assert "Added the class cup" in demo_project.run_pipeline(
        "--labels", "out/labelme"
    )  # -k persists from the previous run
    assert demo_project.find_class_ids() == {"cat": {class_id}, "cup": {3}}


@pytest.mark.parametrize("preset", ["default", mark_slow("mfc")])
def test_correction_point_or_box_selects_instance(demo_project, preset):
    options = ["-k", 2, "--preset", preset]
    if preset != "default":
        demo_project.run_pipeline(*options)
    (cat_id, cup_id) = (
        np.bincount(demo_project.load_masks()[stem].ravel())[1:].argmax() + 1 for stem in ("cat1", "cup1")
    )
    class_names = demo_project.load_class_names()
    rows, columns = np.nonzero(demo_project.read_truth("cat3"))
    corners = [[int(columns.min()), int(rows.min())], [int(columns.max()), int(rows.max())]]
    replacement_shapes = {
        "cup1": demo_project.make_point_shape("cup1", class_names[cup_id]),
        "cat3": {"label": class_names[cat_id], "shape_type": "rectangle", "points": corners},
    }
    for stem, shape in replacement_shapes.items():
        demo_project.edit_export(stem, lambda shapes, shape=shape: shapes.__setitem__(slice(None), [shape]))
    demo_project.edit_export(
        "cup2", lambda shapes: shapes.append(demo_project.make_point_shape("cup2", "background"))
    )
    demo_project.edit_export(
        "cup3", lambda shapes: shapes.append(demo_project.make_point_shape("cup3", class_names[cat_id]))
    )
    masks_before = demo_project.load_masks()
    demo_project.run_pipeline(*options)
    masks, min_iou = demo_project.load_masks(), 0.85 if preset == "default" else 0.4
    assert mask_iou(masks["cup1"] == cup_id, demo_project.read_truth("cup1") > 0) > min_iou
    assert mask_iou(masks["cat3"] == cat_id, demo_project.read_truth("cat3") > 0) > min_iou
    assert (masks["cup2"] > 0).sum() < (1 - min_iou) * (masks_before["cup2"] > 0).sum()
    assert mask_iou(masks["cup3"] == cat_id, masks_before["cup3"] > 0) > min_iou


def test_labels_exported_by_other_run_keep_class_ids(demo_project):
    class_ids = demo_project.find_class_ids()
    demo_project.edit_export("cat1", shift_first_vertex)
    demo_project.add_image("cat4", "00", mirrored=True)
    demo_project.add_image("cup4", "01", mirrored=True)
    demo_project.add_image("cup5", "08", mirrored=True)
    demo_project.run_pipeline("-o", "other", "--labels", "out/labelme")
    assert demo_project.find_class_ids("other") == class_ids
    assert load(demo_project.directory / "other").provenance["corrected"] == ["cat1.jpg"]


def test_correction_invalid_json_fails_without_data_loss(demo_project):
    assert "has been edited" in demo_project.get_error_message(*RUN_ARGUMENTS, "--labels", "out/labelme")
    (demo_project.output_directory / "labelme/cat1.json").write_text('{"shapes": [')
    files_before = read_files(demo_project.output_directory / "masks")
    assert "cat1.json: not valid JSON" in demo_project.get_error_message(*RUN_ARGUMENTS)
    assert read_files(demo_project.output_directory / "masks") == files_before
    assert json.loads((demo_project.output_directory / "labelme/cat2.json").read_bytes())["shapes"]
    assert load(demo_project.output_directory).names
