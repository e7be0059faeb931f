"""The rules, the scripts and the progress bars agree with the table of stages."""

import ast
import re

import pytest

from coseg.core.install_paths import PIPELINE_DIRECTORY
from coseg.io import paths
from coseg.runner.job import ProgressEvent
from coseg.runner.progress import ProgressReader
from coseg.runner.stages import FEATURE_STAGE, SCRIPT_DIRECTORY, STAGES, UnknownStageError, check_rule_names

RULE_SOURCE = "".join(path.read_text() for path in (PIPELINE_DIRECTORY / "workflow/rules").glob("*.smk"))


def write_progress(output_directory, *lines):
    (output_directory / paths.PROGRESS).parent.mkdir()
    (output_directory / paths.PROGRESS).write_text("".join(lines))


def test_stages_match_scripts():
    assert {stage.script for stage in STAGES} == set(SCRIPT_DIRECTORY.glob("*.py"))


def test_stages_match_rule_commands_and_logs():
    rules = re.findall(r'^(?:rule|checkpoint) (\w+):.*?"logs/(\w+).*?"stage (\w+) ', RULE_SOURCE, re.M | re.S)
    assert sorted(rules) == sorted((stage.name,) * 3 for stage in STAGES)


def test_rule_docstrings_match_script_docstrings():
    docstrings = dict(re.findall(r'^(?:rule|checkpoint) (\w+):\s+"""(.*)"""', RULE_SOURCE, re.M))
    expected = {stage.name: ast.get_docstring(ast.parse(stage.script.read_bytes())) for stage in STAGES}
    assert docstrings == expected


def test_check_rule_names_renamed_rule_raises():
    names = [stage.name for stage in STAGES]
    check_rule_names(names)
    with pytest.raises(UnknownStageError, match="renamed"):
        check_rule_names([*names[:-1], "renamed"])


def test_progress_reader_unknown_stage_raises(tmp_path):
    write_progress(tmp_path, ProgressEvent("renamed", 0, 1, 5).format_line())
    with pytest.raises(UnknownStageError, match="renamed"):
        ProgressReader(tmp_path).read_progress()


def test_progress_reader_skips_corrupt_lines_and_stages_without_bar(tmp_path):
    line = ProgressEvent(FEATURE_STAGE.name, 0, 1, 5).format_line()
    unlabelled = next(stage for stage in STAGES if not stage.progress_label)
    write_progress(
        tmp_path, line, line[3:], "\n", ProgressEvent(unlabelled.name, 0, 1, 5).format_line(), line
    )
    assert ProgressReader(tmp_path).read_progress() == {"Features": (2, 5)}
