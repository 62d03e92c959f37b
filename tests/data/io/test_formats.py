import gzip

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal

from bayesirt.data import DataFile, Responses, read_responses
from bayesirt.data.io import delimited, fixed_width, labelled
from bayesirt.errors import DataError, FitWarning
from bayesirt.survey import Survey
from tests.data.io.writers import WRITERS, write_table

parametrize_formats = pytest.mark.parametrize("suffix", WRITERS)
NAN = np.nan


def create_wide_table(seed, row_count=24):
    rng = np.random.default_rng(seed)
    scores = rng.choice([0, 1, 2, 9, NAN], (row_count, 5))
    scores[:3], scores[3] = np.arange(3)[:, None], NAN
    persons = {
        "ID": [f"{number:03}" for number in rng.permutation(row_count)],
        "LAND": rng.choice(["AUT", "NA"], row_count),
        "AGE": rng.integers(14, 17, row_count),
        "W": rng.integers(1, 400, row_count) / 8 + 0.0625,
    }
    return pd.DataFrame(persons).join(pd.DataFrame(scores, columns=[f"Q{i}" for i in range(5)]))


def convert_to_long(wide):
    return wide.melt(["ID", "LAND", "AGE", "W"], var_name="ITEM", value_name="SCORE")


def assert_responses_equal(data, expected):
    assert_frame_equal(data.to_wide(), expected.to_wide())
    assert_frame_equal(data.persons, expected.persons)
    assert_frame_equal(data.describe(), expected.describe())
    assert data.survey == expected.survey


@parametrize_formats
@pytest.mark.parametrize("is_chunked", [False, True])
def test_every_format_matches_from_wide(tmp_path, monkeypatch, suffix, is_chunked):
    if is_chunked:
        monkeypatch.setattr(labelled, "CHUNK_CELL_COUNT", 9 * 6)
        monkeypatch.setattr(fixed_width, "BLOCK_BYTES", 100)
        monkeypatch.setattr(delimited, "BLOCK_BYTES", 200)
    wide, options = create_wide_table(0), {"wrong": 9, "survey": Survey("W")}
    expected = Responses.from_wide(wide, "Q*", "ID", **options)
    assert_responses_equal(
        read_responses(write_table(wide, tmp_path, suffix), "Q*", "ID", **options), expected
    )
    file = write_table(convert_to_long(wide), tmp_path, suffix)
    assert_responses_equal(read_responses(file, person="ID", item="ITEM", score="SCORE", **options), expected)


@parametrize_formats
@pytest.mark.parametrize("seed", range(3))
def test_result_is_invariant_to_order_labels_and_empty_rows(tmp_path, suffix, seed):
    rng, wide = np.random.default_rng(seed), create_wide_table(seed)
    expected = Responses.from_wide(wide, "Q*", "ID", wrong=9)
    items = dict(zip(expected.item_ids, (f"V{n}" for n in rng.permutation(5)), strict=True))
    ids = dict(zip(wide["ID"], (f"=$<{n}/x" for n in rng.permutation(len(wide))), strict=True))
    if suffix == "xlsx":  # The writer would store them as formulas.
        ids = {old: new[1:] for old, new in ids.items()}
    changed = wide.assign(ID=wide["ID"].map(ids)).rename(columns=items)
    changed = changed.reindex(rng.permutation(len(wide) + 4))[rng.permutation(changed.columns)]
    changed[["ID", "LAND"]] = changed[["ID", "LAND"]].fillna("")
    data = read_responses(write_table(changed, tmp_path, suffix), "V*", "ID", wrong=9)

    assert data.n_persons == expected.n_persons
    data = data.select(persons=list(ids.values()), items=list(items.values()))
    np.testing.assert_array_equal(data.to_wide(), expected.to_wide())
    assert data.persons[expected.persons.columns].to_dict("list") == expected.persons.to_dict("list")
    statistics = ["n", "mean", "max_score", "item_rest"]
    np.testing.assert_allclose(data.describe()[statistics], expected.describe()[statistics])


@parametrize_formats
def test_person_file_is_joined_by_id(tmp_path, suffix):
    wide = create_wide_table(1)
    persons = wide[["ID", "W", "AGE"]].rename(columns={"ID": "id", "AGE": "QAGE"}).assign(UNUSED=1.5)
    persons = pd.concat([persons, persons[:1].assign(id="999")]).sample(frac=1, random_state=0)
    person_file = write_table(
        persons.rename(columns=str.upper if suffix == "por" else str), tmp_path, suffix, "persons"
    )
    options = {"wrong": 9, "survey": Survey("W"), "keep": ["LAND", "QAGE"]}
    expected = Responses.from_wide(wide.rename(columns={"AGE": "QAGE"}), "Q[0-9]", "ID", **options)
    options |= {"person": "ID", "person_file": person_file}
    for data in (
        read_responses(write_table(wide.drop(columns=["W", "AGE"]), tmp_path, "csv"), **options),
        read_responses(write_table(wide.drop(columns=["W", "AGE"]), tmp_path, "sav"), "Q*", **options),
        read_responses(
            write_table(convert_to_long(wide).drop(columns="W"), tmp_path, "csv"),
            item="ITEM",
            score="SCORE",
            **options,
        ),
    ):
        assert_frame_equal(data.persons, expected.persons, check_like=True)
        assert_frame_equal(data.describe(), expected.describe())
        np.testing.assert_array_equal(data.design.weight, wide["W"])


def test_join_on_several_columns_and_across_types(tmp_path):
    responses = pd.DataFrame({"land": list("aab"), "id": [1.0, 2.0, 1.0], "q": [0, 1, 1]})
    persons = pd.DataFrame({"id": ["1", "2", "1"], "land": list("baa"), "age": [7, 8, 9]})
    files = write_table(responses, tmp_path, "sav"), write_table(persons, tmp_path, "dta")
    data = read_responses(files[0], person=["land", "id"], person_file=files[1])
    assert data.persons["age"].to_dict() == {"a/1": 9, "a/2": 8, "b/1": 7}


@pytest.mark.parametrize(
    ("persons", "person", "message"),
    [
        ("id,age\n01,7\n", "id", "no row for '02'"),
        ("id,age\n1,7\n2,8\n", "id", "look like '1', '2'.*leading zeros"),
        ("id,age\n01,7\n02,8\n01,9\n", "id", "persons.csv.*more than once: '01'"),
        ("id,age\n01,7\n02,8\n,9\n", "id", "no value for the rows of persons.csv"),
        ("pupil,age\n01,7\n", "id", "No id column of persons.csv matches 'id'"),
        ("id,age\n01,7\n", None, "person="),
    ],
)
def test_invalid_joins_raise(tmp_path, persons, person, message):
    (tmp_path / "data.csv").write_text("id,q\n01,0\n02,1\n")
    (tmp_path / "persons.csv").write_text(persons)
    with pytest.raises(DataError, match=message):
        read_responses(tmp_path / "data.csv", "q", person, person_file=tmp_path / "persons.csv")


def test_a_person_file_shares_the_encoding(tmp_path):
    (tmp_path / "data.csv").write_text("id,q\nZoë,0\n", "cp1252")
    (tmp_path / "persons.csv").write_text("id;land\nZoë;Côte\n", "cp1252")
    data = read_responses(
        tmp_path / "data.csv", "q", "id", person_file=tmp_path / "persons.csv", encoding="cp1252"
    )
    assert data.persons["land"].to_dict() == {"Zoë": "Côte"}


def test_only_requested_columns_are_read(tmp_path, monkeypatch):
    wide = create_wide_table(0)
    requested_columns, read_sav = [], pyreadstat.read_sav
    monkeypatch.setattr(
        pyreadstat,
        "read_sav",
        lambda *args, **kwargs: requested_columns.append(kwargs.get("usecols")) or read_sav(*args, **kwargs),
    )
    read_responses(write_table(wide, tmp_path, "sav"), "Q1", "ID", keep="AGE", wrong=9)
    assert requested_columns == [None, ["ID", "AGE", "Q1"]]
    # Each of these has a column that could not be read.
    (tmp_path / "long.csv").write_text("id\titem\tx\tw\tage\n1\ta\t1\t1,234\t9\n")
    assert read_responses(tmp_path / "long.csv", person="id", item="item", score="x", keep="age").n_items == 1
    nested = write_table(wide.assign(LOG=[[1]] * len(wide)), tmp_path, "parquet")
    assert read_responses(nested, "Q*", "ID", keep="AGE", wrong=9).n_items == 5
    with pytest.raises(DataError, match="'LOG' contains lists"):
        read_responses(nested, "Q*", "ID", wrong=9)


@pytest.fixture
def user_missing_path(tmp_path):
    frame = pd.DataFrame(
        {
            "id": [7, 12, 345, 4, 5],
            "q": [0, 1, 2, 3, NAN],
            "option": ["a", "b", "x", "a", ""],
            "escs": [0.5, 997, 999, -1, NAN],
            "land": ["AT", "XX", "AT", "DE", " "],
        }
    )
    pyreadstat.write_sav(
        frame,
        path := tmp_path / "data.sav",
        missing_ranges={"q": [2, 3], "option": ["x"], "escs": [{"lo": 997, "hi": 999}], "land": ["XX"]},
        variable_value_labels={"q": {2: "Not reached", 3: "Omitted"}},
        variable_format={"id": "N5"},
    )
    return path


def test_undeclared_user_missing_codes_raise(user_missing_path):
    with pytest.raises(
        DataError, match=r"'q'.*2 \(Not reached\), 3 \(Omitted\) as missing.*affected: 'option'"
    ):
        read_responses(user_missing_path, ["q", "option"], "id", key={"option": "a"})
    with pytest.raises(DataError, match=r"marks 3 \(Omitted\)"):
        read_responses(user_missing_path, "q", "id", missing=2)


def test_user_missing_codes_remain_distinct(user_missing_path):
    data = read_responses(
        user_missing_path, ["q", "option"], "id", missing=[2, "x"], wrong=3, key={"option": "a"}
    )
    np.testing.assert_array_equal(data.to_wide().T, [[0, 1, NAN, 0, NAN], [1, 0, NAN, 1, NAN]])
    assert data.describe().loc["q", ["missing_2", "wrong_3"]].tolist() == [1, 1]
    assert data.person_ids.tolist() == ["00007", "00012", "00345", "00004", "00005"]
    np.testing.assert_array_equal(data.persons["escs"], [0.5, NAN, NAN, -1, NAN])
    assert data.persons["land"].isna().tolist() == [False, True, False, False, True]
    keyed = read_responses(user_missing_path, "q", "id", key={"q": {0: 0, 1: 1, 2: None, 3: 0}})
    assert_frame_equal(keyed.to_wide(), data.select(items="q").to_wide())


@pytest.mark.parametrize("suffix", ["dta", "sas7bdat"])
def test_lettered_missing_values_remain_distinct(tmp_path, suffix):
    a, r = "ar" if suffix == "dta" else "AR"
    frame = pd.DataFrame({"q": [1, 0, a, r, NAN], "age": [9.5, a, 8.0, NAN, 7.0], "option": list("arbaa")})
    write_file = getattr(pyreadstat, f"write_{suffix}")
    write_file(frame, path := tmp_path / f"data.{suffix}", missing_user_values={"q": [a, r], "age": [a]})
    with pytest.raises(DataError, match=r"marks '\.a', '\.r' as missing"):
        read_responses(path, "q", key={"q": 1})
    data = read_responses(path, ["q", "option"], missing=".A", wrong=".r", key={"option": "a"})
    np.testing.assert_array_equal(data.to_wide().T, [[1, 0, NAN, 0, NAN], [1, 0, 0, 1, 1]])
    np.testing.assert_array_equal(data.persons["age"], [9.5, NAN, 8, NAN, 7])


def test_lettered_missing_values_in_a_transport_file(tmp_path):
    path = write_table(pd.DataFrame({"q": [1, NAN, 0], "x": [1.0, 2, 3]}), tmp_path, "xpt")
    path.write_bytes(path.read_bytes().replace(b"." + bytes(7), b"R" + bytes(7)))
    assert read_responses(path, "q", wrong=".r").to_wide()["q"].tolist() == [1, 0, 0]


@pytest.mark.parametrize("suffix", ["sav", "dta", "sas7bdat", "xlsx", "parquet"])
def test_corrupt_files_raise(tmp_path, suffix):
    path = write_table(create_wide_table(0, 300), tmp_path, suffix)
    file_bytes = path.read_bytes()
    for content in (file_bytes[: len(file_bytes) * 2 // 3], b"ID,Q1\n1,0\n", b""):
        path.write_bytes(content)
        with pytest.raises(DataError, match=f"Cannot read .*data.{suffix}"):
            read_responses(path, "Q*", "ID", wrong=9)


@pytest.mark.parametrize("suffix", ["sav", "parquet", "xlsx"])
def test_files_without_rows(tmp_path, suffix):
    with pytest.raises(DataError, match="no rows"):
        read_responses(write_table(pd.DataFrame({"a": [0.0], "b": [1.0]})[:0], tmp_path, suffix))


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 7), pd.Index(["007", "x"])])
@pytest.mark.parametrize("name", [None, "id"])
def test_parquet_keeps_the_index_and_categories(tmp_path, index, name):
    level = pd.Categorical(["low", "high"], ["low", "high"], ordered=True)
    frame = pd.DataFrame({"q": pd.array([True, None]), "level": level}, index.rename(name))
    frame.to_parquet(path := tmp_path / "data.parquet")
    assert_responses_equal(read_responses(path, "q", name), Responses.from_wide(frame, "q"))


def write_workbook(path, merge=None, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(path)
    return path


def test_sheet_with_title_empty_rows_and_merged_cells(tmp_path):
    rows = [
        ["Results, spring"],
        [],
        [None, "class", " id", "w", "q1", "q2"],
        [None, "4a", "007", 1.234, True, "1,0"],
        [None, None, 12, 2, "false ", "#N/A"],
        [],
        [None, 'the "b"\nclass', 3, 0.5, 1.0, 0],
    ]
    data = read_responses(write_workbook(tmp_path / "data.xlsx", "B4:B5", marks=rows), "q*", "id")
    assert data.person_ids.tolist() == ["007", "12", "3"]
    assert data.persons.to_dict("list") == {"class": ["4a", "4a", 'the "b"\nclass'], "w": [1.234, 2, 0.5]}
    np.testing.assert_array_equal(data.to_wide(), [[1, 1], [0, NAN], [1, 0]])


def test_sheet_selection_and_cell_errors(tmp_path):
    sheets = {"marks": [["id", "q"], [1, 0], [2, 1]], "pupils": [["id", "age"], [2, 9], [1, 8]]}
    path = write_workbook(tmp_path / "data.xlsx", broken=[["q"], [1], ["#DIV/0!"]], **sheets)
    data = read_responses(path, person="id", sheet="marks", person_file=DataFile(path, sheet="pupils"))
    assert data.persons["age"].tolist() == [8, 9]
    for sheet, message in {
        None: "'marks', 'pupils'.*sheet=",
        "Marks": "mean 'marks'",
        "broken": "#div/0!",
    }.items():
        with pytest.raises(DataError, match=message):
            read_responses(path, sheet=sheet)
    with pytest.raises(DataError, match="for workbooks"):
        read_responses(tmp_path / "data.csv", sheet="marks")


LINES = b"007AUT 12345 999 0191\n012DEU  -1.5  10 1.08\n\n345AUT  9999     010\n"
SYNTAX = {
    "spss": """* Written like the OECD's files: it isn't tidy
        SET decimal=dot.

        data  list file='c:\\x/y.txt' /* the place */
         /id\t1-3(a)
          Land   4 -  6   (A)
          w      7\t-\t12 (F,2)
          age 13-16
          q1 to q3 18-20 q4 21 .
        var lab q1 'A question. Or two' land "Pupil's country".
        val lab Q1 TO q4 0 'wrong' 1= 'right'
           8 "Didn't reach it" / land 'AUT' 'Austria'.
        add value labels q3 9 'Omitted'.
        ***  miss val q1 to q4 (0).
        miss val q1 to q4 (8,9) /AGE (997 thru hi).
        MISSING VALUES w (99.99)""",
    "sas": """/* Written like a national centre's; it isn't tidy */
        proc format;
          value labf 0 = 'wrong' 1 = 'right' 2-7 = 'unused' 8, .R = "Didn't reach it" 9 = "Omitted";
          value $ landf "AUT" = "Austria; Österreich";
        run;
        * a comment;
        data pupils; infile source lrecl=21;
          input #1 @1 id $3. Land $ 4-6 @7 w 6.2 age 13 - 16 @18 q1 1. q2 1. q3 20-20 q4 21;
          label q1 = 'A question. Or two';
          format q1-q2 q3--q4 labf. land $landf. w 8.2;
          if age=999 or age=. then age=.M;if w = 99.99 then w = .;
          if q3=9 then q3=.M; if q4=8 then q4=.R; if q1=0 and age=10 then q2=.;
        run;""",
}


@pytest.fixture
def read_fixed_width(tmp_path):
    def read_fixed_width(syntax, lines=LINES, **options):
        (tmp_path / "data.txt.gz").write_bytes(gzip.compress(lines))
        (tmp_path / "syntax.txt").write_bytes(syntax.replace("\n", "\r\n").encode("cp1252"))
        return read_responses(tmp_path / "data.txt.gz", "q*", "id", syntax=tmp_path / "syntax.txt", **options)

    return read_fixed_width


@pytest.mark.parametrize("dialect", SYNTAX)
def test_syntax_files(read_fixed_width, dialect):
    with pytest.raises(DataError, match=r"'q4'.*8 \(Didn't reach it\)"):
        read_fixed_width(SYNTAX[dialect], wrong=9)
    data = read_fixed_width(SYNTAX[dialect], missing=8, wrong=9)
    persons = pd.DataFrame({"Land": ["AUT", "DEU", "AUT"], "w": [123.45, -1.5, NAN], "age": [NAN, 10, NAN]})
    assert_frame_equal(data.persons, persons.set_axis(pd.Index(["007", "012", "345"], name="person")))
    np.testing.assert_array_equal(data.to_wide(), [[0, 1, 0, 1], [1, NAN, 0, NAN], [0, 1, 0, NAN]])


@pytest.mark.parametrize(
    ("syntax", "lines", "message"),
    [
        (SYNTAX["spss"], b"007AUT 12345\n", "end before column 21"),
        (SYNTAX["spss"], LINES[:30], "is truncated in its last line"),
        (SYNTAX["spss"], LINES.replace(b"-1.5", b"-1,5"), "'w' must contain numbers in positions 7 to 12"),
        (SYNTAX["spss"], LINES.replace(b"DEU", b"D\xc9U"), "encoding="),
        (SYNTAX["spss"], b"\n", "no rows"),
        ("data list free / id q1.", LINES, "cannot be read at 'free"),
        ("data list / id 1-3 / q1 1-1.", LINES, "cannot be read at '/ q1"),
        ("data list / id (F3.0) q1 (F1.0).", LINES, "cannot be read at 'id"),
        ("data list / id 1-3 q1 q2 4-6.", LINES, "cannot be read at 'q1 q2"),
        ("data a; input id q1;", LINES, "cannot be read at 'id q1"),
        ("data a; infile a firstobs=2; input id 1-3 q1 4;", LINES, "firstobs"),
        ("Dear colleague", LINES, "declares no layout"),
    ],
)
def test_invalid_layouts_raise(read_fixed_width, syntax, lines, message):
    with pytest.raises(DataError, match=message):
        read_fixed_width(syntax, lines, missing=8, wrong=9)


def test_lines_longer_than_their_layout(read_fixed_width):
    with pytest.warns(FitWarning, match="run to column 21.*stops at 18"):
        assert read_fixed_width("data list / id 1-3 (a) q1 18.").n_responses == 3
