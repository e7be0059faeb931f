"""Convert corrections to training targets. They add to the seeds, and never replace them."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from coseg.core import image_ops, masks
from coseg.core.classes import ClassEdits, RunClass
from coseg.core.instances import build_edit_lookup
from coseg.core.scene import Scene, Seeds
from coseg.core.structures import BACKGROUND, UNKNOWN, ClassId, ClassIndex
from coseg.method.class_matching import LabelMapGetter
from coseg.models.ridge import PatchTable, apply_coefficients, fit_label_scores

RIDGE_PENALTY = 0.5
MIN_NEW_CLASS_COSINE = 0.7  # between a component's mean token and a new class's, for it to change class


def build_correction_targets(
    run_classes: Sequence[RunClass],
    get_coarse_map: LabelMapGetter,
    edits: ClassEdits,
    correction_maps: Mapping[str, np.ndarray],
) -> tuple[list[RunClass], dict[str, np.ndarray], set[ClassIndex]]:
    """Convert `correction_maps` from class ids to class indices.

    Return `run_classes` extended by the classes that only corrections show; each image's target map; and
    the discovered classes that the user has replaced by a new class in some image.
    """
    seeded_count, run_classes, edit_lookup = len(run_classes), list(run_classes), build_edit_lookup(edits)
    targets, replaced_indices = {}, set[ClassIndex]()
    named_indices = {class_index for class_index, run_class in enumerate(run_classes, 1) if run_class.name}
    for key, correction_map in correction_maps.items():
        if (coarse_map := get_coarse_map(key)) is None:
            continue
        id_map = edit_lookup.map_labels(correction_map)
        uncorrected_map = image_ops.resize_label_map(coarse_map, id_map.shape)
        target = np.where(id_map == UNKNOWN, id_map, BACKGROUND)
        class_ids = sorted(set(image_ops.find_present_labels(id_map).tolist()) - {BACKGROUND, UNKNOWN})
        for class_id in class_ids:
            if not _find_class_indices(class_id, run_classes, edits):
                run_classes.append(RunClass(class_id))
            # Of the classes that are merged into this id, take the one that already covers most of it.
            candidates = _find_class_indices(class_id, run_classes, edits)
            pixel_counts = np.bincount(uncorrected_map[id_map == class_id], minlength=256)
            target[id_map == class_id] = candidates[pixel_counts[candidates].argmax()]
        # A class that is missing from one image is no negative example: the user may reject only that object.
        shown_indices = {
            index for class_id in class_ids for index in _find_class_indices(class_id, run_classes, edits)
        }
        absent_indices = [index for index in range(1, seeded_count + 1) if index not in shown_indices]
        target[np.isin(uncorrected_map, absent_indices) & (target <= seeded_count)] = UNKNOWN
        targets[key] = target
        is_new_class = (target > seeded_count) & (target != UNKNOWN)
        replaced_indices.update(find_replaced_labels(uncorrected_map, is_new_class).tolist())
    return run_classes, targets, replaced_indices - named_indices


def find_replaced_labels(label_map: np.ndarray, is_new_class: np.ndarray) -> np.ndarray:
    """Return the foreground labels of `label_map` that lie mostly under the bool map `is_new_class`."""
    covered_counts = np.bincount(label_map[is_new_class], minlength=256)
    is_replaced = 2 * covered_counts > np.bincount(label_map.ravel(), minlength=256)
    return np.flatnonzero(is_replaced[1:UNKNOWN]) + 1


def _find_class_indices(
    class_id: ClassId, run_classes: Sequence[RunClass], edits: ClassEdits
) -> list[ClassIndex]:
    """Return the indices of the `run_classes` that are published as `class_id`."""
    return [
        ClassIndex(class_index)
        for class_index, run_class in enumerate(run_classes, 1)
        if run_class.id and edits.resolve_id(run_class.id) == class_id
    ]


def propagate_new_classes(
    scenes: Sequence[Scene],
    seeds: Seeds,
    class_count: int,
    corrected_keys: Collection[str],
    replaced_indices: Collection[ClassIndex],
) -> Seeds:
    """Give the classes above the seeds' class count to the patches most similar to them. No others change.

    In `seeds`, a new class's other objects still have an old class. A class-balanced fit relabels them,
    unless they make up much of the old class or have another background. So a component of one of the
    `replaced_indices` changes class as a whole if it is similar to a new class, and less similar to what
    the corrected images keep of its old one.
    """
    patches, first_new_index = PatchTable(scenes), seeds.class_count + 1
    fractions = patches.compute_fractions([seeds.label_maps[scene.key] for scene in scenes], class_count + 1)
    coefficients = fit_label_scores(patches.features, fractions, np.ones(len(fractions)), 1.0, RIDGE_PENALTY)
    all_scores = apply_coefficients(patches.features, coefficients)
    is_corrected = np.array([scene.key in corrected_keys for scene in scenes])[patches.image_indices]
    embedding_width = scenes[0].features["token"].shape[-1]
    prototypes = image_ops.l2_normalise(
        fractions[is_corrected].T @ patches.features[is_corrected, :embedding_width]
    )
    seed_maps = dict(seeds.label_maps)
    for scene, patch_scores, grid_shape in zip(
        scenes, patches.split_by_image(all_scores), patches.grid_shapes, strict=True
    ):
        if scene.key in corrected_keys or scene.annotation:
            continue
        scores, seed_map = patch_scores.reshape(*grid_shape, -1), seed_maps[scene.key]
        patch_labels = image_ops.resize_label_map(seed_map, grid_shape)
        for class_index, component in masks.find_class_components(patch_labels):
            if class_index in replaced_indices:
                tokens = image_ops.l2_normalise(scene.features["token"][component.roi][component.pixels])
                mean_token = image_ops.l2_normalise(tokens.mean(0))
                min_cosine = max(MIN_NEW_CLASS_COSINE, prototypes[class_index] @ mean_token)
                if (prototypes[first_new_index:] @ mean_token).max() >= min_cosine:
                    scores[component.roi][component.pixels, :first_new_index] = -np.inf
        predicted_map = image_ops.resize_label_map(scores.argmax(-1).astype(np.uint8), seed_map.shape)
        seed_maps[scene.key] = np.where(predicted_map >= first_new_index, predicted_map, seed_map)
    return Seeds(class_count, seed_maps)
