"""The summaries of Marcq & Braeken (2022), from their published estimates."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayesirt as birt

ESTIMATES = pd.read_csv(Path(__file__).with_name("marcq2022_estimates.csv"))
STUDY = birt.VarianceStudy.from_estimates(ESTIMATES)
DOMAINS = ["reading", "mathematics", "science"]


def select_source(table, source):
    return table.xs(source, level="source")


@pytest.mark.parametrize(
    ("source", "means", "sds"),
    [
        ("pupil", [10.2, 11.7, 11.1], [2.8, 3.2, 3.3]),
        ("school", [5.4, 6.5, 5.7], [2.6, 3.4, 3.0]),
        ("item", [35.2, 33.7, 26.4], [3.7, 4.7, 4.3]),
    ],
)
def test_shares_across_countries(source, means, sds):
    actual = select_source(STUDY.across_countries(), source).loc[DOMAINS]
    assert_allclose(100 * actual[["mean", "sd"]].T, [means, sds], atol=0.1)
    assert actual["mean_lower"].isna().all()


def test_ratios_and_extremes():
    ratios, shares = (
        select_source(STUDY.across_countries(name), "item").loc[DOMAINS] for name in ("ratio", "share")
    )
    assert_allclose(ratios["mean"], [2.4, 2.0, 1.7], atol=0.05)
    assert ratios["max_country"].tolist() == ["Kosovo", "Dominican Republic", "Morocco"]
    assert_allclose(ratios["max"], [5.3, 6.0, 3.8], atol=0.05)
    assert_allclose(100 * shares[["min", "max"]][:2], [[21.3, 44.3], [23.9, 48.7]], atol=0.15)
    assert shares.loc["reading", "min_country"] == "Lebanon"


def test_consistency_across_domains():
    correlations = STUDY.domain_correlations()["correlation"].unstack()[["pupil", "school"]].to_numpy()
    assert_allclose([correlations.min(), correlations.max()], [0.85, 0.96], atol=0.005)
    assert_allclose(
        100 * STUDY.mean_ranges()["range"][["pupil", "school", "item"]], [2.2, 1.8, 10], atol=0.05
    )
    assert_allclose(
        100 * select_source(STUDY.ranges(), "item")["range"][["Thailand", "Korea"]], [1.8, 2.4], atol=0.15
    )


def test_success_correlations_match_published_tables():
    # The paper's text reports -0.53, -0.72 and -0.64; its tables reproduce only the second value.
    actual = select_source(STUDY.success_correlations(), "item")["correlation"][DOMAINS]
    assert_allclose(actual, [-0.19, -0.73, -0.19], atol=0.005)


def test_country_ranking_under_common_items():
    common = pd.read_csv(Path(__file__).with_name("marcq2022_common_items.csv"))
    percent = common.filter(like="_pct").set_axis(["var_pupil", "var_school", "var_item"], axis=1)
    variances = percent.div(100 - percent.sum(axis=1), axis=0) * np.pi**2 / 3
    variant = birt.VarianceStudy.from_estimates(common.join(variances).assign(intercept=0))
    ratio = select_source(variant.components(), "item")["ratio"]
    assert_allclose(ratio, common.set_index(["country", "domain"])["vcr"][ratio.index], atol=0.051)
    summary = select_source(birt.VarianceSensitivity(STUDY, {"common": variant}).summary(), "item")
    assert (summary["ratio_rank_correlation"] >= 0.975).all()


def test_an_external_ranking():
    ranking = ESTIMATES.pivot(index="country", columns="domain", values="var_pupil").iloc[5:]
    intercept = ESTIMATES.pivot(index="country", columns="domain", values="intercept").iloc[5:]
    actual = STUDY.rank_correlation(ranking)
    assert_allclose(actual["correlation"], ranking.rank().corrwith(intercept.rank())[actual.index])
    assert (actual["n_countries"] == 72).all()


def test_invalid_estimates_are_named_in_errors():
    with pytest.raises(birt.DataError, match="var_item"):
        birt.VarianceStudy.from_estimates(ESTIMATES.drop(columns="var_item"))
    with pytest.raises(birt.DataError, match="Albania"):
        birt.VarianceStudy.from_estimates(
            ESTIMATES.assign(var_item=lambda t: t["var_item"].where(t.index > 0))
        )
