"""The options that persons chose on keyed items."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.data.cells import make_read_only

NO_OPTION = -1


class Option(NamedTuple):
    """`is_key` marks the options with the highest score, and `is_nonresponse` the codes in `wrong=`."""

    label: str
    score: int
    is_key: bool
    is_nonresponse: bool


class ColumnOptions(NamedTuple):
    """The `options` of one column, and for each of its values the index of the chosen one, or `NO_OPTION`."""

    options: list[Option]
    indices: np.ndarray


@dataclass(frozen=True, eq=False)
class ChosenOptions:
    """For each cell, the index in `table` of the chosen option, or `NO_OPTION`.

    `table` has the fields of `Option`, and a ``column`` number that the options of one input column share.
    It has no item labels, so it remains valid when items are selected or renamed.
    """

    table: pd.DataFrame
    indices: np.ndarray

    def __post_init__(self) -> None:
        dtype = np.int16 if len(self.table) <= np.iinfo(np.int16).max else np.int32
        object.__setattr__(self, "indices", make_read_only(self.indices, dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.table, self.indices)

    @classmethod
    def from_items(
        cls, persons: Sequence[np.ndarray], columns: Sequence[ColumnOptions | None], person_count: int
    ) -> Self | None:
        """Combine the items' options, given each item's respondents. Return None if no item is keyed."""
        rows: list[tuple[Any, ...]] = []
        indices = []
        if all(column is None for column in columns):
            return None
        for number, (respondents, column) in enumerate(zip(persons, columns, strict=True)):
            options, chosen = column or ([], np.full(len(respondents), NO_OPTION, np.int32))
            indices.append(_shift_indices(chosen, len(rows)))
            rows += [(number, *option) for option in options]
        entries = np.concatenate(indices), np.concatenate(persons), np.cumsum([0, *map(len, persons)])
        by_person = sparse.csc_array(entries, shape=(person_count, len(persons))).tocsr()
        return cls(pd.DataFrame(rows, columns=["column", *Option._fields]), by_person.data)

    @classmethod
    def concat_parts(cls, parts: Sequence[ChosenOptions | None], cell_counts: Sequence[int]) -> Self | None:
        """Stack the cells of `parts`. A part that is None has no keyed items."""
        tables, indices, row_count = [], [], 0
        if all(part is None for part in parts):
            return None
        for part, cell_count in zip(parts, cell_counts, strict=True):
            if part is None:
                indices.append(np.full(cell_count, NO_OPTION, np.int32))
                continue
            tables.append(part.table.assign(column=pd.factorize(part.table["column"])[0] + row_count))
            indices.append(_shift_indices(part.indices, row_count))
            row_count += len(part.table)
        return cls(pd.concat(tables, ignore_index=True), np.concatenate(indices))

    def take_cells(self, cell_indices: np.ndarray) -> Self:
        return type(self)(self.table, self.indices[cell_indices])

    def remove_unused_options(self) -> Self:
        """Return a copy whose `table` has only the chosen options and the keys."""
        is_kept = self.table["is_key"].to_numpy(bool, copy=True)
        is_kept[self.indices[self.indices != NO_OPTION]] = True
        new_indices = np.append(is_kept.cumsum() - 1, NO_OPTION)
        return type(self)(self.table[is_kept].reset_index(drop=True), new_indices[self.indices])


def _shift_indices(indices: np.ndarray, offset: int) -> np.ndarray:
    return np.where(indices == NO_OPTION, np.int32(NO_OPTION), indices + np.int32(offset))
