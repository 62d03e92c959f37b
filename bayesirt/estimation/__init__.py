"""Estimation of a model by ML, MAP, ADVI or NUTS."""

from bayesirt.estimation.estimators import find_optimum, find_posterior_mode
from bayesirt.estimation.objective import Estimator, Objective, ObjectiveType, OptimizationResult

__all__ = [
    "Estimator",
    "Objective",
    "ObjectiveType",
    "OptimizationResult",
    "find_optimum",
    "find_posterior_mode",
]
