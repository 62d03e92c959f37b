"""Comparisons with R's mirt. reference.R writes reference.json."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayesirt as birt
from tests.support import load_dataset

MIRT = json.loads(Path(__file__).with_name("reference.json").read_text(encoding="utf-8"))


def fit_reference_case(case, data, *arguments, **options):
    fit = birt.Multidimensional(data, *arguments, **options).fit("ml", seed=1, progressbar=False)
    assert fit.criteria()["loglik"] == pytest.approx(MIRT[case]["loglik"], abs=0.02)
    assert fit.criteria()["n_parameters"] == MIRT[case]["n_parameters"]
    return fit, pd.DataFrame(MIRT[case]["items"], data.item_ids).replace("NA", np.nan).astype(float)


def test_correlated_estimates_and_scores_match_mirt():
    data, expected = load_dataset("pisa_math"), MIRT["pisa_halves"]
    fit, items = fit_reference_case("pisa_halves", data, {"A": data.item_ids[:6], "B": data.item_ids[6:]})
    assert_allclose(fit.items()["slope"], items["a1"] + items["a2"], atol=0.002)
    assert_allclose(fit.items()["intercept"], items["d"], atol=0.002)
    assert_allclose(birt.dimension_correlations(fit)["correlation"], expected["covariance"][0][1], atol=0.001)
    scores = birt.dimension_scores(fit, progressbar=False).head(20)
    actual = [scores[name].to_numpy().reshape(10, 2) for name in ("ability", "ability_sd")]
    assert_allclose(np.hstack(actual), expected["scores"], atol=0.001)


@pytest.mark.slow
def test_partial_credit_matches_mirt():
    data = load_dataset("timss")
    # The comparison below needs a smaller sampling error than the default's.
    halves = {"A": data.item_ids[:5], "B": data.item_ids[5:]}
    fit, items = fit_reference_case("timss_halves", data, halves, nodes=4096)
    assert fit.criteria()["loglik"] > MIRT["timss_halves"]["loglik"]
    actual = fit.items()
    for name, expected in (
        ("slope", items["a1"] + items["a2"]),
        ("intercept", (items["d2"] / 2).fillna(items["d1"])),
    ):
        # mirt stops 0.01 below the maximum, as this item's slope is weakly identified (4.7 ± 0.7).
        assert_allclose(actual[name].drop("M032760A"), expected.drop("M032760A"), rtol=0.005, atol=0.005)
        assert (abs(actual[name] - expected) < actual[f"{name}_sd"] / 4).all()
    correlation = MIRT["timss_halves"]["covariance"][0][1]
    assert_allclose(birt.dimension_correlations(fit)["correlation"], correlation, atol=0.001)


def test_rasch_testlets_from_an_item_column_match_mirt():
    fit, items = fit_reference_case(
        "pisa_testlets", load_dataset("pisa_math"), "testlet", "bifactor", family="Rasch"
    )
    table = birt.dimension_table(fit)
    assert table["n_items"].to_dict() == {"general": 11, "M406": 2, "M496": 2, "M564": 2, "M603": 2}
    assert_allclose(table["sd"] ** 2, np.diag(MIRT["pisa_testlets"]["covariance"]), atol=0.05)
    # mirt stops 0.004 below the maximum, which moves one intercept by 0.006.
    assert fit.criteria()["loglik"] > MIRT["pisa_testlets"]["loglik"]
    assert_allclose(fit.items()["intercept"], items["d"], atol=0.01)


def test_bifactor_with_free_slopes_matches_mirt():
    data = load_dataset("pisa_math")
    fit, items = fit_reference_case("pisa_bifactor", data, {"space": ["M192*", "M406*"]}, "bifactor")
    assert_allclose(
        fit.items()[["slope", "specific_slope", "intercept"]], items[["a1", "a2", "d"]], rtol=0.01
    )
    squares = (items[["a1", "a2"]] ** 2).sum()
    share = birt.general_share(fit).loc["all", "general_share"]
    assert share == pytest.approx(squares["a1"] / squares.sum(), abs=0.005)
