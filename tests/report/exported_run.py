"""A small run with fixed label maps, for the tests of the result files and of the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from coseg.core.instances import Segmentation
from coseg.core.structures import UNKNOWN, ImageRecord
from coseg.formats.images import load_image
from coseg.formats.results.aggregation import ExportSummary, aggregate_results
from coseg.formats.results.export import ExportTarget, ImageContext, export_image_results, save_shard_results
from coseg.objects.components import split_into_components


def make_ring_and_bars() -> np.ndarray:
    """Return a label map. Class 1 is a ring; class 2 is a bar in its hole, and a bar of the full height."""
    label_map = np.zeros((48, 64), np.uint8)
    label_map[6:40, 4:40] = 1
    label_map[14:32, 12:32] = 0
    label_map[20:26, 18:26] = 2
    label_map[:, 56:] = 2
    return label_map


class ExportInput(NamedTuple):
    """The arguments of `export_image_results` for one image."""

    image: ImageRecord
    pixels: np.ndarray
    segmentation: Segmentation
    context: ImageContext


@dataclass
class ExportedRun:
    directory: Path
    class_names: list[str] = field(default_factory=lambda: ["ring", "bar"])
    inputs: dict[str, ExportInput] = field(default_factory=dict)  # by stem
    skipped_images: list[ImageRecord] = field(default_factory=list)
    record_paths: list[Path] = field(default_factory=list)

    @property
    def image_directory(self) -> Path:
        return self.directory / "photos"

    @property
    def output_directory(self) -> Path:
        return self.directory / "out"

    @property
    def images(self) -> list[ImageRecord]:
        return [export_input.image for export_input in self.inputs.values()] + self.skipped_images

    def add_image(
        self,
        stem: str,
        label_map: np.ndarray | None = None,
        *,
        group: str = "",
        confidence: float = 0.9,
        is_noise: bool = False,
        neighbours: tuple[str, ...] = (),
        ground_truth: np.ndarray | None = None,
    ) -> None:
        """Add or replace an image whose prediction is `label_map`, except where `ground_truth` is known."""
        label_map = make_ring_and_bars() if label_map is None else label_map
        image = ImageRecord(f"{stem}.png", "", label_map.shape[1], label_map.shape[0], group, stem)
        path = self.image_directory / image.path
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.dstack([label_map * 90 + 10, label_map * 30 + 50, 200 - label_map])).save(path)
        if ground_truth is not None:
            label_map = np.where(ground_truth == UNKNOWN, label_map, ground_truth)
        segmentation = split_into_components(label_map, np.array([[1, 0.5]], np.float32), confidence)
        context = ImageContext(ground_truth is not None, is_noise, neighbours)
        self.inputs[stem] = ExportInput(image, load_image(path), segmentation, context)

    def add_skipped_image(self, stem: str, problem: str) -> None:
        self.skipped_images.append(ImageRecord(f"{stem}.png", "", 0, 0, "", stem, problem))

    def make_target(self, formats: Sequence[str] = ()) -> ExportTarget:
        class_names = dict(enumerate(self.class_names, 1))
        return ExportTarget(self.output_directory, self.image_directory, class_names, formats)

    def export_results(self, *formats: str, shard_count: int = 1) -> ExportSummary:
        target, inputs = self.make_target(formats), list(self.inputs.values())
        self.record_paths = [
            self.output_directory / f"work/export-{index}.npz" for index in range(shard_count)
        ]
        for index, record_path in enumerate(self.record_paths):
            results = [export_image_results(target, *arguments) for arguments in inputs[index::shard_count]]
            save_shard_results(record_path, results)
        return aggregate_results(target, self.images, self.record_paths)

    def list_files(self, subdirectory: str) -> list[str]:
        """Return the sorted relative paths of all files in `subdirectory` of the output directory."""
        directory = self.output_directory / subdirectory
        return sorted(
            path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
        )

    def read_label_map(self, stem: str) -> np.ndarray:
        with Image.open(self.output_directory / "masks" / f"{stem}.png") as image:
            return np.array(image)
