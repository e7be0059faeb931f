"""Image decoding: orientation, colour modes, bit depths and corrupt files."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from coseg.formats.images import ImageDecodeError, load_image, read_upright_size
from coseg.method.extraction import make_working_image

UPRIGHT_IMAGE = np.array([[[220, 30, 30], [30, 220, 30]], [[30, 30, 220], [230, 230, 230]]], np.uint8)
UPRIGHT_IMAGE = UPRIGHT_IMAGE.repeat(32, axis=0).repeat(48, axis=1)
STORED_BY_ORIENTATION = {
    1: UPRIGHT_IMAGE,
    2: UPRIGHT_IMAGE[:, ::-1],
    3: UPRIGHT_IMAGE[::-1, ::-1],
    4: UPRIGHT_IMAGE[::-1],
    5: UPRIGHT_IMAGE.swapaxes(0, 1),
    6: np.rot90(UPRIGHT_IMAGE),
    7: UPRIGHT_IMAGE[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT_IMAGE, -1),
}


def compute_mean_error(pixels, expected):
    return np.abs(pixels.astype(int) - expected).mean()


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED_BY_ORIENTATION)
def test_load_image_applies_exif_orientation(tmp_path, format_name, orientation):
    path = tmp_path / "photo.JPG"
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(STORED_BY_ORIENTATION[orientation]).save(path, format_name, exif=exif.tobytes())
    assert read_upright_size(path) == (96, 64)
    assert compute_mean_error(load_image(path), UPRIGHT_IMAGE) < 6


@pytest.mark.parametrize(
    ("mode", "format_name"), [("P", "GIF"), ("P", "PNG"), ("RGB", "BMP"), ("CMYK", "JPEG"), ("RGBA", "PNG")]
)
def test_load_image_converts_colour_modes(tmp_path, mode, format_name):
    Image.fromarray(UPRIGHT_IMAGE).convert(mode, palette=Image.Palette.ADAPTIVE).save(
        tmp_path / "a", format_name
    )
    assert compute_mean_error(load_image(tmp_path / "a"), UPRIGHT_IMAGE) < 3


@pytest.mark.parametrize("mode", ["L", "I;16", "RGBA", "CMYK", "P"])
@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_load_image_orients_uncompressed_tiff(tmp_path, mode, orientation):
    def save_and_load(pixels, **tags):
        grey = Image.fromarray(pixels[..., 0])
        image = (
            Image.fromarray(pixels[..., 0].astype(np.uint16) * 257) if mode == "I;16" else grey.convert(mode)
        )
        image.save(tmp_path / "a.tif", **tags)
        return load_image(tmp_path / "a.tif")

    assert np.array_equal(
        save_and_load(STORED_BY_ORIENTATION[orientation], tiffinfo={274: orientation}),
        save_and_load(UPRIGHT_IMAGE),
    )


@pytest.mark.parametrize("grey_levels", [[255], [0], [90], [0, 255], [128, 250]])
def test_load_image_chooses_contrasting_matte(tmp_path, grey_levels):
    rgba = np.zeros((20, 20, 4), np.uint8)
    rgba[5:15, 5:15] = [[grey, grey, grey, 255] for grey in np.resize(grey_levels, 10)]
    Image.fromarray(rgba).save(tmp_path / "a.png")
    pixels = load_image(tmp_path / "a.png").astype(int)
    assert np.abs(pixels[5:15, 5:15] - pixels[0, 0]).min() > 100


def load_grey_tiff(tmp_path, levels):
    """Save the (height, width) `levels` as a TIFF, and return the decoded 8-bit levels."""
    Image.fromarray(levels).save(tmp_path / "a.tif")
    return load_image(tmp_path / "a.tif")[..., 0].astype(int)


GRADIENT = np.linspace(0, 1, 32).repeat(3) * np.ones((9, 1))


@pytest.mark.parametrize(
    ("peak", "dtype", "hot_level"), [(1000, "u2", 65535), (0.9, "f4", 1e9), (900, "i4", -(10**6))]
)
def test_load_image_scaling_ignores_hot_pixel(tmp_path, peak, dtype, hot_level):
    levels = (GRADIENT * peak).astype(dtype)
    expected = load_grey_tiff(tmp_path, levels)
    levels[4, 40] = hot_level
    assert expected.max() > 200
    assert np.count_nonzero(load_grey_tiff(tmp_path, levels) != expected) == 1


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_load_image_scaling_is_continuous_and_unclipped(tmp_path, dtype):
    peaks = [255, 1023, 4095, 16383, 21845, 32767] if dtype == "u2" else [0.25, 0.5, 1, 1.5, 2, 255]
    for peak in peaks:
        darker, brighter = (
            load_grey_tiff(tmp_path, (GRADIENT * scale).round(4).astype(dtype))
            for scale in (peak, peak * 1.004)
        )
        assert np.abs(darker - brighter).max() <= 5
        assert len(np.unique(brighter)) == 32


def test_load_image_does_not_stretch_dim_16_bit_image(tmp_path):
    grey = (GRADIENT * 180).astype(np.uint16)
    assert np.array_equal(load_grey_tiff(tmp_path, grey * 257), grey)


def test_load_image_defaults_to_white_matte(tmp_path):
    Image.new("RGBA", (4, 4), (9, 90, 9, 0)).save(tmp_path / "a.png")
    assert (load_image(tmp_path / "a.png") == 255).all()


@pytest.mark.parametrize(
    ("white_level", "dtype", "name"),
    [
        (255, "u1", "a.png"),
        (4095, "u2", "a.png"),
        (65535, "u2", "a.png"),
        (4095, ">u2", "a.tif"),
        (1, "f4", "a.tif"),
    ],
)
def test_load_image_scales_grey_of_any_bit_depth(tmp_path, white_level, dtype, name):
    grey = np.arange(256).reshape(16, 16).repeat(3, 0).repeat(3, 1)
    levels = grey * white_level / 255
    Image.fromarray((levels if white_level == 1 else levels.round()).astype(dtype)).save(tmp_path / name)
    assert np.array_equal(load_image(tmp_path / name), np.dstack([grey] * 3))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize(
    ("size", "expected_shape"),
    [((16, 16), (16, 16, 3)), ((9000, 20), (1, 100, 3)), ((803, 1001), (100, 80, 3))],
)
def test_working_image_is_bounded_and_never_enlarged(tmp_path, name, size, expected_shape):
    Image.new("RGB", size).save(tmp_path / name)
    assert make_working_image(load_image(tmp_path / name), 100).shape == expected_shape


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
@pytest.mark.parametrize("retained_fraction", [0, 0.01, 0.7])
def test_load_image_rejects_truncated_file(tmp_path, format_name, retained_fraction):
    path = tmp_path / "a"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path, format_name)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(ImageDecodeError):
        load_image(path)


def test_load_image_ignores_corrupt_exif(tmp_path):
    Image.fromarray(UPRIGHT_IMAGE).save(tmp_path / "a.png", exif=b"Exif\0\0nonsense")
    assert np.array_equal(load_image(tmp_path / "a.png"), UPRIGHT_IMAGE)


def test_read_upright_size_checks_pixel_limit_from_header(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # as in coseg's own processes

    def write_png_header(width, height):
        """Write a PNG of one pixel whose header declares `width` × `height`."""
        path = tmp_path / "a.png"
        Image.new("L", (1, 1)).save(path)
        content = path.read_bytes()
        header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
        path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
        return path

    assert read_upright_size(write_png_header(20000, 10000)) == (20000, 10000)
    with pytest.raises(ImageDecodeError, match="200 megapixels"):
        read_upright_size(write_png_header(20001, 10000))
