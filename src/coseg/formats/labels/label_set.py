"""The result types of the label readers, and the assignment of class indices."""

import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial, reduce
from pathlib import Path

from coseg.core.scene import convert_to_example, merge_examples
from coseg.core.structures import MAX_CLASSES, UNKNOWN, Annotation, ImageRecord
from coseg.errors import CosegError
from coseg.formats.discovery import fold_name
from coseg.formats.labels.class_names import get_reserved_label
from coseg.formats.labels.filename_matching import LabelMismatchError
from coseg.formats.labels.parsing import ExtractedArchive, wrap_file_errors, wrap_memory_errors
from coseg.formats.labels.rasterise import are_only_points, check_shape_limits, rasterise_shapes
from coseg.formats.labels.shapes import Shape


@dataclass(frozen=True)
class LabelEntry:
    """The labels of one image, not yet rasterised."""

    origin: str  # the file, or the location in a file, for error messages
    image: ImageRecord
    class_names: set[str]  # may include reserved names
    make_annotation: Callable[[dict[str, int]], Annotation]  # takes the class index of each name
    shapes: Sequence[Shape] | None = None  # None for a semantic mask

    @classmethod
    def from_shapes(cls, origin: Path | str, image: ImageRecord, shapes: Sequence[Shape]) -> LabelEntry:
        with wrap_file_errors(origin):
            check_shape_limits(shapes)
        return cls(
            str(origin),
            image,
            {shape.class_name for shape in shapes},
            partial(rasterise_shapes, shapes, image),
            shapes,
        )

    def make_example(self, class_indices: dict[str, int]) -> Annotation:
        """Like `make_annotation`, but all that the entry does not mark is unknown."""
        if self.shapes is None:
            return convert_to_example(self.make_annotation(class_indices))
        return rasterise_shapes(self.shapes, self.image, class_indices, is_example=True)


class EmptyEntryKind(Enum):
    """What an entry without shapes means in a format."""

    EXPLICIT = auto()  # only a person creates one, so the image is a negative example
    AMBIGUOUS = auto()  # created by a person, or by an editor that saves a file for each image
    AUTOMATIC = auto()  # the format lists every image, whether or not it was annotated


@dataclass(frozen=True)
class ParsedLabels:
    """The labels of one source, as its format's reader returns them."""

    entries: list[LabelEntry]
    declared_classes: dict[int, str]  # names by the user's ids, in the user's order
    empty_entry_kind: EmptyEntryKind = EmptyEntryKind.AMBIGUOUS
    unannotated_paths: Collection[str] = ()  # images that the source lists, but that have no entry


@dataclass(frozen=True)
class LabelSet:
    """The validated labels of a set of images. A declared class may occur in no image."""

    classes: list[str]  # the names of class indices 1..K
    user_ids: list[int]  # the id of each class in the user's files
    mask_paths: set[str]  # files in the image directory that are masks, not input images
    _entries: dict[str, LabelEntry] = field(repr=False)  # by image path
    unannotated_paths: set[str]  # images that a source lists, but that have no entry
    _archives: Sequence[ExtractedArchive] = field(repr=False)  # keeps extracted files for rasterisation
    _examples: dict[str, list[LabelEntry]] = field(default_factory=dict, repr=False)  # by image path
    overridden_example_paths: Collection[str] = ()  # images whose examples are unused, since they have labels

    @property
    def paths(self) -> list[str]:
        """The sorted paths of the images with labels or examples."""
        return sorted({*self._entries, *self._examples})

    @property
    def example_paths(self) -> set[str]:
        return set(self._examples)

    def get_shapes(self, path: str) -> Sequence[Shape] | None:
        """Return the shapes of the image `path`: [] if it has no entry, and None for a semantic mask."""
        return self._entries[path].shapes if path in self._entries else []

    def get_origin(self, path: str) -> str:
        """Return the file, or the location in a file, that labels the image `path`."""
        return (self._examples[path][0] if path in self._examples else self._entries[path]).origin

    def drop_images(self, paths: set[str]) -> LabelSet:
        """Return a copy without the entries of the images in `paths`."""
        entries = {path: entry for path, entry in self._entries.items() if path not in paths}
        return replace(self, _entries=entries)

    def add_examples(self, example_sources: Sequence[ParsedLabels]) -> LabelSet:
        """Return a copy with the entries of `example_sources`, for images that have no other labels.

        An entry of the labels that has only points becomes an example too. An image's examples add up.
        """
        examples = {
            path: [entry] for path, entry in self._entries.items() if are_only_points(entry.shapes or ())
        }
        labels, overridden_paths = self.drop_images(set(examples)), set()
        for entry in (entry for parsed in example_sources for entry in parsed.entries):
            if all(get_reserved_label(name) == UNKNOWN for name in entry.class_names):
                continue
            if entry.image.path in labels._entries:
                overridden_paths.add(entry.image.path)
            else:
                examples.setdefault(entry.image.path, []).append(entry)
        return replace(labels, _examples=examples, overridden_example_paths=overridden_paths)

    def make_annotation(self, path: str) -> Annotation:
        """Rasterise the labels of the image `path` at its full upright size."""
        class_indices = {name: class_index for class_index, name in enumerate(self.classes, 1)}
        try:
            with wrap_memory_errors(self.get_origin(path)):
                if entries := self._examples.get(path):
                    return reduce(merge_examples, (entry.make_example(class_indices) for entry in entries))
                return self._entries[path].make_annotation(class_indices)
        except CosegError as error:
            message = str(error)
            for archive in self._archives:
                message = archive.rewrite_paths(message)
            raise CosegError(message) from None


def merge_parsed_labels(
    parsed_sources: Sequence[ParsedLabels],
    source_name: str,
    mask_paths: set[str],
    archives: Sequence[ExtractedArchive],
    example_sources: Sequence[ParsedLabels] = (),
) -> LabelSet:
    """Merge `parsed_sources`, matching classes by name. The first source's classes keep their ids.

    `source_name` is for error messages. `example_sources` are validated and add only their classes; see
    `LabelSet.add_examples`.
    """
    entries: dict[str, LabelEntry] = {}
    user_ids: dict[str, int] = {}
    for parsed in parsed_sources:
        _add_entries(entries, parsed)
        _add_classes(user_ids, parsed, source_name)
    for parsed in example_sources:
        _add_entries({}, parsed)
        _add_classes(user_ids, parsed, source_name)
    example_names = (name for parsed in example_sources for row in parsed.entries for name in row.class_names)
    has_examples = any(get_reserved_label(name) is None for name in example_names)
    if not (entries or has_examples) or not user_ids:
        raise CosegError(f"No labels found in {source_name}: it marks no object in any readable photo.")
    unannotated_paths = {path for parsed in parsed_sources for path in parsed.unannotated_paths}
    return LabelSet(list(user_ids), list(user_ids.values()), mask_paths, entries, unannotated_paths, archives)


def _add_entries(entries: dict[str, LabelEntry], parsed: ParsedLabels) -> None:
    """Add the entries of `parsed` to `entries`, which must have none for the same image path."""
    for entry in parsed.entries:
        first_entry = entries.setdefault(entry.image.path, entry)
        if first_entry is not entry:
            raise LabelMismatchError(
                f"{entry.image.path} is labelled twice, by {first_entry.origin} and {entry.origin}."
            )
        if "" in entry.class_names:
            raise CosegError(f"{entry.origin}: a shape has no class name.")


def _add_classes(user_ids: dict[str, int], parsed: ParsedLabels, source_name: str) -> None:
    """Add the new classes of `parsed` to `user_ids`: declared ones in their order, then the rest by name."""
    used_names = {
        name for entry in parsed.entries for name in entry.class_names if get_reserved_label(name) is None
    }
    declared = _select_classes(parsed.declared_classes, used_names) if used_names or not user_ids else {}
    previous_names = set(user_ids)
    for user_id, name in declared.items():
        user_ids.setdefault(name, len(user_ids) + 1 if previous_names else user_id)
    undeclared_names = sorted(used_names - user_ids.keys(), key=_make_sort_key)
    user_ids |= {name: user_id for user_id, name in enumerate(undeclared_names, len(user_ids) + 1)}
    if len(user_ids) > MAX_CLASSES:
        raise CosegError(f"{source_name} has {len(user_ids)} classes; at most {MAX_CLASSES} fit in a mask.")
    _check_spelling(undeclared_names, list(user_ids), source_name)
    _check_spelling(set(declared.values()) - previous_names, previous_names, source_name)


def _select_classes(declared_classes: dict[int, str], used_names: set[str]) -> dict[int, str]:
    """Return all `declared_classes` if their ids are consecutive, to preserve the ids, or else those used."""
    classes = {
        user_id: name for user_id, name in declared_classes.items() if get_reserved_label(name) is None
    }
    if classes.get(0) not in used_names:  # Roboflow's category 0 is an unused supercategory
        classes.pop(0, None)
    if 0 in classes and sorted(classes) == list(range(len(classes))):
        classes = {user_id + 1: name for user_id, name in classes.items()}
    if len(classes) <= MAX_CLASSES and _has_ids_from_one(classes):
        return dict(sorted(classes.items()))
    used_classes = {user_id: name for user_id, name in classes.items() if name in used_names}
    return dict(sorted(used_classes.items())) if _has_ids_from_one(used_classes) else used_classes


def _has_ids_from_one(classes: dict[int, str]) -> bool:
    return sorted(classes) == list(range(1, len(classes) + 1))


def _make_sort_key(name: str) -> tuple[int, str, str]:
    return (len(name) if name.isdecimal() else 0, fold_name(name), name)  # "2" sorts before "10"


def _normalise_spelling(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip(".,;")


def _check_spelling(new_names: Collection[str], known_names: Collection[str], source_name: str) -> None:
    """Raise CosegError if one of `new_names` is a spelling variant of one of `known_names`."""
    for name in new_names:
        for known_name in known_names:
            if known_name != name and _normalise_spelling(known_name) == _normalise_spelling(name):
                raise CosegError(
                    f"{source_name} has the classes {name!r} and {known_name!r}: spell them alike, "
                    "or list both in classes.txt if they differ."
                )
