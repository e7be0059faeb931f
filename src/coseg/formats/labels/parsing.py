"""Read label files as text, JSON, XML or zip. Every failure is a one-line error that names the file."""

import csv
import io
import json
import lzma
import shutil
import tempfile
import traceback
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

import cv2
from pydantic import BaseModel, ConfigDict, FailFast, ValidationError, model_validator
from yaml import YAMLError

from coseg.errors import CosegError
from coseg.formats import limits
from coseg.formats.images import ImageDecodeError

# Only the first error is reported, and collecting one per item can take gigabytes.
type FailFastList[Item] = Annotated[list[Item], FailFast()]

MAX_ZIP_BYTES = 2 * 10**9  # uncompressed
MAX_ZIP_MEMBER_BYTES = 500 * 10**6
MAX_ZIP_MEMBERS = 100_000

_UNZIP_REMEDY = "unzip it, and give its folder"
_PREFIX_LENGTH = 1 << 14  # characters that are read to detect a format

# Upper estimates of what pydantic-core allocates to validate one record.
_RECORD_BYTES = 32 * 2**20
_LIST_ITEM_BYTES = 128
_DICT_ITEM_BYTES = 1024


class JsonRecord(BaseModel):
    """Base model for JSON objects in label files, where ids and names may be numbers or strings."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _require_memory(cls, fields: Any) -> Any:
        values = fields.values() if isinstance(fields, dict) else ()
        limits.require_memory(_RECORD_BYTES + sum(map(_estimate_validation_bytes, values)))
        return fields


def _estimate_validation_bytes(value: object) -> int:
    """Estimate the memory for the items of `value` and its nested lists. Nested records check their own."""
    if not isinstance(value, list | dict):
        return 0
    items, item_bytes = (
        (value.values(), _DICT_ITEM_BYTES) if isinstance(value, dict) else (value, _LIST_ITEM_BYTES)
    )
    nested_count = sum(len(item) for item in items if isinstance(item, list))
    return len(items) * item_bytes + nested_count * _LIST_ITEM_BYTES


@contextmanager
def wrap_memory_errors(origin: Path | str) -> Iterator[None]:
    """Report a failed allocation as a CosegError that names `origin`."""
    try:
        yield
    except (MemoryError, cv2.error) as error:
        if isinstance(error, cv2.error) and not any(
            text in str(error) for text in ("Insufficient memory", "bad_alloc")
        ):
            raise
        traceback.clear_frames(error.__traceback__)  # frees the partial result
        raise CosegError(f"{origin}: out of memory; allow more memory, or use smaller files.") from None


@contextmanager
def wrap_file_errors(origin: Path | str) -> Iterator[None]:
    """Convert I/O and parse errors to a CosegError that names `origin`, a file or a location in one."""
    try:
        with wrap_memory_errors(origin):
            yield
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        raise CosegError(f"{origin}: {field_path}: {first_error['msg']}.") from None
    except UnicodeDecodeError:
        raise CosegError(f"{origin}: the text is not UTF-8; save it with that encoding.") from None
    except json.JSONDecodeError as error:
        raise CosegError(f"{origin}: not valid JSON: {error}.") from None
    except OSError as error:
        raise CosegError(f"{origin}: {error.strerror or error}.") from None
    except (ValueError, OverflowError, RecursionError, YAMLError, csv.Error, ImageDecodeError) as error:
        raise CosegError(f"{origin}: {' '.join(str(error).split())}.") from None


def read_text(file: Path) -> str:
    """Read `file` as UTF-8 with universal newlines, without its byte order mark."""
    with wrap_file_errors(file):
        return io.TextIOWrapper(io.BytesIO(limits.read_limited_lines(file)), encoding="utf-8-sig").read()


def read_text_prefix(file: Path) -> str:
    """Read the start of `file`, replacing invalid bytes: it may be an unrelated file in any encoding."""
    with wrap_file_errors(file), file.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(_PREFIX_LENGTH)


def read_json_value(file: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Parse `file` as a JSON value of any type. `object_hook` is passed to `json.loads`."""
    with wrap_file_errors(file):
        return json.loads(_read_json_text(file), object_hook=object_hook)


def _read_json_text(file: Path) -> str:
    """Decode `file` after bounding its parsed size by its delimiters. The bytes are freed on return."""
    content = limits.read_limited_bytes(file)
    limits.JSON_VALUES.check_value(content.count(b",") + 1)
    limits.JSON_CONTAINERS.check_value(content.count(b"[") + content.count(b"{"))
    return content.decode(json.detect_encoding(content), "surrogatepass")


def read_json_keys(file: Path) -> set[str]:
    """Return the top-level keys of `file`, if any. Values are discarded while parsing, to save memory."""
    keys = read_json_value(file, object_hook=tuple)
    return set(keys) if isinstance(keys, tuple) else set()


def read_xml(file: Path) -> ElementTree.Element:
    """Parse `file`, and return its root element with the namespaces removed from all tags."""
    with wrap_file_errors(file):
        content = limits.read_limited_bytes(file)
        limits.XML_TAGS.check_value(content.count(b"<"))
        limits.XML_ENTITIES.check_value(
            content.replace(b"\0", b"").count(b"<!ENTITY")
        )  # UTF-16 has null bytes
        try:
            document = ElementTree.parse(io.BytesIO(content)).getroot()
        except (ElementTree.ParseError, LookupError) as error:
            raise ValueError(f"not valid XML: {error}") from None
    for element in document.iter():
        element.tag = element.tag.rpartition("}")[2]
    return document


def read_json_object(file: Path) -> dict[str, Any]:
    """Return the top-level JSON object of `file`, or {} if the top-level value is of another type."""
    document = read_json_value(file)
    return document if isinstance(document, dict) else {}


class ExtractedArchive:
    """A zip file, extracted to a temporary `directory` that is removed when this object is collected."""

    def __init__(self, zip_path: Path) -> None:
        self.zip_path = zip_path
        with wrap_file_errors(zip_path):
            temporary_directory = tempfile.mkdtemp(prefix="coseg-")
            self.remove_files = weakref.finalize(self, shutil.rmtree, temporary_directory, ignore_errors=True)
            # Nested, so that the search for a class list in parent directories stays in the temporary one.
            self.directory = Path(temporary_directory, "zip", "zip", "zip")
            try:
                self.directory.mkdir(parents=True)
                _extract_zip(zip_path, self.directory)
            except BaseException:
                self.remove_files()
                raise

    def rewrite_paths(self, message: str) -> str:
        """Replace the temporary directory in `message` with the path of the zip file."""
        return message.replace(str(self.directory), str(self.zip_path))


def _extract_zip(zip_path: Path, directory: Path) -> None:
    try:
        with zipfile.ZipFile(zip_path, metadata_encoding="utf-8") as archive:  # macOS omits the UTF-8 flag
            members = archive.infolist()
            sizes = [member.file_size for member in members]  # zipfile never reads past the declared size
            for value, maximum, quantity in (
                (len(members), MAX_ZIP_MEMBERS, "files"),
                (sum(sizes), MAX_ZIP_BYTES, "bytes"),
                (max(sizes, default=0), MAX_ZIP_MEMBER_BYTES, "bytes in one file"),
            ):
                if value > maximum:
                    raise CosegError(
                        f"{zip_path} unpacks to more than the limit of {maximum:,} {quantity} "
                        f"({value:,}); if you trust it, {_UNZIP_REMEDY}."
                    )
            for member in members:
                member.filename = member.filename.replace("\\", "/")
                archive.extract(member, directory)  # strips `..` and a leading slash, and creates no links
    except UnicodeDecodeError:
        raise CosegError(f"{zip_path} has file names that are not UTF-8; {_UNZIP_REMEDY}.") from None
    except RuntimeError:
        raise CosegError(f"{zip_path} has a password or unsupported compression; {_UNZIP_REMEDY}.") from None
    except zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError:
        raise CosegError(f"{zip_path} is damaged or is not a zip file; download it again.") from None
