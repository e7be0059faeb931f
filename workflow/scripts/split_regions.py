"""Split the semantic masks into instances with SAM, in a run without annotated instances."""

from coseg.core.structures import Arrays
from coseg.features.backbones.specs import SAM
from coseg.io import paths
from coseg.objects.inputs import DetectionInput
from coseg.runner.detection_io import DetectionJob
from coseg.runner.job import Job, run_stage


def main(job: Job) -> None:
    detection_job = DetectionJob(job)
    detector = detection_job.load_detector([SAM.name])
    get_scene_and_estimate = detection_job.resolver.make_estimate_lookup(job.estimates_pattern)

    def split_regions(key: str) -> Arrays:
        scene, estimate = get_scene_and_estimate(key)
        detection_input = DetectionInput(detection_job.open_image(key), scene, estimate.mask)
        return detector.split_regions(detection_input, estimate).to_arrays()

    detection_job.save_entries(paths.SPLIT_INSTANCES, split_regions)


if __name__ == "__main__":
    run_stage(main)
