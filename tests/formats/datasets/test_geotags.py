"""No file of a data set holds the position where an image was taken."""

import io
import struct

import numpy as np
import pytest
from formats.datasets.finished_run import make_image, read_files
from PIL import ExifTags, Image, PngImagePlugin

from coseg.formats.datasets.geotags import remove_geotags

SECRET = "SECRETPOSITION"
XMP = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:exif="http://ns.adobe.com/exif/1.0/" xmlns:dc="http://purl.org/dc/elements/1.1/"
exif:GPSLatitude="{SECRET}"><exif:GPSLongitude>{SECRET}</exif:GPSLongitude><dc:rights>CC-BY</dc:rights>
</rdf:Description></rdf:RDF></x:xmpmeta>"""


def make_exif(orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Orientation] = "Camera", orientation
    exif[ExifTags.IFD.GPSInfo] = {
        ExifTags.GPS.GPSLatitude: (48.0, 8.0, 7.0),
        ExifTags.GPS.GPSMapDatum: SECRET,
    }
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ISOSpeedRatings: 200, ExifTags.Base.MakerNote: SECRET.encode()}
    return exif.tobytes()


def make_file(image_format, **options):
    file = io.BytesIO()
    make_image(1).save(file, image_format, **options)
    return file.getvalue()


def make_geotagged_files():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP, zip=True)
    text.add_text("Raw profile type exif", make_exif().hex(), zip=True)
    text.add_text("exif:GPSLatitude", SECRET)
    tags = {"exif": make_exif(), "xmp": XMP.encode()}
    jpeg = make_file("JPEG", **tags)
    photoshop = b"Photoshop 3.0\0" + make_exif()
    return {
        "baseline.jpg": jpeg,
        "progressive.jpg": make_file("JPEG", progressive=True, restart_marker_blocks=2, **tags),
        "trailer.jpg": jpeg + jpeg,
        "thumbnail.jpg": make_file("JPEG", **tags | {"exif": make_exif() + jpeg}),
        "photoshop.jpg": jpeg[:2]
        + b"\xff\xed"
        + struct.pack(">H", len(photoshop) + 2)
        + photoshop
        + jpeg[2:],
        "multi.jpg": make_file("MPO", save_all=True, append_images=[make_image(2)], **tags),
        "chunks.png": make_file("PNG", exif=make_exif(), pnginfo=text) + jpeg,
    }


def assert_no_position(content):
    assert SECRET.encode() not in content
    with Image.open(io.BytesIO(content)) as image:
        image.load()
        assert not image.getexif().get_ifd(ExifTags.IFD.GPSInfo)
        assert SECRET not in str(image.info)
        assert SECRET.encode().hex() not in str(image.info)


@pytest.mark.parametrize("name", make_geotagged_files())
def test_export_copy_loses_position_but_not_pixels(run, name):
    original = make_geotagged_files()[name]
    run.add_image(name)
    (run.image_directory / name).write_bytes(original)
    run.export_dataset("cvat")
    content = (run.dataset_directory / "images" / name).read_bytes()
    assert_no_position(content)
    with Image.open(io.BytesIO(content)) as copy:
        assert np.array_equal(copy, Image.open(io.BytesIO(original)))
        assert copy.getexif()[ExifTags.Base.Make] == "Camera"
        assert copy.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.ISOSpeedRatings] == 200
        assert b"CC-BY" in copy.info["xmp"]
    assert remove_geotags(content) == content
    assert (run.image_directory / name).read_bytes() == original


@pytest.mark.parametrize(("dataset_format", "file_count"), [("cvat", 4), ("cutouts", 8)])
def test_export_converted_images_have_no_position(run, dataset_format, file_count):
    for name in ("a.webp", "b.heic", "c.avif"):
        run.add_image(name, exif=make_exif(), xmp=XMP.encode())
    run.add_image("rotated.jpg", image=make_image(9, (80, 60)), exif=make_exif(6), xmp=XMP.encode())
    run.export_dataset(dataset_format)
    files = [content for name, content in read_files(run.dataset_directory).items() if "/" in name]
    assert len(files) == file_count
    for content in files:
        assert_no_position(content)


def test_remove_geotags_damaged_metadata_is_dropped():
    content = make_file("JPEG", exif=b"Exif\0\0broken" + SECRET.encode(), xmp=XMP[:-20].encode())
    assert remove_geotags(content) == make_file("JPEG")
