"""The estimator for a user's graph, whose mode may be degenerate or far from the posterior's mass."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.errors import ModelError, format_labels
from bayesirt.estimation.objective import (
    Estimator,
    Objective,
    ObjectiveType,
    OptimizationResult,
    get_optimizer_bounds,
    optimize_with_refinement,
    repeat_by_coordinate,
)
from bayesirt.estimation.user_identification import find_unidentified_variables
from bayesirt.inference import find_approximate_mode
from bayesirt.inference.adaptation import adapt_mode, compute_gradient_misfit
from bayesirt.inference.mode import estimate_hessian_diagonal
from bayesirt.parameters import GaussianSite, StartingPoint

# The mean and the maximum of `compute_gradient_misfit` up to which a posterior counts as normal, and up to
# which the Hessian at the mode whitens it.
_NORMAL_MISFIT, _WHITENING_MISFIT = (0.05, 0.5), (0.3, 3.0)
_NONNORMAL_OPTIONS = {"tune": 300, "target_accept": 0.9}
_ADAPTED_OPTIONS = {"tune": 500, "target_accept": 0.9, "max_treedepth": 10}
# Distances from the initial value of a bounded coordinate: to test for a bound, and to assume one.
_TESTED_DISTANCE, _DEGENERATE_DISTANCE = 1.0, 12.0
_MAX_DENSITY_LOSS, _MAX_TRIAL_COUNT = 0.01, 24


class UserGraphEstimator(Estimator):
    """Uses the mode where it is regular. Otherwise "map" raises, and a pilot run whitens the sampler."""

    def supports_model(self, model: LatentVariableModel) -> bool:
        return model.has_user_graph

    def check_method(self, model: LatentVariableModel, method: str) -> None:
        graph = model.get_user_graph()
        if method != "ml":
            return
        if graph.other_terms:
            raise ModelError(
                f'"ml" maximises the likelihood of the item responses alone, but the model also has '
                f'{format_labels(graph.other_terms)}. Use method="map" or "nuts", which include these terms.'
            )
        check = partial(find_unidentified_variables, model)
        if names := model.get_cached_value(find_unidentified_variables, check):
            raise ModelError(
                f'"ml" ignores the priors, and the likelihood alone does not identify '
                f'{format_labels(names)}. Use method="nuts", or replace some of these by constants.'
            )

    def find_optimum(self, model: LatentVariableModel, objective_type: ObjectiveType) -> OptimizationResult:
        self.check_method(model, objective_type)
        objective = Objective(model, objective_type, model.quadrature, StartingPoint(), uses_boundary=False)
        objective = _refine_at_point(objective, objective.density.start)
        if not np.isfinite(np.append(*objective.density(objective.density.start))).all():
            raise ModelError(
                "The log density or its gradient is not finite at the initial values of "
                f"{format_labels(model.get_user_graph().slices)}. Check the arguments of the priors with "
                "`pymc_model.debug()`, or set `initval`."
            )
        if objective_type == "ml":
            result = optimize_with_refinement(objective, objective.find_approximate_mode())
            point = _move_to_bounds(result, result.mode.point)
            return (
                result
                if np.array_equal(point, result.mode.point)
                else optimize_with_refinement(result, point)
            )
        objective = _fit_sites(objective)
        point = objective.find_approximate_mode()
        if not (degenerate := _find_degenerate_variables(objective, point)):
            result = optimize_with_refinement(objective, point)
            degenerate = _find_degenerate_variables(result, result.mode.point)
        if objective_type == "map":
            if degenerate:
                raise ModelError(
                    f'"map" has no estimate, because the posterior mode of {format_labels(degenerate)} is on '
                    'the boundary of its support. Use method="nuts".'
                )
            return result
        # The whitening does not affect the posterior, so it needs no seed from the user.
        rng = np.random.default_rng(0)
        if not degenerate and result.mode.converged:
            misfit = compute_gradient_misfit(result.density, result.mode.whitening, rng)
            summary = np.array([misfit.mean(), misfit.max()])
            if np.all(summary < _WHITENING_MISFIT):
                is_normal = np.all(summary < _NORMAL_MISFIT)
                return result if is_normal else replace(result, sampler_defaults=_NONNORMAL_OPTIONS)
        return _run_pilot(objective, rng)


def _refine_at_point(objective: Objective, point: np.ndarray) -> Objective:
    if objective.model.is_quadrature_fixed:
        return objective
    rule, integrand = objective.quadrature, objective.build_integrand(objective.graph.evaluate_outputs(point))
    return (
        objective
        if rule.is_accurate(integrand, 2)
        else objective.with_quadrature(rule.refine_nodes(integrand))
    )


def _find_conditional_mode(objective: Objective) -> np.ndarray:
    """Return the mode with the bounded hyperparameters, such as SDs, at their initial values."""
    start, graph = objective.density.start, objective.model.get_user_graph()
    flags = [variable.is_hyperparameter for variable in graph.free_variables]
    is_fixed = graph.is_bounded & repeat_by_coordinate(objective.model.parameters, flags)
    bounds = np.where(is_fixed, start, -np.inf), np.where(is_fixed, start, np.inf)
    return find_approximate_mode(objective.density, start, lambda: objective.blocks, bounds)


def _fit_sites(objective: Objective) -> Objective:
    """Return `objective` with the sites of the likelihood's quadratic expansion near the mode."""
    graph = objective.model.get_user_graph()
    if not (names := [variable.name for variable in graph.free_variables if variable.location_scale]):
        return objective
    for is_first in (True, False):
        point = _find_conditional_mode(objective) if is_first else objective.find_approximate_mode()
        if not is_first and _find_degenerate_variables(objective, point):
            break
        objective = _refine_at_point(objective, point)
        start = StartingPoint(objective.graph.evaluate_outputs(point))
        likelihood = Objective(objective.model, "ml", objective.quadrature, start, uses_boundary=False)
        point = likelihood.density.start
        information = np.maximum(estimate_hessian_diagonal(likelihood.density, point, likelihood.blocks), 0)
        expansion = np.array([information, likelihood.density(point)[1] + information * point])
        sites = {name: GaussianSite(*expansion[:, graph.slices[name]]) for name in names}
        objective = replace(objective, start=replace(start, prior_sites=sites))
    return objective


def _compute_distances(objective: Objective, point: np.ndarray) -> np.ndarray:
    """Return the change from PyMC's initial point of each bounded coordinate, and 0 for the others."""
    graph = objective.model.get_user_graph()
    flags = [not variable.location_scale for variable in graph.free_variables]
    return (
        (point - graph.initial_point)
        * graph.is_bounded
        * repeat_by_coordinate(objective.model.parameters, flags)
    )


def _move_to_bounds(objective: Objective, point: np.ndarray) -> np.ndarray:
    """Move the coordinates that approach the boundary of their support to the optimiser's bound."""
    distances, value = _compute_distances(objective, point), objective.density(point)[0]
    bounds = get_optimizer_bounds(objective.model.parameters)
    for indices in _group_boundary_candidates(objective, point, distances):
        trial = point.copy()
        trial[indices] = bounds[indices, (distances[indices] > 0).astype(int)]
        if objective.density(trial)[0] > value - _MAX_DENSITY_LOSS * len(indices):
            point, value = trial, value - _MAX_DENSITY_LOSS * (len(indices) - 1)
    return point


def _group_boundary_candidates(
    objective: Objective, point: np.ndarray, distances: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield at most `_MAX_TRIAL_COUNT` sets of each variable's coordinates that may be on the boundary."""

    @cache
    def predict_losses() -> np.ndarray:
        """Near a bound, the log density is quadratic in exp(−distance)."""
        diagonal = estimate_hessian_diagonal(objective.density, point, objective.blocks, objective.bounds)
        return (diagonal - 3 * np.sign(distances) * objective.density(point)[1]) / 2

    for coordinates in objective.model.get_user_graph().slices.values():
        indices = coordinates.start + np.flatnonzero(np.abs(distances[coordinates]) > _TESTED_DISTANCE)
        if len(indices) > _MAX_TRIAL_COUNT:
            indices = indices[predict_losses()[indices] < _MAX_DENSITY_LOSS]
            indices = indices[np.argsort(predict_losses()[indices])]
        yield from filter(len, np.array_split(indices, _MAX_TRIAL_COUNT))


def _find_degenerate_variables(objective: Objective, point: np.ndarray) -> list[str]:
    is_degenerate = np.abs(_compute_distances(objective, point)) > _DEGENERATE_DISTANCE
    is_degenerate |= _move_to_bounds(objective, point) != point
    return [
        name for name, index in objective.model.get_user_graph().slices.items() if is_degenerate[index].any()
    ]


def _run_pilot(objective: Objective, rng: np.random.Generator) -> OptimizationResult:
    point = _find_conditional_mode(objective)
    objective = _refine_at_point(objective, point)
    diagonal = estimate_hessian_diagonal(objective.density, point, objective.blocks)
    scale = np.maximum(np.abs(diagonal), 1) ** -0.5
    mode = adapt_mode(objective.density, point, scale, objective.has_dense_hessian(len(point)), rng)
    return _refine_at_point(objective, mode.point).with_mode(
        mode, sampler_defaults=_ADAPTED_OPTIONS, is_adapted=True
    )
