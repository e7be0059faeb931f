"""The runner's records survive serialisation, and provide every setting that a rule declares."""

import json
import re
import subprocess
import sys
from dataclasses import fields

import pytest

from coseg.config import resolve_config
from coseg.core.classes import ClassEdits, ClassMapping
from coseg.core.install_paths import PIPELINE_DIRECTORY
from coseg.io import paths
from coseg.io.files import save_json
from coseg.runner.invalidation import RuleDependencies, select_settings
from coseg.runner.invocation import Invocation, RunContext
from coseg.store.plan import InputDirectories, Plan, ScanRequest, load_input_directories, load_scanned_request

REQUEST = ScanRequest("settings", "images", ["labels"], "exports", "corrections")


def make_context(**overrides):
    config = resolve_config({"photos": "images", "labels": "masks", **overrides})
    mapping = ClassMapping([2], {2: "cat"}, {"cat": 2}, {2: "fingerprint"})
    return RunContext(config, "code", "extraction", ["dino"], ["weights"], "sam", [], "model", True, mapping)


def copy_through_json(record):
    return type(record).from_json(json.loads(json.dumps(record.to_json())))


@pytest.mark.parametrize("preset", ["default", "mfc", "multigroup"])
def test_invocation_round_trip_is_exact(preset):
    rules = [RuleDependencies("stage", ["seed"], True, ["work/output.npz"])]
    invocation = Invocation(make_context(preset=preset), REQUEST, rules, 1.5)
    assert copy_through_json(invocation) == invocation
    # The Snakefile hashes the original, and the scan the copy.
    assert json.dumps(copy_through_json(invocation).to_json()) == json.dumps(invocation.to_json())


def test_plan_round_trip_is_exact():
    plan = Plan(
        REQUEST,
        1.5,
        7,
        ["warning"],
        ["change"],
        3,
        "images",
        {"shard": "key"},
        ["cat"],
        "labels",
        "files",
        "corrections",
        {"a.json": "checksum"},
        [2],
        ClassEdits({2: "cat"}),
        0.25,
        ["sam"],
    )
    assert copy_through_json(plan) == plan


def test_to_json_has_a_key_for_every_field():
    context = make_context()
    rule = RuleDependencies("stage", ["seed"], True, [])
    for record in (REQUEST, Plan(), rule, context, Invocation(context, REQUEST, [rule], 1.5)):
        field_names = {field.name for field in fields(record)} - {"config"}  # whose keys are inlined
        assert field_names <= record.to_json().keys()


@pytest.mark.parametrize("has_cache", [False, True])
def test_load_input_directories_reads_saved_invocation(tmp_path, has_cache):
    image_directory, cache_directory = tmp_path / "images", tmp_path / "cache" if has_cache else None
    invocation = Invocation(make_context(photos=image_directory, cache=cache_directory), REQUEST, [], 1.5)
    save_json(tmp_path / paths.INVOCATION, invocation.to_json())
    assert load_input_directories(tmp_path) == InputDirectories(image_directory, cache_directory)


def test_job_modules_import_neither_pydantic_nor_yaml():
    code = "import sys, coseg.runner.detection_io, coseg.runner.feature_cache; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydantic", "yaml"}.intersection(modules)


def test_load_scanned_request_plan_of_other_version_gives_none(tmp_path):
    save_json(tmp_path / paths.PLAN, {"request": {"settings": "old"}})
    assert load_scanned_request(tmp_path) is None


def test_select_settings_finds_every_declared_name():
    source = "".join(path.read_text() for path in (PIPELINE_DIRECTORY / "workflow/rules").glob("*.smk"))
    literals = re.findall(r'declare_settings\(((?:\s*"[^"]+")+)', source)
    names = " ".join(literals).replace('"', "").split()
    assert select_settings(names, Plan().to_json() | make_context().to_json()).keys() == set(names) > {"seed"}
