"""The distribution of a sum score given ability, by the recursion of Lord and Wingersky (1984)."""

from typing import Any

import numpy as np

from bayesirt._backend import compile_inline, compile_kernel
from bayesirt._backend.simd import VECTOR_WIDTH, find_tile_maximum, load_tile, store_tile

# Arithmetic on subnormal numbers is many times slower.
_MIN_PROBABILITY = 1e-280
# A convolution computes this many rows at once. Its operands are followed by as many rows of zeros.
_ROW_COUNT = 4


def compute_sum_distribution(
    probabilities: np.ndarray, max_score: np.ndarray, tolerance: float = 0.0
) -> np.ndarray:
    """Return P(sum score | node) as sum scores × nodes, for the scores 0 to ``max_score.sum()``.

    `probabilities` is scores × items × nodes. Entries above an item's `max_score` are ignored. Tails below
    `tolerance` may be dropped from any partial sum, which makes the time nearly linear in the items.
    """
    probabilities, max_score = np.ascontiguousarray(probabilities, float), np.array(max_score, np.int64)
    distribution = np.zeros((max_score.sum() + 1, probabilities.shape[2]))
    buffers = np.zeros((2, len(distribution) + (_ROW_COUNT + 1) * (len(max_score) + 2), VECTOR_WIDTH))
    factors = np.empty((len(max_score), 3), np.int64)
    _convolve_items(
        probabilities, max_score, max(tolerance, _MIN_PROBABILITY), *buffers, factors, distribution
    )
    return distribution


@compile_kernel()
def _convolve_items(
    probabilities: np.ndarray,
    max_score: np.ndarray,
    tolerance: float,
    source: np.ndarray,
    target: np.ndarray,
    factors: np.ndarray,
    distribution: np.ndarray,
) -> None:
    """Convolve pairs of factors until one remains, for `VECTOR_WIDTH` nodes at a time.

    A row of `factors` has a distribution's first row in `source`, its number of rows and its lowest score.
    """
    for first_node in range(0, distribution.shape[1], VECTOR_WIDTH):
        lane_count, row = min(VECTOR_WIDTH, distribution.shape[1] - first_node), _ROW_COUNT
        for item in range(len(max_score)):
            length = max_score[item] + 1
            _clear_rows(source, row, length + _ROW_COUNT)
            for score in range(length):
                for lane in range(lane_count):
                    source[row + score, lane] = probabilities[score, item, first_node + lane]
            factors[item, 0], factors[item, 1], factors[item, 2] = row, length, 0
            row += length + _ROW_COUNT
        factor_count = len(max_score)
        while factor_count > 1:
            row = _ROW_COUNT
            for index in range(0, factor_count, 2):
                start, length, lowest = factors[index, 0], factors[index, 1], factors[index, 2]
                if index + 1 < factor_count:
                    other = factors[index + 1]
                    _convolve_pair(source, start, length, other[0], other[1], target, row)
                    length, lowest = length + other[1] - 1, lowest + other[2]
                else:
                    for k in range(length):
                        store_tile(target, (row + k) * VECTOR_WIDTH, _load_row(source, start + k))
                first_row, row = row, row + length
                while length > 1 and find_tile_maximum(_load_row(target, row - 1)) < tolerance:
                    row, length = row - 1, length - 1
                while length > 1 and find_tile_maximum(_load_row(target, first_row)) < tolerance:
                    _clear_rows(target, first_row, 1)
                    first_row, length, lowest = first_row + 1, length - 1, lowest + 1
                _clear_rows(target, row, _ROW_COUNT)
                row += _ROW_COUNT
                factors[index // 2, 0], factors[index // 2, 1], factors[index // 2, 2] = (
                    first_row,
                    length,
                    lowest,
                )
            source, target, factor_count = target, source, (factor_count + 1) // 2
        for k in range(factors[0, 1]):
            for lane in range(lane_count):
                distribution[factors[0, 2] + k, first_node + lane] = source[factors[0, 0] + k, lane]


@compile_inline()
def _load_row(rows: np.ndarray, row: int) -> Any:
    return load_tile(rows, row * VECTOR_WIDTH, VECTOR_WIDTH)


@compile_inline()
def _clear_rows(rows: np.ndarray, start: int, count: int) -> None:
    for row in range(start, start + count):
        # The first row is always 0.
        store_tile(rows, row * VECTOR_WIDTH, _load_row(rows, 0))


@compile_inline(fastmath={"contract"})
def _convolve_pair(
    source: np.ndarray,
    left: int,
    left_length: int,
    right: int,
    right_length: int,
    target: np.ndarray,
    row: int,
) -> None:
    """Store the convolution of the rows from `left` and from `right` in `target`, from `row` on."""
    for total in range(0, left_length + right_length - 1, _ROW_COUNT):
        first = second = third = fourth = _load_row(source, 0)
        for score in range(max(total - right_length + 1, 0), min(total + _ROW_COUNT, left_length)):
            factor, other = _load_row(source, left + score), right + total - score
            first += factor * _load_row(source, other)
            second += factor * _load_row(source, other + 1)
            third += factor * _load_row(source, other + 2)
            fourth += factor * _load_row(source, other + 3)
        for k, sums in enumerate((first, second, third, fourth)):
            store_tile(target, (row + total + k) * VECTOR_WIDTH, sums)


@compile_kernel()
def _add_item(
    distribution: np.ndarray, max_total: int, probabilities: np.ndarray, item: int, max_score: int
) -> None:
    """Convolve the rows 0 to `max_total` of `distribution` with one item, in place."""
    distribution[max_total + 1 : max_total + max_score + 1] = 0.0
    # In descending order, each row is overwritten after its last use.
    for total in range(max_total, -1, -1):
        source = distribution[total]
        for score in range(1, max_score + 1):
            target, factor = distribution[total + score], probabilities[score, item]
            for node in range(len(source)):
                target[node] += source[node] * factor[node]
        factor = probabilities[0, item]
        for node in range(len(source)):
            source[node] = source[node] * factor[node] if source[node] > _MIN_PROBABILITY else 0.0


@compile_kernel(fastmath={"reassoc", "contract"})
def compute_scores_given_sums(
    probabilities: np.ndarray,
    max_score: np.ndarray,
    forms: tuple[np.ndarray, np.ndarray],
    profiles: tuple[np.ndarray, np.ndarray, np.ndarray],
    prior: np.ndarray,
) -> np.ndarray:
    """Return P(score | sum score), with a row for each item of each profile, or 0 for an impossible sum.

    `forms` has the offsets and the items of the forms. `profiles` has each profile's form, ascending,
    its sum score and its row of `prior`, which is rows × nodes. The rest-score distributions of n items take
    n·log n convolutions: level d of `levels` has the items outside the current block of 2^d items.
    """
    (start, form_items), (form, total, prior_row) = forms, profiles
    offsets = np.zeros(len(form) + 1, np.int64)
    for profile in range(len(form)):
        offsets[profile + 1] = offsets[profile] + start[form[profile] + 1] - start[form[profile]]
    result, first, node_count = np.zeros((offsets[-1], len(probabilities))), 0, prior.shape[1]
    while first < len(form):
        items, stop = form_items[start[form[first]] : start[form[first] + 1]], first
        while stop < len(form) and form[stop] == form[first]:
            stop += 1
        depth, form_total = 0, 0
        while 1 << depth < len(items):
            depth += 1
        for item in items:
            form_total += max_score[item]
        levels, max_totals = np.empty((depth + 1, form_total + 1, node_count)), np.zeros(depth + 1, np.int64)
        levels[depth, 0] = 1.0
        for index, item in enumerate(items):
            for level in range(depth - 1, -1, -1):
                if index % (1 << level):
                    continue
                distribution, max_totals[level] = levels[level], max_totals[level + 1]
                for row in range(max_totals[level] + 1):
                    for node in range(node_count):
                        distribution[row, node] = levels[level + 1, row, node]
                sibling = index ^ (1 << level)
                for other in items[sibling : sibling + (1 << level)]:
                    _add_item(distribution, max_totals[level], probabilities, other, max_score[other])
                    max_totals[level] += max_score[other]
            for profile in range(first, stop):
                joint, density, marginal = result[offsets[profile] + index], prior[prior_row[profile]], 0.0
                lowest, highest = max(total[profile] - max_totals[0], 0), min(total[profile], max_score[item])
                for score in range(lowest, highest + 1):
                    rest, factor, value = levels[0, total[profile] - score], probabilities[score, item], 0.0
                    for node in range(node_count):
                        value += density[node] * factor[node] * rest[node]
                    joint[score] = value
                    marginal += value
                for score in range(len(joint) if marginal > 0 else 0):
                    joint[score] /= marginal
        first = stop
    return result
