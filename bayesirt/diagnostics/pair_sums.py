"""Compiled sums over the items, and the pairs of items, that were administered together.

`start` and `item` list the items of each form or person in ascending order, as in `Cells`.
"""

from typing import NamedTuple, Self

import numpy as np

from bayesirt._backend import compile_kernel


class Pairs(NamedTuple):
    """Pairs with `first` < `second`, sorted. Those of the first item i are ``start[i]:start[i + 1]``."""

    start: np.ndarray
    first: np.ndarray
    second: np.ndarray

    @classmethod
    def from_sorted_items(cls, first: np.ndarray, second: np.ndarray, item_count: int) -> Self:
        start = np.searchsorted(first, np.arange(item_count + 1))
        return cls(start, first.astype(np.int64), second.astype(np.int64))


@compile_kernel(fastmath=True)
def average_cell_curves(
    start: np.ndarray, item: np.ndarray, row: np.ndarray, density: np.ndarray, curves: np.ndarray
) -> np.ndarray:
    """Average `curves`, layers × items × nodes, over ``density[row[person]]``. Return cells × layers."""
    means = np.empty((len(item), len(curves)))
    for person in range(len(row)):
        index = row[person]
        for cell in range(start[person], start[person + 1]):
            for layer in range(len(curves)):
                total, i = 0.0, item[cell]
                for node in range(density.shape[1]):
                    total += density[index, node] * curves[layer, i, node]
                means[cell, layer] = total
    return means


@compile_kernel()
def _allocate_pair_buffer(start: np.ndarray) -> np.ndarray:
    max_length = 0
    for row in range(len(start) - 1):
        max_length = max(max_length, start[row + 1] - start[row])
    return np.empty((max_length * (max_length - 1) // 2, 3), np.int64)


@compile_kernel()
def _find_pairs(items: np.ndarray, pairs: Pairs, buffer: np.ndarray) -> int:
    """Fill `buffer` with the two indices in `items` and the index of each pair, and return their count."""
    count = 0
    for a in range(len(items)):
        b, pair, stop = a + 1, pairs.start[items[a]], pairs.start[items[a] + 1]
        while b < len(items) and pair < stop:
            difference = pairs.second[pair] - items[b]
            if difference == 0:
                buffer[count, 0], buffer[count, 1], buffer[count, 2] = a, b, pair
                count += 1
            pair += difference <= 0
            b += difference >= 0
    return count


@compile_kernel()
def sum_cell_products(
    start: np.ndarray,
    item: np.ndarray,
    pairs: Pairs,
    left: np.ndarray,
    right: np.ndarray,
    cluster: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Add the symmetrised product of the cells' `left` and `right` values to `totals`, clusters × pairs."""
    buffer = _allocate_pair_buffer(start)
    for person in range(len(cluster)):
        offset, row = start[person], totals[cluster[person]]
        for k in range(_find_pairs(item[offset : start[person + 1]], pairs, buffer)):
            a, b = offset + buffer[k, 0], offset + buffer[k, 1]
            row[buffer[k, 2]] += (left[a] * right[b] + left[b] * right[a]) / 2


@compile_kernel()
def sum_node_weights(start: np.ndarray, item: np.ndarray, pairs: Pairs, weights: np.ndarray) -> np.ndarray:
    """Return as pairs × nodes the sum of `weights`, forms × nodes, over the forms that have each pair."""
    buffer, totals = _allocate_pair_buffer(start), np.zeros((len(pairs.first), weights.shape[1]))
    for form in range(len(weights)):
        for k in range(_find_pairs(item[start[form] : start[form + 1]], pairs, buffer)):
            pair = buffer[k, 2]
            for node in range(weights.shape[1]):
                totals[pair, node] += weights[form, node]
    return totals


@compile_kernel(fastmath=True)
def integrate_products(
    start: np.ndarray,
    item: np.ndarray,
    pairs: Pairs,
    forms: np.ndarray,
    weights: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """Return by pair (i, j) the sum over `forms` f and nodes q of weights[f, q]·values[i, q]·values[j, q]."""
    buffer, totals = _allocate_pair_buffer(start), np.zeros(len(pairs.first))
    for row in range(len(forms)):
        items = item[start[forms[row]] : start[forms[row] + 1]]
        for k in range(_find_pairs(items, pairs, buffer)):
            i, j, total = items[buffer[k, 0]], items[buffer[k, 1]], 0.0
            for node in range(weights.shape[1]):
                total += weights[row, node] * values[i, node] * values[j, node]
            totals[buffer[k, 2]] += total
    return totals


@compile_kernel(fastmath=True)
def multiply_pair_covariance(
    start: np.ndarray,
    item: np.ndarray,
    pairs: Pairs,
    form_patterns: tuple[np.ndarray, np.ndarray, np.ndarray],
    prior: np.ndarray,
    curves: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    coefficients: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the terms that depend on the forms in `MomentModel.multiply_covariance`, which defines them.

    `form_patterns` has the CSR arrays of the person counts by form and row of `prior`. `curves` has the
    scores' means and variances, the means of u, and its covariances with the scores, as items × nodes.
    The results are the covariances by pair, and by item and node the weighted sums of h and of f − E f.
    """
    (mean, variance, u_mean, u_covariance), (row_start, pattern, count) = curves, form_patterns
    buffer, node_count = _allocate_pair_buffer(start), mean.shape[1]
    by_pair, h_sums, f_sums = np.zeros(len(coefficients)), np.zeros(mean.shape), np.zeros(mean.shape)
    for form in range(len(start) - 1):
        items = item[start[form] : start[form + 1]]
        pair_count, h = _find_pairs(items, pairs, buffer), np.zeros((len(items), node_count))
        for k in range(pair_count):
            a, b, coefficient = buffer[k, 0], buffer[k, 1], coefficients[buffer[k, 2]]
            i, j = items[a], items[b]
            for node in range(node_count):
                h[a, node] += coefficient * mean[j, node]
            for node in range(node_count):
                h[b, node] += coefficient * mean[i, node]
        f, weight, weighted_f = np.zeros(node_count), np.zeros(node_count), np.zeros(node_count)
        for a, i in enumerate(items):
            for node in range(node_count):
                f[node] += u_mean[i, node] + mean[i, node] * h[a, node] / 2
        for row in range(row_start[form], row_start[form + 1]):
            density, f_mean = prior[pattern[row]], 0.0
            for node in range(node_count):
                f_mean += density[node] * f[node]
            for node in range(node_count):
                weight[node] += count[row] * density[node]
                weighted_f[node] += count[row] * density[node] * (f[node] - f_mean)
        for a, i in enumerate(items):
            for node in range(node_count):
                h_sums[i, node] += weight[node] * h[a, node]
                f_sums[i, node] += weighted_f[node]
                # From here on, `h` holds the factor of the other item's mean in each pair's covariance.
                within = u_covariance[i, node] + h[a, node] * variance[i, node]
                h[a, node] = weight[node] * within + weighted_f[node] * mean[i, node] / 2
        for k in range(pair_count):
            a, b, total = buffer[k, 0], buffer[k, 1], 0.0
            i, j = items[a], items[b]
            for node in range(node_count):
                total += h[a, node] * mean[j, node] + h[b, node] * mean[i, node]
            by_pair[buffer[k, 2]] += total
    return by_pair, h_sums, f_sums
