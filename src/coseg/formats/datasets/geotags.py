"""Remove the GPS position from a JPEG or PNG without touching its compressed pixels.

Pillow cannot rewrite either container losslessly, so segments and chunks are filtered here. Opaque blocks
(maker notes, thumbnails, secondary images, trailers) can hold their own position, and are dropped whole.
"""

import re
import struct
import warnings
import zlib
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from PIL import ExifTags, Image

_POSITION_PATTERN = "gps|latitude|longitude|longtitude|altitude"  # DJI writes "Longtitude"
_POSITION_TEXT = re.compile(_POSITION_PATTERN.encode(), re.IGNORECASE)
# Also the properties that embed an image, or that refer to data which is dropped.
_XMP_PROPERTY = re.compile(
    f"{_POSITION_PATTERN}|:(thumbnails|data|hasextendedxmp)$|^(container|hdrgm):|motionphoto|microvideo",
    re.IGNORECASE,
)
_EXIF_TAGS = (
    *(ExifTags.IFD.GPSInfo, ExifTags.IFD.MakerNote, ExifTags.Base.XMLPacket),
    *(ExifTags.Base.ImageResources, ExifTags.Base.DNGPrivateData),
)
_EXIF_HEADER = b"Exif\0\0"
_XMP_HEADER = b"http://ns.adobe.com/xap/1.0/\0"

_APP0 = 0xE0
_APP1 = 0xE1
_APP15 = 0xEF
_COMMENT = 0xFE
_END_OF_IMAGE = 0xD9
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # not stuffing, a restart marker or padding
_COLOUR_SEGMENTS = {0xE0: b"JFIF\0", 0xE2: b"ICC_PROFILE\0", 0xEE: b"Adobe"}
_MAX_SEGMENT_BYTES = 65533

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_IMAGE_CHUNKS = {
    *(b"IHDR", b"PLTE", b"IDAT", b"IEND", b"tRNS", b"cHRM", b"gAMA", b"iCCP", b"sBIT", b"sRGB", b"cICP"),
    *(b"mDCV", b"cLLI", b"bKGD", b"hIST", b"pHYs", b"sPLT", b"tIME", b"acTL", b"fcTL", b"fdAT"),
}
_MAX_TEXT_BYTES = 2**24


def remove_geotags(content: bytes) -> bytes | None:
    """Return the JPEG or PNG `content` without a position, or None if its end marker is missing."""
    return _filter_png(content) if content.startswith(_PNG_SIGNATURE) else _filter_jpeg(content)


def _filter_jpeg(content: bytes) -> bytes | None:
    parts, offset = [], 0
    while match := _JPEG_MARKER.search(content, offset):
        parts.append(content[offset : match.start()])
        marker = match[0][1]
        if marker == _END_OF_IMAGE:
            return b"".join([*parts, match[0]])
        offset = match.end() + max(int.from_bytes(content[match.end() : match.end() + 2]), 2)
        payload = _filter_segment(marker, content[match.end() + 2 : offset])
        if payload is not None and len(payload) <= _MAX_SEGMENT_BYTES:
            parts += [match[0], (len(payload) + 2).to_bytes(2), payload]
    return None


def _filter_segment(marker: int, payload: bytes) -> bytes | None:
    if marker == _APP1 and payload.startswith(_EXIF_HEADER):
        return _filter_exif(payload)
    if marker == _APP1 and payload.startswith(_XMP_HEADER):
        packet = _filter_xmp(payload.removeprefix(_XMP_HEADER))
        return packet and _XMP_HEADER + packet
    if _APP0 <= marker <= _APP15:
        return (
            payload if marker in _COLOUR_SEGMENTS and payload.startswith(_COLOUR_SEGMENTS[marker]) else None
        )
    return None if marker == _COMMENT and _POSITION_TEXT.search(payload) else payload


def _filter_png(content: bytes) -> bytes | None:
    parts, offset = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while offset + 12 <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        chunk = content[offset : offset + length + 12]
        offset += length + 12
        if chunk_type in _PNG_IMAGE_CHUNKS:
            parts.append(chunk)
        elif payload := _filter_chunk(chunk_type, chunk[8:-4]):
            body = chunk_type + payload
            parts += [len(payload).to_bytes(4), body, zlib.crc32(body).to_bytes(4)]
        if chunk_type == b"IEND":
            return b"".join(parts)
    return None


def _filter_chunk(chunk_type: bytes, payload: bytes) -> bytes | None:
    if chunk_type == b"eXIf":
        exif = _filter_exif(payload)
        return exif and exif.removeprefix(_EXIF_HEADER)
    keyword, _, text = payload.partition(b"\0")
    # ImageMagick stores whole EXIF and XMP blocks as hexadecimal "Raw profile" text.
    if chunk_type not in (b"tEXt", b"zTXt", b"iTXt") or keyword.lower().startswith((b"raw profile", b"exif")):
        return None
    is_compressed = chunk_type == b"zTXt" or (chunk_type == b"iTXt" and text[:1] == b"\1")
    if chunk_type != b"tEXt":
        text = text[1:] if chunk_type == b"zTXt" else text[2:].split(b"\0", 2)[-1]
    try:
        text = zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES) if is_compressed else text
    except zlib.error:
        return None
    if chunk_type == b"iTXt" and keyword == b"XML:com.adobe.xmp":
        packet = _filter_xmp(text)
        return packet and keyword + bytes(5) + packet
    return None if _POSITION_TEXT.search(keyword + text) else payload


def _filter_exif(payload: bytes) -> bytes | None:
    """Serialise `payload` without _EXIF_TAGS, which also drops the thumbnail and unreferenced bytes."""
    exif = Image.Exif()
    try:
        with warnings.catch_warnings(action="ignore"):
            exif.load(payload)
            for directory in (exif.get_ifd(ExifTags.IFD.Exif), exif):
                for tag in _EXIF_TAGS:
                    directory.pop(tag, None)
            return exif.tobytes()
    except Exception:  # Pillow raises many types for damaged EXIF, and dropping the block is always safe
        return None


def _filter_xmp(packet: bytes) -> bytes | None:
    try:
        document = minidom.parseString(packet.rstrip(b"\0"))
        elements = document.getElementsByTagName("*")
    except ExpatError, ValueError, LookupError, RecursionError:
        return None
    is_changed = False
    for element in elements:
        for name in list(element.attributes.keys()):
            if _XMP_PROPERTY.search(name) and not name.startswith("xmlns"):
                element.removeAttribute(name)
                is_changed = True
        if _XMP_PROPERTY.search(element.tagName) and element.parentNode:
            element.parentNode.removeChild(element)
            is_changed = True
    return "".join(node.toxml() for node in document.childNodes).encode() if is_changed else packet
