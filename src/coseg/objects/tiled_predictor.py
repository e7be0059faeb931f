"""Prompt the segmenter on tiles of an image, of a size that suits its objects."""

from collections.abc import Callable
from threading import Lock

import cv2
import numpy as np
from numpy.typing import ArrayLike

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import (
    box_to_slices,
    crop_mask,
    intersect_boxes,
    merge_boxes,
    pad_box,
    point_to_box,
    remove_small_components,
    scale_box,
)
from coseg.core.structures import BoxXYXY, ClassIndex, Point
from coseg.features.backbones.protocols import ImageEmbedding, MaskLogits, PromptableSegmenter
from coseg.objects.inputs import LazyImage, split_into_tiles
from coseg.objects.memo import QuantisedEmbedding, hash_inputs

TILE_SIDE = 44  # backbone patches
TILE_OVERLAP_FRACTION = 0.08  # of a tile's side
MIN_COMPONENT_AREA_FRACTION = 0.05  # of a mask's largest component
STABILITY_LOGIT_OFFSET = 1.0


class TiledPredictor:
    """Prompts and masks are in pixels of `canvas_shape`. A tile is encoded when it is first prompted.

    The tiles suit the patches of `grid_shape`. If that is None, the whole image is one tile.
    Predictions have `predicted_ious` and `stability_scores`, and omit empty masks. Those of points and
    boxes are kept in the image's memo.
    """

    def __init__(
        self,
        segmenter: PromptableSegmenter,
        image: LazyImage,
        canvas_shape: image_ops.Shape,
        grid_shape: image_ops.Shape | None,
    ) -> None:
        self._segmenter, self._image, self._canvas_shape = segmenter, image, canvas_shape
        tile_side = TILE_SIDE * canvas_shape[0] / grid_shape[0] if grid_shape else max(canvas_shape)
        margin = round(TILE_OVERLAP_FRACTION * tile_side)
        self.tiles = [
            pad_box(tile, margin, canvas_shape) for tile in split_into_tiles(canvas_shape, tile_side)
        ]
        self._embeddings: dict[BoxXYXY, ImageEmbedding] = {}

    def encode_tiles(self) -> list[QuantisedEmbedding]:
        return [self._encode_tile(tile) for tile in self.tiles]

    def predict_from_point(self, point: Point) -> Instances[ClassIndex]:
        """Return the candidate masks for the object at `point`."""
        tile = self._find_tile(point_to_box(point))

        def decode_masks(embedding: ImageEmbedding) -> MaskLogits:
            prompt = _normalise_coordinates(np.add(point, 0.5), tile)
            logits, predicted_ious = self._segmenter.predict_from_points(embedding, prompt)
            return logits[0], predicted_ious[0]

        return self._predict_memoised(point, tile, decode_masks)

    def predict_from_box(self, box: BoxXYXY) -> Instances[ClassIndex]:
        """Return at most one mask, for the object in `box`."""
        tile = self._find_tile(box)
        prompt = _normalise_coordinates(box, tile).reshape(1, 4)
        return self._predict_memoised(
            box, tile, lambda embedding: self._segmenter.predict_from_boxes(embedding, prompt)
        )

    def predict_from_clicks(self, anchor: Point, click: Point, is_positive: bool) -> Instances[ClassIndex]:
        """Return at most one mask, for the object at `anchor`. It contains `click` if that `is_positive`."""
        tile = self._find_tile(merge_boxes([point_to_box(anchor), point_to_box(click)]))
        points = _normalise_coordinates(np.add([anchor, click], 0.5), tile)
        logits, predicted_ious = self._segmenter.predict_from_clicks(
            self._get_embedding(tile), points, np.array([True, is_positive])
        )
        return self._threshold_logits(logits, predicted_ious, tile)

    def _find_tile(self, box: BoxXYXY) -> BoxXYXY:
        """Return the tile that contains `box` nearest its centre, or else the whole canvas."""
        candidates = [tile for tile in self.tiles if intersect_boxes(tile, box) == box]
        canvas_box = (0, 0, self._canvas_shape[1], self._canvas_shape[0])
        return min(candidates, key=lambda tile: np.square(np.subtract(tile, box)).sum(), default=canvas_box)

    def _predict_memoised(
        self, prompt: Point | BoxXYXY, tile: BoxXYXY, decode_masks: Callable[[ImageEmbedding], MaskLogits]
    ) -> Instances[ClassIndex]:
        key, memo = hash_inputs(*self._canvas_shape, *tile, *prompt), self._image.memo.predictions
        if key not in memo:
            memo[key] = self._threshold_logits(*decode_masks(self._get_embedding(tile)), tile)
        return memo[key]

    def _get_embedding(self, tile: BoxXYXY) -> ImageEmbedding:
        if tile not in self._embeddings:
            self._embeddings[tile] = self._encode_tile(tile).dequantise_arrays()
        return self._embeddings[tile]

    def _encode_tile(self, tile: BoxXYXY) -> QuantisedEmbedding:
        box, cache = scale_box(tile, self._canvas_shape, self._image.shape), self._image.cache
        with cache.setdefault(("embedding lock", box), Lock()):  # another thread may be encoding this tile
            if ("embedding", box) not in cache:
                crop = np.ascontiguousarray(self._image.pixels[box_to_slices(box)])
                cache["embedding", box] = QuantisedEmbedding.from_embedding(
                    self._segmenter.encode_image(crop)
                )
        embedding: QuantisedEmbedding = cache["embedding", box]
        return embedding

    def _threshold_logits(
        self, logits: np.ndarray, predicted_ious: np.ndarray, tile: BoxXYXY
    ) -> Instances[ClassIndex]:
        """Convert (n, h, w) `logits` that span `tile` to masks on the canvas."""
        masks, ious, stability_scores = [], [], []
        for mask_logits, predicted_iou in zip(logits, predicted_ious.tolist(), strict=True):
            upsampled = cv2.resize(mask_logits.astype(np.float32), (tile[2] - tile[0], tile[3] - tile[1]))
            if mask := crop_mask(tile[0], tile[1], upsampled > 0):
                masks.append(remove_small_components(mask, MIN_COMPONENT_AREA_FRACTION))
                ious.append(predicted_iou)
                inner_area = np.count_nonzero(mask_logits > STABILITY_LOGIT_OFFSET)
                stability_scores.append(inner_area / np.count_nonzero(mask_logits > -STABILITY_LOGIT_OFFSET))
        return Instances(self._canvas_shape, masks, predicted_ious=ious, stability_scores=stability_scores)


def _normalise_coordinates(coordinates: ArrayLike, tile: BoxXYXY) -> np.ndarray:
    """Return (n, 2) float32: the x, y `coordinates` as fractions of `tile`."""
    top_left, bottom_right = np.reshape(tile, (2, 2))
    return ((np.reshape(coordinates, (-1, 2)) - top_left) / (bottom_right - top_left)).astype(np.float32)
