"""Refit the detector to the accepted images, and detect in the next images before they are requested.

The localiser, which is the dense head and the proposal scorer, takes seconds to fit and to apply. So it runs
in the background, and may omit the newest accepted images. The classifier is fast, and always current.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple, cast

import numpy as np

from coseg.core.instances import ClassLookup, Instances
from coseg.core.structures import ClassId, ClassIndex
from coseg.features.backbones.protocols import Networks
from coseg.method.detection import DetectorOptions, DetectorState, InstanceDetector
from coseg.method.detector_training import fit_dense_head, fit_scorer
from coseg.objects.interactive import InteractiveSegmenter
from coseg.objects.mask_refinement import upsample_instances
from coseg.objects.stage_results import NO_INSTANCES, DenseTargets, Loaders, ProposalTargets, Selection
from coseg.review.run_reader import FinishedRun
from coseg.review.training_cache import (
    AcceptedImage,
    TrainingCache,
    map_dense_targets,
    map_examples,
    map_proposal_targets,
)

MIN_USABLE_FRACTION = 0.75  # of the accepted images, that a localiser must have been fitted to
MIN_UP_TO_DATE_FRACTION = 0.9  # of the accepted images; at or above it, the localiser is not refitted
MAX_UNANNOTATED_INSTANCES = 600  # for the classifier's self-training
MAX_CACHED_SELECTIONS = 4
REVIEW_OPTIONS = DetectorOptions(
    scores_by_semantic_mask=False,  # the run's semantic masks are stale
    min_proposal_score=0.35,  # below it, a detection costs more user actions on average than it saves
    max_support_count=1000,  # fewer than in a run, since the scorer is refitted often
    rotation_count=1,
    embeds_single_class=True,
)


@dataclass(frozen=True)
class TrainingSnapshot:
    """An immutable view of the training data."""

    images: tuple[AcceptedImage, ...]  # a bounded sample of the accepted images
    accepted_count: int
    class_ids: frozenset[int]  # present in the accepted images
    edit_table: tuple[int, ...]  # maps each class id to its id after merges and drops
    object_size: float
    epoch: int  # incremented whenever an accepted image is changed or reopened

    def is_usable_for(self, current: TrainingSnapshot, lookahead: int = 0) -> bool:
        """Return whether a fit to this snapshot is usable `lookahead` accepted images after `current`."""
        is_compatible = replace(self, images=current.images, accepted_count=current.accepted_count) == current
        min_accepted_count = MIN_USABLE_FRACTION * (current.accepted_count + lookahead)
        return is_compatible and self.accepted_count >= min_accepted_count

    @property
    def edit_lookup(self) -> ClassLookup[ClassId, ClassId]:
        return ClassLookup(self.edit_table)


class _Task[Result](NamedTuple):
    snapshot: TrainingSnapshot
    future: Future[Result]


class _FittedClassifier(NamedTuple):
    snapshot: TrainingSnapshot
    detector: InstanceDetector
    is_replaced: np.ndarray  # (K,) bool: the run's classes that the user replaced by new ones in any image


class OnlineLearner:
    """Fits and applies detectors on background threads. Its methods are not thread-safe."""

    def __init__(self, run: FinishedRun, networks: Networks) -> None:
        self._run, self._networks, self._cache = run, networks, TrainingCache(run)
        self._options = replace(
            REVIEW_OPTIONS, use_auction=run.config.objects["auction"], seed=run.config.seed
        )
        self._fitting_pool, self._prefetch_pool = ThreadPoolExecutor(1), ThreadPoolExecutor(2)
        self._localisers: list[_Task[InstanceDetector]] = []  # the newest last
        self._selections: dict[str, _Task[Selection]] = {}  # by image path, at full resolution
        self._classifier: _FittedClassifier | None = None
        self._encoding_futures: list[Future[None]] = []
        self._closed = threading.Event()

    def detect_instances(self, image_path: str, snapshot: TrainingSnapshot) -> Instances[ClassId]:
        """Return the full-resolution instances of `image_path`, with their `embeddings`."""
        task = self._selections.pop(image_path, None)
        if task and task.snapshot.is_usable_for(snapshot) and not task.future.cancel():
            fitted, selection = self._get_classifier(snapshot), task.future.result()
        else:
            localiser = self._get_localiser(snapshot)
            fitted = self._get_classifier(snapshot)
            selection, task = (
                self._localise_instances(image_path, localiser),
                _Task(localiser.snapshot, Future()),
            )
            task.future.set_result(selection)
        self._cache_selection(image_path, task)

        # Zero the scores of replaced classes for instances that resemble a new class, so that it can win.
        winners, classifier = selection.winners, fitted.detector.state.classifier
        assert classifier
        new_ids = snapshot.class_ids.difference(self._run.store.class_mapping.class_ids)
        new_classes = list(map(ClassIndex, new_ids))
        is_superseded = classifier.find_similar(winners, new_classes)[:, None] & fitted.is_replaced
        winners = winners.replace_columns(class_scores=winners.class_scores * ~is_superseded)
        detections = fitted.detector.classify_instances(replace(selection, winners=winners))
        return cast(Instances[ClassId], detections.instances.replace_columns(embeddings=winners.embeddings))

    def prefetch_images(
        self,
        current_path: str,
        next_paths: Sequence[str],
        snapshot: TrainingSnapshot | None,
        object_size: float | None,
    ) -> None:
        """Start to encode `current_path` for prompts, and to localise in and encode `next_paths`."""
        for future in self._encoding_futures:
            future.cancel()
        submit = self._prefetch_pool.submit
        self._encoding_futures = [submit(self._encode_tiles, current_path, object_size)]
        for lookahead, image_path in enumerate(next_paths, 1):
            task = self._selections.get(image_path)
            if not snapshot or not snapshot.is_usable_for(snapshot, lookahead):
                continue
            if not (task and task.snapshot.is_usable_for(snapshot, lookahead)):
                localiser = self._get_localiser(snapshot, lookahead)
                self._cache_selection(
                    image_path,
                    _Task(localiser.snapshot, submit(self._localise_instances, image_path, localiser)),
                )
        self._encoding_futures += [
            submit(self._encode_tiles, image_path, object_size) for image_path in next_paths
        ]

    def schedule_fit(self, snapshot: TrainingSnapshot) -> None:
        """Start to fit a localiser, unless the last one is still being fitted or is nearly up to date."""
        if self._localisers:
            fitted_to, future = self._localisers[-1]
            is_up_to_date = fitted_to.accepted_count >= MIN_UP_TO_DATE_FRACTION * snapshot.accepted_count
            if not future.done() or (is_up_to_date and fitted_to.is_usable_for(snapshot)):
                return
        self._submit_localiser(snapshot)

    def close(self) -> None:
        self._closed.set()
        for pool in (self._prefetch_pool, self._fitting_pool):
            pool.shutdown(wait=False, cancel_futures=True)
        for pool in (self._prefetch_pool, self._fitting_pool):
            pool.shutdown()

    def _make_detector(self, snapshot: TrainingSnapshot) -> InstanceDetector:
        return InstanceDetector(self._networks, self._options, DetectorState(snapshot.object_size))

    def _encode_tiles(self, image_path: str, object_size: float | None) -> None:
        detection_input = self._run.get_input(image_path)
        InteractiveSegmenter(
            detection_input.image, detection_input.scene, self._networks, None, object_size
        ).encode_tiles()

    def _cache_selection(self, image_path: str, task: _Task[Selection]) -> None:
        self._selections[image_path] = task
        while len(self._selections) > MAX_CACHED_SELECTIONS:
            self._selections.pop(next(iter(self._selections))).future.cancel()

    def _get_localiser(self, snapshot: TrainingSnapshot, lookahead: int = 0) -> _Task[InstanceDetector]:
        usable = [task for task in self._localisers if task.snapshot.is_usable_for(snapshot, lookahead)]
        finished = [task for task in usable if task.future.done()]
        return (finished or usable or [self._submit_localiser(snapshot)])[-1]

    def _submit_localiser(self, snapshot: TrainingSnapshot) -> _Task[InstanceDetector]:
        task = _Task(snapshot, self._fitting_pool.submit(self._fit_localiser, snapshot))
        self._localisers = [*self._localisers[-1:], task]
        return task

    def _make_loaders[Result](
        self, snapshot: TrainingSnapshot, load: Callable[[AcceptedImage], Result]
    ) -> Loaders[Result]:
        def load_unless_closed(image: AcceptedImage) -> Result:
            if self._closed.is_set():
                raise InterruptedError
            return load(image)

        return [partial(load_unless_closed, image) for image in snapshot.images]

    def _count_classes(self, snapshot: TrainingSnapshot) -> int:
        published_ids = (
            snapshot.edit_table[class_id] for class_id in self._run.store.class_mapping.class_ids
        )
        return max([*snapshot.class_ids, *published_ids, 1])

    def _fit_localiser(self, snapshot: TrainingSnapshot) -> InstanceDetector:
        unfitted = self._make_detector(snapshot)

        def load_targets(image: AcceptedImage) -> DenseTargets:
            return map_dense_targets(self._cache.get_dense_targets(image, unfitted), snapshot.edit_lookup)

        def load_proposal_targets(image: AcceptedImage) -> ProposalTargets:
            return map_proposal_targets(
                self._cache.get_proposal_targets(image, detector), snapshot.edit_lookup
            )

        class_count = self._count_classes(snapshot)
        detector = fit_dense_head(unfitted, self._make_loaders(snapshot, load_targets), class_count)
        targets = [load() for load in self._make_loaders(snapshot, load_proposal_targets)]
        return fit_scorer(detector, targets, class_count)

    def _get_classifier(self, snapshot: TrainingSnapshot) -> _FittedClassifier:
        if self._classifier and self._classifier.snapshot == snapshot:
            return self._classifier
        unfitted, class_count = self._make_detector(snapshot), self._count_classes(snapshot)
        replaced_ids = set[int]()

        def load_examples(image: AcceptedImage) -> Selection:
            reviewed = self._cache.get_examples(image, unfitted)
            replaced_ids.update(snapshot.edit_lookup.map_labels(reviewed.replaced_ids).tolist())
            return Selection(NO_INSTANCES, examples=map_examples(reviewed.examples, snapshot.edit_lookup))

        annotated = (load() for load in self._make_loaders(snapshot, load_examples))
        detector = unfitted.fit_classifier(chain(annotated, self._load_run_selections(snapshot)), class_count)
        is_replaced = np.isin(1 + np.arange(class_count), list(replaced_ids))
        self._classifier = _FittedClassifier(snapshot, detector, is_replaced)
        return self._classifier

    def _load_run_selections(self, snapshot: TrainingSnapshot) -> Iterator[Selection]:
        """Yield the run's winners in images that are not accepted, with class scores by id."""
        store, remaining_count = self._run.store, MAX_UNANNOTATED_INSTANCES
        published_ids = np.array(snapshot.edit_table)[store.class_mapping.class_ids]
        class_ids = np.arange(1, self._count_classes(snapshot) + 1)
        index_to_id = (published_ids[:, None] == class_ids).astype(np.float32)
        for image_path in map(store.get_image_path, store.initial_state.sample_keys):
            if remaining_count <= 0 or self._run.summaries[image_path].state == "accepted":
                continue
            if (selection := self._run.read_selection(image_path)) and selection.winners:
                winners = selection.winners[selection.winners.scores >= self._options.min_proposal_score]
                remaining_count -= len(winners)
                winners = winners.replace_columns(class_scores=winners.class_scores @ index_to_id)
                yield Selection(winners)

    def _localise_instances(self, image_path: str, localiser: _Task[InstanceDetector]) -> Selection:
        snapshot, detection_input = localiser.snapshot, self._run.get_input(image_path)
        semantic_mask = snapshot.edit_lookup.map_labels(detection_input.semantic_mask)
        detection_input = replace(detection_input, semantic_mask=semantic_mask)
        # Build the index while the localiser is still being fitted. The image caches it.
        self._make_detector(snapshot).get_index(detection_input)
        selection = localiser.future.result().select_proposals(detection_input)
        return replace(selection, winners=upsample_instances(selection.winners, detection_input.image))
