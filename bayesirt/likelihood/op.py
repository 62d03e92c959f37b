"""The kernel as a PyTensor Op."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bayesirt._backend import compile_kernel
from bayesirt._backend.likelihood_op import LikelihoodOp
from bayesirt._backend.simd import exchange_float_mode
from bayesirt.likelihood.kernel import sum_in_precision, sum_over_nodes

# The products at distant nodes pass through the subnormal numbers, on which some processors are very slow.
_FLUSH_SUBNORMALS = 0x8040


def _compute_value_and_gradients(
    log_table: np.ndarray,
    log_prior: np.ndarray,
    pairs: np.ndarray,
    start: np.ndarray,
    factors: np.ndarray,
    group: np.ndarray,
    weight: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    log_table, log_prior = np.ascontiguousarray(log_table), np.ascontiguousarray(log_prior)
    # A literal flag would make numba compile the kernel again.
    loglik, counts, prior_counts = sum_over_nodes(
        log_table, log_prior, pairs, start, factors, group, weight, np.empty((0, 0)), len(weight) > 0
    )
    return sum_weighted(loglik, weight), counts, prior_counts


def _compute_in_single_precision(
    log_table: np.ndarray,
    log_prior: np.ndarray,
    pairs: np.ndarray,
    start: np.ndarray,
    factors: np.ndarray,
    group: np.ndarray,
    weight: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    tables, like = (np.ascontiguousarray(log_table), np.ascontiguousarray(log_prior)), np.empty(0, np.float32)
    mode = exchange_float_mode(-1, _FLUSH_SUBNORMALS)
    loglik, counts, prior_counts = sum_in_precision(
        like, *tables, pairs, start, factors, group, weight, np.empty((0, 0)), len(weight) > 0
    )
    exchange_float_mode(0, mode)
    return sum_weighted(loglik, weight), counts, prior_counts


@compile_kernel(fastmath={"reassoc"})
def sum_weighted(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the weighted sum as an array of no dimensions."""
    total = 0.0
    for k in range(len(values)):
        total += values[k] * weight[k]
    return np.asarray(total)


class _SinglePrecisionLikelihood(LikelihoodOp):
    """Only numba can run this Op."""

    compute_outputs = _compute_in_single_precision


class GridLikelihood(LikelihoodOp):
    """Maps ``(log_table, log_prior, *plan.arrays.values())`` to the log-likelihood, and its two gradients.

    The kernel checks no bounds: both tables must have the rows the plan refers to, and equally many nodes.
    """

    compute_outputs = _compute_value_and_gradients
    single_precision_op = _SinglePrecisionLikelihood()

    def build_jax_function(self, constants: Sequence[Any]) -> Callable:
        from bayesirt.likelihood.jax_functions import build_grid_function

        return build_grid_function(constants)
