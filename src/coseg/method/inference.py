"""The state of a fitted model, and inference on an image that it was not fitted to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coseg.core import image_ops, settings
from coseg.core.classes import ClassMapping
from coseg.core.scene import MaskEstimate, Scene
from coseg.core.structures import BACKGROUND
from coseg.features.backbones.protocols import Networks
from coseg.groups.grouping import UNDIVIDED_GROUP
from coseg.method.detection import DetectorOptions, DetectorState, InstanceDetector
from coseg.method.initialisation import sample_stratified
from coseg.method.segmentation import EstimateLookup, ModelEntries, RegionSegmenter
from coseg.objects.inputs import DetectionInput, LazyImage
from coseg.objects.stage_results import Detections
from coseg.refinement import colour_models
from coseg.refinement.neighbours import NeighbourSearch

EXEMPLAR_PREFIX = "exemplar"
MAX_EXEMPLAR_COUNT = 24  # about 0.4 MB each
FEATURES_BY_TRANSFER = {"patches": ("token", "colours", "saliency"), "sift": ("sift",), "colour": ()}


@dataclass(frozen=True)
class ModelState:
    """The content of a saved model."""

    method: settings.Method
    weight_checksums: dict[str, str]  # the SHA-256 of each network's weights
    class_mapping: ClassMapping
    entries: ModelEntries  # the arrays of the foreground models, the exemplars and the DetectorState

    @property
    def has_fitted_detector(self) -> bool:
        return DetectorState.from_entries(self.entries).dense_head is not None


def build_inference_settings(method: settings.Method, has_segmenter: bool) -> settings.Method:
    """Adapt `method` to images that come one at a time, and so form no groups."""
    transfer = method["groups"]["within"]
    groups: settings.Groups = {
        "by": "none",
        "easy": None,
        "links": None,
        "within": transfer,
        "between": transfer,
        "drop_noise": False,
    }
    return method | {
        "detail": "fine" if has_segmenter else "fast",
        "groups": groups,
        "outlines": method["outlines"] | {"per_group": {}},
    }


def select_exemplars(
    keys: Sequence[str], get_state: EstimateLookup, segmenter: RegionSegmenter
) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Yield the entries of a few images, as neighbours for new ones: masks and features, but no pixels."""
    if not segmenter.uses_neighbours(segmenter.method["outlines"]["rounds"]):
        return
    annotated_first = sorted(keys, key=lambda key: get_state(key)[0].annotation is None)
    classes_by_key = {key: np.unique(get_state(key)[1].foregrounds.class_indices) for key in annotated_first}
    classes_by_key = {key: classes for key, classes in classes_by_key.items() if len(classes)}
    transfer = segmenter.method["groups"]["within"]
    for index, key in enumerate(sample_stratified(classes_by_key, MAX_EXEMPLAR_COUNT)):
        scene, estimate = get_state(key)
        arrays = {"mask": estimate.arrays["mask"], **estimate.foregrounds.to_arrays()}
        arrays |= {name: scene.features[name] for name in FEATURES_BY_TRANSFER[transfer]}
        if transfer == "colour":
            for class_index in {BACKGROUND, *image_ops.find_present_labels(estimate.mask).tolist()}:
                gmm = colour_models.fit_class_gmm(scene, estimate.mask, class_index)
                arrays[colour_models.GMM_FEATURE_KEY.format(class_index)] = gmm
        yield f"{EXEMPLAR_PREFIX}{index}", arrays


class Predictor:
    """Applies a model's `state` to one image at a time, and is not changed by it."""

    def __init__(self, state: ModelState, networks: Networks, plugins: Sequence[Mapping[str, str]]) -> None:
        self._segmenter = RegionSegmenter(state.method, plugins)
        if state.method["auction"]["rounds"]:
            self._segmenter.models.load(state.entries)
        self._exemplars = {
            name: (Scene(name, {}, arrays), MaskEstimate(arrays))
            for name, arrays in state.entries.items()
            if name.startswith(EXEMPLAR_PREFIX)
        }
        self._search = NeighbourSearch(
            dict.fromkeys(self._exemplars, UNDIVIDED_GROUP), lambda name: self._exemplars[name][1].foregrounds
        )
        options = DetectorOptions(use_auction=state.method["objects"]["auction"])
        self._detector = InstanceDetector(networks, options, DetectorState.from_entries(state.entries))

    def predict_image(self, image: LazyImage, scene: Scene) -> tuple[MaskEstimate, Detections | None]:
        """Return the semantic mask and, if the model detects instances, the detections."""
        estimate = self._segmenter.predict_mask(scene, self._search, self._exemplars.__getitem__)
        detector, detection_input = self._detector, DetectionInput(image, scene, estimate.mask)
        if detector.state.dense_head:
            return estimate, detector.detect_instances(detection_input)
        if detector.networks.segmenter:
            return estimate, detector.split_regions(detection_input, estimate)
        return estimate, None
