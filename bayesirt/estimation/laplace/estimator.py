"""The estimator that integrates out the random effects, as their joint mode with the SDs is degenerate."""

import math
from dataclasses import replace

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.laplace.approximation import LaplaceApproximation
from bayesirt.estimation.laplace.base import compute_sd_scale
from bayesirt.estimation.laplace.integral import MarginalLikelihood, ParameterVectors, WarmStart
from bayesirt.estimation.laplace.marginal_mode import LaplaceObjective
from bayesirt.estimation.laplace.rasch import (
    RaschLikelihood,
    compute_classical_start,
    get_normal_distribution,
    is_random_item_rasch,
)
from bayesirt.estimation.level_weights import compute_level_weights
from bayesirt.estimation.objective import (
    Estimator,
    Objective,
    ObjectiveType,
    OptimizationResult,
    optimize_with_refinement,
)
from bayesirt.quadrature import Grid, Integrand
from bayesirt.quadrature.grid import MAX_NODES, choose_ability_grid
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid
from bayesirt.validation import check_parameter_limit

_MAX_GRID_COUNT = 6
# Wider than `build_default_grid`, because the random effects add to the variance of ability.
_INITIAL_HALF_WIDTH, _INITIAL_KNOT_COUNT = 7.5, 32
# The largest spacing of nodes, in SDs, that resolves a normal density.
_MAX_SPACING_IN_SD = 1.5
# The element of `LaplaceObjective.sd_scales` for the residual SD of ability.
_RESIDUAL_SD_SCALE = 0.3


class Laplace(Estimator):
    """Laplace's method over the random effects, with the persons summed out on a grid."""

    def supports_model(self, model: LatentVariableModel) -> bool:
        if model.hyperpriors.variables:
            return False
        return isinstance(model.quadrature, Grid) and is_random_item_rasch(model)

    def check_method(self, model: LatentVariableModel, method: str) -> None:
        if method in ("ml", "map") and model.model_data.has_survey:
            check_parameter_limit(model.parameter_count, f'a survey and "{method}", unlike "nuts" and "advi"')

    def find_optimum(self, model: LatentVariableModel, objective_type: ObjectiveType) -> OptimizationResult:
        result = _find_marginal_optimum(model, "ml" if objective_type == "ml" else "map")
        if objective_type != "sampling":
            return result
        # The joint mode is well defined in the partially centred coordinates of the marginal mode.
        start = replace(result.start, values=result.values)
        objective = Objective(model, objective_type, result.quadrature, start)
        return optimize_with_refinement(objective, objective.find_approximate_mode())


def _find_marginal_optimum(model: LatentVariableModel, objective_type: ObjectiveType) -> OptimizationResult:
    """Update the optimum and the grid in turn, until the grid is accurate at the optimum."""
    residual_sd, (vectors, warm_start) = get_normal_distribution(model).sd, _compute_start(model)
    grid = _choose_initial_grid(model, vectors[residual_sd][0])
    weights = compute_level_weights(model)
    likelihood = MarginalLikelihood(model.effects, RaschLikelihood(model, grid), weights)
    warm_start = likelihood.integrate_effects(vectors, warm_start).warm_start
    sd_scales = {residual_sd: _RESIDUAL_SD_SCALE} | {
        term.sd: compute_sd_scale((warm_start.site.information / weights)[levels])
        for term, levels in likelihood.level_slices.items()
    }
    for _ in range(_MAX_GRID_COUNT):
        lower_bounds = {residual_sd: grid.spacing / _MAX_SPACING_IN_SD}
        objective = LaplaceObjective(likelihood, objective_type == "map", sd_scales, lower_bounds)
        optimum = objective.find_mode(vectors, warm_start)
        result = LaplaceApproximation(model, grid, objective, optimum).build_result()
        if model.is_quadrature_fixed:
            break
        vectors, warm_start = objective.unpack_point(optimum.mode.point), optimum.integral.warm_start
        sd, integrand = vectors[residual_sd][0], result.build_integrand(result.values)
        is_sd_limited_by_grid = (
            optimum.mode.on_bound[objective.coordinate_indices[residual_sd]].any()
            and 1.1 * residual_sd.spec.optimizer_bounds[0] < sd < grid.spacing
        )
        if is_sd_limited_by_grid:
            # The next optimum has a smaller `sd`, but requires the same grid range.
            grid = _choose_grid(grid, integrand, sd / 2).extend_range()
        elif grid.is_accurate(integrand, tolerance_factor=2):
            return replace(result, is_quadrature_checked=True)
        else:
            grid = _choose_grid(grid, integrand, min(grid.spacing, sd))
        likelihood = MarginalLikelihood(model.effects, RaschLikelihood(model, grid), weights)
    return result


def _compute_start(model: LatentVariableModel) -> tuple[ParameterVectors, WarmStart]:
    initial_values, site = compute_classical_start(model)
    vectors = {
        p: np.nan_to_num(p.fixed_values, nan=initial_values.get(p, p.spec.start)) for p in model.parameters
    }
    return vectors, WarmStart(site)


def _choose_initial_grid(model: LatentVariableModel, residual_sd: float) -> Grid:
    assert isinstance(model.quadrature, Grid)
    if model.is_quadrature_fixed:
        return model.quadrature
    node_count = math.ceil(2 * _INITIAL_HALF_WIDTH / min(model.quadrature.spacing, residual_sd) / 8) * 8
    limits = -_INITIAL_HALF_WIDTH, _INITIAL_HALF_WIDTH, min(node_count, MAX_NODES)
    is_interpolated = isinstance(model.quadrature, InterpolatedGrid)
    return InterpolatedGrid(*limits, _INITIAL_KNOT_COUNT) if is_interpolated else Grid(*limits)


def _choose_grid(previous: Grid, integrand: Integrand, spacing: float) -> Grid:
    """Return an accurate rule of the type of `previous`, of about `spacing` or finer."""
    if not isinstance(previous, InterpolatedGrid):
        return choose_ability_grid(integrand, spacing)
    return replace(previous, size=round(previous.size * previous.spacing / spacing)).refine_nodes(integrand)
