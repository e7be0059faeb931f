"""Find the edited LabelMe exports, and resolve their class names to ids."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow.parquet

from coseg.core.classes import ClassEdits, ClassRecord, is_automatic_name, make_automatic_name
from coseg.core.structures import BACKGROUND, MAX_CLASSES, ImageRecord
from coseg.core.text import format_truncated_list
from coseg.errors import CosegError
from coseg.formats.discovery import is_labelme_export, list_label_files
from coseg.formats.images import ImageDecodeError
from coseg.formats.labels import labelme, rasterise, shapes
from coseg.formats.labels.class_names import clean_name, get_reserved_label
from coseg.formats.labels.filename_matching import FilenameMatcher, check_image_size
from coseg.formats.labels.mask_decoding import read_codes
from coseg.formats.labels.parsing import wrap_file_errors
from coseg.formats.results.checksums import find_changed_exports
from coseg.formats.results.filenames import LABELME, escape_name, get_mask_path
from coseg.method.class_matching import allocate_class_id
from coseg.store.annotation_history import load_history
from coseg.store.corrections import Correction, ImageIndex


@dataclass
class ExportEdit:
    """An export whose shapes the user has changed."""

    file: Path
    source: str  # the file's path, relative to the output directory if it lies there
    document: labelme.LabelMeDocument
    history_key: str  # differs for a fresh export under the same path
    is_new: bool  # whether no scan has imported these shapes
    image: ImageRecord | None = None
    parsed_shapes: list[shapes.Shape] = field(default_factory=list)

    @property
    def modification_time(self) -> float:
        return self.file.stat().st_mtime

    @property
    def exported_names(self) -> list[str]:
        """The names of ids 1, 2, ... when the file was exported."""
        return list(map(clean_name, self.document.coseg.classes)) if self.document.coseg else []

    @property
    def class_names(self) -> list[str]:
        return list(
            dict.fromkeys(
                shape.class_name
                for shape in self.parsed_shapes
                if get_reserved_label(shape.class_name) is None
            )
        )


def has_new_edits(output_directory: Path, stored: Iterable[Correction]) -> bool:
    history = load_history(output_directory)
    files = [output_directory / path for path in find_changed_exports(output_directory)]
    edits = _read_edits(output_directory, files, history.exports if history else {}, stored)
    return any(edit.is_new for edit in edits)


def find_edits(
    output_directory: Path,
    sources: Sequence[Path],
    index: ImageIndex,
    imported: Mapping[str, str],
    stored: Iterable[Correction],
) -> Iterator[ExportEdit]:
    """Yield the edited exports of the directory and of other `sources`, with their images if those exist.

    `imported` is `AnnotationHistory.exports`, and `stored` are the directory's corrections.
    """
    export_directory = output_directory / LABELME
    files = {export_directory: [output_directory / path for path in find_changed_exports(output_directory)]}
    for source in sources:
        if not source.resolve().is_relative_to(export_directory.resolve()):
            files[source] = list(filter(is_labelme_export, list_label_files(source)))
    for source in filter(files.get, files):
        filename_matcher = FilenameMatcher(
            source if source.is_dir() else source.parent, index.directory, index.images
        )
        for edit in _read_edits(output_directory, files[source], imported, stored):
            if image := _find_image(edit, filename_matcher, index):
                check_image_size(image, edit.document.width, edit.document.height, edit.file)
                with wrap_file_errors(edit.file):
                    edit.parsed_shapes = labelme.convert_shapes(edit.document.shapes, image)
                    if not all(shape.class_name for shape in edit.parsed_shapes):
                        raise ValueError("a shape has no class name")
                edit.image = image
            yield edit


def _read_edits(
    output_directory: Path, files: Sequence[Path], imported: Mapping[str, str], stored: Iterable[Correction]
) -> Iterator[ExportEdit]:
    # A correction names its sources too, which is the only record in a directory of version 0.2.
    corrected = {pair for correction in stored for pair in correction.sources.items()}
    for file in filter(labelme.is_labelme_file, files):
        document = labelme.read_document(file)
        source = (
            file.relative_to(output_directory) if file.is_relative_to(output_directory) else file
        ).as_posix()
        exported_checksum = document.coseg.shapes_sha256 if document.coseg else ""
        key = f"{source} {exported_checksum[:16]}"
        with wrap_file_errors(file):
            checksum = document.digest
        if key in imported:
            yield ExportEdit(file, source, document, key, checksum != imported[key])
        elif checksum != exported_checksum:  # or else it was only opened and saved
            yield ExportEdit(file, source, document, key, (source, checksum) not in corrected)


def _find_image(edit: ExportEdit, filename_matcher: FilenameMatcher, index: ImageIndex) -> ImageRecord | None:
    stamp, named_image = edit.document.coseg, None
    with suppress(CosegError):
        named_image = filename_matcher.find_sidecar_image(edit.file, edit.document.image_path or "")
    if not stamp or (named_image and stamp.photo_sha256 in ("", named_image.digest)):
        return named_image
    if copies := index.by_checksum.get(stamp.photo_sha256):
        return copies[0]
    if same_pixels := next(
        index.find_by_pixels(stamp.pixels_sha256, named_image.path if named_image else ""), None
    ):
        return same_pixels
    is_edited_since = (
        named_image and edit.modification_time > (index.directory / named_image.path).stat().st_mtime
    )
    return named_image if is_edited_since else None


class ClassResolver:
    """Resolves the names in edited exports to class ids. New names are added to `edits`."""

    def __init__(self, registry: Sequence[ClassRecord], edits: ClassEdits) -> None:
        self._registry, self._edits = registry, edits
        self._names = {record.id: record.name for record in registry} | edits.names
        self._aliases = {record.id: {*record.aliases, self._names[record.id]} for record in registry}

    def find_id(self, edit: ExportEdit, name: str) -> int | None:
        for class_id, exported_name in enumerate(edit.exported_names, 1):
            if exported_name == name and name in self._aliases.get(class_id, ()):
                return class_id
        former_names = [
            (class_id, alias) for class_id, aliases in self._aliases.items() for alias in sorted(aliases)
        ]
        candidates = [
            pair for pair in [*self._names.items(), *former_names] if self._edits.resolve_id(pair[0])
        ]
        exact_matches = (class_id for class_id, candidate in candidates if candidate == name)
        folded_matches = (
            class_id for class_id, candidate in candidates if candidate.casefold() == name.casefold()
        )
        return next(exact_matches, None) or next(folded_matches, None)

    def convert_shapes(self, edit: ExportEdit) -> list[labelme.LabelMeShape]:
        """Return the file's shapes with class ids as their labels."""
        return [
            shape
            if get_reserved_label(name := clean_name(shape.label)) is not None
            else shape.model_copy(update={"label": str(self.find_id(edit, name))})
            for shape in edit.document.shapes
        ]

    def register_names(
        self, output_directory: Path, edits: Sequence[ExportEdit], other_ids: set[int]
    ) -> list[str]:
        """Let each new name rename a class or add one, and return the messages.

        `other_ids` are the classes that the corrections of other images show.
        """
        for edit in edits:  # an export from another directory brings its classes' ids
            for class_id, name in enumerate(edit.exported_names[:MAX_CLASSES], 1):
                if (
                    class_id not in self._names
                    and not self.find_id(edit, name)
                    and name != f"unused_{class_id}"
                ):
                    self._set_name(class_id, name)
        resolved_names = [
            (edit, name, self.find_id(edit, name)) for edit in edits for name in edit.class_names
        ]
        visible_ids = set(
            map(self._edits.resolve_id, [*other_ids, *(class_id or 0 for *_, class_id in resolved_names)])
        )
        dropped = sorted(
            {
                name
                for _, name, class_id in resolved_names
                if class_id and not self._edits.resolve_id(class_id)
            }
        )
        messages = (
            [f"Left out the dropped classes in your LabelMe edits: {format_truncated_list(dropped)}."]
            if dropped
            else []
        )
        edited_paths = {escape_name(edit.image.path) for edit in edits if edit.image}
        overlaps = _count_overlaps(
            output_directory, [(edit, name) for edit, name, class_id in resolved_names if not class_id]
        )
        for name, pixel_counts in sorted(overlaps.items(), key=lambda item: -item[1].total()):
            if self.find_id(edits[0], name):  # another spelling of one that was just registered
                continue
            class_id, pixel_count = pixel_counts.most_common(1)[0]
            is_replaced = (
                class_id in self._names
                and class_id not in visible_ids
                and 2 * pixel_count > pixel_counts.total()
            )
            # A name that the user chose is replaced only if no other image has that class.
            if is_replaced and (
                is_automatic_name(self._names[class_id])
                or _find_images_with_class(output_directory, class_id) <= edited_paths
            ):
                messages.append(
                    f"Renamed class {class_id} from {self._names[class_id]} to {name}, as you edited it."
                )
            else:
                class_id = allocate_class_id(self._registry, self._names)
                messages.append(f"Added the class {name}, which you drew, as {class_id}.")
            self._set_name(class_id, name)
            visible_ids.add(class_id)
        return messages

    def _set_name(self, class_id: int, name: str) -> None:
        self._names[class_id] = name
        self._aliases.setdefault(class_id, set()).add(name)
        if name != make_automatic_name(class_id):
            self._edits.names[class_id] = name


def _count_overlaps(
    output_directory: Path, new_names: Sequence[tuple[ExportEdit, str]]
) -> dict[str, Counter[int]]:
    """For each new name, count the pixels of its shapes that the published masks give to each class id."""
    overlaps: dict[str, Counter[int]] = defaultdict(lambda: Counter({BACKGROUND: 0}))
    for edit, name in new_names:
        assert edit.image
        named_shapes = [
            shape for shape in rasterise.relabel_by_points(edit.parsed_shapes) if shape.class_name == name
        ]
        mask = rasterise.rasterise_shapes(named_shapes, edit.image, {name: 1}).mask == 1
        pixel_counts = overlaps[name]
        with suppress(ImageDecodeError, IndexError):  # the mask is gone, or was saved with another size
            pixel_counts.update(read_codes(output_directory / get_mask_path(edit.image.stem))[mask].tolist())
    return overlaps


def _find_images_with_class(output_directory: Path, class_id: int) -> set[str]:
    """Return the images in which the last run found a class, or an invalid path if that is unknown."""
    with suppress(OSError, ValueError), (output_directory / "objects.parquet").open("rb") as file:
        columns = pyarrow.parquet.ParquetFile(file).read(["photo", "class_id"]).to_pydict()
        return {
            path
            for path, row_id in zip(columns["photo"], columns["class_id"], strict=True)
            if row_id == class_id
        }
    return {""}
