"""The Bookmark procedure, and the plots of standard setting."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logit

import bayesirt as birt
from tests.standards.simulation import compute_log_likelihoods, fit_mixture
from tests.support import create_responses, get_cached_fit, simulate_logistic_frame

PANEL = pd.DataFrame(
    {"panelist": list("abcd") * 2, "round": [1] * 4 + [2] * 4, "page": [1, 3, 4, 8] + [4] * 4}
)


@cache
def build_bookmark():
    return birt.Bookmark(get_cached_fit("fims", "Rasch"))


def test_rasch_booklet_locations():
    items, booklet = build_bookmark().fit.items().sort_values("difficulty"), build_bookmark().booklet
    assert booklet.index.equals(items.index) and booklet["page"].tolist() == list(range(1, 15))
    np.testing.assert_allclose(booklet["rp_location"], items["difficulty"] + logit(0.67), atol=1e-7)
    np.testing.assert_allclose(booklet["rp_location_sd"], items["difficulty_sd"], rtol=0.1)
    offset_booklet = birt.Bookmark(build_bookmark().fit, offset=0.701).booklet
    np.testing.assert_allclose(offset_booklet["rp_location"], items["difficulty"] + 0.701)


def test_partial_credit_expected_score_proportion_equals_rp():
    fit = get_cached_fit("timss", "GPCM")
    for item, location in birt.Bookmark(fit, 0.8).booklet["rp_location"].items():
        row = fit.items().loc[item]
        steps = row.filter(regex=r"^step\d$").dropna()
        scores = np.arange(len(steps) + 1.0)
        probability = np.exp(compute_log_likelihoods(scores[:, None], [row["slope"]], [steps], [location]))
        assert scores @ probability[:, 0] / len(steps) == pytest.approx(0.8, abs=1e-6)


def test_cuts_by_round():
    booklet, cuts = build_bookmark().booklet, build_bookmark().cuts(PANEL)
    panelist_cuts = booklet["rp_location"].iloc[[0, 2, 3, 7]]
    assert cuts.loc[1, ["cut", "se_panel", "n_panelists"]].tolist() == pytest.approx(
        [panelist_cuts.mean(), panelist_cuts.sem(), 4]
    )
    assert cuts["cut_upper"][1] - panelist_cuts.mean() == pytest.approx(
        stats.t.ppf(0.945, 3) * panelist_cuts.sem(), rel=0.01
    )
    consensus = booklet.iloc[3][["rp_location", "rp_location_sd"]].tolist()
    assert cuts.loc[2, ["cut", "cut_sd"]].tolist() == pytest.approx(consensus)
    assert build_bookmark().cuts(PANEL, "median")["cut"][1] == pytest.approx(panelist_cuts.median())
    by_item = PANEL.assign(item=booklet.index[PANEL["page"] - 1]).drop(columns="page")
    pd.testing.assert_frame_equal(build_bookmark().cuts(by_item[::-1]), cuts)
    wle = birt.abilities(build_bookmark().fit, "wle")["ability"]
    assert cuts["share_wle"][1] == pytest.approx(np.mean(wle < panelist_cuts.mean()))
    assert build_bookmark().low(cuts.loc[1]).tolist() == (wle < panelist_cuts.mean()).tolist()


@pytest.mark.parametrize(
    "rounds",
    [
        ["9", "10"],
        pd.Categorical(["first", "final"], ["first", "final"], ordered=True),
        pd.to_datetime(["2021-01-01", "2021-02-01"]),
    ],
)
def test_rounds_are_sorted(rounds):
    cuts = build_bookmark().cuts(PANEL.assign(round=pd.Index(rounds).repeat(4))[::-1])
    assert cuts.index.tolist() == list(rounds) and cuts["se_panel"].iloc[-1] == 0


def test_named_rounds_keep_their_order():
    named = PANEL.assign(round=np.repeat(["first", "final"], 4))
    assert build_bookmark().cuts(named).index.tolist() == ["first", "final"]


def test_impact_of_a_row_or_column_of_cuts():
    cuts = build_bookmark().cuts(PANEL)
    assert build_bookmark().impact(cuts.loc[2])["share_below_upper"][2] == cuts["share_below_upper"][2]
    pd.testing.assert_series_equal(build_bookmark().impact(cuts["cut"])["share_wle"], cuts["share_wle"])
    with pytest.raises(birt.ModelError, match="not nan"):
        build_bookmark().impact(cuts.assign(cut=np.nan))


def test_impact_on_lower_ability_sample():
    bookmark = birt.Bookmark(
        birt.IRT(create_responses(simulate_logistic_frame(1, 3000, 10, slope=1.0)), "Rasch").fit("ml", seed=1)
    )
    theta = np.random.default_rng(5).normal(-1, 1, 3000)
    new_data = create_responses(simulate_logistic_frame(2, 3000, 10, slope=1.0, theta=theta))
    share = bookmark.impact(-1, data=new_data, seed=1)["share_below"].item()
    assert share == pytest.approx(np.mean(theta < -1), abs=0.03)
    frame = simulate_logistic_frame(2, 100, 10, slope=1.0)
    frame.iloc[0] = np.nan
    with pytest.raises(birt.DataError, match="None of these persons has a response"):
        bookmark.impact(-1, data=create_responses(frame).select(persons=np.arange(100) == 0))


def test_impact_on_skewed_abilities():
    theta = np.random.default_rng(8).gamma(2, size=6000) - 2
    fit = birt.IRT(
        create_responses(simulate_logistic_frame(3, 6000, 25, slope=1.0, theta=theta)), "Rasch"
    ).fit("ml", seed=1)
    # The fit's origin differs from the simulated one.
    shift = -np.mean(fit.point["intercept"])
    share = birt.Bookmark(fit).impact(-1.8 + shift)["share_below"].item()
    assert share == pytest.approx(np.mean(theta < -1.8), abs=0.025)


def test_low_draws_exclude_the_error_of_the_origin():
    theta = np.random.default_rng(9).normal(0, 2.5, 500)
    data = create_responses(simulate_logistic_frame(4, 500, 30, slope=1.0, theta=theta))
    fit = birt.IRT(data, "Rasch").fit("ml", seed=1)
    bookmark = birt.Bookmark(fit)
    cut = bookmark.cuts(pd.DataFrame({"page": [15]})).iloc[0]
    draws = pd.DataFrame(fit.get_values("difficulty"), columns=data.item_ids)
    relative_sd = (draws[bookmark.booklet.index[14]] - draws.mean(axis=1)).std()
    assert cut["se_scale"] == pytest.approx(fit.point["sd"].item() / np.sqrt(500), rel=0.2)
    assert np.sqrt(cut["se_items"] ** 2 - cut["se_scale"] ** 2) == pytest.approx(relative_sd, rel=0.03)
    only_scale = pd.Series({"cut": 0.0, "cut_sd": 0.3, "se_scale": 0.3})
    assert bookmark.low_draws(only_scale, 3, seed=1).equals(bookmark.low_draws(0.0, 3, seed=1))


def test_shared_seed_does_not_inflate_agreement():
    classes = birt.class_draws(fit_mixture("fims", 3), 10, seed=1) == 1
    same_seed_kappa, other_seed_kappa = (
        birt.agreement(classes, build_bookmark().low_draws(-0.8, 10, seed=k))["kappa"] for k in (1, 2)
    )
    assert same_seed_kappa == pytest.approx(other_seed_kappa, abs=0.02)


def test_several_cuts():
    panel = pd.concat([PANEL.assign(level="low"), PANEL.assign(level="high", page=PANEL["page"] + 5)])
    cuts = build_bookmark().cuts(panel)
    assert cuts.index.tolist() == [(1, "low"), (1, "high"), (2, "low"), (2, "high")]
    assert cuts["cut"][2, "high"] == build_bookmark().booklet["rp_location"].iloc[8]
    two_cuts, one_cut = (
        build_bookmark().accuracy(cuts.loc[2], seed=1),
        build_bookmark().accuracy(cuts.loc[2, "low"], seed=1),
    )
    assert two_cuts["accuracy"] < one_cut["accuracy"] and two_cuts["consistency"] < one_cut["consistency"]


@pytest.mark.parametrize("sd", [0, 0.05, 0.5])
def test_probability_below_matches_numerical_integration(sd):
    fit, theta = build_bookmark().fit, np.linspace(-8, 8, 3200, endpoint=False) + 0.0025
    scores, difficulty = fit.data.to_wide().to_numpy()[:200], fit.point["difficulty"][:, None]
    joint = np.exp(
        compute_log_likelihoods(scores, np.ones(14), difficulty, theta) - (theta / fit.point["sd"]) ** 2 / 2
    )
    expected = joint @ stats.norm.cdf(-0.7, theta, sd + 1e-9) / joint.sum(axis=1)
    cut = pd.Series({"cut": -0.7, "cut_sd": sd})
    np.testing.assert_allclose(build_bookmark().below(cut)[:200], expected, atol=1e-4)


@pytest.mark.parametrize("sd", [0, pytest.param(0.8, marks=pytest.mark.slow)])
def test_low_draws_of_normal_abilities_average_to_the_probability(sd):
    bookmark = birt.Bookmark(
        birt.IRT(create_responses(simulate_logistic_frame(7, 1500, 14, slope=1.0)), "Rasch").fit("ml", seed=1)
    )
    cut = pd.Series({"cut": -0.7, "cut_sd": sd})
    draws = bookmark.low_draws(cut, 600 if sd else 50, seed=1)
    assert float(draws.mean()) == pytest.approx(bookmark.below(cut).mean(), abs=0.03)


def test_accuracy_consistency_and_impact_match_true_values():
    first = simulate_logistic_frame(1, 10_000, 15, slope=1.0)
    theta = np.array(first.attrs["theta"])
    second = create_responses(simulate_logistic_frame(2, 10_000, 15, slope=1.0, theta=theta))
    bookmark = birt.Bookmark(birt.IRT(create_responses(first), "Rasch").fit("ml", seed=1))
    low, actual = bookmark.low(-1), bookmark.accuracy(-1, seed=1)
    assert actual["too_low"] == pytest.approx(np.mean(low & (theta >= -1)), abs=0.008)
    assert actual["accuracy"] == pytest.approx(np.mean(low == (theta < -1)), abs=0.01)
    assert actual["consistency"] == pytest.approx(np.mean(low == bookmark.low(-1, data=second)), abs=0.01)
    assert bookmark.impact(-1)["share_below"].item() == pytest.approx(np.mean(theta < -1), abs=0.01)


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        (PANEL.assign(page=15), "15 are outside the booklet, which has the pages 1 to 14"),
        (PANEL.assign(page=0), "outside the booklet"),
        (PANEL.assign(page=2.5), "outside the booklet"),
        (PANEL.assign(page=np.nan), "no value"),
        (PANEL.drop(columns="page").assign(item="M1PTI99"), "no items 'M1PTI99'"),
        (PANEL.assign(item="M1PTI1"), "not on the pages"),
        (PANEL.assign(panelist="a"), "two bookmarks"),
        (PANEL.drop(columns="panelist").rename(columns={"round": "Round"}), "'Round' to 'round'"),
        (PANEL.assign(levels="low"), "'levels' to 'level'"),
        (PANEL.drop(columns="page"), "need a column"),
        ([1, 2], "must be a DataFrame"),
    ],
)
def test_invalid_placements_raise(placements, message):
    with pytest.raises(birt.DataError, match=message):
        build_bookmark().cuts(placements)


def test_invalid_arguments_raise():
    with pytest.raises(birt.ModelError, match="between 0 and 1"):
        birt.Bookmark(build_bookmark().fit, 67)
    with pytest.raises(birt.ModelError, match="continuous ability"):
        birt.Bookmark(fit_mixture("fims", 3))
    with pytest.raises(birt.ModelError, match="one row of `cuts`"):
        build_bookmark().below(build_bookmark().cuts(PANEL))
    guessing = birt.IRT(
        get_cached_fit("lsat").data, "3PL", fixed={"guessing": {"item*": 0, "item2": 0.3}}
    ).fit("ml")
    with pytest.raises(birt.ModelError, match=r"'item2' do not rise through 0\.25"):
        birt.Bookmark(guessing, 0.25)


def test_plots_show_the_tables():
    fit, rasch = fit_mixture("fims", 3), build_bookmark().fit
    lines = birt.plot_class_profiles(fit).lines
    np.testing.assert_allclose(lines[0].get_ydata(), birt.class_profiles(fit)["probability"][1])
    figure = birt.plot_class_scores(fit, birt.abilities(rasch, "wle"), -0.7)
    assert [ax.lines[-1].get_xdata()[0] for ax in figure.axes] == [-0.7] * 4
    assert sum(line.get_ydata().sum() for line in figure.axes[2].lines[:3]) == 6371
    fits = {"$Rasch$": rasch, "Classes": fit}
    ax = birt.plot_difficulties(fits)
    assert ax.get_xlabel() == r"Difficulty: \$Rasch\$" and float(ax.get_title()[4:]) > 0.999
    share = birt.residuals(fit, kind="bivariate", draws=0).attrs["share_large"]
    assert f"{share:.1%}" in birt.plot_model_residuals(fits).axes[1].get_xticklabels()[1].get_text()
    selection = birt.select_classes(fit.data, range(1, 4), 0, loo=False, replication=False)
    abic = selection.table["abic"]
    np.testing.assert_allclose(birt.plot_class_criteria(selection).lines[2].get_ydata(), abic - abic.min())
