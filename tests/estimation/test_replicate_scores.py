"""The block low-rank corrections of models without sparse scores, against the dense ones."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import linalg
from scipy.special import expit

import bayesirt as birt
from bayesirt import validation
from bayesirt.estimation import find_optimum, objective, sandwich, user_graph
from bayesirt.estimation.corrections import compute_pattern_scores
from bayesirt.estimation.low_rank_sandwich import Meat, build_marginal_sandwich
from bayesirt.estimation.replicate_scores import ReplicateScores
from bayesirt.inference.block_low_rank import approximate_block_low_rank
from benchmarks.workloads import draw_responses
from tests.estimation.test_many_parameters import FIT_OPTIONS
from tests.inference.problems import compute_covariance, make_block_precision, make_blocks

SURVEY = birt.Survey(weight="weight", cluster="school", stratum="stratum")
SCHOOL_FORMULA = "ability ~ x + (1 | school)"


def simulate_schools(person_count, item_count, seed=0, slope_sd=0.2, dimension_sd=0.0, share=0.5):
    """Return schools of 20 persons. `dimension_sd` separates the abilities for the odd and the even items."""
    item_rng, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    slope, intercept = item_rng.lognormal(0, slope_sd, item_count), item_rng.normal(0, 0.8, item_count)
    school, x = np.arange(person_count) // 20, rng.normal(size=person_count)
    ability = rng.normal(0, 0.5, person_count)[school] + rng.normal(0.2 * x)
    abilities = rng.normal(ability[:, None], dimension_sd, (person_count, 2))[:, np.arange(item_count) % 2]
    probability = expit(slope * abilities + intercept)
    frame = draw_responses(rng, probability, rng.random(probability.shape) < share)
    weight = rng.lognormal(0, 0.3, person_count) * rng.lognormal(0, 0.3, person_count)[school]
    return birt.Responses.from_wide(
        frame.assign(x=x, weight=weight, school=school, stratum=school // 4), "i*"
    )


def build_custom_model(data):
    with pm.Model(coords={"item": data.item_ids}) as pymc_model:
        slope, intercept = (
            pm.LogNormal("slope", 0, 0.5, dims="item"),
            pm.Normal("intercept", 0, 2, dims="item"),
        )
        birt.ItemResponses("responses", data, "2PL", slope=slope, intercept=intercept)
    return birt.CustomModel(pymc_model)


def build_two_dimensions(data):
    return birt.Multidimensional(data, {"even": data.item_ids[::2], "odd": data.item_ids[1::2]})


def assert_errors_match_dense(monkeypatch, model, tolerance):
    expected = model.fit("ml", **FIT_OPTIONS).idata["standard_error"]
    monkeypatch.setattr(objective, "_MAX_DENSE_SIZE", dict.fromkeys(objective._MAX_DENSE_SIZE, 0))
    fit = model.replace().fit("ml", **FIT_OPTIONS)
    for name, errors in fit.idata["standard_error"].data_vars.items():
        assert_allclose(errors, expected[name], rtol=tolerance, atol=1e-9, err_msg=name)
    assert_allclose(fit.get_values("intercept").std(axis=0), expected["intercept"], rtol=0.2)


@pytest.mark.parametrize(("count", "tolerance"), [(400, 1e-9), (200, 0.3)])
def test_weight_perturbations_give_the_variance_of_a_total(count, tolerance):
    rng = np.random.default_rng(0)
    design = birt.Survey(weight="weight").design(pd.DataFrame({"weight": rng.lognormal(size=400)}))
    values = rng.normal(size=(400, 3))
    changes = np.array([*design.refine_jackknife().iterate_weight_perturbations(count)]) @ values
    assert_allclose(np.sum(changes**2, axis=0), np.diag(design.total_covariance(values)), rtol=tolerance)


def test_marginal_sandwich_matches_dense_algebra():
    sizes, rng = [2] * 40 + [1] * 30, np.random.default_rng(0)
    blocks, is_integrated = make_blocks(sizes), np.arange(110) >= 80
    normal = approximate_block_low_rank(np.ones(110), make_block_precision(0, sizes, [0.05, 3]), blocks)
    scores, sd_ratio = rng.normal(0, 5, (6, 110)), rng.uniform(0.5, 2, 110)
    actual = build_marginal_sandwich(
        normal, blocks, Meat([(scores, scores)], 6, np.zeros_like), is_integrated, sd_ratio
    )

    covariance = compute_covariance(normal)
    deviations = scores[:, :80] @ covariance[:80]
    conditional = sd_ratio[80:, None] * linalg.inv(linalg.inv(covariance)[80:, 80:]) * sd_ratio[80:]
    expected = deviations.T @ deviations + linalg.block_diag(np.zeros((80, 80)), conditional)
    assert_allclose(compute_covariance(actual), expected, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_model",
    [
        lambda data: birt.IRT(data, "Rasch"),
        build_custom_model,
        build_two_dimensions,
        lambda data: birt.Multidimensional(data, {"odd": data.item_ids[1::2]}, "bifactor"),
    ],
)
def test_replicate_gradients_give_the_design_covariance_of_the_scores(build_model):
    model = build_model(simulate_schools(800, 16, dimension_sd=0.8, share=0.9).with_survey(SURVEY))
    result = find_optimum(model, "ml")
    normal, model_data = result.mode.normal, model.model_data
    rows = normal.whiten_gradient(np.vstack([*ReplicateScores(result, normal.centre).iterate_rows()]))
    scores = compute_pattern_scores(result, normal)[model_data.plan.pattern]
    assert_allclose(rows.T @ rows, model_data.compute_total_covariance(scores), atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("build_model", [build_custom_model, build_two_dimensions])
def test_survey_errors_match_the_dense_sandwich(monkeypatch, build_model):
    model = build_model(simulate_schools(2400, 110, dimension_sd=0.6, share=0.3).with_survey(SURVEY))
    assert_errors_match_dense(monkeypatch, model, 0.08)


@pytest.mark.slow
@pytest.mark.parametrize("has_random_items", [False, True])
def test_survey_errors_of_random_effects_match_the_dense_sandwich(monkeypatch, has_random_items):
    data = simulate_schools(3000, 40, slope_sd=0).with_survey(SURVEY)
    formula = [SCHOOL_FORMULA, "difficulty ~ (1 | item)"][: 1 + has_random_items]
    monkeypatch.setattr(sandwich, "_MAX_SMALL_COORDINATE_COUNT", 10)
    assert_errors_match_dense(monkeypatch, birt.IRT(data, "Rasch", formula=formula), 0.08)


@pytest.mark.slow
@pytest.mark.parametrize("formula", [None, SCHOOL_FORMULA])
def test_errors_with_estimated_anchors_match_the_dense_hessian(monkeypatch, formula):
    anchors = birt.IRT(simulate_schools(400, 60).select(items=[f"i{k}" for k in range(1, 21)]))
    model = birt.IRT(
        simulate_schools(1200, 60, seed=1), anchors=anchors.fit("ml", **FIT_OPTIONS), formula=formula
    )
    monkeypatch.setattr(validation, "MAX_DENSE_PARAMETERS", 0)
    assert_errors_match_dense(monkeypatch, model, 0.07)


@pytest.mark.slow
def test_grouped_boundary_trials_find_the_slopes_at_zero(monkeypatch):
    frame = simulate_schools(600, 30, share=1).to_wide().filter(regex=r"^i\d")
    frame.iloc[:, :5] = 1 - frame.iloc[:, :5]
    monkeypatch.setattr(user_graph, "_MAX_TRIAL_COUNT", 2)
    mode = find_optimum(build_custom_model(birt.Responses.from_wide(frame)), "ml").mode
    assert np.flatnonzero(mode.on_bound).tolist() == [*range(5)]


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.9, 1])
def test_custom_model_interpolates_a_long_test(tmp_path, share):
    data = simulate_schools(200, 300, share=share)
    fit, expected = (model.fit("ml", **FIT_OPTIONS) for model in (build_custom_model(data), birt.IRT(data)))
    assert type(fit.quadrature) is type(expected.quadrature)
    fit.save(tmp_path / "fit.nc")
    assert_allclose(
        birt.abilities(birt.load(tmp_path / "fit.nc")).iloc[:, 0],
        birt.abilities(expected).iloc[:, 0],
        atol=0.03,
    )


@pytest.mark.slow
def test_random_difficulties_of_few_persons_keep_the_unit_of_the_scale():
    formula = ["slope ~ (1 | item)", "difficulty ~ (1 | item)"]
    result = find_optimum(birt.IRT(simulate_schools(200, 500, share=0.2), formula=formula), "map")
    assert np.median(result.values["slope"]) == pytest.approx(1.1, abs=0.2)


def test_crossed_optimum_under_a_survey_has_the_dense_limit(monkeypatch):
    monkeypatch.setattr(validation, "MAX_DENSE_PARAMETERS", 20)
    with pytest.raises(birt.ModelError, match='limit is 20 with a survey and "ml"'):
        birt.Crossed(simulate_schools(400, 10).with_survey(SURVEY), "school").fit("ml")


@pytest.mark.slow
def test_simple_random_sample_keeps_the_errors_of_several_abilities():
    data = simulate_schools(800, 40, dimension_sd=0.8, share=0.9).with_persons(
        pd.Series(1.0, range(800), name="one")
    )
    expected, actual = (
        build_two_dimensions(responses).fit("map", **FIT_OPTIONS).idata["standard_error"]
        for responses in (data, data.with_survey(birt.Survey(weight="one")))
    )
    assert float((actual["intercept"] / expected["intercept"]).mean()) == pytest.approx(1, abs=0.02)
