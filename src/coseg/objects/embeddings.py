"""Embed an instance by running the backbone on a crop of it."""

from collections.abc import Sequence

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import CroppedMask, box_to_slices, intersect_boxes, scale_box
from coseg.core.structures import ClassIndex
from coseg.features.backbones.protocols import Backbone
from coseg.features.backbones.sessions import PIXEL_MEAN
from coseg.features.patches import COLOUR_BINS, compute_patch_features
from coseg.objects.inputs import LazyImage
from coseg.objects.memo import hash_inputs
from coseg.objects.stage_results import ClassExamples

CROP_SIDE = 16  # patches
CROP_SCALE = 1.15  # the crop's side, as a multiple of the instance's longer side
CONTEXT_KERNEL = np.ones((5, 5), np.uint8)  # the context fades to grey beyond this dilation of the mask
CONTEXT_OPACITY = 0.25  # above 0, to make up for a coarse mask
# The norms of an embedding's parts, beside a mean token of norm 1.
CLASS_TOKEN_WEIGHT = 0.5
COLOUR_WEIGHT = 0.5
SIZE_WEIGHT = 0.2
COLOUR_AND_SIZE_LENGTH = len(COLOUR_BINS) + 2
MAX_EXAMPLES_PER_CLASS = 24  # in one annotated image
MIN_EXAMPLE_AREA_FRACTION = 0.05  # of the image's largest instance of the class


def embed_instances(
    image: LazyImage, instances: Instances[ClassIndex], backbone: Backbone, is_embedded: np.ndarray
) -> np.ndarray:
    """Return (n, d) float16 embeddings of `instances`, which are 0 in each row that `is_embedded` is not."""
    embeddings = _make_embeddings(len(instances), backbone)
    for index in np.flatnonzero(is_embedded).tolist():
        embeddings[index] = _get_embedding(image, instances.masks[index], instances.image_shape, backbone, 0)
    return embeddings


def embed_examples(
    image: LazyImage,
    instances: Instances[ClassIndex],
    backbone: Backbone,
    rotation_count: int,
    known_embeddings: Sequence[np.ndarray | None] = (),
) -> ClassExamples:
    """Embed annotated `instances`. A class with few is augmented to up to `rotation_count` quarter turns.

    If that is 0, the embeddings are 0. Unrotated `known_embeddings`, by row, are reused.
    """
    rows = []
    for class_index, indices in _select_examples(instances).items():
        views = [(index, rotation) for rotation in range(max(1, rotation_count)) for index in indices]
        views = views[:MAX_EXAMPLES_PER_CLASS]
        rows += [
            (index, rotation, class_index, min(1.0, len(indices) / len(views))) for index, rotation in views
        ]
    embeddings = _make_embeddings(len(rows), backbone)
    for row, (index, rotation, _, _) in enumerate(rows if rotation_count else ()):
        embedding = known_embeddings[index] if known_embeddings else None
        if rotation or embedding is None or not embedding.any():
            embedding = _get_embedding(
                image, instances.masks[index], instances.image_shape, backbone, rotation
            )
        embeddings[row] = embedding
    return ClassExamples(
        embeddings, np.array([row[2] for row in rows], int), np.array([row[3] for row in rows], np.float32)
    )


def _select_examples(instances: Instances[ClassIndex]) -> dict[ClassIndex, list[int]]:
    """Return, for each class, the rows of `instances` that are large enough to be examples of it."""
    examples = {}
    for class_index in np.unique(instances.categories).tolist():
        indices = np.flatnonzero(instances.categories == class_index).tolist()
        min_area = MIN_EXAMPLE_AREA_FRACTION * max(instances.masks[index].area for index in indices)
        large_indices = [index for index in indices if instances.masks[index].area >= min_area]
        examples[class_index] = large_indices[:MAX_EXAMPLES_PER_CLASS]
    return examples


def get_mean_tokens(embeddings: np.ndarray) -> np.ndarray:
    """Return the view (n, embedding_width) of `embeddings` that holds each instance's mean token."""
    embedding_width = (embeddings.shape[1] - COLOUR_AND_SIZE_LENGTH) // 2
    return embeddings[:, embedding_width : 2 * embedding_width]


def _make_embeddings(row_count: int, backbone: Backbone) -> np.ndarray:
    return np.zeros((row_count, 2 * backbone.embedding_width + COLOUR_AND_SIZE_LENGTH), np.float16)


def _get_embedding(
    image: LazyImage, mask: CroppedMask, canvas_shape: image_ops.Shape, backbone: Backbone, rotation: int
) -> np.ndarray:
    key, memo = hash_inputs(*canvas_shape, rotation, mask=mask), image.memo.crop_embeddings
    if key not in memo:
        memo[key] = _embed_crop(image.pixels, mask, canvas_shape, backbone, rotation)
    return memo[key]


def _embed_crop(
    pixels: np.ndarray,
    mask: CroppedMask,
    canvas_shape: image_ops.Shape,
    backbone: Backbone,
    rotation: int,
) -> np.ndarray:
    """Return (d,) float16: the crop's class token, and the instance's mean token, colours and log sides.

    `mask` lies in an image of `canvas_shape`, and `pixels` are that image at any resolution.
    `rotation` is in quarter turns.
    """
    (height, width), input_side = mask.pixels.shape, CROP_SIDE * backbone.patch_stride
    side = round(CROP_SCALE * max(height, width)) + 2
    left, top = mask.left - (side - width) // 2, mask.top - (side - height) // 2
    crop_box = left, top, left + side, top + side
    visible_box = intersect_boxes(crop_box, (0, 0, canvas_shape[1], canvas_shape[0])) or mask.box_xyxy
    inner_box = (visible_box[0] - left, visible_box[1] - top, visible_box[2] - left, visible_box[3] - top)
    roi = box_to_slices(scale_box(inner_box, (side, side), (input_side, input_side)))
    crop = np.full((input_side, input_side, 3), PIXEL_MEAN, np.float32)
    crop[roi] = image_ops.resize_array(
        pixels[box_to_slices(scale_box(visible_box, canvas_shape, pixels.shape))], crop[roi].shape
    )
    soft_mask = image_ops.resize_array(
        mask.crop_to_box(crop_box).astype(np.float32), (input_side, input_side)
    )
    opacity = CONTEXT_OPACITY + (1 - CONTEXT_OPACITY) * cv2.dilate(soft_mask, CONTEXT_KERNEL)[..., None]
    faded_crop = PIXEL_MEAN + opacity * (crop - PIXEL_MEAN)
    masked_crop = np.rot90(faded_crop, rotation).astype(np.uint8, order="C")

    output = backbone.embed_patches(masked_crop, CROP_SIDE**2)
    patch_fractions = np.rot90(image_ops.resize_array(soft_mask, (CROP_SIDE, CROP_SIDE)), rotation)
    weights = patch_fractions / (soft_mask.mean() * CROP_SIDE**2 + 1e-9)
    histograms = np.square(compute_patch_features(masked_crop, output)["colours"] / 255)
    parts = [
        CLASS_TOKEN_WEIGHT * image_ops.l2_normalise(output.class_token),
        image_ops.l2_normalise(np.tensordot(weights, image_ops.l2_normalise(output.tokens), 2)),
        COLOUR_WEIGHT * np.sqrt(np.tensordot(weights, histograms, 2)),
        SIZE_WEIGHT * np.log(np.divide(mask.pixels.shape, (canvas_shape[0] * canvas_shape[1]) ** 0.5)),
    ]
    return np.concatenate(parts).astype(np.float16)
