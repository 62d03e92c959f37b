"""Detection of non-item columns (totals, grades and group numbers) from their relation to other columns."""

from collections.abc import Iterator
from statistics import median

import numpy as np
import pandas as pd

from bayesirt.data.score_sample import ScoreSample, create_hash_weights
from bayesirt.errors import format_labels

SUM_CHECK_ROW_COUNT, GRADE_SCREEN_ROW_COUNT = 400, 100
MAX_SUM_CHECK_CELL_COUNT, MIN_SUM_CHECK_COLUMN_COUNT = 50_000_000, 20
# The minimum number of distinct response patterns on each side of a cut score for a column to be a grade.
MIN_CUT_PATTERN_COUNT = 10
NON_ITEM_HINT = "Name the items with `items=`. If it is an item, declare its range with `max_score=`."
# The minimum entropy, in nats, at which a column's equality with a total or subtotal is not a coincidence.
MIN_TOTAL_ENTROPY, MIN_SUBTOTAL_ENTROPY = 8, 24
# The upper bound that measurement error imposes on an item-rest correlation.
MAX_ITEM_CORRELATION = 0.95


def find_non_items(sample: ScoreSample, labels: pd.Index) -> tuple[dict[int, str], dict[int, str]]:
    """Return the error messages and the warning messages for non-item columns, by item index."""
    errors = dict(find_sums(sample, labels)) or dict(find_grades(sample))
    warnings: dict[int, str] = {}
    for index, reason, is_conclusive in () if errors else find_unrelated_columns(sample):
        (errors if is_conclusive else warnings)[index] = reason
    return (
        {index: f"{reason}. {NON_ITEM_HINT}" for index, reason in errors.items()},
        {
            index: f"{reason}, but it is read as an item. {NON_ITEM_HINT}"
            for index, reason in warnings.items()
        },
    )


def find_sums(sample: ScoreSample, labels: pd.Index) -> Iterator[tuple[int, str]]:
    """Yield the index of each column that equals a sum of other columns, with a message."""
    candidates = np.flatnonzero(sample.is_range_inferred & (sample.max_score > sample.max_score.min()))
    if not len(candidates):
        return
    # Each test reads all columns. Among thousands, only those with the highest scores are tested.
    cell_count = min(sample.table.shape[0], SUM_CHECK_ROW_COUNT) * len(labels)
    max_count = max(MAX_SUM_CHECK_CELL_COUNT // max(cell_count, 1), MIN_SUM_CHECK_COLUMN_COUNT)
    candidates = candidates[np.argsort(-sample.max_score[candidates], kind="stable")[:max_count]]
    by_item = sample.table.tocsc()
    for index in candidates.tolist():
        rows = by_item.indices[by_item.indptr[index] : by_item.indptr[index + 1]]
        scores = sample.table[rows[:: len(rows) // SUM_CHECK_ROW_COUNT + 1]].toarray()
        if len(summands := find_summands(scores, index, sample.max_score)):
            yield index, f"it is the sum of the columns {format_labels(labels[summands])}"


def find_grades(sample: ScoreSample) -> Iterator[tuple[int, str]]:
    """Yield (index, message) for each column that is a function of the rest score, such as a grade."""
    table = sample.table
    scores = table[:: table.shape[0] // GRADE_SCREEN_ROW_COUNT + 1].toarray().astype(np.int32)
    # Each key stores a rest score in its high bits and the item's score in its low byte.
    keys = np.sort((scores.sum(axis=1, keepdims=True) - scores) << 8 | scores, axis=0)
    has_conflict = ((keys[1:] != keys[:-1]) & (keys[1:] >> 8 == keys[:-1] >> 8)).any(axis=0)
    changes = np.diff(keys & 0xFF, axis=0)
    has_conflict |= (changes > 0).any(axis=0) & (changes < 0).any(axis=0)
    if not len(candidates := np.flatnonzero(sample.is_range_inferred & ~has_conflict & scores.any(axis=0))):
        return
    patterns = table.astype(np.uint64) @ create_hash_weights(table.shape[1])
    distinct = table[np.unique(patterns, return_index=True)[1]]
    totals, by_candidate = distinct.sum(axis=1), distinct[:, candidates].tocsc()
    for position, index in enumerate(candidates.tolist()):
        grades = by_candidate[:, position].toarray()
        _, first_rows, total_indices, counts = np.unique(
            totals - grades, return_index=True, return_inverse=True, return_counts=True
        )
        steps = np.diff(grades[first_rows])
        is_function = (grades[first_rows][total_indices] == grades).all()
        cut_count = np.minimum(counts[1:], counts[:-1])[steps != 0].sum()
        is_monotone = (steps >= 0).all() or (steps <= 0).all()
        if is_function and is_monotone and cut_count >= MIN_CUT_PATTERN_COUNT:
            yield index, "the sum of the other columns determines it, as for a grade"


def find_unrelated_columns(sample: ScoreSample) -> Iterator[tuple[int, str, bool]]:
    """Yield (index, message, is_conclusive) for columns with an atypical correlation and range or row order.

    `is_conclusive` is false if the column could also be a low-discrimination item by which the rows are
    sorted.
    """
    level_count = (sample.category_counts > 0).sum(axis=1)
    has_many_levels = level_count > 2 * max(median(level_count.tolist()), 2)
    is_in_runs = find_items_in_runs(sample)
    if not len(candidates := np.flatnonzero(sample.is_range_inferred & (has_many_levels | is_in_runs))):
        return
    correlation = abs(sample.rest_scores.correlation)
    standard_error = 1 / np.sqrt(np.maximum(sample.category_counts.sum(axis=1) - 3, 1))
    median_correlation = np.median(correlation)
    is_weak, is_lower = (
        correlation < median_correlation / 2,
        correlation + 3 * standard_error < median_correlation,
    )
    if (is_in_runs & ~is_weak & ~has_many_levels).any():  # The rows are sorted by item scores.
        is_in_runs[:] = False
    # Sorting by one low-discrimination item also gives two runs, so a binary column is flagged only if its
    # `correlation` is near zero.
    is_in_runs &= (level_count > 2) | (is_lower & (correlation < 2 * standard_error))
    for index in candidates.tolist():
        evidence = (
            f"its correlation with the other items is {correlation[index]:.2f} "
            f"(median {median_correlation:.2f})"
        )
        if has_many_levels[index] and correlation[index] > np.tanh(
            np.arctanh(MAX_ITEM_CORRELATION) + 3 * standard_error[index]
        ):
            yield index, f"{evidence}, as for a total", True
        elif is_in_runs[index] and (is_weak[index] or (has_many_levels[index] and is_lower[index])):
            is_highest = sample.max_score[index] > np.delete(sample.max_score, index).max()
            yield (
                index,
                f"its values form runs of rows and {evidence}, as for a class number",
                has_many_levels[index] or is_highest,
            )
        elif has_many_levels[index] and is_weak[index] and is_lower[index]:
            yield (
                index,
                f"it has {level_count[index]} different values and {evidence}, as for a class number",
                True,
            )


def find_summands(scores: np.ndarray, index: int, max_score: np.ndarray) -> np.ndarray:
    """Return the indices of the columns of `scores` that sum to column `index`, excluding coincidences."""
    hashes = create_hash_weights(max(scores.shape))
    # Duplicate response patterns carry no information, and are dropped.
    scores = scores[np.unique(scores.astype(np.uint64) @ hashes[: scores.shape[1]], return_index=True)[1]]
    total = scores[:, index]
    entropy = -np.log(np.bincount(total)[total] / len(total)).sum()
    candidates = np.flatnonzero(scores.any(axis=0) & (max_score < max_score[index]))
    if (
        len(candidates) > 2
        and entropy > MIN_TOTAL_ENTROPY
        and (scores[:, candidates].sum(axis=1) == total).all()
    ):
        return candidates
    if entropy < MIN_SUBTOTAL_ENTROPY:
        return candidates[:0]

    # Hashes are linear, so a run of adjacent columns is a difference of two cumulative sums.
    column_hashes = hashes[: len(scores)] @ scores.astype(np.uint64)
    cumulative = np.cumulative_sum(column_hashes[candidates], include_initial=True)
    for start, stop in enumerate(pd.Index(cumulative).get_indexer(cumulative + column_hashes[index])):
        if stop - start > 1:
            return candidates[start:stop]

    # Other subsets, including reversed items, are found by least squares, which needs more rows than columns.
    is_bounded = (scores[:, candidates] <= total[:, None]).all(axis=0)
    candidates = candidates[is_bounded | (2 * max_score[candidates] < max_score[index])]
    if len(candidates) > 1 and len(scores) > 2 * len(candidates) + 10:
        predictors = np.c_[scores[:, candidates], np.ones(len(scores))]
        coefficients = np.linalg.lstsq(predictors, total.astype(float))[0]
        summands = candidates[abs(coefficients[:-1]) > 1e-6]
        if len(summands) > 1 and np.allclose(predictors @ coefficients, total, atol=1e-6):
            return summands
    return candidates[:0]


def find_items_in_runs(sample: ScoreSample) -> np.ndarray:
    """Return a mask of the items whose scores have far fewer runs across persons than in a random order."""
    table, counts = sample.table.tocsc(), sample.category_counts
    response_count = np.diff(table.indptr)
    expected = response_count - (counts**2).sum(axis=1) / np.maximum(response_count, 1)
    # Element k counts the changes of score among the first k cells.
    changes = np.r_[0, 0, np.cumsum(table.data[1:] != table.data[:-1])]
    start, stop = table.indptr[:-1], table.indptr[1:]
    observed = changes[stop] - changes[np.minimum(start + 1, stop)]
    return observed < np.minimum(expected / 4, expected - 3 * np.sqrt(expected))
