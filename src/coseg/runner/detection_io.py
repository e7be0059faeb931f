"""Connect `InstanceDetector` to the artifacts: its inputs, its state, its memos and its stages' results."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from coseg.core.structures import Arrays
from coseg.errors import DamagedFileError
from coseg.ingest.annotation_resolver import AnnotationResolver
from coseg.io import paths
from coseg.io.archive import load_archive, save_archive
from coseg.method.detection import DetectorOptions, DetectorState, InstanceDetector
from coseg.method.extraction import load_networks
from coseg.method.segmentation import EstimateLookup
from coseg.objects.inputs import DetectionInput, LazyImage
from coseg.objects.memo import NetworkMemo
from coseg.objects.proposal_index import ImageIndex
from coseg.runner.job import Job
from coseg.store.artifacts import ArtifactStore
from coseg.store.plan import load_input_directories


def restore_network_outputs(store: ArtifactStore, key: str, image: LazyImage) -> None:
    """Give `image` its index and its memo, from a run that trains a detector."""
    ImageIndex.from_arrays(store.get_entry(paths.INDEX, key), store.get_unannotated_scene(key)).attach_to(
        image
    )
    with suppress(DamagedFileError):  # a missing or damaged memo is filled again
        image.memo = NetworkMemo.from_arrays(load_archive(_get_memo_path(store, key))["memo"])


def _get_memo_path(store: ArtifactStore, key: str) -> Path:
    return store.output_directory / paths.MEMO.format(shard=store.find_shard(key), key=key)


class DetectionJob:
    """The file access of one `job` that runs a stage of the detector."""

    def __init__(self, job: Job) -> None:
        self._job, self.store = job, ArtifactStore()
        self.resolver = AnnotationResolver(self.store)

    @property
    def class_count(self) -> int:
        return len(self.store.initial_state.run_classes)

    def load_detector(
        self, network_names: Iterable[str] = (), state_path: str | None = None
    ) -> InstanceDetector:
        """Return a detector with the job's settings, the named networks and the state at `state_path`."""
        settings, defaults = self._job.settings, DetectorOptions()
        options = DetectorOptions(
            use_auction=settings.get("objects.auction", defaults.use_auction),
            seed=settings.get("seed", defaults.seed),
        )
        if state_path:
            state = DetectorState.from_entries(self.store.open_archive(state_path))
        else:
            state = DetectorState(settings.get("instance_size"))
        return InstanceDetector(load_networks(self.store.get_network_graphs(network_names)), options, state)

    def open_image(self, key: str) -> LazyImage:
        return LazyImage(self.store.get_image_shape(key), partial(self._decode_image, key))

    def save_entries(self, path_pattern: str, compute_entry: Callable[[str], Arrays]) -> None:
        """Save `compute_entry` of the key of each image of the job's shard."""
        job, store = self._job, self.store
        entries = job.map_images(compute_entry, store.iterate_keys(job.shard), store.get_image_path)
        save_archive(path_pattern.format(shard=job.shard), entries)

    def run_on_input[Result](
        self, function: Callable[[DetectionInput], Result], key: str, partial_keys: Collection[str] = ()
    ) -> Result:
        """Return `function` of the indexed image `key`, and store what it adds to the image's memo.

        The labels of `partial_keys` are taken as examples.
        """
        image, resolver = self.open_image(key), self.resolver
        restore_network_outputs(self.store, key, image)
        memo_size, ground_truth = len(image.memo), resolver.get_training_instances(key)
        is_exhaustive = resolver.has_exhaustive_instances(key) and key not in partial_keys
        scene, estimate = self._get_scene_and_estimate(key)
        result = function(DetectionInput(image, scene, estimate.mask, ground_truth, is_exhaustive))
        if len(image.memo) > memo_size:
            save_archive(_get_memo_path(self.store, key), [("memo", image.memo.to_arrays())])
        return result

    def map_inputs[Result](
        self, function: Callable[[DetectionInput], Result], keys: Sequence[str]
    ) -> dict[str, Result]:
        """An `InputMapper` on the job's threads."""
        return dict(
            self._job.map_images(partial(self.run_on_input, function), keys, self.store.get_image_path)
        )

    @cached_property
    def _get_scene_and_estimate(self) -> EstimateLookup:
        return self.resolver.make_estimate_lookup(self._job.estimates_pattern)

    @cached_property
    def _image_directory(self) -> Path:
        return load_input_directories(self.store.output_directory).image_directory

    def _decode_image(self, key: str) -> np.ndarray:
        from coseg.runner.feature_cache import read_scanned_image  # the image codecs are slow to load

        return read_scanned_image(self._image_directory, self.store.get_image_record(key))
