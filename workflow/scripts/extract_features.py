"""Extract the features that `features.kinds` lists from a shard's images."""

from coseg.features.backbones.specs import list_feature_networks
from coseg.io import paths
from coseg.method.extraction import extract_scene_features, load_networks
from coseg.runner.feature_cache import compute_cached_entries
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore


def main(job: Job) -> None:
    store, options = ArtifactStore(), job.settings["features"]
    network_names = [spec.name for spec in list_feature_networks(options["kinds"])]
    networks = load_networks(store.get_network_graphs(network_names))
    parameters = [options, store.read_weight_checksums(network_names)]
    compute_cached_entries(
        job, paths.FEATURES, lambda image: extract_scene_features(image, options, networks), parameters
    )


if __name__ == "__main__":
    run_stage(main)
