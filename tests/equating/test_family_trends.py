"""Trends with free slopes, and in percentiles and the shares of levels."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import bayesirt as birt
from bayesirt.equating.functionals import linearise_distribution
from tests.equating.simulation import (
    FIT_OPTIONS,
    compute_true_changes,
    get_cached_trend,
    simulate_gpcm_trend,
    simulate_surveys,
)

CUTS = [400, 500, 600]
OPTIONS = {"method": "ml", "statistics": ["mean", "sd", "p10", "p50", "p90"], "cuts": CUTS, **FIT_OPTIONS}


@cache
def fit_gpcm_trend(equating="concurrent", drift=0.0):
    return birt.trend(simulate_gpcm_trend(0, drift=drift), "year", equating, family="GPCM", **OPTIONS)


def test_distribution_statistics_match_the_normal_distribution():
    nodes = np.linspace(-6, 6, 41)
    probabilities = stats.norm.pdf(nodes) / stats.norm.pdf(nodes).sum()
    actual = linearise_distribution(nodes, probabilities, [0.1], np.array([0.5, 99]))
    below, density = stats.norm.cdf(0.5), stats.norm.pdf(0.5)
    assert actual.value == pytest.approx([stats.norm.ppf(0.1), below, 1 - below, 0], abs=1e-4)
    expected = [[1, stats.norm.ppf(0.1)], [-density, -density / 2], [density, density / 2], [0, 0]]
    assert actual.gradient == pytest.approx(np.array(expected), abs=1e-4)


def test_concurrent_gpcm_trend_is_the_model_with_groups():
    actual = fit_gpcm_trend()
    later, changes = actual.fits[2005].population().loc[2005], actual.changes.loc[["mean", "sd"]]
    assert actual.means.loc[2000, ["mean", "sd"]].tolist() == pytest.approx([500, 100])
    assert changes["change"].tolist() == pytest.approx(
        [100 * later["mean"], 100 * later["sd"] - 100], abs=0.01
    )
    combined_se = np.hypot(changes["se_sampling"], changes["se_calibration"])
    assert combined_se.tolist() == pytest.approx(100 * later[["mean_sd", "sd_sd"]].to_numpy(), rel=0.1)
    assert actual.scales[2005].population().loc[2005, "mean"] == pytest.approx(
        actual.means.loc[2005, "mean"], abs=0.01
    )


@pytest.mark.parametrize(
    "equating", ["concurrent", "difference", pytest.param("anchor", marks=pytest.mark.slow)]
)
def test_every_equating_recovers_the_changes(equating):
    actual, concurrent = fit_gpcm_trend(equating), fit_gpcm_trend().changes
    changes = actual.changes
    assert (np.abs(changes["change"] - compute_true_changes(CUTS)) < 3 * changes["se"]).all()
    assert changes["se"].to_numpy() == pytest.approx(concurrent["se"], rel=0.15)
    assert actual.estimates["estimate"].iloc[10:].sum() == pytest.approx(2)
    assert actual.estimates["estimate"].diff().iloc[1::2].to_numpy() == pytest.approx(changes["change"])
    if equating == "anchor":
        assert changes["se_calibration"].to_numpy() == pytest.approx(concurrent["se_calibration"], rel=0.25)


def test_difference_equating_applies_the_link_of_the_separate_fits():
    actual = fit_gpcm_trend("difference", 0.3)
    link = birt.link(*actual.separate_fits.values())
    assert actual.links.loc[2005, ["shift", "stretch"]].tolist() == pytest.approx(
        [link.shift, link.stretch], abs=1e-3
    )
    expected = 100 * link.summary()["error_random"].to_numpy()
    assert actual.changes["link_error"].iloc[:2].to_numpy() == pytest.approx(expected, rel=0.12)


@pytest.mark.slow
def test_concurrent_link_errors_are_the_jackknife_of_recalibrations():
    data = simulate_gpcm_trend(0, drift=0.3)
    scores = np.full((data.n_persons, data.n_items), np.nan)
    scores[data.cells.person, data.cells.item] = data.cells.score
    frame = pd.DataFrame(scores, columns=data.item_ids).assign(year=data.persons["year"].to_numpy())

    def compute_changes_without_item(item):
        is_later = frame["year"] == 2005
        unlinked = frame.assign(**{item: frame[item].mask(is_later), "q99": frame[item].where(is_later)})
        result = birt.trend(birt.Responses.from_wide(unlinked, "q*"), "year", family="GPCM", **OPTIONS)
        return result.changes["change"]

    expected = np.sqrt(15 * np.var([compute_changes_without_item(f"q{k}") for k in range(8, 24)], axis=0))
    actual = birt.trend(data.with_survey(None), "year", family="GPCM", **OPTIONS).changes["link_error"]
    # Without the effect of drift on the shape, the errors of the middle shares are about 30% too small.
    assert actual.to_numpy() == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
def test_sampling_errors_match_refits_under_the_replicates():
    actual = fit_gpcm_trend()
    chain, data = actual._chain, actual.fits[2005].data
    rows = np.flatnonzero(data.persons["year"] == 2005)
    design, cuts = data.design.take(rows), (np.array(CUTS) - 500) / 100

    def refit_statistics(weight):
        return (
            chain.scorers[1]
            .compute_statistics(rows, weight, chain.transformations[1, 0], [0.1, 0.5, 0.9], cuts)
            .value
        )

    full = refit_statistics(design.weight)
    replicates = [
        full if np.array_equal(w, design.weight) else refit_statistics(w)
        for w in design.replicate_weights().T
    ]
    expected = np.sqrt(np.diag(design.covariance(full, np.array(replicates)))) * np.repeat([100, 1], [5, 4])
    assert actual.estimates.xs(2005, level="occasion")["se_sampling"].to_numpy() == pytest.approx(
        expected, rel=0.08
    )


def test_percentiles_follow_a_skewed_distribution():
    rng, skewed = np.random.default_rng(1), stats.gamma(4, -2, 0.5)
    theta = np.concatenate([rng.normal(size=10_000), skewed.rvs(10_000, rng)])
    scores = rng.random((20_000, 20)) < expit(theta[:, None] - np.linspace(-1.5, 1.5, 20))
    data = birt.Responses.from_wide(
        pd.DataFrame(scores).add_prefix("q").assign(year=np.arange(20_000) // 10_000), "q*"
    )
    changes = birt.trend(data, "year", method="ml", statistics=["p5", "p50"], **FIT_OPTIONS).changes
    expected = 100 * (skewed.ppf([0.05, 0.5]) - stats.norm.ppf([0.05, 0.5]))
    assert (np.abs(changes["change"] - expected) < 2.5 * changes["se"]).all()


def test_rasch_percentiles_have_the_link_error_of_the_mean():
    plain = get_cached_trend("difference", drift=0.3)
    changes = plain.report(statistics=["mean", "p10", "sd"], cuts=450, by="state").changes
    assert changes.index.names == ["group", "statistic", "earlier", "later"]
    overall = changes.loc["all"]
    pd.testing.assert_frame_equal(overall.loc["mean"], plain.changes, check_dtype=False)
    assert overall.loc["p10", "link_error"].to_numpy() == pytest.approx(plain.changes["link_error"])
    assert (overall.loc["sd", "link_error"] == 0).all() and overall.loc["p10", "effect"].isna().all()
    later = plain.means.loc[2005]
    expected = stats.norm.pdf(450, later["mean"], later["sd"]) * plain.changes["link_error"].iloc[0]
    assert overall.loc["below 450", "link_error"].iloc[0] == pytest.approx(expected, rel=0.15)


def test_cuts_follow_a_change_of_scale():
    original = fit_gpcm_trend()
    actual = birt.reporting_scale(original, 250, 50).changes
    assert actual.index.unique("statistic")[5:7].tolist() == ["below 200", "200 to 250"]
    assert actual["se"].to_numpy() == pytest.approx(original.changes["se"] * np.repeat([0.5, 1], [5, 4]))
    with pytest.raises(birt.ModelError, match="Only a Rasch fit"):
        birt.reporting_scale(original, origin="items")


def test_plot_of_changes_selects_a_statistic():
    assert birt.plot_changes(fit_gpcm_trend()).get_yticklabels()[2].get_text() == "p10: 2000 to 2005"
    assert len(birt.plot_changes(fit_gpcm_trend(), statistic="shares").get_yticklabels()) == 4
    with pytest.raises(birt.ModelError, match="no statistic 'p20'"):
        birt.plot_changes(fit_gpcm_trend(), statistic="p20")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*normal approximation is poor")
@pytest.mark.parametrize("equating", ["concurrent", "anchor", "difference"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((name, {"steps": 1}) for name in ("1PL", "2PL", "3PLQ")),
        ("3PL", {"steps": 1, "guessing": 0.15}),
        *((name, {}) for name in ("RSM", "GRM", "GRSM", "sequential", {"*": "GPCM", "q?": "GRM"})),
    ],
)
def test_every_ordered_family_recovers_the_changes(family, settings, equating):
    result = birt.trend(
        simulate_gpcm_trend(0, **settings), "year", equating, family=family, **OPTIONS | {"method": "map"}
    )
    changes = birt.reporting_scale(result, origin="persons").report(cuts=CUTS).changes
    assert (np.abs(changes["change"] - compute_true_changes(CUTS)) < 3 * changes["se"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuts": [500, 400]}, "increasing order"),
        ({"cuts": [400, 400]}, "increasing order"),
        ({"statistics": "shares"}, "needs `cuts=`"),
        ({"statistics": ["maen"]}, "Did you mean 'mean'"),
        ({"statistics": ["p100"]}, "Unknown statistic 'p100'"),
        ({"statistics": []}, "is empty"),
        ({"family": "nominal"}, "needs ordered scores"),
        ({"family": "GPCN"}, "Did you mean 'GPCM'"),
        ({"family": "2PL", "method": "jml"}, 'family="Rasch" only'),
        ({"statistics": "p10", "method": "jml"}, "percentiles and shares are biased"),
        ({"family": "2PL", "equating": "difference", "link_by": "state"}, "averages shifts"),
        ({"family": "2PL", "items": ["q0", "q35"]}, "No chain of link items"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((birt.DataError, birt.ModelError), match=message):
        birt.trend(simulate_surveys(), "year", **options)
