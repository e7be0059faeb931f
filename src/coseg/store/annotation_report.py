"""What the detector has found out about the labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from coseg.io import paths
from coseg.io.files import load_optional_json, save_json


@dataclass(frozen=True)
class AnnotationReport:
    partial_keys: frozenset[str] = frozenset()  # the images whose labels mark only some of their objects
    warnings: tuple[str, ...] = ()


def save_annotation_report(
    output_directory: Path, partial_keys: Iterable[str], warnings: Iterable[str]
) -> None:
    content = {"partial_keys": sorted(partial_keys), "warnings": list(warnings)}
    save_json(output_directory / paths.ANNOTATION_REPORT, content)


def load_annotation_report(output_directory: Path) -> AnnotationReport:
    """Return an empty report if the run wrote none."""
    if not (content := load_optional_json(output_directory / paths.ANNOTATION_REPORT)):
        return AnnotationReport()
    return AnnotationReport(frozenset(content["partial_keys"]), tuple(content["warnings"]))
