"""Fit the dense head and the proposal scorer to the annotated images."""

from coseg.io import paths
from coseg.io.archive import save_archive
from coseg.method.detector_training import TrainingKeys, fit_localiser
from coseg.runner.detection_io import DetectionJob
from coseg.runner.job import Job, run_stage
from coseg.store.annotation_report import save_annotation_report


def main(job: Job) -> None:
    detection_job = DetectionJob(job)
    store, resolver = detection_job.store, detection_job.resolver
    sample_keys = store.initial_state.sample_keys
    annotated = [key for key in sample_keys if resolver.has_training_instances(key)]
    is_checked = job.settings["objects.partial_labels"] == "auto"
    keys = TrainingKeys(
        annotated,
        [key for key in sample_keys if not resolver.is_annotated(key)],
        [key for key in annotated if is_checked and key not in resolver.corrections],
    )
    detector = detection_job.load_detector(job.settings["detection_networks"])
    detector, completeness = fit_localiser(
        detector, detection_job.map_inputs, keys, detection_job.class_count
    )
    save_archive(paths.LOCALISER, detector.state.to_entries().items())
    save_annotation_report(
        store.output_directory, completeness.partial_keys, completeness.format_warnings(store.get_image_path)
    )


if __name__ == "__main__":
    run_stage(main)
