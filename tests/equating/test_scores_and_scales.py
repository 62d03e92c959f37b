from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from scipy.special import expit

import bayesirt as birt
from bayesirt.scoring.raw_scores import extrapolate_logit
from tests.equating.simulation import FIT_OPTIONS, get_cached_trend
from tests.support import get_cached_fit, load_dataset, simulate_logistic_data


def test_the_papers_extreme_scores_reproduce():
    published = pd.read_csv(Path(__file__).with_name("afrassa1997_extreme_scores.csv"))
    actual = extrapolate_logit(*(published[f"logit_{name}"] for name in ("nearest", "second", "third")))
    assert actual.to_numpy() == pytest.approx(published["extrapolated"])


def test_score_table_inverts_the_expected_score_and_extrapolates():
    fit = get_cached_fit("fims", "Rasch")
    difficulty, table = fit.items()["difficulty"].to_numpy(), birt.score_table(fit)
    nonextreme = [
        optimize.brentq(lambda t, r=r: expit(t - difficulty).sum() - r, -9, 9) for r in range(1, 14)
    ]
    ability = [
        3 * nonextreme[0] - 3 * nonextreme[1] + nonextreme[2],
        *nonextreme,
        3 * nonextreme[-1] - 3 * nonextreme[-2] + nonextreme[-3],
    ]
    p = expit(np.subtract.outer(ability, difficulty))
    assert table["ability"].to_numpy() == pytest.approx(ability, abs=1e-3)
    assert table["ability_sd"].to_numpy() == pytest.approx(np.sum(p * (1 - p), axis=1) ** -0.5, abs=1e-3)
    assert table.index[table["extreme"]].tolist() == [0, 14]


def test_booklet_score_tables_match_person_abilities():
    data = get_cached_trend(steps=2).fits[2000].data
    fit, score = get_cached_trend(steps=2).fits[2000], data.to_wide().sum(axis=1).astype(int)
    table = birt.score_table(fit, "year", method="wle")
    table_abilities = table["ability"].loc[list(zip(data.persons["year"], score, strict=True))]
    assert table_abilities.to_numpy() == pytest.approx(birt.abilities(fit, "wle")["ability"], abs=1e-6)
    assert list(birt.score_table(fit).attrs["items"].values()) == list(table.attrs["items"].values())


def test_booklet_too_short_to_extrapolate_uses_wle_for_extreme_scores():
    tables = [
        birt.score_table(
            get_cached_fit("fims", "1PL"), {"short": load_dataset("fims").item_ids[:3]}, method=method
        )
        for method in ("ml", "wle")
    ]
    assert tables[0]["ability"].iloc[[0, 3]].tolist() == tables[1]["ability"].iloc[[0, 3]].tolist()
    assert tables[0]["ability"].is_monotonic_increasing


def test_unequal_slopes_have_no_table():
    with pytest.raises(birt.ModelError, match="equal slopes"):
        birt.score_table(get_cached_fit("fims"))


def test_item_centred_scale_subtracts_the_mean_of_each_draw():
    fit = get_cached_fit("fims", "Rasch", groups="country")
    draws = fit.get_values("difficulty") - fit.get_values("difficulty").mean(axis=1, keepdims=True)
    centred = birt.reporting_scale(fit, 0, 1).items()
    assert centred["difficulty"].mean() == pytest.approx(0, abs=1e-12)
    assert centred["difficulty_sd"].to_numpy() == pytest.approx(draws.std(axis=0, ddof=1))
    assert birt.reporting_scale(fit).apply(fit.items()["difficulty"].mean() + 0.37) == pytest.approx(537)


def test_a_group_can_set_the_scale():
    fit = get_cached_fit("fims", groups="country")
    actual = birt.reporting_scale(fit, 250, 50, group="JPN").population()
    assert actual.loc["JPN", ["mean", "sd", "mean_sd"]].tolist() == pytest.approx([250, 50, 0], abs=1e-9)
    assert birt.reporting_scale(fit).population().loc["AUS", ["mean", "sd"]].tolist() == [500, 100]
    with pytest.raises(birt.ModelError, match='origin="persons"'):
        birt.reporting_scale(fit, origin="items")
    with pytest.raises(birt.ModelError, match="above 0"):
        birt.reporting_scale(fit, unit=0)


def test_constant_item_does_not_shift_the_origin():
    data = simulate_logistic_data(1)
    with pytest.warns(birt.FitWarning):
        fit = birt.IRT(data.with_scores(data.cells.score | (data.cells.item == 0)), "Rasch").fit(
            "ml", **FIT_OPTIONS
        )
    assert birt.reporting_scale(fit).items()["difficulty"].iloc[1:].mean() == pytest.approx(500)


def test_trend_statistics_are_invariant_to_rescaling():
    before = get_cached_trend().report(grade_gain=37)
    after = birt.reporting_scale(before, 250, 50, origin="persons")
    assert after.means.loc[2000, ["mean", "sd"]].tolist() == pytest.approx([250, 50])
    columns = ["t", "effect_size", "years"]
    pd.testing.assert_frame_equal(after.changes[columns], before.changes[columns])


def test_booklet_labels_repeated_across_occasions_warn():
    fit = get_cached_trend().fits[2000]
    with pytest.warns(birt.FitWarning, match="Nobody with the booklets 'A', 'B'"):
        birt.score_table(fit, "state")
    assert set(map(len, birt.score_table(fit, ["year", "state"]).attrs["items"].values())) == {20}
