"""Score a run's instances against ground truth with the COCO protocol."""

import contextlib
import io
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from coseg.core import masks
from coseg.core.structures import ImageRecord
from coseg.formats.labels import LabelSet
from coseg.formats.labels.parsing import wrap_file_errors
from coseg.formats.labels.rasterise import group_shapes, rasterise_instance
from coseg.formats.labels.shapes import BoxShape
from coseg.objects.components import encode_rle

DEFAULT_MAX_DETECTIONS = 300  # per class and image; raised if the ground truth has more instances

CocoAnnotation = dict[str, Any]  # `image_id` is an index into the images, and `category_id` a true index


@dataclass(frozen=True)
class InstanceMetrics:
    """The instance-level fields of `Scores`. Each is None if the ground truth does not define it."""

    ap50: float | None = None
    mask_ap: float | None = None
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None
    count_accuracy: float | None = None
    # By true index, for the classes that have an instance.
    class_ap50: Mapping[int, float] = field(default_factory=dict)
    class_mask_ap: Mapping[int, float] = field(default_factory=dict)


def score_instances(
    detections_path: Path, labels: LabelSet, images: Sequence[ImageRecord], class_matches: Mapping[int, int]
) -> InstanceMetrics:
    """Score the COCO file at `detections_path` against `labels` on `images`.

    `class_matches` maps the one-based index of a class in `labels` to the run's class id.
    """
    if any(labels.get_shapes(image.path) is None for image in images):  # a semantic mask has no instances
        return InstanceMetrics()
    ground_truth = [
        row for index, image in enumerate(images) for row in _convert_ground_truth(labels, image, index)
    ]
    detections = _read_detections(detections_path, images, class_matches)
    true_counts, detection_counts = _count_instances(ground_truth), _count_instances(detections)
    max_detections = max([DEFAULT_MAX_DETECTIONS, *true_counts.values()])
    precision = recall = f1 = count_accuracy = None
    class_ap50, class_mask_ap = {}, {}
    if any(not row["iscrowd"] for row in ground_truth):
        box_evaluation = _evaluate_detections(ground_truth, detections, images, "bbox", max_detections)
        class_ap50 = _compute_average_precisions(box_evaluation, threshold_count=1)
        precision, recall, f1 = _compute_match_rates(box_evaluation, len(ground_truth), len(detections))
        if all("segmentation" in row for row in ground_truth):
            mask_evaluation = _evaluate_detections(ground_truth, detections, images, "segm", max_detections)
            class_mask_ap = _compute_average_precisions(mask_evaluation, threshold_count=10)
    if ground_truth or detections:
        count_accuracy = (detection_counts & true_counts).total() / (detection_counts | true_counts).total()
    ap50, mask_ap = (fmean(values.values()) if values else None for values in (class_ap50, class_mask_ap))
    return InstanceMetrics(ap50, mask_ap, precision, recall, f1, count_accuracy, class_ap50, class_mask_ap)


def _convert_ground_truth(labels: LabelSet, image: ImageRecord, image_index: int) -> Iterator[CocoAnnotation]:
    """Yield each instance or crowd of `image` in `labels`, with its unoccluded mask if it has one."""
    for parts in group_shapes(labels.get_shapes(image.path) or []):
        mask = rasterise_instance(parts)
        boxes_xyxy = [part.box_xyxy for part in parts if isinstance(part, BoxShape)]
        if not (mask or boxes_xyxy):
            continue
        left, top, right, bottom = mask.box_xyxy if mask else masks.merge_boxes(boxes_xyxy)
        # The label file's own box takes precedence, because it is neither rounded nor clipped.
        declared_boxes = {part.declared_box_xywh for part in parts}
        declared_box_xywh = declared_boxes.pop() if len(declared_boxes) == 1 else None
        annotation: CocoAnnotation = {
            "image_id": image_index,
            "category_id": labels.classes.index(parts[0].class_name) + 1,
            "bbox": list(declared_box_xywh or (left, top, right - left, bottom - top)),
            "iscrowd": int(parts[0].is_crowd),
        }
        if mask:
            rle_counts = encode_rle(mask, image.height, image.width)
            annotation["segmentation"] = {"size": [image.height, image.width], "counts": rle_counts}
        yield annotation


def _read_detections(
    path: Path, images: Sequence[ImageRecord], class_matches: Mapping[int, int]
) -> list[CocoAnnotation]:
    """Read the detections in `images` from `path`. An unmatched class gets a negative category id."""
    with wrap_file_errors(path):
        document = json.loads(path.read_bytes())
    index_by_path = {image.path: index for index, image in enumerate(images)}
    index_by_image_id = {
        row["id"]: index_by_path[row["file_name"]]
        for row in document["images"]
        if row["file_name"] in index_by_path
    }
    true_indices = {class_id: true_index for true_index, class_id in class_matches.items()}
    detections = [row for row in document["annotations"] if row["image_id"] in index_by_image_id]
    for row in detections:
        row["image_id"] = index_by_image_id[row["image_id"]]
        row["category_id"] = true_indices.get(row["category_id"], -row["category_id"])
    return detections


def _count_instances(annotations: Sequence[CocoAnnotation]) -> Counter[tuple[int, int]]:
    """Count `annotations` by image and category."""
    return Counter((row["image_id"], row["category_id"]) for row in annotations)


def _evaluate_detections(
    ground_truth: Sequence[CocoAnnotation],
    detections: Sequence[CocoAnnotation],
    images: Sequence[ImageRecord],
    iou_type: Literal["bbox", "segm"],
    max_detections: int,
) -> COCOeval:
    """Match `detections` to `ground_truth` by `iou_type`, over all instance areas."""
    image_rows = [
        {"id": index, "width": image.width, "height": image.height} for index, image in enumerate(images)
    ]
    categories = [{"id": true_index} for true_index in sorted({row["category_id"] for row in ground_truth})]

    def build_dataset(annotations: Sequence[CocoAnnotation]) -> COCO:
        rows = [row | {"id": annotation_id, "area": 1} for annotation_id, row in enumerate(annotations, 1)]
        dataset = COCO()
        dataset.dataset = {"images": image_rows, "categories": categories, "annotations": rows}
        dataset.createIndex()
        return dataset

    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluation = COCOeval(build_dataset(ground_truth), build_dataset(detections), iou_type)
        evaluation.params.maxDets = [max_detections]
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def _compute_match_rates(
    evaluation: COCOeval, true_count: int, detection_count: int
) -> tuple[float | None, float, float]:
    """Return the precision, which is None without detections, the recall and F1, all at IoU 0.5.

    Crowds, and the detections on them, do not count.
    """
    rows = list(filter(None, evaluation.evalImgs))
    match_count = sum(int(((row["dtMatches"][0] > 0) & ~row["dtIgnore"][0]).sum()) for row in rows)
    detection_count -= sum(int(row["dtIgnore"][0].sum()) for row in rows)
    true_count -= sum(int(row["gtIgnore"].sum()) for row in rows)
    precision = match_count / detection_count if detection_count else None
    return precision, match_count / true_count, 2 * match_count / (true_count + detection_count)


def _compute_average_precisions(evaluation: COCOeval, threshold_count: int) -> dict[int, float]:
    """Return the AP by true index, over the first `threshold_count` of the IoUs 0.5, 0.55, ..., 0.95."""
    precisions = evaluation.eval["precision"][:threshold_count, :, :, 0, 0].mean(axis=(0, 1)).tolist()
    pairs = zip(evaluation.params.catIds, precisions, strict=True)
    return {int(true_index): value for true_index, value in pairs if value >= 0}  # -1 if it has only crowds
