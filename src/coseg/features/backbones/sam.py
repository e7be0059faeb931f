"""The SAM 2.1 promptable segmenter."""

from enum import IntEnum

import cv2
import numpy as np

from coseg.features.backbones.protocols import ImageEmbedding, MaskLogits
from coseg.features.backbones.sessions import PIXEL_MEAN, PIXEL_STD, open_session

INPUT_SIDE = 512  # pixels; the image is stretched to this square
MASK_SIDE = 128
GRID_SIDE = 32  # the side of the grid of image tokens
MASK_COUNT = 4  # one for an unambiguous prompt, then three candidates for an ambiguous one
STABILITY_LOGIT_OFFSET = 0.05
MIN_STABILITY_SCORE = 0.98
# An image embedding has these arrays, with rows in Z-order: the image tokens (GRID_SIDE², 256); their
# queries, keys and values in the first layer, each (GRID_SIDE², 8, 16); and two high-resolution maps,
# (4 GRID_SIDE², 64) and (MASK_SIDE², 32).
_ENCODER_OUTPUTS = ["cells", "queries", "keys", "values", "coarse_detail", "fine_detail"]


class PointLabel(IntEnum):
    """The role of a point in a prompt."""

    NEGATIVE = 0
    POSITIVE = 1
    TOP_LEFT = 2
    BOTTOM_RIGHT = 3


class SamPredictor:
    """A `PromptableSegmenter` that runs the serialised ONNX graphs `encoder` and `decoder`."""

    def __init__(self, encoder: bytes, decoder: bytes) -> None:
        self._encoder, self._decoder = open_session(encoder), open_session(decoder)
        self._pixel_indices = compute_z_order(MASK_SIDE)

    def encode_image(self, image: np.ndarray) -> ImageEmbedding:
        # One axis at a time, since one may shrink while the other grows.
        for size in ((INPUT_SIDE, len(image)), (INPUT_SIDE, INPUT_SIDE)):
            shrinks = size[0] < image.shape[1] or size[1] < len(image)
            image = cv2.resize(image, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)
        pixels = ((image - PIXEL_MEAN) / PIXEL_STD).transpose(2, 0, 1)[None]
        outputs = self._encoder.run(_ENCODER_OUTPUTS, {"pixels": pixels})
        return dict(zip(_ENCODER_OUTPUTS, outputs, strict=True))

    def decode_masks(self, embedding: ImageEmbedding, points: np.ndarray, labels: np.ndarray) -> MaskLogits:
        """Decode n prompts of k `points` each, (n, k, 2) as x, y fractions of the image.

        `labels` are `PointLabel`s, (n, k), or (k,) if all prompts share them.
        Return logits (n, MASK_COUNT, MASK_SIDE, MASK_SIDE) and predicted IoUs (n, MASK_COUNT).
        """
        points = np.asarray(points, np.float32)
        one_hot = np.eye(len(PointLabel), dtype=np.float32)[np.broadcast_to(labels, points.shape[:2])]
        logits = np.empty((len(points), MASK_COUNT, MASK_SIDE, MASK_SIDE), np.float32)
        predicted_ious = np.empty((len(points), MASK_COUNT), np.float32)
        # One call for each prompt: it gets its own 8-bit scales, and its data stays in the CPU cache.
        for index in range(len(points)):
            inputs = {**embedding, "points": points[index], "labels": one_hot[index]}
            z_logits, predicted_ious[index] = self._decoder.run(None, inputs)
            z_logits.take(self._pixel_indices, axis=1, out=logits[index], mode="clip")  # the default copies
        return logits, predicted_ious

    def predict_from_points(self, embedding: ImageEmbedding, points: np.ndarray) -> MaskLogits:
        prompts = np.reshape(points, (len(points), 1, 2))
        logits, predicted_ious = self.decode_masks(embedding, prompts, np.array([PointLabel.POSITIVE]))
        return logits[:, 1:], predicted_ious[:, 1:]

    def predict_from_boxes(self, embedding: ImageEmbedding, boxes_xyxy: np.ndarray) -> MaskLogits:
        prompts = np.reshape(boxes_xyxy, (len(boxes_xyxy), 2, 2))
        labels = np.array([PointLabel.TOP_LEFT, PointLabel.BOTTOM_RIGHT])
        return _select_single_masks(*self.decode_masks(embedding, prompts, labels))

    def predict_from_clicks(
        self, embedding: ImageEmbedding, points: np.ndarray, is_positive: np.ndarray
    ) -> MaskLogits:
        labels = np.where(is_positive, PointLabel.POSITIVE, PointLabel.NEGATIVE)
        return _select_single_masks(*self.decode_masks(embedding, points[None], labels))


def _select_single_masks(logits: np.ndarray, predicted_ious: np.ndarray) -> MaskLogits:
    """Select each prompt's first mask or, if that is unstable, the best of its others."""
    inner_areas = (logits[:, 0] > STABILITY_LOGIT_OFFSET).sum((1, 2))
    outer_areas = (logits[:, 0] > -STABILITY_LOGIT_OFFSET).sum((1, 2))
    is_stable = inner_areas >= MIN_STABILITY_SCORE * outer_areas
    mask_indices = np.where(is_stable, 0, 1 + predicted_ious[:, 1:].argmax(1))
    prompt_indices = np.arange(len(mask_indices))
    return logits[prompt_indices, mask_indices], predicted_ious[prompt_indices, mask_indices]


def compute_z_order(side: int) -> np.ndarray:
    """Return (side, side): each cell's index on the Z-order curve, which visits each quadrant in turn.

    In that order, attention windows whose side is a power of two, pooling and upsampling are all reshapes.
    """
    indices = np.zeros((1, 1), np.int64)
    while len(indices) < side:
        indices = np.kron([[0, 1], [2, 3]], np.full_like(indices, indices.size)) + np.tile(indices, (2, 2))
    return indices
