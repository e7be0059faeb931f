"""Repeating the command completes a run after any interruption or failure."""

import os
import shlex
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
from huggingface_hub import hf_hub_download
from runs.commands import (
    COSEG_COMMAND,
    QUICK_OPTIONS,
    get_error_message,
    read_files,
    read_mask_files,
    run_coseg,
    run_process,
)
from runs.demo_project import SMALL_OPTIONS

from coseg.features.backbones.specs import DINO


def start_run(image_directory, output_directory, *options, until_stage):
    """Start a run in a new process group, and return it once a job of `until_stage` reports progress."""
    command = [
        *COSEG_COMMAND,
        "run",
        str(image_directory),
        "-o",
        str(output_directory),
        *QUICK_OPTIONS,
        *map(str, options),
    ]
    process = subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    progress_file = output_directory / "logs/progress.txt"
    while not (progress_file.exists() and until_stage in progress_file.read_text()):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return process


def test_run_killed_leaves_no_process_and_resumes(demo_directory, baseline_run, tmp_path):
    for send_signal, signal_number, stage in [
        (os.killpg, signal.SIGINT, "extract_features"),
        (os.kill, signal.SIGKILL, "refine_masks"),
        (os.killpg, signal.SIGKILL, "export_results"),
    ]:
        process = start_run(demo_directory / "photos", tmp_path, until_stage=stage)
        descendants = psutil.Process(process.pid).children(recursive=True)
        send_signal(process.pid, signal_number)
        stderr = process.communicate()[1].decode()
        assert process.returncode
        assert "Traceback" not in stderr
        psutil.wait_procs(descendants, timeout=1)
        assert not [
            child for child in descendants if child.is_running() and child.status() != psutil.STATUS_ZOMBIE
        ]
        assert not (tmp_path / "report.html").exists()
        (tmp_path / "logs/progress.txt").unlink()

    run_coseg("run", demo_directory / "photos", "-o", tmp_path, *QUICK_OPTIONS)
    assert read_mask_files(tmp_path) == read_mask_files(baseline_run)
    assert not list(tmp_path.rglob("*.coseg-partial"))


def test_run_concurrent_rejects_locked_directory_and_shares_cache(demo_directory, baseline_run, tmp_path):
    cache_options = ["--cache", tmp_path / "cache"]
    first_process = start_run(
        demo_directory / "photos", tmp_path / "first", *cache_options, until_stage="scan_inputs"
    )
    second_process = start_run(
        demo_directory / "photos", tmp_path / "second", *cache_options, until_stage="scan_inputs"
    )
    assert "another run is using" in get_error_message(
        "run", demo_directory / "photos", "-o", tmp_path / "second"
    )
    assert first_process.wait() == second_process.wait() == 0
    assert (
        read_mask_files(tmp_path / "first")
        == read_mask_files(tmp_path / "second")
        == read_mask_files(baseline_run)
    )


def test_run_foreign_output_directory_is_unchanged(demo_directory, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    assert "not a coseg output folder" in get_error_message("run", demo_directory / "photos", "-o", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_run_rejects_own_results_as_labels(demo_directory, baseline_run):
    files_before = read_files(baseline_run)
    assert "would write over" in get_error_message(
        "run", demo_directory / "photos", "-o", baseline_run, "--labels", baseline_run / "masks"
    )
    assert read_files(baseline_run) == files_before


def test_stage_failure_reports_stage_image_cause_and_log(demo_directory, tmp_path):
    (tmp_path / "faulty.py").write_text(
        "class Model:\n"
        "    def fit(self, examples, classes, rng): pass\n"
        "    def value(self, scene, bundles): return 1 / 0\n"
        "    def save(self): return {}\n"
        "    def load(self, arrays): pass\n"
    )
    model_setting = "auction.models=[{use: 'faulty:Model'}]"
    message = get_error_message(
        "run", demo_directory / "photos", "-o", "out", *QUICK_OPTIONS, "--set", model_setting, cwd=tmp_path
    )
    assert message.startswith("coseg: the assign_segments stage failed on the photo ")
    assert ".jpg: ZeroDivisionError" in message
    assert "1 / 0" in Path(message.partition("(log: ")[2][:-1]).read_text()


def test_run_disk_full_fails_and_resumes(demo_directory, baseline_run, tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    unshare_command = ["unshare", "--map-root-user", "--mount", "bash", "-ec"]
    mount_command = f"mount -t tmpfs -o size=31m tmpfs {shlex.quote(str(mount_point))}"
    if subprocess.run(
        ["sh", "-c", shlex.join([*unshare_command, mount_command])], capture_output=True, check=False
    ).returncode:
        pytest.skip("this system does not let a test mount a small disk")
    run_command = shlex.join(
        [*COSEG_COMMAND, "run", str(demo_directory / "photos"), "-o", "disk/out", *QUICK_OPTIONS]
    )
    script = (
        f"{mount_command}; {run_command} && exit 9; "
        f"mount -o remount,size=200m disk; {run_command}; cp -r disk/out/masks ."
    )
    process = run_process(*unshare_command, script, cwd=tmp_path)
    assert "is full; make room" in process.stderr
    assert "Traceback" not in process.stderr
    assert read_mask_files(tmp_path) == read_mask_files(baseline_run)


@pytest.mark.slow
def test_weights_download_corrupt_fails_and_recovers(baseline_demo_project, tmp_path):
    weights_bytes = Path(
        hf_hub_download(DINO.repository, DINO.file_name, revision=DINO.revision)
    ).read_bytes()
    response_bodies = []

    class MockHubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if response_bodies else 404)
            headers = {
                "X-Repo-Commit": DINO.revision,
                "ETag": DINO.sha256,
                "Content-Length": len(weights_bytes),
            }
            for name, value in headers.items() if response_bodies else ():
                self.send_header(name, str(value))
            self.end_headers()

        def do_GET(self):
            if not self.path.endswith(DINO.file_name):
                return self.send_error(404)
            self.do_HEAD()
            self.wfile.write(response_bodies.pop(0) if response_bodies else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_DISABLE_XET": "1"}
        environment |= {"HF_HOME": str(tmp_path / "hub"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        command = ["run", baseline_demo_project.image_directory, "-o", tmp_path / "out", *SMALL_OPTIONS]
        response_bodies[:] = [weights_bytes[: len(weights_bytes) // 2]]
        assert "--weights" in get_error_message(*command, env=environment)
        response_bodies[:] = [bytes(len(weights_bytes))] * 2
        assert "damaged" in get_error_message(*command, env=environment)
        response_bodies[:] = [weights_bytes] * 2
        assert "Downloading weights" in run_coseg(*command, env=environment).stderr
        server.shutdown()
    assert read_mask_files(tmp_path / "out") == read_mask_files(baseline_demo_project.output_directory)
