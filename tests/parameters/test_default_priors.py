"""The default priors whose level is learned."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import bayesirt as birt
from bayesirt.estimation import find_optimum
from tests.support import simulate_logistic_data

pytestmark = pytest.mark.filterwarnings("ignore:The normal approximation is poor")

OPTIONS = {"seed": 1, "progressbar": False}
GUESSING_MEAN = stats.truncnorm(0, 10, scale=0.1)


@pytest.mark.parametrize("method", ["map", pytest.param("nuts", marks=pytest.mark.slow)])
def test_persons_set_the_scale_where_items_outnumber_them(method):
    theta = stats.zscore(np.random.default_rng(5).normal(size=30))
    table = birt.abilities(birt.IRT(simulate_logistic_data(1, 30, 120, theta=theta)).fit(method, **OPTIONS))
    assert np.sqrt(table["ability"].var(ddof=0) + (table["ability_sd"] ** 2).mean()) == pytest.approx(
        1, abs=0.1
    )


def test_guessing_shrinks_to_zero_under_a_2pl_and_is_recovered_under_a_3pl():
    def estimate_mean_guessing(guessing, **options):
        model = birt.IRT(simulate_logistic_data(1, 5000, 20, guessing=guessing), "3PL", **options)
        return model.fit("map", **OPTIONS).point["guessing"].mean()

    assert estimate_mean_guessing(0) < estimate_mean_guessing(0, hierarchical_priors=False) / 3
    assert estimate_mean_guessing(0.2) == pytest.approx(0.2, abs=0.04)


def test_reversed_item_has_a_negative_slope():
    with pytest.warns(birt.FitWarning, match="reverse-keyed"):
        fit = birt.IRT(simulate_logistic_data(1, 500, 8, slope=[-1.3, *[1.3] * 7])).fit("map", **OPTIONS)
        expected = fit.model.fit("ml", **OPTIONS).items().loc["q1"]
    assert fit.point["slope"][0] == pytest.approx(expected["slope"], abs=expected["slope_sd"])
    assert expected["slope_upper"] < 0
    reflected = fit.point | {"slope": -fit.point["slope"], "difficulty": -fit.point["difficulty"]}
    np.testing.assert_array_equal(fit.model.resolve_symmetry(reflected)["slope"], fit.point["slope"])


def test_map_maximises_the_posterior_of_the_direction_and_log_norm_of_the_slopes():
    data, nodes = simulate_logistic_data(1, 200, 5), np.linspace(-7, 7, 141)
    scores = data.to_wide().to_numpy()

    def compute_loss(point):
        slope, intercept, log_scale = point[:5], point[5:10], point[10]
        probability = stats.logistic.cdf(np.outer(slope, nodes) + intercept[:, None]).clip(1e-12, 1 - 1e-12)
        likelihood = np.exp(scores @ np.log(probability) + (1 - scores) @ np.log1p(-probability))
        log_prior = stats.norm.logpdf(slope, np.exp(log_scale), 0.75 * np.exp(log_scale)).sum()
        log_prior += stats.norm.logpdf(intercept, 0, 3).sum() + stats.norm.logpdf(log_scale, 0, 0.35)
        log_jacobian = 5 * np.log(np.linalg.norm(slope))
        return -np.log(likelihood @ stats.norm.pdf(nodes)).sum() - log_prior - log_jacobian

    expected = optimize.minimize(compute_loss, np.r_[np.ones(5), np.zeros(6)]).x
    optimum = birt.IRT(data).fit("map", **OPTIONS).idata["optimum"]
    actual = np.r_[optimum["slope"], optimum["intercept"], np.log(optimum["slope_scale"])]
    np.testing.assert_allclose(actual, expected, atol=0.005)


def test_sampled_density_equals_likelihood_plus_scipy_priors_plus_numerical_jacobian():
    model = birt.IRT(simulate_logistic_data(1, 500, guessing=0.1), "3PL")
    result = find_optimum(model, "map")
    point, evaluate_outputs = result.mode.point + 0.05, result.graph.evaluate_outputs
    values, steps = evaluate_outputs(point), 1e-6 * np.eye(len(point))
    scale, mean = values["slope_scale"], values["guessing_mean"]
    log_priors = {
        "slope": stats.norm.logpdf(values["slope"], scale, 0.75 * scale),
        "intercept": stats.norm.logpdf(values["intercept"], 0, 3),
        "guessing": stats.beta.logpdf(values["guessing"], 2, 2 / mean - 2),
        "slope_scale": stats.lognorm.logpdf(scale, 0.35),
        "guessing_mean": GUESSING_MEAN.logpdf(mean),
    }
    for name, actual in model.compute_log_priors(values).items():
        np.testing.assert_allclose(actual, log_priors[name])
    upper, lower = evaluate_outputs(point + steps), evaluate_outputs(point - steps)
    jacobian = np.hstack([upper[name] - lower[name] for name in log_priors]) / 2e-6
    loglik = model.compute_pattern_loglik(values, result.quadrature) @ model.model_data.plan.weight
    expected = loglik + sum(map(np.sum, log_priors.values())) + np.linalg.slogdet(jacobian)[1]
    assert result.posterior_density(point)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("4PL", {}, ["slope_scale", "guessing_mean", "slipping_mean"]),
        ("4PL", {"hierarchical_priors": False}, []),
        ("3PL", {"priors": {"slope": birt.Prior("Normal", mu=1, sigma=1.5)}}, ["guessing_mean"]),
        ("3PL", {"priors": {"guessing": birt.Prior("Beta", alpha=5, beta=17)}}, ["slope_scale"]),
        ("3PL", {"fixed": {"guessing": 0.25}}, ["slope_scale"]),
        ("2PL", {"anchors": pd.DataFrame({"slope": [1.0], "intercept": [0.0]}, ["q1"])}, []),
        ("2PL", {"formula": "difficulty ~ 1 + (1 | item)"}, []),
        ("1PL", {}, []),
        ("Rasch", {}, []),
    ],
)
def test_levels_are_learned_only_for_free_values_under_default_priors(family, options, expected):
    assert list(birt.IRT(simulate_logistic_data(1), family, **options).hyperpriors.variables) == expected


def test_prior_prediction_draws_the_levels():
    prior = birt.IRT(simulate_logistic_data(1, 20, 6), "3PL").prior_predictive(4000, seed=1)["prior"]
    names = "slope", "slope_scale", "guessing", "guessing_mean"
    slope, scale, guessing, mean = (prior[name].to_numpy()[0] for name in names)
    for probabilities in (
        stats.norm.cdf(slope / scale, 1, 0.75),
        stats.lognorm.cdf(scale, 0.35),
        stats.beta.cdf(guessing, 2, 2 / mean - 2),
        GUESSING_MEAN.cdf(mean),
    ):
        assert stats.kstest(probabilities.ravel(), "uniform").pvalue > 0.005


def compute_calibration_ranks(family, seed):
    """Return by variable the ranks of the true values among 99 posterior draws."""
    rng, item_count = np.random.default_rng(seed), 8
    scale, mean = rng.lognormal(0, 0.35), GUESSING_MEAN.rvs(random_state=rng)
    slope = rng.normal(scale, 0.75 * scale, item_count)
    # Fits orient the scale, so that most slopes are positive.
    items = {"slope": slope * np.sign(slope.clip(-3, 3).sum()), "intercept": rng.normal(0, 3, item_count)}
    levels = {"slope_scale": scale}
    if family == "3PL":
        items["guessing"], levels["guessing_mean"] = rng.beta(2, 2 / mean - 2, item_count), mean
    with warnings.catch_warnings(action="ignore", category=birt.FitWarning):
        model = birt.IRT(simulate_logistic_data(seed + 10_000, 300, item_count, **items), family)
        posterior = model.fit(seed=seed, chains=1, draws=495, progressbar=False).idata["posterior"]
    return {
        name: (posterior[name].to_numpy()[0, ::5] < v).sum(axis=0) for name, v in (items | levels).items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("family", ["2PL", "3PL"])
def test_simulation_based_calibration(family):
    """One item of each data set is used, because the ranks of its items are dependent."""
    ranks = [compute_calibration_ranks(family, seed) for seed in range(150)]
    for name in ranks[0]:
        counts = np.bincount([by_name[name][0] // 10 for by_name in ranks], minlength=10)
        print(name, p_value := stats.chisquare(counts).pvalue)
        assert p_value > 0.005, name
