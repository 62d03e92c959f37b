import numpy as np
import pandas as pd
import pytest

from bayesirt.data import Responses
from bayesirt.errors import DataError

MISSING = -1


def build_single_item(values, **options):
    return Responses.from_wide(pd.DataFrame({"q": values}), **options)


def score_values(values, **options):
    return build_single_item(values, **options).to_wide()["q"].fillna(MISSING).tolist()


def test_score_and_blank_representations_are_normalized():
    assert score_values([" 1 ", "1.0", "1,0", "TRUE", "false", 0, 2.0, True]) == [1, 1, 1, 1, 0, 0, 2, 1]
    blanks = ["", " ", "NA", "n/a", ".", "NaN", "null", None, np.nan, pd.NA]
    assert score_values([0, *blanks]) == [0] + [MISSING] * len(blanks)


@pytest.mark.parametrize("dtype", ["float32", "Int8", "boolean", "category", "object", "float64[pyarrow]"])
def test_column_types(dtype):
    assert score_values(pd.Series([1, None, 0]).astype(dtype)) == [1, MISSING, 0]


@pytest.mark.parametrize("code", [7, 8, 9, 99, 999, -94, 0.5, "r", np.inf, 5])
def test_undeclared_code_raises_and_declared_code_is_counted(code):
    values = [0, 1, code, code]
    with pytest.raises(DataError, match=rf"Item 'q': '?{code}.*missing=.*wrong=.*items="):
        build_single_item(values)
    assert score_values(values, missing=code) == [0, 1, MISSING, MISSING]
    assert score_values(values, wrong=[code]) == [0, 1, 0, 0]
    assert build_single_item(values, missing=code).describe().loc["q", f"missing_{code}"] == 2


def test_declared_codes_are_normalized_and_counted_by_item():
    frame = pd.DataFrame({"a": [0, 1, 9, "9.0", "R"], "b": [1, 0, 7, 9, 1]})
    data = Responses.from_wide(frame, missing=["7", "r"], wrong=9)
    counts = data.describe()[["missing_7", "missing_r", "wrong_9"]]
    assert counts.to_numpy().tolist() == [[0, 1, 2], [1, 0, 1]]
    assert data.select(items="b").describe()["wrong_9"].tolist() == [1]
    assert "wrong_9" not in data.select(persons=[0]).describe()


def test_blanks_can_be_wrong():
    assert score_values([1, None, "", "."], wrong="") == [1, 0, 0, MISSING]
    assert score_values([1, None, "."], wrong=".") == [1, MISSING, 0]


def test_error_names_every_invalid_item():
    with pytest.raises(DataError, match=r"Item 'a'.*Also affected: 'c'") as error:
        Responses.from_wide(pd.DataFrame({"a": [0, 9], "b": [0, 1], "c": [0, 8]}), items="*")
    assert "items=" not in str(error.value)


def test_long_scales_and_small_gaps_keep_their_labels():
    assert score_values([0, *range(11)]) == [0, *range(11)]
    assert score_values([0, 3]) == [0, 3]
    data = build_single_item([0, 2, 3, 3])
    assert data.category_counts.tolist() == [[1, 0, 1, 2]]
    assert data.describe().loc["q", "flag"] == "unused score 1"
    assert score_values([0, 2, 3], key={"q": {0: 0, 2: 1, 3: 2}}) == [0, 1, 2]


@pytest.mark.parametrize("highest_code", [2, 5, 7])
def test_one_based_scale_raises_unless_declared(highest_code):
    values = list(range(1, highest_code + 1))
    with pytest.raises(DataError, match=r"lowest=1.*max_score="):
        build_single_item(values)
    assert score_values(values, lowest=1) == list(range(highest_code))
    assert build_single_item(values, lowest={"q": 1}).max_score.tolist() == [highest_code - 1]
    assert score_values(values, max_score=highest_code) == values


def test_wrong_codes_score_zero_on_a_shifted_scale():
    assert score_values([1, 2, 3, 9], lowest=1, wrong=9) == [0, 1, 2, 0]


def test_declared_range_disables_range_heuristics():
    assert score_values([0, 9, 100], max_score=100) == [0, 9, 100]
    table = pd.DataFrame({"item": ["q"], "max_score": [10]})
    assert build_single_item([0, 9], item_table=table).max_score.tolist() == [10]
    assert build_single_item([0, 9], item_table=table, max_score={"q": 12}).max_score.tolist() == [12]


def test_keys():
    assert score_values(["a", " B", "b", "", "C", "x"], key={"q": "B"}, missing="X") == [
        0,
        1,
        1,
        MISSING,
        0,
        MISSING,
    ]
    assert score_values([0, 1, 5, 3], key=pd.Series({"q": "3"})) == [0, 0, 0, 1]
    assert score_values(list("abc"), key={"q": ["a", "c"]}) == [1, 0, 1]
    assert score_values([1, 9], key={"q": 9}) == [0, 1]
    two_digit = {"q": {"01": 0, 11: 1, 21: 2, 96: None}}
    assert score_values([1, 11, 21, 96, 99], key=two_digit, wrong=99) == [0, 1, 2, MISSING, 0]
    assert build_single_item([1, 11], key=two_digit).max_score.tolist() == [2]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([0, 1], {"missing": 9, "wrong": "9.0"}, "9 is in both"),
        ([0, 1], {"missing": {"q": 9}}, "for all items"),
        ([0, 3], {"max_score": 2}, "3 cannot be.*0 to 2"),
        ([0, 1], {"max_score": 101}, "from 1 to 100"),
        ([0, 1], {"max_score": 0}, "from 1 to 100"),
        ([0, 1], {"lowest": 1}, "0 cannot be"),
        ([1, 2, 3, 4, 5, 7], {"lowest": 1}, "7 looks like"),
        ([1, 2, 3, 9], {"wrong": 9}, "lowest=1"),
        ([1, 2, 9], {"key": {"q": 2}}, "9 looks like"),
        (["a", "b", -94], {"key": {"q": "a"}}, "-94 looks like"),
        ([1, 2], {"key": {"q": "b"}}, "options are 1, 2"),
        ([1, 2], {"key": {"q": np.nan}}, "blank"),
        ([1, 2], {"key": {"q": 2}, "missing": 2}, "also in `missing=`"),
        ([1, 2], {"key": {"q": {1: 0}}}, "no score for 2"),
        ([1, 2], {"key": {"q": {1: 0, 2: 0.5}}}, "whole number"),
        ([1, 2], {"key": {"Q": 1}}, "names 'Q'.*Did you mean 'q'"),
        ([1, 2], {"key": [1]}, "mapping or a Series"),
        (range(20), {}, "column of ids"),
    ],
)
def test_invalid_codes_and_options_raise(values, options, message):
    with pytest.raises(DataError, match=message):
        build_single_item(values, **options)
