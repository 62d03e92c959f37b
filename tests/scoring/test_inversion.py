"""Quantiles on a grid, against those of normal distributions."""

import numpy as np
import pytest
from scipy.stats import norm

from bayesirt.likelihood import Plan
from bayesirt.likelihood.inversion import DensityTable, compute_quantiles, invert_patterns, invert_rows


@pytest.mark.parametrize("n_nodes", [61, 64, 71, 200])
def test_quantiles_of_normal_rows(n_nodes):
    nodes, tails, rng = np.linspace(-7, 7, n_nodes), [0.005, 0.05, 0.5, 0.95], np.random.default_rng(n_nodes)
    mean, sd = rng.uniform(-2, 2, 50), rng.uniform(0.5, 1, 50)
    actual = compute_quantiles(norm.pdf(nodes, mean[:, None], sd[:, None]), nodes, tails)
    np.testing.assert_allclose(actual, norm.ppf(np.array(tails)[:, None], mean, sd), atol=0.03)


@pytest.mark.parametrize("spacing", [0.1, 0.5, 1.0])
def test_draws_have_the_mean_and_variance_of_the_density_even_on_a_coarse_grid(spacing):
    nodes, quantile_levels = np.arange(-8, 8, spacing), (np.arange(100_000) + 0.5) / 100_000
    actual = compute_quantiles(norm.pdf(nodes, 0.3)[None], nodes, quantile_levels)[:, 0]
    assert (np.diff(actual) >= 0).all()
    np.testing.assert_allclose([actual.mean(), actual.var()], [0.3, 1], atol=0.003)


@pytest.mark.parametrize("n_nodes", [2, 7, 8, 9])
def test_quantiles_stay_in_the_cell_that_has_all_the_mass(n_nodes):
    nodes = np.arange(float(n_nodes))
    assert (np.abs(compute_quantiles(np.eye(n_nodes), nodes, [0, 0.5, 1]) - nodes) <= 0.5).all()


def test_draws_use_each_persons_pattern_and_prior():
    rng, n, nodes = np.random.default_rng(1), 30_000, np.linspace(-8, 8, 801)
    scores = rng.integers(2, size=(n, 12))
    plan = Plan.from_responses(
        np.arange(n + 1) * 12, np.tile(np.arange(12), n), scores.ravel(), np.zeros(n, int), (2, 12)
    )
    centre = rng.normal(size=len(plan.group))
    mean, sd, probability = rng.choice([-1.0, 1.0], n), rng.choice([0.5, 1], n), rng.uniform(0.001, 0.999, n)
    rows = norm.pdf(nodes, centre[:, None])
    actual = invert_patterns(plan, rows.__getitem__, nodes, probability)
    np.testing.assert_allclose(actual, norm.ppf(probability, centre[plan.pattern]), atol=0.002)

    prior = DensityTable(norm.pdf(np.linspace(-20, 20, 4001)), -20.0, 0.01)
    actual = invert_rows(rows, plan.pattern, nodes, mean, sd, probability, prior)
    variance = 1 / (1 + sd**-2)
    expected = norm.ppf(probability, variance * (centre[plan.pattern] + mean / sd**2), np.sqrt(variance))
    np.testing.assert_allclose(actual, expected, atol=0.002)


def test_priors_between_the_tabulated_means_and_sds_are_interpolated():
    rng, count, nodes = np.random.default_rng(2), 5000, np.linspace(-8, 8, 161)
    centre, mean, sd = rng.normal(size=count), rng.uniform(-2, 2, count), rng.uniform(0.5, 2, count)
    probability, rows = rng.uniform(0.01, 0.99, count), norm.pdf(nodes, centre[:, None])
    prior = DensityTable(norm.pdf(np.linspace(-20, 20, 4001)), -20.0, 0.01)
    actual = invert_rows(rows, np.arange(count), nodes, mean, sd, probability, prior)
    variance = 1 / (1 + sd**-2)
    errors = actual - norm.ppf(probability, variance * (centre + mean / sd**2), np.sqrt(variance))
    assert np.abs(errors).max() < 0.007 and abs(errors.mean()) < 1e-4


def test_a_density_without_mass_gives_the_prior_mean_within_the_nodes():
    prior, nodes = DensityTable(np.ones(2), 0.0, 1.0), np.linspace(-3, 3, 13)
    mean, sd, probability = np.array([0.7, 9]), np.ones(2), np.full(2, 0.5)
    actual = invert_rows(np.zeros((1, 13)), np.zeros(2, int), nodes, mean, sd, probability, prior)
    np.testing.assert_array_equal(actual, [0.7, 3])
