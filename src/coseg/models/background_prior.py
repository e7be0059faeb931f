"""The `backdrop` model, which is not in Kim & Xing: a per-image prior that raises the background's bids.

A fitted background model covers only the training images, so an unseen sky would go to a foreground.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist

from coseg.core.scene import Example, Scene, Segments
from coseg.models.protocol import average_over_bundles

# All three are CIELAB distances.
COLOUR_SIGMA = 6.0  # of the Gaussian kernel that compares two colours
MAX_SHADING_DISTANCE = 3.0  # smaller steps along a path are attributed to shading, and have no cost
GEODESIC_DISTANCE_SCALE = 10.0  # the cost of a path that crosses an object boundary


def compute_background_prior(segments: Segments) -> np.ndarray:
    """Return (n,) in 0..1: the mean of three background cues for each of `segments`.

    The cues are a short geodesic colour distance to the image's border, a colour that is as frequent on
    the border as elsewhere, and the distance from the centre.
    """
    segment_count, image_size = len(segments), np.array(segments.index.shape[::-1])
    lab = segments.colours * [100 / 255, 1, 1]
    colour_distances, (sources, targets) = cdist(lab, lab), segments.edges.T
    on_border = ((segments.boxes[:, :2] == 0) | (segments.boxes[:, 2:] == image_size)).any(1)

    edge_costs = np.maximum(colour_distances[sources, targets] - MAX_SHADING_DISTANCE, 1e-6)
    graph = csr_array((edge_costs, (sources, targets)), (segment_count, segment_count))
    geodesic_distances = dijkstra(graph, directed=False, indices=np.flatnonzero(on_border), min_only=True)
    connectivity_cue = np.exp(-geodesic_distances / GEODESIC_DISTANCE_SCALE)
    similarity = np.exp(-np.square(colour_distances / COLOUR_SIGMA) / 2)
    colour_cue = np.minimum(1, similarity[:, on_border].mean(1) / similarity.mean(1))
    position_cue = np.square((segments.boxes[:, :2] + segments.boxes[:, 2:]) / image_size - 1).mean(1)
    return (connectivity_cue + colour_cue + position_cue) / 3


class BackgroundPriorModel:
    """A `Model` with no fitted parameters, for use together with other models."""

    def fit(self, examples: Sequence[Example], classes: int, rng: np.random.Generator) -> None:
        self._class_count = classes

    def value(self, scene: Scene, bundles: np.ndarray) -> np.ndarray:
        """Return (bundles, classes + 1): the sum of the cues minus 1 for the background, and otherwise 0."""
        segment_values = 3 * compute_background_prior(scene.segments)[:, None] - 1
        background_values = average_over_bundles(segment_values, scene.segments.areas, bundles)
        return np.pad(background_values, ((0, 0), (0, self._class_count)))

    def save(self) -> Mapping[str, np.ndarray]:
        return {"classes": np.array(self._class_count)}

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._class_count = int(arrays["classes"])
