"""The estimator that alternates between optimising and placing the nodes of a two-tier rule."""

from dataclasses import replace

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.errors import warn
from bayesirt.estimation.joint import Joint
from bayesirt.estimation.objective import Estimator, Objective, ObjectiveType, OptimizationResult
from bayesirt.inference import SamplerOptions
from bayesirt.latent import Normal
from bayesirt.latent.multivariate_normal import MultivariateNormal
from bayesirt.measurement import Loadings
from bayesirt.parameters import Effects, StartingPoint, Values
from bayesirt.quadrature.grid import build_default_grid
from bayesirt.quadrature.segments import MAX_TOTAL_ERROR
from bayesirt.quadrature.two_tier import REFERENCE_SIZE_FACTOR, TwoTier

# Tolerances on the RMS error of a person's log-likelihood, in the pilot and the final optimisation.
_PILOT_TOLERANCE, _FINAL_TOLERANCE = 0.04, 0.005
# The shifts of an estimate under more nodes, in standard errors, that cause a refit and a warning.
_REFIT_SHIFT, _WARNING_SHIFT = 0.15, 0.4
# Node counts. Optimisation evaluates few gradients, so only sampling uses fewer than
# `_MIN_OPTIMIZATION_SIZE`.
_MIN_SIZE, _MIN_OPTIMIZATION_SIZE, _MAX_SIZE = 48, 256, 8192
_MAX_CELL_COUNT = 15_000_000
_MAX_ITERATIONS = 3


class NodePlacement(Estimator):
    """If `is_quadrature_fixed`, the rule keeps its size, but its nodes are still placed at the optimum."""

    def supports_model(self, model: LatentVariableModel) -> bool:
        return isinstance(model.quadrature, TwoTier)

    def find_dense_reason(self, model: LatentVariableModel) -> str:
        return "a bifactor structure"

    def get_sampler_options(self, model: LatentVariableModel) -> SamplerOptions:
        has_specific_slopes = "specific_slope" in model.variables
        return SamplerOptions(tune=300, target_accept=0.9) if has_specific_slopes else SamplerOptions()

    def find_optimum(self, model: LatentVariableModel, objective_type: ObjectiveType) -> OptimizationResult:
        max_size = model.quadrature.node_count if model.is_quadrature_fixed else _compute_max_size(model)

        def create_objective(values: Values, tolerance: float, min_size: int) -> Objective:
            integrand = model.build_integrand(values)
            rule = _get_rule(model).place_nodes(integrand)
            if not model.is_quadrature_fixed:
                rule = rule.with_size(min_size).increase_size(integrand, tolerance, max_size)
            return Objective(model, objective_type, rule, StartingPoint(values))

        pilot = create_objective(_compute_start(model), _PILOT_TOLERANCE, _MIN_SIZE)
        values = model.resolve_symmetry(pilot.graph.evaluate_outputs(pilot.find_approximate_mode()))
        min_size = _MIN_SIZE if objective_type == "sampling" else _MIN_OPTIMIZATION_SIZE
        min_size = max(min_size, pilot.quadrature.node_count)
        for _ in range(_MAX_ITERATIONS):
            objective = create_objective(values, _FINAL_TOLERANCE, min_size)
            result = objective.find_mode(objective.find_approximate_mode())
            if (result.mode.normal.is_fixed & ~result.mode.on_bound).any():
                # Near an SD of 0 the Hessian is sensitive to the final steps, so it is recomputed.
                result = objective.find_mode(result.mode.point)
            size, shift = result.quadrature.node_count, _estimate_max_shift(result)
            values, min_size = model.resolve_symmetry(result.values), 2 * size
            is_reflected = any((values[name] * result.values[name] < 0).any() for name in values)
            if not is_reflected and (shift < _REFIT_SHIFT or size >= max_size):
                break
        if shift > _WARNING_SHIFT:
            warn(
                f"More than {size:,} nodes would move some estimates by {shift:.1f} standard errors. "
                f"Pass nodes={4 * size}, or use fewer dimensions."
            )
        rule = replace(_get_rule(result), centre=result.values)
        result = replace(result, quadrature=rule, is_quadrature_checked=True)
        return _correct_loglik(result) if objective_type == "ml" else result


def _get_rule(source: LatentVariableModel | Objective) -> TwoTier:
    assert isinstance(source.quadrature, TwoTier)
    return source.quadrature


def _compute_start(model: LatentVariableModel) -> Values:
    """Return the posterior mode of the one-factor model, with its variance divided among the factors."""
    distribution, curves = model.distribution, model.measurement.virtual_items
    assert isinstance(distribution, MultivariateNormal)
    reference_values = {"mean": 0.0, "sd": np.nan if any(f.unit_slope for f in curves.families) else 1.0}
    one_factor_model = model.replace_parts(
        measurement=replace(model.measurement, loadings=Loadings()),
        distribution=Normal.from_settings(distribution.design, Effects(), None, reference_values, {}, {}),
        quadrature=build_default_grid(model.data),
        is_quadrature_fixed=False,
    )
    values = Joint().find_optimum(one_factor_model, "map").values
    count, has_general = len(distribution.dimensions), distribution.general_count
    initial_values = values | {
        "specific_slope": np.copysign(0.7, values["slope"]),
        "sd": values["sd"] * np.array([1.0] + [0.6] * count if has_general else [1.1] * count),
        "loading": np.full(count, 0.8),
    }
    graph = model.build_graph(None, StartingPoint(initial_values), with_priors=False)
    return graph.evaluate_outputs(np.concatenate([np.empty(0), *graph.start.values()]))


def _compute_max_size(model: LatentVariableModel) -> int:
    """Return the node count at which the kernel's products and intermediates have `_MAX_CELL_COUNT` cells."""
    row_count = len(model.model_data.plan.pairs) + 4 * model.measurement.score_count * model.data.n_items
    return int(np.clip(_MAX_CELL_COUNT // row_count, 512, _MAX_SIZE))


def _estimate_max_shift(result: OptimizationResult) -> float:
    """Return the largest Newton step of an estimate, in standard errors, under three times the nodes."""
    if not (normal := result.mode.normal).size:
        return 0.0
    point, rule = result.mode.point, _get_rule(result)
    refined = result.with_quadrature(rule.with_size(3 * rule.size))
    step = normal.multiply_covariance(refined.density(point)[1] - result.density(point)[1])
    return float(np.max(np.abs(step) / np.maximum(normal.sd, 1e-12)))


def _correct_loglik(result: OptimizationResult) -> OptimizationResult:
    """Recompute the maximum with more nodes, as the criteria need more accuracy than the estimates."""
    rule, integrand = _get_rule(result), result.build_integrand(result.values)
    weight = integrand.model_data.plan.weight
    loglik = float(weight @ rule.compute_loglik(integrand))
    coarser_rule = rule.with_size(REFERENCE_SIZE_FACTOR * rule.size // 2)
    if (error := abs(loglik - weight @ coarser_rule.compute_uncorrected_loglik(integrand))) > MAX_TOTAL_ERROR:
        warn(
            f"The log-likelihood has a quadrature error of about {error:.1f}, so differences below "
            f"{2 * error:.0f} in the criteria are unreliable. Pass nodes={4 * rule.size} to reduce it."
        )
    return replace(result, mode=replace(result.mode, value=loglik))
