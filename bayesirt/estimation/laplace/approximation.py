"""Estimates, draws and standard errors around a marginal mode."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.laplace.base import (
    MarginalApproximation,
    compute_min_sd_precision,
    mask_fixed_coordinates,
)
from bayesirt.estimation.laplace.integral import ConditionalMode
from bayesirt.estimation.laplace.marginal_mode import FINITE_DIFFERENCE_STEP, LaplaceObjective, MarginalMode
from bayesirt.estimation.objective import Objective
from bayesirt.inference import BaseNormal, Mode, ModelGraph, check_approximation
from bayesirt.parameters import GaussianSite, Independent, StartingPoint
from bayesirt.parameters.partial_centring import compute_conditional_moments
from bayesirt.quadrature import Grid


@dataclass(frozen=True, eq=False)
class LaplaceApproximation(MarginalApproximation):
    """`optimum` is the mode of `objective`, whose likelihood uses `grid`."""

    model: LatentVariableModel
    grid: Grid
    objective: LaplaceObjective
    optimum: MarginalMode

    @property
    def parameters(self) -> list[Independent]:
        return self.objective.parameters

    @cached_property
    def joint_objective(self) -> Objective:
        vectors = self.objective.unpack_point(self.optimum.mode.point)
        start = StartingPoint({sd.name: vectors[sd] for sd in self.objective.sd_scales}, site=self._site)
        return Objective(self.model, "map" if self.objective.with_priors else "ml", self.grid, start)

    @cached_property
    def mode(self) -> Mode:
        objective, mode = self.objective, self.optimum.mode
        precision, natural_values = mode.precision.copy(), objective.to_natural(mode.point)
        for term, levels in objective.likelihood.level_slices.items():
            scale, information = objective.sd_scales[term.sd], self._site.information[levels]
            for k in objective.coordinate_indices[term.sd]:
                precision[k, k] = max(
                    precision[k, k], compute_min_sd_precision(natural_values[k], scale, information)
                )
        return replace(mode, precision=precision)

    def evaluate_outputs(self, points: np.ndarray) -> dict[str, np.ndarray]:
        objective, indices = self.objective, self.objective.coordinate_indices
        points, score_errors = self._split_points(points)
        scores = self._mode_scores + (points - self.optimum.mode.point) @ self._score_jacobian + score_errors
        natural_values = objective.to_natural(np.clip(points, *objective.bounds))
        graph_order = np.concatenate([indices[p] for p in self.model.parameters if p in indices])
        is_free = np.concatenate([term.scores.is_free for term in self.model.effects.random_terms])
        return self._graph.evaluate_outputs(
            np.concatenate([natural_values[..., graph_order], scores[..., is_free]], axis=-1)
        )

    def check_approximation(
        self, normal: BaseNormal, rng: np.random.Generator
    ) -> tuple[float, np.ndarray | None]:
        """Return Pareto k, and any misfit attributed to the SDs, as the coefficients are nearly normal."""
        pareto_k, parameter_misfit = check_approximation(cast(Any, self), normal, rng)
        return pareto_k, None if parameter_misfit is None else self.objective.is_sd * normal.sd

    def evaluate_batch(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return marginal log densities, with a linearised change in the Hessian, and zero gradients."""
        objective, mode, warm_start = self.objective, self.optimum.mode, self.optimum.integral.warm_start

        def evaluate_density(point: np.ndarray, is_exact: bool = False) -> float:
            return objective.evaluate_density(np.clip(point, *objective.bounds), warm_start, is_exact)[0]

        shifted_points = mode.point + FINITE_DIFFERENCE_STEP * np.eye(len(mode.point))
        errors = np.array([evaluate_density(x, is_exact=True) - evaluate_density(x) for x in shifted_points])
        correction = (points - mode.point) @ (errors / FINITE_DIFFERENCE_STEP)
        return np.array([evaluate_density(point) for point in points]) + correction, np.zeros_like(points)

    def _transform_errors(self, noise: np.ndarray) -> np.ndarray:
        integral = self.optimum.integral
        z = integral.mode.z + integral.precision.transform_standard_normal(noise)
        return self._compute_scores(integral.mode._replace(z=z)) - self._mode_scores

    def _compute_conditional_variances(self) -> dict[str, np.ndarray]:
        integral, marginal = self.optimum.integral, self.objective.likelihood
        variances = (integral.mode.sd * self._error_scale) ** 2 * integral.precision.compute_variances()
        terms = marginal.likelihood.level_variables
        return {name: variances[marginal.level_slices[term]] for name, term in terms.items()}

    def _mask_errors(self, variances: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        mask_fixed_coordinates(variances, self.parameters, self.mode.normal.is_fixed)
        return {name: np.sqrt(variance) for name, variance in variances.items()}

    def _compute_scores(self, mode: ConditionalMode) -> np.ndarray:
        """Return the scores of the model's graph, in which the weights do not scale the SDs."""
        information, natural_parameter, weight = self._site
        mean, sd = compute_conditional_moments(
            mode.sd, information, natural_parameter - information * mode.centre
        )
        return (mode.z - mean) / (sd * np.sqrt(weight))

    @property
    def _site(self) -> GaussianSite:
        return self.optimum.integral.warm_start.site

    @cached_property
    def _mode_scores(self) -> np.ndarray:
        return self._compute_scores(self.optimum.integral.mode)

    @cached_property
    def _score_jacobian(self) -> np.ndarray:
        """The derivatives of the scores' conditional mode, by coordinate and level."""
        differences = [self._compute_scores(mode) - self._mode_scores for mode in self.optimum.shifted_modes]
        return np.reshape(differences, (len(differences), len(self._mode_scores))) / FINITE_DIFFERENCE_STEP

    @cached_property
    def _graph(self) -> ModelGraph:
        """The graph without a likelihood, whose coordinates are the natural parameters and the scores."""
        return self.model.build_graph(None, self.joint_objective.start, with_priors=False)
