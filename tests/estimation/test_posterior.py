"""NUTS, ADVI and MAP against independent posteriors."""

from functools import cache

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesirt as birt
from bayesirt.estimation import find_optimum
from bayesirt.inference.density import _get_compiled_functions
from models.irt import explicit_irt
from tests.support import (
    create_responses,
    get_cached_fit,
    load_dataset,
    simulate_logistic_data,
    simulate_logistic_frame,
)


def assert_same_posterior(actual, expected, names, coords=None):
    """Means and SDs agree within four Monte Carlo errors."""
    first, second = (
        az.summary(tree, var_names=names, coords=coords, round_to="none") for tree in (actual, expected)
    )
    for column in ("mean", "sd"):
        error = np.hypot(first[f"mcse_{column}"], second[f"mcse_{column}"])
        assert ((first[column] - second[column]).abs() / error).max(skipna=False) < 4


@pytest.mark.slow
def test_nuts_matches_the_model_with_explicit_persons(monkeypatch):
    monkeypatch.setattr("bayesirt.scoring.estimates.choose_draw_count", lambda fit: fit.n_draws)
    group = np.repeat(["a", "b"], 150)
    theta = np.random.default_rng(0).normal(0.6 * (group == "b"))
    data = create_responses(simulate_logistic_frame(1, 300, 8, theta=theta).assign(group=group))
    fit = birt.IRT(data, groups="group", hierarchical_priors=False).fit(seed=1, progressbar=False)
    explicit_trace = pm.sample(
        2000, model=explicit_irt(data, groups="group"), chains=4, random_seed=1, progressbar=False
    )
    assert_same_posterior(fit.idata, explicit_trace, ["slope", "intercept", "mean", "sd"], {"group": ["b"]})

    ability, table = explicit_trace["posterior"]["ability"], birt.abilities(fit)
    np.testing.assert_allclose(table["ability"], ability.mean(("chain", "draw")), atol=0.06)
    np.testing.assert_allclose(table["ability_sd"], ability.std(("chain", "draw")), atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Rasch", "1PCL", "3PL", "3PLRH"])
def test_other_families_match_the_model_with_explicit_persons(family):
    data = simulate_logistic_data(2, 500, 10, guessing=0.1)
    fit = birt.IRT(data, family, hierarchical_priors=False).fit(seed=1, progressbar=False)
    explicit_trace = pm.sample(
        2000, model=explicit_irt(data, family), chains=4, target_accept=0.95, random_seed=1, progressbar=False
    )
    names = [
        name for name in ("intercept", "guessing", "heterogeneity", "sd") if name in fit.idata["posterior"]
    ]
    assert_same_posterior(fit.idata, explicit_trace, names)


@pytest.mark.slow
def test_pymc_sample_matches_the_built_in_sampler(monkeypatch):
    # Over the default 200 draws, Monte Carlo error alone can reach the tolerance.
    monkeypatch.setattr("bayesirt.scoring.estimates.choose_draw_count", lambda fit: fit.n_draws)
    model = birt.IRT(load_dataset("lsat"))
    trace = pm.sample(model=model.pymc, chains=4, random_seed=1, progressbar=False)
    assert_same_posterior(get_cached_fit("lsat", method="nuts").idata, trace, ["slope", "intercept"])
    wrapped = birt.Fit(model, trace)
    assert list(wrapped.items()) == list(get_cached_fit("lsat").items())
    np.testing.assert_allclose(
        birt.abilities(wrapped), birt.abilities(get_cached_fit("lsat", method="nuts")), atol=0.03
    )
    with pytest.raises(birt.ModelError, match="sampled from this model"):
        birt.Fit(birt.IRT(load_dataset("fims")), trace)


def test_map_maximises_the_likelihood_times_the_priors():
    data, nodes = load_dataset("lsat"), np.linspace(-7, 7, 141)
    scores, estimate = (
        data.to_wide().to_numpy(),
        birt.IRT(data, hierarchical_priors=False)
        .fit("map", seed=1)
        .items()[["slope", "intercept"]]
        .to_numpy(),
    )

    def compute_log_posterior(values):
        probability = stats.logistic.cdf(np.outer(values[:, 0], nodes) + values[:, 1:])
        likelihood = np.exp(
            scores @ np.log(probability) + (1 - scores) @ np.log1p(-probability)
        ) @ stats.norm.pdf(nodes)
        return np.log(likelihood).sum() + stats.norm.logpdf(values, [1, 0], [1.5, 3]).sum()

    steps = 1e-5 * np.eye(10).reshape(10, 5, 2)
    gradient = [
        (compute_log_posterior(estimate + step) - compute_log_posterior(estimate - step)) / 2e-5
        for step in steps
    ]
    np.testing.assert_allclose(gradient, 0, atol=0.02)


@cache
def fit_fims_items(method):
    """The Monte Carlo error of a ratio of two SDs is 1.4% at these 10,000 draws, and 2.8% at the defaults."""
    return (
        birt.IRT(load_dataset("fims"), groups="country")
        .fit(method, draws=2500, seed=1, progressbar=False)
        .items()
    )


@pytest.mark.parametrize("method", ["advi", "map"])
def test_approximations_are_close_to_nuts_on_a_large_sample(method):
    expected, actual = fit_fims_items("nuts"), fit_fims_items(method)
    for name in ("slope", "intercept"):
        assert ((actual[name] - expected[name]).abs() / expected[f"{name}_sd"]).max() < 0.25
        np.testing.assert_allclose(actual[f"{name}_sd"], expected[f"{name}_sd"], rtol=0.1)


def test_a_poor_approximation_is_reported():
    with pytest.warns(birt.FitWarning, match="Pareto k"):
        birt.IRT(simulate_logistic_data(3, 150, 25), "4PL").fit("map", seed=1)


@pytest.mark.filterwarnings("ignore:The chains disagree")
def test_too_few_draws_are_reported():
    with pytest.warns(birt.FitWarning, match=r"effective sample size.*Raise `draws`"):
        birt.IRT(load_dataset("lsat")).fit(seed=1, draws=60, progressbar=False)


def test_a_seed_gives_the_same_draws_on_any_number_of_cores():
    refit = birt.IRT(load_dataset("lsat")).fit(seed=1, cores=1, progressbar=False)
    np.testing.assert_array_equal(
        refit.get_values("slope"), get_cached_fit("lsat", method="nuts").get_values("slope")
    )


def test_another_size_or_prior_setting_compiles_nothing():
    get_cached_fit("lsat", method="nuts")
    miss_count = _get_compiled_functions.cache_info().misses
    priors = {"slope": birt.Prior("Normal", mu=1, sigma=0.7)}
    model = birt.IRT(simulate_logistic_data(4, 900, 13), priors=priors)
    model.fit(seed=1, progressbar=False)
    assert _get_compiled_functions.cache_info().misses == miss_count
    addresses = [
        find_optimum(candidate, "sampling").density.bind_native_density().address
        for candidate in (model, birt.IRT(load_dataset("lsat")))
    ]
    assert addresses[0] == addresses[1]
