"""A regression forest that is stored as arrays, and predicts without scikit-learn."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from coseg.objects.stage_results import NamedArrays

TREE_COUNT = 64
MAX_LEAF_COUNT = 256
MIN_LEAF_SIZE = 3
SPLIT_FEATURE_FRACTION = 0.5


@dataclass(frozen=True)
class Forest:
    """Extremely randomised trees, as one table of nodes."""

    roots: np.ndarray  # (trees,)
    children: np.ndarray  # (2, nodes) int32; a leaf points to itself
    feature_indices: np.ndarray  # (nodes,) uint8
    thresholds: np.ndarray  # (nodes,)
    values: np.ndarray  # (nodes,) float32

    def predict_values(self, features: np.ndarray) -> np.ndarray:
        """Return (n,) for the (n, d) `features`."""
        rows, nodes = np.arange(len(features))[:, None], np.tile(self.roots, (len(features), 1))
        while True:
            is_right = features[rows, self.feature_indices[nodes]] > self.thresholds[nodes]
            next_nodes = self.children[is_right.astype(int), nodes]
            if (next_nodes == nodes).all():
                return self.values[nodes].mean(1)
            nodes = next_nodes

    def to_arrays(self) -> NamedArrays:
        return {
            "roots": self.roots,
            "children": self.children,
            "feature_indices": self.feature_indices,
            "thresholds": self.thresholds,
            "values": self.values,
        }

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        return cls(
            arrays["roots"],
            arrays["children"],
            arrays["feature_indices"],
            arrays["thresholds"],
            arrays["values"],
        )


def fit_forest(features: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> Forest:
    from sklearn.ensemble import ExtraTreesRegressor  # slow to load, and only needed here

    forest = ExtraTreesRegressor(
        TREE_COUNT,
        min_samples_leaf=MIN_LEAF_SIZE,
        max_leaf_nodes=MAX_LEAF_COUNT,
        max_features=SPLIT_FEATURE_FRACTION,
        random_state=rng.integers(2**31),
    ).fit(features, targets)
    trees = [estimator.tree_ for estimator in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees)])[:-1]
    children = [
        root
        + np.where(
            tree.children_left < 0, np.arange(tree.node_count), [tree.children_left, tree.children_right]
        )
        for root, tree in zip(roots, trees, strict=True)
    ]
    return Forest(
        roots=roots,
        children=np.hstack(children).astype(np.int32),
        feature_indices=np.concatenate([np.maximum(tree.feature, 0) for tree in trees]).astype(np.uint8),
        thresholds=np.concatenate([tree.threshold for tree in trees]),
        values=np.concatenate([tree.value.ravel() for tree in trees]).astype(np.float32),
    )
