"""Turn an image's annotation into the training targets of the dense head and of the proposal scorer."""

from operator import itemgetter

import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import box_iou, compute_cell_fractions, compute_mask_ious, scale_box
from coseg.core.structures import BACKGROUND, ClassIndex
from coseg.features.backbones.protocols import Networks
from coseg.objects.box_to_mask import segment_annotation, transfer_box_masks
from coseg.objects.inputs import DetectionInput
from coseg.objects.mask_refinement import measure_margin
from coseg.objects.proposal_features import describe_masks
from coseg.objects.proposal_index import ImageIndex
from coseg.objects.selection import find_conflicting
from coseg.objects.stage_results import DenseTargets, ProposalTargets

MIN_MATCH_IOU = 0.5


def compute_dense_targets(
    detection_input: DetectionInput, index: ImageIndex, networks: Networks
) -> DenseTargets:
    ground_truth, annotation = detection_input.ground_truth, detection_input.scene.annotation
    canvas_shape, grid_shape = index.proposals.image_shape, index.patches.grid_shape
    if ground_truth is None:  # an example image with no example
        ground_truth, annotation = Instances(detection_input.image.shape), None
    if detection_input.has_prompts:
        semantic_mask = detection_input.semantic_mask if detection_input.is_exhaustive else None
        instances = segment_annotation(detection_input, networks, semantic_mask, grid_shape)
    else:
        instances = transfer_box_masks(ground_truth, ground_truth, canvas_shape)
    boxes = [scale_box(mask.box_xyxy, ground_truth.image_shape, canvas_shape) for mask in ground_truth.masks]
    boxes += [mask.box_xyxy for mask in instances.masks[len(boxes) :]]
    is_estimated = np.append(ground_truth.is_box, np.ones(len(instances) - len(ground_truth), bool))
    instances = instances.replace_columns(is_box=is_estimated)
    if detection_input.is_exhaustive:
        is_known = detection_input.compute_valid_mask(canvas_shape)
    else:
        is_known = instances.to_label_map() != BACKGROUND
        if annotation and not annotation.is_exhaustive:
            is_known |= image_ops.resize_label_map(annotation.mask, canvas_shape) == BACKGROUND
    weights = image_ops.resize_array(is_known.astype(np.float32), grid_shape)
    return DenseTargets(
        index.patches, instances, np.array(boxes, int).reshape(-1, 4), weights, detection_input.is_exhaustive
    )


def match_proposals(
    proposals: Instances[ClassIndex], targets: DenseTargets, canvas: np.ndarray
) -> ProposalTargets:
    """Match described `proposals` to the instances of `targets`, by the mean of mask IoU and box IoU."""
    instances, true_boxes = targets.instances, targets.boxes_xyxy.tolist()
    ious, categories = np.zeros(len(proposals), np.float32), np.full(len(proposals), BACKGROUND)
    is_prompted, is_drawn, best_matches = proposals.predicted_ious > 0, ~instances.is_box, {}
    overlaps = sorted(compute_mask_ious(proposals.masks, instances.masks), key=itemgetter(2))
    for index, true_index, mask_iou in overlaps:
        if mask_iou > MIN_MATCH_IOU and is_prompted[index] and is_drawn[true_index]:
            best_matches[true_index] = proposals.masks[index]
        iou = (mask_iou + box_iou(proposals.masks[index].box_xyxy, true_boxes[true_index])) / 2
        if iou > ious[index]:
            ious[index], categories[index] = iou, instances.categories[true_index]
    weights = np.ones(len(proposals), np.float32)
    for index, mask in enumerate(proposals.masks if targets.weights.min() < 1 else ()):
        roi, fractions = compute_cell_fractions(mask, proposals.image_shape, targets.patches.grid_shape)
        weights[index] = np.sum(fractions * targets.weights[roi]) >= fractions.sum() / 2
    if not targets.is_exhaustive:  # what overlaps an example is that example, a part of it or a union
        weights[find_conflicting(proposals.masks, instances.masks)] = 1
    return ProposalTargets(
        proposals.features,
        np.vstack(
            [proposals.embeddings, describe_masks(instances.masks, canvas, targets.patches).embeddings]
        ),
        np.append(ious, np.ones(len(instances), np.float32)),
        np.append(categories, instances.categories),
        np.append(weights, np.ones(len(instances), np.float32)),
        np.array([measure_margin(mask, instances.masks[row]) for row, mask in best_matches.items()]),
        targets.is_exhaustive,
    )
