"""Repeated measurements with a row for each person-occasion (stacked), or for each person (pivoted)."""

from copy import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like
from scipy import sparse

from bayesirt.aliases import ColumnSelector, Label
from bayesirt.data.cells import Cells
from bayesirt.data.responses import Responses
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import factorize_groups, find_first_rows, join_labels
from bayesirt.survey import Survey

#: The item columns of pivoted responses. Both are categorical, and the occasions are in chronological order.
SOURCE_ITEM, SOURCE_OCCASION = "source_item", "source_occasion"


def is_pivoted(data: Responses) -> bool:
    return SOURCE_ITEM in data.items and SOURCE_OCCASION in data.items


def pivot_occasions(
    data: Responses, person: ColumnSelector | None, occasion: Label, grouping: tuple[np.ndarray, pd.Index]
) -> Responses:
    """Return a row for each person, and an item such as "pre/q1" for each occasion and administered item.

    `grouping` has each row's occasion code, and the labels. Columns that vary within a person are dropped.
    """
    occasion_codes, occasions = grouping
    person_codes, person_ids = _factorize_persons(data, person, occasions[occasion_codes])
    if (is_repeated := pd.Index(person_codes * len(occasions) + occasion_codes).duplicated()).any():
        cases = zip(
            person_ids[person_codes[is_repeated]], occasions[occasion_codes[is_repeated]], strict=True
        )
        labels = format_labels(dict.fromkeys(f"{name} on {label}" for name, label in cases))
        raise DataError(
            f"These persons have several rows on one occasion: {labels}. Keep one row for each, or give "
            "`person` the columns that identify a person together, such as the school and the id."
        )
    cells, rows = data.cells, data.cells.person
    cell_keys = cells.item * np.int64(len(occasions)) + occasion_codes[rows]
    # An item without responses is assigned to the first occasion.
    keys = np.union1d(cell_keys, np.flatnonzero(~data.category_counts.any(axis=1)) * len(occasions))
    item_indices, occasion_indices = np.divmod(keys, len(occasions))
    sources = pd.DataFrame(
        {
            SOURCE_OCCASION: pd.Categorical.from_codes(occasion_indices, occasions, ordered=True),
            SOURCE_ITEM: pd.Categorical.from_codes(item_indices, data.item_ids),
        }
    )
    items = pd.concat([data.items.iloc[item_indices].reset_index(drop=True), sources], axis=1)
    scores = sparse.csr_array(
        (cells.score, (person_codes[rows], np.searchsorted(keys, cell_keys))), (len(person_ids), len(keys))
    )
    by_person = data.persons.drop(columns=[occasion, *_list_index_column(person)], errors="ignore").groupby(
        person_codes
    )
    persons = by_person.first().loc[:, by_person.nunique().le(1).all()].set_axis(person_ids)
    return Responses(
        Cells.from_sparse(scores),
        persons,
        items.set_axis(join_labels(sources)),
        data.credit,
        survey=_convert_survey(data, persons),
    )


def stack_occasions(data: Responses, person: ColumnSelector | None, occasion: Label) -> Responses:
    """Invert `pivot_occasions`, with ids such as "pre/17" and a row only where there are responses."""
    cells, (occasion_codes, occasions) = data.cells, get_source_codes(data, SOURCE_OCCASION)
    item_codes, item_ids = get_source_codes(data, SOURCE_ITEM)
    keys, rows = np.unique(cells.person * len(occasions) + occasion_codes[cells.item], return_inverse=True)
    person_indices, occasion_indices = np.divmod(keys, len(occasions))
    persons = data.persons.iloc[person_indices]
    persons[occasion] = pd.Categorical.from_codes(occasion_indices, occasions, ordered=True)
    for name in _list_index_column(person):
        persons[name] = persons.index
    ids = pd.DataFrame({"occasion": occasions[occasion_indices], "id": persons.index})
    items = data.items.drop(columns=[SOURCE_ITEM, SOURCE_OCCASION]).iloc[find_first_rows(item_codes)]
    scores = sparse.csr_array((cells.score, (rows, item_codes[cells.item])), (len(keys), len(item_ids)))
    return Responses(
        Cells.from_sparse(scores),
        persons.set_axis(join_labels(ids)),
        items.set_axis(item_ids),
        data.credit,
        survey=data.survey,
    )


def get_source_codes(data: Responses, column: str) -> tuple[np.ndarray, pd.Index]:
    """Return by item of pivoted `data` its code in `SOURCE_ITEM` or `SOURCE_OCCASION`, and the labels."""
    return factorize_groups(data.items[[column]], sort=True)


def check_constant_columns(data: Responses, persons: pd.DataFrame, columns: list[Any], role: str) -> None:
    """Raise if `persons`, the pivoted person columns of `data`, lacks any of its `columns`."""
    if varying := [name for name in columns if name in data.persons and name not in persons]:
        raise DataError(
            f"The columns {format_labels(varying)} of {role} need one value for each person, but differ "
            "between a person's occasions or identify the rows. Repeat one value on all of a person's rows, "
            "such as that of the first occasion or a longitudinal weight."
        )


def _list_index_column(person: ColumnSelector | None) -> list[Any]:
    """A single id column becomes the index of the pivoted persons. Several remain columns."""
    return [] if person is None or is_list_like(person) else [person]


def _factorize_persons(
    data: Responses, person: ColumnSelector | None, occasions: pd.Index
) -> tuple[np.ndarray, pd.Index]:
    """Return each row's person code, and the ids in order of appearance. `occasions` is by row."""
    if person is not None:
        codes, labels = data.grouping(person)
        codes, order = pd.factorize(codes)
        return codes, labels[order]
    prefixes = join_labels(pd.DataFrame({"occasion": occasions, "id": ""}))
    pairs = list(zip(data.person_ids.astype("str"), prefixes, strict=True))
    if not all(label.startswith(prefix) for label, prefix in pairs):
        raise DataError(
            "Name the person column that identifies a person across occasions, as in person='student'. "
            "`person` may be omitted only for data from Responses.concat."
        )
    ids = pd.Series([label.removeprefix(prefix) for label, prefix in pairs], dtype="str")
    return factorize_groups(ids.str.replace(r"\\(.)", r"\1", regex=True).to_frame(), sort=False)


def _convert_survey(data: Responses, persons: pd.DataFrame) -> Survey | None:
    if (survey := data.survey) is None:
        return None
    if survey.parts:
        raise DataError(
            "Responses.concat stacked the surveys as independent samples, but these occasions have the same "
            "persons. Declare one survey of the persons with data.with_survey(Survey(...))."
        )
    check_constant_columns(data, persons, survey.find_columns(data.persons.columns), "the survey")
    # Without clusters, the roster of a subset counts rows instead of persons.
    return survey if survey.cluster is not None else replace(survey, roster=None)
