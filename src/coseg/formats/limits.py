"""Size limits for label input, listed in docs/labels.md. No heavy imports: the Snakefile imports this."""

import mmap
from dataclasses import dataclass
from pathlib import Path

from coseg.errors import CosegError


class LimitError(CosegError, ValueError):
    """Input exceeds a limit. It is a ValueError so that `wrap_file_errors` adds the file name."""


@dataclass(frozen=True)
class Limit:
    """An inclusive `maximum`, with the `quantity` and the `remedy` that its error message names."""

    maximum: int
    quantity: str
    remedy: str

    def check_value(self, value: int) -> None:
        """Raise LimitError if `value` exceeds the maximum."""
        if value > self.maximum:
            raise LimitError(self._format_message(value))

    def check_file(self, file: Path, value: int) -> None:
        """Raise a CosegError that names `file` if `value` exceeds the maximum."""
        if value > self.maximum:
            raise CosegError(f"{file}: {self._format_message(value)}.")

    def _format_message(self, value: int) -> str:
        return f"{value:,} {self.quantity} exceed the limit of {self.maximum:,}; {self.remedy}"


_SPLIT_FILE_REMEDY = "split the labels into several files"
_YAML_REMEDY = "list only the classes and directories in it"
_SIMPLIFY_REMEDY = "simplify the outlines, or give a mask"
_TILE_REMEDY = "remove shapes, or split the photo into tiles"

FILE_BYTES = Limit(10**9, "bytes in one file", _SPLIT_FILE_REMEDY)
JSON_VALUES = Limit(100_000_000, "JSON values", _SPLIT_FILE_REMEDY)
JSON_CONTAINERS = Limit(20_000_000, "JSON arrays and objects", _SPLIT_FILE_REMEDY)
XML_TAGS = Limit(20_000_000, "XML tags", _SPLIT_FILE_REMEDY)
XML_ENTITIES = Limit(0, "XML entity declarations", "write their text in place")
TEXT_LINES = Limit(5_000_000, "lines", _SPLIT_FILE_REMEDY)
YAML_BYTES = Limit(2_000_000, "bytes of YAML", _YAML_REMEDY)
YAML_EXPANDED_SIZE = Limit(10_000_000, "characters of YAML with its aliases expanded", _YAML_REMEDY)

SHAPE_VERTICES = Limit(1_000_000, "vertices in one shape", _SIMPLIFY_REMEDY)
SHAPE_OUTLINE_LENGTH = Limit(5_000_000, "pixels of outline in one shape", _SIMPLIFY_REMEDY)
MASK_SHAPE_PIXELS = Limit(200_000_000, "pixels in one mask shape", "crop it to its object")
RLE_LENGTH = Limit(10_000_000, "counts or characters in one run-length mask", "give a mask image")

IMAGE_SHAPES = Limit(100_000, "shapes on one photo", _TILE_REMEDY)
IMAGE_OUTLINE_LENGTH = Limit(50_000_000, "pixels of outline on one photo", _SIMPLIFY_REMEDY)
IMAGE_BOX_AREA = Limit(10**9, "pixels in the bounding boxes of one photo's objects", _TILE_REMEDY)
MASK_OBJECTS = Limit(
    1_000_000, "connected components in one mask", "remove its noise, or split the photo into tiles"
)


def read_limited_bytes(file: Path, limit: Limit = FILE_BYTES) -> bytes:
    """Read `file` after checking its size against `limit`."""
    limit.check_file(file, file.stat().st_size)
    return file.read_bytes()


def read_limited_lines(file: Path) -> bytes:
    """Read `file`, and check its size and its line count. Lines may end in LF, CRLF or CR."""
    content = read_limited_bytes(file)
    TEXT_LINES.check_file(file, max(content.count(b"\n"), content.count(b"\r")))
    return content


def require_memory(byte_count: int) -> None:
    """Raise MemoryError unless `byte_count` more bytes can be mapped. No page is touched.

    Call it before native code that crashes when an allocation fails, as pycocotools and pydantic-core do.
    """
    try:
        mmap.mmap(-1, byte_count, mmap.MAP_PRIVATE).close()
    except OSError:
        raise MemoryError from None
