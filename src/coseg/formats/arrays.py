"""In-memory input of the Python API: images as arrays or PIL images, and labels as label maps."""

import hashlib
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from coseg.core.scene import make_component_annotation
from coseg.core.structures import BACKGROUND, MAX_CLASSES, UNKNOWN, Annotation
from coseg.errors import CosegError
from coseg.formats.images import decode_upright_rgb, load_image
from coseg.formats.labels.class_names import DEFAULT_CLASS_NAME, clean_name, make_placeholder_name
from coseg.formats.labels.parsing import wrap_file_errors
from coseg.io.files import hash_file

ImageInput = str | PathLike[str] | Image.Image | np.ndarray


def load_image_input(image: ImageInput) -> np.ndarray:
    """Return `image` as upright (height, width, 3) uint8 RGB, converted in the same way as an image file."""
    if isinstance(image, str | PathLike):
        with wrap_file_errors(Path(image)):
            return load_image(Path(image))
    if isinstance(image, Image.Image):
        with wrap_file_errors("the image"):
            return decode_upright_rgb(image)
    array = np.asarray(image)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_colour = array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype == np.uint8
    is_grey = array.ndim == 2 and array.dtype.kind in "uif"
    if not array.size or not (is_colour or is_grey):
        raise CosegError(
            "an image must be a path, a PIL image, a (height, width, 3) uint8 RGB array or a grey array, "
            f"not {type(image).__name__} of {array.dtype} with the shape {array.shape}"
        )
    if is_grey and array.dtype != np.uint8:
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
    return decode_upright_rgb(Image.fromarray(array))


def hash_image_input(image: ImageInput) -> str:
    """Return the SHA-256 of the file if `image` is a path, and otherwise of its RGB pixels."""
    if isinstance(image, str | PathLike):
        with wrap_file_errors(Path(image)):
            return hash_file(Path(image))
    return hashlib.sha256(load_image_input(image).tobytes()).hexdigest()


def read_mask_arrays(
    masks: Mapping[int, np.ndarray], names: Sequence[str] | None
) -> tuple[list[str], dict[int, Annotation]]:
    """Convert `masks`, (height, width) label maps by image index, to class names and annotations.

    `names` are the names of classes 1..K. Without them, the classes get placeholder names.
    """
    label_maps = {image_index: np.asarray(mask) for image_index, mask in masks.items()}
    for image_index, label_map in label_maps.items():
        _check_label_map(label_map, image_index)
    values = {int(value) for label_map in label_maps.values() for value in np.unique(label_map)}
    values.discard(BACKGROUND)
    if values == {UNKNOWN}:  # as in mask files, a binary 0/255 mask has one class
        binary_masks = {image_index: label_map > 0 for image_index, label_map in label_maps.items()}
        return read_mask_arrays(binary_masks, names or [DEFAULT_CLASS_NAME])
    max_class_index = max(values - {UNKNOWN}, default=0)
    class_names = list(map(clean_name, names or map(make_placeholder_name, range(1, max_class_index + 1))))
    if not max_class_index:
        raise CosegError(f"the labels mark no object; expected a mask value from 1 to {MAX_CLASSES}")
    if not max_class_index <= len(set(class_names)) == len(class_names) <= MAX_CLASSES:
        raise CosegError(
            f"`names` must have a distinct name for each of the ids 1 to {max_class_index}, and at most "
            f"{MAX_CLASSES} names; got {len(class_names)}, of which {len(set(class_names))} are distinct"
        )
    return class_names, {
        image_index: make_component_annotation(label_map.astype(np.uint8))
        for image_index, label_map in label_maps.items()
    }


def _check_label_map(label_map: np.ndarray, image_index: int) -> None:
    expected = f"the mask of image {image_index} must be (height, width) integers from 0 to {UNKNOWN}"
    if label_map.ndim != 2 or not label_map.size or label_map.dtype.kind not in "bui":
        raise CosegError(f"{expected}, not {label_map.dtype} with the shape {label_map.shape}")
    if not 0 <= label_map.min() <= label_map.max() <= UNKNOWN:
        raise CosegError(f"{expected}, not from {label_map.min()} to {label_map.max()}")
