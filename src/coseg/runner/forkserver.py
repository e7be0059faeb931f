"""Start local jobs by forking a process that has already imported the libraries.

Importing them in each of some twenty jobs would take half of a small run. The scripts run unchanged.
Linux only: elsewhere, a process that has loaded these libraries cannot safely fork.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from coseg.core.install_paths import PACKAGE_DIRECTORY, get_user_cache_directory, is_writable
from coseg.io import paths

ADDRESS_VARIABLE = "COSEG_FORKSERVER"  # holds the abstract name of the server's socket
# Each of a job's threads takes one image. Threads inside the libraries would compete, and round differently.
SINGLE_THREAD_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}
# glibc would return each large array's memory to the system, and fault it in again for the next image.
# It reads these at process start, so the server must inherit them.
MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20)}
STDIN_DESCRIPTOR = 0


def build_job_environment(output_directory: Path) -> dict[str, str]:
    """Return the environment variables of every job, forked or not."""
    environment = SINGLE_THREAD_ENVIRONMENT | MALLOC_ENVIRONMENT
    # numba fails on import if it has no writable cache directory.
    if (
        not is_writable(PACKAGE_DIRECTORY)
        and not is_writable(get_user_cache_directory())
        and "NUMBA_CACHE_DIR" not in os.environ
    ):
        environment["NUMBA_CACHE_DIR"] = str(output_directory / ".snakemake/numba")
    return environment


def fork_server(output_directory: Path) -> None:
    """Fork the server. Call this before any thread starts. It exits when standard input closes."""
    with _create_listener() as listener:
        if os.fork() == 0:
            _run_server(listener, output_directory)


def spawn_server(output_directory: Path) -> subprocess.Popen[bytes]:
    """Start the server from a process that has threads. It exits when the result's `stdin` closes."""
    with _create_listener() as listener:
        command = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(output_directory)]
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=os.environ | MALLOC_ENVIRONMENT
        )


class Preloader:
    """Runs the `steps` one at a time, so that the server can accept jobs between them."""

    def __init__(self, steps: Iterator[object]) -> None:
        self._steps = steps
        self.is_finished = False
        self.error: Exception | None = None  # a bug in coseg, with which every later job fails

    def run_step(self) -> None:
        try:
            next(self._steps)
        except StopIteration:
            self.is_finished = True
        except Exception as error:
            self.is_finished = True
            if _is_coseg_bug(error):  # a broken library fails only the jobs that import it
                traceback.print_exc()
                self.error = error


def _is_coseg_bug(error: Exception) -> bool:
    if isinstance(error, ImportError):
        return (error.name or "").partition(".")[0] == "coseg"
    if isinstance(error, OSError | MemoryError):
        return False
    return (
        Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        .resolve()
        .is_relative_to(PACKAGE_DIRECTORY)
    )


def import_job_modules(output_directory: Path) -> Iterator[object]:
    """Import the jobs' modules, roughly in the order of the stages, and yield after each."""
    from coseg.runner import feature_cache

    yield feature_cache
    from coseg.runner import scanning

    yield scanning
    import onnxruntime

    yield onnxruntime
    from coseg.features import superpixels

    superpixels.build_lab_tables()
    yield superpixels
    from coseg.method import inference

    yield inference
    from coseg.runner import reporting

    yield reporting
    if _has_bundle_auction(output_directory):  # every round then needs the compiled solver
        from coseg.auction import tree

        yield tree.warm_up_jit()


def _has_bundle_auction(output_directory: Path) -> bool:
    with suppress(OSError, ValueError):  # only the launcher writes this file, and not in a dry run
        return bool(
            json.loads((output_directory / paths.SNAKEMAKE_CONFIG).read_bytes())["auction"]["bundles"]
        )
    return False


def _create_listener() -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("")  # the kernel picks an abstract name, so there is no file to clean up
    listener.listen(socket.SOMAXCONN)
    os.environ[ADDRESS_VARIABLE] = listener.getsockname()[1:].decode()
    return listener


def _run_server(listener: socket.socket, output_directory: Path) -> NoReturn:
    gc.disable()  # imports create no garbage, but trigger many collections
    try:
        _accept_jobs(listener, output_directory)
    finally:
        os._exit(1)


def _accept_jobs(listener: socket.socket, output_directory: Path) -> None:
    os.environ.update(build_job_environment(output_directory))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # jobs report their own exit status
    preloader = Preloader(import_job_modules(output_directory))
    while True:
        timeout = None if preloader.is_finished else 0
        readable_descriptors = select.select([listener.fileno(), STDIN_DESCRIPTOR], [], [], timeout)[0]
        if STDIN_DESCRIPTOR in readable_descriptors:
            return
        if not readable_descriptors:
            preloader.run_step()
            continue
        with listener.accept()[0] as client:
            peer_uid = struct.unpack("iII", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
            if peer_uid == os.getuid() and os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                client.sendall(bytes([_run_job(client, preloader.error)]))
                return


def _run_job(client: socket.socket, preload_error: Exception | None) -> int:
    """Run the script that workflow/forked.py names, as `python SCRIPT LOG ...`. Return its exit status."""
    working_directory, *sys.argv = os.fsdecode(client.makefile("rb").read()).split("\0")
    os.chdir(working_directory)
    log_descriptor = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
    os.dup2(log_descriptor, 1)
    os.dup2(log_descriptor, 2)
    threading.Thread(target=_exit_with_client, args=[client], daemon=True).start()
    gc.freeze()
    gc.enable()
    try:
        if preload_error:
            raise preload_error
        runpy.run_path(sys.argv[0], run_name="__main__")
        return 0
    except SystemExit as exit_request:
        print(exit_request, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 1


def _exit_with_client(client: socket.socket) -> None:
    """Exit when `client` disconnects, since Snakemake stops a job by killing the client's process."""
    poller = select.poll()
    poller.register(client, select.POLLHUP)
    poller.poll()
    os._exit(1)


if __name__ == "__main__":
    _run_server(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]))
