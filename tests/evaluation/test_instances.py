"""Tests of the instance metrics: average precision, F1 and count accuracy."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from coseg.core.structures import ImageRecord
from coseg.evaluation.scoring import RunOutputs, Scores, evaluate_run

REFERENCE_SCORER_PATH = Path(__file__).parents[3] / "shared/score_objects.py"
IMAGES = [ImageRecord(f"{index}.jpg", "", 80, 60, "", str(index)) for index in range(4)]


def make_annotation(image_id, class_id, x, y, side, score=None):
    """Return a square as COCO ground truth (a polygon) or, with `score`, as a COCO detection (RLE)."""
    polygon = [[x, y, x + side, y, x + side, y + side, x, y + side]]
    rle = coco_mask.frPyObjects(polygon, 60, 80)[0]
    segmentation = polygon if score is None else rle | {"counts": rle["counts"].decode()}
    geometry = {"bbox": [x, y, side, side], "area": side**2, "segmentation": segmentation, "iscrowd": 0}
    return {"image_id": image_id, "category_id": class_id, "score": score, **geometry}


def write_coco_file(path, annotations, image_count=4):
    content = {
        "images": [
            {"id": index, "file_name": f"{index}.jpg", "width": 80, "height": 60}
            for index in range(image_count)
        ],
        "categories": [{"id": 1, "name": "date"}, {"id": 2, "name": "fig"}],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
    }
    path.write_text(json.dumps(content))


def compute_scores(directory, ground_truth, detections, training_class_ids) -> Scores:
    (directory / "masks").mkdir()
    for image in IMAGES:
        mask = np.zeros((60, 80), np.uint8)
        for detection in detections:
            if detection["image_id"] == int(image.stem):
                mask[coco_mask.decode(detection["segmentation"]) > 0] = detection["category_id"]
        Image.fromarray(mask).save(directory / f"masks/{image.stem}.png")
    write_coco_file(directory / "truth.json", ground_truth)
    write_coco_file(directory / "annotations.json", detections)
    run = RunOutputs(directory, directory / "photos", IMAGES, {1: "date", 2: "fig"})
    return evaluate_run(
        run, directory / "truth.json", ["0.jpg"] if training_class_ids else [], training_class_ids
    )


@pytest.mark.skipif(not REFERENCE_SCORER_PATH.exists(), reason="the reference scorer in ../shared is absent")
@pytest.mark.parametrize("seed", range(3))
def test_instance_metrics_match_reference_scorer(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = np.column_stack(
        [rng.integers(low, high, 30) for low, high in ((0, 4), (1, 3), (3, 55), (3, 35), (8, 20))]
    )
    jittered_rows = rows[rng.integers(0, 30, 34)] + rng.integers(-2, 3, (34, 5)) * [0, 0, 1, 1, 1]
    ground_truth = [make_annotation(*row) for row in rows.tolist()]
    detections = [make_annotation(*row, rng.random()) for row in jittered_rows.tolist()]
    scores = compute_scores(tmp_path, ground_truth, detections, {"date": 1, "fig": 2})
    write_coco_file(tmp_path / "labels.json", [], image_count=1)
    score_objects = runpy.run_path(str(REFERENCE_SCORER_PATH))["score_objects"]
    expected = score_objects(tmp_path, tmp_path / "annotations.json")
    assert 0 < expected["mask_ap"] < expected["ap50"] < 1
    assert {name: getattr(scores, name) for name in expected} == pytest.approx(expected, abs=1e-12)
    true_count, detection_count = (
        sum(row["image_id"] > 0 for row in rows) for rows in (ground_truth, detections)
    )
    match_count = expected["f1"] * (true_count + detection_count) / 2
    assert scores.object_precision == pytest.approx(match_count / detection_count)
    assert scores.object_recall == pytest.approx(match_count / true_count)
    for class_id, name in enumerate(("date", "fig"), 1):
        write_coco_file(
            tmp_path / "truth.json", [row for row in ground_truth if row["category_id"] == class_id]
        )
        expected = score_objects(tmp_path, tmp_path / "annotations.json")
        assert scores.class_ap50[name] == pytest.approx(expected["ap50"], abs=1e-12)
        assert scores.class_mask_ap[name] == pytest.approx(expected["mask_ap"], abs=1e-12)


def test_instance_metrics_without_detections_have_no_precision(tmp_path):
    scores = compute_scores(tmp_path, [make_annotation(1, 2, 0, 0, 10)], [], {"date": 1, "fig": 2})
    assert (scores.object_precision, scores.object_recall, scores.f1) == (None, 0, 0)
    assert scores.class_ap50 == scores.class_mask_ap == {"date": None, "fig": 0}


def test_unsupervised_classes_match_by_overlap(tmp_path):
    ground_truth = [
        make_annotation(0, 1, 0, 0, 10),
        make_annotation(1, 1, 0, 0, 10),
        make_annotation(1, 2, 30, 30, 20),
    ]
    detections = [make_annotation(0, 2, 0, 0, 10, 0.9), make_annotation(1, 1, 30, 30, 20, 0.8)]
    scores = compute_scores(tmp_path, ground_truth, detections, {})
    assert scores.matched == {"date": "fig", "fig": "date"}
    assert (scores.ap50, scores.count) == pytest.approx((0.75, 2 / 3), abs=0.01)
