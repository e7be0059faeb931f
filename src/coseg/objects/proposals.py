"""Generate overlapping instance proposals from the dense head's score maps, and prompts at their peaks."""

from collections.abc import Iterator

import cv2
import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import (
    CroppedMask,
    box_to_slices,
    compute_cell_fractions,
    compute_distance_transform,
    find_components,
    find_overlap_ious,
    get_box_centre,
    pad_box,
    point_to_box,
    scale_box,
    split_instance_map,
)
from coseg.core.structures import BoxXYXY, ClassIndex, Point
from coseg.objects.dense_head import DensePrediction
from coseg.objects.inputs import PATCHES_PER_OBJECT_SIDE, split_into_tiles
from coseg.objects.tiled_predictor import TiledPredictor
from coseg.refinement.colour_models import compute_colour_costs
from coseg.refinement.graph_cut import Smoothness, cut_coarse_to_fine

# Foreground scores at which an instance may end.
LOW_THRESHOLD = 0.4
DEFAULT_THRESHOLD = 0.55
HIGH_THRESHOLD = 0.7
# The graph cut of the foreground, with the parameters of the region segmenter's.
UNARY_WEIGHT = 22.0
CUT_SMOOTHNESS = Smoothness(30.0, 3.0)
CUT_SIDE = 256
REFERENCE_PATCH_STRIDE = 16  # pixels; below it, the smoothness falls in proportion
COLOUR_TILE_SIDE = 32.5  # patches across the area that shares a colour model
COLOUR_FIT_COUNT = 2

PEAK_PROMINENCES = (0.04, 0.15)  # in the predicted distance map, for two peaks to be two instances
SHAPE_PEAK_PROMINENCE = 0.15  # the same in a component's own normalised distance transform
MIN_PROPOSAL_AREA = 0.6  # patches
MIN_DUPLICATE_IOU = 0.88
MIN_PREDICTED_IOU = 0.3  # of a mask from the segmenter
MISS_SCORE_FRACTION = 0.25  # of a peak's score: a mask whose mean is lower has missed the object
MIN_PROMPT_SCORE = 0.25  # the foreground score of a patch that is worth a prompt
MIN_COVERING_PREDICTED_IOU = 0.7  # no further point is prompted inside a mask above it
BASE_PROMPT_COUNT = 24


class ScoreMaps:
    """A dense `prediction`, upsampled to the size of the `canvas`."""

    def __init__(self, canvas: np.ndarray, prediction: DensePrediction) -> None:
        self.canvas, self.canvas_shape, self.prediction = canvas, canvas.shape[:2], prediction
        self.grid_shape = prediction.distance_map.shape
        self.patch_stride = (canvas.shape[0] * canvas.shape[1] / prediction.distance_map.size) ** 0.5
        size = canvas.shape[1::-1]
        self.foreground = cv2.resize(prediction.class_scores.sum(0), size, interpolation=cv2.INTER_CUBIC)
        self.distance_map = cv2.resize(prediction.distance_map, size, interpolation=cv2.INTER_CUBIC)
        self.label_map = np.zeros(self.canvas_shape, np.uint8)
        best_scores = np.full(self.canvas_shape, -np.inf, np.float32)
        for class_index, coarse_scores in enumerate(prediction.class_scores, 1):
            scores = cv2.resize(coarse_scores, size)
            self.label_map[scores > best_scores] = class_index
            best_scores = np.maximum(best_scores, scores)
        self.foreground_mask = self._cut_foreground()

    def _cut_foreground(self) -> np.ndarray:
        """Return (h, w) bool: a graph cut of the foreground, with a colour model for each tile."""
        foreground_mask = np.zeros(self.canvas_shape, bool)
        weight = CUT_SMOOTHNESS.weight * min(1.0, self.patch_stride / REFERENCE_PATCH_STRIDE)
        smoothness = CUT_SMOOTHNESS._replace(weight=weight)
        for tile in split_into_tiles(self.canvas_shape, COLOUR_TILE_SIDE * self.patch_stride):
            padded_tile = pad_box(tile, round(self.patch_stride), self.canvas_shape)
            roi = box_to_slices(padded_tile)
            crop, margins = self.canvas[roi], self.foreground[roi] - DEFAULT_THRESHOLD
            if margins.max() <= 0:
                continue
            costs = score_costs = np.stack([np.zeros_like(margins), -UNARY_WEIGHT * margins])
            for _ in range(COLOUR_FIT_COUNT):
                costs = score_costs + compute_colour_costs(crop, (costs[1] < costs[0]).view(np.uint8), [0, 1])
            tile_mask = cut_coarse_to_fine(costs, crop, smoothness, CUT_SIDE)
            foreground_mask[box_to_slices(tile)] = tile_mask[box_to_slices(tile, padded_tile)]
        return foreground_mask


def generate_proposals(
    maps: ScoreMaps,
    indexed: Instances[ClassIndex],
    semantic_mask: np.ndarray | None,
    predictor: TiledPredictor | None,
) -> Instances[ClassIndex]:
    """Return the `indexed` proposals, the `predictor`'s masks at the peaks of `maps`, and regions of `maps`.

    The components of `semantic_mask`, of any size, are proposals too.
    """
    min_area = MIN_PROPOSAL_AREA * maps.patch_stride**2
    pairs = [pair for pair in _propose_from_scores(maps, semantic_mask) if pair[0].area >= min_area]
    regions = Instances[ClassIndex](
        maps.canvas_shape, [mask for mask, _ in pairs], is_coarse=[is_coarse for _, is_coarse in pairs]
    )
    prompted = indexed.concatenate(*_prompt_peaks(maps, predictor)) if predictor else indexed
    # A mask that both sources find stays twice: their agreement is evidence for it.
    return remove_duplicates(prompted).concatenate(remove_duplicates(regions))


def remove_duplicates(proposals: Instances[ClassIndex]) -> Instances[ClassIndex]:
    """Run non-maximum suppression by predicted IoU × stability, or else in row order, and drop poor masks."""
    ious = proposals.predicted_ious
    order = np.argsort(-ious * proposals.stability_scores, kind="stable")
    proposals = proposals[order[(ious[order] == 0) | (ious[order] > MIN_PREDICTED_IOU)]]
    pairs, pair_ious = find_overlap_ious(proposals.masks)
    is_kept = np.ones(len(proposals), bool)
    for first, second in sorted(np.sort(pairs[pair_ious >= MIN_DUPLICATE_IOU]).tolist()):
        is_kept[second] &= not is_kept[first]
    return proposals[is_kept]


def _propose_from_scores(
    maps: ScoreMaps, semantic_mask: np.ndarray | None
) -> Iterator[tuple[CroppedMask, bool]]:
    """Yield regions, each with whether it is coarse: those of graph cuts, which are not, come first."""
    label_maps = [maps.label_map * maps.foreground_mask]
    if semantic_mask is not None:
        label_maps.insert(0, image_ops.resize_label_map(semantic_mask, maps.canvas_shape))
    for label_map in label_maps:
        for class_index in np.setdiff1d(image_ops.find_present_labels(label_map), 0):
            class_mask = label_map == class_index
            for mask in (*find_components(class_mask), *_bridge_components(class_mask, maps.patch_stride)):
                yield mask, False
    thresholds = LOW_THRESHOLD, DEFAULT_THRESHOLD, HIGH_THRESHOLD
    for is_coarse, foreground_mask in [
        (False, maps.foreground_mask),
        *((True, maps.foreground > threshold) for threshold in thresholds),
    ]:
        for component in find_components(foreground_mask):
            yield component, is_coarse
            if component.area < 4 * MIN_PROPOSAL_AREA * maps.patch_stride**2:
                continue
            distances = compute_distance_transform(component.pixels)
            for heights, prominence in [
                (distances / distances.max(), SHAPE_PEAK_PROMINENCE),
                *((maps.distance_map[component.roi], prominence) for prominence in PEAK_PROMINENCES),
            ]:
                for basin in _split_by_watershed(component, heights, prominence, maps.patch_stride):
                    yield basin, True


def _bridge_components(class_mask: np.ndarray, patch_stride: float) -> Iterator[CroppedMask]:
    """Yield the components of `class_mask` merged across gaps of up to two patches, as under occlusion."""
    kernel = np.ones((2 * round(patch_stride) + 1,) * 2, np.uint8)
    return split_instance_map(
        cv2.connectedComponents(cv2.dilate(class_mask.view(np.uint8), kernel))[1] * class_mask
    )


def _split_by_watershed(
    component: CroppedMask, heights: np.ndarray, min_prominence: float, patch_stride: float
) -> Iterator[CroppedMask]:
    """Yield a part of `component` for each peak of `heights` with `min_prominence`, if there are several."""
    from skimage.morphology import reconstruction  # slow to load
    from skimage.segmentation import watershed

    step = max(1, int(patch_stride / 4))  # peaks are broad, so a subsampled map finds them
    coarse = np.where(component.pixels, heights, heights.min() - 1)[::step, ::step].astype(np.float64)
    is_peak = coarse - min_prominence >= reconstruction(coarse - min_prominence, coarse)
    label_count, peak_map = cv2.connectedComponents(
        (is_peak & component.pixels[::step, ::step]).view(np.uint8)
    )
    if label_count > 2:
        markers = np.zeros(component.pixels.shape, np.int32)
        markers[::step, ::step] = peak_map
        for basin in split_instance_map(watershed(-heights, markers, mask=component.pixels, connectivity=2)):
            yield basin.translate(component.left, component.top)


def _prompt_peaks(maps: ScoreMaps, predictor: TiledPredictor) -> Iterator[Instances[ClassIndex]]:
    """Prompt the highest-scoring patches that no good prediction covers yet."""
    foreground = image_ops.resize_array(maps.prediction.class_scores.sum(0), maps.grid_shape)
    priorities = np.where(foreground > MIN_PROMPT_SCORE, foreground + maps.prediction.distance_map, 0)
    # One more prompt for each typical object that would fit into the foreground.
    object_count = round(np.count_nonzero(foreground > LOW_THRESHOLD) / PATCHES_PER_OBJECT_SIDE**2)
    for _ in range(BASE_PROMPT_COUNT + 2 * object_count):
        row, column = divmod(int(priorities.argmax()), maps.grid_shape[1])
        if priorities[row, column] <= 0:
            return
        priorities[box_to_slices(pad_box(point_to_box((column, row)), 1, maps.grid_shape))] = 0
        box = scale_box(point_to_box((column, row)), maps.grid_shape, maps.canvas_shape)
        for point in _generate_points(maps.canvas, box):
            if not (predictions := predictor.predict_from_point(point)):
                continue
            yield predictions
            best = int(predictions.predicted_ious.argmax())
            roi, fractions = compute_cell_fractions(
                predictions.masks[best], maps.canvas_shape, maps.grid_shape
            )
            mean_score = np.sum(fractions * foreground[roi]) / fractions.sum()
            if mean_score > LOW_THRESHOLD and predictions.predicted_ious[best] > MIN_COVERING_PREDICTED_IOU:
                priorities[roi][fractions > fractions.max() / 2] = 0
            if mean_score > MISS_SCORE_FRACTION * foreground[row, column]:
                break


def _generate_points(canvas: np.ndarray, box: BoxXYXY) -> Iterator[Point]:
    """Yield the centre of `box` and then, as that may miss a thin object, its pixel of the rarest colour."""
    yield get_box_centre(box)
    crop = cv2.blur(canvas[box_to_slices(box)], (3, 3)).astype(np.float32)
    distances = np.abs(crop - np.median(crop, (0, 1))).sum(-1)
    y, x = divmod(int(distances.argmax()), distances.shape[1])
    yield box[0] + x, box[1] + y
