"""Read and write `corrections/`: the user's edits of classes and images, which no run removes."""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from coseg.core.classes import ClassEdits
from coseg.core.structures import MAX_CLASSES, Annotation, ImageRecord
from coseg.formats.images import ImageDecodeError, hash_pixels, load_image
from coseg.formats.labels import rasterise
from coseg.formats.labels.class_names import get_reserved_label
from coseg.formats.labels.labelme import LabelMeShape, convert_shape
from coseg.formats.labels.parsing import JsonRecord, read_json_value, wrap_file_errors
from coseg.formats.results.filenames import append_suffix
from coseg.io import files, paths

StoredClassId = Annotated[int, Field(ge=1, le=MAX_CLASSES)]


class _ClassEditsSchema(JsonRecord):
    """The schema of corrections/classes.json. The field names are the stored keys."""

    names: dict[StoredClassId, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)
    merged: dict[StoredClassId, StoredClassId] = Field(default_factory=dict)
    dropped: list[StoredClassId] = Field(default_factory=list)
    added: list[StoredClassId] = Field(default_factory=list)


class Correction(JsonRecord):
    """The complete annotation of one image. The field names are the stored keys.

    A shape's label is a class id, `background` or `ignore`.
    """

    model_config = JsonRecord.model_config | {"str_strip_whitespace": False}  # paths may end in a space

    photo: str
    sha256: str
    pixels_sha256: str
    shapes: list[LabelMeShape]
    sources: dict[str, str] = Field(default_factory=dict)  # each edited file, and the hash of its shapes
    # Edited in another program, or in the review. A draft is published, but not used for training.
    state: Literal["edited", "draft", "accepted"] = "edited"
    actions: int = 0  # the number of review actions on this image
    turn: int = 0  # the acceptance order in the review
    time: float = 0  # when the user made it, in Unix seconds; copying a directory changes the files' times

    @property
    def class_ids(self) -> set[int]:
        return {int(shape.label) for shape in self.shapes if get_reserved_label(shape.label) is None}

    @property
    def checksum(self) -> str:
        """The hash of all that `provenance.json` records of the correction."""
        return files.hash_json(self.model_dump(exclude={"sources", "time"}))

    def rasterise_shapes(self, image: ImageRecord) -> Annotation:
        """Return the shapes as a map of class ids at the full size of `image`."""
        shapes = rasterise.relabel_by_points([convert_shape(shape, image) for shape in self.shapes])
        return rasterise.rasterise_shapes(
            shapes, image, {str(class_id): class_id for class_id in self.class_ids}, complete=True
        )


def _read_strict_json[Model: JsonRecord](file: Path, model: type[Model]) -> Model:
    """Parse `file` as `model`. An unknown key is an error, as ignoring it would lose an edit."""
    if not isinstance(content := read_json_value(file), dict):
        raise ValueError(f"expected a JSON object, not a {type(content).__name__}")
    files.check_schema(content.pop("schema", files.SCHEMA_VERSION), file)
    if unknown_keys := [key for key in content if key not in model.model_fields]:
        closest = difflib.get_close_matches(unknown_keys[0], model.model_fields, n=1)
        expected = " or ".join(map(repr, closest or model.model_fields))
        raise ValueError(f"unknown key '{unknown_keys[0]}'; expected {expected}")
    return model.model_validate(content)


def load_class_edits(output_directory: Path) -> ClassEdits:
    if not (file := output_directory / paths.CLASS_EDITS).exists():
        return ClassEdits()
    with wrap_file_errors(file):
        stored = _read_strict_json(file, _ClassEditsSchema)
    return ClassEdits(stored.names, stored.merged, stored.dropped, stored.added)


def save_class_edits(output_directory: Path, edits: ClassEdits) -> None:
    if edits != load_class_edits(output_directory):
        files.save_json(output_directory / paths.CLASS_EDITS, edits.to_json(), durable=True)


def load_corrections(output_directory: Path) -> dict[Path, Correction]:
    return {
        file: read_correction(file)
        for file in sorted((output_directory / paths.IMAGE_CORRECTIONS).rglob("[!.]*.json"))
    }


def read_correction(file: Path) -> Correction:
    with wrap_file_errors(file):
        correction = _read_strict_json(file, Correction)
        if invalid_ids := correction.class_ids - set(range(1, MAX_CLASSES + 1)):
            raise ValueError(
                f"a shape's label must be a class id from 1 to {MAX_CLASSES}, not {min(invalid_ids)}"
            )
    return correction


def get_correction_path(output_directory: Path, image: ImageRecord) -> Path:
    """Return the path for `image`. It includes the checksum, so that images with one stem do not collide."""
    return output_directory / paths.IMAGE_CORRECTIONS / append_suffix(image.stem, f".{image.digest[:8]}.json")


def encode_correction(correction: Correction) -> bytes:
    return files.encode_json(correction.model_dump(exclude_defaults=True))


def save_correction(file: Path, correction: Correction) -> None:
    files.write_bytes(file, encode_correction(correction), durable=True)


def back_up_superseded(output_directory: Path, file: Path, content: bytes) -> None:
    """Back up `content`, a superseded version of the correction `file`, under the first free version."""
    for version in itertools.count(1):
        backup = (
            output_directory
            / paths.SUPERSEDED
            / str(version)
            / file.relative_to(output_directory / paths.IMAGE_CORRECTIONS)
        )
        if not backup.exists():
            return files.write_bytes(backup, content, durable=True)
        if backup.read_bytes() == content:
            return None


def hash_published_corrections(provenance: Mapping[str, Any]) -> set[str]:
    """Return the checksums of the corrections that a run used."""
    published = provenance.get("corrections", {}).get("photos", ())
    return {Correction.model_validate(content).checksum for content in published}


class ImageIndex:
    """Finds a run's images by path, by file checksum and by pixels."""

    def __init__(
        self, directory: Path, images: Sequence[ImageRecord], known_checksums: Iterable[str]
    ) -> None:
        """Images with `known_checksums` were searched by an earlier scan, and are not decoded again."""
        self.directory, self.images = directory, images
        self.by_path = {image.path: image for image in images}
        self.by_checksum: dict[str, list[ImageRecord]] = defaultdict(list)
        for image in images:
            self.by_checksum[image.digest].append(image)
        skipped_checksums = set(known_checksums)
        self._new_images = [image for image in images if image.digest not in skipped_checksums]
        self._pixel_checksums: dict[str, str | None] = {}

    def hash_pixels(self, image: ImageRecord) -> str | None:
        """Return None for an image that cannot be decoded."""
        if image.digest not in self._pixel_checksums:
            try:
                self._pixel_checksums[image.digest] = hash_pixels(load_image(self.directory / image.path))
            except ImageDecodeError:
                self._pixel_checksums[image.digest] = None
        return self._pixel_checksums[image.digest]

    def find_by_pixels(self, pixels_sha256: str, likely_path: str) -> Iterator[ImageRecord]:
        likely_images = [self.by_path[likely_path]] if likely_path in self.by_path else []
        candidates = [*likely_images, *self._new_images] if pixels_sha256 else []
        return (image for image in candidates if self.hash_pixels(image) == pixels_sha256)


def match_corrections(stored: Mapping[Path, Correction], index: ImageIndex) -> dict[Path, ImageRecord]:
    """Pair corrections with images, one to one: by checksum and path, then by checksum, then by pixels."""
    searches: list[Callable[[Correction], Iterable[ImageRecord]]] = [
        lambda correction: (
            image for image in index.by_checksum.get(correction.sha256, ()) if image.path == correction.photo
        ),
        lambda correction: index.by_checksum.get(correction.sha256, ()),
        lambda correction: index.find_by_pixels(correction.pixels_sha256, correction.photo),
    ]
    matches: dict[Path, ImageRecord] = {}
    matched_paths = set()
    for search, (file, correction) in itertools.product(searches, stored.items()):
        candidates = () if file in matches else search(correction)
        if image := next((image for image in candidates if image.path not in matched_paths), None):
            matches[file] = image
            matched_paths.add(image.path)
    return matches
