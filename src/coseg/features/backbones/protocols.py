"""What the algorithms need of a backbone and of a promptable segmenter."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

ImageEmbedding = Mapping[str, np.ndarray]  # float32 arrays with a row for each position
MaskLogits = tuple[np.ndarray, np.ndarray]  # logits that are positive inside a mask, and its predicted IoU


@dataclass(frozen=True)
class BackboneOutput:
    tokens: np.ndarray  # (rows, columns, embedding_width)
    class_token: np.ndarray  # (embedding_width,)
    attention: np.ndarray  # (rows, columns, heads): that of the class token in the last block
    object_attention: np.ndarray  # (rows, columns): its mean over the heads that attend to whole objects


class Backbone(Protocol):
    """A patch feature extractor. Each call uses one thread, and any number of threads may call at once."""

    @property
    def embedding_width(self) -> int:
        """The length of a token."""

    @property
    def patch_stride(self) -> int:
        """The side of a patch, in pixels."""

    def embed_patches(self, image: np.ndarray, patch_count: int) -> BackboneOutput:
        """Embed the uint8 RGB `image` as about `patch_count` patches, keeping its aspect ratio."""


class PromptableSegmenter(Protocol):
    """Predicts masks from prompts, whose x and y are fractions of the image. Threads are as for Backbone.

    The logits have a fixed size (h, w), and span the whole image.
    """

    def encode_image(self, image: np.ndarray) -> ImageEmbedding:
        """Return the embedding of the uint8 RGB `image`, which serves all its prompts."""

    def predict_from_points(self, embedding: ImageEmbedding, points: np.ndarray) -> MaskLogits:
        """Return m candidate masks for each of the (n, 2) `points`: shapes (n, m, h, w) and (n, m)."""

    def predict_from_boxes(self, embedding: ImageEmbedding, boxes_xyxy: np.ndarray) -> MaskLogits:
        """Return one mask for each of the (n, 4) `boxes_xyxy`: shapes (n, h, w) and (n,)."""

    def predict_from_clicks(
        self, embedding: ImageEmbedding, points: np.ndarray, is_positive: np.ndarray
    ) -> MaskLogits:
        """Return the mask that holds those (k, 2) `points` that are positive: shapes (1, h, w) and (1,)."""


@dataclass(frozen=True)
class Networks:
    """The networks that a job has loaded."""

    patch_stride: int  # of the backbone that made the scenes' features, even if it is not loaded
    backbone: Backbone | None = None
    segmenter: PromptableSegmenter | None = None

    def require_backbone(self) -> Backbone:
        if self.backbone is None:
            raise ValueError("this stage needs `Networks.backbone`, which is None")
        return self.backbone
