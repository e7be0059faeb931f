"""The public result of `Model.predict` for one image, with its overlay and conversions."""

from __future__ import annotations  # or `inspect.signature` fails on the names imported for typing alone

import io
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image

from coseg.core.instances import Segmentation
from coseg.core.masks import CroppedMask
from coseg.core.structures import BoxXYWH, ClassNames
from coseg.errors import CosegError
from coseg.formats.results.encoding import LABEL_COLOURS

if TYPE_CHECKING:
    import supervision

MAX_NOTEBOOK_SIDE = 800  # pixels
_CONTOUR_WIDTH_DIVISOR = 400  # of the image's long side


@dataclass(frozen=True, eq=False)
class PredictedInstance:
    """The public view of one row of `Instances`."""

    id: int  # unique within the image, from 1
    class_id: int
    name: str  # of the class
    box: BoxXYWH
    score: float  # 0..1
    cropped_mask: CroppedMask = field(repr=False)
    _image_shape: tuple[int, ...] = field(repr=False)

    @property
    def mask(self) -> np.ndarray:
        """The (H, W) bool mask at the size of the image. Each access allocates a new array."""
        mask = np.zeros(self._image_shape, bool)
        mask[self.cropped_mask.roi] = self.cropped_mask.pixels
        return mask


class Prediction:
    """The segmentation of one image. A notebook displays it as its overlay.

    `image` is the upright (H, W, 3) RGB array, `mask` its (H, W) uint8 label map of class ids, `objects` its
    instances, and `names` the class names by id.
    """

    def __init__(self, image: np.ndarray, segmentation: Segmentation, class_names: ClassNames) -> None:
        self.image = image
        self.mask = segmentation.mask
        self.names = dict(class_names)
        self.confidence = round(segmentation.confidence, 4)
        self.objects = [
            PredictedInstance(
                instance_id,
                instance.category,
                class_names[instance.category],
                instance.cropped_mask.box_xywh,
                round(instance.score, 4),
                instance.cropped_mask,
                image.shape[:2],
            )
            for instance_id, instance in enumerate(segmentation.instances, 1)
        ]

    def overlay(self, opacity: float = 0.5) -> Image.Image:
        """Draw each instance on the image in its class's colour: a contour, and a fill of `opacity` 0..1."""
        canvas = self.image.copy()
        contour_width = max(1, max(self.mask.shape) // _CONTOUR_WIDTH_DIVISOR)
        kernel = np.ones((2 * contour_width + 1,) * 2, np.uint8)
        for instance in self.objects:
            crop, mask = canvas[instance.cropped_mask.roi], instance.cropped_mask.pixels.astype(np.uint8)
            colour = np.frombuffer(LABEL_COLOURS[instance.class_id], np.uint8)
            is_interior = cv2.erode(mask, kernel, borderValue=(0,)) > 0
            crop[is_interior] = (1 - opacity) * crop[is_interior] + opacity * colour
            crop[(mask > 0) & ~is_interior] = colour
        return Image.fromarray(canvas)

    def to_supervision(self) -> supervision.Detections:
        """Convert `objects` to detections, with the class names in `data["class_name"]`."""
        try:
            import supervision
        except ImportError:
            raise CosegError(
                "to_supervision needs the supervision package: pip install supervision"
            ) from None
        instances = self.objects
        boxes_xywh = np.array([instance.box for instance in instances], np.float32).reshape(-1, 4)
        return supervision.Detections(
            xyxy=np.hstack([boxes_xywh[:, :2], boxes_xywh[:, :2] + boxes_xywh[:, 2:]]),
            mask=np.array([instance.mask for instance in instances], bool).reshape(-1, *self.mask.shape),
            confidence=np.array([instance.score for instance in instances], np.float32),
            class_id=np.array([instance.class_id for instance in instances], int),
            data={"class_name": np.array([instance.name for instance in instances], str)},
        )

    def _repr_png_(self) -> bytes:
        overlay, buffer = self.overlay(), io.BytesIO()
        overlay.thumbnail((MAX_NOTEBOOK_SIDE, MAX_NOTEBOOK_SIDE))
        overlay.save(buffer, "PNG")
        return buffer.getvalue()

    def __repr__(self) -> str:
        class_counts = Counter(instance.name for instance in self.objects)
        return f"<Prediction {dict(class_counts)}, confidence {self.confidence:.2f}>"
