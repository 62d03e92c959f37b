"""Minimum cell sizes, below which a shared calibration could disclose a person's result."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from bayesirt.core import SpecifiedModel
from bayesirt.core.data_items import get_item_indices
from bayesirt.errors import ModelError, format_labels
from bayesirt.formulas import FormulaDesign
from bayesirt.formulas.design import PERSON_PARAMETERS, FixedTerm, RandomTerm, build_item_table
from bayesirt.labels import factorize_groups
from bayesirt.latent import ModelData
from bayesirt.measurement.dimension_assignment import count_responses
from bayesirt.results.draws import ModelDraws

#: For a group or a predictor's level, whose label identifies its persons.
MIN_CELL_SIZE = 10
#: For an item or a latent class, whose persons the file does not identify.
MIN_UNLABELLED_CELL_SIZE = 3


def raise_disclosure_error(cause: str, remedy: str) -> NoReturn:
    raise ModelError(
        f"With persons=False, the file would still reveal individual results: {cause}. {remedy} and fit "
        "again, or save with persons=True and keep the file private."
    )


def compute_ability_weights(model: SpecifiedModel, model_data: ModelData) -> np.ndarray:
    """Return abilities × persons: the person's weight, or 0 without a response on that ability."""
    mask = model.measurement.loadings.get_main_mask(model_data.data.n_items)
    return (count_responses(model_data.data, mask).T > 0) * model_data.weight


def count_cell_persons(model: SpecifiedModel, codes: np.ndarray, cell_count: int) -> np.ndarray:
    """Return the persons with responses in each cell: with several abilities, the minimum over them."""
    weights = compute_ability_weights(model, model.model_data)
    return np.min([np.bincount(codes[weight > 0], minlength=cell_count) for weight in weights], axis=0)


def check_cell_sizes(fit: ModelDraws) -> None:
    data = fit.data
    (person_count,) = count_cell_persons(fit.model, np.zeros(data.n_persons, int), 1)
    if person_count < MIN_CELL_SIZE:
        scope = "" if fit.model.measurement.loadings.is_unidimensional else " on one dimension"
        raise_disclosure_error(
            f"only {person_count} persons have responses{scope} (minimum {MIN_CELL_SIZE})", "Add persons"
        )
    counts = data.category_counts.sum(axis=1)
    is_estimated = (
        np.bincount(get_item_indices(fit.model), fit.model.measurement.has_free_parameter, data.n_items) > 0
    )
    if (is_rare := (counts > 0) & (counts < MIN_UNLABELLED_CELL_SIZE) & is_estimated).any():
        raise_disclosure_error(
            f"the items {format_labels(data.item_ids[is_rare])} have fewer than "
            f"{MIN_UNLABELLED_CELL_SIZE} responses",
            "Drop these items",
        )
    if "share" in fit.get_names("class"):
        sizes = np.round(fit.point["share"] * person_count)
        if (is_rare := (sizes > 0) & (sizes < MIN_UNLABELLED_CELL_SIZE)).any():
            raise_disclosure_error(
                f"the classes {format_labels(fit.model.get_labels('share')[is_rare])} have fewer than "
                f"{MIN_UNLABELLED_CELL_SIZE} persons",
                "Use fewer classes",
            )


def check_formula_cells(model: SpecifiedModel, design: FormulaDesign) -> None:
    """Raise if a term of `design`, or a value that `free_by_group` frees, depends on too few persons."""
    persons, items = model.data.persons, build_item_table(model.data, design.split)
    split_columns = list(design.split.person_columns if design.split else ())
    for name in split_columns:
        _check_person_cells(model, [name])
    if model.settings.get("free_by_group"):
        _check_person_cells(model, model.distribution.group_columns)
    terms: list[FixedTerm | RandomTerm] = [*design.fixed_terms, *design.random_terms]
    for term in terms:
        if term.parameter in PERSON_PARAMETERS:
            _check_person_cells(model, _list_cell_columns(term, persons))
        elif columns := _list_cell_columns(term, items):
            _check_person_cells(model, [name for name in columns if name in split_columns])
            codes, labels = factorize_groups(items[columns], sort=True)
            _check_item_cells(model, codes, labels, f"of {format_labels(columns)}")
    _check_own_values(model)


def check_split_cells(model: SpecifiedModel, person_columns: Sequence[Any]) -> None:
    """As `check_formula_cells`, for items that differ by `person_columns` without a formula."""
    _check_person_cells(model, person_columns)
    _check_own_values(model)


def _check_own_values(model: SpecifiedModel) -> None:
    curves = model.measurement.virtual_items
    for column, representatives in curves.representatives.items():
        if curves.item_effects.has_item_values(column):
            codes = np.where(curves.is_free[column], representatives, -1)
            _check_item_cells(model, codes, curves.labels, f"with their own {column}")


def _list_cell_columns(term: FixedTerm | RandomTerm, table: pd.DataFrame) -> list[Any]:
    """Return the categorical and 0/1 columns of `term`, and its factor unless that is integrated out."""
    columns = [
        name
        for name, levels in zip(term.coding.columns, term.coding.levels, strict=True)
        if levels is not None or table[name].astype(float).isin([0, 1]).all()
    ]
    factor = term.factor if isinstance(term, RandomTerm) and len(term.levels) else ()
    return list(dict.fromkeys([*factor, *columns]))


def _check_person_cells(model: SpecifiedModel, columns: Sequence[Any]) -> None:
    if not columns:
        return
    codes, labels = factorize_groups(model.data.persons[list(columns)], sort=True)
    if (is_rare := count_cell_persons(model, codes, len(labels)) < MIN_CELL_SIZE).any():
        raise_disclosure_error(
            f"the values {format_labels(labels[is_rare])} of {format_labels(columns)} have their own "
            f"effects, but fewer than {MIN_CELL_SIZE} persons",
            "Merge them with other values or omit these persons,",
        )


def _check_item_cells(model: SpecifiedModel, codes: np.ndarray, labels: pd.Index, description: str) -> None:
    """`codes` has the index in `labels` of each virtual item's cell, or -1."""
    cells = model.model_data.data.cells
    cell_codes = codes.astype(np.int64)[cells.item]
    is_counted = (cell_codes >= 0) & (model.model_data.weight > 0)[cells.person]
    pairs = pd.unique((cells.person * np.int64(len(labels)) + cell_codes)[is_counted])
    counts = np.bincount(pairs % len(labels), minlength=len(labels))
    if (is_rare := (counts > 0) & (counts < MIN_UNLABELLED_CELL_SIZE)).any():
        raise_disclosure_error(
            f"the cells {format_labels(labels[is_rare])} {description} have responses from fewer than "
            f"{MIN_UNLABELLED_CELL_SIZE} persons",
            "Merge them with others or drop these responses,",
        )
