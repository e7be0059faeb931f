"""A fitted model in memory: `fit` or load one, and `predict` on single images. No process is started."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from threadpoolctl import ThreadpoolController

from coseg.config import Config, ensure_list, merge_settings, parse_min_area, parse_min_score, resolve_config
from coseg.core.instances import Instances
from coseg.core.parallel import count_usable_cores, parallel_map
from coseg.core.scene import Scene, convert_to_example, find_annotated_labels, resize_annotation
from coseg.core.settings import Detail, MinScore
from coseg.core.structures import POINT_INSTANCE_SIZE, Annotation, ClassIndex, ImageRecord
from coseg.errors import CosegError
from coseg.features.backbones.specs import list_feature_networks
from coseg.formats.arrays import ImageInput, hash_image_input, load_image_input, read_mask_arrays
from coseg.formats.discovery import assign_output_stems
from coseg.formats.images import read_upright_size
from coseg.formats.labels import read_run_labels
from coseg.formats.labels.parsing import wrap_file_errors
from coseg.io.files import StrPath, write_bytes
from coseg.method.extraction import (
    compute_superpixel_arrays,
    extract_scene_features,
    load_networks,
    make_working_image,
)
from coseg.method.inference import ModelState, Predictor
from coseg.method.initialisation import draw_sample
from coseg.method.instance_filter import filter_instances
from coseg.method.postprocessing import MethodOutput, postprocess_masks
from coseg.method.segmentation import RegionSegmenter
from coseg.method.training import TrainingSet, fit_model
from coseg.models.plugins import locate_plugins
from coseg.objects.inputs import LazyImage, SizeStatistics
from coseg.report.prediction import Prediction
from coseg.store.saved_model import DESCRIPTION_FILE, encode_model, read_model_description, read_model_state
from coseg.store.shards import generate_image_keys
from coseg.store.weights import build_network

MaskArrays = Mapping[int, np.ndarray] | Sequence[np.ndarray | None]
# As in the workflow's jobs, the libraries are limited to one thread: with more, sums would round differently.
_get_thread_controller = cache(ThreadpoolController)


class _SceneBuilder:
    """Holds the networks, and turns pixels into a Scene as the workflow's first stages do."""

    def __init__(self, config: Config, has_fitted_detector: bool) -> None:
        specs = {
            *list_feature_networks(config.features["kinds"]),
            *config.list_detection_networks(has_fitted_detector),
        }
        graphs = {spec.name: build_network(spec, config.weights) for spec in specs}
        self.weight_checksums = {name: str(graphs[name]["sha256"]) for name in sorted(graphs)}
        self.plugins = locate_plugins(config.auction["models"], str(Path.cwd()))
        self.networks, self.config = load_networks(graphs), config

    def build_scene(self, key: str, pixels: np.ndarray, annotation: Annotation | None = None) -> Scene:
        config = self.config
        image = make_working_image(pixels, config.working_side)
        return Scene(
            key,
            compute_superpixel_arrays(image, config.superpixels),
            extract_scene_features(image, config.features, self.networks),
            annotation and resize_annotation(annotation, config.working_side),
            config.seed,
        )


class Model:
    """A fitted model. Get one from `load_model` or `fit`."""

    def __init__(self, state: ModelState, scene_builder: _SceneBuilder) -> None:
        self._state, self._scene_builder = state, scene_builder
        self._predictor = Predictor(state, scene_builder.networks, scene_builder.plugins)
        self._has_fitted_detector = state.has_fitted_detector

    @property
    def names(self) -> dict[int, str]:
        """The class names by id."""
        return dict(self._state.class_mapping.names)

    def predict(self, image: ImageInput, *, min_score: MinScore = "auto", min_area: int = 0) -> Prediction:
        """Segment `image`, which is a path, a PIL image or an RGB array, exactly as `coseg apply` does.

        Objects that score below `min_score`, or have fewer than `min_area` pixels, are left out.
        """
        thresholds = parse_min_score(min_score), parse_min_area(min_area)
        pixels = load_image_input(image)
        with _get_thread_controller().limit(limits=1):
            scene = self._scene_builder.build_scene("", pixels)
            estimate, detections = self._predictor.predict_image(LazyImage.from_pixels(pixels), scene)
            output = MethodOutput(scene, estimate, detections, self._scene_builder.config.detects_instances)
            segmentation = postprocess_masks(pixels, output, self._state.class_mapping)
        segmentation = filter_instances(segmentation, *thresholds, self._has_fitted_detector)
        return Prediction(pixels, segmentation, self.names)

    def save(self, folder: StrPath) -> None:
        """Write the model into `folder`, which must be new, be empty or hold an earlier model."""
        directory = Path(folder)
        if any(directory.glob("[!.]*")) and not (directory / DESCRIPTION_FILE).is_file():
            raise CosegError(f"{directory} is not empty and holds no model; choose a new or empty folder")
        with wrap_file_errors(directory):
            for file_name, content in encode_model(self._state).items():
                write_bytes(directory / file_name, content)

    def __repr__(self) -> str:
        return f"<Model {self.names}>"


def load_model(folder: StrPath, *, weights: StrPath | None = None) -> Model:
    """Open `folder`, a run's `model` directory or its output directory. `weights` is as `--weights`."""
    description = read_model_description(Path(folder).expanduser())
    config = resolve_config({**description.method, "weights": weights})
    scene_builder = _SceneBuilder(config, description.has_fitted_detector)
    description.check_weights(scene_builder.weight_checksums)
    return Model(dataclasses.replace(read_model_state(description), method=config.method), scene_builder)


def fit(
    images: Sequence[ImageInput],
    *,
    k: int | Literal["auto"] | None = None,
    labels: StrPath | Sequence[StrPath] | MaskArrays | None = None,
    examples: StrPath | Sequence[StrPath] | MaskArrays | None = None,
    names: Sequence[str] | None = None,
    preset: str | None = None,
    detail: Detail | None = None,
    seed: int | None = None,
    cores: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Fit a model to `images`, which are paths, PIL images or RGB arrays, with no output directory.

    `labels` are label files, if the images are paths; or maps of class ids, by the images' indices or in a
    list with None for an unlabelled image. `names` are those of the ids 1, 2, ... in such maps.
    `examples` have the same form, but mark only some objects: all else in their images is unknown.
    """
    if isinstance(images, str | PathLike) or not len(images := list(images)):
        raise CosegError("`images` must be a list of one or more images; coseg.run takes a folder")
    arguments = {"k": k, "preset": preset, "detail": detail, "seed": seed}
    overrides = merge_settings(
        settings or {}, {name: value for name, value in arguments.items() if value is not None}
    )
    config = resolve_config(overrides, labelled=labels is not None or examples is not None)
    class_names, annotations = _read_labels(images, labels, examples, names, config)
    if class_names and config.k not in ("auto", len(class_names)):
        raise CosegError(f"the labels have {len(class_names)} classes, so k cannot be {config.k}")

    indices = dict(
        sorted(zip(generate_image_keys(map(hash_image_input, images)), range(len(images)), strict=True))
    )
    annotated_classes, statistics = {}, SizeStatistics()
    ground_truth: dict[str, Instances[ClassIndex]] = {}
    for key, index in indices.items():
        if annotation := annotations.get(index):
            annotated_classes[key] = find_annotated_labels(statistics.add_annotation(annotation))
            if annotation.instances is not None:
                rows = Instances.from_rows(annotation.mask.shape, annotation.instances)
                ground_truth[key] = cast(Instances[ClassIndex], rows)
    has_point_examples = any(annotation.has_point_examples for annotation in annotations.values())
    default_size = POINT_INSTANCE_SIZE if has_point_examples else None
    object_size = (statistics.compute_typical_size() or default_size) if config.detects_instances else None
    scene_builder = _SceneBuilder(config, has_fitted_detector=object_size is not None)
    image_shapes, threads = {}, cores or count_usable_cores()

    def build_scene(key: str) -> Scene:
        pixels, annotation = load_image_input(images[indices[key]]), annotations.get(indices[key])
        image_shapes[key] = shape = pixels.shape[:2]
        if annotation and annotation.mask.shape != shape:
            raise CosegError(f"the mask of image {indices[key]} is {annotation.mask.shape}, not {shape}")
        return scene_builder.build_scene(key, pixels, annotation)

    def open_image(key: str) -> LazyImage:
        return LazyImage(image_shapes[key], partial(load_image_input, images[indices[key]]))

    with _get_thread_controller().limit(limits=1):
        scenes = dict(
            parallel_map(
                build_scene, draw_sample(indices, annotated_classes, config.seeding["sample"]), threads
            )
        )
        checks_completeness = config.objects["partial_labels"] == "auto"
        training_set = TrainingSet(
            scenes,
            open_image,
            class_names,
            ground_truth,
            object_size,
            checks_completeness,
            lambda key: f"image {indices[key]}",
        )
        segmenter = RegionSegmenter(config.method, scene_builder.plugins)
        state = fit_model(training_set, config.k, segmenter, scene_builder.networks, threads)
    return Model(dataclasses.replace(state, weight_checksums=scene_builder.weight_checksums), scene_builder)


def _read_labels(
    images: Sequence[ImageInput], labels: Any, examples: Any, names: Sequence[str] | None, config: Config
) -> tuple[list[str], dict[int, Annotation]]:
    """Return the class names, and the annotations by the images' indices."""
    if labels is None and examples is None:
        return [], {}
    if _are_mask_arrays(labels) or _are_mask_arrays(examples):
        label_masks = _index_masks(labels, "labels", len(images))
        example_masks = _index_masks(examples, "examples", len(images))
        class_names, annotations = read_mask_arrays(example_masks | label_masks, names)
        for index in annotations.keys() - (() if config.has_partial_labels else label_masks.keys()):
            if (annotation := annotations.pop(index)).instances:
                annotations[index] = convert_to_example(annotation)
        return class_names, annotations
    files = [Path(image).absolute() for image in images if isinstance(image, str | PathLike)]
    if len(files) < len(images):
        raise CosegError(
            "label files name their photos, so the images must be paths; or give the labels as arrays"
        )
    image_directory = Path(os.path.commonpath([file.parent for file in files]))
    relative_paths, records = [file.relative_to(image_directory).as_posix() for file in files], []
    for file, path, stem in zip(files, relative_paths, assign_output_stems(relative_paths), strict=True):
        with wrap_file_errors(file):
            records.append(ImageRecord(path, "", *read_upright_size(file), "", stem))
    sources, example_sources = (
        [Path(source).absolute() for source in ensure_list(value)] for value in (labels, examples)
    )
    label_set, _ = read_run_labels(
        sources, image_directory, records, config.shapeless, example_sources, config.has_partial_labels
    )
    annotated_paths = set(label_set.paths)
    return label_set.classes, {
        index: label_set.make_annotation(path)
        for index, path in enumerate(relative_paths)
        if path in annotated_paths
    }


def _are_mask_arrays(value: Any) -> bool:
    return isinstance(value, Mapping | np.ndarray) or not all(
        isinstance(source, str | PathLike) for source in ensure_list(value)
    )


def _index_masks(value: Any, argument: str, image_count: int) -> dict[int, np.ndarray]:
    """Return the label maps in `value`, which is the `argument` of `fit`, by image index."""
    if ensure_list(value) and not _are_mask_arrays(value):
        raise CosegError(
            f"`labels` and `examples` must both be files or both be arrays; `{argument}` is files"
        )
    masks = dict(value) if isinstance(value, Mapping) else dict(enumerate(() if value is None else value))
    if invalid_keys := [key for key in masks if key not in range(image_count)]:
        raise CosegError(
            f"the keys of `{argument}` must be indices of `images`, from 0 to {image_count - 1}, "
            f"not {invalid_keys[0]!r}"
        )
    return {index: mask for index, mask in masks.items() if mask is not None}
