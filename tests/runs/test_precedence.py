"""Of labels, LabelMe edits and review corrections, the newest wins, and the older one can be restored."""

import json
import os
import shutil
import time
from contextlib import closing

import numpy as np
import pytest
from runs.commands import read_files

from coseg import load

RERUN_ARGUMENTS = ("run", "-o", "out")


def review_image(project, image, accept=True):
    """Paint one disc of class 1 on `image` and close the review without Finish. Return the expected mask."""
    path = f"{image.stem}.png"
    with closing(load(project.output_directory).review()) as review:
        review.clear(path)
        mask = review.paint(path, [(56, 24)], 9, name=1).mask
        if accept:
            review.accept(path)
    return mask.astype(np.uint8)


def edit_export(project, image):
    """Replace the shapes in the export of `image` with one red polygon. Return the expected mask."""
    file = project.output_directory / f"labelme/{image.stem}.json"
    shapes, masks = project.make_polygons(image, {"red": "red"})
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"shapes": shapes}))
    return masks["red"] * 2


def assert_mask(project, image, expected):
    assert np.array_equal(load(project.output_directory).masks[f"{image.stem}.png"], expected)


def test_export_edit_after_review_wins_and_review_can_be_restored(project):
    image = project.images[1]
    reviewed_mask = review_image(project, image)
    stored_corrections = read_files(project.output_directory / "corrections/photos")
    edited_mask = edit_export(project, image)
    assert f"newer LabelMe edit of {image.stem}.png" in project.call_command(*RERUN_ARGUMENTS)
    assert_mask(project, image, edited_mask)
    assert read_files(project.output_directory / "corrections/superseded/1") == stored_corrections

    for file in (project.output_directory / "corrections/superseded/1").iterdir():
        file.replace(project.output_directory / "corrections/photos" / file.name)
    project.call_command(*RERUN_ARGUMENTS)
    assert_mask(project, image, reviewed_mask)


def test_review_after_export_edit_wins_and_keeps_edit(project):
    image = project.images[1]
    edit_export(project, image)
    project.call_command(*RERUN_ARGUMENTS)
    stored_corrections = read_files(project.output_directory / "corrections/photos")
    reviewed_mask = review_image(project, image)
    assert f"newer review of {image.stem}.png" in project.call_command(*RERUN_ARGUMENTS)
    assert_mask(project, image, reviewed_mask)
    assert read_files(project.output_directory / "corrections/superseded/1") == stored_corrections


@pytest.mark.slow
def test_export_edit_during_review_loses_to_later_correction(project):
    image = project.images[1]
    with load(project.output_directory).review() as review:
        edit_export(project, image)
        review.clear(f"{image.stem}.png")
    assert_mask(project, image, np.zeros((48, 112)))
    assert f"newer correction of {image.stem}.png" in review.notices[0]
    assert len(read_files(project.output_directory / "corrections/superseded")) == 1


def test_labels_supersede_only_corrections_of_changed_images(project):
    labelled_image, draft_image = project.images[:2]
    reviewed_mask = review_image(project, labelled_image)
    review_image(project, draft_image, accept=False)
    project.write_labels(draft_image, ["red"])
    (project.directory / "labels").rename(project.directory / "returned")
    for file in (project.directory / "returned").iterdir():
        os.utime(file, (1e9, 1e9))  # as from a zip file
    output = project.call_command(*RERUN_ARGUMENTS, "--labels", "returned")
    assert f"newer labels of {draft_image.stem}.png" in output
    assert f"override the labels of {labelled_image.stem}.png" in output
    assert_mask(project, draft_image, draft_image.statement["red"] * 2)
    assert_mask(project, labelled_image, reviewed_mask)
    (superseded,) = read_files(project.output_directory / "corrections/superseded").values()
    assert json.loads(superseded)["state"] == "draft"


@pytest.mark.slow
def test_correction_follows_rename_and_then_metadata_change(project):
    image = project.images[1]
    reviewed_mask = review_image(project, image)
    for stem, metadata in (("renamed", b""), ("renamed", b"tag"), ("both", b"tag"), ("again", b"")):
        file = (project.directory / f"photos/{image.stem}.png").rename(
            project.directory / f"photos/{stem}.png"
        )
        file.write_bytes(file.read_bytes() + metadata)
        image.stem = stem
        assert "Set aside" not in project.call_command(*RERUN_ARGUMENTS)
        assert_mask(project, image, reviewed_mask)


def test_edited_tables_are_kept_and_named(project):
    edited_files = {
        name: (project.output_directory / name).read_bytes() + b" "
        for name in ("annotations.json", "photos.csv")
    }
    for name, content in edited_files.items():
        (project.output_directory / name).write_bytes(content)
    project.play_add_image()
    assert "1/annotations.json" in project.call_command(*RERUN_ARGUMENTS)
    assert read_files(project.output_directory / "edited/1") == edited_files
    assert len(json.loads((project.output_directory / "annotations.json").read_bytes())["images"]) == 5


def test_corrections_are_synced_before_action_returns(project, monkeypatch):
    synced_inodes, fsync = set(), os.fsync
    with closing(load(project.output_directory).review()) as review:
        monkeypatch.setattr(os, "fsync", lambda fd: synced_inodes.add(os.fstat(fd).st_ino) or fsync(fd))
        review.paint(review.queue()[0], [(56, 24)], 9, name="new class")
        written = [
            project.output_directory,
            project.output_directory / "corrections",
            *(project.output_directory / "corrections").rglob("*"),
        ]
        assert len(written) == 5
        assert {path.stat().st_ino for path in written} <= synced_inodes


def test_class_edits_misspelt_key_is_refused(project):
    (project.output_directory / "corrections").mkdir()
    (project.output_directory / "corrections/classes.json").write_text('{"droped": [1]}')
    assert "unknown key 'droped'; expected 'dropped'" in project.get_error_message(*RERUN_ARGUMENTS)
    shutil.rmtree(project.output_directory / "corrections")
    project.check_results()


def test_precedence_survives_copy_that_resets_file_times(project):
    image = project.images[1]
    review_image(project, image)
    expected = edit_export(project, image)
    for file in (project.output_directory / "corrections/photos").iterdir():
        os.utime(file, (time.time() + 60,) * 2)  # as if `cp -r` had reached it last
    project.call_command(*RERUN_ARGUMENTS)
    assert_mask(project, image, expected)


@pytest.mark.slow
def test_renaming_label_file_does_not_make_it_newer(project):
    image = project.images[1]
    project.write_labels(image, ["green"])
    os.utime(project.directory / f"labels/{image.stem}.json", (time.time() - 60,) * 2)
    expected = edit_export(project, image)
    for file in project.directory.glob(f"[pl]*/{image.stem}.*"):
        file.rename(file.with_stem("renamed"))
    image.stem = "renamed"
    project.call_command(*RERUN_ARGUMENTS)
    assert_mask(project, image, expected)
