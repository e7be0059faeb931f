"""Run `coseg run` on a folder of benchmark cases, and print the table of figures.

    python benchmarks/accuracy.py BENCH WORK [ROW...] [--cases REGEX] [--grabcut] [-- COSEG RUN OPTIONS]

BENCH holds cases.csv (suite, case, k) and <suite>/<case>/{photos,truth}; cases of the suite `multi` also
hold masks/ and boxes.json. Those of field/ and scenes/ hold photos, truth.json, labels.json and
examples.json. Their AP is that of a run with --min-score 0, and F1 and the count are those of a rerun with
the default.
Runs are kept in WORK, so a second call redoes only what changed.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from grabcut import run_grabcut_on_directory

import coseg
from coseg.core.structures import ImageRecord
from coseg.evaluation.scoring import RunOutputs, evaluate_run
from coseg.formats.images import read_upright_size
from coseg.runner.messages import format_table

INSTANCE_SUITES = ("field", "scenes")
RANKING_METRICS = ["ap50", "mask_ap", "ap50 on the other half"]  # measured with --min-score 0
INSTANCE_METRICS = [*RANKING_METRICS, "object_precision", "object_recall", "f1", "count"]
# By row name: the suite, the options of each run, and the reported metrics.
ROW_SPECS = {
    "icoseg": ("icoseg", "-k {k}", ["jaccard"]),
    "pascal": ("pascal", "-k {k}", ["jaccard"]),
    "quiet": ("quiet", "-k {k}", ["jaccard"]),
    "groups": ("groups", "-k {k}", ["jaccard"]),
    "noise": ("noise", "-k {k}", ["presence", "precision", "jaccard"]),
    "multi-masks": ("multi", "--labels {case}/masks", ["miou"]),
    "multi-boxes": ("multi", "--labels {case}/boxes.json", ["miou"]),
    "multi-k": ("multi", "-k {k}", ["miou"]),
    "field": ("field", "--labels {case}/labels.json", INSTANCE_METRICS),
    "field-one": ("field", "--labels {work}/one.json", INSTANCE_METRICS),
    "field-half": ("field", "--labels {work}/half.json", INSTANCE_METRICS),
    "field-examples": ("field", "--examples {case}/examples.json", INSTANCE_METRICS),
    "scenes": ("scenes", "--labels {case}/labels.json", INSTANCE_METRICS),
    "scenes-examples": ("scenes", "--examples {case}/examples.json", INSTANCE_METRICS),
    "icoseg-auto": ("icoseg", "-k auto", ["k_exact", "jaccard"]),
    "multi-auto": ("multi", "-k auto", ["k_within_one", "miou"]),
}
MIN_GOOD_JACCARD = 0.5


def write_subsets(case_directory: Path, work_directory: Path) -> None:
    """Write COCO subsets of `case_directory` to `work_directory`.

    one.json labels one image and half.json half of them. rest.json is the ground truth of the other half,
    on which all rows are compared. unlabelled.json is that of the images outside labels.json.
    """
    truth = json.loads((case_directory / "truth.json").read_bytes())
    labelled_ids = [
        image["id"] for image in json.loads((case_directory / "labels.json").read_bytes())["images"]
    ]
    ordered_ids = list(dict.fromkeys([*labelled_ids, *(image["id"] for image in truth["images"])]))
    work_directory.mkdir(parents=True, exist_ok=True)
    for name, image_ids in {
        "one": ordered_ids[:1],
        "half": ordered_ids[: len(ordered_ids) // 2],
        "rest": ordered_ids[len(ordered_ids) // 2 :],
        "unlabelled": ordered_ids[len(labelled_ids) :],
    }.items():
        images = [image for image in truth["images"] if image["id"] in image_ids]
        annotations = [
            annotation for annotation in truth["annotations"] if annotation["image_id"] in image_ids
        ]
        content = json.dumps(truth | {"images": images, "annotations": annotations})
        if not (work_directory / f"{name}.json").exists():
            (work_directory / f"{name}.json").write_text(content)


def run_case(
    case_directory: Path, k: int, output_directory: Path, truth_paths: list[Path], options: list[str]
) -> dict:
    """Run coseg with `options` and return its scores on the last of `truth_paths`. `k` is the true K."""
    command = [
        sys.executable,
        "-m",
        "coseg",
        "run",
        str(case_directory / "photos"),
        "-o",
        str(output_directory),
        "--cores",
        "1",
    ]
    process = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(f"{case_directory}: {process.stderr}")
    result = coseg.load(output_directory)
    *subset_scores, scores = map(result.evaluate, truth_paths)
    confidence = result.photos.set_index("photo")["confidence"]
    class_count = len(result.names)
    return asdict(scores) | {
        "k": class_count,
        "ap50 on the other half": subset_scores[0].ap50 if subset_scores else None,
        "k_exact": class_count == k,
        "k_within_one": abs(class_count - k) <= 1,
        "confidence_jaccard_pairs": [
            (confidence[name], score) for name, score in scores.per_photo.items() if score is not None
        ],
    }


def run_instance_case(
    case_directory: Path, output_directory: Path, truth_paths: list[Path], options: list[str]
) -> dict:
    """Like `run_case`, with the `RANKING_METRICS` from a first run that keeps every object."""
    unfiltered = run_case(case_directory, 0, output_directory, truth_paths, [*options, "--min-score", "0"])
    scores = run_case(
        case_directory, 0, output_directory, truth_paths[-1:], ["--min-score", "auto", *options]
    )
    return scores | {name: unfiltered[name] for name in RANKING_METRICS}


def run_grabcut(case_directory: Path, output_directory: Path) -> dict:
    image_directory = case_directory / "photos"
    image_paths = run_grabcut_on_directory(
        image_directory, output_directory / "masks", 1, start_method="spawn"
    )
    images = [
        ImageRecord(name, "", *read_upright_size(image_directory / name), "", name.rpartition(".")[0])
        for name in image_paths
    ]
    return asdict(
        evaluate_run(
            RunOutputs(output_directory, image_directory, images, {1: "foreground"}),
            case_directory / "truth",
            (),
            {},
        )
    ) | {
        "k": 1,
        "confidence_jaccard_pairs": [],
    }


def format_low_confidence_recall(confidence_jaccard_pairs: list[tuple[float, float]]) -> str:
    """Format how many of the images below `MIN_GOOD_JACCARD` are in the least confident fifth."""
    is_bad = [
        score < MIN_GOOD_JACCARD for _, score in sorted(confidence_jaccard_pairs, key=lambda pair: pair[0])
    ]
    return f"{sum(is_bad[: len(is_bad) // 5])} of {sum(is_bad)}"


def main() -> None:
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bench", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="*", help=f"any of: {' '.join(ROW_SPECS)}")
    parser.add_argument("--cases", default="", help="only the cases whose name matches")
    parser.add_argument("--grabcut", action="store_true", help="run the baseline instead")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="cases at a time")
    arguments, run_options = parser.parse_args(sys.argv[1:separator_index]), sys.argv[separator_index + 1 :]
    with (arguments.bench / "cases.csv").open(newline="") as file:
        cases = list(csv.DictReader(file))
    cases += [
        {"suite": suite, "case": path.name, "k": "0"}
        for suite in INSTANCE_SUITES
        for path in sorted(arguments.bench.glob(f"{suite}/*"))
    ]
    cases = [case for case in cases if re.search(arguments.cases, case["case"])]
    for suite, name in ((case["suite"], case["case"]) for case in cases if case["suite"] in INSTANCE_SUITES):
        write_subsets(arguments.bench / suite / name, arguments.work / "subsets" / suite / name)

    def score_case(row: str, case: dict[str, str]) -> dict:
        case_directory = (arguments.bench / case["suite"] / case["case"]).resolve()
        output_directory = arguments.work / row / case["case"]
        subset_directory = arguments.work.resolve() / "subsets" / case["suite"] / case["case"]
        options = [
            option.format(case=case_directory, k=case["k"], work=subset_directory)
            for option in ROW_SPECS[row][1].split()
        ]
        if arguments.grabcut:
            scores = run_grabcut(case_directory, output_directory)
        elif case["suite"] in INSTANCE_SUITES:
            # The examples may lie in fewer images than labels.json, all of which the reference scorer omits.
            has_examples = "--examples" in options
            truth_path = (
                subset_directory / "unlabelled.json" if has_examples else case_directory / "truth.json"
            )
            truth_paths = [subset_directory / "rest.json", truth_path]
            scores = run_instance_case(
                case_directory, output_directory, truth_paths, [*options, *run_options]
            )
        else:
            truth_paths = [case_directory / "truth"]
            scores = run_case(
                case_directory, int(case["k"]), output_directory, truth_paths, [*options, *run_options]
            )
        reported_scores = {name: scores[name] for name in ("k", *ROW_SPECS[row][2])}
        print(row, case["case"], json.dumps(reported_scores), file=sys.stderr)
        return scores

    table_rows, confidence_jaccard_pairs = [], []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        futures_by_row = {
            row: [pool.submit(score_case, row, case) for case in cases if case["suite"] == ROW_SPECS[row][0]]
            for row in arguments.rows or ROW_SPECS
        }
        for row, futures in futures_by_row.items():
            results = [future.result() for future in futures]
            for metric in ROW_SPECS[row][2] if results else []:
                values = [result[metric] for result in results if result[metric] is not None]
                value = (
                    f"{sum(values)} of {len(values)}"
                    if metric.startswith("k_")
                    else fmean(values)
                    if values
                    else None
                )
                table_rows.append({"row": row, "figure": metric, "value": value})
            if not row.endswith("auto") and ROW_SPECS[row][0] not in INSTANCE_SUITES:
                confidence_jaccard_pairs += [
                    pair for result in results for pair in result["confidence_jaccard_pairs"]
                ]
    if confidence_jaccard_pairs:
        metric = f"photos under {MIN_GOOD_JACCARD} in the least confident fifth"
        table_rows.append(
            {"row": "all", "figure": metric, "value": format_low_confidence_recall(confidence_jaccard_pairs)}
        )
    print(format_table(table_rows))


if __name__ == "__main__":
    main()
