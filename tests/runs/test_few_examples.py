"""End-to-end runs that find all objects from a few, and that relearn from memoised network outputs."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image
from runs.commands import compute_scores, list_finished_jobs, read_files, run_coseg
from runs.demo_project import SMALL_OPTIONS
from runs.synthetic_discs import make_disc_dataset

from coseg import load
from coseg.io import paths


def write_subset(directory, name, select_annotations):
    """Write the COCO file `name` with the annotations of truth.json that `select_annotations` returns."""
    truth = json.loads((directory / "truth.json").read_bytes())
    annotations = select_annotations(truth["annotations"])
    image_ids = {annotation["image_id"] for annotation in annotations}
    images = [image for image in truth["images"] if image["id"] in image_ids]
    (directory / name).write_text(json.dumps(truth | {"images": images, "annotations": annotations}))
    return annotations


def select_one_per_class(annotations):
    return list({row["category_id"]: row for row in annotations if row["image_id"] == 0}.values())


@pytest.fixture
def directory(tmp_path):
    return make_disc_dataset(tmp_path / "discs", image_count=4, labelled_count=1)


def run_discs(directory, *options, output_name="out"):
    return run_coseg("run", "photos", "-o", output_name, *options, *SMALL_OPTIONS, cwd=directory).stdout


def test_partial_labels_are_taken_as_examples_and_find_the_rest(directory):
    drawn = write_subset(directory, "two.json", select_one_per_class)
    assert "taken as examples" in run_discs(directory, "--labels", "two.json")
    result = load(directory / "out")
    assert result.provenance["examples"] == ["0.png"]
    assert compute_scores(directory / "out", directory / "truth.json")["f1"] > 0.8
    own_rows = result.objects[result.objects["photo"] == "0.png"]
    drawn_rows = own_rows[own_rows["confidence"] == 1]
    assert len(own_rows) >= 8
    assert list(drawn_rows["class_id"]) == [row["category_id"] for row in drawn]
    boxes_xywh = drawn_rows[["x", "y", "width", "height"]].to_numpy()
    assert np.abs(boxes_xywh - [row["bbox"] for row in drawn]).max() <= 4


@pytest.mark.slow
def test_points_find_objects_in_other_images(directory):
    annotations = json.loads((directory / "truth.json").read_bytes())["annotations"]
    shapes = [
        {"label": "disc", "shape_type": "point", "points": [[x + width // 2, y + height // 2]]}
        for x, y, width, height in (row["bbox"] for row in annotations[:3])
    ]
    (directory / "points").mkdir()
    (directory / "points/0.json").write_text(json.dumps({"shapes": shapes}))
    run_discs(directory, "--labels", "points")
    assert load(directory / "out").objects.groupby("photo").size().between(7, 10).tolist() == [True] * 4


def test_rerun_with_another_label_keeps_index_and_equals_fresh_run(directory):
    assert "taken as" not in run_discs(directory, "--labels", "labels.json")
    write_subset(directory, "labels.json", lambda rows: [row for row in rows if row["image_id"] < 2])
    run_discs(directory)
    finished_jobs = list_finished_jobs(directory / "out")
    assert "select_proposals" in finished_jobs
    assert not {"extract_features", "index_images"} & set(finished_jobs)
    memo_files = list((directory / "out" / paths.INDEX).parent.glob("*/*.npz"))
    assert len(memo_files) == 4
    run_discs(directory, "--labels", "labels.json", output_name="fresh")
    assert read_files(directory / "out/masks") == read_files(directory / "fresh/masks")
    assert len({(directory / name / "model/arrays.npz").read_bytes() for name in ("out", "fresh")}) == 1
    assert load(directory / "out").objects.equals(load(directory / "fresh").objects)


def make_shape_dataset(directory, draw_shape, image_count=5):
    """Write photos/ and truth.json, with a polygon from `draw_shape(rng, index)` in each of 2 × 2 cells."""
    (directory / "photos").mkdir()
    rng, annotations = np.random.default_rng(0), []
    for image_id in range(image_count):
        pixels = cv2.GaussianBlur(rng.normal(size=(480, 480)), (0, 0), 4)[..., None] * 150 + (80, 110, 90)
        for cell_index in range(4):
            polygon = (
                draw_shape(rng, (cell_index + image_id) % 4) + 240 * np.array(divmod(cell_index, 2)) + 120
            )
            polygon = polygon.round().astype(np.int32)
            cv2.fillPoly(pixels, [polygon], (235, 150, 60))
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": 1,
                    "bbox": cv2.boundingRect(polygon),
                    "segmentation": [(polygon + 0.5).ravel().tolist()],
                }
            )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"photos/{image_id}.png")
    images = [{"id": i, "file_name": f"{i}.png", "height": 480, "width": 480} for i in range(image_count)]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "shape"}]}
    (directory / "truth.json").write_text(json.dumps(document))


def draw_disc(rng, size_index):
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    return (
        (7, 16, 40, 100)[size_index]
        * rng.uniform(0.9, 1.1)
        * np.column_stack([np.cos(angles), np.sin(angles)])
    )


def draw_rod(rng, _):
    angle = rng.uniform(0, np.pi)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (rng.uniform(60, 100), 1.5) @ rotation


@pytest.mark.slow
@pytest.mark.parametrize("draw_shape", [draw_disc, draw_rod])
def test_detection_finds_mixed_sizes_and_thin_objects(tmp_path, draw_shape):
    make_shape_dataset(tmp_path, draw_shape)
    write_subset(tmp_path, "labels.json", lambda rows: [row for row in rows if row["image_id"] < 2])
    run_coseg("run", "photos", "-o", "out", "--labels", "labels.json", cwd=tmp_path)
    assert compute_scores(tmp_path / "out", tmp_path / "truth.json")["f1"] > 0.85
