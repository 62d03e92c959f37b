"""The link error of every change along a chain: its variation over the selection of link items."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesirt.equating.item_positions import ItemPositions
from bayesirt.equating.link_items import RANDOM_ERROR_METHODS, LinkErrorSpec, build_membership
from bayesirt.equating.occasions import LinkStep, find_components


class LinkVariance(NamedTuple):
    """`calibration_variance` is the part of `variance` due to calibration error."""

    variance: float = 0.0
    calibration_variance: float = 0.0
    df: float = np.inf

    @property
    def drift_variance(self) -> float:
        return max(self.variance - self.calibration_variance, 0)


@dataclass(frozen=True, eq=False)
class LinkErrors:
    """The errors of the occasions' shifts and stretches, relative to the first occasion.

    The jackknife drops each testlet from the whole chain at once, so drift that one link introduces and the
    next reverses cancels.
    """

    steps: Sequence[LinkStep]
    positions: ItemPositions
    testlet_codes: np.ndarray
    error: LinkErrorSpec
    _cache: dict[bytes, LinkVariance] = field(default_factory=dict, init=False)

    def compute_variance(
        self,
        occasion_indices: Sequence[int],
        gradients: np.ndarray,
        shape_gradients: np.ndarray | None = None,
    ) -> LinkVariance:
        """Return the link variance of a statistic, given its derivatives in those occasions' transformations.

        `gradients` has a row of (shift, stretch) for each of `occasion_indices`, which may repeat.
        `shape_gradients` has such a row for each of those and each link item, as in `GroupStatistics`.
        """
        contrast = np.zeros((len(self.steps) + 1, 2))
        np.add.at(contrast, list(occasion_indices), gradients)
        contrast = contrast[:, : self.positions.values.shape[-1]]
        # The first occasion defines the scale, so an error in its transformation is one in all the others.
        contrast[0] = -contrast[1:].sum(axis=0)
        shape_weights = np.zeros(self.positions.values.shape[1:])
        if shape_gradients is not None and shape_gradients.any():
            np.add.at(shape_weights, list(occasion_indices), shape_gradients[..., : contrast.shape[1]])
            shape_weights = np.einsum("kid,koide->oie", shape_weights, self._residual_map)
        if shape_weights.any():
            return self._compute_contrast_variance(contrast, shape_weights)
        if (key := contrast.tobytes()) not in self._cache:
            self._cache[key] = (
                self._compute_contrast_variance(contrast, shape_weights) if contrast.any() else LinkVariance()
            )
        return self._cache[key]

    def _compute_contrast_variance(self, contrast: np.ndarray, shape_weights: np.ndarray) -> LinkVariance:
        """`shape_weights` apply to the positions after their transformation to the common scale."""
        if not isinstance(self.error, str):
            paths = np.zeros((len(contrast), len(self.steps)))
            for k, step in enumerate(self.steps):
                paths[step.new] = paths[step.reference] + (np.arange(len(self.steps)) == k)
            return LinkVariance(self.error**2 * np.sum((contrast[:, 0] @ paths) ** 2))
        contrast = contrast + shape_weights.sum(axis=1)
        item_weights = np.tensordot(contrast, self._full_map, 2) + shape_weights
        if self.error not in RANDOM_ERROR_METHODS:
            variance = np.sum(self.positions.values[1:] * item_weights, -1).var(axis=0, ddof=1).sum()
            return LinkVariance(variance, variance)
        # `factor` makes the jackknife unbiased for any item weights if all items have the same drift
        # variance.
        changes = self._compute_jackknife_changes(contrast, shape_weights)
        trace, squared_norm = self._compute_gram_moments(*changes)
        if not trace > 1e-100:
            return LinkVariance()
        factor = np.sum(self._apply_drift_factor(item_weights) ** 2) / trace
        by_item = np.einsum("oid,roid->ir", changes[1], self.positions.values)
        deviations = changes[0] @ self._equation_values + self._membership @ by_item
        return LinkVariance(
            factor * np.sum(deviations[:, 0] ** 2),
            factor * deviations[:, 1:].var(axis=1, ddof=1).sum(),
            trace**2 / squared_norm,
        )

    def _compute_jackknife_changes(
        self, contrast: np.ndarray, shape_weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the change in a statistic's weights on the positions when a testlet is dropped.

        It is the testlet's row of the first array times `_equations`, plus the second on its own items.
        """
        # A dropped testlet has its own curves on each occasion, so its residuals no longer affect the shape.
        remaining = contrast - self._sum_by_testlet(shape_weights.swapaxes(0, 1))
        coefficients = np.einsum("tod,tode->te", remaining, self._jackknife_inverses)
        item_changes = np.einsum("ie,eoid->oid", self._membership.T @ coefficients, self._equations)
        return np.tensordot(contrast, self._inverse) - coefficients, item_changes - shape_weights

    def _compute_gram_moments(
        self, coefficients: np.ndarray, item_changes: np.ndarray
    ) -> tuple[float, float]:
        """Return the trace and the squared norm of the testlets' Gram matrix, under standardised drift.

        That matrix is diagonal plus ``left @ right.T``, so it is never formed.
        """
        equations, item_changes = map(self._apply_drift_factor, (self._equations, item_changes))
        products = self._membership @ np.einsum("eoid,oid->ie", equations, item_changes)
        left = np.hstack(
            [coefficients @ np.einsum("eoid,foid->ef", equations, equations) + products, coefficients]
        )
        right = np.hstack([coefficients, products])
        diagonal, low_rank_diagonal = (
            self._membership @ np.sum(item_changes**2, axis=(0, 2)),
            np.vecdot(left, right),
        )
        squared_norm = np.sum((left.T @ left) * (right.T @ right)) + diagonal @ (
            diagonal + 2 * low_rank_diagonal
        )
        return np.sum(diagonal + low_rank_diagonal), squared_norm

    def _sum_by_testlet(self, by_item: np.ndarray) -> np.ndarray:
        return (self._membership @ by_item.reshape(len(by_item), -1)).reshape(-1, *by_item.shape[1:])

    @cached_property
    def _membership(self) -> sparse.csr_array:
        return build_membership(self.testlet_codes, np.unique(self.testlet_codes))

    @cached_property
    def _residual_map(self) -> np.ndarray:
        return _build_residual_map(self.steps, self.positions.information)

    @cached_property
    def _equations(self) -> np.ndarray:
        return _build_equations(self.steps, self.positions, self._residual_map)

    @cached_property
    def _equation_values(self) -> np.ndarray:
        """Equations × rows of the positions."""
        return np.tensordot(self._equations, self.positions.values, ([1, 2, 3], [1, 2, 3]))

    @cached_property
    def _inverse(self) -> np.ndarray:
        return _invert_equations(self._equations.sum(axis=2))

    @cached_property
    def _full_map(self) -> np.ndarray:
        """The linear map from all positions to the transformations: occasions × d × positions."""
        return -np.tensordot(self._inverse, self._equations, 1)

    @cached_property
    def _jackknife_inverses(self) -> np.ndarray:
        """`_inverse` without each testlet."""
        terms = self._sum_by_testlet(np.moveaxis(self._equations, 2, 0))
        return _invert_equations(terms.sum(axis=0) - terms)

    def _apply_drift_factor(self, maps: np.ndarray) -> np.ndarray:
        return np.einsum("...id,ide->...ie", maps, self.positions.drift_factor)


def _build_residual_map(steps: Sequence[LinkStep], information: np.ndarray) -> np.ndarray:
    """Return the map from linked positions to their residuals: occasions × occasions × items × d × d.

    A residual is a position minus that in the calibration that scores the occasion. To first order, a joint
    calibration takes each item's mean over its occasions, weighted by `information`.
    """
    component_ids = find_components(steps, "concurrent", "anchor")
    component_information = (component_ids[:, None] == component_ids)[..., None, None, None] * information
    relative_weights = (
        np.linalg.pinv(component_information.sum(axis=1, keepdims=True)) @ component_information
    )
    identity = np.eye(len(information))[..., None, None, None] * np.eye(information.shape[-1])
    is_shared = (information[..., 0, 0] > 0) & (
        np.count_nonzero(component_information[..., 0, 0], axis=1) > 1
    )
    return (identity - relative_weights) * is_shared[:, None, :, None, None]


def _build_equations(
    steps: Sequence[LinkStep], positions: ItemPositions, residual_map: np.ndarray
) -> np.ndarray:
    """Return weights (equations × occasions × items × d) under which the linked positions sum to zero."""
    information, component_ids = positions.information, find_components(steps, "concurrent", "anchor")
    identity, is_linkable = np.eye(len(information))[..., None, None, None], information[..., 0, 0] > 0
    normalised = (np.linalg.pinv(information.sum(axis=1, keepdims=True)) @ information)[:, None]
    equations = [
        normalised[k] @ residual_map[k]
        for k in range(len(information))
        if np.sum(component_ids == component_ids[k]) > 1
    ]
    for new, reference, equating, _ in steps:
        if equating == "difference":
            weights = positions.link_weights * (is_linkable[new] & is_linkable[reference])[:, None, None]
            equations.append(
                (identity[new] - identity[reference]) * (np.linalg.pinv(weights.sum(0)) @ weights)
            )
    return np.concatenate(np.moveaxis(np.array(equations), 3, 1))


def _invert_equations(sums: np.ndarray) -> np.ndarray:
    """Return the pseudo-inverse of equations × occasions × d, as occasions × d × equations."""
    inverse = np.linalg.pinv(sums.reshape(*sums.shape[:-2], -1), rtol=1e-10)
    return inverse.reshape(*sums.shape[:-3], *sums.shape[-2:], -1)
