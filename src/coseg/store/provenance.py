"""Read the provenance of a finished run, and measure the library versions and costs that it records."""

from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from coseg.io import paths
from coseg.io.files import load_optional_json
from coseg.store.state import locate_state_file, relocate_paths

# The distributions that decode an image and extract its features. OpenCV has several.
EXTRACTION_LIBRARIES = (
    *("numpy", "scikit-image", "onnxruntime", "pillow", "pillow-heif", "opencv-python-headless"),
    *("opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"),
)
LIBRARIES = (
    *EXTRACTION_LIBRARIES,
    *("snakemake", "scipy", "scikit-learn", "PyMaxflow", "numba", "pyarrow", "pycocotools"),
)


def get_library_versions(names: Iterable[str]) -> dict[str, str]:
    """Return the version of each distribution in `names` that is installed."""
    distributions = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: distribution.version for name, distribution in distributions.items() if distribution}


def load_previous_run(output_directory: Path, *, relocate: bool = True) -> dict[str, Any] | None:
    """Return the provenance of the last finished run, or None.

    With `relocate`, the paths in its config follow a move of `output_directory`.
    """
    provenance = load_optional_json(output_directory / paths.PROVENANCE) or load_optional_json(
        locate_state_file(output_directory, paths.PREVIOUS_PROVENANCE)
    )
    if provenance and relocate:
        image_checksums = provenance.get("inputs", {})
        provenance["config"] = relocate_paths(provenance["config"], output_directory, image_checksums)
    return provenance


def summarise_stage_costs(output_directory: Path, excluded_stage: str) -> list[dict[str, Any]]:
    """Return each stage's job count, total seconds and peak memory, including jobs reused from other runs."""
    timings = filter(None, map(load_optional_json, (output_directory / paths.LOGS).rglob("*.json")))
    timings_by_stage: dict[str, list[dict[str, Any]]] = {}
    for timing in sorted(timings, key=lambda timing: timing["started"]):
        timings_by_stage.setdefault(timing["stage"], []).append(timing)
    return [
        {
            "stage": stage,
            "jobs": len(stage_timings),
            "seconds": round(sum(timing["seconds"] for timing in stage_timings), 2),
            "peak_mib": round(max(timing["peak_mib"] for timing in stage_timings)),
        }
        for stage, stage_timings in timings_by_stage.items()
        if stage != excluded_stage
    ]
