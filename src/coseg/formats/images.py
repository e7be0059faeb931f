"""Decode image files to upright 8-bit RGB."""

import hashlib
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from coseg.errors import CosegError

MAX_MEGAPIXELS = 200  # above Pillow's default limit, which coseg disables only in its own processes

_PILLOW_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "HEIF", "WEBP", "TIFF", "AVIF")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)
_MATTE_LEVELS = (255, 0, 128)  # grey backgrounds for alpha compositing, in order of preference
_MIN_MATTE_CONTRAST = 40  # grey levels
_MAX_LOW_CONTRAST_FRACTION = 0.1  # of the opaque pixels
_DECODER_ERRORS = (OSError, ValueError, SyntaxError, RuntimeError, EOFError, TypeError, struct.error)

pillow_heif.register_heif_opener()


class ImageDecodeError(CosegError):
    """A file cannot be decoded as an image. The message is the reason, without the file name."""


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open `path` by its content, whatever its suffix. Decoder errors in the block raise ImageDecodeError."""
    try:
        # Given a path, Pillow memory-maps an uncompressed TIFF, and corrupts it if it has an orientation.
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
            Image.open(file, formats=_PILLOW_FORMATS) as image,
        ):
            if image.width * image.height > MAX_MEGAPIXELS * 10**6:
                raise ImageDecodeError(
                    f"{image.width}×{image.height} pixels is over the limit of {MAX_MEGAPIXELS} megapixels"
                )
            yield image
    except UnidentifiedImageError:
        raise ImageDecodeError("not an image in a supported format, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise ImageDecodeError("it is larger than this program's PIL.Image.MAX_IMAGE_PIXELS allows") from None
    except _DECODER_ERRORS as error:
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise ImageDecodeError(f"cannot be read: {reason}") from None


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return the (width, height) of the image at `path` after EXIF rotation. Reads only the header."""
    with open_image(path) as image:
        width, height = image.size
        return (height, width) if _read_orientation(image) in _AXIS_SWAPPING_ORIENTATIONS else (width, height)


def is_canonical_image(image: Image.Image) -> bool:
    """Return whether `image` is stored upright, opaque, and as 8-bit grey or RGB."""
    return image.mode in ("RGB", "L") and not image.has_transparency_data and _read_orientation(image) == 1


def load_image(path: Path) -> np.ndarray:
    """Decode the image file at `path` to upright (height, width, 3) uint8 RGB."""
    with open_image(path) as image:
        return decode_upright_rgb(image)


def decode_upright_rgb(image: Image.Image) -> np.ndarray:
    """Decode `image` to (height, width, 3) uint8 RGB, and apply its EXIF orientation."""
    orientation = _read_orientation(image)
    image.load()
    rgb_image = _convert_to_rgb(image)
    if orientation in _TRANSPOSE_BY_ORIENTATION:
        rgb_image = rgb_image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    return np.asarray(rgb_image)


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8, that remains to be applied after decoding `image`."""
    if image.format == "TIFF":  # Pillow's TIFF decoder applies it
        return 1
    try:
        # The PNG plugin's override decodes all pixels to find trailing EXIF, so call the base method.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except _DECODER_ERRORS:  # viewers also ignore corrupt EXIF
        return 1


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        return Image.fromarray(_scale_to_uint8(np.asarray(image))).convert("RGB")
    if image.has_transparency_data:
        # The colour of a transparent pixel is arbitrary, so it must not affect the segmentation.
        rgba_image = image.convert("RGBA")
        composite = Image.new("RGB", image.size, (_choose_matte_level(rgba_image),) * 3)
        composite.paste(rgba_image, mask=rgba_image)
        return composite
    return image if image.mode == "RGB" else image.convert("RGB")


def _choose_matte_level(rgba_image: Image.Image) -> int:
    """Return the first of _MATTE_LEVELS that contrasts with the opaque pixels, or else the best one."""
    opaque_mask = rgba_image.getchannel("A").point(lambda alpha: 255 * (alpha > 127))
    histogram = np.array(rgba_image.convert("L").histogram(opaque_mask))
    low_contrast_counts = {
        level: histogram[np.abs(np.arange(256) - level) < _MIN_MATTE_CONTRAST].sum()
        for level in _MATTE_LEVELS
    }
    tolerated_count = _MAX_LOW_CONTRAST_FRACTION * histogram.sum()
    return min(_MATTE_LEVELS, key=lambda level: max(low_contrast_counts[level], tolerated_count))


def _scale_to_uint8(grey: np.ndarray) -> np.ndarray:
    """Scale the (height, width) 16-bit, 32-bit or float image `grey` to uint8.

    The white level is the format's full scale if the peak reaches half of that, and otherwise the peak,
    because cameras store 10 or 12 bits in 16-bit files. The gain is continuous between the two cases.
    """
    levels = np.nan_to_num(grey.astype(np.float32), copy=False, posinf=0, neginf=0)
    denoised = cv2.medianBlur(levels, 3)  # removes hot and dead pixels
    denoised = denoised if np.ptp(denoised) else levels
    black, peak = min(float(denoised.min()), 0.0), float(denoised.max())
    full_scale = 1.0 if grey.dtype.kind == "f" else 65535.0
    full_scale_weight = float(np.interp(peak / full_scale, (0.25, 0.5), (0, 1)))
    white = peak if black else max(peak, full_scale * full_scale_weight)
    levels -= black
    levels *= 255 / (white - black or 1)
    return levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)


def hash_pixels(pixels: np.ndarray) -> str:
    """Return a SHA-256 of `pixels` and their shape, which is independent of the file's metadata."""
    checksum = hashlib.sha256(str(pixels.shape).encode())
    checksum.update(np.ascontiguousarray(pixels).data)
    return checksum.hexdigest()
