"""The survey correction from sparse scores and in low-rank form, against the dense finite differences."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import bayesirt as birt
from bayesirt import validation
from bayesirt.estimation import find_optimum, objective, sandwich
from bayesirt.estimation.corrections import Corrections
from bayesirt.estimation.low_rank_sandwich import standardise_points
from bayesirt.survey.total_covariance import factorise_total_covariance
from tests.estimation.test_many_parameters import FIT_OPTIONS, simulate_item_bank

PERSON_COUNT, ITEM_COUNT = 2400, 120
SURVEYS = {
    "weights": birt.Survey(weight="weight"),
    "strata": birt.Survey(weight="weight", cluster="school", stratum="stratum"),
    "replicates": birt.Survey(weight="weight", replicates="replicate*", fay=0.5),
}


@pytest.fixture(scope="module")
def school_data():
    """Schools of 20 persons with similar scores, in strata of four schools."""
    data, rng = simulate_item_bank(4, PERSON_COUNT, ITEM_COUNT), np.random.default_rng(0)
    score = data.to_wide().filter(regex=r"^i\d").mean(axis=1) + rng.normal(0, 0.2, PERSON_COUNT)
    school = rng.permutation(PERSON_COUNT // 20)[np.argsort(np.argsort(score.to_numpy())) // 20]
    weight = rng.lognormal(0, 0.3, PERSON_COUNT)
    factors = rng.choice([0.5, 1.5], (PERSON_COUNT // 20, 40))[school]
    persons = pd.DataFrame(weight[:, None] * factors, data.person_ids).add_prefix("replicate")
    return data.with_persons(persons.assign(weight=weight, school=school, stratum=school // 4))


@pytest.mark.parametrize("name", SURVEYS)
def test_sparse_factors_give_the_design_covariance(school_data, name):
    design = school_data.with_survey(SURVEYS[name]).design
    values = sparse.random_array((PERSON_COUNT, 6), density=0.2, format="csr", rng=0)
    left, right = factorise_total_covariance(design, values)
    assert_allclose((left.T @ right).toarray(), design.total_covariance(values), atol=1e-8)


def test_sparse_scores_match_finite_differences(monkeypatch, school_data):
    model = birt.IRT(school_data.with_survey(SURVEYS["strata"]), groups="group", fixed={"slope": {"i3": 1}})
    result = find_optimum(model, "ml")
    actual = Corrections(result).sandwich_normal.sd
    monkeypatch.setattr(sandwich, "has_sparse_scores", lambda *_: False)
    assert_allclose(actual, Corrections(result).sandwich_normal.sd, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:The normal approximation is poor")
def test_simple_random_sample_keeps_the_posterior_sds():
    data = simulate_item_bank(2, 300, 60)
    actual, expected = (
        birt.IRT(x, groups="group").fit("map", **FIT_OPTIONS).items()
        for x in (data.with_survey(birt.Survey()), data)
    )
    assert (actual["intercept_sd"] / expected["intercept_sd"]).median() == pytest.approx(1, abs=0.02)


@pytest.mark.filterwarnings("ignore:The normal approximation is poor")
@pytest.mark.parametrize(("name", "method"), [("weights", "ml"), ("replicates", "ml"), ("strata", "map")])
def test_errors_and_draws_match_the_dense_sandwich(monkeypatch, school_data, name, method):
    model = birt.IRT(school_data.with_survey(SURVEYS[name]), groups="group")
    expected = model.fit(method, **FIT_OPTIONS).idata["standard_error"]
    monkeypatch.setattr(objective, "_MAX_DENSE_SIZE", dict.fromkeys(objective._MAX_DENSE_SIZE, 0))
    monkeypatch.setattr(validation, "MAX_DENSE_PARAMETERS", 0)
    low_rank = model.fit(method, draws=1000, **FIT_OPTIONS)
    errors = low_rank.idata["standard_error"]
    for variable in ("slope", "difficulty", "mean", "sd"):
        assert_allclose(errors[variable], expected[variable], rtol=0.03)
    for variable in ("intercept", "mean"):
        assert_allclose(low_rank.get_values(variable).std(axis=0), errors[variable], rtol=0.05, atol=1e-12)


def test_corrected_draws_stay_paired_with_the_raw_draws(monkeypatch, school_data):
    monkeypatch.setitem(objective._MAX_DENSE_SIZE, "ml", 0)
    result = find_optimum(birt.IRT(school_data.with_survey(SURVEYS["weights"])), "ml")
    normal = result.mode.normal
    z = normal.draw_standard_normal(200, np.random.default_rng(0))
    points = normal.transform_standard_normal(z)
    assert_allclose(standardise_points(normal, result.blocks, points - normal.centre), z, atol=1e-8)
    corrected, raw = (
        Corrections(result).correct_draws(points)["slope"],
        result.evaluate_outputs(points)["slope"],
    )
    assert np.diag(np.corrcoef(corrected.T, raw.T), k=ITEM_COUNT).min() > 0.95


@pytest.mark.slow
def test_low_rank_correction_of_nuts_draws(monkeypatch, school_data):
    model = birt.IRT(school_data.with_survey(SURVEYS["strata"]), groups="group")
    expected = model.fit("ml", **FIT_OPTIONS).idata["standard_error"]
    monkeypatch.setattr(objective, "_MAX_DENSE_SIZE", dict.fromkeys(objective._MAX_DENSE_SIZE, 0))
    fit = model.fit(**FIT_OPTIONS)
    for variable in ("slope", "intercept", "mean"):
        assert_allclose(fit.get_values(variable).std(axis=0), expected[variable], rtol=0.12, atol=1e-12)
