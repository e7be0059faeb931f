"""Hash LabelMe shapes, to detect edited exports, and encode and decode mask shapes.

This is separate from the LabelMe reader so that export jobs need not import the label readers.
"""

import base64
import hashlib
import io
import json
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from coseg.formats import limits


def hash_shapes(shapes: list[dict[str, Any]]) -> str:
    """Return a SHA-256 of the LabelMe `shapes` that is unchanged if an editor only saves them again.

    It covers each shape's label, type, points (to 0.01 pixels), group and decoded mask.
    """
    checksum = hashlib.sha256()
    for shape in shapes:
        points = [[round(100 * coordinate) for coordinate in point] for point in shape["points"]]
        checksum.update(
            json.dumps([shape["label"].strip(), shape.get("shape_type") or "polygon", points]).encode()
        )
        if shape.get("group_id") is not None:
            checksum.update(f"group {shape['group_id']}".encode())
        if shape.get("mask"):
            mask = decode_mask_shape(shape["mask"])
            checksum.update(json.dumps(mask.shape).encode() + np.packbits(mask).tobytes())
    return checksum.hexdigest()


def encode_mask_shape(mask: np.ndarray) -> str:
    """Encode the (height, width) `mask` as a base64 PNG, the `mask` field of a LabelMe shape."""
    buffer = io.BytesIO()
    Image.fromarray(mask).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def decode_mask_shape(base64_png: str) -> np.ndarray:
    """Decode `base64_png`, the `mask` field of a LabelMe shape, to a (height, width) bool array."""
    with open_mask_shape(base64_png) as image:
        return np.atleast_3d(np.asarray(image))[..., :3].max(axis=2) > 0


def open_mask_shape(base64_png: str) -> Image.Image:
    """Parse the header of `base64_png`. Unlike `Image.open`, this ignores the process's MAX_IMAGE_PIXELS."""
    try:
        image = PngImagePlugin.PngImageFile(io.BytesIO(base64.b64decode(base64_png)))
    except SyntaxError as error:
        raise ValueError(f"a shape's `mask` is not a valid PNG image ({error})") from None
    limits.MASK_SHAPE_PIXELS.check_value(image.width * image.height)
    return image
