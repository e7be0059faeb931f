import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt

from coseg.features.superpixels import compute_superpixels, find_adjacent_pairs

OPTIONS = {"count": 40, "compactness": 10.0, "side": 64, "rho": 3}


@pytest.mark.parametrize("rho", [1, 2, 5])
def test_find_adjacent_pairs_returns_exactly_the_pairs_within_rho(rho):
    centres = np.random.default_rng(rho).random((25, 2, 1, 1)) * 40
    segment_map = np.square(np.indices((40, 40)) - centres).sum(1).argmin(0).astype(np.uint16)
    distance_maps = [distance_transform_edt(segment_map != segment_index) for segment_index in range(25)]
    expected = [
        [i, j] for i in range(25) for j in range(i + 1, 25) if distance_maps[i][segment_map == j].min() <= rho
    ]
    assert find_adjacent_pairs(segment_map, rho).tolist() == expected


def test_compute_superpixels_follows_edge_with_consistent_statistics():
    image = np.zeros((96, 128, 3), np.uint8)
    image[:, 54:] = 250, 40, 40
    segments = compute_superpixels(image, OPTIONS)
    mean_red = segments.average(image)[:, 0]
    assert set(mean_red.round().tolist()) == {0, 250}
    assert segments.areas @ mean_red == pytest.approx(image[..., 0].mean())
    for segment_index, box_xyxy in enumerate(segments.boxes):
        rows, columns = np.nonzero(segments.index == segment_index)
        assert box_xyxy.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    crosses_edge = np.ptp(mean_red[segments.edges], axis=1) > 1
    assert segments.pairwise_costs[crosses_edge].max() < 1e-4 < segments.pairwise_costs[~crosses_edge].mean()


@pytest.mark.parametrize("shape", [(1, 1), (16, 16), (1, 300), (300, 2)])
def test_compute_superpixels_covers_image_of_any_shape(shape):
    segments = compute_superpixels(np.full((*shape, 3), 128, np.uint8), OPTIONS)
    assert segments.index.shape == shape
    assert segments.areas.sum() == pytest.approx(1)
