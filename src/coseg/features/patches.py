"""The default features: the token, the colour histogram and the saliency of each backbone patch."""

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.features.backbones.protocols import BackboneOutput

MAX_BLANK_RANGE = 3  # grey levels; an image with no greater range is blank
SAMPLES_PER_SIDE = 3  # colour samples along each side of a patch
# The histogram's bins: three lightnesses of grey, red, yellow, green, blue and purple, in 8-bit Lab.
_CHROMAS = [(0, 0), (35, 20), (0, 35), (-25, 20), (0, -30), (30, -20)]
COLOUR_BINS = np.array(
    [(lightness, 128 + a, 128 + b) for lightness in (40, 128, 215) for a, b in _CHROMAS], np.float32
)
COLOUR_BANDWIDTHS = np.array([45, 15, 15], np.float32)


def compute_patch_features(image: np.ndarray, output: BackboneOutput) -> dict[str, np.ndarray]:
    """Return the entries of `Scene.features` for `image` and the backbone's `output` on it.

    `token` is (rows, columns, d) int8, of which only the direction is meaningful. `colours` is
    (rows, columns, 18) uint8, the square root of a soft histogram. `saliency` is (rows, columns), 0..1.
    """
    attention = np.sqrt(output.object_attention)
    low, high = np.percentile(attention, [10, 99])
    if np.ptp(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)) <= MAX_BLANK_RANGE:  # attention peaks even there
        low = high = 1.0
    max_magnitudes = np.abs(output.tokens).max(-1, keepdims=True)
    histograms = compute_colour_histograms(image, *attention.shape)
    return {
        "token": np.rint(output.tokens * (127 / max_magnitudes)).astype(np.int8),
        "colours": np.rint(255 * np.sqrt(histograms)).astype(np.uint8),
        "saliency": np.clip((attention - low) / (high - low + 1e-9), 0, 1).astype(np.float32),
    }


def compute_colour_histograms(image: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Return (rows, columns, 18): the soft histogram over COLOUR_BINS of each cell of `image`."""
    samples = image_ops.resize_array(image, (rows * SAMPLES_PER_SIDE, columns * SAMPLES_PER_SIDE))
    lab, centres = image_ops.convert_to_lab(samples) / COLOUR_BANDWIDTHS, COLOUR_BINS / COLOUR_BANDWIDTHS
    logits = lab @ centres.T - np.square(centres).sum(1) / 2
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights.reshape(rows, SAMPLES_PER_SIDE, columns, SAMPLES_PER_SIDE, -1).mean((1, 3))
