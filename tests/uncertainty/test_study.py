"""The study's tables, compared with direct sums and refits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import optimize, stats
from scipy.special import expit, softmax

import bayesirt as birt
from tests.support import create_responses, load_dataset, simulate_logistic_frame
from tests.uncertainty.simulation import TRUE_STATISTICS, run_study, simulate_assessment

NODES = np.linspace(-8, 8, 801)


@pytest.fixture(scope="module")
def data():
    return simulate_assessment(1, 300, n_items=10, schools=15)


@pytest.fixture(scope="module")
def study(data):
    return run_study(data, calibration_size=200)


def compute_likelihood(data, items):
    p, scores = expit(np.outer(items["slope"], NODES) + items[["intercept"]].to_numpy()), data.to_wide()
    return np.exp((scores == 1).to_numpy() @ np.log(p) + (scores == 0).to_numpy() @ np.log1p(-p))


def compute_mean_posterior(likelihood, weight):
    def compute_prior(x):
        return softmax(-(((NODES - x[0]) / x[1]) ** 2) / 2)

    weight = weight / weight.sum()
    x = optimize.minimize(lambda x: -weight @ np.log(likelihood @ compute_prior(x)), [0, 1], tol=1e-7).x
    joint = likelihood * compute_prior(x)
    return weight @ (joint / joint.sum(axis=1, keepdims=True))


def compute_scaled_statistics(densities):
    pooled = np.mean(densities, axis=0)
    scale = 500 + 100 * (NODES - pooled @ NODES) / np.sqrt(pooled @ (NODES - pooled @ NODES) ** 2)
    return pd.DataFrame(
        {
            "mean": density @ scale,
            "sd": np.sqrt(density @ (scale - density @ scale) ** 2),
            "p10": np.interp(0.1, density.cumsum() - density / 2, scale),
        }
        for density in densities
    )


def test_estimates_match_direct_group_fits():
    study = run_study(load_dataset("pisa"), ["2PL"])
    data = load_dataset("pisa").dichotomise()
    likelihood, persons = compute_likelihood(data, study.fits["2PL"].items()), data.persons
    rows = persons.groupby("country").indices.values()
    expected = compute_scaled_statistics(
        [
            compute_mean_posterior(likelihood[indices], persons["weight"].to_numpy()[indices])
            for indices in rows
        ]
    )
    for statistic in expected:
        assert_allclose(study.by_model(statistic)["2PL"], expected[statistic], atol=0.02, rtol=0)


def test_sampling_errors_match_replicate_refits(data, study):
    items = study.fits["2PL"].items()
    fixed_study = run_study(data, ["2PL"], fixed=items[["slope", "intercept"]].to_dict())
    likelihood, persons = compute_likelihood(data, items), data.persons
    groups, weight = list(persons.groupby("country").indices.values()), persons["weight"].to_numpy()
    densities = [compute_mean_posterior(likelihood[rows], weight[rows]) for rows in groups]
    estimates, variance = compute_scaled_statistics(densities), 0
    for k, rows in enumerate(groups):
        schools = persons["school"].to_numpy()[rows]
        for school in np.unique(schools):
            dropped = compute_mean_posterior(likelihood[rows], weight[rows] * (schools != school))
            variance += (
                14
                / 15
                * (compute_scaled_statistics([*densities[:k], dropped, *densities[k + 1 :]]) - estimates) ** 2
            )
    for statistic in estimates:
        assert_allclose(
            fixed_study.standard_errors(statistic)["2PL"], np.sqrt(variance[statistic]), rtol=0.05
        )


def test_the_true_statistics_are_recovered():
    study = run_study(simulate_assessment(2, 1500))
    for statistic, expected in TRUE_STATISTICS.items():
        errors = (study.by_model(statistic)["2PL"] - expected) / study.standard_errors(statistic)["2PL"]
        assert errors.abs().max() < 3


def test_the_tables_agree_with_each_other(study):
    table, by_model = study.uncertainty("sd", ci_prob=0.95), study.by_model("sd")
    assert_allclose(table["composite"], by_model @ [2 / 3, 1 / 3])
    quantile = stats.t.ppf(0.975, 14 * (table["te"] / table["se"]) ** 4)
    assert_allclose(table["composite_upper"] - table["composite"], quantile * table["te"])
    assert (table["n"] == 300).all()
    single_model = study.uncertainty("sd", {"1PL": 0, "2PL": 1})
    assert_allclose(single_model["se"], study.standard_errors("sd")["2PL"])
    assert_allclose(single_model["me_bc"], 0)
    assert_allclose(study.weight_sensitivity("sd")["uniform", "composite"], by_model.mean(axis=1))
    criteria = study.criteria()
    assert criteria["n_parameters"].tolist() == [11, 20]
    assert_allclose(criteria["delta_ghp"], (criteria["aic"] - criteria["aic"].min()) / (2 * 1200 * 10))


def test_the_same_model_twice_has_no_model_error(data):
    for replication in ("refit", "reweight"):
        study = run_study(data, {"one": "2PL", "other": "2PL"}, replication=replication)
        assert_allclose(study.uncertainty("p90", "uniform")[["me", "me_bc"]], 0, atol=1e-5)


def test_reweighting_matches_estimate_on_the_plausible_values(data, study):
    fixed = study.fits["2PL"].items()[["slope", "intercept"]].to_dict()
    reweighted = run_study(data, ["2PL"], fixed=fixed, replication="reweight")
    values = reweighted.plausible_values("2PL").to_pandas().add_prefix("pv")
    expected = birt.estimate(data.with_persons(values), "pv*", "mean", by="country")
    assert_allclose(reweighted.by_model()["2PL"], expected["estimate"])
    assert_allclose(reweighted.standard_errors()["2PL"], expected["se"])
    assert_allclose(reweighted.by_model()["2PL"], study.by_model()["2PL"], atol=2.5, rtol=0)


def test_posterior_draws_give_the_estimates_and_errors_of_the_optimum(data, study):
    sampled = run_study(data, ["2PL"], "nuts", calibration_size=200, n_values=40)
    assert_allclose(sampled.by_model()["2PL"], study.by_model()["2PL"], atol=1, rtol=0)
    assert_allclose(sampled.standard_errors()["2PL"], study.standard_errors()["2PL"], rtol=0.05)
    assert_allclose(sampled.uncertainty()["me_bc"], 0)


@pytest.mark.parametrize("survey", [None, birt.Survey(cluster="school"), birt.Survey(weight="weight")])
def test_groups_have_equal_total_weight_in_the_calibration(data, survey):
    unequal = data.select(persons=np.arange(data.n_persons) >= 200).with_survey(survey)
    sample = run_study(unequal, ["1PL"], calibration_size=250).fits["1PL"].data
    weights = pd.Series(sample.design.weight).groupby(sample.persons["country"].to_numpy())
    assert weights.size().tolist() == [100, 250, 250, 250, 250, 250]
    assert_allclose(weights.sum(), weights.sum().mean())


def test_results_are_invariant_to_rescaling_one_countrys_weights(data, study):
    persons = data.persons
    inflated = data.with_persons(persons["weight"].mask(persons["country"] == "B", 1000 * persons["weight"]))
    assert_frame_equal(
        run_study(inflated, calibration_size=200).uncertainty(), study.uncertainty(), atol=1e-3
    )


def test_stacked_samples_keep_their_own_designs(data, study):
    stacked = birt.Responses.concat(data.split("country"), "part")
    errors = run_study(stacked, calibration_size=200).standard_errors()
    assert_allclose(errors, study.standard_errors(), rtol=0.05)


def test_multigroup_calibration_is_close_to_pooled_calibration(data, study):
    grouped = run_study(data, calibration_size=200, calibration="groups")
    assert len(grouped.fits["2PL"].population()) == 6
    assert_allclose(grouped.by_model(), study.by_model(), atol=1.5, rtol=0)


def test_partial_credit_is_kept_only_if_every_family_supports_it():
    timss = load_dataset("timss")
    assert run_study(timss, ["2PL", "GPCM"]).dichotomised == timss.item_ids[timss.max_score > 1].tolist()
    assert run_study(timss, ["Rasch", "GPCM"]).fits["GPCM"].data.max_score.max() == 2


def test_settings_apply_only_to_families_with_the_parameter(data):
    study = run_study(data, ["2PL", "3PL"], fixed={"guessing": 0})
    assert_allclose(study.by_model()["3PL"], study.by_model()["2PL"], atol=0.02, rtol=0)


def test_4plq_is_monotonic_under_ml():
    items = run_study(load_dataset("pisa"), ["4PLQ"]).fits["4PLQ"].items()
    assert (items["quadratic"].abs() <= items["slope"].abs() / 6 + 1e-9).all()


def test_targeted_booklets_do_not_shrink_group_differences():
    country = np.arange(4500) % 3
    theta = np.random.default_rng(1).normal(country - 1)
    frame = simulate_logistic_frame(2, len(theta), 20, 1.0, np.linspace(2, -2, 20), theta=theta)
    frame.iloc[country == 0, 10:] = frame.iloc[country == 2, :10] = np.nan
    data = create_responses(frame.assign(country=country))
    means = birt.scaling_study(data, "country", "1PL", "ml", calibration_size=None, seed=1).by_model()["1PL"]
    assert means[2] - means[0] == pytest.approx(100 * 2 / np.sqrt(1 + 2 / 3), abs=6)


@pytest.mark.parametrize("easy_shares", [(0.8, 0.6, 0.4, 0.2), (0.5, 0.5, 0.5, 0.5)])
def test_booklet_shares_do_not_bias_the_group_means(easy_shares):
    rng, country = np.random.default_rng(51), np.repeat(np.arange(4), 2500)
    ability = rng.normal(np.array([-1.2, -0.4, 0.4, 1.2])[country], 0.8)
    intercept = np.r_[np.linspace(2, 0.5, 8), -0.5, 0, 0.5, np.linspace(-0.5, -2, 8)]
    frame = simulate_logistic_frame(rng, len(ability), 19, 1.1, intercept, theta=ability)
    is_easy = rng.random(len(ability)) < np.take(easy_shares, country)
    frame.iloc[is_easy, 11:] = frame.iloc[~is_easy, :8] = np.nan
    actual = run_study(create_responses(frame.assign(country=country)), ["1PL"], calibration_size=None)
    means = np.bincount(country, ability) / 2500
    assert_allclose(actual.by_model()["1PL"], 500 + 100 * (means - ability.mean()) / ability.std(), atol=3)
    assert len(actual.fits["1PL"].population()) == (1 if np.ptp(easy_shares) == 0 else 4)


@pytest.mark.filterwarnings("ignore:.*Everyone has the same score")
@pytest.mark.parametrize("method", ["ml", pytest.param("map", marks=pytest.mark.slow)])
def test_item_constant_in_the_calibration_sample_does_not_affect_results(data, method):
    expected = run_study(data, ["2PL"], method, calibration_size=200)
    frame = data.to_wide().join(data.persons)
    is_calibrated = frame.index.isin(expected.fits["2PL"].data.person_ids)
    frame["q11"] = 1 * (is_calibrated | (np.arange(len(frame)) % 100 > 0))
    actual = run_study(create_responses(frame, survey=data.survey), ["2PL"], method, calibration_size=200)
    for statistic in ("mean", "sd"):
        assert_allclose(actual.by_model(statistic), expected.by_model(statistic), atol=0.5)
        assert_allclose(actual.standard_errors(statistic), expected.standard_errors(statistic), rtol=0.05)
