"""Filter a run's published instances by score and by area, as they enter a data set."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from coseg.core.settings import MinScore
from coseg.core.text import format_count
from coseg.formats.datasets.catalog import DatasetInstance, Run
from coseg.formats.datasets.source import Source

ANNOTATED_SCORE = 1.0  # in an example image, it identifies the instances that the user drew


@dataclass(frozen=True)
class ThresholdRequest:
    """The thresholds of one export. None keeps a run's stored value, and "auto" filters nothing further."""

    min_score: MinScore | None
    min_area: int | None


def apply_thresholds(run: Run, source: Source, request: ThresholdRequest) -> list[str]:
    """Store `request` in `run`, filter its images, which are those of `source`, and return warnings."""
    if request.min_score is not None:
        run.min_score = 0.0 if request.min_score == "auto" else request.min_score
    if request.min_area is not None:
        run.min_area = request.min_area
    warnings, removed_count = list(_describe_lower_thresholds(source, request)), 0
    for image in run.images if run.min_score or run.min_area else ():
        if image.path not in source.labelled_paths:
            is_example = image.path in source.example_paths
            image.load_instances = partial(_load_filtered, image.load_instances, run, is_example)
            instances = image.load_instances()
            removed_count += image.instance_count - len(instances)
            image.class_ids, image.instance_count = {row.class_id for row in instances}, len(instances)
    if removed_count:
        options = {"--min-score": run.min_score, "--min-area": run.min_area}
        limits = " or ".join(f"{option} {value}" for option, value in options.items() if value)
        warnings.append(f"Left out {format_count(removed_count, 'object')} of {run.name} below {limits}.")
    return warnings


def _load_filtered(
    load_instances: Callable[[], list[DatasetInstance]], run: Run, is_example: bool
) -> list[DatasetInstance]:
    return [
        instance
        for instance in load_instances()
        if (instance.score >= run.min_score and instance.area >= run.min_area)
        or (is_example and instance.score == ANNOTATED_SCORE)
    ]


def _describe_lower_thresholds(source: Source, request: ThresholdRequest) -> Iterator[str]:
    directory = source.output_directory
    for option, requested, applied, adjective in (
        ("--min-score", request.min_score, source.min_score, "lower-scoring"),
        ("--min-area", request.min_area, source.min_area, "smaller"),
    ):
        if isinstance(requested, int | float) and requested < applied:
            yield (
                f"{directory.name} holds no objects below its own {option} {applied:g}. To get the "
                f"{adjective} ones, run `coseg run -o {directory} {option} {requested:g}`, and export again."
            )
