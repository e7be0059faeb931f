"""Classes are matched by name or by mask overlap, whatever class indices a run gives them."""

import numpy as np
import pytest
from method.patch_scenes import make_label_grid

from coseg.core.classes import ClassEdits, RunClass
from coseg.method.class_matching import (
    assign_class_ids,
    count_recurring_classes,
    extract_reference_masks,
    match_classes,
)

TRUE_MAPS = {
    "a": make_label_grid(1),
    "b": make_label_grid(2, 1),
    "c": make_label_grid(3, 2),
    "d": make_label_grid(3),
    "e": make_label_grid(4),
    "f": make_label_grid(4),
}


def simulate_run(registry, class_indices, names=(), edits=None, true_maps=TRUE_MAPS):
    """Simulate a run that gives true class n the index `class_indices[n - 1]`.

    Return the id of each true class, and the updated registry.
    """
    label_maps = {
        key: np.array([0, *class_indices], np.uint8)[true_map] for key, true_map in true_maps.items()
    }
    reference_masks, edits = extract_reference_masks(label_maps.items()), edits or ClassEdits()
    run_classes = [
        RunClass(None, names[index - 1] if names else None, reference_masks.get(index, {}))
        for index in range(1, max(class_indices) + 1)
    ]
    mapping, registry = assign_class_ids(
        match_classes(run_classes, label_maps.get, registry, edits, {}), [], registry, edits, [], True
    )
    return [mapping.build_lookup_table()[class_index] for class_index in class_indices], registry


@pytest.mark.parametrize("seed", range(10))
def test_match_classes_any_index_order_gives_same_ids(seed):
    rng = np.random.default_rng(seed)
    first_ids, registry = simulate_run([], rng.permutation(4) + 1)
    assert simulate_run(registry, rng.permutation(4) + 1)[0] == first_ids


def test_match_classes_id_of_absent_class_stays_reserved():
    _, registry = simulate_run([], [1, 2, 0, 0])
    ids, registry = simulate_run(registry, [0, 1, 2, 0])
    assert ids == [0, 2, 3, 0]
    assert simulate_run(registry, [4, 3, 2, 1])[0] == [1, 2, 3, 4]


def test_match_classes_joined_then_split_classes_regain_ids():
    _, registry = simulate_run([], [1, 2, 3, 0])
    joined_ids, registry = simulate_run(registry, [1, 2, 1, 0])
    assert joined_ids[0] == joined_ids[2] in (1, 3)
    assert simulate_run(registry, [3, 2, 1, 0])[0] == [1, 2, 3, 0]


def test_match_classes_new_label_name_never_takes_named_class():
    _, registry = simulate_run([], [1, 2, 0, 0], ["cat", "dog"])
    ids, registry = simulate_run(registry, [2, 3, 1, 0], ["ant", "cat", "fox"])
    assert ids == [1, 4, 3, 0]
    assert [record.name for record in registry] == ["cat", "dog", "ant", "fox"]


def test_match_classes_new_label_name_takes_only_unnamed_discovered_class():
    _, registry = simulate_run([], [1, 2, 0, 0])
    ids, _ = simulate_run(registry, [2, 1, 0, 0], ["fig", "date"], ClassEdits(names={1: "snack"}))
    assert ids == [3, 2, 0, 0]


@pytest.mark.parametrize("label_names", [["date", "fig"], ["fig", "date"]])
def test_match_classes_swapped_names_follow_objects(label_names):
    _, registry = simulate_run([], [1, 2, 0, 0], ["date", "fig"])
    swap = ClassEdits(names={1: "fig", 2: "date"})
    assert simulate_run(registry, [1, 2, 0, 0], label_names, swap)[0] == [1, 2, 0, 0]


def test_match_classes_old_and_new_name_share_id():
    _, registry = simulate_run([], [1, 2, 0, 0], ["cup", "dog"])
    ids, registry = simulate_run(registry, [1, 2, 3, 0], ["cup", "dog", "mug"], ClassEdits(names={1: "mug"}))
    assert ids == [1, 2, 1, 0]
    assert [record.name for record in registry] == ["cup", "dog"]


def test_match_classes_dropped_class_stays_dropped_unless_joined_with_published_class():
    _, registry = simulate_run([], [1, 0, 0, 2])
    edits = ClassEdits(dropped=[2])
    assert simulate_run(registry, [2, 0, 0, 1], edits=edits)[0] == [1, 0, 0, 0]
    assert simulate_run(registry, [1, 0, 0, 1], edits=edits)[0] == [1, 0, 0, 1]


def test_assign_class_ids_is_idempotent():
    run_classes = [RunClass(None, None, {"a": "x"}), RunClass(None, None, {})]
    mapping, registry = assign_class_ids(run_classes, [])
    assert assign_class_ids(run_classes, [], registry) == (mapping, registry)


def test_count_recurring_classes_ignores_classes_without_images():
    _, registry = simulate_run([], [1, 2, 3, 4])
    assert (count_recurring_classes(registry, TRUE_MAPS), count_recurring_classes(registry, "abc")) == (4, 2)
