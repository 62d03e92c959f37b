"""Statistics of a distribution of ability, with their first derivatives."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy


class Linearisation(NamedTuple):
    """Statistics at their `value`.

    `influence` (abilities × statistics) is the derivative with respect to the probability of each ability.
    `gradient` (statistics × 2) is the derivative with respect to a shift and a stretch of all abilities.
    """

    value: np.ndarray
    influence: np.ndarray
    gradient: np.ndarray


def linearise_moments(theta: np.ndarray, probabilities: np.ndarray) -> Linearisation:
    """Return the mean and the SD."""
    mean = probabilities @ theta
    deviation = theta - mean
    sd = max(np.sqrt(probabilities @ deviation**2), 1e-12)
    influence = np.column_stack([deviation, (deviation**2 - sd**2) / (2 * sd)])
    return Linearisation(np.array([mean, sd]), influence, np.array([[1, mean], [0, sd]]))


def linearise_distribution(
    nodes: np.ndarray, probabilities: np.ndarray, quantile_levels: Sequence[float], cuts: np.ndarray
) -> Linearisation:
    """Return the quantiles, then the shares of the bands between any `cuts`. `nodes` are equally spaced."""
    # Spline interpolation is linear in `probabilities`, so the CDF is a weighted sum of one curve per node.
    basis = scipy.interpolate.CubicSpline(nodes, np.eye(len(nodes)), bc_type="natural")
    integral = basis.antiderivative()
    areas = integral(nodes[-1])
    cdf = scipy.interpolate.PPoly(integral.c @ (probabilities / areas), nodes)
    quantiles = [
        scipy.optimize.brentq(lambda x, level=level: cdf(x) - level * cdf(nodes[-1]), nodes[0], nodes[-1])
        for level in quantile_levels
    ]
    points = np.clip([*quantiles, *cuts], nodes[0], nodes[-1])
    below, density = integral(points) / areas, np.maximum(cdf(points, 1), 1e-12)
    point_gradient, count = np.column_stack([np.ones(len(points)), points]), len(quantiles)
    value, influence, gradient = (
        [points[:count]],
        [-below[:count] / density[:count, None]],
        [point_gradient[:count]],
    )
    if len(cuts):
        influence.append(np.diff(below[count:], axis=0, prepend=0, append=1))
        value.append(np.clip(influence[-1] @ probabilities, 0, 1))
        gradient.append(np.diff(-(density[:, None] * point_gradient)[count:], axis=0, prepend=0, append=0))
    return Linearisation(np.concatenate(value), np.concatenate(influence).T, np.concatenate(gradient))
