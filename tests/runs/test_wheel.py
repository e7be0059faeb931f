"""The built package contains everything that a run needs."""

import sys
import zipfile

from runs.commands import QUICK_OPTIONS, REPOSITORY_ROOT, read_files, read_mask_files, run_coseg, run_process


def test_wheel_from_sdist_runs_outside_checkout(demo_directory, baseline_run, tmp_path):
    run_process(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, REPOSITORY_ROOT)
    site_directory = tmp_path / "site packages"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory)
    assert read_files(site_directory / "coseg/pipeline/workflow/profiles") == read_files(
        REPOSITORY_ROOT / "workflow/profiles"
    )
    run_coseg(
        "run",
        demo_directory / "photos",
        "-o",
        "out",
        *QUICK_OPTIONS,
        cwd=tmp_path,
        env={"PYTHONPATH": str(site_directory)},
    )
    assert (
        str(site_directory / "coseg/pipeline/Snakefile") in (tmp_path / "out/logs/snakemake.log").read_text()
    )
    assert read_mask_files(tmp_path / "out") == read_mask_files(baseline_run)
