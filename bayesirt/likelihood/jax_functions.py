"""The JAX forms of the likelihood Ops. Importing this module needs the extra "jax"."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from scipy import sparse

from bayesirt.likelihood.jax_kernel import Patterns, pack_patterns, sum_over_nodes


def build_grid_function(plan: Sequence[np.ndarray]) -> Callable:
    """Return `GridLikelihood` for the arrays `plan`, of which only the weight remains an argument."""
    patterns: dict[tuple[int, int], Patterns] = {}

    def compute_outputs(log_table: Any, log_weights: Any, *arrays: Any) -> tuple[Any, Any, Any]:
        if log_table.shape not in patterns:
            patterns[log_table.shape] = _expand_plan(plan, *log_table.shape)
        return sum_over_nodes(log_table, log_weights, patterns[log_table.shape], arrays[-1])

    return compute_outputs


def build_normal_function(plan: Sequence[np.ndarray]) -> Callable:
    """As `build_grid_function`, for `NormalLikelihood`."""
    compute_grid_outputs = build_grid_function(plan)

    def compute_outputs(log_table: Any, normals: Any, nodes: Any, *arrays: Any) -> tuple[Any, Any, Any]:
        log_weights, pull_back = jax.vjp(
            lambda x: jax.nn.log_softmax(-0.5 * ((nodes - x[0][:, None]) / x[1][:, None]) ** 2), normals
        )
        total, counts, weight_counts = compute_grid_outputs(log_table, log_weights, *arrays)
        return total, counts, pull_back(weight_counts)[0]

    return compute_outputs


def _expand_plan(plan: Sequence[np.ndarray], row_count: int, node_count: int) -> Patterns:
    """Replace each shared product by the table's rows in it."""
    pairs, start, factors, group = plan[:4]
    size, sources = row_count + len(pairs), np.concatenate([np.arange(row_count), pairs.ravel()])
    limits = np.concatenate([np.arange(row_count), row_count + 2 * np.arange(len(pairs) + 1)])
    leaves = sparse.csr_array((np.ones(len(sources), bool), sources, limits), (size, size))
    while leaves.indices.max() >= row_count:
        leaves = leaves @ leaves
    matrix = sparse.csr_array((np.ones(len(factors), bool), factors, start), (len(group), size)) @ leaves
    return pack_patterns(matrix.indptr, matrix.indices, group, node_count)
