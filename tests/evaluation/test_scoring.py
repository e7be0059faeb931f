"""Tests of the pixel and box metrics, and of class matching."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from coseg.core.structures import ImageRecord
from coseg.errors import CosegError
from coseg.evaluation.scoring import RunOutputs, Scores, evaluate_run

REFERENCE_SCORER_PATH = Path(__file__).parents[3] / "shared/score.py"
IMAGES = [ImageRecord(f"{index}.jpg", "", 20, 10, "", str(index)) for index in range(6)]


def save_masks(directory, masks):
    directory.mkdir(parents=True)
    for index, mask in enumerate(masks):
        Image.fromarray(mask.astype(np.uint8)).save(directory / f"{index}.png")


def make_band_mask(value, left, right):
    mask = np.zeros((10, 20), np.uint8)
    mask[:, left:right] = value
    return mask


def compute_scores(directory, classes=("cat", "dog"), training_paths=(), truth_name="truth") -> Scores:
    (directory / "out").mkdir(exist_ok=True)
    (directory / "out/annotations.json").write_text('{"images": [], "annotations": []}')
    run = RunOutputs(directory / "out", directory / "photos", IMAGES, dict(enumerate(classes, 1)))
    training_class_ids = {name: class_id for class_id, name in run.class_names.items() if training_paths}
    return evaluate_run(run, directory / truth_name, training_paths, training_class_ids)


@pytest.mark.skipif(not REFERENCE_SCORER_PATH.exists(), reason="the reference scorer in ../shared is absent")
@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize("values", [[0, 1], [0, 1, 2, 3, 255], [0, 1, 3]])
def test_pixel_metrics_match_reference_scorer(tmp_path, values, supervised):
    rng = np.random.default_rng(0)
    truth, predictions = rng.choice(values, (6, 10, 20)), rng.integers(0, 4, (6, 10, 20))
    truth[1] = truth[2] = predictions[2] = predictions[3] = 0
    save_masks(tmp_path / "truth", truth)
    save_masks(tmp_path / "masks", truth[:1])
    save_masks(tmp_path / "out/masks", predictions)
    expected = runpy.run_path(str(REFERENCE_SCORER_PATH))["score"](
        tmp_path, tmp_path / "out/masks", supervised
    )
    scores = compute_scores(tmp_path, "abc", ["0.jpg"] * supervised)
    assert {name: getattr(scores, name) for name in expected} == pytest.approx(expected, abs=1e-12)
    assert scores.photos == 6 - supervised


def test_evaluate_accepts_binary_ground_truth(tmp_path):
    save_masks(tmp_path / "truth", [make_band_mask(255, 0, 10), make_band_mask(0, 0, 0)])
    save_masks(tmp_path / "out/masks", [make_band_mask(2, 0, 5), make_band_mask(0, 0, 0)])
    scores = compute_scores(tmp_path)
    assert (scores.jaccard, scores.precision, scores.presence, scores.box_iou) == (0.5, 0.875, 1, 0.5)
    assert scores.classes == {"foreground": 0.5}
    assert scores.per_photo == {"0.jpg": 0.5, "1.jpg": None}


@pytest.mark.parametrize(("true_names", "expected_miou"), [("dog\ncat", 1), ("hund\nkatze", 0)])
def test_supervised_classes_match_by_name_then_by_id(tmp_path, true_names, expected_miou):
    save_masks(tmp_path / "truth", [make_band_mask(1, 0, 5) + make_band_mask(2, 5, 9)])
    (tmp_path / "truth/classes.txt").write_text(true_names)
    save_masks(tmp_path / "out/masks", [make_band_mask(2, 0, 5) + make_band_mask(1, 5, 9)])
    assert compute_scores(tmp_path, training_paths=["5.jpg"]).miou == expected_miou


@pytest.mark.parametrize("training_paths", [[], ["5.jpg"]])
def test_pixel_metrics_are_undefined_for_box_annotations(tmp_path, training_paths):
    rows = [
        "file,class,x1,y1,x2,y2",
        "0.jpg,dog,0,0,4,10",
        "0.jpg,dog,6,0,10,10",
        "1.jpg,dog,0,0,5,5",
        "2.jpg",
    ]
    (tmp_path / "boxes.csv").write_text("\n".join(rows))
    save_masks(
        tmp_path / "out/masks", [make_band_mask(2, 0, 5), make_band_mask(0, 0, 0), make_band_mask(0, 0, 0)]
    )
    scores = compute_scores(tmp_path, training_paths=training_paths, truth_name="boxes.csv")
    assert (scores.jaccard, scores.precision, scores.miou) == (None, None, None)
    assert (scores.box_iou, scores.presence, scores.classes) == (0.25, 2 / 3, {"dog": None})


def test_metrics_are_undefined_without_test_images(tmp_path):
    save_masks(tmp_path / "truth", [make_band_mask(1, 0, 5)])
    scores = compute_scores(tmp_path, training_paths=["0.jpg"])
    assert (scores.photos, scores.jaccard, scores.presence, scores.box_iou) == (0, None, None, None)


@pytest.mark.parametrize("predictions", [[], [np.zeros((3, 3))]])
def test_evaluate_reports_missing_or_resized_mask(tmp_path, predictions):
    save_masks(tmp_path / "truth", [make_band_mask(1, 0, 5)])
    save_masks(tmp_path / "out/masks", predictions)
    with pytest.raises(CosegError, match=r"masks/0\.png"):
        compute_scores(tmp_path)


def test_evaluate_ignores_ground_truth_of_other_images(tmp_path):
    save_masks(tmp_path / "truth", [make_band_mask(1, 0, 5)] * 9)
    save_masks(tmp_path / "out/masks", [make_band_mask(1, 0, 5)] * 6)
    scores = compute_scores(tmp_path)
    assert (scores.photos, scores.jaccard) == (6, 1)
