"""The order of occasions and of grades, on which the sign of every change and gain depends."""

from itertools import pairwise

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from bayesirt.aliases import ColumnSelector
from bayesirt.data.responses import Responses
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import factorize_groups, find_first_rows

_NUMBER_TYPES = ("integer", "floating", "mixed-integer-float", "decimal")
_TIME_TYPES = ("date", "datetime", "datetime64", "period", "timedelta", "timedelta64", "interval")
# Matches labels such as "wave 10" and "4th grade". A minus sign ("week -2") or another suffix ("6e") can
# reverse the order, and does not match.
_NUMBERED_LABEL = r"^(\D*)(?<!^[-−])(?<!\s[-−])([0-9]+)(?:(?:st|nd|rd|th)(\D*))?$"
_ISO_DATE = r"[0-9]{4}-[0-9]{2}"
_MIN_CALENDAR_YEAR = 1000


def order_occasions(data: Responses, occasion: ColumnSelector) -> tuple[np.ndarray, pd.Index]:
    """Return codes and labels like `Responses.grouping`, earliest first. Later columns only break ties."""
    occasion_codes, labels = data.grouping(occasion)
    rank = np.zeros(len(labels), int)
    for _, column in data.persons[data.columns(occasion)].iloc[find_first_rows(occasion_codes)].items():
        if rank.max() < len(labels) - 1:
            column_rank = _rank_values(column)
            _check_stacking_order(column, column_rank)
            rank = np.unique(rank * (column_rank.max() + 1) + column_rank, return_inverse=True)[1]
    return rank[occasion_codes], labels[np.argsort(rank)]


def compute_times(occasions: pd.Index) -> np.ndarray | None:
    """Return the number in each label, or the years since the first date. None if they have neither."""
    labels = occasions.to_series()
    if infer_dtype(labels) == "string" and labels.str.match(_ISO_DATE).all():
        dates = pd.to_datetime(labels, format="ISO8601", errors="coerce", utc=True)
        return ((dates - dates.iloc[0]) / pd.Timedelta(days=365.25)).to_numpy()
    return _parse_numbers(labels)


def find_adjacent_grades(grade: pd.Series) -> tuple[np.ndarray, pd.Index, list[tuple[int, int]]]:
    """Return each person's code, the grade labels, and the (lower, upper) codes of grades one year apart."""
    codes, labels = factorize_groups(grade.to_frame(), sort=True)
    distinct = grade.iloc[find_first_rows(codes)]
    rank, numbers = _rank_values(distinct), _parse_numbers(distinct)
    year = rank if numbers is None else numbers
    pairs = [pair for pair in pairwise(np.argsort(rank)) if abs(year[pair[1]] - year[pair[0]]) == 1]
    return codes, labels, pairs


def _rank_values(column: pd.Series) -> np.ndarray:
    """Return each value's rank, or raise if no order is defined. Ordered categoricals rank by code."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        return column.cat.codes.to_numpy(int)
    values = column.astype(object)
    if (numbers := _parse_numbers(column)) is not None:
        return pd.factorize(numbers, sort=True)[0]
    is_iso_date = infer_dtype(values) == "string" and values.str.match(_ISO_DATE).all()
    if is_iso_date or infer_dtype(values) in _TIME_TYPES or values.nunique() < 2:
        return pd.factorize(values, sort=True)[0]
    raise _build_order_error(column, "have no defined order")


def _parse_numbers(column: pd.Series) -> np.ndarray | None:
    """Return the number in each value, or None unless distinct values have distinct numbers."""
    values = column.astype(object)
    if infer_dtype(values) in _NUMBER_TYPES:
        return values.to_numpy(float)
    if infer_dtype(values) != "string":
        return None
    parts = values.str.extract(_NUMBERED_LABEL)
    digits = parts.pop(1)
    numbers = digits.astype(float)
    if numbers.isna().any() or numbers.nunique() < values.nunique() or len(parts.drop_duplicates()) > 1:
        return None
    # Two-digit years can span a century boundary: "TIMSS 99" precedes "TIMSS 03".
    spans_centuries = (digits.str.len() == 2).all() and np.diff(np.unique(numbers)).max(initial=0) > 50
    return None if spans_centuries else numbers.to_numpy()


def _check_stacking_order(column: pd.Series, rank: np.ndarray) -> None:
    """Raise if integer categories other than calendar years are not ascending, such as 99 before 3."""
    if not isinstance(column.dtype, pd.CategoricalDtype) or infer_dtype(column.cat.categories) != "integer":
        return
    is_ascending = np.all(np.diff(rank[np.argsort(column.cat.codes)]) >= 0)
    if not is_ascending and column.astype(int).min() < _MIN_CALENDAR_YEAR:
        raise _build_order_error(column, "were not stacked or categorised in ascending order")


def _build_order_error(column: pd.Series, problem: str) -> DataError:
    return DataError(
        f"The values {format_labels(column.unique())} of {column.name!r} {problem}, and the order sets the "
        "sign of every change and gain. Use numbers or dates, or pandas.Categorical(values, [first, ..., "
        "last], ordered=True)."
    )
