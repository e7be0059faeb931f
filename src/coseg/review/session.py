"""A review's life cycle and queries: locking the output directory, listing results, saving and closing."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from threadpoolctl import threadpool_limits

from coseg.errors import CosegError
from coseg.report.prediction import PredictedInstance
from coseg.review.annotations import ImageAnnotation, InstanceRows, assign_ids
from coseg.review.online_learner import OnlineLearner, TrainingSnapshot
from coseg.review.run_reader import (
    MAX_EXAMPLES_PER_CLASS,
    FinishedRun,
    GalleryExample,
    ImageSummary,
    load_review_networks,
)
from coseg.review.state import ReviewState, UndoHistory
from coseg.runner import run_context
from coseg.runner.launcher import Launcher
from coseg.runner.lock import lock_directory
from coseg.runner.messages import list_warnings
from coseg.runner.progress import ProgressReader
from coseg.runner.rerun_config import configure_rerun
from coseg.runner.updating import run_workflow

MAX_RECENT_IMAGES = 10  # in `Progress.recent`
PREFETCH_IMAGE_COUNT = 2
SAVE_FAILED_MESSAGE = "the results were not brought up to date; your corrections are kept, so finish again"

ProgressCallback = Callable[[dict[str, tuple[int, int]]], None]  # takes (done, total) by phase name


@dataclass(frozen=True)
class Progress:
    """The counts of accepted and of all images."""

    accepted: int
    total: int
    recent: list[int]  # the action counts of the last accepted images, the oldest first


def with_session_lock[Method: Callable[..., Any]](method: Method) -> Method:
    """Run `method` under the session's mutex. Raise CosegError if the session is closed or not saved yet."""

    @wraps(method)
    def call_with_lock(self: Session, *args: Any, **kwargs: Any) -> Any:
        with self._mutex:
            if self._unavailable_reason:
                raise CosegError(self._unavailable_reason)
            return method(self, *args, **kwargs)

    return cast(Method, call_with_lock)


class Session:
    """The thread-safe base of `Review`. It holds the lock of `output_directory` until it is closed.

    If the run is outdated, it is first repeated on `cores` cores, with progress bars if `show_progress`.
    """

    def __init__(
        self, output_directory: Path, *, cores: int | None = None, show_progress: bool = False
    ) -> None:
        self.output_directory, self._cores = Path(output_directory).absolute(), cores
        self._mutex = threading.RLock()
        self._unavailable_reason = ""  # if not empty, the error that calls raise
        config = configure_rerun(self.output_directory)
        run_context.check_inputs(config)
        with ExitStack() as resources:
            self._directory_lock = resources.enter_context(lock_directory(self.output_directory))
            if is_outdated := not run_context.is_current_except_corrections(config):
                run_workflow(config, cores, show_progress, self._directory_lock)
            resources.enter_context(threadpool_limits(1))  # tasks run in parallel, each on one thread
            self._networks = load_review_networks(config)
            self._load_run(is_after_rerun=is_outdated)
            resources.callback(lambda: self._learner.close())  # bound late, since `save` replaces it
            self._resources = resources.pop_all()

    def _load_run(self, is_after_rerun: bool) -> None:
        self._run = run = FinishedRun(configure_rerun(self.output_directory))
        self.image_directory, self.is_trainable = run.image_directory, run.is_trainable
        self.notices = list_warnings(self.output_directory) if is_after_rerun else list(run.plan.warnings)
        self._state, self._learner = ReviewState(run), OnlineLearner(run, self._networks)
        self._history = UndoHistory(self._state)
        # For each open image that was displayed, the training data behind its detections.
        self._detection_snapshots: dict[str, TrainingSnapshot | None] = {}
        self._last_prefetch: tuple[str, TrainingSnapshot | None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *exception_info: object) -> None:
        try:
            if not exception_type and not self._unavailable_reason and self.has_unsaved_changes:
                self.save()
        finally:
            self.close()

    def close(self) -> None:
        """Unlock the output directory without updating its results. The corrections are kept."""
        with self._mutex:
            self._unavailable_reason = "the review is closed"
            self._resources.close()

    def save(self, on_progress: ProgressCallback | None = None) -> None:
        """Rerun the workflow to update the other images, the model and every output. Clears the undo history.

        `on_progress` is called periodically, and cancels the run by raising an exception.
        """

        def report_progress() -> None:
            phases = progress_reader.read_progress()
            if on_progress:
                on_progress(phases)

        with self._mutex:
            if self._unavailable_reason not in ("", SAVE_FAILED_MESSAGE):
                raise CosegError(self._unavailable_reason)
            self._unavailable_reason = "the results are being brought up to date"
        try:
            self._learner.close()
            progress_reader = ProgressReader(self.output_directory)
            Launcher(self._run.config, self._cores, (), report_progress, self._directory_lock).run_workflow()
            self._load_run(is_after_rerun=True)
        except BaseException:
            self._unavailable_reason = SAVE_FAILED_MESSAGE
            raise
        self._unavailable_reason = ""

    @property
    def has_unsaved_changes(self) -> bool:
        """Whether there are corrections that the outputs do not reflect."""
        with self._mutex:
            return self._state.has_unsaved_changes

    @property
    def names(self) -> dict[int, str]:
        """The class names by id."""
        with self._mutex:
            return self._state.class_names

    @property
    def can_undo(self) -> bool:
        return bool(self._history.undo_stack)

    @property
    def can_redo(self) -> bool:
        return bool(self._history.redo_stack)

    @with_session_lock
    def list_examples(self, class_id: int) -> list[GalleryExample]:
        """Return gallery examples of `class_id` and of the classes that were merged into it."""
        return [
            example
            for original_id, examples in self._run.examples.items()
            if self._state.class_edits.resolve_id(original_id) == class_id
            for example in examples
        ][:MAX_EXAMPLES_PER_CLASS]

    @with_session_lock
    def list_summaries(self) -> list[ImageSummary]:
        return list(map(self.get_summary, self._state.summaries))

    @with_session_lock
    def get_summary(self, image_path: str) -> ImageSummary:
        """Return the summary of `image_path`, with merges and drops applied to its class ids."""
        if not isinstance(image_path, str) or image_path not in self._state.summaries:
            raise CosegError(f"the run has no photo {image_path!r}")
        summary = self._state.summaries[image_path]
        class_ids = {*map(self._state.class_edits.resolve_id, summary.class_ids)} - {0}
        return replace(summary, class_ids=tuple(sorted(class_ids)))

    @with_session_lock
    def queue(self) -> list[str]:
        """Return the paths of the images that are not accepted, the most informative first."""
        return [path for path in self._run.review_order if self._state.summaries[path].state != "accepted"]

    @with_session_lock
    def progress(self) -> Progress:
        image_count, history = len(self._state.summaries), self._state.acceptance_history
        action_counts = [action_count for _, action_count in history[-MAX_RECENT_IMAGES:]]
        return Progress(image_count - len(self.queue()), image_count, action_counts)

    def get_pixels(self, image_path: str) -> np.ndarray:
        """Return the upright image at `image_path`, as (height, width, 3) uint8 RGB."""
        return self._run.get_input(self.get_summary(image_path).path).image.pixels

    @with_session_lock
    def objects(self, photo: str) -> list[PredictedInstance]:
        """Return the instances of `photo`, and start to prefetch the next images.

        Those of an unedited image are detected again, with new ids, whenever the training data has changed.
        """
        status, state = self.get_summary(photo).state, self._state
        snapshot = state.get_training_snapshot()
        is_current = photo in state.annotations and self._detection_snapshots.get(photo) == snapshot
        if status == "open" and not is_current:
            self._refresh_detections(photo, snapshot)
        if self._last_prefetch != (photo, snapshot):
            next_paths = list(islice((path for path in self.queue() if path != photo), PREFETCH_IMAGE_COUNT))
            self._learner.prefetch_images(
                photo, next_paths, snapshot if status != "accepted" else None, state.detection_size
            )
            self._last_prefetch = photo, snapshot
        instances = state.get_annotation(photo).list_visible_instances(state.class_edits)
        return self._make_public_instances(photo, instances)

    @with_session_lock
    def list_known_instances(self, image_path: str) -> list[PredictedInstance]:
        """Return the last known instances of `image_path`, without running the detector."""
        status, state = self.get_summary(image_path).state, self._state
        annotation = state.annotations.get(image_path) or ImageAnnotation(
            state.load_instances(image_path), status
        )
        return self._make_public_instances(image_path, annotation.list_visible_instances(state.class_edits))

    def _refresh_detections(self, image_path: str, snapshot: TrainingSnapshot | None) -> None:
        """Detect the instances of `image_path`, or revert to the published ones if `snapshot` is None.

        An example image keeps its published instances, since they include those that the user drew.
        """
        state = self._state
        state.annotations.pop(image_path, None)
        if snapshot and not self._run.resolver.is_example(self._run.keys[image_path]):
            instances = assign_ids(self._learner.detect_instances(image_path, snapshot))
            state.cache_annotation(image_path, ImageAnnotation(instances, "open"))
        for evicted_path in self._detection_snapshots.keys() - state.annotations.keys():
            del self._detection_snapshots[evicted_path]
        self._detection_snapshots[image_path] = snapshot

    def _make_public_instances(self, image_path: str, instances: InstanceRows) -> list[PredictedInstance]:
        summary, class_names = self._state.summaries[image_path], self._state.class_names
        class_ids = [self._state.class_edits.resolve_id(instance.category) for instance in instances]
        return [
            PredictedInstance(
                instance.id,
                class_id,
                class_names[class_id],
                instance.cropped_mask.box_xywh,
                round(instance.score, 4),
                instance.cropped_mask,
                (summary.height, summary.width),
            )
            for instance, class_id in zip(instances, class_ids, strict=True)
        ]
