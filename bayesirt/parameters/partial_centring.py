"""Coordinates for random effects and their SDs, in which the posterior has no funnel.

If the likelihood of an effect is a `GaussianSite` with information h and natural parameter b, then given the
SD σ its posterior is approximately Normal(s²·b, s), with s² = σ²/(1 + σ²·h). The free variable is the
standard score under that normal. An effect is thus non-centred while σ is small against its standard error,
and centred once σ is large. The model is the same for any site; h = b = 0 gives the non-centred form.
"""

from typing import Any

import numpy as np


def compute_conditional_moments(
    sd: Any, information: Any, natural_parameter: Any, indirect_site: Any = (0, 0)
) -> tuple[Any, Any]:
    """Return the approximate mean and SD of effect/σ given σ = `sd`. Accepts arrays or tensors.

    `indirect_site` is the information and natural parameter that effect/σ gets from correlated effects.
    """
    precision = 1 + sd**2 * information + indirect_site[0]
    return (sd * natural_parameter + indirect_site[1]) / precision, precision**-0.5


def compute_site_of_mean(
    sd: Any, innovation_sd: Any, information: Any, natural_parameter: Any
) -> tuple[Any, Any]:
    """Return the site of an effect's prior mean over `sd`, with its innovation integrated out."""
    shrinkage = sd / (1 + innovation_sd**2 * information)
    return shrinkage * sd * information, shrinkage * natural_parameter


def compute_min_detectable_sd(information: np.ndarray) -> float:
    """Return the SD at which the log-likelihood of effects without variance is about 1 below its maximum."""
    return float((4 / max(information @ information, 0.25)) ** 0.25)


def choose_softplus_coordinates(sd: np.ndarray, information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and offset of σ = scale·softplus(offset + x), such that x = 0 is near `sd`.

    x is log σ if σ is clearly positive. Otherwise x is linear in σ above `scale`, because the posterior of
    log σ would fall so steeply on the right that NUTS diverges.
    """
    min_sd = compute_min_detectable_sd(information)
    sd = np.maximum(sd, min_sd / 2)
    scale = np.minimum(0.4 * min_sd * (1 + (sd / min_sd) ** 4), 10 * sd)
    return scale, np.log(np.expm1(sd / scale))
