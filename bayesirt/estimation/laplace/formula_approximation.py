"""Estimates, draws and standard errors around the marginal mode of a formula model."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np

from bayesirt.estimation.corrections import (
    compute_newton_shifts,
    list_anchor_inputs,
    mask_undetermined_errors,
)
from bayesirt.estimation.laplace.base import (
    MarginalApproximation,
    mask_fixed_coordinates,
)
from bayesirt.estimation.laplace.graph_likelihood import GraphLikelihood
from bayesirt.estimation.laplace.joint_density import ExpandedDensity
from bayesirt.estimation.laplace.marginal_density import MarginalDensity, MarginalPoint
from bayesirt.estimation.low_rank_sandwich import marginalise_normal
from bayesirt.estimation.objective import Objective
from bayesirt.inference import BaseNormal, Mode, check_approximation, find_low_rank_mode
from bayesirt.inference.normal import BlockLowRankNormal, OutputFunction
from bayesirt.parameters import GaussianSite, Independent, Values

_FINITE_DIFFERENCE_STEP = 1e-4
# At a correlation of ±1 the delta method would give an error of 0.
_MAX_INTERIOR_CORRELATION = 0.99


@dataclass(frozen=True, eq=False)
class FormulaApproximation(MarginalApproximation):
    """`optimum` is the mode of `density`."""

    density: MarginalDensity
    optimum: Mode

    @property
    def parameters(self) -> list[Independent]:
        return [*self.density.likelihood.parameters, *self.density.covariance.parameters]

    @cached_property
    def mode(self) -> Mode:
        precision, indices = self.optimum.precision.copy(), np.arange(self._size, len(self.optimum.point))
        precision[indices, indices] = np.maximum(
            precision[indices, indices], self.density.compute_min_precisions(self._state)
        )
        return replace(self.optimum, precision=precision)

    @cached_property
    def joint_objective(self) -> Objective:
        objective = self.density.likelihood.objective
        return replace(objective, start=replace(objective.start, site=self._site))

    @property
    def is_constrained(self) -> np.ndarray:
        likelihood = self.density.likelihood
        mask = np.broadcast_to(likelihood.objective.is_constrained, len(likelihood.objective.density.start))
        return np.pad(mask[likelihood.indices], (0, len(self.mode.point) - self._size))

    def evaluate_outputs(self, points: np.ndarray) -> dict[str, np.ndarray]:
        shift = np.zeros(len(self.mode.point))
        return self._evaluate_shifted_outputs(self.density.likelihood, shift, self._mode_scores, points)

    def check_approximation(
        self, normal: BaseNormal, rng: np.random.Generator
    ) -> tuple[float, np.ndarray | None]:
        return check_approximation(cast(Any, self), normal, rng)

    def evaluate_batch(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return marginal log densities, with a linearised change in the Hessian, and their gradients."""
        density, mode, state = self.density, self.mode, self._state
        correction = density.compute_gradient(state) - density.compute_gradient(state, is_exact=False)
        values, gradients = (points - mode.point) @ correction, np.tile(correction, (len(points), 1))
        for k, point in enumerate(points):
            shifted = density.integrate_effects(np.clip(point, *density.bounds), is_exact=False)
            values[k] += shifted.value
            gradients[k] += density.compute_gradient(shifted, is_exact=False)
        return values, gradients

    def _evaluate_shifted_outputs(
        self,
        likelihood: GraphLikelihood,
        shift: np.ndarray,
        mode_scores: np.ndarray,
        points: np.ndarray,
    ) -> dict[str, np.ndarray]:
        covariance, (points, errors) = self.density.covariance, self._split_points(points)
        shift, error_shift = self._split_points(shift)
        points = np.clip(points + shift, *self.density.bounds)
        scores = mode_scores + self._compute_score_changes(points - self.mode.point, errors + error_shift)
        likelihood_points, covariance_points = np.split(points, [self._size], axis=-1)
        effects = covariance.convert_scores(covariance_points, self._site, scores)[1]
        return likelihood.evaluate_outputs(likelihood_points, effects) | covariance.compute_values(
            covariance_points
        )

    def _compute_score_changes(self, offsets: np.ndarray, errors: np.ndarray | float) -> np.ndarray:
        return offsets @ self.density.score_jacobian + errors

    def _transform_errors(self, noise: np.ndarray) -> np.ndarray:
        return self._convert_to_errors(self._state.precision.transform_standard_normal(noise))

    def _convert_to_errors(self, z_offsets: np.ndarray) -> np.ndarray:
        z = self._state.z + z_offsets
        return self.density.compute_scores(self._state._replace(z=z), self._site) - self._mode_scores

    def _compute_conditional_variances(self) -> dict[str, np.ndarray]:
        values = self.evaluate_outputs(point := self.mode.point)
        variances = {name: np.zeros(len(array)) for name, array in values.items()}
        for rows in self._state.precision.iterate_variance_directions():
            errors = self._convert_to_errors(_FINITE_DIFFERENCE_STEP * rows) * self._error_scale
            points = np.hstack([np.tile(point, (len(rows), 1)), errors])
            for name, array in self.evaluate_outputs(points).items():
                with np.errstate(invalid="ignore"):
                    variances[name] += (
                        np.sum((array - values[name]) ** 2, axis=0) / _FINITE_DIFFERENCE_STEP**2
                    )
        return variances

    def _mask_errors(self, variances: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        covariance, is_fixed = self.density.covariance, self.mode.normal.is_fixed
        # A correlation without a coordinate has no information. An SD without one is fixed by the user.
        is_undetermined = np.arange(len(covariance.is_free)) >= len(covariance.sd_scales)
        is_undetermined[covariance.is_free] = is_fixed[self._size :]
        all_free = [replace(p, fixed_values=np.full(1, np.nan)) for p in covariance.parameters]
        mask_fixed_coordinates(variances, all_free, is_undetermined)
        values = covariance.compute_values(self.mode.point[self._size :])
        for block in covariance.effects.correlations:
            variances[block.name][np.abs(values[block.name]) > _MAX_INTERIOR_CORRELATION] = np.nan
        is_unidentified = is_fixed & ~self.is_constrained & (np.arange(len(is_fixed)) < self._size)
        likelihood = self.density.likelihood

        def evaluate_outputs(points: np.ndarray) -> dict[str, np.ndarray]:
            effects = np.tile(self._state.factor @ self._state.z, (len(points), 1))
            return likelihood.evaluate_outputs(points[:, : self._size], effects)

        boundary = likelihood.objective.boundary
        return mask_undetermined_errors(
            variances, evaluate_outputs, self.mode.point, is_unidentified, boundary
        )

    @cached_property
    def _anchor_functions(self) -> list[OutputFunction]:
        objective = self.density.likelihood.objective
        if not (draws := list_anchor_inputs(objective.model)):
            return []

        def evaluate_outputs(inputs: Values, *arguments: np.ndarray) -> dict[str, np.ndarray]:
            # Keeping each draw's likelihood would multiply the memory of the responses.
            return self._evaluate_shifted_outputs(
                GraphLikelihood(replace(objective, inputs=inputs)), *arguments
            )

        gradients, scores = [], []
        for inputs in draws:
            likelihood = GraphLikelihood(replace(objective, inputs=inputs))
            density = MarginalDensity(likelihood, self.density.covariance, self._site)
            state = density.integrate_effects(self.mode.point, is_exact=False, start=self._state)
            # The shifts are centred, so they do not need the nearly constant gradient of the trace.
            gradients.append(density.compute_gradient(state, is_exact=False))
            scores.append(density.compute_scores(state, self._site))
        shifts = self._compute_newton_shifts(np.array(gradients))
        centred_scores = self._mode_scores + scores - np.mean(scores, axis=0)
        return [partial(evaluate_outputs, *x) for x in zip(draws, shifts, centred_scores, strict=True)]

    def _compute_newton_shifts(self, gradients: np.ndarray) -> np.ndarray:
        return compute_newton_shifts(gradients, self.mode.normal)

    @cached_property
    def _state(self) -> MarginalPoint:
        return self.density.integrate_effects(self.optimum.point)

    @property
    def _site(self) -> GaussianSite:
        return self._state.warm_start.site

    @cached_property
    def _mode_scores(self) -> np.ndarray:
        return self.density.compute_scores(self._state, self._site)

    @property
    def _size(self) -> int:
        """The number of coordinates before those of the covariance."""
        return len(self.density.likelihood.indices)


@dataclass(frozen=True, eq=False)
class LowRankApproximation(FormulaApproximation):
    """For many parameters. A point continues with the deviation of z from its mode, not with the errors."""

    expanded: ExpandedDensity
    #: The distribution of the points of `expanded`.
    expanded_normal: BlockLowRankNormal

    @classmethod
    def from_point(cls, density: MarginalDensity, point: np.ndarray) -> Self:
        """Return the approximation at the mode near `point`."""
        expanded, size = ExpandedDensity.from_point(density, point, is_final=True), len(point)
        joint = find_low_rank_mode(cast(Any, expanded), expanded.start, expanded.blocks, expanded.bounds)
        normal, point = cast(BlockLowRankNormal, joint.normal), joint.point[:size]
        mode = replace(
            joint,
            point=point,
            value=density.integrate_effects(point).value,
            on_bound=joint.on_bound[:size],
            low_rank=marginalise_normal(normal, expanded.blocks, np.arange(normal.size) < size),
        )
        return cls(density, mode, expanded, normal)

    @property
    def mode(self) -> Mode:
        return self.optimum

    @cached_property
    def _joint_normal(self) -> BaseNormal:
        if not self.joint_objective.uses_sandwich:
            return self._raw_normal
        meat = self.expanded.build_meat(self.expanded_normal.centre)
        return self._apply_sandwich(self._raw_normal, (self.expanded.blocks, meat))

    @property
    def _raw_normal(self) -> BlockLowRankNormal:
        return replace(self.expanded_normal, centre=np.pad(self.mode.point, (0, self._level_count)))

    def _append_errors(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw new points, as z is not independent of the parameters."""
        normal = self._raw_normal
        return normal.transform_standard_normal(rng.standard_normal((*points.shape[:-1], normal.size)))

    def _compute_newton_shifts(self, gradients: np.ndarray) -> np.ndarray:
        """The shifts continue with those of z, whose gradient is 0 at its conditional mode."""
        return compute_newton_shifts(np.pad(gradients, ((0, 0), (0, self._level_count))), self._raw_normal)

    def _compute_score_changes(self, offsets: np.ndarray, errors: np.ndarray | float) -> np.ndarray:
        """Linearise the scores in the covariance coordinates and z, as they are more nearly normal than z."""
        covariance, state, step = self.density.covariance, self._state, _FINITE_DIFFERENCE_STEP
        point = state.point[self._size :] + step * offsets[..., self._size :]
        z = np.broadcast_to(state.z + step * errors, (*offsets.shape[:-1], len(state.z)))
        return (covariance.compute_scores(point, self._site, z) - self._mode_scores) / step
