"""Maximum likelihood against TAM, mirt and sirt."""

import warnings

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.support import REFERENCE, get_cached_fit, load_dataset, load_reference, load_reference_items

COLUMN_BY_R_NAME = {
    "a": "slope",
    "a1": "slope",
    "b": "intercept",
    "a2": "quadratic",
    "alpha1": "alpha1",
    "alpha2": "alpha2",
}


def assert_criteria_match(fit, name):
    expected, criteria = load_reference(name), fit.criteria()
    assert criteria["loglik"] == pytest.approx(expected["loglik"], abs=0.05)
    assert criteria["n_parameters"] == expected["n_parameters"]


def assert_steps_match(fit, name):
    """TAM's steps are in slope·θ − step."""
    actual, expected = fit.items(), load_reference_items(name)
    assert_criteria_match(fit, name)
    np.testing.assert_allclose(actual["slope"], expected["a"], atol=0.01)
    for step in expected.filter(like="step"):
        np.testing.assert_allclose(
            actual["slope"] * actual.get(step, actual["difficulty"]), expected[step], atol=0.01
        )
    population = load_reference(name)["population"]
    if "coefficients" not in population:
        groups = pd.DataFrame(population.get("groups", {"all": population})).T
        np.testing.assert_allclose(fit.population()[["mean", "sd"]], groups[["mean", "sd"]], atol=0.01)


@pytest.mark.parametrize("family", ["1PL", "1PCL", "1PLL", "1PGL", "2PL", "3PLQ"])
def test_fims_estimates_match_the_reference(family):
    fit, name = get_cached_fit("fims", family), f"fims_{family.lower()}"
    assert_criteria_match(fit, name)
    for r_name, values in load_reference_items(name).items():
        np.testing.assert_allclose(fit.items()[COLUMN_BY_R_NAME[r_name]], values, atol=0.01)


@pytest.mark.parametrize("family", ["3PL", "3PLRH", "4PGL", "4PL", "4PLQ"])
def test_fims_families_reach_the_best_known_likelihood(family):
    expected = load_reference("fims_3pl_mirt" if family == "3PL" else f"fims_{family.lower()}")
    with warnings.catch_warnings(action="ignore", category=birt.FitWarning):
        criteria = get_cached_fit("fims", family).criteria()
    assert criteria["loglik"] > expected["loglik"] - 0.05
    assert criteria["n_parameters"] == expected["n_parameters"]


@pytest.mark.parametrize(
    ("data", "family", "name"),
    [
        ("fims", "1PL", "fims_1pl_mirt"),
        ("fims", "2PL", "fims_2pl_mirt"),
        ("lsat", "1PL", "lsat7_1pl"),
        ("lsat", "2PL", "lsat7_2pl"),
    ],
)
def test_standard_errors_match_mirt(data, family, name):
    fit, expected = get_cached_fit(data, family), load_reference_items(name)
    assert_criteria_match(fit, name)
    np.testing.assert_allclose(fit.items()[["slope", "intercept"]], expected[["a", "b"]], atol=0.01)
    np.testing.assert_allclose(
        fit.items()[["slope_sd", "intercept_sd"]], expected[["se_a", "se_b"]], rtol=0.03
    )


@pytest.mark.parametrize(
    ("data", "family", "groups", "name"),
    [
        ("fims", "Rasch", None, "fims_rasch"),
        ("fims", "Rasch", "country", "fims_rasch_groups"),
        ("fims", "2PL", "country", "fims_2pl_groups"),
        ("timss", "Rasch", None, "timss_pcm"),
        ("timss", "Rasch", "country", "timss_pcm_groups"),
        ("timss", "GPCM", None, "timss_gpcm"),
    ],
)
def test_steps_and_group_parameters_match_tam(data, family, groups, name):
    assert_steps_match(get_cached_fit(data, family, groups=groups), name)


def test_half_slopes_of_partial_credit_items_match_tam():
    data = load_dataset("timss")
    fixed_slopes = dict.fromkeys(data.item_ids[data.max_score > 1], 0.5)
    assert_steps_match(birt.IRT(data, "Rasch", fixed={"slope": fixed_slopes}).fit("ml"), "timss_pcm_half")


def test_graded_response_model_matches_mirt():
    fit, expected = get_cached_fit("timss", "GRM"), load_reference_items("timss_graded")
    assert_criteria_match(fit, "timss_graded")
    actual = fit.items()
    intercepts = -actual[["step1", "step2"]].mul(actual["slope"], axis=0)
    np.testing.assert_allclose(
        np.column_stack([actual["slope"], intercepts]), expected[["a", "b1", "b2"]], atol=0.01
    )


def test_mixed_2pl_and_gpcm_items_match_the_gpcm():
    data = load_dataset("timss")
    family = {"*": "2PL"} | dict.fromkeys(data.item_ids[data.max_score > 1], "GPCM")
    assert_steps_match(birt.IRT(data, family).fit("ml"), "timss_gpcm")


def test_weighted_estimates_match_tam():
    weights = pd.read_csv(REFERENCE / "timss_weights.csv.gz", index_col="person")
    data = load_dataset("timss").with_persons(weights).with_survey(birt.Survey(weight="weight"))
    assert_steps_match(birt.IRT(data, "Rasch").fit("ml"), "timss_pcm_weighted")


def test_weighted_groups_in_booklets_match_tam():
    data = birt.read_responses(
        REFERENCE / "pisa2006_read.csv.gz", "R*", "person", survey=birt.Survey(weight="weight")
    )
    assert_steps_match(birt.IRT(data, "Rasch", groups="country").fit("ml"), "pisa2006_rasch_groups")


def test_latent_regression_matches_tam():
    fit = birt.IRT(load_dataset("fims"), "Rasch", predictors=["female", "country"]).fit("ml")
    assert_steps_match(fit, "fims_rasch_regression")
    population = load_reference("fims_rasch_regression")["population"]
    expected = {
        "female": population["coefficients"]["female"],
        "country[JPN]": population["coefficients"]["japan"],
    }
    assert fit.coefficients()["coefficient"].to_dict() == pytest.approx(expected, abs=0.001)
    assert fit.population()["sd"].item() == pytest.approx(population["residual_sd"], abs=0.001)


def test_criteria_use_the_ml_optimum_for_every_method():
    loglik, person_count = load_reference("lsat7_2pl")["loglik"], 1000
    deviance = -2 * loglik
    expected = [
        loglik,
        10,
        deviance + 20,
        deviance + 10 * np.log(person_count),
        deviance + 10 * np.log((person_count + 2) / 24),
    ]
    for method in ("ml", "advi"):
        criteria = get_cached_fit("lsat", method=method).criteria()
        np.testing.assert_allclose(criteria[:5], expected, atol=0.01)
        assert criteria["ghp"] == pytest.approx((deviance + 20) / (2 * 5 * person_count), abs=1e-6)


def test_guessing_on_its_bound_is_constant_and_can_be_excluded_from_the_count():
    fit = get_cached_fit("fims", "3PL")
    items = fit.items()
    is_on_bound = items["guessing"] == 0
    assert is_on_bound.any() and items["guessing_sd"].isna().equals(is_on_bound)
    assert (fit.get_values("guessing")[:, is_on_bound] == 0).all() and fit.get_values("guessing").min() >= 0
    assert fit.criteria(count_boundary=False)["n_parameters"] == 42 - is_on_bound.sum()
