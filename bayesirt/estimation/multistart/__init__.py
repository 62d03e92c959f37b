"""Estimators of mixtures, whose likelihoods have local optima."""

from bayesirt.estimation.multistart.general import MultiStart
from bayesirt.estimation.multistart.rasch import RaschMultiStart

__all__ = ["MultiStart", "RaschMultiStart"]
