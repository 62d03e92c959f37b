"""The latent variable model that every public model assembles, and the computations that need no fit."""

from bayesirt.core.model import LatentVariableModel
from bayesirt.core.specification import SpecifiedModel

__all__ = ["LatentVariableModel", "SpecifiedModel"]
