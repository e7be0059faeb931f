"""What is computed from one image alone: its working image, superpixels and features."""

from collections.abc import Mapping

import numpy as np
from PIL import Image

from coseg.core import image_ops, settings
from coseg.features.backbones.dino import DinoBackbone
from coseg.features.backbones.protocols import Networks
from coseg.features.backbones.sam import SamPredictor
from coseg.features.backbones.specs import DINO, SAM
from coseg.features.border import compute_image_complexity
from coseg.features.patches import compute_patch_features
from coseg.features.sift import compute_colour_sift, compute_dense_sift


def load_networks(graphs: Mapping[str, Mapping[str, np.ndarray]]) -> Networks:
    """Open the networks in `graphs`, which holds the results of `build_network` by network name."""
    dino, sam = graphs.get(DINO.name), graphs.get(SAM.name)
    return Networks(
        patch_stride=DinoBackbone.patch_stride,
        backbone=DinoBackbone(dino["graph"].tobytes()) if dino else None,
        segmenter=SamPredictor(sam["encoder"].tobytes(), sam["decoder"].tobytes()) if sam else None,
    )


def make_working_image(pixels: np.ndarray, max_side: int) -> np.ndarray:
    """Reduce the upright RGB `pixels` so that no side exceeds `max_side`."""
    shape = image_ops.shrink_shape(pixels.shape, max_side)
    if shape == pixels.shape[:2]:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize(shape[::-1], Image.Resampling.BICUBIC, reducing_gap=3))


def compute_superpixel_arrays(image: np.ndarray, options: settings.Superpixels) -> dict[str, np.ndarray]:
    """Return `Scene.superpixel_arrays` for the working `image`."""
    from coseg.features.superpixels import compute_superpixels  # scikit-image is slow to load

    segments = compute_superpixels(image, options)
    return {
        "index": image_ops.encode_label_map(segments.index),
        "areas": segments.areas,
        "colours": segments.colours,
        "boxes": segments.boxes,
        "edges": segments.edges,
        "seams": segments.pairwise_costs,
        "image": image_ops.encode_image(image),
        "complexity": np.array(compute_image_complexity(image, segments)),
    }


def extract_scene_features(
    image: np.ndarray, options: settings.Features, networks: Networks
) -> dict[str, np.ndarray]:
    """Return `Scene.features` for the working `image`."""
    features: dict[str, np.ndarray] = {}
    if "dino" in options["kinds"]:
        features |= compute_patch_features(
            image, networks.require_backbone().embed_patches(image, options["patches"])
        )
    if "sift_words" in options["kinds"]:
        features["sift_words"] = compute_colour_sift(image)
    if "dense_sift" in options["kinds"]:
        features["sift"] = compute_dense_sift(image)
    return features
