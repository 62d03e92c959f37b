"""Serialisation of a labelled table as SPSS, Stata, Parquet or CSV."""

import codecs
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import wrap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

from bayesirt.errors import DataError, format_labels
from bayesirt.export import escape_formula

# A double represents every integer up to this magnitude.
MAX_EXACT_INTEGER = 2**53
MAX_SPSS_TEXT_BYTES, MAX_SPSS_NOTE_BYTES, MAX_VALUE_LABEL_BYTES = 32_767, 80, 120


class NamingRules(NamedTuple):
    """A statistics program's limits on variable names, and on variable labels in bytes."""

    max_name_length: int
    max_label_bytes: int
    reserved_names: re.Pattern[str]


SPSS_RULES = NamingRules(64, 255, re.compile(r"(?i)all|and|by|eq|ge|gt|le|lt|ne|not|or|to|with"))
STATA_RULES = NamingRules(32, 80, re.compile(r"byte|double|float|if|in|int|long|str\d.*|strL|using|with"))
#: None means that any name is valid.
RULES_BY_SUFFIX = {
    ".sav": SPSS_RULES,
    ".zsav": SPSS_RULES,
    ".dta": STATA_RULES,
    ".parquet": None,
    ".pq": None,
    ".csv": None,
}


def assign_names(requested_names: Iterable[object], suffix: str) -> list[str]:
    """Return names that are valid in the format and unique. Earlier names have priority, then valid ones."""
    rules, requested = RULES_BY_SUFFIX[suffix], [str(name) for name in requested_names]
    candidates = [name if rules is None else _sanitize_name(name, rules) for name in requested]
    # SPSS ignores the case of names.
    normalize_case = str.casefold if rules is SPSS_RULES else str
    names, used_names = list(candidates), set()
    for index in sorted(range(len(names)), key=lambda index: candidates[index] != requested[index]):
        number = 1
        while normalize_case(names[index]) in used_names:
            number += 1
            stem_length = None if rules is None else rules.max_name_length - len(f"_{number}")
            names[index] = f"{candidates[index][:stem_length]}_{number}"
        used_names.add(normalize_case(names[index]))
    return [escape_formula(name) for name in names] if suffix == ".csv" else names


def serialize_table(
    table: pd.DataFrame, labels: Mapping[str, str], notes: list[str], metadata: Mapping[str, Any], suffix: str
) -> bytes:
    """Return the file's content. SPSS stores the `notes`, and Parquet stores the `metadata`."""
    table = pd.DataFrame({name: _normalize_column(column) for name, column in table.items()})
    if (rules := RULES_BY_SUFFIX[suffix]) is not None:
        return _serialize_labelled(table, labels, notes, suffix, rules)
    sink = pa.BufferOutputStream()
    if suffix == ".csv":
        for name, column in table.items():
            if column.dtype.kind == "O":
                table[name] = column.astype("str").map(escape_formula, na_action="ignore").astype("str")
        sink.write(codecs.BOM_UTF8)
        csv.write_csv(pa.Table.from_pandas(table, preserve_index=False), sink)
    else:
        arrow_table = pa.Table.from_pandas(table, preserve_index=False)
        schema = pa.schema(
            [field.with_metadata({"label": labels[field.name]}) for field in arrow_table.schema],
            arrow_table.schema.metadata | {"bayesirt": json.dumps(metadata)},
        )
        parquet.write_table(arrow_table.cast(schema), sink)
    return sink.getvalue().to_pybytes()


def _sanitize_name(name: str, rules: NamingRules) -> str:
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    name = re.sub(r"[^A-Za-z0-9_]+", "_", unaccented)
    if not name[:1].isalpha() or rules.reserved_names.fullmatch(name):
        name = f"v_{name.lstrip('_')}".rstrip("_")
    return name[: rules.max_name_length]


def _truncate_text(text: str, max_bytes: int) -> str:
    """Return `text` on one line, cut at a character boundary."""
    return re.sub(r"[\x00-\x1f]", " ", text).encode()[:max_bytes].decode(errors="ignore")


def _normalize_column(column: pd.Series) -> pd.Series:
    """Return numbers, booleans, datetimes, text or a categorical of text. Other values become text."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        if pd.api.types.is_string_dtype(column.cat.categories):
            return column
        column = column.astype(object)
    if column.dtype == object:
        column = column.convert_dtypes()
    return column if column.dtype.kind in "biufM" else column.astype("str")


def _serialize_labelled(
    table: pd.DataFrame, labels: Mapping[str, str], notes: list[str], suffix: str, rules: NamingRules
) -> bytes:
    import pyreadstat  # Imported lazily, because the import is slow.

    columns, value_labels, formats = {}, {}, {}
    for name, column in table.items():
        columns[name], value_labels[name] = _encode_column(column, rules)
        if columns[name].dtype.kind == "f":
            formats[name] = _choose_number_format(columns[name].to_numpy(), rules)
    options: dict[str, Any] = {
        "file_label": "Plausible values",
        "column_labels": {
            name: _truncate_text(label, rules.max_label_bytes) for name, label in labels.items()
        },
        "variable_value_labels": {name: mapping for name, mapping in value_labels.items() if mapping},
        "variable_format": formats,
    }
    if rules is SPSS_RULES:
        ascii_notes = [note.encode("ascii", "backslashreplace").decode() for note in notes]
        lines = [line for note in ascii_notes for line in wrap(note, MAX_SPSS_NOTE_BYTES)]
        write = partial(pyreadstat.write_sav, compress=suffix == ".zsav", note=lines)
    else:
        write = partial(pyreadstat.write_dta, version=14)
    with TemporaryDirectory() as directory:
        try:
            write(pd.DataFrame(columns), path := Path(directory, f"table{suffix}"), **options)
        except pyreadstat.ReadstatError as error:
            raise OSError(f"Cannot write the temporary file {str(path)!r}: {error}.") from error
        return path.read_bytes()


def _encode_column(column: pd.Series, rules: NamingRules) -> tuple[pd.Series, dict[int, str]]:
    """Return a column of doubles, naive datetimes or text, and its value labels."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = column.cat.categories
        if all(level and _truncate_text(level, MAX_VALUE_LABEL_BYTES) == level for level in levels):
            return (column.cat.codes + 1.0).where(column.notna()).astype(float), dict(enumerate(levels, 1))
    if column.dtype.kind == "b":
        return column.astype(float), {0: "False", 1: "True"}
    if column.dtype.kind == "f" or (
        column.dtype.kind in "iu" and column.dropna().between(-MAX_EXACT_INTEGER, MAX_EXACT_INTEGER).all()
    ):
        return column.astype(float), {}
    if column.dtype.kind == "M" and column.dt.tz is None:
        return column, {}
    text = column.astype("str").fillna("")
    distinct = text.unique().tolist()
    if any("\0" in value for value in distinct) or (
        rules is SPSS_RULES and max(len(value.encode()) for value in distinct) > MAX_SPSS_TEXT_BYTES
    ):
        raise DataError(
            f"Column {format_labels([column.name])} has text with a NUL character or of more than "
            f"{MAX_SPSS_TEXT_BYTES:,} bytes, which this format cannot store. Export to .parquet instead."
        )
    # Both programs ignore trailing spaces when they read or compare text.
    if len({value.rstrip(" ") for value in distinct}) < len(distinct):
        raise DataError(
            f"Column {format_labels([column.name])} has values that differ only in trailing spaces, which "
            "this format does not distinguish. Rename them, or export to .parquet instead."
        )
    return text, {}


def _choose_number_format(numbers: np.ndarray, rules: NamingRules) -> str:
    """Return a display format that shows whole numbers in full, and others with five decimals."""
    finite = numbers[np.isfinite(numbers)]
    decimal_count = 5 if (finite % 1).any() else 0
    width = min(len(f"{-np.abs(finite).max(initial=1):.{decimal_count}f}"), 40)
    return f"F{width}.{decimal_count}" if rules is SPSS_RULES else f"%{width}.{decimal_count}f"
