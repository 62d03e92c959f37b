"""The regressors that `on=` names: person columns, and sets of plausible values that are paired by index."""

from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from bayesirt.errors import DataError, format_labels
from bayesirt.labels import check_unique_labels, convert_to_list, match_names
from bayesirt.survey.conditioning_checks import check_joint_draw, has_conditioning_record
from bayesirt.survey.value_sets import find_value_sets, sort_value_columns
from bayesirt.survey.values import build_value_table, split_dimensions


class Regressors(NamedTuple):
    """`tables` has one table, or one for each plausible value. `columns` are the person columns used.

    `is_scalar` is whether `on` is one selector instead of a list.
    """

    tables: list[pd.DataFrame]
    columns: list[Any]
    conditioned_arrays: list[xr.DataArray]
    is_scalar: bool


def resolve_regressors(
    persons: pd.DataFrame, on: object, values: object, value_names: pd.Index
) -> Regressors:
    """`value_names` labels the columns of `values`, the outcome."""
    specs = [on] if isinstance(on, xr.DataArray) else convert_to_list(on)
    arrays = [spec for spec in specs if isinstance(spec, xr.DataArray)]
    columns = match_names(
        [spec for spec in specs if not isinstance(spec, xr.DataArray)], persons.columns, "column"
    )
    value_sets = find_value_sets(
        persons[columns], [] if isinstance(values, xr.DataArray) else value_names.tolist()
    )
    stem_by_column = {name: stem for stem, names in value_sets.items() for name in names}
    terms = [
        (term, persons[value_sets.get(term, [term])])
        for term in dict.fromkeys(stem_by_column.get(name, name) for name in columns)
    ]
    for array in arrays:
        name = array["dimension"].item() if array.coords.get("dimension", array).ndim == 0 else array.name
        for label, part in (split_dimensions(array) or {"values" if name is None else name: array}).items():
            terms.append((label, sort_value_columns(build_value_table(persons, part))))
    names, counts = [name for name, _ in terms], {table.shape[1] for _, table in terms} - {1}
    check_unique_labels(pd.Index(names), "In `on`, names", "Give each array a unique name with `.rename`.")
    if len(counts | {len(value_names)} - {1}) > 1:
        raise DataError(
            f"`values` has {len(value_names)} plausible values, but the sets in `on` have "
            f"{format_labels(counts)}. They are paired by index: pass equally many of each."
        )
    conditioned_arrays = [array for array in arrays if has_conditioning_record(array)]
    if conditioned_arrays:
        is_value_set = len(value_names) > 1 or has_conditioning_record(values)
        check_joint_draw([*conditioned_arrays, *([values] if is_value_set else [])])
    tables = [
        pd.concat([table.iloc[:, index % table.shape[1]] for _, table in terms], axis=1).set_axis(
            names, axis=1
        )
        for index in range(max(counts, default=1) if terms else 0)
    ]
    return Regressors(tables, columns, conditioned_arrays, len(specs) == 1 and specs[0] is on)
