"""The linearised change of an optimum under resampling of the calibration sample."""

from collections.abc import Iterator

import numpy as np

from bayesirt.estimation.objective import Objective
from bayesirt.estimation.prior_sites import fit_prior_sites
from bayesirt.estimation.replicate_scores import ReplicateScores
from bayesirt.parameters import StartingPoint, Values
from bayesirt.results import Fit

#: The fraction of each weight perturbation that is applied. The resulting differences are divided by it.
FINITE_DIFFERENCE_STEP = 1e-4


def generate_perturbed_optima(fit: Fit, count: int, seed: int) -> Iterator[Values]:
    """Yield the optimum, then `count` optima under random weight perturbations.

    Each perturbation is scaled by `FINITE_DIFFERENCE_STEP`. The fit's draws are unsuitable: with asymptotes
    the likelihood has curved ridges, which a normal approximation does not follow, and draws truncated at a
    bound are not even tangent to them. Fits of the same persons also get the same perturbations, so their
    changes are correlated as they would be in a new sample.
    """
    objective = Objective(
        fit.model, "ml" if fit.method == "ml" else "map", fit.quadrature, StartingPoint(fit.point)
    )
    objective = fit_prior_sites(objective)
    optimum = objective.find_mode(
        objective.density.start if fit.method == "ml" else objective.find_approximate_mode()
    )
    scores, normal = ReplicateScores(objective, optimum.mode.point), optimum.mode.normal
    rng = np.random.default_rng(seed)
    yield optimum.values
    for _ in range(count):
        gradient_change = scores.compute_gradient_change(scores.design.draw_weight_perturbation(rng))
        step = FINITE_DIFFERENCE_STEP * normal.multiply_covariance(gradient_change)
        yield objective.evaluate_outputs(normal.centre + step)
