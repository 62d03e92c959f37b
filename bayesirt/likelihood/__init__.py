"""The marginal likelihood by quadrature over ability. Operates on arrays only."""

from bayesirt.likelihood.normals import NormalLikelihood, SplineLikelihood
from bayesirt.likelihood.op import GridLikelihood
from bayesirt.likelihood.plan import Plan

__all__ = ["GridLikelihood", "NormalLikelihood", "Plan", "SplineLikelihood"]
