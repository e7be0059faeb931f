"""Segment the point prompts of the labels, and the box and point prompts of the corrections."""

from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore


def main(job: Job) -> None:
    store = ArtifactStore()
    store.check_readable()
    AnnotationResolver(store).segment_prompts()


if __name__ == "__main__":
    run_stage(main)
