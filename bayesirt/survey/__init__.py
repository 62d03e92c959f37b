"""Sampling designs, replicate weights, weighted statistics and Rubin's rules. Independent of IRT models."""

from bayesirt.survey.declaration import Survey
from bayesirt.survey.design import Design
from bayesirt.survey.estimation import estimate
from bayesirt.survey.pooling import Pooled, rubin
from bayesirt.survey.statistics import (
    Replicated,
    weighted_mean,
    weighted_percentile,
    weighted_sd,
    weighted_shares,
)

__all__ = [
    "Design",
    "Pooled",
    "Replicated",
    "Survey",
    "estimate",
    "rubin",
    "weighted_mean",
    "weighted_percentile",
    "weighted_sd",
    "weighted_shares",
]
