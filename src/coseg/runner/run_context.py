"""Validate a run's inputs, and build the context that the Snakefile needs."""

import dataclasses
import os
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coseg.config import PER_CALL_KEYS, Config, resolve_config
from coseg.core.install_paths import PACKAGE_DIRECTORY, PIPELINE_DIRECTORY
from coseg.errors import CosegError
from coseg.features.backbones.specs import SAM, list_feature_networks
from coseg.formats.discovery import format_input_hint
from coseg.formats.results.checksums import find_changed_exports, has_all_outputs
from coseg.formats.results.filenames import CUTOUTS, MASKS, PREVIEWS, YOLO
from coseg.io import paths
from coseg.io.files import compute_stat_signature, hash_json, save_json
from coseg.models.plugins import locate_plugins
from coseg.runner import forkserver, signatures
from coseg.runner.invalidation import RuleDependencies, find_damaged_artifacts
from coseg.runner.invocation import Invocation, RunContext, load_invocation
from coseg.runner.lock import lock_directory
from coseg.runner.rerun_config import configure_run
from coseg.runner.stages import SCRIPT_DIRECTORY
from coseg.store.migrations import migrate_state
from coseg.store.plan import ScanRequest, load_scanned_request
from coseg.store.saved_model import read_model_description
from coseg.store.state import has_complete_results

# Environment variables that the launcher sets for the Snakefile.
START_TIME_VARIABLE = "COSEG_STARTED"  # its presence also means that the launcher holds the lock
START_DIRECTORY_VARIABLE = "COSEG_STARTED_IN"  # the launcher's working directory, which Snakemake leaves
NO_PLUGINS_VARIABLE = "COSEG_NO_SNAKEMAKE_PLUGINS"  # not empty if the user passed no arguments to Snakemake

OVERWRITTEN_PATHS = (
    *(MASKS, CUTOUTS, YOLO, PREVIEWS),
    *(paths.MODEL, paths.WORK, paths.STATE, paths.LOGS, *paths.TABLES),
)


def check_inputs(config: Config) -> None:
    """Raise CosegError for invalid paths or plug-ins in `config`. Reads no image, and writes nothing."""
    if config.photos and not config.photos.is_dir():
        raise CosegError(
            f"the photo folder {config.photos} "
            + (f"is a file{format_input_hint(config.photos)}" if config.photos.exists() else "does not exist")
        )
    for network in (
        *list_feature_networks(config.features["kinds"]),
        *config.list_detection_networks(is_supervised=False),
    ):
        network.check_directory(config.weights)
    output_directory = config.out.resolve()
    for source in filter(None, (config.photos, *config.annotation_sources, config.cache)):
        resolved = source.resolve()
        if resolved == output_directory or any(
            resolved.is_relative_to(output_directory / path) for path in OVERWRITTEN_PATHS
        ):
            raise CosegError(
                f"the run would write over {source}; choose another output folder, or use a copy"
            )
    _find_plugins(config)


@dataclass
class WorkflowRun:
    """A run, from when its Snakefile loads until Snakemake exits."""

    output_directory: Path
    context: RunContext
    request: ScanRequest
    has_damaged_artifacts: bool = False
    resources: ExitStack = field(default_factory=ExitStack)  # keeps the lock and the fork server alive

    @property
    def is_scanned(self) -> bool:
        """Whether the stored plan is still valid."""
        return (
            load_scanned_request(self.output_directory) == self.request
            and not self.has_damaged_artifacts
            and has_all_outputs(self.output_directory)
        )

    def record_invocation(self, rules: Sequence[RuleDependencies]) -> None:
        """Save the `Invocation`, and remove an outdated plan so that the scan runs again."""
        if self.has_damaged_artifacts:
            (self.output_directory / paths.DAMAGE_MARKER).touch()
        if not self.is_scanned:
            (self.output_directory / paths.PLAN).unlink(missing_ok=True)
        (self.output_directory / paths.PROGRESS).unlink(missing_ok=True)
        start_time = float(os.environ.get(START_TIME_VARIABLE) or time.time())
        invocation = Invocation(self.context, self.request, list(rules), start_time)
        save_json(self.output_directory / paths.INVOCATION, invocation.to_json())


def open_run(snakemake_config: Mapping[str, Any], is_main_process: bool, is_dry_run: bool) -> WorkflowRun:
    """Prepare the output directory as the Snakefile loads. A cluster job reads the main process's result."""
    # Snakemake's --config rejects a key of one letter, so `k` has a longer name there.
    overrides = {"k" if key == "foregrounds" else key: value for key, value in snakemake_config.items()}
    if not is_main_process:
        output_override = {key: value for key, value in overrides.items() if key == "out"}
        output_directory = resolve_config(output_override).out
        invocation = load_invocation(output_directory)
        return WorkflowRun(output_directory, invocation.context, invocation.request)

    has_launcher = START_TIME_VARIABLE in os.environ
    if os.environ.get(NO_PLUGINS_VARIABLE):
        # Snakemake would import pandas only to check that no parameter is a data frame.
        sys.modules.setdefault("pandas", None)  # type: ignore[arg-type]
    config = resolve_config(overrides) if has_launcher else configure_run(overrides)
    resources = ExitStack()
    if not has_launcher:
        check_inputs(config)
        if not is_dry_run:
            resources.enter_context(lock_directory(config.out))
            if sys.platform == "linux":
                resources.enter_context(forkserver.spawn_server(config.out))
    if not is_dry_run:
        migrate_state(config.out)
    context = _build_context(config)
    if not context.image_directory.exists() and not is_dry_run:
        from coseg.evaluation.demo import make_demo  # scikit-image is slow to import

        make_demo(config.out / paths.DEMO)
    has_damage_marker = (config.out / paths.DAMAGE_MARKER).exists()
    has_damaged_artifacts = has_damage_marker or _has_truncated_artifacts(config.out)
    return WorkflowRun(config.out, context, _build_request(context), has_damaged_artifacts, resources)


def is_current_except_corrections(config: Config) -> bool:
    """Return whether the artifacts for `config` are intact and current, apart from newer corrections."""
    scanned_request = load_scanned_request(config.out)
    request = _build_request(_build_context(config))
    return (
        scanned_request is not None
        and scanned_request
        == dataclasses.replace(request, corrections_signature=scanned_request.corrections_signature)
        and has_complete_results(config.out)
        and (config.out / paths.SUMMARY).exists()
        and not _has_truncated_artifacts(config.out)
    )


def _has_truncated_artifacts(output_directory: Path) -> bool:
    return any(find_damaged_artifacts(output_directory, verify_checksums=False))


def _build_context(config: Config) -> RunContext:
    networks, weights = list_feature_networks(config.features["kinds"]), config.weights
    model = read_model_description(config.model) if config.model else None
    return RunContext(
        config=config.model_copy(update={"photos": config.photos or config.out / paths.DEMO / "photos"}),
        code_signature=signatures.compute_code_signature(),
        extraction_signature=signatures.compute_extraction_signature(),
        feature_networks=[network.name for network in networks],
        feature_weights_signatures=(
            [compute_stat_signature(weights / network.file_name) for network in networks] if weights else None
        ),
        sam_weights_signature=compute_stat_signature(weights / SAM.file_name) if weights else None,
        plugins=_find_plugins(config),
        model_sha256=model.sha256 if model else None,
        model_detects_instances=model.has_fitted_detector if model else None,
        model_classes=model.class_mapping if model else None,
    )


def _build_request(context: RunContext) -> ScanRequest:
    config, image_directory = context.config, context.image_directory
    excluded = [config.out, *filter(None, [config.cache])]
    settings = {key: value for key, value in context.to_json().items() if key not in PER_CALL_KEYS}
    return ScanRequest(
        settings_signature=hash_json(settings),
        images_signature=(
            signatures.compute_directory_signature(image_directory, excluded)
            if image_directory.exists()
            else None
        ),
        label_signatures=[
            signatures.compute_labels_signature(source, excluded)
            for source in (*config.annotation_sources, *config.edits)
        ],
        exports_signature=hash_json(find_changed_exports(config.out)),
        corrections_signature=signatures.compute_corrections_signature(config.out),
    )


def _find_plugins(config: Config) -> list[dict[str, str]]:
    start_directory = os.environ.get(START_DIRECTORY_VARIABLE) or str(Path.cwd())
    return locate_plugins(config.auction["models"], start_directory)


def build_shell_prefix(output_directory: Path, uses_conda: bool, is_main_process: bool) -> str:
    """Return shell code that sets the jobs' environment and defines `stage NAME LOG ARGUMENTS...`."""
    python = f"{shlex.quote(sys.executable)} -P"
    if uses_conda:
        # The environment's Python gets this package alone, not the libraries installed beside it.
        link = output_directory / ".snakemake/package/coseg"
        if link.resolve() != PACKAGE_DIRECTORY:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(PACKAGE_DIRECTORY)
        python = "env PYTHONPATH=.snakemake/package python -P"
    elif is_main_process and (address := os.environ.get(forkserver.ADDRESS_VARIABLE)):
        python += " -S " + shlex.join([str(PIPELINE_DIRECTORY / "workflow/forked.py"), address])
    environment = forkserver.build_job_environment(output_directory)
    assignments = shlex.join(f"{name}={value}" for name, value in environment.items())
    body = f'exec {python} {shlex.quote(str(SCRIPT_DIRECTORY))}/"$1".py "${{@:2}}" >"$2" 2>&1'
    return f"set -euo pipefail; export {assignments}; stage() {{ {body}; }};"
