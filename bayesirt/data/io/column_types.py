"""Lossless dtype inference for a file's id and covariate columns."""

from collections import Counter
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesirt.data.codes import MISSING_TOKENS, SPREADSHEET_ERROR, normalize_code
from bayesirt.data.io.codebook import Variable
from bayesirt.errors import DataError, format_labels, warn

PLAIN_INTEGER = r"(?:0|-?[1-9][0-9]{0,14})"
PLAIN_DECIMAL = rf"(?:{PLAIN_INTEGER}|-0)(?:\.[0-9]+)?"
# Matches numbers that must remain strings: zero-padded, or with more digits than a float represents.
LABEL_LIKE = r"[+-]?(?:0[0-9]+|[0-9]{16,})(?:[.,]0*)?"
WHOLE_NUMBER = r"[+-]?[0-9]+(?:[.,]0{1,2})?"
OTHER_DECIMAL_MARK = {".": ",", ",": "."}


class DecimalMarks(NamedTuple):
    """The decimal mark that the user declared, if any, and the default for the file's separator."""

    declared: str | None
    default: str


def infer_column_type(column: pd.Series, decimal_marks: DecimalMarks, *, is_id: bool) -> pd.Series:
    """Convert a string column to numbers or booleans if all its values parse; otherwise strip it."""
    allows_decimal_point = not is_id and (decimal_marks.declared or decimal_marks.default) == "."
    # Fast path for typical ids and weights.
    if column.str.fullmatch(PLAIN_DECIMAL if allows_decimal_point else PLAIN_INTEGER).all():
        return _cast_integral_to_int(column.astype("float64[pyarrow]").astype("float64"))
    codes, text = _factorize_text(column)
    lowercase = text.str.lower()
    # "NA" is a missing value in a numeric column, but a valid string (Namibia's code) in a text column.
    non_missing = text[text.notna() & ~lowercase.isin(MISSING_TOKENS)].str.replace("−", "-")
    numbers = None
    if len(non_missing) and not non_missing.str.fullmatch(LABEL_LIKE).any():
        numbers = (
            None
            if is_id and not non_missing.str.fullmatch(WHOLE_NUMBER).all()
            else _parse_numbers(non_missing, decimal_marks)
        )
    if numbers is not None:
        values = numbers.reindex(text.index)
    else:
        if not is_id:
            warn_on_mixed_types(non_missing, decimal_marks)
        values = lowercase == "true" if lowercase.isin(["true", "false"]).all() else text
    return pd.Series(values.array.take(codes), column.index)


def normalize_column(column: pd.Series, variable: Variable, *, is_id: bool, is_trimmed: bool) -> pd.Series:
    """Replace the codes that `variable` marks as missing by missing values. Text columns remain text."""
    has_missing_codes = bool(variable.missing or variable.missing_ranges)
    if isinstance(column.dtype, pd.StringDtype) and (
        has_missing_codes or not (is_trimmed or _is_normalized(column))
    ):
        codes, text = _factorize_text(column)
        if has_missing_codes:
            text = text.mask(text.map(normalize_code).map(variable.is_missing).astype(bool))
        return pd.Series(text.array.take(codes), column.index)
    if column.dtype.kind not in "iuf":
        return column
    if has_missing_codes:
        is_missing = column.isin([code for code in variable.missing if not isinstance(code, str)])
        for low, high in variable.missing_ranges:
            is_missing |= column.between(low, high)
        column = column.mask(is_missing)
    column = _cast_integral_to_int(column) if column.dtype.kind == "f" else column
    is_padded = is_id and variable.padded_width and column.dtype.kind == "i"
    return column.astype("str").str.zfill(variable.padded_width) if is_padded else column


def warn_on_mixed_case(column: pd.Series, name: str) -> None:
    """Warn if values of `column` differ only in case. This is not an error, as ids can be case-sensitive."""
    if isinstance(column.dtype, pd.StringDtype):
        distinct = _list_distinct_text(column)
        counts = Counter(map(str.lower, distinct))
        if len(counts) < len(distinct):
            case_variants = [value for value in distinct if counts[value.lower()] > 1]
            warn(
                f"Column {name!r} has values that differ only in letter case, which count as different: "
                f"{format_labels(sorted(case_variants, key=str.lower))}. If they are the same, use one "
                "spelling."
            )


def warn_on_mixed_types(distinct: pd.Series, decimal_marks: DecimalMarks) -> None:
    """Warn if a numeric column is read as text because of a few strings or a spreadsheet error value."""
    is_number = distinct.str.fullmatch("|".join(map(_build_number_pattern, OTHER_DECIMAL_MARK)))
    texts = distinct[~is_number]
    has_decimals = (
        distinct[is_number].str.contains(decimal_marks.declared or decimal_marks.default, regex=False).any()
    )
    is_rare = has_decimals and 10 * len(texts) <= len(distinct)
    if len(texts) and is_number.any() and (is_rare or texts.str.fullmatch(SPREADSHEET_ERROR).all()):
        warn(
            f"Column {distinct.name!r} is read as text, because it has {format_labels(texts)} among its "
            "numbers. Correct or empty those cells, or exclude the column with `keep=`."
        )


def _normalize_text(value: object) -> str | None:
    return normalize("NFC", value.strip()) or None if isinstance(value, str) else None


def _list_distinct_text(column: pd.Series) -> list[str]:
    return [value for value in pa.array(column.array).unique().to_pylist() if value is not None]


def _is_normalized(column: pd.Series) -> bool:
    return all(_normalize_text(value) == value for value in _list_distinct_text(column))


def _factorize_text(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    # A Python loop is ten times faster than pandas' string methods for the usual few distinct values.
    text = list(map(_normalize_text, distinct.tolist()))
    return codes, pd.Series(text, dtype="str", name=column.name)


def _cast_integral_to_int(numbers: pd.Series) -> pd.Series:
    values = numbers.to_numpy()
    return numbers.astype("int64") if ((values == values.round()) & (abs(values) < 1e15)).all() else numbers


def _parse_numbers(text: pd.Series, decimal_marks: DecimalMarks) -> pd.Series | None:
    """Parse `text` with the decimal mark that matches all values, or return None if neither does."""
    candidates = decimal_marks.declared or decimal_marks.default + OTHER_DECIMAL_MARK[decimal_marks.default]
    matching_marks = [mark for mark in candidates if text.str.fullmatch(_build_number_pattern(mark)).all()]
    if not matching_marks:
        return None
    if len(matching_marks) > 1 and len(ambiguous := text[text.str.contains(matching_marks[1], regex=False)]):
        raise DataError(
            f"In column {text.name!r}, the {matching_marks[1]!r} of {format_labels(ambiguous.iloc[:1])} "
            "could mark decimals or thousands. Name the decimal mark: `decimal=','` or `decimal='.'`."
        )
    normalized = text.str.replace(_build_thousands_pattern(matching_marks[0]), "", regex=True).str.replace(
        ",", "."
    )
    return _cast_integral_to_int(normalized.astype("float64[pyarrow]").astype("float64"))


def _build_thousands_pattern(decimal: str) -> str:
    return f"[{OTHER_DECIMAL_MARK[decimal]} '\u00a0\u202f]"


def _build_number_pattern(decimal: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{_build_thousands_pattern(decimal)}[0-9]{{3}})+)"
    return f"[+-]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][+-]?[0-9]+)?"
