"""Classical item statistics, and data validation before a fit."""

import numpy as np
import pandas as pd

from bayesirt.data.cells import ScoreTable
from bayesirt.data.subsets import find_connected_subsets


def compute_item_statistics(data: ScoreTable, code_counts: pd.DataFrame | None) -> pd.DataFrame:
    """Return the table of `Responses.describe`."""
    cells, counts = data.cells, data.category_counts
    person = cells.person
    response_counts = counts.sum(axis=1)
    mean = divide_or_nan(counts @ np.arange(counts.shape[1]), response_counts)
    total_scores = np.bincount(person, cells.score, data.n_persons)
    max_total_scores = np.bincount(person, data.max_score[cells.item], data.n_persons)
    item_rest = compute_item_rest_correlations(data)
    table = pd.DataFrame(
        {
            "n": response_counts,
            "mean": mean,
            "max_score": data.max_score,
            "proportion": mean / data.max_score,
            "item_rest": item_rest,
        },
        index=data.item_ids,
    )
    if code_counts is not None:
        table = table.join(code_counts)
    table["flag"] = pd.array(
        list(map(_format_flags, counts, data.max_score, item_rest, strict=True)), dtype="str"
    )
    has_responses = max_total_scores > 0
    subsets = [data.item_ids[items].tolist() for items, _ in find_connected_subsets(data)]
    table.attrs = {
        "n_without_responses": int((~has_responses).sum()),
        "without_responses": data.person_ids[~has_responses].tolist(),
        "n_zero_scores": int((has_responses & (total_scores == 0)).sum()),
        "n_perfect_scores": int((has_responses & (total_scores == max_total_scores)).sum()),
        "disconnected_subsets": subsets if len(subsets) > 1 else [],
        "alpha": compute_alpha(data),
    }
    return table


def compute_alpha(data: ScoreTable) -> float:
    """Return Cronbach's alpha, or the mean of the booklets' alphas weighted by their total sums of squares.

    Scores are centred on their item means. The result is NaN if the totals have no variance.
    """
    person, item_score = data.cells.person, _centre_scores(data)
    lengths = np.diff(data.cells.start)
    totals, square_sums = (np.bincount(person, item_score**k, data.n_persons)[lengths > 1] for k in (1, 2))
    lengths, total_square_sum = lengths[lengths > 1], totals @ totals
    if total_square_sum < 1e-9:
        return np.nan
    return float(lengths / (lengths - 1) @ (totals**2 - square_sums) / total_square_sum)


def compute_rest_scores(data: ScoreTable) -> tuple[np.ndarray, np.ndarray]:
    """Return for each cell the centred score, and the person's rest score (NaN without other responses).

    The other scores are centred on their item means, summed and divided by their maximum total, so that
    booklet difficulty and length are not confounded with ability.
    """
    cells, item_score = data.cells, _centre_scores(data)
    row_lengths = np.diff(cells.start)

    def sum_other_items(values: np.ndarray) -> np.ndarray:
        return (
            np.add.reduceat(values, cells.start[:-1][row_lengths > 0]).repeat(row_lengths[row_lengths > 0])
            - values
        )

    return item_score, divide_or_nan(
        sum_other_items(item_score), sum_other_items(data.max_score.astype(float).take(cells.item))
    )


def compute_item_rest_correlations(data: ScoreTable) -> np.ndarray:
    """Return each item's correlation with its rest score: the corrected item-total one for complete data."""
    item, (item_score, rest_score) = data.cells.item.astype(np.intp), compute_rest_scores(data)
    if not (has_rest := np.isfinite(rest_score)).all():
        item, item_score, rest_score = (values[has_rest] for values in (item, item_score, rest_score))
    response_counts = np.bincount(item, minlength=data.n_items)

    def average_by_item(values: np.ndarray) -> np.ndarray:
        return divide_or_nan(np.bincount(item, values, data.n_items), response_counts)

    item_mean, rest_mean = average_by_item(item_score), average_by_item(rest_score)
    item_variance, rest_variance = (
        average_by_item(item_score * item_score) - item_mean**2,
        average_by_item(rest_score * rest_score) - rest_mean**2,
    )
    has_variance = np.minimum(item_variance, rest_variance) > 1e-12  # Tolerance for rounding error.
    return divide_or_nan(
        average_by_item(item_score * rest_score) - item_mean * rest_mean,
        np.sqrt(np.where(has_variance, item_variance * rest_variance, 0)),
    )


def _centre_scores(data: ScoreTable) -> np.ndarray:
    counts = data.category_counts
    item_mean = divide_or_nan(counts @ np.arange(counts.shape[1]), counts.sum(axis=1))
    return data.cells.score - item_mean.take(data.cells.item)


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(len(numerator), np.nan), where=denominator > 0)


def _format_flags(counts: np.ndarray, max_score: int, item_rest: float) -> str:
    observed_scores = np.flatnonzero(counts)
    if len(observed_scores) < 2:
        return f"everyone scored {observed_scores[0]}" if len(observed_scores) else "nobody asked"
    flags = [f"unused score {score}" for score in np.flatnonzero(counts[: max_score + 1] == 0)]
    if item_rest < -1e-9:
        flags.append("negative item-rest correlation, so possibly reverse-keyed")
    return "; ".join(flags)
