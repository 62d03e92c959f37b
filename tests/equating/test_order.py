import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from bayesirt.data.order import find_adjacent_grades, order_occasions
from tests.equating.simulation import FIT_OPTIONS, get_cached_trend, simulate_frames, stack_frames


def order_column(column):
    frame = pd.DataFrame({"q1": 1, "q2": 0, "wave": column})
    codes, labels = order_occasions(birt.Responses.from_wide(frame, "q*"), "wave")
    return labels.tolist(), codes.tolist()


def test_years_stacked_out_of_order_give_the_same_trend():
    by_year = simulate_frames(0)
    data = stack_frames({year: by_year[year] for year in (2010, 2000, 2005)})
    actual = birt.trend(data, "year", method="ml", **FIT_OPTIONS)
    assert actual.changes["change"].to_dict() == pytest.approx(
        get_cached_trend().changes["change"].to_dict(), abs=0.05
    )


def test_numbered_waves_are_sorted_numerically():
    assert order_column(["wave 10", "wave 2", "wave 9"]) == (["wave 2", "wave 9", "wave 10"], [2, 0, 1])


@pytest.mark.parametrize("labels", [["pre", "post"], ["TIMSS 99", "TIMSS 03"], [99, 3]])
def test_ordered_categorical_keeps_its_order(labels):
    assert order_column(pd.Categorical(labels, labels, ordered=True)) == (labels, [0, 1])


@pytest.mark.parametrize("labels", [["spring", "autumn"], ["autumn", "spring"], ["wave 2", "wave 1"]])
def test_stacked_text_keeps_its_order(labels):
    data = stack_frames(dict(zip(labels, simulate_frames(0).values(), strict=False)))
    assert order_occasions(data, "year")[1].tolist() == labels


def test_stacking_order_that_contradicts_the_numbers_raises():
    with pytest.raises(birt.DataError, match="ascending order"):
        order_occasions(
            stack_frames(dict(zip([95, 99, 3], simulate_frames(0).values(), strict=True))), "year"
        )


def test_second_column_needs_an_order_only_to_break_ties():
    frame = pd.DataFrame({"q1": 1, "q2": 0, "year": [2021, 2020, 2020], "term": ["fall", "spring", "fall"]})
    data = birt.Responses.from_wide(frame, "q*")
    assert order_occasions(data.drop(persons=[2]), ["year", "term"])[0].tolist() == [1, 0]
    with pytest.raises(birt.DataError, match="'term'"):
        order_occasions(data, ["year", "term"])
    data = data.with_persons(frame["term"].astype(pd.CategoricalDtype(["spring", "fall"], ordered=True)))
    assert order_occasions(data, ["year", "term"])[0].tolist() == [2, 0, 1]


def test_dates_are_sorted_chronologically():
    assert order_column(pd.to_datetime(["2020-05-01", "2019-11-01"]))[1] == [1, 0]


@pytest.mark.parametrize("dtype", [None, "category"])
@pytest.mark.parametrize(
    "labels",
    [
        ["before", "after"],
        ["TIMSS 99", "TIMSS 03"],
        ["week -2", "week -1"],
        ["3 years ago", "2 years ago"],
        ["11/2019", "05/2020"],
        [True, False],
    ],
)
def test_labels_without_a_defined_order_raise(labels, dtype):
    with pytest.raises(birt.DataError, match=r"'wave'.*ordered=True"):
        order_column(pd.Series(labels, dtype=dtype))
    with pytest.raises(birt.DataError, match="ordered=True"):
        find_adjacent_grades(pd.Series(labels, dtype=dtype))


@pytest.mark.parametrize(
    "labels", [["wave-10", "wave-9"], ["2020-01", "2019-12"], ["10", "9"], ["2nd", "1st"]]
)
def test_unordered_categorical_follows_its_values(labels):
    assert order_column(pd.Categorical(labels, labels))[1] == [1, 0]


@pytest.mark.parametrize("categories", [[6, 5, 3], ["Year 5", "Year 6", "Year 8"]])
def test_ordered_numbered_grades_are_adjacent_only_one_year_apart(categories):
    _, labels, pairs = find_adjacent_grades(pd.Series(pd.Categorical(categories, categories, ordered=True)))
    assert labels.to_numpy()[np.array(pairs)].tolist() == [categories[:2]]


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_text_grades_are_adjacent_by_their_numbers(dtype):
    _, labels, pairs = find_adjacent_grades(pd.Series(["Year 10", "Year 6", "Year 8", "Year 9"], dtype=dtype))
    assert labels.to_numpy()[np.array(pairs)].tolist() == [["Year 8", "Year 9"], ["Year 9", "Year 10"]]


def test_all_missing_grades_raise():
    data = stack_frames({year: frame.assign(grade=np.nan) for year, frame in simulate_frames(0).items()})
    with pytest.raises(birt.DataError, match="No occasion tested two adjacent"):
        birt.trend(data, "year", method="ml", grade_gain="grade", **FIT_OPTIONS)


def test_ordered_grades_keep_their_order():
    grade = pd.Categorical(["3e", "6e", "5e"], ["6e", "5e", "4e", "3e"], ordered=True)
    _, labels, pairs = find_adjacent_grades(pd.Series(grade))
    assert labels.to_numpy()[np.array(pairs)].tolist() == [["6e", "5e"]]
