"""Migrate the arrays of a model of format 1, whose detector scored proposals by a forest alone."""

import numpy as np

from coseg.objects.forest import Forest
from coseg.objects.proposal_features import FEATURE_NAMES
from coseg.objects.scorer import FOREST_TARGET_RAMP, ProposalScorer

# For each input of that forest, in its order: the nearest feature of format 2, and the slope and the offset
# that convert its value. Where the two differ, those match their means and deviations on six data sets.
FEATURE_CONVERSIONS = (
    ("mean_score", 1.0, 0.0),
    ("foreground_fraction", 1.0, 0.0),
    ("core_score", 1.0, -0.12),  # from the 0.9 quantile of the scores
    ("mean_score", 0.95, 0.2),  # from their 0.1 quantile
    ("ring_score", 1.0, -0.08),
    ("ring_score", 0.65, 0.16),  # from the ring's foreground fraction
    ("mean_distance", 1.0, 0.0),
    ("ring_distance", 1.4, -0.04),
    ("distance_correlation", 1.15, -0.06),
    ("class_purity", 1.0, 0.0),
    *((name, 1.0, 0.0) for name in ("log_area", "log_aspect_ratio", "extent", "solidity", "border_fraction")),
    *((name, 1.0, 0.0) for name in ("edge_strength", "token_coherence", "token_contrast", "predicted_iou")),
    ("predicted_iou", 0.9, 0.0),  # from the stability score
    *[("support", 1.0, 0.0)] * 3,  # from the best IoU with any proposal, with a region, and with a SAM mask
    ("overlap_density", 1.0, 0.0),
    ("is_region", 1.0, 0.0),
    *[("is_coarse", 1.0, 0.0)] * 2,  # from a threshold, and from a watershed
    *[("predicted_iou", 0.3, 0.0)] * 2,  # from a box prompt, and from a point prompt
    ("prior", 0.8, 0.0),
)


def migrate_format_1(entries: dict[str, dict[str, np.ndarray]]) -> None:
    """Convert the `entries` of `arrays.npz` in place."""
    if (arrays := entries.pop("value", None)) is None:  # the model has no detector
        return
    names, slopes, offsets = zip(*FEATURE_CONVERSIONS, strict=True)
    columns, inputs = np.array([(*FEATURE_NAMES, "prior").index(name) for name in names]), arrays["measure"]
    forest = Forest(
        arrays["roots"],
        arrays["children"],
        columns[inputs].astype(np.uint8),
        np.take(slopes, inputs) * arrays["threshold"] + np.take(offsets, inputs),
        np.interp(arrays["fit"], FOREST_TARGET_RAMP, (0, 1)).astype(np.float32),
    )
    entries["scorer"] = dict(ProposalScorer(None, forest, float(arrays["trust"])).to_arrays())
    entries["places"]["is_from_examples"] = np.array(False)
    entries["scale"]["margin"] = np.array(0.0)
