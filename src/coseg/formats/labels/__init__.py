"""Read labels in any supported format. The format is detected from the file contents.

Each format's module parses files into `ParsedLabels`. Those are merged into a `LabelSet`, which
rasterises one image's `Annotation` at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from coseg.core.structures import ImageRecord
from coseg.errors import CosegError
from coseg.formats.discovery import find_label_directory, is_labelme_export, is_yaml_file, list_label_files
from coseg.formats.labels import box_table, coco, cvat_xml, label_studio, labelme, via, voc, yolo
from coseg.formats.labels.filename_matching import FilenameMatcher, LabelMismatchError, get_subset_name
from coseg.formats.labels.label_maps import find_class_table
from coseg.formats.labels.label_set import EmptyEntryKind, LabelSet, ParsedLabels, merge_parsed_labels
from coseg.formats.labels.mask_discovery import classify_shared_files, find_mask_files, is_mask_candidate
from coseg.formats.labels.masks import read_masks
from coseg.formats.labels.parsing import ExtractedArchive, wrap_memory_errors

__all__ = ["LabelSet", "read_labels", "read_run_labels"]

_SUPPORTED_FORMATS = (
    "masks, a CSV of boxes, or files of COCO, LabelMe, Label Studio, VIA, CVAT, Pascal VOC or YOLO"
)
_VOC_MASK_DIRECTORIES = frozenset({"SegmentationClass", "SegmentationObject"})


@dataclass(frozen=True)
class _TextFormat:
    name: str
    suffixes: tuple[str, ...]
    matches_file: Callable[[Path], bool]
    read_files: Callable[[list[Path], FilenameMatcher], ParsedLabels]


@dataclass(frozen=True)
class _LabelSource:
    path: Path  # the user's argument, or the directory to which that zip was extracted
    directory: Path  # contains all of `files`
    files: list[Path]


_VOC = _TextFormat("Pascal VOC", (".xml",), voc.is_voc_file, voc.read_voc)
_YOLO = _TextFormat("YOLO", (".txt",), yolo.is_yolo_file, yolo.read_yolo)
_CSV = _TextFormat("CSV", (".csv", ".tsv"), box_table.is_box_table, box_table.read_box_tables)
_TEXT_FORMATS = (
    _TextFormat("LabelMe", (".json",), labelme.is_labelme_file, labelme.read_labelme),
    _TextFormat("COCO", (".json",), coco.is_coco_file, coco.read_coco),
    _TextFormat("Label Studio", (".json",), label_studio.is_task_file, label_studio.read_label_studio),
    _TextFormat("VIA", (".json", ".csv"), via.is_via_file, via.read_via),
    _TextFormat("CVAT", (".xml",), cvat_xml.is_cvat_file, cvat_xml.read_cvat),
    _VOC,
    _YOLO,
    _CSV,
)


def read_labels(
    source: Path, image_directory: Path, images: Sequence[ImageRecord], allow_unmatched: bool = False
) -> LabelSet:
    """Read and validate the labels in `source`, a file, directory or zip, for `images` in `image_directory`.

    With `allow_unmatched`, `images` may be a subset of the labelled images, and other labels are skipped.
    """
    with _extract_archives([source]) as archives:
        label_source = _open_source(source, archives, include_exports=True)

        def read_subset(subset_name: str) -> LabelSet:
            parsed_sources, mask_paths = _parse_sources(
                [label_source], image_directory, images, allow_unmatched, subset_name
            )
            return merge_parsed_labels(parsed_sources, str(source), mask_paths, list(archives.values()))

        try:
            return read_subset("")
        except LabelMismatchError:
            # For the images in cats/, the labels of dogs/1.jpg must not conflict with those of cats/1.jpg.
            with suppress(CosegError):
                if allow_unmatched:
                    return read_subset(get_subset_name(image_directory))
            raise


def read_run_labels(
    sources: Sequence[Path],
    image_directory: Path,
    images: Sequence[ImageRecord],
    shapeless: str,
    example_sources: Sequence[Path] = (),
    are_partial: bool = False,
) -> tuple[LabelSet, int]:
    """Read a run's training labels from `sources`, except coseg's exports, which count as corrections.

    Editors write entries without shapes for images that nobody has opened. `shapeless` ("auto", "empty" or
    "unlabelled") decides what those mean. Return the labels, and the count of entries dropped as unlabelled.

    `example_sources` mark only some objects of their images. With `are_partial`, so do `sources`.
    """
    all_sources = [*sources, *example_sources]
    with _extract_archives(all_sources) as archives:
        label_sources = [_open_source(source, archives, include_exports=False) for source in sources]
        label_sources += [_open_source(source, archives, include_exports=True) for source in example_sources]
        parsed_sources, mask_paths = _parse_sources(label_sources, image_directory, images)
        label_count = 0 if are_partial else len(sources)
        parsed_labels, parsed_examples = parsed_sources[:label_count], parsed_sources[label_count:]
        source_name = " and ".join(map(str, all_sources))
        labels = merge_parsed_labels(
            parsed_labels, source_name, mask_paths, list(archives.values()), parsed_examples
        )
        labels, unlabelled_count = _drop_unlabelled_entries(
            labels, parsed_labels, images, shapeless, " and ".join(map(str, sources))
        )
        return labels.add_examples(parsed_examples), unlabelled_count


def _drop_unlabelled_entries(
    labels: LabelSet,
    parsed_sources: Sequence[ParsedLabels],
    images: Sequence[ImageRecord],
    shapeless: str,
    source_name: str,
) -> tuple[LabelSet, int]:
    """Drop the entries without shapes that `shapeless` treats as unlabelled, and count them."""
    if shapeless == "empty":
        return labels, 0
    ambiguous_entries, automatic_entries = (
        [
            entry
            for parsed in parsed_sources
            if parsed.empty_entry_kind is kind
            for entry in parsed.entries
            if not entry.class_names
        ]
        for kind in (EmptyEntryKind.AMBIGUOUS, EmptyEntryKind.AUTOMATIC)
    )
    labels = labels.drop_images({entry.image.path for entry in automatic_entries})
    usable_count = sum(not image.problem and image.path not in labels.mask_paths for image in images)
    entry_count = len(labels.paths)
    if shapeless == "auto" and entry_count < usable_count:
        # Some images have no file, so the editor does not write one per image unprompted.
        if 2 * len(ambiguous_entries) > entry_count:
            raise CosegError(
                f"{len(ambiguous_entries)} of the {entry_count} label files in {source_name} have no shapes, "
                f"such as {ambiguous_entries[0].origin}; pass --shapeless unlabelled if nobody has looked at "
                "those photos, or --shapeless empty if they contain no object."
            )
        return labels, len(automatic_entries)
    labels = labels.drop_images({entry.image.path for entry in ambiguous_entries})
    return labels, len(ambiguous_entries) + len(automatic_entries)


@contextmanager
def _extract_archives(sources: Sequence[Path]) -> Iterator[dict[Path, ExtractedArchive]]:
    """Extract the zips among `sources`. Errors in the block name the zip, not its temporary directory."""
    archives: dict[Path, ExtractedArchive] = {}
    try:
        for source in sources:
            if source.suffix.lower() == ".zip" and source.is_file() and source not in archives:
                archives[source] = ExtractedArchive(source)
        with wrap_memory_errors(" and ".join(map(str, sources))):
            yield archives
    except CosegError as error:
        message = str(error)
        for archive in archives.values():
            message = archive.rewrite_paths(message)
            archive.remove_files()
        raise CosegError(message) from None


def _open_source(
    source: Path, archives: Mapping[Path, ExtractedArchive], include_exports: bool
) -> _LabelSource:
    path = archives[source].directory if source in archives else source
    files = list_label_files(path)
    exports = set() if include_exports else set(filter(is_labelme_export, files))
    if exports and source in archives:
        raise CosegError(f"{source} contains coseg's LabelMe exports, which are corrections; unzip it first.")
    return _LabelSource(path, find_label_directory(path), [file for file in files if file not in exports])


def _parse_sources(
    sources: Sequence[_LabelSource],
    image_directory: Path,
    images: Sequence[ImageRecord],
    allow_unmatched: bool = False,
    subset_name: str = "",
) -> tuple[list[ParsedLabels], set[str]]:
    """Return the parsed labels of each of `sources`, and the paths of those `images` that are masks."""
    shared_files_by_source = [
        classify_shared_files(source.files, source.directory, image_directory, images) for source in sources
    ]
    mask_paths = {path for shared_files in shared_files_by_source for path in shared_files.values() if path}
    images = [image for image in images if image.path not in mask_paths]
    parsed_sources = []
    for source, shared_files in zip(sources, shared_files_by_source, strict=True):
        class_file = source.path if is_yaml_file(source.path) else None
        matcher = FilenameMatcher(
            source.directory, image_directory, images, class_file, allow_unmatched, subset_name
        )
        parsed = _parse_source(source, matcher, shared_files)
        if matcher.first_unmatched_message and not parsed.entries:
            raise CosegError(matcher.first_unmatched_message)
        parsed_sources.append(parsed)
    return parsed_sources, mask_paths


def _parse_source(
    source: _LabelSource, matcher: FilenameMatcher, shared_files: Mapping[Path, str | None]
) -> ParsedLabels:
    """Detect the format of `source` and parse it. Text formats take precedence over masks."""
    text_format, files = _detect_text_format(source)
    if text_format is _VOC:
        return voc.read_voc(files, matcher, _read_voc_masks(source, matcher, shared_files))
    if text_format is _YOLO:  # empty and corrupt YOLO files can be identified only by their names
        files = _filter_by_suffix(source.files, _YOLO.suffixes)
    if text_format:
        return text_format.read_files(files, matcher)

    mask_files = find_mask_files(source.files, source.directory, shared_files)
    if any(map(is_mask_candidate, mask_files)):
        return read_masks(mask_files, matcher)
    for file in source.files:
        if file.name == "_classes.csv":
            raise CosegError(f"{file} comes with no masks; classes of whole photos do not locate objects.")

    # No format was detected. Try the likely readers anyway, because their errors are more specific.
    for text_format in (_CSV, _YOLO):
        files = _filter_by_suffix(source.files, text_format.suffixes)
        if files and (parsed := text_format.read_files(files, matcher)).entries:
            return parsed
    if mask_files and len(mask_files) == len(source.files):
        return read_masks(mask_files, matcher)
    zip_files = _filter_by_suffix(source.files, (".zip",))
    hint = f" If they are in {zip_files[0]}, give that file." if zip_files else ""
    raise CosegError(f"No labels found in {source.path}: expected {_SUPPORTED_FORMATS}.{hint}")


def _detect_text_format(source: _LabelSource) -> tuple[_TextFormat | None, list[Path]]:
    """Return the only text format in `source` and its files, or (None, [])."""
    files_by_format = {}
    for text_format in _TEXT_FORMATS:
        candidates = _filter_by_suffix(source.files, text_format.suffixes)
        if files := list(filter(text_format.matches_file, candidates)):
            files_by_format[text_format] = files
    if len(files_by_format) > 1:
        examples = " and ".join(
            f"{text_format.name} ({files[0].relative_to(source.directory)})"
            for text_format, files in files_by_format.items()
        )
        raise CosegError(
            f"{source.path} contains labels as {examples}: name the file or subfolder of one format."
        )
    return files_by_format.popitem() if files_by_format else (None, [])


def _read_voc_masks(
    source: _LabelSource, matcher: FilenameMatcher, shared_files: Mapping[Path, str | None]
) -> ParsedLabels | None:
    """Read the masks that accompany VOC XML files, if a class table gives them the same class names."""
    files = [
        file
        for file in source.files
        if not _VOC_MASK_DIRECTORIES.isdisjoint(file.relative_to(source.directory).parts)
    ]
    mask_files = find_mask_files(files, source.directory, shared_files)
    if mask_files and find_class_table(mask_files[0], source.directory):
        return read_masks(mask_files, matcher, as_shapes=True)
    return None


def _filter_by_suffix(files: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]
