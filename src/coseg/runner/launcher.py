"""Start Snakemake for a config, wait for it, and explain a failure."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from coseg.config import Config
from coseg.core.install_paths import PIPELINE_DIRECTORY
from coseg.core.parallel import count_usable_cores
from coseg.errors import CosegError
from coseg.io import files, paths
from coseg.runner import run_context, supervisor
from coseg.runner.forkserver import MALLOC_ENVIRONMENT
from coseg.runner.invocation import load_start_time
from coseg.runner.job import FAILURE_PREFIX, JobFailure
from coseg.runner.lock import check_output_directory, lock_directory

PROFILE_DIRECTORY = PIPELINE_DIRECTORY / "workflow/profiles"
MIN_FREE_BYTES = 4 * 2**20  # with less, a failure is attributed to a full disk
POLL_INTERVAL_SECONDS = 0.02


@dataclass(frozen=True)
class Launcher:
    """Runs the workflow for `config` in a Snakemake subprocess."""

    config: Config
    cores: int | None = None
    snakemake_args: Sequence[str] = ()
    on_poll: Callable[[], None] = lambda: None  # called repeatedly while Snakemake runs
    lock_descriptor: int | None = None  # from `lock_directory`, if the caller already holds the lock

    def run_workflow(self) -> bool:
        """Return whether the results are now complete and current, which `--dry-run` or `--until` prevent."""
        run_context.check_inputs(self.config)
        output_directory, start_time = self.config.out, time.time()
        if self._is_dry_run():
            self._preview_jobs(start_time)
            return False
        lock = (
            lock_directory(output_directory)
            if self.lock_descriptor is None
            else nullcontext(self.lock_descriptor)
        )
        with lock as lock_descriptor:
            try:
                supervisor.cancel_cluster_jobs(output_directory / paths.SNAKEMAKE_LOG, wait=True)
                self._call_snakemake_with_retry(start_time, lock_descriptor)
            except OSError as error:
                raise CosegError(f"cannot write to {output_directory}: {error.strerror}") from None
            # The Snakefile removes the plan after any change, and the scan then removes an outdated summary.
            is_finished = load_start_time(output_directory) == start_time and all(
                (output_directory / path).exists() for path in (paths.PLAN, paths.SUMMARY)
            )
            if is_finished:
                (output_directory / paths.PENDING_CLASS_COMMAND).unlink(missing_ok=True)
            return is_finished

    def _is_dry_run(self) -> bool:
        if not self.snakemake_args:
            return False
        from snakemake.cli import parse_args  # slow to import

        # The subprocess reports invalid arguments.
        with suppress(SystemExit, Exception), redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            return bool(parse_args(self._expand_user_arguments())[1].dryrun)
        return False

    def _preview_jobs(self, start_time: float) -> None:
        """Do a dry run that leaves the output directory unchanged, and does not create it."""
        output_directory = self.config.out
        check_output_directory(output_directory)
        with TemporaryDirectory() as name:
            temporary_directory = Path(name)
            replace(self, on_poll=lambda: None)._call_snakemake(
                output_directory if output_directory.exists() else temporary_directory,
                temporary_directory,
                start_time,
            )
        files.remove_path(output_directory / ".snakemake/iocache")  # all that Snakemake writes in a dry run

    def _expand_user_arguments(self) -> list[str]:
        # Without --profile, Snakemake would use SNAKEMAKE_PROFILE, which may name a cluster.
        has_profile = any(argument.startswith("--prof") for argument in self.snakemake_args)
        return ["--profile", "none"] * (not has_profile) + [
            str(PROFILE_DIRECTORY / "slurm") if (option, argument) == ("--profile", "slurm") else argument
            for option, argument in zip(["", *self.snakemake_args], self.snakemake_args, strict=False)
        ]

    def _call_snakemake_with_retry(self, start_time: float, lock_descriptor: int) -> None:
        """Retry once if a job found a damaged artifact, which the second call's scan removes."""
        output_directory = self.config.out
        try:
            self._call_snakemake(output_directory, output_directory, start_time, [lock_descriptor])
        except CosegError:
            if not (output_directory / paths.DAMAGE_MARKER).exists():
                raise
            self._call_snakemake(output_directory, output_directory, start_time, [lock_descriptor])

    def _call_snakemake(
        self, output_directory: Path, log_root: Path, start_time: float, lock_descriptors: Sequence[int] = ()
    ) -> None:
        """Run Snakemake in `output_directory`, with its config file and its log under `log_root`."""
        config_file, log = log_root / paths.SNAKEMAKE_CONFIG, log_root / paths.SNAKEMAKE_LOG
        settings = self.config.to_json() | {"out": str(output_directory)}
        files.write_bytes(config_file, json.dumps(settings).encode())
        log.parent.mkdir(exist_ok=True)
        (log_root / paths.PROGRESS).unlink(missing_ok=True)
        command = [
            *(sys.executable, "-P", "-m", supervisor.__name__, str(output_directory), str(log)),
            *("--configfile", str(config_file)),
            *("--cores", str(self.cores or count_usable_cores())),
            *("--directory", str(output_directory)),
            *("--workflow-profile", str(PROFILE_DIRECTORY / "default")),
            *("--snakefile", str(PIPELINE_DIRECTORY / "Snakefile")),
            *self._expand_user_arguments(),
        ]
        launcher_environment = {
            run_context.START_TIME_VARIABLE: repr(start_time),
            run_context.START_DIRECTORY_VARIABLE: str(Path.cwd()),
            run_context.NO_PLUGINS_VARIABLE: "" if self.snakemake_args else "1",
        }
        with log.open("wb") as log_file:
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stderr=log_file,
                pass_fds=lock_descriptors,  # the directory stays locked until Snakemake has exited too
                start_new_session=True,
                env=os.environ | MALLOC_ENVIRONMENT | launcher_environment,
            )
        if self._wait_for_exit(process):
            raise CosegError(_describe_failure(output_directory, log))

    def _wait_for_exit(self, process: subprocess.Popen[bytes]) -> int:
        try:
            while process.poll() is None:
                self.on_poll()
                time.sleep(POLL_INTERVAL_SECONDS)
            self.on_poll()
        finally:
            assert process.stdin is not None
            process.stdin.close()
            process.wait()
            with suppress(ProcessLookupError, PermissionError):  # jobs that a crashed Snakemake left
                os.killpg(process.pid, signal.SIGKILL)
        return process.returncode


def _describe_failure(output_directory: Path, snakemake_log: Path) -> str:
    """Return a one-line message from `snakemake_log` and from the log of the first job that failed."""
    log_text = snakemake_log.read_text(errors="replace")
    disk_error = ""
    if "No space left on device" in log_text or shutil.disk_usage(output_directory).free < MIN_FREE_BYTES:
        disk_error = (
            f"the disk that holds {output_directory} is full; make room and run the same command again"
        )
    failed_job = re.search(r"^Error in rule (\w+):.*?^    log: ([^\s,]+)", log_text, re.MULTILINE | re.DOTALL)
    if not failed_job:
        error = re.search(
            r"^(?:\S*(?:Error|Exception)\b.*:\n|\w*Error: |.*: error: )(.+)", log_text, re.MULTILINE
        )
        reason = error[1] if error else "it gave no reason"
        return disk_error or f"Snakemake stopped: {reason} (log: {snakemake_log})"
    stage, job_log = failed_job[1], output_directory / failed_job[2]
    failure = _read_job_failure(job_log)
    if failure.is_user_error and not failure.location and not disk_error:
        return failure.cause
    location = f" {failure.location}" if failure.location else ""
    message = f"the {stage} stage failed{location}: {disk_error or failure.cause} (log: {job_log})"
    return " ".join(message.splitlines())


def _read_job_failure(job_log: Path) -> JobFailure:
    with suppress(OSError, IndexError, KeyError, ValueError):
        lines = job_log.read_text(errors="replace").strip().splitlines()
        failure_lines = [line for line in lines if line.startswith(FAILURE_PREFIX)]
        return JobFailure.parse_line(failure_lines[-1]) if failure_lines else JobFailure(lines[-1])
    return JobFailure("it was killed, perhaps because it ran out of memory")
