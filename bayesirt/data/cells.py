"""The observed cells of a persons × items table."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from scipy import sparse


class Cells(NamedTuple):
    """Observed scores, in compressed rows by person.

    Attributes
    ----------
    start : ndarray of int64, shape (n_persons + 1,)
        Person ``p`` has the cells ``start[p]:start[p + 1]``.
    item : ndarray of int32, shape (n_cells,)
        The item index of each cell, ascending within a person.
    score : ndarray of int8, shape (n_cells,)
        The score of each cell, from 0.
    """

    start: np.ndarray
    item: np.ndarray
    score: np.ndarray

    @property
    def person(self) -> np.ndarray:
        """The person index of each cell."""
        return np.repeat(np.arange(len(self.start) - 1), np.diff(self.start))

    @classmethod
    def from_sparse(cls, table: sparse.sparray) -> Self:
        """Return the stored entries of a sparse table. A stored zero is a score of 0."""
        rows = table.tocsr().sorted_indices() if table.format == "csr" else table.tocsr()
        return cls(rows.indptr, rows.indices, rows.data).as_read_only()

    @classmethod
    def from_items(cls, persons: Sequence[np.ndarray], scores: Sequence[np.ndarray], n_persons: int) -> Self:
        """Build the cells from each item's person indices and scores."""
        start = np.cumsum([0, *map(len, persons)])
        start = start.astype(sparse.get_index_dtype(maxval=start[-1]))
        entries = np.concatenate(scores), np.concatenate(persons, dtype=start.dtype), start
        return cls.from_sparse(sparse.csc_array(entries, shape=(n_persons, len(persons))))

    def to_sparse(self, n_items: int) -> sparse.csr_array:
        """Return the persons × items table, with scores of 0 stored."""
        return sparse.csr_array((self.score, self.item, self.start), shape=(len(self.start) - 1, n_items))

    def find_indices(self, person: np.ndarray, item: np.ndarray) -> np.ndarray:
        """Return the index of the cell of each (`person`, `item`) pair. Every pair must be observed."""
        width = np.int64(self.item.max(initial=0)) + 1
        return np.searchsorted(self.person * width + self.item, person * width + item)

    def as_read_only(self) -> Self:
        """Return the same cells, in read-only arrays of the documented dtypes."""
        return type(self)(
            make_read_only(self.start),
            make_read_only(self.item, np.int32),
            make_read_only(self.score, np.int8),
        )


class ScoreTable(Protocol):
    """The part of `Responses` that statistics on its scores read."""

    cells: Cells

    @property
    def person_ids(self) -> pd.Index: ...
    @property
    def item_ids(self) -> pd.Index: ...
    @property
    def n_persons(self) -> int: ...
    @property
    def n_items(self) -> int: ...
    @property
    def max_score(self) -> np.ndarray: ...
    @property
    def category_counts(self) -> np.ndarray: ...


def make_read_only(values: np.ndarray, dtype: type = np.int64) -> np.ndarray:
    """Return a read-only array that shares no writable memory. An earlier result is not copied."""
    values = np.asarray(values)
    if values.flags.writeable or not values.flags.owndata or values.dtype != dtype:
        values = np.array(values, dtype)
        values.flags.writeable = False
    return values
