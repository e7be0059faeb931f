"""A failed preload of coseg's own modules fails the jobs; that of a library does not."""

import subprocess
import sys

import pytest

from coseg.core.install_paths import PIPELINE_DIRECTORY
from coseg.runner.forkserver import Preloader, import_job_modules

SERVER = """
import importlib, os, pathlib, sys
from coseg.runner import forkserver

def import_job_modules(output_directory):
    print(os.environ[forkserver.ADDRESS_VARIABLE], flush=True)
    yield importlib.import_module(sys.argv[1])

forkserver.import_job_modules = import_job_modules
forkserver.fork_server(pathlib.Path())
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the fork server runs only on Linux")
@pytest.mark.parametrize(
    ("module", "expected_status", "expected_log"),
    [("coseg.moved", 1, "No module named 'coseg.moved'"), ("missing_library", 0, "job output")],
)
def test_fork_server_failed_preload_fails_job_only_for_own_module(
    tmp_path, module, expected_status, expected_log
):
    script, log = tmp_path / "script.py", tmp_path / "job.log"
    script.write_text("print('job output')")
    log.touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER, module], **pipes) as server:
        address = server.stdout.readline().strip()
        command = [sys.executable, PIPELINE_DIRECTORY / "workflow/forked.py", address, script, log]
        assert subprocess.run(command, timeout=60, check=False).returncode == expected_status
    assert expected_log in log.read_text()


def test_preloader_attribute_error_in_own_code_is_recorded(monkeypatch, tmp_path):
    monkeypatch.setattr("coseg.runner.forkserver.paths", None)
    preloader = Preloader(import_job_modules(tmp_path))
    while not preloader.is_finished:
        preloader.run_step()
    assert isinstance(preloader.error, AttributeError)
    assert "NoneType" in str(preloader.error)  # so every earlier step succeeded
