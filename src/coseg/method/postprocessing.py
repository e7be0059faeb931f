"""From an image's last mask estimate, its detections and its ground truth to its full-resolution result."""

from dataclasses import dataclass

import cv2
import numpy as np

from coseg.core.classes import ClassMapping
from coseg.core.instances import ClassLookup, GroundTruth, Instances, Segmentation, build_id_lookup
from coseg.core.masks import box_to_slices, crop_mask, find_class_components, merge_masks, pad_box
from coseg.core.scene import MaskEstimate, Scene
from coseg.core.structures import BACKGROUND, UNKNOWN, ClassId, ClassIndex
from coseg.objects.box_to_mask import estimate_masks, finalise_annotated
from coseg.objects.components import estimate_confidence, split_into_components
from coseg.objects.inputs import LazyImage
from coseg.objects.mask_refinement import upsample_instances
from coseg.objects.stage_results import Detections
from coseg.refinement.upsampling import upsample_label_map

MIN_VISIBLE_FRACTION = 0.1  # exact pixels of other classes take nothing from an instance that would keep less
MAX_ADDITION_FRACTION = 0.5  # of an instance's area, for pixels that touch it to be merged into it
MIN_INSTANCE_AREA_FRACTION = 1e-3  # of the image, unless the user annotated the component


@dataclass(frozen=True)
class MethodOutput:
    """What the region segmenter and the detector computed for one image."""

    scene: Scene
    estimate: MaskEstimate
    detections: Detections | None  # None if the run detects no instances
    merge_fragments: bool  # as in `split_into_components`, if the mask's components are the instances


def postprocess_masks(
    pixels: np.ndarray,
    output: MethodOutput,
    class_mapping: ClassMapping,
    ground_truth: GroundTruth | None = None,
) -> Segmentation:
    """Return the result for the upright (height, width, 3) RGB image `pixels`, in class ids."""
    id_lookup = build_id_lookup(class_mapping)
    if output.detections and (ground_truth is None or not ground_truth.is_exhaustive):
        return _merge_detections(pixels, output, id_lookup, ground_truth)
    semantic_mask = id_lookup.map_labels(output.estimate.mask)
    if ground_truth is None:
        return _split_semantic_mask(upsample_label_map(semantic_mask, pixels), output, output.merge_fragments)

    exact_map, correction_map = ground_truth.label_map, ground_truth.correction_map
    if correction_map is not None:
        semantic_mask = np.where(correction_map == UNKNOWN, semantic_mask, correction_map)
    if ground_truth.instances is None:
        label_map = np.where(exact_map == UNKNOWN, upsample_label_map(semantic_mask, pixels), exact_map)
        return _split_semantic_mask(label_map, output, merge_fragments=False)

    # A correction's boxes are segmented from `correction_map` alone: whether the run trains on it, and
    # whether the run has a promptable segmenter, both depend on the other images.
    prompt_masks = output.detections.prompt_masks if output.detections and correction_map is None else None
    annotated = _finalise_instances(ground_truth.instances, prompt_masks, semantic_mask, output.scene)
    if correction_map is not None:  # what a correction shows is among its instances
        semantic_mask = np.where(correction_map == UNKNOWN, semantic_mask, BACKGROUND)
    remainder = np.where(exact_map == UNKNOWN, upsample_label_map(semantic_mask, pixels), exact_map)
    for box_mask in ground_truth.instances[ground_truth.instances.is_box].masks:
        remainder[box_mask.roi][exact_map[box_mask.roi] == UNKNOWN] = BACKGROUND
    annotated = annotated[annotated.categories != BACKGROUND]
    return Segmentation.from_instances(_reconcile_instances(annotated, exact_map, remainder), 1.0)


def _finalise_instances(
    instances: Instances[ClassId], prompt_masks: Instances | None, semantic_mask: np.ndarray, scene: Scene
) -> Instances[ClassId]:
    return finalise_annotated(
        instances, prompt_masks or estimate_masks(instances, semantic_mask, scene.image, None)
    )


def _merge_detections(
    pixels: np.ndarray,
    output: MethodOutput,
    id_lookup: ClassLookup[ClassIndex, ClassId],
    examples: GroundTruth | None,
) -> Segmentation:
    """Return the image's `examples` as they were drawn, if it has any, and the detections around them."""
    assert output.detections
    found, shape = output.detections.instances, pixels.shape[:2]
    drawn, is_occupied = Instances[ClassId](shape), np.zeros(shape, bool)
    if examples and examples.instances is not None:
        prompt_masks = output.detections.prompt_masks
        semantic_mask = id_lookup.map_labels(output.estimate.mask)
        drawn = _finalise_instances(examples.instances, prompt_masks, semantic_mask, output.scene)
        is_occupied = examples.label_map == BACKGROUND
        for mask in drawn.masks:
            is_occupied[mask.roi] |= mask.pixels
        drawn = drawn.replace_columns(scores=np.ones(len(drawn)))[drawn.categories != BACKGROUND]
        point_masks = prompt_masks[len(examples.instances) :]
        drawn = drawn.concatenate(_upsample_instances(point_masks, pixels, is_occupied, id_lookup))
    instances = drawn.concatenate(_upsample_instances(found, pixels, is_occupied, id_lookup))
    return Segmentation.from_instances(instances, output.detections.confidence)


def _upsample_instances(
    instances: Instances[ClassIndex],
    pixels: np.ndarray,
    is_occupied: np.ndarray,
    id_lookup: ClassLookup[ClassIndex, ClassId],
) -> Instances[ClassId]:
    # Dropped classes are removed afterwards, since they still occlude the others.
    return id_lookup.map_instances(upsample_instances(instances, LazyImage.from_pixels(pixels), is_occupied))


def _split_semantic_mask(label_map: np.ndarray, output: MethodOutput, merge_fragments: bool) -> Segmentation:
    confidence, probability_map = estimate_confidence(output.estimate, output.scene.features.get("saliency"))
    return split_into_components(label_map, probability_map, confidence, merge_fragments)


def _reconcile_instances(
    instances: Instances[ClassId], exact_map: np.ndarray, remainder: np.ndarray
) -> Instances[ClassId]:
    """Remove from `instances` what `exact_map` gives to other labels, and add the foreground of `remainder`.

    That foreground is scribbles beyond a mask, crowds, and what was found on ignored pixels.
    """
    masks, class_ids = list(instances.masks), instances.categories.tolist()
    instance_map = np.zeros(exact_map.shape, np.min_scalar_type(len(instances)))  # rows, counted from 1
    for index, (mask, class_id) in enumerate(zip(instances.masks, class_ids, strict=True)):
        exact_labels = exact_map[mask.roi]
        visible = crop_mask(
            mask.left, mask.top, mask.pixels & ((exact_labels == UNKNOWN) | (exact_labels == class_id))
        )
        if visible and visible.area >= MIN_VISIBLE_FRACTION * mask.area:
            masks[index] = visible
        instance_map[masks[index].roi][masks[index].pixels] = index + 1
    for class_id, component in find_class_components(np.where(instance_map, BACKGROUND, remainder)):
        padded_box = pad_box(component.box_xyxy, 1, exact_map.shape)
        dilated = cv2.dilate(component.crop_to_box(padded_box).view(np.uint8), np.ones((3, 3), np.uint8)) > 0
        touched_rows = np.unique(instance_map[box_to_slices(padded_box)][dilated]).tolist()
        neighbours = [row - 1 for row in touched_rows if row and class_ids[row - 1] == class_id]
        largest = max(neighbours, key=lambda index: masks[index].area, default=None)
        if largest is not None and component.area < MAX_ADDITION_FRACTION * masks[largest].area:
            masks[largest] = merge_masks([masks[largest], component])
        elif (
            component.area >= MIN_INSTANCE_AREA_FRACTION * exact_map.size
            or (exact_map[component.roi][component.pixels] == class_id).any()
        ):
            masks.append(component)
            class_ids.append(class_id)
    return Instances(exact_map.shape, masks, categories=class_ids)
