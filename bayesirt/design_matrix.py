"""Columns of a table as a design matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy import linalg

from bayesirt.errors import DataError, format_labels
from bayesirt.labels import check_no_missing_values, factorize_groups, normalize_labels

MAX_LEVELS = 500


@dataclass(frozen=True)
class PredictorCoding:
    """The encoding of predictor columns, stored so that new rows are encoded identically.

    A numeric column has a centre: its mean, or 0 if it has only zeros and ones. Any other has levels, and an
    indicator for each but the first. The matrix is divided by `scale`, so that one prior suits all columns.
    """

    columns: Sequence[Any] = ()
    levels: Sequence[Sequence[Any] | None] = ()
    centre: Sequence[float] = ()
    scale: Sequence[float] = ()

    @classmethod
    def from_table(
        cls, table: pd.DataFrame, row_name: str = "persons", group_codes: np.ndarray | None = None
    ) -> Self:
        """Raise if a column is constant, or collinear with the others and the groups."""
        check_no_missing_values(table, row_name)
        levels: list[list[Any] | None] = []
        centre: list[float] = []
        scale: list[float] = []
        for name, column in table.items():
            if column.nunique() < 2:
                raise DataError(
                    f"Predictor {format_labels([name])} is the same for all {row_name}. Leave it out."
                )
            if is_numeric_dtype(column):
                values = validate_numbers(column, row_name)
                is_binary = np.isin(values, (0, 1)).all()
                levels.append(None)
                centre.append(0.0 if is_binary else float(values.mean()))
                scale.append(1.0 if is_binary else float(values.std()))
                continue
            labels = factorize_groups(column.to_frame(), sort=True)[1].tolist()
            if len(labels) > min(MAX_LEVELS, len(table) / 2):
                raise DataError(
                    f"Predictor {format_labels([name])} is text with {len(labels):,} different values, such "
                    f"as {format_labels(labels, 3)}. Make it numeric, or merge its categories."
                )
            levels.append(labels)
            centre += [0.0] * (len(labels) - 1)
            scale += [1.0] * (len(labels) - 1)
        coding = cls(table.columns.tolist(), levels, centre, scale)
        if coding.columns:
            coding._check_collinearity(coding.build_matrix(table, row_name), group_codes)
        return coding

    @property
    def labels(self) -> pd.Index:
        """A numeric column's name, or "column[level]"."""
        names = [
            label
            for name, levels in zip(self.columns, self.levels, strict=True)
            for label in ([str(name)] if levels is None else [f"{name}[{level}]" for level in levels[1:]])
        ]
        return pd.Index(names, dtype="str", name="predictor")

    def build_matrix(self, table: pd.DataFrame, row_name: str = "persons") -> np.ndarray:
        """Return the centred and scaled design matrix."""
        check_columns(table, self.columns, row_name)
        blocks = [np.empty((len(table), 0))]
        for name, levels in zip(self.columns, self.levels, strict=True):
            if levels is None:
                blocks.append(validate_numbers(table[name], row_name)[:, None])
            else:
                codes = find_known_indices(
                    normalize_labels(table[name]), pd.Index(levels), f"values of {format_labels([name])}"
                )
                blocks.append(codes[:, None] == np.arange(1, len(levels)))
        return (np.hstack(blocks) - np.array(self.centre)) / np.array(self.scale)

    def _check_collinearity(self, matrix: np.ndarray, group_codes: np.ndarray | None) -> None:
        codes = np.zeros(len(matrix), int) if group_codes is None else group_codes
        residual = matrix - pd.DataFrame(matrix).groupby(codes).transform("mean").to_numpy()
        eigenvalues, eigenvectors = linalg.eigh(residual.T @ residual / len(matrix))
        if (is_singular := eigenvalues < 1e-10).any():
            collinear = self.labels[linalg.norm(eigenvectors[:, is_singular], axis=1) > 1e-3]
            others = "each other or the groups" if codes.any() else "each other"
            raise DataError(
                f"The predictors {format_labels(collinear)} are collinear with {others}. Leave one out."
            )


def check_columns(table: pd.DataFrame, columns: Sequence[Any], row_name: str) -> None:
    """Raise unless `table` has all `columns`, without missing values."""
    if absent := [name for name in columns if name not in table]:
        raise DataError(
            f"The model needs the columns {format_labels(absent)}, which these {row_name} do not have."
        )
    check_no_missing_values(table[list(columns)], row_name)


def encode_groups(table: pd.DataFrame, columns: Sequence[Any], labels: pd.Index, row_name: str) -> np.ndarray:
    """Return the index in `labels` of the group that `columns` define for each row."""
    if not columns or not len(table):
        return np.zeros(len(table), int)
    if absent := [name for name in columns if name not in table]:
        raise DataError(
            f"The model groups {row_name} by {format_labels(absent)}, a column that these data do not have."
        )
    check_no_missing_values(table[list(columns)], row_name)
    codes, present_labels = factorize_groups(table[list(columns)], sort=True)
    return find_known_indices(present_labels, labels, "groups")[codes]


def find_known_indices(labels: pd.Index, known_labels: pd.Index, description: str) -> np.ndarray:
    """Return the index of each of `labels` in those of a fit, and raise for any that it lacks."""
    indices = known_labels.get_indexer(labels)
    if (indices < 0).any():
        raise DataError(
            f"The fit has not seen the {description} {format_labels(labels[indices < 0].unique())}. It has "
            f"{format_labels(known_labels)}."
        )
    return indices


def validate_numbers(column: pd.Series, row_name: str) -> np.ndarray:
    values = pd.to_numeric(column, errors="coerce").to_numpy(float)
    if not (is_finite := np.isfinite(values)).all():
        raise DataError(
            f"Predictor {format_labels([column.name])} is not a finite number for the {row_name} "
            f"{format_labels(column.index[~is_finite])}."
        )
    return values
