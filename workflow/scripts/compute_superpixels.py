"""Oversegment a shard's images, and build their adjacency graphs."""

from coseg.io import paths
from coseg.method.extraction import compute_superpixel_arrays
from coseg.runner.feature_cache import compute_cached_entries
from coseg.runner.job import Job, run_stage


def main(job: Job) -> None:
    options = job.settings["superpixels"]
    compute_cached_entries(
        job, paths.SUPERPIXELS, lambda image: compute_superpixel_arrays(image, options), options
    )


if __name__ == "__main__":
    run_stage(main)
