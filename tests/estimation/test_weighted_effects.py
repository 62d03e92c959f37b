"""Random effects under a survey: the multilevel pseudo-likelihood and its design-based errors."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import bayesirt as birt
from bayesirt.estimation.level_weights import compute_level_weights, find_sampled_levels
from tests.estimation.multilevel_reference import (
    SCHOOLS,
    build_school_loglik,
    differentiate_function,
    get_errors,
    get_estimates_and_errors,
    simulate_multilevel_frame,
)
from tests.support import create_responses
from tests.variance.support import FIT_OPTIONS, simulate_school_frame

CLUSTERED, UNCLUSTERED = birt.Survey(weight="w", cluster="school"), birt.Survey(weight="w")
POPULATION = {"grand_intercept": 0.0, "sd_pupil": 0.9, "sd_school": 0.6}
DIFFICULTY = np.linspace(-1.5, 1.5, 10)


def draw_informative_sample(seed, survey=CLUSTERED):
    """Sample about 90 schools, and 20 pupils in each. Both stages favour low abilities."""
    rng = np.random.default_rng(seed)
    effect = rng.normal(0, POPULATION["sd_school"], 150)
    school_probability = np.where(effect < 0, 0.9, 0.3)
    school = np.flatnonzero(rng.random(150) < school_probability).repeat(20)
    is_low = rng.random(len(school)) < 0.6
    residual = np.abs(rng.normal(0, POPULATION["sd_pupil"], len(school))) * np.where(is_low, -1, 1)
    scores = rng.random((len(school), 10)) < expit((effect[school] + residual)[:, None] - DIFFICULTY)
    weight = 1 / (school_probability[school] * np.where(is_low, 0.6, 0.4))
    frame = pd.DataFrame(scores * 1, columns=[f"q{k}" for k in range(10)])
    return create_responses(frame.assign(school=school, w=weight, true_effect=effect[school]), survey=survey)


def test_estimates_and_errors_match_nested_quadrature():
    frame, rng = simulate_multilevel_frame(1, 60, 15, item_count=4), np.random.default_rng(0)
    frame["w"] = rng.lognormal(0, 0.7, 60)[frame["school"]] * rng.uniform(1, 2, 900)
    fit = birt.IRT(create_responses(frame, survey=CLUSTERED), "2PL", formula=SCHOOLS).fit("ml", **FIT_OPTIONS)
    school_means = frame.groupby("school")["w"].mean().to_numpy()
    compute_loglik = build_school_loglik(frame, frame["w"] / school_means[frame["school"]])
    (point, errors), weights = get_estimates_and_errors(fit), school_means / school_means.mean()
    compute_scores = differentiate_function(compute_loglik)
    influence = np.linalg.solve(
        differentiate_function(compute_scores)(point) @ weights, compute_scores(point) * weights
    )
    assert fit.criteria()["loglik"] == pytest.approx(compute_loglik(point) @ weights, abs=0.2)
    assert np.abs(influence.sum(axis=1) / errors).max() < 0.03
    assert_allclose(errors, np.sqrt(60 * influence.var(axis=1, ddof=1)), rtol=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("survey", [CLUSTERED, UNCLUSTERED])
def test_intervals_cover_under_informative_sampling(survey):
    z_scores, effect_z_scores = [], []
    for seed in range(100):
        data = draw_informative_sample(seed, survey)
        model = birt.Crossed(data, "school", fixed={"sd_item": 10})
        fit = model.fit("ml", draws=10, **FIT_OPTIONS)
        estimates, errors = fit.point, get_errors(fit)
        z_sds = [(estimates[name] - POPULATION[name]) / errors[name] for name in ("sd_pupil", "sd_school")]
        z_scores.append(
            np.concatenate([*z_sds, (estimates["difficulty"] - DIFFICULTY) / errors["difficulty"]])
        )
        true_effects = data.persons.groupby("school")["true_effect"].first()
        effect_z_scores += [*(estimates["school_effect"] - true_effects) / errors["school_effect"]]
    is_covered = np.abs(z_scores) < 1.645
    coverage = [
        *is_covered.mean(axis=0)[:2],
        is_covered[:, 2:].mean(),
        np.mean(np.abs(effect_z_scores) < 1.645),
    ]
    assert_allclose(coverage, 0.9, atol=0.07)


def test_weights_remove_the_bias_of_informative_sampling():
    data = draw_informative_sample(0)
    weighted, unweighted = (
        birt.Crossed(d, "school").fit("ml", **FIT_OPTIONS) for d in (data, data.with_survey(None))
    )
    assert abs(weighted.point["difficulty"].mean()) < 0.15 < 0.3 < unweighted.point["difficulty"].mean()
    # The error of a school's effect does not depend on the school's weight.
    errors = pd.Series(get_errors(weighted)["school_effect"])
    is_heavy = data.persons.groupby("school")["true_effect"].first().to_numpy() > 0
    assert errors[is_heavy].mean() == pytest.approx(errors[~is_heavy].mean(), rel=0.1)
    assert errors.mean() == pytest.approx(get_errors(unweighted)["school_effect"].mean(), rel=0.1)


def test_raw_draws_include_the_conditional_variance_of_the_effects():
    data = create_responses(simulate_school_frame(1), survey=birt.Survey(cluster="school"))
    raw, expected = (
        birt.Crossed(variant, "school").fit("ml", **FIT_OPTIONS).idata[group]["school_effect"]
        for variant, group in ((data, "posterior_raw"), (data.with_survey(None), "posterior"))
    )
    assert_allclose(raw.std(["chain", "draw"]), expected.std(["chain", "draw"]), rtol=0.15)


def test_random_items_have_the_design_errors_of_fixed_items():
    data = draw_informative_sample(1)
    random, fixed = (
        birt.IRT(data, "Rasch", formula=formula).fit("ml", **FIT_OPTIONS)
        for formula in ("difficulty ~ (1 | item)", None)
    )
    unweighted = birt.IRT(data.with_survey(None), "Rasch", formula="difficulty ~ (1 | item)").fit(
        "ml", **FIT_OPTIONS
    )
    for name in ("difficulty", "sd"):
        assert_allclose(get_errors(random)[name], get_errors(fixed)[name], rtol=0.05)
    # The items are no part of the sample of persons.
    name = "sd_item_difficulty"
    assert get_errors(random)[name] == pytest.approx(get_errors(unweighted)[name], rel=0.07)


def test_variance_of_zero_keeps_an_interval():
    frame = simulate_school_frame(0, school=0.0)
    frame["school"] = frame.filter(like="q").sum(axis=1).rank(method="first").astype(int) % 30
    fit = birt.Crossed(
        create_responses(frame.assign(w=1 + frame["school"] % 3), survey=CLUSTERED), "school"
    ).fit("ml", **FIT_OPTIONS)
    row = birt.variance_components(fit).loc["school"]
    assert row["variance"] == row["variance_lower"] == 0 < 0.001 < row["variance_upper"] < 0.1


def test_levels_take_the_mean_weight_of_their_persons():
    frame = simulate_school_frame(2, n_schools=4, size=10, n_items=3).assign(w=np.repeat([1, 3, 5, 7], 10))
    data = create_responses(frame.assign(country=frame["school"] // 2), survey=CLUSTERED)
    model = birt.IRT(data, "Rasch", formula=[SCHOOLS, "difficulty ~ (1 | item) + (1 | item:country)"])
    assert_allclose(compute_level_weights(model), [0.25, 0.75, 1.25, 1.75, 1, 1, 1, *[0.5, 1.5] * 3])
    assert find_sampled_levels(model).tolist() == [True] * 4 + [False] * 9


@pytest.mark.slow
@pytest.mark.parametrize("survey", [CLUSTERED, UNCLUSTERED])
@pytest.mark.parametrize("formula", [None, [SCHOOLS, "difficulty ~ (1 | item)"]])
def test_nuts_agrees_with_ml(formula, survey):
    data = draw_informative_sample(2, survey)
    model = birt.IRT(data, "Rasch", formula=formula) if formula else birt.Crossed(data, "school")
    sampled, optimum = model.fit(draws=500, **FIT_OPTIONS), model.fit("ml", **FIT_OPTIONS)
    names = (
        ["sd", "sd_school_ability", "school_ability_effect"]
        if formula
        else ["sd_pupil", "sd_school", "school_effect"]
    )
    for name in [*names, "difficulty"]:
        draws, errors = sampled.get_values(name), get_errors(optimum)[name]
        assert np.abs((draws.mean(axis=0) - optimum.point[name]) / errors).max() < 0.4, name
        assert_allclose(draws.std(axis=0), errors, rtol=0.15, err_msg=name)


def test_crossed_fit_of_the_first_release_stays_unweighted(tmp_path):
    fit = birt.load(Path(__file__).parents[1] / "saved" / "crossed_survey_format_1.nc")
    fit.save(tmp_path / "fit.nc")
    for loaded in (fit, birt.load(tmp_path / "fit.nc")):
        assert loaded.data.survey is not None
        assert not loaded.weighted
        assert not loaded.criteria().attrs["weighted"]
        assert "weighted" not in repr(loaded)
