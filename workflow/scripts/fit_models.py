"""Score the previous auction round and, unless the objective has converged, fit the models to it."""

from coseg.core.structures import Convergence
from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.io import paths
from coseg.io.archive import save_archive
from coseg.method.segmentation import RegionSegmenter
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore


def main(job: Job) -> None:
    store, segmenter = ArtifactStore(), RegionSegmenter.from_job_settings(job.settings)
    convergence, get_estimate = Convergence(), None
    if job.round_number > 1:
        get_estimate = store.open_estimates(paths.format_round(paths.ASSIGNMENTS, job.round_number - 1))
        convergence = segmenter.update_convergence(
            store.read_convergence(job.round_number - 2), map(get_estimate, store.iterate_keys())
        )
    if not convergence.best_round:
        segmenter.fit_models(store.initial_state, AnnotationResolver(store).get_scene, get_estimate)
    save_archive(
        paths.format_round(paths.MODELS, job.round_number),
        [] if convergence.best_round else segmenter.models.save(),
    )
    store.save_convergence(job.round_number - 1, convergence)


if __name__ == "__main__":
    run_stage(main)
