"""Each format, loaded by a reader that its users have, and by coseg itself."""

import json
import os
import sys
import tarfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import supervision as sv
import yaml
from formats.datasets.finished_run import (
    CLASSES,
    compute_iou,
    make_image,
    make_mask,
    read_dataset,
    read_files,
)
from PIL import Image, ImageCms
from pycocotools.coco import COCO

from coseg import cli
from coseg.formats.images import load_image
from coseg.formats.labels import read_labels

UNUSUAL_NAMES = ("a.jpg", "a.png", "images/b.jpg", "images__b.jpg", "c & d/50% #1.tiff", "e.heic")


def test_yolo_moved_dataset_loads_with_all_labels(run, tmp_path):
    for path in (*UNUSUAL_NAMES, os.fsdecode(b"caf\xe9\n.jpg"), "x" * 251 + ".bmp"):
        run.add_image(path)
    run.add_image("empty.jpg", np.zeros((60, 80), np.uint8))
    run.export_dataset("yolo")
    moved = run.dataset_directory.rename(tmp_path / "moved")
    config = yaml.safe_load((moved / "data.yaml").read_bytes())
    assert config["names"] == {0: "ring", 1: "unused_2", 2: CLASSES[3]}
    counts = []
    for split in ("train", "val"):
        directories = f"{moved}/{config[split]}", f"{moved}/labels/{split}"
        for path, _, detections in sv.DetectionDataset.from_yolo(*directories, f"{moved}/data.yaml"):
            assert Path("/labels/".join(path.rsplit("/images/", 1))).with_suffix(".txt").is_file()
            counts.append(len(detections))
            for mask, class_index in zip(
                detections.mask if detections else [], detections.class_id, strict=True
            ):
                assert compute_iou(mask, make_mask() == class_index + 1) > 0.96
    assert sorted(counts) == [0] + [2] * 8
    assert len(read_files(moved / "labels")) == 9


def test_coco_both_splits_have_whole_instances(run):
    for path in UNUSUAL_NAMES:
        run.add_image(path)
    dataset = run.export_dataset("coco", val=0.5)
    for split in ("train", "val"):
        coco = COCO(run.dataset_directory / f"annotations/instances_{split}.json")
        assert {class_id: item["name"] for class_id, item in coco.cats.items()} == CLASSES
        assert len(coco.anns) == 2 * len(coco.imgs) == 2 * list(dataset.sides.values()).count(split) > 0
        for item in coco.anns.values():
            pixels = cv2.imread(
                str(run.dataset_directory / "images" / split / coco.imgs[item["image_id"]]["file_name"])
            )
            truth = make_mask() == item["category_id"]
            assert pixels.shape[:2] == truth.shape
            assert compute_iou(coco.annToMask(item), truth) > 0.98
            assert (item["area"], *item["bbox"]) == (truth.sum(), *cv2.boundingRect(truth.astype(np.uint8)))


def test_images_are_upright_and_lossless_where_possible(run):
    exif, profile = Image.Exif(), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    exif[0x0112] = 6
    run.add_image("plain.jpg")
    run.add_image("rotated.jpg", image=make_image(7, (80, 60)), exif=exif, icc_profile=profile)
    run.add_image("deep.png", image=Image.fromarray(np.array(make_image(8).convert("L"), np.uint16) * 4))
    run.export_dataset("cvat")
    assert (run.dataset_directory / "images/plain.jpg").read_bytes() == (
        run.image_directory / "plain.jpg"
    ).read_bytes()
    for name in ("rotated.jpg", "deep.png"):
        with Image.open(run.dataset_directory / "images" / name) as copy:
            assert (copy.mode, copy.size, dict(copy.getexif())) == ("RGB", (80, 60), {})
            assert copy.info.get("icc_profile") == (profile if name == "rotated.jpg" else None)
            assert np.abs(np.array(copy, int) - load_image(run.image_directory / name)).mean() < 3


def test_cvat_components_share_a_group(run):
    run.add_image("sub/a.heic")
    run.export_dataset("cvat")
    document = ElementTree.parse(run.dataset_directory / "annotations.xml")
    assert [name.text for name in document.iterfind("meta/task/labels/label/name")] == [*CLASSES.values()]
    assert [item["name"] for item in json.loads((run.dataset_directory / "labels.json").read_bytes())] == [
        *CLASSES.values()
    ]
    [image] = document.iterfind("image")
    assert (run.dataset_directory / "images" / image.get("name")).samefile(
        run.dataset_directory / "images/sub/a.jpg"
    )
    shapes = [(item.get("label"), item.get("group_id")) for item in image]
    assert shapes == [("ring", None), (CLASSES[3], "1"), (CLASSES[3], "1")]


def test_label_studio_tasks_match_config_and_images(run):
    run.add_image("c & d/50% #1+2.png")
    run.export_dataset("label-studio")
    [task] = json.loads((run.dataset_directory / "tasks.json").read_bytes())
    [served] = parse_qs(urlsplit(task["data"]["image"]).query)["d"]
    assert (run.dataset_directory / served).is_file()
    control = ElementTree.parse(run.dataset_directory / "label_config.xml").find("PolygonLabels")
    regions = task["predictions"][0]["result"]
    assert {(item["from_name"], item["to_name"]) for item in regions} == {(control.get("name"), "image")}
    assert {item["value"]["polygonlabels"][0] for item in regions} == {item.get("value") for item in control}
    assert [item.get("parentID") for item in regions] == [None, None, regions[1]["id"]]


@pytest.mark.parametrize(
    ("dataset_format", "file"), [("cvat", "annotations.xml"), ("label-studio", "tasks.json")]
)
@pytest.mark.parametrize("whole_directory", [False, True])
def test_preannotations_read_back_as_labels(run, dataset_format, file, whole_directory):
    for path in ("a.jpg", "a.png", "sub/a.jpg", "c & d/50% #1.tiff", "e.heic"):
        run.add_image(path, np.roll(make_mask(), len(run.masks), axis=0))
    run.export_dataset(dataset_format)
    labels = read_labels(
        run.dataset_directory if whole_directory else run.dataset_directory / file,
        run.image_directory,
        run.images,
    )
    ids = np.array(
        [0, *({name: class_id for class_id, name in CLASSES.items()}[item] for item in labels.classes)]
    )
    for path, mask in run.masks.items():
        annotation = labels.make_annotation(path)
        assert compute_iou(ids[annotation.mask], mask) > 0.98
        assert len(annotation.instances) == 2


def test_cutouts_one_file_per_instance(run):
    run.add_image("sub/a.jpg")
    run.add_image("empty.jpg", np.zeros((60, 80), np.uint8))
    run.export_dataset("cutouts")
    assert sorted(read_files(run.dataset_directory)) == [
        "nuts _ _bolts_ _é_/sub__a-2.png",
        "ring/sub__a-1.png",
    ]
    alpha = np.array(Image.open(run.dataset_directory / "ring/sub__a-1.png"))[..., 3]
    assert alpha.sum() / 255 == pytest.approx((make_mask() == 1).sum(), rel=0.1)
    assert alpha[22, 20] == 0


def test_command_output_directory_of_schema_1(tmp_path, monkeypatch, capsys):
    with tarfile.open(Path(__file__).parents[2] / "runs/schema1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    provenance = json.loads((tmp_path / "out/provenance.json").read_bytes())
    provenance["config"]["photos"] = str(tmp_path / "photos")
    (tmp_path / "out/provenance.json").write_text(json.dumps(provenance))
    before = read_files(tmp_path / "out")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # the command lifts it
    monkeypatch.setattr(
        sys, "argv", ["coseg", "dataset", "out", "-o", "set", "--format", "coco", "--val", "0.3"]
    )
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert not stop.value.code
    assert "8 objects of 7 photos (train 5, val 2)" in capsys.readouterr().out
    for split in ("train", "val"):
        coco = COCO(f"set/annotations/instances_{split}.json")
        assert {item["category_id"] for item in coco.anns.values()} == {1, 2}
    assert read_files(tmp_path / "out") == before


@pytest.mark.parametrize(
    ("dataset_format", "file"), [("cvat", "annotations.xml"), ("label-studio", "label_config.xml")]
)
def test_xml_forbidden_characters_stay_well_formed(run, dataset_format, file):
    run.classes = {1: "a\uffff\x01", 3: "a\ufffe\x01"}
    run.add_image("b\uffff\x0b.jpg")
    run.export_dataset(dataset_format)
    text = ElementTree.tostring(ElementTree.parse(run.dataset_directory / file).getroot(), "unicode")
    [(name, class_names)] = read_dataset(run.dataset_directory).items()
    assert name == "b__.jpg"
    assert len(set(class_names)) == 2
    assert all(class_name in text for class_name in class_names)
