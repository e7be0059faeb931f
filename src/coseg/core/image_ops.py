"""Basic operations on images, label maps and feature maps. A map covers its image at any resolution."""

import cv2
import numpy as np

Shape = tuple[int, ...]  # starts with the height and the width; the functions here ignore any further axes


def shrink_shape(shape: Shape, max_side: int) -> tuple[int, int]:
    """Return the (height, width) of `shape`, scaled down if necessary to a long side of `max_side`."""
    scale = min(1.0, max_side / max(shape[:2]))
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def resize_array(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Resize the (h, w) or (h, w, c) `array` to `shape`: by area if any axis shrinks, else bilinearly."""
    is_downsampling = shape[0] < array.shape[0] or shape[1] < array.shape[1]
    interpolation = cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR
    return cv2.resize(array, (shape[1], shape[0]), interpolation=interpolation)


def resize_planes(planes: np.ndarray, shape: Shape) -> np.ndarray:
    """Resize each of the (n, h, w) `planes` to `shape`, as float32."""
    return np.stack([resize_array(plane, shape) for plane in planes.astype(np.float32)])


def resize_label_map(label_map: np.ndarray, shape: Shape) -> np.ndarray:
    """Resize the (h, w) `label_map` to `shape` by nearest-neighbour interpolation."""
    # OpenCV 4's INTER_NEAREST_EXACT overflows on a side of 2¹⁵ or more.
    interpolation = cv2.INTER_NEAREST_EXACT if max(label_map.shape) < 2**15 else cv2.INTER_NEAREST
    return cv2.resize(label_map, (shape[1], shape[0]), interpolation=interpolation)


def compute_label_fractions(label_map: np.ndarray, label_count: int, shape: Shape) -> np.ndarray:
    """Compute the fraction of each cell of a grid of `shape` that each label of `label_map` covers.

    Returns (label_count, rows, columns) float32. Labels of `label_count` and above are ignored.
    """
    fractions = np.zeros((label_count, *shape[:2]), np.float32)
    for label in find_present_labels(label_map):
        if label < label_count:
            fractions[label] = resize_array((label_map == label).astype(np.float32), shape)
    return fractions


def find_present_labels(label_map: np.ndarray) -> np.ndarray:
    """Return the distinct values of the uint8 `label_map`, in ascending order."""
    return np.flatnonzero(cv2.calcHist([label_map], [0], None, [256], [0, 256]))


def find_allowed_labels(allowed_fractions: np.ndarray, axis: int) -> np.ndarray:
    """Mark the labels that are allowed on at least half of a cell or, if none is, on the most of it.

    `allowed_fractions` is in 0..1, with the labels along `axis`. The result is bool, of the same shape.
    """
    return allowed_fractions >= np.minimum(0.5, allowed_fractions.max(axis, keepdims=True))


def find_seeded_components(mask: np.ndarray, seed_mask: np.ndarray) -> np.ndarray:
    """Return `seed_mask` with the components of `mask` that are 8-connected to it. All are (h, w) bool."""
    component_map = cv2.connectedComponents((mask | seed_mask).astype(np.uint8), connectivity=8)[1]
    return np.isin(component_map, component_map[seed_mask])


def convert_to_lab(image: np.ndarray) -> np.ndarray:
    """Convert the uint8 RGB `image` to 8-bit CIELAB: L is scaled to 0..255, and a and b are offset by 128."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2Lab)


def encode_label_map(label_map: np.ndarray) -> np.ndarray:
    """Encode the 8- or 16-bit `label_map` as a PNG, in a uint8 array."""
    return cv2.imencode(".png", label_map)[1]


def encode_image(image: np.ndarray) -> np.ndarray:
    """Encode the RGB `image` as a near-lossless JPEG, in a uint8 array of about a fifth of the raw size."""
    full_chroma = (cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)
    bgr_image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr_image, (cv2.IMWRITE_JPEG_QUALITY, 98, *full_chroma))[1]


def decode_image(encoded: np.ndarray) -> np.ndarray:
    """Decode the `encoded` result of `encode_label_map` or `encode_image`."""
    pixels = cv2.imdecode(encoded, cv2.IMREAD_UNCHANGED)
    assert pixels is not None
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if pixels.ndim == 3 else pixels


def l2_normalise(vectors: np.ndarray) -> np.ndarray:
    """Scale the (..., d) `vectors` to unit L2 norm, as float32. Zero vectors stay zero."""
    vectors = vectors.astype(np.float32, copy=False)
    norms = np.sqrt(np.einsum("...d,...d->...", vectors, vectors))
    return vectors / np.maximum(norms, 1e-9)[..., None]


def compute_squared_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the (n, m) float32 squared distances between the rows of `left` (n, d) and `right` (m, d)."""
    left, right = left.astype(np.float32, copy=False), right.astype(np.float32, copy=False)
    return np.maximum(0, np.square(left).sum(1)[:, None] + np.square(right).sum(1) - 2 * left @ right.T)
