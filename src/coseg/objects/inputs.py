"""The detector's input: the typical object size, and patch features at a resolution that suits it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import box_area, box_to_slices, pad_box, scale_box
from coseg.core.scene import Scene
from coseg.core.structures import BACKGROUND, UNKNOWN, Annotation, BoxXYXY, ClassIndex
from coseg.features.backbones.protocols import Networks
from coseg.features.patches import compute_patch_features
from coseg.objects.memo import NetworkMemo

PATCHES_PER_OBJECT_SIDE = 4.0  # for an object of the typical size
PATCH_COUNTS = (1024, 2048, 4096, 8192)  # few, so that another annotation seldom changes an image's grid
MIN_PATCH_STRIDE = 6  # pixels of the full-resolution image; a smaller stride reveals no more detail
MIN_PATCH_COUNT_RATIO = 1.5  # to the scene's own patches, for a second backbone pass to be worth its cost
EXAMPLE_SIZE_QUANTILE = 0.25  # replaces the median, since users choose conspicuous objects as examples
TILE_SIDE = 26  # patches
TILE_MARGIN = 2  # patches


@dataclass(frozen=True)
class PatchFeatures:
    """The features `token` and `colours` of a scene, on a grid of any size."""

    tokens: np.ndarray  # (rows, columns, d) int8
    colours: np.ndarray  # (rows, columns, 18) uint8

    @property
    def grid_shape(self) -> image_ops.Shape:
        return self.tokens.shape[:2]


class LazyImage:
    """An upright full-resolution image of a known `shape`, which `load_pixels` decodes on first use."""

    def __init__(self, shape: image_ops.Shape, load_pixels: Callable[[], np.ndarray]) -> None:
        self.shape, self._load_pixels = shape[:2], load_pixels
        self.memo = NetworkMemo()
        self.cache: dict[object, Any] = {}  # for results that are too large for `memo`, such as embeddings

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> LazyImage:
        return cls(pixels.shape, lambda: pixels)

    @cached_property
    def pixels(self) -> np.ndarray:
        """(height, width, 3) uint8 RGB."""
        return self._load_pixels()

    @property
    def is_loaded(self) -> bool:
        return "pixels" in self.__dict__

    def resize_to(self, shape: image_ops.Shape) -> np.ndarray:
        return image_ops.resize_array(self.pixels, shape)


@dataclass(frozen=True)
class DetectionInput:
    """One image, and what is known of it before detection."""

    image: LazyImage
    scene: Scene
    semantic_mask: np.ndarray  # the region segmenter's map of class indices, of any size
    ground_truth: Instances[ClassIndex] | None = None  # at full resolution; None if it is not annotated
    is_exhaustive: bool = False  # whether `ground_truth` has all the image's instances, or only examples

    @property
    def has_point_examples(self) -> bool:
        annotation = self.scene.annotation
        return self.ground_truth is not None and annotation is not None and annotation.has_point_examples

    @property
    def has_prompts(self) -> bool:
        """Whether any annotated instance is a box or a point, and so lacks a mask."""
        return self.has_point_examples or bool(self.ground_truth and self.ground_truth.is_box.any())

    def compute_valid_mask(self, shape: image_ops.Shape) -> np.ndarray:
        """Return a bool array of `shape`, set where the annotation shows an instance or the background."""
        if self.scene.annotation is None or self.ground_truth is None:
            return np.ones(shape, bool)
        label_map = self.scene.annotation.mask
        is_ignored = label_map != BACKGROUND
        for instance in self.ground_truth:
            roi = box_to_slices(scale_box(instance.box_xyxy, self.image.shape, label_map.shape))
            is_ignored[roi] &= instance.mask is not None and label_map[roi] == UNKNOWN
        return image_ops.resize_label_map(is_ignored.astype(np.uint8), shape) == 0


def select_patch_count(object_size: float) -> int:
    """Return the number of patches that suits `object_size`. The index depends on nothing else of it."""
    ideal_count = (PATCHES_PER_OBJECT_SIDE / object_size) ** 2
    return min(PATCH_COUNTS, key=lambda count: max(count / ideal_count, ideal_count / count))


def compute_grid_shape(image_shape: image_ops.Shape, scene: Scene, object_size: float) -> tuple[int, int]:
    """Return the rows and columns of patches that suit `object_size`, a fraction of the image's side."""
    height, width = image_shape[:2]
    if "saliency" in scene.features:
        rows, columns = scene.features["saliency"].shape
    else:  # the paper presets have no patch grid, so use that of a single tile
        rows, columns = image_ops.shrink_shape(image_shape, TILE_SIDE)
    patch_count = min(select_patch_count(object_size), height * width / MIN_PATCH_STRIDE**2)
    if patch_count < MIN_PATCH_COUNT_RATIO * rows * columns:
        return rows, columns
    rows = max(1, round((patch_count * height / width) ** 0.5))
    return rows, max(1, round(patch_count / rows))


def compute_canvas_shape(
    image_shape: image_ops.Shape, scene: Scene, grid_shape: image_ops.Shape, patch_stride: int
) -> image_ops.Shape:
    """Return the shape of the canvas: the resized image on which instances are detected."""
    return image_ops.shrink_shape(
        image_shape, max(*scene.image.shape[:2], patch_stride * max(grid_shape[:2]))
    )


def split_into_tiles(shape: image_ops.Shape, tile_side: float) -> list[BoxXYXY]:
    """Partition `shape` into equal boxes whose sides are about `tile_side`."""
    y_edges, x_edges = (
        np.linspace(0, length, max(1, round(length / tile_side)) + 1).astype(int).tolist()
        for length in shape[:2]
    )
    spans = product(pairwise(y_edges), pairwise(x_edges))
    return [(left, top, right, bottom) for (top, bottom), (left, right) in spans]


def get_scene_features(scene: Scene) -> PatchFeatures:
    return PatchFeatures(scene.features["token"], scene.features["colours"])


def extract_tiled_features(
    image: LazyImage, scene: Scene, grid_shape: tuple[int, int], networks: Networks
) -> PatchFeatures:
    """Return the features on `grid_shape`: the scene's own if they match, or else the backbone's on tiles."""
    scene_features = get_scene_features(scene)
    if grid_shape == scene_features.grid_shape:
        return scene_features
    backbone = networks.require_backbone()
    stride = backbone.patch_stride
    pixels = image.resize_to((grid_shape[0] * stride, grid_shape[1] * stride))
    tokens, colours = (
        np.zeros((*grid_shape, values.shape[2]), values.dtype)
        for values in (scene_features.tokens, scene_features.colours)
    )
    for tile in split_into_tiles(grid_shape, TILE_SIDE):
        left, top, right, bottom = padded_tile = pad_box(tile, TILE_MARGIN, grid_shape)
        crop = pixels[top * stride : bottom * stride, left * stride : right * stride]
        features = compute_patch_features(crop, backbone.embed_patches(crop, box_area(padded_tile)))
        tokens[box_to_slices(tile)] = features["token"][box_to_slices(tile, padded_tile)]
        colours[box_to_slices(tile)] = features["colours"][box_to_slices(tile, padded_tile)]
    return PatchFeatures(tokens, colours)


@dataclass
class SizeStatistics:
    """Accumulates the sizes of the annotated instances, for `DetectorState.object_size`."""

    sizes: list[float] = field(default_factory=list)  # the square root of each box's fraction of its image
    example_count: int = 0  # of `sizes`

    def add_annotation(self, annotation: Annotation) -> Annotation:
        """Record the instances of a full-resolution `annotation`, and return it."""
        self.example_count += 0 if annotation.is_exhaustive else len(annotation.instances or ())
        self.add_boxes((instance.box_xyxy for instance in annotation.instances or ()), annotation.mask.size)
        return annotation

    def add_boxes(self, boxes: Iterable[BoxXYXY], image_area: int) -> None:
        self.sizes += [(box_area(box) / image_area) ** 0.5 for box in boxes]

    def compute_typical_size(self) -> float | None:
        """Return the weighted median size, or None if no instance is annotated, as with scribbles."""
        if not self.sizes:
            return None
        # Weighted, or the small components of a class mask would outnumber its objects.
        quantile = EXAMPLE_SIZE_QUANTILE if self.example_count == len(self.sizes) else 0.5
        return float(np.quantile(self.sizes, quantile, weights=self.sizes, method="inverted_cdf"))
