"""Globs in keys, reversed items, negative scales, frequencies, new persons and response-level columns."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import bayesirt as birt
from bayesirt.data import Cells, Responses, read_irw, read_responses
from bayesirt.errors import DataError, FitWarning

OPTIONS = {"seed": 1, "progressbar": False}


@pytest.fixture(scope="module")
def likert():
    rng = np.random.default_rng(4)
    latent = 1.5 * rng.normal(size=(300, 1)) + rng.logistic(size=(300, 5))
    return pd.DataFrame(np.digitize(latent, [-2, -0.7, 0.7, 2])).add_prefix("q")


def test_globs_in_settings_by_item(tmp_path):
    frame = pd.DataFrame({"a1": ["x", "y"], "a2": ["y", "x"], "a3": ["y", "y"], "b1": [1, 3], "b2": [2, 1]})
    options = {"key": {"a*": "x", "a3": "y"}, "lowest": {"b?": 1}, "max_score": {"b*": 4}}
    data = Responses.from_wide(frame, **options)
    assert data.to_wide().to_numpy().tolist() == [[1, 0, 1, 0, 1], [0, 1, 1, 2, 0]]
    assert data.max_score.tolist() == [1, 1, 1, 4, 4]
    frame.to_csv(path := tmp_path / "data.csv", index=False)
    assert read_responses(path, "a1", keep=[], **options).to_wide()["a1"].tolist() == [1, 0]
    with pytest.raises(DataError, match=r"both 'a\*' and '\*1' match the item 'a1'"):
        Responses.from_wide(frame, key={"a*": "x", "*1": "y"})
    with pytest.raises(DataError, match=r"names 'c\*', not in the data"):
        read_responses(path, key={"c*": "x"})


def test_glob_key_scores_a_code_that_the_file_marks_as_missing(tmp_path):
    import pyreadstat

    frame = pd.DataFrame({"q1": [1.0, 2, 9], "q2": [9.0, 1, 2]})
    pyreadstat.write_sav(frame, path := tmp_path / "data.sav", missing_ranges={"q1": [9], "q2": [9]})
    data = read_responses(path, key={"q*": {1: 0, 2: 1, 9: 0}})
    assert data.to_wide().to_numpy().tolist() == [[0, 0], [1, 0], [0, 1]]


def test_reverse(likert, tmp_path):
    raw_codes = (likert + 1).assign(q1=5 - likert["q1"], q3=5 - likert["q3"])
    raw_codes.to_csv(path := tmp_path / "data.csv", index=False)
    rows = raw_codes.rename_axis("person").reset_index().melt("person", var_name="item", value_name="score")
    for data in (
        Responses.from_wide(raw_codes, lowest=1, reverse=["q1", "q3"]),
        Responses.from_long(rows, lowest=1, reverse="q[13]"),
        read_responses(path, lowest=1, reverse="q[13]"),
    ):
        np.testing.assert_array_equal(data.to_wide(), likert)
    with pytest.raises(DataError, match="No item for `reverse=` matches 'q7'"):
        Responses.from_wide(likert, reverse="q7")


def test_reverse_keeps_wrong_codes_at_zero():
    frame = pd.DataFrame({"q": [0, 1, 9, None]})
    data = Responses.from_wide(frame, reverse="q", wrong=9, max_score=3)
    np.testing.assert_array_equal(data.to_wide()["q"], [3, 2, 0, np.nan])
    with pytest.raises(DataError, match="needs a `max_score=`"):
        Responses.from_wide(frame, reverse="q", wrong=9)


def test_reversed_parts_with_different_ranges_stack_on_one_scale():
    parts = {
        label: Responses.from_wide(pd.DataFrame({"q": values}), reverse="q")
        for label, values in {"old": [0, 1, 2], "new": [0, 1, 3]}.items()
    }
    assert Responses.concat(parts, "wave").to_wide()["q"].tolist() == [3, 2, 1, 3, 2, 0]


def test_negative_scale(likert):
    with pytest.raises(DataError, match="lowest=-2"):
        Responses.from_wide(likert - 2)
    typographic = (likert - 2).astype("str").replace("-", "−", regex=True)
    np.testing.assert_array_equal(Responses.from_wide(typographic, lowest=-2).to_wide(), likert)
    rows = (likert - 2).rename_axis("id").reset_index().melt("id", var_name="item", value_name="resp")
    with pytest.warns(FitWarning, match="start at -2.*lowest=-2"):
        np.testing.assert_array_equal(read_irw(rows).to_wide(), likert)
    for code in (-1, -9):
        coded = rows.assign(resp=(rows["resp"] + 2).mask(rows.index % 11 == 0, code))
        with pytest.raises(DataError, match=f"{code} cannot be.*missing="):
            read_irw(coded)
        assert read_irw(coded, missing=code).max_score.tolist() == [4] * 5


@pytest.fixture(scope="module")
def patterns():
    table = birt.datasets.load("lsat").to_wide().astype(int)[::4]
    return table.assign(group=np.arange(len(table)) % 2).value_counts(sort=False).reset_index(name="count")


def expand_rows(patterns):
    return patterns.loc[patterns.index.repeat(patterns["count"])].drop(columns="count").reset_index(drop=True)


def test_frequency_gives_the_expanded_table(patterns, tmp_path):
    patterns = patterns.copy()
    first_item = patterns.columns[0]
    patterns.loc[2, first_item], patterns.loc[3, [first_item, "count"]] = 9, (2, 0)
    options = {"keep": "group", "wrong": 9}
    expected = Responses.from_wide(expand_rows(patterns), **options)
    patterns.to_csv(wide_path := tmp_path / "wide.csv", index=False)
    rows = patterns.reset_index(names="person").melt(["person", "group", "count"], None, "item", "score")
    rows.to_csv(long_path := tmp_path / "long.csv", index=False)
    for data in (
        Responses.from_wide(patterns, frequency="count", **options),
        Responses.from_long(rows, frequency="count", **options),
        read_responses(wide_path, frequency="count", **options),
        read_responses(long_path, item="item", score="score", frequency="count", **options),
    ):
        np.testing.assert_array_equal(data.to_wide(), expected.to_wide())
        assert data.persons.to_dict("list") == expected.persons.to_dict("list")
        assert_frame_equal(data.describe(), expected.describe())
        counts = patterns["count"].items()
        assert data.person_ids.tolist() == [f"{row}/{n + 1}" for row, count in counts for n in range(count)]


@pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")
@pytest.mark.parametrize(
    "method",
    ["ml", "map", pytest.param("advi", marks=pytest.mark.slow), pytest.param("nuts", marks=pytest.mark.slow)],
)
def test_frequency_gives_the_expanded_tables_fit(patterns, method):
    counted, expanded = (
        birt.IRT(data, "Rasch", groups="group").fit(method, **OPTIONS)
        for data in (
            Responses.from_wide(patterns, keep="group", frequency="count"),
            Responses.from_wide(expand_rows(patterns), keep="group"),
        )
    )
    assert_frame_equal(counted.items(), expanded.items())
    assert_frame_equal(counted.population(), expanded.population())


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([1, 2.5, 1], "2.5 in the rows 1.*Survey"),
        ([1, -1, 1], "-1 in the rows 1"),
        ([1, None, 1], "nan in the rows 1"),
        ([0, 0, 0], "0 persons"),
        ([1, 10**12, 1], "limits are 1 to 5,000,000 persons"),
        ([3, 4, 7], r"Row 2 .*sum of the frequencies"),
    ],
)
def test_invalid_frequencies(counts, message):
    with pytest.raises(DataError, match=message):
        Responses.from_wide(pd.DataFrame({"q": [0, 1, None], "n": counts}), frequency="n")


@pytest.fixture(scope="module")
def likert_fit(likert):
    data = Responses.from_wide((likert + 1).assign(q1=5 - likert["q1"]), lowest=1, reverse="q1")
    return birt.IRT(data, "GRM").fit("ml", **OPTIONS)


@pytest.mark.parametrize("rows", [[0], [1], [2], [3, 4, 5]])
def test_new_persons_need_no_max_score(likert, likert_fit, rows):
    expected = birt.abilities(likert_fit).iloc[rows].to_numpy()
    raw_codes = (likert + 1).assign(q1=5 - likert["q1"]).iloc[rows]
    for new in (
        Responses.from_wide(raw_codes, lowest=1, reverse="q1"),
        Responses.from_wide(likert.iloc[rows], lowest=0, reverse=[]),
    ):
        np.testing.assert_allclose(birt.abilities(likert_fit, data=new).to_numpy(), expected)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([2, 3, 1, 4, 2], {"reverse": "q1"}, "had codes from 1.*lowest="),
        ([2, 3, 1, 4, 2], {"lowest": 1}, "'q1' were read with `reverse=`"),
        ([9, 3, 1, 4, 2], {"lowest": 1, "reverse": "q1"}, "'q0' have higher scores.*missing="),
        ([2, 9, 1, 4, 2], {"lowest": 1, "reverse": "q1"}, "'q1' have higher scores"),
    ],
)
def test_new_person_is_checked_against_the_fit(likert_fit, values, options, message):
    new = Responses.from_wide(pd.DataFrame([values]).add_prefix("q"), **options)
    with pytest.raises(DataError, match=message):
        birt.abilities(likert_fit, data=new)


@pytest.fixture
def long_rows(incomplete_scores):
    rows = incomplete_scores.stack().rename("score").reset_index().sample(frac=1, random_state=2)
    rng = np.random.default_rng(0)
    return rows.assign(
        position=rows.groupby("person").cumcount() + 1,
        mode=pd.Categorical(rng.choice(["paper", "laptop"], len(rows)), ["paper", "laptop"], ordered=True),
        seconds=rng.random(len(rows)),
        comment=[f"text {number}" for number in range(len(rows))],
    )


def assert_aligned(data, rows, names=("position", "mode")):
    person_ids = data.person_ids.str.extract(r"(p\d+)", expand=False)
    keys = zip(person_ids[data.cells.person], data.item_ids[data.cells.item], strict=True)
    expected = rows.set_index(["person", "item"]).loc[list(keys), list(names)]
    assert data.response_columns.to_dict("list") == expected.to_dict("list")
    assert (data.response_columns.dtypes == "category").all()


def test_response_columns_stay_aligned_with_the_cells(long_rows):
    data = Responses.from_long(long_rows.assign(half=long_rows["person"].str.len()))
    reordered = data.select(persons=data.person_ids[::-2], items=["e", "a", "f"])
    stacked = Responses.concat({"x": reordered, "y": data}, "wave")
    for derived in (
        data,
        reordered,
        stacked,
        *data.split("half").values(),
        data.drop(items="b").dichotomise(),
        data.with_scores(np.zeros(data.n_responses)).with_survey(birt.Survey()),
        pickle.loads(pickle.dumps(data)),
        Responses.from_long(long_rows, items=["c", "b"]),
        Responses.from_long(long_rows.assign(n=long_rows["person"].str.len()), frequency="n"),
    ):
        assert_aligned(derived, long_rows)
    assert stacked.response_columns["mode"].dtype == long_rows["mode"].dtype


def test_stacking_leaves_a_response_column_missing_where_absent(long_rows):
    data, plain = Responses.from_long(long_rows), Responses.from_long(long_rows, response_columns=[])
    position = Responses.concat({1: plain, 2: data}, "wave").response_columns["position"]
    assert position.isna().tolist() == [True] * plain.n_responses + [False] * data.n_responses
    assert position.cat.categories.tolist() == [1, 2, 3, 4, 5, 6]


def test_response_columns_from_a_file(long_rows, tmp_path):
    long_rows.to_csv(path := tmp_path / "long.csv", index=False)
    assert_aligned(read_responses(path, item="item", score="score"), long_rows)
    data = read_responses(path, item="item", score="score", keep=[], response_columns="comment")
    assert_aligned(data, long_rows, ["comment"])


def test_ratings_keep_criterion_and_rater_as_item_columns():
    index = pd.MultiIndex.from_product([range(12), ["style", "content"], [1, 2, 3]])
    frame = index.to_frame(False, ["essay", "criterion", "rater"]).query("essay % 3 + 1 != rater")
    frame["score"] = np.random.default_rng(0).integers(0, 4, len(frame))
    data = Responses.from_long(frame, "essay", ["criterion", "rater"], "score")
    assert data.items.loc["style/2", ["criterion", "rater"]].tolist() == ["style", 2]
    assert (data.n_items, data.n_responses) == (6, len(frame))


def test_arrays_of_the_caller_are_copied():
    scores, ages, ids = np.array([0, 1], np.int8), np.array([8.0, 9.0]), np.array([5, 6])
    frame = pd.DataFrame({"q": scores, "age": ages}, pd.Index(ids, copy=False), copy=False)
    read = Responses.from_wide(frame, "q")
    constructed = Responses(Cells(np.arange(3), np.zeros(2, np.int32), scores), frame[["age"]], read.items)
    results = [read, constructed, read.with_scores(scores), read.with_persons(frame["age"])]
    scores[:], ages[:], ids[:] = 1, 0, 0
    for data in results:
        assert data.cells.score.tolist() == [0, 1]
        assert data.persons["age"].to_dict() == {5: 8, 6: 9}


def test_person_column_of_long_data_is_not_lost(long_rows):
    ages = long_rows["person"].str[1:].astype(int) / 4
    is_first = ~long_rows["person"].duplicated()
    data = Responses.from_long(
        long_rows.assign(age=ages.where(is_first), hint=np.where(is_first, "yes", None))
    )
    assert data.persons.to_dict("list") == {"age": ages[is_first].tolist()}
    assert "hint" in data.response_columns
    mistyped = long_rows.assign(age=[99, *ages[1:]])
    with pytest.warns(FitWarning, match=f"'age' is not a person column.*'{long_rows['person'].iloc[0]}'"):
        assert "age" not in Responses.from_long(mistyped.astype({"age": "str"})).response_columns
    assert Responses.from_long(mistyped, keep=[]).response_columns.columns.empty


def test_spellings_of_a_correct_option():
    frame = pd.DataFrame({"q1": ["Ｂ", "b", "A."], "q2": ["e\u0301te\u0301", "\u00e9t\u00e9", "ete"]})
    data = Responses.from_wide(frame, key={"q1": "B", "q2": "\u00e9t\u00e9"})
    assert data.to_wide().to_numpy().tolist() == [[1, 1], [1, 1], [0, 0]]
    with pytest.raises(DataError, match=r"'a\.' differs from its key 'a'"):
        Responses.from_wide(frame, "q1", key={"q1": "A"})


@pytest.mark.parametrize(("cell", "step"), [("about 3", 0.5), ("#DIV/0!", 1)])
def test_text_among_the_numbers_of_a_person_column_is_named(tmp_path, cell, step):
    frame = pd.DataFrame({"age": [cell, *(np.arange(19) * step)], "q": np.arange(20) % 2})
    frame.to_csv(path := tmp_path / "data.csv", index=False)
    with pytest.warns(FitWarning, match=f"'age' is read as text.*'{cell}'"):
        read_responses(path, "q")
