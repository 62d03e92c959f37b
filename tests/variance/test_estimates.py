"""The crossed model against R, against direct quadrature, and against an explicit PyMC model."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

import bayesirt as birt
from bayesirt.estimation import Objective, find_posterior_mode
from bayesirt.inference import Density
from benchmarks.crossed import measure_coverage
from models.crossed import explicit_crossed
from tests.support import create_responses, load_dataset, load_reference, mark_slow
from tests.variance.support import (
    FIT_OPTIONS,
    compute_pupil_loglik,
    fit_austria,
    simulate_school_data,
    simulate_school_frame,
)

SD_NAMES = ["sd_pupil", "sd_school", "sd_item"]


@pytest.mark.parametrize("program", ["lme4", "glmmTMB"])
@pytest.mark.parametrize("predictors", [False, True])
def test_ml_agrees_with_r(program, predictors):
    fit = fit_austria("ml", predictors)
    case = load_reference("pisa_math_crossed" + "_covariates" * predictors)
    expected, actual = case[program], fit.population().iloc[0]
    assert fit.criteria()["n_parameters"] == case["n_parameters"]
    assert actual["sd_school"] == pytest.approx(expected["sd"]["school"], rel=0.01)
    assert actual["sd_item"] == pytest.approx(expected["sd"]["item"], rel=0.01)
    # R applies Laplace's method to the pupils too, which shrinks their SD on 11 items.
    assert 1 < actual["sd_pupil"] / expected["sd"]["pupil"] < 1.035

    fixed = pd.DataFrame(expected["fixed"]).T
    intercept = actual["grand_intercept"]
    if predictors:
        table = fit.coefficients()
        assert_allclose(table["coefficient"], fixed["estimate"][table.index], atol=0.005)
        assert_allclose(table["coefficient_sd"], fixed["se"][table.index], rtol=0.02)
        intercept -= table.loc["hisei", "coefficient"] * fit.data.persons["hisei"].mean()
    assert intercept == pytest.approx(fixed.loc["(Intercept)", "estimate"], abs=0.006)
    assert actual["grand_intercept_sd"] == pytest.approx(fixed.loc["(Intercept)", "se"], rel=0.02)
    for level, table in (("school", birt.school_effects(fit)), ("item", birt.item_effects(fit))):
        modes = pd.Series(expected["conditional_modes"][level])[table.index.astype(str)]
        # R reports joint modes with the pupil effects, about 6% closer to zero than the ML and NUTS
        # estimates.
        scale_ratio = table[f"{level}_effect"].std() / modes.std()
        assert 1 < scale_ratio < 1.08
        assert_allclose(table[f"{level}_effect"], scale_ratio * modes, atol=0.03)


def test_likelihood_with_fixed_items_equals_nested_integral():
    data, intercept = simulate_school_data(1, 20, 15, 8, administration_rate=0.8), np.linspace(-1, 1.5, 8)
    fixed = {"intercept": intercept, "grand_intercept": 0.2, "sd_item": 0.9}
    fit = birt.Crossed(data, "school", fixed=fixed).fit("ml", **FIT_OPTIONS)
    scores, school = data.to_wide().to_numpy(), data.persons["school"].to_numpy()
    effects = np.linspace(-3.5, 3.5, 57)

    def integrate_loglik(sd_pupil, sd_school):
        by_effect = [
            np.bincount(
                school, compute_pupil_loglik(scores, np.full(len(scores), effect), sd_pupil, intercept)
            )
            for effect in effects
        ]
        prior = stats.norm.logpdf(effects, 0, sd_school) + np.log(effects[1] - effects[0])
        return logsumexp(np.transpose(by_effect) + prior, axis=1).sum()

    optimum = np.concatenate([fit.point["sd_pupil"], fit.point["sd_school"]])
    max_loglik = integrate_loglik(*optimum)
    item_log_density = stats.norm.logpdf(intercept, 0.2, 0.9).sum()
    assert fit.criteria()["loglik"] == pytest.approx(max_loglik + item_log_density, abs=0.03)
    assert all(
        integrate_loglik(*optimum + step) < max_loglik for step in [*0.01 * np.eye(2), *-0.01 * np.eye(2)]
    )


@pytest.mark.parametrize(
    ("prior", "expected_prior"),
    [
        (None, stats.halfnorm(scale=1.5)),
        (birt.Prior("Exponential", lam=2), stats.expon(scale=0.5)),
        (birt.Prior("Uniform", lower=0.1, upper=3), stats.uniform(0.1, 2.9)),
    ],
)
def test_sampler_density_equals_reparameterized_posterior(prior, expected_prior):
    data = simulate_school_data(2, 5, 8, 6, administration_rate=0.8)
    model = birt.Crossed(data, "school", priors=prior and {"sd_school": prior})
    objective = Objective(model, "map", birt.Grid(-9, 9, 96), find_posterior_mode(model).start)
    density = Density(objective.graph, "numpy")
    scores, school = data.to_wide().to_numpy(), data.persons["school"].to_numpy()

    def constrain_parameters(x):
        values = objective.graph.evaluate_outputs(x)
        return np.concatenate(
            [values[n] for n in [*SD_NAMES, "grand_intercept", "school_effect", "intercept"]], -1
        )

    def compute_reference_log_density(x):
        pupil, school_sd, item, grand, *effects = constrain_parameters(x)
        school_effects, intercept = np.split(np.array(effects), [5])
        steps = 1e-6 * np.eye(len(x))
        return (
            compute_pupil_loglik(scores, school_effects[school], pupil, intercept).sum()
            + stats.norm.logpdf(school_effects, 0, school_sd).sum()
            + stats.norm.logpdf(intercept, grand, item).sum()
            + stats.norm.logpdf(grand, 0, 3)
            + stats.lognorm.logpdf(pupil, 0.5)
            + expected_prior.logpdf(school_sd)
            + stats.halfnorm.logpdf(item, scale=2.5)
            + np.linalg.slogdet((constrain_parameters(x + steps) - constrain_parameters(x - steps)) / 2e-6)[1]
        )

    points = density.start + np.random.default_rng(0).normal(0, 0.4, (6, len(density.start)))
    assert np.ptp([density(x)[0] - compute_reference_log_density(x) for x in points]) < 1e-4


@pytest.fixture(scope="module")
def nuts_fit():
    """A long run, as the upper limit of a variance has a large Monte Carlo error."""
    return fit_austria().model.fit(draws=10_000, seed=1, progressbar=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ml", "map", "advi"])
def test_approximations_agree_with_nuts(method, nuts_fit):
    fit = fit_austria().model.fit(method, draws=2500, **FIT_OPTIONS)
    for table, name in ((birt.school_effects, "school_effect"), (birt.item_effects, "item_effect")):
        assert_allclose(table(fit)[name], table(nuts_fit)[name], atol=0.05)
        # With 11 items the item SD's posterior has a heavy tail, which a normal approximation underestimates.
        assert_allclose(table(fit)[f"{name}_sd"], table(nuts_fit)[f"{name}_sd"], rtol=0.2)
    persons = [birt.variance_components(result).loc[["pupil", "school"]] for result in (fit, nuts_fit)]
    assert_allclose(*(rows[["variance_lower", "variance", "variance_upper"]] for rows in persons), atol=0.07)


@pytest.mark.parametrize("seed", mark_slow(range(3), quick=[0]))
def test_a_school_variance_of_zero_samples_without_divergences(seed):
    # Passing `draws` disables the sampler's retry.
    fit = birt.Crossed(simulate_school_data(seed, 40, school=0), "school").fit(draws=1000, **FIT_OPTIONS)
    assert not fit.idata["sample_stats"]["diverging"].any()
    assert birt.variance_components(fit).loc["school", "share_upper"] < 0.025


@pytest.mark.parametrize("method", ["ml", "map"])
def test_zero_school_variance_has_positive_upper_limit(method):
    single_school = simulate_school_frame(4, 1, 30, 10)
    frame = pd.concat([single_school.assign(school=k) for k in range(8)], ignore_index=True)
    row = birt.variance_components(
        birt.Crossed(create_responses(frame), "school").fit(method, **FIT_OPTIONS)
    ).loc["school"]
    assert row["variance"] == row["variance_lower"] == 0
    assert 0.005 < row["variance_upper"] < 0.2


def test_pupil_variance_includes_school_variance_without_school_level():
    data = simulate_school_data(5, 80)
    two_level, one_level = (
        birt.Crossed(data, school).fit("ml", **FIT_OPTIONS) for school in ("school", None)
    )
    table = birt.variance_components(one_level)["variance"]
    assert table["school"] == 0
    assert table["pupil"] == pytest.approx(
        birt.variance_components(two_level)["variance"]["person"], rel=0.02
    )
    assert one_level.criteria()["n_parameters"] == 3
    with pytest.raises(birt.ModelError, match="no school level"):
        birt.school_effects(one_level)


def test_item_predictors_explain_item_variance():
    data = simulate_school_data(6, 40, 15, 30)
    length = pd.DataFrame({"length": np.arange(30.0)}, data.item_ids)
    true_values = {"coefficient": {"length": -0.12}, "sd_item": 0.3, "sd_pupil": 0.9, "sd_school": 0.5}
    model = birt.Crossed(data.with_items(length), "school", item_predictors="length")
    simulated = model.simulate(true_values | {"grand_intercept": 0}, seed=1)
    baseline = birt.Crossed(simulated, "school").fit("ml", **FIT_OPTIONS)
    fit = birt.Crossed(simulated, "school", item_predictors="length").fit("ml", **FIT_OPTIONS)
    assert fit.coefficients().loc["length", "coefficient"] == pytest.approx(-0.12, abs=0.02)
    assert fit.point["sd_item"] == pytest.approx(0.3, abs=0.1)
    assert baseline.point["sd_item"] == pytest.approx(np.hypot(0.3, 0.12 * np.arange(30).std()), abs=0.15)


@pytest.mark.parametrize("sds", [(0.25, 1.5, 0.1), (2.5, 0.3, 3.0), (0.6, 2.5, 1.0)])
def test_extreme_variances_are_recovered(sds):
    settings = dict(zip(["pupil", "school", "item"], sds, strict=True))
    actual = (
        birt.Crossed(simulate_school_data(7, 50, 15, 40, **settings), "school")
        .fit("ml", **FIT_OPTIONS)
        .population()
    )
    errors = actual[[f"{name}_sd" for name in SD_NAMES]].to_numpy()
    assert (np.abs(actual[SD_NAMES].to_numpy() - sds) < 3.3 * errors).all()
    assert (errors < 0.15 * max(sds)).all()


@pytest.mark.slow
def test_nuts_agrees_with_explicit_pupils(monkeypatch):
    monkeypatch.setattr("bayesirt.scoring.estimates.choose_draw_count", lambda fit: fit.n_draws)
    fit, data = fit_austria("nuts"), load_dataset("pisa_math")
    names = [*SD_NAMES, "grand_intercept", "school_effect", "intercept"]
    trace = pm.sample(model=explicit_crossed(data), chains=4, cores=1, random_seed=1, progressbar=False)
    actual, expected = (az.summary(tree, var_names=names, round_to="none") for tree in (fit.idata, trace))
    for name in ("mean", "sd"):
        error = np.hypot(actual[f"mcse_{name}"].to_numpy(), expected[f"mcse_{name}"].to_numpy())
        assert np.abs((actual[name].to_numpy() - expected[name].to_numpy()) / error).max() < 4
    abilities, ability_draws = birt.abilities(fit), trace["posterior"]["ability"]
    assert_allclose(abilities["ability"], ability_draws.mean(["chain", "draw"]), atol=0.06)
    assert_allclose(abilities["ability_sd"], ability_draws.std(["chain", "draw"]), atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ml", "nuts"])
def test_intervals_have_nominal_coverage_for_published_variances(method):
    rates = pd.DataFrame(measure_coverage(method))["covered"]
    assert_allclose(rates, 0.9, atol=3 * np.sqrt(0.9 * 0.1 / 231))
