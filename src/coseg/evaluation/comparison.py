"""Serialise a run's scores, and tabulate several runs by the settings in which they differ."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coseg.config import flatten_settings
from coseg.io.paths import SCORES

if TYPE_CHECKING:  # the command imports this module, and starts sooner without scipy
    from coseg.evaluation.scoring import Scores

METRIC_NAMES = (
    *("jaccard", "precision", "miou", "presence", "box_iou"),
    *("ap50", "mask_ap", "object_precision", "object_recall", "f1", "count"),
)
CLASS_METRIC_NAMES = ("classes", "class_ap50", "class_mask_ap")  # each by true class name


@dataclass(frozen=True)
class ComparedRun:
    label: str  # the value in the `run` column
    output_directory: Path
    provenance: Mapping[str, Any]
    class_count: int


def serialise_scores(scores: Scores) -> dict[str, Any]:
    """Return the content of scores.json."""
    return {
        "jaccard": scores.jaccard,
        "precision": scores.precision,
        "miou": scores.miou,
        "presence": scores.presence,
        "box_iou": scores.box_iou,
        "ap50": scores.ap50,
        "mask_ap": scores.mask_ap,
        "object_precision": scores.object_precision,
        "object_recall": scores.object_recall,
        "f1": scores.f1,
        "count": scores.count,
        "photos": scores.photos,
        "matched": scores.matched,
        "classes": scores.classes,
        "class_ap50": scores.class_ap50,
        "class_mask_ap": scores.class_mask_ap,
        "per_photo": scores.per_photo,
    }


def compare_runs(runs: Sequence[ComparedRun]) -> list[dict[str, Any]]:
    """Return a row for each run: its label, the settings that differ, its K, any scores, and its time."""
    configs = [flatten_settings(run.provenance["config"]) for run in runs]
    keys = [key for key in dict.fromkeys(key for config in configs for key in config) if key != "out"]
    varied_keys = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
    run_scores = [_load_scores(run.output_directory) for run in runs]
    metrics = [name for name in METRIC_NAMES if any(scores.get(name) is not None for scores in run_scores)]
    return [
        {
            "run": run.label,
            **{key: config.get(key) for key in varied_keys},
            "found": run.class_count,
            **{name: scores.get(name) for name in metrics},
            "seconds": run.provenance["seconds"],
        }
        for run, config, scores in zip(runs, configs, run_scores, strict=True)
    ]


def _load_scores(output_directory: Path) -> dict[str, Any]:
    path = output_directory / SCORES
    return json.loads(path.read_bytes()) if path.exists() else {}
