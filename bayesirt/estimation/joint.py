"""The general estimator: all parameters at once, starting from the optimum of simpler families."""

from dataclasses import replace

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.core.administration import may_be_adaptive
from bayesirt.estimation.classical_start import compute_classical_start
from bayesirt.estimation.curvature import correct_curvature
from bayesirt.estimation.objective import (
    Estimator,
    Objective,
    ObjectiveType,
    OptimizationResult,
    optimize_with_refinement,
    refine_quadrature,
)
from bayesirt.estimation.prior_sites import fit_prior_sites
from bayesirt.estimation.segment_scores import count_blocks
from bayesirt.families import Family
from bayesirt.inference import SamplerOptions
from bayesirt.latent import LocationScale
from bayesirt.parallel import map_parallel
from bayesirt.parameters import StartingPoint, Values
from bayesirt.parameters.ability_levels import LocatedPrior
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from bayesirt.quadrature.grid import build_default_grid

# The SD of slope·θ to which the second start's pilot fit is constrained: above that of most tests.
_PILOT_LOGIT_SD = 2.0
# Expectation propagation sums every block for every person, on a grid that grows with the test's length.
_MAX_BLOCK_COUNT = 100


class Joint(Estimator):
    """ML starts from each next simpler family's optimum. The sampler's coordinates start from the 2PL's."""

    def supports_model(self, model: LatentVariableModel) -> bool:
        return True

    def find_optimum(self, model: LatentVariableModel, objective_type: ObjectiveType) -> OptimizationResult:
        families = model.measurement.virtual_items.declared_families
        path_count = max(1, *(len(family.simpler) for family in families)) if objective_type == "ml" else 1
        starts = (self.create_objective(model, objective_type, path) for path in range(path_count))
        results = (
            optimize_with_refinement(*optimize_with_positive_slopes(fit_prior_sites(start)))
            for start in starts
        )
        return correct_curvature(max(results, key=lambda result: result.mode.value))

    def find_dense_reason(self, model: LatentVariableModel) -> str:
        if isinstance(model.quadrature, ExpectationPropagation) and count_blocks(model) > _MAX_BLOCK_COUNT:
            return f"more than {_MAX_BLOCK_COUNT} dimensions or items with free slopes on several factors"
        return ""

    def get_sampler_options(self, model: LatentVariableModel) -> SamplerOptions:
        if any(family.simpler for family in model.measurement.virtual_items.families):
            return SamplerOptions(tune=300, target_accept=0.9)
        if any(p.prior.is_nested or p.name in ("specific_slope", "growth_sd") for p in model.parameters):
            return SamplerOptions(tune=300, target_accept=0.9)
        return super().get_sampler_options(model)

    def create_objective(
        self, model: LatentVariableModel, objective_type: ObjectiveType, path: int
    ) -> Objective:
        """`path` selects among the simpler families of a family that has several."""
        if (simpler := _simplify_families(model, objective_type, path)) is None:
            return _select_start(
                Objective(model, objective_type, model.quadrature, compute_classical_start(model))
            )
        if objective_type != "ml":
            pilot = self.find_optimum(simpler, "map")
            start = StartingPoint(pilot.values, compute_slope_errors(pilot), pilot.start.site)
            return Objective(model, objective_type, pilot.quadrature, start)
        if _simplify_families(simpler, objective_type, 0):
            pilot = self.find_optimum(simpler, objective_type)
            return Objective(model, objective_type, pilot.quadrature, StartingPoint(pilot.values))
        # The simplest families are well conditioned, so their optimum needs no Hessian.
        objective = self.create_objective(simpler, objective_type, 0)
        objective, point = refine_quadrature(*optimize_with_positive_slopes(objective))
        start = StartingPoint(objective.graph.evaluate_outputs(point))
        return Objective(model, objective_type, objective.quadrature, start)


def compute_slope_errors(result: OptimizationResult) -> np.ndarray:
    return np.sqrt(result.mode.normal.compute_variances(result.graph.evaluate_outputs)["slope"])


def _select_start(first: Objective) -> Objective:
    """Try a second start for an adaptive test, which has a local optimum where all difficulties are equal."""
    model = first.model
    if not (
        isinstance(model.distribution, LocationScale)
        and model.curves.item_effects.is_trivial
        and model.measurement.has_free_parameter.any()
        and may_be_adaptive(model.data)
    ):
        return first

    def optimize_start(is_dispersed: bool) -> tuple[Objective, np.ndarray]:
        start = first.with_start_values(_fit_dispersed_pilot(model, distribution)) if is_dispersed else first
        return refine_quadrature(*optimize_with_positive_slopes(start))

    # Both threads would otherwise build the plan.
    distribution, _ = model.distribution, model.reduced_data.plan
    candidates = map_parallel(optimize_start, [False, True])
    objective, point = max(candidates, key=lambda candidate: candidate[0].density(candidate[1])[0])
    return objective.with_start_values(objective.graph.evaluate_outputs(point))


def _fit_dispersed_pilot(model: LatentVariableModel, distribution: LocationScale) -> Values:
    """Return the posterior mode with the free slopes and SDs fixed at values that disperse the persons."""
    curves, sd = model.curves, distribution.sd.fixed_values
    slope = curves.fixed_values.get("slope")
    fixed_slopes = np.empty(0) if slope is None else np.abs(slope[np.nan_to_num(slope) != 0])
    fixed_sds, typical_slope = sd[~np.isnan(sd)], fixed_slopes.mean() if len(fixed_slopes) else 1
    typical_sd = fixed_sds.mean() if len(fixed_sds) else _PILOT_LOGIT_SD / typical_slope
    if slope is not None:
        pilot_slope = np.where(curves.is_free["slope"], _PILOT_LOGIT_SD / typical_sd, slope)
        curves = curves.with_fixed_values({"slope": pilot_slope})
    model = model.replace_parts(
        measurement=model.measurement.with_curves(curves),
        distribution=distribution.with_fixed_sd(np.nan_to_num(sd, nan=typical_sd)),
    )
    grid = build_default_grid(model.data).scale_range(typical_sd)
    objective = Objective(model, "map", grid, compute_classical_start(model))
    return objective.graph.evaluate_outputs(objective.find_approximate_mode())


def optimize_with_positive_slopes(objective: Objective) -> tuple[Objective, np.ndarray]:
    """Return a point near the optimum, restarting from the reflected scale if most slopes are negative."""
    point = objective.find_approximate_mode()
    values = objective.graph.evaluate_outputs(point)
    resolved = objective.model.resolve_symmetry(values)
    if not all(np.array_equal(resolved[name], values[name], equal_nan=True) for name in values):
        objective = objective.with_start_values(resolved)
        point = objective.find_approximate_mode()
    return objective, point


def _simplify_families(
    model: LatentVariableModel, objective_type: ObjectiveType, path: int
) -> LatentVariableModel | None:
    """Return the model with the next simpler families for "ml", or the simplest. None if there are none."""

    def simplify_family(family: Family) -> Family:
        if not family.simpler:
            return family
        if objective_type == "ml":
            return family.simpler[path % len(family.simpler)]
        return simplify_family(family.simpler[0])

    curves = model.measurement.virtual_items
    families = [
        simplify_family(family) if is_free else family
        for family, is_free in zip(curves.families, curves.has_free_parameter, strict=True)
    ]
    if families == list(curves.families):
        return None
    # The pilot's slopes stand for the likelihood, so no hyperprior may shrink them.
    priors = {
        name: prior
        for name, prior in curves.priors.items()
        if isinstance(prior, LocatedPrior) or not prior.learns_hyperparameters
    }
    curves = replace(curves, priors=priors)
    return model.replace_parts(measurement=model.measurement.with_curves(curves.with_families(families)))
