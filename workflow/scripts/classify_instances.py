"""Assign a class index and a score to each selected proposal."""

from coseg.core.structures import Arrays
from coseg.io import paths
from coseg.io.archive import save_archive
from coseg.objects.stage_results import Selection
from coseg.runner.detection_io import DetectionJob
from coseg.runner.job import Job, run_stage


def main(job: Job) -> None:
    detection_job = DetectionJob(job)
    store, detector = detection_job.store, detection_job.load_detector(state_path=paths.CLASSIFIER)

    def classify_instances(key: str) -> Arrays:
        selection = Selection.from_arrays(store.get_entry(paths.SELECTED_PROPOSALS, key))
        return detector.classify_instances(selection).to_arrays()

    entries = ((key, classify_instances(key)) for key in store.iterate_keys(job.shard))
    save_archive(paths.CLASSIFIED_INSTANCES.format(shard=job.shard), entries)


if __name__ == "__main__":
    run_stage(main)
