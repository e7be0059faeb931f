"""The path of each result in the output directory, valid for any image name and any class name."""

import hashlib
import os
import re
import unicodedata

from coseg.core.structures import ClassNames

MASKS = "masks"
CUTOUTS = "cutouts"
PREVIEWS = "report"
YOLO = "yolo"
LABELME = "labelme"
EDITED = "edited"
OPTIONAL_FORMATS = (YOLO, LABELME)
RESULT_DIRECTORIES = (MASKS, CUTOUTS, PREVIEWS, *OPTIONAL_FORMATS)
YOLO_DATASET = f"{YOLO}/data.yaml"

MAX_NAME_BYTES = 255
MAX_CLASS_CHARACTERS = 48  # at four bytes each, this leaves room for a class id


def hash_stem(stem: str) -> str:
    """Return a hash of `stem` as `<directory>/<name>`, which is safe in any path or URL."""
    digest = hashlib.sha256(os.fsencode(stem)).hexdigest()
    return f"{digest[0]}/{digest[1:20]}"


def append_suffix(stem: str, suffix: str) -> str:
    """Append `suffix` to `stem`. A file name over MAX_NAME_BYTES is truncated, and ends in a hash."""
    directory, separator, name = stem.rpartition("/")
    if len(os.fsencode(name + suffix)) > MAX_NAME_BYTES:
        suffix = f"~{hash_stem(stem).replace('/', '')}{suffix}"
        while len(os.fsencode(name + suffix)) > MAX_NAME_BYTES:
            name = name[:-1]
    return directory + separator + name + suffix


def get_mask_path(stem: str) -> str:
    return f"{MASKS}/{append_suffix(stem, '.png')}"


def get_cutout_path(class_directory: str, stem: str) -> str:
    return f"{CUTOUTS}/{class_directory}/{append_suffix(stem, '.png')}"


def get_yolo_path(stem: str) -> str:
    return f"{YOLO}/labels/{append_suffix(stem, '.txt')}"


def get_labelme_path(stem: str) -> str:
    return f"{LABELME}/{append_suffix(stem, '.json')}"


def get_preview_paths(stem: str) -> tuple[str, str, str]:
    """Return the paths of the report's thumbnail, large preview and contours for `stem`."""
    prefix = f"{PREVIEWS}/{hash_stem(stem)}"
    return f"{prefix}-thumb.jpg", f"{prefix}-view.jpg", f"{prefix}-objects.js"


def make_class_directory_names(class_names: ClassNames) -> dict[int, str]:
    """Return a safe directory name for each class id, unique even on a case-insensitive file system."""
    directories: dict[int, str] = {}
    for class_id, name in class_names.items():
        sanitised_name = re.sub(r"[^\w .()+-]", "_", unicodedata.normalize("NFC", name))
        directory = sanitised_name[:MAX_CLASS_CHARACTERS].strip(". ") or "class"
        while directory.casefold() in map(str.casefold, directories.values()):
            directory += f"-{class_id}"
        directories[class_id] = directory
    return directories


def escape_name(name: str) -> str:
    r"""Return `name` as valid Unicode for tables and pages: a byte that is not UTF-8 becomes `\xNN`."""
    escaped = re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", name)
    return escaped.encode(errors="backslashreplace").decode()
