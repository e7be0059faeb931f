"""Synthetic images of small touching discs in two classes of the same colour: plain and striped."""

import json

import cv2
import numpy as np
from PIL import Image

IMAGE_SHAPE = (224, 320)
DISC_RADIUS = 15
CLASS_NAMES = ["plain", "striped"]


def make_disc_dataset(directory, image_count=6, labelled_count=2):
    """Write photos/ and two COCO files of boxes to `directory`, and return it.

    truth.json covers all `image_count` images, and labels.json the first `labelled_count`.
    """
    (directory / "photos").mkdir(parents=True)
    rng, images, annotations = np.random.default_rng(0), [], []
    for image_id in range(image_count):
        pixels = cv2.GaussianBlur(rng.normal(size=IMAGE_SHAPE), (0, 0), 3)[..., None] * 90 + (95, 120, 100)
        for left, top in ((40, 40), (180, 70), (60, 150)):
            for disc_index in range(3):
                x = left + disc_index * (2 * DISC_RADIUS - 2) + 5 * image_id
                y = top + int(rng.integers(-5, 6))
                ys, xs = np.mgrid[: IMAGE_SHAPE[0], : IMAGE_SHAPE[1]]
                class_index = int(rng.integers(2))
                depth = 1 - ((xs - x) ** 2 + (ys - y) ** 2) / DISC_RADIUS**2
                shade = (0.55 + 0.45 * np.sqrt(depth.clip(0))) * (
                    1 - 0.4 * class_index * ((xs + ys) // 4 % 2)
                )
                pixels[depth > 0] = shade[depth > 0, None] * (250, 130, 70)
                box_xywh = [
                    x - DISC_RADIUS + 1,
                    y - DISC_RADIUS + 1,
                    2 * DISC_RADIUS - 1,
                    2 * DISC_RADIUS - 1,
                ]
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": class_index + 1,
                        "bbox": box_xywh,
                    }
                )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"photos/{image_id}.png")
        images.append(
            {
                "id": image_id,
                "file_name": f"{image_id}.png",
                "height": IMAGE_SHAPE[0],
                "width": IMAGE_SHAPE[1],
            }
        )
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(CLASS_NAMES, 1)]
    for name, subset_size in (("truth", image_count), ("labels", labelled_count)):
        subset_annotations = [
            annotation for annotation in annotations if annotation["image_id"] < subset_size
        ]
        document = {
            "images": images[:subset_size],
            "annotations": subset_annotations,
            "categories": categories,
        }
        (directory / f"{name}.json").write_text(json.dumps(document))
    return directory
