"""A data set that holds several runs."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
from formats.datasets.finished_run import (
    CLASSES,
    IMAGE_FORMATS,
    export_results,
    make_image,
    make_run,
    read_dataset,
    read_files,
    read_names,
)

from coseg import CosegError
from coseg.formats.datasets.directory import DatasetDirectory
from coseg.formats.datasets.journal import Transaction
from coseg.formats.datasets.source import IDENTITY_FILE, read_identity

ALL_FORMATS = (*IMAGE_FORMATS, "cutouts")
EMPTY_MASK = np.zeros((60, 80), np.uint8)


def make_names(stems):
    return [f"{stem}.jpg" for stem in stems]


def delete_run(run):
    shutil.rmtree(run.output_directory)
    shutil.rmtree(run.image_directory)


@pytest.mark.parametrize("dataset_format", ALL_FORMATS)
def test_export_one_by_one_equals_together(first_run, tmp_path, dataset_directory, dataset_format):
    second_run = make_run(tmp_path, "second-", 200, "abxyz")
    results = [first_run.publish_results(), second_run.publish_results()]
    together = export_results(results, tmp_path / "together", dataset_format)
    first = first_run.export_dataset(dataset_format)
    delete_run(first_run)
    second = second_run.export_dataset(dataset_format)
    assert read_files(dataset_directory) == read_files(tmp_path / "together")
    assert (second.photos, second.objects, second.sides) == (9, 18, together.sides)
    assert first.sides.items() <= second.sides.items()
    assert "4 photos kept from first-out" in str(second)
    if dataset_format == "cutouts":
        assert len(read_files(dataset_directory)) == 18
    else:
        assert list(read_dataset(dataset_directory).values()) == [list(CLASSES.values())] * 9


def test_export_equal_file_names_keep_their_owners(first_run, tmp_path, dataset_directory):
    second_run = make_run(tmp_path, "second-", 200, "a")
    first_run.export_dataset("cvat")
    second_run.export_dataset("cvat")
    images = read_files(dataset_directory / "images")
    assert images["a.jpg"] == read_files(first_run.image_directory)["a.jpg"]
    assert read_files(second_run.image_directory)["a.jpg"] in images.values()
    for run in (first_run, second_run):
        run.export_dataset("cvat")
        assert read_files(dataset_directory / "images") == images


def test_export_shared_image_newest_run_wins(first_run, second_run, dataset_directory):
    second_run.add_image("copy.jpg", EMPTY_MASK, make_image(101))
    first_run.export_dataset(val=0)
    assert second_run.export_dataset().photos == 8
    assert read_dataset(dataset_directory)["train/a.jpg"] == []
    delete_run(first_run)
    del second_run.masks["copy.jpg"]
    assert second_run.export_dataset().photos == 8
    assert read_dataset(dataset_directory)["train/a.jpg"] == list(CLASSES.values())


@pytest.mark.parametrize("dataset_format", IMAGE_FORMATS)
def test_update_removes_only_images_of_that_run(first_run, second_run, dataset_directory, dataset_format):
    first_run.export_dataset(dataset_format)
    second_run.export_dataset(dataset_format)
    delete_run(second_run)
    del first_run.masks["b.jpg"]
    first_run.masks["a.jpg"] = EMPTY_MASK
    assert first_run.export_dataset(dataset_format).objects == 12
    assert read_names(dataset_directory) == make_names("acdwxyz")


def test_update_moved_output_directory_is_the_same_run(first_run, tmp_path, dataset_directory):
    first_run.export_dataset()
    first_run.output_directory = first_run.output_directory.rename(tmp_path / "moved")
    del first_run.masks["b.jpg"]
    first_run.export_dataset()
    assert read_names(dataset_directory) == make_names("acd")


@pytest.mark.parametrize("original", ["kept", "deleted"])
def test_export_refilled_copy_is_another_run(first_run, second_run, dataset_directory, original):
    first_run.export_dataset()
    shutil.copytree(first_run.output_directory, second_run.output_directory)
    second_run.add_image("a.jpg", image=make_image(101))
    if original == "deleted":
        delete_run(first_run)
    second_run.export_dataset()
    assert read_names(dataset_directory) == make_names("abcdwxyz")


@pytest.mark.parametrize("is_deleted", [False, True])
def test_export_other_images_at_same_path_are_added(first_run, second_run, dataset_directory, is_deleted):
    first_run.export_dataset()
    if is_deleted:
        shutil.rmtree(first_run.output_directory)
    second_run.output_directory = first_run.output_directory
    second_run.export_dataset()
    assert read_names(dataset_directory) == make_names("abcdwxyz")


def test_export_fresh_run_of_same_images_replaces_them(first_run, dataset_directory):
    first_run.classes, first_run.fingerprints = {1: "foreground 1", 3: "foreground 3"}, {1: "a", 3: "b"}
    first_run.export_dataset()
    before = read_files(dataset_directory)
    shutil.rmtree(first_run.output_directory)
    first_run.fingerprints = {1: "c", 3: "d"}
    first_run.export_dataset()
    assert read_files(dataset_directory) == before


def test_update_output_directory_without_writable_identity(first_run, second_run, dataset_directory):
    for run in (first_run, second_run):
        # Unlike permissions, a directory at its path makes the file unwritable for root too.
        (run.output_directory / IDENTITY_FILE).mkdir(parents=True)
        run.export_dataset()
        assert read_identity(run.output_directory) == ""
    del first_run.masks["b.jpg"]
    first_run.export_dataset()
    assert read_names(dataset_directory) == make_names("acdwxyz")


@pytest.mark.parametrize(("old_format", "new_format"), list(itertools.pairwise((*IMAGE_FORMATS, "yolo"))))
def test_format_change_converts_deleted_run(
    first_run, second_run, tmp_path, dataset_directory, old_format, new_format
):
    results = [first_run.publish_results(), second_run.publish_results()]
    export_results(results, tmp_path / "expected", new_format, val=0)
    export_results(results, dataset_directory, old_format)
    delete_run(first_run)
    second_run.export_dataset(new_format, val=0)
    assert read_files(dataset_directory) == read_files(tmp_path / "expected")


@pytest.mark.parametrize(("old_format", "new_format"), [("yolo", "cutouts"), ("cutouts", "coco")])
def test_format_change_with_cutouts_needs_all_runs(
    first_run, second_run, dataset_directory, old_format, new_format
):
    results = [first_run.publish_results(), second_run.publish_results()]
    export_results(results, dataset_directory, old_format)
    before = read_files(dataset_directory)
    with pytest.raises(CosegError, match="would lose the photos of first-out; pass all"):
        second_run.export_dataset(new_format)
    assert read_files(dataset_directory) == before
    assert export_results(results, dataset_directory, new_format).photos == 8


def test_only_accepted_filters_only_the_given_run(first_run, second_run, dataset_directory):
    first_run.export_dataset()
    second_run.export_dataset()
    second_run.labelled = {"x.jpg"}
    second_run.export_dataset(only_accepted=True)
    assert read_names(dataset_directory) == make_names("abcdx")


def test_update_drops_deleted_image_of_another_run(first_run, second_run, dataset_directory):
    first_run.export_dataset(val=0)
    (dataset_directory / "images/train/b.jpg").unlink()
    assert "you deleted from the data set: b.jpg" in str(second_run.export_dataset())
    assert read_names(dataset_directory) == make_names("acdwxyz")


@pytest.mark.parametrize(
    ("owner", "method"), [(Transaction, "stage_file"), (Path, "replace"), (Path, "unlink")]
)
def test_update_interrupted_at_any_step_loses_nothing(
    tmp_path, dataset_directory, monkeypatch, owner, method
):
    first_run, second_run = make_run(tmp_path, "first-", 100, "abc"), make_run(tmp_path, "second-", 200, "x")
    first_run.export_dataset(val=0)
    (dataset_directory / "labels/train/a.txt").write_text("0 0 0 1 0 1 1\n")
    shutil.copytree(dataset_directory, tmp_path / "initial")
    for old, new in (("a", "swap"), ("b", "a"), ("swap", "b"), ("c", "d")):
        first_run.rename_image(f"{old}.jpg", f"{new}.jpg")
    first, second = first_run.publish_results(), second_run.publish_results()
    edited_image, original = (first_run.image_directory / "b.jpg").read_bytes(), getattr(owner, method)

    for step in itertools.count():
        shutil.rmtree(dataset_directory)
        shutil.copytree(tmp_path / "initial", dataset_directory)

        def raise_interrupt(*arguments, calls=itertools.count(), step=step, **options):  # noqa: B008
            if next(calls) >= step:
                raise KeyboardInterrupt
            return original(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(owner, method, raise_interrupt)
            patch.setattr(Transaction, "abort", lambda _: None)  # as after SIGKILL
            try:
                first.dataset(dataset_directory, "yolo")
                break
            except KeyboardInterrupt:
                pass
        second.dataset(dataset_directory, "yolo")
        images, labels = read_files(dataset_directory / "images"), read_dataset(dataset_directory)
        assert len(set(images.values())) == len(images) == 4
        assert [images[name] for name in labels if labels[name] == ["ring"]] == [edited_image]
    assert step > 2


def test_export_concurrent_export_is_refused(first_run, dataset_directory):
    first_run.export_dataset()
    with DatasetDirectory(dataset_directory), pytest.raises(CosegError, match="another export"):
        first_run.export_dataset()


def test_export_truncated_journal_is_refused(first_run, second_run, dataset_directory):
    first_run.export_dataset()
    journal = dataset_directory / ".coseg-dataset"
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-3]))
    with pytest.raises(CosegError, match="is damaged"):
        second_run.export_dataset()
    assert read_names(dataset_directory) == make_names("abcd")
