"""Labels of persons, items and groups, and selection by label, glob or mask."""

from collections.abc import Container, Iterable
from contextlib import suppress
from datetime import date
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_list_like

from bayesirt.aliases import BooleanMask, ItemSelector, Label, Labels, PersonSelector
from bayesirt.errors import DataError, format_labels, suggest_name

_DTYPES = {"string": "str", "integer": "int64", "floating": "float64", "boolean": "bool"}


def normalize_labels(values: Iterable[Any]) -> pd.Index:
    """Convert `values` to labels that can be xarray coordinates and be saved to netCDF.

    Parameters
    ----------
    values : iterable
        Unchanged if all are text, all integers, all floats or all booleans. Anything else
        becomes text.

    Returns
    -------
    pandas.Index
        In the order given.

    Raises
    ------
    DataError
        If different values, such as ``1`` and ``"1"``, would get the same label.
    """
    if isinstance(values, pd.Index | pd.Series | pd.api.extensions.ExtensionArray | np.ndarray):
        labels = pd.Index(values, tupleize_cols=False).to_flat_index()
    else:
        labels = pd.Index(list(values), dtype=object, tupleize_cols=False)
    if isinstance(labels, pd.CategoricalIndex):
        labels = labels.astype(object)
    dtype = _DTYPES.get(infer_dtype(labels, skipna=False))
    if dtype and not labels.hasnans:
        # Integers beyond int64 overflow or wrap around, and are converted to text below.
        with suppress(OverflowError):
            converted = labels.astype(dtype)
            if converted.dtype == labels.dtype or converted.tolist() == labels.tolist():
                return converted
    text = pd.Index([str(label) for label in labels], dtype="str", name=labels.name)
    collisions = text[text.duplicated() & ~labels.duplicated()]
    if len(collisions):
        raise DataError(
            f"Different labels have the same string form: {format_labels(collisions)}. "
            "Convert them to one type."
        )
    return text


def resolve_date_label(value: Label, labels: Container[Label]) -> Label:
    """Return the text in `labels` that `normalize_labels` made of the date `value`, or else `value`."""
    candidates = []
    if isinstance(value, str | date | np.datetime64) and value not in labels:
        with suppress(ValueError, OverflowError):
            candidates = [str(value), str(pd.Timestamp(value))]
    return next((candidate for candidate in candidates if candidate in labels), value)


def check_unique_labels(labels: pd.Index, description: str, remedy: str) -> None:
    """Raise if `labels` has duplicates."""
    if not labels.is_unique:
        duplicates = labels[labels.duplicated()].unique()
        raise DataError(f"{description} occur more than once: {format_labels(duplicates)}. {remedy}")


def join_labels(table: pd.DataFrame) -> pd.Index:
    """Return one label per row: the value of a single column, or those of several joined by "/"."""
    parts = [normalize_labels(column) for _, column in table.items()]
    if len(parts) == 1:
        return parts[0]
    # Escaped, so that ("a/b", "c") and ("a", "b/c") remain distinct.
    first, *others = (part.astype("str").str.replace("\\", "\\\\").str.replace("/", "\\/") for part in parts)
    for part in others:
        first = first + "/" + part
    return first.rename(None)


def check_no_missing_values(table: pd.DataFrame, row_type: str) -> None:
    """Raise if a column that labels the rows has a missing or blank value."""
    for name, column in table.items():
        is_missing = column.isna().to_numpy()
        if column.dtype.kind == "O":
            is_missing = is_missing | column.astype("str").str.strip().eq("").to_numpy()
        if is_missing.any():
            raise DataError(
                f"Column {format_labels([name])} has no value for the {row_type} "
                f"{format_labels(table.index[is_missing])}. Supply the values, or exclude those rows."
            )


def factorize_groups(table: pd.DataFrame, *, sort: bool) -> tuple[np.ndarray, pd.Index]:
    """Return each row's group code and the group labels, sorted by column or in order of appearance."""
    codes = np.zeros(len(table), np.int64)
    for _, column in table.items():
        try:
            column_codes, levels = pd.factorize(column, sort=sort)
        except TypeError:  # Values of mixed types are sorted as strings.
            column_codes, levels = pd.factorize(normalize_labels(column), sort=sort)
        codes, _ = pd.factorize(codes * len(levels) + column_codes, sort=sort)
    return codes, join_labels(table.iloc[find_first_rows(codes)])


def find_first_rows(codes: np.ndarray) -> np.ndarray:
    """Return the index of the first occurrence of each of the codes 0, 1, ..."""
    first = np.full(codes.max(initial=-1) + 1, len(codes))
    np.minimum.at(first, codes, np.arange(len(codes)))
    return first


def convert_to_list(spec: object) -> list[Any]:
    """Convert a list-like `spec` to a list, and wrap a scalar in one."""
    return list(spec) if is_list_like(spec) else [spec]  # type: ignore[call-overload]


def match_names(
    spec: Labels, names: Iterable[Any], label_type: str, reserved: Iterable[Any] = ()
) -> list[Any]:
    """Return the `names` that match `spec`: a name, a glob or a list of either. Globs skip `reserved`."""
    by_name = {name: name for name in names}
    reserved_names = set(reserved)
    candidates = [name for name in by_name if name not in reserved_names]
    selected = []
    for pattern in convert_to_list(spec):
        if (label := resolve_date_label(pattern, by_name)) in by_name:
            selected.append(by_name[label])
        elif isinstance(pattern, str) and (
            matches := [name for name in candidates if fnmatchcase(str(name), pattern)]
        ):
            selected += matches
        else:
            hint = suggest_name(pattern, candidates) if candidates else "There are none to choose from."
            raise DataError(f"No {label_type} matches {format_labels([pattern])}. {hint}")
    return list(dict.fromkeys(selected))


def find_indices(spec: ItemSelector | PersonSelector, ids: pd.Index, label_type: str) -> np.ndarray:
    """Return the indices in `ids` that `spec` selects: labels, a mask or, for items, globs."""
    requested = pd.Index(spec if hasattr(spec, "__array__") and np.ndim(spec) else convert_to_list(spec))  # type: ignore[arg-type]
    if len(requested) and infer_dtype(requested) == "boolean":
        return find_mask_indices(spec, ids, label_type)
    if label_type == "item":
        return ids.get_indexer(match_names(requested, ids, label_type))
    check_unique_labels(requested, "The selected persons", "List each id once.")
    indices = ids.get_indexer(requested)
    if (indices < 0).any():
        raise DataError(
            f"No person has the id {format_labels(requested[indices < 0])}. Ids look like "
            f"{format_labels(ids[:3])}."
        )
    return indices


def find_mask_indices(mask: BooleanMask, ids: pd.Index, label_type: str) -> np.ndarray:
    """Return the indices at which `mask` is true. A Series is aligned by its index."""
    if isinstance(mask, pd.Series) and not mask.index.equals(ids):
        if not (mask.index.is_unique and ids.isin(mask.index).all()):
            raise DataError(
                f"The mask is not indexed by the {label_type} ids. Build it from `.{label_type}s`, "
                "or pass `mask.to_numpy()` to select by position."
            )
        mask = mask.reindex(ids)
    if np.shape(mask) != ids.shape:
        raise DataError(f"The mask has {np.size(mask)} values for {len(ids)} {label_type}s.")
    if (is_missing := np.asarray(pd.isna(mask))).any():
        raise DataError(
            f"The mask is neither true nor false for the {label_type}s {format_labels(ids[is_missing])}."
        )
    return np.flatnonzero(mask)
