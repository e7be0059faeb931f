"""Helpers that run the coseg command in a subprocess and read its outputs."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil
import pytest

from coseg import load

REPOSITORY_ROOT = Path(__file__).parents[2]
COSEG_COMMAND = [sys.executable, "-m", "coseg"]
# Fewer pixels, patches and rounds, and two shards for the demo images.
QUICK_SETTINGS = {
    "k": 3,
    "shard_size": 14,
    "working_side": 256,
    "superpixels": {"count": 150},
    "features": {"patches": 300},
    "auction": {"rounds": 1},
    "outlines": {"rounds": 2},
}
QUICK_OPTIONS = [
    argument for key, value in QUICK_SETTINGS.items() for argument in ("--set", f"{key}={json.dumps(value)}")
]


def mark_slow(*values):
    """Return `values` as a pytest parameter set with the `slow` marker."""
    return pytest.param(*values, marks=pytest.mark.slow)


def run_process(*arguments, status=0, env=None, **options):
    """Run `arguments` with the variables `env` added, and assert that the exit status is `status`."""
    process = subprocess.run(
        list(map(str, arguments)),
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        check=False,
        **options,
    )
    assert process.returncode == status, process.stderr
    return process


def run_coseg(*arguments, **options):
    return run_process(*COSEG_COMMAND, *arguments, **options)


def run_until_logged(command, log_file, pattern, **options):
    """Run `command` and kill it once `log_file` matches `pattern`. Return whether it finished first."""
    log_file.unlink(missing_ok=True)
    process = subprocess.Popen(
        command, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, **options
    )
    while process.poll() is None:
        if log_file.exists() and re.search(pattern, log_file.read_text()):
            # The launcher's only child leads the group of Snakemake and its jobs.
            for child in psutil.Process(process.pid).children():
                os.killpg(child.pid, signal.SIGKILL)
            process.kill()
            process.communicate()
            return False
        time.sleep(0.003)
    assert process.returncode == 0, process.stderr.read()
    return True


def get_error_message(*arguments, status=1, **options):
    """Run coseg with `arguments`, expect exit status `status`, and return its one-line error message."""
    lines = [
        line
        for line in run_coseg(*arguments, status=status, **options).stderr.splitlines()
        if "━" not in line
    ]
    assert len(lines) == 1, lines
    return lines[0]


def read_files(directory):
    """Return the bytes of every file under `directory`, by relative POSIX path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def read_mask_files(output_directory):
    mask_files = read_files(output_directory / "masks")
    assert mask_files
    return mask_files


def list_finished_jobs(output_directory):
    """Return the rule name of each job that the last run in `output_directory` finished."""
    return re.findall(
        r"^Finished jobid: \d+ \(Rule: (\w+)\)", (output_directory / "logs/snakemake.log").read_text(), re.M
    )


def compute_scores(output_directory, truth_path):
    return asdict(load(output_directory).evaluate(truth_path))


def read_doc_example(page_path, language, substring=""):
    """Return the first `language` code block in `page_path` that contains `substring`."""
    blocks = re.findall(
        rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page_path).read_text(encoding="utf-8"), re.DOTALL
    )
    return next(block for block in blocks if substring in block)


@dataclass
class BaseProject:
    """A working directory for coseg commands, with the inputs in photos/ and the results in out/."""

    directory: Path

    @property
    def image_directory(self) -> Path:
        return self.directory / "photos"

    @property
    def output_directory(self) -> Path:
        return self.directory / "out"

    def call_command(self, *arguments, **options):
        """Run coseg with `arguments`, expect success, and return its standard output."""
        return run_coseg(*arguments, cwd=self.directory, **options).stdout

    def get_error_message(self, *arguments):
        """Run coseg with `arguments`, expect failure, and return its error message."""
        return get_error_message(*arguments, cwd=self.directory)
