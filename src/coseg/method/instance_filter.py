"""Remove the instances with a low score or a small area from an image's result."""

import numpy as np

from coseg.core.instances import GroundTruth, Instances, Segmentation
from coseg.core.masks import box_iou
from coseg.core.settings import MinScore
from coseg.core.structures import ClassId

DETECTOR_MIN_SCORE = 0.4  # `min_score: auto` for the scores of a fitted detector
SCORE_DECIMALS = 4  # as published, so that a threshold that is read from the tables keeps its instance


def resolve_min_score(min_score: MinScore, has_fitted_detector: bool) -> float:
    if min_score == "auto":
        return DETECTOR_MIN_SCORE if has_fitted_detector else 0.0
    return min_score


def filter_instances(
    segmentation: Segmentation,
    min_score: MinScore,
    min_area: int,
    has_fitted_detector: bool,
    ground_truth: GroundTruth | None = None,
) -> Segmentation:
    """Return `segmentation` without the instances below `min_score` or below `min_area` pixels.

    Those that `ground_truth` annotates always stay, and in an example image their score is 1.
    """
    instances = segmentation.instances
    is_annotated = np.zeros(len(instances), bool)
    if ground_truth:
        if ground_truth.is_exhaustive and ground_truth.instances is not None:
            return segmentation
        is_annotated = _find_annotated(instances, ground_truth)
        if ground_truth.is_exhaustive:  # an image with scribbles has the region segmenter's scores
            has_fitted_detector = False
        else:
            instances = instances.replace_columns(scores=np.where(is_annotated, 1.0, instances.scores))
    scores = np.array([round(score, SCORE_DECIMALS) for score in instances.scores.tolist()])
    areas = np.array([mask.area for mask in instances.masks])
    is_kept = (scores >= resolve_min_score(min_score, has_fitted_detector)) & (areas >= min_area)
    is_kept |= is_annotated
    if is_kept.all():
        return Segmentation(segmentation.mask, instances, segmentation.confidence)
    return Segmentation.from_instances(instances[is_kept], segmentation.confidence)


def _find_annotated(instances: Instances[ClassId], ground_truth: GroundTruth) -> np.ndarray:
    """Return (n,) bool: the instances that hold annotated pixels of their class, or best match a box."""
    rows = list(instances)
    is_annotated = np.array(
        [
            (ground_truth.label_map[mask.roi][mask.pixels] == row.category).any()
            for row, mask in zip(rows, instances.masks, strict=True)
        ],
        bool,
    )
    for box in (row for row in ground_truth.instances or () if row.mask is None):
        ious = [box_iou(row.box_xyxy, box.box_xyxy) * (row.category == box.category) for row in rows]
        if any(ious):
            is_annotated[np.argmax(ious)] = True
    return is_annotated
