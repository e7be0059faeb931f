"""Flag the noise images, and find each image's final neighbours."""

from coseg.core.structures import Arrays
from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.io import paths
from coseg.method.segmentation import RegionSegmenter, find_similar_images
from coseg.refinement.neighbours import NeighbourSearch
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore, ImageRelations


def main(job: Job) -> None:
    store, noise_keys = ArtifactStore(), set()
    get_estimate, groups = store.open_estimates(job.estimates_pattern), store.read_groups()
    search = NeighbourSearch(groups, lambda key: get_estimate(key).foregrounds)
    if job.settings["groups.drop_noise"]:
        resolver, segmenter = AnnotationResolver(store), RegionSegmenter.from_job_settings(job.settings)
        annotated_keys = set(filter(resolver.is_annotated, groups))
        noise_keys = segmenter.find_noise(
            groups, resolver.make_estimate_lookup(job.estimates_pattern), annotated_keys
        )

    def find_relations(key: str) -> Arrays:
        similar_keys = find_similar_images(
            search, key, get_estimate(key).foregrounds, store.read_group_assignment(key)
        )
        neighbour_keys = [similar_key for similar_key in similar_keys if similar_key not in noise_keys]
        return ImageRelations(key in noise_keys, neighbour_keys).to_arrays()

    store.save_entries(paths.NOISE_AND_NEIGHBOURS, find_relations)


if __name__ == "__main__":
    run_stage(main)
