"""Reparameterisations that make the posteriors of families with extra parameters approximately normal.

Their natural parameters have nonlinear dependence, which no linear map removes. These coordinates are
well-identified quantities, such as the proportion correct. Priors stay on the natural parameters.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from scipy.special import expit, logit

from bayesirt.families import curves
from bayesirt.parameters import Tensor, Tensors
from bayesirt.parameters.specs import PARAMETER_SPECS

type Arrays = dict[str, np.ndarray]

_SLOPE_PRIOR = dict(PARAMETER_SPECS["slope"].prior.settings)
# A free asymptote about doubles the standard error that a slope has in the 2PL.
_SLOPE_VARIANCE_INFLATION = 4
# Soft lower limits for `condition_coordinates`, of the order of a proportion's standard error.
_MIN_DISTANCE, _MIN_SLOPE_FACTOR = 0.03, 0.1
_LOGIT_STEP = 0.1


@dataclass(frozen=True)
class Coordinates:
    """One unbounded coordinate for each parameter, under that parameter's name.

    `to_natural` maps coordinates, the parameters' 0/1 masks of free items, and constants to the parameters
    and each item's log Jacobian. `initialize` maps 2PL slopes, intercepts and the slopes' errors to
    coordinates and those constants.
    """

    to_natural: Callable[[Tensors, Tensors, Tensors], tuple[dict[str, Tensor], Tensor]]
    initialize: Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[Arrays, Arrays]]
    nullable_parameters: tuple[str, ...] = ()


def compute_attenuation[T: (np.ndarray, pt.TensorVariable)](slope: T) -> T:
    """Return the approximate ratio of a 2PL intercept to the logit of the proportion correct."""
    return (1 + 0.346 * slope**2) ** 0.5


def _compute_log_sigmoid(x: Tensor) -> Tensor:
    return -pt.softplus(-x)


def _transform_asymptotes(
    x: Tensors, free_masks: Tensors, constants: Tensors
) -> tuple[dict[str, Tensor], Tensor]:
    """Map the logits of p, u, v to guessing = p·u and slipping = (1 − p)·v, with p ≈ proportion correct."""
    natural, slope = {}, x["slope"]
    centre, span, log_complement_sum, log_jacobian = x["intercept"], 1.0, 0.0, 0.0
    for name, sign in (("guessing", 1), ("slipping", -1)):
        if name in x:
            log_value = _compute_log_sigmoid(sign * x["intercept"]) + _compute_log_sigmoid(x[name])
            log_complement = free_masks[name] * _compute_log_sigmoid(-x[name])
            natural[name] = free_masks[name] * pt.exp(log_value)
            centre, span, log_complement_sum = (
                centre + sign * log_complement,
                span - natural[name],
                log_complement_sum + log_complement,
            )
            log_jacobian += free_masks[name] * log_value
    log_span = curves.compute_floored_log(span)
    # The data identify slope·slope_factor, the slope of the whole curve. Where `slope_factor` is near zero,
    # the prior determines the slope. Standardising by the normal that combines likelihood and prior avoids a
    # funnel in both limits.
    slope_factor, variance_ratio, pilot_slope = (
        pt.exp(log_complement_sum - log_span),
        constants["variance_ratio"],
        constants["slope"],
    )
    precision = slope_factor**2 + variance_ratio
    prior_mean = constants.get("prior_mean", _SLOPE_PRIOR["mu"])
    slope = (slope_factor * pilot_slope + variance_ratio * prior_mean) / precision + (
        slope - pilot_slope
    ) / pt.sqrt(precision)
    log_jacobian -= pt.log(precision) / 2
    natural |= {"slope": slope, "intercept": compute_attenuation(slope) * centre}
    if "bend" in x:
        natural["bend"] = pt.sigmoid(x["bend"])
        natural["intercept"] -= curves.compute_quadratic_coefficient(slope, natural["bend"])
        log_jacobian += _compute_log_sigmoid(x["bend"]) + _compute_log_sigmoid(-x["bend"])
    return natural, log_jacobian + log_span + pt.log(compute_attenuation(slope))


def apply_slope_prior(constants: Tensors, mean: Tensor, sd: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Return the constants of `ASYMPTOTES` under a nested slope prior, and a term for MAP.

    That term approximately integrates each slope out of the mode of the hyperparameters.
    """
    variance_ratio = constants["variance_ratio"] * (_SLOPE_PRIOR["sigma"] / sd) ** 2
    log_scale = -pt.log1p(_SLOPE_VARIANCE_INFLATION * variance_ratio) / 2
    return {**constants, "prior_mean": mean, "variance_ratio": variance_ratio}, log_scale


def _initialize_asymptotes(
    slope: np.ndarray, intercept: np.ndarray, slope_error: np.ndarray
) -> tuple[Arrays, Arrays]:
    centre = intercept / compute_attenuation(slope)
    x = {
        "slope": slope,
        "intercept": centre,
        "guessing": logit(np.minimum(0.1 / expit(centre), 0.4)),
        "slipping": logit(np.minimum(0.04 / expit(-centre), 0.3)),
        "bend": np.zeros_like(slope),
    }
    return x, {"slope": slope, "variance_ratio": (slope_error / _SLOPE_PRIOR["sigma"]) ** 2}


def _interpolate_line(theta: tuple[Tensor, Tensor], eta: list[Tensor]) -> dict[str, Tensor]:
    slope = (eta[1] - eta[0]) / (theta[1] - theta[0])
    return {"slope": slope, "intercept": eta[0] - slope * theta[0]}


def _transform_heterogeneity(
    x: Tensors, _free_masks: Tensors, constants: Tensors
) -> tuple[dict[str, Tensor], Tensor]:
    """The slope and intercept coordinates define the line through the logits at two informative abilities."""
    theta = constants["low"], constants["high"]
    factors = [curves.compute_heterogeneity_factor(t, x["heterogeneity"]) for t in theta]
    eta = [
        curves.compute_linear_logit(t, x["slope"], x["intercept"]) / factor
        for t, factor in zip(theta, factors, strict=True)
    ]
    return {**x, **_interpolate_line(theta, eta)}, -pt.log(factors[0] * factors[1])


def _initialize_heterogeneity(
    slope: np.ndarray, intercept: np.ndarray, *_: np.ndarray
) -> tuple[Arrays, Arrays]:
    return {
        "slope": slope,
        "intercept": intercept,
        "heterogeneity": np.zeros_like(slope),
    }, _find_informative_abilities(slope, intercept)


def _transform_stukel(
    x: Tensors, _free_masks: Tensors, constants: Tensors
) -> tuple[dict[str, Tensor], Tensor]:
    """As `_transform_heterogeneity`. Negating alpha1 and alpha2 inverts the link."""
    theta, inverse_alphas = (constants["low"], constants["high"]), (-x["alpha1"], -x["alpha2"])
    logits = [curves.compute_linear_logit(t, x["slope"], x["intercept"]) for t in theta]
    exponents = [curves.compute_stukel_exponent(value, *inverse_alphas) for value in logits]
    low_log_jacobian, high_log_jacobian = (
        pt.switch(t > 0, t, -pt.log1p(pt.maximum(-t, 0))) for t in exponents
    )
    return {
        **x,
        **_interpolate_line(theta, [curves.apply_stukel_link(value, *inverse_alphas) for value in logits]),
    }, low_log_jacobian + high_log_jacobian


def _initialize_stukel(slope: np.ndarray, intercept: np.ndarray, *_: np.ndarray) -> tuple[Arrays, Arrays]:
    zero = np.zeros_like(slope)
    return {
        "slope": slope,
        "intercept": intercept,
        "alpha1": zero,
        "alpha2": zero,
    }, _find_informative_abilities(slope, intercept)


def _find_informative_abilities(slope: np.ndarray, intercept: np.ndarray) -> Arrays:
    """Return two abilities per item: the mean ± SD of the ability density weighted by item information."""
    theta = np.linspace(-5, 5, 81)
    eta = np.outer(slope, theta) + intercept[:, None]
    weight = np.exp(-0.5 * theta**2) * expit(eta) * expit(-eta)
    weight /= weight.sum(axis=1, keepdims=True)
    mean = weight @ theta
    sd = np.sqrt(weight @ theta**2 - mean**2)
    return {"low": mean - sd, "high": mean + sd}


def condition_coordinates(
    coordinates: Coordinates, mode: Arrays, constants: Tensors, natural: Tensors, slope_prior: Tensors | None
) -> tuple[Tensor, Tensor]:
    """Return the centre and scale of the slope given the `natural` others, or of the intercept given all.

    These linearise `coordinates` at their `mode`, for a model in which each parameter has its own transform.
    `slope_prior` has the arguments of a nested prior.
    """
    if coordinates is not ASYMPTOTES:
        return _condition_line(coordinates, mode, constants, natural)
    # The distances from the proportion correct to the asymptotes, which stay positive if those cross it.
    proportion = expit(mode["intercept"])
    distances = proportion - natural["guessing"], 1 - proportion - natural.get("slipping", 0.0)
    lower, upper = ((x + pt.sqrt(x**2 + _MIN_DISTANCE**2)) / 2 for x in map(pt.as_tensor, distances))
    slope_factor = lower * upper / (lower + upper) / (proportion * (1 - proportion))
    if "slope" in natural:
        attenuation = compute_attenuation(natural["slope"])
        centre = attenuation * pt.log(lower / upper)
        if "bend" in natural:
            centre -= curves.compute_quadratic_coefficient(natural["slope"], natural["bend"])
        return centre, attenuation / pt.sqrt(slope_factor**2 + _MIN_SLOPE_FACTOR**2)
    if slope_prior is not None:
        constants = apply_slope_prior(constants, slope_prior.get("mu", 0.0), slope_prior.get("sigma", 1.0))[0]
    variance_ratio, prior_mean = constants["variance_ratio"], constants.get("prior_mean", _SLOPE_PRIOR["mu"])
    precision = slope_factor**2 + variance_ratio
    return (slope_factor * mode["slope"] + variance_ratio * prior_mean) / precision, precision**-0.5


def _condition_line(
    coordinates: Coordinates, mode: Arrays, constants: Tensors, natural: Tensors
) -> tuple[Tensor, Tensor]:
    """As `condition_coordinates`, if the logits at two abilities are independent and equally precise."""
    line, shifted = (
        coordinates.to_natural({**natural, **mode, "intercept": mode["intercept"] + step}, {}, constants)[0]
        for step in (0.0, _LOGIT_STEP)
    )
    slope_change, intercept_change = (shifted[name] - line[name] for name in ("slope", "intercept"))
    low, high = constants["low"], constants["high"]
    low_variance, high_variance = (
        ((slope_change * x + intercept_change) / _LOGIT_STEP) ** 2 for x in (low, high)
    )
    mean_variance = (low_variance + high_variance) / 2
    if "slope" not in natural:
        return line["slope"], pt.sqrt(mean_variance)
    pivot = (low * high_variance + high * low_variance) / (2 * mean_variance)
    centre = line["intercept"] - pivot * (natural["slope"] - line["slope"])
    return centre, pt.sqrt(low_variance * high_variance / mean_variance)


ASYMPTOTES = Coordinates(
    _transform_asymptotes, _initialize_asymptotes, nullable_parameters=("guessing", "slipping")
)
HETEROGENEOUS = Coordinates(_transform_heterogeneity, _initialize_heterogeneity)
STUKEL = Coordinates(_transform_stukel, _initialize_stukel)
