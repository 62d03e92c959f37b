"""Weighted statistics of many value columns, under the full weights and every replicate at once.

Each takes a `Design` and values of shape (persons, L). For a group, pass `design.take(rows)`.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bayesirt.errors import DataError
from bayesirt.survey.design import Design

# Differences between sums of weights below this fraction of the total are rounding error.
ROUNDING_TOLERANCE = 1e-10
WOODRUFF_Z = 1.96


class Replicated(NamedTuple):
    """A statistic of each value column.

    Attributes
    ----------
    estimate : ndarray, shape (L,) or (L, k)
    replicates : ndarray, shape (R, L) or (R, L, k)
        NaN under a replicate that retains too few persons.
    simple_variance : ndarray, like `estimate`
        The variance under simple random sampling with the same sample size.
    """

    estimate: np.ndarray
    replicates: np.ndarray
    simple_variance: np.ndarray


def weighted_mean(design: Design, values: np.ndarray) -> Replicated:
    """Return the mean of each column."""
    mean = compute_weighted_average(design, values)
    centred = values - mean
    return Replicated(
        mean, mean + compute_replicate_averages(design, centred), compute_srs_variance(design, centred)
    )


def weighted_sd(design: Design, values: np.ndarray) -> Replicated:
    """Return the SD of each column: the square root of Σw(x − mean)²/Σw."""
    centred = values - compute_weighted_average(design, values)
    squares = centred**2
    variance = compute_weighted_average(design, squares)
    first_moment, second_moment = np.split(
        compute_replicate_averages(design, np.hstack([centred, squares])), 2, axis=1
    )
    influence = (squares - variance) / np.where(variance > 0, 2 * np.sqrt(variance), np.inf)
    replicates = np.sqrt(np.maximum(second_moment - first_moment**2, 0))
    return Replicated(np.sqrt(variance), replicates, compute_srs_variance(design, influence))


def weighted_shares(design: Design, codes: np.ndarray, n_categories: int) -> Replicated:
    """Return the share of each of the categories 0, 1, ... in each column of `codes`: (L, n_categories)."""
    indicators = _encode_one_hot(codes, n_categories)
    shares = compute_weighted_average(design, indicators).reshape(-1, n_categories).clip(0, 1)
    replicates = compute_replicate_averages(design, indicators).reshape(-1, *shares.shape)
    return Replicated(shares, replicates, shares * (1 - shares) / _compute_sample_df(design))


def weighted_percentile(design: Design, values: np.ndarray, share: float) -> Replicated:
    """Return the smallest value of each column with at least `share` of the weight at or below it.

    The delete-one jackknife is inconsistent for a percentile's variance, so a generated jackknife uses
    Woodruff's method: the change in the share below the percentile, divided by the density.
    """
    order = np.argsort(values.T, axis=1)
    ordered = np.take_along_axis(values.T, order, axis=1)
    cumulative = np.cumsum(design.weight[order], axis=1) / design.weight.sum()

    def get_quantiles(shares: np.ndarray) -> np.ndarray:
        indices = (cumulative < np.maximum(shares - ROUNDING_TOLERANCE, ROUNDING_TOLERANCE)[:, None]).sum(
            axis=1
        )
        return ordered[np.arange(len(ordered)), indices]

    estimate = get_quantiles(np.full(len(ordered), share))
    share_below = weighted_mean(design, (values <= estimate).astype(float))
    change = share_below.replicates - share_below.estimate
    srs_variance = share * (1 - share) / _compute_sample_df(design)
    half_width = WOODRUFF_Z * np.sqrt(np.fmax(design.coefficients @ np.nan_to_num(change) ** 2, srs_variance))
    low, high = np.clip([share - half_width, share + half_width], 0, 1)
    slope = (get_quantiles(high) - get_quantiles(low)) / np.where(high > low, high - low, np.inf)
    replicates = estimate - slope * change
    if (is_direct := ~design.linear_percentiles).any():
        for column, (rows, sorted_values) in enumerate(zip(order, ordered, strict=True)):
            indices = _find_replicate_quantile_indices(design, rows, share)
            replicates[is_direct, column] = sorted_values[indices[is_direct]]
        replicates[np.isnan(change)] = np.nan
    return Replicated(estimate, replicates, share_below.simple_variance * slope**2)


def compute_weighted_average(design: Design, values: Any) -> np.ndarray:
    """Return the weighted mean of each column, dense or sparse."""
    return values.T @ design.weight / design.weight.sum()


def standardize_columns(design: Design, values: np.ndarray, description: str) -> np.ndarray:
    """Return the columns with a weighted mean of 0 and SD of 1. `description` starts the error message."""
    if not np.ptp(values, axis=0).all():
        raise DataError(f"{description} are constant, so the statistic is undefined.")
    centred = values - compute_weighted_average(design, values)
    return centred / np.sqrt(compute_weighted_average(design, centred**2))


def compute_replicate_averages(design: Design, values: Any) -> np.ndarray:
    """Return the mean of each column under each replicate; NaN where a replicate has none of the persons."""
    total = design.weight_totals
    return design.replicate_totals(values) / np.where(_has_weight(design), total, np.nan)[:, None]


def compute_srs_variance(design: Design, influence: np.ndarray) -> np.ndarray:
    """Return the variance under simple random sampling of a statistic with these influence values."""
    return compute_weighted_average(design, influence**2) / _compute_sample_df(design)


def _has_weight(design: Design) -> np.ndarray:
    return design.weight_totals > ROUNDING_TOLERANCE * design.weight.sum()


def _compute_sample_df(design: Design) -> float:
    return float(np.count_nonzero(design.weight) - 1) or np.nan


def _encode_one_hot(codes: np.ndarray, n_categories: int) -> sparse.csr_array:
    """Return a one-hot matrix with a column for each category of each column of `codes`."""
    row_count, column_count = codes.shape
    columns = (codes + n_categories * np.arange(column_count)).ravel()
    entries = np.ones(codes.size), columns, column_count * np.arange(row_count + 1)
    return sparse.csr_array(entries, shape=(row_count, column_count * n_categories))


def _find_replicate_quantile_indices(design: Design, order: np.ndarray, share: float) -> np.ndarray:
    """Return the index into `order` at which each replicate's cumulative weight reaches `share`.

    Totals over bins of the sorted persons bracket the index, so that few rows need a cumulative sum.
    """
    row_count = len(order)
    bin_size = int(np.sqrt(row_count))
    bins = np.empty(row_count, np.int64)
    bins[order] = np.arange(row_count) // bin_size
    bin_totals = design.replicate_totals(_encode_one_hot(bins[:, None], (row_count - 1) // bin_size + 1))
    preceding_weight = np.cumsum(bin_totals, axis=1) - bin_totals
    target = (share - ROUNDING_TOLERANCE) * design.weight_totals
    target_bins = (preceding_weight[:, 1:] < target[:, None]).sum(axis=1)[_has_weight(design)]
    first_bin, last_bin = target_bins.min(initial=bins.max()), target_bins.max(initial=0)
    rows = order[first_bin * bin_size : (max(first_bin, last_bin) + 1) * bin_size]
    cumulative_weight = np.cumsum(design.replicate_weights(rows), axis=0)
    return np.minimum(
        first_bin * bin_size + (cumulative_weight < target - preceding_weight[:, first_bin]).sum(axis=0),
        row_count - 1,
    )
