"""Read a finished run for a review. Classes are identified by their published ids throughout."""

from dataclasses import dataclass
from functools import cache, lru_cache, partial
from threading import Lock

import numpy as np

from coseg.config import Config
from coseg.core.instances import Instances, build_id_lookup
from coseg.core.structures import ClassId, ImageRecord
from coseg.errors import CosegError
from coseg.features.backbones.protocols import Networks
from coseg.features.backbones.specs import DINO, SAM
from coseg.formats.images import ImageDecodeError
from coseg.formats.labels.rle import decode_cropped_mask
from coseg.formats.results.export import EncodedInstance, ImageResult, load_shard_results
from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.io import paths
from coseg.method.extraction import load_networks
from coseg.objects.inputs import DetectionInput, LazyImage
from coseg.objects.stage_results import Selection
from coseg.review.annotations import ReviewStatus
from coseg.runner.detection_io import restore_network_outputs
from coseg.runner.feature_cache import read_scanned_image
from coseg.store.artifacts import ArtifactStore
from coseg.store.plan import load_plan
from coseg.store.weights import build_network

MAX_EXAMPLES_PER_CLASS = 8  # in the class gallery
MAX_CACHED_INPUTS = 6  # decoded images: the current one, the next two, and those still being trained on
MAX_CACHED_SHARDS = 2

GalleryExample = tuple[str, tuple[int, ...]]  # an image path and a box_xywh


@dataclass(frozen=True, slots=True)
class ImageSummary:
    """The metadata of one image, as the gallery lists it."""

    path: str
    stem: str
    width: int
    height: int
    state: ReviewStatus
    confidence: float
    class_ids: tuple[int, ...]
    instance_count: int


def load_review_networks(config: Config) -> Networks:
    """Load the backbone if the run detects instances, and SAM for prompts even if the run did not use it.

    SAM is omitted if the user opted out, by `detail: fast` or by a `weights` directory without it.
    """
    lacks_sam_weights = config.weights is not None and not (config.weights / SAM.file_name).is_file()
    use_sam = not lacks_sam_weights and (config.detail != "fast" or config.model is not None)
    specs = [DINO] * config.detects_instances + [SAM] * use_sam
    return load_networks({spec.name: build_network(spec, config.weights) for spec in specs})


class FinishedRun:
    """The images, published results and stage results of the run that `config` describes."""

    def __init__(self, config: Config) -> None:
        assert config.photos
        self.config, self.image_directory = config, config.photos
        self.store, self.plan = ArtifactStore(config.out), load_plan(config.out)
        self.is_trainable = config.detects_instances and config.model is None
        self.object_size = self.plan.instance_size  # None if the run did not train a detector
        self.resolver = AnnotationResolver(self.store)
        self.id_lookup = build_id_lookup(self.store.class_mapping)
        self._get_input_loader = lru_cache(MAX_CACHED_INPUTS)(
            lambda image_path: (Lock(), cache(partial(self._load_input, image_path)))
        )
        self._get_shard_results = lru_cache(MAX_CACHED_SHARDS)(self._load_shard_results)
        self.keys = {
            self.store.get_image_path(key): key for key in self.store.iterate_keys()
        }  # by image path

        summaries, nearest_paths = {}, {}
        ranked_examples: dict[int, list[tuple[float, GalleryExample]]] = {}
        for shard in self.store.shards:
            for image_path, result in self._get_shard_results(shard).items():
                summaries[image_path] = self._summarise_result(result)
                nearest_paths[image_path] = result.neighbours[:1]
                _update_ranked_examples(ranked_examples, result)
        self.summaries = dict(sorted(summaries.items()))
        self.examples = {
            class_id: [example for _, example in ranking] for class_id, ranking in ranked_examples.items()
        }
        self.review_order = _compute_review_order(self.summaries, nearest_paths)

    def get_image_record(self, image_path: str) -> ImageRecord:
        return self.store.get_image_record(self.keys[image_path])

    def get_input(self, image_path: str) -> DetectionInput:
        """Return the input for `image_path`. All threads share it, and so its cached embeddings."""
        lock, load_input = self._get_input_loader(image_path)
        with lock:
            return load_input()

    def load_published_instances(self, image_path: str) -> Instances[ClassId]:
        record, shard = self.get_image_record(image_path), self.store.find_shard(self.keys[image_path])
        rows = self._get_shard_results(shard)[image_path].instances
        return Instances(
            (record.height, record.width),
            [decode_cropped_mask(row.rle_counts, record.height, row.box_xywh) for row in rows],
            categories=[row.class_id for row in rows],
            scores=[row.confidence for row in rows],
        )

    def read_selection(self, image_path: str) -> Selection | None:
        """Return the result of `select_proposals` for `image_path`, if the run trained a detector."""
        if not self.object_size:
            return None
        return Selection.from_arrays(self.store.get_entry(paths.SELECTED_PROPOSALS, self.keys[image_path]))

    def _load_input(self, image_path: str) -> DetectionInput:
        key = self.keys[image_path]
        try:
            pixels = read_scanned_image(self.image_directory, self.get_image_record(image_path))
        except CosegError, ImageDecodeError, OSError:
            raise CosegError(
                f"{image_path} has changed or gone since the review began; restart the review"
            ) from None
        image, semantic_mask = LazyImage.from_pixels(pixels), np.zeros((1, 1), np.uint8)
        if self.is_trainable:
            source = paths.get_estimates_path(self.config.auction["rounds"], self.config.outlines["rounds"])
            semantic_mask = self.id_lookup.map_labels(self.store.open_estimates(source)(key).mask)
        if self.object_size:
            restore_network_outputs(self.store, key, image)
        return DetectionInput(image, self.store.get_unannotated_scene(key), semantic_mask)

    def _load_shard_results(self, shard: str) -> dict[str, ImageResult]:
        results = load_shard_results(self.config.out / paths.EXPORT_RECORD.format(shard=shard))
        return {result.path: result for result in results}

    def _summarise_result(self, result: ImageResult) -> ImageSummary:
        record = self.get_image_record(result.path)
        return ImageSummary(
            path=result.path,
            stem=record.stem,
            width=record.width,
            height=record.height,
            state="accepted" if self.resolver.is_fully_annotated(self.keys[result.path]) else "open",
            confidence=result.confidence,
            class_ids=tuple(result.class_ids),
            instance_count=len(result.instances),
        )


def _score_example(instance: EncodedInstance) -> float:
    """Rank `instance` for the gallery by its confidence, with a slight preference for a large area."""
    return instance.confidence * instance.area**0.1


def _update_ranked_examples(
    ranked_examples: dict[int, list[tuple[float, GalleryExample]]], result: ImageResult
) -> None:
    """Insert the best instance of each class in `result` into that class's descending top-k list."""
    best_instances = {
        instance.class_id: instance for instance in sorted(result.instances, key=_score_example)
    }
    for class_id, instance in best_instances.items():
        candidate = _score_example(instance), (result.path, tuple(instance.box_xywh))
        ranking = sorted([*ranked_examples.get(class_id, []), candidate], reverse=True)
        ranked_examples[class_id] = ranking[:MAX_EXAMPLES_PER_CLASS]


def _compute_review_order(
    summaries: dict[str, ImageSummary], nearest_paths: dict[str, list[str]]
) -> list[str]:
    """Return the image paths by ascending confidence, in two passes for diversity.

    An image is deferred to the second pass if it and an earlier image of the first pass are neighbours,
    in either direction. `nearest_paths` has each image's nearest neighbour, if it has one.
    """
    is_deferred: dict[str, bool] = {}
    covered_paths = set[str]()  # the neighbours of the first pass
    for path in sorted(summaries, key=lambda path: summaries[path].confidence):
        has_earlier_neighbour = any(is_deferred.get(neighbour) is False for neighbour in nearest_paths[path])
        is_deferred[path] = path in covered_paths or has_earlier_neighbour
        if not is_deferred[path]:
            covered_paths.update(nearest_paths[path])
    return sorted(is_deferred, key=is_deferred.__getitem__)
