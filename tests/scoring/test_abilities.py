import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit

import bayesirt as birt
from tests.support import get_cached_fit, load_dataset, load_reference


def expand_by_raw_score(values):
    return (
        pd.DataFrame(values)
        .T.rename(index=int)
        .reindex(load_dataset("fims").to_wide().sum(axis=1).astype(int))
    )


@pytest.mark.parametrize(("method", "tam_method"), [("eap", "eap"), ("wle", "wle"), ("ml", "mle")])
def test_scores_match_tam(method, tam_method):
    expected = load_reference("fims_rasch")["diagnostics"][tam_method]["by_raw_score"]
    expected, table = (
        expand_by_raw_score(expected.get("all", expected)),
        birt.abilities(get_cached_fit("fims", "Rasch"), method),
    )
    # TAM makes extreme scores finite by adjusting them 0.3 points; `abilities` uses the WLE.
    is_finite = ~expected.index.isin([0, 14]) | (method != "ml")
    np.testing.assert_allclose(
        table.loc[is_finite, ["ability", "ability_sd"]], expected[is_finite], atol=1e-3
    )
    if method == "ml":
        np.testing.assert_array_equal(table["extreme"], ~is_finite)


def test_reliabilities_match_tam():
    for groups, name in ((None, "fims_rasch"), ("country", "fims_rasch_groups")):
        fit, expected = get_cached_fit("fims", "Rasch", groups=groups), load_reference(name)
        assert birt.reliability(fit) == pytest.approx(expected["eap_reliability"], abs=2e-4)
        assert birt.reliability(fit, "wle") == pytest.approx(
            expected["diagnostics"]["wle"]["reliability"], abs=2e-4
        )
    assert birt.reliability(get_cached_fit("timss", "GPCM")) == pytest.approx(
        load_reference("timss_gpcm")["eap_reliability"], abs=2e-4
    )


def test_scores_under_guessing_match_a_direct_search():
    fit = get_cached_fit("fims", "3PL")
    a, b, c = (fit.point[name][:, None] for name in ("slope", "intercept", "guessing"))
    theta, x = np.linspace(-9, 9, 18_001), fit.data.to_wide().to_numpy()[:150]
    logistic = expit(a * theta + b)
    correct_probability, incorrect_probability = c + (1 - c) * logistic, (1 - c) * expit(-a * theta - b)
    derivative = a * logistic * incorrect_probability
    loglik = x @ np.log(correct_probability) + (1 - x) @ np.log(incorrect_probability)
    information = (derivative**2 / (correct_probability * incorrect_probability)).sum(axis=0)
    warm = (
        derivative * derivative * a * (1 - 2 * logistic) / (correct_probability * incorrect_probability)
    ).sum(axis=0) / (2 * information)

    ml = birt.abilities(fit, "ml")[:150]
    is_finite = ~ml["extreme"].to_numpy()
    np.testing.assert_allclose(ml["ability"][is_finite], theta[loglik.argmax(axis=1)][is_finite], atol=5e-3)
    wle, max_index = birt.abilities(fit, "wle")[:150], (loglik + np.cumsum(warm) * 0.001).argmax(axis=1)
    np.testing.assert_allclose(wle["ability"], theta[max_index], atol=5e-3)
    np.testing.assert_allclose(wle["ability_sd"], information[max_index] ** -0.5, rtol=0.01)
    np.testing.assert_allclose(birt.information(fit, theta[::1000])["information"], information[::1000])

    posterior = np.exp(loglik) * stats.norm.pdf(theta)
    lower = theta[(posterior.cumsum(axis=1) > 0.05 * posterior.sum(axis=1, keepdims=True)).argmax(axis=1)]
    np.testing.assert_allclose(birt.abilities(fit, ci_prob=0.9)["ability_lower"][:150], lower, atol=0.015)


def test_partial_credit_scores_and_information():
    fit = get_cached_fit("timss", "GPCM")
    items, x = fit.items(), fit.data.to_wide().to_numpy()[0]
    steps = items[["step1", "step2"]].fillna(np.inf).to_numpy()

    def compute_moments(theta):
        odds = np.exp(np.c_[np.zeros(len(x)), items[["slope"]].to_numpy() * (theta - steps)].cumsum(axis=1))
        p = odds / odds.sum(axis=1, keepdims=True)
        return p @ [0, 1, 2], p @ [0, 1, 4] - (p @ [0, 1, 2]) ** 2

    root = optimize.brentq(lambda theta: items["slope"] @ (x - compute_moments(theta)[0]), -5, 5)
    assert birt.abilities(fit, "ml")["ability"].iloc[0] == pytest.approx(root, abs=1e-3)
    np.testing.assert_allclose(
        birt.information(fit, 0.5, by_item=True)["information"], items["slope"] ** 2 * compute_moments(0.5)[1]
    )


def test_new_data_scores_equal_those_of_fitted_persons():
    fit, data = get_cached_fit("fims", groups="country"), load_dataset("fims")
    item_subset = data.select(persons=data.person_ids[:-40:-1], items=data.item_ids[::-1])
    for method in ("eap", "wle"):
        expected = birt.abilities(fit, method).loc[item_subset.person_ids]
        pd.testing.assert_frame_equal(birt.abilities(fit, method, data=item_subset), expected, atol=1e-3)
    subset_data = birt.abilities(fit, data=item_subset.select(items=data.item_ids[:4]))
    assert (subset_data["n_responses"] == 4).all() and subset_data["ability_sd"].mean() > birt.abilities(
        fit, data=item_subset
    )["ability_sd"].mean()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"new": [1], "country": ["AUS"]}, "not seen the items 'new'"),
        ({"M1PTI1": [1], "country": ["NZL"]}, "not seen the groups 'NZL'"),
        ({"M1PTI1": [1]}, "groups persons by 'country'"),
        ({"M1PTI1": [2], "country": ["AUS"]}, "higher scores"),
    ],
)
def test_data_incompatible_with_the_fit_raise(columns, message):
    data = birt.Responses.from_wide(
        pd.DataFrame(columns), next(iter(columns)), max_score=max(*next(iter(columns.values())), 1)
    )
    with pytest.raises(birt.DataError, match=message):
        birt.abilities(get_cached_fit("fims", groups="country"), data=data)
