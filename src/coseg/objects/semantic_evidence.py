"""Adjust proposal scores by the semantic mask.

The region segmenter is fitted to every image, so it covers views that a few annotations miss. But it misses
objects that span few of its patches, and merges those that touch. An annotated image's semantic mask is its
annotation, so the scorer cannot learn how far to trust it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import compute_mask_ious, find_class_components
from coseg.core.structures import ClassIndex
from coseg.objects.proposal_features import get_feature

TRUST_RAMP = (2.5, 5.0)  # scene patches across a typical object, over which the trust rises from 0 to 1
MAX_BLEND_WEIGHT = 0.45  # of the semantic mask in the dense head's class scores
MAX_REGION_QUALITY = 0.85  # stands for predicted IoU × stability, in a proposal that equals a component
MAX_WINNER_SUPPORT = 0.3  # the score that lying on the semantic mask gives a winner by itself
MIN_COVERED_FRACTION = 0.2  # of a proposal, for the classes under it to count


def compute_trust(patches_per_object_side: float) -> float:
    return float(np.interp(patches_per_object_side, TRUST_RAMP, (0, 1)))


@dataclass(frozen=True)
class SemanticEvidence:
    label_map: np.ndarray  # class indices on the canvas
    trust: float  # 0..1

    @classmethod
    def from_mask(cls, semantic_mask: np.ndarray, canvas_shape: image_ops.Shape, trust: float) -> Self:
        return cls(image_ops.resize_label_map(semantic_mask, canvas_shape), trust)

    def adjust_proposals(self, proposals: Instances[ClassIndex]) -> Instances[ClassIndex]:
        """Raise the scores of `proposals` that equal a component, and lower those that span two classes."""
        ious = np.zeros(len(proposals))
        components = [mask for _, mask in find_class_components(self.label_map)]
        for index, _, iou in compute_mask_ious(proposals.masks, components):
            ious[index] = max(ious[index], iou)
        quality = np.maximum(get_feature(proposals.features, "quality"), 0.1)
        gains = np.sqrt(np.maximum(MAX_REGION_QUALITY * self.trust * ious / quality, 1))
        largest, total = self._measure_coverage(proposals)
        purity = np.where(total > MIN_COVERED_FRACTION, largest / np.maximum(total, 1e-6), 1)
        return proposals.replace_columns(scores=np.minimum(proposals.scores * gains * purity**self.trust, 1))

    def adjust_winners(self, winners: Instances[ClassIndex]) -> Instances[ClassIndex]:
        """Raise the scores of `winners` on the mask. Before the auction, that would favour their parts."""
        support = self._measure_coverage(winners)[0] * winners.class_scores.max(1).clip(0, 1)
        scores = winners.scores + (1 - winners.scores) * MAX_WINNER_SUPPORT * self.trust * support
        return winners.replace_columns(scores=scores)

    def _measure_coverage(self, instances: Instances[ClassIndex]) -> np.ndarray:
        """Return (2, n): the fraction of each instance under its largest class, and under all classes."""
        fractions = (
            np.bincount(self.label_map[mask.roi][mask.pixels], minlength=2)[1:] / mask.area
            for mask in instances.masks
        )
        return np.reshape([(row.max(), row.sum()) for row in fractions], (-1, 2)).T
