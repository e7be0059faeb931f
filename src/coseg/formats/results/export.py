"""Publish each image's result files, and store the export records that the tables and the report read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coseg.core.instances import Segmentation
from coseg.core.masks import split_by_class
from coseg.core.structures import ClassId, ClassNames, ImageRecord, Instance
from coseg.errors import CosegError
from coseg.formats.images import hash_pixels
from coseg.formats.results import encoding, filenames
from coseg.formats.results.checksums import publish_files
from coseg.io.archive import load_archive, pack_json, save_archive, unpack_json
from coseg.method.instance_filter import SCORE_DECIMALS
from coseg.objects.components import encode_rle

# The values of the `status` column of photos.csv.
OK = "ok"
EMPTY = "empty"
NOISE = "noise"
SKIPPED = "skipped"
STATUSES = (OK, EMPTY, NOISE, SKIPPED)


@dataclass(frozen=True)
class EncodedInstance:
    """The stored form of one row of `Instances`, at full resolution."""

    class_id: int
    area: int
    box_xywh: list[int]
    confidence: float
    rle_counts: str  # COCO's compressed RLE

    def to_json(self) -> dict[str, Any]:
        return {
            "label": self.class_id,
            "area": self.area,
            "box": self.box_xywh,
            "confidence": self.confidence,
            "counts": self.rle_counts,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> EncodedInstance:
        return cls(
            content["label"], content["area"], content["box"], content["confidence"], content["counts"]
        )


@dataclass(frozen=True)
class ImageResult:
    """The export record of one image."""

    path: str  # relative to the image directory
    status: str  # one of STATUSES
    confidence: float  # 0..1
    is_annotated: bool
    neighbours: list[str]  # image paths, nearest first
    instances: list[EncodedInstance]
    files: list[str]  # the published files, relative to the output directory

    @property
    def class_ids(self) -> list[int]:
        return sorted({instance.class_id for instance in self.instances})

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "status": self.status,
            "confidence": self.confidence,
            "labelled": self.is_annotated,
            "neighbours": self.neighbours,
            "instances": [instance.to_json() for instance in self.instances],
            "files": self.files,
        }

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> ImageResult:
        return cls(
            content["path"],
            content["status"],
            content["confidence"],
            content["labelled"],
            content["neighbours"],
            [EncodedInstance.from_json(row) for row in content["instances"]],
            content["files"],
        )


def save_shard_results(record_path: Path, results: list[ImageResult]) -> None:
    save_archive(record_path, [("results", pack_json([result.to_json() for result in results]))])


def load_shard_results(record_path: Path) -> list[ImageResult]:
    rows = unpack_json(load_archive(record_path)["results"])
    return [ImageResult.from_json(row) for row in rows]


def read_results(
    images: Sequence[ImageRecord], record_paths: Iterable[Path]
) -> Iterator[tuple[int, ImageResult]]:
    """Yield the index and result of each usable one of `images`, loading one of `record_paths` at a time."""
    pending_indices = {image.path: index for index, image in enumerate(images) if not image.problem}
    for record_path in record_paths:
        for result in load_shard_results(record_path):
            if result.path in pending_indices:
                yield pending_indices.pop(result.path), result
    if pending_indices:
        raise CosegError(f"No export record holds the photo {next(iter(pending_indices))!r}.")


@dataclass(frozen=True)
class ExportTarget:
    """The directories, classes and formats that are common to the results of all images."""

    output_directory: Path
    image_directory: Path
    class_names: ClassNames
    formats: Sequence[str]  # the enabled subset of `filenames.OPTIONAL_FORMATS`


@dataclass(frozen=True)
class ImageContext:
    """The metadata of an image that its segmentation does not contain."""

    is_annotated: bool = False
    is_noise: bool = False  # emptied by --drop-noise
    neighbours: Sequence[str] = ()  # paths of the images with the nearest foregrounds, nearest first


def export_image_results(
    target: ExportTarget,
    image: ImageRecord,
    pixels: np.ndarray,
    segmentation: Segmentation,
    context: ImageContext,
) -> ImageResult:
    """Publish the `segmentation` of `image`, whose `pixels` are (H, W, 3) RGB, and return its record."""
    files = _encode_result_files(target, image, pixels, segmentation)
    publish_files(target.output_directory, image.stem, files)
    return ImageResult(
        path=image.path,
        status=OK if segmentation.instances else NOISE if context.is_noise else EMPTY,
        confidence=round(float(segmentation.confidence), 4),
        is_annotated=context.is_annotated,
        neighbours=list(context.neighbours),
        instances=[_encode_instance(instance, image) for instance in segmentation.instances],
        files=list(files),
    )


def _encode_result_files(
    target: ExportTarget, image: ImageRecord, pixels: np.ndarray, segmentation: Segmentation
) -> dict[str, bytes]:
    """Return the content of each result file of `image`, by its path in the output directory."""
    instances = segmentation.instances
    files = {filenames.get_mask_path(image.stem): encoding.encode_mask(segmentation.mask)}
    previews = *encoding.encode_previews(pixels), encoding.encode_contours(instances)
    files.update(zip(filenames.get_preview_paths(image.stem), previews, strict=True))
    class_directories = filenames.make_class_directory_names(target.class_names)
    for class_id, class_mask in split_by_class(segmentation.mask):
        cutout_path = filenames.get_cutout_path(class_directories[class_id], image.stem)
        files[cutout_path] = encoding.encode_cutout(pixels, class_mask)
    if filenames.YOLO in target.formats:
        files[filenames.get_yolo_path(image.stem)] = encoding.encode_yolo(image, instances)
    if filenames.LABELME in target.formats:
        files[filenames.get_labelme_path(image.stem)] = encoding.encode_labelme(
            target.output_directory,
            target.image_directory,
            target.class_names,
            image,
            hash_pixels(pixels),
            instances,
        )
    return files


def _encode_instance(instance: Instance[ClassId], image: ImageRecord) -> EncodedInstance:
    mask = instance.cropped_mask
    return EncodedInstance(
        class_id=instance.category,
        area=mask.area,
        box_xywh=list(mask.box_xywh),
        confidence=round(instance.score, SCORE_DECIMALS),
        rle_counts=encode_rle(mask, image.height, image.width),
    )
