"""Writing tables for spreadsheets."""

import csv
import re
from os import PathLike

import pandas as pd

_MONTH = (
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec"
    r"|january|february|march|april|june|july|august|september|october|november|december)"
)
# A formula, or text that starts with the escape character.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠].*|['\t\r\n].*", re.DOTALL)
_CONVERTED_TEXT = re.compile(
    rf"""
    {_FORMULA.pattern}
    | (?!(?:0|[1-9]\d{{0,10}})\Z)           # A short integer is displayed unchanged.
      [\s($€£.,]*\d[\d\s.,:/%)\-]*(?:e[+\-]?\d+|[ap]m)?
    | {_MONTH}[\s\-/]?\d+ | \d+[\s\-/]?{_MONTH}(?:[\s\-/]\d+)?
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def write_csv(table: pd.DataFrame | pd.Series, path: str | PathLike[str]) -> None:
    """Write a table as CSV whose labels stay text in a spreadsheet.

    Text that a spreadsheet would read as a formula, a number or a date, such as ``=1+1``, ``007`` or
    ``3/4``, gets a leading apostrophe, as does text that starts with one. Numbers are unchanged. The
    encoding is UTF-8 with a byte order mark, which Excel needs.

    Parameters
    ----------
    table : DataFrame or Series
        Its index, column names and text cells are escaped.
    path : str or path
        The file to write. An existing file is replaced.

    See Also
    --------
    export_plausible_values : Write plausible values with their weights.
    write_report : Write an HTML report.

    Examples
    --------
    >>> birt.write_csv(birt.datasets.load("lsat").describe(), "items.csv")
    """
    escaped = pd.DataFrame(table).astype(object).map(_escape_text)
    escaped.index, escaped.columns = _escape_index(escaped.index), _escape_index(escaped.columns)
    escaped.to_csv(path, encoding="utf-8-sig", quoting=csv.QUOTE_NONNUMERIC)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text`, or if it starts with one."""
    return f"'{text}" if _FORMULA.fullmatch(text) else text


def _escape_index(index: pd.Index) -> pd.Index:
    levels = [index.get_level_values(k).astype(object).map(_escape_text) for k in range(index.nlevels)]
    names = [*map(_escape_text, index.names)]
    return pd.MultiIndex.from_arrays(levels, names=names) if index.nlevels > 1 else levels[0].rename(names[0])


def _escape_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _CONVERTED_TEXT.fullmatch(value) else value
