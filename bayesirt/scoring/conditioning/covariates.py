"""Person columns of any type, with missing values, as terms of a regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_numeric_dtype
from scipy import stats

from bayesirt.errors import DataError, format_labels
from bayesirt.scoring.conditioning.regression import Block, Term

#: A numeric column with at most this many values is categorical.
MAX_DISCRETE_VALUES = 12
#: A categorical column with more levels is a cluster variable, such as a school.
MAX_LEVELS = 60
_BAND_COUNT = 12
_MAX_COMPONENTS, _MAX_COMPONENT_ROWS, _POWER_ITERATIONS = 24, 8192, 2


class Column(NamedTuple):
    """A person column as level `codes` from 0, including a missing level, and as `numbers` if numeric."""

    codes: np.ndarray
    numbers: np.ndarray | None
    #: Whether its type is text, a category or a boolean, even if the values can be read as numbers.
    is_label: bool

    @classmethod
    def from_series(cls, series: pd.Series) -> Column:
        try:
            codes, levels = pd.factorize(series.array, use_na_sentinel=False)
        except TypeError:
            raise DataError(
                f"Column {format_labels([series.name])} holds lists or records. Convert it to text, or leave "
                "it out of `condition_on`."
            ) from None
        is_label = series.dtype.kind not in "iufmM"
        numbers = None if is_label and len(levels) <= MAX_DISCRETE_VALUES else _convert_to_numbers(levels)
        return cls(codes.astype(np.int32), None if numbers is None else numbers[codes], is_label)

    def select_rows(self, rows: np.ndarray) -> Column:
        return Column(self.codes[rows], None if self.numbers is None else self.numbers[rows], self.is_label)


@dataclass(frozen=True, eq=False)
class Covariate:
    """A column's `main` term, and the `extra` terms for nonlinear effects and missing values."""

    main: Term
    extra: Sequence[Term] = ()

    @property
    def parameter_count(self) -> int:
        return 1 if self.main.codes is None else int(self.main.codes.max())

    @property
    def is_cluster(self) -> bool:
        return self.parameter_count >= MAX_LEVELS


def is_continuous(column: pd.Series) -> bool:
    return is_numeric_dtype(column) and column.nunique() > MAX_DISCRETE_VALUES


def cross_classify_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return pd.factorize(first * (np.int64(second.max()) + 1) + second)[0]


def is_same_partition(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(first.max() == second.max() and cross_classify_codes(first, second).max() == first.max())


def encode_column(column: Column, tested_count: int, rng: np.random.Generator) -> Covariate | None:
    """Return the terms of `column`, or None if it is constant. `tested_count` rows have responses."""
    codes, numbers = _renumber_codes(column.codes), column.numbers
    if not codes.any():
        return None
    if numbers is not None:
        value_count = len(pd.unique(numbers[np.isfinite(numbers)]))
        if value_count > MAX_DISCRETE_VALUES and not (column.is_label and _has_repeats(codes)):
            return _encode_numbers(numbers, codes)
        numbers = numbers if value_count > 2 else None
    extra = [] if numbers is None else [Term(Block.MAIN, None, _compute_z_scores(numbers))]
    if codes.max() >= MAX_LEVELS:
        # The effect of a level with one person is confounded with that person's residual.
        codes = pd.factorize(np.where(np.bincount(codes)[codes] > 1, codes, -1))[0]
    elif tested_count:
        # A level without responses is not identified, so its persons get random observed levels.
        is_unobserved = np.bincount(codes[:tested_count], minlength=codes.max() + 1)[codes] == 0
        codes[is_unobserved] = rng.choice(codes[:tested_count], is_unobserved.sum())
    return Covariate(Term(Block.MAIN, codes), extra) if codes.any() else None


def compute_components(terms: Sequence[Term], person_count: int, rng: np.random.Generator) -> list[Term]:
    """Return the principal components of the terms' columns whose variance is well above that of noise."""
    stride = -(-person_count // _MAX_COMPONENT_ROWS)
    matrix = _expand_terms(terms, slice(None, None, stride))
    matrix -= (mean := matrix.mean(axis=0))
    loadings = rng.standard_normal((matrix.shape[1], _MAX_COMPONENTS), np.float32)
    for _ in range(_POWER_ITERATIONS):
        loadings = np.linalg.qr(matrix.T @ (matrix @ loadings))[0]
    scores = matrix @ loadings
    variance, rotation = np.linalg.eigh(scores.T @ scores / len(scores))
    if stride > 1:
        starts = range(0, person_count, _MAX_COMPONENT_ROWS)
        scores = np.vstack(
            [(_expand_terms(terms, slice(start, start + starts.step)) - mean) @ loadings for start in starts]
        )
    # The Marchenko-Pastur bound on the variance of a component of independent columns, with a margin.
    is_signal = variance > 1.4 * (1 + np.sqrt(matrix.shape[1] / len(matrix))) ** 2
    scores = scores @ rotation[:, is_signal] / np.sqrt(variance[is_signal])
    return [Term(Block.COMPONENT, None, column) for column in scores.T]


def _expand_terms(terms: Sequence[Term], rows: slice) -> np.ndarray:
    """Return `terms` as persons × columns. Indicators are divided by √share, with the share at least 0.1."""
    parts = []
    for _, codes, multiplier in terms:
        if codes is not None:
            share = np.bincount(codes) / len(codes)
            scale = (np.maximum(share, 0.1) ** -0.5).astype(np.float32)
            parts.append((codes[rows] == np.arange(len(share))[:, None]) * scale[:, None])
        elif multiplier is not None:
            parts.append(multiplier[rows])
    return np.vstack(parts, dtype=np.float32).T


def _encode_numbers(numbers: np.ndarray, codes: np.ndarray) -> Covariate:
    is_finite, linear = np.isfinite(numbers), _compute_z_scores(numbers)
    rank = np.full(len(numbers), np.nan)
    rank[is_finite] = (stats.rankdata(numbers[is_finite]) - 0.5) / is_finite.sum()
    curves = np.column_stack(
        [linear, _compute_z_scores(np.where(is_finite, linear.clip(-4, 4) ** 2, np.nan))]
    )
    curves = np.linalg.qr(np.column_stack([curves, _compute_z_scores(rank)]))[0][:, 1:] * np.sqrt(
        len(numbers)
    )
    extra = [Term(Block.NONLINEAR, None, curve) for curve in curves.T]
    extra.append(Term(Block.NONLINEAR, np.where(is_finite, rank * _BAND_COUNT, _BAND_COUNT).astype(int)))
    if _has_repeats(codes):
        # Repeated numbers may be categorical labels, such as school ids, so each also gets a level.
        extra.append(Term(Block.NONLINEAR, codes))
    if not is_finite.all():
        extra.append(Term(Block.MAIN, is_finite.astype(int)))
    return Covariate(Term(Block.MAIN, None, linear), extra)


def _convert_to_numbers(levels: object) -> np.ndarray | None:
    """Convert numbers and dates to floats, and other values to NaN. Return None if half or more are NaN."""
    values = pd.Series(np.asarray(levels) if isinstance(levels, pd.Categorical) else levels)
    if values.dtype.kind == "O" and infer_dtype(values) in ("date", "datetime"):
        values = pd.to_datetime(values, utc=True, errors="coerce")
    if values.dtype.kind in "mM":
        values = (values - values.min()).dt.total_seconds()
    numbers = pd.to_numeric(values, errors="coerce").to_numpy(float, na_value=np.nan)
    is_finite = np.isfinite(numbers)
    return np.where(is_finite, numbers, np.nan) if 2 * is_finite.sum() > len(numbers) else None


def _renumber_codes(codes: np.ndarray) -> np.ndarray:
    """Return consecutive codes, without the unused levels."""
    return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]


def _has_repeats(codes: np.ndarray) -> bool:
    return bool(4 * codes.max() < len(codes))


def _compute_z_scores(numbers: np.ndarray) -> np.ndarray:
    """Return z-scores, with 0 for missing values."""
    is_finite = np.isfinite(numbers)
    observed = numbers[is_finite]
    return np.where(is_finite, numbers - observed.mean(), 0) / (observed.std() or 1)
