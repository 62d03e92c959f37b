"""ML and MAP for formulas with random effects, which Laplace's method integrates out."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.laplace.base import has_joint_sandwich
from bayesirt.estimation.laplace.effect_covariance import EffectCovariance
from bayesirt.estimation.laplace.effect_hessian import EliminationOrder, has_implicit_hessian
from bayesirt.estimation.laplace.formula_approximation import FormulaApproximation, LowRankApproximation
from bayesirt.estimation.laplace.graph_likelihood import GraphLikelihood
from bayesirt.estimation.laplace.joint_density import find_approximate_marginal_mode
from bayesirt.estimation.laplace.marginal_density import MarginalDensity
from bayesirt.estimation.level_weights import compute_level_weights
from bayesirt.estimation.objective import Objective, ObjectiveType, OptimizationResult
from bayesirt.estimation.site_iteration import MAX_DENSE_LEVEL_COUNT, SiteIteration
from bayesirt.inference import Mode, find_mode
from bayesirt.latent import LocationScale
from bayesirt.parameters import GaussianSite
from bayesirt.quadrature import Grid

_PILOT_ITERATION_COUNT, _MAX_GRID_COUNT = 2, 5
# The convergence tolerance on the log density: smaller improvements are below the gradient's accuracy.
_MIN_IMPROVEMENT = 2e-5
# An SD with a smaller coordinate may be at 0.
_NEAR_ZERO_COORDINATE = 0.1


class FormulaLaplace(SiteIteration):
    """For effects on ability, and on the difficulty if sum scores are sufficient."""

    def supports_model(self, model: LatentVariableModel) -> bool:
        effects, measurement = model.effects, model.measurement
        targets = {term.target for term in effects.random_terms}
        is_implicit = effects.is_general and has_implicit_hessian(model)
        is_rasch = measurement.slope_codes is not None and (
            is_implicit or len(measurement.virtual_items.labels) <= MAX_DENSE_LEVEL_COUNT
        )
        return bool(
            effects.is_general
            and targets
            and not model.hyperpriors.nested_names
            and targets <= ({"mean", "intercept"} if is_rasch else {"mean"})
            and isinstance(model.quadrature, Grid)
            and isinstance(model.distribution, LocationScale)
            and (
                is_implicit or len(EliminationOrder.from_effects(effects).remainder) <= MAX_DENSE_LEVEL_COUNT
            )
        )

    def check_method(self, model: LatentVariableModel, method: str) -> None:
        """All methods are valid."""

    def find_optimum(self, model: LatentVariableModel, objective_type: ObjectiveType) -> OptimizationResult:
        if objective_type == "sampling":
            return SiteIteration().find_optimum(model, objective_type)
        density, point = _create_density(
            SiteIteration().fit_pilot(model, "map", _PILOT_ITERATION_COUNT), objective_type
        )
        point = np.clip(point, *density.bounds)
        objective = density.likelihood.objective
        is_dense = objective.has_dense_hessian(
            model.parameter_count if has_joint_sandwich(objective) else len(point)
        )
        for attempt in range(1, _MAX_GRID_COUNT + 1):
            if is_dense:
                point = (mode := _find_marginal_mode(density, point)).point
            else:
                point = _zero_negligible_coordinates(density, find_approximate_marginal_mode(density, point))
            objective, state = density.likelihood.objective, density.integrate_effects(point)
            integrand = objective.build_integrand(density.evaluate_outputs(state))
            is_checked = not model.is_quadrature_fixed and objective.quadrature.is_accurate(
                integrand, tolerance_factor=2
            )
            if is_checked or model.is_quadrature_fixed or attempt == _MAX_GRID_COUNT:
                break
            objective = objective.with_quadrature(objective.quadrature.refine_nodes(integrand))
            density = MarginalDensity(GraphLikelihood(objective), density.covariance, state.warm_start.site)
        approximation = (
            FormulaApproximation(density, mode)
            if is_dense
            else LowRankApproximation.from_point(density, point)
        )
        return replace(approximation.build_result(), is_quadrature_checked=is_checked)


def _create_density(pilot: Objective, objective_type: ObjectiveType) -> tuple[MarginalDensity, np.ndarray]:
    """Return the marginal density, and the point of the pilot's estimates."""
    model, effects, values = pilot.model, pilot.model.effects, pilot.start.values
    graph_values = {**values, **{term.sd.name: np.ones(1) for term in effects.random_terms}}
    for block in effects.correlations:
        del graph_values[block.name]
    start = replace(pilot.start, values=graph_values, site=None)
    likelihood = GraphLikelihood(Objective(model, objective_type, pilot.quadrature, start))
    information = likelihood.hessian_builder.compute_hessian(values).get_diagonal()
    pilot_effects = effects.pack_values(values)[effects.coefficient_count :]
    site = GaussianSite(information, information * pilot_effects, compute_level_weights(model))
    covariance = EffectCovariance.from_site(effects, objective_type != "ml", site)
    point = np.append(
        likelihood.objective.density.start[likelihood.indices], covariance.compute_initial_point(values)
    )
    return MarginalDensity(likelihood, covariance, site), point


def _find_marginal_mode(density: MarginalDensity, start: np.ndarray) -> Mode:
    mode = find_mode(cast(Any, density), start, density.bounds, density.compute_precision, _MIN_IMPROVEMENT)
    state = density.integrate_effects(_zero_negligible_coordinates(density, mode.point))
    is_changed, sd_stop = state.point != mode.point, _count_leading_coordinates(density)
    mode = replace(mode, point=state.point, value=state.value)
    if is_changed[sd_stop:].any():
        mode = replace(
            mode, precision=density.compute_precision(state.point, density.compute_gradient(state))
        )
    return mode


def _zero_negligible_coordinates(density: MarginalDensity, point: np.ndarray) -> np.ndarray:
    """Return `point` with a small SD or a correlation at exactly 0, if that does not lower the density."""
    state, sd_stop = density.integrate_effects(point), _count_leading_coordinates(density)
    for k in range(len(density.likelihood.indices), len(point)):
        if density.bounds[0][k] >= 0 or (k < sd_stop and abs(point[k]) > _NEAR_ZERO_COORDINATE):
            continue
        trial = density.integrate_effects(np.where(np.arange(len(point)) == k, 0, state.point))
        if trial.value > state.value - _MIN_IMPROVEMENT / 100:
            state = trial
    return state.point


def _count_leading_coordinates(density: MarginalDensity) -> int:
    """Return the number of coordinates before those of the correlations."""
    covariance = density.covariance
    return len(density.likelihood.indices) + int(covariance.is_free[: len(covariance.sd_scales)].sum())
