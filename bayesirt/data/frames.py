"""Conversion of wide and long DataFrames to the constructor arguments of `Responses`."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayesirt.aliases import ColumnSelector, Label
from bayesirt.data.binary_table import read_binary_cells
from bayesirt.data.codes import Column, ScoringRule, get_array
from bayesirt.data.frequencies import FrequencyExpansion
from bayesirt.data.response_columns import convert_to_categorical, find_categorical_columns
from bayesirt.data.row_checks import RowChecks
from bayesirt.data.scoring import ResponseParts, ScoringOptions, check_contents, check_frame
from bayesirt.errors import DataError, format_labels, warn
from bayesirt.labels import (
    check_no_missing_values,
    check_unique_labels,
    factorize_groups,
    find_first_rows,
    join_labels,
    match_names,
    normalize_labels,
)
from bayesirt.survey import Survey

MAX_COPIED_CELL_COUNT = 1_000_000


class WideColumns(NamedTuple):
    """The role of each column of a wide table."""

    ids: list[Any]
    items: list[Any]
    person_columns: list[Any]


def get_survey_columns(survey: Survey | None, names: Iterable[Any]) -> list[Any]:
    """Return the columns that a survey uses, if there is one."""
    if not isinstance(survey, Survey | None):
        raise DataError(f"`survey=` takes a Survey, such as `Survey(weight='weight')`, not {survey!r}.")
    return [] if survey is None else survey.find_columns(names)


def get_frequency_column(frequency: Label, names: Iterable[Any]) -> Label:
    """Return the one column that `frequency` names."""
    columns = match_names(frequency, names, "column") if pd.api.types.is_scalar(frequency) else []
    if len(columns) != 1:
        raise DataError("`frequency=` must name one column, which has the number of persons in each row.")
    return columns[0]


def resolve_wide_columns(
    names: Iterable[Any],
    items: ColumnSelector,
    person: ColumnSelector,
    keep: ColumnSelector,
    survey: Survey | None,
    frequency: Label | None = None,
    non_item_columns: Collection[Any] = (),
) -> WideColumns:
    """Assign a role to each column of a wide table."""
    names = list(names)
    if frequency is not None:
        names.remove(get_frequency_column(frequency, names))
    ids = [] if person is None else match_names(person, names, "column")
    design_columns = get_survey_columns(survey, names)
    candidates = [name for name in names if name not in non_item_columns]
    item_columns = (
        None if items is None else match_names(items, candidates, "column", reserved=ids + design_columns)
    )
    person_columns = (
        None if keep is None else match_names(keep, names, "column", reserved=[*ids, *(item_columns or ())])
    )
    reserved = {*ids, *design_columns, *(person_columns or ())}
    if item_columns is None:
        item_columns = [name for name in candidates if name not in reserved]
    if conflicts := [name for name in item_columns if name in reserved]:
        raise DataError(
            f"The columns {format_labels(conflicts)} cannot be in `items=` and in `person=`, `keep=` or "
            "`survey=` too."
        )
    if person_columns is None:
        assigned = {*ids, *item_columns}
        person_columns = [name for name in names if name not in assigned]
    return WideColumns(
        ids, item_columns, _add_id_components(ids, list(dict.fromkeys(person_columns + design_columns)))
    )


def parse_wide_frame(
    frame: pd.DataFrame,
    items: ColumnSelector,
    person: ColumnSelector,
    keep: ColumnSelector,
    survey: Survey | None,
    frequency: Label,
    scoring: ScoringOptions,
) -> ResponseParts:
    """Read a table with a row for each person."""
    check_frame(frame, "The data")
    columns = resolve_wide_columns(frame.columns, items, person, keep, survey, frequency)
    id_table = frame[columns.ids] if columns.ids else frame.index.to_frame()
    expansion = None
    if frequency is not None:
        expansion = FrequencyExpansion.from_column(
            frame[get_frequency_column(frequency, frame.columns)], len(columns.items)
        )
    check_no_missing_values(
        id_table if columns.ids else id_table.rename(columns={0: "index"}), "rows indexed"
    )
    ids = join_labels(id_table)
    check_unique_labels(
        ids,
        "Person ids",
        "Each person has one row. If ids repeat across schools or waves, add those columns to `person=`.",
    )
    rows = np.arange(len(frame), dtype=np.int32)
    # Without ids, a summary row has its label in the first column.
    has_label_column = (
        not columns.ids
        and isinstance(frame.index, pd.RangeIndex)
        and frame.columns[0] in columns.person_columns
    )
    row_labels = pd.Index(frame.iloc[:, 0]) if has_label_column else ids
    scores, persons = frame[columns.items], frame[columns.person_columns].set_axis(ids)
    item_table = pd.DataFrame(index=normalize_labels(columns.items))
    # Values of 0 and 1 need no rule for each column, and only a label can mark a row that is not a person.
    if (
        scoring.is_default
        and expansion is None
        and not RowChecks(row_labels, None).text_label_rows
        and (cells := read_binary_cells(scores))
    ):
        max_score = np.ones(len(item_table), int)
        check_contents(cells, item_table.index, [ScoringRule({})] * len(item_table), max_score)
        return ResponseParts(cells, persons, item_table.assign(max_score=max_score), None)
    return scoring.build_parts(
        ((rows, column) for column in iterate_arrays(scores)),
        persons,
        item_table,
        frame.columns,
        expansion,
        hint=" If this column is not an item, name the items with `items=`." if items is None else "",
        row_labels=row_labels,
    )


def iterate_arrays(frame: pd.DataFrame) -> Iterable[Column]:
    """The array of each column. In a small table, a Series for each would cost more than its scoring."""
    dtypes = frame.dtypes.tolist()
    is_uniform = all(isinstance(dtype, np.dtype) and dtype == dtypes[0] for dtype in dtypes)
    if is_uniform and frame.size <= MAX_COPIED_CELL_COUNT:
        return frame.to_numpy().T
    return (get_array(column) for _, column in frame.items())


def resolve_long_columns(
    names: Iterable[Any], person: ColumnSelector, item: ColumnSelector, score: Label
) -> tuple[list[Any], list[Any], Any]:
    """Return the columns that contain the person's id, the item's id and the score."""
    if person is None or item is None or score is None:
        raise DataError("Long data need `person=`, `item=` and `score=`. For wide data, use `items=`.")
    ids, item_ids, scores = (match_names(spec, names, "column") for spec in (person, item, score))
    if not (ids and item_ids and len(scores) == 1):
        raise DataError("`score=` must name one column, and `person=` and `item=` at least one each.")
    check_unique_labels(
        pd.Index([*ids, *item_ids, *scores]), "Columns in `person=`, `item=` and `score=`", "List each once."
    )
    return ids, item_ids, scores[0]


def parse_long_frame(
    frame: pd.DataFrame,
    person: ColumnSelector,
    item: ColumnSelector,
    score: Label,
    items: ColumnSelector,
    keep: ColumnSelector,
    survey: Survey | None,
    frequency: Label,
    response_columns: ColumnSelector,
    scoring: ScoringOptions,
) -> ResponseParts:
    """Read a table with a row for each response."""
    check_frame(frame, "The data")
    ids, item_columns, score = resolve_long_columns(frame.columns, person, item, score)
    check_no_missing_values(frame[ids + item_columns], "rows indexed")
    person_codes, person_ids = factorize_groups(frame[ids], sort=False)
    item_codes, item_ids = factorize_groups(frame[item_columns], sort=False)
    selected_items = np.arange(len(item_ids))
    if items is not None:
        selected_items = item_ids.get_indexer(match_names(items, item_ids, "item"))

    is_duplicate = pd.Index(person_codes * len(item_ids) + item_codes).duplicated() & np.isin(
        item_codes, selected_items
    )
    if is_duplicate.any():
        pairs = zip(person_ids[person_codes[is_duplicate]], item_ids[item_codes[is_duplicate]], strict=True)
        raise DataError(
            f"These (person, item) pairs have more than one row: {format_labels(dict.fromkeys(pairs))}. "
            "Choose one wave, rater or trial, or list its column in `person=` or `item=` too."
        )

    reserved = [*ids, *item_columns, score]
    frequency_columns = [] if frequency is None else [get_frequency_column(frequency, frame.columns)]
    response_names = (
        []
        if response_columns is None
        else match_names(response_columns, frame.columns, "column", reserved=reserved)
    )
    reserved += frequency_columns + response_names
    other_columns = frame.drop(columns=reserved)
    person_rows, item_rows = find_first_rows(person_codes), find_first_rows(item_codes)
    person_names = _find_constant_columns(
        other_columns.drop(columns="max_score", errors="ignore"), person_rows[person_codes]
    )
    item_names = _find_constant_columns(other_columns.drop(columns=person_names), item_rows[item_codes])
    filled, inconsistent = _fill_person_columns(
        other_columns.drop(columns=person_names + item_names), person_codes
    )
    frame = frame.copy(deep=False)
    for name, column in filled.items():
        frame[name] = column
    person_names = constant_names = [name for name in other_columns if name in person_names or name in filled]
    if keep is None:
        for name, indices in inconsistent.items():
            warn(
                f"Column {format_labels([name])} is not a person column, because it varies within the "
                f"persons {format_labels(person_ids[indices])}, so it is dropped. Give each person one "
                "value, name it in `response_columns=`, or choose the person columns with `keep=`."
            )
    if keep is None and response_columns is None:
        # Response columns are saved with a fit, so person columns with inconsistent values are excluded.
        remaining = other_columns.drop(columns=[*person_names, *item_names, *inconsistent])
        response_names = find_categorical_columns(remaining, len(item_ids))
    if keep is not None:
        person_names = match_names(keep, frame.columns, "column", reserved=reserved)
    person_names = list(dict.fromkeys(person_names + get_survey_columns(survey, frame.columns)))
    for name in (name for name in person_names + frequency_columns if name not in constant_names):
        if (is_varying := _find_varying_rows(frame[name], person_rows[person_codes])).any():
            raise DataError(
                f"Column {format_labels([name])} is in `keep=`, `survey=` or `frequency=`, so it cannot vary "
                "within a person, but does for "
                f"{format_labels(person_ids[np.unique(person_codes[is_varying])])}. Give each person one "
                "value, or name a column such as position in `response_columns=`."
            )

    rows_by_item = np.split(np.argsort(item_codes, kind="stable"), np.bincount(item_codes).cumsum())
    values = get_array(frame[score])
    expansion = None
    if frequency_columns:
        frequencies = frame[frequency_columns[0]].iloc[person_rows].set_axis(person_ids)
        expansion = FrequencyExpansion.from_column(frequencies, np.bincount(person_codes))
    item_table = frame[_add_id_components(item_columns, item_names)].iloc[item_rows[selected_items]]
    for name in item_columns if len(item_columns) > 1 else ():
        # Numeric ids must be categorical, or a formula would fit a linear trend over them.
        if pd.api.types.is_numeric_dtype(item_table[name]):
            item_table[name] = convert_to_categorical(item_table[name])
    parts = scoring.build_parts(
        ((person_codes[rows_by_item[i]], values.take(rows_by_item[i])) for i in selected_items),
        frame[_add_id_components(ids, person_names)].iloc[person_rows].set_axis(person_ids),
        item_table.set_axis(item_ids[selected_items]),
        item_ids,
        expansion,
    )
    if not response_names:
        return parts
    cell_persons = parts.cells.person if expansion is None else expansion.source_rows[parts.cells.person]
    keys = person_codes * len(item_ids) + item_codes
    order = np.argsort(keys)
    cell_rows = order[
        np.searchsorted(keys, cell_persons * len(item_ids) + selected_items[parts.cells.item], sorter=order)
    ]
    columns = {name: convert_to_categorical(frame[name].iloc[cell_rows]).array for name in response_names}
    return parts._replace(response_columns=pd.DataFrame(columns))


def _fill_person_columns(
    table: pd.DataFrame, person_codes: np.ndarray
) -> tuple[dict[Any, pd.Series], dict[Any, np.ndarray]]:
    """Return the person columns with blanks filled, and the varying persons of nearly constant ones."""
    filled, inconsistent = {}, {}
    repeated_count = (np.bincount(person_codes) > 1).sum()
    for name, column in table.items():
        by_person = column.groupby(person_codes)
        is_varying = by_person.nunique().to_numpy() > 1
        # With a single value, the column is a flag on some responses.
        if by_person.first()[~is_varying].nunique() < 2:
            continue
        if not is_varying.any():
            filled[name] = by_person.transform("first")
        elif 10 * is_varying.sum() <= repeated_count:
            inconsistent[name] = np.flatnonzero(is_varying)
    return filled, inconsistent


def _add_id_components(ids: list[Any], columns: list[Any]) -> list[Any]:
    """Prepend the components of a composite id to `columns`, since they are grouping variables."""
    return list(dict.fromkeys(ids + columns)) if len(ids) > 1 else columns


def _find_constant_columns(table: pd.DataFrame, first_row: np.ndarray) -> list[Any]:
    """Return the columns in which each row agrees with the first row of its group."""
    return [name for name, column in table.items() if not _find_varying_rows(column, first_row).any()]


def _find_varying_rows(column: pd.Series, first_row: np.ndarray) -> np.ndarray:
    codes = pd.factorize(column)[0]
    return codes != codes[first_row]
