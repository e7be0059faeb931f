"""Score each image's proposals, select among them by auction, and compute the winners' crop embeddings."""

from coseg.io import paths
from coseg.runner.detection_io import DetectionJob
from coseg.runner.job import Job, run_stage
from coseg.store.annotation_report import load_annotation_report


def main(job: Job) -> None:
    detection_job = DetectionJob(job)
    detector = detection_job.load_detector(job.settings["detection_networks"], paths.LOCALISER)
    partial_keys = load_annotation_report(detection_job.store.output_directory).partial_keys
    detection_job.save_entries(
        paths.SELECTED_PROPOSALS,
        lambda key: detection_job.run_on_input(detector.select_proposals, key, partial_keys).to_arrays(),
    )


if __name__ == "__main__":
    run_stage(main)
