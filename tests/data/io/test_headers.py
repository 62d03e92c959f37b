"""Files without a header, with R's row names, and the handles that reading opens."""

import gc
import warnings

import numpy as np
import pandas as pd
import pytest

from bayesirt.data import read_responses
from bayesirt.errors import DataError


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, *columns, **options):
        (path := tmp_path / "data.txt").write_text(text)
        return read_responses(path, *columns, **options)

    return write_and_read


@pytest.mark.parametrize("sep", [" ", "\t", ",", ";"])
@pytest.mark.parametrize(("ids", "quote"), [(["x", "y", "z"], '"'), ([1, 2, 3], '"'), ([4, 9, 2], "")])
def test_row_names_of_write_table(read_text, sep, ids, quote):
    header = sep.join(f"{quote}{name}{quote}" for name in ("q1", "q2", "q3"))
    rows = [[0, 1, "NA"], [0, 0, 1], [1, 1, 0]]
    lines = [
        sep.join([f"{quote}{label}{quote}", *map(str, row)]) for label, row in zip(ids, rows, strict=True)
    ]
    data = read_text("\n".join([header, *lines]), sep=None if quote else sep)
    assert data.person_ids.tolist() == ids
    np.testing.assert_array_equal(data.to_wide(), [[0, 1, np.nan], [0, 0, 1], [1, 1, 0]])


def test_header_that_lacks_its_last_name_does_not_shift_the_columns(read_text):
    with pytest.raises(DataError, match="Column 4 has values but no name"):
        read_text("id,q1,q2\n" + "".join(f"{n},{n % 2},1,0\n" for n in range(9)), "q*")


@pytest.mark.parametrize(
    "rows",
    [
        [[0, 1, 2], [2, 1, 0], [1, 1, 2]],
        [[3, 0, 2, 1], [2, 1, 0, 0], [1, 1, 2, 3]],
        [["p1", 0, 1, 2], ["p2", 2, 1, 0], ["p3", 1, 0, 1]],
        [[1001, "B", "C", "A"], [1002, "A", "C", "D"], [1003, "B", "A", "A"]],
        [[17, "Ann", 0, 1], [18, "Bo", 1, 1], [25, "Cy", 0, 0]],
    ],
)
def test_first_row_of_data_is_not_a_header(read_text, rows):
    with pytest.raises(DataError, match=r"line 1\) looks like data.*header_rows=0"):
        read_text("\n".join(",".join(map(str, row)) for row in rows))


@pytest.mark.parametrize("header", ["0,1,2,3", "1,2,3,4", "101,205,17,340", "A,B,C,D"])
def test_numbers_and_letters_can_be_names(read_text, header):
    data = read_text(f"{header}\n0,1,1,0\n1,1,0,0\n1,0,1,1\n")
    assert (data.n_persons, data.item_ids.tolist()) == (3, header.split(","))


def test_header_options(read_text):
    text = "7,,,1\n8,1,0,1\n9,0,1,0\n"
    expected = [[np.nan, np.nan, 1], [1, 0, 1], [0, 1, 0]]
    data = read_text(text, person="V1", header_rows=0)
    assert (data.person_ids.tolist(), data.item_ids.tolist()) == ([7, 8, 9], ["V2", "V3", "V4"])
    np.testing.assert_array_equal(data.to_wide(), expected)
    names = ["id", "a", "b", "c"]
    np.testing.assert_array_equal(read_text(text, person="id", column_names=names).to_wide(), expected)
    assert read_text("w,x,y,z\n" + text, person="id", column_names=names, header_rows=1).n_persons == 3
    assert read_text("0,1\n1,0\n0,1\n", header_rows=1).item_ids.tolist() == ["0", "1"]
    for options, message in [
        ({"column_names": names[:3]}, "3 names, but the file has 4"),
        ({"header_rows": 3}, "no rows"),
        ({"header_rows": False}, "whole number"),
    ]:
        with pytest.raises(DataError, match=message):
            read_text(text, **options)
    with pytest.raises(DataError, match="Line 4 has 2 fields"):
        read_text(text + "1,1\n", header_rows=0)


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "zip", "xlsx", "parquet"])
def test_files_are_closed(tmp_path, suffix):
    frame, path = pd.DataFrame({"q1": [0, 1], "q2": [1, 9]}), tmp_path / f"data.{suffix}"
    {"xlsx": frame.to_excel, "parquet": frame.to_parquet}.get(suffix, frame.to_csv)(path)
    gc.collect()
    with warnings.catch_warnings(record=True, action="always", category=ResourceWarning) as records:
        read_responses(path, missing=9)
        with pytest.raises(DataError):
            read_responses(path)
        gc.collect()
    assert not records
