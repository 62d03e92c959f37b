"""`LatentPosterior` against direct computation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit

import bayesirt as birt
from bayesirt.core.posterior import compute_latent_posterior
from bayesirt.scoring.optimization import check_convergence

INTERCEPT = np.linspace(-1.5, 1.5, 8)


@pytest.fixture(scope="module")
def scores():
    rng = np.random.default_rng(0)
    ability = rng.choice([-1.2, 1.2], 400)
    return (rng.random((400, 8)) < expit(ability[:, None] + INTERCEPT)).astype(int)


def fit_ml(model):
    return model.fit("ml", seed=0, draws=50, progressbar=False)


def compute_joint_density(scores, intercept, nodes, prior):
    probability = expit(nodes + intercept[:, None])
    return np.exp(scores @ np.log(probability) + (1 - scores) @ np.log1p(-probability)) * prior


def test_grid_posterior_matches_direct_integration(scores):
    fit = fit_ml(birt.IRT(birt.Responses.from_wide(pd.DataFrame(scores)), "Rasch"))
    draws, nodes = fit.select_draws(3), np.linspace(-12, 12, 4801)
    densities = [
        compute_joint_density(scores, draw["intercept"], nodes, stats.norm.pdf(nodes, 0, draw["sd"]))
        for draw in draws
    ]
    expected = np.mean([density / density.sum(axis=1, keepdims=True) for density in densities], axis=0)
    posterior = compute_latent_posterior(fit, draws=draws)
    pattern = posterior.model_data.plan.pattern
    mean, sd, median = posterior.summarise_abilities([0.5])[:, pattern]
    np.testing.assert_allclose(mean, expected @ nodes, atol=1e-4)
    np.testing.assert_allclose(sd**2 + mean**2, expected @ nodes**2, atol=1e-3)
    np.testing.assert_allclose(median, nodes[(expected.cumsum(axis=1) > 0.5).argmax(axis=1)], atol=0.015)

    first = posterior.with_draw(draws[0])
    expected_loglik = np.log(np.trapezoid(densities[0], nodes))
    np.testing.assert_allclose(first.compute_loglik()[pattern], expected_loglik, atol=1e-4)
    np.testing.assert_allclose(first.compute_expected_counts()[1].sum(axis=1), scores.sum(axis=0))


def test_class_posterior_matches_bayes_rule(scores):
    fit = fit_ml(birt.MixtureRasch(birt.Responses.from_wide(pd.DataFrame(scores)), 2))
    location, share = fit.point["location"], fit.point["share"]
    joint = compute_joint_density(scores, fit.point["intercept"], location, share)
    expected = joint / joint.sum(axis=1, keepdims=True)
    posterior = compute_latent_posterior(fit)
    pattern = posterior.model_data.plan.pattern
    np.testing.assert_allclose(posterior.compute_class_probabilities()[pattern], expected)
    np.testing.assert_allclose(posterior.compute_class_priors()[0], share)
    np.testing.assert_allclose(posterior.summarise_abilities([])[0, pattern], expected @ location)


def test_unconverged_optimiser_warns():
    result = minimize(lambda x: np.cosh(x[0] - 5), [0.0], options={"maxiter": 1})
    with pytest.warns(birt.FitWarning, match="did not converge"):
        check_convergence(result, result.jac, 1e-3, "`dif`")
