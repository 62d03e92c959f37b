"""The constrained mixture Rasch model against sirt, brute force and plain PyMC."""

from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from scipy.special import expit, log_softmax, logsumexp, softmax

import bayesirt as birt
from bayesirt._backend import compile_graph
from bayesirt.errors import collect_warnings
from bayesirt.estimation import find_optimum
from bayesirt.estimation.estimators import find_posterior_mode, select_estimator
from bayesirt.estimation.multistart import MultiStart, RaschMultiStart
from bayesirt.estimation.multistart.base import create_objective
from bayesirt.inference import Density
from models.mixture import explicit_mixture
from tests.estimation.test_posterior import assert_same_posterior
from tests.standards.simulation import (
    LOCATION,
    SHARE,
    compute_log_joint,
    compute_log_likelihoods,
    compute_numerical_gradient,
    compute_total_loglik,
    fit_mixture,
    simulate_class_data,
    simulate_class_frame,
)
from tests.support import create_responses, load_dataset, load_reference

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


@pytest.mark.parametrize("k", range(1, 6))
def test_ml_reaches_the_optimum_of_sirt(k):
    expected, fit = load_reference(f"fims_cmrm{k}"), fit_mixture("fims", k)
    assert fit.criteria()["loglik"] == pytest.approx(expected["loglik"], abs=1e-3)
    assert fit.criteria()["n_parameters"] == expected["n_parameters"]
    classes, difficulty = birt.classes(fit), fit.items()["difficulty"]
    np.testing.assert_allclose(classes["share"], expected["class_sizes"], atol=2e-3)
    np.testing.assert_allclose(classes["location"] - difficulty.mean(), expected["locations"], atol=0.01)
    np.testing.assert_allclose(
        difficulty - difficulty.mean(), list(expected["difficulties"].values()), atol=1e-3
    )
    assert classes["share"] @ classes["location"] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("seed", "starts"), [(2, 0), (3, 5), (None, 20)])
def test_optimum_is_invariant_to_seed_and_starts(seed, starts):
    fit = birt.MixtureRasch(load_dataset("fims"), 5, starts=starts).fit("ml", seed=seed)
    assert fit.criteria()["loglik"] == pytest.approx(load_reference("fims_cmrm5")["loglik"], abs=1e-3)


@pytest.mark.slow
def test_partial_credit_with_half_slopes_missing_values_and_predictors():
    timss = load_dataset("timss")
    scores = timss.to_wide().mask(np.random.default_rng(0).random((timss.n_persons, timss.n_items)) < 0.15)
    data = birt.Responses.from_wide(scores.join(timss.persons), "M0*")
    fixed = {"slope": dict.fromkeys(data.item_ids[data.max_score > 1], 0.5)}
    fit = birt.MixtureRasch(data, 3, predictors="country", fixed=fixed).fit("ml", seed=1)
    group_code = data.grouping("country")[0][:, None]
    shift = np.append(0, fit.coefficients()["coefficient"])
    log_shares = log_softmax(np.log(fit.point["base_share"]) + group_code * shift, axis=1)
    assert fit.criteria()["loglik"] == pytest.approx(compute_total_loglik(fit, log_shares), abs=1e-6)
    assert fit.criteria()["n_parameters"] == data.max_score.sum() + 6
    np.testing.assert_allclose(birt.classes(fit)["share"], np.exp(log_shares).mean(axis=0))
    np.testing.assert_allclose(
        birt.classify(fit)[[1, 2, 3]], softmax(compute_log_joint(fit, log_shares), axis=1)
    )
    # The graph, with the kernel's gradient, finds the optimum and Hessian of the sufficient statistics.
    optimum = find_optimum(fit.model, "ml")
    graph_mode = optimum.find_mode(optimum.mode.point).mode
    assert graph_mode.value == pytest.approx(optimum.mode.value, abs=1e-5)
    np.testing.assert_allclose(optimum.mode.precision, graph_mode.precision, atol=0.02)


@pytest.mark.parametrize(
    ("model_class", "estimator_class"),
    [
        (birt.MixtureRasch, RaschMultiStart),
        (birt.LatentClass, MultiStart),
        (birt.UnconstrainedMixtureRasch, MultiStart),
    ],
)
@pytest.mark.parametrize("class_count", [1, 2])
def test_estimator_is_selected_from_the_parts(model_class, estimator_class, class_count):
    assert (
        type(select_estimator(model_class(load_dataset("lsat"), class_count).replace_parts()))
        is estimator_class
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"classes": 1}, {"predictors": "age"}, {"fixed": {"difficulty": {"q1": 0}, "slope": {"q2": 0.5}}}],
)
def test_fast_path_evaluates_no_density_and_matches_the_general_graph(options, monkeypatch):
    frame = simulate_class_frame(5, 800, 12).assign(age=np.arange(800) % 7)
    model = birt.MixtureRasch(create_responses(frame), **{"classes": 3} | options)
    with monkeypatch.context() as patch:
        patch.setattr(Density, "__init__", lambda *_, **__: pytest.fail("A density was compiled."))
        actual = find_optimum(model, "ml")
    objective = create_objective(model, "ml", {})
    expected = objective.find_mode(objective.find_approximate_mode()).mode
    assert actual.mode.value == pytest.approx(expected.value, abs=1e-4)
    np.testing.assert_allclose(actual.mode.point, expected.point, atol=2e-3)
    np.testing.assert_allclose(actual.mode.normal.sd, expected.normal.sd, rtol=5e-3)


@pytest.mark.parametrize("model_class", [birt.MixtureRasch, birt.LatentClass])
def test_predictors_do_not_affect_one_class(model_class):
    data = create_responses(simulate_class_frame(5, 300, 6).assign(age=np.arange(300) % 7))
    actual, expected = (model_class(data, 1, predictors=names).fit("map", seed=1) for names in ("age", ()))
    pd.testing.assert_frame_equal(actual.items(), expected.items(), atol=1e-4)


def test_standard_errors_match_sandwich_estimator():
    data = load_dataset("fims").select(items=load_dataset("fims").item_ids[:7])
    fit = birt.MixtureRasch(data, 2).fit("ml", seed=1)
    scores, count = np.unique(data.to_wide().to_numpy(), axis=0, return_counts=True)

    def compute_pattern_loglik(x):
        share, spacing = x[-2:]
        location = np.array([share - 1, share]) * spacing
        joint = compute_log_likelihoods(scores, np.ones(7), x[:-2, None], location) + np.log(
            [share, 1 - share]
        )
        return logsumexp(joint, axis=1)

    x = np.r_[fit.point["difficulty"], fit.point["share"][0], np.diff(fit.point["location"])]
    inverse_hessian = np.linalg.inv(
        compute_numerical_gradient(lambda y: compute_numerical_gradient(compute_pattern_loglik, y) @ count, x)
    )
    se = np.sqrt((inverse_hessian @ compute_numerical_gradient(compute_pattern_loglik, x)) ** 2 @ count)
    actual = [*fit.items()["difficulty_sd"], birt.classes(fit)["share_sd"][1]]
    np.testing.assert_allclose(actual, se[:8], rtol=2e-3)
    assert not np.allclose(actual, np.sqrt(-np.diag(inverse_hessian))[:8], rtol=0.02)


def test_weights_equal_duplicated_rows():
    frame = simulate_class_frame(2, 600).assign(weight=np.tile([1, 2], 300))
    weighted = birt.MixtureRasch(create_responses(frame, survey=birt.Survey(weight="weight")), 3).fit("ml")
    copies = create_responses(frame.loc[frame.index.repeat(frame["weight"])].reset_index(drop=True))
    for name, values in birt.MixtureRasch(copies, 3).fit("ml").point.items():
        np.testing.assert_allclose(weighted.point[name], values, atol=1e-4)


def test_posterior_density_matches_explicit_model():
    data = simulate_class_data(3, 200, 8)
    model, explicit = birt.MixtureRasch(data, 3), explicit_mixture(data, 3)
    actual_density, expected_density = (
        Density(find_posterior_mode(model).graph, "numpy"),
        compile_graph(explicit.value_vars, [explicit.logp()]),
    )
    differences = []
    for x in np.random.default_rng(0).normal(0, 0.7, (3, 12)):
        log_odds = np.append(0, x[8:10])
        point = {
            "intercept": x[:8],
            "share_simplex__": (log_odds - log_odds.mean())[:2],
            "spacing_log__": x[10:],
        }
        differences.append(
            actual_density(x)[0] - expected_density(*(point[value.name] for value in explicit.value_vars))[0]
        )
    assert np.ptp(differences) < 1e-8


@pytest.mark.parametrize("method", ["nuts", "advi", "map"])
def test_the_bayesian_methods_recover_the_classes(method):
    fit = fit_mixture("simulated", 3, method)
    classes = birt.classes(fit)
    assert (abs(classes["share"] - SHARE) < 3 * classes["share_sd"]).all()
    assert (abs(classes["location"] - LOCATION + SHARE @ LOCATION) < 3 * classes["location_sd"]).all()
    assert (np.diff(fit.get_values("location")) > 0).all()
    np.testing.assert_allclose(
        classes["share_sd"], birt.classes(fit_mixture("simulated", 3))["share_sd"], rtol=0.15
    )
    for name in ("share", "location"):
        # An approximation has one chain, and R-hat needs several.
        chains = xr.DataArray(fit.get_values(name).reshape(4, -1, 3), dims=("chain", "draw", "class"))
        assert az.rhat(chains).max() < 1.01


@pytest.mark.slow
def test_nuts_matches_explicit_model_and_pymc_sampler(monkeypatch):
    monkeypatch.setattr("bayesirt.standards.classification.choose_draw_count", lambda fit: fit.n_draws)
    data = simulate_class_data(3, 400, 12)
    model = birt.MixtureRasch(data, 3)
    fit, options = model.fit(seed=1, progressbar=False), {"chains": 4, "random_seed": 1, "progressbar": False}
    explicit = pm.sample(model=explicit_mixture(data, 3), **options)
    assert_same_posterior(fit.idata, explicit, ["share", "location", "intercept"])
    membership = explicit["posterior"]["membership"].mean(("chain", "draw"))
    np.testing.assert_allclose(birt.classify(fit)[[1, 2, 3]], membership, atol=0.03)
    wrapped = birt.Fit(model, pm.sample(model=model.pymc, **options))
    assert_same_posterior(fit.idata, wrapped.idata, ["share", "location", "intercept"])


def test_fixed_items_identify_the_scale():
    truth = np.linspace(-1.5, 1.5, 20) + 2
    fit = birt.MixtureRasch(simulate_class_data(1), 3, fixed={"difficulty": truth}).fit("ml")
    np.testing.assert_allclose(fit.point["location"], LOCATION + 2, atol=0.1)
    assert fit.criteria()["n_parameters"] == 5


@pytest.mark.parametrize("name", ["share", "location"])
def test_fixed_class_parameters_are_unchanged(name):
    values = {"share": SHARE, "location": LOCATION}[name]
    fit = birt.MixtureRasch(simulate_class_data(1), 3, fixed={name: values}).fit("ml")
    np.testing.assert_allclose(birt.classes(fit)[name], values)
    assert fit.criteria()["loglik"] == pytest.approx(compute_total_loglik(fit))
    assert 0 < fit_mixture("simulated", 3).criteria()["loglik"] - fit.criteria()["loglik"] < 5


def test_simulation_follows_the_given_values():
    model = birt.MixtureRasch(simulate_class_data(1, 20_000, 6), 3)
    simulated = model.simulate({"location": LOCATION, "share": SHARE, "difficulty": 0.5}, seed=1)
    by_class = simulated.to_wide().mean(axis=1).groupby(simulated.persons["true_class"])
    np.testing.assert_allclose(by_class.size() / 20_000, SHARE, atol=0.01)
    np.testing.assert_allclose(by_class.mean(), expit(LOCATION - 0.5), atol=0.01)
    fit = fit_mixture("fims", 3)
    assert fit.model.simulate(fit, seed=1).to_wide().mean().corr(fit.data.to_wide().mean()) > 0.999


def test_prior_draws_match_specified_priors():
    priors = {"share": birt.Prior("Beta", alpha=2, beta=2), "spacing": birt.Prior("Gamma", alpha=4, beta=2)}
    model = birt.MixtureRasch(simulate_class_data(1, 20, 6), 3, priors=priors)
    assert "share ~ Dirichlet(2)" in repr(model)
    prior = model.prior_predictive(500, seed=1)["prior"]
    assert stats.kstest(prior["share"][0, :, 0], stats.beta(2, 4).cdf).pvalue > 0.01
    assert stats.kstest(np.diff(prior["location"][0]).ravel(), stats.gamma(4, scale=0.5).cdf).pvalue > 0.01


def test_loo_and_scoring():
    fit = fit_mixture("simulated", 3)
    table = birt.compare({"three": fit, "Rasch": birt.IRT(fit.data, "Rasch").fit("ml", seed=1)}, draws=400)
    assert table.index[0] == "three"
    assert table["elpd"]["three"] == pytest.approx(-fit.criteria()["aic"] / 2, abs=15)
    posterior, location = softmax(compute_log_joint(fit), axis=1), fit.point["location"]
    eap = birt.abilities(fit)
    np.testing.assert_allclose(eap["ability"], posterior @ location, atol=1e-9)
    np.testing.assert_allclose(
        eap["ability_sd"] ** 2, posterior @ location**2 - eap["ability"] ** 2, atol=1e-9
    )
    values = birt.plausible_values(fit, 50, seed=1)
    assert float(values.std()) == pytest.approx(fit.population()["sd"].item(), abs=0.02)
    assert stats.pearsonr(values.mean("pv"), eap["ability"]).statistic > 0.99


def test_too_many_classes_warn_and_get_no_cut():
    with pytest.warns(birt.FitWarning) as warning_records:
        fit = birt.MixtureRasch(load_dataset("fims"), 7).fit("ml", seed=1)
    assert any(
        "coincide" in str(record.message) or "are empty" in str(record.message) for record in warning_records
    )
    classes = birt.classes(fit)
    assert classes["cut"][classes["location"].diff(-1).abs() < 0.01].isna().all()
    assert classes["cut"].isna().sum() > 1


def test_a_class_of_zero_scorers_warns_and_keeps_the_errors_of_the_shares():
    frame = simulate_class_frame(1)
    frame.iloc[:150, :20] = 0
    with collect_warnings() as messages:
        lowest = birt.classes(birt.MixtureRasch(create_responses(frame), 4).fit("ml")).loc[1]
    assert "determine 'spacing[2]'." in messages[0] and "no finite location" in messages[1]
    assert lowest["share"] == pytest.approx(0.075, abs=0.003)
    assert lowest["share_sd"] == pytest.approx(np.sqrt(0.075 * 0.925 / 2000), rel=0.1)


def test_constant_items_and_persons_without_responses():
    frame = simulate_class_frame(4, 500, 10).assign(q1=1.0)
    frame.iloc[:3, :10] = np.nan
    with collect_warnings() as messages:
        fit = birt.MixtureRasch(create_responses(frame), 2).fit("ml")
    assert "Everyone has the same score on the items 'q1'" in messages[0]
    reduced_fit = birt.MixtureRasch(create_responses(frame.iloc[3:].drop(columns="q1")), 2).fit("ml")
    np.testing.assert_allclose(fit.point["location"], reduced_fit.point["location"], atol=1e-4)
    np.testing.assert_allclose(birt.classify(fit).loc[0, [1, 2]], fit.point["share"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 4}, "at most 3 classes"),
        ({"classes": 0}, "at least 1"),
        ({"classes": 2.5}, "whole number"),
        ({"starts": -1}, "`starts`"),
        ({"fixed": {"share": {1: 0.3}}}, "all 2 classes"),
        ({"fixed": {"share": [0.5, 0.6]}}, "sum to 1"),
        ({"fixed": {"location": [1, 0]}}, "must increase"),
        ({"fixed": {"guessing": 0}}, "does not have"),
        ({"priors": {"share": birt.Prior("Beta", alpha=1, beta=2)}}, "Dirichlet"),
        ({"priors": {"spacing": birt.Prior("Normal", mu=0, sigma=1)}}, "outside its range"),
        ({"grid": birt.Grid(-1, 1, 8)}, "does not apply"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.MixtureRasch(load_dataset("lsat"), **{"classes": 2} | options)


def test_a_calibration_classifies_new_persons(tmp_path):
    data = load_dataset("fims")
    fit = birt.MixtureRasch(data, 3, predictors="country").fit("ml", seed=1)
    fit.save(tmp_path / "fit.nc", persons=False)
    loaded = birt.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(birt.classify(loaded, data=data), birt.classify(fit))
    pd.testing.assert_frame_equal(
        birt.classes(loaded), birt.classes(fit).drop(columns=["modal_share", "acp"])
    )


@pytest.mark.parametrize("name", ["mixture_rasch", "latent_class", "unconstrained_mixture"])
def test_format_1_file_loads(name):
    fit = birt.load(SAVED_DIRECTORY / f"{name}_format_1.nc")
    refit = fit.model.fit("ml")
    assert refit.criteria()["loglik"] == pytest.approx(fit.criteria()["loglik"], abs=0.01)
    np.testing.assert_allclose(birt.classify(fit), birt.classify(refit), atol=0.01)
