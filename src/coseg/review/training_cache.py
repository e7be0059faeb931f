"""The accepted images' training data, as the workflow's stages compute it. Cached on disk to bound memory.

A review has no class indices of its own: its detector uses each class id as the index.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol, Self, cast

import numpy as np

from coseg.core import masks
from coseg.core.instances import ClassLookup, Instances
from coseg.core.structures import BACKGROUND, ClassIndex
from coseg.errors import DamagedFileError
from coseg.io import paths
from coseg.io.archive import load_archive, save_archive
from coseg.method.correction_targets import find_replaced_labels
from coseg.method.detection import InstanceDetector
from coseg.method.detector_training import get_dense_targets, get_proposal_targets
from coseg.objects.inputs import DetectionInput, select_patch_count
from coseg.objects.stage_results import (
    ClassExamples,
    DenseTargets,
    NamedArrays,
    ProposalTargets,
)
from coseg.review.annotations import InstanceRows
from coseg.review.run_reader import FinishedRun


class _Serialisable(Protocol):
    def to_arrays(self) -> NamedArrays: ...

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self: ...


@dataclass(frozen=True)
class AcceptedImage:
    """A training image, whose instances are loaded on demand."""

    path: str
    checksum: str | None  # of its correction; None if the run has already trained on this annotation
    load_instances: Callable[[], InstanceRows] = field(compare=False)


@dataclass(frozen=True)
class ReviewedExamples:
    examples: ClassExamples
    replaced_ids: np.ndarray  # the run's classes that the user has replaced by new ones in this image

    def to_arrays(self) -> NamedArrays:
        return {**self.examples.to_arrays(), "replaced_ids": self.replaced_ids}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        return cls(ClassExamples.from_arrays(arrays), arrays["replaced_ids"])


def map_dense_targets(targets: DenseTargets, lookup: ClassLookup) -> DenseTargets:
    return replace(targets, instances=lookup.map_instances(targets.instances, keep_dropped=True))


def map_proposal_targets(targets: ProposalTargets, lookup: ClassLookup) -> ProposalTargets:
    categories = lookup.map_labels(targets.categories)
    return replace(
        targets, categories=categories, target_ious=targets.target_ious * (categories != BACKGROUND)
    )


def map_examples(examples: ClassExamples, lookup: ClassLookup) -> ClassExamples:
    """Convert the classes of `examples` by `lookup`, and remove the rows of dropped classes."""
    class_indices = lookup.map_labels(examples.class_indices).astype(int)
    rows = class_indices != BACKGROUND
    return ClassExamples(examples.embeddings[rows], class_indices[rows], examples.weights[rows])


class TrainingCache:
    """Loads or computes training targets. Their class ids are those before the review's merges and drops."""

    def __init__(self, run: FinishedRun) -> None:
        self._run = run

    def get_dense_targets(self, image: AcceptedImage, detector: InstanceDetector) -> DenseTargets:
        return self._load_or_compute(
            image, detector, DenseTargets, lambda: get_dense_targets(detector, self._make_input(image))
        )

    def get_proposal_targets(self, image: AcceptedImage, detector: InstanceDetector) -> ProposalTargets:
        """Return the targets of the proposals of the first `detector` that asked for them."""

        def compute_targets() -> ProposalTargets:
            return get_proposal_targets(
                detector, self._make_input(image), self.get_dense_targets(image, detector)
            )

        return self._load_or_compute(image, detector, ProposalTargets, compute_targets)

    def get_examples(self, image: AcceptedImage, detector: InstanceDetector) -> ReviewedExamples:
        def compute_examples() -> ReviewedExamples:
            detection_input, rows = self._run.get_input(image.path), image.load_instances()
            image_shape, semantic_mask = detection_input.image.shape, detection_input.semantic_mask
            is_new_class = np.zeros(semantic_mask.shape, bool)
            for row in rows:
                if row.category not in self._run.store.class_mapping.class_ids:
                    mask = masks.rescale_mask(row.cropped_mask, image_shape, is_new_class.shape)
                    is_new_class[mask.roi] |= mask.pixels
            examples = detector.embed_examples(
                detection_input, _stack_rows(image_shape, rows), [row.embedding for row in rows]
            )
            return ReviewedExamples(examples, find_replaced_labels(semantic_mask, is_new_class))

        selection = self._run.read_selection(image.path) if image.checksum is None else None
        if selection and selection.examples and selection.examples.embeddings.any():
            return ReviewedExamples(map_examples(selection.examples, self._run.id_lookup), np.zeros(0, int))
        return self._load_or_compute(image, detector, ReviewedExamples, compute_examples)

    def _make_input(self, image: AcceptedImage) -> DetectionInput:
        detection_input = self._run.get_input(image.path)
        ground_truth = _stack_rows(detection_input.image.shape, image.load_instances())
        return replace(detection_input, ground_truth=ground_truth, is_exhaustive=True)

    def _load_or_compute[Result: _Serialisable](
        self,
        image: AcceptedImage,
        detector: InstanceDetector,
        result_type: type[Result],
        compute_result: Callable[[], Result],
    ) -> Result:
        patch_count = select_patch_count(detector.state.object_size or 1.0)
        stem = f"{self._run.keys[image.path]}-{(image.checksum or '')[:16]}-{patch_count}"
        cache_path = self._run.config.out / paths.REVIEW_TRAINING_CACHE / f"{stem}-{result_type.__name__}.npz"
        with suppress(DamagedFileError):  # a missing or corrupt file is recomputed
            return result_type.from_arrays(load_archive(cache_path)["result"])
        result = compute_result()
        save_archive(cache_path, [("result", result.to_arrays())])
        return result


def _stack_rows(image_shape: tuple[int, ...], rows: InstanceRows) -> Instances[ClassIndex]:
    return cast(Instances[ClassIndex], Instances.from_rows(image_shape, rows))
