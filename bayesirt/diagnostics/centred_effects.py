"""Fixed effects in sum-to-zero coding, which does not depend on the reference levels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from bayesirt.core.data_items import get_item_split
from bayesirt.design_matrix import PredictorCoding
from bayesirt.formulas.coding import TermCoding
from bayesirt.formulas.design import build_item_table
from bayesirt.labels import factorize_groups, normalize_labels
from bayesirt.results import Fit

_PERSON_TARGETS = ("mean", "sd")
_MIN_EIGENVALUE = 1e-7


class LevelEffects(NamedTuple):
    """`values` has a row for each of `levels`. Its columns are the point estimate and then the draws."""

    levels: pd.Index
    values: np.ndarray
    is_ratio: bool = False


@dataclass(frozen=True, eq=False)
class FactorTerm:
    """A fixed term whose columns are all categorical. `labels` are those of the variable "coefficient"."""

    parameter: str
    target: str
    coding: TermCoding
    labels: pd.Index


def get_parameter_label(parameter_name: str, target: str) -> str:
    """Return the left side of a term's formula, or its equivalent in a model without formulas."""
    return parameter_name or ("ability" if target == "mean" else target)


def iterate_factor_terms(fit: Fit) -> Iterator[FactorTerm]:
    for term in fit.model.effects.fixed_terms:
        parameter, coding = get_parameter_label(term.parameter_name, term.target), term.coding
        if isinstance(coding, TermCoding) and coding.columns and None not in coding.levels:
            yield FactorTerm(parameter, term.target, coding, term.coefficients.labels)
        elif isinstance(coding, PredictorCoding):
            for name, levels in zip(coding.columns, coding.levels, strict=True):
                if levels is not None:
                    contrasts = TermCoding([name], [levels], [0.0], range(1, len(levels)))
                    prefix = "" if term.factor_index is None else f"{term.parameter_name}: "
                    yield FactorTerm(parameter, term.target, contrasts, prefix + contrasts.labels)


def _stack_estimate_and_draws(fit: Fit, name: str) -> np.ndarray:
    """Return a variable as `LevelEffects.values`, with NaN where an optimum has no standard error."""
    values = np.column_stack([fit.point[name], fit.get_values(name).T])
    if fit.is_optimum:
        values[fit.build_table([name])[f"{name}_sd"].isna().to_numpy()] = np.nan
    return values


def centre_fixed_effects(fit: Fit, factor_term: FactorTerm) -> LevelEffects:
    """Return the effects of a term, averaged over the other factors that it interacts with."""
    factor = list(factor_term.coding.columns)
    terms = [
        term
        for term in iterate_factor_terms(fit)
        if (term.target, term.parameter) == (factor_term.target, factor_term.parameter)
        and set(factor) <= set(term.coding.columns)
    ]
    levels = {
        name: column_levels or ()
        for term in terms
        for name, column_levels in zip(term.coding.columns, term.coding.levels, strict=True)
    }
    table = _build_cell_table(fit, factor_term.target, levels)
    coefficients, labels = _stack_estimate_and_draws(fit, "coefficient"), fit.model.get_labels("coefficient")
    designs = [term.coding.build_matrix(table, "levels") for term in terms]
    indices = np.concatenate([labels.get_indexer(term.labels) for term in terms])
    values = sparse.hstack(designs, format="csr") @ coefficients[indices]

    # A prior for a single coefficient divides a term into several, which have the same columns.
    has_coefficient: dict[tuple[Any, ...], np.ndarray] = {}
    for term, design in zip(terms, designs, strict=True):
        columns = tuple(term.coding.columns)
        has_coefficient[columns] = has_coefficient.get(columns, False) | (np.diff(design.indptr) > 0)
    # Where a column has contrasts, the term without that column absorbs the mean over its levels.
    margins = {
        columns: [
            [other for other in columns if other != name]
            for name in factor
            if not mask[normalize_labels(table[name]).isin(levels[name][:1])].any()
        ]
        for columns, mask in has_coefficient.items()
    }
    own_margins = margins.pop(tuple(factor))
    other_margins = [margin for group in margins.values() for margin in group]
    return _centre_levels(values, table, factor, other_margins, own_margins)


def centre_difficulties(fit: Fit) -> LevelEffects:
    """Return each item's difficulty, averaged over its virtual items, less the mean over the items."""
    split = get_item_split(fit.model)
    effects = _centre_levels(
        _stack_estimate_and_draws(fit, "difficulty"),
        build_item_table(fit.data, split),
        ["item"],
        [[name] for name in split.columns] if split else [],
        [],
    )
    return effects._replace(is_ratio="slope" in fit.idata["posterior"])


def _build_cell_table(fit: Fit, target: str, levels: dict[Any, Sequence[Any]]) -> pd.DataFrame:
    """Return the observed combinations of the columns, or all if the fit was saved without persons."""
    table = (
        fit.data.persons
        if target in _PERSON_TARGETS
        else build_item_table(fit.data, get_item_split(fit.model))
    )
    if len(table):
        return table[list(levels)].drop_duplicates()
    product = pd.MultiIndex.from_product(list(levels.values()), names=list(levels))
    return pd.DataFrame(
        {name: pd.Categorical(column, levels[name]) for name, column in product.to_frame(index=False).items()}
    )


def _centre_levels(
    values: np.ndarray,
    table: pd.DataFrame,
    factor: list[Any],
    adjusted_margins: Sequence[list[Any]],
    centred_margins: Sequence[list[Any]],
) -> LevelEffects:
    """Regress `values` on `factor` and `adjusted_margins`, then centre within each of `centred_margins`.

    In a complete design, the regression gives the marginal means. Rows with NaN are excluded.
    """
    codes, levels = factorize_groups(table[factor], sort=True)
    is_finite = np.isfinite(values[:, 0])
    result = np.full((len(levels), values.shape[1]), np.nan)
    if not is_finite.any():
        return LevelEffects(levels, result)
    values, table = values[is_finite], table[is_finite]
    level_indices, first_rows = np.unique(codes[is_finite], return_index=True)
    indicators, nuisance = _build_indicators(table, [factor]), _build_indicators(table, adjusted_margins)
    averaging = sparse.diags_array(1 / indicators.sum(axis=0)) @ indicators.T
    means, nuisance_means, cross = averaging @ values, averaging @ nuisance, nuisance.T @ indicators
    means -= nuisance_means @ _solve_normal_equations(
        nuisance.T @ nuisance - cross @ nuisance_means, nuisance.T @ values - cross @ means
    )
    margins = _build_indicators(table.iloc[first_rows], centred_margins)
    result[level_indices] = means - margins @ _solve_normal_equations(margins.T @ margins, margins.T @ means)
    return LevelEffects(levels, result)


def _build_indicators(table: pd.DataFrame, margins: Sequence[list[Any]]) -> sparse.csr_array:
    """Return an indicator for each cell of each margin. Without columns, that is a constant."""
    blocks = []
    for columns in margins or [[]]:
        codes = factorize_groups(table[columns], sort=True)[0] if columns else np.zeros(len(table), int)
        blocks.append(sparse.eye_array(codes.max() + 1, format="csr")[codes])
    return sparse.hstack(blocks, format="csr")


def _solve_normal_equations(gram: sparse.csr_array, right_side: np.ndarray) -> np.ndarray:
    return linalg.pinvh(gram.toarray(), atol=_MIN_EIGENVALUE) @ right_side
