"""No entry point lets ONNX Runtime create its device id or queue telemetry events."""

import json
import os
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants
from runs.commands import REPOSITORY_ROOT, run_coseg, run_process
from runs.demo_project import SMALL_OPTIONS, SMALL_SETTINGS

PREDICT_CODE = "import coseg; coseg.load_model('out').predict('photos/cat1.jpg')"
FIT_CODE = (
    "import coseg; "
    f"coseg.fit(['photos/cat1.jpg', 'photos/cat2.jpg'], detail='fast', settings={SMALL_SETTINGS})"
)
REVIEW_CODE = (
    "import coseg; r = coseg.load('out').review(); r.add(r.queue()[0], 'fig', point=(90, 90)); r.close()"
)


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    """An empty home directory for child processes, with the weights still in the hub's cache."""
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    # ONNX Runtime also disables telemetry when it finds a CI service's variables.
    for name in os.environ.keys() - {"PATH", "PYTHONPATH", "LANG", "TMPDIR", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home_directory))
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    return home_directory


def find_telemetry_files(home_directory: Path) -> list[Path]:
    return [path for path in home_directory.rglob("*") if "Microsoft" in path.parts and path.is_file()]


def test_run_writes_no_telemetry_files(demo_project, home_directory):
    run_coseg("run", "photos", "-o", "second", *SMALL_OPTIONS, "--detail", "fast", cwd=demo_project.directory)
    assert find_telemetry_files(home_directory) == []


@pytest.mark.slow
def test_snakemake_writes_no_telemetry_files(demo_project, home_directory):
    """Without the fork server, each job is a new interpreter, as on a cluster."""
    config_file = demo_project.directory / "config.json"
    paths = {"photos": str(demo_project.image_directory), "out": str(demo_project.directory / "second")}
    config_file.write_text(json.dumps(SMALL_SETTINGS | paths | {"detail": "fast"}))
    arguments = ["-s", REPOSITORY_ROOT / "Snakefile", "-c1", "--configfile", config_file]
    run_process(sys.executable, "-m", "snakemake", *arguments, cwd=demo_project.directory)
    assert list(home_directory.rglob("dino-*.npz"))
    assert find_telemetry_files(home_directory) == []


@pytest.mark.parametrize(
    "code",
    [PREDICT_CODE, *(pytest.param(code, marks=pytest.mark.slow) for code in (FIT_CODE, REVIEW_CODE))],
    ids=["predict", "fit", "review"],
)
def test_python_api_writes_no_telemetry_files(demo_project, home_directory, code):
    run_process(sys.executable, "-c", code, cwd=demo_project.directory)
    assert find_telemetry_files(home_directory) == []


def test_open_session_disables_events_after_earlier_import(home_directory):
    """The import is mocked, because the real one would start the uploader."""
    code = """
import sys
from unittest.mock import Mock
runtime = sys.modules["onnxruntime"] = Mock()
from coseg.features.backbones.sessions import open_session
open_session(b"")
print(*(name for name, *_ in runtime.method_calls))
"""
    calls = run_process(sys.executable, "-c", code).stdout.split()
    assert calls.index("disable_telemetry_events") < calls.index("InferenceSession")
