"""Measure what a correction does to the other photos, and what a saved model loses on new ones.

    python benchmarks/reuse.py BENCH WORK [corrections] [apply] [--cache DIR]

BENCH is laid out as accuracy.py describes; only its suite `multi` is used. WORK must be new.
"""

import argparse
import csv
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

import coseg
from coseg.core.masks import crop_mask, find_class_components
from coseg.formats.fingerprint import encode_mask_shape
from coseg.runner.messages import format_table

VOID_LABEL = 255


def read_truth(case_directory: Path, image_path: str) -> np.ndarray:
    return np.array(Image.open((case_directory / "truth" / image_path).with_suffix(".png")))


def compute_class_ious(case_directory: Path, result: coseg.Result, image_paths: list[str]) -> np.ndarray:
    """Return the IoU over `image_paths` at [true label - 1, class id - 1]; NaN for absent labels."""
    label_pairs = [
        read_truth(case_directory, image_path).astype(int).ravel() * 256 + result.masks[image_path].ravel()
        for image_path in image_paths
    ]
    pair_counts = np.bincount(np.concatenate(label_pairs), minlength=256**2)
    confusion_matrix = pair_counts.reshape(256, 256)[:VOID_LABEL]
    ious = confusion_matrix / np.maximum(
        confusion_matrix.sum(1, keepdims=True) + confusion_matrix.sum(0) - confusion_matrix, 1
    )
    return np.where(confusion_matrix.any(1, keepdims=True), ious, np.nan)[1:, 1 : 1 + len(result.classes)]


def match_class_ids(case_directory: Path, result: coseg.Result) -> dict[int, int]:
    """Return the class id of each true label, by the assignment that maximises IoU over all images."""
    ious = compute_class_ious(case_directory, result, list(result.masks))[: len(result.classes)]
    return {
        row + 1: column + 1 for row, column in zip(*linear_sum_assignment(-np.nan_to_num(ious)), strict=True)
    }


def compute_miou(
    case_directory: Path, result: coseg.Result, image_paths: list[str], class_id_by_label: dict[int, int]
) -> float:
    ious = compute_class_ious(case_directory, result, image_paths)
    return float(np.nanmean([ious[label - 1, class_id - 1] for label, class_id in class_id_by_label.items()]))


def generate_truth_shapes(truth: np.ndarray, class_names: dict[int, str]) -> Iterator[dict]:
    """Yield a LabelMe mask shape for each connected component of `truth`, and one for its void pixels."""
    void_mask = crop_mask(0, 0, truth == VOID_LABEL)
    for label, component in [
        *find_class_components(truth),
        *([(VOID_LABEL, void_mask)] if void_mask else []),
    ]:
        left, top, right, bottom = component.box_xyxy
        geometry = {
            "points": [[left, top], [right - 1, bottom - 1]],
            "mask": encode_mask_shape(component.pixels),
        }
        yield {"label": class_names.get(label, "ignore"), "shape_type": "mask", **geometry}


def benchmark_corrections(case_directory: Path, work_directory: Path, options: dict) -> dict[str, float]:
    """Return the other images' mean IoU before and after correcting the 1 and 3 least confident images."""
    initial_result = coseg.run(case_directory / "photos", work_directory, **options)
    class_id_by_label = match_class_ids(case_directory, initial_result)
    image_table = initial_result.photos.query("not labelled").sort_values("confidence")
    class_names = {label: initial_result.names[class_id] for label, class_id in class_id_by_label.items()}
    image_paths = list(image_table["photo"])
    metrics = {"before": compute_miou(case_directory, initial_result, image_paths[3:], class_id_by_label)}
    for corrected_count in (1, 3):
        for image_path in image_paths[:corrected_count]:
            file = (work_directory / "labelme" / image_path).with_suffix(".json")
            shapes = list(generate_truth_shapes(read_truth(case_directory, image_path), class_names))
            file.write_text(json.dumps(json.loads(file.read_bytes()) | {"shapes": shapes}))
        metrics[f"after {corrected_count}"] = compute_miou(
            case_directory,
            coseg.run(case_directory / "photos", work_directory, **options),
            image_paths[3:],
            class_id_by_label,
        )
    return metrics


def benchmark_apply(case_directory: Path, work_directory: Path, options: dict) -> dict[str, float]:
    """Return the mean IoU of every third unlabelled image, in a full run and when held out of training."""
    full_result = coseg.run(case_directory / "photos", work_directory / "whole", **options)
    held_out_paths = [
        image_path
        for image_path in full_result.masks
        if not (case_directory / "masks" / image_path).with_suffix(".png").exists()
    ][1::3]
    for image_path in full_result.masks:
        directory = work_directory / ("new" if image_path in held_out_paths else "seen")
        directory.mkdir(exist_ok=True)
        shutil.copy(case_directory / "photos" / image_path, directory)
    training_result = coseg.run(work_directory / "seen", work_directory / "rest", **options)
    applied_result = coseg.apply(
        training_result.out, work_directory / "new", work_directory / "applied", cores=options["cores"]
    )
    return {
        "in the run": compute_miou(
            case_directory, full_result, held_out_paths, match_class_ids(case_directory, full_result)
        ),
        "applied": compute_miou(
            case_directory, applied_result, held_out_paths, match_class_ids(case_directory, training_result)
        ),
    }


def main() -> None:
    parts = {"corrections": benchmark_corrections, "apply": benchmark_apply}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bench", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of: {' '.join(parts)}")
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--cores", type=int)
    arguments = parser.parse_args()
    with (arguments.bench / "cases.csv").open(newline="") as file:
        cases = {row["case"]: int(row["k"]) for row in csv.DictReader(file) if row["suite"] == "multi"}
    common_options = {"cores": arguments.cores, "settings": {"export": ["labelme"], "cache": arguments.cache}}
    for part in arguments.parts or parts:
        rows = []
        for supervision in ("k", "masks"):
            case_metrics = []
            for name, k in cases.items():
                case_directory = arguments.bench / "multi" / name
                options = common_options | (
                    {"k": k} if supervision == "k" else {"labels": case_directory / "masks"}
                )
                case_metrics.append(
                    parts[part](case_directory, arguments.work / part / supervision / name, options)
                )
                print(part, supervision, name, case_metrics[-1], file=sys.stderr)
            worst_change = min(
                min(metrics.values()) - next(iter(metrics.values())) for metrics in case_metrics
            )
            means = {metric: fmean(metrics[metric] for metrics in case_metrics) for metric in case_metrics[0]}
            rows.append({part: f"from {supervision}", **means, "worst change": round(worst_change, 3)})
        print(format_table(rows))


if __name__ == "__main__":
    main()
