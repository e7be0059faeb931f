"""What an export checks first, and what a second one does to its directory."""

import shutil

import numpy as np
import pytest
from formats.datasets.finished_run import make_image, read_files

from coseg import CosegError
from coseg.formats.discovery import walk_files


@pytest.fixture
def result(run):
    for name in "abcd":
        run.add_image(f"{name}.jpg")
    return run.publish_results()


def test_update_changes_only_generated_files(run, result):
    result.dataset(run.dataset_directory, "yolo", val=0)
    labels = run.dataset_directory / "labels/train"
    for name in ("b.txt", "d.txt", "e.txt", "notes.txt"):
        (labels / name).write_text("mine")
    del run.masks["c.jpg"], run.masks["d.jpg"]
    run.add_image("a.jpg", np.zeros((60, 80), np.uint8))
    run.add_image("e.jpg", image=make_image(9))
    dataset = run.export_dataset("yolo")
    assert read_files(labels) == {"a.txt": b""} | dict.fromkeys(("b.txt", "e.txt", "notes.txt"), b"mine")
    assert (run.dataset_directory / ".coseg-edited/1/labels/train/d.txt").read_bytes() == b"mine"
    assert read_files(run.dataset_directory / "images/train") == {
        name: read_files(run.image_directory)[name] for name in run.masks
    }
    assert "Removed 3 files" in str(dataset)
    assert "labels/train/b.txt, labels/train/e.txt" in str(dataset)
    assert ".coseg-edited/1/labels/train/d.txt" in str(dataset)


def test_export_independent_of_cores_and_previous_format(run, result, tmp_path):
    result.dataset(run.dataset_directory, "cutouts")
    result.dataset(run.dataset_directory, "coco", cores=1)
    result.dataset(tmp_path / "other", "coco", cores=3)
    assert read_files(run.dataset_directory) == read_files(tmp_path / "other")
    assert not (run.dataset_directory / "ring").exists()


def test_update_spares_originals_behind_symlink(run, result):
    before = read_files(run.image_directory)
    result.dataset(run.dataset_directory, "cvat")
    shutil.rmtree(run.dataset_directory / "images")
    (run.dataset_directory / "images").symlink_to(run.image_directory)
    result.dataset(run.dataset_directory, "cutouts")
    assert read_files(run.image_directory) == before


def test_image_scan_skips_nested_dataset(run, result):
    result.dataset(run.image_directory / "set", "yolo")
    assert walk_files(run.image_directory) == list(run.masks)


def test_export_refuses_foreign_directory(run, result):
    for directory in (run.image_directory, run.output_directory, run.image_directory / "a.jpg"):
        with pytest.raises(CosegError, match="is not a coseg data set"):
            result.dataset(directory, "yolo")


def test_export_stale_images_fail_before_writing(run, result):
    make_image(9).save(run.image_directory / "b.jpg")
    (run.image_directory / "d.jpg").unlink()
    with pytest.raises(CosegError, match=r"b\.jpg has changed, d\.jpg is missing"):
        result.dataset(run.dataset_directory, "cutouts")
    shutil.rmtree(run.image_directory)
    with pytest.raises(CosegError, match=r"photo directory .* is gone"):
        result.dataset(run.dataset_directory, "yolo")
    assert not run.dataset_directory.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "voc"}, "one of yolo, coco"),
        ({"format": "yolo", "val": 20}, "a fraction from 0"),
        ({"format": "yolo", "only_accepted": True}, "is labelled or accepted"),
    ],
)
def test_export_invalid_options(run, result, options, message):
    with pytest.raises(CosegError, match=message):
        result.dataset(run.dataset_directory, **options)


def test_export_truncated_annotations(run, result):
    file = run.output_directory / "annotations.json"
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:3]))
    with pytest.raises(CosegError, match="not as the run wrote it"):
        result.dataset(run.dataset_directory, "coco")


def test_export_only_accepted(run):
    for name in ("a.jpg", "=b.jpg", "c.jpg"):
        run.add_image(name)
    run.labelled, run.drafts = {"=b.jpg", "c.jpg"}, ["c.jpg"]
    dataset = run.export_dataset("yolo", only_accepted=True)
    assert sorted(read_files(run.dataset_directory)) == [
        "data.yaml",
        "images/train/=b.jpg",
        "labels/train/=b.txt",
    ]
    assert "val: images/train" in (run.dataset_directory / "data.yaml").read_text()
    assert "No photo is set aside for validation" in str(dataset)
