"""One group's distribution of ability, with the item parameters fixed."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize

from bayesirt.latent.log_spline import SPLINE_PRIOR_SD
from bayesirt.latent.normal import compute_normal_log_weights
from bayesirt.latent.spline_basis import evaluate_terms
from bayesirt.scoring.optimization import check_convergence

_MIN_PROBABILITY = 1e-300
_GRADIENT_TOLERANCE = 1e-4


def compute_normal_weights(nodes: np.ndarray, mean: float = 0.0, sd: float = 1.0) -> np.ndarray:
    """Return the weights of one normal distribution on equally spaced `nodes`."""
    return np.exp(compute_normal_log_weights(nodes, np.array([mean]), np.array([sd]))[0])


class SplineTerms(NamedTuple):
    """`values` is nodes × terms. `penalty` is each coefficient's prior precision over the sample size."""

    values: np.ndarray
    penalty: float = 0.0


@dataclass(frozen=True, eq=False)
class GroupFit:
    """The fitted distribution of a set of response patterns: a normal, times the exponential of any `spline`.

    `likelihood` is patterns × nodes, and the patterns' `weight` sums to one. `mean` and `sd` are those of the
    normal, and `is_interior` marks whether they are within their bounds. `prior` has the nodes' weights.
    """

    nodes: np.ndarray
    likelihood: np.ndarray
    weight: np.ndarray
    mean: float
    sd: float
    is_interior: np.ndarray
    spline: SplineTerms
    prior: np.ndarray

    @classmethod
    def from_likelihoods(
        cls,
        nodes: np.ndarray,
        likelihood: np.ndarray,
        weight: np.ndarray,
        start: tuple[float, float] = (0, 1),
        spline: SplineTerms | None = None,
    ) -> Self:
        """Maximise the weighted and penalised likelihood, within bounds that `nodes` can represent."""
        weight, spline = weight / weight.sum(), spline or SplineTerms(np.empty((len(nodes), 0)))

        def compute_prior(x: np.ndarray) -> np.ndarray:
            log_prior = spline.values @ x[2:] - ((nodes - x[0]) / np.exp(x[1])) ** 2 / 2
            density = np.exp(log_prior - log_prior.max())
            return density / density.sum()

        def compute_objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            z, prior, coefficients = (nodes - x[0]) / np.exp(x[1]), compute_prior(x), x[2:]
            marginal = np.maximum(likelihood @ prior, _MIN_PROBABILITY)
            excess = prior * ((weight / marginal) @ likelihood - 1)
            value = weight @ np.log(marginal) - spline.penalty * (coefficients @ coefficients) / 2
            spline_gradient = excess @ spline.values - spline.penalty * coefficients
            return -value, -np.array([excess @ z / np.exp(x[1]), excess @ z**2, *spline_gradient])

        half_width, unbounded = (nodes[-1] - nodes[0]) / 2, np.full(spline.values.shape[1], np.inf)
        lower = np.array([nodes[0] + half_width / 3, np.log(nodes[1] - nodes[0]), *-unbounded])
        upper = np.array([nodes[-1] - half_width / 3, np.log(half_width / 2), *unbounded])
        result = optimize.minimize(
            compute_objective,
            [start[0], np.log(start[1]), *np.zeros(len(unbounded))],
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(lower, upper),
            options={"ftol": 1e-15, "gtol": 1e-7},
        )
        x, is_interior = result.x, (result.x > lower + 1e-6) & (result.x < upper - 1e-6)
        check_convergence(result, result.jac[is_interior], _GRADIENT_TOLERANCE, "a group's mean and SD")
        return cls(nodes, likelihood, weight, x[0], np.exp(x[1]), is_interior[:2], spline, compute_prior(x))

    def fit_spline(self, effective_size: float) -> Self:
        """Refit with the terms and the default prior of `LogSpline`. This normal fit locates the knots."""
        if not self.is_interior.all():
            return self
        spline = SplineTerms(
            evaluate_terms((self.nodes - self.mean) / self.sd), SPLINE_PRIOR_SD**-2 / effective_size
        )
        return self.from_likelihoods(self.nodes, self.likelihood, self.weight, (self.mean, self.sd), spline)

    def compute_posteriors(self) -> np.ndarray:
        """Return patterns × nodes."""
        joint = self.likelihood * self.prior
        return joint / np.maximum(joint.sum(axis=1, keepdims=True), _MIN_PROBABILITY)

    @cached_property
    def density(self) -> np.ndarray:
        """The mean posterior: the limiting distribution of the group's plausible values."""
        return self.compute_mean_posterior(self.likelihood)

    def compute_mean_posterior(self, likelihood: np.ndarray) -> np.ndarray:
        """Return the mean posterior under this prior and another `likelihood`."""
        return self.prior * (
            (self.weight / np.maximum(likelihood @ self.prior, _MIN_PROBABILITY)) @ likelihood
        )

    def apply_newton_step(self, mean_posteriors: np.ndarray) -> np.ndarray:
        """Correct `mean_posteriors`, under perturbed weights or items, for refitting the prior.

        That is one Newton step from this fit, so it serves all replicates in one product. Without it, the
        posteriors stay shrunk towards the full sample's prior, and vary too little.
        """
        terms, response = self._newton_factors
        return mean_posteriors + (mean_posteriors - self.density) @ terms @ response

    @cached_property
    def _newton_factors(self) -> tuple[np.ndarray, np.ndarray]:
        z, posteriors = (self.nodes - self.mean) / self.sd, self.compute_posteriors()
        terms = np.hstack([np.column_stack([z, z**2])[:, self.is_interior], self.spline.values])
        penalty = np.repeat([0, self.spline.penalty], [self.is_interior.sum(), self.spline.values.shape[1]])
        terms -= self.prior @ terms
        # The derivatives of the mean posterior in the prior's natural parameters.
        jacobian = self.density * terms.T - ((posteriors @ terms).T * self.weight) @ posteriors
        information = (self.prior * terms.T - jacobian) @ terms + np.diag(penalty)
        return terms, np.linalg.pinv(information) @ jacobian
