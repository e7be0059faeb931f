"""Match a new run's classes to the registry, so that each keeps its id and name.

A class is matched by its name, or by the IoU of its coarse masks in a few images with the registry's
reference masks. That holds across presets, settings and versions.
"""

import base64
import dataclasses
import hashlib
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence

import numpy as np

from coseg.core import image_ops
from coseg.core.classes import (
    ClassEdits,
    ClassMapping,
    ClassRecord,
    ReferenceMasks,
    RunClass,
    is_automatic_name,
    make_automatic_name,
)
from coseg.core.structures import BACKGROUND, MAX_CLASSES, UNKNOWN, Foregrounds
from coseg.errors import CosegError

MAX_REFERENCE_MASKS = 24  # per class
REFERENCE_MASK_SHAPE = (32, 32)
MIN_IOU = 0.05
# Intersection over the smaller area, so that a class that splits or grows still matches.
MIN_CONTAINMENT = 0.5
DROPPED_CLASS_WEIGHT = 0.5  # a foreground that covers a dropped and a published class matches the latter

# Returns an image key's coarse map of this run's class indices, or None if the image is not in the set.
LabelMapGetter = Callable[[str], np.ndarray | None]


def extract_reference_masks(label_maps: Iterable[tuple[str, np.ndarray]]) -> dict[int, ReferenceMasks]:
    """Return each class's reference masks, from the first `(image key, label map)` pairs that show it."""
    reference_masks: dict[int, ReferenceMasks] = {}
    for key, label_map in label_maps:
        for value in set(image_ops.find_present_labels(label_map).tolist()) - {BACKGROUND, UNKNOWN}:
            if len(reference_masks.setdefault(value, {})) < MAX_REFERENCE_MASKS:
                bits = np.packbits(_downsample_mask(label_map == value))
                reference_masks[value][key] = base64.b64encode(bits.tobytes()).decode()
    return reference_masks


def _downsample_mask(mask: np.ndarray) -> np.ndarray:
    """Return a flat bool mask on the reference grid. The threshold is relative, so small objects remain."""
    coverage = image_ops.resize_array(mask.astype(np.float32), REFERENCE_MASK_SHAPE).ravel()
    return coverage > coverage.max() / 2


def match_classes(
    run_classes: Sequence[RunClass],
    get_label_map: LabelMapGetter,
    registry: Sequence[ClassRecord],
    edits: ClassEdits,
    correction_maps: Mapping[str, np.ndarray],
    annotated_keys: Container[str] = (),
) -> list[RunClass]:
    """Return `run_classes` with their ids in `registry`, matched by name or else by mask IoU.

    `correction_maps` are maps of class ids by image key. They show the classes that no run has found itself.
    The images with `annotated_keys` are compared first, since elsewhere a class is only extrapolated.
    """
    ids_by_index = _match_names(run_classes, get_label_map, registry, edits)
    named_ids = set(ids_by_index.values())
    registered_masks = {record.id: record.reference_masks for record in registry}
    annotated_masks = {
        class_id: {key: mask for key, mask in masks.items() if key in annotated_keys}
        for class_id, masks in registered_masks.items()
    }
    other_masks = {
        class_id: masks for class_id, masks in registered_masks.items() if not annotated_masks[class_id]
    }
    # A class that the user has just labelled is not one that they dropped or merged.
    has_labels = any(run_class.name for run_class in run_classes)
    for reference_masks in (annotated_masks, other_masks, extract_reference_masks(correction_maps.items())):
        unmatched_indices = [index for index in range(1, len(run_classes) + 1) if index not in ids_by_index]
        candidates = {
            class_id: masks
            for class_id, masks in reference_masks.items()
            if masks and class_id not in ids_by_index.values()
            if not has_labels or edits.resolve_id(class_id) == class_id
        }
        if unmatched_indices and candidates:
            ids_by_index |= _match_masks(unmatched_indices, candidates, get_label_map, edits)

    # Nor is it one that they gave another name. It is rejected only now, or it would take the next best id.
    names = {record.id: record.name for record in registry} | edits.names

    def get_class_id(class_index: int, label_name: str | None) -> int | None:
        class_id = ids_by_index.get(class_index)
        if class_id in named_ids or class_id not in names or not label_name:
            return class_id
        return class_id if is_automatic_name(label_name) or is_automatic_name(names[class_id]) else None

    return [
        dataclasses.replace(run_class, id=get_class_id(class_index, run_class.name))
        for class_index, run_class in enumerate(run_classes, 1)
    ]


def _match_names(
    run_classes: Sequence[RunClass],
    get_label_map: LabelMapGetter,
    registry: Sequence[ClassRecord],
    edits: ClassEdits,
) -> dict[int, int]:
    """Return the class id of each class index whose name in the labels is known."""
    label_names = [(record.id, record.name) for record in registry]
    edited_names = sorted(edits.names.items(), key=lambda pair: edits.resolve_id(pair[0]) != pair[0])
    aliases = [(record.id, alias) for record in registry for alias in record.aliases]
    known_names = [*label_names, *edited_names, *aliases]  # in order of precedence
    names_by_index = {
        index: run_class.name for index, run_class in enumerate(run_classes, 1) if run_class.name
    }
    reference_masks = {record.id: record.reference_masks for record in registry}
    ids_by_index: dict[int, int] = {}

    # After names were swapped or reused, a name has meant several classes, and the masks decide.
    for class_index, name in names_by_index.items():
        class_ids = {class_id for class_id, known_name in known_names if known_name == name}
        if len(class_ids) > 1 and (unmatched_ids := class_ids - set(ids_by_index.values())):
            candidates = {class_id: reference_masks.get(class_id, {}) for class_id in unmatched_ids}
            ids_by_index |= _match_masks([class_index], candidates, get_label_map, edits)
    for normalise_name in (str, str.casefold):
        for class_id, known_name in known_names:
            for class_index, name in names_by_index.items():
                if (
                    normalise_name(name) == normalise_name(known_name)
                    and class_index not in ids_by_index
                    and class_id not in ids_by_index.values()
                ):
                    ids_by_index[class_index] = class_id
    # Labels made before and after a rename call one class by two names.
    synonyms = {name: class_id for class_id, name in (*label_names, *reversed(edited_names))}
    return {
        index: synonyms[name] for index, name in names_by_index.items() if name in synonyms
    } | ids_by_index


def _match_masks(
    class_indices: list[int],
    candidates: dict[int, ReferenceMasks],
    get_label_map: LabelMapGetter,
    edits: ClassEdits,
) -> dict[int, int]:
    """Match `class_indices` one to one with the ids in `candidates`, maximising their pooled IoU."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and a first run does not need it

    intersection, reference_area, current_area = np.zeros((3, len(class_indices), len(candidates)))
    for column, reference_masks in enumerate(candidates.values()):
        for key, encoded_mask in reference_masks.items():
            if (label_map := get_label_map(key)) is not None:
                reference = np.unpackbits(np.frombuffer(base64.b64decode(encoded_mask), np.uint8)) > 0
                masks = np.array([_downsample_mask(label_map == index) for index in class_indices])
                intersection[:, column] += (masks & reference).sum(1)
                reference_area[:, column] += reference.sum()
                current_area[:, column] += masks.sum(1)
    iou = intersection / np.maximum(reference_area + current_area - intersection, 1)
    iou *= (iou >= MIN_IOU) & (intersection >= MIN_CONTAINMENT * np.minimum(reference_area, current_area))
    iou *= [1.0 if edits.resolve_id(class_id) else DROPPED_CLASS_WEIGHT for class_id in candidates]
    pairs = zip(*linear_sum_assignment(iou, maximize=True), strict=True)
    return {class_indices[row]: list(candidates)[column] for row, column in pairs if iou[row, column]}


def count_recurring_classes(registry: Sequence[ClassRecord], image_keys: Container[str]) -> int:
    """Return how many of the classes that `k: auto` last found still recur among `image_keys`."""
    return sum(
        sum(key in image_keys for key in record.reference_masks) >= min(2, len(record.reference_masks))
        for record in registry
        if record.is_discovered and record.reference_masks
    )


def assign_class_ids(
    run_classes: Sequence[RunClass],
    foregrounds: Iterable[Foregrounds],
    registry: Sequence[ClassRecord] = (),
    edits: ClassEdits | None = None,
    corrected_ids: Collection[int] = (),
    is_discovered: bool = False,
) -> tuple[ClassMapping, list[ClassRecord]]:
    """Give each of `run_classes` an id and a name. Return the mapping and the updated `registry`.

    `foregrounds` has an item for each image, and orders new classes by frequency. `corrected_ids` are the
    classes that corrections show. `is_discovered` says whether `k: auto` chose `run_classes`.
    """
    edits = edits or ClassEdits()
    unregistered_ids = edits.names.keys() - {record.id for record in registry}  # added since the last run
    class_ids = _allocate_ids(run_classes, foregrounds, registry, {*corrected_ids, *unregistered_ids})
    mapping = _build_mapping(run_classes, class_ids, registry, edits, corrected_ids)
    registry = _update_registry(registry, run_classes, class_ids, mapping, is_discovered)
    return _add_fingerprints(mapping, registry), registry


def adopt_model_classes(
    model_mapping: ClassMapping,
    registry: Sequence[ClassRecord],
    edits: ClassEdits,
    corrected_ids: Collection[int],
) -> tuple[ClassMapping, list[ClassRecord]]:
    """Return the mapping and the updated `registry` for an applied model, whose classes keep their ids."""
    run_classes = [RunClass(class_id, name) for class_id, name in model_mapping.names.items()]
    edited_mapping, registry = assign_class_ids(run_classes, (), registry, edits, corrected_ids)
    label_ids = {
        name: edits.resolve_id(class_id) for name, class_id in model_mapping.ids_by_label_name.items()
    }
    registry = [
        dataclasses.replace(record, fingerprint=model_mapping.fingerprints.get(record.id, ""))
        if record.id in model_mapping.names
        else record
        for record in registry
    ]
    class_ids = list(map(edits.resolve_id, model_mapping.class_ids))
    mapping = dataclasses.replace(edited_mapping, class_ids=class_ids, ids_by_label_name=label_ids)
    return _add_fingerprints(mapping, registry), registry


def allocate_class_id(registry: Sequence[ClassRecord], reserved_ids: Collection[int]) -> int:
    """Return the lowest class id that is in neither `registry` nor `reserved_ids`."""
    free_ids = set(range(1, MAX_CLASSES + 1)) - {record.id for record in registry} - set(reserved_ids)
    if not free_ids:
        raise CosegError(f"this output folder has used all {MAX_CLASSES} class ids; choose a new one")
    return min(free_ids)


def _add_fingerprints(mapping: ClassMapping, registry: Sequence[ClassRecord]) -> ClassMapping:
    fingerprints = {
        record.id: record.fingerprint
        for record in registry
        if record.id in mapping.names and record.fingerprint
    }
    return dataclasses.replace(mapping, fingerprints=fingerprints)


def _sort_by_frequency(foregrounds: Iterable[Foregrounds], class_count: int) -> list[int]:
    """Return the class indices 1..`class_count`, by descending image count and then by total area."""
    image_counts, total_areas = np.zeros(class_count + 1), np.zeros(class_count + 1)
    for image_foregrounds in foregrounds:
        areas = np.bincount(image_foregrounds.class_indices, image_foregrounds.areas, class_count + 1)
        image_counts, total_areas = image_counts + (areas > 0), total_areas + areas
    return (1 + np.lexsort((-total_areas[1:], -image_counts[1:]))).tolist()


def _allocate_ids(
    run_classes: Sequence[RunClass],
    foregrounds: Iterable[Foregrounds],
    registry: Sequence[ClassRecord],
    reserved_ids: Collection[int],
) -> list[int]:
    """Return an id for each of `run_classes`. New ids follow the labels' order, or else the frequency."""
    ids_by_index = {
        index: run_class.id for index, run_class in enumerate(run_classes, 1) if run_class.id is not None
    }
    class_indices = range(1, len(run_classes) + 1)
    has_unnamed_new_classes = len(ids_by_index) < len(run_classes) and not any(
        run_class.name for run_class in run_classes
    )
    order = _sort_by_frequency(foregrounds, len(run_classes)) if has_unnamed_new_classes else class_indices
    for class_index in order:
        if class_index not in ids_by_index:
            run_class, used_ids = run_classes[class_index - 1], {*ids_by_index.values(), *reserved_ids}
            # An earlier call on the same seeds may already have registered the class.
            registered_ids = (
                record.id
                for record in registry
                if (record.reference_masks, record.name)
                == (run_class.reference_masks, run_class.name or record.name)
                and record.id not in used_ids
            )
            ids_by_index[class_index] = next(registered_ids, None) or allocate_class_id(registry, used_ids)
    return [ids_by_index[class_index] for class_index in class_indices]


def _build_mapping(
    run_classes: Sequence[RunClass],
    class_ids: Sequence[int],
    registry: Sequence[ClassRecord],
    edits: ClassEdits,
    corrected_ids: Collection[int],
) -> ClassMapping:
    """Apply `edits` to `class_ids`, those of `run_classes`, and name them and `corrected_ids` uniquely."""
    label_names = [
        (class_id, run_class.name)
        for class_id, run_class in zip(class_ids, run_classes, strict=True)
        if run_class.name
    ]
    preferred_names = {record.id: record.name for record in registry} | dict(label_names) | edits.names
    names: dict[int, str] = {}
    for class_id in sorted(set(map(edits.resolve_id, [*class_ids, *corrected_ids])) - {BACKGROUND}):
        name = preferred_names.get(class_id) or make_automatic_name(class_id)
        names[class_id] = f"{name} ({class_id})" if name in names.values() else name
    label_ids = {name: edits.resolve_id(class_id) for class_id, name in label_names}
    redirects = {class_id: edits.resolve_id(class_id) for class_id in sorted({*edits.merged, *edits.dropped})}
    return ClassMapping(list(map(edits.resolve_id, class_ids)), names, label_ids, redirects=redirects)


def _update_registry(
    registry: Sequence[ClassRecord],
    run_classes: Sequence[RunClass],
    class_ids: Sequence[int],
    mapping: ClassMapping,
    is_discovered: bool,
) -> list[ClassRecord]:
    """Return `registry` with this run's classes. No record is ever removed, so no id is ever reused."""
    old_records = {record.id: record for record in registry}
    run_classes_by_id: dict[int, RunClass] = {}
    for class_id, run_class in zip(class_ids, run_classes, strict=True):
        # Of two names for one class, the registered one stays, or else the first.
        has_registered_name = class_id in old_records and run_class.name == old_records[class_id].name
        if class_id not in run_classes_by_id or has_registered_name:
            run_classes_by_id[class_id] = run_class
    # Derived from the content, so that repeating a run repeats its fingerprints.
    salt = repr([sorted(run_class.reference_masks.items()) for run_class in run_classes])
    new_records = []
    for class_id in sorted({*old_records, *run_classes_by_id, *mapping.names} - {BACKGROUND}):
        old_record = old_records.get(class_id, ClassRecord(class_id, make_automatic_name(class_id)))
        run_class = run_classes_by_id.get(class_id, RunClass(class_id))
        name = run_class.name or old_record.name
        published_name = mapping.names.get(class_id, name)
        fingerprint = hashlib.sha256(ascii((class_id, published_name, salt)).encode()).hexdigest()[:16]
        new_records.append(
            ClassRecord(
                class_id,
                name,
                sorted({*old_record.aliases, published_name}),
                run_class.reference_masks or old_record.reference_masks,
                is_discovered and bool(run_class.reference_masks),
                old_record.fingerprint or fingerprint,
            )
        )
    return new_records
