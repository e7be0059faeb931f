"""Checksums of the labels and LabelMe edits that earlier scans read, to tell new ones from old ones."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from coseg.core import image_ops
from coseg.core.structures import UNKNOWN, Arrays
from coseg.io import files, paths

IGNORED = ""  # stands for a class name in the checksums, for the pixels of no known class
# Separates the sources and images of examples from those of labels. No path holds this character.
EXAMPLE_PREFIX = "\0"

ClassChecksums = dict[str, str]  # of one image's labels, by the name of each class that it shows


@dataclass
class AnnotationHistory:
    sources: list[str] | None = None  # the last scan's, absolute and relative, if they are known
    class_names: list[str] = field(default_factory=list)  # of the last scan that had labels
    # By image key and also by image path, so that an image can be either renamed or saved again.
    labels: dict[str, ClassChecksums] = field(default_factory=dict)
    exports: dict[str, str] = field(default_factory=dict)  # the checksum of each imported file's shapes

    def get_labels(self, key: str, image_path: str, is_example: bool) -> ClassChecksums | None:
        """An image without earlier examples is compared with its labels, which may be the same points."""
        names = [EXAMPLE_PREFIX + key, EXAMPLE_PREFIX + image_path] * is_example + [key, image_path]
        return next((self.labels[name] for name in names if name in self.labels), None)

    def record_labels(
        self, key: str, image_path: str, checksums: ClassChecksums, is_example: bool = False
    ) -> None:
        """Examples do not replace the image's labels, which would then count as new if given again."""
        prefix = EXAMPLE_PREFIX * is_example
        self.labels[prefix + key] = self.labels[prefix + image_path] = checksums

    def rename_classes(self, new_names: Mapping[str, str]) -> None:
        self.labels = {
            image: {new_names.get(name, name): checksum for name, checksum in checksums.items()}
            for image, checksums in self.labels.items()
        }


def load_history(output_directory: Path) -> AnnotationHistory | None:
    if not (content := files.load_optional_json(output_directory / paths.ANNOTATION_HISTORY)):
        return None
    return AnnotationHistory(content["sources"], content["classes"], content["labels"], content["exports"])


def save_history(output_directory: Path, history: AnnotationHistory) -> None:
    content = {
        "sources": history.sources,
        "classes": history.class_names,
        "labels": history.labels,
        "exports": history.exports,
    }
    files.save_json(output_directory / paths.ANNOTATION_HISTORY, content, durable=True)


def hash_annotation(entry: Arrays, class_names: Sequence[str]) -> ClassChecksums:
    """Hash each class of a `pack_annotation` entry, independently of its name, index and drawing order."""
    mask = image_ops.decode_image(np.asarray(entry["full_mask"]))
    instances = np.asarray(entry.get("drawn", ())).reshape(-1, 6)  # class index, has a mask, box_xyxy

    def hash_class(class_index: int) -> str:
        rows = sorted(instances[instances[:, 0] == class_index, 1:].tolist())
        pixels = np.packbits(mask == class_index).tobytes()
        return hashlib.sha256(repr((mask.shape, rows)).encode() + pixels).hexdigest()[:16]

    class_indices = (index for index in np.asarray(entry["classes"]).tolist() if index)
    return {IGNORED: hash_class(UNKNOWN)} | {
        class_names[index - 1]: hash_class(index) for index in class_indices
    }


def hash_label_files(label_files: Iterable[Path], image_directory: Path, image_paths: Iterable[str]) -> str:
    """Hash the names and contents of `label_files`, without the input images that lie among them."""
    images = {image_directory / path for path in image_paths}
    return files.hash_json([(file.name, files.hash_file(file)) for file in label_files if file not in images])
