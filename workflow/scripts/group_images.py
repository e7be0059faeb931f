"""Assign the images to groups, and link each group to its helper groups."""

from coseg.io import paths
from coseg.method.segmentation import RegionSegmenter
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore


def main(job: Job) -> None:
    store, segmenter = ArtifactStore(), RegionSegmenter.from_job_settings(job.settings)
    directory_groups = {key: store.get_image_record(key).group for key in store.iterate_keys()}
    assignments = segmenter.group_images(
        directory_groups, lambda key: store.get_entry(paths.SUPERPIXELS, key)
    )
    store.save_group_assignments(assignments)


if __name__ == "__main__":
    run_stage(main)
