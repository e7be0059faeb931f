"""Tests of each result format, loaded with the third-party library that users would use."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import supervision as sv
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from report.exported_run import ExportedRun, make_ring_and_bars

from coseg.core.structures import UNKNOWN
from coseg.errors import CosegError
from coseg.formats.fingerprint import hash_shapes
from coseg.formats.labels import read_labels
from coseg.formats.results.aggregation import ExportSummary, aggregate_results


@pytest.fixture
def run(tmp_path):
    run = ExportedRun(tmp_path)
    run.add_image("a")
    return run


def render_label_map(dataset, class_names):
    """Return the label map of the only image in the supervision `dataset`, whose masks must be disjoint."""
    [(_, image, detections)] = dataset
    label_map = np.zeros(image.shape[:2], np.uint8)
    for mask, class_index in zip(detections.mask, detections.class_id, strict=True):
        assert not label_map[mask].any()
        label_map[mask] = class_names.index(dataset.classes[class_index]) + 1
    return label_map


def test_mask_is_palette_png(run):
    run.export_results()
    with Image.open(run.output_directory / "masks/a.png") as image:
        assert image.mode == "P"
        assert np.array_equal(image, make_ring_and_bars())


def test_mask_preserves_known_ground_truth(run):
    ground_truth = np.full((48, 64), UNKNOWN, np.uint8, order="F")
    ground_truth[:10], ground_truth[47, 0] = 0, 1
    run.add_image("a", ground_truth=ground_truth)
    run.export_results()
    expected = make_ring_and_bars()
    expected[:10], expected[47, 0] = 0, 1
    assert np.array_equal(run.read_label_map("a"), expected)


def test_cutout_is_cropped_with_transparent_background(run):
    run.export_results()
    assert run.list_files("cutouts") == ["bar/a.png", "ring/a.png"]
    cutout = np.array(Image.open(run.output_directory / "cutouts/ring/a.png"))
    assert np.array_equal(cutout[..., 3], 255 * (make_ring_and_bars()[6:40, 4:40] == 1))
    assert cutout[0, 0].tolist() == [100, 80, 199, 255]


def test_coco_instances_equal_masks(run):
    run.add_image("speckled", np.random.default_rng(0).integers(0, 3, (17, 23), np.uint8))
    run.add_image("full", np.ones((16, 16), np.uint8))
    run.export_results(shard_count=2)
    coco = COCO(run.output_directory / "annotations.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["a.png", "speckled.png", "full.png"]
    assert len(coco.imgToAnns[1]) == 3
    for image in coco.imgs.values():
        label_map = np.zeros((image["height"], image["width"]), int)
        for annotation in coco.imgToAnns[image["id"]]:
            mask = coco.annToMask(annotation)
            assert annotation["segmentation"]["counts"] == coco_mask.encode(mask)["counts"].decode()
            assert annotation["area"] == mask.sum()
            assert annotation["bbox"] == coco_mask.toBbox(annotation["segmentation"]).tolist()
            label_map += mask * annotation["category_id"]
        assert np.array_equal(label_map, run.read_label_map(Path(image["file_name"]).stem))


def test_coco_and_yolo_preserve_holes_in_supervision(run):
    run.export_results("yolo")
    image_directory, output_directory = str(run.image_directory), run.output_directory
    for dataset in (
        sv.DetectionDataset.from_coco(
            image_directory, f"{output_directory}/annotations.json", force_masks=True
        ),
        sv.DetectionDataset.from_yolo(
            image_directory, f"{output_directory}/yolo/labels", f"{output_directory}/yolo/data.yaml"
        ),
    ):
        assert np.array_equal(render_label_map(dataset, run.class_names), make_ring_and_bars())


def test_labelme_preserves_holes_in_supervision(run):
    run.export_results("labelme")
    actual = render_label_map(
        sv.DetectionDataset.from_labelme(str(run.image_directory), f"{run.output_directory}/labelme"),
        run.class_names,
    )
    # supervision rounds coordinates, which can add a pixel to the right and below.
    expected = make_ring_and_bars()
    dilated = cv2.dilate(expected, np.ones((2, 2), np.uint8))
    assert ((actual == expected) | (actual == dilated)).all()


def test_labelme_has_relative_image_path_and_shape_hash(run):
    run.add_image("deep/er/b")
    run.export_results("labelme")
    path = run.output_directory / "labelme/deep/er/b.json"
    document = json.loads(path.read_text())
    assert not Path(document["imagePath"]).is_absolute()
    assert (path.parent / document["imagePath"]).samefile(run.image_directory / "deep/er/b.png")
    assert document["imageData"] is None
    assert document["coseg"]["classes"] == run.class_names
    assert document["coseg"]["shapes_sha256"] == hash_shapes(document["shapes"])


def test_read_labels_skips_unedited_labelme_exports(run):
    run.add_image("b")
    run.export_results("labelme")
    path = run.output_directory / "labelme/a.json"
    document = json.loads(path.read_text())
    document["shapes"] = [shape for shape in document["shapes"] if shape["label"] == "ring"]
    path.write_text(json.dumps(document))
    labels = read_labels(run.output_directory / "labelme", run.image_directory, run.images)
    assert labels.classes == run.class_names
    assert labels.paths == ["a.png"]
    assert np.array_equal(labels.make_annotation("a.png").mask, make_ring_and_bars() == 1)


def test_tables_and_summary_cover_every_status(run):
    run.add_image("blank", np.zeros((16, 16), np.uint8))
    run.add_image("outlier", np.zeros((16, 16), np.uint8), is_noise=True)
    run.add_skipped_image("broken", "truncated")
    summary = run.export_results(shard_count=2)
    assert summary == ExportSummary(
        status_counts={"ok": 1, "empty": 1, "noise": 1, "skipped": 1},
        class_counts={"ring": 1, "bar": 1},
        edited_exports=[],
        moved_files=[],
    )
    assert json.dumps([summary.status_counts, summary.class_counts])  # no NumPy integers
    image_table = pd.read_csv(run.output_directory / "photos.csv")
    assert image_table["status"].tolist() == ["ok", "empty", "noise", "skipped"]
    assert (image_table["mask"][0], image_table["reason"][3]) == ("masks/a.png", "truncated")
    instance_table = pd.read_parquet(run.output_directory / "objects.parquet").sort_values("area")
    columns = ["class", "area", "x", "y", "width", "height", "confidence"]
    assert instance_table[columns].to_numpy().tolist() == [
        ["bar", 48, 18, 20, 8, 6, 1.0],
        ["bar", 384, 56, 0, 8, 48, 0.5],
        ["ring", 864, 4, 6, 36, 34, round(1 - 0.5 * 8 * 34 / 864, 4)],
    ]


def test_tables_are_empty_without_instances(run):
    run.add_image("a", np.zeros((16, 16), np.uint8))
    run.export_results()
    assert pd.read_parquet(run.output_directory / "objects.parquet").shape == (0, 10)
    assert COCO(run.output_directory / "annotations.json").anns == {}


def test_export_escapes_special_file_names(run):
    stems = ["=1+1", os.fsdecode(b"caf\xe9"), "{a} 'b' \"c\"\n#%41", "x" * 251, "x" * 250 + "y"]
    for stem in stems:
        run.add_image(stem, group="@sum")
    run.export_results("yolo", "labelme")
    assert len(run.list_files("labelme")) == len(run.list_files("masks")) == 6
    image_table = pd.read_csv(run.output_directory / "photos.csv")
    assert image_table["photo"][1:4].tolist() == ["'=1+1.png", "caf\\xe9.png", f"{stems[2]}.png"]
    assert image_table["group"][1] == "'@sum"
    assert pd.read_parquet(run.output_directory / "objects.parquet")["photo"].nunique() == 6
    images = COCO(run.output_directory / "annotations.json").imgs.values()
    assert all((run.image_directory / image["file_name"]).exists() for image in images)


def test_cutout_directories_are_sanitised_and_unique(run):
    run.class_names = ["../../up", "/abs", "..", "", "a/b", "a_b", "A_B", "a_b-7", "é" * 300, "nul\0"]
    run.add_image("a", np.arange(1, 11, dtype=np.uint8).repeat(16).reshape(10, 16))
    run.export_results("yolo")
    assert len({name.casefold() for name in run.list_files("cutouts") if name.count("/") == 1}) == 10
    assert sorted(path.name for path in run.directory.iterdir()) == ["out", "photos"]


def test_aggregate_results_names_image_without_record(run):
    with pytest.raises(CosegError, match=r"a\.png"):
        aggregate_results(run.make_target(), run.images, [])


def test_export_avoids_slow_imports(tmp_path):
    script = f"""
import sys
import coseg.formats.results.checksums
assert "numpy" not in sys.modules
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import pathlib, coseg.report.page, report.exported_run
run = report.exported_run.ExportedRun(pathlib.Path({str(tmp_path)!r}))
run.add_image("a")
run.export_results("yolo")
print(sorted({{"pandas", "pydantic", "scipy", "skimage"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_documented_examples_read_outputs(run, monkeypatch, capsys):
    run.export_results("yolo")
    monkeypatch.chdir(run.directory)
    markdown = (Path(__file__).parents[2] / "docs/outputs.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", markdown, re.DOTALL):
        exec(example, {})
    output = capsys.readouterr().out
    assert all(line in output for line in ("a.png [0 1 2]", "ring 864", "['ring', 'bar'] 1"))
