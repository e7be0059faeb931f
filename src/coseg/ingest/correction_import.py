"""Resolve the user's corrections of each image and class, and save them for the stages.

Labels, LabelMe edits and review corrections follow one rule: the newest wins, a correction that loses moves
to `corrections/superseded`, and the run names the image. Examples never win over a correction.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coseg.config import Config, ensure_list
from coseg.core.classes import ClassEdits, ClassMapping
from coseg.core.structures import ImageRecord
from coseg.core.text import format_count, format_truncated_list
from coseg.errors import CosegError
from coseg.formats.labels import labelme
from coseg.formats.labels.parsing import wrap_file_errors
from coseg.ingest import label_import
from coseg.ingest.edited_exports import ClassResolver, ExportEdit, find_edits
from coseg.ingest.label_import import ScannedLabels
from coseg.io import files, paths
from coseg.io.archive import save_archive
from coseg.objects.inputs import SizeStatistics
from coseg.store import class_registry, corrections
from coseg.store.annotation_history import EXAMPLE_PREFIX, AnnotationHistory, load_history, save_history
from coseg.store.annotations import pack_annotation
from coseg.store.applied_model import check_model_classes
from coseg.store.corrections import Correction, ImageIndex
from coseg.store.saved_model import read_model_description


@dataclass(frozen=True)
class ImportedCorrections:
    """The corrections' part of the plan."""

    training_sha256: str  # changes with what the corrections contribute to training
    file_checksums: dict[str, str]  # of the corrections in use, by path in the output directory
    class_ids: list[int]  # the classes that corrections show, or that the user added
    class_edits: ClassEdits


class CorrectionImport:
    """Construction reads and validates, and changes no correction of an existing output directory."""

    def __init__(
        self,
        output_directory: Path,
        config: Config,
        previous_run: Mapping[str, Any] | None,
        previous_model: str | None,
        images: Mapping[str, ImageRecord],
        labels: ScannedLabels,
    ) -> None:
        """`previous_run` is a provenance, `previous_model` the stored `model`; `images` are by key."""
        assert config.photos
        self._directory, self._config, self._images, self._labels = output_directory, config, images, labels
        self._labelled_paths = {images[key].path for key in labels.checksums.keys() - labels.example_keys}
        self.warnings: list[str] = []  # valid for as long as the inputs are unchanged
        self.changes: list[str] = []  # what this scan did

        records, results_directory = list(images.values()), output_directory
        self._previous_run = previous_run
        if not previous_run and config.repeats:
            self._previous_run = _copy_corrections(config.repeats, output_directory, records)
            results_directory = config.repeats.parent
        self._registry = class_registry.recover_registry(
            output_directory, self._previous_run, results_directory
        )
        if previous_run and previous_run["config"]["photos"] == str(config.photos):
            self._registry = class_registry.rekey_reference_masks(
                self._registry, previous_run["inputs"], records
            )
        self._published = corrections.hash_published_corrections(self._previous_run or {})
        history = load_history(output_directory)
        self._history, self._has_history = history or AnnotationHistory(), history is not None
        self._edits = corrections.load_class_edits(output_directory)

        self._index = ImageIndex(config.photos, records, (previous_run or {}).get("inputs", {}).values())
        self._stored = corrections.load_corrections(output_directory)
        matches = corrections.match_corrections(self._stored, self._index)
        self._files = {image.path: file for file, image in matches.items()}  # each image's correction
        self._exports = self._find_exports()
        if config.model and previous_model and (self._stored or self._exports or self._edits != ClassEdits()):
            models = config.model, Path(previous_model)
            check_model_classes(output_directory, *models, self._registry, self._edits)
        self._label_changes = self._compare_labels()
        label_import.check_label_names(labels, self._label_changes, self._registry, self._edits)

    def _compare_labels(self) -> label_import.LabelChanges:
        history, previous = self._history, self._previous_run or {"config": {}}
        labels, known_sources = self._labels, history.sources
        if known_sources is None:
            is_repeat = previous.get("label_files_sha256") == labels.files_sha256
            known_labels = labels.sources if is_repeat else ensure_list(previous["config"].get("labels"))
            known_examples = (
                labels.example_sources if is_repeat else ensure_list(previous["config"].get("examples"))
            )
            known_sources = [*known_labels, *(EXAMPLE_PREFIX + source for source in known_examples)]
        # A source is known by either form of its path, so that moving the project does not make it new.
        label_spellings, example_spellings = (
            [(prefix + source, prefix + os.path.relpath(source, self._directory)) for source in sources]
            for prefix, sources in (("", labels.sources), (EXAMPLE_PREFIX, labels.example_sources))
        )
        has_new_labels = any(map(set(known_sources).isdisjoint, label_spellings))
        has_new_examples = any(map(set(known_sources).isdisjoint, example_spellings))
        history.sources = [path for pair in (*label_spellings, *example_spellings) for path in pair]
        changes = label_import.compare_labels(labels, history, self._images, has_new_labels, has_new_examples)
        if not self._has_history:  # the corrections were made on top of the sources that are not new
            changes.changed_keys.intersection_update(
                key
                for key in labels.checksums
                if has_new_labels or (has_new_examples and key in labels.example_keys)
            )
        return changes

    def _find_exports(self) -> list[ExportEdit]:
        """Return the edited exports to import, the oldest first."""
        exports, sources = [], self._config.edits
        imported = self._history.exports
        for edit in find_edits(self._directory, sources, self._index, imported, self._stored.values()):
            if edit.image is None and edit.is_new:
                self.warnings.append(
                    f"Did not use {edit.source}: its photo is missing, or has changed since it was edited."
                )
            # An edit that was imported before is older than whatever else describes its image.
            if edit.image and (
                edit.is_new or not (edit.image.path in self._files or edit.image.path in self._labelled_paths)
            ):
                exports.append(edit)
            imported |= {edit.history_key: edit.document.digest} if edit.image else {}
        if sources and not (exports or self._stored or imported):
            raise CosegError(f"No corrections found in {sources[0]}: {labelme.NO_EDITS_MESSAGE}")
        return sorted(exports, key=lambda edit: edit.modification_time)

    def resolve_precedence(self) -> None:
        """Store the new edits, supersede the older corrections, and update the classes."""
        changes = self._label_changes
        self._registry, renames = label_import.rename_classes(self._registry, self._edits, changes.new_names)
        self.changes += renames
        self.changes += label_import.restore_dropped_classes(
            self._labels, changes, self._registry, self._edits, self._directory / paths.CLASS_EDITS
        )
        self._follow_model_redirects()
        self._report_reviewed_exports()
        self._import_exports()
        self._supersede_by_labels(changes)
        self._update_image_checksums()
        class_registry.save_registry(self._directory, self._registry)
        save_history(self._directory, self._history)

    def _follow_model_redirects(self) -> None:
        """Merge or drop, in the corrections too, the classes that the model's run has merged or dropped."""
        applied_classes = (self._previous_run or {}).get("model_classes")
        if not (self._config.model and applied_classes):
            return
        shown_ids = {class_id for correction in self._stored.values() for class_id in correction.class_ids}
        shown_ids |= {*self._edits.merged.values()}
        previous_names = ClassMapping.from_json(applied_classes).names
        mapping = read_model_description(self._config.model).class_mapping
        for class_id, target_id in mapping.redirects.items():
            is_shown = class_id in previous_names and (class_id in shown_ids or self._exports)
            # The user's own merge or drop in this directory stands.
            is_edited = (
                self._edits.resolve_id(class_id) != class_id or self._edits.resolve_id(target_id) == class_id
            )
            if not is_shown or is_edited:
                continue
            if target_id:
                self._edits.merged[class_id] = target_id
            else:
                self._edits.dropped = sorted({*self._edits.dropped, class_id})
            action = f"Merged class {class_id} into {target_id}" if target_id else f"Dropped class {class_id}"
            self.changes.append(f"{action} in your corrections too, as in the model's run.")

    def _report_reviewed_exports(self) -> None:
        previous = (self._previous_run or {}).get("corrections", {}).get("photos", ())
        edited = {correction["sha256"] for correction in previous if "state" not in correction}
        reviewed = (
            path
            for path, file in self._files.items()
            if self._stored[file].state != "edited" and self._stored[file].sha256 in edited
        )
        self._report_superseded("review", "LabelMe edit", list(reviewed))

    def _import_exports(self) -> None:
        edited_paths = {edit.image.path for edit in self._exports if edit.image}
        others = (self._stored[file] for path, file in self._files.items() if path not in edited_paths)
        resolver = ClassResolver(self._registry, self._edits)
        self.changes += resolver.register_names(
            self._directory, self._exports, {class_id for other in others for class_id in other.class_ids}
        )
        corrections.save_class_edits(self._directory, self._edits)
        winners, losers = [], []
        for edit in self._exports:
            assert edit.image
            path = edit.image.path
            file = self._files.setdefault(path, corrections.get_correction_path(self._directory, edit.image))
            current = self._stored.get(file)
            correction = Correction(
                photo=path,
                sha256=edit.image.digest,
                pixels_sha256=self._index.hash_pixels(edit.image) or "",
                shapes=resolver.convert_shapes(edit),
                sources=(current.sources if current else {}) | {edit.source: edit.document.digest},
                time=edit.modification_time,
            )
            if (
                current
                and current.checksum not in self._published
                and self._get_correction_time(file) > edit.modification_time
            ):
                corrections.back_up_superseded(
                    self._directory, file, corrections.encode_correction(correction)
                )
                losers.append(path)
                continue
            if current and (current.state != "edited" or list(current.sources) != [edit.source]):
                corrections.back_up_superseded(self._directory, file, file.read_bytes())
                winners.append(path)
            self._save_correction(file, correction)
        self._report_superseded("LabelMe edit", "correction", winners)
        self._report_superseded("correction", "LabelMe edit", losers)

    def _supersede_by_labels(self, changes: label_import.LabelChanges) -> None:
        edited_paths, superseded = {edit.image.path for edit in self._exports if edit.image}, []
        changed_paths = {self._images[key].path for key in changes.changed_keys} & self._labelled_paths
        for path in sorted(self._files.keys() & changed_paths):
            file = self._files[path]
            if path in edited_paths:  # two files changed since the last scan, and the later write wins
                is_newer = self._labels.write_times[path] > self._get_correction_time(file)
            else:
                is_newer = changes.has_new_source or self._labels.change_time > self._get_correction_time(
                    file
                )
            if is_newer:
                corrections.back_up_superseded(self._directory, file, file.read_bytes())
                files.remove_durably(file)
                del self._files[path], self._stored[file]
                superseded.append(path)
        self._report_superseded("labels", "correction", superseded)

    def _update_image_checksums(self) -> None:
        """Record the new checksum of a file whose pixels are the same, so that it can be renamed later."""
        for path, file in self._files.items():
            if self._stored[file].sha256 != (checksum := self._index.by_path[path].digest):
                fields = {"photo": path, "sha256": checksum, "time": self._get_correction_time(file)}
                self._save_correction(file, self._stored[file].model_copy(update=fields))

    def _get_correction_time(self, file: Path) -> float:
        return self._stored[file].time or file.stat().st_mtime  # version 0.2 stored no time

    def _save_correction(self, file: Path, correction: Correction) -> None:
        corrections.save_correction(file, correction)
        self._stored[file] = correction

    def _report_superseded(self, winner: str, loser: str, image_paths: list[str]) -> None:
        if image_paths:
            self.changes.append(
                f"Used your newer {winner} of {format_truncated_list(sorted(set(image_paths)))}; "
                f"the earlier {loser} is kept in {paths.SUPERSEDED}."
            )

    def save_stage_inputs(self, size_statistics: SizeStatistics) -> ImportedCorrections:
        """Write the corrected images' maps, and return the corrections' part of the plan.

        The instances of accepted images are added to `size_statistics`.
        """
        active = {file: self._stored[file] for file in sorted(self._files.values())}
        if unused := [correction.photo for file, correction in self._stored.items() if file not in active]:
            self.warnings.append(
                f"Set aside {format_count(len(unused), 'correction')} whose photo is missing or has other "
                f"pixels, such as that of {unused[0]}; corrections/ still holds them."
            )
        example_paths = {self._images[key].path for key in self._labels.example_keys}
        for kind, image_paths in (("labels", self._labelled_paths), ("examples", example_paths)):
            if overridden := sorted(image_paths & self._files.keys()):
                self.warnings.append(
                    f"Your corrections override the {kind} of {format_truncated_list(overridden)}."
                )

        def pack_correction(image: ImageRecord) -> dict[str, Any]:
            file = self._files[image.path]
            with wrap_file_errors(file):
                annotation = active[file].rasterise_shapes(image)
            if active[file].state == "accepted" and not self._config.model:
                boxes = (
                    instance.box_xyxy
                    for instance in annotation.instances or ()
                    if self._edits.resolve_id(instance.category)
                )
                size_statistics.add_boxes(boxes, annotation.mask.size)
            draft = {"draft": True} if active[file].state == "draft" else {}
            return {**pack_annotation(annotation, self._config.working_side), **draft}

        archive, edits = self._directory / paths.RASTERISED_CORRECTIONS, self._edits
        corrected = sorted((key, image) for key, image in self._images.items() if image.path in self._files)
        save_archive(archive, ((key, pack_correction(image)) for key, image in corrected))
        # Merges change a corrected image's training targets. Without one, they change only the published ids.
        merges = [list(edits.merged.items()), edits.dropped] if active else None
        checksums = {file.relative_to(self._directory).as_posix(): files.hash_file(file) for file in active}
        return ImportedCorrections(
            training_sha256=files.hash_json([files.hash_file(archive), merges]),
            file_checksums=checksums,
            class_ids=sorted(
                {*edits.added, *(class_id for file in active for class_id in active[file].class_ids)}
            ),
            class_edits=edits,
        )


def _copy_corrections(
    provenance: Path, output_directory: Path, images: list[ImageRecord]
) -> dict[str, Any] | None:
    """Start a new directory from the run in `provenance`, and return that run, unless it had other images."""
    run = files.load_json(provenance)
    if set(run["inputs"].values()).isdisjoint(image.digest for image in images):
        return None
    if "corrections" in run and not (output_directory / paths.SETTINGS).exists():
        by_checksum = {image.digest: image for image in images}
        by_path = {image.path: image for image in images}
        for correction in map(Correction.model_validate, run["corrections"]["photos"]):
            if image := by_path.get(correction.photo) or by_checksum.get(correction.sha256):
                corrections.save_correction(
                    corrections.get_correction_path(output_directory, image), correction
                )
        corrections.save_class_edits(output_directory, ClassEdits.from_json(run["corrections"]["classes"]))
    return run
