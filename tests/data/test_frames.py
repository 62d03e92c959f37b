import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal

from bayesirt.data import Responses, normalize_labels
from bayesirt.errors import DataError

WIDE = pd.DataFrame(
    {"qid": [30, 10, 20], "land": ["b", "a", "b"], "q1": [1, None, 0], "q2": [2, None, 0], "Q3": [1, 1, 0]}
)
LONG = pd.DataFrame(
    {
        "person": [2, 2, 1, 1],
        "item": ["b", "a", "a", "b"],
        "score": [1, 0, 1, 0],
        "age": [9, 9, 8, 8],
        "topic": ["y", "x", "x", "y"],
        "seconds": [1, 2, 3, 4],
    }
)


def test_cells_and_tables():
    data = Responses.from_wide(WIDE, "q*", "qid")
    assert [part.tolist() for part in data.cells] == [[0, 2, 2, 4], [0, 1, 0, 1], [1, 2, 0, 0]]
    assert [part.dtype for part in data.cells] == [np.int64, np.int32, np.int8]
    assert data.cells.person.tolist() == [0, 0, 2, 2]
    assert data.person_ids.tolist() == [30, 10, 20]
    assert data.persons.columns.tolist() == ["land", "Q3"]
    assert data.items.to_dict() == {"max_score": {"q1": 1, "q2": 2}}


def test_keep_names_the_columns_that_are_not_items():
    assert Responses.from_wide(WIDE, person="qid", keep="land").item_ids.tolist() == ["q1", "q2", "Q3"]
    assert Responses.from_wide(WIDE, "q?", keep="land").persons.columns.tolist() == ["land"]


def test_joined_ids_never_collide():
    frame = pd.DataFrame({"x": ["a/b", "a", "a\\", "a"], "y": ["c", "b/c", "/c", "b"], "q": 1})
    data = Responses.from_wide(frame, person=["x", "y"])
    assert data.person_ids.tolist() == [r"a\/b/c", r"a/b\/c", r"a\\/\/c", "a/b"]
    assert data.persons.columns.tolist() == ["x", "y"]
    assert Responses.from_wide(frame.set_index(["x", "y"])).person_ids.equals(data.person_ids)


def test_item_table_is_matched_by_label():
    table = pd.DataFrame({"topic": ["z", "y", "x"]}, ["other", "q2", "q1"])
    assert Responses.from_wide(WIDE, "q?", item_table=table).items["topic"].tolist() == ["x", "y"]


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (WIDE, {"person": "qid"}, "'land'.*items="),
        (WIDE, {"items": "q?", "person": "land"}, "more than once: 'b'"),
        (WIDE, {"items": "Q?", "person": "q1"}, "'q1' has no value for the rows indexed 1"),
        (WIDE, {"items": ["qid"], "person": "qid"}, "cannot be in `items=`"),
        (WIDE, {"items": "lnad"}, "Did you mean 'land'"),
        (WIDE, {"items": []}, "no items"),
        (WIDE, {"items": "q?", "item_table": pd.DataFrame({"item": ["q1"]})}, "no row for the items 'q2'"),
        (WIDE[["q1", "q1"]], {}, "more than once: 'q1'"),
        (WIDE[:0], {}, "at least one row"),
        (np.eye(2), {}, "DataFrame"),
    ],
)
def test_invalid_wide_data_raises(frame, options, message):
    with pytest.raises(DataError, match=message):
        Responses.from_wide(frame, **options)


def test_long_columns_are_assigned_to_the_level_at_which_they_are_constant():
    data = Responses.from_long(LONG)
    assert data.to_wide().to_dict() == {"b": {2: 1, 1: 0}, "a": {2: 0, 1: 1}}
    assert data.persons.to_dict("list") == {"age": [9, 8]}
    assert data.items.to_dict("list") == {"topic": ["y", "x"], "max_score": [1, 1]}
    assert Responses.from_long(LONG.assign(max_score=3), items="a").items["max_score"].to_dict() == {"a": 3}
    with pytest.raises(DataError, match=r"'seconds'.*vary within"):
        Responses.from_long(LONG, keep="seconds")


def test_duplicate_person_item_pairs_raise():
    waves = pd.concat([LONG.assign(wave=1), LONG[:1].assign(wave=2)])
    with pytest.raises(DataError, match=r"\(2, 'b'\)"):
        Responses.from_long(waves)
    assert Responses.from_long(waves, ["person", "wave"]).person_ids.tolist() == ["2/1", "1/1", "2/2"]


def test_wide_equals_long_in_any_order(incomplete_scores):
    wide = Responses.from_wide(incomplete_scores)
    assert_frame_equal(wide.to_wide(), incomplete_scores)
    rows = incomplete_scores.stack().rename("score").reset_index().sample(frac=1, random_state=1)
    long = Responses.from_long(rows).select(persons=incomplete_scores.index, items=incomplete_scores.columns)
    assert all(map(np.array_equal, long.cells, wide.cells, strict=True))


def test_memory_scales_with_the_observed_cell_count():
    person_count, item_count = 30_000, 3_000
    person = np.repeat(np.arange(person_count), 2)
    item = (person + np.tile([0, 1], person_count)) % item_count
    frame = pd.DataFrame({"person": person, "item": item, "score": person // item_count % 2})
    tracemalloc.start()
    Responses.from_long(frame).select(persons=np.arange(person_count) % 3 > 0).dichotomise().describe()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < person_count * item_count / 4


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["b", "a"], ["b", "a"]),
        (pd.array([2, 1], "Int8"), [2, 1]),
        ([2.5, 1.0], [2.5, 1.0]),
        ([True, False], [True, False]),
        (pd.Categorical([2, 1]), [2, 1]),
        ([1, "a"], ["1", "a"]),
        ([1, 2.5], ["1", "2.5"]),
        ([2**70, 1], [str(2**70), "1"]),
        (np.array([2**63], np.uint64), [str(2**63)]),
        (pd.cut([1], [0, 2]), ["(0, 2]"]),
        (pd.MultiIndex.from_tuples([(1, 2)]), ["(1, 2)"]),
        (pd.to_datetime(["2020-01-02"]), ["2020-01-02 00:00:00"]),
    ],
)
def test_plain_labels_round_trip_through_netcdf(values, expected, tmp_path):
    labels = normalize_labels(values)
    assert [(type(label), label) for label in labels] == [(type(label), label) for label in expected]
    xr.Dataset(coords={"label": labels}).to_netcdf(tmp_path / "labels.nc")
    assert xr.load_dataset(tmp_path / "labels.nc")["label"].values.tolist() == expected


def test_colliding_labels_raise():
    with pytest.raises(DataError, match="'1'"):
        normalize_labels([1, "1"])
