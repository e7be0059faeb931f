"""The scan stage: ingest the inputs, form the shards, and remove the artifacts that are now outdated."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path

from coseg.core.structures import POINT_INSTANCE_SIZE, ImageRecord
from coseg.features.backbones.specs import SAM
from coseg.formats.results.checksums import has_all_outputs
from coseg.groups.grouping import check_groups
from coseg.ingest.correction_import import CorrectionImport
from coseg.ingest.image_scan import add_output_stems, scan_images
from coseg.ingest.label_import import import_labels
from coseg.io import files, paths
from coseg.objects.inputs import select_patch_count
from coseg.runner.invalidation import find_damaged_artifacts, remove_outdated_artifacts
from coseg.runner.invocation import Invocation, load_invocation
from coseg.runner.job import Job
from coseg.runner.rerun_config import load_settings, save_settings
from coseg.runner.signatures import compute_corrections_signature
from coseg.store.applied_model import copy_model
from coseg.store.manifest import save_manifest
from coseg.store.plan import Plan
from coseg.store.provenance import load_previous_run
from coseg.store.shards import index_images_by_key, save_shard, serialise_image_record, split_into_shards
from coseg.store.state import begin_update, end_update


def scan_inputs(job: Job) -> None:
    """Write the plan in the working directory. No result or correction changes until the inputs are valid."""
    output_directory = Path.cwd()
    invocation, previous_run = load_invocation(output_directory), load_previous_run(output_directory)
    context, config = invocation.context, invocation.context.config
    warnings: list[str] = []
    images = scan_images(output_directory, config, previous_run, job.report_progress, warnings)
    labels, images, size_statistics = import_labels(output_directory, config, images, warnings)
    images = add_output_stems(images)
    images_by_key = index_images_by_key(images)
    groups = {image.group for image in images_by_key.values()}
    check_groups(groups, len(images_by_key), config.groups, config.outlines["per_group"])
    previous_model = load_settings(output_directory).get("model")
    correction_import = CorrectionImport(
        output_directory, config, previous_run, previous_model, images_by_key, labels
    )

    # The inputs are valid. From here on, any command completes this run if it is interrupted.
    if config.model:
        copy_model(output_directory, config.model)
    save_settings(output_directory, context.persistent_settings)
    if previous_run:
        files.save_json(paths.PREVIOUS_PROVENANCE, previous_run, durable=True)
    begin_update(output_directory, [])
    correction_import.resolve_precedence()
    changes = begin_update(output_directory, correction_import.changes)
    corrections = correction_import.save_stage_inputs(size_statistics)
    warnings += correction_import.warnings

    default_size = POINT_INSTANCE_SIZE if labels.has_point_examples else None
    instance_size = (
        (size_statistics.compute_typical_size() or default_size) if config.detects_instances else None
    )
    if instance_size and config.lacks_sam_weights:
        warnings.append(f"Ran at --detail fast, since {config.weights} has no {SAM.file_name}.")
    is_supervised = bool(instance_size or context.model_detects_instances)
    shards = _save_shards(images_by_key, config.shard_size)
    save_manifest(Path(paths.MANIFEST), images)
    plan = Plan(
        # The import may itself have changed the corrections, which must not trigger another scan.
        request=dataclasses.replace(
            invocation.request, corrections_signature=compute_corrections_signature(output_directory)
        ),
        start_time=invocation.start_time,
        seed=config.seed,
        warnings=warnings,
        changes=changes,
        image_count=len(images_by_key),
        images_sha256=files.hash_json([list(map(serialise_image_record, images)), list(shards)]),
        first_key_by_shard={shard: keys[0] for shard, keys in shards.items()},
        class_names=labels.class_names,
        labels_sha256=files.hash_json([labels.class_names, files.hash_file(paths.LABELS)]),
        label_files_sha256=labels.files_sha256,
        corrections_sha256=corrections.training_sha256,
        correction_checksums=corrections.file_checksums,
        corrected_class_ids=corrections.class_ids,
        class_edits=corrections.class_edits,
        instance_size=instance_size,
        index_patch_count=select_patch_count(instance_size) if instance_size else None,
        detection_networks=[network.name for network in config.list_detection_networks(is_supervised)],
    )
    _invalidate_artifacts(output_directory, invocation, plan, shards)
    files.save_json(paths.PLAN, plan.to_json())


def _save_shards(images_by_key: Mapping[str, ImageRecord], shard_size: int) -> dict[str, list[str]]:
    shards = split_into_shards(images_by_key, shard_size)
    for shard, keys in shards.items():
        save_shard(paths.SHARD.format(shard=shard), {key: images_by_key[key] for key in keys})
    return shards


def _invalidate_artifacts(
    output_directory: Path, invocation: Invocation, plan: Plan, shards: Collection[str]
) -> None:
    # A published file that was deleted is written again, from the first stage that publishes.
    missing_outputs = [] if has_all_outputs(output_directory) else [paths.MODEL_RECORD]
    if Path(paths.DAMAGE_MARKER).exists():
        for file in list(find_damaged_artifacts(output_directory, verify_checksums=True)):
            file.unlink()
        missing_outputs = list(invocation.rules[0].output_patterns)
    settings = plan.to_json() | invocation.context.to_json()
    remove_outdated_artifacts(invocation.rules, settings, shards, missing_outputs)
    if Path(paths.SUMMARY).exists():  # nothing is outdated
        end_update(output_directory)
    files.remove_path(Path(paths.REVIEW_TRAINING_CACHE))
    Path(paths.DAMAGE_MARKER).unlink(missing_ok=True)
