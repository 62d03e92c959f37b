"""Laplace's approximation to the integral over the random effects, for any conditional likelihood.

Vectors run over the levels of all random terms. A level's value is its centre plus its effect. The unknowns
are z = effect/SD, so an SD may be zero. A level's sampling weight divides its variance, and multiplies
the log of its pivot in the determinant, which raises its whole integral to that power.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol, cast

import numpy as np
import scipy
from scipy import sparse

from bayesirt.estimation.laplace.bordered_hessian import BorderedPrecision
from bayesirt.parameters import Effects, GaussianSite, Independent, RandomEffect
from bayesirt.parameters.partial_centring import compute_conditional_moments

#: All values of each parameter other than the random effects. Coefficients are standardised.
type ParameterVectors = Mapping[Independent, np.ndarray]
#: The matrix Λ from z to the effects, or its diagonal.
type Factor = np.ndarray | sparse.csr_array

# Limits of the Newton decrement. The log determinant is differenced twice, which needs a precise mode.
_EXACT_TOLERANCE, _APPROXIMATE_TOLERANCE, _ROUNDING_THRESHOLD = 1e-14, 1e-1, 1e-6
_MAX_ITERATIONS = 60


class Precision(Protocol):
    """The factorised precision matrix of z."""

    @property
    def log_pivots(self) -> np.ndarray:
        """By level, its term of the log determinant."""

    def solve(self, vector: np.ndarray) -> np.ndarray: ...

    def transform_standard(self, noise: np.ndarray) -> np.ndarray:
        """Return rows with this precision, from rows of independent standard normal values."""


class NegativeHessian(Protocol):
    """The negative Hessian H of the conditional log-likelihood in the levels' values."""

    def get_diagonal(self) -> np.ndarray: ...

    def factorize_precision(self, factor: Factor, /) -> Precision:
        """Return I + Λᵀ·H·Λ."""


class LikelihoodPoint(NamedTuple):
    """The conditional log-likelihood and its derivatives at one point."""

    loglik: float
    level_gradient: np.ndarray
    #: With the levels' values constant.
    compute_coefficient_gradient: Callable[[], np.ndarray]
    compute_hessian: Callable[[], NegativeHessian]


class ConditionalLikelihood(Protocol):
    """The likelihood of the responses given the random effects, with the persons integrated out."""

    @property
    def level_variables(self) -> Mapping[str, RandomEffect]:
        """For each reported variable that has the conditional variance of a term's effects, that term."""

    def bind_parameters(
        self, parameters: ParameterVectors, coefficients: np.ndarray
    ) -> Callable[[np.ndarray], LikelihoodPoint]:
        """Return the likelihood as a function of the levels' values."""


class WarmStart(NamedTuple):
    """The quadratic approximation to the likelihood at an earlier conditional mode."""

    site: GaussianSite
    hessian: NegativeHessian | None = None


class ConditionalMode(NamedTuple):
    """By level, the mode is at centre + sd·z. `sd` is 0 for a fixed value."""

    sd: np.ndarray
    centre: np.ndarray
    z: np.ndarray


class Integral(NamedTuple):
    """The marginal log-likelihood at some parameters, and the normal approximation to the effects there."""

    loglik: float
    #: Without the derivative of the log determinant.
    coefficient_gradient: np.ndarray
    mode: ConditionalMode
    precision: BorderedPrecision
    warm_start: WarmStart


class JointDensity(NamedTuple):
    """The log density of the responses and `z`, and its gradient in `z`."""

    z: np.ndarray
    value: float
    gradient: np.ndarray
    likelihood: LikelihoodPoint


@dataclass(frozen=True, eq=False)
class MarginalLikelihood:
    """`likelihood`, integrated over the random terms of `effects`."""

    effects: Effects
    likelihood: ConditionalLikelihood
    level_weights: np.ndarray

    @cached_property
    def level_slices(self) -> dict[RandomEffect, slice]:
        """Each random term's part of a vector by level."""
        terms = self.effects.random_terms
        limits = pairwise(accumulate((len(term.levels) for term in terms), initial=0))
        return {term: slice(*limit) for term, limit in zip(terms, limits, strict=True)}

    def integrate_effects(
        self, parameters: ParameterVectors, warm_start: WarmStart, is_exact: bool = True
    ) -> Integral:
        """Find the conditional mode by Newton's method. Unless `is_exact`, the Hessian is not updated."""
        effects, fixed_values, is_free = self.effects, self._fixed_values, np.isnan(self._fixed_values)
        weights = self.level_weights
        coefficients = np.concatenate(
            [np.empty(0), *(parameters[t.coefficients] for t in effects.fixed_terms)]
        )
        sd = np.concatenate([parameters[term.sd].repeat(len(term.levels)) for term in effects.random_terms])
        centre, free_sd = self._centre_matrix @ coefficients, sd * is_free / np.sqrt(weights)
        offset = np.where(is_free, centre, fixed_values)
        evaluate_likelihood = self.likelihood.bind_parameters(parameters, coefficients)

        information, natural_parameter, _ = warm_start.site
        start = compute_conditional_moments(free_sd, information, natural_parameter - information * centre)[0]
        density, decrement, hessian, precision = find_conditional_mode(
            lambda effects: evaluate_likelihood(offset + effects),
            free_sd,
            start,
            warm_start.hessian,
            is_exact,
        )

        loglik = density.value + (decrement - weights @ precision.log_pivots) / 2
        level_gradient = density.likelihood.level_gradient
        centre_gradient, is_observed = level_gradient * is_free, ~is_free & (sd > 0)
        if is_observed.any():
            residual = (fixed_values - centre)[is_observed]
            loglik += weights[is_observed] @ scipy.stats.norm.logpdf(residual, 0, sd[is_observed])
            centre_gradient[is_observed] = weights[is_observed] * residual / sd[is_observed] ** 2
        gradient = centre_gradient @ self._centre_matrix + density.likelihood.compute_coefficient_gradient()
        information = hessian.get_diagonal() * is_free
        site = GaussianSite(
            information, (level_gradient + information * (offset + free_sd * density.z)) * is_free, weights
        )
        mode = ConditionalMode(free_sd, centre, density.z)
        return Integral(loglik, gradient, mode, cast(BorderedPrecision, precision), WarmStart(site, hessian))

    @cached_property
    def _fixed_values(self) -> np.ndarray:
        return np.concatenate([term.fixed_values for term in self.effects.random_terms])

    @cached_property
    def _centre_matrix(self) -> np.ndarray:
        return self.effects.centre_design.toarray()


def find_conditional_mode(
    evaluate_likelihood: Callable[[np.ndarray], LikelihoodPoint],
    factor: Factor,
    start: np.ndarray,
    hessian: NegativeHessian | None,
    is_exact: bool,
) -> tuple[JointDensity, float, NegativeHessian, Precision]:
    """Return the density at the mode, the last Newton decrement, the Hessian and its `Precision`."""
    multiply = operator.mul if factor.ndim == 1 else operator.matmul

    def evaluate_density(z: np.ndarray) -> JointDensity:
        point = evaluate_likelihood(multiply(factor, z))
        return JointDensity(z, point.loglik - z @ z / 2, multiply(point.level_gradient, factor) - z, point)

    density, previous_decrement = evaluate_density(start), np.inf
    hessian = hessian or density.likelihood.compute_hessian()
    precision, tolerance = (
        hessian.factorize_precision(factor),
        _EXACT_TOLERANCE if is_exact else _APPROXIMATE_TOLERANCE,
    )
    for _ in range(_MAX_ITERATIONS):
        decrement = density.gradient @ (step := precision.solve(density.gradient))
        if decrement < tolerance or previous_decrement <= decrement < _ROUNDING_THRESHOLD:
            break
        if is_exact and decrement > max(previous_decrement / 10, _ROUNDING_THRESHOLD):
            precision = density.likelihood.compute_hessian().factorize_precision(factor)
            decrement = density.gradient @ (step := precision.solve(density.gradient))
        for step_length in 0.5 ** np.arange(20):
            trial = evaluate_density(density.z + step_length * step)
            if trial.value > density.value or decrement < _ROUNDING_THRESHOLD:
                break
        density, previous_decrement = trial, decrement
    if is_exact:
        hessian = density.likelihood.compute_hessian()
        precision = hessian.factorize_precision(factor)
    return density, decrement, hessian, precision
