"""Tables in which a row represents several persons with the same responses."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from bayesirt.data.codes import Column, normalize_code
from bayesirt.errors import DataError, format_labels

MAX_PERSON_COUNT, MAX_CELL_COUNT = 5_000_000, 200_000_000


@dataclass(frozen=True)
class FrequencyExpansion:
    """Repeats each row by its frequency, so that analyses need no frequency weights."""

    frequencies: np.ndarray

    @classmethod
    def from_column(cls, column: pd.Series, cell_counts: int | np.ndarray) -> Self:
        """Validate the frequencies in `column`. `cell_counts` is the number of cells in each row."""
        codes = [normalize_code(value) for value in column.tolist()]
        if invalid := [row for row, code in enumerate(codes) if not isinstance(code, int) or code < 0]:
            raise DataError(
                f"Column {format_labels([column.name])} is the `frequency=`, so it needs whole numbers from "
                f"0, but has {format_labels(column.iloc[invalid])} in the rows "
                f"{format_labels(column.index[invalid])}. Declare sampling weights with "
                "`survey=Survey(weight=...)`."
            )
        frequencies = np.array(codes, float)
        person_count, cell_count = frequencies.sum(), (frequencies * cell_counts).sum()
        if not 1 <= person_count <= MAX_PERSON_COUNT or cell_count > MAX_CELL_COUNT:
            raise DataError(
                f"The frequencies in column {format_labels([column.name])} give {person_count:,.0f} persons "
                f"and {cell_count:,.0f} cells. The limits are 1 to {MAX_PERSON_COUNT:,} persons and "
                f"{MAX_CELL_COUNT:,} cells."
            )
        return cls(frequencies.astype(np.int64))

    @cached_property
    def source_rows(self) -> np.ndarray:
        """Each person's row index in the table."""
        return np.arange(len(self.frequencies)).repeat(self.frequencies)

    def expand_column(self, rows: np.ndarray, values: Column) -> tuple[np.ndarray, Column]:
        """Return the person indices and values of an item that has `values` in the table's `rows`."""
        counts = self.frequencies[rows]
        offsets = self.frequencies.cumsum()[rows] - counts.cumsum()
        return (offsets.repeat(counts) + np.arange(counts.sum())).astype(np.int32), values.repeat(counts)

    def expand_persons(self, persons: pd.DataFrame) -> pd.DataFrame:
        """Return one row for each person. The persons of row 17 have the ids "17/1", "17/2" and so on."""
        rows = self.source_rows
        numbers = np.arange(1, len(rows) + 1) - (self.frequencies.cumsum() - self.frequencies)[rows]
        ids = persons.index.astype("str")[rows] + "/" + pd.Index(numbers).astype("str")
        return persons.iloc[rows].set_axis(ids)
