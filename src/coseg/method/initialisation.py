"""The input of the first round: the training sample, its seeds, and what each class index stands for."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import islice

import numpy as np

from coseg.core import settings
from coseg.core.classes import ClassEdits, ClassRecord, RunClass
from coseg.core.scene import Example, InitialState, Scene, Seeds
from coseg.method import class_matching, correction_targets
from coseg.models.ensemble import ModelEnsemble
from coseg.seeding import diversity_seeds, saliency_seeds, supervised


@dataclass(frozen=True)
class RunHistory:
    """What an output directory adds to the images and labels. It is empty for a first run."""

    class_records: Sequence[ClassRecord] = ()
    edits: ClassEdits = field(default_factory=ClassEdits)
    correction_maps: Mapping[str, np.ndarray] = field(default_factory=dict)  # of class ids, by image key


def sample_stratified(classes_by_key: Mapping[str, np.ndarray], max_count: int) -> list[str]:
    """Return up to `max_count` keys whose images together cover the classes in `classes_by_key` evenly."""
    ranks: dict[str, int] = {}
    image_counts = np.zeros(256, int)
    for key, classes in classes_by_key.items():  # an image ranks by the count so far of its rarest class
        ranks[key] = int(image_counts[classes].min(initial=len(classes_by_key)))
        image_counts[classes] += 1
    return sorted(classes_by_key, key=ranks.__getitem__)[:max_count]


def draw_sample(
    keys: Iterable[str], annotated_classes: Mapping[str, np.ndarray], max_count: int
) -> list[str]:
    """Return up to `max_count` annotated keys and as many others. File names do not affect the choice."""
    unannotated_keys = (key for key in keys if key not in annotated_classes)
    return [*sample_stratified(annotated_classes, max_count), *islice(unannotated_keys, max_count)]


def compute_k_range(k: int | str, options: settings.Seeding, previous_k: int = 0) -> tuple[int, int]:
    """Return the minimum and maximum class count. With `k` "auto", the minimum is at least `previous_k`."""
    return (k, k) if isinstance(k, int) else (min(max(1, previous_k), options["max_k"]), options["max_k"])


def find_seeds(
    scenes: Sequence[Scene], class_count: int, k_range: tuple[int, int], method: settings.Method
) -> Seeds:
    """Seed from the annotations or, if their `class_count` is 0, discover `k_range` foregrounds."""
    strategy, rng = method["seeding"]["method"], np.random.default_rng(method["seed"])
    if class_count:
        seeds = supervised.build_supervised_seeds(scenes, class_count)
        return supervised.propagate_seeds(scenes, seeds) if strategy == "saliency" else seeds
    if strategy == "rectangle":
        return Seeds(1, {})  # the first refinement round draws the rectangle
    if strategy == "saliency":
        return saliency_seeds.find_saliency_seeds(scenes, *k_range, rng)
    return diversity_seeds.find_diversity_seeds(scenes, *k_range, rng)


def build_initial_state(
    get_scene: Callable[[str], Scene | None],
    sample_keys: Sequence[str],
    class_names: Sequence[str],
    k_range: tuple[int, int],
    method: settings.Method,
    models: ModelEnsemble,
    history: RunHistory,
) -> InitialState:
    """Seed the images `sample_keys` as if nothing had been corrected, and then add the corrections.

    `class_names` are those of the label files. `get_scene` returns None for an image that is not in the set.
    """
    scenes = [scene for key in sample_keys if (scene := get_scene(key))]
    # By their pixels, so that the order is independent of the file format.
    scenes.sort(key=lambda scene: zlib.crc32(scene.superpixel_arrays["image"].data))
    seeds = find_seeds(scenes, len(class_names), k_range, method)
    get_coarse_map = cache(_CoarseLabeller(get_scene, scenes, seeds, method, models).predict_label_map)
    seeded_keys = sorted(seeds.label_maps or sample_keys)
    reference_masks = class_matching.extract_reference_masks(
        (key, label_map) for key in seeded_keys if (label_map := get_coarse_map(key)) is not None
    )
    run_classes = [
        RunClass(
            None, class_names[class_index - 1] if class_names else None, reference_masks.get(class_index, {})
        )
        for class_index in range(1, seeds.class_count + 1)
    ]
    edits, correction_maps = history.edits, history.correction_maps
    annotated_keys = {scene.key for scene in scenes if scene.annotation}
    run_classes = class_matching.match_classes(
        run_classes, get_coarse_map, history.class_records, edits, correction_maps, annotated_keys
    )

    run_classes, targets, replaced_indices = correction_targets.build_correction_targets(
        run_classes, get_coarse_map, edits, correction_maps
    )
    if not method["auction"]["rounds"]:  # the rectangle has one foreground
        targets = {key: np.where(target > 1, 0, target) for key, target in targets.items()}
    scenes += [scene for key in targets if key not in sample_keys and (scene := get_scene(key))]
    seeds = dataclasses.replace(seeds, label_maps=seeds.label_maps | targets)
    if len(run_classes) > seeds.class_count and method["seeding"]["method"] == "saliency":
        seeds = correction_targets.propagate_new_classes(
            scenes, seeds, len(run_classes), targets.keys(), replaced_indices
        )
    return InitialState(run_classes, [scene.key for scene in scenes], seeds.label_maps, targets)


@dataclass(eq=False)
class _CoarseLabeller:
    """Labels any image as it would be without corrections."""

    get_scene: Callable[[str], Scene | None]
    scenes: Sequence[Scene]
    seeds: Seeds
    method: settings.Method
    models: ModelEnsemble

    @cached_property
    def _fitted_models(self) -> ModelEnsemble:
        seed_maps = self.seeds.label_maps
        examples = [Example(scene, seed_maps[scene.key]) for scene in self.scenes if scene.key in seed_maps]
        self.models.fit(examples, self.seeds.class_count, self.method["seed"])
        return self.models

    def predict_label_map(self, key: str) -> np.ndarray | None:
        """Return the seeds of the image `key`, or else the prediction of models fitted to the seeds."""
        if key in self.seeds.label_maps:
            return self.seeds.label_maps[key]
        if (scene := self.get_scene(key)) is None:
            return None
        if not self.seeds.label_maps or not self.method["auction"]["rounds"]:
            return supervised.make_inset_rectangle(class_matching.REFERENCE_MASK_SHAPE)
        values = self._fitted_models.compute_values(scene, np.eye(len(scene.segments), dtype=bool))
        return values.argmax(1).astype(np.uint8)[scene.segments.index[::4, ::4]]
