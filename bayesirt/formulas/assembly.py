"""The curves of the virtual items under formulas and `free_by_group`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.data import Responses
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name
from bayesirt.families import Family
from bayesirt.formulas.design import PERSON_PARAMETERS, FormulaDesign, build_item_table
from bayesirt.formulas.effects import Target
from bayesirt.formulas.facets import build_facet_design
from bayesirt.labels import find_first_rows, match_names
from bayesirt.latent import PersonDesign
from bayesirt.measurement import ItemCurves
from bayesirt.measurement.columns import (
    get_common_codes,
    get_family_masks,
    get_parameter_columns,
    get_parameter_name,
)
from bayesirt.measurement.item_effects import NO_ITEM_VALUE
from bayesirt.parameters import PARAMETER_SPECS, Effects, Values


def find_targets(
    parameters: Sequence[str],
    families: Sequence[Family],
    max_score: np.ndarray,
    factors: pd.Index | None = None,
) -> dict[str, list[Target]]:
    """Return the columns that each left side predicts. Raise for one that the families do not have.

    With several abilities, the formulas of persons apply to each of `factors`.
    """
    targets = {
        "ability": [Target("ability", "mean", PARAMETER_SPECS["mean"])],
        "sd": [Target("sd", "sd", PARAMETER_SPECS["sd"])],
    }
    if factors is not None:
        for name, prefix in (("ability", ""), ("sd", "sd ")):
            targets[name] = [
                replace(targets[name][0], name=f"{prefix}{label}", factor_index=index)
                for index, label in enumerate(factors)
            ]
    for column in get_parameter_columns(families, max_score):
        name = get_parameter_name(column, families)
        spec = next(family for family in families if name in family.parameters).kind(name)
        targets.setdefault(name, []).append(Target(column, column, spec))
    if {"slope", "intercept"} <= targets.keys():
        targets["difficulty"] = [replace(targets["intercept"][0], name="difficulty")]
    for name in parameters:
        if name not in targets:
            raise ModelError(
                f"A formula is for {name!r}, which is no parameter of this model. "
                f"{suggest_name(name, targets)}"
            )
    return {name: targets[name] for name in parameters}


def validate_free_by_group(
    free_by_group: object, curves: ItemCurves, layout: PersonDesign
) -> dict[str, dict[Any, list[Any]]]:
    """Return by parameter and group the items whose value is specific to that group."""
    if not isinstance(free_by_group, Mapping):
        raise ModelError(
            '`free_by_group` takes a mapping such as {"slope": ["q1"], "difficulty": ["q1", "q2"]}.'
        )
    if not layout.columns:
        raise ModelError("`free_by_group` needs `groups`, the person columns by which the items differ.")
    valid_names = [
        *dict.fromkeys(curves.parameter_names.values()),
        *{"difficulty"} & curves.variables.keys(),
    ]
    validated: dict[str, dict[Any, list[Any]]] = {}
    for name, spec in free_by_group.items():
        if name not in valid_names:
            raise ModelError(
                f"`free_by_group` names {name!r}, which is no item parameter. "
                f"{suggest_name(name, valid_names)}"
            )
        by_group: Mapping[Any, Any] = (
            spec if isinstance(spec, Mapping) else dict.fromkeys(layout.groups, spec)
        )
        try:
            validated[name] = {
                label: match_names(items, curves.labels, "item") if len(np.atleast_1d(items)) else []
                for group, items in by_group.items()
                for label in match_names([group], layout.labels, "group")
            }
        except DataError as error:
            raise ModelError(f"In `free_by_group` for {name!r}: {error}") from None
    return validated


def build_virtual_items(
    design: FormulaDesign,
    curves: ItemCurves,
    unanchored_values: Values,
    data: Responses,
    effects: Effects,
    layout: PersonDesign,
    free_by_group: Mapping[str, Mapping[Any, Sequence[Any]]],
) -> ItemCurves:
    """Expand the `curves` of the data's items. An anchor freed for a group gets `unanchored_values`."""
    table = build_item_table(data, design.split)
    item_indices = np.arange(data.n_items) if design.split is None else design.split.item_indices
    families = [curves.families[index] for index in item_indices.tolist()]
    group = layout.encode_table(table) if free_by_group else np.zeros(len(table), int)
    max_score, family_masks = curves.max_score[item_indices], get_family_masks(families)
    # All formulas share one compiled graph, except where a family's `Coordinates` remain applicable.
    is_general = design.has_item_formula or (
        bool(design.formulas) and not any(family.coordinates for family in family_masks)
    )
    designs = {
        column: effects.build_design(column, table, "items") for column in curves.is_free if is_general
    }
    fixed_values, representatives, replaced_columns = {}, {}, list_replaced_columns(design, curves)
    for column, values in curves.fixed_values.items():
        is_freed = _find_freed_items(column, curves, free_by_group, layout)[group, item_indices]
        fixed_values[column] = np.where(
            is_freed, unanchored_values[column][item_indices], values[item_indices]
        )
        if (is_still_fixed := is_freed & ~np.isnan(fixed_values[column])).any():
            items = format_labels(table["item"][is_still_fixed].unique())
            raise ModelError(
                f"`free_by_group` frees the {column} of {items}, but the family or `fixed` gives it a value. "
                "Choose a family in which it is free."
            )
        shared_codes, name = item_indices.copy(), curves.parameter_names[column]
        for index, (family, mask) in enumerate(family_masks.items()):
            if name in family.common:
                common_codes = -1 - index - len(family_masks) * get_common_codes(family, name, max_score)
                shared_codes = np.where(mask & np.isnan(fixed_values[column]), common_codes, shared_codes)
        codes = pd.factorize(shared_codes * (len(layout.groups) + 1) + np.where(is_freed, group + 1, 0))[0]
        representatives[column] = find_first_rows(codes)[codes]
        if column in replaced_columns:
            _check_formula_has_effect(column, fixed_values[column], is_freed)
            representatives[column] = np.full(len(table), NO_ITEM_VALUE)
            # An anchor's value replaces the terms of its item, but raters and DIF still affect it.
            is_free = np.isnan(fixed_values[column])
            designs[column] = sparse.diags_array(is_free * 1.0) @ designs[column]
            if (is_anchor := ~is_free & np.isnan(unanchored_values[column][item_indices])).any():
                facets = build_facet_design(effects, column, table, design.split)
                designs[column] += sparse.diags_array(is_anchor * 1.0) @ facets
    return ItemCurves(
        table.index.rename("item"),
        max_score,
        families,
        [curves.declared_families[index] for index in item_indices.tolist()],
        fixed_values,
        {
            name: prior
            if name in ("mean", "sd")
            else prior.select_labels(curves.labels, item_indices, table.index)
            for name, prior in curves.priors.items()
        },
        designs,
        representatives,
        is_difficulty_predicted="difficulty" in design.parameters,
    )


def list_replaced_columns(design: FormulaDesign, curves: ItemCurves) -> list[str]:
    """Return the columns that have a formula in place of a value for each item."""
    names = set(design.parameters) - set(design.item_parameters) - set(PERSON_PARAMETERS)
    names |= {"intercept"} if "difficulty" in names else set()
    return [column for column, name in curves.parameter_names.items() if name in names]


def _check_formula_has_effect(column: str, fixed_values: np.ndarray, is_freed: np.ndarray) -> None:
    if not np.isnan(fixed_values).any():
        raise ModelError(
            f"The formula for {column!r} has no effect, as the family, `fixed` or `anchors` gives every item "
            "its value. Choose a family in which it is free, or add the term `item` to keep those values and "
            "add the other terms to them."
        )
    if is_freed.any():
        raise ModelError(
            f"`free_by_group` frees {column!r}, whose formula has no value for each item. Add the term "
            "`item` to the formula, or an interaction with the groups."
        )


def _find_freed_items(
    column: str,
    curves: ItemCurves,
    free_by_group: Mapping[str, Mapping[Any, Sequence[Any]]],
    layout: PersonDesign,
) -> np.ndarray:
    """Return a mask by group and item. Freeing an item's location frees its own thresholds too."""
    name, is_freed = curves.parameter_names[column], np.zeros((len(layout.groups), len(curves.labels)), bool)
    has_column = get_parameter_columns(curves.families, curves.max_score)[column]
    for key, by_group in free_by_group.items():
        applies = has_column & (key == name)
        if key in ("difficulty", "intercept") and name in ("intercept", "gap"):
            applies = has_column & np.array([name not in family.common for family in curves.families])
        for group, items in by_group.items():
            is_freed[layout.labels.get_loc(group)] |= applies & curves.labels.isin(items)
    return is_freed
