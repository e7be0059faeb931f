"""Print the vertex count of a run's polygons and their IoU with its masks: corners.py OUT"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import coseg


def main(output_directory: Path) -> None:
    mask_dataset = COCO(output_directory / "annotations.json")
    with TemporaryDirectory() as directory:
        coseg.load(output_directory).dataset(directory, "coco", val=0)
        polygon_dataset = COCO(Path(directory, "annotations/instances_train.json"))
    vertex_counts, ious = [], []
    for mask_image_id, polygon_image_id in zip(
        sorted(mask_dataset.imgs), sorted(polygon_dataset.imgs), strict=True
    ):
        for mask_annotation, polygon_annotation in zip(
            mask_dataset.imgToAnns[mask_image_id], polygon_dataset.imgToAnns[polygon_image_id], strict=True
        ):
            vertex_counts.append(sum(map(len, polygon_annotation["segmentation"])) // 2)
            ious.append(
                coco_mask.iou(
                    [mask_dataset.annToRLE(mask_annotation)],
                    [polygon_dataset.annToRLE(polygon_annotation)],
                    [0],
                ).item()
            )
    print(f"{len(vertex_counts)} objects, with a median of {np.median(vertex_counts):g} corners")
    print(f"IoU with the masks: mean {np.mean(ious):.3f}, lowest {min(ious):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
