"""The distribution of ability in each group of a fit."""

from typing import NamedTuple

import numpy as np

from bayesirt.core.posterior import compute_latent_posterior
from bayesirt.latent import ContinuousDistribution, CovariatePatterns
from bayesirt.results import Fit


class GroupDensities(NamedTuple):
    theta: np.ndarray
    #: Groups × abilities. A row integrates to the group's total weight.
    density: np.ndarray
    #: By group, the number of persons with responses and a positive weight.
    person_counts: np.ndarray


def compute_posterior_densities(fit: Fit) -> GroupDensities:
    """Return the weighted sum of the persons' posteriors, which need not have the model's shape."""
    model_data, group_count = fit.get_model_data(None), len(fit.model.distribution.design.groups)
    quadrature = compute_latent_posterior(fit).quadrature.halve_spacing()
    posterior = compute_latent_posterior(fit, quadrature=quadrature)
    mass = np.zeros((group_count, len(theta := posterior.nodes)))
    np.add.at(mass, model_data.covariates.group, posterior.compute_expected_sizes())
    groups = model_data.covariates.person_groups[model_data.weight > 0]
    return GroupDensities(theta, mass / (theta[1] - theta[0]), np.bincount(groups, minlength=group_count))


def compute_fitted_densities(fit: Fit, theta: np.ndarray) -> GroupDensities:
    """Return the model's densities at equally spaced `theta`, for a fit without persons."""
    distribution, covariates = fit.model.distribution, get_covariate_patterns(fit)
    assert isinstance(distribution, ContinuousDistribution)
    density = np.exp(distribution.compute_log_weights(fit.point, covariates, theta)) / (theta[1] - theta[0])
    return GroupDensities(theta, density, np.zeros(len(density), int))


def get_covariate_patterns(fit: Fit) -> CovariatePatterns:
    covariates = fit.model.model_data.covariates
    if len(covariates.group):
        return covariates
    # A fit saved without persons has no predictor values, so each group is at its baseline.
    return CovariatePatterns(covariates.codes, np.arange(len(fit.model.distribution.design.groups)))


def build_ability_grid(fit: Fit, sd_count: float = 3.2) -> np.ndarray:
    """Return an ability grid that spans `sd_count` SDs on each side of every group's mean."""
    mean, sd = fit.model.distribution.compute_moments(fit.point, get_covariate_patterns(fit))
    return np.linspace(np.min(mean - sd_count * sd), np.max(mean + sd_count * sd), 121)
