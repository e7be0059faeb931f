"""The published files of a run whose instances are given, and readers of a data set."""

import json
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import cv2
import numpy as np
import yaml
from PIL import Image

import coseg
from coseg.core.classes import ClassEdits, ClassMapping
from coseg.core.instances import Instances, Segmentation
from coseg.core.masks import split_by_class
from coseg.core.structures import ImageRecord
from coseg.dataset_export import export_dataset
from coseg.formats.discovery import assign_output_stems
from coseg.formats.images import load_image
from coseg.formats.results.aggregation import aggregate_results
from coseg.formats.results.export import ExportTarget, ImageContext, export_image_results, save_shard_results
from coseg.io import paths
from coseg.io.files import hash_file, hash_json, save_json
from coseg.store.corrections import save_class_edits
from coseg.store.manifest import save_manifest

CLASSES = {1: "ring", 3: 'nuts & <bolts> "é"'}
IMAGE_FORMATS = ("yolo", "coco", "cvat", "label-studio")


def make_mask() -> np.ndarray:
    """Class 1 is one instance with a hole, and class 3 one instance in two components."""
    mask = np.zeros((60, 80), np.uint8)
    mask[6:50, 4:44] = 1
    mask[18:38, 14:34] = 0
    mask[:20, 60:] = mask[40:, 56:76] = 3
    return mask


def make_image(seed: int, shape: tuple[int, int] = (60, 80)) -> Image.Image:
    noise = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(cv2.resize(noise, shape[::-1], interpolation=cv2.INTER_CUBIC))


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return ((first == second) & (first > 0)).sum() / ((first > 0) | (second > 0)).sum()


def read_files(directory: Path) -> dict[str, bytes]:
    """Return the content of each file that is not hidden, by relative path."""
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return {name: (directory / name).read_bytes() for name in names if "/." not in f"/{name}"}


def read_dataset(directory: Path) -> dict[str, list[str]]:
    """Return the class names of each image's instances, by its path under `images/`, in any format."""
    images: list[tuple[str, list[str]]] = []
    if (directory / "data.yaml").exists():
        names = yaml.safe_load((directory / "data.yaml").read_bytes())["names"]
        labels = read_files(directory / "labels")
        for name in read_files(directory / "images"):
            lines = labels.pop(str(Path(name).with_suffix(".txt"))).splitlines()
            images.append((name, [names[int(line.split()[0])] for line in lines]))
        assert not labels
    for path in directory.glob("annotations/instances_*.json"):
        document = json.loads(path.read_bytes())
        names = {row["id"]: row["name"] for row in document["categories"]}
        for image in document["images"]:
            rows = [row for row in document["annotations"] if row["image_id"] == image["id"]]
            name = f"{path.stem.removeprefix('instances_')}/{image['file_name']}"
            images.append((name, [names[row["category_id"]] for row in rows]))
    if (directory / "annotations.xml").exists():
        for image in ElementTree.parse(directory / "annotations.xml").iterfind("image"):
            groups = {shape.get("group_id", index): shape.get("label") for index, shape in enumerate(image)}
            images.append((image.get("name"), list(groups.values())))
    if (directory / "tasks.json").exists():
        for task in json.loads((directory / "tasks.json").read_bytes()):
            regions = [row for row in task["predictions"][0]["result"] if "parentID" not in row]
            name = unquote(task["data"]["image"].partition("images/")[2])
            images.append((name, [row["value"]["polygonlabels"][0] for row in regions]))
    assert sorted(name for name, _ in images) == sorted(read_files(directory / "images"))
    return dict(images)


def read_names(directory: Path) -> list[str]:
    """Return the sorted file names of a data set's images, having checked that each is annotated once."""
    return sorted(Path(name).name for name in read_dataset(directory))


def export_results(results, directory, dataset_format, val=None):
    options = {"val": val, "only_accepted": False, "cores": 2, "progress": False}
    return export_dataset(results, directory, dataset_format, **options)


class FinishedRun:
    def __init__(self, parent: Path, prefix: str = "", seed: int = 0) -> None:
        self.image_directory = parent / f"{prefix}photos"
        self.output_directory = parent / f"{prefix}out"
        self.dataset_directory = parent / "set"
        self.seed = seed
        self.classes = dict(CLASSES)
        self.fingerprints: dict[int, str] = {}
        self.class_edits = ClassEdits()
        self.model_directory: Path | None = None  # set for an `apply` directory
        self.masks: dict[str, np.ndarray] = {}
        self.labelled: set[str] = set()
        self.drafts: list[str] = []
        self.scores: dict[int, float] = {}  # by class id; 0.75 for the others
        self.extra_provenance: dict[str, object] = {}
        self.images: list[ImageRecord] = []

    def add_image(
        self, path: str, mask: np.ndarray | None = None, image: Image.Image | None = None, **options
    ):
        self.masks[path] = make_mask() if mask is None else mask
        (self.image_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (image or make_image(self.seed + len(self.masks))).save(self.image_directory / path, **options)

    def rename_image(self, old: str, new: str) -> None:
        (self.image_directory / old).rename(self.image_directory / new)
        self.masks[new] = self.masks.pop(old)

    def remove_class(self, class_id: int, target_id: int = 0) -> None:
        """Merge `class_id` into `target_id`, or drop it if that is 0."""
        del self.classes[class_id]
        if target_id:
            self.class_edits.merged[class_id] = target_id
        else:
            self.class_edits.dropped.append(class_id)
        lookup_table = np.array(self.class_edits.build_lookup_table(), np.uint8)
        self.masks = {path: lookup_table[mask] for path, mask in self.masks.items()}

    def publish_results(self) -> coseg.Result:
        output, root = self.output_directory, self.image_directory
        target, exported, self.images = ExportTarget(output, root, self.classes, []), [], []
        for (path, mask), stem in zip(self.masks.items(), assign_output_stems(list(self.masks)), strict=True):
            image = ImageRecord(path, hash_file(root / path), *mask.shape[::-1], ".", stem)
            class_masks = dict(split_by_class(mask))
            scores = [self.scores.get(class_id, 0.75) for class_id in class_masks]
            instances = Instances(
                mask.shape, class_masks.values(), categories=list(class_masks), scores=scores
            )
            segmentation = Segmentation(mask, instances, 0.75)
            context = ImageContext(path in self.labelled)
            exported.append(
                export_image_results(target, image, load_image(root / path), segmentation, context)
            )
            self.images.append(image)
        inputs = [ImageRecord("broken.jpg", "", 0, 0, ".", "broken", "truncated"), *self.images]
        save_shard_results(output / "work/record.npz", exported)
        aggregate_results(target, inputs, [output / "work/record.npz"])
        save_manifest(output / paths.PUBLISHED_MANIFEST, inputs)
        save_class_edits(output, self.class_edits)
        provenance = {
            "config": {"photos": str(root), "model": self.model_directory and str(self.model_directory)},
            "corrections": {"classes": self.class_edits.to_json(), "photos": []},
            "names": self.classes,
            "fingerprints": self.fingerprints,
            **self.extra_provenance,
        }
        save_json(
            output / paths.PROVENANCE, provenance | {"labelled": sorted(self.labelled), "drafts": self.drafts}
        )
        return coseg.load(output)

    def write_model(self, arrays: bytes) -> None:
        """Write a model directory whose description is valid, with `arrays` as its array file."""
        directory = self.output_directory / paths.MODEL
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "arrays.npz").write_bytes(arrays)
        content = {
            "method": {},
            "weights_sha256": {},
            "classes": ClassMapping(list(self.classes), self.classes, {}).to_json(),
            "learned_objects": False,
            "arrays_sha256": hash_file(directory / "arrays.npz"),
        }
        header = {"format": 1, "coseg": "0.2.0", "sha256": hash_json(content)}
        (directory / "model.json").write_text(json.dumps(header | content))

    def export_dataset(self, dataset_format: str = "yolo", **options):
        return self.publish_results().dataset(self.dataset_directory, dataset_format, **options)


def make_run(parent: Path, prefix: str, seed: int, names) -> FinishedRun:
    run = FinishedRun(parent, prefix, seed)
    for name in names:
        run.add_image(f"{name}.jpg")
    return run
