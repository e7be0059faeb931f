from dataclasses import replace

import numpy as np
import pytest
from method.patch_scenes import DIRECTIONS, make_label_grid, make_patch_scene, upsample_grid

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import crop_mask
from coseg.core.scene import MaskEstimate
from coseg.features.backbones.protocols import BackboneOutput, Networks
from coseg.method.detection import DetectorState, InstanceDetector
from coseg.method.detector_training import TrainingKeys, fit_localiser
from coseg.method.instance_filter import DETECTOR_MIN_SCORE
from coseg.objects.inputs import DetectionInput, LazyImage


class RednessBackbone:
    """A `Backbone` of another stride than DINOv2's, whose tokens only tell red from the rest."""

    embedding_width, patch_stride = DIRECTIONS.shape[1], 4

    def embed_patches(self, image, patch_count):
        rows, columns = image.shape[0] // self.patch_stride, image.shape[1] // self.patch_stride
        tokens = DIRECTIONS[(image_ops.resize_array(image, (rows, columns))[..., 0] > 170).astype(int)]
        return BackboneOutput(
            tokens, tokens.mean((0, 1)), np.ones((rows, columns, 1)), np.ones((rows, columns))
        )


def test_split_regions_keeps_object_thinner_than_patch():
    scene = make_patch_scene(make_label_grid(), 0)
    cross = np.zeros(scene.image.shape[:2], np.uint8)
    cross[10:90, 63:65] = cross[31:33, 20:110] = 1
    scene.image[cross > 0] = 250
    estimate = MaskEstimate.from_mask(
        cross, np.zeros((2, 12, 16), np.float32), 0.0, scene.describe_foregrounds(cross, "token")
    )
    detection_input = DetectionInput(LazyImage.from_pixels(scene.image), scene, cross)
    (mask,) = InstanceDetector(Networks(8)).split_regions(detection_input, estimate).instances.masks
    assert mask.area == cross[mask.roi][mask.pixels].sum() > 0.9 * cross.sum()


# At 0.4 the scene's own patches serve. At 0.1 they are extracted again.
@pytest.mark.parametrize("object_size", [0.4, 0.1])
@pytest.mark.parametrize("is_exhaustive", [True, False])
def test_detector_without_segmenter_finds_annotated_class(object_size, is_exhaustive):
    scene, label_map = make_patch_scene(make_label_grid(1, 1), 0), upsample_grid(make_label_grid(1, 1))
    pixels = scene.image.repeat(3, 0).repeat(3, 1)
    masks = [
        crop_mask(0, 0, upsample_grid(grid).repeat(3, 0).repeat(3, 1) > 0)
        for grid in (make_label_grid(1), make_label_grid(0, 1))[: 1 + is_exhaustive]
    ]
    unannotated = DetectionInput(LazyImage.from_pixels(pixels), scene, label_map)
    ground_truth = Instances(pixels.shape, masks, categories=[1] * len(masks))
    annotated = replace(unannotated, ground_truth=ground_truth, is_exhaustive=is_exhaustive)

    def map_inputs(function, keys):
        return {key: function(annotated) for key in keys}

    detector = InstanceDetector(Networks(4, RednessBackbone()), state=DetectorState(object_size))
    detector, _ = fit_localiser(detector, map_inputs, TrainingKeys([scene.key], []), 1)
    detector = detector.fit_classifier([detector.select_proposals(annotated)], 1)
    instances = detector.detect_instances(unannotated).instances
    instances = instances[instances.scores >= DETECTOR_MIN_SCORE]
    assert len(instances) == 2
    assert np.mean(image_ops.resize_label_map(instances.to_label_map(), label_map.shape) == label_map) > 0.98


def test_detector_stage_without_its_state_names_the_part():
    scene = make_patch_scene(make_label_grid(), 0)
    with pytest.raises(ValueError, match="object_size"):
        InstanceDetector(Networks(8)).get_index(
            DetectionInput(LazyImage.from_pixels(scene.image), scene, make_label_grid())
        )
