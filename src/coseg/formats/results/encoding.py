"""Encode one image's results: its label map, cutouts, the report's previews, and LabelMe and YOLO files."""

import colorsys
import io
import json
import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml
from PIL import Image

from coseg.core.instances import Instances
from coseg.core.masks import CroppedMask
from coseg.core.structures import MAX_CLASSES, ClassId, ClassNames, ImageRecord, list_names_by_id
from coseg.formats.fingerprint import hash_shapes
from coseg.formats.results.filenames import escape_name, get_labelme_path
from coseg.objects.polygons import join_polygons, trace_polygons

MAX_THUMBNAIL_SIDE = 400  # pixels
MAX_PREVIEW_SIDE = 1280  # pixels
THUMBNAIL_JPEG_QUALITY = 75
PREVIEW_JPEG_QUALITY = 85
CONTOUR_TOLERANCE = 0.95  # displayed pixels: just enough to remove the staircase from a diagonal contour
LABELME_VERSION = "5.5.0"

Contours = list[list[int]]  # each is x, y, x, y, ... in pixels of the full-size image

_CONTOUR_SCRIPT_PREFIX = b"document.currentScript.objects="
_BASE_PALETTE_HEX = "ff4d5e 2f9bff ffc531 22c98a b072ff ff8a34 20d0e0 ff6fc4 a3d929 5c6cff c98f5a 0f8f86"
_HUE_STEP = 0.381966  # the golden angle as a fraction of the hue circle, which separates successive hues


def _generate_colour(index: int) -> bytes:
    """Return the RGB bytes of the class at the zero-based `index`, for one beyond the base palette."""
    rgb = colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.5 + index % 3 * 0.2, 1 - index % 4 * 0.12)
    return bytes(round(255 * channel) for channel in rgb)


# The RGB bytes of the 256 label values, used in every output: black BACKGROUND, the classes, white UNKNOWN.
LABEL_COLOURS = [
    b"\0\0\0",
    *map(bytes.fromhex, _BASE_PALETTE_HEX.split()),
    *map(_generate_colour, range(len(_BASE_PALETTE_HEX.split()), MAX_CLASSES)),
    b"\xff\xff\xff",
]


def format_css_colour(class_id: int) -> str:
    """Return the colour of `class_id` as `#rrggbb`."""
    return f"#{LABEL_COLOURS[class_id].hex()}"


def encode_mask(label_map: np.ndarray) -> bytes:
    """Encode the (H, W) uint8 `label_map` as a palette PNG."""
    image = Image.fromarray(label_map)
    image.putpalette(b"".join(LABEL_COLOURS))
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def encode_cutout(pixels: np.ndarray, mask: CroppedMask) -> bytes:
    """Encode the (H, W, 3) RGB `pixels` under `mask` as a cropped PNG with an alpha channel.

    Transparent pixels are zeroed, so that they compress well and do not disclose the background.
    """
    cutout = cv2.copyTo(cv2.cvtColor(pixels[mask.roi], cv2.COLOR_RGB2BGRA), mask.pixels.astype(np.uint8))
    return cv2.imencode(".png", cutout)[1].tobytes()


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    """Encode the (H, W, 3) RGB `pixels` as a JPEG, with `quality` in 0..100."""
    bgr_pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr_pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def encode_previews(pixels: np.ndarray) -> tuple[bytes, bytes]:
    """Encode the (H, W, 3) RGB `pixels` as two JPEGs: the thumbnail and the large preview."""
    preview = _downscale_image(pixels, MAX_PREVIEW_SIDE)
    thumbnail = _downscale_image(preview, MAX_THUMBNAIL_SIDE)
    return encode_jpeg(thumbnail, THUMBNAIL_JPEG_QUALITY), encode_jpeg(preview, PREVIEW_JPEG_QUALITY)


def _downscale_image(pixels: np.ndarray, max_side: int) -> np.ndarray:
    # Exact halving and then one bilinear step is several times faster than INTER_AREA at a fractional scale.
    while max(pixels.shape[:2]) >= 2 * max_side and min(pixels.shape[:2]) >= 2:
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    scale = min(max_side / max(pixels.shape[:2]), 1)
    return cv2.resize(pixels, [max(round(length * scale), 1) for length in pixels.shape[1::-1]])


def trace_contours(mask: CroppedMask, tolerance: float) -> Contours:
    """Return the outer and the hole contours of `mask`, simplified to within `tolerance` pixels."""
    contours, _ = cv2.findContours(
        mask.pixels.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(mask.left, mask.top)
    )
    polygons: list[np.ndarray] = [cv2.approxPolyDP(contour, tolerance, closed=True) for contour in contours]
    return [polygon.ravel().tolist() for polygon in polygons]


def encode_contours(instances: Instances[ClassId]) -> bytes:
    """Encode the contours of `instances` as JavaScript, since a `file:` page cannot fetch JSON."""
    tolerance = CONTOUR_TOLERANCE * max(max(instances.image_shape) / MAX_PREVIEW_SIDE, 1)
    rows = [
        {
            "label": instance.category,
            "score": round(instance.score, 2),
            "rings": trace_contours(instance.cropped_mask, tolerance),
        }
        for instance in instances
    ]
    return _CONTOUR_SCRIPT_PREFIX + json.dumps(rows, separators=(",", ":")).encode()


def decode_contours(script: bytes) -> list[dict[str, Any]]:
    """Return the row of each instance in a `script` from `encode_contours`."""
    return json.loads(script.removeprefix(_CONTOUR_SCRIPT_PREFIX))


def encode_labelme(
    output_directory: Path,
    image_directory: Path,
    class_names: ClassNames,
    image: ImageRecord,
    pixels_sha256: str,
    instances: Instances[ClassId],
) -> bytes:
    """Encode the `instances` of `image` as a LabelMe file. The polygons of an instance share a group id."""
    shapes = [
        {
            "label": class_names[instance.category],
            "points": polygon.tolist(),
            "group_id": instance_id if len(polygons) > 1 else None,
            "description": "",
            "shape_type": "polygon",
            "flags": {},
            "mask": None,
        }
        for instance_id, instance in enumerate(instances, 1)
        for polygons in [trace_polygons(instance.cropped_mask)]
        for polygon in polygons
    ]
    # Resolved, because ".." in a symlinked directory refers to the parent of the link's target.
    labelme_directory = (output_directory / get_labelme_path(image.stem)).parent.resolve()
    document = {
        "version": LABELME_VERSION,
        "flags": {},
        "shapes": shapes,
        "imagePath": os.path.relpath(image_directory.resolve() / image.path, labelme_directory),
        "imageData": None,
        "imageHeight": image.height,
        "imageWidth": image.width,
        "coseg": {
            "classes": list_names_by_id(class_names),
            "shapes_sha256": hash_shapes(shapes),
            "photo_sha256": image.digest,
            "pixels_sha256": pixels_sha256,
        },
    }
    return json.dumps(document).encode()


def encode_yolo(image: ImageRecord, instances: Instances[ClassId]) -> bytes:
    """Encode the `instances` of `image` as a YOLO segmentation label file, with one polygon each."""
    return "".join(
        format_yolo_row(
            instance.category,
            trace_polygons(instance.cropped_mask, truncated=True),
            (image.width, image.height),
        )
        for instance in instances
    ).encode()


def format_yolo_row(class_id: int, polygons: list[np.ndarray], image_size: tuple[int, int]) -> str:
    """Join the (n, 2) `polygons` of one instance into a line, normalised by `image_size` (width, height)."""
    normalised_xy = join_polygons(polygons) / image_size
    return f"{class_id - 1} {' '.join(f'{coordinate:.6f}' for coordinate in normalised_xy.flat)}\n"


def encode_yolo_config(
    class_names: ClassNames, train_directory: str = "images", val_directory: str = "images"
) -> bytes:
    """Encode `data.yaml`. It has no `path` key, so Ultralytics resolves the directories relative to it."""
    names = dict(enumerate(map(escape_name, list_names_by_id(class_names))))
    config = {"train": train_directory, "val": val_directory, "names": names}
    return yaml.safe_dump(config, allow_unicode=True).encode()
