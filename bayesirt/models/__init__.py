"""The public model classes, which validate their arguments and assemble a `LatentVariableModel`."""

from bayesirt.models.base import Model
from bayesirt.models.crossed import Crossed
from bayesirt.models.custom import CustomModel
from bayesirt.models.irt import IRT
from bayesirt.models.item_responses import ItemResponses
from bayesirt.models.loading import load
from bayesirt.models.longitudinal import Longitudinal
from bayesirt.models.marginal import marginal_likelihood
from bayesirt.models.mixtures import LatentClass, MixtureRasch, UnconstrainedMixtureRasch
from bayesirt.models.multidimensional import Multidimensional

__all__ = [
    "IRT",
    "Crossed",
    "CustomModel",
    "ItemResponses",
    "LatentClass",
    "Longitudinal",
    "MixtureRasch",
    "Model",
    "Multidimensional",
    "UnconstrainedMixtureRasch",
    "load",
    "marginal_likelihood",
]
