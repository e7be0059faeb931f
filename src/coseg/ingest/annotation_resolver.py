"""Decide which annotation of an image applies, and convert it to the categories that each stage needs.

    the image has                       training uses                                the export publishes
    a correction in the sample          the correction                               the correction
    a correction outside the sample     its labels, if any, but not their instances  the correction
    a draft correction                  its labels, if any                           the correction
    labels alone                        its labels                                   its labels

Examples are stored among the labels, as annotations that are not exhaustive.

Labels are stored in class indices, and corrections in class ids. Each is converted at most once on its way to
a stage: corrections to indices for training, and labels to ids for the export.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from coseg.core.instances import ClassLookup, GroundTruth, Instances, build_edit_lookup, build_id_lookup
from coseg.core.masks import rescale_mask
from coseg.core.scene import MaskEstimate, Scene, make_background_unknown, make_mask_annotation
from coseg.core.structures import BACKGROUND, ClassId, ClassIndex
from coseg.store.annotation_report import load_annotation_report
from coseg.store.annotations import ResolvedCorrection, StoredAnnotation
from coseg.store.artifacts import ArtifactStore


class AnnotationResolver:
    def __init__(self, store: ArtifactStore) -> None:
        self._store = store

    @cached_property
    def labels(self) -> dict[str, StoredAnnotation[ClassIndex]]:
        return {key: StoredAnnotation(entry) for key, entry in self._store.label_entries.items()}

    @cached_property
    def corrections(self) -> dict[str, StoredAnnotation[ClassId]]:
        return {key: StoredAnnotation(entry) for key, entry in self._store.correction_entries.items()}

    def segment_prompts(self) -> None:
        """Segment the labels' points and the corrections' boxes and points, once for all later stages."""
        from coseg.refinement.point_prompts import expand_points  # only this stage needs the graph cut

        get_scene = self._store.get_unannotated_scene
        expanded_labels = (
            (key, expand_points(get_scene(key), labels.read_working_annotation()))
            for key, labels in self.labels.items()
            if labels.has_points
        )
        corrections = ((key, self._resolve_correction(key)) for key in self.corrections)
        self._store.save_segmented_prompts(expanded_labels, corrections)

    def _resolve_correction(self, key: str) -> ResolvedCorrection:
        from coseg.refinement.point_prompts import segment_correction

        correction, image_shape = self.corrections[key], self._store.get_image_shape(key)
        scene = self._store.get_unannotated_scene(key)
        label_map, prompted = segment_correction(scene, correction.read_working_annotation())
        masks = [rescale_mask(mask, prompted.image_shape, image_shape) for mask in prompted.masks]
        instances = correction.read_instances(image_shape).concatenate(
            prompted.replace_masks(masks, image_shape)
        )
        return ResolvedCorrection(label_map, instances)

    def list_training_classes(self) -> tuple[Mapping[str, np.ndarray], Mapping[str, np.ndarray]]:
        """Return, by key, the class indices that the labels show, and the class ids that corrections show."""
        return (
            {key: labels.categories for key, labels in self.labels.items()},
            {
                key: correction.categories
                for key, correction in self.corrections.items()
                if not correction.is_draft
            },
        )

    def get_uncorrected_scene(self, key: str) -> Scene:
        """Return the scene with its labels, as if nothing had been corrected."""
        scene = self._store.get_unannotated_scene(key)
        if key not in self.labels:
            return scene
        annotation = self.labels[key].read_working_annotation()
        scene = dataclasses.replace(scene, annotation=annotation)
        return (
            scene.replace_annotation_mask(self._store.read_expanded_labels(key))
            if annotation.points
            else scene
        )

    def get_scene(self, key: str) -> Scene:
        """Return the scene with the annotation that the region segmenter trains on, in class indices."""
        if (target := self._store.read_correction_target(key)) is None:
            return self.get_uncorrected_scene(key)
        return dataclasses.replace(
            self._store.get_unannotated_scene(key), annotation=make_mask_annotation(target)
        )

    def make_estimate_lookup(self, source: str) -> Callable[[str], tuple[Scene, MaskEstimate]]:
        """Return a lookup of each image's scene and its estimate in `source`; see `open_estimates`."""
        get_estimate = self._store.open_estimates(source)
        return lambda key: (self.get_scene(key), get_estimate(key))

    def is_annotated(self, key: str) -> bool:
        return key in self.labels or key in self.corrections

    def is_example(self, key: str) -> bool:
        """Return whether the image `key` is published as an example image. A corrected image is not.

        That includes the labels that the detector reports as partial, so training must not depend on it.
        """
        if key not in self.labels or key in self.corrections:
            return False
        return not self.labels[key].is_exhaustive or key in self._partial_keys

    def is_labelled(self, key: str) -> bool:
        """Return whether the image `key` has a correction, or labels that are not examples."""
        return self.is_annotated(key) and not self.is_example(key)

    def is_fully_annotated(self, key: str) -> bool:
        """Return whether the user has annotated all the instances of the image `key`."""
        return key in self.corrections or (self.is_labelled(key) and self.labels[key].has_instances)

    def has_training_instances(self, key: str) -> bool:
        if key in self._store.initial_state.correction_targets:
            return True
        is_overridden = key in self.corrections and not self.corrections[key].is_draft
        return not is_overridden and key in self.labels and self.labels[key].has_instances

    def has_exhaustive_instances(self, key: str) -> bool:
        """Return whether the training instances of `key` were given as all that the image has."""
        is_corrected = key in self._store.initial_state.correction_targets
        return is_corrected or (self.has_training_instances(key) and self.labels[key].is_exhaustive)

    def get_training_instances(self, key: str) -> Instances[ClassIndex] | None:
        """Return the full-resolution instances to train on, or None for an image that is not trained on.

        Those of an example image are its boxes and masks, possibly none.
        """
        if key in self._store.initial_state.correction_targets:
            return self._index_lookup.map_instances(self._store.read_resolved_correction(key).instances)
        if self.has_training_instances(key):
            return self.labels[key].read_instances(self._store.get_image_shape(key))
        return None

    def get_ground_truth(self, key: str) -> GroundTruth | None:
        """Return what the export publishes of the user's annotation, if the image `key` has one."""
        if key in self.corrections:
            edit_lookup = build_edit_lookup(self._store.class_edits)
            resolved = self._store.read_resolved_correction(key)
            return GroundTruth(
                edit_lookup.map_labels(self.corrections[key].read_label_map()),
                edit_lookup.map_instances(resolved.instances),
                edit_lookup.map_labels(resolved.label_map),
            )
        if key not in self.labels:
            return None
        labels, id_lookup, instances = self.labels[key], build_id_lookup(self._store.class_mapping), None
        if labels.has_instances:  # dropped ones keep their rows, which match the detector's `prompt_masks`
            rows = labels.read_instances(self._store.get_image_shape(key))
            instances = id_lookup.map_instances(rows, keep_dropped=True)
        label_map, is_example = labels.read_label_map(), self.is_example(key)
        if is_example and labels.is_exhaustive:
            label_map = make_background_unknown(label_map)
        return GroundTruth(id_lookup.map_labels(label_map), instances, is_exhaustive=not is_example)

    @cached_property
    def _partial_keys(self) -> frozenset[str]:
        return load_annotation_report(self._store.output_directory).partial_keys

    @cached_property
    def _index_lookup(self) -> ClassLookup[ClassId, ClassIndex]:
        """Maps a correction's id to the first class index that is published under the same id as it."""
        edits, indices = self._store.class_edits, dict[int, int]()
        for class_index, run_class in enumerate(self._store.initial_state.run_classes, 1):
            if run_class.id and (published_id := edits.resolve_id(run_class.id)):
                indices.setdefault(published_id, class_index)
        return ClassLookup(
            [indices.get(published_id, BACKGROUND) for published_id in edits.build_lookup_table()]
        )
