"""The accuracy and consistency of raw-score cuts, and Bookmark pages for score points."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import bayesirt as birt
from tests.contracts.models import fit_model
from tests.scoring.sum_score_support import compute_binary_curves, fit_published_items, load_published_items
from tests.support import get_cached_fit, load_dataset

STATISTICS = ["accuracy", "too_low", "too_high", "consistency", "kappa"]


def compute_empirical_statistics(true_level, first, second):
    chance = sum(np.mean(first == level) * np.mean(second == level) for level in np.unique(first))
    consistency = np.mean(first == second)
    shares = [np.mean(compare(first, true_level)) for compare in (np.equal, np.less, np.greater)]
    return [*shares, consistency, (consistency - chance) / (1 - chance)]


@pytest.mark.parametrize("ability_cuts", [None, [-0.3, 1.0]])
def test_statistics_match_two_simulated_administrations(ability_cuts):
    rng, cuts = np.random.default_rng(1), [15, 24.5]
    theta = rng.normal(size=200_000)
    correct = compute_binary_curves(load_published_items("true")[:36], theta)[:, 1]
    first, second = ((rng.random(correct.shape) < correct).sum(axis=0)[:, None] >= cuts for _ in range(2))
    true = correct.sum(axis=0)[:, None] >= cuts if ability_cuts is None else theta[:, None] >= ability_cuts
    table = birt.assess_cut_scores(
        fit_published_items(), cuts, items="qx*", ability_cuts=ability_cuts, group="a"
    )
    assert table.index.tolist() == [15, 24.5, "all"]
    np.testing.assert_allclose(table["pass_rate"].iloc[:2], first.mean(axis=0), atol=0.003)
    for label, columns in zip(table.index, ([0], [1], [0, 1]), strict=True):
        expected = compute_empirical_statistics(*(x[:, columns].sum(axis=1) for x in (true, first, second)))
        np.testing.assert_allclose(table.loc[label, STATISTICS], expected, atol=0.004)


def test_pass_rate_matches_the_data_and_has_its_sampling_error():
    fit = get_cached_fit("timss", "GPCM")
    is_passing = fit.data.to_wide()[fit.data.item_ids].sum(axis=1) >= 8
    row = birt.assess_cut_scores(fit, 8).loc[8]
    assert row["pass_rate"] == pytest.approx(is_passing.mean(), abs=0.03)
    assert 0.7 < row["pass_rate_sd"] / is_passing.sem() < 1.1


def test_no_expected_score_reaches_the_maximum():
    row = birt.assess_cut_scores(get_cached_fit("timss", "GPCM"), 15).loc[15]
    assert row["too_high"] == pytest.approx(row["pass_rate"]) and row["too_low"] == pytest.approx(0)


def test_true_level_of_a_latent_class_is_exact():
    fit = fit_model("mixture_rasch")
    cut = fit.point["location"].mean()
    row = birt.assess_cut_scores(fit, 5, ability_cuts=cut).loc[5]
    assert row["pass_rate"] - row["too_high"] + row["too_low"] == pytest.approx(fit.point["share"][1])


@pytest.mark.parametrize(
    ("cuts", "options", "message"),
    [
        ([9, 5], {}, "`cuts` must be in increasing order"),
        ([5, 5], {}, "`cuts` must be in increasing order"),
        ([5, 9], {"ability_cuts": [1, 0]}, "`ability_cuts` must be in increasing order"),
        ([5, 9], {"ability_cuts": 0}, "one for each"),
        (15, {}, "at most 14"),
        (-0.5, {}, "above 0"),
        (np.nan, {}, "finite number"),
        ([], {}, "At least one"),
    ],
)
def test_invalid_cuts_raise(cuts, options, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.assess_cut_scores(get_cached_fit("fims"), cuts, **options)


@cache
def build_score_bookmark():
    fit = birt.IRT(load_dataset("timss"), "GRM").fit("ml", draws=10, seed=1, progressbar=False)
    return birt.Bookmark(fit, pages="score")


def test_score_pages_are_where_the_cumulative_probability_is_rp():
    booklet, items = build_score_bookmark().booklet, build_score_bookmark().fit.items()
    assert booklet.index.names == ["item", "score"] and booklet["page"].tolist() == list(range(1, 16))
    assert booklet["rp_location"].is_monotonic_increasing
    for (item, score), row in booklet.iterrows():
        slope, threshold = items.loc[item, ["slope", f"step{score}"]]
        assert row["difficulty"] == pytest.approx(threshold, abs=1e-6)
        assert expit(slope * (row["rp_location"] - threshold)) == pytest.approx(0.67, abs=1e-6)


def test_offset_is_added_to_the_thurstonian_threshold():
    fit = fit_model("irt_gpcm")
    offset, median = (
        birt.Bookmark(fit, *arguments, pages="score", items="q1").booklet["rp_location"]
        for arguments in ((0.67, logit(0.67)), (0.5,))
    )
    np.testing.assert_allclose(offset, median + logit(0.67))


def test_placements_name_a_page_or_an_item_and_score():
    bookmark = build_score_bookmark()
    placements = bookmark.booklet.iloc[[1, 6, 13]].reset_index()
    expected = bookmark.cuts(placements[["page"]])
    assert expected["cut"].item() == pytest.approx(placements["rp_location"].mean())
    for columns in (["item", "score"], ["item", "page"], ["item", "score", "page"]):
        pd.testing.assert_frame_equal(bookmark.cuts(placements[columns]), expected)
    binary_cut = bookmark.cuts(pd.DataFrame({"item": ["M032166"]}))["cut"].item()
    assert binary_cut == bookmark.booklet.loc[("M032166", 1), "rp_location"]
    assert bookmark.impact().index.equals(bookmark.booklet.index)


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ({"item": ["M032757"]}, "a page for each score"),
        ({"item": ["M032757"], "score": [3]}, "no pages for"),
        ({"item": ["M032757"], "score": [1], "page": [15]}, "not on the pages"),
        ({"item": ["M03275"], "score": [1]}, "Did you mean"),
        ({"page": [16]}, "pages 1 to 15"),
    ],
)
def test_invalid_score_placements_raise(placements, message):
    with pytest.raises(birt.DataError, match=message):
        build_score_bookmark().cuts(pd.DataFrame(placements))


def test_panelist_with_levels_out_of_order_is_named():
    columns = {"panelist": list("aabbcc"), "level": ["basic", "advanced"] * 3, "page": [2, 9, 10, 3, 4, 11]}
    with pytest.warns(birt.FitWarning, match=r"out of order.*\(1, 'b'\), relative"):
        build_score_bookmark().cuts(pd.DataFrame(columns))
