"""Estimate masks for annotated boxes and points, and make annotated instances disjoint."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import (
    CroppedMask,
    box_iou,
    box_to_slices,
    compute_mask_ious,
    crop_mask,
    find_components,
    merge_boxes,
    pad_box,
    remove_small_components,
    rescale_mask,
    scale_box,
)
from coseg.core.scene import Scene
from coseg.core.structures import BACKGROUND, BoxXYXY, ClassIndex, Point
from coseg.features.backbones.protocols import Networks
from coseg.objects.inputs import DetectionInput, SizeStatistics, compute_canvas_shape, compute_grid_shape
from coseg.objects.tiled_predictor import TiledPredictor
from coseg.refinement.colour_models import compute_colour_costs
from coseg.refinement.graph_cut import FORBIDDEN_COST, Smoothness, cut_coarse_to_fine
from coseg.refinement.point_prompts import grow_region, segment_boxes

MIN_BOX_IOU = 0.65  # between a candidate mask's box and the annotated box
# The segmenter's mask is tried before the semantic mask if it reaches either of these.
MIN_REGION_COVERAGE = 0.7
MIN_TRUSTED_PREDICTED_IOU = 0.9
MIN_COMPONENT_AREA_FRACTION = 0.05  # of a mask's largest component
MAX_POINT_AREA_FRACTION = 0.6  # of the image, for the object under a point
CUT_SIDE = 96
CUT_SMOOTHNESS = Smoothness(5.0)
CENTRE_PRIOR_WEIGHT = 3.0


def segment_annotation(
    detection_input: DetectionInput,
    networks: Networks,
    semantic_mask: np.ndarray | None = None,
    grid_shape: image_ops.Shape | None = None,
) -> Instances[ClassIndex]:
    """Return the annotated instances with a mask for each box, and then a mask for each example point.

    By default they depend on the image and its annotation alone, as published masks must. The whole set's
    `semantic_mask` and `grid_shape` give masks that train a better model.
    """
    image, scene, ground_truth = detection_input.image, detection_input.scene, detection_input.ground_truth
    assert ground_truth is not None
    if grid_shape is None:
        statistics = SizeStatistics()
        statistics.add_boxes((mask.box_xyxy for mask in ground_truth.masks), image.shape[0] * image.shape[1])
        grid_shape = compute_grid_shape(image.shape, scene, statistics.compute_typical_size() or 1.0)
    if semantic_mask is None:
        assert scene.annotation
        semantic_mask = segment_boxes(scene, scene.annotation)
    canvas = image.resize_to(compute_canvas_shape(image.shape, scene, grid_shape, networks.patch_stride))
    segmenter = networks.segmenter
    predictor = TiledPredictor(segmenter, image, canvas.shape[:2], grid_shape) if segmenter else None
    instances = estimate_masks(ground_truth, semantic_mask, canvas, predictor)
    if detection_input.has_point_examples:
        instances = _add_point_masks(instances, scene, predictor)
    return instances


def _add_point_masks(
    instances: Instances[ClassIndex], scene: Scene, predictor: TiledPredictor | None
) -> Instances[ClassIndex]:
    """Append the object under each annotated point of `scene` that none of `instances` contains."""
    assert scene.annotation
    canvas_shape, scene_shape = instances.image_shape, scene.image.shape[:2]
    scale = np.divide(canvas_shape, scene_shape)
    points = [(int((x + 0.5) * scale[1]), int((y + 0.5) * scale[0])) for _, x, y in scene.annotation.points]
    for (category, x, y), point in zip(scene.annotation.points, points, strict=True):
        if category == BACKGROUND or any(mask.contains_point(point) for mask in instances.masks):
            continue
        seed_mask = np.zeros(scene_shape, bool)
        seed_mask[y, x] = True
        grown = grow_region(scene, seed_mask, np.ones(scene_shape, bool)) | seed_mask
        (mask, *_) = find_components(grown)
        mask = rescale_mask(mask, scene_shape, canvas_shape)
        if predictor:
            mask = _select_point_mask(predictor.predict_from_point(point), mask, point, points)
        instances = instances.concatenate(Instances(canvas_shape, [mask], categories=[category]))
    return instances


def _select_point_mask(
    predictions: Instances[ClassIndex], region: CroppedMask, point: Point, all_points: Sequence[Point]
) -> CroppedMask:
    """Return the prediction for `point` that is most stable and most like `region`, or else `region`.

    The segmenter's predicted IoU counts little, since it prefers a part, such as an eye, to the whole.
    """
    max_area, ranked = MAX_POINT_AREA_FRACTION * np.prod(predictions.image_shape), [(0.0, region)]
    for index, _, iou in compute_mask_ious(predictions.masks, [region]):
        mask, predicted_iou = predictions.masks[index], max(0.0, predictions.predicted_ious[index])
        # Another point marks another object, or the background.
        if mask.area <= max_area and set(filter(mask.contains_point, all_points)) == {point}:
            ranked.append((iou * predictions.stability_scores[index] * predicted_iou**0.3, mask))
    return max(ranked, key=itemgetter(0))[1]


def estimate_masks[Category: int](
    instances: Instances[Category],
    semantic_mask: np.ndarray,
    canvas: np.ndarray,
    predictor: TiledPredictor | None,
) -> Instances[Category]:
    """Return annotated `instances` on `canvas`, with a mask estimated for each box. They may overlap.

    `semantic_mask` has any size, and the same categories as `instances`.
    """
    boxes = [scale_box(mask.box_xyxy, instances.image_shape, canvas.shape) for mask in instances.masks]
    semantic_mask = image_ops.resize_label_map(semantic_mask, canvas.shape)
    # Where boxes of one class overlap, its semantic mask goes to the box whose centre is nearest.
    box_categories = set(instances.categories[instances.is_box].tolist())
    min_radii = {category: np.full(canvas.shape[:2], np.inf, np.float16) for category in box_categories}
    for instance, box in zip(instances, boxes, strict=True):
        if instance.mask is None:
            radii = min_radii[instance.category][box_to_slices(box)]
            np.minimum(radii, _compute_squared_radii(box), out=radii)

    def generate_candidates(category: int, box: BoxXYXY) -> Iterator[np.ndarray]:
        is_nearest = _compute_squared_radii(box) <= min_radii[category][box_to_slices(box)]
        region = (semantic_mask[box_to_slices(box)] == category) & is_nearest
        if predictor and (prediction := predictor.predict_from_box(box)):
            # For a box around a group it returns one member, or fragments, which cover little of the region.
            prompted = prediction.masks[0].crop_to_box(box)
            covers_region = np.sum(prompted & region) >= MIN_REGION_COVERAGE * region.sum()
            is_trusted = covers_region or prediction.predicted_ious[0] > MIN_TRUSTED_PREDICTED_IOU
            yield from [prompted, region] if is_trusted else [region, prompted]
        else:
            yield region
        yield _segment_by_colour(canvas, box)

    def segment_box(category: int, box: BoxXYXY) -> CroppedMask:
        for candidate in generate_candidates(category, box):
            if (mask := crop_mask(*box[:2], candidate)) and box_iou(mask.box_xyxy, box) >= MIN_BOX_IOU:
                return remove_small_components(mask, MIN_COMPONENT_AREA_FRACTION)
        return CroppedMask(*box[:2], _compute_squared_radii(box) <= 1)

    masks = [
        segment_box(instance.category, box)
        if instance.mask is None
        else rescale_mask(instance.cropped_mask, instances.image_shape, canvas.shape)
        for instance, box in zip(instances, boxes, strict=True)
    ]
    return instances.replace_masks(masks, canvas.shape)


def transfer_box_masks[Category: int](
    instances: Instances[Category], estimated: Instances, image_shape: image_ops.Shape
) -> Instances[Category]:
    """Map `instances` into `image_shape`, with each box's mask from the same row of `estimated`."""
    masks = [
        rescale_mask(estimated.masks[index], estimated.image_shape, image_shape)
        if is_box
        else rescale_mask(mask, instances.image_shape, image_shape)
        for index, (mask, is_box) in enumerate(zip(instances.masks, instances.is_box, strict=True))
    ]
    return instances.replace_masks(masks, image_shape)


def finalise_annotated[Category: int](
    instances: Instances[Category], estimated: Instances
) -> Instances[Category]:
    """Return annotated `instances` as disjoint masks, with each box's from the same row of `estimated`.

    Where two overlap, an annotated mask occludes an estimated one, and then the smaller occludes the larger.
    """
    masks = []
    upsampled = transfer_box_masks(instances, estimated, instances.image_shape)
    for instance, mask in zip(instances, upsampled.masks, strict=True):
        pixels = mask.crop_to_box(instance.box_xyxy) if instance.mask is None else instance.mask
        masks.append(CroppedMask(*instance.box_xyxy[:2], pixels if pixels.any() else ~pixels))
    order = np.lexsort((np.array([mask.area for mask in masks]), instances.is_box)).tolist()
    visible_masks = {index: mask for index, mask in enumerate(partition_pixels(masks, order)) if mask}
    return instances[list(visible_masks)].replace_masks(visible_masks.values(), instances.image_shape)


def partition_pixels(masks: Sequence[CroppedMask], order: Sequence[int]) -> list[CroppedMask | None]:
    """Make `masks` disjoint, with precedence in `order`. A fully occluded mask still gets some pixels."""
    if not masks:
        return []
    bounds = merge_boxes(mask.box_xyxy for mask in masks)
    instance_map = np.full((bounds[3] - bounds[1], bounds[2] - bounds[0]), -1, np.int32)
    areas = np.zeros(len(masks), int)
    for index in order:
        mask = masks[index]
        instance_indices = instance_map[box_to_slices(mask.box_xyxy, bounds)]
        is_assigned = mask.pixels & (instance_indices < 0)
        if not is_assigned.any():  # fully occluded, like a duplicate: take up to half of the largest occluder
            occluders = instance_indices[mask.pixels]
            occluder = occluders[areas[occluders].argmax()]
            is_assigned = mask.pixels & (instance_indices == occluder)
            is_assigned &= is_assigned.cumsum().reshape(is_assigned.shape) <= areas[occluder] // 2
            areas[occluder] -= is_assigned.sum()
        instance_indices[is_assigned], areas[index] = index, is_assigned.sum()
    return [
        crop_mask(mask.left, mask.top, instance_map[box_to_slices(mask.box_xyxy, bounds)] == index)
        for index, mask in enumerate(masks)
    ]


def _compute_squared_radii(box: BoxXYXY) -> np.ndarray:
    """Return each pixel's squared distance from the centre of `box`: 1 on its inscribed ellipse."""
    ys, xs = ((2 * np.arange(length) + 1) / length - 1 for length in (box[3] - box[1], box[2] - box[0]))
    return (ys[:, None] ** 2 + xs**2).astype(np.float16)


def _segment_by_colour(canvas: np.ndarray, box: BoxXYXY) -> np.ndarray:
    """Return the pixels of `box` that a graph cut separates from the colours around it."""
    padded_box = pad_box(box, max(box[2] - box[0], box[3] - box[1]) // 4 + 1, canvas.shape)
    crop, roi = canvas[box_to_slices(padded_box)], box_to_slices(box, padded_box)
    prior_costs = np.full(crop.shape[:2], FORBIDDEN_COST, np.float32)
    prior_costs[roi] = CENTRE_PRIOR_WEIGHT * (_compute_squared_radii(box) - 1)
    costs = compute_colour_costs(crop, (prior_costs < 0).astype(np.uint8), [0, 1])
    costs[1] += prior_costs
    return cut_coarse_to_fine(costs, crop, CUT_SMOOTHNESS, CUT_SIDE)[roi] > 0
