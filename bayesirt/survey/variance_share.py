"""The share of variance between clusters, under the full weights and every replicate."""

from itertools import pairwise

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.errors import DataError
from bayesirt.survey.design import Design
from bayesirt.survey.replicates import MAX_CHUNK_SIZE
from bayesirt.survey.statistics import (
    ROUNDING_TOLERANCE,
    Replicated,
    compute_replicate_averages,
    compute_srs_variance,
    standardize_columns,
)


def compute_variance_share(
    design: Design, values: np.ndarray, cluster: np.ndarray, *, is_corrected: bool
) -> Replicated:
    """Return 1 − within-cluster variance / total variance, for each column of `values`.

    With `is_corrected`, each cluster's sum of squares has Bessel's correction, and clusters of one person do
    not contribute to the within-cluster variance. The result then estimates the intraclass correlation.
    """
    cluster = pd.factorize(cluster)[0]
    sizes, cluster_weight = np.bincount(cluster), np.bincount(cluster, design.weight)
    if len(sizes) < 2 or sizes.max() < 2:
        raise DataError(
            f"`cluster=` divides {len(cluster):,} persons into {len(sizes):,} clusters. A share of variance "
            "needs at least two clusters, and a cluster with at least two persons."
        )
    factor = np.ones(len(sizes))
    if is_corrected:
        retained_share = 1 - np.bincount(cluster, design.weight**2) / cluster_weight**2
        factor = 1 / np.where(retained_share > ROUNDING_TOLERANCE, retained_share, np.inf)
    z = standardize_columns(design, values, "The values")
    membership = sparse.csc_array((design.weight, cluster, np.arange(len(cluster) + 1)))
    residuals = z - (membership @ z / cluster_weight[:, None])[cluster]
    squares, is_counted = factor[cluster, None] * residuals**2, factor[cluster, None] > 0
    counted_share = np.average(is_counted[:, 0], weights=design.weight)
    within = np.average(squares, axis=0, weights=design.weight) / counted_share

    mean, second_moment, mean_square, replicate_counted_share = np.split(
        compute_replicate_averages(design, np.hstack([z, z**2, squares, is_counted])),
        z.shape[1] * np.arange(1, 4),
        axis=1,
    )
    denominator = (second_moment - mean**2) * replicate_counted_share
    denominator[denominator < ROUNDING_TOLERANCE] = np.nan
    mean_shift = _sum_squared_mean_shifts(design, residuals, cluster, factor)
    replicate_total = np.where(design.weight_totals > 0, design.weight_totals, np.nan)[:, None]
    influence = (squares - within * is_counted) / counted_share - within * (z**2 - 1)
    return Replicated(
        1 - within,
        1 - (mean_square - mean_shift / replicate_total) / denominator,
        compute_srs_variance(design, influence),
    )


def _sum_squared_mean_shifts(
    design: Design, residuals: np.ndarray, cluster: np.ndarray, factor: np.ndarray
) -> np.ndarray:
    """Return Σ_c factor_c · (cluster weight) · (cluster mean of `residuals`)² under each replicate."""
    columns = np.column_stack([np.ones(len(cluster)), residuals])
    width, order = columns.shape[1], np.argsort(cluster, kind="stable")
    row_offsets = np.append(0, np.bincount(cluster).cumsum())
    min_weight = ROUNDING_TOLERANCE * np.bincount(cluster, design.weight)
    chunk_cluster_count = max(MAX_CHUNK_SIZE // (design.n_replicates * width), 1)
    result = np.zeros((design.n_replicates, width - 1))
    for start, stop in pairwise([*range(0, len(factor), chunk_cluster_count), len(factor)]):
        rows = order[row_offsets[start] : row_offsets[stop]]
        indices = (width * (cluster[rows, None] - start) + np.arange(width)).ravel()
        by_cluster = sparse.csr_array((columns[rows].ravel(), indices, width * np.arange(len(rows) + 1)))
        totals = design.take(rows).replicate_totals(by_cluster).reshape(design.n_replicates, -1, width)
        weight = np.where(totals[..., 0] > min_weight[start:stop], totals[..., 0], np.inf)
        result += np.einsum("rc,rcl->rl", factor[start:stop] / weight, totals[..., 1:] ** 2)
    return result
