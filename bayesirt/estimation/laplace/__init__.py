"""Estimation with the random effects integrated out by Laplace's method."""

from bayesirt.estimation.laplace.estimator import Laplace
from bayesirt.estimation.laplace.formula_estimator import FormulaLaplace

__all__ = ["FormulaLaplace", "Laplace"]
