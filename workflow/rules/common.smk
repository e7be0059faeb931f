import json
import sys
from functools import cache

from coseg.core.install_paths import PIPELINE_DIRECTORY
from coseg.io import paths
from coseg.runner.invalidation import RuleDependencies
from coseg.runner.invalidation import select_settings
from coseg.runner.run_context import build_shell_prefix
from coseg.runner.run_context import open_run
from coseg.runner.stages import check_rule_names
from coseg.store.plan import Plan
from coseg.store.plan import load_plan
from snakemake.settings.types import DeploymentMethod

IS_DRY_RUN = workflow.output_settings.dryrun
USES_CONDA = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
workflow_run = open_run(config, workflow.is_main_process, IS_DRY_RUN)
context = workflow_run.context
# `stage NAME` runs workflow/scripts/NAME.py. As a prefix, a change of Python's path reruns nothing.
shell.prefix(
    build_shell_prefix(workflow_run.output_directory, USES_CONDA and not IS_DRY_RUN, workflow.is_main_process)
    .replace("{", "{{")
    .replace("}", "}}")
)

# A real run removes an outdated plan. A dry run removes nothing, and requests a file that does not exist.
PLAN = f"{paths.PLAN}.next" if IS_DRY_RUN and not workflow_run.is_scanned else paths.PLAN
CONTEXT_SETTINGS = context.to_json()
CONDA_ENVIRONMENT = str(PIPELINE_DIRECTORY / "envs/coseg.yaml")
MAX_THREADS = 4
MAX_FULL_SIZE_THREADS = 2  # each holds an image at full size in memory
AUCTION_ROUNDS = 0 if context.config.model else context.config.auction["rounds"]
REFINEMENT_ROUNDS = 0 if context.config.model else context.config.outlines["rounds"]
# The rounds form a chain of jobs, which Snakemake resolves recursively.
sys.setrecursionlimit(sys.getrecursionlimit() + 20 * (AUCTION_ROUNDS + REFINEMENT_ROUNDS))


wildcard_constraints:
    shard="[0-9a-f]+",
    round="[0-9]+",


# Settings and the plan


def declare_settings(names, is_independent=False):
    """Return a params function that encodes the settings `names` as JSON. See `RuleDependencies`.

    `names` are dotted keys of `RunContext.to_json`, which includes the config, or of `Plan.to_json`.
    """

    def encode_settings(wildcards):
        return json.dumps(select_settings(names.split(), get_plan().to_json() | CONTEXT_SETTINGS))

    encode_settings.setting_names, encode_settings.is_independent = names.split(), is_independent
    return encode_settings


def register_rules(all_rules):
    """Check `all_rules` against the table of stages, and record what each reads and writes for the scan."""
    check_rule_names(stage_rule.name for stage_rule in all_rules if stage_rule.name != "all")
    dependencies = [
        RuleDependencies(
            stage_rule.name,
            settings.setting_names,
            settings.is_independent,
            [str(path) for path in stage_rule.output if path.startswith(paths.WORK)],
        )
        for stage_rule in all_rules
        if (settings := stage_rule.params.get("settings"))
    ]
    if workflow.is_main_process and not IS_DRY_RUN:
        workflow_run.record_invocation(dependencies)


def get_plan():
    """Return the scan's plan. Before the scan it is a placeholder, which no job receives."""
    path = workflow_run.output_directory / PLAN
    return load_cached_plan(path.stat().st_mtime_ns) if path.exists() else Plan()


@cache
def load_cached_plan(modification_time):
    return load_plan(workflow_run.output_directory)


def wait_for_scan():
    """Defer the calling input function until the scan has run, and return the checkpoint's job."""
    return checkpoints.scan_inputs.get()


# Resources


def get_shard_threads(wildcards):
    """Divide the cores among the shards, which run in parallel."""
    cores_per_shard = (workflow.resource_settings.cores or 1) // max(1, len(get_plan().first_key_by_shard))
    return min(max(1, cores_per_shard), MAX_THREADS)


def get_full_size_threads(wildcards):
    return min(MAX_FULL_SIZE_THREADS, get_shard_threads(wildcards))


def get_inference_threads(wildcards):
    return get_full_size_threads(wildcards) if get_plan().detection_networks else get_shard_threads(wildcards)


def scale_resource(base, per_image=0.0, whole_set=False):
    """Return a resource function: `base` plus `per_image` for each image of a shard or of the whole set."""

    def estimate_resource(wildcards, attempt):
        image_count = get_plan().image_count if whole_set else context.config.shard_size
        return int(attempt * (base + per_image * image_count))

    return estimate_resource


# Inputs


def get_plan_file(wildcards):
    """The scan removes outdated artifacts itself, so the plan's modification time is ignored."""
    return ancient(wait_for_scan().output.plan)


def expand_shards(*patterns):
    """Return an input function for the files of `patterns` in all shards."""

    def list_shard_files(wildcards):
        wait_for_scan()
        shards = get_plan().first_key_by_shard
        return sorted({pattern.format(shard=shard) for pattern in patterns for shard in shards})

    return list_shard_files


def list_feature_networks(wildcards):
    return [ancient(paths.NETWORK.format(network=name)) for name in context.feature_networks]


def list_detection_networks(wildcards):
    wait_for_scan()
    return [ancient(paths.NETWORK.format(network=name)) for name in get_plan().detection_networks]


def list_detector_heads(wildcards):
    wait_for_scan()
    return [paths.LOCALISER, paths.CLASSIFIER] if get_plan().instance_size else []


def get_instances_pattern(wildcards):
    """Return the path of the final instances with a `{shard}` wildcard, or "" if the run detects none."""
    if not get_plan().detection_networks:
        return ""
    if context.config.model:
        return paths.PREDICTIONS
    return paths.CLASSIFIED_INSTANCES if get_plan().instance_size else paths.SPLIT_INSTANCES


def get_shard_instances(wildcards):
    wait_for_scan()
    return get_instances_pattern(wildcards).format(shard=wildcards.shard) or []


def list_previous_assignments(wildcards):
    previous_round = int(wildcards.round) - 1
    return (
        expand_shards(paths.format_round(paths.ASSIGNMENTS, previous_round))(wildcards)
        if previous_round
        else []
    )


def get_refinement_round(wildcards):
    """A rule without a `round` wildcard comes after the last round."""
    return int(wildcards.get("round", REFINEMENT_ROUNDS + 1))


def get_estimates_pattern(wildcards):
    """Return the path of the mask estimates that a rule starts from."""
    if context.config.model:
        return paths.PREDICTIONS
    return paths.get_estimates_path(AUCTION_ROUNDS, get_refinement_round(wildcards) - 1)


def list_all_estimates(wildcards):
    return expand_shards(get_estimates_pattern(wildcards))(wildcards)


def get_shard_estimates(wildcards):
    return get_estimates_pattern(wildcards).format(shard=wildcards.shard) or []


def get_neighbours_directory(wildcards):
    has_neighbours = get_refinement_round(wildcards) > 1 and context.config.outlines["neighbours"]
    return paths.NEIGHBOURS.format(round=wildcards.round) if has_neighbours else []
