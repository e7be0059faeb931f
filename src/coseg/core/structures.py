"""Plain data structures that pass between the stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NewType

if TYPE_CHECKING:  # the launcher imports this module, and starts sooner without numpy
    import numpy as np
    from numpy.typing import ArrayLike

    from coseg.core.masks import CroppedMask

BACKGROUND = 0
UNKNOWN = 255
MAX_CLASSES = 254
# Images. In a set this small, a shared object is often no more similar than unrelated ones.
MAX_TINY_SET_SIZE = 2
# The `instance_size` of a run whose only examples are points, as a fraction of the image's side.
POINT_INSTANCE_SIZE = 0.1

ClassIndex = NewType("ClassIndex", int)  # 1..K, which every run assigns anew
ClassId = NewType("ClassId", int)  # what users see; stable across runs

BoxXYXY = tuple[int, int, int, int]  # left, top, right, bottom, the last two exclusive
BoxXYWH = tuple[int, int, int, int]  # left, top, width, height, as in COCO
Point = tuple[int, int]  # x, y
Arrays = Mapping[str, "ArrayLike"]
ClassNames = Mapping[int, str]  # class names by id, in order; ids that are no longer used leave gaps


def list_names_by_id(class_names: ClassNames) -> list[str]:
    """Return the names of ids 1, 2, ..., with placeholders for formats that cannot have a gap."""
    class_ids = range(1, max(class_names, default=0) + 1)
    return [class_names.get(class_id, f"unused_{class_id}") for class_id in class_ids]


@dataclass(frozen=True)
class ImageRecord:
    """One input file. A skipped file has a `problem` and no size."""

    path: str  # relative to the image directory, with forward slashes
    digest: str  # SHA-256 of the file
    width: int  # upright, at full resolution
    height: int
    group: str
    stem: str  # the relative path of its outputs without their suffix; unique in the run
    problem: str = ""


@dataclass(frozen=True, eq=False)
class Instance[Category: int]:
    """One row of `Instances`. `Category` is ClassIndex or ClassId."""

    category: Category
    box_xyxy: BoxXYXY  # inside the image, and not empty
    mask: np.ndarray | None = field(default=None, repr=False)  # bool, of the box's size; None for a bare box
    score: float = 1.0  # 0..1
    embedding: np.ndarray | None = field(default=None, repr=False)  # of its crop, if already computed
    id: int = 0  # identifies it during a review

    @cached_property
    def cropped_mask(self) -> CroppedMask:
        """The mask with its position. A bare box is filled."""
        from coseg.core.masks import CroppedMask  # loads numpy

        return (
            CroppedMask.from_box(self.box_xyxy)
            if self.mask is None
            else CroppedMask(*self.box_xyxy[:2], self.mask)
        )


@dataclass(frozen=True)
class Annotation:
    """The user's annotation of one image, on its upright pixels.

    Its categories are class indices if it comes from label files, and class ids if it is a correction.

    `mask` is (height, width) uint8: BACKGROUND, a category, or UNKNOWN. Masks and polygons leave the rest
    BACKGROUND, and scribbles leave it UNKNOWN. Ignored regions and the insides of boxes are UNKNOWN.
    `boxes` is (n, 5) int32, sorted: the category and box_xyxy.
    `points` are the category, x and y of each point that stands for the object under it.
    `instances` are at full resolution. They are None for scribbles, which delimit no instance.
    `is_exhaustive` is False for an example image, which may hold other objects: its `mask` is UNKNOWN
    outside its shapes, and its full-resolution `instances` are its boxes and masks, possibly none.
    """

    mask: np.ndarray
    boxes: np.ndarray
    points: tuple[tuple[int, int, int], ...] = ()
    instances: Sequence[Instance[int]] | None = None
    is_exhaustive: bool = True

    @property
    def has_point_examples(self) -> bool:
        return not self.is_exhaustive and any(category != BACKGROUND for category, _, _ in self.points)


@dataclass(frozen=True)
class Foregrounds:
    """The segments that an image's foregrounds cover, which the region distance compares."""

    class_indices: np.ndarray  # (n,) uint8
    areas: np.ndarray  # (n,) float32 fractions of the image
    descriptors: np.ndarray  # (n, d) float16

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"labels": self.class_indices, "areas": self.areas, "descriptors": self.descriptors}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Foregrounds:
        return cls(arrays["labels"], arrays["areas"], arrays["descriptors"])


@dataclass(frozen=True)
class Convergence:
    """The objective of each auction round so far."""

    objectives: list[float] = field(default_factory=list)
    best_round: int | None = None  # set once the auction has converged

    def to_json(self) -> dict[str, Any]:
        return {"objectives": self.objectives, "best_round": self.best_round}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Convergence:
        return cls(content["objectives"], content["best_round"])
