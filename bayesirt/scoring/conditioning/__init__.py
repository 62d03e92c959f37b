"""The conditioning model: the distribution of ability, or of classes, given person columns and clusters."""

from bayesirt.scoring.conditioning.abilities import AbilitySampler, Draw, Likelihood
from bayesirt.scoring.conditioning.classes import ClassSampler, draw_classes
from bayesirt.scoring.conditioning.covariates import is_continuous
from bayesirt.scoring.conditioning.pools import Conditioning, Pool

__all__ = [
    "AbilitySampler",
    "ClassSampler",
    "Conditioning",
    "Draw",
    "Likelihood",
    "Pool",
    "draw_classes",
    "is_continuous",
]
