"""Read COCO instance annotations: boxes, polygons and RLE masks."""

import marshal
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import StrictBytes

from coseg.core.masks import CroppedMask, crop_mask, rescale_mask, scale_box
from coseg.core.structures import ImageRecord
from coseg.errors import CosegError
from coseg.formats import limits
from coseg.formats.labels.class_names import (
    IGNORE_NAME,
    clean_name,
    disambiguate_names,
    make_placeholder_name,
)
from coseg.formats.labels.filename_matching import FilenameMatcher
from coseg.formats.labels.label_set import LabelEntry, ParsedLabels
from coseg.formats.labels.parsing import (
    FailFastList,
    JsonRecord,
    read_json_keys,
    read_json_value,
    wrap_file_errors,
)
from coseg.formats.labels.rle import compute_run_bounds, decode_coco_counts, expand_runs
from coseg.formats.labels.shapes import MaskShape, Shape, make_box, make_polygon, parse_points


class _CocoImage(JsonRecord):
    id: int | str
    file_name: str
    path: str | None = None  # from coco-annotator, whose `file_name` has no directories
    width: float | None = None
    height: float | None = None


class _RleMask(JsonRecord):
    size: tuple[int, int]  # height, width
    counts: FailFastList[int] | str


class _PackedAnnotation(JsonRecord):
    """An annotation that stays serialised until its image is read. As Python objects it is 4 times larger."""

    image_id: int | str
    category_id: int
    packed: StrictBytes  # JSON has no bytes, so a file cannot supply its own


class _CocoAnnotation(JsonRecord):
    category_id: int
    bbox: FailFastList[float] | None = None  # xywh
    segmentation: FailFastList[FailFastList[float]] | FailFastList[float] | _RleMask | None = None
    iscrowd: bool | None = None
    ignore: bool | None = None
    isbbox: bool | None = None  # from coco-annotator: `segmentation` is only the corners of the box
    attributes: Any = None

    @property
    def is_crowd(self) -> bool:
        """The value of `iscrowd`, except for CVAT's RLE masks, on which CVAT always sets it."""
        is_from_cvat = isinstance(self.attributes, dict) and "occluded" in self.attributes
        return bool(self.iscrowd) and not (is_from_cvat and isinstance(self.segmentation, _RleMask))


class _ImageAnnotations(JsonRecord):
    annotations: dict[int, _CocoAnnotation]  # by index in the file, which validation errors then name


class _Category(JsonRecord):
    id: int
    name: str


class _CocoDocument(JsonRecord):
    images: FailFastList[_CocoImage]
    annotations: FailFastList[_PackedAnnotation]
    categories: FailFastList[_Category] = []  # noqa: RUF012  (pydantic copies defaults)


def is_coco_file(file: Path) -> bool:
    keys = read_json_keys(file)
    return "annotations" in keys and ("images" in keys or "data" not in keys)  # not a Label Studio task


def read_coco(files: list[Path], matcher: FilenameMatcher) -> ParsedLabels:
    documents = {}
    for file in files:
        with wrap_file_errors(file):
            documents[file] = _CocoDocument.model_validate(read_json_value(file, _pack_annotation))
    class_names = _merge_categories(documents)
    entries = [
        entry for file in files for entry in _parse_document(file, documents[file], class_names, matcher)
    ]
    listed_paths = set()
    for file in files:
        for coco_image in documents[file].images:
            candidates = matcher.find_candidates(file, coco_image.file_name)
            if len(candidates) == 1 and not candidates[0].problem:
                listed_paths.add(candidates[0].path)
    annotated_paths = {entry.image.path for entry in entries}
    return ParsedLabels(entries, class_names, unannotated_paths=listed_paths - annotated_paths)


def _pack_annotation(fields: dict[str, Any]) -> dict[str, Any]:
    """Serialise `fields` for _PackedAnnotation if they are an annotation. This is a JSON object hook."""
    if "image_id" not in fields or "category_id" not in fields:
        return fields
    # An entry of `images` may have those keys too, and must keep all of its fields.
    retained_keys = fields if "file_name" in fields else ("image_id", "category_id")
    return {key: fields[key] for key in retained_keys} | {"packed": marshal.dumps(fields)}


def _unpack_annotations(packed_by_index: dict[int, bytes]) -> list[_CocoAnnotation]:
    limits.IMAGE_SHAPES.check_value(len(packed_by_index))
    annotations = {index: marshal.loads(packed) for index, packed in packed_by_index.items()}
    return list(_ImageAnnotations.model_validate({"annotations": annotations}).annotations.values())


def _merge_categories(documents: dict[Path, _CocoDocument]) -> dict[int, str]:
    """Return the class names of all `documents` by category id."""
    class_names: dict[int, str] = {}
    for file, document in documents.items():
        for category in document.categories:
            name = clean_name(category.name)
            if (first_name := class_names.setdefault(category.id, name)) != name:
                raise CosegError(f"{file}: category {category.id} is both {first_name!r} and {name!r}.")
    used_ids = {
        annotation.category_id for document in documents.values() for annotation in document.annotations
    }
    if not class_names:
        return {category_id: make_placeholder_name(category_id) for category_id in sorted(used_ids)}
    if 0 not in used_ids:  # Roboflow's unused supercategory often has the name of a real class
        class_names.pop(0, None)
    return disambiguate_names(class_names)


def _parse_document(
    file: Path, document: _CocoDocument, class_names: dict[int, str], matcher: FilenameMatcher
) -> list[LabelEntry]:
    coco_images: dict[str, _CocoImage] = {}
    for coco_image in document.images:
        first_name = coco_images.setdefault(str(coco_image.id), coco_image).file_name
        if first_name != coco_image.file_name:
            raise CosegError(
                f"{file}: image {coco_image.id} could mean {first_name} or {coco_image.file_name}."
            )
    packed_by_image: dict[str, dict[int, bytes]] = defaultdict(dict)
    for annotation_index, annotation in enumerate(document.annotations):
        if str(annotation.image_id) not in coco_images:
            raise CosegError(
                f"{file}: annotation {annotation_index} is for image {annotation.image_id}, "
                "which is not in `images`."
            )
        if annotation.category_id not in class_names:
            raise CosegError(
                f"{file}: annotation {annotation_index} has category {annotation.category_id}, "
                "which is not in `categories`."
            )
        packed_by_image[str(annotation.image_id)][annotation_index] = annotation.packed
    return [
        entry
        for image_id, packed_by_index in packed_by_image.items()
        if (entry := _parse_image(file, coco_images[image_id], packed_by_index, class_names, matcher))
    ]


def _parse_image(
    file: Path,
    coco_image: _CocoImage,
    packed_by_index: dict[int, bytes],
    class_names: dict[int, str],
    matcher: FilenameMatcher,
) -> LabelEntry | None:
    """Convert the packed annotations of `coco_image`. Return None if its input image is skipped."""
    origin = f"{file} (image {coco_image.id})"
    needs_path = coco_image.path and len(matcher.find_candidates(file, coco_image.file_name)) > 1
    image = matcher.find_image(file, str(coco_image.path) if needs_path else coco_image.file_name, origin)
    if image.problem:
        return None
    scale = matcher.compute_scale(file, image, coco_image.width, coco_image.height, origin)
    with wrap_file_errors(origin):
        annotations = _unpack_annotations(packed_by_index)
        for annotation in annotations:
            if isinstance(annotation.segmentation, _RleMask):
                height, width = annotation.segmentation.size
                matcher.compute_scale(file, image, width, height, origin)  # only to validate the size
        shapes = [
            replace(
                shape,
                group_id=group_id,
                declared_box_xywh=_scale_bbox(annotation, scale),
                is_crowd=annotation.is_crowd,
            )
            for group_id, annotation in enumerate(annotations)
            for shape in _convert_annotation(annotation, class_names[annotation.category_id], image, scale)
        ]
    return LabelEntry.from_shapes(origin, image, shapes)


def _scale_bbox(annotation: _CocoAnnotation, scale: np.ndarray) -> tuple[float, ...] | None:
    """Return the xywh box of `annotation` times the (2,) `scale`, or None if it has no valid box."""
    has_box = annotation.bbox and len(annotation.bbox) == 4
    return tuple((np.tile(scale, 2) * annotation.bbox).tolist()) if has_box else None


def _convert_annotation(
    annotation: _CocoAnnotation, class_name: str, image: ImageRecord, scale: np.ndarray
) -> list[Shape]:
    """Return the shapes of `annotation`: its RLE mask, or else its polygons, or else its box."""
    class_name = IGNORE_NAME if annotation.ignore else class_name
    segmentation = annotation.segmentation or []
    if isinstance(segmentation, _RleMask):
        runs = _parse_runs(segmentation, image)
        if bounds_xyxy := compute_run_bounds(runs, segmentation.size[0]):
            bounds_xyxy = scale_box(bounds_xyxy, segmentation.size, (image.height, image.width))
        decode_mask = partial(_rasterise_runs, runs, segmentation.size, image)
        return [MaskShape(class_name, decode_mask, bounds_xyxy=bounds_xyxy)]
    parts = segmentation if segmentation and isinstance(segmentation[0], list) else [segmentation]
    limits.IMAGE_SHAPES.check_value(len(parts))
    if polygons := [parse_points(part) * scale for part in map(np.asarray, parts) if part.size >= 6]:
        make_shape = make_box if annotation.isbbox else make_polygon
        return [make_shape(class_name, vertices_xy, image) for vertices_xy in polygons]
    if not (box_xywh := _scale_bbox(annotation, scale)):
        raise ValueError(
            "an annotation needs a `segmentation` or a `bbox` of four numbers; "
            f"its `bbox` is {annotation.bbox!r:.60}"
        )
    left, top, width, height = box_xywh
    # A crowd's box is mostly background between its instances, so it is ignored.
    class_name = IGNORE_NAME if annotation.iscrowd else class_name
    return [make_box(class_name, [left, top, left + width, top + height], image)]


def _parse_runs(rle_mask: _RleMask, image: ImageRecord) -> np.ndarray:
    """Return the (n,) run lengths of `rle_mask`, after checking that they cover its size exactly."""
    counts, (height, width) = rle_mask.counts, rle_mask.size
    limits.RLE_LENGTH.check_value(len(counts))
    limits.MASK_SHAPE_PIXELS.check_value(width * height)
    runs = decode_coco_counts(counts.encode()) if isinstance(counts, str) else np.array(counts, np.int64)
    total_length = sum(runs.tolist())  # Python integers cannot overflow
    if (runs < 0).any() or total_length != width * height or not total_length:
        raise ValueError(
            f"the run lengths of a mask on {image.path} must be non-negative and add up to its "
            f"{width}×{height} pixels; their sum is {total_length:,}"
        )
    return runs


def _rasterise_runs(runs: np.ndarray, mask_shape: tuple[int, int], image: ImageRecord) -> CroppedMask | None:
    """Expand `runs` to `mask_shape`, (height, width), and resize the result to `image`."""
    cropped_mask = crop_mask(0, 0, expand_runs(runs, *mask_shape))
    return cropped_mask and rescale_mask(cropped_mask, mask_shape, (image.height, image.width))
