"""Match the file names in labels to input images, including names that an annotation tool has changed."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import numpy as np

from coseg.core.structures import ImageRecord
from coseg.errors import CosegError
from coseg.formats.discovery import IMAGE_SUFFIXES, drop_suffix, fold_name
from coseg.formats.labels.parsing import read_text_prefix

IMAGE_DIRECTORY_NAMES = frozenset({"images", "photos", "jpegimages"})
INSTANCE_DIRECTORY_NAMES = frozenset(
    {"segmentationobject", "segmentationobjectpng", "instances", "instance_masks"}
)
MASK_DIRECTORY_NAMES = INSTANCE_DIRECTORY_NAMES | {
    *("mask", "masks", "labels", "annotations", "truth", "groundtruth", "ground_truth", "gt"),
    *("segmentationclass", "segmentationclasspng"),
}
# Data sets pair train/images/a.jpg with train/labels/a.txt, so matching ignores these directories.
_LAYOUT_DIRECTORY_NAMES = MASK_DIRECTORY_NAMES | IMAGE_DIRECTORY_NAMES | {".."}

_ROBOFLOW_README = "README.roboflow.txt"
_ROBOFLOW_SUFFIX = re.compile(
    r"(?:_(jpe?g|png|bmp|webp|tiff?|gif|avif|heic))?\.rf\.[0-9a-z]+(\.\w+)?$", re.IGNORECASE
)
_ROBOFLOW_IRREVERSIBLE_STEP = re.compile(
    r"^\* (Resize to .*\((?!Stretch).*|.*\b(?:Crop|Til(?:e|ing)|Isolate)\b.*)", re.MULTILINE
)
_LABEL_STUDIO_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # added on upload, and again on export
_URL_AFFIXES = re.compile(r"^.*/local-files/?\?d=|^[a-z][a-z0-9-]+://[^/]*|\?.*$")

_PathKey = tuple[str, ...]  # case-folded path components, without layout directories


class LabelMismatchError(CosegError):
    """A label conflicts with the image that it matched, so it may be for another image of the same name."""


@dataclass(frozen=True)
class _RoboflowPreprocessing:
    """The transforms that Roboflow applied to its copies of the images."""

    stretched_size: tuple[int, int] | None  # width, height
    irreversible_step: str  # the description of a crop, tiling or padded resize; empty if there is none
    is_augmented: bool  # applies to the training split only


def _read_roboflow_preprocessing(directory: Path) -> _RoboflowPreprocessing:
    """Parse Roboflow's README in `directory`, or up to two levels above it, as for train/labels."""
    files = (parent / _ROBOFLOW_README for parent in (directory, *directory.parents[:2]))
    text = next((read_text_prefix(file) for file in files if file.is_file()), "")
    steps, augmentation_heading, _ = text.partition("The following augmentation was applied")
    stretch = re.search(r"Resize to (\d+)x(\d+) \(Stretch", steps)
    irreversible_step = _ROBOFLOW_IRREVERSIBLE_STEP.search(steps)
    return _RoboflowPreprocessing(
        stretched_size=(int(stretch[1]), int(stretch[2])) if stretch else None,
        irreversible_step=irreversible_step[1] if irreversible_step else "",
        is_augmented=bool(augmentation_heading),
    )


class FilenameMatcher:
    """Looks up `images` by the names that the files in `label_directory` use, each in constant time.

    `class_file` is the class list that the user named, if any. With `allow_unmatched`, a name that matches
    no image gives a placeholder image marked as skipped, instead of an error. With `subset_name`, a label
    matches only if its path includes a directory of that name.
    """

    def __init__(
        self,
        label_directory: Path,
        image_directory: Path,
        images: Sequence[ImageRecord],
        class_file: Path | None = None,
        allow_unmatched: bool = False,
        subset_name: str = "",
    ) -> None:
        self.label_directory = label_directory
        self.class_file = class_file
        self.first_unmatched_message = ""
        self._allow_unmatched = allow_unmatched
        self._subset_name = fold_name(subset_name)
        self._get_preprocessing = cache(_read_roboflow_preprocessing)
        self._roboflow_names: dict[str, str] = {}  # by image path
        self._image_directory = image_directory
        self._resolved_image_directory = image_directory.resolve().as_posix()
        self._relative_label_directory = posixpath.relpath(
            label_directory.resolve(), image_directory.resolve()
        )
        self._by_path: dict[str, list[ImageRecord]] = defaultdict(list)
        self._by_key_suffix: dict[_PathKey, list[ImageRecord]] = defaultdict(list)
        self._by_slug: dict[str, list[ImageRecord]] = defaultdict(list)
        self._subdirectory_names: set[str] = set()
        for image in images:
            self._subdirectory_names.update(_make_path_key(image.path)[:-1])
            for name in {image.path, drop_suffix(image.path), image.stem}:
                self._by_path[name].append(image)
            for key in {_make_path_key(image.path), _make_path_key(drop_suffix(image.path))}:
                for start in range(len(key)):
                    self._by_key_suffix[key[start:]].append(image)
            self._by_slug[_make_slug(image.path)].append(image)

    def find_candidates(self, file: Path, name: str) -> list[ImageRecord]:
        """Return the images that best match `name`, as written in the label `file`."""
        if matches := self._match_path(file, name):
            return matches
        original_names = list(_infer_original_names(name.replace("\\", "/")))
        for original_name in original_names:
            if matches := self._match_path(file, original_name):
                return matches
        # A tool that renames a file also replaces its spaces and punctuation.
        for original_name in original_names:
            for image in self._by_slug.get(_make_slug(original_name), []):
                path = posixpath.join(posixpath.dirname(original_name), Path(image.path).name)
                if image in self._match_path(file, path):
                    matches = [*matches, image]
        return list(dict.fromkeys(matches))

    def find_image(self, file: Path, name: str, origin: str = "") -> ImageRecord:
        """Return the only image that matches `name` in `file`. Errors name `origin`, or else `file`."""
        return self._require_unique_match(self.find_candidates(file, name), file, name, origin or str(file))

    def find_sidecar_image(self, file: Path, declared_name: str) -> ImageRecord:
        """Return the image of a sidecar `file`, from its own name and `declared_name`, which may be stale."""
        matches = self.find_candidates(file, declared_name) if declared_name else []
        declared_stem = PurePosixPath(declared_name.replace("\\", "/")).stem
        if fold_name(declared_stem) != fold_name(file.stem):
            stem_matches = self.find_candidates(file, file.stem)
            matches = [image for image in matches if image in stem_matches] or matches + stem_matches
        return self._require_unique_match(matches, file, declared_name or file.stem, str(file))

    def compute_scale(
        self, file: Path, image: ImageRecord, width: float | None, height: float | None, origin: str = ""
    ) -> np.ndarray:
        """Return the (2,) x and y factors from a label of size `width` × `height` in `file` to `image`.

        Only Roboflow's stretch is undone. Any other difference in size raises LabelMismatchError.
        """
        stretched_size = self._get_preprocessing(file.parent).stretched_size
        if stretched_size and stretched_size == (width, height):
            return np.divide((image.width, image.height), stretched_size)
        check_image_size(image, width, height, origin or file)
        return np.ones(2)

    def _match_path(self, file: Path, name: str) -> list[ImageRecord]:
        """Match `name` as a path relative to `file`: exactly, and then by its trailing components."""
        name = name.replace("\\", "/") if name not in self._by_path else name
        relative_path = posixpath.join(file.parent.relative_to(self.label_directory).as_posix(), name)
        if self._subset_name and self._subset_name not in _make_path_key(relative_path)[:-1]:
            return []
        root = self._resolved_image_directory
        absolute_path = posixpath.join(root, self._relative_label_directory, relative_path)
        for path in (posixpath.relpath(absolute_path, root), posixpath.normpath(relative_path)):
            if path in self._by_path:
                return self._by_path[path]
        if matches := self._match_longest_suffix(_make_path_key(relative_path)):
            return matches
        if PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES:  # the image may have been converted since
            return self._match_longest_suffix(_make_path_key(drop_suffix(relative_path)))
        return []

    def _match_longest_suffix(self, key: _PathKey) -> list[ImageRecord]:
        for start in range(len(key)):
            matches = self._by_key_suffix.get(key[start:], [])
            suffix_length = len(key) - start
            if full_matches := [
                image for image in matches if len(_make_path_key(image.path)) == suffix_length
            ]:
                return full_matches
            # A label for cats/1.jpg must not fall back to dogs/1.jpg.
            if matches and not (start and key[start - 1] in self._subdirectory_names):
                return matches
        return []

    def _require_unique_match(
        self, matches: list[ImageRecord], file: Path, name: str, origin: str
    ) -> ImageRecord:
        if not matches:
            message = f"{origin}: the label for {name!r} matches no photo in {self._image_directory}"
            if re.match(r"task-\d+-annotation-", name):
                message += "; Label Studio's PNG export does not name the photos, so export JSON"
            if not self._allow_unmatched:
                raise CosegError(f"{message}.")
            self.first_unmatched_message = self.first_unmatched_message or f"{message}."
            return ImageRecord(name, "", 0, 0, "", "", "it is not among the photos")
        if len(matches) > 1:
            raise CosegError(
                f"{origin}: the label for {name!r} could mean {matches[0].path} or {matches[1].path}; "
                "give it the photo's folder, name and suffix."
            )
        if _ROBOFLOW_SUFFIX.search(name) and ".rf." not in matches[0].path:
            self._check_roboflow_copy(matches[0], file, name, origin)
        return matches[0]

    def _check_roboflow_copy(self, image: ImageRecord, file: Path, name: str, origin: str) -> None:
        """Raise CosegError if the coordinates of Roboflow's copy `name` cannot be mapped back to `image`."""
        preprocessing = self._get_preprocessing(file.parent)
        is_training_split = {parent.name for parent in file.parents[:2]}.isdisjoint({"valid", "test"})
        has_several_copies = self._roboflow_names.setdefault(image.path, name) != name
        is_augmented = has_several_copies or (preprocessing.is_augmented and is_training_split)
        if step := "augmentation" if is_augmented else preprocessing.irreversible_step:
            raise CosegError(
                f"{origin}: the label is for a copy of {image.path} that Roboflow has changed ({step}); "
                "export a version without that step, or use the export's own images as the photos."
            )


def get_subset_name(image_directory: Path) -> str:
    """Return the last non-layout component of `image_directory`, such as `val` for val/images."""
    names = reversed(image_directory.parts)
    return next((name for name in names if fold_name(name) not in _LAYOUT_DIRECTORY_NAMES), "")


def check_image_size(
    image: ImageRecord, width: float | None, height: float | None, origin: Path | str
) -> None:
    """Raise LabelMismatchError if `image` is not `width` × `height`. Tools write 0 or nothing if unknown."""
    if width and height and (width, height) != (image.width, image.height):
        is_transposed = (height, width) == (image.width, image.height)
        hint = "; was it labelled without its EXIF rotation?" if is_transposed else "."
        raise LabelMismatchError(
            f"{origin}: the label is for {width:g}×{height:g} pixels, but the upright photo {image.path} is "
            f"{image.width}×{image.height}{hint}"
        )


def _infer_original_names(name: str) -> Iterator[str]:
    """Yield the paths that the file `name` may have had before tools imported it, the most recent first."""
    path = unquote(_URL_AFFIXES.sub("", name)).replace("\\", "/")
    if path != name:
        yield path
    directory, basename = posixpath.split(path)
    while (stripped := _strip_tool_affix(basename)) != basename:
        basename = stripped
        yield posixpath.join(directory, basename)


def _strip_tool_affix(basename: str) -> str:
    if suffix := _ROBOFLOW_SUFFIX.search(basename):
        return basename[: suffix.start()] + (f".{suffix[1]}" if suffix[1] else "")
    return _LABEL_STUDIO_PREFIX.sub("", basename)


def _make_slug(path: str) -> str:
    """Return the stem of `path` without case and punctuation, but with a hyphen between numbers.

    The result is the same however a tool has sanitised the file name.
    """
    file = PurePosixPath(path)
    stem = file.stem if file.suffix.lower() in IMAGE_SUFFIXES else file.name
    return re.sub(r"(?<!\d)-|-(?!\d)", "", re.sub(r"[\W_]+", "-", fold_name(stem))) or stem


def _make_path_key(path: str) -> _PathKey:
    *directories, basename = fold_name(posixpath.normpath(path)).split("/")
    return (*(name for name in directories if name not in _LAYOUT_DIRECTORY_NAMES), basename)
