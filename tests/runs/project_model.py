"""Model-based testing: run commands on tiny images and compare the results with the expected state.

A statement is an image's annotation from any source: a label file, a LabelMe edit or a review.
"""

import json
import random
import shutil
from dataclasses import dataclass

import numpy as np
from PIL import Image
from runs.commands import COSEG_COMMAND, BaseProject, read_files, run_until_logged

from coseg import load, run

IMAGE_HEIGHT = 48
IMAGE_WIDTH = 112
SQUARE_SIZE = 28
COLOURS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 70, 230)}
TINY_SETTINGS = {
    "detail": "fast",
    "export": ["labelme"],
    "features": {"patches": 64},
    "superpixels": {"count": 30},
    "auction": {"rounds": 1},
    "outlines": {"rounds": 1},
}


@dataclass
class ExpectedClass:
    name: str
    class_id: int | None = None  # None until the class is published
    merged_into: str | None = None
    is_dropped: bool = False


@dataclass
class ExpectedImage:
    stem: str
    colours: list  # of its three squares, from the left
    exported_stem: str | None = None
    label_colours: tuple = ()
    statement: dict | None = None  # the newest statement: a bool mask by colour
    review_file: bytes | None = None  # the newest statement as it is stored, if a review made it
    edit_count: int = 0


class Project(BaseProject):
    """Each `play_*` method simulates one user action. `check_results` runs after each command."""

    def __init__(self, directory, seed):
        super().__init__(directory)
        self.random = random.Random(seed)
        self.classes = {colour: ExpectedClass(colour) for colour in COLOURS}
        self.images, self.superseded_files, self.seed, self.name_count = [], [], 0, 0
        for name in ("photos", "labels"):
            (directory / name).mkdir(parents=True)
        for _ in range(4):
            self.play_add_image()
        self.write_labels(self.images[0], ["red", "green"])
        run(directory / "photos", self.output_directory, labels=directory / "labels", settings=TINY_SETTINGS)
        self.check_results()

    def make_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def resolve_class(self, colour):
        """Return the class under which `colour` is published, or None if it was dropped."""
        expected = self.classes[colour]
        if expected.merged_into:
            return self.resolve_class(expected.merged_into)
        return None if expected.is_dropped else expected

    def list_editable_colours(self):
        """Return the colours whose class has an id and is certain to be in the next results."""
        labelled = {colour for image in self.images for colour in image.label_colours}
        return [
            colour
            for colour, expected in self.classes.items()
            if colour in labelled and expected.class_id and self.resolve_class(colour) is expected
        ]

    def make_polygons(self, image, names):
        """Return LabelMe shapes, named by colour in `names`, and their masks. Each call's shapes differ."""
        shapes, masks = [], {}
        image.edit_count += 1
        for colour, name in names.items():
            left, top = 6 + 36 * image.colours.index(colour), 10
            right = left + SQUARE_SIZE - image.edit_count % 8
            bottom = top + SQUARE_SIZE - image.edit_count // 8 % 8
            points = [[left, top], [right, top], [right, bottom], [left, bottom]]
            shapes.append({"label": name, "shape_type": "polygon", "points": points})
            masks[colour] = np.zeros((IMAGE_HEIGHT, IMAGE_WIDTH), bool)
            masks[colour][top:bottom, left:right] = True
        return shapes, masks

    def sample_colours(self, colours):
        return self.random.sample(colours, self.random.randint(min(1, len(colours)), len(colours)))

    def record_statement(self, image, masks):
        self.superseded_files += filter(None, [image.review_file])
        image.statement, image.review_file = masks, None

    def write_labels(self, image, colours):
        shapes, masks = self.make_polygons(image, {colour: colour for colour in colours})
        (self.directory / f"labels/{image.stem}.json").write_text(json.dumps({"shapes": shapes}))
        image.label_colours = tuple(colours)
        self.record_statement(image, masks)

    def check_results(self):
        result = load(self.output_directory)
        for colour, class_id in result.provenance["label_ids"].items():
            if (expected := self.resolve_class(colour)) and expected.class_id is None:
                assert class_id not in [other.class_id for other in self.classes.values()]
                expected.class_id = class_id
        expected_names = {
            expected.class_id: expected.name for expected in filter(None, map(self.resolve_class, COLOURS))
        }
        assert result.names.items() <= expected_names.items()
        assert sorted(result.masks) == sorted(f"{image.stem}.png" for image in self.images)
        assert sorted(read_files(self.output_directory / "masks")) == sorted(result.masks)
        for image in self.images:
            image.exported_stem = image.stem
            if image.statement is not None:
                expected_mask = np.zeros((IMAGE_HEIGHT, IMAGE_WIDTH), np.uint8)
                for colour, mask in image.statement.items():
                    expected_mask[mask] = getattr(self.resolve_class(colour), "class_id", 0)
                assert np.array_equal(result.masks[f"{image.stem}.png"], expected_mask), image.stem
        assert set(self.superseded_files) <= set(read_files(self.output_directory / "corrections").values())
        assert not (self.output_directory / "edited").exists()
        config = result.provenance["config"]
        assert (config["seed"], config["features"]["patches"]) == (self.seed, 64)
        self.have_images_changed = False

    def run_command(self, *arguments):
        """Run coseg with `arguments`. With probability 0.35, kill it after a few jobs and repeat it."""
        if self.random.random() > 0.35 or not self.interrupt_command(*arguments):
            self.call_command(*arguments)
        self.check_results()

    def interrupt_command(self, *arguments):
        """Kill coseg after a random number of jobs. Return whether it finished first."""
        job_count = self.random.choice([0, 1, 1, 2, 3, 4, 7])
        pattern = rf"(?s)(Finished jobid.*?){{{job_count}}}local(rule|checkpoint) "
        return run_until_logged(
            [*COSEG_COMMAND, *arguments],
            self.output_directory / "logs/snakemake.log",
            pattern,
            cwd=self.directory,
        )

    def play_run(self):
        self.run_command("run", "photos", "-o", "out")

    def play_change_setting(self):
        self.seed += 1
        self.run_command("run", "photos", "-o", "out", "--seed", str(self.seed))

    def play_interrupt_run(self):
        self.interrupt_command("run", "photos", "-o", "out")

    def play_export_dataset(self):
        if self.have_images_changed:
            self.play_run()
        dataset = load(self.output_directory).dataset(self.directory / "set", "coco")
        self.check_results()
        assert dataset.objects == len(load(self.output_directory).objects)

    def play_label(self):
        names = {expected.name for expected in map(self.resolve_class, COLOURS) if expected}
        # The label name of a dropped class is ambiguous while another class has that name.
        colours = self.sample_colours(
            [colour for colour in COLOURS if self.resolve_class(colour) or colour not in names]
        )
        self.write_labels(self.random.choice(self.images), colours)
        for colour in colours:
            if not self.resolve_class(colour):
                self.classes[colour].is_dropped, self.classes[colour].merged_into = False, None

    def play_edit_export(self):
        image = self.random.choice([image for image in self.images if image.exported_stem])
        file = self.output_directory / f"labelme/{image.exported_stem}.json"
        if not file.exists():  # an interrupted run has removed it along with the image's old name
            return
        document = json.loads(file.read_bytes())
        exported = dict(enumerate(document["coseg"]["classes"], 1))
        names = {
            colour: exported.get(self.classes[colour].class_id) for colour in self.list_editable_colours()
        }
        colours = self.sample_colours(
            [colour for colour, name in names.items() if name and "unused" not in name]
        )
        document["shapes"], masks = self.make_polygons(image, {colour: names[colour] for colour in colours})
        file.write_text(json.dumps(document))
        self.record_statement(image, masks)

    def play_review(self):
        image, masks = self.random.choice(self.images), {}
        review, path = load(self.output_directory).review(), f"{image.stem}.png"
        review.clear(path)
        for colour in self.sample_colours(self.list_editable_colours()):
            centre = 20 + 36 * image.colours.index(colour), 24
            radius = self.random.randint(6, 13)
            masks[colour] = review.paint(path, [centre], radius, name=self.classes[colour].class_id).mask
        if self.random.random() < 0.7:
            review.accept(path)
        stored = (self.output_directory / "corrections/photos").glob("*.json")
        image.statement = masks
        image.review_file = max(stored, key=lambda file: file.stat().st_mtime).read_bytes()
        if is_finished := self.random.random() < 0.5:
            review.save()
        review.close()
        if is_finished:
            self.check_results()

    def play_edit_classes(self):
        colours = self.list_editable_colours()
        if len(colours) < 2:
            return
        first_colour, second_colour = self.random.sample(colours, 2)
        first, second = self.classes[first_colour], self.classes[second_colour]
        match self.random.choice(["rename", "swap", "swap", "merge", "drop", "drop"]):
            case "rename":
                options = ["--rename", f"{first.name}={(name := self.make_name('class'))}"]
                first.name = name
            case "swap":
                options = [
                    "--rename",
                    f"{first.name}={second.name}",
                    "--rename",
                    f"{second.name}={first.name}",
                ]
                first.name, second.name = second.name, first.name
            case "merge":
                options, second.merged_into = ["--merge", f"{first.class_id},{second.name}"], first_colour
            case _:
                options, first.is_dropped = ["--drop", first.name], True
        self.run_command("classes", "out", *options)

    def play_add_image(self):
        image = ExpectedImage(self.make_name("image"), self.random.sample(list(COLOURS), 3))
        pixels = np.random.default_rng(self.random.getrandbits(32)).integers(
            100, 140, (IMAGE_HEIGHT, IMAGE_WIDTH, 3), np.uint8
        )
        for index, colour in enumerate(image.colours):
            pixels[10 : 10 + SQUARE_SIZE, 6 + 36 * index :][:, :SQUARE_SIZE] = COLOURS[colour]
        Image.fromarray(pixels).save(self.directory / f"photos/{image.stem}.png")
        self.images.append(image)
        self.have_images_changed = True

    def play_rename_image(self):
        image, stem = self.random.choice(self.images), self.make_name("image")
        for file in self.directory.glob(f"[pl]*/{image.stem}.*"):
            file.rename(file.with_stem(stem))
        image.stem, self.have_images_changed = stem, True

    def play_change_metadata(self):
        image = self.random.choice(self.images)
        with (self.directory / f"photos/{image.stem}.png").open("ab") as file:
            file.write(b"metadata")
        image.review_file, self.have_images_changed = None, True  # the stored file gets the new checksum

    def play_delete_work(self):
        shutil.rmtree(self.output_directory / "work", ignore_errors=True)

    def play_move_project(self):
        self.directory = self.directory.rename(self.directory.with_name(self.make_name("project")))

    def play_copy_project(self):
        self.play_run()  # a copy has new ctimes, so it cannot show the order of unpublished statements
        original = self.directory
        self.directory = shutil.copytree(original, original.with_name(self.make_name("project")))
        for file in (original / "labels").iterdir():
            file.write_text("no longer valid")
