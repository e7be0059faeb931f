"""The proposal index: what the detector computes for an image before it knows any annotation."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import compute_cell_fractions, get_box_centre, point_to_box, scale_box
from coseg.core.scene import Scene
from coseg.core.structures import ClassIndex
from coseg.features.backbones.protocols import Networks
from coseg.objects.inputs import (
    LazyImage,
    PatchFeatures,
    compute_canvas_shape,
    compute_grid_shape,
    extract_tiled_features,
    get_scene_features,
)
from coseg.objects.memo import QuantisedEmbedding
from coseg.objects.proposals import remove_duplicates
from coseg.objects.stage_results import NamedArrays
from coseg.objects.tiled_predictor import TiledPredictor

PATCHES_PER_PROMPT = 12
MAX_PROMPT_COUNT = 96
MIN_NOVELTY = 0.45  # of a patch that is worth a prompt
SALIENCY_WEIGHT = 0.5  # beside novelty, in the order of the prompts
MIN_EXPLAINING_IOU = 0.5  # the predicted IoU of a mask that lowers the novelty inside it
MIN_FINAL_IOU = 0.8  # that of a small mask inside which no further point is prompted
MAX_FINAL_AREA_FRACTION = 0.01  # of the image
EMBEDDING_PREFIX = "embedding_"


@dataclass(frozen=True)
class ImageIndex:
    patches: PatchFeatures  # on the grid that suits the objects' size
    proposals: Instances[ClassIndex]  # on the canvas; none without a segmenter
    embedding: QuantisedEmbedding | None  # of the whole image, if later prompts use it too

    def to_arrays(self, scene: Scene) -> NamedArrays:
        arrays = self.proposals.to_arrays("proposals_")
        if self.patches.grid_shape != get_scene_features(scene).grid_shape:
            arrays |= {"tokens": self.patches.tokens, "colours": self.patches.colours}
        if self.embedding:
            arrays |= {EMBEDDING_PREFIX + name: values for name, values in self.embedding.arrays.items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: NamedArrays, scene: Scene) -> Self:
        embedding_arrays = {
            name.removeprefix(EMBEDDING_PREFIX): arrays[name]
            for name in arrays
            if name.startswith(EMBEDDING_PREFIX)
        }
        return cls(
            PatchFeatures(arrays["tokens"], arrays["colours"])
            if "tokens" in arrays
            else get_scene_features(scene),
            Instances.from_arrays(arrays, "proposals_"),
            QuantisedEmbedding(embedding_arrays) if embedding_arrays else None,
        )

    def attach_to(self, image: LazyImage) -> None:
        """Put this index into the cache of `image`, where `get_index` and every predictor find it."""
        image.cache["index", self.patches.grid_shape] = self
        if self.embedding:
            image.cache["embedding", (0, 0, image.shape[1], image.shape[0])] = self.embedding


def get_index(image: LazyImage, scene: Scene, object_size: float, networks: Networks) -> ImageIndex:
    """Return the index of `image` for objects of `object_size`. It is built unless the image caches it."""
    grid_shape = compute_grid_shape(image.shape, scene, object_size)
    if ("index", grid_shape) not in image.cache:
        _build_index(image, scene, grid_shape, networks).attach_to(image)
    index: ImageIndex = image.cache["index", grid_shape]
    return index


def _build_index(
    image: LazyImage, scene: Scene, grid_shape: tuple[int, int], networks: Networks
) -> ImageIndex:
    patches = extract_tiled_features(image, scene, grid_shape, networks)
    canvas_shape = compute_canvas_shape(image.shape, scene, grid_shape, networks.patch_stride)
    if networks.segmenter is None:
        return ImageIndex(patches, Instances(canvas_shape), None)
    # One tile, so that the index holds the objects that are too large for the tiles of later prompts.
    predictor = TiledPredictor(networks.segmenter, image, canvas_shape, None)
    saliency = image_ops.resize_array(scene.features["saliency"].astype(np.float32), grid_shape)
    proposals = _prompt_novel_patches(predictor, patches.tokens, saliency, canvas_shape)
    is_tiled = len(TiledPredictor(networks.segmenter, image, canvas_shape, grid_shape).tiles) > 1
    return ImageIndex(patches, proposals, None if is_tiled else predictor.encode_tiles()[0])


def _prompt_novel_patches(
    predictor: TiledPredictor, tokens: np.ndarray, saliency: np.ndarray, canvas_shape: image_ops.Shape
) -> Instances[ClassIndex]:
    """Prompt the patch that earlier masks explain least, until all are explained or the budget is spent."""
    grid_shape, tokens = tokens.shape[:2], image_ops.l2_normalise(tokens)
    tokens = image_ops.l2_normalise(tokens - tokens.mean((0, 1)))
    novelty, tables = np.ones(grid_shape, np.float32), []
    for _ in range(min(MAX_PROMPT_COUNT, 1 + novelty.size // PATCHES_PER_PROMPT)):
        if novelty.max() < MIN_NOVELTY:
            break
        priorities = (novelty + SALIENCY_WEIGHT * saliency) * (novelty >= MIN_NOVELTY)
        cell = divmod(int(priorities.argmax()), grid_shape[1])
        novelty[cell] = 0
        centre = get_box_centre(scale_box(point_to_box((cell[1], cell[0])), grid_shape, canvas_shape))
        tables.append(predictions := predictor.predict_from_point(centre))
        for mask, predicted_iou in zip(predictions.masks, predictions.predicted_ious, strict=True):
            if predicted_iou > MIN_EXPLAINING_IOU:
                roi, fractions = compute_cell_fractions(mask, canvas_shape, grid_shape)
                is_small = mask.area < MAX_FINAL_AREA_FRACTION * np.prod(canvas_shape)
                remaining = (
                    0 if is_small and predicted_iou > MIN_FINAL_IOU else 1 - tokens[roi] @ tokens[cell]
                )
                np.minimum(novelty[roi], remaining, out=novelty[roi], where=fractions > 0.5)
    return remove_duplicates(Instances[ClassIndex](canvas_shape).concatenate(*tables))
