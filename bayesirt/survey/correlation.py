"""Weighted correlations under the full weights and every replicate."""

import numpy as np

from bayesirt.survey.design import Design
from bayesirt.survey.statistics import (
    ROUNDING_TOLERANCE,
    Replicated,
    compute_replicate_averages,
    compute_srs_variance,
    standardize_columns,
)


def compute_weighted_correlation(
    design: Design, values: np.ndarray, others: np.ndarray, other_name: str
) -> Replicated:
    """Correlate each column of `values` with the same column of `others`. A single column is broadcast."""
    x, y = np.broadcast_arrays(
        standardize_columns(design, values, "The values"), standardize_columns(design, others, other_name)
    )
    product, x_square, y_square = x * y, x**2, y**2
    correlation = np.clip(np.average(product, axis=0, weights=design.weight), -1, 1)
    x_mean, y_mean, x_moment, y_moment, cross_moment = np.split(
        compute_replicate_averages(design, np.hstack([x, y, x_square, y_square, product])), 5, axis=1
    )
    variances = np.stack([x_moment - x_mean**2, y_moment - y_mean**2])
    variances[variances < ROUNDING_TOLERANCE] = np.nan
    return Replicated(
        correlation,
        (cross_moment - x_mean * y_mean) / np.sqrt(variances.prod(axis=0)),
        compute_srs_variance(design, product - correlation * (x_square + y_square) / 2),
    )
