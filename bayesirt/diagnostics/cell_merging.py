"""Merging the cells of an S-X² table that have small expected counts, by the rules that mirt uses."""

import math

import numpy as np

from bayesirt._backend import compile_kernel

MIN_EXPECTED_COUNT = 1


def merge_sparse_cells(expected: np.ndarray, person_counts: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the merged cell of each cell of `expected`, strata × scores, and the degrees of freedom.

    `person_counts` is by stratum, and positive. A merged cell's number is row × scores + column.
    """
    score_count = expected.shape[1]
    # A stratum with one person joins the next, or the previous if it is the last.
    stratum_rows, row, pending_count = [], 0, 0
    for count in person_counts.tolist():
        stratum_rows.append(row)
        pending_count += count
        if pending_count > 1:
            row, pending_count = row + 1, 0
    rows = np.minimum(stratum_rows, max(row - 1, 0))
    table = _sum_cells(expected, rows[:, None] * score_count + np.arange(score_count))
    columns = np.tile(np.arange(score_count), (len(table), 1))
    if score_count > 2:
        for row in np.flatnonzero(table.min(axis=1) < MIN_EXPECTED_COUNT).tolist():
            columns[row] = _merge_adjacent_scores(table[row].copy())
        offsets = np.arange(len(table))[:, None] * score_count
        columns = np.minimum(columns, _find_last_column(_sum_cells(table, offsets + columns)))
        table = _sum_cells(table, offsets + columns)
    merged_rows, cell_count = _merge_adjacent_rows(table.tolist())
    return merged_rows[rows, None] * score_count + columns[rows], cell_count - int(merged_rows[-1]) - 1


def _sum_cells(table: np.ndarray, cells: np.ndarray) -> np.ndarray:
    width = table.shape[1]
    return np.bincount(cells.ravel(), table.ravel(), (cells.max() // width + 1) * width).reshape(-1, width)


@compile_kernel()
def _merge_adjacent_scores(counts: np.ndarray) -> np.ndarray:
    """Merge the smallest count with its smaller neighbour until none is sparse. Return the new columns."""
    columns = np.arange(len(counts))
    for last in range(len(counts) - 1, 1, -1):
        index = 0
        for k in range(last + 1):
            index = k if counts[k] <= counts[index] else index
        if counts[index] >= MIN_EXPECTED_COUNT:
            break
        index -= index == last or (index > 0 and counts[index - 1] <= counts[index + 1])
        counts[index] += counts[index + 1]
        for k in range(index + 1, last):
            counts[k] = counts[k + 1]
        for k in range(len(columns)):
            columns[k] -= columns[k] > index
    return columns


def _find_last_column(table: np.ndarray) -> int:
    """Return the last column that has enough expected counts, and is used by enough rows, to be retained."""
    tail_sums, last = table.sum(axis=0)[::-1].cumsum()[::-1], table.shape[1] - 1
    while last > 1 and tail_sums[last] < MIN_EXPECTED_COUNT * math.ceil(len(table) * 0.1):
        last -= 1
    while last > 1 and np.mean(table[:, last] > 0) < 0.05:
        last -= 1
    return last


def _merge_adjacent_rows(rows: list[list[float]]) -> tuple[np.ndarray, int]:
    """Merge each row that has a sparse cell with its smaller neighbour. Return new rows and cell count."""
    heights, index = [1] * len(rows), 0
    while index < len(rows) and len(rows) > 1:
        if not any(0 < count < MIN_EXPECTED_COUNT for count in rows[index]):
            index += 1
            continue
        # Row sums are counts of persons, so ties are common, and rounding error must not break them.
        index -= index == len(rows) - 1 or (index > 0 and sum(rows[index - 1]) <= sum(rows[index + 1]) + 1e-6)
        rows[index] = [a + b for a, b in zip(rows[index], rows.pop(index + 1), strict=True)]
        heights[index] += heights.pop(index + 1)
    return np.arange(len(heights)).repeat(heights), sum(count > 0 for row in rows for count in row)
