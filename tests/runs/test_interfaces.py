"""The command, plain Snakemake and the Python API run the same DAG."""

import json
import subprocess
import sys
import time

import psutil
import pytest
from runs.commands import (
    QUICK_OPTIONS,
    QUICK_SETTINGS,
    REPOSITORY_ROOT,
    get_error_message,
    read_doc_example,
    read_files,
    read_mask_files,
    run_coseg,
    run_process,
)

from coseg import CosegError, run


def test_demo_finds_three_classes_and_empty_images(tmp_path):
    process = run_coseg("demo", cwd=tmp_path)
    output_directory = tmp_path / "coseg-demo"
    scores = json.loads(
        run_coseg("evaluate", output_directory, output_directory / "demo/truth", "--json").stdout
    )
    assert "synthetic" in process.stdout
    assert "K = 3, chosen automatically" in process.stdout
    assert "Outlines, round 3" in process.stderr
    assert "jobid" not in process.stdout + process.stderr
    assert scores["miou"] > 0.9
    assert scores["presence"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["coseg-demo"]
    class_counts = list(json.loads((output_directory / "work/summary.json").read_bytes())["classes"].values())
    assert class_counts == sorted(class_counts, reverse=True)


def test_run_masks_independent_of_cores_and_shards(demo_directory, baseline_run, tmp_path):
    run_coseg(
        "run",
        demo_directory / "photos",
        "-o",
        tmp_path,
        *QUICK_OPTIONS,
        "--cores",
        4,
        "--set",
        "shard_size=99",
    )
    assert read_mask_files(tmp_path) == read_mask_files(baseline_run)


def test_snakemake_resumes_with_same_masks_and_writes_report(demo_directory, baseline_run, tmp_path):
    config_overrides = [f"{key}={json.dumps(value)}" for key, value in QUICK_SETTINGS.items() if key != "k"]
    config_arguments = [
        "--config",
        f"photos={demo_directory / 'photos'}",
        f"out={tmp_path / 'out'}",
        "foregrounds=3",
        *config_overrides,
    ]
    command = [sys.executable, "-m", "snakemake", "--cores", "all", *config_arguments]
    with psutil.Popen(command, cwd=REPOSITORY_ROOT, stderr=subprocess.DEVNULL) as process:
        while not list(tmp_path.glob("out/logs/extract_features/*.log")):
            assert process.poll() is None
            time.sleep(0.01)
        descendants = process.children(recursive=True)
        process.kill()
    survivors = psutil.wait_procs(descendants, timeout=20)[1]
    assert all(survivor.status() == psutil.STATUS_ZOMBIE for survivor in survivors)
    run_process(*command, cwd=REPOSITORY_ROOT)
    assert read_mask_files(tmp_path / "out") == read_mask_files(baseline_run)
    run_process(
        sys.executable,
        "-m",
        "snakemake",
        "--report",
        tmp_path / "dag.html",
        *config_arguments,
        cwd=REPOSITORY_ROOT,
    )
    assert "provenance.json" in (tmp_path / "dag.html").read_text(encoding="utf-8")


def test_run_documented_python_example(image_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files_before, namespace = read_files(image_directory), {}
    exec(read_doc_example("docs/python.md", "python"), namespace)
    result = namespace["result"]
    assert result.masks["00.jpg"].shape == (360, 480)
    assert len(result.masks) == len(result.photos) == 18
    assert result.objects["area"].sum() == sum((mask > 0).sum() for mask in result.masks.values())
    assert read_files(image_directory) == files_before
    with pytest.raises(CosegError, match="does not exist"):
        run("nowhere", "other")


def test_provenance_reproduces_run_on_one_core(baseline_run, tmp_path):
    run_coseg("run", "--config", baseline_run / "provenance.json", "-o", tmp_path, "--cores", 1)
    provenance = json.loads((tmp_path / "provenance.json").read_bytes())
    assert read_mask_files(tmp_path) == read_mask_files(baseline_run)
    assert len(provenance["inputs"]) == 18
    assert {"extract_features", "assign_segments", "refine_masks"} <= {
        stage["stage"] for stage in provenance["stages"]
    }


def test_dry_run_writes_and_reports_no_result(demo_directory, tmp_path):
    process = run_coseg("run", demo_directory / "photos", "-o", tmp_path, "--", "--dry-run")
    assert "scan_inputs" in process.stdout
    assert "Found" not in process.stdout
    assert not (tmp_path / "masks").exists()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("photos --lables x", 2, "--labels"),
        ("photos --set auction.baem=2", 1, "did you mean 'auction.beam'"),
        ("photos -k 0", 1, "k must be"),
        ("photos --export pdf", 1, "'yolo' or 'labelme'"),
        ("nowhere", 1, "does not exist"),
        ("empty", 1, "holds no photos"),
        ("photos --labels stray", 1, "nobody.png"),
        ("photos --weights empty", 1, "has no model.safetensors"),
        ("photos --drop-noise", 1, "needs two groups"),
        ("photos --set groups.easy=cats", 1, "unknown group 'cats'"),
        ("photos -- --no-such-flag", 1, "--no-such-flag"),
    ],
)
def test_run_invalid_arguments_fail_before_feature_extraction(
    demo_directory, image_directory, tmp_path, arguments, status, message
):
    for name in ("empty", "stray"):
        (tmp_path / name).mkdir()
    (tmp_path / "stray/nobody.png").write_bytes((demo_directory / "truth/00.png").read_bytes())
    assert message in get_error_message("run", "-o", "out", *arguments.split(), status=status, cwd=tmp_path)
    assert not list(tmp_path.glob("out/work/features"))
