"""Alignment of a draw of the items to the scale of the item estimates.

Where a group's mean and SD fix the scale, their sampling error shows as a common shift and stretch of all
item draws. `estimate` adds that error itself, so plausible values must not carry it too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, special, stats

from bayesirt.measurement.columns import is_intercept, is_slope
from bayesirt.parameters import Values
from bayesirt.results import Fit

_ITERATION_COUNT, _JOINT_NODE_COUNT = 2, 64
# The step after one of this size is of the order of its square.
_STEP_TOLERANCE = 0.03
_STANDARD_NODES = np.linspace(-3, 3, 13)


class Alignment(NamedTuple):
    """An ability θ on the scale of the estimates is ``shift + stretch·θ`` on the scale of the draw."""

    shift: Any = 0.0
    stretch: Any = 1.0

    def to_draw_scale(self, ability: np.ndarray) -> np.ndarray:
        return self.shift + self.stretch * ability

    def to_estimate_scale(self, ability: np.ndarray) -> np.ndarray:
        return (ability - self.shift) / self.stretch


class ScaleAligner:
    """Finds the linear transformation that minimises the divergence of a draw's curves from the estimates.

    With several factors, `mean`, `sd` and the alignment are vectors.
    """

    def __init__(
        self, fit: Fit, mean: np.ndarray | float, sd: np.ndarray | float, respondent_count: np.ndarray
    ) -> None:
        """The curves are compared over Normal(`mean`, `sd`), and items count by `respondent_count`."""
        self._shape, size = np.shape(mean), np.size(mean)
        #: Maps the free coefficients to the changes in the shifts, followed by those in the stretches.
        self._basis = np.empty((2 * size, 0))
        if not (intercepts := list(filter(is_intercept, fit.get_names()))):
            return
        measurement = fit.model.measurement
        measurement.check_one_curve()
        self._curves, self._loadings = measurement.virtual_items, measurement.loadings
        z, node_weight = _STANDARD_NODES[None], np.exp(-(_STANDARD_NODES**2) / 2)
        if size > 1:
            z = special.ndtri(stats.qmc.Sobol(size, rng=0).random(_JOINT_NODE_COUNT).T)
            node_weight = np.ones(_JOINT_NODE_COUNT)
        self._nodes = np.reshape(mean, (-1, 1)) + np.reshape(sd, (-1, 1)) * z

        weights = self._compute_weights(fit.point)
        is_loaded = weights != 0
        is_main = np.arange(size) < self._loadings.get_main_mask(len(is_loaded)).shape[1]
        is_anchor = ~np.any([self._curves.find_varying_items(name) for name in intercepts], axis=0)
        has_origin = _find_constant_factors(fit, "mean", size) | (size > 1 and "mean" not in fit.get_names())
        is_anchored = (is_anchor @ is_loaded) & ~has_origin
        # The error of the other items relative to the anchors is not a change of scale, and is kept.
        is_compared = is_anchor | ~(is_loaded @ is_anchored)
        slope_masks = [np.ptp(fit.get_values(name), axis=0) > 0 for name in filter(is_slope, fit.get_names())]
        has_free_slope = np.any([np.zeros(len(is_loaded)), *slope_masks], axis=0)
        has_unit = any(_find_constant_factors(fit, name, 1).any() for name in ("sd", "growth_sd"))
        is_unit_free = np.where(
            is_anchored,
            ~((is_compared & ~has_free_slope) @ is_loaded),
            ((is_compared & has_free_slope) @ is_loaded) & has_unit,
        )
        # A factor with neither an origin nor anchors shares its items, and thus its scale, with the first.
        ties = np.eye(size)[np.where(has_origin | is_anchored, np.arange(size), 0)]
        self._basis = linalg.block_diag(ties[:, is_main], ties[:, is_unit_free])
        self._weight = np.outer((respondent_count + 1e-3) * is_compared, node_weight)
        self._powers = np.vstack([np.ones_like(self._nodes), self._nodes]).T
        curves = self._evaluate_curves(fit.point, self._nodes, weights)
        self._expected_counts = self._weight * np.exp(curves[0])
        self._initial_covariance = self._invert_information(curves, weights)

    def find_alignment(self, draw: Values) -> Alignment:
        """Return the alignment of `draw`, by Fisher scoring of the cross-entropy.

        The first step uses the information matrix at the estimates.
        """
        shift, stretch = coefficients = np.repeat([[0.0], [1.0]], len(self._basis) // 2, axis=1)
        for iteration in range(_ITERATION_COUNT * bool(self._basis.size)):
            weights = self._compute_weights(draw)
            curves = self._evaluate_curves(draw, shift[:, None] + stretch[:, None] * self._nodes, weights)
            covariance = self._invert_information(curves, weights) if iteration else self._initial_covariance
            score = _sum_over_scores(self._expected_counts * curves[1]) @ self._powers
            step = covariance @ np.vecdot(score.T, np.vstack([weights.T, weights.T]))
            coefficients += step.reshape(2, -1)
            stretch.clip(0.5, 2, out=stretch)
            if np.abs(step).max() < _STEP_TOLERANCE:
                break
        return Alignment(*coefficients.reshape(2, *self._shape))

    def _invert_information(self, curves: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
        """Return the matrix from the gradient in the shifts and stretches to their Newton step."""
        information = _sum_over_scores(self._weight * np.exp(curves[0]) * curves[1] ** 2).ravel()
        jacobian = (np.tile(weights, 2)[:, None] * self._powers).reshape(len(information), -1) @ self._basis
        return self._basis @ np.linalg.lstsq((jacobian.T * information) @ jacobian, self._basis.T)[0]

    def _compute_weights(self, values: Values) -> np.ndarray:
        """Return the matrix from the factors to the items' θ."""
        identity = np.eye(len(self._nodes))
        weights = self._loadings.compute_item_abilities(values, identity)
        return np.broadcast_to(weights, (len(self._curves.labels), len(identity)))

    def _evaluate_curves(
        self, values: Values, nodes: np.ndarray, weights: np.ndarray
    ) -> Sequence[np.ndarray]:
        """Return the log probabilities and their derivatives in θ, as scores × items × nodes."""
        theta = weights @ nodes if self._shape else nodes[0]
        return self._curves.compute_log_probabilities(self._loadings.compute_curve_values(values), theta, 1)


def _sum_over_scores(terms: np.ndarray) -> np.ndarray:
    """As `np.nansum` over the first axis, which is several times slower. It overwrites `terms`."""
    terms[np.isnan(terms)] = 0
    return terms.sum(axis=0)


def _find_constant_factors(fit: Fit, name: str, factor_count: int) -> np.ndarray:
    """Return a mask of the factors whose population parameter `name` is fixed for some group."""
    names = {name, f"residual_{name}", f"person_{name}"}.intersection(fit.get_names())
    masks = [np.ptp(fit.get_values(name), axis=0).reshape(-1, factor_count) == 0 for name in names]
    return np.vstack([np.zeros(factor_count, bool), *masks]).any(axis=0)
