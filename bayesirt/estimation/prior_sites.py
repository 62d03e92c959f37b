"""The sites that partially centre the parameters of nested normal and lognormal priors.

As for random effects, the joint mode in those coordinates is near the marginal mode of the hyperparameters.
In natural coordinates it would lie at a spread of zero.
"""

from dataclasses import replace

import numpy as np

from bayesirt.errors import ModelError
from bayesirt.estimation.objective import Objective
from bayesirt.inference.mode import estimate_hessian_diagonal
from bayesirt.parameters import Independent, StartingPoint, Values

_ITERATION_COUNT = 2
_MIN_SPREAD_RATIO = 1e-4


def fit_prior_sites(objective: Objective) -> Objective:
    """Return `objective` with the sites of the likelihood's quadratic expansion near its mode."""
    nested = [p for p in objective.model.parameters if p.prior.is_nested and p.free_count]
    for _ in range(_ITERATION_COUNT if nested and objective.objective_type != "ml" else 0):
        pilot = replace(objective, objective_type="map")
        start = StartingPoint(pilot.graph.evaluate_outputs(pilot.find_approximate_mode()))
        for parameter in nested:
            _check_spread(parameter, start.values)
        likelihood = Objective(objective.model, "ml", objective.quadrature, start, uses_boundary=False)
        point, slices = likelihood.density.start, likelihood.graph.slices
        information = estimate_hessian_diagonal(likelihood.density, point, likelihood.blocks)
        expansion = np.array([point, likelihood.density(point)[1], np.maximum(information, 0)])
        sites = {p.variable_name: p.build_site(*expansion[:, slices[p.variable_name]]) for p in nested}
        objective = replace(objective, start=replace(objective.start, prior_sites=sites))
    return objective


def _check_spread(parameter: Independent, values: Values) -> None:
    """Raise if a hyperparameter has run to a bound, as it can where `parameter` is not partially centred."""
    for name, prior in parameter.hyperpriors.items():
        lower = prior.support[0]
        if np.isfinite(lower) and values[name][0] - lower < _MIN_SPREAD_RATIO * (prior.typical_value - lower):
            raise ModelError(
                f"The posterior mode has {name} = {lower:g}, as {parameter.name} hardly varies. "
                f'Give that argument a number, or use the formula "{parameter.name} ~ 1 + (1 | item)".'
            )
