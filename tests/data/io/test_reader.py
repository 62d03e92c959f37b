import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

from bayesirt.data import read_responses
from bayesirt.errors import DataError, FitWarning

CLEAN = "person,land,weight,q1,q2\n01,NA,1234.5,1,\n02,Côte,-0.25,0,2\n03,NA,,1,0\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, *columns, **options):
        path = tmp_path / "data.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_responses(path, *columns, **options)

    return read_text


CSV_VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": SEMICOLONS,
    "decimal scores": SEMICOLONS.replace(";1;", ";1,0;"),
    "thousands": SEMICOLONS.replace("1234", "1.234"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "typographic minus": CLEAN.replace("-", "−"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": CLEAN.replace("Côte", ' "Côte" ').replace("1234.5", ' "1,234.5"'),
    "empty rows": "\n" + CLEAN.replace("\n", '\n\n,,,,\n  \n"",""\n'),
    "empty columns before": "".join(f",,{line}\n" for line in CLEAN.splitlines()),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "separator after the header": CLEAN.replace("\n", ",\n", 1),
    "separator after the rows": CLEAN.replace("\n", ",\n").replace("q2,", "q2"),
    "title": "Results, spring\n\n" + CLEAN,
    "padded title": "Results;;;;\n" + SEMICOLONS,
    "sep line": "sep=;\n" + SEMICOLONS,
    "NA among numbers": CLEAN.replace(",,", ",NA,").replace(",\n", ",NA\n"),
    "no last newline": CLEAN.rstrip(),
    "row numbers": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_data(read_text, variant):
    data = read_text(CSV_VARIANTS[variant], "q*", "person")
    ids = pd.Index(["01", "02", "03"], name="person")
    persons = pd.DataFrame({"land": ["NA", "Côte", "NA"], "weight": [1234.5, -0.25, np.nan]}, ids)
    assert_frame_equal(data.persons, persons)
    assert data.item_ids.tolist() == ["q1", "q2"]
    np.testing.assert_array_equal(data.to_wide(), [[1, np.nan], [0, 2], [1, 0]])


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "csv.bz2", "csv.xz", "zip"])
def test_round_trip(incomplete_scores, tmp_path, suffix):
    incomplete_scores.to_csv(path := tmp_path / f"data.{suffix}")
    assert_frame_equal(read_responses(path, person="person").to_wide(), incomplete_scores)


@pytest.mark.parametrize(
    "ids",
    [[2, 1], ["007", "7"], ["12345678901234567", "12345678901234568"], ["1.1", "1.10"], ["1e3", "1000"]],
)
@pytest.mark.parametrize("header", ["id", ""])
def test_ids_are_read_losslessly(read_text, ids, header):
    data = read_text(f"{header},q1,q2\n{ids[0]},0,1\n{ids[1]},1,1\n", person=header or None)
    assert data.person_ids.tolist() == ids


def test_keep_and_key(read_text):
    text = "id,q1,q2,form,note\n1,A,b,TRUE,x\n2,c,B,false,y\n"
    data = read_text(text, "q1", "id", keep="form", key={"q1": "a", "q2": "b"})
    assert data.persons.to_dict("list") == {"form": [True, False]}
    assert data.to_wide().to_dict("list") == {"q1": [1, 0]}


@pytest.mark.parametrize("keep", [None, "age"])
def test_long_format(read_text, keep):
    text = "Exported,today\nid,item,resp,age\n1,01,1,9\n1,02,9,9\n2,01,0,8\n"
    data = read_text(text, person="id", item="item", score="resp", wrong=9, keep=keep)
    assert data.to_wide().stack().dropna().to_dict() == {(1, "01"): 1, (1, "02"): 0, (2, "01"): 0}
    assert data.persons.to_dict("list") == {"age": [9, 8]}


def test_options_resolve_ambiguous_formats(read_text):
    text = "w\tq\n1,234\t1\n"
    with pytest.raises(DataError, match=r"'w'.*'1,234'.*decimal="):
        read_text(text, "q")
    assert read_text(text, "q", decimal=",").persons["w"].item() == 1.234
    assert read_text(text, "q", decimal=".").persons["w"].item() == 1234
    assert read_text("a b\n0 1\n", sep=" ").n_items == 2
    assert read_text(CLEAN.encode("cp1252"), "q*", encoding="cp1252").persons["land"][1] == "Côte"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n0,1,1\n\n0,1\n1,1,1\n", "Line 4 has 2 fields"),
        ("a,b\n0,1\n1,0\n0,1,1\n", "Line 4 has 3 fields"),
        ("a,b\n1,0,1\n2,1,1\n", "Column 3 has values but no name"),
        ("a,,c\n1,0,1\n", "Column 2 has values but no name"),
        ("a,,,\n1,0,2,3\n0,1,1,1\n", "Line 2 could be the header"),
        ("a,b,a\n0,1,1\n", "more than once: 'a'"),
        ("0,1,1\n1,0,1\n", "needs a header"),
        ('a,b\n0,1\n1,"0\n1,1\n', "Line 3 has an unmatched quote"),
        ("id,a\nx,1\ny,1\nTotal,2\n", "'Total', looks like a summary"),
        ("a b\n0 1\n", "sep="),
        ("a,b;c\n0,1;1\n", "could be any of"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
        (CLEAN.encode("cp1252"), "encoding="),
        (CLEAN.encode("utf-16"), "encoding="),
        (b"ARROW1\0\0a,b\n0,1\n", "not UTF-8 text.*from_wide"),
    ],
)
def test_malformed_files_raise(read_text, text, message):
    with pytest.raises(DataError, match=message):
        read_text(text)


def test_invalid_paths_raise(tmp_path):
    (tmp_path / "broken.csv.gz").write_text(CLEAN)
    cases = {
        tmp_path / "absent.csv": "No such file",
        tmp_path / "broken.csv.gz": "Not a gzipped file",
        tmp_path / "data.sav": "No such file",
        f"file://{tmp_path}/data.csv": "Only local files",
    }
    for path, message in cases.items():
        with pytest.raises(DataError, match=message):
            read_responses(path)


def test_both_encodings_of_an_accent_are_one_group(tmp_path):
    path = tmp_path / "accents.csv"
    path.write_text("land,q1\nT\u00fcrkiye,1\nTu\u0308rkiye,0\n", encoding="utf-8")
    assert read_responses(path, "q1").grouping("land")[1].tolist() == ["T\u00fcrkiye"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_named_encodings(read_text, encoding):
    text = CLEAN if encoding != "utf-8" else "\ufeff" + CLEAN
    assert read_text(text.encode(encoding), "q*", "person", encoding=encoding).persons["land"]["02"] == "Côte"


def test_empty_first_column_is_not_used_as_id(read_text):
    assert read_text(",q1,q2\n,0,1\n,1,1\n").person_ids.tolist() == [0, 1]


def test_values_that_differ_only_in_case_warn(read_text):
    with pytest.warns(FitWarning, match="'land'.*letter case.*'AUT', 'aut'"):
        assert read_text("land,q\nAUT,0\nFIN,1\naut,1\n,0\n,1\n", "q").n_persons == 5


def test_zstandard(tmp_path):
    with pa.output_stream(path := tmp_path / "data.csv.zst", compression="zstd") as stream:
        stream.write(CLEAN.encode())
    assert read_responses(path, "q*", "person").n_responses == 5
