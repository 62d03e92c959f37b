"""The data that a longitudinal model accepts and rejects, and its saved fits and simulations."""

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.longitudinal.panels import COLUMNS, FIT_OPTIONS, ITEM_IDS, build_model, fit_model, simulate_frame

DATES = pd.to_datetime(["2020-01-01", "2020-07-01", "2022-01-01"])


def relabel_waves(labels):
    return simulate_frame().assign(
        wave=lambda rows: rows["wave"].map(dict(zip([0, 1, 3], labels, strict=True)))
    )


def test_concatenated_occasions_need_no_person_column():
    frame = simulate_frame(years=(0, 3)).assign(student=lambda rows: "s/" + rows["student"].astype(str))
    parts = {
        name: birt.Responses.from_wide(frame[frame["wave"] == year], ITEM_IDS, "student")
        for name, year in [("pre", 0), ("post", 3)]
    }
    model = birt.Longitudinal(birt.Responses.concat(parts, "occasion"))
    assert model.distribution.dimensions.tolist() == ["pre", "post"]
    assert set(model.data.persons) == {"treated", "school", "weight"}
    expected = frame.pivot(index="student", columns="wave", values="q2").loc[model.data.person_ids]
    assert np.array_equal(model.data.to_wide()[["pre/q2", "post/q2"]], expected, equal_nan=True)


@pytest.mark.parametrize(
    ("labels", "times", "expected"),
    [
        (["week 2", "week 10", "week 26"], None, [2, 10, 26]),
        (DATES, None, [0, 0.5, 2]),
        (DATES, dict(zip(DATES, [0, 1, 5], strict=True)), [0, 1, 5]),
        ([1, 2, 3], {1: 0, 2: 6, 3: 24}, [0, 6, 24]),
    ],
)
def test_times_follow_the_labels(labels, times, expected):
    model = build_model(relabel_waves(labels), growth="linear", times=times)
    assert model.distribution.times == pytest.approx(expected, abs=0.01)


def test_dates_select_their_occasions():
    fit = build_model(relabel_waves(DATES)).fit("ml", seed=1)
    expected = birt.score_change(fit, *map(str, DATES[:2]))
    for first, second in (DATES[:2], DATES.date[:2], DATES.to_numpy()[:2], ("2020-01-01", "2020-07-01")):
        pd.testing.assert_frame_equal(birt.score_change(fit, first, second), expected)
        assert birt.select_dimension(fit, second).data.item_ids.str.startswith("2020-07-01").all()
    with pytest.raises(birt.ModelError, match="no occasion '2021-01-01'"):
        birt.score_change(fit, "2021-01-01")


def test_several_columns_identify_a_person():
    model = build_model(
        simulate_frame().assign(seat=lambda rows: rows["student"] % 20), person=["school", "seat"]
    )
    assert model.data.n_persons == simulate_frame()["student"].nunique()
    assert model.replace(data=model.simulate(seed=1)).data.person_ids.equals(model.data.person_ids)


def test_labels_without_an_order_or_times_raise():
    frame = relabel_waves(labels := ["baseline", "6 months", "2 years"])
    with pytest.raises(birt.DataError, match="no defined order"):
        build_model(frame)
    frame["wave"] = pd.Categorical(frame["wave"], labels, ordered=True)
    for times in (None, {"baseline": 0}, dict(zip(labels, [0, 6, 2], strict=True))):
        with pytest.raises(birt.ModelError, match=r"increasing time.*'baseline', '6 months'"):
            build_model(frame, growth="linear", times=times)


def test_a_person_twice_on_one_occasion_raises():
    frame = simulate_frame()
    with pytest.raises(birt.DataError, match=r"several rows on one occasion: '105 on 1'"):
        build_model(pd.concat([frame, frame.query("student == 105 and wave == 1")], ignore_index=True))


@pytest.mark.parametrize(("family", "growth"), [("2PL", None), ("Rasch", None), ("2PL", "linear")])
def test_occasions_without_a_shared_item_raise(family, growth):
    frame = simulate_frame().copy()
    frame.loc[frame["wave"] < 3, ITEM_IDS[4:]] = frame.loc[frame["wave"] == 3, ITEM_IDS[:4]] = np.nan
    with pytest.raises(birt.DataError, match=r"shared items.*0, 1 had 'q1'.*; 3 had 'q5'"):
        build_model(frame, family, growth=growth).fit("ml")


def test_occasions_that_nobody_attended_together_raise_unless_growth_connects_them():
    def remove_overlap(frame):
        return frame[frame["wave"] != 3 * frame["treated"]]

    for growth in (None, "linear"):
        with pytest.raises(birt.DataError, match="Nobody attended both occasions in '0/3'"):
            build_model(remove_overlap(simulate_frame()), growth=growth).fit("ml")
    build_model(remove_overlap(simulate_frame(years=(0, 1, 2, 3))), growth="linear").check_data()


def test_a_group_that_misses_an_occasion_raises():
    with pytest.raises(birt.DataError, match="Nobody in the group 1 has responses on the occasions 3"):
        build_model(simulate_frame().query("treated == 0 or wave < 3"), groups="treated").fit("ml")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"predictors": "ability"},
            birt.DataError,
            "'ability' of `predictors` need one value for each person",
        ),
        ({"groups": "wave"}, birt.DataError, "'wave' of `groups` need one value"),
        ({"person": None}, birt.DataError, "identifies a person"),
        ({"person": "studnet"}, birt.DataError, "Did you mean 'student'"),
        ({"person": "wave"}, birt.ModelError, "different person columns"),
        ({"growth": "quadratic"}, birt.ModelError, "`growth` must be"),
        ({"times": {0: 1}}, birt.ModelError, "`times` needs"),
        ({"growth": "linear", "fixed": {"residual_sd": 0}}, birt.ModelError, "above zero"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        build_model(**options)


def test_one_occasion_raises():
    with pytest.raises(birt.DataError, match="only the occasion 1"):
        build_model(simulate_frame().query("wave == 1"))


def test_a_weight_that_varies_within_persons_raises():
    frame = simulate_frame().assign(weight=lambda rows: 1 + rows["wave"])
    with pytest.raises(birt.DataError, match="'weight' of the survey"):
        birt.Longitudinal(birt.Responses.from_wide(frame, ITEM_IDS, survey=birt.Survey("weight")), **COLUMNS)


@pytest.mark.parametrize("persons", [True, False])
def test_a_saved_fit_scores_new_persons(persons, tmp_path):
    fit = fit_model(growth="linear", predictors="treated")
    fit.save(tmp_path / "fit.nc", persons=persons)
    loaded = birt.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(birt.estimate_growth(loaded), birt.estimate_growth(fit))
    data = birt.Responses.from_wide(simulate_frame().query("student < 110"), ITEM_IDS)
    scores, expected = birt.score_change(loaded, 1, data=data), birt.score_change(fit, 1, 3)
    assert np.allclose(scores, expected.loc[scores.index], atol=0.03)


@pytest.mark.slow
def test_a_shared_calibration_omits_a_group_with_few_persons_on_one_occasion(tmp_path):
    frame = simulate_frame(years=(0, 3)).assign(arm=lambda rows: rows["treated"].mask(rows["school"] == 0, 2))
    frame = frame.query("arm < 2 or wave == 0 or student < 108")
    fit = build_model(frame, "Rasch", growth="linear", groups="arm").fit("ml", **FIT_OPTIONS)
    fit.save(tmp_path / "fit.nc", persons=False)
    assert birt.estimate_growth(birt.load(tmp_path / "fit.nc")).index.tolist() == [0, 1]


def test_simulation_keeps_the_rows_and_uses_a_table_of_items():
    fit = fit_model(years=(0, 3))
    model = fit.model.replace(fixed={"mean": {3: 2}, "sd": 1, "correlation": 0.5})
    data = model.simulate(fit.items(), seed=1)
    assert (data.n_persons, data.item_ids.tolist()) == (len(simulate_frame(years=(0, 3))), ITEM_IDS)
    assert np.allclose(data.items["true_slope"], fit.items()["slope"])
    assert data.persons.groupby("wave")["true_ability"].mean().tolist() == pytest.approx([0, 2], abs=0.15)
    assert model.replace(data=data).data.n_persons == fit.data.n_persons
