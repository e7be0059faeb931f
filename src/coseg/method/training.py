"""Fit a model in one process: the DAG's stages in the DAG's order, with no files."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from coseg.core.instances import Instances
from coseg.core.parallel import parallel_map
from coseg.core.scene import Scene
from coseg.core.structures import ClassIndex
from coseg.features.backbones.protocols import Networks
from coseg.method import class_matching
from coseg.method.detection import DetectorOptions, DetectorState, InstanceDetector
from coseg.method.detector_training import TrainingKeys, fit_localiser
from coseg.method.inference import ModelState, build_inference_settings, select_exemplars
from coseg.method.initialisation import RunHistory, compute_k_range
from coseg.method.segmentation import EstimateLookup, RegionSegmenter
from coseg.objects.inputs import DetectionInput, LazyImage
from coseg.objects.stage_results import Selection
from coseg.refinement.point_prompts import expand_points


@dataclass(frozen=True)
class TrainingSet:
    """The training images, by key."""

    scenes: Mapping[str, Scene]
    open_image: Callable[[str], LazyImage]
    class_names: Sequence[str]  # empty if there are no annotations
    ground_truth: Mapping[str, Instances[ClassIndex]]
    object_size: float | None  # None if no detector is to be fitted
    checks_completeness: bool = False  # whether labels that evidently leave objects out are taken as examples
    get_image_name: Callable[[str], str] = str  # for warnings


def fit_model(
    training_set: TrainingSet, k: int | str, segmenter: RegionSegmenter, networks: Networks, thread_count: int
) -> ModelState:
    """Return the fitted state, without its `weight_checksums`. `k` is a class count or "auto"."""
    method = segmenter.method
    scenes = {
        key: scene.replace_annotation_mask(expand_points(scene, scene.annotation))
        if scene.annotation and scene.annotation.points
        else scene
        for key, scene in sorted(training_set.scenes.items())
    }

    def get_scene(key: str) -> Scene:
        return dataclasses.replace(scenes[key], memo={})  # a copy, so that what it caches is freed with it

    k_range = compute_k_range(k, method["seeding"])
    state = segmenter.find_initial_state(
        get_scene, list(scenes), training_set.class_names, k_range, RunHistory()
    )
    model_entries, estimates = segmenter.fit(state, get_scene, thread_count)
    class_mapping, _ = class_matching.assign_class_ids(
        state.run_classes, (estimate.foregrounds for estimate in estimates.values())
    )
    exemplars = select_exemplars(state.sample_keys, lambda key: (get_scene(key), estimates[key]), segmenter)
    entries = {**model_entries, **dict(exemplars)}

    if training_set.object_size:
        options = DetectorOptions(use_auction=method["objects"]["auction"], seed=method["seed"])
        detector = InstanceDetector(networks, options, DetectorState(training_set.object_size))
        inputs = _DetectionInputs(training_set, lambda key: (get_scene(key), estimates[key]), thread_count)
        entries |= _fit_detector(detector, inputs, state.sample_keys, len(state.run_classes)).to_entries()
    return ModelState(
        build_inference_settings(method, networks.segmenter is not None), {}, class_mapping, entries
    )


@dataclass
class _DetectionInputs:
    """Keeps each image's index and memo from one stage to the next, but not its pixels."""

    training_set: TrainingSet
    get_scene_and_estimate: EstimateLookup
    thread_count: int
    partial_keys: Collection[str] = ()
    undecoded_images: dict[str, LazyImage] = field(default_factory=dict)

    def run_on_input[Result](self, function: Callable[[DetectionInput], Result], key: str) -> Result:
        image, (scene, estimate) = self.training_set.open_image(key), self.get_scene_and_estimate(key)
        cached = self.undecoded_images.setdefault(key, self.training_set.open_image(key))
        image.memo, image.cache = cached.memo, cached.cache
        ground_truth = self.training_set.ground_truth.get(key)
        is_exhaustive = bool(scene.annotation and scene.annotation.is_exhaustive)
        is_exhaustive &= ground_truth is not None and key not in self.partial_keys
        return function(DetectionInput(image, scene, estimate.mask, ground_truth, is_exhaustive))

    def map_inputs[Result](
        self, function: Callable[[DetectionInput], Result], keys: Sequence[str]
    ) -> dict[str, Result]:
        return dict(parallel_map(partial(self.run_on_input, function), keys, self.thread_count))


def _fit_detector(
    detector: InstanceDetector, inputs: _DetectionInputs, sample_keys: Sequence[str], class_count: int
) -> DetectorState:
    training_set = inputs.training_set
    annotated = [key for key in sample_keys if key in training_set.ground_truth]
    unannotated = [key for key in sample_keys if training_set.scenes[key].annotation is None]
    keys = TrainingKeys(annotated, unannotated, annotated if training_set.checks_completeness else ())
    detector, completeness = fit_localiser(detector, inputs.map_inputs, keys, class_count)
    inputs.partial_keys = completeness.partial_keys
    for warning in completeness.format_warnings(training_set.get_image_name):
        warnings.warn(warning, stacklevel=4)  # the caller of `coseg.fit`

    def select_proposals(key: str) -> Selection:
        selection = inputs.run_on_input(detector.select_proposals, key)
        del inputs.undecoded_images[key]
        return selection

    selections = (result for _, result in parallel_map(select_proposals, sample_keys, inputs.thread_count))
    return detector.fit_classifier(selections, class_count).state
