"""Download a network's weights, and build its ONNX graphs."""

from pathlib import Path

from coseg.features.backbones.specs import NETWORKS
from coseg.io import paths
from coseg.io.archive import save_archive
from coseg.runner.job import Job, run_stage
from coseg.store.weights import build_network


def main(job: Job) -> None:
    weights_directory = Path(job.settings["weights"]) if job.settings["weights"] else None
    graphs = build_network(NETWORKS[job.network], weights_directory, job.report_progress)
    save_archive(paths.NETWORK.format(network=job.network), [("network", graphs)])


if __name__ == "__main__":
    run_stage(main)
