"""Read and write the stages' artifacts in an output directory."""

import dataclasses
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from coseg.core import image_ops
from coseg.core.classes import ClassEdits, ClassMapping, RunClass
from coseg.core.scene import InitialState, MaskEstimate, Scene
from coseg.core.structures import Arrays, Convergence, ImageRecord
from coseg.errors import CosegError
from coseg.groups.grouping import GroupAssignment
from coseg.io import paths
from coseg.io.archive import ArchiveEntry, load_archive, pack_json, save_archive, unpack_json
from coseg.io.files import load_json, save_json
from coseg.store.annotations import ResolvedCorrection
from coseg.store.plan import load_plan
from coseg.store.shards import index_images_by_key, load_shard

MAX_OPEN_INDEXES = 256  # bounds memory; an archive's index takes about 150 kB


@dataclasses.dataclass(frozen=True)
class ImageRelations:
    """How an image relates to the rest of the set, after the last round."""

    is_noise: bool
    similar_keys: Sequence[str]  # the images with the nearest foregrounds, nearest first

    def to_arrays(self) -> Arrays:
        return {"noise": self.is_noise, "neighbours": self.similar_keys}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> ImageRelations:
        return cls(bool(arrays["noise"]), arrays["neighbours"].tolist())


class ArtifactStore:
    """The files of a scanned `output_directory`. Images are named by their keys, and read on demand."""

    def __init__(self, output_directory: Path = Path()) -> None:
        self.output_directory = output_directory
        self.plan = load_plan(output_directory)
        self.shards = list(self.plan.first_key_by_shard)
        self._first_keys = list(self.plan.first_key_by_shard.values())
        self.open_archive: Callable[[str], dict[str, ArchiveEntry]] = lru_cache(MAX_OPEN_INDEXES)(
            lambda path: load_archive(output_directory / path)
        )
        self._get_shard_records: Callable[[str], dict[str, ImageRecord]] = lru_cache(MAX_OPEN_INDEXES)(
            lambda shard: load_shard(output_directory / paths.SHARD.format(shard=shard))
        )

    def find_shard(self, key: str) -> str:
        return self.shards[bisect_right(self._first_keys, key) - 1]

    def get_entry(self, path_pattern: str, key: str) -> ArchiveEntry:
        """Return the entry `key` of the archive at `path_pattern`, which has a `{shard}` wildcard."""
        return self.open_archive(path_pattern.format(shard=self.find_shard(key)))[key]

    def save_entries(self, directory: str, compute_entry: Callable[[str], Arrays]) -> None:
        """Write `compute_entry` of every image into `directory`, in one archive for each shard."""
        for shard in self.shards:
            path = self.output_directory / (directory + paths.SHARD_SUFFIX).format(shard=shard)
            save_archive(path, ((key, compute_entry(key)) for key in self.iterate_keys(shard)))

    def get_image_record(self, key: str) -> ImageRecord:
        return self._get_shard_records(self.find_shard(key))[key]

    def get_image_path(self, key: str) -> str:
        return self.get_image_record(key).path

    def get_image_shape(self, key: str) -> tuple[int, int]:
        record = self.get_image_record(key)
        return record.height, record.width

    def iterate_keys(self, shard: str | None = None) -> Iterator[str]:
        """Yield the keys of the images that could be decoded, in `shard` or in all shards."""
        for name in [shard] if shard else self.shards:
            entries = self.open_archive(paths.SUPERPIXELS.format(shard=name))
            yield from (key for key, entry in entries.items() if "problem" not in entry)

    def __contains__(self, key: object) -> bool:
        """Return whether `key` is one of `iterate_keys`."""
        entry = self.open_archive(paths.SUPERPIXELS.format(shard=self.find_shard(str(key)))).get(str(key))
        return entry is not None and "problem" not in entry

    def check_readable(self) -> None:
        """Raise CosegError if no image, or no annotated image, could be decoded."""
        annotated_keys = list(self.open_archive(paths.LABELS))
        if not (self.label_entries if annotated_keys else next(self.iterate_keys(), None)):
            key = next(iter(annotated_keys), self._first_keys[0])
            problem = self.get_entry(paths.SUPERPIXELS, key)["problem"]
            subject = "labelled photo" if annotated_keys else "photo"
            raise CosegError(f"no {subject} can be read ({self.get_image_path(key)}: {problem})")

    def list_image_records(self) -> list[ImageRecord]:
        """Return every input image, by path, with its group and any problem in scanning or decoding it."""
        from coseg.store.manifest import load_manifest  # pyarrow is slow to load, and few stages need it

        records = {record.path: record for record in load_manifest(self.output_directory / paths.MANIFEST)}
        for key, record in sorted(index_images_by_key(records.values()).items()):
            if key in self:
                group = self.read_group_assignment(key).group
                records[record.path] = dataclasses.replace(record, group=group)
            else:
                problem = str(self.get_entry(paths.SUPERPIXELS, key)["problem"])
                records[record.path] = dataclasses.replace(record, problem=problem)
        return list(records.values())

    def get_network_graphs(self, names: Iterable[str]) -> dict[str, ArchiveEntry]:
        return {name: self.open_archive(paths.NETWORK.format(network=name))["network"] for name in names}

    def read_weight_checksums(self, names: Iterable[str]) -> dict[str, str]:
        return {name: str(entry["sha256"]) for name, entry in self.get_network_graphs(names).items()}

    def get_unannotated_scene(self, key: str) -> Scene:
        superpixel_arrays = self.get_entry(paths.SUPERPIXELS, key)
        features = self.get_entry(paths.FEATURES, key)
        return Scene(key, superpixel_arrays, features, seed=self.plan.seed)

    @cached_property
    def label_entries(self) -> dict[str, ArchiveEntry]:
        """The readable images' entries from the label files, in class indices."""
        return {key: entry for key, entry in self.open_archive(paths.LABELS).items() if key in self}

    @cached_property
    def correction_entries(self) -> dict[str, ArchiveEntry]:
        """The readable images' entries from the corrections, in class ids."""
        return {
            key: entry
            for key, entry in self.open_archive(paths.RASTERISED_CORRECTIONS).items()
            if key in self
        }

    @property
    def class_edits(self) -> ClassEdits:
        return self.plan.class_edits

    def save_segmented_prompts(
        self,
        expanded_labels: Iterable[tuple[str, np.ndarray]],
        corrections: Iterable[tuple[str, ResolvedCorrection]],
    ) -> None:
        """Write, by key, the label maps whose points were expanded, and the resolved `corrections`."""

        def generate_entries() -> Iterator[tuple[str, Arrays]]:
            for key, label_map in expanded_labels:
                yield f"labels-{key}", {"label_map": image_ops.encode_label_map(label_map)}
            for key, correction in corrections:
                yield f"correction-{key}", correction.to_arrays()

        save_archive(self.output_directory / paths.PROMPT_MASKS, generate_entries())

    def read_expanded_labels(self, key: str) -> np.ndarray:
        return image_ops.decode_image(self.open_archive(paths.PROMPT_MASKS)[f"labels-{key}"]["label_map"])

    def read_resolved_correction(self, key: str) -> ResolvedCorrection:
        return ResolvedCorrection.from_arrays(self.open_archive(paths.PROMPT_MASKS)[f"correction-{key}"])

    def save_initial_state(self, state: InitialState) -> None:
        classes = [
            [run_class.id, run_class.name, run_class.reference_masks] for run_class in state.run_classes
        ]
        entries = {
            "set": pack_json({"classes": classes, "sample": state.sample_keys}),
            "seeds": {
                key: image_ops.encode_label_map(label_map) for key, label_map in state.seed_maps.items()
            },
            "targets": {
                key: image_ops.encode_label_map(label_map)
                for key, label_map in state.correction_targets.items()
            },
        }
        save_archive(self.output_directory / paths.SEEDS, entries.items())

    @cached_property
    def initial_state(self) -> InitialState:
        entries = self.open_archive(paths.SEEDS)
        seed_maps, targets = (
            {key: image_ops.decode_image(packed) for key, packed in entries.get(name, {}).items()}
            for name in ("seeds", "targets")
        )
        content = unpack_json(entries["set"])
        return InitialState(
            [RunClass(*row) for row in content["classes"]], content["sample"], seed_maps, targets
        )

    def read_correction_target(self, key: str) -> np.ndarray | None:
        """Return one of the initial state's `correction_targets`, without decoding the other maps."""
        targets = self.open_archive(paths.SEEDS).get("targets")
        return image_ops.decode_image(targets[key]) if targets and key in targets else None

    def save_convergence(self, round_count: int, convergence: Convergence) -> None:
        save_json(
            self.output_directory / paths.format_round(paths.CONVERGENCE, round_count + 1),
            convergence.to_json(),
        )

    def read_convergence(self, round_count: int) -> Convergence:
        """Return the auction's convergence after `round_count` rounds."""
        if not round_count:
            return Convergence()
        return Convergence.from_json(
            load_json(self.output_directory / paths.format_round(paths.CONVERGENCE, round_count + 1))
        )

    def open_estimates(self, source: str) -> Callable[[str], MaskEstimate]:
        """Return a lookup by key. `source` is a path pattern, or a convergence file that names a round."""
        if source.endswith(".json"):
            best_round = Convergence.from_json(load_json(self.output_directory / source)).best_round
            assert best_round
            source = paths.format_round(paths.ASSIGNMENTS, best_round)
        return lambda key: MaskEstimate(self.get_entry(source, key))

    def save_group_assignments(self, assignments: Mapping[str, GroupAssignment]) -> None:
        self.save_entries(
            paths.GROUPS,
            lambda key: pack_json({"group": assignments[key].group, "links": assignments[key].links}),
        )

    def read_group_assignment(self, key: str) -> GroupAssignment:
        content = unpack_json(self.get_entry(paths.GROUPS + paths.SHARD_SUFFIX, key))
        return GroupAssignment(content["group"], content["links"])

    def read_groups(self) -> dict[str, str]:
        return {key: self.read_group_assignment(key).group for key in self.iterate_keys()}

    def read_relations(self, key: str) -> ImageRelations:
        return ImageRelations.from_arrays(
            self.get_entry(paths.NOISE_AND_NEIGHBOURS + paths.SHARD_SUFFIX, key)
        )

    @cached_property
    def class_mapping(self) -> ClassMapping:
        return ClassMapping.from_json(load_json(self.output_directory / paths.CLASS_MAPPING))
