"""A fit's item curves, shifted along the ability scale for each group.

For group g, item i's curve is evaluated at m + exp(log_slope_ratio_i)·(exp(log_scale_g)·(θ − m) − shift_gi),
for mean ability m. The shifts include both the item's DIF and the group's ability. The slope ratios refit
the slopes, which in the fit have absorbed some of any DIF between groups that differ in ability.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from bayesirt.diagnostics.group_likelihood import (
    FINITE_DIFFERENCE_STEP,
    HESSIAN_DRAW_FACTOR,
    ErrorBatches,
    GroupLikelihood,
    TransformedCurves,
    compute_matrix_root,
    maximise_log_posterior,
)
from bayesirt.diagnostics.low_rank_errors import LowRankErrors, SparseHessian
from bayesirt.progress import track_progress

# Normal priors, which matter only where a group has one score on an item, or very few persons.
SHIFT_PRIOR_SD, _LOG_SCALE_PRIOR_SD = 3.0, 0.5


class ShiftParameters(NamedTuple):
    """`group_values` has each group's item shifts and then its log scale. `log_slope_ratio` is by item."""

    group_values: np.ndarray
    log_slope_ratio: np.ndarray


@dataclass(frozen=True, eq=False)
class ShiftedItems:
    likelihood: GroupLikelihood

    @cached_property
    def has_free_slope(self) -> np.ndarray:
        """A mask of the items whose slopes are refitted."""
        curves = self.likelihood.groups.fit.model.curves
        has_separate_slope = np.array(["slope" not in family.common for family in curves.families])
        return self.likelihood.sum_by_item(curves.is_free.get("slope", np.False_) & has_separate_slope) > 0

    @cached_property
    def pooled_mean(self) -> float:
        """The mean of ability over all groups."""
        sizes = [group.weight.sum() for group in self.likelihood.groups.group_data]
        return np.average(self.likelihood.group_moments[:, 0], weights=sizes)

    @cached_property
    def optimum(self) -> ShiftParameters:
        shape = self._origin.group_values.shape

        def unpack_parameters(x: np.ndarray) -> ShiftParameters:
            group_values, log_slope_ratio = np.split(x, [shape[0] * shape[1]])
            return ShiftParameters(group_values.reshape(shape), log_slope_ratio * self.has_free_slope)

        def compute_log_posterior(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._compute_log_posterior(unpack_parameters(x))
            return value, np.append(*gradient)

        def compute_information(x: np.ndarray) -> tuple[np.ndarray, sparse.sparray]:
            by_group, by_slope, cross_terms = self._compute_information(unpack_parameters(x))
            return (
                np.append(by_group + self._group_prior_precision, by_slope + _LOG_SCALE_PRIOR_SD**-2),
                sparse.vstack([sparse.diags_array(row, shape=(shape[1], len(row))) for row in cross_terms]),
            )

        start = np.append(*self._origin)
        return unpack_parameters(maximise_log_posterior(compute_log_posterior, compute_information, start))

    @property
    def shift_variances(self) -> np.ndarray:
        """Approximate variances that treat the abilities as known: groups × items."""
        return 1 / (self._compute_information(self.optimum)[0] + self._group_prior_precision)[:, :-1]

    def compute_group_moments(self) -> np.ndarray:
        """Each group's mean and SD of ability, excluding the common component of its shifts."""
        scales = np.exp(self.optimum.group_values[:, -1:])
        return (self.likelihood.group_moments - [self.pooled_mean, 0]) * scales

    def draw_errors(self, draws: int, rng: np.random.Generator, progressbar: bool) -> list[ErrorBatches]:
        """Return the shifts' errors from the Hessian, and from any survey design."""
        likelihood, draw_count = self.likelihood, HESSIAN_DRAW_FACTOR * draws
        curves = [self._evaluate_curves(self.optimum, index) for index in range(likelihood.group_count)]
        jacobians = [self._compute_jacobian(self.optimum, index) for index in range(len(curves))]
        hessian_arguments = (
            (index, curves[index], self._perturb_curves(index))
            for index in track_progress(range(len(curves)), "DIF", progressbar)
        )
        survey_gradients = likelihood.draw_survey_gradients(curves, draws, rng, progressbar)
        if likelihood.has_sparse_hessians:
            hessians = starmap(likelihood.compute_sparse_hessian, hessian_arguments)
            return self._draw_low_rank_errors(hessians, jacobians, survey_gradients, draw_count, rng)
        factors = [
            compute_matrix_root(jacobian.T @ likelihood.compute_negative_hessian(*arguments) @ jacobian)
            for jacobian, arguments in zip(jacobians, hessian_arguments, strict=True)
        ]
        noise = [[factor @ rng.standard_normal((len(factor), draw_count)) for factor in factors]]
        if survey_gradients is not None:
            noise.append([x.T @ gradient for x, gradient in zip(jacobians, survey_gradients, strict=True)])
        return [[self._solve_shift_errors(factors, gradient_noise, rng)] for gradient_noise in noise]

    @property
    def _origin(self) -> ShiftParameters:
        return ShiftParameters(
            np.zeros((self.likelihood.group_count, len(self.has_free_slope) + 1)),
            np.zeros(len(self.has_free_slope)),
        )

    @cached_property
    def _group_prior_precision(self) -> np.ndarray:
        return np.append(np.full(len(self.has_free_slope), SHIFT_PRIOR_SD), _LOG_SCALE_PRIOR_SD) ** -2

    @cached_property
    def _slope_prior_factor(self) -> sparse.csr_array:
        """The F of the precision FᵀF. If no slope is fixed, its last row fixes the mean log slope ratio."""
        information = self._compute_information(self._origin)[1] * self.has_free_slope.all()
        constraint = sparse.csr_array([information / np.sqrt(max(information.sum(), 1e-12))])
        return sparse.vstack([sparse.eye_array(len(information)) / _LOG_SCALE_PRIOR_SD, constraint], "csr")

    def _evaluate_curves(self, point: ShiftParameters, group_index: int) -> TransformedCurves:
        centre, items = self.pooled_mean, self.likelihood.row_items
        slope_ratio = np.exp(point.log_slope_ratio)[items, None]
        scaled_nodes = np.exp(point.group_values[group_index, -1]) * (self.likelihood.nodes - centre)
        theta = centre + slope_ratio * (scaled_nodes - point.group_values[group_index, items, None])
        return self.likelihood.evaluate_curves(theta, [-slope_ratio, slope_ratio * scaled_nodes])

    def _compute_jacobian(self, point: ShiftParameters, group_index: int) -> sparse.csr_array:
        """The map from the flattened item gradient to that in the shifts, log scale and log slope ratios."""
        item_count = len(self.has_free_slope)
        slope_mask = sparse.diags_array(1.0 * self.has_free_slope)
        shifts = sparse.diags_array(self.has_free_slope * point.group_values[group_index, :-1])
        blocks = [[sparse.eye_array(item_count), None, shifts], [None, np.ones((item_count, 1)), slope_mask]]
        return sparse.block_array(blocks, format="csr")

    def _compute_log_posterior(self, point: ShiftParameters) -> tuple[float, ShiftParameters]:
        group_gradient, slope_gradient = (
            -self._group_prior_precision * point.group_values,
            -(self._slope_prior_factor @ point.log_slope_ratio) @ self._slope_prior_factor,
        )
        value = (np.sum(group_gradient * point.group_values) + slope_gradient @ point.log_slope_ratio) / 2
        for group_index in range(len(group_gradient)):
            curves = self._evaluate_curves(point, group_index)
            loglik, (shift_terms, scale_terms) = self.likelihood.compute_loglik_and_gradient(
                group_index, curves
            )
            value += loglik
            group_gradient[group_index] += np.append(shift_terms, scale_terms.sum())
            slope_gradient += scale_terms + point.group_values[group_index, :-1] * shift_terms
        return value, ShiftParameters(group_gradient, slope_gradient * self.has_free_slope)

    def _compute_information(self, point: ShiftParameters) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The negative Hessian at known abilities: its diagonal, then the shifts' terms with their slopes."""
        (group_information, slope_information), cross_terms = self._origin, []
        for group_index, group in enumerate(self.likelihood.groups.group_data):
            curves = self._evaluate_curves(point, group_index)
            shift_terms, scale_terms, cross = self.likelihood.compute_information(group_index, curves)
            # For any number of items, one person's Fisher information about a log SD is at most 2.
            group_information[group_index] = np.append(
                shift_terms, min(scale_terms.sum(), 2 * group.weight.sum())
            )
            shifts = point.group_values[group_index, :-1]
            slope_information += scale_terms + shifts * (2 * cross + shifts * shift_terms)
            cross_terms.append((cross + shifts * shift_terms) * self.has_free_slope)
        return group_information, slope_information, np.array(cross_terms)

    def _perturb_curves(self, group_index: int) -> list[TransformedCurves]:
        """Return the curves after a step from the optimum in all the shifts, and in the log scale."""
        point = self.optimum
        steps = FINITE_DIFFERENCE_STEP * np.repeat(np.eye(2), [len(self.has_free_slope), 1], axis=1)
        return [
            self._evaluate_curves(point._replace(group_values=point.group_values + step), group_index)
            for step in steps
        ]

    def _draw_low_rank_errors(
        self,
        hessians: Iterable[SparseHessian],
        jacobians: list[sparse.csr_array],
        survey_gradients: np.ndarray | None,
        draw_count: int,
        rng: np.random.Generator,
    ) -> list[ErrorBatches]:
        """The parameters of all groups form one vector, with the layout of `ShiftParameters`."""
        item_count, group_count = len(self.has_free_slope), len(jacobians)
        indices = np.arange(group_count * (item_count + 1)).reshape(group_count, -1)
        identity = sparse.eye_array(indices.size + item_count, format="csr")
        slope_indices = indices.size + np.arange(item_count)
        jacobians = [
            x @ identity[np.append(row, slope_indices)] for x, row in zip(jacobians, indices, strict=True)
        ]
        group_factor = sparse.diags_array(np.tile(np.sqrt(self._group_prior_precision), group_count))
        block = np.resize(np.arange(item_count + 1), identity.shape[0])
        block[indices[:, -1]] += np.arange(group_count)
        errors = LowRankErrors(
            list(map(SparseHessian.transform_parameters, hessians, jacobians, strict=True)),
            sparse.block_diag([group_factor, self._slope_prior_factor], "csr"),
            block,
        )
        sources = [errors.draw_errors(draw_count, rng)]
        if survey_gradients is not None:
            gradients = sparse.vstack(jacobians).T @ np.concatenate(survey_gradients)
            sources.append(errors.solve_errors(gradients, rng))
        return [(batch[indices[:, :-1]] for batch in batches) for batches in sources]

    def _solve_shift_errors(
        self, hessian_factors: list[np.ndarray], gradients: list[np.ndarray], rng: np.random.Generator
    ) -> np.ndarray:
        """Propagate noise in each group's gradient and in the priors to the shifts, by block elimination."""
        block_size, draw_count = len(self.has_free_slope) + 1, gradients[0].shape[1]
        schur_complement, block_solutions = (
            (self._slope_prior_factor.T @ self._slope_prior_factor).toarray(),
            [],
        )
        slope_rhs = linalg.cholesky(schur_complement, lower=True) @ rng.standard_normal(
            (block_size - 1, draw_count)
        )
        for hessian_factor, gradient in zip(hessian_factors, gradients, strict=True):
            negative_hessian = hessian_factor @ hessian_factor.T
            group_rhs = gradient[:block_size] + np.sqrt(self._group_prior_precision)[
                :, None
            ] * rng.standard_normal((block_size, draw_count))
            factor = linalg.cho_factor(
                negative_hessian[:block_size, :block_size] + np.diag(self._group_prior_precision)
            )
            uncoupled_solution, coupling = (
                linalg.cho_solve(factor, group_rhs),
                linalg.cho_solve(factor, negative_hessian[:block_size, block_size:]),
            )
            schur_complement += (
                negative_hessian[block_size:, block_size:]
                - negative_hessian[block_size:, :block_size] @ coupling
            )
            slope_rhs += (
                gradient[block_size:] - negative_hessian[block_size:, :block_size] @ uncoupled_solution
            )
            block_solutions.append((uncoupled_solution, coupling))
        slope_errors = np.linalg.solve(schur_complement, slope_rhs)
        return np.array(
            [
                (uncoupled_solution - coupling @ slope_errors)[:-1]
                for uncoupled_solution, coupling in block_solutions
            ]
        )
