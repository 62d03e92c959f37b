import csv

import numpy as np
import pandas as pd

from bayesirt.export import write_csv

CONVERTED = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "'x", "007", "1E5", "3/4", "1.10", "MARCH1"]
UNCHANGED = ["q1", "日本", "a=b", "12", "2015/x", "Mary1", 'say "x", y;=1']


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_text_that_a_spreadsheet_would_convert_is_escaped(tmp_path):
    labels = CONVERTED + UNCHANGED
    table = pd.DataFrame({"=value": -1.5, "count": -2, "text": pd.Categorical(labels)}, labels)
    write_csv(table.rename_axis("@id"), tmp_path / "table.csv")
    header, *rows = read_rows(tmp_path / "table.csv")
    assert header == ["'@id", "'=value", "count", "text"]
    expected = [f"'{label}" for label in CONVERTED] + UNCHANGED
    assert rows == [[label, "-1.5", "-2", label] for label in expected]


def test_every_index_level_is_escaped_and_numbers_round_trip(tmp_path):
    index = pd.MultiIndex.from_tuples([("=a", -1), ("b", 2)], names=["group", "year"])
    write_csv(pd.Series([np.pi, np.nan], index, name="mean"), tmp_path / "table.csv")
    table = pd.read_csv(tmp_path / "table.csv", index_col=["group", "year"])
    assert table.index.tolist() == [("'=a", -1), ("b", 2)]
    np.testing.assert_allclose(table["mean"], [np.pi, np.nan], rtol=1e-15)
