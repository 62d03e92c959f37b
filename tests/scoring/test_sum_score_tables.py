"""The Lord-Wingersky recursion, and EAP tables by sum score."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesirt as birt
from bayesirt.likelihood.sum_scores import compute_sum_distribution
from tests.contracts.models import fit_model
from tests.scoring.sum_score_support import (
    NODES,
    compute_binary_curves,
    compute_normal_weights,
    enumerate_sum_distribution,
    fit_known_items,
    fit_published_items,
)
from tests.support import create_responses, get_cached_fit, load_reference, simulate_logistic_frame

ESTIMATES = ["ability", "ability_sd", "ability_lower", "ability_upper"]
OPTIONS = {"seed": 1, "progressbar": False}


def check_table(table, distribution, weights, tolerance):
    joint = distribution * weights
    posterior = joint / joint.sum(axis=1, keepdims=True)
    mean, cdf = posterior @ NODES, posterior.cumsum(axis=1) - posterior / 2
    expected = [mean, np.sqrt(posterior @ NODES**2 - mean**2), joint.sum(axis=1)]
    np.testing.assert_allclose(table[["ability", "ability_sd", "share"]].T, expected, atol=tolerance)
    upper = [np.interp((1 + table.attrs["ci_prob"]) / 2, row, NODES) for row in cdf]
    np.testing.assert_allclose(table["ability_upper"], upper, atol=tolerance + 3e-3)


def test_recursion_matches_enumeration_and_ignores_padding():
    rng, max_score = np.random.default_rng(1), np.array([1, 3, 2, 1, 4])
    curves = [rng.dirichlet(np.ones(count + 1), 7).T for count in max_score]
    padded = np.stack([np.pad(c, [(0, 5 - len(c)), (0, 0)], constant_values=np.nan) for c in curves], axis=1)
    expected = enumerate_sum_distribution(curves)
    np.testing.assert_allclose(compute_sum_distribution(padded, max_score), expected, rtol=1e-13)


def test_recursion_matches_the_binomial_distribution_of_a_long_test():
    actual = compute_sum_distribution(np.tile([[[0.3]], [[0.7]]], (1, 2000, 1)), np.ones(2000, int))
    expected = stats.binom.pmf(np.arange(2001), 2000, 0.7)
    np.testing.assert_allclose(actual[:, 0], expected, rtol=1e-9, atol=1e-250)


@pytest.mark.parametrize(("name", "family"), [("fims", "2PL"), ("timss", "GPCM"), ("timss", "GRM")])
def test_table_of_an_ml_fit_matches_mirt(name, family):
    expected = pd.DataFrame(load_reference("sum_score_tables")[f"{name}_{family}"])
    table = birt.score_table(get_cached_fit(name, family), method="eap")
    np.testing.assert_allclose(table[expected.columns], expected, atol=5e-4)


def test_table_of_fixed_3pl_items_matches_mirt():
    expected = pd.DataFrame(load_reference("sum_score_tables")["kolen_brennan_3PL"])
    table = birt.score_table(fit_published_items(), method="eap", items="qx*", group="a")
    assert table.index.name == "score"
    np.testing.assert_allclose(table[expected.columns], expected, atol=1e-6)


def test_prior_is_the_selected_group_or_the_mixture_of_groups():
    fit = get_cached_fit("fims", groups="country")
    form, sizes = fit.data.item_ids[:6], fit.data.persons["country"].value_counts(normalize=True)
    distribution = enumerate_sum_distribution(compute_binary_curves(fit.items().loc[form]))
    weights = {
        name: compute_normal_weights(*row) for name, row in fit.population()[["mean", "sd"]].iterrows()
    }
    for group, group_weights in weights.items():
        table = birt.score_table(fit, {"short": form}, method="eap", group=group)
        check_table(table, distribution, group_weights, 1e-7)
    mixture = sum(sizes[group] * weights[group] for group in weights)
    check_table(birt.score_table(fit, method="eap", items=form), distribution, mixture, 1e-7)


def test_prior_is_the_weighted_mixture_over_many_covariate_patterns():
    rng = np.random.default_rng(1)
    age = rng.exponential(size=3000)
    frame = simulate_logistic_frame(1, 3000, 6, theta=0.6 * age + rng.normal(size=3000) - 0.6)
    frame = frame.assign(age=age, weight=1 + age)
    data = create_responses(frame, survey=birt.Survey("weight"))
    fit = birt.IRT(data, predictors="age").fit("ml", **OPTIONS)
    means = fit.coefficients().iloc[0, 0] * (age - age.mean())
    weights = np.average([compute_normal_weights(mean) for mean in means], axis=0, weights=1 + age)
    distribution = enumerate_sum_distribution(compute_binary_curves(fit.items()))
    check_table(birt.score_table(fit, method="eap"), distribution, weights, 4e-3)


def test_rasch_table_by_group_equals_each_persons_eap():
    fit = get_cached_fit("fims", "Rasch", groups="country")
    rows = zip(fit.data.persons["country"], fit.data.to_wide()[fit.data.item_ids].sum(axis=1), strict=True)
    table = birt.score_table(fit, "country", method="eap").loc[list(rows)]
    np.testing.assert_allclose(table[ESTIMATES[:2]], birt.abilities(fit)[ESTIMATES[:2]], atol=1e-4)


@pytest.mark.parametrize(
    ("model_name", "method"),
    [("mixture_rasch", "map"), pytest.param("irt_rasch", "advi", marks=pytest.mark.slow)],
)
def test_table_equals_the_eap_where_the_sum_score_is_sufficient(model_name, method):
    fit = fit_model(model_name, method)
    scores = fit.data.to_wide()[fit.data.item_ids].dropna().sum(axis=1)
    table = birt.score_table(fit, method="eap", items="*").loc[scores]
    expected = birt.abilities(fit).loc[scores.index]
    np.testing.assert_allclose(table[ESTIMATES[:2]], expected[ESTIMATES[:2]], atol=1e-4)
    # `abilities` interpolates its quantiles on a coarser grid.
    np.testing.assert_allclose(table[ESTIMATES[2:]], expected[ESTIMATES[2:]], atol=0.01)


@pytest.mark.slow
def test_long_form_has_a_dense_enough_grid():
    items = pd.DataFrame({"slope": 2.0, "intercept": 0.0}, [f"q{k}" for k in range(400)])
    table = birt.score_table(fit_known_items(items, "2PL"), method="eap", group="a")
    distribution = stats.binom.pmf(np.arange(401)[:, None], 400, compute_binary_curves(items[:1])[0, 1])
    check_table(table, distribution, compute_normal_weights(), 1e-5)


def test_calibration_without_persons_needs_a_group(tmp_path):
    fit = get_cached_fit("fims", groups="country")
    fit.save(tmp_path / "fit.nc", persons=False)
    loaded = birt.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(*(birt.score_table(x, method="eap", group="JPN") for x in (loaded, fit)))
    with pytest.raises(birt.ModelError, match="Set `group` to one of 'AUS', 'JPN'"):
        birt.score_table(loaded, method="eap")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "eap", "group": "JAP"}, "not a group"),
        ({"method": "eap", "items": []}, "selects no items"),
        ({"method": "eap", "items": "*", "booklets": "country"}, "not both"),
        ({"method": "wle", "group": "JPN"}, "does not depend on `group`"),
        ({}, 'Use method="eap"'),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.score_table(get_cached_fit("fims", groups="country"), **options)
