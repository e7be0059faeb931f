"""The messages and tables that the commands print when they finish."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coseg.config import Config
from coseg.core.classes import ClassMapping
from coseg.core.structures import MAX_TINY_SET_SIZE
from coseg.core.text import format_count, format_truncated_list
from coseg.formats.results.filenames import EDITED, MASKS
from coseg.io import paths
from coseg.io.files import load_json
from coseg.runner.invocation import load_start_time
from coseg.store.annotation_report import load_annotation_report
from coseg.store.plan import load_plan


@dataclass(frozen=True)
class RunSummary:
    """The content of summary.json, from the last stage. Paths are relative to the output directory."""

    status_counts: dict[str, int]  # images by status
    class_counts: dict[str, int]  # images by the name of a class that they show
    class_ids: list[int]  # in the order of `class_counts`
    edited_exports: list[str]  # LabelMe files, left in place
    moved_files: list[str]  # edited results that this run or an earlier one moved to `edited/`
    changes: list[str]  # messages about the differences from the previous run
    start_time: float  # of the invocation that wrote the results

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> RunSummary:
        return cls(
            status_counts=content["statuses"],
            class_counts=content["classes"],
            class_ids=content["ids"],
            edited_exports=content["kept"],
            moved_files=content["set_aside"],
            changes=content["changes"],
            start_time=content["started"],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "statuses": self.status_counts,
            "classes": self.class_counts,
            "ids": self.class_ids,
            "kept": self.edited_exports,
            "set_aside": self.moved_files,
            "changes": self.changes,
            "started": self.start_time,
        }


def _load_summary(output_directory: Path) -> RunSummary:
    return RunSummary.from_json(load_json(output_directory / paths.SUMMARY))


def has_new_results(output_directory: Path) -> bool:
    """Return whether the last invocation wrote the results, rather than finding them up to date."""
    return _load_summary(output_directory).start_time == load_start_time(output_directory)


def list_warnings(output_directory: Path) -> list[str]:
    """Return the warnings about the inputs, and the messages about what the last invocation changed."""
    summary, plan = _load_summary(output_directory), load_plan(output_directory)
    mapping = ClassMapping.from_json(load_json(output_directory / paths.CLASS_MAPPING))
    messages = [*plan.warnings, *load_annotation_report(output_directory).warnings]
    names_by_label = {
        label: mapping.names.get(class_id) for label, class_id in mapping.ids_by_label_name.items()
    }
    published_names = {label: names_by_label.get(label) for label in plan.class_names}
    if dropped := [label for label, name in published_names.items() if name is None]:
        messages.append(
            f"Left out these classes of your labels, which you dropped: {format_truncated_list(dropped)}."
        )
    if renamed := [
        f"{label} as {name}" for label, name in published_names.items() if name not in (label, None)
    ]:
        messages.append(
            f"Published your labels' {format_truncated_list(renamed)}, as you renamed or merged them."
        )
    start_time = load_start_time(output_directory)
    if summary.start_time == start_time:
        messages += plan.changes + summary.changes
    elif plan.start_time == start_time:
        messages += plan.changes
    if edited := [Path(path).relative_to(EDITED).as_posix() for path in summary.moved_files]:
        messages.append(
            f"{_format_path(output_directory / EDITED)} holds {format_count(len(edited), 'result')} that you "
            f"edited in place: {format_truncated_list(edited[::-1])}."
        )
    return messages


def format_run_summary(config: Config) -> Iterator[str]:
    """Yield the lines that `coseg run` and `coseg apply` print after a finished run."""
    summary, correction_count = _load_summary(config.out), len(load_plan(config.out).correction_checksums)
    status_counts, class_counts = summary.status_counts, summary.class_counts
    readable_count = sum(status_counts.values()) - status_counts["skipped"]
    foreground_count = sum(image_count > 0 for image_count in class_counts.values())
    yield (
        f"Found {format_count(foreground_count, 'foreground')} in {format_count(readable_count, 'photo')} "
        f"(K = {len(class_counts)}, {_describe_class_source(config)})."
    )
    for class_id, (name, image_count) in zip(summary.class_ids, class_counts.items(), strict=True):
        if image_count:
            yield f"  {class_id}  {name}: {format_count(image_count, 'photo')}"
    if absent_names := [name for name, image_count in class_counts.items() if not image_count]:
        hint = " (a class needs a labelled example)" if config.annotation_sources else ""
        yield f"  not found: {format_truncated_list(absent_names)}{hint}"
    if status_counts["empty"]:
        yield f"  none of them: {format_count(status_counts['empty'], 'photo')}"
    if not (config.annotation_sources or config.model or correction_count):
        if class_counts and not foreground_count:
            yield "Nothing recurs in these photos. To say what you want, use `coseg review` or --labels."
        elif readable_count <= MAX_TINY_SET_SIZE:
            yield "So few photos cannot show what recurs, so anything that stands out may be masked."
    if status_counts["noise"]:
        yield f"  emptied as noise: {format_count(status_counts['noise'], 'photo')}"
    if status_counts["skipped"]:
        yield f"{format_count(status_counts['skipped'], 'file')} skipped; photos.csv gives the reasons."
    for title, sources in (("Labels", config.labels), ("Examples", config.examples)):
        if sources:
            yield f"{title}: {format_truncated_list(list(map(_format_path, sources)))}"
    if correction_count:
        directory = _format_path(config.out / paths.CORRECTIONS)
        yield f"Used your corrections of {format_count(correction_count, 'photo')}, kept in {directory}."
    yield from list_warnings(config.out)
    if summary.edited_exports:
        yield f"Kept {format_count(len(summary.edited_exports), 'LabelMe file')} that you edited."
    yield f"Masks:  {_format_path(config.out / MASKS)}"
    yield f"Model:  {_format_path(config.out / paths.MODEL)}"
    yield f"Report: {_format_path(config.out / paths.REPORT)}"


def _describe_class_source(config: Config) -> str:
    if config.model:
        source = "from the model"
    elif config.labels:
        source = "from the labels and examples" if config.examples else "from the labels"
    elif config.examples:
        source = "from the examples"
    else:
        source = "chosen automatically" if config.k == "auto" else "as given"
    return f"{source}, with your corrections" if (config.out / paths.CORRECTIONS).exists() else source


def _format_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return `rows` as a Markdown table with aligned columns. The first row's keys are the header."""
    lines = [list(rows[0]), *([_format_cell(value) for value in row.values()] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}".rstrip("0").rstrip(".") if abs(value) >= 0.01 else f"{value:g}"
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value)
