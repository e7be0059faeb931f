import numpy as np
import pytest

from coseg.seeding.diversity import compute_absorption_probabilities, rank_by_diversity


def solve_temperatures(similarity, ground_conductance, sources):
    system = np.diag(similarity.sum(1) + ground_conductance) - similarity
    system[sources] = np.eye(len(system))[sources]
    return np.linalg.solve(system, np.isin(np.arange(len(system)), sources).astype(float))


@pytest.mark.parametrize("seed", range(10))
def test_rank_by_diversity_matches_direct_solves(seed):
    rng = np.random.default_rng(seed)
    similarity = np.triu(rng.random((12, 12)) ** 4, 1)
    similarity, masses = similarity + similarity.T, rng.random(12)
    expected = []
    for _ in range(5):
        remaining = [node for node in range(12) if node not in expected]
        objectives = [masses @ solve_temperatures(similarity, 0.5, [*expected, node]) for node in remaining]
        expected.append(remaining[np.argmax(objectives)])

    sources, gains = rank_by_diversity(similarity, masses, 0.5, 5)

    temperatures = solve_temperatures(similarity, 0.5, expected)
    probabilities = compute_absorption_probabilities(similarity, 0.5, sources)
    assert sources == expected
    assert gains.sum() == pytest.approx(masses @ temperatures)
    assert probabilities[:, 1:].sum(1) == pytest.approx(temperatures)
