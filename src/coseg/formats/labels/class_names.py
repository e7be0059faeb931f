"""Class names: normalisation, reserved names, and the class lists that accompany labels."""

import re
import unicodedata
from collections import Counter
from pathlib import Path

from coseg.core.structures import BACKGROUND, UNKNOWN
from coseg.errors import CosegError
from coseg.formats.discovery import YAML_SUFFIXES, read_yaml
from coseg.formats.labels.filename_matching import FilenameMatcher
from coseg.formats.labels.parsing import read_text, read_text_prefix, wrap_file_errors

BACKGROUND_NAME = "background"
IGNORE_NAME = "__ignore__"
DEFAULT_CLASS_NAME = "foreground"  # for labels that have one unnamed class
CLASS_LIST_FILENAMES = (  # in order of precedence
    "class_names.txt",
    "classes.txt",
    "labels.txt",
    "obj.names",
    "_darknet.labels",
    "data.yaml",
    "data.yml",
    "dataset.yaml",
)

_RESERVED_LABELS = {BACKGROUND_NAME: BACKGROUND, "ignore": UNKNOWN}


def clean_name(name: str) -> str:
    """Normalise the invisible differences in `name`: whitespace, control characters and Unicode form."""
    return re.sub(r"[\s\x00-\x1f]+", " ", unicodedata.normalize("NFC", name)).strip()


def get_reserved_label(name: str) -> int | None:
    """Return BACKGROUND or UNKNOWN if `name` is reserved, like `_background_` or `__ignore__`, else None."""
    return _RESERVED_LABELS.get(name.strip("_").lower())


def make_placeholder_name(user_id: int) -> str:
    """Return the name for a class of which only `user_id` is known."""
    return f"class_{user_id}"


def disambiguate_names(names: dict[int, str]) -> dict[int, str]:
    """Append the id to each of `names` that occurs more than once."""
    counts = Counter(names.values())
    return {user_id: name if counts[name] == 1 else f"{name} ({user_id})" for user_id, name in names.items()}


def list_search_directories(file: Path, label_directory: Path, parent_levels: int = 0) -> list[Path]:
    """List the ancestors of `file` up to `label_directory`, and `parent_levels` more, the nearest first."""
    depth = len(file.relative_to(label_directory).parts)
    return [*file.parents[:depth], *label_directory.resolve().parents[:parent_levels]]


def read_class_list(file: Path, matcher: FilenameMatcher, parent_levels: int = 0) -> dict[int, str]:
    """Read the class list that the user named, or else the nearest one to the label `file`.

    The search extends `parent_levels` above the label directory. Return names by zero-based id, or {}.
    """
    directories = list_search_directories(file, matcher.label_directory, parent_levels)
    candidates = (directory / name for directory in directories for name in CLASS_LIST_FILENAMES)
    class_file = (
        matcher.class_file
        or next((path for path in candidates if path.is_file()), None)
        or _find_dataset_yaml(list_search_directories(file, matcher.label_directory))
    )
    if class_file is None:
        return {}
    if class_file.suffix.lower() in YAML_SUFFIXES:
        return disambiguate_names(_read_yaml_names(class_file))
    names = filter(None, map(clean_name, read_text(class_file).splitlines()))
    return disambiguate_names(dict(enumerate(names)))


def read_declared_classes(file: Path, matcher: FilenameMatcher, parent_levels: int = 0) -> dict[int, str]:
    """Return the names of `read_class_list` without the leading reserved ones, by id from 1."""
    names = [name for _, name in sorted(read_class_list(file, matcher, parent_levels).items())]
    while names and get_reserved_label(names[0]) is not None:
        del names[0]
    return dict(enumerate(names, 1))


def _find_dataset_yaml(directories: list[Path]) -> Path | None:
    """Find a YOLO data set's YAML file of any name in `directories`. Several must agree on the classes."""
    candidates = (file for directory in directories for file in sorted(directory.glob("[!.]*.y*ml")))
    files = [
        file
        for file in candidates
        if file.is_file() and re.search("^names:", read_text_prefix(file), re.MULTILINE)
    ]
    for file in files[1:]:
        if _read_yaml_names(file) != _read_yaml_names(files[0]):
            raise CosegError(f"{files[0]} and {file} list different classes; give one of them as the labels.")
    return files[0] if files else None


def _read_yaml_names(file: Path) -> dict[int, str]:
    document = read_yaml(file)
    if "nc" in document and not document.get("names"):
        return {}
    with wrap_file_errors(file):
        names = document.get("names")
        names = dict(enumerate(names)) if isinstance(names, list) else names
        if not isinstance(names, dict) or not all(name and isinstance(name, str) for name in names.values()):
            raise ValueError(
                "`names` must be a list of class names, or a map from ids to names, "
                f"not {document.get('names')!r:.60}"
            )
        return dict(sorted((int(user_id), clean_name(name)) for user_id, name in names.items()))
