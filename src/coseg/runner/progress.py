"""A progress bar for each phase, driven by the events that the jobs append to one file."""

import dataclasses
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn

from coseg.errors import DamagedFileError
from coseg.io import paths
from coseg.runner.job import ProgressEvent
from coseg.runner.launcher import Launcher
from coseg.runner.stages import get_stage
from coseg.store.plan import load_plan


class ProgressReader:
    """Follows the progress file of an output directory."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._offset = 0
        self._phases: dict[str, tuple[int, int]] = {}

    def read_progress(self) -> dict[str, tuple[int, int]]:
        """Return `(completed, total)` by phase label. Raises UnknownStageError for an unlisted stage."""
        for event in filter(None, map(ProgressEvent.parse_line, self._read_new_lines())):
            if label := get_stage(event.stage).progress_label:
                with suppress(DamagedFileError):  # the plan is being replaced
                    self._advance_phase(label.format(event.round_number), event)
        return dict(self._phases)

    def _read_new_lines(self) -> list[str]:
        with suppress(FileNotFoundError), (self._output_directory / paths.PROGRESS).open("rb") as file:
            file.seek(self._offset)
            complete_lines, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(complete_lines + newline)
            return complete_lines.decode(errors="replace").splitlines()
        return []

    def _advance_phase(self, label: str, event: ProgressEvent) -> None:
        if label not in self._phases:
            self._phases[label] = 0, event.total or load_plan(self._output_directory).image_count
        completed, total = self._phases[label]
        self._phases[label] = completed + event.increment, total


class ProgressBars:
    def __init__(self, output_directory: Path, console: Console) -> None:
        columns = TextColumn("{task.description:<20}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        self._bars = Progress(*columns, console=console, refresh_per_second=5)
        self._reader = ProgressReader(output_directory)
        self._tasks: dict[str, TaskID] = {}

    def refresh_bars(self) -> None:
        for label, (completed, total) in self._reader.read_progress().items():
            if label not in self._tasks:
                self._tasks[label] = self._bars.add_task(label, total=total)
                self._bars.start()
            self._bars.update(self._tasks[label], completed=completed)

    def stop_bars(self, is_finished: bool) -> None:
        """Stop the display. A finished run fills its bars, since up-to-date shards reported nothing."""
        for task in self._bars.tasks if is_finished else []:
            self._bars.update(task.id, completed=task.total)
        if self._tasks:
            self._bars.stop()


def run_with_progress(launcher: Launcher) -> bool:
    """Run `launcher` with progress bars on standard error, and return its result."""
    bars, is_finished = ProgressBars(launcher.config.out, Console(stderr=True)), False
    try:
        is_finished = dataclasses.replace(launcher, on_poll=bars.refresh_bars).run_workflow()
    finally:
        bars.stop_bars(is_finished)
    return is_finished
