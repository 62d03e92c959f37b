"""The terms of a linear predictor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.design_matrix import PredictorCoding, encode_groups
from bayesirt.labels import normalize_labels
from bayesirt.parameters.independent import Independent
from bayesirt.parameters.prior import Prior
from bayesirt.parameters.specs import ParameterSpec

STANDARD_SCORE = ParameterSpec(Prior("Normal", mu=0, sigma=1), 0.0)


class Coding(Protocol):
    """A subset of the columns of a design matrix, each divided by its `scale`."""

    @property
    def columns(self) -> Sequence[Any]: ...

    @property
    def labels(self) -> pd.Index: ...

    @property
    def scale(self) -> Sequence[float]: ...

    def build_matrix(self, table: pd.DataFrame, row_name: str) -> np.ndarray | sparse.csr_array: ...


@dataclass(frozen=True, eq=False)
class FixedEffect:
    """Coefficients of standardised predictors on the parameter `target`. Without `coding`, a constant."""

    target: str
    coding: Coding | None
    coefficients: Independent
    #: For a formula term, its key in `priors` and the parameter on the formula's left side.
    prior_name: str = ""
    parameter_name: str = ""
    #: With several abilities, the index of the factor whose mean or SD is the `target`.
    factor_index: int | None = None

    @classmethod
    def from_coding(
        cls,
        target: str,
        coding: PredictorCoding,
        spec: ParameterSpec,
        priors: Mapping[str, Prior],
        fixed_values: np.ndarray,
    ) -> Self:
        """`fixed_values` are in the predictors' own units, as the reported coefficients are."""
        standardised = fixed_values * coding.scale
        return cls(
            target, coding, Independent.from_spec("coefficient", spec, priors, standardised, coding.labels)
        )

    @property
    def columns(self) -> Sequence[Any]:
        return self.coding.columns if self.coding else ()

    @property
    def scale(self) -> np.ndarray:
        """The ratio of each standardised coefficient to the reported one."""
        return np.array(self.coding.scale if self.coding else [1], float)

    def build_design(self, table: pd.DataFrame, row_name: str) -> sparse.csr_array:
        matrix = self.coding.build_matrix(table, row_name) if self.coding else np.ones((len(table), 1))
        return sparse.csr_array(matrix)

    def format_term(self) -> str:
        name = self.coefficients.name
        return f"{name}·({', '.join(self.coding.labels)})" if self.coding else name


@dataclass(frozen=True, eq=False)
class RandomEffect:
    """Normal(0, `sd`) effects on the parameter `target`, one for each of `levels`.

    `columns` define the levels; without columns they are the index of the table. A term without levels is
    integrated out, and only adds its variance.
    """

    target: str
    columns: Sequence[Any]
    #: Named for the factor, such as "school".
    levels: pd.Index
    sd: Independent
    #: By level, the value of centre + effect, or NaN. A fixed value still counts as a draw from the normal.
    fixed_values: np.ndarray
    #: By level, the columns from which the target's fixed effects give its centre, which is otherwise 0.
    level_table: pd.DataFrame | None = None
    #: For a random slope, the column that the effects multiply.
    coding: Coding | None = None
    #: The prefix of the variables' names. The default is the name of `levels`.
    stem: str = ""
    #: The parameter on the left side of the term's formula, if it has one.
    parameter_name: str = ""
    reflection_point: float | None = None
    #: As in `FixedEffect`.
    factor_index: int | None = None

    @property
    def name(self) -> str:
        """The name of the reported variable."""
        return f"{self.stem or self.levels.name}_effect"

    @property
    def description(self) -> str:
        """The parameter, and for a random slope its predictor."""
        return ": ".join([self.parameter_name or self.target, *(self.coding.labels if self.coding else ())])

    @property
    def has_variance(self) -> bool:
        return bool(self.sd.fixed_values[0] != 0)

    @cached_property
    def scores(self) -> Independent:
        """The standardised effects, which are the free variables."""
        fixed_scores = np.where(np.isnan(self.fixed_values) & self.has_variance, np.nan, 0)
        return Independent.from_spec(
            f"{self.stem or self.levels.name}_score", STANDARD_SCORE, {}, fixed_scores, self.levels
        )

    def encode_levels(self, table: pd.DataFrame, row_name: str) -> np.ndarray:
        """Return the index in `levels` of each row of `table`."""
        if not self.columns:
            return self.levels.get_indexer(normalize_labels(table.index))
        return encode_groups(table, self.columns, self.levels, row_name)

    def build_design(self, table: pd.DataFrame, row_name: str) -> sparse.csr_array:
        shape = len(table), len(self.levels)
        if not len(self.levels):
            return sparse.csr_array(shape)
        indices = self.encode_levels(table, row_name), np.arange(len(table) + 1)
        weights = np.ones(len(table))
        if self.coding is not None:
            weights = sparse.csr_array(self.coding.build_matrix(table, row_name)).toarray()[:, 0]
        return sparse.csr_array((weights, *indices), shape=shape)

    def format_term(self) -> str:
        return self.name
