"""Apply a saved model to a shard's images, in place of the auction, refinement and detection stages."""

from pathlib import Path

from coseg.core.structures import Arrays
from coseg.io import paths
from coseg.method.extraction import load_networks
from coseg.method.inference import Predictor
from coseg.runner.detection_io import DetectionJob
from coseg.runner.job import Job, run_stage
from coseg.store.saved_model import read_model_description, read_model_state


def main(job: Job) -> None:
    detection_job, description = DetectionJob(job), read_model_description(Path(paths.APPLIED_MODEL))
    store, network_names = detection_job.store, job.settings["detection_networks"]
    description.check_unchanged(job.settings["model_sha256"])
    description.check_weights(
        store.read_weight_checksums({*job.settings["feature_networks"], *network_names})
    )
    networks = load_networks(store.get_network_graphs(network_names))
    predictor = Predictor(read_model_state(description), networks, job.settings["plugins"])

    def predict_image(key: str) -> Arrays:
        estimate, detections = predictor.predict_image(
            detection_job.open_image(key), store.get_unannotated_scene(key)
        )
        return {**estimate.arrays, **(detections.to_arrays() if detections else {})}

    detection_job.save_entries(paths.PREDICTIONS, predict_image)


if __name__ == "__main__":
    run_stage(main)
