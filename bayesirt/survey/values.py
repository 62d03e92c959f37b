"""The values to analyse: columns of the person table, or draws labelled by person id."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.errors import DataError, format_labels
from bayesirt.labels import check_unique_labels, match_names
from bayesirt.survey.value_sets import check_value_set


def split_dimensions(values: object) -> dict[Any, Any] | None:
    """Return the values by dimension, or None unless `values` is a mapping or has the dim "dimension"."""
    if isinstance(values, xr.DataArray) and "dimension" in values.dims:
        labels = values.get_index("dimension")
        check_unique_labels(labels, "Dimension labels", "Give each dimension a unique label.")
        labelled = values.assign_coords(dimension=labels)
        values = {label: labelled.isel(dimension=index) for index, label in enumerate(labels)}
    if not isinstance(values, Mapping):
        return None
    if not values:
        raise DataError("`values` must contain at least one dimension.")
    return dict(values)


def build_value_table(persons: pd.DataFrame, values: object) -> pd.DataFrame:
    """Return a table with one column per value, aligned with the rows of `persons`."""
    if isinstance(values, xr.DataArray):
        return _align_rows(_convert_draws_to_table(values), persons.index)
    if isinstance(values, pd.Series | pd.DataFrame):
        table = _align_rows(pd.DataFrame(values), persons.index)
    elif isinstance(values, np.ndarray) and values.dtype.kind not in "OU":
        raise DataError(
            "`values` is an array without person ids. Pass column names, plausible values as they were "
            "drawn, or a Series or DataFrame indexed by person."
        )
    else:
        table = persons[match_names(values, persons.columns, "column")]
    if not table.shape[1]:
        raise DataError("`values` must contain at least one column.")
    check_value_set(table)
    return table


def _convert_draws_to_table(values: xr.DataArray) -> pd.DataFrame:
    if "person" not in values.indexes or not set(values.dims) <= {"person", "pv"}:
        raise DataError(
            f"`values` must have the dimensions 'person', labelled by id, and 'pv', but has "
            f"{format_labels(values.dims)}. Select along any other dimension with `.sel`."
        )
    table = values.transpose("person", ...).to_numpy()
    if not values.sizes.get("pv", 1):
        raise DataError("`values` must contain at least one column.")
    # Columns are numbered by the rank of their `pv` numbers, by which two sets are paired.
    numbers = values.indexes.get("pv")
    ranks = np.argsort(numbers.argsort()) if numbers is not None and numbers.dtype.kind in "iu" else None
    return pd.DataFrame(table, values.indexes["person"], ranks)


def _align_rows(table: pd.DataFrame, ids: pd.Index) -> pd.DataFrame:
    if table.index.equals(ids):
        return table
    for index in (table.index, ids):
        check_unique_labels(index, "Person ids", "Values are matched to persons by the index.")
    rows = table.index.get_indexer(ids)
    if (rows < 0).any():
        raise DataError(
            f"There are no values for the persons {format_labels(ids[rows < 0])}; those of `values` look "
            f"like {format_labels(table.index[:3])}. Use the data they were drawn for, indexed by person id."
        )
    return table.iloc[rows].set_axis(ids)
