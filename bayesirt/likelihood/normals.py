"""The marginal likelihood under normal or log-spline ability distributions, up to one per person.

Their quadrature weights are computed for one chunk of patterns at a time, and never stored in full.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bayesirt._backend import compile_inline, compile_kernel
from bayesirt._backend.elementary import exp
from bayesirt._backend.likelihood_op import LikelihoodOp
from bayesirt.likelihood.kernel import sum_over_nodes
from bayesirt.likelihood.splines import POLYNOMIAL_SHAPE, backpropagate_spline_counts, compute_spline_weights

# The chunk size, in patterns times nodes, whose weights fit in the CPU cache.
_CHUNK_ELEMENT_COUNT = 100_000
_POLYNOMIAL_COLUMN_COUNT = POLYNOMIAL_SHAPE[0] * POLYNOMIAL_SHAPE[1] // 2


def _compute_value_and_gradients(
    log_table: np.ndarray,
    normals: np.ndarray,
    nodes: np.ndarray,
    pairs: np.ndarray,
    start: np.ndarray,
    factors: np.ndarray,
    group: np.ndarray,
    weight: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    log_table, normals = np.ascontiguousarray(log_table), np.ascontiguousarray(normals)
    value, counts, normal_gradients = _accumulate_chunks(
        log_table, normals, nodes, pairs, start, factors, group, weight, None, None
    )
    return np.asarray(value), counts, normal_gradients


class NormalLikelihood(LikelihoodOp):
    """As `GridLikelihood`, with ``normals, nodes`` for ``log_prior``. `normals` stacks means and SDs."""

    compute_outputs = _compute_value_and_gradients

    def build_jax_function(self, constants: Sequence[Any]) -> Callable:
        from bayesirt.likelihood.jax_functions import build_normal_function

        return build_normal_function(constants[1:])


def _compute_spline_value_and_gradients(
    log_table: np.ndarray,
    parameters: np.ndarray,
    nodes: np.ndarray,
    pairs: np.ndarray,
    start: np.ndarray,
    factors: np.ndarray,
    group: np.ndarray,
    weight: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    log_table, normals = np.ascontiguousarray(log_table), parameters[:, _POLYNOMIAL_COLUMN_COUNT:].copy()
    polynomials = parameters[:, :_POLYNOMIAL_COLUMN_COUNT].copy().reshape(POLYNOMIAL_SHAPE)
    polynomial_gradients = np.zeros(POLYNOMIAL_SHAPE)
    value, counts, normal_gradients = _accumulate_chunks(
        log_table, normals, nodes, pairs, start, factors, group, weight, polynomials, polynomial_gradients
    )
    return np.asarray(value), counts, np.hstack((polynomial_gradients.reshape(2, -1), normal_gradients))


class SplineLikelihood(LikelihoodOp):
    """As `NormalLikelihood`, with a spline's polynomials, reshaped to two rows, to the left of `normals`."""

    compute_outputs = _compute_spline_value_and_gradients


@compile_kernel(error_model="numpy")
def _accumulate_chunks(
    log_table: np.ndarray,
    normals: np.ndarray,
    nodes: np.ndarray,
    pairs: np.ndarray,
    start: np.ndarray,
    factors: np.ndarray,
    group: np.ndarray,
    weight: np.ndarray,
    polynomials: np.ndarray | None,
    polynomial_gradients: np.ndarray | None,
) -> tuple[float, np.ndarray, np.ndarray]:
    """Without `polynomials`, numba compiles none of the spline's branches."""
    # Each chunk recomputes all the shared products.
    max_chunk_size = max(_CHUNK_ELEMENT_COUNT // len(nodes), len(pairs))
    is_single_chunk = normals.shape[1] <= max_chunk_size
    value, counts, normal_gradients = 0.0, np.zeros(log_table.shape), np.zeros(normals.shape)
    for chunk_start in range(0, len(group), len(group) + 1 if is_single_chunk else max_chunk_size):
        chunk_end = len(group) if is_single_chunk else min(chunk_start + max_chunk_size, len(group))
        indices = np.arange(normals.shape[1] if is_single_chunk else chunk_end - chunk_start).astype(np.int32)
        normal_indices, prior_rows = (
            (indices, group) if is_single_chunk else (group[chunk_start:chunk_end], indices)
        )
        mean, sd = normals[0][normal_indices], normals[1][normal_indices]
        if polynomials is None:
            log_prior, moments = compute_log_weights_and_moments(nodes, mean, sd)
        else:
            log_prior, prior = compute_spline_weights(nodes, mean, sd, polynomials)
        plan = pairs, start[chunk_start : chunk_end + 1], factors, prior_rows, weight[chunk_start:chunk_end]
        loglik, chunk_counts, node_counts = sum_over_nodes(
            log_table, log_prior, *plan, np.empty((0, 0)), chunk_end > chunk_start
        )
        value += (loglik * weight[chunk_start:chunk_end]).sum()
        counts += chunk_counts
        for k, normal_index in enumerate(normal_indices):
            if polynomials is None:
                total_weight, first_power, second_power = _sum_weighted_powers(
                    node_counts[k], nodes, mean[k], sd[k]
                )
                mean_gradient = (first_power - total_weight * moments[k, 0]) / sd[k]
                sd_gradient = (second_power - total_weight * moments[k, 1]) / sd[k]
            else:
                mean_gradient, sd_gradient = backpropagate_spline_counts(
                    node_counts[k], prior[k], nodes, mean[k], sd[k], polynomials, polynomial_gradients
                )
            normal_gradients[0, normal_index] += mean_gradient
            normal_gradients[1, normal_index] += sd_gradient
    return value, counts, normal_gradients


@compile_kernel(error_model="numpy")
def compute_log_weights_and_moments(
    nodes: np.ndarray, mean: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each normal's log weights on equally spaced `nodes`, and the weighted means of z and z²."""
    node_count = len(nodes)
    log_weights, moments, density = (
        np.empty((len(mean), node_count)),
        np.empty((len(mean), 2)),
        np.empty(node_count),
    )
    for k in range(len(mean)):
        row = log_weights[k]
        fill_normal_density(nodes, mean[k], sd[k], row, density)
        mass, first_power, second_power = _sum_weighted_powers(density, nodes, mean[k], sd[k])
        moments[k, 0], moments[k, 1], log_mass = first_power / mass, second_power / mass, np.log(mass)
        for q in range(node_count):
            row[q] -= log_mass
    return log_weights, moments


@compile_inline()
def fill_normal_density(
    nodes: np.ndarray, mean: float, sd: float, log_density: np.ndarray, density: np.ndarray
) -> float:
    """Fill `density` and `log_density` relative to the node nearest to `mean`. Return that node's index."""
    spacing, half_precision = nodes[1] - nodes[0], 0.5 / sd**2
    nearest_index = min(max(np.rint((mean - nodes[0]) / spacing), 0.0), len(nodes) - 1.0)
    min_squared_distance = (nodes[0] + spacing * nearest_index - mean) ** 2
    for q in range(len(nodes)):
        log_density[q] = (min_squared_distance - (nodes[q] - mean) ** 2) * half_precision
    for q in range(len(nodes)):
        density[q] = exp(log_density[q])
    return nearest_index


@compile_inline(fastmath={"reassoc"})
def _sum_weighted_powers(
    weights: np.ndarray, nodes: np.ndarray, mean: float, sd: float
) -> tuple[float, float, float]:
    """Return the weighted sums of 1, z and z²."""
    total_weight = first_sum = second_sum = 0.0
    for q in range(len(nodes)):
        deviation = nodes[q] - mean
        total_weight, first_sum, second_sum = (
            total_weight + weights[q],
            first_sum + weights[q] * deviation,
            second_sum + weights[q] * deviation * deviation,
        )
    return total_weight, first_sum / sd, second_sum / sd**2
