"""Parameter models: priors, fixed values, and fixed and random effects."""

from bayesirt.parameters.effects import Effects
from bayesirt.parameters.graph import (
    GaussianSite,
    GraphContext,
    GraphDeclaration,
    StartingPoint,
    Tensor,
    Tensors,
    Values,
)
from bayesirt.parameters.hyperpriors import Hyperpriors
from bayesirt.parameters.independent import Independent, ParameterModel
from bayesirt.parameters.linear_predictor import LinearPredictor
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.specs import PARAMETER_SPECS, ParameterSpec
from bayesirt.parameters.terms import FixedEffect, RandomEffect
from bayesirt.parameters.variables import ReportedVariable

__all__ = [
    "PARAMETER_SPECS",
    "Effects",
    "FixedEffect",
    "GaussianSite",
    "GraphContext",
    "GraphDeclaration",
    "Hyperpriors",
    "Independent",
    "LinearPredictor",
    "ParameterModel",
    "ParameterSpec",
    "Prior",
    "RandomEffect",
    "ReportedVariable",
    "StartingPoint",
    "Tensor",
    "Tensors",
    "Values",
]
