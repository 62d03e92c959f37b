import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from bayesirt.data import Cells, Responses
from bayesirt.errors import DataError


@pytest.fixture
def data():
    frame = pd.DataFrame(
        {
            "land": ["b", "a", "b", "a"],
            "school": [10, 10, 2, 10],
            "level": pd.Categorical(["low", "high", "low", "high"], ["low", "middle", "high"]),
            "age": [9, None, 9, 8],
            "q1": [1, 0, 0, 1],
            "q2": [2, 1, 0, None],
            "r1": [1, None, 0, None],
        },
        list("wxyz"),
    )
    return Responses.from_wide(frame, ["q*", "r1"])


def test_immutable_also_after_pickling(data):
    for instance in (data, pickle.loads(pickle.dumps(data))):
        with pytest.raises(AttributeError, match="immutable"):
            instance.credit = "mine"
        persons, items = instance.persons, instance.items
        persons.loc["w", "school"] = items.loc["q1", "max_score"] = 5
        persons.index.name = instance.item_ids.name = "mine"
        assert instance.persons.loc["w", "school"] == 10
        assert instance.items["max_score"].tolist() == [1, 2, 1]
        assert (instance.person_ids.name, instance.item_ids.name) == ("person", "item")
        assert not any(
            a.flags.writeable for a in (*instance.cells, instance.max_score, instance.category_counts)
        )


def test_no_persons(data):
    empty = Responses(Cells(np.zeros(1), np.zeros(0), np.zeros(0)), pd.DataFrame(), data.items)
    assert repr(empty) == "<Responses: 0 persons, 3 items, 0 responses scored 0-2>"
    assert empty.to_wide().shape == (0, 3)
    assert empty.describe()["flag"].eq("nobody asked").all()


@pytest.mark.parametrize(
    ("spec", "codes", "labels"),
    [
        ("school", [1, 1, 0, 1], [2, 10]),
        ("lev*", [0, 1, 0, 1], ["low", "high"]),
        (["land", "school"], [2, 0, 1, 0], ["a/10", "b/2", "b/10"]),
    ],
)
def test_grouping(data, spec, codes, labels):
    assert [part.tolist() for part in data.grouping(spec)] == [codes, labels]


def test_select_and_drop_agree_with_pandas(incomplete_scores):
    data = Responses.from_wide(incomplete_scores)
    persons, items = ["p9", "p3", "p20"], ["e", "f", "a"]
    selected = data.select(persons=persons, items=items)
    assert_frame_equal(selected.to_wide(), incomplete_scores.loc[persons, items])
    assert selected.cells.to_sparse(3).has_sorted_indices
    assert selected.max_score.tolist() == [2, 2, 2]
    assert_frame_equal(
        data.drop(persons=persons, items="[ab]").to_wide(),
        incomplete_scores.drop(persons).drop(columns=["a", "b"]),
    )
    mask = incomplete_scores["a"] > 0
    for spec in (mask, mask.sort_index(), mask.to_numpy(), mask.tolist()):
        assert_frame_equal(data.select(persons=spec).to_wide(), incomplete_scores[mask])


def test_split_and_common_items(data):
    parts = data.split("land")
    assert {land: part.item_ids.tolist() for land, part in parts.items()} == {
        "a": ["q1", "q2"],
        "b": ["q1", "q2", "r1"],
    }
    assert parts["a"].person_ids.tolist() == ["x", "z"]
    assert parts["a"].max_score.tolist() == [1, 2]
    assert_frame_equal(data.common_items("land").to_wide(), data.to_wide()[["q1", "q2"]])


def test_dichotomise(data):
    assert data.dichotomise().to_wide()["q2"].dropna().tolist() == [1, 0, 0]
    assert data.dichotomise("right").to_wide()["q2"].dropna().tolist() == [1, 1, 0]
    assert data.dichotomise("right").max_score.tolist() == [1, 1, 1]
    assert data.dichotomise("drop").item_ids.tolist() == ["q1", "r1"]


def test_concat_matches_items_by_label(incomplete_scores):
    late, early = incomplete_scores[["e", "a", "b"]].clip(upper=1), incomplete_scores[["b", "d", "e"]]
    data = Responses.concat({2018: Responses.from_wide(late), 2015: Responses.from_wide(early)}, "year")
    expected = pd.concat([late.add_prefix("2018/", axis=0), early.add_prefix("2015/", axis=0)])
    assert_frame_equal(data.to_wide(), expected)
    assert data.cells.to_sparse(4).has_sorted_indices
    assert data.max_score.tolist() == [2, 1, 2, 2]
    assert data.grouping("year")[1].tolist() == [2018, 2015]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.grouping("age"), "'age' has no value for the persons 'x'"),
        (lambda data: data.columns("lnad"), "Did you mean 'land'"),
        (lambda data: data.select(persons=["w", "v"]), "id 'v'"),
        (lambda data: data.select(persons=["w", "w"]), "more than once"),
        (lambda data: data.select(persons=[True]), "1 values for 4 persons"),
        (lambda data: data.select(persons=pd.Series([True] * 4)), "not indexed by the person ids"),
        (lambda data: data.select(persons=data.persons["age"].astype("Int8") > 8), "persons 'x'"),
        (lambda data: data.select(items="Q*"), "No item matches"),
        (lambda data: data.drop(items="*"), "no items"),
        (lambda data: data.select(items="r1").common_items("land"), "No item was administered in all"),
        (lambda data: data.dichotomise("half"), "'wrong', 'right', 'drop'"),
        (lambda data: Responses.concat({1: data}, "land"), "already"),
        (lambda data: Responses.concat([data], "year"), "mapping"),
    ],
)
def test_invalid_arguments_raise(data, call, message):
    with pytest.raises(DataError, match=message):
        call(data)
