"""Find the seed masks, match their classes to the class registry, and add the corrections."""

from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.method import class_matching
from coseg.method.initialisation import RunHistory, compute_k_range, draw_sample, sample_stratified
from coseg.method.segmentation import RegionSegmenter
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore
from coseg.store.class_registry import load_registry


def main(job: Job) -> None:
    store, options = ArtifactStore(), job.settings["seeding"]
    resolver, segmenter = AnnotationResolver(store), RegionSegmenter.from_job_settings(job.settings)
    labelled_classes, corrected_classes = resolver.list_training_classes()
    correction_maps = {
        key: store.read_resolved_correction(key).label_map
        for key in sample_stratified(corrected_classes, options["sample"])
    }
    history = RunHistory(load_registry(store.output_directory), store.class_edits, correction_maps)
    recurring_class_count = class_matching.count_recurring_classes(history.class_records, store)
    state = segmenter.find_initial_state(
        lambda key: resolver.get_uncorrected_scene(key) if key in store else None,
        draw_sample(store.iterate_keys(), labelled_classes, options["sample"]),
        store.plan.class_names,
        compute_k_range(job.settings["k"], options, recurring_class_count),
        history,
    )
    store.save_initial_state(state)


if __name__ == "__main__":
    run_stage(main)
