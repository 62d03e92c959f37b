"""`export_plausible_values`, checked by reading its files back."""

import csv
import json
import os
import re

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from pyarrow import parquet

from bayesirt import (
    DataError,
    ModelError,
    Responses,
    Survey,
    estimate,
    export_plausible_values,
    read_responses,
)
from bayesirt.survey.conditioning_checks import DRAW_COORDINATE

FAY = Survey("weight", "fay_*", 0.5)
#: pandas' readers of Stata and CSV share no code with the writers.
READERS = {
    ".sav": pd.read_spss,
    ".zsav": pd.read_spss,
    ".dta": pd.read_stata,
    ".parquet": pd.read_parquet,
    ".csv": pd.read_csv,
}
INVALID_NAMES = [
    "by",
    "if",
    "1st",
    "a b",
    "a.b",
    "Größe",
    "日本",
    "中国",
    "x" * 300,
    "x" * 301,
    "pv1",
    "PV1",
    "person",
    7,
    "=A1",
]


def create_values(frame, conditioned_on=("site",)):
    attrs = {"conditioned_on": json.dumps(list(conditioned_on))}
    coords = {"person": frame.index, "pv": range(1, 6)}
    return xr.DataArray(frame.filter(regex=r"^pv\d").to_numpy() / 3, coords, tuple(coords), "ability", attrs)


@pytest.mark.parametrize("suffix", READERS)
def test_file_reproduces_the_estimates(frame, tmp_path, suffix):
    frame.index = pd.Index([f"554/{person:04}" for person in frame.index], name="person")
    data, first = Responses.from_wide(frame, "item*", survey=FAY), create_values(frame)
    values = xr.concat([first, np.sin(first) + first / 50], pd.Index(["math", "reading"], name="dimension"))
    values.coords[DRAW_COORDINATE] = "dimension", [1, 1]
    codebook = export_plausible_values(values[:, ::-1], data, path := tmp_path / f"values{suffix}")
    assert codebook["role"].value_counts().to_dict() == {
        "id": 1,
        "value": 10,
        "covariate": 1,
        "weight": 1,
        "replicate": 16,
    }

    table = READERS[suffix](path)
    assert table.columns.tolist() == codebook.index.tolist()
    assert table["person"].tolist() == frame.index.tolist()
    assert_array_equal(table.filter(like="_reading"), values.sel(dimension="reading"))
    assert_array_equal(table[data.design.columns], frame[data.design.columns])

    frame[["item1", "item2"]].to_csv(tmp_path / "responses.csv")
    joined = read_responses(
        tmp_path / "responses.csv", "item*", "person", person_file=path, survey=codebook.attrs["survey"]
    )
    statistics, columns = ["mean", "p10", "correlation"], {"math": "PV*_math", "reading": "PV*_reading"}
    assert_frame_equal(
        estimate(joined, columns, statistics, "site"), estimate(data, values, statistics, "site")
    )


@pytest.mark.parametrize(
    "survey",
    [Survey("weight", cluster="half", stratum="stratum", method="zones"), Survey("weight", cluster="psu")],
    ids=repr,
)
def test_generated_replicates_of_a_subset(frame, tmp_path, survey):
    subset = Responses.from_wide(frame, "item*", survey=survey).select(persons=frame["psu"] > 3)
    values = create_values(frame).sel(person=subset.person_ids)
    codebook = export_plausible_values(values, subset, tmp_path / "values.dta")
    table = pd.read_stata(tmp_path / "values.dta")
    coefficients = [float(label.split()[-1]) for label in codebook.filter(like="REPWT", axis=0)["label"]]
    expected = estimate(subset, values)["se"]
    assert_allclose(estimate(table, "PV*", survey=codebook.attrs["survey"])["se"], expected)
    supplied = Survey("weight", "REPWT*", scale=coefficients, roster=())
    assert_allclose(estimate(table, "PV*", survey=supplied)["se"], expected)


def test_stacked_survey_is_renamed_with_its_columns(frame, tmp_path):
    renamed = frame.rename(columns=lambda name: name.replace("fay_", "fay ").replace("weight", "by"))
    part = Responses.from_wide(renamed, "item*", survey=Survey("by", "fay *", 0.5))
    data = Responses.concat({"a": part, "b": part}, "test year")
    values = create_values(data.persons, ["test year"])
    survey = export_plausible_values(values, data, tmp_path / "values.sav").attrs["survey"]
    actual = estimate(pd.read_spss(tmp_path / "values.sav"), "PV*", by="test_year", survey=survey)
    assert_allclose(actual, estimate(data, values, by="test year"))


@pytest.mark.parametrize(("suffix", "max_length"), [(".sav", 64), (".dta", 32)])
def test_names_labels_and_types_of_statistics_programs(frame, tmp_path, suffix, max_length):
    values, frame = create_values(frame[:3], ()), frame[:3]
    columns = {name: [1, 2, 3] for name in INVALID_NAMES} | {
        "é" * 200: [1.5, None, 2**40],
        "level": pd.Categorical(["low", None, "=high"], ["low", "=high"]),
        "long_level": pd.Categorical(["ü" * 100 + "a", "ü" * 100 + "b", "c"]),
        "text": ["007", "日" * 1000, None],
        "flag": [True, False, None],
        "count": pd.array([2**40, None, -1], "Int64"),
        "big": [2**62 + 1, 2**62 + 2, 3],
        "date": pd.to_datetime(["2020-01-31", None, "1999-12-01"]),
        "empty": [None] * 3,
    }
    persons = pd.DataFrame(columns, frame.index)
    codebook = export_plausible_values(values, persons, path := tmp_path / f"values{suffix}", keep="*")
    table, metadata = (pyreadstat.read_sav if suffix == ".sav" else pyreadstat.read_dta)(path)
    assert table.columns.tolist() == codebook.index.tolist()
    assert all(re.fullmatch(rf"[A-Za-z]\w{{0,{max_length - 1}}}", name, re.ASCII) for name in table)
    assert codebook.query("role == 'covariate'")["source"].tolist() == list(columns)
    assert all(
        full.startswith(stored)
        for full, stored in zip(codebook["label"], metadata.column_labels, strict=True)
    )
    assert {"日本", "Größe", "=A1", "Plausible value 2: ability"} <= set(metadata.column_labels)
    assert_array_equal(table["PV1"], values[:, 0])
    table = READERS[suffix](path)
    assert table["level"].tolist()[::2] == ["low", "=high"] and pd.isna(table["level"][1])
    assert table["long_level"].tolist() == list(columns["long_level"])
    assert table["text"].tolist() == ["007", "日" * 1000, ""]
    assert table["big"].tolist() == [*map(str, columns["big"])]
    assert_array_equal(table["count"], [2**40, np.nan, -1])
    assert table["flag"].tolist()[:2] == ["True", "False"]
    assert_array_equal(table["date"].astype("M8[s]"), columns["date"].astype("M8[s]"))


def test_csv_escapes_formulas_and_parquet_keeps_labels(frame, tmp_path):
    labels = ["=1+1", "+A1", "-2", "@SUM(A1)", " =1", "\t=1", "'x", 'a,"b"\n=1', "007", "日本"]
    escaped = [f"'{label}" for label in labels[:7]] + labels[7:]
    frame = frame[:10].set_axis(labels).assign(**{"=name": pd.Categorical(labels), "number": -1.5})
    values, options = create_values(frame), {"keep": ["=name", "number"], "survey": Survey("weight")}
    export_plausible_values(values, frame, tmp_path / "values.csv", **options)
    with (tmp_path / "values.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(row["person"], row["'=name"], row["number"]) for row in csv.DictReader(file)]
    assert rows == [(label, label, "-1.5") for label in escaped]

    export_plausible_values(values, frame, tmp_path / "values.parquet", **options)
    table = parquet.read_table(tmp_path / "values.parquet")
    assert table["person"].to_pylist() == table["=name"].to_pylist() == labels
    assert table.schema.field("PV1").metadata[b"label"] == b"Plausible value 1: ability"
    assert Survey.from_dict(json.loads(table.schema.metadata[b"bayesirt"])["survey"]) == Survey("weight")


def test_invalid_input_leaves_the_existing_file(frame, tmp_path, monkeypatch):
    (path := tmp_path / "values.sav").write_text("previous")
    values = create_values(frame)
    for bad_values, data, message in [
        (values[1:], frame, "1 are only in `data` \\(1\\)"),
        (values, frame[2:], "2 are only in `values` \\(1, 2\\)"),
        (values, frame.rename(index=str), "do not match"),
        (values[[0, *range(332)]], frame, "more than once"),
        (values.to_numpy(), frame, "must be a DataArray"),
        (values.where(values.person != 5), frame, "missing or infinite for the persons 5"),
        (values.expand_dims(chain=2), frame, "must have the dimensions"),
        (values, "frame", "takes Responses or a DataFrame"),
        (values, frame.assign(site="a\0b"), "NUL"),
        (values, frame.assign(site=["a", "a "] * 166), "trailing spaces"),
    ]:
        with pytest.raises(DataError, match=message):
            export_plausible_values(bad_values, data, path)
    with pytest.raises(ModelError, match="without the survey's weights"):
        export_plausible_values(values.assign_attrs(weighted=0), frame, path, survey=FAY)
    with pytest.raises(DataError, match="suffix"):
        export_plausible_values(values, frame, tmp_path / "values.xlsx")
    with pytest.raises(FileNotFoundError, match="no directory"):
        export_plausible_values(values, frame, tmp_path / "absent" / "values.csv")

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        export_plausible_values(values, frame, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "previous"
