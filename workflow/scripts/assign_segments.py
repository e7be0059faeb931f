"""Auction each image's segments among the foregrounds. Rounds after convergence do nothing."""

from coseg.core.structures import Arrays
from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.io import paths
from coseg.io.archive import load_archive, save_archive
from coseg.method.segmentation import RegionSegmenter
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore


def main(job: Job) -> None:
    store, segmenter = ArtifactStore(), RegionSegmenter.from_job_settings(job.settings)
    path = paths.ASSIGNMENTS.format(round=job.round_number, shard=job.shard)
    if store.read_convergence(job.round_number - 1).best_round:
        return save_archive(path, [])
    segmenter.models.load(load_archive(paths.format_round(paths.MODELS, job.round_number)))
    resolver = AnnotationResolver(store)

    def assign_segments(key: str) -> Arrays:
        return segmenter.assign_segments(resolver.get_scene(key)).arrays

    save_archive(path, job.map_images(assign_segments, store.iterate_keys(job.shard), store.get_image_path))


if __name__ == "__main__":
    run_stage(main)
