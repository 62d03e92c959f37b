"""Distributions of ability, and the persons' responses and covariates in a model's format."""

from bayesirt.latent.base import ContinuousDistribution, LatentDistribution, LatentDraw, NormalWeights
from bayesirt.latent.catalogue import get_distribution_class
from bayesirt.latent.location_scale import LocationScale
from bayesirt.latent.log_spline import LogSpline
from bayesirt.latent.model_data import ModelData
from bayesirt.latent.normal import Normal
from bayesirt.latent.person_design import ALL_PERSONS, CovariatePatterns, PersonDesign
from bayesirt.latent.predicted import PredictedDistribution

__all__ = [
    "ALL_PERSONS",
    "ContinuousDistribution",
    "CovariatePatterns",
    "LatentDistribution",
    "LatentDraw",
    "LocationScale",
    "LogSpline",
    "ModelData",
    "Normal",
    "NormalWeights",
    "PersonDesign",
    "PredictedDistribution",
    "get_distribution_class",
]
