"""Quadrature weights of a normal density times the exponential of a cubic spline, and their gradients.

The spline is a function of u = (node − mean)/sd. It has a knot at each integer up to ±`KNOT_LIMIT`, and is
constant beyond. Row j of `polynomials` has its coefficients, by increasing power of the distance from knot j.
"""

import numpy as np

from bayesirt._backend import compile_inline, compile_kernel
from bayesirt._backend.elementary import exp

KNOT_LIMIT = 4
POLYNOMIAL_SHAPE = (2 * KNOT_LIMIT, 4)


@compile_kernel(error_model="numpy")
def compute_spline_weights(
    nodes: np.ndarray, mean: np.ndarray, sd: np.ndarray, polynomials: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log weights and the weights on `nodes`, with a normalised row for each mean and SD."""
    log_weights, weights = np.empty((len(mean), len(nodes))), np.empty((len(mean), len(nodes)))
    for k in range(len(mean)):
        log_row, row, inverse_sd, maximum = log_weights[k], weights[k], 1 / sd[k], -np.inf
        for q in range(len(nodes)):
            u = (nodes[q] - mean[k]) * inverse_sd
            j, t = _locate_segment(u)
            spline = polynomials[j, 0] + t * (
                polynomials[j, 1] + t * (polynomials[j, 2] + t * polynomials[j, 3])
            )
            log_row[q] = spline - u * u / 2
            maximum = max(maximum, log_row[q])
        for q in range(len(nodes)):
            row[q] = exp(log_row[q] - maximum)
        mass = row.sum()
        log_mass = maximum + np.log(mass)
        for q in range(len(nodes)):
            log_row[q] -= log_mass
            row[q] /= mass
    return log_weights, weights


@compile_inline()
def backpropagate_spline_counts(
    counts: np.ndarray,
    weights: np.ndarray,
    nodes: np.ndarray,
    mean: float,
    sd: float,
    polynomials: np.ndarray,
    polynomial_gradients: np.ndarray,
) -> tuple[float, float]:
    """Return the gradients of Σ counts·log(weights) in `mean` and `sd`, and add to `polynomial_gradients`."""
    total_count = mean_gradient = sd_gradient = 0.0
    for q in range(len(nodes)):
        total_count += counts[q]
    for q in range(len(nodes)):
        u, residual = (nodes[q] - mean) / sd, counts[q] - total_count * weights[q]
        j, t = _locate_segment(u)
        # The spline's derivative is 0 at its outer knots, and therefore also beyond them.
        slope = u - polynomials[j, 1] - t * (2 * polynomials[j, 2] + 3 * t * polynomials[j, 3])
        mean_gradient += residual * slope
        sd_gradient += residual * slope * u
        for power in range(4):
            polynomial_gradients[j, power] += residual
            residual *= t
    return mean_gradient / sd, sd_gradient / sd


@compile_inline()
def _locate_segment(u: float) -> tuple[int, float]:
    """Return the segment's index, which is valid even for NaN, and the distance from its left knot."""
    position = min(u + KNOT_LIMIT, 2.0 * KNOT_LIMIT) if u > -KNOT_LIMIT else 0.0
    index = min(int(position), 2 * KNOT_LIMIT - 1)
    return index, position - index
