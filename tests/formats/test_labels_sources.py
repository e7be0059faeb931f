"""Label sources: zips, YOLO YAML files, symbolic links, and ground truth for a superset of the images."""

import tempfile

import pytest
from formats.label_factories import (
    CAT_POLYGON,
    LABEL_MAP,
    get_label_map,
    make_coco,
    make_coco_polygon,
    make_yolo_row,
)

from coseg.config import resolve_config
from coseg.errors import CosegError
from coseg.formats.labels import parsing
from coseg.runner.run_context import check_inputs
from coseg.runner.signatures import compute_labels_signature

YOLO_ROW = make_yolo_row(0, CAT_POLYGON)


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


def test_read_labels_removes_extracted_zip(workspace, tmp_path, temporary_directory):
    (temporary_directory / "classes.txt").write_text("unrelated")
    labels = workspace.read_labels(
        {"../../../../../a.png": LABEL_MAP, "__MACOSX/._a.png": "x"}, source="l.zip"
    )
    assert (labels.classes, get_label_map(labels).max()) == (["class_1", "class_2"], 2)
    del labels
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["classes.txt", "l.zip", "temporary"]


def test_read_labels_error_names_path_in_zip(workspace, temporary_directory):
    with pytest.raises(CosegError, match=r"l\.zip/masks/z\.png: the label"):
        workspace.read_labels({"masks\\z.png": LABEL_MAP}, source="l.zip")
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize("limit_name", ["MAX_ZIP_BYTES", "MAX_ZIP_MEMBER_BYTES", "MAX_ZIP_MEMBERS"])
def test_read_labels_rejects_zip_over_limit(workspace, monkeypatch, temporary_directory, limit_name):
    monkeypatch.setattr(parsing, limit_name, 0)
    with pytest.raises(CosegError, match="unpacks to more than"):
        workspace.read_labels({"a.png": LABEL_MAP}, source="l.zip")
    assert not list(temporary_directory.iterdir())


def test_read_labels_rejects_corrupt_zip(workspace):
    with pytest.raises(CosegError, match=r"l\.zip is damaged"):
        workspace.read_labels({"l.zip": "PK"}, subpath="l.zip")


def test_labels_signature_changes_with_zip(workspace, tmp_path):
    signatures = set()
    for name in "ab":
        workspace.read_labels({f"{name}.png": LABEL_MAP}, source="l.zip")
        signatures.add(compute_labels_signature(tmp_path / "l.zip", []))
    assert len(signatures) == 2


@pytest.mark.parametrize(
    "yaml_paths",
    [
        "path: ../sets/pets\ntrain: images/train\nval: images/gone",
        "path: {tmp}/sets/pets",
        "train: [../sets/pets/images/train]",
        "path: ../sets/pets\ntrain: train.txt",
    ],
)
def test_read_labels_uses_classes_and_splits_of_yaml_file(workspace, tmp_path, yaml_paths):
    files = {
        "pets.yaml": yaml_paths.format(tmp=tmp_path) + "\nnames: [cat]",
        "data.yaml": "names: [car]",
        "labels/b.txt": YOLO_ROW,
        "../sets/pets/data.yaml": "names: [bus]",
        "../sets/pets/train.txt": "./images/train/a.jpg",
        "../sets/pets/labels/train/a.txt": YOLO_ROW,
    }
    labels = workspace.read_labels(files, subpath="pets.yaml")
    assert (labels.classes, labels.paths) == (["cat"], ["a.jpg"])
    original_signature = compute_labels_signature(tmp_path / "labels/pets.yaml", [])
    (tmp_path / "sets/pets/labels/train/a.txt").write_text(YOLO_ROW * 2)
    assert compute_labels_signature(tmp_path / "labels/pets.yaml", []) != original_signature


def test_read_labels_finds_moved_dataset_next_to_yaml_file(workspace):
    files = {
        "pets.yaml": "path: /content/pets\ntrain: ../train/images\nnames: [cat]",
        "train/labels/a.txt": YOLO_ROW,
    }
    assert (
        workspace.read_labels(files, subpath="pets.yaml").classes
        == workspace.read_labels(files).classes
        == ["cat"]
    )
    with pytest.raises(CosegError, match="list different classes"):
        workspace.read_labels({"cars.yaml": "names: [car]"})
    with pytest.raises(CosegError, match="`path`, /content/cars, does not exist"):
        workspace.read_labels({"cars.yaml": "path: /content/cars\nnames: [car]"}, subpath="cars.yaml")


def test_read_labels_names_broken_link(workspace, tmp_path):
    workspace.read_labels({"a.png": LABEL_MAP})
    (tmp_path / "labels/b.png").symlink_to("gone.png")
    with pytest.raises(CosegError, match=r"labels/b\.png among the labels points to gone\.png"):
        workspace.read_labels({})


@pytest.mark.parametrize(
    "files",
    [
        {"b.png": LABEL_MAP, "z.png": LABEL_MAP[:5]},
        {"b.txt": YOLO_ROW, "z.txt": YOLO_ROW},
        {
            "c.json": make_coco(
                [(1, make_coco_polygon(CAT_POLYGON)), (1, make_coco_polygon(CAT_POLYGON) | {"image_id": 1})],
                file_name="z.jpg",
            )
        },
        {"cats/b.png": LABEL_MAP, "dogs/b.png": LABEL_MAP, "dogs/a.png": LABEL_MAP},
    ],
)
def test_read_labels_allows_labels_of_other_images(workspace, files):
    assert workspace.read_labels(files, image_directory="cats", allow_unmatched=True).paths == ["b.jpg"]
    with pytest.raises(CosegError, match="matches no photo"):
        workspace.read_labels(files, ["other.jpg"], allow_unmatched=True)


def test_check_inputs_rejects_video(tmp_path):
    (tmp_path / "walk.MOV").touch()
    with pytest.raises(CosegError, match=r"walk\.MOV is a video.*frames"):
        check_inputs(resolve_config({"photos": tmp_path / "walk.MOV", "out": tmp_path / "out"}))
