"""The colour term of one image: unary costs from colour models that are fitted to its own label map.

The default model is a smoothed Lab histogram, which is fast to fit. The Gaussian mixture model (GMM) is
that of Meng, Cai & Li's equations 4 and 7.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.core.scene import Scene
from coseg.models.gaussians import compute_log_likelihood, fit_gaussians

# Histogram
BINS_PER_CHANNEL = 32
MAX_HISTOGRAM_COST = 6.0  # relative to the pixel's best class, which bounds the influence of colour
HISTOGRAM_FIT_SIDE = 256  # the long side to which the pixels are subsampled for counting
RING_WIDTH_FRACTION = 1 / 32  # of the long side: about one patch, by which score maps overshoot an object
RING_SUBTRACTION_WEIGHT = 1.5  # the assumed background pixels inside a mask, per pixel of its ring
MIN_RETAINED_COUNT_FRACTION = 0.02  # of a foreground bin, after the ring is subtracted
FAR_BACKGROUND_WEIGHT = 0.2  # below 1, since the background next to an object decides its boundary

# GMM
GMM_COMPONENT_COUNT = 5
MAX_GMM_SAMPLES = 1000  # pixels that one GMM is fitted to
GMM_COST_SIDE = 256  # the long side at which the GMMs are evaluated
MAX_GMM_COST = 5.0  # relative to the pixel's best class, which bounds the influence of colour
# The key of a class's fitted GMM in the features of a saved model's exemplar, which has no pixels.
GMM_FEATURE_KEY = "mixture{}"


def compute_colour_costs(
    image: np.ndarray, label_map: np.ndarray, class_indices: Sequence[int]
) -> np.ndarray:
    """Compute each pixel's negative log-likelihood under the histogram of each class in `label_map`.

    `image` is (h, w, 3) uint8 RGB, `label_map` is (h, w), and `class_indices` starts with the background.
    Returns (len(class_indices), h, w) costs in 0..MAX_HISTOGRAM_COST.

    A coarse mask includes a margin of background. The ring just outside the mask has the same colours, so
    its counts are subtracted from the foreground's.
    """
    lab_bins = (image_ops.convert_to_lab(image) // (256 // BINS_PER_CHANNEL)).astype(np.uint16)
    bin_map = (lab_bins[..., 0] * BINS_PER_CHANNEL + lab_bins[..., 1]) * BINS_PER_CHANNEL + lab_bins[..., 2]
    fit_shape = image_ops.shrink_shape(label_map.shape, HISTOGRAM_FIT_SIDE)
    sampled_bins = image_ops.resize_label_map(bin_map, fit_shape)
    sampled_labels = image_ops.resize_label_map(label_map, fit_shape)
    ring_width = max(1, round(RING_WIDTH_FRACTION * max(fit_shape)))
    kernel = np.ones((2 * ring_width + 1,) * 2, np.uint8)

    def count_colours(mask: np.ndarray) -> np.ndarray:
        return np.bincount(sampled_bins[mask], minlength=BINS_PER_CHANNEL**3).astype(np.float32)

    background_mask = sampled_labels == 0
    histograms = [FAR_BACKGROUND_WEIGHT * count_colours(background_mask)]
    for class_index in class_indices[1:]:
        class_mask = sampled_labels == class_index
        class_counts = count_colours(class_mask)
        ring_counts = count_colours((cv2.dilate(class_mask.view(np.uint8), kernel) > 0) & background_mask)
        histograms[0] += ring_counts
        corrected_counts = class_counts - RING_SUBTRACTION_WEIGHT * ring_counts
        histograms.append(np.maximum(corrected_counts, MIN_RETAINED_COUNT_FRACTION * class_counts))
    bin_costs = np.stack([_compute_bin_costs(histogram) for histogram in histograms])
    return np.minimum(bin_costs - bin_costs.min(0), MAX_HISTOGRAM_COST).take(bin_map, axis=1)


def _compute_bin_costs(histogram: np.ndarray) -> np.ndarray:
    """Smooth a flattened Lab `histogram` along its three axes, and return each bin's −log probability."""
    smoothed = cv2.GaussianBlur(histogram.reshape(-1, BINS_PER_CHANNEL), (3, 3), 0.6)
    smoothed = cv2.GaussianBlur(smoothed.reshape(BINS_PER_CHANNEL, -1), (1, 3), 0.6).ravel()
    return -np.log(smoothed / max(float(smoothed.sum()), 1e-9) + np.float32(1e-6))


def compute_gmm_costs(scene: Scene, label_map: np.ndarray, class_indices: Sequence[int]) -> np.ndarray:
    """Compute −log P(p | F) for the GMM F of each class in `label_map`, which is (h, w) like the image.

    Returns (len(class_indices), h, w) float32 costs in 0..MAX_GMM_COST.
    """
    small_image = image_ops.resize_array(
        scene.image, image_ops.shrink_shape(scene.image.shape, GMM_COST_SIDE)
    )
    gmms = [fit_class_gmm(scene, label_map, class_index) for class_index in class_indices]
    costs = np.stack([-compute_log_density(gmm, small_image) for gmm in gmms])
    return image_ops.resize_planes(np.minimum(costs - costs.min(0), MAX_GMM_COST), label_map.shape)


def fit_class_gmm(scene: Scene, label_map: np.ndarray, class_index: int) -> np.ndarray:
    """Fit a GMM to the colours of `class_index` in the (h, w) `label_map`, where it may have no pixels.

    For a saved model's exemplar, return the stored GMM.
    """
    if (feature_key := GMM_FEATURE_KEY.format(class_index)) in scene.features:
        return scene.features[feature_key]
    rng, pixel_indices = np.random.default_rng(scene.seed), np.flatnonzero(label_map == class_index)
    if len(pixel_indices) > MAX_GMM_SAMPLES:
        pixel_indices = rng.choice(pixel_indices, MAX_GMM_SAMPLES)
    return fit_gaussians(scene.image.reshape(-1, 3)[pixel_indices], GMM_COMPONENT_COUNT, rng)


def compute_log_density(gmm: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return (h, w) float32 log P(p | F) for each pixel p of `image` under the `gmm` F."""
    return compute_log_likelihood(gmm, image.reshape(-1, 3)).reshape(image.shape[:2])
