"""The networks' outputs for one image, by their exact inputs: a hit saves time, and changes no result."""

import hashlib
from collections.abc import Mapping
from compression import zstd
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from coseg.core.instances import Instances
from coseg.core.masks import CroppedMask
from coseg.core.structures import ClassIndex

MAX_STORED_CROPS = 512  # the newest; masks from the dense head change with every annotation, so they pile up


def hash_inputs(*integers: int, mask: CroppedMask | None = None) -> int:
    """Return a 64-bit memo key."""
    digest = hashlib.blake2b(np.array(integers, np.int64).tobytes(), digest_size=8)
    if mask:
        digest.update(np.array(mask.box_xyxy, np.int64).tobytes() + np.packbits(mask.pixels).tobytes())
    return int.from_bytes(digest.digest(), signed=True)


@dataclass(frozen=True)
class NetworkMemo:
    predictions: dict[int, Instances[ClassIndex]] = field(default_factory=dict)  # by prompt
    crop_embeddings: dict[int, np.ndarray] = field(default_factory=dict)  # by mask

    def __len__(self) -> int:
        return len(self.predictions) + len(self.crop_embeddings)

    def to_arrays(self) -> Mapping[str, np.ndarray]:
        tables, crop_keys = list(self.predictions.values()), list(self.crop_embeddings)[-MAX_STORED_CROPS:]
        rows = Instances[ClassIndex]((0, 0)).concatenate(
            *(table.replace_masks(table.masks, (0, 0)) for table in tables)
        )
        return {
            "prompt_keys": np.array(list(self.predictions), np.int64),
            "prompt_tables": np.array([(len(table), *table.image_shape) for table in tables], np.int32),
            **rows.to_arrays("predictions_"),
            "crop_keys": np.array(crop_keys, np.int64),
            "crop_embeddings": np.array([self.crop_embeddings[key] for key in crop_keys], np.float16),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        rows, predictions, start = Instances.from_arrays(arrays, "predictions_"), {}, 0
        for key, (row_count, *canvas_shape) in zip(
            arrays["prompt_keys"].tolist(), arrays["prompt_tables"].tolist(), strict=True
        ):
            table, start = rows[start : start + row_count], start + row_count
            predictions[key] = table.replace_masks(table.masks, tuple(canvas_shape))
        crops = zip(arrays["crop_keys"].tolist(), arrays["crop_embeddings"], strict=True)
        return cls(predictions, dict(crops))


@dataclass(frozen=True)
class QuantisedEmbedding:
    """A segmenter's image embedding at 8 bits a value. Prompts use it whether or not it has been stored."""

    arrays: Mapping[
        str, np.ndarray
    ]  # for each input: its compressed values, its shape and its channel ranges

    @classmethod
    def from_embedding(cls, embedding: Mapping[str, np.ndarray]) -> Self:
        arrays = {}
        for name, values in embedding.items():
            low, high = values.min(0), values.max(0)
            step = np.maximum(high - low, 1e-6) / 255
            levels = np.rint((values - low) / step).astype(np.uint8)
            arrays[f"{name}.levels"] = np.frombuffer(zstd.compress(levels.tobytes(), 1), np.uint8)
            arrays[f"{name}.range"] = np.stack([low, step])
        return cls(arrays)

    def dequantise_arrays(self) -> dict[str, np.ndarray]:
        embedding = {}
        for name in {key.partition(".")[0] for key in self.arrays}:
            low, step = self.arrays[f"{name}.range"]
            levels = np.frombuffer(zstd.decompress(self.arrays[f"{name}.levels"].tobytes()), np.uint8)
            embedding[name] = low + step * levels.reshape(-1, *low.shape)
        return embedding
