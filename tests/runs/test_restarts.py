"""A run resumes after any of its jobs."""

from collections import Counter

import pytest
from runs.commands import (
    COSEG_COMMAND,
    list_finished_jobs,
    mark_slow,
    read_mask_files,
    run_coseg,
    run_until_logged,
)

from coseg import load

TINY_OPTIONS = ["--set", "features.patches=100", "--set", "superpixels.count=60", "--cores", "1"]
TINY_OPTIONS += ["--set", "working_side=128"]


@pytest.mark.parametrize("preset", [mark_slow("default"), "mfc", mark_slow("multigroup")])
def test_run_killed_after_every_job_matches_baseline(baseline_demo_project, tmp_path, preset):
    arguments = ["run", str(baseline_demo_project.image_directory), "--preset", preset, *TINY_OPTIONS]
    arguments += ["--set", "auction.rounds=3" if preset == "mfc" else "outlines.rounds=2"]
    if preset == "default":  # with labels, the DAG contains every stage
        (tmp_path / "boxes.csv").write_text("file,x1,y1,x2,y2\ncat1.jpg,50,10,190,130")
        arguments += ["--labels", str(tmp_path / "boxes.csv"), "--detail", "fast"]
    run_coseg(*arguments, "-o", tmp_path / "baseline")
    output_directory, finished_jobs = tmp_path / "killed", []
    command = [*COSEG_COMMAND, *arguments, "-o", str(output_directory)]
    log_file = output_directory / "logs/snakemake.log"
    if preset != "default":  # the first jobs are the same in all presets
        assert not run_until_logged(command, log_file, r"Finished jobid: \d+ \(Rule: segment_prompts\)")
        finished_jobs += list_finished_jobs(output_directory)
    while not run_until_logged(command, log_file, "Finished jobid"):
        finished_jobs.append(list_finished_jobs(output_directory)[0])
        assert len(finished_jobs) < 40, finished_jobs
    expected_jobs = [job for job in list_finished_jobs(tmp_path / "baseline") if job != "all"]
    assert Counter(finished_jobs) >= Counter(expected_jobs)
    assert read_mask_files(output_directory) == read_mask_files(tmp_path / "baseline")


@pytest.mark.slow
def test_auction_rounds_after_convergence_change_nothing(baseline_demo_project, tmp_path):
    arguments = ["run", baseline_demo_project.image_directory, *TINY_OPTIONS, "--set", "outlines.rounds=0"]
    run_coseg(*arguments, "-o", tmp_path / "long", "--set", "auction.rounds=8")
    best_round = load(tmp_path / "long").provenance["best_round"]
    assert best_round < 7
    run_coseg(*arguments, "-o", tmp_path / "short", "--set", f"auction.rounds={best_round}")
    assert read_mask_files(tmp_path / "long") == read_mask_files(tmp_path / "short")
