"""What every stage script shares: arguments, threads, progress, timing and the failure report."""

import argparse
import json
import resource
import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coseg.core import parallel
from coseg.core.settings import Method, select_method
from coseg.errors import CosegError, DamagedFileError
from coseg.io import paths
from coseg.io.files import save_json
from coseg.runner.stages import get_stage

FAILURE_PREFIX = "Failed: "


@dataclass(frozen=True)
class ProgressEvent:
    """One line of the progress file, which all jobs append to."""

    stage: str
    round_number: int
    increment: int
    total: int  # 0 for the plan's image count

    def format_line(self) -> str:
        payload = f"{self.stage} {self.round_number} {self.increment} {self.total}"
        return f"{payload} {zlib.crc32(payload.encode())}\n"

    @classmethod
    def parse_line(cls, line: str) -> ProgressEvent | None:
        """Return None if the checksum is wrong: appends from several hosts may overwrite each other."""
        payload, _, checksum = line.rpartition(" ")
        if not payload or checksum != str(zlib.crc32(payload.encode())):
            return None
        stage, round_number, increment, total = payload.split()
        return cls(stage, int(round_number), int(increment), int(total))


@dataclass(frozen=True)
class JobFailure:
    """The last line of a failed job's log."""

    cause: str
    is_user_error: bool = False  # whether it was a CosegError
    location: str = ""  # the exception's notes, which name the image

    def format_line(self) -> str:
        content = {"cause": self.cause, "is_user_error": self.is_user_error, "location": self.location}
        return FAILURE_PREFIX + json.dumps(content)

    @classmethod
    def parse_line(cls, line: str) -> JobFailure:
        content = json.loads(line.removeprefix(FAILURE_PREFIX))
        return cls(content["cause"], content["is_user_error"], content["location"])


@dataclass(frozen=True)
class Job:
    """One execution of a stage. Its working directory is the output directory."""

    stage: str
    settings: dict[str, Any]  # only those that the rule declares
    threads: int
    log: Path
    shard: str
    round_number: int
    network: str
    instances_pattern: str  # the path of the detected instances, with a `{shard}` wildcard
    estimates_pattern: str  # the path of the mask estimates to start from; see `paths.get_estimates_path`

    @property
    def method(self) -> Method:
        """The settings that belong to `Method`. Keys that the rule does not declare are absent."""
        return select_method(self.settings)

    @property
    def has_fitted_detector(self) -> bool:
        """Requires the settings `instance_size` and `model_detects_instances`."""
        return bool(self.settings["instance_size"] or self.settings["model_detects_instances"])

    def report_progress(self, increment: int, total: int = 0) -> None:
        """Advance the stage's progress bar. Pass `total` only if it is not the number of images."""
        with Path(paths.PROGRESS).open("a") as file:
            file.write(ProgressEvent(self.stage, self.round_number, increment, total).format_line())

    def map_images[Result](
        self, function: Callable[[str], Result], keys: Iterable[str], get_image_path: Callable[[str], str]
    ) -> Iterator[tuple[str, Result]]:
        """Yield `(key, function(key))` in order, from the job's threads. Errors name the image's path."""

        def process_image(key: str) -> Result:
            try:
                result = function(key)
            except Exception as error:
                error.add_note(f"on the photo {get_image_path(key)}")
                raise
            self.report_progress(1)
            return result

        return parallel.parallel_map(process_image, keys, self.threads)


def disable_pixel_limit() -> None:
    """Turn off Pillow's limit in a process that coseg owns. Its decoder checks the image size itself."""
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None


def run_stage(main: Callable[[Job], None]) -> None:
    """Run a script's `main`, and save its time and memory beside its log, or exit with a `JobFailure`."""
    job = _parse_job()
    disable_pixel_limit()
    start_time = time.time()
    try:
        main(job)
        timing = {
            "stage": job.stage,
            "started": start_time,
            "seconds": time.time() - start_time,
            "peak_mib": _measure_peak_mib(),
        }
        save_json(job.log.with_suffix(".json"), timing)
    except Exception as error:
        if isinstance(error, DamagedFileError):
            Path(paths.DAMAGE_MARKER).touch()
        is_user_error = isinstance(error, CosegError)
        if not is_user_error:
            traceback.print_exc()
        cause = str(error) if is_user_error else f"{type(error).__name__}: {error}"
        if isinstance(error, MemoryError):
            cause = "it ran out of memory; allow it more, or use fewer --cores"
        sys.exit(JobFailure(cause, is_user_error, " ".join(getattr(error, "__notes__", []))).format_line())


def _parse_job() -> Job:
    parser = argparse.ArgumentParser()
    parser.add_argument("log", type=Path)
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--shard", default="")
    parser.add_argument("--round", type=int, default=0)
    parser.add_argument("--network", default="")
    parser.add_argument("--instances", default="")
    parser.add_argument("--estimates", default="")
    arguments = parser.parse_args()
    return Job(
        get_stage(Path(sys.argv[0]).stem).name,
        arguments.settings,
        arguments.threads,
        arguments.log,
        arguments.shard,
        arguments.round,
        arguments.network,
        arguments.instances,
        arguments.estimates,
    )


def _measure_peak_mib() -> float:
    if sys.platform == "linux":  # where `ru_maxrss` starts from the size of the parent process
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
