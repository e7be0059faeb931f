"""The last stage: write the tables, provenance and report, and list what changed since the last run."""

import platform
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from coseg import __version__
from coseg.config import flatten_settings
from coseg.core.classes import format_id_keys
from coseg.core.structures import ImageRecord, list_names_by_id
from coseg.core.text import format_count, format_truncated_list
from coseg.features.backbones.specs import DINO
from coseg.formats.labels.parsing import read_json_object
from coseg.formats.results.aggregation import aggregate_results
from coseg.formats.results.export import ExportTarget
from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.io import files, paths
from coseg.method.instance_filter import resolve_min_score
from coseg.report.page import write_report
from coseg.runner.invocation import Invocation, load_invocation
from coseg.runner.job import Job
from coseg.runner.messages import RunSummary
from coseg.runner.stages import REPORT_STAGE
from coseg.store.artifacts import ArtifactStore
from coseg.store.class_registry import load_registry
from coseg.store.manifest import save_manifest
from coseg.store.provenance import LIBRARIES, get_library_versions, load_previous_run, summarise_stage_costs
from coseg.store.state import end_update

UNREPORTED_SETTINGS = ("out", "cache", "shard_size", "export", "model")  # a change to these gets no message


def publish_report(job: Job) -> None:
    """Finish the run in the working directory."""
    output_directory, store = Path.cwd(), ArtifactStore()
    image_directory, class_names = Path(job.settings["photos"]), store.class_mapping.names
    images, previous_run = store.list_image_records(), load_previous_run(output_directory)
    saved_model = files.load_json(paths.MODEL_RECORD)
    export_records = [Path(paths.EXPORT_RECORD.format(shard=shard)) for shard in store.shards]
    export_target = ExportTarget(output_directory, image_directory, class_names, job.settings["export"])
    export_summary = aggregate_results(export_target, images, export_records, saved_model["files"])
    save_manifest(Path(paths.PUBLISHED_MANIFEST), images)

    invocation = load_invocation(output_directory)
    provenance = _build_provenance(job, store, invocation, images, saved_model["weights"])
    changes = list(_describe_changes(previous_run, provenance, images)) if previous_run else []
    if (output_directory / paths.SCORES).exists():
        changes.append("Removed scores.json, which was about the earlier masks.")
    write_report(output_directory, image_directory, class_names, images, export_records, provenance)
    files.save_json(paths.PROVENANCE, provenance, durable=True)
    end_update(output_directory)
    summary = RunSummary(
        status_counts=export_summary.status_counts,
        class_counts=export_summary.class_counts,
        class_ids=list(class_names),
        edited_exports=export_summary.edited_exports,
        moved_files=export_summary.moved_files,
        changes=changes,
        start_time=invocation.start_time,
    )
    files.save_json(paths.SUMMARY, summary.to_json())
    Path(paths.PREVIOUS_PROVENANCE).unlink(missing_ok=True)


def _build_provenance(
    job: Job,
    store: ArtifactStore,
    invocation: Invocation,
    images: Sequence[ImageRecord],
    weight_checksums: Mapping[str, str],
) -> dict[str, Any]:
    """Return the content of provenance.json."""
    output_directory, plan, mapping = Path.cwd(), store.plan, store.class_mapping
    convergence = store.read_convergence(0 if job.settings["model"] else job.settings["auction.rounds"])
    resolver, annotated_keys = AnnotationResolver(store), {*store.label_entries, *store.correction_entries}
    return {
        "coseg": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "config": invocation.context.persistent_settings,
        "versions": {"python": platform.python_version(), **get_library_versions(LIBRARIES)},
        "code_sha256": invocation.context.code_signature,
        "weights_sha256": weight_checksums.get(DINO.name),
        "networks": weight_checksums,
        "classes": list_names_by_id(mapping.names),
        "names": format_id_keys(mapping.names),
        "fingerprints": format_id_keys(mapping.fingerprints),
        "label_ids": mapping.ids_by_label_name,
        "model_classes": job.settings["model_classes"],
        "min_score": resolve_min_score(job.settings["min_score"], job.has_fitted_detector),
        "objective": convergence.objectives,
        "best_round": convergence.best_round,
        "labels_sha256": plan.labels_sha256 if store.label_entries else None,
        "label_files_sha256": job.settings["label_files_sha256"],
        "labelled": sorted(map(store.get_image_path, filter(resolver.is_labelled, annotated_keys))),
        "examples": sorted(map(store.get_image_path, filter(resolver.is_example, annotated_keys))),
        "corrected": sorted(map(store.get_image_path, store.correction_entries)),
        "drafts": sorted(
            store.get_image_path(key) for key, entry in store.correction_entries.items() if "draft" in entry
        ),
        "corrections": {
            "classes": plan.class_edits.to_json(),
            "photos": list(map(_read_correction_content, plan.correction_checksums)),
        },
        "register": [record.to_json() for record in load_registry(output_directory)],
        # This stage is still running, so any timing of it is from an earlier run.
        "stages": summarise_stage_costs(output_directory, excluded_stage=REPORT_STAGE.name),
        "seconds": round(time.time() - invocation.start_time, 2),
        "inputs": {image.path: image.digest for image in images if image.digest},
    }


def _read_correction_content(path: str) -> dict[str, Any]:
    """Return the correction in `path`, without its schema version, its time and its source files."""
    return {
        key: value
        for key, value in read_json_object(Path(path)).items()
        if key not in ("schema", "sources", "time")
    }


def _describe_changes(
    previous: Mapping[str, Any], current: Mapping[str, Any], images: Sequence[ImageRecord]
) -> Iterator[str]:
    """Yield a message for each kind of difference between the `previous` and the `current` provenance."""
    checksums = {image.digest for image in images if not image.problem}
    removed = {
        path: checksum for path, checksum in previous["inputs"].items() if path not in current["inputs"]
    }
    if renamed := [path for path, checksum in removed.items() if checksum in checksums]:
        yield (
            f"Removed the results under the old names of {format_count(len(renamed), 'photo')}: "
            f"{format_truncated_list(renamed)}."
        )
    if deleted := [path for path, checksum in removed.items() if checksum not in checksums]:
        yield (
            f"Removed the results of {format_count(len(deleted), 'photo')} no longer there: "
            f"{format_truncated_list(deleted)}."
        )
    previous_names = previous.get("names") or dict(enumerate(previous["classes"], 1))
    for class_id, name in previous_names.items():
        if str(class_id) not in current["names"]:
            yield f"Removed class {class_id}, {name}, from the results; its id stays reserved."
    for export_format in sorted(set(previous["config"]["export"]) - set(current["config"]["export"])):
        yield f"Removed the {export_format} export."
    previous_settings = flatten_settings(previous["config"])
    if changed_settings := [
        f"{key} (was {_format_setting(previous_settings[key])})"
        for key, value in flatten_settings(current["config"]).items()
        if key not in UNREPORTED_SETTINGS and previous_settings.get(key, value) != value
    ]:
        yield f"Settings that differ from the last run: {format_truncated_list(changed_settings)}."


def _format_setting(value: object) -> str:
    return "none" if value is None else "another list" if isinstance(value, list) else str(value)
