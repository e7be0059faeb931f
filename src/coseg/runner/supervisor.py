"""Run Snakemake so that neither it nor its jobs outlive the launcher, however that exits.

The launcher starts this module as the leader of a new process group, and holds its standard input open.
Arguments: OUTPUT_DIRECTORY SNAKEMAKE_LOG SNAKEMAKE_ARGUMENT...
"""

import gc
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from coseg.runner import forkserver

GRACE_PERIOD_SECONDS = 0.4  # for an executor to cancel its own jobs


def cancel_cluster_jobs(snakemake_log: Path, wait: bool) -> None:
    """Cancel the SLURM jobs of the run that wrote `snakemake_log`. With `wait`, block until they are gone."""
    with suppress(FileNotFoundError):  # no earlier run, or no SLURM on this host
        for run_id in re.findall(r"SLURM run ID: ([\w-]+)", snakemake_log.read_text(errors="replace")):
            scancel = subprocess.Popen(["scancel", f"--name={run_id}"], start_new_session=True)
            if wait:
                scancel.wait()
                squeue_command = ["squeue", "--noheader", f"--name={run_id}"]
                while subprocess.run(squeue_command, capture_output=True, check=False).stdout.strip():
                    time.sleep(1)


def _exit_with_launcher(snakemake_log: Path) -> None:
    os.read(forkserver.STDIN_DESCRIPTOR, 1)  # returns once the launcher's end of the pipe is closed
    os.killpg(0, signal.SIGINT)
    time.sleep(GRACE_PERIOD_SECONDS)
    try:
        cancel_cluster_jobs(snakemake_log, wait=False)
    finally:
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    output_directory, snakemake_log = Path(sys.argv.pop(1)), Path(sys.argv.pop(1))
    if sys.platform == "linux":
        forkserver.fork_server(output_directory)
    gc.disable()  # while Snakemake is imported, as in the fork server
    threading.Thread(target=_exit_with_launcher, args=[snakemake_log], daemon=True).start()
    from snakemake.cli import main as run_snakemake

    gc.freeze()
    gc.enable()
    try:
        run_snakemake()
    except SystemExit as exit_request:
        # A regular interpreter shutdown would take half a second with Snakemake's libraries loaded.
        logging.shutdown()
        sys.stdout.flush()
        os._exit(int(bool(exit_request.code)))


if __name__ == "__main__":
    main()
