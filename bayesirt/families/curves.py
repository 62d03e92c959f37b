"""Item response functions. `theta` has one row per item, and parameters are columns that broadcast to it."""

import numpy as np
import pytensor.tensor as pt

from bayesirt.parameters import Tensor

# An intercept at which a score has probability 0. Its negation gives probability 1.
UNREACHABLE_INTERCEPT = -1e4
# Keeps a logarithm and its first two derivatives finite where a probability has underflowed.
MIN_PROBABILITY = 1e-70


def compute_linear_logit(theta: Tensor, slope: Tensor, intercept: Tensor) -> Tensor:
    return slope * theta + intercept


def compute_cloglog(theta: Tensor, slope: Tensor, intercept: Tensor) -> list[Tensor]:
    log_p_incorrect = -pt.exp(pt.clip(compute_linear_logit(theta, slope, intercept), -150, 150))
    return [log_p_incorrect, pt.log1mexp(pt.maximum(log_p_incorrect, -150))]


def compute_loglog(theta: Tensor, slope: Tensor, intercept: Tensor) -> list[Tensor]:
    return compute_cloglog(theta, -slope, -intercept)[::-1]


def compute_stukel_exponent(x: Tensor, alpha1: Tensor, alpha2: Tensor) -> Tensor:
    """Return α·|x|, with alpha1 for x ≥ 0 and alpha2 otherwise. If positive, the link grows exponentially."""
    return pt.minimum(pt.switch(x >= 0, alpha1, -alpha2) * x, 30)


def apply_stukel_link(x: Tensor, alpha1: Tensor, alpha2: Tensor) -> Tensor:
    exponent, series_threshold = compute_stukel_exponent(x, alpha1, alpha2), 1e-5
    magnitude = pt.maximum(abs(exponent), series_threshold)
    scale_factor = pt.switch(exponent > 0, pt.expm1(magnitude), pt.log1p(magnitude)) / magnitude
    return x * pt.switch(abs(exponent) <= series_threshold, 1 + exponent / 2, scale_factor)


def compute_stukel_logit(
    theta: Tensor, slope: Tensor, intercept: Tensor, alpha1: Tensor, alpha2: Tensor
) -> Tensor:
    return apply_stukel_link(compute_linear_logit(theta, slope, intercept), alpha1, alpha2)


def compute_quadratic_logit(theta: Tensor, slope: Tensor, intercept: Tensor, quadratic: Tensor) -> Tensor:
    return compute_linear_logit(theta, slope, intercept) + quadratic * theta**2


def compute_quadratic_coefficient(slope: Tensor, bend: Tensor) -> Tensor:
    """Return the quadratic coefficient for `bend` in [0, 1], which keeps the curve monotone on [-3, 3]."""
    return slope * (2 * bend - 1) / 6


def compute_monotone_logit(theta: Tensor, slope: Tensor, intercept: Tensor, bend: Tensor) -> Tensor:
    return compute_quadratic_logit(theta, slope, intercept, compute_quadratic_coefficient(slope, bend))


def compute_heterogeneity_factor(theta: Tensor | float, heterogeneity: Tensor) -> Tensor:
    return pt.sqrt(1 + pt.exp(pt.minimum(-heterogeneity * theta, 60)))


def compute_heterogeneous_logit(
    theta: Tensor, slope: Tensor, intercept: Tensor, heterogeneity: Tensor
) -> Tensor:
    return compute_linear_logit(theta, slope, intercept) * compute_heterogeneity_factor(theta, heterogeneity)


def compute_floored_log(probability: Tensor | float) -> Tensor:
    return pt.log(pt.maximum(probability, MIN_PROBABILITY))


def _apply_asymptotes(logit: Tensor, guessing: Tensor, slipping: Tensor | float = 0.0) -> list[Tensor]:
    span = 1 - guessing - slipping
    return [
        compute_floored_log(slipping + span * pt.sigmoid(-logit)),
        compute_floored_log(guessing + span * pt.sigmoid(logit)),
    ]


def compute_3pl(theta: Tensor, slope: Tensor, intercept: Tensor, guessing: Tensor) -> list[Tensor]:
    return _apply_asymptotes(compute_linear_logit(theta, slope, intercept), guessing)


def compute_4pl(
    theta: Tensor, slope: Tensor, intercept: Tensor, guessing: Tensor, slipping: Tensor
) -> list[Tensor]:
    return _apply_asymptotes(compute_linear_logit(theta, slope, intercept), guessing, slipping)


def compute_4plq(
    theta: Tensor, slope: Tensor, intercept: Tensor, guessing: Tensor, quadratic: Tensor
) -> list[Tensor]:
    return _apply_asymptotes(compute_quadratic_logit(theta, slope, intercept, quadratic), guessing)


def compute_monotone_4plq(
    theta: Tensor, slope: Tensor, intercept: Tensor, guessing: Tensor, bend: Tensor
) -> list[Tensor]:
    return _apply_asymptotes(compute_monotone_logit(theta, slope, intercept, bend), guessing)


def compute_step_intercepts(intercept: Tensor, gap: Tensor, present: Tensor) -> Tensor:
    """Return the step intercepts (steps × items), from their mean and the gaps between adjacent steps.

    `present` is 1 for the steps that an item has. The other steps get intercepts with probability 0.
    """
    cumulative_gap = pt.concatenate([pt.zeros_like(intercept)[None], gap.cumsum(axis=0)])
    centre = (cumulative_gap * present).sum(axis=0) / present.sum(axis=0)
    return present * (intercept + centre - cumulative_gap) + UNREACHABLE_INTERCEPT * (1 - present).cumsum(
        axis=0
    )


def compute_partial_credit(theta: Tensor, slope: Tensor, intercepts: Tensor) -> Tensor:
    steps = compute_linear_logit(theta, slope, intercepts)
    return pt.special.log_softmax(pt.concatenate([pt.zeros_like(steps[:1]), steps.cumsum(axis=0)]), axis=0)


def compute_partial_credit_slope(max_score: np.ndarray) -> np.ndarray:
    """Return a typical slope. It acts at every step, so it is small for an item with many categories."""
    return np.minimum(1, 10 / max_score)


def compute_sequential_response(theta: Tensor, slope: Tensor, intercepts: Tensor) -> Tensor:
    logits = compute_linear_logit(theta, slope, intercepts)
    zero = pt.zeros_like(logits[:1])
    log_p_reach = pt.concatenate([zero, -pt.softplus(-logits).cumsum(axis=0)])
    return log_p_reach + pt.concatenate([-pt.softplus(logits), zero])


def compute_nominal_response(theta: Tensor, category_slope: Tensor, category_intercept: Tensor) -> Tensor:
    logits = compute_linear_logit(theta, category_slope, category_intercept)
    return pt.special.log_softmax(pt.concatenate([pt.zeros_like(logits[:1]), logits]), axis=0)


def compute_graded_response(theta: Tensor, slope: Tensor, intercepts: Tensor) -> Tensor:
    # Ψ(x) − Ψ(y) = Ψ(x)·Ψ(−y)·(1 − exp(y − x)), which avoids cancellation in the tails.
    boundary_intercepts = pt.concatenate(
        [
            pt.full_like(intercepts[:1], -UNREACHABLE_INTERCEPT),
            intercepts,
            intercepts[-1:] + UNREACHABLE_INTERCEPT,
        ]
    )
    logits = compute_linear_logit(theta, slope, boundary_intercepts)
    # log Ψ(x) = x − softplus(x), so one softplus serves both factors.
    softplus = pt.softplus(logits)
    return (
        (logits - softplus)[:-1]
        - softplus[1:]
        + pt.log1mexp(boundary_intercepts[1:] - boundary_intercepts[:-1])
    )
