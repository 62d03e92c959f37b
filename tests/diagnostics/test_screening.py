"""afrassa1997_infit.csv holds the figures of Afrassa & Keeves (1997), appendices C and D."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from bayesirt.diagnostics.screening import find_misfitting_items
from tests.diagnostics.simulation import FIT_OPTIONS, fit_ml
from tests.support import create_responses, load_dataset, simulate_logistic_frame

FAST_OPTIONS = {"method": "ml", **FIT_OPTIONS}


def simulate_misfitting_items():
    return simulate_logistic_frame(
        1, 1500, 20, np.r_[np.full(6, 1.3), 0, np.full(5, 1.3), -1.3, np.full(7, 1.3)]
    )


def test_infit_rule_reproduces_published_deletions():
    published = pd.read_csv(Path(__file__).with_name("afrassa1997_infit.csv"), index_col=["year", "item"])
    assert set(find_misfitting_items(published["infit_before"], (0.77, 1.30)).index) == set(
        published.index[published["deleted"] == 1]
    )


def test_items_are_dropped_sequentially_and_still_scored():
    data = create_responses(simulate_misfitting_items())
    result = birt.screen(birt.IRT(data, "Rasch"), **FAST_OPTIONS)
    assert result.log[["step", "label"]].to_numpy().tolist() == [[1, "q13"], [2, "q7"]]
    second_step_infit = birt.item_fit(fit_ml(data.drop(items="q13")), draws=0).loc["q7", "infit"]
    assert result.log["value"][1] == pytest.approx(second_step_infit, abs=1e-4)
    assert result.kept.item_ids.equals(data.item_ids.drop(["q7", "q13"]))
    assert result.items["infit_after"].dropna().between(0.77, 1.3).all()

    calibration_items, all_items = result.calibration.items(), result.fit.items()
    np.testing.assert_allclose(
        all_items.loc[calibration_items.index, "difficulty"], calibration_items["difficulty"]
    )
    assert (all_items.loc[["q7", "q13"], "difficulty_sd"] > 0).all()
    assert (birt.abilities(result.fit)["n_responses"] == 20).all()
    assert "2 of 20 items" in repr(result)


def test_misfitting_persons_are_dropped():
    frame = simulate_logistic_frame(2, 800, 40, 1.0, np.linspace(2, -2, 40))
    frame.iloc[[3, 30]] = 1.0 * (np.arange(40) >= 20)
    result = birt.screen(birt.IRT(data := create_responses(frame), "Rasch"), **FAST_OPTIONS)
    assert result.log[["kind", "label"]].to_numpy().tolist() == [["person", 3], ["person", 30]]
    assert result.kept.n_persons == 798 and len(birt.abilities(result.fit, data=data)) == 800
    assert birt.screen(birt.IRT(data, "Rasch"), person_t=None, **FAST_OPTIONS).log.empty


def test_settings_of_dropped_item_are_preserved():
    data = create_responses(simulate_misfitting_items())
    model = birt.IRT(data, {"*": "2PL", "q7": "1PL"}, fixed={"intercept": {"q7": 0.4, "q2": 1.0}})
    result = birt.screen(model, item_rest=0.15, **FAST_OPTIONS)
    assert result.log["label"].tolist() == ["q13", "q7"]
    assert result.fit.items().loc[["q2", "q7"], "intercept"].tolist() == [1.0, 0.4]


def test_a_misfitting_anchor_is_freed():
    anchors = fit_ml(simulate_logistic_frame(5, 1500, 20, 1.3)).items().loc[["q1", "q2", "q3", "q13"]]
    result = birt.screen(
        birt.IRT(create_responses(simulate_misfitting_items()), "Rasch", anchors=anchors), **FAST_OPTIONS
    )
    items = result.fit.items()
    assert items.loc["q1", "difficulty"] == anchors.loc["q1", "difficulty"]
    assert items.loc["q13", "difficulty_sd"] > 0


@pytest.mark.slow
def test_partial_credit_and_a_survey():
    result = birt.screen(
        birt.IRT(load_dataset("pisa"), "Rasch", groups="country"), (0.8, 1.12), **FAST_OPTIONS
    )
    assert len(result.log) and result.kept.survey is not None and result.fit.weighted
    assert result.fit.data.n_items == load_dataset("pisa").n_items


def test_screening_stops_at_minimum_item_count():
    with pytest.warns(birt.FitWarning, match="Only 3 items"):
        assert (
            birt.screen(
                birt.IRT(load_dataset("lsat"), "Rasch"), (0.99999, 1.00001), **FAST_OPTIONS
            ).kept.n_items
            == 3
        )


@pytest.mark.parametrize(
    "options", [{"infit": (1.3, 0.77)}, {"infit": 1.3}, {"person_t": -1}, {"item_rest": 20}, {"at": "eap"}]
)
def test_invalid_settings_raise(options):
    with pytest.raises(birt.ModelError, match=next(iter(options))):
        birt.screen(birt.IRT(load_dataset("lsat"), "Rasch"), **options)


def test_weak_item_with_a_free_slope_is_dropped_by_default():
    frame = simulate_logistic_frame(6, 1500, 12, np.r_[np.full(4, 1.2), 0.1, np.full(7, 1.2)])
    result = birt.screen(birt.IRT(create_responses(frame), "2PL"), **FAST_OPTIONS)
    assert result.log[["label", "statistic"]].to_numpy().tolist() == [["q5", "item_rest"]]
    assert birt.screen(birt.IRT(load_dataset("lsat"), "2PL"), **FAST_OPTIONS).log.empty


@pytest.mark.parametrize("family", ["Rasch", pytest.param("1PL", marks=pytest.mark.slow)])
def test_dropped_items_distort_neither_the_population_nor_the_abilities(family):
    frame = simulate_misfitting_items()
    ability = np.array(frame.attrs["theta"])
    frame = frame.assign(
        sex=np.arange(1500) % 2, age=20 + 3 * (ability + np.random.default_rng(7).normal(size=1500))
    )
    result = birt.screen(
        birt.IRT(create_responses(frame), family, groups="sex", predictors="age"), **FAST_OPTIONS
    )
    for name in ("mean", "sd", "coefficient"):
        np.testing.assert_allclose(result.fit.point[name], result.calibration.point[name], atol=1e-9)
    assert result.fit.items().loc["q13", "slope"] < 0
    scored, calibrated = (birt.abilities(fit)["ability"] for fit in (result.fit, result.calibration))
    assert scored.std() == pytest.approx(calibrated.std(), rel=0.08)


@pytest.mark.filterwarnings("ignore:Everyone has the same score")
def test_constant_item_is_the_only_one_dropped():
    result = birt.screen(
        birt.IRT(create_responses(simulate_logistic_frame(8, 800, 10, 1.0).assign(q11=1)), "Rasch"),
        **FAST_OPTIONS,
    )
    assert result.log["label"].tolist() == ["q11"]
