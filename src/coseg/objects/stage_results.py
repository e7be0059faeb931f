"""What the stages of `InstanceDetector` pass on, and its serialised form. Instances are on the canvas."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from coseg.core.instances import Instances
from coseg.core.structures import ClassIndex
from coseg.objects.inputs import PatchFeatures

type NamedArrays = Mapping[str, np.ndarray]
type Loaders[Result] = Sequence[Callable[[], Result]]  # one for each image; each may be called several times

NO_INSTANCES = Instances[ClassIndex]((0, 0))


@dataclass(frozen=True)
class DenseTargets:
    """A training image's input to the dense head, and its instances."""

    patches: PatchFeatures
    instances: Instances[ClassIndex]  # each with a mask, which is only an estimate where `is_box`
    boxes_xyxy: np.ndarray  # (n, 4): their boxes as annotated
    weights: np.ndarray  # (rows, columns): 1 on known patches, and 0 on ignored ones
    is_exhaustive: bool

    def to_arrays(self) -> NamedArrays:
        return {
            "tokens": self.patches.tokens,
            "colours": self.patches.colours,
            **self.instances.to_arrays("instances_"),
            "boxes_xyxy": self.boxes_xyxy,
            "weights": self.weights,
            "is_exhaustive": np.array(self.is_exhaustive),
        }

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        return cls(
            PatchFeatures(arrays["tokens"], arrays["colours"]),
            Instances.from_arrays(arrays, "instances_"),
            arrays["boxes_xyxy"],
            arrays["weights"],
            bool(arrays["is_exhaustive"]),
        )


@dataclass(frozen=True)
class ProposalTargets:
    """A training image's input to the scorer: rows for its p proposals, and then for its instances."""

    features: np.ndarray  # (p, features) float32
    embeddings: np.ndarray  # (n, d) float16
    target_ious: np.ndarray  # (n,): with the instance that matches best
    categories: np.ndarray  # (n,): that instance's class index, or BACKGROUND
    weights: np.ndarray  # (n,) float32; 0 where the target is unknown
    margins: (
        np.ndarray
    )  # in pixels: by how much each drawn mask extends beyond the segmenter's, if one matches
    is_exhaustive: bool

    def to_arrays(self) -> NamedArrays:
        return {
            "features": self.features,
            "embeddings": self.embeddings,
            "target_ious": self.target_ious,
            "categories": self.categories,
            "margins": self.margins,
            "weights": self.weights,
            "is_exhaustive": np.array(self.is_exhaustive),
        }

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        return cls(
            features=arrays["features"],
            embeddings=arrays["embeddings"],
            target_ious=arrays["target_ious"],
            categories=arrays["categories"],
            weights=arrays["weights"],
            margins=arrays["margins"],
            is_exhaustive=bool(arrays["is_exhaustive"]),
        )


@dataclass(frozen=True)
class ClassExamples:
    """An annotated image's training data for the classifier. An instance may have several rows."""

    embeddings: np.ndarray  # (n, d) float16
    class_indices: np.ndarray  # (n,) 1..K
    weights: np.ndarray  # (n,) float32

    def to_arrays(self) -> NamedArrays:
        return {"embeddings": self.embeddings, "class_indices": self.class_indices, "weights": self.weights}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        return cls(arrays["embeddings"], arrays["class_indices"], arrays["weights"])


@dataclass(frozen=True)
class Selection:
    """An image before classification. An exhaustively annotated one has no winners."""

    winners: Instances[ClassIndex]  # disjoint, with `scores`, `class_scores` and `embeddings`
    coverage: float = 1.0  # the fraction of the foreground score that the winners cover
    peak_score: float = 0.0  # the image's highest foreground score, 0..1
    examples: ClassExamples | None = None  # if the image is annotated
    prompt_masks: Instances[ClassIndex] = NO_INSTANCES  # as in `Detections`

    def to_arrays(self) -> NamedArrays:
        return {
            **self.winners.to_arrays("winners_"),
            "coverage": np.array(self.coverage),
            "peak_score": np.array(self.peak_score),
            **(self.examples.to_arrays() if self.examples else {}),
            **self.prompt_masks.to_arrays("prompt_masks_"),
        }

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        return cls(
            Instances.from_arrays(arrays, "winners_"),
            float(arrays["coverage"]),
            float(arrays["peak_score"]),
            ClassExamples.from_arrays(arrays) if "class_indices" in arrays else None,
            Instances.from_arrays(arrays, "prompt_masks_"),
        )


@dataclass(frozen=True)
class Detections:
    """The detector's output. Its array names differ from `MaskEstimate`'s, so both can share an entry."""

    instances: Instances[ClassIndex]  # with `categories` and `scores`
    confidence: float  # 0..1, for the image as a whole
    # The masks to publish for an annotated image: a row for each annotated instance, and then one for each
    # example point. Empty if it has neither a box nor such a point.
    prompt_masks: Instances[ClassIndex] = NO_INSTANCES

    def to_arrays(self) -> NamedArrays:
        return {
            **self.instances.to_arrays("instances_"),
            "confidence": np.array(self.confidence),
            **self.prompt_masks.to_arrays("prompt_masks_"),
        }

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        return cls(
            Instances.from_arrays(arrays, "instances_"),
            float(arrays["confidence"]),
            Instances.from_arrays(arrays, "prompt_masks_"),
        )
