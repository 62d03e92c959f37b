"""Checks of tests whose items depend on the earlier responses."""

from functools import cache

import numpy as np
import pytest
from scipy.special import expit

import bayesirt as birt
from tests.diagnostics.routing_simulation import simulate_routed_test
from tests.diagnostics.simulation import FIT_OPTIONS, fit_ml
from tests.support import create_responses

DESIGNS = ["multistage", "discontinue", "adaptive"]
OPTIONS = {"draws": 60, **FIT_OPTIONS}


@cache
def fit_design(design, family="Rasch", max_score=1):
    return fit_ml(simulate_routed_test(design, 11, max_score=max_score), family)


def run_checks(fit, **options):
    return {
        "item_fit": birt.item_fit(fit, **options),
        "q3": birt.q3(fit, **options),
        "residuals": birt.residuals(fit, **options),
        "bivariate": birt.residuals(fit, kind="bivariate", **options),
        "odds_ratios": birt.odds_ratios(fit, **options),
        "score_distribution": birt.score_distribution(fit, **options),
    }


def compute_rejection_rate(table):
    p = table.filter(regex="(^|_)p$")
    return ((p < 0.05).sum() / p.count()).max()


@pytest.mark.parametrize(
    "arguments", [("multistage", "GPCM", 2), ("discontinue", "2PL"), ("adaptive",)], ids=DESIGNS
)
def test_true_model_passes_every_check(arguments):
    tables = run_checks(fit_design(*arguments), **OPTIONS)
    for name, table in tables.items():
        assert table.attrs["routed"] and compute_rejection_rate(table) <= 0.05, name
    assert not tables["item_fit"]["flag"].any() and tables["q3"].attrs["p"] > 0.05
    assert tables["bivariate"].attrs["share_large"] == 0


def test_random_missingness_is_not_detected_as_routing():
    assert not birt.residuals(fit_design("random"), draws=0).attrs["routed"]


def test_small_adaptive_sample_is_detected():
    anchors = fit_design("adaptive").items()
    fit = fit_ml(simulate_routed_test("adaptive", 12, person_count=60), anchors=anchors)
    assert birt.residuals(fit, draws=0).attrs["routed"]


@pytest.mark.parametrize("design", DESIGNS)
def test_dependent_pair_is_found(design):
    def copy_responses(scores, rng):
        scores[:, 11] = np.where(rng.random(len(scores)) < 0.4, scores[:, 10], scores[:, 11])

    fit = fit_ml(simulate_routed_test(design, 13, 2500, modify=copy_responses))
    q3, odds_ratios = birt.q3(fit, **OPTIONS), birt.odds_ratios(fit, **OPTIONS)
    assert q3.loc[("q10", "q11"), "flag"] and odds_ratios["z"].idxmax() == ("q10", "q11")


def test_noise_item_is_found():
    def randomise_item(scores, rng):
        scores[:, 8] = rng.integers(2, size=len(scores))

    table = birt.item_fit(fit_ml(simulate_routed_test("discontinue", 14, modify=randomise_item)), **OPTIONS)
    assert table["reason"][table["flag"]].to_dict() == {"q8": "weak"}


@pytest.mark.parametrize("design", DESIGNS)
def test_bimodal_ability_is_found(design):
    ability = np.random.default_rng(15).normal(np.tile([-1.4, 1.4], 1500), 0.3)
    # In an adaptive test, free difficulties would absorb the shape of the distribution.
    anchors = fit_design(design).items() if design == "adaptive" else None
    table = birt.score_distribution(
        fit_ml(simulate_routed_test(design, 15, ability=ability), anchors=anchors), **OPTIONS
    )
    assert table.loc[10:15, "z"].min() < -3


def test_completed_totals_follow_the_complete_data():
    complete = []
    frame = simulate_routed_test(
        "discontinue", 16, 4000, modify=lambda scores, _: complete.append(scores.copy())
    )
    expected = np.bincount(complete[0].sum(axis=1).astype(int), minlength=25) / 4000
    np.testing.assert_allclose(
        birt.score_distribution(fit_ml(frame), **OPTIONS)["observed"], expected, atol=0.01
    )


def test_expected_pair_table_equals_dense_arithmetic():
    fit = fit_design("multistage")
    scores, nodes = fit.data.to_wide().to_numpy(float), fit.grid.nodes
    correct_probability = expit(nodes - fit.point["difficulty"][:, None])
    posterior = np.exp(
        (scores == 1) @ np.log(correct_probability) + (scores == 0) @ np.log1p(-correct_probability)
    )
    posterior *= np.exp(-((nodes / fit.point["sd"]) ** 2) / 2)
    posterior /= posterior.sum(axis=1, keepdims=True)
    took_both = ~np.isnan(scores[:, 20])
    first, second = scores[took_both, 2] == 0, scores[took_both, 20] == 1
    products = (
        (first[:, None] - (1 - correct_probability[2]))
        * (second[:, None] - correct_probability[20])
        * posterior[took_both]
    )
    expected = np.mean((first & second) - products.sum(axis=1))
    table = birt.residuals(fit, kind="bivariate", draws=0)
    assert table.loc[("q2", "q20", 0, 1), "expected"] == pytest.approx(expected, abs=1e-6)


def test_conditional_checks_account_for_clusters():
    rng, school = np.random.default_rng(17), np.arange(1600) // 40
    frame = simulate_routed_test("multistage", 17, 1600, offset=rng.normal(0, 1, (40, 24))[school])
    frame = frame.assign(school=school, group=school % 2)
    independent, clustered = (
        birt.residuals(fit_ml(create_responses(frame, survey=survey)), "group", **OPTIONS)
        for survey in (None, birt.Survey(cluster="school"))
    )
    assert clustered.attrs["routed"]
    assert compute_rejection_rate(clustered) <= 0.05
    assert independent["z"].std() > 1 > clustered["z"].std()


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_false_positive_rates(design):
    samples = [
        run_checks(fit_ml(simulate_routed_test(design, seed, 1000)), **FIT_OPTIONS) for seed in range(8)
    ]
    rates = {
        name: np.mean([compute_rejection_rate(tables[name]) for tables in samples]) for name in samples[0]
    }
    print(design, {name: round(float(rate), 3) for name, rate in rates.items()})
    assert max(rates.values()) <= 0.05
