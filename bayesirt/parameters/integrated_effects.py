"""Random effects on ability or its SD that are integrated out, because the fit has no value for the level."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.labels import factorize_groups
from bayesirt.parameters.effects import Effects
from bayesirt.parameters.graph import Values
from bayesirt.parameters.terms import RandomEffect

#: The parameters of a distribution of ability that take effects.
PERSON_TARGETS = ("mean", "sd")


@dataclass(frozen=True, eq=False)
class IntegratedEffects:
    """By term and row of a table, the multiplier of the unknown effect, or 0 if the fit has its level."""

    effects: Effects
    multipliers: dict[RandomEffect, np.ndarray]

    @classmethod
    def from_table(cls, effects: Effects, table: pd.DataFrame) -> Self:
        multipliers = {}
        for term in effects.random_terms:
            if term.target in PERSON_TARGETS and (is_unknown := _find_unknown_levels(term, table)).any():
                column = term.coding.build_matrix(table, "persons") if term.coding else is_unknown[:, None]
                multipliers[term] = is_unknown * sparse.csr_array(column, dtype=float).toarray()[:, 0]
        return cls(effects, multipliers)

    def compute_sd(self, values: Values, sd: np.ndarray) -> np.ndarray:
        """Return the marginal SD of ability under one draw, given the `sd` without these effects."""
        if not self.multipliers:
            return sd
        return np.sqrt(self.compute_covariance(values, sd[:, None, None] ** 2)[:, 0, 0])

    def compute_covariance(self, values: Values, covariance: np.ndarray) -> np.ndarray:
        """As `compute_sd` for several abilities, with rows × factors × factors."""
        mean_part, log_sd_part = (
            self._sum_effects(values, target, covariance.shape) for target in PERSON_TARGETS
        )
        log_sd_variance = np.diagonal(log_sd_part, axis1=1, axis2=2)
        log_scale = log_sd_part + (log_sd_variance[:, None] + log_sd_variance[..., None]) / 2
        return covariance * np.exp(log_scale) + mean_part

    def _sum_effects(self, values: Values, target: str, shape: tuple[int, ...]) -> np.ndarray:
        """Return the covariance matrix by row of the unknown effects on `target`."""
        sds = {t: x * values[t.sd.name] for t, x in self.multipliers.items() if t.target == target}
        correlations = {(term, term): 1.0 for term in sds}
        for block in self.effects.correlations:
            for (first, second), correlation in zip(block.pairs, values[block.name], strict=True):
                correlations[first, second] = correlations[second, first] = correlation
        covariance = np.zeros(shape)
        for (first, second), correlation in correlations.items():
            if first in sds and second in sds:
                index = slice(None), first.factor_index or 0, second.factor_index or 0
                covariance[index] += correlation * sds[first] * sds[second]
        return covariance


def _find_unknown_levels(term: RandomEffect, table: pd.DataFrame) -> np.ndarray:
    if not (len(term.levels) and len(table)):
        return np.ones(len(table), bool)
    codes, labels = factorize_groups(table[list(term.columns)], sort=True)
    return (term.levels.get_indexer(labels) < 0)[codes]


def build_known_design(
    effects: Effects, target: str, table: pd.DataFrame, factor_index: int | None = None
) -> sparse.csr_array:
    """As `Effects.build_design` for persons. Under formulas, an unknown level has no entry."""
    if not effects.is_general and factor_index is None:
        return effects.build_design(target, table, "persons")
    blocks = [sparse.csr_array((len(table), 0))]
    for term, index in effects.slices.items():
        if (term.target, term.factor_index) != (target, factor_index):
            blocks.append(sparse.csr_array((len(table), index.stop - index.start)))
        elif isinstance(term, RandomEffect):
            rows = np.flatnonzero(~_find_unknown_levels(term, table))
            selection = sparse.eye_array(len(table), format="csc")[:, rows]
            blocks.append(selection @ term.build_design(table.iloc[rows], "persons"))
        else:
            blocks.append(term.build_design(table, "persons"))
    return sparse.hstack(blocks, format="csr")
