"""Distinguish mask files from input images, by name and content, where the two share a directory."""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from coseg.core.structures import ImageRecord
from coseg.formats.discovery import IMAGE_SUFFIXES, drop_suffix, fold_name
from coseg.formats.images import ImageDecodeError
from coseg.formats.labels.filename_matching import (
    IMAGE_DIRECTORY_NAMES,
    INSTANCE_DIRECTORY_NAMES,
    MASK_DIRECTORY_NAMES,
)
from coseg.formats.labels.mask_decoding import summarise_mask

_INSTANCE_SUFFIXES = "instances?|instanceids|inst|objects"
_MASK_AFFIX = re.compile(
    rf"[-_. ]((cp_)?masks?|labels?|seg|segmentation|gt|alpha|matte|cutout|{_INSTANCE_SUFFIXES})$|^mask[-_ ]",
    re.IGNORECASE,
)
# Next to an image of the same stem, such a file is a mask whatever its content.
_UNAMBIGUOUS_MASK_SUFFIX = re.compile(r"[-_. ](mask|label|labels|seg|gt)\.png$", re.IGNORECASE)


def strip_mask_affix(stem: str) -> str:
    """Remove a suffix such as `_mask` or `_gt`, or the prefix `mask_`, from `stem`."""
    return _MASK_AFFIX.sub("", stem, count=1)


def get_mask_suffix(file: Path, image: ImageRecord) -> str:
    """Return the lower-case word that the stem of the mask `file` appends to that of `image`, or ""."""
    affix = _MASK_AFFIX.search(file.stem)
    return affix[1].lower() if affix and affix[1] and not drop_suffix(image.path).endswith(file.stem) else ""


def has_instance_mask_name(file: Path, label_directory: Path, image: ImageRecord) -> bool:
    """Return whether `file`, or a directory from `label_directory` down, is named for instance masks."""
    if re.fullmatch(_INSTANCE_SUFFIXES, get_mask_suffix(file, image)):
        return True
    directory_names = [fold_name(label_directory.name), *_list_subdirectory_names(file, label_directory)]
    return not INSTANCE_DIRECTORY_NAMES.isdisjoint(directory_names)


def classify_shared_files(
    files: list[Path], label_directory: Path, image_directory: Path, images: Sequence[ImageRecord]
) -> dict[Path, str | None]:
    """Classify the label `files` that the image scan has also listed in `images`.

    Map each such file to its path relative to `image_directory` if it is a mask, and otherwise to None.
    """
    image_paths = {image.path for image in images}
    relative_paths = _compute_relative_paths(files, label_directory, image_directory)
    shared_paths = {file: path for file, path in relative_paths.items() if path in image_paths}
    name_counts = Counter(fold_name(name) for path in image_paths for name in {path, drop_suffix(path)})
    paired_files = {file for file, path in shared_paths.items() if _has_sibling_image(path, name_counts)}
    # A label subdirectory that has only mask-like images, and no other labels, must be a mask directory.
    is_mask_directory = (
        not paired_files
        and len(shared_paths) < len(image_paths)
        and not any(file.suffix.lower() in (".json", ".xml", ".csv") for file in files)
        and not any(file.with_suffix(".txt").exists() for file in shared_paths)
        and all(_is_png(file) or _has_mask_content(file) for file in shared_paths)
    )

    def is_mask(file: Path, path: str) -> bool:
        is_paired = file in paired_files
        if is_mask_directory or (is_paired and _UNAMBIGUOUS_MASK_SUFFIX.search(file.name)):
            return True
        return _has_mask_path(file, path, is_paired, name_counts) and _has_mask_content(file)

    return {file: path if is_mask(file, path) else None for file, path in shared_paths.items()}


def find_mask_files(
    files: list[Path], label_directory: Path, shared_files: Mapping[Path, str | None]
) -> list[Path]:
    """Return the masks among the label `files`, without the copies of input images that exports include.

    `shared_files` is the result of `classify_shared_files`.
    """
    candidates = [
        file for file in files if file.suffix.lower() in IMAGE_SUFFIXES and shared_files.get(file, True)
    ]
    candidates = [file for file in candidates if not _is_image_copy(file, label_directory)] or candidates
    image_stems = {file: fold_name(strip_mask_affix(file.stem)) for file in candidates}
    stem_counts = Counter(image_stems.values())
    if all(_is_png(file) and stem_counts[image_stems[file]] == 1 for file in candidates):
        return candidates
    valid_masks = set(filter(_has_mask_content, candidates))
    labelled_stems = {image_stems[file] for file in valid_masks}
    mask_suffixes = {".png", *(file.suffix.lower() for file in valid_masks)}

    def is_expected_mask(file: Path) -> bool:
        return image_stems[file] not in labelled_stems and (
            not valid_masks or file.suffix.lower() in mask_suffixes or _has_mask_affix(file)
        )

    # An invalid file where a mask is expected is included, so that the reader reports its error.
    return [file for file in candidates if file in valid_masks or is_expected_mask(file)]


def is_mask_candidate(file: Path) -> bool:
    """Return whether the format, the name or the content of `file` suggests a mask."""
    return _is_png(file) or _has_mask_affix(file) or _has_mask_content(file)


def _list_subdirectory_names(file: Path, label_directory: Path) -> list[str]:
    """List the case-folded directory names between `label_directory` and `file`."""
    return [fold_name(name) for name in file.relative_to(label_directory).parts[:-1]]


def _is_image_copy(file: Path, label_directory: Path) -> bool:
    """Return whether the innermost layout directory of `file` is for images, and it has no mask affix."""
    layout_names = [
        name
        for name in _list_subdirectory_names(file, label_directory)
        if name in IMAGE_DIRECTORY_NAMES | MASK_DIRECTORY_NAMES
    ]
    return bool(layout_names) and layout_names[-1] in IMAGE_DIRECTORY_NAMES and not _has_mask_affix(file)


def _is_png(file: Path) -> bool:
    return file.suffix.lower() == ".png"


def _has_mask_affix(file: Path) -> bool:
    return _MASK_AFFIX.search(file.stem) is not None


def _has_mask_path(file: Path, relative_path: str, is_paired: bool, name_counts: Counter[str]) -> bool:
    """Return whether `file` is in a mask directory, or is the more likely mask of a pair of siblings."""
    if not MASK_DIRECTORY_NAMES.isdisjoint(fold_name(relative_path).split("/")[:-1]):
        return True
    # Of a.jpg and a.png, only the PNG can be the mask, however uniform the JPEG is.
    has_png_sibling = not _is_png(file) and fold_name(f"{drop_suffix(relative_path)}.png") in name_counts
    return is_paired and (_has_mask_affix(file) or not has_png_sibling)


def _compute_relative_paths(
    files: list[Path], label_directory: Path, image_directory: Path
) -> dict[Path, str]:
    """Return the paths of `files` relative to `image_directory`, through a symbolic link if one is used."""
    label_root, image_root = label_directory.absolute(), image_directory.absolute()
    if ".." in label_root.parts or not label_root.is_relative_to(image_root):
        label_root, image_root = label_directory.resolve(), image_directory.resolve()
    return {
        file: posixpath.relpath(label_root / file.relative_to(label_directory), image_root) for file in files
    }


def _has_sibling_image(relative_path: str, name_counts: Counter[str]) -> bool:
    """Return whether another image has the stem of `relative_path`, with or without its mask affix."""
    stem = fold_name(drop_suffix(relative_path))
    image_stem = strip_mask_affix(stem)
    return name_counts[stem] > 1 or (image_stem != stem and image_stem in name_counts)  # 1 is the file itself


def _has_mask_content(file: Path) -> bool:
    try:
        summarise_mask(file)
    except ImageDecodeError, ValueError:
        return False
    return True
