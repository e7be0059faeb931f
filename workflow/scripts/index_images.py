"""Build the proposal index of a shard's images."""

from coseg.core.structures import Arrays
from coseg.io import paths
from coseg.objects.inputs import PATCHES_PER_OBJECT_SIDE
from coseg.objects.proposal_index import get_index
from coseg.runner.detection_io import DetectionJob
from coseg.runner.job import Job, run_stage


def main(job: Job) -> None:
    detection_job = DetectionJob(job)
    networks = detection_job.load_detector(job.settings["detection_networks"]).networks
    object_size = PATCHES_PER_OBJECT_SIDE / job.settings["index_patch_count"] ** 0.5

    def index_image(key: str) -> Arrays:
        image, scene = detection_job.open_image(key), detection_job.store.get_unannotated_scene(key)
        index = get_index(image, scene, object_size, networks)
        return index.to_arrays(scene)

    detection_job.save_entries(paths.INDEX, index_image)


if __name__ == "__main__":
    run_stage(main)
