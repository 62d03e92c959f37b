"""Models with latent classes."""

from bayesirt.models.mixtures.constrained import MixtureRasch
from bayesirt.models.mixtures.unconstrained import LatentClass, UnconstrainedMixtureRasch

__all__ = ["LatentClass", "MixtureRasch", "UnconstrainedMixtureRasch"]
