"""The groups and predictors of the persons."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.aliases import ColumnSelector, Label
from bayesirt.data import Responses
from bayesirt.design_matrix import PredictorCoding, check_columns, encode_groups
from bayesirt.errors import ModelError, suggest_name
from bayesirt.labels import convert_to_list, factorize_groups, find_first_rows
from bayesirt.parameters.integrated_effects import IntegratedEffects

#: The label of the only group, in a model without groups.
ALL_PERSONS = "all"


@dataclass(frozen=True, eq=False)
class CovariatePatterns:
    """Persons with the same covariates share a distribution. `codes` has each person's pattern."""

    codes: np.ndarray
    #: The group index of each pattern.
    group: np.ndarray
    #: By parameter of the distribution, a design matrix with a row for each pattern.
    designs: Mapping[str, sparse.csr_array] = field(default_factory=dict)
    #: By pattern, the random effects of levels that the fit does not have.
    integrated_effects: IntegratedEffects | None = None

    @classmethod
    def create_single_pattern(cls, person_count: int) -> Self:
        """Return one pattern for all persons."""
        return cls(np.zeros(person_count, int), np.zeros(1, int))

    @property
    def person_groups(self) -> np.ndarray:
        return self.group[self.codes]

    def select_persons(self, persons: np.ndarray) -> Self:
        return replace(self, codes=self.codes[persons])


@dataclass(frozen=True)
class PersonDesign:
    """The groups that `columns` define, and the coding of the predictors. A saved fit stores this."""

    columns: Sequence[Any] = ()
    groups: Sequence[Any] = (ALL_PERSONS,)
    predictors: PredictorCoding = field(default_factory=PredictorCoding)

    @classmethod
    def from_responses(
        cls, data: Responses, groups: ColumnSelector | None, predictors: ColumnSelector | None
    ) -> Self:
        columns = [] if groups is None else data.columns(groups)
        codes, labels = data.grouping(columns) if columns else (None, pd.Index([ALL_PERSONS]))
        table = data.persons[data.columns(convert_to_list(() if predictors is None else predictors))]
        return cls(columns, labels.tolist(), PredictorCoding.from_table(table, group_codes=codes))

    @cached_property
    def labels(self) -> pd.Index:
        return pd.Index(self.groups, name="group")

    def get_reference_index(self, reference: Label | None) -> int:
        """Return the index of the group `reference`, which is the first by default."""
        if reference is not None and reference not in self.labels.tolist():
            raise ModelError(
                f"The reference {reference!r} is not a group. {suggest_name(reference, self.labels)}"
            )
        return 0 if reference is None else self.labels.get_loc(reference)

    def encode_groups(self, data: Responses) -> np.ndarray:
        return self.encode_table(data.persons)

    def encode_table(self, table: pd.DataFrame) -> np.ndarray:
        return encode_groups(table, self.columns, self.labels, "persons")

    def find_patterns(
        self,
        data: Responses,
        covariate_columns: Sequence[Any],
        build_designs: Callable[[pd.DataFrame], Mapping[str, sparse.csr_array]],
    ) -> CovariatePatterns:
        """`build_designs` receives one person per pattern. Without covariates, each group is a pattern."""
        group = self.encode_groups(data)
        if not covariate_columns:
            return CovariatePatterns(
                group, np.arange(len(self.groups)), build_designs(self.labels.to_frame())
            )
        check_columns(data.persons, covariate_columns, "persons")
        table = data.persons[list(dict.fromkeys([*self.columns, *covariate_columns]))]
        codes = factorize_groups(table, sort=False)[0]
        first_rows = find_first_rows(codes)
        return CovariatePatterns(codes, group[first_rows], build_designs(table.iloc[first_rows]))
