"""Synthetic scenes with patch features like the backbone's: each class has a direction, plus noise."""

import numpy as np

from coseg.core import image_ops
from coseg.core.scene import Scene
from coseg.features.backbones.specs import DINO
from coseg.features.patches import compute_colour_histograms
from coseg.method.extraction import compute_superpixel_arrays

PATCH_STRIDE = 8
COLOURS = np.array(
    [
        (120, 130, 120),
        (210, 40, 40),
        (30, 50, 200),
        (230, 220, 40),
        (20, 200, 200),
        (200, 30, 200),
        (250, 250, 250),
    ]
)
BLOCK_ROIS = (np.s_[3:9, 2:7], np.s_[3:9, 9:14])
DIRECTIONS = image_ops.l2_normalise(
    np.random.default_rng(0).normal(size=(len(COLOURS), DINO.embedding_width))
)
# Objects have a component along their background's direction.
DIRECTIONS[1:] = image_ops.l2_normalise(DIRECTIONS[1:] + 0.6 * DIRECTIONS[0])


def make_label_grid(*class_indices):
    """Return a (12, 16) label map with a block for each of `class_indices`, side by side."""
    grid = np.zeros((12, 16), np.uint8)
    for class_index, roi in zip(class_indices, BLOCK_ROIS, strict=False):
        grid[roi] = class_index
    return grid


def upsample_grid(grid):
    return grid.repeat(PATCH_STRIDE, 0).repeat(PATCH_STRIDE, 1)


def make_patch_scene(grid, seed, annotation=None, directions=DIRECTIONS):
    """Only the upper half of each object is salient, as the backbone attends to faces."""
    rng = np.random.default_rng(seed)
    image = (COLOURS[upsample_grid(grid)] + rng.normal(0, 4, (96, 128, 3))).clip(0, 255).astype(np.uint8)
    tokens = directions[grid] + rng.normal(0, 0.02, (*grid.shape, DINO.embedding_width))
    features = {
        "token": np.rint(127 * tokens / np.abs(tokens).max(-1, keepdims=True)).astype(np.int8),
        "colours": np.rint(255 * np.sqrt(compute_colour_histograms(image, *grid.shape))).astype(np.uint8),
        "saliency": ((grid > 0) * (np.arange(12) < 6)[:, None]).astype(np.float32),
    }
    superpixel_arrays = compute_superpixel_arrays(
        image, {"count": 120, "compactness": 10.0, "side": 256, "rho": 2}
    )
    return Scene(f"image {seed}", superpixel_arrays, features, annotation)


def make_patch_scenes(*classes_per_image):
    label_maps = [make_label_grid(*class_indices) for class_indices in classes_per_image]
    return [make_patch_scene(grid, seed) for seed, grid in enumerate(label_maps)], label_maps
