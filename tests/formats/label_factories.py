"""Test data for the label readers: a cat and a dog on a 200 × 100 image, and factories for label files."""

import base64
import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from coseg.core.structures import Annotation, ImageRecord
from coseg.formats.discovery import assign_output_stems
from coseg.formats.labels import LabelSet, read_labels, read_run_labels
from coseg.formats.labels.rle import decode_coco_counts

CAT_POLYGON = [[20, 10], [120, 10], [120, 60], [20, 60]]
DOG_POLYGON = [[100, 50], [180, 50], [180, 90], [100, 90]]
LABEL_MAP = np.zeros((100, 200), np.uint8)
LABEL_MAP[10:60, 20:120] = 1
LABEL_MAP[50:90, 100:180] = 2
PALETTE = np.array([[0, 0, 0], [0, 0, 200], [200, 0, 0]], np.uint8)
NOISE_IMAGE = np.random.default_rng(0).integers(0, 256, (100, 200, 3), np.uint8)
CSV_HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
IMAGE_PATHS = ("a.jpg", "b.jpg")


@dataclass(frozen=True)
class LabelWorkspace:
    """Writes label files under `directory`, and reads them for 200 × 100 images that need not exist.

    `files` maps relative paths to text, bytes, JSON values or images. They are added to `source`, which is
    a directory or, if it ends in .zip, an archive.
    """

    directory: Path

    def read_labels(
        self,
        files,
        image_paths=IMAGE_PATHS,
        source="labels",
        subpath="",
        image_directory="photos",
        skipped_paths=(),
        allow_unmatched=False,
    ) -> LabelSet:
        """Write `files`, and call `read_labels` on `subpath` of `source`."""
        self._write_files(files, source)
        images = make_image_records(image_paths, skipped_paths)
        label_path = self.directory / source / subpath
        return read_labels(label_path, self.directory / image_directory, images, allow_unmatched)

    def read_run_labels(
        self,
        files,
        image_paths=IMAGE_PATHS,
        source="labels",
        subpaths=("",),
        shapeless="auto",
        example_subpaths=(),
        are_partial=False,
    ) -> tuple[LabelSet, int]:
        """Write `files`, and call `read_run_labels` on `subpaths` and `example_subpaths` of `source`."""
        self._write_files(files, source)
        sources = [self.directory / source / subpath for subpath in subpaths]
        examples = [self.directory / source / subpath for subpath in example_subpaths]
        images = make_image_records(image_paths)
        return read_run_labels(sources, self.directory / "photos", images, shapeless, examples, are_partial)

    def _write_files(self, files, source):
        for name, content in files.items():
            if source.endswith(".zip"):
                with zipfile.ZipFile(self.directory / source, "a", zipfile.ZIP_DEFLATED) as archive:
                    archive.writestr(name, serialise_content(name, content))
            else:
                file = self.directory / source / name
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(serialise_content(name, content))


def make_image_records(paths, skipped_paths=()):
    return [
        ImageRecord(path, "", 200, 100, "", stem, "corrupt" if path in skipped_paths else "")
        for path, stem in zip(paths, assign_output_stems(paths), strict=True)
    ]


def serialise_content(filename, content):
    """Return `content` as bytes. An image is encoded in the format of the suffix of `filename`."""
    if isinstance(content, np.ndarray | Image.Image):
        image = Image.fromarray(content) if isinstance(content, np.ndarray) else content
        buffer = io.BytesIO()
        image.save(buffer, Image.registered_extensions()[Path(filename).suffix.lower()])
        return buffer.getvalue()
    content = json.dumps(content) if isinstance(content, dict | list) else content
    return content.encode() if isinstance(content, str) else content


def get_annotation(labels: LabelSet, path: str = "a.jpg") -> Annotation:
    return labels.make_annotation(path)


def get_label_map(labels: LabelSet, path: str = "a.jpg") -> np.ndarray:
    return get_annotation(labels, path).mask


def get_boxes(labels: LabelSet, path: str = "a.jpg") -> np.ndarray:
    """Return the (n, 5) class indices and xyxy coordinates of the boxes on the image `path`."""
    return get_annotation(labels, path).boxes


def list_instances(labels: LabelSet, path: str = "a.jpg"):
    """List (class name, xyxy box, mask area or None) for the image `path`, or return None if unknown."""
    instances = get_annotation(labels, path).instances
    if instances is None:
        return None
    return [
        (
            labels.classes[instance.category - 1],
            instance.box_xyxy,
            None if instance.mask is None else int(instance.mask.sum()),
        )
        for instance in instances
    ]


def make_shape(label, points, shape_type="polygon", **fields):
    """Return a LabelMe shape."""
    return {"label": label, "points": points, "shape_type": shape_type, **fields}


def make_labelme(*shapes, image_path="a.jpg", **fields):
    return {"imagePath": image_path, "shapes": list(shapes), **fields}


def make_coco(annotations, categories=((1, "cat"), (2, "dog")), **image_fields):
    """Return a COCO document of a.jpg and b.jpg. `annotations` are (category id, fields), on a.jpg."""
    return {
        "images": [{"id": 0, "file_name": "a.jpg", **image_fields}, {"id": 1, "file_name": "b.jpg"}],
        "categories": [{"id": category_id, "name": name} for category_id, name in categories],
        "annotations": [
            {"image_id": 0, "category_id": category_id, **fields} for category_id, fields in annotations
        ],
    }


def make_coco_polygon(points):
    return {"segmentation": [np.ravel(points).tolist()], "bbox": [0, 0, 1, 1]}


def make_coco_rle(mask, compressed):
    counts = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"]
    counts = counts.decode() if compressed else decode_coco_counts(counts).tolist()
    return {"segmentation": {"size": mask.shape, "counts": counts}, "iscrowd": 1}


def encode_base64_png(pixels):
    return base64.b64encode(serialise_content("mask.png", pixels)).decode()


def make_palette_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette.tobytes())
    return image


def make_yolo_row(yolo_id, points):
    return f"{yolo_id} " + " ".join(f"{x / 200:.6f} {y / 100:.6f}" for x, y in points) + "\r\n"


def make_voc_object(class_name, points):
    vertices = (f"<x{n}>{x + 1}</x{n}><y{n}>{y + 1}</y{n}>" for n, (x, y) in enumerate(points, 1))
    return f"<object><name>{class_name}</name><polygon>{''.join(vertices)}</polygon></object>"
