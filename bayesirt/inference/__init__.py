"""Mode finding, Hessians, NUTS and ADVI for any PyMC model, independent of the IRT data structures."""

from bayesirt.inference.approximation import check_approximation, fit_advi
from bayesirt.inference.density import Density, ModelGraph
from bayesirt.inference.mode import Mode, find_approximate_mode, find_low_rank_mode, find_mode
from bayesirt.inference.normal import BaseNormal, Normal
from bayesirt.inference.nuts import SamplerOptions, sample_nuts

__all__ = [
    "BaseNormal",
    "Density",
    "Mode",
    "ModelGraph",
    "Normal",
    "SamplerOptions",
    "check_approximation",
    "find_approximate_mode",
    "find_low_rank_mode",
    "find_mode",
    "fit_advi",
    "sample_nuts",
]
