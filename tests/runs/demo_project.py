"""A project of downscaled demo images, small enough to rerun many times."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from runs.commands import BaseProject

from coseg import load

IMAGE_SIZE = (240, 180)
# The demo image behind each of three cats and three cups.
SOURCE_STEMS = {"cat1": "00", "cat2": "07", "cat3": "12", "cup1": "01", "cup2": "08", "cup3": "14"}
SMALL_SETTINGS = {
    "features": {"patches": 200},
    "superpixels": {"count": 120},
    "auction": {"rounds": 1},
    "outlines": {"rounds": 2},
}
SMALL_OPTIONS = [
    argument for key, value in SMALL_SETTINGS.items() for argument in ("--set", f"{key}={json.dumps(value)}")
]
RUN_ARGUMENTS = ("run", "photos", "-o", "out", *SMALL_OPTIONS)
MIN_AREA_FRACTION = 0.03  # `find_class_ids` ignores classes that cover no more of an image than this


def mask_iou(first_mask, second_mask):
    return (first_mask & second_mask).sum() / (first_mask | second_mask).sum()


@dataclass
class DemoProject(BaseProject):
    """A project whose images, and their ground truth in truth/, are copied from `demo_directory`."""

    demo_directory: Path

    def add_image(self, stem, source_stem, mirrored=False):
        """Add the demo image `source_stem` and its ground truth under the name `stem`."""
        for subdirectory, suffix, resampling in (
            ("photos", "jpg", Image.LANCZOS),
            ("truth", "png", Image.NEAREST),
        ):
            source_path = self.demo_directory / f"{subdirectory}/{source_stem}.{suffix}"
            target_path = self.directory / f"{subdirectory}/{stem}.{suffix}"
            image = Image.open(source_path).resize(IMAGE_SIZE, resampling)
            target_path.parent.mkdir(parents=True, exist_ok=True)
            (image.transpose(Image.FLIP_LEFT_RIGHT) if mirrored else image).save(target_path)

    def read_truth(self, stem):
        """Return the label map of image `stem`: 1 is the cat, 2 the cup and 3 the motorcycle."""
        return np.array(Image.open(self.directory / f"truth/{stem}.png"))

    def run_pipeline(self, *arguments, **options):
        """Run coseg with `RUN_ARGUMENTS` and `arguments`, and return its standard output."""
        return self.call_command(*RUN_ARGUMENTS, *arguments, **options)

    def load_masks(self, output_name="out"):
        """Return the label maps in the subdirectory `output_name`, by image stem."""
        masks = load(self.directory / output_name).masks
        return {path.removesuffix(".jpg"): mask for path, mask in masks.items()}

    def load_class_names(self, output_name="out"):
        return load(self.directory / output_name).names

    def find_class_ids(self, output_name="out", excluded=()):
        """Return the class ids in the masks of each category, skipping the stems in `excluded`.

        An image's category is its stem without the digits. An image without a class contributes the id 0.
        """
        ids_by_category = {}
        for stem, mask in self.load_masks(output_name).items():
            if stem not in excluded:
                class_ids = np.flatnonzero(np.bincount(mask.ravel())[1:] > MIN_AREA_FRACTION * mask.size) + 1
                ids_by_category.setdefault(stem.rstrip("0123456789"), set()).update(class_ids.tolist() or [0])
        return ids_by_category

    def edit_export(self, stem, modify_shapes):
        """Rewrite the LabelMe export of image `stem` after `modify_shapes` has mutated its shape list."""
        file = self.output_directory / f"labelme/{stem}.json"
        document = json.loads(file.read_bytes())
        modify_shapes(document["shapes"])
        file.write_text(json.dumps(document, indent=2))

    def make_point_shape(self, stem, label):
        """Return a LabelMe point named `label` at the centroid of the true foreground of image `stem`."""
        rows, columns = np.nonzero(self.read_truth(stem))
        return {"label": label, "shape_type": "point", "points": [[columns.mean(), rows.mean()]]}


def shift_first_vertex(shapes):
    shapes[0]["points"][0][0] += 1


def make_relabel_edit(label):
    """Return a function for `edit_export` that gives every shape the name `label`."""
    return lambda shapes: [shape.update(label=label) for shape in shapes]
