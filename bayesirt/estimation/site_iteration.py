"""The estimator for any random effects: it initialises sampling at their partially centred joint mode.

In the coordinates of `parameters.partial_centring`, the Jacobian is the Laplace determinant of a diagonal
Hessian. The joint mode is therefore near the marginal one, provided that the sites are accurate.
"""

from dataclasses import replace

import numpy as np

from bayesirt.core import LatentVariableModel
from bayesirt.errors import ModelError, format_labels
from bayesirt.estimation.curvature import correct_curvature
from bayesirt.estimation.joint import Joint, optimize_with_positive_slopes
from bayesirt.estimation.level_weights import compute_level_weights
from bayesirt.estimation.objective import (
    Objective,
    ObjectiveType,
    OptimizationResult,
    optimize_with_refinement,
    refine_quadrature,
)
from bayesirt.estimation.prior_sites import fit_prior_sites
from bayesirt.inference import SamplerOptions
from bayesirt.inference.mode import estimate_hessian_diagonal
from bayesirt.parameters import GaussianSite, StartingPoint

#: Laplace's method needs a Hessian that is dense in at most this many levels or virtual items.
MAX_DENSE_LEVEL_COUNT = 3000
_ITERATION_COUNT = 3
# The scores are effect/SD, so their finite differences require a lower bound on the SD.
_MIN_SD = 0.1


class SiteIteration(Joint):
    """Alternates between the `GaussianSite` of each effect and the joint mode in its coordinates."""

    def supports_model(self, model: LatentVariableModel) -> bool:
        return bool(model.effects.random_terms)

    def check_method(self, model: LatentVariableModel, method: str) -> None:
        if method in ("ml", "map"):
            if model.hyperpriors.nested_names:
                raise ModelError(
                    f'"{method}" cannot combine random effects with the hyperparameters '
                    f'{format_labels(model.hyperpriors.nested_names)}. Use method="nuts" or "advi".'
                )
            names = format_labels([term.sd.name for term in model.effects.random_terms])
            raise ModelError(
                f'"{method}" cannot integrate out the random effects with the SDs {names}. It takes random '
                "effects on ability, and on the difficulty of a Rasch, PCM or RSM model, with up to "
                f"{MAX_DENSE_LEVEL_COUNT:,} levels besides those of the largest factor of persons. Use "
                'method="nuts" or "advi", and compare fits by their LOO.'
            )

    def find_optimum(self, model: LatentVariableModel, objective_type: ObjectiveType) -> OptimizationResult:
        if objective_type == "ml":
            self.check_method(model, "ml")
        objective = update_site(self.fit_pilot(model, objective_type, _ITERATION_COUNT))
        return correct_curvature(optimize_with_refinement(objective, objective.find_approximate_mode()))

    def fit_pilot(
        self, model: LatentVariableModel, objective_type: ObjectiveType, iteration_count: int
    ) -> Objective:
        """Return a "map" or "sampling" objective that starts near its joint mode."""
        objective = fit_prior_sites(self.create_objective(model, objective_type, 0))
        for _ in range(iteration_count):
            objective, point = refine_quadrature(*optimize_with_positive_slopes(update_site(objective)))
            objective = objective.with_start_values(objective.graph.evaluate_outputs(point))
        return objective

    def get_sampler_options(self, model: LatentVariableModel) -> SamplerOptions:
        options = super().get_sampler_options(model)
        return replace(options, tune=max(options.tune, 200), target_accept=max(options.target_accept, 0.8))


def update_site(objective: Objective) -> Objective:
    """Return `objective` with the sites of the likelihood's quadratic expansion at its start."""
    model, effects = objective.model, objective.model.effects
    # Without correlations, each score is its own effect over the SD.
    correlations = {block.name for block in effects.correlations}
    values = {name: array for name, array in objective.start.values.items() if name not in correlations}
    for term in effects.random_terms:
        values[term.sd.name] = np.maximum(values.get(term.sd.name, np.array([term.sd.spec.start])), _MIN_SD)
    likelihood = Objective(model, "ml", objective.quadrature, StartingPoint(values), uses_boundary=False)
    point, is_free = likelihood.density.start, effects.random_effects.is_free
    values = likelihood.graph.evaluate_outputs(point)
    sd = np.concatenate([values[term.sd.name] for term in effects.random_terms])[
        effects.random_effects.term_indices
    ]
    # The scores are the last coordinates.
    scores = slice(len(point) - np.count_nonzero(is_free), None)
    information, gradient = np.zeros((2, len(is_free)))
    diagonal = estimate_hessian_diagonal(likelihood.density, point, likelihood.blocks, coordinates=scores)
    information[is_free] = np.maximum(diagonal, 0) / sd[is_free] ** 2
    gradient[is_free] = likelihood.density(point)[1][scores] / sd[is_free]
    coefficients, random_effects = np.split(effects.pack_values(values), [effects.coefficient_count])
    natural_parameter = gradient + information * (random_effects + effects.centre_design @ coefficients)
    site = GaussianSite(information, natural_parameter, compute_level_weights(model))
    return replace(objective, start=replace(objective.start, site=site, site_slopes=values.get("slope")))
