"""Priors on which foregrounds an image contains: annotated boxes, and a handicap on rare foregrounds."""

import numpy as np

from coseg.core.structures import Annotation

MIN_BOX_FILL_FRACTION = 0.25  # of a box, which its object is assumed to cover
MIN_BOX_SCORE_MARGIN = 0.3  # over the background, on that fraction of the box
INVERSE_TEMPERATURE = 8.0  # converts a difference in value to log odds
MIN_AREA_RATIO = 0.02  # bounds the handicap, so that a small foreground of high confidence is retained
HANDICAP_ITERATIONS = 3


def apply_box_prior(scores: np.ndarray, annotation: Annotation | None) -> np.ndarray:
    """Return `scores` (K + 1, rows, columns) with each class raised in its boxes of `annotation`.

    A box asserts that its object is present, however low it scores. The class is raised until it exceeds
    the background by MIN_BOX_SCORE_MARGIN on MIN_BOX_FILL_FRACTION of the box.
    """
    if annotation is None:
        return scores
    adjusted = scores.copy()
    scale = np.tile(np.divide(scores.shape[:0:-1], annotation.mask.shape[::-1]), 2)
    for class_index, *box_xyxy in annotation.boxes.tolist():
        left, top, right, bottom = box_xyxy * scale
        roi = np.s_[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))]
        box_scores = scores[class_index][roi]
        margins = box_scores - scores[0][roi]
        if margins.size:
            offset = max(0.0, MIN_BOX_SCORE_MARGIN - float(np.quantile(margins, 1 - MIN_BOX_FILL_FRACTION)))
            adjusted[class_index][roi] = np.maximum(adjusted[class_index][roi], box_scores + offset)
    return adjusted


def compute_handicaps(segment_values: np.ndarray, areas: np.ndarray, rarity_cost: float) -> np.ndarray:
    """Return each label's (K + 1,) cost per unit of area, from `segment_values` (n, K + 1) and `areas` (n,).

    An image contains only some of the foregrounds, so one that wins little of it is penalised: by
    `rarity_cost` times the log ratio of the largest foreground's expected area to its own.
    """
    handicaps = np.zeros(segment_values.shape[1], np.float32)
    for _ in range(HANDICAP_ITERATIONS):
        values = segment_values - handicaps
        odds = np.exp(INVERSE_TEMPERATURE * (values - values.max(1, keepdims=True)))
        expected_areas = (areas @ (odds / odds.sum(1, keepdims=True)))[1:] + 1e-9
        area_ratios = MIN_AREA_RATIO + (1 - MIN_AREA_RATIO) * expected_areas / expected_areas.max()
        handicaps[1:] = -rarity_cost * np.log(area_ratios)
    return handicaps
