"""Default priors, initial values and bounds, by parameter name."""

import math
from dataclasses import dataclass
from typing import Literal

from bayesirt.parameters.prior import Prior

type Link = Literal["identity", "log", "logit"]


@dataclass(frozen=True)
class ParameterSpec:
    """A parameter's default prior, initial value, support, and optimiser bounds under ML.

    `reflection_point` is the value about which the parameter is reflected when the ability scale is reversed.
    """

    prior: Prior
    start: float
    support: tuple[float, float] = (-math.inf, math.inf)
    optimizer_bounds: tuple[float, float] = (-math.inf, math.inf)
    reflection_point: float | None = None
    #: The link function, on whose scale effects are additive.
    link: Link = "identity"

    @property
    def link_origin(self) -> float:
        """The value that `link` maps to 0."""
        return {"identity": 0.0, "log": 1.0, "logit": 0.5}[self.link]


def build_sd_spec(scale: float) -> ParameterSpec:
    """Return the spec of the SD of ability, whose prior has the median `scale`."""
    prior = Prior("LogNormal", mu=round(math.log(scale), 2) or 0, sigma=0.5)
    return ParameterSpec(prior, 1.0, (0, math.inf), (0.05 * scale, 20), link="log")


_SHAPE_PARAMETER = ParameterSpec(Prior("Normal", mu=0, sigma=0.5), 0.0, optimizer_bounds=(-10, 10))

PARAMETER_SPECS = {
    "slope": ParameterSpec(
        Prior("Normal", mu=1, sigma=1.5), 1.0, optimizer_bounds=(-20, 20), reflection_point=0.0, link="log"
    ),
    "intercept": ParameterSpec(Prior("Normal", mu=0, sigma=3), 0.0, optimizer_bounds=(-50, 50)),
    "gap": ParameterSpec(Prior("Normal", mu=0, sigma=3), 1.0, optimizer_bounds=(-50, 50)),
    "guessing": ParameterSpec(Prior("Beta", alpha=2, beta=10), 0.05, (0, 1), (0, 0.9), link="logit"),
    "slipping": ParameterSpec(Prior("Beta", alpha=2, beta=20), 0.02, (0, 1), (0, 0.9), link="logit"),
    "heterogeneity": ParameterSpec(
        Prior("Normal", mu=0, sigma=1), 0.0, optimizer_bounds=(-10, 10), reflection_point=0.0
    ),
    "alpha1": _SHAPE_PARAMETER,
    "alpha2": _SHAPE_PARAMETER,
    "quadratic": _SHAPE_PARAMETER,
    "bend": ParameterSpec(
        Prior("Beta", alpha=2, beta=2), 0.5, (0, 1), (0, 1), reflection_point=0.5, link="logit"
    ),
    "mean": ParameterSpec(
        Prior("Normal", mu=0, sigma=2), 0.0, optimizer_bounds=(-20, 20), reflection_point=0.0
    ),
    "coefficient": ParameterSpec(
        Prior("Normal", mu=0, sigma=1), 0.0, optimizer_bounds=(-20, 20), reflection_point=0.0
    ),
    "sd": build_sd_spec(1.0),
}
COMMON_SLOPE = ParameterSpec(Prior("LogNormal", mu=0, sigma=1), 1.0, (0, math.inf), (0, 20), 0.0, "log")
ORDERED_GAP = ParameterSpec(Prior("Gamma", alpha=2, beta=1), 1.0, (0, math.inf), (1e-6, 50), link="log")
