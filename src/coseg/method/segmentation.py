"""The region segmenter, which gives each image a semantic mask.

set    find_initial_state   the training sample, its seeds and its classes
set    fit_models           Kim & Xing, algorithm 2: fit the foreground models,
image  assign_segments          auction each image's segments,
set    update_convergence       and stop once the objective no longer rises
set    group_images         Meng, Cai & Li, algorithm 1: the groups and their links,
set    find_neighbours          each foreground's nearest foregrounds,
image  refine_mask              and a graph cut that they guide
set    find_noise           the images whose foreground matches no other source
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from coseg.auction.assignment import select_best_round
from coseg.core import settings
from coseg.core.parallel import parallel_map
from coseg.core.scene import Example, InitialState, MaskEstimate, Scene
from coseg.core.structures import Convergence, Foregrounds
from coseg.groups.grouping import ROOT_GROUP, UNDIVIDED_GROUP, GroupAssignment, form_groups
from coseg.groups.noise import Signature, compute_appearance_signature, compute_pooled_signature, find_noise
from coseg.refinement.neighbours import Neighbour, NeighbourSearch
from coseg.refinement.transfers import TransferSource
from coseg.seeding.supervised import make_initial_estimate

if TYPE_CHECKING:  # these load scipy, which the refinement's jobs start sooner without
    from coseg.method.initialisation import RunHistory
    from coseg.models.ensemble import ModelEnsemble

SIMILAR_IMAGE_COUNT = 4  # shown in the report

# Returns an image key's state after the last round.
type EstimateLookup = Callable[[str], tuple[Scene, MaskEstimate]]
type ModelEntries = Mapping[str, Mapping[str, np.ndarray]]


class RegionSegmenter:
    """`method` needs only the settings that the stages in use read. `plugins` locate plug-in models."""

    def __init__(self, method: settings.Method, plugins: Sequence[Mapping[str, str]] = ()) -> None:
        self.method, self._plugins = method, plugins

    @classmethod
    def from_job_settings(cls, job_settings: Mapping[str, Any]) -> RegionSegmenter:
        """Build a segmenter from a rule's settings, which may have dotted names (`outlines.descriptor`)."""
        method: dict[str, Any] = {}
        for name, value in job_settings.items():
            section, _, key = name.partition(".")
            method[section] = {**method.get(section, {}), key: value} if key else value
        plugins = method.pop("plugins", ())
        return cls(cast(settings.Method, method), plugins)

    @cached_property
    def models(self) -> ModelEnsemble:
        """The auction's foreground models."""
        from coseg.models.ensemble import ModelEnsemble

        return ModelEnsemble(self.method["auction"]["models"], self._plugins)

    def fit(
        self, state: InitialState, get_scene: Callable[[str], Scene], thread_count: int
    ) -> tuple[ModelEntries, dict[str, MaskEstimate]]:
        """Run all rounds on the sample, in memory. Return the best round's models, and the last estimates."""
        model_entries, estimates = self._run_auction(state, get_scene, thread_count)
        directory_by_key = dict.fromkeys(sorted(state.sample_keys), ROOT_GROUP)
        assignments = self.group_images(directory_by_key, lambda key: get_scene(key).superpixel_arrays)
        for round_number in range(1, self.method["outlines"]["rounds"] + 1):
            estimates = self._run_refinement_round(
                round_number, estimates, assignments, get_scene, thread_count
            )
        return model_entries, estimates

    def predict_mask(
        self, scene: Scene, search: NeighbourSearch, get_exemplar: EstimateLookup
    ) -> MaskEstimate:
        """Run all rounds on one new image, with loaded `models` and the neighbours in `search`."""
        assignment = GroupAssignment(UNDIVIDED_GROUP, {UNDIVIDED_GROUP: self.method["groups"]["within"]})
        estimate = self.assign_segments(scene) if self.method["auction"]["rounds"] else None
        for round_number in range(1, self.method["outlines"]["rounds"] + 1):
            neighbours = []
            if estimate and self.uses_neighbours(round_number):
                neighbours = self.find_neighbours(search, scene.key, estimate, assignment)
            estimate = self.refine_mask(round_number, scene, estimate, neighbours, get_exemplar, assignment)
        assert estimate  # the config requires a round of one kind or the other
        return estimate

    def find_initial_state(
        self,
        get_scene: Callable[[str], Scene | None],
        sample_keys: Sequence[str],
        class_names: Sequence[str],
        k_range: tuple[int, int],
        history: RunHistory,
    ) -> InitialState:
        """See `build_initial_state`."""
        from coseg.method.initialisation import build_initial_state

        return build_initial_state(
            get_scene, sample_keys, class_names, k_range, self.method, self.models, history
        )

    def fit_models(
        self,
        state: InitialState,
        get_scene: Callable[[str], Scene],
        get_estimate: Callable[[str], MaskEstimate] | None,
    ) -> None:
        """Fit `models` to the last round's masks or, without `get_estimate`, to the seeds."""
        examples = []
        for key in state.sample_keys:
            is_corrected, seed_map = key in state.correction_targets, state.seed_maps.get(key)
            label_map = get_estimate(key).mask if get_estimate and not is_corrected else seed_map
            if label_map is not None:
                examples.append(Example(get_scene(key), label_map, seed_map, is_corrected))
        self.models.fit(examples, len(state.run_classes), self.method["seed"])

    def assign_segments(self, scene: Scene) -> MaskEstimate:
        from coseg.auction.assignment import assign_image  # loads scipy

        return assign_image(scene, self.models, self.method["auction"], self.method["outlines"]["descriptor"])

    def update_convergence(self, convergence: Convergence, estimates: Iterable[MaskEstimate]) -> Convergence:
        """Add one round to `convergence`. Its `estimates` are not read if the auction had already ended."""
        if convergence.best_round:
            return convergence
        objectives = [*convergence.objectives, fmean(estimate.objective for estimate in estimates)]
        return Convergence(objectives, select_best_round(objectives, self.method["auction"]["rounds"]))

    def group_images(
        self,
        directory_by_key: Mapping[str, str],
        get_superpixel_arrays: Callable[[str], Mapping[str, np.ndarray]],
    ) -> dict[str, GroupAssignment]:
        """Assign each image to a group, given the group that its subdirectory implies."""

        def get_complexity(key: str) -> float:
            return float(get_superpixel_arrays(key)["complexity"])

        return form_groups(directory_by_key, get_complexity, self.method["groups"])

    def uses_neighbours(self, round_number: int) -> bool:
        """As in the paper, round 1 uses none, since no image has a refined mask yet."""
        return round_number > 1 and self.method["outlines"]["neighbours"] > 0

    def find_neighbours(
        self, search: NeighbourSearch, key: str, estimate: MaskEstimate, assignment: GroupAssignment
    ) -> list[Neighbour]:
        return search.find_neighbours(
            key, estimate.foregrounds, assignment.links, self.method["outlines"]["neighbours"]
        )

    def refine_mask(
        self,
        round_number: int,
        scene: Scene,
        previous: MaskEstimate | None,
        neighbours: Sequence[Neighbour],
        get_neighbour: EstimateLookup,
        assignment: GroupAssignment,
    ) -> MaskEstimate:
        """Refine one image's mask by graph cut. With no `previous` estimate, start from the rectangle."""
        from coseg.refinement.energy import refine_estimate  # the set-wide stages need no graph cut

        options, sources = self.method["outlines"], []
        for neighbour in neighbours:
            neighbour_scene, neighbour_estimate = get_neighbour(neighbour.key)
            transfer, is_same_group = assignment.links[neighbour.group], neighbour.group == assignment.group
            sources.append(
                TransferSource(
                    neighbour_scene, neighbour_estimate.mask, neighbour.class_index, transfer, is_same_group
                )
            )
        initial = previous or make_initial_estimate(scene, options["descriptor"])
        group_options = options | options["per_group"].get(assignment.group, {})
        is_low_resolution = round_number < options["rounds"]
        return refine_estimate(scene, initial, sources, group_options, is_low_resolution)

    def find_noise(
        self, group_by_key: Mapping[str, str], get_state: EstimateLookup, annotated_keys: Collection[str]
    ) -> set[str]:
        """Return the keys of the noise images in `group_by_key`. An annotated image is never noise."""
        descriptor = self.method["outlines"]["descriptor"]

        def compute_signature(key: str) -> Signature:
            scene, estimate = get_state(key)
            mask, foregrounds = estimate.mask, estimate.foregrounds
            if not len(foregrounds.class_indices):  # with no foreground, the whole image is described
                mask = np.ones_like(mask)
                foregrounds = scene.describe_foregrounds(mask, descriptor)
            return (
                compute_appearance_signature(scene.image, mask)
                if descriptor == "colour"
                else compute_pooled_signature(foregrounds)
            )

        return find_noise(group_by_key, compute_signature, self.method["seed"]).difference(annotated_keys)

    def _run_auction(
        self, state: InitialState, get_scene: Callable[[str], Scene], thread_count: int
    ) -> tuple[ModelEntries, dict[str, MaskEstimate]]:
        """Return the best round's models and estimates, which are empty if there is no auction."""
        convergence = Convergence()
        rounds: list[tuple[ModelEntries, dict[str, MaskEstimate]]] = [({}, {})]
        while self.method["auction"]["rounds"] and not convergence.best_round:
            previous = rounds[-1][1]
            self.fit_models(state, get_scene, previous.__getitem__ if previous else None)
            model_entries = dict(self.models.save())
            estimates = dict(
                parallel_map(
                    lambda key: self.assign_segments(get_scene(key)), state.sample_keys, thread_count
                )
            )
            rounds.append((model_entries, estimates))
            convergence = self.update_convergence(convergence, estimates.values())
        return rounds[convergence.best_round or 0]

    def _run_refinement_round(
        self,
        round_number: int,
        previous: Mapping[str, MaskEstimate],
        assignments: Mapping[str, GroupAssignment],
        get_scene: Callable[[str], Scene],
        thread_count: int,
    ) -> dict[str, MaskEstimate]:
        search = None
        if self.uses_neighbours(round_number):
            group_by_key = {key: assignment.group for key, assignment in assignments.items()}
            search = NeighbourSearch(group_by_key, lambda key: previous[key].foregrounds)

        def get_neighbour(key: str) -> tuple[Scene, MaskEstimate]:
            return get_scene(key), previous[key]

        def refine_image(key: str) -> MaskEstimate:
            neighbours = self.find_neighbours(search, key, previous[key], assignments[key]) if search else []
            return self.refine_mask(
                round_number, get_scene(key), previous.get(key), neighbours, get_neighbour, assignments[key]
            )

        return dict(parallel_map(refine_image, assignments, thread_count))


def find_similar_images(
    search: NeighbourSearch, key: str, foregrounds: Foregrounds, assignment: GroupAssignment
) -> list[str]:
    """Return the keys of the images with the nearest foregrounds in the linked groups, nearest first."""
    neighbours = search.find_neighbours(key, foregrounds, assignment.links, SIMILAR_IMAGE_COUNT)
    ranked = sorted(neighbours, key=lambda neighbour: neighbour.distance)
    return list(dict.fromkeys(neighbour.key for neighbour in ranked))[:SIMILAR_IMAGE_COUNT]
