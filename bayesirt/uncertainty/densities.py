"""Statistics of distributions that are given by their weights on equally spaced nodes."""

import numpy as np
import scipy

from bayesirt.errors import DataError, suggest_name
from bayesirt.survey.requests import parse_quantile_level

_REFINEMENT = 16


def parse_percentile(statistic: str) -> float | None:
    """Return the cumulative probability of a percentile such as "p10", or None for "mean" and "sd"."""
    if statistic in ("mean", "sd"):
        return None
    try:
        probability = parse_quantile_level(statistic)
    except DataError:
        probability = None
    if probability is None:
        raise DataError(
            f"Unknown statistic {statistic!r}. {suggest_name(statistic, ('mean', 'sd', 'p10', 'p90'))} "
            "Any percentile above 0 and below 100 is valid; the median is 'p50'."
        )
    return probability


def compute_moments(nodes: np.ndarray, densities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the variance of `densities` along the last axis."""
    mean = densities @ nodes
    return mean, densities @ nodes**2 - mean**2


def compute_statistic(statistic: str, nodes: np.ndarray, densities: np.ndarray) -> np.ndarray:
    """Return `statistic` for each row of `densities`."""
    if (probability := parse_percentile(statistic)) is None:
        mean, variance = compute_moments(nodes, densities)
        return mean if statistic == "mean" else np.sqrt(np.maximum(variance, 0))
    # The error of linear interpolation between `nodes` would exceed the differences between similar models.
    fine_nodes, step = np.linspace(nodes[0], nodes[-1], _REFINEMENT * len(nodes), retstep=True)
    cdf = np.maximum.accumulate(
        scipy.interpolate.CubicSpline(nodes, densities, axis=1).antiderivative()(fine_nodes), axis=1
    )
    cdf /= cdf[:, -1:]
    rows, upper_indices = np.arange(len(cdf)), (cdf < probability).sum(axis=1)
    lower_cdf, upper_cdf = cdf[rows, upper_indices - 1], cdf[rows, upper_indices]
    return fine_nodes[upper_indices - 1] + step * (probability - lower_cdf) / (upper_cdf - lower_cdf)
