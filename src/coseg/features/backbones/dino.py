"""The DINOv2 backbone."""

from functools import cache

import cv2
import numpy as np
from PIL import Image

from coseg.features.backbones.protocols import BackboneOutput
from coseg.features.backbones.sessions import PIXEL_MEAN, PIXEL_STD, open_session
from coseg.features.backbones.specs import DINO


class DinoBackbone:
    """A `Backbone` that runs the serialised ONNX `graph`."""

    embedding_width = DINO.embedding_width
    patch_stride = DINO.patch_stride

    def __init__(self, graph: bytes) -> None:
        self._session = open_session(graph)

    def embed_patches(self, image: np.ndarray, patch_count: int) -> BackboneOutput:
        (height, width), stride = image.shape[:2], self.patch_stride
        rows = min(max(1, round((patch_count * height / width) ** 0.5)), patch_count)
        columns = max(1, round(patch_count / rows))
        interpolation = cv2.INTER_AREA if columns * stride < width else cv2.INTER_CUBIC
        resized = cv2.resize(image, (columns * stride, rows * stride), interpolation=interpolation)
        patches = (
            ((resized - PIXEL_MEAN) / PIXEL_STD).reshape(rows, stride, columns, stride, 3).swapaxes(1, 2)
        )
        inputs = {
            "patches": patches.reshape(1, rows * columns, -1),
            "row_weights": _build_resampling_matrix(rows),
            "column_weights": _build_resampling_matrix(columns),
        }
        tokens, queries, keys = (output[0] for output in self._session.run(None, inputs))

        head_width = DINO.embedding_width // DINO.head_count
        class_query = queries[0].reshape(DINO.head_count, head_width)
        logits = np.einsum("hd,nhd->nh", class_query, keys.reshape(-1, DINO.head_count, head_width))
        weights = np.exp((logits - logits.max(0)) / head_width**0.5)
        attention = (weights / weights.sum(0))[DINO.prefix_token_count :].reshape(rows, columns, -1)
        return BackboneOutput(
            tokens=tokens[DINO.prefix_token_count :].reshape(rows, columns, -1),
            class_token=tokens[0],
            attention=attention,
            object_attention=attention[..., list(DINO.salient_heads)].mean(-1),
        )


@cache
def _build_resampling_matrix(length: int) -> np.ndarray:
    """Return (length, trained grid side): antialiased bicubic resampling of the position embeddings."""
    identity = Image.fromarray(np.eye(DINO.position_grid_side, dtype=np.float32))
    return np.asarray(identity.resize((DINO.position_grid_side, length), Image.Resampling.BICUBIC))
