"""Label whole sets through the review's interface, as a user who never hesitates, and print what it took.

    python benchmarks/review.py BENCH WORK [field] [scale] [--cases REGEX]

BENCH is laid out as accuracy.py describes. For `field`, WORK must be new; `scale` goes on in speed.py's.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median
from time import perf_counter

import psutil
from pycocotools.mask import iou
from scipy.optimize import linear_sum_assignment

import coseg
from coseg.review.actions import Review
from coseg.runner.messages import format_table

MIN_MATCH_IOU = 0.5  # the simulated user keeps an instance whose box has at least this IoU with the truth


def correct_image(
    review: Review, image_path: str, truth_boxes: list[tuple[str, list[float]]], box_latencies: list[float]
) -> int:
    """Correct `image_path` to `truth_boxes`, pairs of class name and xywh box, in the fewest actions.

    Append the seconds per added box to `box_latencies`, and return the action count.
    """
    instances, matches = review.objects(image_path), {}
    if instances and truth_boxes:
        ious = iou(
            [list(instance.box) for instance in instances],
            [box_xywh for _, box_xywh in truth_boxes],
            [0] * len(truth_boxes),
        )
        ious[ious < MIN_MATCH_IOU] = 0
        pairs = zip(*linear_sum_assignment(ious, maximize=True), strict=True)
        matches = {
            truth_index: instances[instance_index]
            for instance_index, truth_index in pairs
            if ious[instance_index, truth_index]
        }
    false_positives = [instance for instance in instances if instance not in matches.values()]
    misclassified_indices = [
        truth_index
        for truth_index, instance in matches.items()
        if instance.name != truth_boxes[truth_index][0]
    ]
    action_count = len(false_positives) + len(misclassified_indices) + len(truth_boxes) - len(matches)
    if action_count > 1 + len(truth_boxes):
        review.clear(image_path)
        action_count, matches, false_positives, misclassified_indices = 1 + len(truth_boxes), {}, [], []
    for instance in false_positives:
        review.remove(image_path, instance.id)
    for truth_index in misclassified_indices:
        review.relabel(image_path, matches[truth_index].id, truth_boxes[truth_index][0])
    for name, box_xywh in (
        truth_box for truth_index, truth_box in enumerate(truth_boxes) if truth_index not in matches
    ):
        start_time = perf_counter()
        review.add(image_path, name, box=box_xywh)
        box_latencies.append(perf_counter() - start_time)
    return action_count


def accept_and_advance(review: Review, image_path: str) -> float:
    """Accept `image_path`, load the next image of the queue, and return the elapsed seconds."""
    start_time = perf_counter()
    review.accept(image_path)
    for next_path in review.queue()[:1]:
        review.objects(next_path)
    return perf_counter() - start_time


def label_case(case_directory: Path, work_directory: Path) -> dict:
    """Run with the first image's boxes as labels, then correct every image in the review queue."""
    truth = json.loads((case_directory / "truth.json").read_bytes())
    class_names = {category["id"]: category["name"] for category in truth["categories"]}
    images = truth["images"]
    annotations = [
        {key: annotation[key] for key in ("id", "image_id", "category_id", "bbox")}
        for annotation in truth["annotations"]
    ]
    annotations_by_path = {
        image["file_name"]: [
            annotation for annotation in annotations if annotation["image_id"] == image["id"]
        ]
        for image in images
    }
    first_annotations = annotations_by_path[images[0]["file_name"]]
    work_directory.mkdir(parents=True)
    (work_directory / "first.json").write_text(
        json.dumps(truth | {"images": images[:1], "annotations": first_annotations})
    )
    action_count, box_latencies, image_latencies = len(first_annotations), [], []
    with closing(
        coseg.run(
            case_directory / "photos", work_directory / "out", labels=work_directory / "first.json"
        ).review()
    ) as review:
        while queue := review.queue():
            truth_boxes = [
                (class_names[annotation["category_id"]], annotation["bbox"])
                for annotation in annotations_by_path[queue[0]]
            ]
            action_count += correct_image(review, queue[0], truth_boxes, box_latencies)
            image_latencies.append(accept_and_advance(review, queue[0]))
    box_latency = median(box_latencies) if box_latencies else None
    return {
        "actions": action_count / len(annotations),
        "box wait": box_latency,
        "photo wait": median(image_latencies),
    }


def benchmark_field(benchmark_directory: Path, work_directory: Path, case_pattern: str) -> Iterator[dict]:
    rows = []
    for case_directory in sorted(
        path for path in benchmark_directory.glob("field/*") if re.search(case_pattern, path.name)
    ):
        rows.append(label_case(case_directory, work_directory / case_directory.name))
        yield {"case": case_directory.name, **rows[-1]}
    yield {"case": "mean", **{name: fmean(filter(None, (row[name] for row in rows))) for name in rows[0]}}


def benchmark_scale(benchmark_directory: Path, work_directory: Path, case_pattern: str) -> Iterator[dict]:
    """Review the runs that speed.py's part `scale` left in `work_directory`, each in a new process."""
    for image_count, report_counts in ((500, [25]), (5000, [25, 200])):
        with get_context("spawn").Pool(1) as pool:
            for row in pool.apply(accept_boxes, (work_directory / f"out{image_count}", report_counts)):
                yield {"photos": image_count, **row}


def accept_boxes(output_directory: Path, report_counts: list[int]) -> list[dict]:
    """Add a box to each image and accept it. Report median latencies over 20 images at `report_counts`."""
    rows, box_latencies, image_latencies, start_time = [], [], [], perf_counter()
    with closing(coseg.load(output_directory).review()) as review:
        open_seconds = perf_counter() - start_time
        for accepted_count in range(1, max(report_counts) + 1):
            image_path, start_time = review.queue()[0], perf_counter()
            review.add(image_path, 1, box=(100, 70, 120, 100))
            box_latencies.append(perf_counter() - start_time)
            image_latencies.append(accept_and_advance(review, image_path))
            if accepted_count in report_counts:
                latencies = {
                    "box wait": median(box_latencies[-20:]),
                    "photo wait": median(image_latencies[-20:]),
                }
                mebibytes = psutil.Process().memory_info().rss >> 20
                rows.append(
                    {"accepted": accepted_count, "opening": open_seconds, **latencies, "MiB": mebibytes}
                )
    return rows


def main() -> None:
    parts = {"field": benchmark_field, "scale": benchmark_scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bench", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of: {' '.join(parts)}")
    parser.add_argument("--cases", default="", help="only the cases whose name matches")
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        rows = []
        for row in parts[name](arguments.bench, arguments.work / name, arguments.cases):
            rows.append(row)
            print(row, file=sys.stderr)
        print(format_table(rows))


if __name__ == "__main__":
    main()
