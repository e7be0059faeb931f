"""One image with its features and its current mask: the input of the models and the algorithms.

`Scene` and `MaskEstimate` wrap arrays as they are stored, so memory and disk give the same result.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from coseg.core import image_ops, masks
from coseg.core.classes import RunClass
from coseg.core.structures import BACKGROUND, UNKNOWN, Annotation, Foregrounds, Instance

_ALL_SEGMENTS = slice(None)


@dataclass(frozen=True)
class Segments:
    """An image's superpixels and their adjacency graph."""

    index: np.ndarray  # (height, width) uint16: each pixel's segment, 0..n-1
    areas: np.ndarray  # (n,) float32 fractions of the image
    colours: np.ndarray  # (n, 3) float32: mean 8-bit Lab
    boxes: np.ndarray  # (n, 4) int32, as BoxXYXY
    edges: np.ndarray  # (m, 2) int32: the pairs of segments within rho pixels, each once
    pairwise_costs: np.ndarray  # (m,) float32: the cost of separating each pair, in fractions of the image

    def __len__(self) -> int:
        return len(self.areas)

    def average(self, values: np.ndarray, selection: np.ndarray | slice = _ALL_SEGMENTS) -> np.ndarray:
        """Return (n, d): the mean of the (rows, columns, d) map `values` over each segment in `selection`."""
        (rows, columns, channel_count), (height, width) = values.shape, self.index.shape
        pixel_counts = (self.areas * self.index.size)[selection, None]
        if (rows, columns) == (height, width):
            sums = [
                np.bincount(self.index.ravel(), values[..., channel].ravel(), len(self))
                for channel in range(channel_count)
            ]
            return (np.stack(sums, 1)[selection] / pixel_counts).astype(np.float32)
        bins = self.index.astype(np.intp)  # one for each pair of a segment and a cell
        bins *= rows * columns
        bins += np.arange(height)[:, None] * rows // height * columns
        bins += np.arange(width) * columns // width
        overlaps = np.bincount(bins.ravel(), minlength=len(self) * rows * columns).reshape(len(self), -1)
        fractions = overlaps[selection].astype(np.float32) / pixel_counts
        return fractions @ values.reshape(-1, channel_count).astype(np.float32, copy=False)

    def count_labels(self, label_map: np.ndarray) -> np.ndarray:
        """Return (n, 256): each segment's pixel count for each label of a `label_map` of any size."""
        bins = self.index.astype(np.intp) * 256 + image_ops.resize_label_map(label_map, self.index.shape)
        return np.bincount(bins.ravel(), minlength=len(self) * 256).reshape(-1, 256)

    def majority(self, labels: np.ndarray) -> np.ndarray:
        """Return (n,) uint8: each segment's most frequent value in the label map `labels`."""
        return self.count_labels(labels).argmax(1).astype(np.uint8)


@dataclass
class Scene:
    """An image at the working size. Arrays are decoded on first use."""

    key: str
    superpixel_arrays: Mapping[str, np.ndarray]  # from `compute_superpixel_arrays`
    features: Mapping[str, np.ndarray]  # those that `features.kinds` asks for
    annotation: Annotation | None = None  # at the working size
    seed: int = 0  # the run's, for random choices within one image
    memo: dict[object, np.ndarray] = field(default_factory=dict)  # a model's cache between its calls

    @cached_property
    def image(self) -> np.ndarray:
        """(height, width, 3) uint8 RGB at the working size."""
        return image_ops.decode_image(self.superpixel_arrays["image"])

    @cached_property
    def segments(self) -> Segments:
        arrays = self.superpixel_arrays
        index = image_ops.decode_image(arrays["index"])
        return Segments(
            index, arrays["areas"], arrays["colours"], arrays["boxes"], arrays["edges"], arrays["seams"]
        )

    def compute_allowed_labels(self, class_count: int) -> np.ndarray | None:
        """Return (class_count + 1, height, width) bool: where the annotation, if any, allows each label."""
        if self.annotation is None:
            return None
        label_map = self.annotation.mask
        is_unknown, is_in_box = label_map == UNKNOWN, np.zeros((class_count + 1, *label_map.shape), bool)
        for class_index, left, top, right, bottom in self.annotation.boxes:
            is_in_box[[0, class_index], top:bottom, left:right] = True
        is_exact = label_map == np.arange(class_count + 1)[:, None, None]
        return is_exact | (is_unknown & (is_in_box | ~is_in_box[0]))

    def apply_annotation(self, label_map: np.ndarray) -> np.ndarray:
        """Override a `label_map` of any size wherever the annotation is exact."""
        if self.annotation is None:
            return label_map
        exact_map = self.annotation.mask
        return np.where(
            exact_map == UNKNOWN, image_ops.resize_label_map(label_map, exact_map.shape), exact_map
        )

    def describe_foregrounds(self, label_map: np.ndarray, descriptor: str) -> Foregrounds:
        """Describe the foreground segments of `label_map`. `descriptor` is "colour" or a feature's name."""
        labels = self.segments.majority(label_map)
        is_foreground = labels > 0
        if descriptor == "colour":
            descriptors = self.segments.colours[is_foreground] / 255
        else:
            descriptors = image_ops.l2_normalise(
                self.segments.average(self.features[descriptor], is_foreground)
            )
        return Foregrounds(
            labels[is_foreground], self.segments.areas[is_foreground], descriptors.astype(np.float16)
        )

    def replace_annotation_mask(self, label_map: np.ndarray) -> Scene:
        """Return this annotated scene with `label_map` as its annotation's mask."""
        assert self.annotation
        return replace(self, annotation=replace(self.annotation, mask=label_map))


@dataclass(frozen=True)
class MaskEstimate:
    """One image's semantic mask after a round of the auction or of refinement."""

    arrays: Mapping[str, np.ndarray]  # its serialised form, whose arrays are decoded on first use

    @classmethod
    def from_mask(
        cls, mask: np.ndarray, scores: np.ndarray, objective: float, foregrounds: Foregrounds
    ) -> MaskEstimate:
        return cls(
            {
                "mask": image_ops.encode_label_map(mask),
                "scores": scores.astype(np.float16),
                "objective": np.array(objective),
                **foregrounds.to_arrays(),
            }
        )

    @cached_property
    def mask(self) -> np.ndarray:
        """(height, width) uint8 class indices at the working size."""
        return image_ops.decode_image(self.arrays["mask"])

    @cached_property
    def scores(self) -> np.ndarray:
        """(K + 1, rows, columns) float32 on a coarse grid; higher is more probable."""
        return self.arrays["scores"].astype(np.float32)

    @property
    def objective(self) -> float:
        """The image's term of Kim & Xing's equation 1."""
        return float(self.arrays["objective"])

    @property
    def foregrounds(self) -> Foregrounds:
        return Foregrounds.from_arrays(self.arrays)


@dataclass(frozen=True)
class Example:
    """A training image of a foreground model."""

    scene: Scene
    labels: np.ndarray  # a uint8 label map of any size: BACKGROUND, a class index or UNKNOWN
    seed: np.ndarray | None = None  # its label map before the first round, if it had one
    corrected: bool = False  # whether its annotation is a correction of an earlier result

    @property
    def given(self) -> bool:
        """Whether the user annotated this image."""
        return self.scene.annotation is not None


@dataclass(frozen=True)
class Seeds:
    """The label maps that the first models are fitted to."""

    class_count: int
    label_maps: dict[str, np.ndarray]  # by image key: uint8 maps of any size, which may hold UNKNOWN


@dataclass(frozen=True)
class InitialState:
    """The input of the first round."""

    run_classes: list[RunClass]  # what the class indices 1..K stand for
    sample_keys: list[str]  # the training images
    seed_maps: Mapping[str, np.ndarray]  # the first label maps of some or all training images
    correction_targets: Mapping[str, np.ndarray]  # the corrected images' label maps, the same in every round


def resize_annotation(annotation: Annotation, max_side: int) -> Annotation:
    """Reduce `annotation` so that no side exceeds `max_side`. The result has no `instances`."""
    height, width = annotation.mask.shape
    shape = image_ops.shrink_shape((height, width), max_side)
    corners = annotation.boxes[:, 1:] * np.tile([shape[1] / width, shape[0] / height], 2)
    boxes = np.column_stack([annotation.boxes[:, 0], np.floor(corners[:, :2]), np.ceil(corners[:, 2:])])
    points = tuple(
        (label, x * shape[1] // width, y * shape[0] // height) for label, x, y in annotation.points
    )
    label_map = image_ops.resize_label_map(annotation.mask, shape)
    return Annotation(label_map, boxes.astype(np.int32), points, is_exhaustive=annotation.is_exhaustive)


def make_mask_annotation(label_map: np.ndarray) -> Annotation:
    """Return an annotation that consists of `label_map` alone."""
    return Annotation(label_map, np.empty((0, 5), np.int32))


def make_component_annotation(label_map: np.ndarray) -> Annotation:
    """Return the annotation of a full-resolution `label_map`, with its connected components as instances."""
    rows = (
        Instance(label, component.box_xyxy, component.pixels)
        for label, component in masks.find_class_components(label_map)
    )
    return replace(make_mask_annotation(label_map), instances=tuple(rows))


def make_background_unknown(label_map: np.ndarray) -> np.ndarray:
    return np.where(label_map == BACKGROUND, np.uint8(UNKNOWN), label_map)


def convert_to_example(annotation: Annotation) -> Annotation:
    """Return the `annotation` of a semantic mask as that of an example image."""
    return replace(annotation, mask=make_background_unknown(annotation.mask), is_exhaustive=False)


def merge_examples(first: Annotation, second: Annotation) -> Annotation:
    """Combine two example annotations of one image. `second` has precedence, and duplicates count once."""
    second_keys = {(instance.category, instance.box_xyxy) for instance in second.instances or ()}
    instances = [row for row in first.instances or () if (row.category, row.box_xyxy) not in second_keys]
    return Annotation(
        np.where(second.mask == UNKNOWN, first.mask, second.mask),
        np.unique(np.concatenate([first.boxes, second.boxes]), axis=0),
        tuple(dict.fromkeys([*first.points, *second.points])),
        (*instances, *(second.instances or ())),
        is_exhaustive=False,
    )


def find_annotated_labels(annotation: Annotation) -> np.ndarray:
    """Return the sorted labels that `annotation` has an example of, BACKGROUND included."""
    exact_labels = np.setdiff1d(image_ops.find_present_labels(annotation.mask), UNKNOWN)
    return np.union1d(exact_labels, annotation.boxes[:, 0]).astype(int)
