"""Postprocess a shard's masks at full resolution, and write them with their cutouts and previews."""

from pathlib import Path

from coseg.core.instances import Instances, Segmentation
from coseg.formats.results.export import (
    ExportTarget,
    ImageContext,
    ImageResult,
    export_image_results,
    save_shard_results,
)
from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.io import paths
from coseg.method.instance_filter import filter_instances
from coseg.method.postprocessing import MethodOutput, postprocess_masks
from coseg.objects.stage_results import Detections
from coseg.runner.feature_cache import read_scanned_image
from coseg.runner.job import Job, run_stage
from coseg.store.artifacts import ArtifactStore


def main(job: Job) -> None:
    store, image_directory = ArtifactStore(), Path(job.settings["photos"])
    resolver, get_estimate = AnnotationResolver(store), store.open_estimates(job.estimates_pattern)
    export_target = ExportTarget(
        Path.cwd(), image_directory, store.class_mapping.names, job.settings["export"]
    )
    thresholds = job.settings["min_score"], job.settings["min_area"]

    def export_image(key: str) -> ImageResult:
        record, relations = store.get_image_record(key), store.read_relations(key)
        pixels = read_scanned_image(image_directory, record)
        detections = (
            Detections.from_arrays(store.get_entry(job.instances_pattern, key))
            if job.instances_pattern
            else None
        )
        output = MethodOutput(
            store.get_unannotated_scene(key), get_estimate(key), detections, job.settings["detects_instances"]
        )
        ground_truth = resolver.get_ground_truth(key)
        segmentation = postprocess_masks(pixels, output, store.class_mapping, ground_truth)
        segmentation = filter_instances(segmentation, *thresholds, job.has_fitted_detector, ground_truth)
        if relations.is_noise:
            segmentation = Segmentation.from_instances(Instances(pixels.shape), segmentation.confidence)
        similar_paths = list(map(store.get_image_path, relations.similar_keys))
        context = ImageContext(resolver.is_labelled(key), relations.is_noise, similar_paths)
        return export_image_results(export_target, record, pixels, segmentation, context)

    results = [
        result
        for _, result in job.map_images(export_image, store.iterate_keys(job.shard), store.get_image_path)
    ]
    save_shard_results(Path(paths.EXPORT_RECORD.format(shard=job.shard)), results)


if __name__ == "__main__":
    run_stage(main)
