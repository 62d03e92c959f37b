"""The generic `Fit` interface on fits of `Crossed`."""

from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import bayesirt as birt
from tests.support import create_responses, load_dataset, load_reference
from tests.variance.support import (
    FIT_OPTIONS,
    compute_pupil_loglik,
    fit_austria,
    simulate_school_data,
    simulate_school_frame,
)


def test_abilities_are_calibrated_and_shrink_to_school_mean():
    data = simulate_school_data(1, 80, 15, 10, school=1.0, pupil=0.7)
    actual = birt.abilities(birt.Crossed(data, "school").fit("ml", **FIT_OPTIONS))
    unpooled = birt.abilities(birt.IRT(data, "Rasch").fit("ml", **FIT_OPTIONS))
    theta = data.persons["theta"] - data.persons["theta"].mean()
    assert np.std((actual["ability"] - theta) / actual["ability_sd"]) == pytest.approx(1, abs=0.12)
    assert np.std(actual["ability"] - theta) < 0.9 * np.std(unpooled["ability"] - theta)


@pytest.mark.parametrize("condition_on", [(), "side"])
def test_plausible_values_preserve_within_and_between_school_sds(condition_on):
    frame = simulate_school_frame(2, 200, 8, 12)
    frame["side"] = frame["theta"] + np.random.default_rng(0).normal(0, 3, len(frame)) > 0
    fit = birt.Crossed(create_responses(frame), "school").fit("ml", **FIT_OPTIONS)
    values = birt.plausible_values(fit, 10, condition_on, **FIT_OPTIONS).to_pandas().set_axis(frame.index)

    def compute_sds(table):
        by_school = table.groupby(frame["school"])
        return [np.mean(by_school.var()) ** 0.5, np.mean(by_school.mean().std())]

    assert_allclose(compute_sds(values), compute_sds(frame["theta"]), atol=0.05)
    if condition_on:
        difference, true_difference = (
            np.mean(scores[frame["side"]]) - np.mean(scores[~frame["side"]])
            for scores in (values, frame["theta"])
        )
        assert difference == pytest.approx(true_difference, abs=0.08)


def test_removing_the_survey_gives_the_unweighted_fit():
    frame = simulate_school_frame(3).assign(w=lambda frame: np.exp(frame["theta"]))
    data = create_responses(frame, survey=birt.Survey(weight="w", cluster="school"))
    expected, actual, weighted = (
        birt.Crossed(variant, "school").fit("ml", **FIT_OPTIONS)
        for variant in (create_responses(frame), data.with_survey(None), data)
    )
    assert_frame_equal(birt.variance_components(actual), birt.variance_components(expected))
    assert weighted.weighted
    assert not actual.weighted
    assert weighted.point["grand_intercept"] > actual.point["grand_intercept"] + 0.5


def test_pupils_and_schools_without_responses_do_not_affect_fit():
    frame = simulate_school_frame(4)
    nonrespondents = pd.DataFrame({"school": [0, 99, 99]})
    baseline, padded = (
        birt.Crossed(create_responses(table), "school").fit("ml", **FIT_OPTIONS)
        for table in (frame, pd.concat([nonrespondents, frame], ignore_index=True))
    )
    assert padded.criteria()["loglik"] == pytest.approx(baseline.criteria()["loglik"], abs=1e-3)
    empty = birt.school_effects(padded).loc[99]
    assert (empty["school_effect"], empty["n_pupils"]) == (0, 0)
    assert empty["school_effect_sd"] == pytest.approx(baseline.point["sd_school"][0], rel=1e-2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_loo_leaves_out_pupils_given_their_school():
    fit = fit_austria("nuts")
    tree = fit.idata_with(
        "log_likelihood", "log_prior", "prior", "posterior_predictive", draws=800, **FIT_OPTIONS
    )
    draw, data = tree["posterior"].isel(chain=1, draw=7), fit.data
    mean = draw["school_effect"].sel(school=data.persons["school"].to_numpy()).to_numpy()
    expected = compute_pupil_loglik(
        data.to_wide().to_numpy(), mean, draw["sd_pupil"].item(), draw["intercept"].values
    )
    assert_allclose(tree["log_likelihood"]["responses"][1, 7], expected, atol=2e-3)
    assert tree["posterior_predictive"]["responses"].mean() == pytest.approx(
        data.cells.score.mean(), abs=0.01
    )
    one_level = birt.Crossed(data, None).fit("ml", **FIT_OPTIONS)
    table = birt.compare({"one_level": one_level, "schools": fit}, progressbar=False)
    assert table.index[0] == "schools"
    assert table.loc["schools", "elpd"] == pytest.approx(az.loo(tree).elpd, abs=2)


@pytest.mark.slow
def test_prior_draws_follow_the_priors():
    model = birt.Crossed(
        simulate_school_data(5, 6, 4, 5), "school", priors={"sd_item": birt.Prior("HalfNormal", sigma=1)}
    )
    prior = model.prior_predictive(2000, seed=1)["prior"]
    assert (prior["sd_item"] ** 2).mean() == pytest.approx(1, rel=0.1)
    assert (prior["item_effect"] / prior["sd_item"]).std() == pytest.approx(1, rel=0.03)
    assert (prior["school_effect"] / prior["sd_school"]).std() == pytest.approx(1, rel=0.03)


def test_simulation_accepts_the_population_table():
    fit = fit_austria()
    fixed = fit.model.fix_parameters(fit.population()).fixed
    assert fixed == {
        name: {"all": fit.point[name][0]} for name in ("grand_intercept", "sd_pupil", "sd_school", "sd_item")
    }


def test_simulation_from_fit_preserves_school_and_item_effects():
    fit = fit_austria()
    simulated = fit.model.simulate(fit, seed=1)
    assert_allclose(simulated.items["true_intercept"], fit.items()["intercept"])
    persons = simulated.persons
    within = persons["true_ability"] - persons["school"].map(birt.school_effects(fit)["school_effect"])
    assert within.std() == pytest.approx(fit.point["sd_pupil"][0], rel=0.1)


@pytest.mark.parametrize("school", ["school", ["half", "school"], None])
def test_loaded_fit_matches_original(school, tmp_path):
    frame = simulate_school_frame(6).assign(
        half=lambda frame: np.where(frame["school"] < 15, "north", "south")
    )
    data = create_responses(frame)
    fit = birt.Crossed(data, school, predictors="half").fit("ml", **FIT_OPTIONS)
    for persons in (True, False):
        fit.save(tmp_path / "fit.nc", persons=persons)
        loaded = birt.load(tmp_path / "fit.nc")
        assert_frame_equal(birt.variance_components(loaded), birt.variance_components(fit))
        # A file saved with `persons=False` omits the school effects.
        if persons or not school:
            assert_frame_equal(birt.abilities(loaded, data=data), birt.abilities(fit))
        if persons and school:
            assert_allclose(*(birt.school_effects(result)["school_effect_sd"] for result in (loaded, fit)))


def test_format_1_file_loads():
    fit = birt.load(Path(__file__).parents[1] / "saved" / "crossed_format_1.nc")
    expected = load_reference("pisa_math_crossed_covariates")["lme4"]["sd"]["item"] ** 2
    assert birt.variance_components(fit).loc["item", "variance"] == pytest.approx(expected, rel=0.02)
    assert_allclose(
        birt.abilities(fit)["ability"], birt.abilities(fit_austria("ml", True))["ability"], atol=2e-3
    )
    assert fit.model.fit("ml", **FIT_OPTIONS).criteria()["loglik"] == pytest.approx(
        fit.criteria()["loglik"], abs=0.02
    )


@pytest.mark.slow
def test_pymc_samples_unmodified_model():
    model = birt.Crossed(load_dataset("pisa_math"), "school")
    trace = pm.sample(1500, tune=300, model=model.pymc, chains=2, cores=1, random_seed=1, progressbar=False)
    tables = [birt.variance_components(fit)["share"] for fit in (birt.Fit(model, trace), fit_austria("nuts"))]
    assert_allclose(*tables, atol=0.015)
