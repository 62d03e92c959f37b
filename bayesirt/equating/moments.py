"""A group's statistics under a calibration, and their sensitivity to person weights and item parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesirt.core.posterior import compute_latent_posterior, compute_likelihoods
from bayesirt.equating.affine import IDENTITY
from bayesirt.equating.calibrations import Calibration
from bayesirt.equating.functionals import Linearisation, linearise_distribution, linearise_moments
from bayesirt.equating.joint import Expectations
from bayesirt.equating.occasions import PooledData
from bayesirt.labels import find_first_rows
from bayesirt.scoring.groups import GroupFit
from bayesirt.scoring.raw_scores import RawScores

_NO_CUTS = np.empty(0)


class GroupStatistics(NamedTuple):
    """The mean, the SD, any quantiles, and any shares of bands.

    Under other weights, `value` changes by the weighted mean of `influence`, which has a row for each
    person or response pattern. `deviations` has its change under each draw of the items, and `gradient` is as
    in `Linearisation`. `error` is the persons' mean error variance.

    `shape_gradient` (items × 2 × statistics) is the derivative with respect to a shift and a stretch of the
    curve that generates an item's responses, at a constant estimated mean and SD.
    """

    value: np.ndarray
    influence: np.ndarray
    deviations: np.ndarray
    gradient: np.ndarray
    shape_gradient: np.ndarray
    error: float
    is_identified: bool = True


@dataclass(frozen=True, eq=False)
class Scorer:
    """Scores the persons of `pool` under `calibration`, which was fitted to that pool."""

    pool: PooledData
    calibration: Calibration

    def compute_statistics(
        self,
        persons: np.ndarray,
        weight: np.ndarray,
        transformation: np.ndarray = IDENTITY,
        quantile_levels: Sequence[float] = (),
        cuts: np.ndarray = _NO_CUTS,
    ) -> GroupStatistics:
        """Return the statistics of `persons` (row indices into the full data), after `transformation`.

        After joint ML these are the moments of their ability estimates, as in the original method.
        """
        fit = self.calibration.fit
        patterns = self._scores[1] if fit.method == "jml" else fit.model.reduced_data.plan.pattern
        rows, inverse_indices = np.unique(
            patterns[np.searchsorted(self.pool.rows, persons)], return_inverse=True
        )
        proportions = np.bincount(inverse_indices, weight) / weight.sum()
        if fit.method == "jml":
            result = self._compute_estimate_moments(rows, proportions, transformation[0])
        else:
            effective_size = weight.sum() ** 2 / (weight @ weight)
            result = self._compute_latent_statistics(
                rows, proportions, transformation, quantile_levels, cuts, effective_size
            )
        return result._replace(influence=result.influence[inverse_indices])

    @cached_property
    def _scores(self) -> tuple[RawScores, np.ndarray]:
        return RawScores.from_responses(self.pool.data)

    @cached_property
    def _estimates(self) -> np.ndarray:
        return self._scores[0].estimate_abilities(self.calibration.fit)[0]

    @cached_property
    def _nodes(self) -> np.ndarray:
        return compute_latent_posterior(self.calibration.fit).nodes

    @cached_property
    def _likelihood(self) -> np.ndarray:
        fit = self.calibration.fit
        return compute_likelihoods(fit.model, fit.model.reduced_data.plan, fit.point, self._nodes)

    @cached_property
    def _log_derivatives(self) -> np.ndarray:
        return self.calibration.compute_log_derivatives(self._nodes)

    @cached_property
    def _ability_derivatives(self) -> np.ndarray:
        """The derivatives of the log-probabilities in ability: scores × items × nodes."""
        calibration = self.calibration
        return np.nan_to_num(
            calibration.curves.compute_log_probabilities(calibration.fit.point, self._nodes, 1)[1]
        )

    @cached_property
    def _indicators(self) -> sparse.csr_array:
        """Patterns × (score, item): 1 for each response."""
        model = self.calibration.fit.model
        data, patterns = model.reduced_data.data, model.reduced_data.plan.pattern
        columns = data.cells.score * np.int64(data.n_items) + data.cells.item
        shape = data.n_persons, model.curves.score_count * data.n_items
        by_person = sparse.csr_array((np.ones(len(columns)), columns, data.cells.start), shape)
        return by_person[find_first_rows(patterns)]

    def _compute_latent_statistics(
        self,
        rows: np.ndarray,
        proportions: np.ndarray,
        transformation: np.ndarray,
        quantile_levels: Sequence[float],
        cuts: np.ndarray,
        effective_size: float,
    ) -> GroupStatistics:
        point, theta = self.calibration.fit.point, transformation[0] + transformation[1] * self._nodes
        normal = GroupFit.from_likelihoods(
            self._nodes, self._likelihood[rows], proportions, (point["mean"].mean(), point["sd"].mean())
        )
        posteriors = normal.compute_posteriors()
        parts = [self._propagate_errors(normal, posteriors, linearise_moments(theta, normal.density), rows)]
        if len(quantile_levels) or len(cuts):
            # A normal prior would bias the tails of a skewed distribution, unlike its mean and SD.
            spline = normal.fit_spline(effective_size)
            linearisation = linearise_distribution(theta, spline.density, quantile_levels, cuts)
            parts.append(self._propagate_errors(spline, spline.compute_posteriors(), linearisation, rows))
        value, influence, deviations, gradient, by_node = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)
        )
        by_position = np.vander(theta, 2, increasing=True).T @ by_node / transformation[1]
        shape_gradient = by_position - by_position[..., :2] @ np.linalg.solve(gradient[:, :2], gradient)
        shape_gradient[..., :2] = 0
        error = normal.density @ theta**2 - proportions @ (posteriors @ theta) ** 2
        return GroupStatistics(
            value, influence, deviations, gradient.T, shape_gradient, error, bool(normal.is_interior.all())
        )

    def _propagate_errors(
        self, group: GroupFit, posteriors: np.ndarray, linearisation: Linearisation, rows: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return the first four fields of `GroupStatistics`, each with the statistics on its last axis.

        The fifth array (items × nodes × statistics) is the derivative in the ability at which an item's
        curve is evaluated.
        """
        # The influence of posterior mass at each node, after refitting the prior.
        node_influence = (
            group.apply_newton_step(group.density + np.eye(len(group.nodes))) - group.density
        ) @ linearisation.influence
        influence, derivatives = posteriors @ node_influence, self._log_derivatives
        indicators = self._indicators[rows].T
        counts = indicators.multiply(group.weight).tocsc()
        expected_counts, jacobian, ability_jacobian = counts @ posteriors, [], []
        for by_node, by_pattern in zip(node_influence.T, influence.T, strict=True):
            # The derivative of the statistic with respect to the log-probabilities of the scores.
            sensitivity = expected_counts * by_node - counts @ (posteriors * by_pattern[:, None])
            sensitivity = sensitivity.reshape(derivatives.shape[1:])
            jacobian.append(np.einsum("ckiq,kiq->ci", derivatives, sensitivity))
            ability_jacobian.append(np.sum(self._ability_derivatives * sensitivity, axis=0))
        deviations = np.tensordot(self.calibration.parameter_errors, jacobian, ([1, 2], [1, 2]))
        influence -= group.weight @ influence
        return (
            linearisation.value,
            influence,
            deviations,
            linearisation.gradient.T,
            np.dstack(ability_jacobian),
        )

    def _compute_estimate_moments(
        self, rows: np.ndarray, proportions: np.ndarray, shift: float
    ) -> GroupStatistics:
        theta, steps = self._estimates[rows], self.calibration.steps
        value, influence, gradient = linearise_moments(theta + shift, proportions)
        expected = Expectations.from_raw_scores(
            self.calibration.fit.model.curves, steps[0], self._scores[0].select_rows(rows), theta
        )
        sensitivities = (
            np.column_stack([np.ones(len(rows)), influence[:, 0] / value[1]])
            * (proportions / expected.information)[:, None]
        )
        step_errors = np.nan_to_num(steps[1:] - steps[0]).reshape(len(steps) - 1, -1)
        deviations = step_errors @ (expected.covariance.T @ sensitivities)
        shape_gradient, error = np.zeros((len(steps[0]), 2, 2)), proportions @ (1 / expected.information)
        return GroupStatistics(value, influence, deviations, gradient, shape_gradient, error)
