"""The instances of one image: annotations, proposals and detections alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from compression import zstd
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from coseg.core import image_ops
from coseg.core.classes import ClassEdits, ClassMapping
from coseg.core.masks import CroppedMask, pack_masks, unpack_masks
from coseg.core.structures import BACKGROUND, ClassId, ClassIndex, Instance


class Columns(TypedDict, total=False):
    """The optional columns of `Instances`, whose properties describe them."""

    categories: ArrayLike
    scores: ArrayLike
    is_box: ArrayLike
    predicted_ious: ArrayLike
    stability_scores: ArrayLike
    is_coarse: ArrayLike
    features: ArrayLike
    class_scores: ArrayLike
    embeddings: ArrayLike


# An empty list would be float64. The other columns keep the precision that they are given in.
_COLUMN_TYPES = {"categories": int, "is_box": bool, "is_coarse": bool}
_COLUMN_DEFAULTS = {
    "categories": BACKGROUND,
    "scores": 1.0,
    "is_box": False,
    "is_coarse": False,
    "predicted_ious": 0.0,
    "stability_scores": 0.0,
}


class Instances[Category: int]:
    """An immutable table with a row for each of the `masks`, which lie in an image of `image_shape`.

    `Category` is ClassIndex or ClassId. Indexing selects rows, and iterating yields `Instance` views.
    """

    def __init__(
        self, image_shape: image_ops.Shape, masks: Iterable[CroppedMask] = (), **columns: Unpack[Columns]
    ) -> None:
        self.image_shape: image_ops.Shape = tuple(image_shape[:2])
        self.masks: Sequence[CroppedMask] = list(masks)
        self._columns: dict[str, Any] = {
            name: np.asarray(values, _COLUMN_TYPES.get(name)) for name, values in columns.items()
        }
        for name, values in self._columns.items():
            if values.shape[:1] != (len(self),):
                raise ValueError(
                    f"`{name}` must have {len(self)} rows, one for each mask, not the shape {values.shape}"
                )

    @classmethod
    def from_rows(
        cls, image_shape: image_ops.Shape, rows: Sequence[Instance[Category]]
    ) -> Instances[Category]:
        return cls(
            image_shape,
            [row.cropped_mask for row in rows],
            categories=[row.category for row in rows],
            scores=[row.score for row in rows],
            is_box=[row.mask is None for row in rows],
        )

    @property
    def categories(self) -> np.ndarray:
        """(n,) class indices or class ids; BACKGROUND for an instance that has no class."""
        return self._get_column("categories")

    @property
    def scores(self) -> np.ndarray:
        """(n,) 0..1. Before classification, it is the proposal scorer's."""
        return self._get_column("scores")

    @property
    def is_box(self) -> np.ndarray:
        """(n,) bool: whether only a box was annotated, which the mask then fills."""
        return self._get_column("is_box")

    @property
    def predicted_ious(self) -> np.ndarray:
        """(n,): the promptable segmenter's own estimate of each mask's IoU; 0 for other masks."""
        return self._get_column("predicted_ious")

    @property
    def stability_scores(self) -> np.ndarray:
        """(n,) 0..1: how little the segmenter's mask changes with its threshold; 0 for other masks."""
        return self._get_column("stability_scores")

    @property
    def is_coarse(self) -> np.ndarray:
        """(n,) bool: the proposals whose boundary has only the resolution of the patches."""
        return self._get_column("is_coarse")

    @property
    def features(self) -> np.ndarray:
        """(n, features) float32: the proposal features."""
        return self._get_column("features")

    @property
    def class_scores(self) -> np.ndarray:
        """(n, K): near 1 for the class of each mask, and near 0 for the others."""
        return self._get_column("class_scores")

    @property
    def embeddings(self) -> np.ndarray:
        """(n, d) float16: of a proposal's patches, or of a winner's crop."""
        return self._get_column("embeddings")

    def _get_column(self, name: str) -> np.ndarray:
        if name in self._columns:
            return self._columns[name]
        if name not in _COLUMN_DEFAULTS:
            raise ValueError(f"these instances have no `{name}`, only {sorted(self._columns)}")
        return np.full(len(self), _COLUMN_DEFAULTS[name])

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, selector: Sequence[int] | np.ndarray | slice) -> Instances[Category]:
        """Select rows by a slice, a list of indices or a bool array."""
        indices = np.arange(len(self))[selector]
        columns: dict[str, Any] = {name: values[indices] for name, values in self._columns.items()}
        return Instances(self.image_shape, [self.masks[index] for index in indices.tolist()], **columns)

    def __iter__(self) -> Iterator[Instance[Category]]:
        embeddings = self._columns.get("embeddings", [None] * len(self))
        rows = zip(
            self.masks, self.categories.tolist(), self.is_box, self.scores.tolist(), embeddings, strict=True
        )
        for mask, category, is_box, score, embedding in rows:
            yield Instance(category, mask.box_xyxy, None if is_box else mask.pixels, score, embedding)

    def replace_columns(self, **columns: Unpack[Columns]) -> Instances[Category]:
        merged_columns: dict[str, Any] = {**self._columns, **columns}
        return Instances(self.image_shape, self.masks, **merged_columns)

    def replace_masks(
        self, masks: Iterable[CroppedMask], image_shape: image_ops.Shape
    ) -> Instances[Category]:
        """Return the same rows with other `masks`, none of which is a bare box."""
        columns: dict[str, Any] = {name: values for name, values in self._columns.items() if name != "is_box"}
        return Instances(image_shape, masks, **columns)

    def concatenate(self, *others: Instances[Category]) -> Instances[Category]:
        """Append the rows of `others`, which must be in the same `image_shape`."""
        parts = [self, *others]
        if len(shapes := {part.image_shape for part in parts}) > 1:
            raise ValueError(
                f"instances must have one `image_shape` to be concatenated, not {sorted(shapes)}"
            )
        parts = [part for part in parts if part] or [self]
        names = dict.fromkeys(name for part in parts for name in part._columns)
        columns: dict[str, Any] = {
            name: np.concatenate([part._get_column(name) for part in parts]) for name in names
        }
        return Instances(self.image_shape, [mask for part in parts for mask in part.masks], **columns)

    def to_label_map(self) -> np.ndarray:
        """Return (height, width) uint8 categories. Later rows cover earlier ones."""
        label_map = np.zeros(self.image_shape, np.uint8)
        for mask, category in zip(self.masks, self.categories.tolist(), strict=True):
            np.copyto(label_map[mask.roi], category, where=mask.pixels)
        return label_map

    def to_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        """Serialise the table for `work/`, as arrays whose names start with `prefix`."""
        packed = pack_masks(self.masks)
        return {
            f"{prefix}image_shape": np.array(self.image_shape),
            f"{prefix}boxes": packed["boxes"],
            f"{prefix}zstd_bits": np.frombuffer(zstd.compress(packed["bits"].tobytes(), 1), np.uint8),
            **{prefix + name: values for name, values in self._columns.items()},
        }

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> Instances[Any]:
        names = sorted(name for name in Columns.__optional_keys__ if prefix + name in arrays)
        columns: dict[str, Any] = {name: arrays[prefix + name] for name in names}
        bits = np.frombuffer(zstd.decompress(arrays[f"{prefix}zstd_bits"].tobytes()), np.uint8)
        masks = unpack_masks({"boxes": arrays[f"{prefix}boxes"], "bits": bits})
        return Instances(arrays[f"{prefix}image_shape"].tolist(), masks, **columns)


class ClassLookup[Source: int, Target: int]:
    """Converts categories through a `table` of 256 values, in which a dropped class is BACKGROUND."""

    def __init__(self, table: Sequence[int]) -> None:
        self._table = np.array(table, np.uint8)

    def map_labels(self, labels: np.ndarray) -> np.ndarray:
        """Convert a label map, or any other array of categories."""
        return self._table[labels]

    def map_instances(self, instances: Instances[Source], *, keep_dropped: bool = False) -> Instances[Target]:
        """Convert `instances`. Rows of dropped classes are removed, or BACKGROUND if `keep_dropped`."""
        converted: Instances[Any] = instances.replace_columns(categories=self._table[instances.categories])
        return converted if keep_dropped else converted[converted.categories != BACKGROUND]


def build_id_lookup(class_mapping: ClassMapping) -> ClassLookup[ClassIndex, ClassId]:
    """Map a run's class indices to the ids under which they are published."""
    return ClassLookup(class_mapping.build_lookup_table())


def build_edit_lookup(edits: ClassEdits) -> ClassLookup[ClassId, ClassId]:
    """Map class ids to what they are after the user's merges and drops."""
    return ClassLookup(edits.build_lookup_table())


@dataclass(frozen=True)
class Segmentation:
    """The result for one image, at full resolution."""

    mask: np.ndarray  # (height, width) uint8 class ids
    instances: Instances[ClassId]  # which share no pixel, and together cover the mask
    confidence: float  # 0..1, for the image as a whole

    @classmethod
    def from_instances(cls, instances: Instances[ClassId], confidence: float) -> Segmentation:
        return cls(instances.to_label_map(), instances, confidence)


@dataclass(frozen=True)
class GroundTruth:
    """An image's annotation or correction in published class ids. Its maps are UNKNOWN if unannotated."""

    label_map: np.ndarray  # at full resolution
    instances: Instances[ClassId] | None  # None for scribbles, which delimit no instance
    # Only for a correction: its label map at the working size, with its boxes and points segmented.
    correction_map: np.ndarray | None = None
    is_exhaustive: bool = True  # False for an example image, which may hold other instances
