"""`remove_outdated_artifacts` removes the logs of rules that no longer exist."""

from pathlib import Path

import pytest

from coseg.io import paths
from coseg.io.files import load_json, write_bytes
from coseg.runner.invalidation import RuleDependencies, remove_outdated_artifacts

SETTINGS = {"seed": 0}
SHARD = "0123456789abcdef"


def make_rule(name):
    return RuleDependencies(name, ["seed"], False, [f"work/{name}.npz"])


def list_log_files():
    return {file.relative_to(paths.LOGS).as_posix() for file in Path(paths.LOGS).rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "removed_logs",
    [["fit.log", "fit.json"], [f"fit/{SHARD}.log", f"fit/{SHARD}.json"]],
    ids=["single", "sharded"],
)
def test_remove_outdated_artifacts_deletes_logs_of_removed_rule(tmp_path, monkeypatch, removed_logs):
    monkeypatch.chdir(tmp_path)
    current_rule = make_rule("fit_models")  # its name starts with that of the removed rule
    remove_outdated_artifacts([current_rule, make_rule("fit")], SETTINGS, [SHARD], [])
    current_logs = {"fit_models/1.log", "fit_models/1.json", "snakemake.log"}
    for name in (*current_logs, *removed_logs):
        write_bytes(Path(paths.LOGS, name), b"")
    write_bytes(Path("work/fit_models.npz"), b"")

    remove_outdated_artifacts([current_rule], SETTINGS, [SHARD], [])

    assert list_log_files() == current_logs
    assert Path("work/fit_models.npz").exists()
    assert load_json(paths.STAGE_HASHES).keys() == {"fit_models"}
