"""Random sequences of commands, some interrupted, lose no statement and change no id's meaning."""

import os

import pytest
from runs.commands import mark_slow
from runs.project_model import Project

# Relative sampling probabilities.
ACTION_WEIGHTS = {
    Project.play_label: 4,
    Project.play_edit_export: 4,
    Project.play_review: 4,
    Project.play_edit_classes: 3,
    Project.play_run: 1,
    Project.play_change_setting: 1,
    Project.play_interrupt_run: 2,
    Project.play_export_dataset: 2,
    Project.play_add_image: 1,
    Project.play_rename_image: 2,
    Project.play_change_metadata: 2,
    Project.play_delete_work: 1,
    Project.play_move_project: 1,
    Project.play_copy_project: 1,
}
# For a longer search, as in COSEG_TEST_SEEDS="$(seq 10 40)".
EXTRA_SEEDS = [(int(seed), 40) for seed in os.environ.get("COSEG_TEST_SEEDS", "").split()]


@pytest.mark.parametrize(("seed", "step_count"), EXTRA_SEEDS or [(0, 14), mark_slow(1, 30)])
def test_commands_random_sequence_keeps_statements_and_ids(tmp_path, seed, step_count):
    project = Project(tmp_path / "project", seed)
    for action in project.random.choices(list(ACTION_WEIGHTS), list(ACTION_WEIGHTS.values()), k=step_count):
        print(action.__name__)  # pytest shows the sequence of a failed test
        action(project)
    project.play_run()
