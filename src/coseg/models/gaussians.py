"""A mixture of full-covariance Gaussians over RGB colours, fitted by EM.

A component's weighted log density is a quadratic in the colour. It is stored as that quadratic's 13
coefficients, so each step of EM is one matrix product. Fitting 1,000 colours takes a ninth of the time of
scikit-learn's `GaussianMixture` (0.7 ms against 6.8), and `multigroup` fits about fifty mixtures per image.

It is separate from `gmm` so that mask refinement can import it without SciPy.
"""

import numpy as np

MAX_COLOUR_SAMPLES = 4000  # larger inputs are subsampled
EM_ITERATIONS = 12
VARIANCE_REGULARISER = 9.0  # in squared 8-bit levels; gives a uniform colour a finite density
UNIFORM_LOG_DENSITY = -3 * np.log(256.0)  # the log density of the uniform distribution on the RGB cube


def fit_gaussians(colours: np.ndarray, component_count: int, rng: np.random.Generator) -> np.ndarray:
    """Fit (component_count, 13) parameters to `colours` (n, 3) in 0..255. For n = 0, they are uniform."""
    if not len(colours):
        return np.tile(
            np.r_[UNIFORM_LOG_DENSITY - np.log(component_count), np.zeros(12)], (component_count, 1)
        )
    if len(colours) > MAX_COLOUR_SAMPLES:
        colours = colours[rng.integers(len(colours), size=MAX_COLOUR_SAMPLES)]
    monomials = _compute_monomials(colours)
    clusters = _initialise_clusters(monomials[1:4].T, component_count, rng)
    responsibilities = np.eye(component_count)[:, clusters]
    for _ in range(EM_ITERATIONS):
        parameters = _estimate_parameters(responsibilities @ monomials.T)
        responsibilities, _ = _compute_posterior(parameters @ monomials)
    return parameters


def compute_log_likelihood(parameters: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Return (n,) float32: log Σ π·N(colour | μ, Σ) under `parameters`, for `colours` (n, 3) in 0..255."""
    return _compute_posterior((parameters @ _compute_monomials(colours)).astype(np.float32))[1]


def _compute_monomials(colours: np.ndarray) -> np.ndarray:
    """Return (13, n): the constant 1, the three channels of `colours` (n, 3) and their nine products."""
    channels = np.ascontiguousarray(colours.T, np.float64)
    products = (channels[:, None] * channels).reshape(9, -1)
    return np.concatenate([np.ones((1, len(colours))), channels, products])


def _initialise_clusters(colours: np.ndarray, cluster_count: int, rng: np.random.Generator) -> np.ndarray:
    """Assign each of `colours` (n, 3) to the nearest of `cluster_count` centres sampled as in k-means++."""
    clusters, min_distances = np.zeros(len(colours), np.intp), np.full(len(colours), 3 * 256.0**2)
    for cluster in range(cluster_count):
        if not min_distances.any():
            break
        centre = rng.choice(colours, p=min_distances / min_distances.sum())
        distances = np.square(colours - centre).sum(1)
        clusters[distances < min_distances] = cluster
        min_distances = np.minimum(min_distances, distances)
    return clusters


def _estimate_parameters(moments: np.ndarray) -> np.ndarray:
    """Run the M-step on `moments` (components, 13), the responsibility-weighted sums of the monomials."""
    masses = moments[:, 0] + 1e-12  # an empty component retains a negligible weight
    means = moments[:, 1:4] / masses[:, None]
    second_moments = moments[:, 4:].reshape(-1, 3, 3) / masses[:, None, None]
    covariances = second_moments - means[:, :, None] * means[:, None]
    precisions = np.linalg.inv(covariances + VARIANCE_REGULARISER * np.eye(3))
    linear_terms = np.einsum("cij,cj->ci", precisions, means)
    log_normalisers = (np.linalg.slogdet(precisions / (2 * np.pi))[1] - (linear_terms * means).sum(1)) / 2
    constant_terms = np.log(masses / masses.sum()) + log_normalisers
    return np.column_stack([constant_terms, linear_terms, -precisions.reshape(-1, 9) / 2])


def _compute_posterior(log_joint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run the E-step on `log_joint` (components, n). Return the responsibilities and (n,) log-likelihoods."""
    log_maxima = log_joint.max(0)
    densities = np.exp(np.maximum(log_joint - log_maxima, -60))  # subnormal numbers are slow
    totals = densities.sum(0)
    return densities / totals, log_maxima + np.log(totals)
