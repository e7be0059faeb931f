"""Find image and label files, and name their outputs. No heavy imports: the Snakefile imports this."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from coseg.errors import CosegError
from coseg.formats import limits

OUTPUT_MARKER = ".coseg"
DATASET_MARKER = ".coseg-dataset"
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"}
    | {".avif", ".heic", ".heif", ".hif"}
)
YAML_SUFFIXES = (".yaml", ".yml")

_YOLO_SPLIT_KEYS = ("train", "val", "validation", "test")
_VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".webm", ".wmv"}
)
# Camera raw files have a TIFF signature, but contain only sensor data and a thumbnail.
_RAW_SUFFIXES = frozenset(
    {".3fr", ".arw", ".cr2", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".nef", ".nrw"}
    | {".pef", ".sr2", ".srf", ".srw"}
)
_SYSTEM_DIRECTORIES = frozenset(
    {"__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"}
)
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II[*+]\x00|MM\x00[*+]|BM....\x00{4}"
    rb"|....ftyp(avi[fs]|he[iv][cxms]|m[is]f1)",
    re.DOTALL,
)


def walk_files(root: Path, exclude: Sequence[Path] = (), dangling: list[str] | None = None) -> list[str]:
    """Return the sorted relative paths of the non-hidden regular files under `root`.

    Symbolic links are followed, and broken ones are appended to `dangling`. The directories in `exclude`,
    system directories and coseg's output directories are skipped.
    """
    paths: list[str] = []
    # Only a directory's ancestors are excluded below it: a link to a sibling is a copy, not a cycle.
    stack = [("", frozenset(os.path.realpath(directory) for directory in (root, *exclude)))]
    while stack:
        prefix, excluded = stack.pop()
        for entry in _list_visible_entries(root / prefix):
            if os.path.isfile(entry):  # noqa: PTH113  (entry.is_file raises on a link cycle)
                paths.append(prefix + entry.name)
            elif _is_input_directory(entry) and (real_path := os.path.realpath(entry)) not in excluded:
                stack.append((f"{prefix}{entry.name}/", excluded | {real_path}))
            elif dangling is not None and entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
                dangling.append(prefix + entry.name)
    return sorted(paths)


def _list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except OSError as error:
        raise CosegError(f"Cannot list the folder {directory}: {error.strerror}.") from None


def _is_input_directory(entry: os.DirEntry[str]) -> bool:
    return (
        entry.name.lower() not in _SYSTEM_DIRECTORIES
        and Path(entry).is_dir()
        and not any(os.path.lexists(Path(entry, marker)) for marker in (OUTPUT_MARKER, DATASET_MARKER))
    )


def is_image_file(path: Path) -> bool:
    """Return whether `path` is an image, by its suffix or, if that is unknown, by its file signature."""
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES or suffix in _RAW_SUFFIXES:
        return suffix in IMAGE_SUFFIXES
    try:
        with path.open("rb") as file:
            return _IMAGE_SIGNATURE.match(file.read(16)) is not None
    except OSError:
        return False


def format_input_hint(path: Path) -> str:
    """Return a clause for the end of an error message if `path` is a video or a zip, and otherwise ""."""
    if path.suffix.lower() in _VIDEO_SUFFIXES:
        return (
            f"; {path.name} is a video, and coseg reads photos, so save its frames in a folder first, "
            "as with `ffmpeg -i VIDEO -vf fps=1 frames/%05d.jpg`"
        )
    return f"; unzip {path.name} first" if path.suffix.lower() == ".zip" else ""


def is_yaml_file(path: Path) -> bool:
    return path.suffix.lower() in YAML_SUFFIXES and path.is_file()


def read_yaml(file: Path) -> dict[str, Any]:
    """Return the top-level mapping of `file`, with all scalars as strings, or {} if it has none."""
    try:
        # BaseLoader does not convert class names such as `no` and `1.10` to booleans and numbers.
        document = yaml.load(limits.read_limited_bytes(file, limits.YAML_BYTES), yaml.BaseLoader)
        limits.YAML_EXPANDED_SIZE.check_file(file, _compute_expanded_size(document, {}))
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise CosegError(f"{file}: {' '.join(str(error).split())}.") from None
    return document if isinstance(document, dict) else {}


def _compute_expanded_size(node: object, sizes: dict[int, int]) -> int:
    """Count the characters in `node`, plus one per node. `sizes` caches by id, as aliases share an object."""
    if not isinstance(node, list | dict):
        return len(str(node)) + 1
    if id(node) not in sizes:
        children = [*node, *node.values()] if isinstance(node, dict) else node
        sizes[id(node)] = 1 + sum(_compute_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def resolve_label_paths(source: Path) -> list[Path]:
    """Return the label files and directories of the YOLO data set if `source` is YAML, or else [source]."""
    if not is_yaml_file(source):
        return [source]
    document, yaml_directory = read_yaml(source), source.absolute().parent
    declared_root = str(document.get("path") or "").replace("\\", "/")
    # Ultralytics resolves `path` against the working directory or its `datasets`; the data may have moved.
    bases = (yaml_directory, yaml_directory / "datasets", yaml_directory.parent)
    roots = [_join_path(base, declared_root) for base in bases]
    for root in (*filter(os.path.isdir, roots), yaml_directory):
        paths = [path for key in _YOLO_SPLIT_KEYS for path in _find_split_labels(root, document.get(key))]
        if paths:
            return list(dict.fromkeys(paths))
    if not any(map(os.path.isdir, (*roots, yaml_directory / "labels"))):
        raise CosegError(f"{source}: its `path`, {declared_root}, does not exist.")
    return [next(filter(os.path.isdir, (*roots, yaml_directory)))]


def _join_path(directory: Path, path: str) -> Path:
    return Path(os.path.normpath(directory / os.path.expanduser(path.replace("\\", "/"))))  # noqa: PTH111


def _find_split_labels(root: Path, split: object) -> Iterator[Path]:
    """Yield the label paths of a YOLO `split`: one or more image directories or text files of image paths."""
    if not split:
        return
    for entry in map(str, split if isinstance(split, list) else [split]):
        # Roboflow writes ../train/images for the train/images next to the YAML file.
        for split_path in (_join_path(root, entry.removeprefix("../")), _join_path(root, entry)):
            if split_path.suffix == ".txt" and os.path.isfile(split_path):  # noqa: PTH113
                text = os.fsdecode(limits.read_limited_lines(split_path))
                lines = filter(None, map(str.strip, text.splitlines()))
                paths = [_join_path(split_path.parent, drop_suffix(line) + ".txt") for line in lines]
            else:
                paths = [split_path]
            if label_paths := list(filter(_has_text_files, map(_get_yolo_label_path, paths))):
                yield from label_paths
                break


def _has_text_files(path: Path) -> bool:
    return os.path.isfile(path) or any(path.rglob("*.txt"))  # noqa: PTH113


def _get_yolo_label_path(path: Path) -> Path:
    """Replace the last `images` component of `path` with `labels`, if the result exists."""
    head, separator, tail = f"{path}/".rpartition("/images/")
    label_path = Path(f"{head}/labels/{tail}")
    return label_path if separator and os.path.exists(label_path) else path  # noqa: PTH110


def find_label_directory(source: Path) -> Path:
    """Return the deepest directory that contains all the label paths of `source`."""
    directories = [path if path.is_dir() else path.parent for path in resolve_label_paths(source)]
    return Path(os.path.commonpath(directories))


def list_label_files(source: Path) -> list[Path]:
    """List all files of `source`, a file, a directory or a YOLO data set. A broken link is an error."""
    if not source.exists():
        raise CosegError(f"The labels {source} do not exist.")
    files = []
    for path in resolve_label_paths(source):
        dangling: list[str] = []
        files += [path / name for name in walk_files(path, (), dangling)] if path.is_dir() else [path]
        if dangling:
            link = path / min(dangling)
            raise CosegError(
                f"The link {link} among the labels points to {link.readlink()}, which does not exist; "
                "restore the target, or remove the link."
            )
    return list(dict.fromkeys(files))


def is_labelme_export(file: Path) -> bool:
    """Return whether `file` is one of coseg's LabelMe exports, edited or not."""
    return file.suffix.lower() == ".json" and b'"shapes_sha256"' in limits.read_limited_bytes(file)


def fold_name(name: str) -> str:
    """Normalise the case and Unicode form of `name`, which macOS or Windows ignore in file names."""
    return unicodedata.normalize("NFC", name).casefold()


def drop_suffix(path: str) -> str:
    return path.removesuffix(PurePosixPath(path).suffix)


def assign_output_stems(paths: Sequence[str]) -> list[str]:
    """Return a unique stem for each of the image `paths`. The suffix is kept where outputs would collide."""
    short_stems = [drop_suffix(path) for path in paths]
    stem_counts = Counter(map(fold_name, short_stems))
    reserved = {fold_name(path) for path in paths}  # a.jpg.png must not take the stem that a.jpg may need
    # The mask of a.jpg must not collide with a directory named a.png either.
    directories = {str(parent) for path in paths for parent in PurePosixPath(path).parents if parent.suffix}
    reserved |= {fold_name(drop_suffix(directory)) for directory in directories}
    stems = [
        stem if stem_counts[fold_name(stem)] == 1 and fold_name(stem) not in reserved else path
        for path, stem in zip(paths, short_stems, strict=True)
    ]
    # Full names that differ only in case still collide on case-insensitive file systems.
    occurrences: Counter[str] = Counter()
    for index in sorted(range(len(paths)), key=paths.__getitem__):
        key = fold_name(stems[index])
        occurrences[key] += 1
        if occurrences[key] > 1:
            stems[index] += f"~{occurrences[key]}"
    return stems
