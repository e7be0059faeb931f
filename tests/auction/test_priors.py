import numpy as np

from coseg.auction.priors import apply_box_prior, compute_handicaps
from coseg.core.structures import Annotation


def test_box_prior_assigns_foreground_inside_box():
    scores = np.stack([np.ones((10, 10)), np.linspace(0, 0.5, 100).reshape(10, 10)]).astype(np.float32)
    annotation = Annotation(np.zeros((100, 100), np.uint8), np.array([[1, 20, 20, 60, 60]]))
    label_map = apply_box_prior(scores, annotation).argmax(0)
    assert label_map[2:6, 2:6].sum() == label_map.sum() >= 4


def test_handicaps_remove_small_foreground_only_if_uncertain():
    segment_values = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0.9, 1, 0], [0, 0, 0, 1.0]])
    areas = np.array([0.5, 0.48, 0.01, 0.01])
    net_values = segment_values - compute_handicaps(segment_values, areas, 0.12)
    assert net_values.argmax(1).tolist() == [0, 1, 1, 3]
    assert not compute_handicaps(segment_values, areas, 0).any()
