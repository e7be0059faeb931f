"""Fit the detector's localiser, which is the dense head and the proposal scorer, to annotated images."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from coseg.method.detection import InstanceDetector
from coseg.objects import dense_head, scorer
from coseg.objects.completeness import Completeness, check_completeness
from coseg.objects.inputs import DetectionInput
from coseg.objects.stage_results import DenseTargets, Loaders, ProposalTargets
from coseg.objects.targets import compute_dense_targets, match_proposals

MAX_TRAINING_IMAGES = 96  # bounds memory
UNANNOTATED_IMAGE_COUNT = 6  # that join the example images as background
MIN_MARGIN_COUNT = 3  # of matched outlines, for their margin to be a habit


class InputMapper(Protocol):
    def __call__[Result](
        self, function: Callable[[DetectionInput], Result], keys: Sequence[str]
    ) -> dict[str, Result]:
        """Return `function` of the input of each image in `keys`, by key."""


@dataclass(frozen=True)
class TrainingKeys:
    annotated: Sequence[str]  # the images with annotated instances, exhaustive or not
    unannotated: Sequence[str]
    unverified: Collection[str] = ()  # those of `annotated` whose labels may leave objects out


def fit_localiser(
    detector: InstanceDetector, map_inputs: InputMapper, keys: TrainingKeys, class_count: int
) -> tuple[InstanceDetector, Completeness]:
    """Return `detector` with a dense head and a scorer, and which labels it found to be partial."""
    targets = map_inputs(partial(get_dense_targets, detector), keys.annotated[:MAX_TRAINING_IMAGES])
    completeness = check_completeness(
        {key: image for key, image in targets.items() if image.is_exhaustive and key in keys.unverified}
    )
    targets |= map_inputs(
        lambda image: get_dense_targets(detector, replace(image, is_exhaustive=False)),
        completeness.partial_keys,
    )
    is_from_examples = not any(image.is_exhaustive and image.instances for image in targets.values())
    if is_from_examples:
        targets |= map_inputs(
            partial(get_dense_targets, detector), keys.unannotated[:UNANNOTATED_IMAGE_COUNT]
        )
        head = dense_head.fit_head_to_examples(list(targets.values()), class_count)
        detector = replace(detector, state=replace(detector.state, dense_head=head))
    else:
        detector = fit_dense_head(
            detector, [partial(targets.__getitem__, key) for key in targets], class_count
        )
    proposal_targets = map_inputs(
        lambda image: get_proposal_targets(detector, image, targets[image.scene.key]), list(targets)
    )
    return fit_scorer(detector, list(proposal_targets.values()), class_count), completeness


def get_dense_targets(detector: InstanceDetector, detection_input: DetectionInput) -> DenseTargets:
    return compute_dense_targets(detection_input, detector.get_index(detection_input), detector.networks)


def get_proposal_targets(
    detector: InstanceDetector, detection_input: DetectionInput, targets: DenseTargets
) -> ProposalTargets:
    # A training image's semantic mask is its annotation, which would make its proposals unfairly good.
    proposals, maps = detector.propose_instances(detection_input, use_semantic_mask=False)
    return match_proposals(proposals, targets, maps.canvas)


def fit_dense_head(
    detector: InstanceDetector, targets: Loaders[DenseTargets], class_count: int
) -> InstanceDetector:
    head = dense_head.fit_dense_head(targets, class_count)
    return replace(detector, state=replace(detector.state, dense_head=head))


def fit_scorer(
    detector: InstanceDetector, targets: Sequence[ProposalTargets], class_count: int
) -> InstanceDetector:
    head, rng = detector.state.dense_head, np.random.default_rng(detector.options.seed)
    if head and head.is_from_examples:
        fitted = scorer.fit_scorer_to_examples(targets, class_count, rng)
    else:
        fitted = scorer.fit_scorer(targets, class_count, rng, detector.options.max_support_count)
    margins = np.concatenate([image.margins for image in targets])
    margin = max(0.0, float(np.median(margins))) if len(margins) >= MIN_MARGIN_COUNT else 0.0
    return replace(detector, state=replace(detector.state, scorer=fitted, boundary_margin=margin))
