"""The likelihood of a long test in which every person has answered every binary logistic item.

A log-likelihood is then θ·Σ x·slope + Σ x·intercept − Σ softplus(slope·θ + intercept). The last sum is the
same for all persons, and only it is interpolated. No table of items × abilities is stored.
"""

import numpy as np

from bayesirt._backend import compile_kernel
from bayesirt._backend.elementary import exp, sigmoid
from bayesirt._backend.likelihood_op import LikelihoodOp
from bayesirt.likelihood.kernel import sum_over_nodes
from bayesirt.likelihood.op import sum_weighted

# The parameters of this many items fit in the L1 cache, and a product of as many factors up to 2 is finite.
_CHUNK_SIZE = 1000
_compile_loop = compile_kernel(error_model="numpy", fastmath={"reassoc", "contract", "nsz"})


def _compute_value_and_gradients(
    parameters: np.ndarray,
    log_prior: np.ndarray,
    scores: np.ndarray,
    knots: np.ndarray,
    spans: np.ndarray,
    interpolation: np.ndarray,
    nodes: np.ndarray,
    pairs: np.ndarray,
    start: np.ndarray,
    factors: np.ndarray,
    group: np.ndarray,
    weight: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    parameters, log_prior = np.ascontiguousarray(parameters), np.ascontiguousarray(log_prior)
    arrays = scores, knots, spans, interpolation, nodes
    log_table, posterior = _build_pattern_table(parameters, *arrays), np.empty((0, 0))
    loglik, counts, prior_counts = sum_over_nodes(
        log_table, log_prior, pairs, start, factors, group, weight, posterior, len(weight) > 0
    )
    return sum_weighted(loglik, weight), _backpropagate_counts(counts, parameters, *arrays), prior_counts


class CompleteLogisticLikelihood(LikelihoodOp):
    """As `GridLikelihood`, with a row of slopes and a row of intercepts instead of the table.

    `scores` is patterns × items, and `interpolation` is `knots` × `nodes`. Each row of `spans` has the range
    of the items that are evaluated at that knot. The plan has one row of the table for each pattern.
    """

    compute_outputs = _compute_value_and_gradients


@_compile_loop
def _build_pattern_table(
    parameters: np.ndarray,
    scores: np.ndarray,
    knots: np.ndarray,
    spans: np.ndarray,
    interpolation: np.ndarray,
    nodes: np.ndarray,
) -> np.ndarray:
    """Return each pattern's log-likelihood at `nodes`."""
    sums, shared = np.zeros((len(scores), 2)), np.zeros(len(nodes))
    for first in range(0, parameters.shape[1], _CHUNK_SIZE):
        slope, intercept = (
            parameters[0, first : first + _CHUNK_SIZE],
            parameters[1, first : first + _CHUNK_SIZE],
        )
        for p in range(len(scores)):
            row, slope_sum, intercept_sum = scores[p, first:], 0.0, 0.0
            for i in range(len(slope)):
                slope_sum, intercept_sum = (
                    slope_sum + row[i] * slope[i],
                    intercept_sum + row[i] * intercept[i],
                )
            sums[p, 0], sums[p, 1] = sums[p, 0] + slope_sum, sums[p, 1] + intercept_sum
    for k in range(len(knots)):
        total, knot = 0.0, knots[k]
        for first in range(spans[k, 0], spans[k, 1], _CHUNK_SIZE):
            last, linear_sum, product = min(first + _CHUNK_SIZE, spans[k, 1]), 0.0, 1.0
            slope, intercept = parameters[0, first:last], parameters[1, first:last]
            for i in range(len(slope)):
                logit = slope[i] * knot + intercept[i]
                linear_sum, product = linear_sum + (logit + abs(logit)), product * (1 + exp(-abs(logit)))
            total += linear_sum / 2 + np.log(product)
        for q in range(len(nodes)):
            shared[q] += total * interpolation[k, q]
    log_table = np.zeros((len(scores), len(nodes)))
    for p in range(len(scores)):
        for q in range(len(nodes)):
            log_table[p, q] = sums[p, 0] * nodes[q] + sums[p, 1] - shared[q]
    return log_table


@_compile_loop
def _backpropagate_counts(
    counts: np.ndarray,
    parameters: np.ndarray,
    scores: np.ndarray,
    knots: np.ndarray,
    spans: np.ndarray,
    interpolation: np.ndarray,
    nodes: np.ndarray,
) -> np.ndarray:
    """Return the gradient in `parameters`, from `counts`, the gradient in the pattern table."""
    moments, node_counts = np.zeros((len(scores), 2)), np.zeros(len(nodes))
    for p in range(len(scores)):
        first_moment = size = 0.0
        for q in range(len(nodes)):
            first_moment, size = first_moment + counts[p, q] * nodes[q], size + counts[p, q]
            node_counts[q] += counts[p, q]
        moments[p, 0], moments[p, 1] = first_moment, size
    gradient = np.zeros(parameters.shape)
    for first in range(0, parameters.shape[1], _CHUNK_SIZE):
        by_slope, by_intercept = gradient[0, first : first + _CHUNK_SIZE], gradient[1, first:]
        for p in range(len(scores)):
            row, first_moment, size = scores[p, first:], moments[p, 0], moments[p, 1]
            for i in range(len(by_slope)):
                by_slope[i] += row[i] * first_moment
                by_intercept[i] += row[i] * size
    for k in range(len(knots)):
        knot, first, last, count = knots[k], spans[k, 0], spans[k, 1], 0.0
        for q in range(len(nodes)):
            count += node_counts[q] * interpolation[k, q]
        slope, intercept = parameters[0, first:last], parameters[1, first:last]
        by_slope, by_intercept = gradient[0, first:last], gradient[1, first:last]
        for i in range(len(slope)):
            expected = count * sigmoid(slope[i] * knot + intercept[i])
            by_slope[i] -= expected * knot
            by_intercept[i] -= expected
    return gradient
