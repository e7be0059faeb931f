"""Refine each image's mask by graph cut, with priors from its neighbours."""

from coseg.core.structures import Arrays
from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.io import paths
from coseg.io.archive import save_archive, unpack_json
from coseg.method.segmentation import RegionSegmenter
from coseg.refinement.neighbours import Neighbour
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore


def main(job: Job) -> None:
    store, segmenter = ArtifactStore(), RegionSegmenter.from_job_settings(job.settings)
    resolver = AnnotationResolver(store)
    get_scene_and_estimate = resolver.make_estimate_lookup(job.estimates_pattern)
    neighbours_pattern = paths.format_round(paths.NEIGHBOURS, job.round_number) + paths.SHARD_SUFFIX

    def refine_mask(key: str) -> Arrays:
        neighbours = []
        if segmenter.uses_neighbours(job.round_number):
            neighbours = [Neighbour(*row) for row in unpack_json(store.get_entry(neighbours_pattern, key))]
        scene, previous = (
            get_scene_and_estimate(key) if job.estimates_pattern else (resolver.get_scene(key), None)
        )
        assignment = store.read_group_assignment(key)
        return segmenter.refine_mask(
            job.round_number, scene, previous, neighbours, get_scene_and_estimate, assignment
        ).arrays

    path = paths.REFINED_MASKS.format(round=job.round_number, shard=job.shard)
    save_archive(path, job.map_images(refine_mask, store.iterate_keys(job.shard), store.get_image_path))


if __name__ == "__main__":
    run_stage(main)
