"""The columns of the design matrix for one term of a formula."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.design_matrix import check_columns, find_known_indices, validate_numbers
from bayesirt.errors import DataError, format_labels
from bayesirt.labels import factorize_groups, normalize_labels

MAX_TERM_SIZE = 5_000
INTERCEPT = "Intercept"


@dataclass(frozen=True)
class TermCoding:
    """The product of some centred numeric columns, within each cell of some categorical columns.

    A cell is a combination of `levels`, numbered in row-major order. Only `cells` have a coefficient.
    """

    columns: Sequence[Any]
    #: The levels of each column, or None for a numeric column.
    levels: Sequence[Sequence[Any] | None]
    #: Each column's centre: the mean of a numeric column with values other than 0 and 1, and otherwise 0.
    centre: Sequence[float]
    cells: Sequence[int]
    #: The divisor of the product, so that one default prior suits all units.
    unit: float = 1.0

    @classmethod
    def from_table(
        cls, table: pd.DataFrame, categorical: Collection[Any], contrasted: Collection[Any], row_name: str
    ) -> Self:
        """Code the product of the columns of `table`. A `contrasted` column omits its first level.

        If it is the only such column, it omits the first level that occurs in each cell of the others.
        """
        check_columns(table, list(table.columns), row_name)
        levels: list[list[Any] | None] = []
        centre, unit = [], 1.0
        for name, column in table.items():
            if column.nunique() < 2:
                raise DataError(
                    f"The formula's column {format_labels([name])} is the same for all {row_name}. Leave it "
                    "out."
                )
            values = None if name in categorical else validate_numbers(column, row_name)
            levels.append(
                factorize_groups(column.to_frame(), sort=True)[1].tolist() if values is None else None
            )
            is_centred = values is not None and not np.isin(values, (0, 1)).all()
            centre.append(float(np.mean(column)) if is_centred else 0.0)
            unit *= float(np.std(column)) if is_centred else 1.0
        coding = cls(table.columns.tolist(), levels, centre, [], unit)
        cells, products = coding._encode_rows(table, row_name)
        cells = np.unique(cells[products != 0])
        codes = np.reshape(coding._split_cells(cells), (len(levels), len(cells)))
        is_contrasted = np.array([name in contrasted and name in categorical for name in table], bool)
        if is_contrasted.sum() == 1:
            cells[np.unique(codes * ~is_contrasted[:, None], axis=1, return_index=True)[1]] = -1
        else:
            cells[(codes[is_contrasted] == 0).any(axis=0)] = -1
        if np.count_nonzero(cells >= 0) > MAX_TERM_SIZE:
            raise DataError(
                f"The term {coding.name!r} has {np.count_nonzero(cells >= 0):,} coefficients (maximum "
                f"{MAX_TERM_SIZE:,}). Make it a random effect, (1 | {coding.name}), or merge its levels."
            )
        return replace(coding, cells=cells[cells >= 0].tolist())

    @property
    def name(self) -> str:
        return ":".join(map(str, self.columns)) or INTERCEPT

    @property
    def labels(self) -> pd.Index:
        """The label of each cell, such as "mode[want]:male"."""
        parts = [
            [str(name) if levels is None else f"{name}[{levels[code]}]" for code in codes]
            for name, levels, codes in zip(
                self.columns, self.levels, self._split_cells(self.cells), strict=True
            )
        ]
        names = [":".join(row) for row in zip(*parts, strict=True)] if parts else [INTERCEPT]
        return pd.Index(names, dtype="str", name="predictor")

    @property
    def scale(self) -> list[float]:
        return [self.unit] * len(self.cells)

    def split_columns(self) -> list[Self]:
        """Return a coding for each column of the design matrix."""
        return [replace(self, cells=[cell]) for cell in self.cells]

    def build_matrix(self, table: pd.DataFrame, row_name: str) -> sparse.csr_array:
        cells, products = self._encode_rows(table, row_name)
        indices = pd.Index(self.cells, dtype=np.int64).get_indexer(cells)
        rows = np.flatnonzero((indices >= 0) & (products != 0))
        entries = products[rows] / self.unit, (rows, indices[rows])
        return sparse.csr_array(entries, shape=(len(table), len(self.cells)))

    def _encode_rows(self, table: pd.DataFrame, row_name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's cell, and the product of its centred numbers."""
        check_columns(table, self.columns, row_name)
        cells, products = np.zeros(len(table), np.int64), np.ones(len(table))
        for name, levels, centre in zip(self.columns, self.levels, self.centre, strict=True):
            if levels is None:
                products *= validate_numbers(table[name], row_name) - centre
            else:
                description = f"values of {format_labels([name])}"
                codes = find_known_indices(normalize_labels(table[name]), pd.Index(levels), description)
                cells = cells * len(levels) + codes
        return cells, products

    def _split_cells(self, cells: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        """Return by column the level of each cell."""
        sizes = [1 if levels is None else len(levels) for levels in self.levels]
        return [np.array(cells, np.int64) // math.prod(sizes[k + 1 :]) % size for k, size in enumerate(sizes)]
