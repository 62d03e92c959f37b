"""Checks that the observed responses identify the fixed effects and connect the levels of each facet."""

from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.formulas.design import FormulaDesign, build_item_table
from bayesirt.latent import ModelData, PredictedDistribution
from bayesirt.measurement import ItemCurves
from bayesirt.parameters import Effects

#: Adding a constant to a key and subtracting it from its value, on the link scale, changes no probability.
_CONFOUNDED_PAIRS = {"mean": "intercept", "sd": "slope"}
_MIN_EIGENVALUE = 1e-9


class _Columns(NamedTuple):
    matrix: sparse.csr_array
    names: list[str]


def check_identification(
    model_data: ModelData, curves: ItemCurves, distribution: PredictedDistribution, effects: Effects
) -> None:
    """Raise if free coefficients, group parameters and item values are collinear over the responses."""
    covariates, cells = model_data.covariates, model_data.data.cells
    rows = distribution.find_predictor_rows(covariates.codes[cells.person], cells.item)
    counts = sparse.csr_array(
        (np.ones(len(cells.item)), (rows, cells.item)),
        shape=(len(distribution.get_base_indices(covariates)), len(curves.labels)),
    )
    person_targets = {column: target for target, column in _CONFOUNDED_PAIRS.items()}
    columns = dict.fromkeys([*curves.is_free, *_CONFOUNDED_PAIRS.values()])
    for column in columns:
        persons = _Columns(sparse.csr_array((counts.shape[0], 0)), [])
        if target := person_targets.get(column):
            persons = _get_person_columns(target, model_data, distribution, effects)
        items = _select_free_columns(
            curves.item_effects.designs.get(column), column, effects, len(curves.labels)
        )
        names = np.array([*persons.names, *items.names])
        if (
            len(names)
            and (
                is_collinear := _find_collinear_columns(
                    counts, persons.matrix, items.matrix, _get_item_dummies(curves, column)
                )
            ).any()
        ):
            item_values = (
                f", or with the items' own values of {column}" * curves.item_effects.has_item_values(column)
            )
            if is_collinear[: len(persons.names)].any():
                raise ModelError(
                    "The scale is not identified: the responses cannot tell "
                    f"{format_labels(names[is_collinear])} apart, as they are collinear with each "
                    f"other{item_values}. Leave a term out, keep some items the same in all groups, or give "
                    "a value in `fixed`."
                )
            raise ModelError(
                f"The terms {format_labels(names[is_collinear])} are collinear with each other{item_values}. "
                "Leave one out."
            )


def check_facets_connected(design: FormulaDesign, data: Responses, virtual_data: Responses) -> None:
    """Raise if no chain of persons links all levels of an item or response column, such as the raters."""
    table, cells = build_item_table(data, design.split), virtual_data.cells
    person_columns = design.split.person_columns if design.split else ()
    for name in dict.fromkeys(_iterate_facets(design)):
        if name in person_columns or name == "item":
            continue
        codes, levels = pd.factorize(table[name])
        incidence = sparse.csr_array(
            (np.ones(len(cells.item)), (cells.person, codes[cells.item])), shape=(data.n_persons, len(levels))
        )
        is_observed = incidence.sum(axis=0) > 0
        components = connected_components(incidence.T @ incidence, directed=False)[1]
        if len(labels := pd.unique(components[is_observed])) > 1:
            subsets = "; ".join(f"({format_labels(levels[components == label], 4)})" for label in labels[:8])
            raise DataError(
                f"No person connects these {len(labels)} sets of levels of {format_labels([name])}: "
                f"{subsets}. Their effects cannot be told from the abilities of their persons. Add persons "
                "with responses in "
                'several sets or, if persons were assigned at random, declare that with fixed={"mean": 0}.'
            )


def _iterate_facets(design: FormulaDesign) -> Iterator[object]:
    """Yield the categorical columns with a main effect on the items' location."""
    for term in design.fixed_terms:
        if term.parameter in ("difficulty", "intercept") and [
            levels is not None for levels in term.coding.levels
        ] == [True]:
            yield term.coding.columns[0]
    for effect in design.random_terms:
        if effect.parameter in ("difficulty", "intercept") and len(effect.factor) == 1:
            yield effect.factor[0]


def _select_free_columns(
    design: sparse.csr_array | None, target: str, effects: Effects, row_count: int
) -> _Columns:
    terms = [term for term in effects.fixed_terms if term.target == target and design is not None]
    indices = [
        effects.slices[term].start + index for term in terms for index in term.coefficients.free_indices
    ]
    names = [label for term in terms for label in term.coefficients.labels[term.coefficients.free_indices]]
    return _Columns(sparse.csr_array((row_count, 0)) if design is None else design[:, indices], names)


def _get_person_columns(
    target: str, model_data: ModelData, distribution: PredictedDistribution, effects: Effects
) -> _Columns:
    covariates, parameter = model_data.covariates, distribution.mean if target == "mean" else distribution.sd
    base_indices = distribution.get_base_indices(covariates)
    # The parameters of a specific factor are in no row.
    is_used = np.isin(parameter.free_indices, distribution.list_main_indices())
    groups = sparse.eye_array(len(parameter.labels), format="csr")[base_indices][
        :, parameter.free_indices[is_used]
    ]
    terms = _select_free_columns(covariates.designs.get(target), target, effects, len(base_indices))
    names = [*compress(parameter.list_coordinate_names(), is_used), *terms.names]
    return _Columns(sparse.hstack([groups, terms.matrix], format="csr"), names)


def _get_item_dummies(curves: ItemCurves, column: str) -> sparse.csr_array:
    """Return the indicators of the free independent values of `column`."""
    size, item_effects = len(curves.labels), curves.item_effects
    if column not in curves.is_free or not item_effects.has_item_values(column):
        return sparse.csr_array((size, 0))
    rows = np.flatnonzero(curves.is_free[column])
    return sparse.csr_array(
        (np.ones(len(rows)), (rows, item_effects.representatives[column][rows])), shape=(size, size)
    )


def _find_collinear_columns(
    counts: sparse.csr_array, persons: sparse.csr_array, items: sparse.csr_array, dummies: sparse.csr_array
) -> np.ndarray:
    """Return a mask of the linearly dependent columns of `persons` and `items`, given `dummies`."""
    pattern_counts, item_counts = (sparse.diags_array(counts.sum(axis=axis)) for axis in (1, 0))
    by_item = sparse.hstack([counts.T @ persons, item_counts @ items])
    person_rows = sparse.hstack([persons.T @ pattern_counts @ persons, persons.T @ counts @ items])
    gram = sparse.vstack([person_rows, items.T @ by_item]).toarray()
    scale = np.sqrt(np.maximum(np.diag(gram), 1e-300))
    cross = dummies.T @ by_item
    gram -= (
        cross.T @ sparse.diags_array(1 / np.maximum(dummies.T @ item_counts.diagonal(), 1)) @ cross
    ).toarray()
    eigenvalues, eigenvectors = linalg.eigh(gram / scale / scale[:, None])
    return linalg.norm(eigenvectors[:, eigenvalues < _MIN_EIGENVALUE], axis=1) > 1e-4
