"""Fit the classifier to the annotated instances' embeddings, then to the most confident winners'."""

from coseg.io import paths
from coseg.io.archive import save_archive
from coseg.objects.stage_results import Selection
from coseg.runner.detection_io import DetectionJob
from coseg.runner.job import Job, run_stage


def main(job: Job) -> None:
    detection_job = DetectionJob(job)
    store = detection_job.store
    selections = (
        Selection.from_arrays(store.get_entry(paths.SELECTED_PROPOSALS, key))
        for key in store.initial_state.sample_keys
    )
    detector = detection_job.load_detector().fit_classifier(selections, detection_job.class_count)
    save_archive(paths.CLASSIFIER, detector.state.to_entries().items())


if __name__ == "__main__":
    run_stage(main)
