"""Categorical columns with one value for each response, such as an item's position in a booklet."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from pandas.api.types import infer_dtype

from bayesirt.labels import normalize_labels

# A column with more distinct values than this and than there are items is a measurement or free text.
MAX_LEVEL_COUNT = 100


def find_categorical_columns(table: pd.DataFrame, item_count: int) -> list[Any]:
    """Return the columns that have a categorical dtype, or few distinct texts, booleans or whole numbers."""

    def is_categorical(column: pd.Series) -> bool:
        if isinstance(column.dtype, pd.CategoricalDtype):
            return True
        if infer_dtype(column) not in ("string", "boolean", "integer", "floating"):
            return False
        levels = column.dropna().unique().tolist()
        has_fractions = any(isinstance(level, float) and not level.is_integer() for level in levels)
        return len(levels) <= max(MAX_LEVEL_COUNT, item_count) and not has_fractions

    return [name for name, column in table.items() if is_categorical(column)]


def convert_to_categorical(column: pd.Series) -> pd.Series:
    """`column` with categories that a saved fit can store. Missing values do not make integers floats."""
    if column.dtype.kind == "f":
        column = column.convert_dtypes()
    column = column.astype("category")
    return column.cat.rename_categories(normalize_labels(column.cat.categories))


def concat_categorical(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Stack `tables` with the union of their categories. A column that a table lacks is missing there."""
    stacked = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        columns = [table[name] for table in tables if name in table]
        levels = dict.fromkeys(level for column in columns for level in column.cat.categories)
        dtype = pd.CategoricalDtype(list(levels), all(column.cat.ordered for column in columns))
        parts = [table.reindex(columns=[name])[name].astype("category") for table in tables]
        recoded = [part.cat.set_categories(dtype.categories, dtype.ordered) for part in parts]
        stacked[name] = convert_to_categorical(pd.concat(recoded, ignore_index=True))
    return pd.DataFrame(stacked)
