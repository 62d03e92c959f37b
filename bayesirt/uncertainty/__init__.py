"""The sensitivity of results to the choice of model."""

from bayesirt.uncertainty.clustering import model_distances
from bayesirt.uncertainty.curves import Curves, optimal_weights, project_curves
from bayesirt.uncertainty.misspecification import group_bias, misspecification_bias
from bayesirt.uncertainty.pipeline import scaling_study
from bayesirt.uncertainty.study import ScalingStudy

__all__ = [
    "Curves",
    "ScalingStudy",
    "group_bias",
    "misspecification_bias",
    "model_distances",
    "optimal_weights",
    "project_curves",
    "scaling_study",
]
