"""Read LabelMe JSON files, one per image, including coseg's exports once they are edited."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import Field

from coseg.core.structures import ImageRecord
from coseg.errors import CosegError
from coseg.formats import limits
from coseg.formats.fingerprint import decode_mask_shape, hash_shapes, open_mask_shape
from coseg.formats.labels import shapes
from coseg.formats.labels.class_names import clean_name, read_declared_classes
from coseg.formats.labels.filename_matching import FilenameMatcher, check_image_size
from coseg.formats.labels.label_set import LabelEntry, ParsedLabels
from coseg.formats.labels.parsing import (
    FailFastList,
    JsonRecord,
    read_json_keys,
    read_json_object,
    wrap_file_errors,
)
from coseg.formats.labels.rasterise import check_shape_limits

NO_EDITS_MESSAGE = "none of the exported LabelMe files has been edited; correct at least one and save it."


class LabelMeShape(JsonRecord):
    """An item of a LabelMe file's `shapes`. Stored corrections have the same keys."""

    label: str
    points: FailFastList[tuple[float, float]]
    shape_type: str | None = None  # None means "polygon"
    mask: str | None = None  # a base64 PNG
    group_id: int | str | None = None


class ExportMetadata(JsonRecord):
    """The `coseg` key that coseg adds to its exports."""

    classes: FailFastList[str]  # the names of class ids 1, 2, ...
    shapes_sha256: str  # of the shapes as exported
    photo_sha256: str = ""
    pixels_sha256: str = ""


class LabelMeDocument(JsonRecord):
    """The content of a LabelMe file."""

    shapes: FailFastList[LabelMeShape]
    image_path: str | None = Field(None, alias="imagePath")
    width: float | None = Field(None, alias="imageWidth")
    height: float | None = Field(None, alias="imageHeight")
    coseg: ExportMetadata | None = None

    @property
    def digest(self) -> str:
        """The SHA-256 of the current shapes. It differs from `coseg.shapes_sha256` after an edit."""
        return hash_shapes([dict(shape) for shape in self.shapes])


def is_labelme_file(file: Path) -> bool:
    return "shapes" in read_json_keys(file)


def read_document(file: Path) -> LabelMeDocument:
    """Parse the LabelMe `file`, and check the limits that do not depend on its image."""
    with wrap_file_errors(file):
        content = read_json_object(file)
        if isinstance(content.get("shapes"), list):
            limits.IMAGE_SHAPES.check_value(len(content["shapes"]))
        document = LabelMeDocument.model_validate(content)
        # Checked before conversion too, because hashing processes every vertex and decodes every mask.
        limits.SHAPE_VERTICES.check_value(max((len(shape.points) for shape in document.shapes), default=0))
        mask_sizes = (open_mask_shape(shape.mask).size for shape in document.shapes if shape.mask)
        limits.IMAGE_BOX_AREA.check_value(sum(map(math.prod, mask_sizes)))
    return document


def read_labelme(files: list[Path], matcher: FilenameMatcher) -> ParsedLabels:
    """Read `files`, skipping coseg's exports that have not been edited."""
    entries = []
    exported_names: dict[str, None] = {}  # an ordered set
    unedited_count = 0
    for file in files:
        document = read_document(file)
        with wrap_file_errors(file):
            if document.coseg:
                exported_names |= dict.fromkeys(map(clean_name, document.coseg.classes))
                if document.digest == document.coseg.shapes_sha256:
                    unedited_count += 1
                    continue
            image = matcher.find_sidecar_image(file, document.image_path or "")
            if not image.problem:
                check_image_size(image, document.width, document.height, file)
                entries.append(LabelEntry.from_shapes(file, image, convert_shapes(document.shapes, image)))
    if unedited_count == len(files):
        raise CosegError(f"No labels found in {matcher.label_directory}: {NO_EDITS_MESSAGE}")
    declared_classes = dict(enumerate(exported_names, 1)) or read_declared_classes(files[0], matcher)
    return ParsedLabels(entries, declared_classes)


def convert_shapes(labelme_shapes: Sequence[LabelMeShape], image: ImageRecord) -> list[shapes.Shape]:
    """Convert all `labelme_shapes` of `image`, and check the limits that apply to them together."""
    image_shapes = [convert_shape(shape, image) for shape in labelme_shapes]
    check_shape_limits(image_shapes)
    return image_shapes


def convert_shape(shape: LabelMeShape, image: ImageRecord) -> shapes.Shape:
    """Convert the LabelMe `shape` on `image`. Raise ValueError if it is invalid."""
    return replace(_convert_geometry(shape, image), group_id=shape.group_id)


def _convert_geometry(shape: LabelMeShape, image: ImageRecord) -> shapes.Shape:
    class_name, points_xy = clean_name(shape.label), np.array(shape.points)
    match shape.shape_type or "polygon", len(points_xy):
        case "polygon" | "oriented_rectangle", _:
            return shapes.make_polygon(class_name, points_xy, image)
        case "rectangle", 2 | 4:
            return shapes.make_box(class_name, points_xy, image)
        case "circle", 2:
            radius = np.hypot(*points_xy[1] - points_xy[0])
            return shapes.make_ellipse(class_name, points_xy[0], radius, 0, image)
        case "line" | "linestrip" | "point", _:
            return shapes.make_scribble(class_name, points_xy, image)
        case "mask", 2 if shape.mask:
            # These two calls validate the position and the PNG before rasterisation.
            shapes.make_box(class_name, points_xy, image)
            height, width = decode_mask_shape(shape.mask).shape
            decode_mask = partial(decode_mask_shape, shape.mask)
            offset_xy = points_xy.min(axis=0)
            return shapes.make_bitmap(class_name, decode_mask, offset_xy, image, (0, 0, width, height))
    raise ValueError(
        f"the {shape.shape_type!r} shape {class_name!r} with {len(points_xy)} points is incomplete "
        "or of an unknown type"
    )
