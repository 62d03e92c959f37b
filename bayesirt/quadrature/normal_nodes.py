"""Equally spaced nodes and their weights for a standard normal."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy
from scipy import optimize, special

# The range of the error exponent: minus the logarithm of the rule's leading error term.
_EXPONENT_RANGE = (4.0, 200.0)


class WeightedNodes(NamedTuple):
    """`log_weights` has one row, and the weights sum to 1."""

    nodes: np.ndarray
    log_weights: np.ndarray


@lru_cache(maxsize=64)
def get_normal_nodes(posterior_sd: float, size: int) -> WeightedNodes:
    """Return about `size` nodes, symmetric about 0, whose variance is exactly 1."""

    def compute_spacing_and_radius(exponent: float) -> tuple[float, float]:
        """Return a spacing and a radius with about equal discretisation and truncation errors."""
        radius = math.sqrt(scipy.stats.chi2.isf(math.exp(-0.9 * exponent), 1))
        return math.pi * posterior_sd / math.sqrt(exponent), radius

    def count_excess_nodes(exponent: float) -> float:
        spacing, radius = compute_spacing_and_radius(exponent)
        return 2 * radius / spacing - size

    exponent = min(_EXPONENT_RANGE, key=lambda exponent: abs(count_excess_nodes(exponent)))
    if count_excess_nodes(_EXPONENT_RANGE[0]) < 0 < count_excess_nodes(_EXPONENT_RANGE[1]):
        exponent = optimize.brentq(count_excess_nodes, *_EXPONENT_RANGE)
    spacing, radius = compute_spacing_and_radius(exponent)
    nodes = spacing * np.arange(-(radius // spacing), radius // spacing + 1)
    weights = special.softmax(-0.5 * nodes**2)
    # Without this scaling, a coarse rule's error in the variance would bias the slopes.
    return WeightedNodes(nodes / np.sqrt(weights @ nodes**2), np.log(weights)[None])
