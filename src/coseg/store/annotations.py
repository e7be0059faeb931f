"""Labels and corrections as the entries of an archive."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from coseg.core import image_ops
from coseg.core.instances import Instances
from coseg.core.masks import CroppedMask, pack_masks, unpack_masks
from coseg.core.scene import find_annotated_labels, resize_annotation
from coseg.core.structures import Annotation, Arrays, ClassId


def pack_annotation(annotation: Annotation, working_side: int) -> Arrays:
    """Serialise `annotation` at full resolution, for the export, and at `working_side` for training."""
    resized = resize_annotation(annotation, working_side)
    arrays = {
        "classes": find_annotated_labels(annotation),
        "full_mask": image_ops.encode_label_map(annotation.mask),
        "mask": image_ops.encode_label_map(resized.mask),
        "boxes": resized.boxes,
        "points": np.array(resized.points, np.int32).reshape(-1, 3),
    }
    if not annotation.is_exhaustive:
        arrays["example"] = np.array(True)
    if annotation.instances is None:
        return arrays
    rows = [
        (instance.category, instance.mask is not None, *instance.box_xyxy)
        for instance in annotation.instances
    ]
    masks = [instance.cropped_mask for instance in annotation.instances if instance.mask is not None]
    return arrays | pack_masks(masks, "outline_") | {"drawn": np.array(rows, np.int32).reshape(-1, 6)}


@dataclass(frozen=True)
class StoredAnnotation[Category: int]:
    """A view of an entry of `pack_annotation`, which reads each part on demand."""

    arrays: Mapping[str, np.ndarray]

    @property
    def categories(self) -> np.ndarray:
        """The categories that it has an example of, BACKGROUND included."""
        return self.arrays["classes"]

    @property
    def has_instances(self) -> bool:
        """Whether it lists instances, which scribbles do not."""
        return "drawn" in self.arrays

    @property
    def is_exhaustive(self) -> bool:
        """False for an example image, which may hold other instances than those listed."""
        return "example" not in self.arrays

    @property
    def has_points(self) -> bool:
        return len(self.arrays["points"]) > 0

    @property
    def is_draft(self) -> bool:
        """Whether it is a correction that is published but not trained on."""
        return "draft" in self.arrays

    def read_label_map(self) -> np.ndarray:
        """Return the label map at full resolution."""
        return image_ops.decode_image(self.arrays["full_mask"])

    def read_working_annotation(self) -> Annotation:
        points = tuple(map(tuple, self.arrays["points"].tolist()))
        label_map = image_ops.decode_image(self.arrays["mask"])
        return Annotation(label_map, self.arrays["boxes"], points, is_exhaustive=self.is_exhaustive)

    def read_instances(self, image_shape: image_ops.Shape) -> Instances[Category]:
        """Return the instances at full resolution, which is `image_shape`. Requires `has_instances`."""
        rows, stored_masks = self.arrays["drawn"], iter(unpack_masks(self.arrays, "outline_"))
        masks = [
            next(stored_masks) if has_mask else CroppedMask.from_box(tuple(box))
            for _, has_mask, *box in rows.tolist()
        ]
        return Instances(image_shape, masks, categories=rows[:, 0], is_box=rows[:, 1] == 0)


@dataclass(frozen=True)
class ResolvedCorrection:
    """A correction with its boxes and points segmented, in class ids from before any merge or drop."""

    label_map: np.ndarray  # at the working size
    instances: Instances[ClassId]  # at full resolution: its shapes, and then the objects under its points

    def to_arrays(self) -> dict[str, Any]:
        return {
            "label_map": image_ops.encode_label_map(self.label_map),
            **self.instances.to_arrays("instances_"),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> ResolvedCorrection:
        return cls(image_ops.decode_image(arrays["label_map"]), Instances.from_arrays(arrays, "instances_"))
