"""Find each foreground's nearest neighbours in other images."""

from coseg.core.structures import Arrays
from coseg.io import paths
from coseg.io.archive import pack_json
from coseg.method.segmentation import RegionSegmenter
from coseg.refinement.neighbours import NeighbourSearch
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore


def main(job: Job) -> None:
    store, segmenter = ArtifactStore(), RegionSegmenter.from_job_settings(job.settings)
    get_estimate = store.open_estimates(job.estimates_pattern)
    search = NeighbourSearch(store.read_groups(), lambda key: get_estimate(key).foregrounds)

    def find_neighbours(key: str) -> Arrays:
        return pack_json(
            segmenter.find_neighbours(search, key, get_estimate(key), store.read_group_assignment(key))
        )

    store.save_entries(paths.format_round(paths.NEIGHBOURS, job.round_number), find_neighbours)


if __name__ == "__main__":
    run_stage(main)
