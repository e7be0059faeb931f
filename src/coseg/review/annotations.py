"""An image's annotation, and the edits of its instances.

Annotations are immutable: an edit returns new instances, and an undo restores the earlier annotation.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal
from weakref import WeakKeyDictionary

from coseg.core import masks
from coseg.core.classes import ClassEdits
from coseg.core.masks import CroppedMask, subtract_masks
from coseg.core.structures import ClassId, Instance
from coseg.errors import CosegError
from coseg.formats.fingerprint import encode_mask_shape
from coseg.formats.labels.labelme import LabelMeShape
from coseg.objects.box_to_mask import partition_pixels

ReviewStatus = Literal["open", "draft", "accepted"]

InstanceRows = tuple[Instance[ClassId], ...]  # their class ids are those before any merge or drop

# Ids are never reused, so an id from a stale page cannot refer to another instance.
_instance_ids = itertools.count(1)
_encoded_shapes = WeakKeyDictionary[Instance[ClassId], LabelMeShape]()


@dataclass(frozen=True)
class ImageAnnotation:
    """The instances of one image, and its progress through the review."""

    instances: InstanceRows  # with disjoint masks
    state: ReviewStatus
    action_count: int = 0
    acceptance_order: int = 0  # rank among the accepted images, from 1; 0 if never accepted

    def list_visible_instances(self, class_edits: ClassEdits) -> InstanceRows:
        """Return the instances whose class is not dropped by `class_edits`."""
        return tuple(instance for instance in self.instances if class_edits.resolve_id(instance.category))


def assign_ids(instances: Iterable[Instance[ClassId]]) -> InstanceRows:
    return tuple(replace(instance, id=next(_instance_ids)) for instance in instances)


def create_instance(class_id: int, mask: CroppedMask) -> Instance[ClassId]:
    return Instance(ClassId(class_id), mask.box_xyxy, mask.pixels, id=next(_instance_ids))


def encode_shape(instance: Instance[ClassId]) -> LabelMeShape:
    """Return `instance` as a correction's shape. It is cached, since each edit saves every instance."""
    if instance not in _encoded_shapes:
        left, top, right, bottom = instance.box_xyxy
        _encoded_shapes[instance] = LabelMeShape(
            label=str(instance.category),
            shape_type="mask",
            points=[(left, top), (right - 1, bottom - 1)],
            mask=encode_mask_shape(instance.cropped_mask.pixels),
        )
    return _encoded_shapes[instance]


def get_instance(instances: InstanceRows, instance_id: int) -> Instance[ClassId]:
    for instance in instances:
        if instance.id == instance_id:
            return instance
    raise CosegError(f"the photo has no object with id {instance_id}; its objects may have changed")


def remove_instances(instances: InstanceRows, instance_ids: Collection[int]) -> InstanceRows:
    return tuple(instance for instance in instances if instance.id not in instance_ids)


def replace_instance(instances: InstanceRows, replacement: Instance[ClassId]) -> InstanceRows:
    """Substitute `replacement` for the instance with its id, or append it if there is none."""
    updated = tuple(replacement if instance.id == replacement.id else instance for instance in instances)
    return updated if replacement in updated else (*updated, replacement)


def replace_mask(instance: Instance[ClassId], mask: CroppedMask) -> Instance[ClassId]:
    """Return `instance` with the user's `mask`, so with a score of 1 and without its stale embedding."""
    return replace(instance, box_xyxy=mask.box_xyxy, mask=mask.pixels, score=1.0, embedding=None)


def insert_instance(instances: InstanceRows, new_instance: Instance[ClassId]) -> InstanceRows:
    """Append `new_instance`. Where masks overlap, the smaller occludes the larger, but none is removed."""
    overlapping = [new_instance]
    overlapping += [
        other for other in instances if _has_overlap(other.cropped_mask, new_instance.cropped_mask)
    ]
    full_masks = [instance.cropped_mask for instance in overlapping]
    area_order = sorted(range(len(full_masks)), key=lambda index: full_masks[index].area)
    for instance, visible_mask in zip(overlapping, partition_pixels(full_masks, area_order), strict=True):
        if visible_mask is None:
            raise CosegError("cannot add an object there: it or an overlapping object would have no pixels")
        instances = replace_instance(
            instances, replace(instance, box_xyxy=visible_mask.box_xyxy, mask=visible_mask.pixels)
        )
    return instances


def erase_pixels(instances: InstanceRows, mask: CroppedMask, instance_id: int | None = None) -> InstanceRows:
    """Subtract `mask` from the instance `instance_id`, or from all if None. Remove emptied instances."""
    remaining = []
    for instance in instances:
        if instance_id not in (None, instance.id) or not _has_overlap(instance.cropped_mask, mask):
            remaining.append(instance)
        elif difference := subtract_masks(instance.cropped_mask, mask):
            remaining.append(replace_mask(instance, difference))
    return tuple(remaining)


def extend_instance(
    instances: InstanceRows, target: Instance[ClassId], added_masks: Sequence[CroppedMask]
) -> InstanceRows:
    """Add `added_masks` to `target`, and subtract them from the other instances.

    The order of `instances` is preserved, and `target` is appended if it is new.
    """
    union = masks.merge_masks([target.cropped_mask, *added_masks])
    other_instances = erase_pixels(remove_instances(instances, [target.id]), union)
    instances_by_id = {instance.id: instance for instance in other_instances}
    instances_by_id[target.id] = replace_mask(target, union)
    return tuple(
        instances_by_id.pop(instance.id)
        for instance in (*instances, target)
        if instance.id in instances_by_id
    )


def _has_overlap(first_mask: CroppedMask, second_mask: CroppedMask) -> bool:
    box_xyxy = masks.intersect_boxes(first_mask.box_xyxy, second_mask.box_xyxy)
    if box_xyxy is None:
        return False
    return bool((first_mask.crop_to_box(box_xyxy) & second_mask.crop_to_box(box_xyxy)).any())
