import numpy as np
import pytest
from method.patch_scenes import make_label_grid, make_patch_scene, make_patch_scenes, upsample_grid

from coseg.auction.assignment import assign_image, assign_segments, select_best_round
from coseg.config import resolve_config
from coseg.core.scene import Example, MaskEstimate, Segments
from coseg.core.structures import UNKNOWN, Annotation
from coseg.models.ensemble import ModelEnsemble
from coseg.objects.components import estimate_confidence

DEFAULT_OPTIONS = {"bundles": True, "beam": 10, "boundary_cost": 0.0}


def make_chain_segments(segment_count):
    edges = np.array([(index, index + 1) for index in range(segment_count - 1)], np.int32).reshape(-1, 2)
    areas = np.full(segment_count, 1 / segment_count, np.float32)
    segment_map = np.arange(segment_count, dtype=np.uint16)[None]
    return Segments(segment_map, areas, None, None, edges, areas[1:].copy())


def assign_chain(segment_values, value_function=None, allowed=None, **options):
    """Return the labels and the objective for a chain of segments. Bundles default to their mean value."""
    segment_values = np.array(segment_values, np.float32)
    segment_labels, _, objective = assign_segments(
        make_chain_segments(len(segment_values)),
        value_function or (lambda bundles: bundles @ segment_values / bundles.sum(1, keepdims=True)),
        segment_values,
        np.ones(segment_values.shape, bool) if allowed is None else allowed,
        DEFAULT_OPTIONS | options,
    )
    return segment_labels.tolist(), objective


@pytest.fixture(scope="module", params=[False, True])
def assigner(request):
    """A function that runs one round on a scene with the default model, without and with bundles."""
    options = resolve_config({"auction": {"bundles": request.param}}).auction
    ensemble = ModelEnsemble(options["models"])
    ensemble.fit(list(map(Example, *make_patch_scenes((1,), (2,), (1, 2)), strict=True)), 2, 0)
    return lambda scene: assign_image(scene, ensemble, options, "token")


def test_assign_segments_selects_superadditive_bundle():
    # Black alone is a cow; black next to skin is a person.
    segment_values = np.array([[1, 0, 0], [0, 1, 0.8], [0, 0, 1], [1, 0, 0]], np.float32)

    def compute_values(bundles):
        values = bundles @ segment_values / bundles.sum(1, keepdims=True)
        values[(bundles == [0, 1, 1, 0]).all(1), 2] += 0.5
        return values

    expected_objective = pytest.approx((1 + 2 * 1.4 + 1) / 4)
    assert assign_chain(segment_values, compute_values, bundles=False)[0] == [0, 1, 2, 0]
    assert assign_chain(segment_values, compute_values) == ([0, 2, 2, 0], expected_objective)


def test_assign_segments_removes_component_whose_boundary_cost_exceeds_gain():
    segment_values = [[1, 0], [1, 0], [0.4, 0.6], [1, 0], [1, 0]]
    assert assign_chain(segment_values)[0] == [0, 0, 1, 0, 0]
    assert assign_chain(segment_values, boundary_cost=0.2)[0] == [0] * 5


def test_assign_segments_respects_allowed_labels():
    allowed = np.array([[1, 1], [0, 1], [1, 1]], bool)
    assert assign_chain([[1, 0]] * 3, allowed=allowed, boundary_cost=0.1)[0] == [0, 1, 0]


def test_assign_segments_accepts_single_segment():
    assert assign_chain([[0, 1]])[0] == [1]


@pytest.mark.parametrize("class_indices", [(), (2,), (2, 1), (1, 1)])
def test_assign_image_labels_only_present_foregrounds(assigner, class_indices):
    estimate = assigner(make_patch_scene(make_label_grid(*class_indices), 7))
    assert (estimate.mask == upsample_grid(make_label_grid(*class_indices))).mean() > 0.98
    assert set(estimate.foregrounds.class_indices) == set(class_indices)


def test_assign_image_restricts_class_and_extent_to_annotated_box(assigner):
    mask = np.zeros((96, 128), np.uint8)
    mask[16:80, 8:64] = UNKNOWN
    estimate = assigner(
        make_patch_scene(make_label_grid(1, 1), 7, Annotation(mask, np.array([[2, 8, 16, 64, 80]])))
    )
    assert 1 not in estimate.mask
    assert not estimate.mask[:, 72:].any()
    assert (estimate.scores[2] > estimate.scores[0])[3:9, 2:7].mean() > 0.25


def test_confidence_decreases_as_mask_shifts_from_scores(assigner):
    scene = make_patch_scene(make_label_grid(1), 7)
    estimate = assigner(scene)

    def compute_mask_confidence(mask):
        modified = MaskEstimate.from_mask(mask, estimate.scores, 0, estimate.foregrounds)
        return estimate_confidence(modified, scene.features["saliency"])[0]

    confidences = [compute_mask_confidence(np.roll(estimate.mask, shift, 1)) for shift in (0, 16, 56)]
    empty_image_confidence = estimate_confidence(assigner(make_patch_scene(make_label_grid(), 7)), None)[0]
    assert 1 >= confidences[0] > confidences[1] > confidences[2] >= 0
    assert compute_mask_confidence(0 * estimate.mask) < confidences[0] < empty_image_confidence + 0.2


@pytest.mark.parametrize(
    ("objectives", "expected"),
    [([], None), ([1], None), ([1, 2], None), ([1, 2, 3], 3), ([2, 1], 1), ([1, 2, 2], 2)],
)
def test_select_best_round_stops_when_objective_stops_rising(objectives, expected):
    assert select_best_round(objectives, max_rounds=3) == expected
