"""Score a run's label maps against ground truth, one image at a time.

A ground-truth class is identified by its `true_index`, from 1, and a predicted class by its `class_id`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.ndimage import find_objects
from scipy.optimize import linear_sum_assignment

from coseg.core.structures import BACKGROUND, MAX_CLASSES, UNKNOWN, Annotation, ClassNames, ImageRecord
from coseg.errors import CosegError
from coseg.evaluation.instances import score_instances
from coseg.formats.labels import LabelSet, read_labels
from coseg.formats.labels.mask_decoding import read_codes
from coseg.formats.labels.parsing import wrap_file_errors

_LABEL_VALUE_COUNT = 256  # label maps are uint8
_MAX_CHUNK_PIXELS = 1 << 20  # bounds memory, since np.bincount widens its input to 64 bits


@dataclass(frozen=True)
class Scores:
    """Metrics in [0, 1], or None where the ground truth does not define them. Unknown pixels are ignored.

    The field names are public, and are the keys of `scores.json`.
    """

    jaccard: float | None  # foreground IoU, averaged over the images that have a true foreground
    precision: float | None  # foreground/background pixel accuracy, averaged over images
    miou: float | None  # IoU of each class, pooled over images, averaged over classes
    presence: float | None  # fraction of images correctly predicted as empty or non-empty
    box_iou: float | None  # IoU of the boxes that enclose a class, averaged over each image's true classes
    ap50: float | None  # COCO box average precision at IoU 0.5
    mask_ap: float | None  # COCO mask average precision at IoU 0.5 to 0.95
    object_precision: float | None  # fraction of the published boxes that match a true one at IoU 0.5
    object_recall: float | None  # fraction of the true boxes that are so matched
    f1: float | None  # harmonic mean of `object_precision` and `object_recall`
    count: float | None  # fraction of instances correctly counted, over images and classes
    photos: int  # number of images scored
    matched: dict[str, str | None]  # name of the matched predicted class, by true class name
    classes: dict[str, float | None]  # pooled IoU by true class name
    class_ap50: dict[str, float | None]  # `ap50` by true class name
    class_mask_ap: dict[str, float | None]  # `mask_ap` by true class name
    per_photo: dict[str, float | None]  # foreground IoU by image path


@dataclass(frozen=True)
class RunOutputs:
    """The location, images and classes of the run to evaluate."""

    output_directory: Path
    image_directory: Path
    images: Sequence[ImageRecord]
    class_names: ClassNames


class _MetricAccumulator:
    """Totals over images. The matrices are indexed by [true_index, class_id]."""

    def __init__(self) -> None:
        self.confusion_matrix = np.zeros((_LABEL_VALUE_COUNT, _LABEL_VALUE_COUNT), np.int64)
        self.box_iou_sums = np.zeros((_LABEL_VALUE_COUNT, _LABEL_VALUE_COUNT))
        self.box_counts = np.zeros(_LABEL_VALUE_COUNT, np.int64)  # images that contain each true class
        self.jaccard_by_path: dict[str, float | None] = {}
        self.pixel_accuracies: list[float] = []
        self.presence_matches: list[bool] = []
        self.has_box_annotations = False

    def add_image(self, path: str, ground_truth: Annotation, label_map: np.ndarray) -> None:
        """Accumulate the (H, W) uint8 predicted `label_map` of the image at `path`."""
        self._add_box_ious(ground_truth, label_map)
        self.jaccard_by_path[path] = None
        if len(ground_truth.boxes):  # boxes define no pixel metrics
            self.has_box_annotations = True
            self.presence_matches.append(bool(label_map.any()))
            return
        confusion = _compute_confusion_matrix(ground_truth.mask, label_map)
        intersection = confusion[1:, 1:].sum()
        true_area, predicted_area = confusion[1:].sum(), confusion[:, 1:].sum()
        self.confusion_matrix += confusion
        self.presence_matches.append(bool(predicted_area) == bool(true_area))
        if true_area:
            self.jaccard_by_path[path] = float(intersection / (true_area + predicted_area - intersection))
        if pixel_count := confusion.sum():
            self.pixel_accuracies.append((intersection + confusion[BACKGROUND, BACKGROUND]) / pixel_count)

    def _add_box_ious(self, ground_truth: Annotation, label_map: np.ndarray) -> None:
        """Accumulate the IoU between the enclosing boxes of each true class and each predicted class."""
        true_boxes = np.vstack([_find_class_boxes(ground_truth.mask), ground_truth.boxes])
        predicted_boxes = _find_class_boxes(label_map)
        class_ids, min_xy, max_xy = predicted_boxes[:, 0], predicted_boxes[:, 1:3], predicted_boxes[:, 3:]
        for true_index in np.unique(true_boxes[:, 0]):
            boxes_xyxy = true_boxes[true_boxes[:, 0] == true_index, 1:]
            true_min_xy, true_max_xy = boxes_xyxy[:, :2].min(axis=0), boxes_xyxy[:, 2:].max(axis=0)
            overlap_wh = np.minimum(max_xy, true_max_xy) - np.maximum(min_xy, true_min_xy)
            intersection = overlap_wh.clip(0).prod(axis=1)
            union = (max_xy - min_xy).prod(axis=1) + (true_max_xy - true_min_xy).prod() - intersection
            self.box_iou_sums[true_index, class_ids] += intersection / union
            self.box_counts[true_index] += 1


def evaluate_run(
    run: RunOutputs,
    ground_truth_path: Path,
    training_paths: Collection[str],
    training_class_ids: Mapping[str, int],
) -> Scores:
    """Score `run` against the annotations at `ground_truth_path`, excluding the images in `training_paths`.

    `training_class_ids` maps each class name in the run's own annotations to its id. If it is empty, true
    and predicted classes are matched so as to maximise the total IoU.
    """
    ground_truth = read_labels(ground_truth_path, run.image_directory, run.images, allow_unmatched=True)
    image_by_path = {image.path: image for image in run.images}
    totals = _MetricAccumulator()
    for path in ground_truth.paths:
        if path not in training_paths:
            annotation = ground_truth.make_annotation(path)
            totals.add_image(path, annotation, _read_label_map(run.output_directory, image_by_path[path]))

    confusion = totals.confusion_matrix
    iou = confusion / np.maximum(confusion.sum(axis=1)[:, None] + confusion.sum(axis=0) - confusion, 1)
    indices_with_masks = (np.flatnonzero(confusion[1:].sum(axis=1)) + 1).tolist()
    if training_class_ids:
        matches = _match_classes_by_name_or_id(ground_truth, run.class_names, training_class_ids)
    else:
        overlap = iou if indices_with_masks else totals.box_iou_sums
        matches = _match_classes_by_overlap(overlap[: len(ground_truth.classes) + 1], list(run.class_names))

    class_iou = {
        true_index: float(iou[true_index, matches[true_index]]) if true_index in matches else 0.0
        for true_index in indices_with_masks
    }
    box_iou_sum = sum(totals.box_iou_sums[true_index, class_id] for true_index, class_id in matches.items())
    is_boxes_only = totals.has_box_annotations and not indices_with_masks
    test_paths = sorted({*ground_truth.paths, *ground_truth.unannotated_paths}.difference(training_paths))
    test_images = [image_by_path[path] for path in test_paths]
    detections_path = run.output_directory / "annotations.json"
    instance_metrics = score_instances(detections_path, ground_truth, test_images, matches)
    true_names = dict(enumerate(ground_truth.classes, 1))
    return Scores(
        jaccard=_compute_mean(totals.jaccard_by_path.values()),
        precision=None if is_boxes_only else _compute_mean(totals.pixel_accuracies),
        miou=_compute_mean(class_iou.values()),
        presence=_compute_mean(totals.presence_matches),
        box_iou=float(box_iou_sum / totals.box_counts.sum()) if totals.box_counts.any() else None,
        ap50=instance_metrics.ap50,
        mask_ap=instance_metrics.mask_ap,
        object_precision=instance_metrics.precision,
        object_recall=instance_metrics.recall,
        f1=instance_metrics.f1,
        count=instance_metrics.count_accuracy,
        photos=len(totals.jaccard_by_path),
        matched={name: run.class_names.get(matches.get(index, 0)) for index, name in true_names.items()},
        classes={name: class_iou.get(index) for index, name in true_names.items()},
        class_ap50={name: instance_metrics.class_ap50.get(index) for index, name in true_names.items()},
        class_mask_ap={name: instance_metrics.class_mask_ap.get(index) for index, name in true_names.items()},
        per_photo=totals.jaccard_by_path,
    )


def _read_label_map(output_directory: Path, image: ImageRecord) -> np.ndarray:
    """Read the predicted (H, W) uint8 class ids of `image` from `output_directory`."""
    path = output_directory / "masks" / f"{image.stem}.png"
    with wrap_file_errors(path):
        label_map = read_codes(path)
    if label_map.shape != (image.height, image.width) or label_map.dtype != np.uint8:
        raise CosegError(
            f"{path} is not a palette mask of {image.width}×{image.height} like {image.path}: "
            f"it is {label_map.shape[1]}×{label_map.shape[0]} with {label_map.dtype} values."
        )
    return label_map


def _compute_confusion_matrix(true_label_map: np.ndarray, predicted_label_map: np.ndarray) -> np.ndarray:
    """Return the (256, 256) pixel counts by [true value, predicted value], with the UNKNOWN row zeroed."""
    pair_codes = (true_label_map.astype(np.uint16) << 8 | predicted_label_map).ravel()
    confusion = np.zeros((_LABEL_VALUE_COUNT, _LABEL_VALUE_COUNT), np.int64)
    for start in range(0, pair_codes.size, _MAX_CHUNK_PIXELS):
        chunk = pair_codes[start : start + _MAX_CHUNK_PIXELS]
        confusion += np.bincount(chunk, minlength=confusion.size).reshape(confusion.shape)
    confusion[UNKNOWN] = 0
    return confusion


def _find_class_boxes(label_map: np.ndarray) -> np.ndarray:
    """Return an (N, 5) array with a row (value, left, top, right, bottom) for each class in `label_map`."""
    rows = [
        (value, extent[1].start, extent[0].start, extent[1].stop, extent[0].stop)
        for value, extent in enumerate(find_objects(label_map, MAX_CLASSES), 1)
        if extent
    ]
    return np.array(rows, np.int64).reshape(-1, 5)


def _match_classes_by_name_or_id(
    ground_truth: LabelSet, class_names: ClassNames, training_class_ids: Mapping[str, int]
) -> dict[int, int]:
    """Map each true index to a class id by name or, if no name matches, by the annotations' numeric ids."""
    id_by_name = {**training_class_ids, **{name: class_id for class_id, name in class_names.items()}}
    name_matches = {
        true_index: id_by_name[name]
        for true_index, name in enumerate(ground_truth.classes, 1)
        if id_by_name.get(name)
    }
    id_by_training_index = dict(enumerate(training_class_ids.values(), 1))
    return name_matches or {
        true_index: id_by_training_index[user_id]
        for true_index, user_id in enumerate(ground_truth.user_ids, 1)
        if id_by_training_index.get(user_id)
    }


def _match_classes_by_overlap(overlap: np.ndarray, class_ids: list[int]) -> dict[int, int]:
    """Map true indices to `class_ids` one to one, maximising the sum of `overlap[true_index, class_id]`."""
    rows, columns = linear_sum_assignment(overlap[1:, class_ids], maximize=True)
    return {int(row) + 1: class_ids[column] for row, column in zip(rows, columns, strict=True)}


def _compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are none."""
    defined_values = [value for value in values if value is not None]
    return float(np.mean(defined_values)) if defined_values else None
