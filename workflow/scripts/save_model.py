"""Save the model, which holds all that inference on new images needs."""

from pathlib import Path

from coseg.features.backbones.specs import SAM
from coseg.formats.results.checksums import MODEL_STEM, publish_files
from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.io import paths
from coseg.io.archive import load_archive
from coseg.io.files import save_json
from coseg.method.inference import ModelState, build_inference_settings, select_exemplars
from coseg.method.segmentation import RegionSegmenter
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore
from coseg.store.saved_model import encode_model, read_model_description, read_model_state


def main(job: Job) -> None:
    store, method = ArtifactStore(), job.method
    checksums = store.read_weight_checksums(
        sorted({*job.settings["feature_networks"], *job.settings["detection_networks"]})
    )
    if job.settings["model"]:
        entries = dict(read_model_state(read_model_description(Path(paths.APPLIED_MODEL))).entries)
    else:
        best_round = store.read_convergence(method["auction"]["rounds"]).best_round
        entries = dict(load_archive(paths.format_round(paths.MODELS, best_round))) if best_round else {}
        keys = [key for key in store.initial_state.sample_keys if not store.read_relations(key).is_noise]
        get_scene_and_estimate = AnnotationResolver(store).make_estimate_lookup(job.estimates_pattern)
        entries |= select_exemplars(keys, get_scene_and_estimate, RegionSegmenter(method))
        if job.settings["instance_size"]:
            entries |= load_archive(paths.LOCALISER) | load_archive(paths.CLASSIFIER)
    state = ModelState(
        build_inference_settings(method, SAM.name in checksums), checksums, store.class_mapping, entries
    )
    files = {f"{paths.MODEL}/{name}": content for name, content in encode_model(state).items()}
    publish_files(store.output_directory, MODEL_STEM, files)
    save_json(paths.MODEL_RECORD, {"files": list(files), "weights": checksums})


if __name__ == "__main__":
    run_stage(main)
