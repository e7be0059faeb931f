"""The state of a review, which is each image's annotation and the class edits, and its undo history.

Every change is written to `corrections/` before it takes effect in memory.
"""

import time
from collections import OrderedDict, deque
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coseg.core.classes import ClassEdits, make_automatic_name
from coseg.errors import CosegError
from coseg.formats.images import hash_pixels
from coseg.formats.labels.parsing import wrap_file_errors
from coseg.io import files
from coseg.method.initialisation import sample_stratified
from coseg.objects.inputs import SizeStatistics
from coseg.review.annotations import (
    ImageAnnotation,
    InstanceRows,
    ReviewStatus,
    assign_ids,
    create_instance,
    encode_shape,
)
from coseg.review.online_learner import TrainingSnapshot
from coseg.review.run_reader import MAX_EXAMPLES_PER_CLASS, FinishedRun
from coseg.review.training_cache import AcceptedImage
from coseg.store import corrections
from coseg.store.corrections import Correction

MAX_CACHED_ANNOTATIONS = 32  # the others are reloaded from disk
MAX_TRAINING_IMAGES = 24  # or two for each class, if that is more; the workflow trains on more
MAX_OBJECT_SIZE_RATIO = 1.5  # between the accepted instances' typical size and `object_size`
MIN_DETECTION_SIZE = 0.09  # of the image's side; detecting smaller objects takes over 0.5 s for each image
MAX_UNDO_STEPS = 200
MAX_DECODED_UNDO_STEPS = 16  # the newest steps hold their masks; older ones only the correction's bytes


@dataclass(frozen=True, slots=True)
class _CorrectionRecord:
    """The metadata of an image's correction file."""

    file_path: Path
    checksum: str
    is_from_review: bool  # if so, it holds exact instance masks
    action_count: int
    acceptance_order: int


class ReviewState:
    """The annotations and class edits of `run`. Images are identified by their relative paths."""

    def __init__(self, run: FinishedRun) -> None:
        self.run, self.output_directory, self.summaries = run, run.config.out, run.summaries
        self.class_edits = corrections.load_class_edits(self.output_directory)
        self.object_size = run.object_size
        self.annotations: OrderedDict[str, ImageAnnotation] = OrderedDict()  # an LRU cache
        self._corrections: dict[str, _CorrectionRecord] = {}
        self._instance_sizes: dict[str, list[float]] = {}  # as fractions of the image's side
        self._epoch = 0
        self._snapshot: TrainingSnapshot | None = None
        stored_corrections = corrections.load_corrections(self.output_directory)
        records = list(map(run.get_image_record, self.summaries))
        image_index = corrections.ImageIndex(
            run.image_directory, records, (record.digest for record in records)
        )
        for file_path, record in corrections.match_corrections(stored_corrections, image_index).items():
            self._register_correction(record.path, file_path, stored_corrections[file_path])

    @property
    def class_names(self) -> dict[int, str]:
        """The name of each class id that remains after merges and drops."""
        run_names, edits = self.run.store.class_mapping.names, self.class_edits
        corrected_ids = {
            class_id for path in self._corrections for class_id in self.summaries[path].class_ids
        }
        class_ids = {*map(edits.resolve_id, [*run_names, *edits.added, *corrected_ids])} - {0}
        return {
            class_id: edits.names.get(class_id) or run_names.get(class_id) or make_automatic_name(class_id)
            for class_id in sorted(class_ids)
        }

    @property
    def detection_size(self) -> float | None:
        """`object_size`, but at least MIN_DETECTION_SIZE or the run's size, whichever is smaller.

        Detection at a higher resolution is left to the next run.
        """
        min_size = min(self.run.object_size or MIN_DETECTION_SIZE, MIN_DETECTION_SIZE)
        return self.object_size and max(self.object_size, min_size)

    @property
    def has_unsaved_changes(self) -> bool:
        """Whether the corrections or the class edits differ from those that the run used."""
        plan = self.run.plan
        run_checksums = {
            self.output_directory / name: checksum for name, checksum in plan.correction_checksums.items()
        }
        checksums = {record.file_path: record.checksum for record in self._corrections.values()}
        return self.class_edits != plan.class_edits or checksums != run_checksums

    @property
    def acceptance_history(self) -> list[tuple[int, int]]:
        """The sorted (acceptance order, action count) of the images that were accepted in a review."""
        return sorted(
            (record.acceptance_order, record.action_count)
            for path, record in self._corrections.items()
            if record.is_from_review and self.summaries[path].state == "accepted"
        )

    def get_annotation(self, image_path: str) -> ImageAnnotation:
        """Return the last edited or displayed annotation of `image_path`, or else the published one."""
        if image_path not in self.annotations:
            annotation = ImageAnnotation(self.load_instances(image_path), self.summaries[image_path].state)
            if record := self._corrections.get(image_path):
                annotation = replace(
                    annotation, action_count=record.action_count, acceptance_order=record.acceptance_order
                )
            self.cache_annotation(image_path, annotation)
        self.annotations.move_to_end(image_path)
        return self.annotations[image_path]

    def cache_annotation(self, image_path: str, annotation: ImageAnnotation) -> None:
        """Hold `annotation` in memory, and update the summary of `image_path`."""
        self.annotations[image_path] = annotation
        while len(self.annotations) > MAX_CACHED_ANNOTATIONS:
            self.annotations.popitem(last=False)
        self.summaries[image_path] = replace(
            self.summaries[image_path],
            state=annotation.state,
            class_ids=tuple(sorted({instance.category for instance in annotation.instances})),
            instance_count=len(annotation.instances),
        )

    def load_instances(self, image_path: str) -> InstanceRows:
        """Read the instances of `image_path`, with new ids, from a review's correction or else the run."""
        record = self._corrections.get(image_path)
        if not record or not record.is_from_review:
            return assign_ids(self.run.load_published_instances(image_path))
        with wrap_file_errors(record.file_path):
            correction = corrections.read_correction(record.file_path)
            instances = correction.rasterise_shapes(self.run.get_image_record(image_path)).instances or ()
        return tuple(
            create_instance(instance.category, instance.cropped_mask)
            for instance in instances
            if instance.mask is not None
        )

    def read_correction_bytes(self, image_path: str) -> bytes | None:
        """Return the content of the correction file of `image_path`, or None if it has none."""
        record = self._corrections.get(image_path)
        return record.file_path.read_bytes() if record else None

    def encode_annotation(self, image_path: str, annotation: ImageAnnotation) -> bytes:
        """Return the content of the correction file that stores `annotation`."""
        assert annotation.state != "open"
        image, record = self.run.get_input(image_path).image, self._corrections.get(image_path)
        if "digest" not in image.cache:
            image.cache["digest"] = hash_pixels(image.pixels)
        # Without `sources`, an export that was edited earlier would be imported again and override this.
        sources = corrections.read_correction(record.file_path).sources if record else {}
        return corrections.encode_correction(
            Correction(
                photo=image_path,
                sha256=self.run.get_image_record(image_path).digest,
                pixels_sha256=image.cache["digest"],
                shapes=list(map(encode_shape, annotation.instances)),
                sources=sources,
                state=annotation.state,
                actions=annotation.action_count,
                turn=annotation.acceptance_order,
                time=time.time(),
            )
        )

    def write_correction(
        self, image_path: str, annotation: ImageAnnotation | None, content: bytes | None
    ) -> None:
        """Write `content` as the correction of `image_path`, or delete the correction if it is None.

        `annotation` is the resulting annotation, or None to load it from disk.
        """
        record, was_accepted = (
            self._corrections.get(image_path),
            self.summaries[image_path].state == "accepted",
        )
        if record:
            file_path = record.file_path
        else:
            image_record = self.run.get_image_record(image_path)
            file_path = corrections.get_correction_path(self.output_directory, image_record)
        with wrap_file_errors(file_path):
            if record and not record.is_from_review:
                corrections.back_up_superseded(self.output_directory, file_path, file_path.read_bytes())
            if content is None:
                files.remove_durably(file_path)
                self._corrections.pop(image_path, None)
                self._instance_sizes.pop(image_path, None)
            else:
                files.write_bytes(file_path, content, durable=True)
                self._register_correction(image_path, file_path, corrections.read_correction(file_path))
        self.annotations.pop(image_path, None)
        annotation = annotation or self.get_annotation(image_path)
        self.cache_annotation(image_path, annotation)
        if was_accepted:
            self._epoch += 1
            self._snapshot = None
        if annotation.state == "accepted":
            self._snapshot = None
            self._add_gallery_examples(image_path, annotation.instances)

    def write_class_edits(self, class_edits: ClassEdits) -> None:
        corrections.save_class_edits(self.output_directory, class_edits)
        self.class_edits, self._snapshot = class_edits, None

    def get_training_snapshot(self) -> TrainingSnapshot | None:
        """Return the current training data, or None if the run is not trainable or has used all of it."""
        if not self.run.is_trainable or self._snapshot:
            return self._snapshot
        acceptance_orders = {path: record.acceptance_order for path, record in self._corrections.items()}
        accepted_paths = [path for path, summary in self.summaries.items() if summary.state == "accepted"]
        accepted_paths.sort(key=lambda path: -acceptance_orders.get(path, 0))  # the newest first
        self._update_object_size(accepted_paths)
        if not self.detection_size or not any(map(self._has_new_correction, accepted_paths)):
            return None
        edit_table = tuple(self.class_edits.build_lookup_table())
        class_ids_by_path = {
            path: np.array(
                [edit_table[class_id] for class_id in self.summaries[path].class_ids if edit_table[class_id]],
                int,
            )
            for path in accepted_paths
        }
        class_ids = frozenset(class_id for ids in class_ids_by_path.values() for class_id in ids.tolist())
        sample_paths = sample_stratified(class_ids_by_path, max(MAX_TRAINING_IMAGES, 2 * len(class_ids)))
        images = tuple(map(self._make_accepted_image, sample_paths))
        self._snapshot = TrainingSnapshot(
            images, len(accepted_paths), class_ids, edit_table, self.detection_size, self._epoch
        )
        return self._snapshot

    def _update_object_size(self, accepted_paths: list[str]) -> None:
        """Estimate `object_size` if it is unknown, or inaccurate while most images have measured sizes."""
        sizes = [size for path in accepted_paths for size in self._instance_sizes.get(path, ())]
        if not (typical_size := SizeStatistics(sizes).compute_typical_size()):
            return
        if not self.object_size:
            self.object_size = typical_size
            return
        measured_count = sum(path in self._instance_sizes for path in accepted_paths)
        size_ratio = max(typical_size / self.object_size, self.object_size / typical_size)
        if 2 * measured_count > len(accepted_paths) and size_ratio > MAX_OBJECT_SIZE_RATIO:
            self.object_size = typical_size

    def _has_new_correction(self, image_path: str) -> bool:
        """Return whether `image_path` has a correction that the run did not use."""
        if not (record := self._corrections.get(image_path)):
            return False
        relative_path = record.file_path.relative_to(self.output_directory).as_posix()
        return record.checksum != self.run.plan.correction_checksums.get(relative_path)

    def _make_accepted_image(self, image_path: str) -> AcceptedImage:
        is_new, key = self._has_new_correction(image_path), self.run.keys[image_path]
        is_trained_on = not is_new and self.run.resolver.has_training_instances(key)
        checksum = None if is_trained_on else self._corrections[image_path].checksum
        annotation = self.annotations.get(image_path)
        loader = (lambda: annotation.instances) if annotation else partial(self.load_instances, image_path)
        return AcceptedImage(image_path, checksum, loader)

    def _add_gallery_examples(self, image_path: str, instances: InstanceRows) -> None:
        """Make the last of `instances` in each class the first example of that class."""
        for class_id, instance in {instance.category: instance for instance in instances}.items():
            examples = [(image_path, instance.cropped_mask.box_xywh)]
            other_examples = [
                other for other in self.run.examples.get(class_id, []) if other[0] != image_path
            ]
            self.run.examples[class_id] = [*examples, *other_examples][:MAX_EXAMPLES_PER_CLASS]

    def _register_correction(self, image_path: str, file_path: Path, correction: Correction) -> None:
        is_from_review, summary = correction.state != "edited", self.summaries[image_path]
        self._corrections[image_path] = _CorrectionRecord(
            file_path, files.hash_file(file_path), is_from_review, correction.actions, correction.turn
        )
        if is_from_review:
            extents = (np.ptp(shape.points, axis=0) + 1 for shape in correction.shapes)
            self._instance_sizes[image_path] = [
                float(np.prod(extent) / (summary.width * summary.height)) ** 0.5 for extent in extents
            ]
            status: ReviewStatus = "draft" if correction.state == "draft" else "accepted"
            self.summaries[image_path] = replace(
                summary,
                state=status,
                class_ids=tuple(sorted(correction.class_ids)),
                instance_count=len(correction.shapes),
            )


class _ImageCheckpoint(NamedTuple):
    """The arguments of `ReviewState.write_correction` that restore an image."""

    path: str
    annotation: ImageAnnotation | None
    content: bytes | None


class _Checkpoint(NamedTuple):
    class_edits: ClassEdits
    image: _ImageCheckpoint | None  # None if the action changed only the classes


class UndoHistory:
    """Applies edits to `state`, and records checkpoints to undo and redo them."""

    def __init__(self, state: ReviewState) -> None:
        self._state = state
        self.undo_stack: deque[_Checkpoint] = deque(maxlen=MAX_UNDO_STEPS)
        self.redo_stack: deque[_Checkpoint] = deque(maxlen=MAX_UNDO_STEPS)

    def apply_edit(
        self,
        class_edits: ClassEdits,
        image_path: str | None = None,
        annotation: ImageAnnotation | None = None,
    ) -> None:
        """Save `class_edits` and, if given, the `annotation` of `image_path`, as one undo step."""
        image = None
        if image_path and annotation:
            content = self._state.encode_annotation(image_path, annotation)
            image = _ImageCheckpoint(image_path, annotation, content)
        self.undo_stack.append(self._restore_checkpoint(_Checkpoint(class_edits, image)))
        self.redo_stack.clear()
        self._release_old_masks()

    def step_history(self, is_undo: bool) -> str | None:
        """Undo or redo one step, and return the path of the changed image, if any."""
        source, target = (self.undo_stack, self.redo_stack) if is_undo else (self.redo_stack, self.undo_stack)
        if not source:
            raise CosegError(f"there is nothing to {'undo' if is_undo else 'redo'}")
        target.append(self._restore_checkpoint(source[-1]))  # popped only once the write has succeeded
        image = source.pop().image
        return image.path if image else None

    def _release_old_masks(self) -> None:
        """Drop the annotation of the step that exceeds MAX_DECODED_UNDO_STEPS, if its bytes restore it."""
        if len(self.undo_stack) > MAX_DECODED_UNDO_STEPS:
            index = -MAX_DECODED_UNDO_STEPS - 1
            class_edits, image = self.undo_stack[index]
            if image and image.annotation and image.annotation.action_count:
                self.undo_stack[index] = _Checkpoint(class_edits, image._replace(annotation=None))

    def _restore_checkpoint(self, checkpoint: _Checkpoint) -> _Checkpoint:
        """Write `checkpoint` to the state, and return the checkpoint that reverses this."""
        state, previous_image = self._state, None
        if checkpoint.image:
            path = checkpoint.image.path
            previous_image = _ImageCheckpoint(
                path, state.get_annotation(path), state.read_correction_bytes(path)
            )
        previous = _Checkpoint(state.class_edits, previous_image)
        # A class is added before the correction and removed after it, so no file refers to a missing class.
        if len(checkpoint.class_edits.added) > len(state.class_edits.added):
            state.write_class_edits(checkpoint.class_edits)
        if checkpoint.image:
            state.write_correction(*checkpoint.image)
        if checkpoint.class_edits != state.class_edits:
            state.write_class_edits(checkpoint.class_edits)
        return previous
