"""Diversity ranking by heat diffusion (Kim et al. 2011), which initialises Kim & Xing's algorithm 2."""

import numpy as np


def rank_by_diversity(
    similarity: np.ndarray, masses: np.ndarray, ground_conductance: float, max_source_count: int
) -> tuple[list[int], np.ndarray]:
    """Greedily select up to `max_source_count` heat sources that maximise the mass-weighted temperature.

    The nodes have `masses` (n,), conduct heat along `similarity` (n, n) and lose it to the ground through
    `ground_conductance`. Returns the sources' node indices in order, and the marginal gain of each.
    """
    node_count = len(masses)
    green = np.linalg.inv(_build_laplacian(similarity, ground_conductance))  # Green's function
    temperatures, available = np.zeros(node_count), np.ones(node_count, bool)
    sources, source_gains = [], []
    for _ in range(min(max_source_count, node_count)):
        gains = np.full(node_count, -np.inf)
        gains[available] = ((1 - temperatures) * (masses @ green))[available] / green.diagonal()[available]
        source = int(gains.argmax())
        column = green[:, source].copy()
        temperatures += (1 - temperatures[source]) * column / column[source]
        green -= np.outer(column, column / column[source])  # rank-one update that clamps the source
        available[source] = False
        sources.append(source)
        source_gains.append(gains[source])
    return sources, np.array(source_gains)


def compute_absorption_probabilities(
    similarity: np.ndarray, ground_conductance: float, sources: list[int]
) -> np.ndarray:
    """Compute where a random walk on `similarity` (n, n) from each node is absorbed.

    Returns (n, 1 + len(sources)) probabilities: of reaching the ground, through `ground_conductance`,
    and of reaching each of `sources` first.
    """
    transient = np.setdiff1d(np.arange(len(similarity)), sources)
    probabilities = np.zeros((len(similarity), 1 + len(sources)))
    probabilities[sources, 1 + np.arange(len(sources))] = 1
    system = _build_laplacian(similarity, ground_conductance)[np.ix_(transient, transient)]
    probabilities[transient, 1:] = np.linalg.solve(system, similarity[np.ix_(transient, np.array(sources))])
    probabilities[transient, 0] = 1 - probabilities[transient].sum(1)
    return probabilities


def _build_laplacian(similarity: np.ndarray, ground_conductance: float) -> np.ndarray:
    weights = similarity.astype(np.float64)
    return np.diag(weights.sum(1) + ground_conductance) - weights
