"""Small synthetic images with known foregrounds, and the features that the mfc preset extracts from them."""

import numpy as np

from coseg.core.scene import Scene
from coseg.core.structures import Annotation
from coseg.features.sift import compute_colour_sift
from coseg.method.extraction import compute_superpixel_arrays

GREY = (120, 130, 120)
RED = (210, 40, 40)
BLUE = (30, 50, 200)
YELLOW = (230, 220, 40)
OBJECT_SLICES = (np.s_[16:48, 12:40], np.s_[16:48, 56:84])


def make_label_map(*class_indices: int) -> np.ndarray:
    """Create a (64, 96) label map with a rectangle of each of up to two `class_indices`, side by side."""
    ground_truth = np.zeros((64, 96), np.uint8)
    for class_index, object_slice in zip(class_indices, OBJECT_SLICES, strict=False):
        ground_truth[object_slice] = class_index
    return ground_truth


def render_image(
    ground_truth: np.ndarray, seed: int, colours: tuple = (GREY, RED, BLUE, YELLOW)
) -> np.ndarray:
    """Render each label of `ground_truth` in its entry of `colours`, with Gaussian noise from `seed`."""
    noise = np.random.default_rng(seed).normal(0, 4, (*ground_truth.shape, 3))
    return (np.array(colours)[ground_truth] + noise).clip(0, 255).astype(np.uint8)


def make_scene(image: np.ndarray, key: str = "", annotation: Annotation | None = None) -> Scene:
    superpixels = compute_superpixel_arrays(image, {"count": 96, "compactness": 10.0, "side": 256, "rho": 2})
    return Scene(key, superpixels, {"sift_words": compute_colour_sift(image)}, annotation)


def predict_label_map(model, scene: Scene) -> np.ndarray:
    """Assign each segment of `scene` the label with the highest value under `model`."""
    return model.value(scene, np.eye(len(scene.segments), dtype=bool)).argmax(1)[scene.segments.index]
