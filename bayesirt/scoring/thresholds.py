"""Thurstonian thresholds: the abilities at which a score of at least k has a given probability."""

from typing import NamedTuple

import numpy as np
from scipy.special import logit

from bayesirt.intervals import Interval
from bayesirt.parameters import Values
from bayesirt.results import Fit

_DRAW_COUNT = 200
# The numbers of abilities between which the logits are interpolated, for the estimates and for each draw.
_NODE_COUNT, _DRAW_NODE_COUNT = 401, 41


class Thresholds(NamedTuple):
    """Arrays of the scores 1, 2, ... × curves, with NaN for a score that an item does not have.

    A location is −inf if the probability is higher throughout the searched range, and +inf if it is lower.
    """

    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    #: Whether the probability falls as ability rises.
    is_decreasing: np.ndarray


def compute_thresholds(
    fit: Fit, curve_indices: np.ndarray, probability: float, bounds: tuple[float, float], interval: Interval
) -> Thresholds:
    """Solve P(score ≥ k | θ) = `probability` within `bounds`."""

    def find_crossings(values: Values, node_count: int) -> tuple[np.ndarray, np.ndarray]:
        theta = np.linspace(*bounds, node_count)
        log_p = fit.model.curves.compute_log_probabilities(values, theta, item=curve_indices)[0]
        cumulative = np.exp(log_p[:0:-1]).cumsum(axis=0)[::-1]
        gap = logit(cumulative.clip(1e-15, 1 - 1e-15)) - logit(probability)
        is_crossing = np.diff(gap > 0)
        # A curve that is not monotone has its threshold at the last crossing.
        index = node_count - 2 - is_crossing[..., ::-1].argmax(axis=-1)
        left, right = (np.take_along_axis(gap, index[..., None] + k, -1)[..., 0] for k in (0, 1))
        has_crossing = is_crossing.any(axis=-1)
        root = theta[index] + (theta[1] - theta[0]) * left / np.where(has_crossing, left - right, 1)
        root = np.where(has_crossing, root, np.where(left > 0, -np.inf, np.inf))
        return root, has_crossing & (right < left)

    estimate, is_decreasing = find_crossings(fit.point, _NODE_COUNT)
    draws = np.array([find_crossings(draw, _DRAW_NODE_COUNT)[0] for draw in fit.select_draws(_DRAW_COUNT)])
    columns = interval.summarise_draws("threshold", draws.clip(*bounds), is_ratio=True)
    is_possible = np.arange(len(estimate))[:, None] < fit.model.curves.max_score[curve_indices]
    lower = np.where(columns["threshold_lower"] <= bounds[0], -np.inf, columns["threshold_lower"])
    upper = np.where(columns["threshold_upper"] >= bounds[1], np.inf, columns["threshold_upper"])
    estimate, lower, upper = (np.where(is_possible, values, np.nan) for values in (estimate, lower, upper))
    return Thresholds(estimate, lower, upper, is_decreasing & is_possible)
