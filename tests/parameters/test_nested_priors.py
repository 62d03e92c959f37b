"""Priors whose arguments are mappings or other priors."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesirt as birt
from bayesirt import Prior
from bayesirt.estimation import find_optimum
from bayesirt.inference import Density
from tests.support import create_responses, load_dataset, simulate_logistic_data, simulate_logistic_frame

pytestmark = pytest.mark.filterwarnings("ignore:The normal approximation is poor")

NESTED_SLOPE = Prior("LogNormal", mu=Prior("Normal", mu=0, sigma=1), sigma=Prior("HalfNormal", sigma=0.5))
NESTED_NORMAL = Prior("Normal", mu=Prior("Normal", mu=0, sigma=1), sigma=Prior("HalfNormal", sigma=1))
OPTIONS = {"seed": 1, "draws": 25, "progressbar": False}


def simulate_groups(sizes=(300, 300, 300)):
    frame = simulate_logistic_frame(1, sum(sizes))
    return create_responses(frame.assign(country=np.repeat(["A", "B", "C"], sizes)))


def test_narrow_priors_by_item_and_group_determine_the_estimates():
    priors = {
        "slope": Prior("Normal", mu={"*": 1, "q[12]": 2, "q2": 0.5}, sigma=0.001),
        "mean": Prior("Normal", mu={"B": -1, "C": 1}, sigma={"*": 0.001}),
    }
    fit = birt.IRT(simulate_groups(), groups="country", priors=priors).fit("map", **OPTIONS)
    np.testing.assert_allclose(fit.point["slope"], [2, 0.5, *[1] * 6], atol=0.01)
    np.testing.assert_allclose(fit.point["mean"], [0, -1, 1], atol=0.01)


@pytest.mark.slow
def test_priors_by_item_apply_to_virtual_items_and_tied_values():
    priors = {"slope": Prior("Normal", mu={"*": 1, "q2": 2}, sigma=0.001), "intercept": NESTED_NORMAL}
    model = birt.IRT(simulate_groups(), groups="country", priors=priors, free_by_group={"slope": ["q2"]})
    fit = model.fit("map", **OPTIONS)
    slope = fit.items()["slope"]
    np.testing.assert_allclose(slope, np.where(slope.index.get_level_values("item") == "q2", 2, 1), atol=0.01)
    assert np.count_nonzero(fit.idata_with("log_prior")["log_prior"]["intercept"][0, 0]) == 8


@pytest.mark.parametrize("family", ["2PL", {"*": "3PL", "q[1-3]": "2PL"}], ids=["2PL", "mixed"])
def test_density_equals_likelihood_plus_scipy_priors_plus_numerical_jacobian(family):
    priors = {
        "slope": NESTED_SLOPE,
        "intercept": Prior("Normal", mu={"*": 0, "q5": 1}, sigma=Prior("Exponential", lam=1)),
    } | (
        {}
        if family == "2PL"
        else {"guessing": Prior("Beta", alpha=2, beta=Prior("Gamma", alpha=5, beta=0.5))}
    )
    model = birt.IRT(simulate_logistic_data(1, 500, guessing=0.1), family, priors=priors)
    result = find_optimum(model, "map")
    graph, density = result.graph, Density(result.graph, "numpy")
    point = result.mode.point + np.random.default_rng(1).normal(0, 0.05, len(result.mode.point))
    values = graph.evaluate_outputs(point)
    expected = {
        "slope": stats.lognorm.logpdf(
            values["slope"], values["slope_sigma"], scale=np.exp(values["slope_mu"])
        ),
        "intercept": stats.norm.logpdf(values["intercept"], np.arange(8) == 4, values["intercept_sigma"]),
        "slope_mu": stats.norm.logpdf(values["slope_mu"]),
        "slope_sigma": stats.halfnorm.logpdf(values["slope_sigma"], scale=0.5),
        "intercept_sigma": stats.expon.logpdf(values["intercept_sigma"]),
    }
    if family != "2PL":
        expected["guessing"] = np.nan_to_num(
            stats.beta.logpdf(values["guessing"], 2, values["guessing_beta"])
        )
        expected["guessing_beta"] = stats.gamma.logpdf(values["guessing_beta"], 5, scale=2)
    log_priors = model.compute_log_priors(values)
    assert log_priors.keys() == expected.keys()
    for name, log_prior in expected.items():
        np.testing.assert_allclose(log_priors[name], log_prior, atol=1e-9)

    steps = 1e-6 * np.eye(len(point))
    upper, lower = graph.evaluate_outputs(point + steps), graph.evaluate_outputs(point - steps)
    jacobian = (
        np.hstack([(upper[name] - lower[name])[:, ~np.isnan(values[name])] for name in expected]) / 2e-6
    )
    loglik = model.compute_pattern_loglik(values, result.quadrature) @ model.model_data.plan.weight
    total = loglik + sum(map(np.sum, expected.values())) + np.linalg.slogdet(jacobian)[1]
    assert density(point)[0] == pytest.approx(total, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "guessing"), [("2PL", 0), pytest.param("3PL", 0.15, marks=pytest.mark.slow)]
)
def test_map_recovers_the_hyperparameters(family, guessing):
    slope = np.exp(0.3 + 0.3 * stats.norm.ppf(np.linspace(0.02, 0.98, 30)))
    data = simulate_logistic_data(
        2, 2000, 30, slope=np.random.default_rng(0).permutation(slope), guessing=guessing
    )
    optimum = birt.IRT(data, family, priors={"slope": NESTED_SLOPE}).fit("map", **OPTIONS).idata["optimum"]
    assert optimum["slope_mu"].item() == pytest.approx(0.3, abs=0.1)
    assert optimum["slope_sigma"].item() == pytest.approx(0.28, abs=0.06)


def test_map_has_a_positive_spread_for_equal_slopes():
    fit = birt.IRT(simulate_logistic_data(1, 500, slope=1.2), priors={"slope": NESTED_SLOPE}).fit(
        "map", **OPTIONS
    )
    assert 0.05 < fit.idata["optimum"]["slope_sigma"].item() < 0.3


@pytest.mark.slow
def test_zero_spread_without_partial_centring_is_refused():
    prior = Prior("Logistic", mu=Prior("Normal"), s=Prior("HalfNormal", sigma=0.5))
    with pytest.raises(birt.ModelError, match="slope_s = 0"):
        birt.IRT(simulate_logistic_data(1, 500, slope=1.2), priors={"slope": prior}).fit("map")


def test_hyperparameters_are_printed_and_drawn():
    model = birt.IRT(simulate_logistic_data(1, 20, 40), priors={"slope": NESTED_SLOPE})
    assert "slope ~ LogNormal(mu=slope_mu, sigma=slope_sigma)" in str(model)
    assert "slope_sigma ~ HalfNormal(sigma=0.5)" in str(model)
    prior = model.prior_predictive(200, seed=1)["prior"]
    scores = (np.log(prior["slope"]) - prior["slope_mu"]) / prior["slope_sigma"]
    assert stats.kstest(scores.to_numpy().ravel(), "norm").pvalue > 0.01
    draw = prior.to_dataset().isel(chain=0, draw=0)
    np.testing.assert_allclose(model.simulate(draw, seed=1).items["true_slope"], draw["slope"])


def test_ml_estimates_no_hyperparameters(tmp_path):
    fit = birt.IRT(load_dataset("lsat"), priors={"slope": NESTED_SLOPE}).fit("ml", **OPTIONS)
    fit.save(tmp_path / "fit.nc")
    idata = birt.load(tmp_path / "fit.nc").idata
    assert not any("slope_mu" in idata[group] for group in ("optimum", "standard_error"))
    assert np.ptp(idata["posterior"]["slope_mu"].to_numpy()) == 0
    assert fit.criteria()["n_parameters"] == 10


@pytest.mark.parametrize("persons", [True, False])
def test_saved_fit_keeps_priors_and_hyperparameters(persons, tmp_path):
    priors = {"slope": NESTED_SLOPE, "mean": Prior("Normal", mu={"B": 0.25, "C": 0.5}, sigma=1)}
    fit = birt.IRT(simulate_groups((300, 300, 9)), groups="country", priors=priors).fit("map", **OPTIONS)
    fit.save(tmp_path / "fit.nc", persons=persons)
    loaded = birt.load(tmp_path / "fit.nc")
    # Without persons, no setting may name the small group.
    assert loaded.model.priors == priors | (
        {} if persons else {"mean": Prior("Normal", mu={"B": 0.25}, sigma=1)}
    )
    actual, expected = (f.idata_with("log_prior")["log_prior"] for f in (loaded, fit))
    for name in ("slope", "slope_sigma"):
        np.testing.assert_array_equal(actual[name], expected[name])


@pytest.mark.parametrize(
    ("family", "name", "settings", "message"),
    [
        ("2PL", "slope", {"mu": {"q1": 1}}, "no value for 'q2'"),
        ("2PL", "slope", {"mu": {"*": 1, "z": 1}}, "No item matches 'z'"),
        ("2PL", "slope", {"sigma": {"*": 1, "q2": -1}}, "sigma can lie outside"),
        ("2PL", "slope", {"sigma": Prior("Normal", mu=1)}, "sigma can lie outside"),
        ("2PL", "slope", {"mu": NESTED_SLOPE}, "arguments must be numbers"),
        ("2PL", "slope", {"mu": {"q1": "high"}}, "finite number for 'q1'"),
        ("1PL", "slope", {"mu": {"*": 0, "q1": 1}}, "share one slope"),
    ],
)
def test_invalid_arguments_are_refused(family, name, settings, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.IRT(simulate_logistic_data(1), family, priors={name: Prior("LogNormal", **settings)})


def test_unsupported_uses_are_refused():
    with pytest.raises(birt.ModelError, match="is a bound"):
        Prior("Uniform", lower=0, upper=Prior("HalfNormal"))
    with pytest.raises(birt.ModelError, match="apply only to"):
        birt.MixtureRasch(simulate_logistic_data(1), 2, priors={"intercept": NESTED_NORMAL})


@pytest.mark.slow
def test_nuts_agrees_with_a_non_centred_pymc_model_where_the_spread_is_near_zero():
    data, nodes = simulate_logistic_data(1, 500, 5, slope=1.2), np.linspace(-6, 6, 41)
    fit = birt.IRT(data, priors={"slope": NESTED_SLOPE}).fit(seed=1, progressbar=False)
    assert not fit.idata["sample_stats"]["diverging"].any()
    with pm.Model():
        mu, sigma = pm.Normal("slope_mu"), pm.HalfNormal("slope_sigma", 0.5)
        slope = pm.math.exp(mu + sigma * pm.Normal("score", shape=(5, 1)))
        logit = slope * nodes + pm.Normal("intercept", 0, 3, shape=(5, 1))
        birt.marginal_likelihood("responses", data, logit=logit, log_weights=-(nodes**2) / 2)
        expected = pm.sample(chains=2, cores=1, random_seed=1, progressbar=False)["posterior"]
    for name in ("slope_mu", "slope_sigma"):
        assert fit.idata["posterior"][name].mean() == pytest.approx(expected[name].mean().item(), abs=0.02)
