"""Joining the columns of a person file to responses."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayesirt.data.io.table import Table
from bayesirt.data.responses import Responses
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import check_no_missing_values, check_unique_labels, join_labels, match_names


def resolve_id_columns(table: Table, ids: Sequence[str]) -> list[str]:
    """Return the column names of `table` that match `ids`, ignoring case."""
    name_by_casefold = {name.casefold(): name for name in table.codebook}
    resolved_names = [
        name if name in table.codebook else name_by_casefold.get(name.casefold(), name) for name in ids
    ]
    return match_names(resolved_names, table.codebook, f"id column of {table.name}")


def read_person_columns(tables: Sequence[Table], ids: Sequence[str], names: Sequence[str]) -> pd.DataFrame:
    """Return the named columns of one or more person files, indexed by the id as text."""
    frames = []
    for table in tables:
        table_ids = resolve_id_columns(table, ids)
        frame = table.read_columns(table_ids, [name for name in names if name in table.codebook])
        check_no_missing_values(frame[table_ids], f"rows of {table.name} indexed")
        frames.append(frame.set_axis(join_labels(frame[table_ids]).astype("str")))
    columns = pd.concat(frames)[list(names)]
    check_unique_labels(
        columns.index,
        f"In {format_labels(table.name for table in tables)}, person ids",
        "Give each person one row. If ids repeat across schools or waves, add those columns to `person=`.",
    )
    return columns


def find_person_rows(data: Responses, columns: pd.DataFrame) -> np.ndarray:
    """Return each person's row index in `columns`, or -1. Ids compare as strings, as dtypes can differ."""
    return columns.index.get_indexer(data.person_ids.astype("str"))


def join_person_columns(data: Responses, columns: pd.DataFrame) -> Responses:
    """Add `columns`, from `read_person_columns`, to the persons of `data`."""
    rows = find_person_rows(data, columns)
    if (rows < 0).any():
        raise DataError(
            f"The person file has no row for {format_labels(data.person_ids[rows < 0])}. Its ids look like "
            f"{format_labels(columns.index[:3])}. Each person needs a row with an identical id, including "
            "leading zeros."
        )
    return data.with_persons(columns.iloc[rows].set_axis(data.person_ids))
