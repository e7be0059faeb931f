"""Map each class index to its persistent class id and its name."""

from coseg.core.classes import ClassMapping
from coseg.io import paths
from coseg.io.files import save_json
from coseg.method import class_matching
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore
from coseg.store.class_registry import load_registry, save_registry


def main(job: Job) -> None:
    store = ArtifactStore()
    model_classes, corrected_ids = job.settings["model_classes"], job.settings["corrected_class_ids"]
    records, edits = load_registry(store.output_directory), store.class_edits
    if model_classes:
        class_mapping, records = class_matching.adopt_model_classes(
            ClassMapping.from_json(model_classes), records, edits, corrected_ids
        )
    else:
        get_estimate = store.open_estimates(job.estimates_pattern)
        foregrounds = (
            get_estimate(key).foregrounds
            for key in store.iterate_keys()
            if not store.read_relations(key).is_noise
        )
        is_k_estimated = job.settings["k"] == "auto" and not store.label_entries
        class_mapping, records = class_matching.assign_class_ids(
            store.initial_state.run_classes, foregrounds, records, edits, corrected_ids, is_k_estimated
        )
    save_registry(store.output_directory, records)  # before any result holds a new id
    save_json(paths.CLASS_MAPPING, class_mapping.to_json())


if __name__ == "__main__":
    run_stage(main)
