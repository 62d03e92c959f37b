"""The sum over nodes in JAX, as matrix products over chunks of response patterns.

benchmarks/gpu.py loads this file without the package, so it imports only JAX and NumPy, and runs on Python
3.12.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# A chunk's intermediate arrays have at most about this many elements, whatever the number of patterns.
_CHUNK_ELEMENT_COUNT = 1 << 25
# With more table rows per response, or more groups, indexing is cheaper than a product with indicators.
_MAX_ROWS_PER_RESPONSE, _MAX_GROUP_COUNT = 64, 512
# Replaces −∞, whose product with an indicator of 0 is NaN.
_MIN_LOG_PROBABILITY = -1e30


class Patterns(NamedTuple):
    """Response patterns in chunks of equal size. The last chunk is padded with empty patterns."""

    #: The rows of the table that any pattern uses.
    rows: np.ndarray
    #: Chunks × patterns × either the packed bits (uint8) that mark `rows`, or padded indices (int32) in them.
    responses: np.ndarray
    #: Chunks × patterns: the row of the log weights.
    group: np.ndarray


def pack_patterns(start: np.ndarray, row: np.ndarray, group: np.ndarray, node_count: int = 64) -> Patterns:
    """Pattern p has the distinct table rows ``row[start[p]:start[p + 1]]``."""
    is_used, lengths = np.bincount(row) > 0, np.diff(start)
    rows, codes = np.flatnonzero(is_used), (np.cumsum(is_used) - 1).astype(np.int32)
    max_length = int(lengths.max(initial=1))
    is_dense = len(rows) <= _MAX_ROWS_PER_RESPONSE * max_length
    width = len(rows) + node_count if is_dense else max_length * node_count
    chunk_count = max(-(-len(group) * width // _CHUNK_ELEMENT_COUNT), 1)
    size, chunks = -(-len(group) // chunk_count), []
    for first in range(0, chunk_count * size, size):
        limits = start[min(first, len(group)) : first + size + 1]
        pattern = np.repeat(np.arange(len(limits) - 1), np.diff(limits))
        column = codes[row[limits[0] : limits[-1]]]
        if is_dense:
            indicators = np.zeros((size, len(rows)), bool)
            indicators[pattern, column] = True
            chunks.append(np.packbits(indicators, axis=1))
        else:
            chunks.append(np.full((size, max_length), len(rows), np.int32))
            chunks[-1][pattern, np.arange(limits[0], limits[-1]) - limits[pattern]] = column
    padded_group = np.pad(group.astype(np.int32), (0, chunk_count * size - len(group)))
    return Patterns(rows, np.stack(chunks), padded_group.reshape(chunk_count, size))


def sum_over_nodes(
    log_table: jax.Array, log_weights: jax.Array, patterns: Patterns, weight: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return Σ_p weight[p]·log Σ_q exp(log_weights[group[p], q] + Σ log_table[rows of p, q]).

    Its gradients in the two tables follow. They are the expected counts, and come from the same pass.
    """
    table = jnp.maximum(log_table[patterns.rows], _MIN_LOG_PROBABILITY)
    log_weights = jnp.asarray(log_weights)
    weight = jnp.pad(weight, (0, patterns.group.size - len(weight))).reshape(patterns.group.shape)

    def add_chunk(sums: tuple, chunk: tuple) -> tuple[tuple, None]:
        (total, counts, group_counts), (responses, group, chunk_weight) = sums, chunk
        is_dense = responses.dtype == jnp.uint8
        if is_dense:
            indicators = jnp.unpackbits(responses, axis=1, count=len(table)).astype(table.dtype)
            terms = jnp.matmul(indicators, table, precision="highest")
        else:
            terms = table.at[responses].get(mode="fill", fill_value=0).sum(axis=1)
        terms += log_weights[group]
        maximum = terms.max(axis=1, keepdims=True)
        masses = jnp.exp(terms - maximum)
        mass = masses.sum(axis=1, keepdims=True)
        posterior = masses * (chunk_weight[:, None] / mass).astype(table.dtype)
        if is_dense:
            counts += jnp.matmul(indicators.T, posterior, precision="highest")
        else:
            counts = counts.at[responses].add(posterior[:, None], mode="drop")
        if len(log_weights) <= _MAX_GROUP_COUNT:
            members = jax.nn.one_hot(group, len(log_weights), dtype=table.dtype, axis=0)
            group_counts += jnp.matmul(members, posterior, precision="highest")
        else:
            group_counts = group_counts.at[group].add(posterior)
        return (total + jnp.sum(chunk_weight * (maximum + jnp.log(mass))[:, 0]), counts, group_counts), None

    zeros = jnp.zeros((), weight.dtype), jnp.zeros_like(table), jnp.zeros_like(log_weights)
    (total, counts, group_counts), _ = jax.lax.scan(
        add_chunk, zeros, (patterns.responses, patterns.group, weight)
    )
    return total, jnp.zeros_like(log_table).at[patterns.rows].set(counts), group_counts
