"""The arguments `formula` and `free_by_group`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayesirt.aliases import ColumnSelector
from bayesirt.data import Responses
from bayesirt.errors import ModelError
from bayesirt.formulas import Formula, FormulaDesign, parse_formulas
from bayesirt.formulas.design import build_item_table
from bayesirt.labels import convert_to_list
from bayesirt.measurement import Anchors
from bayesirt.measurement.item_split import ItemSplit
from bayesirt.parameters import Effects
from bayesirt.parameters.integrated_effects import PERSON_TARGETS, build_known_design


def validate_formula(
    formula: object,
    predictors: ColumnSelector | None,
    data: Responses,
    group_columns: Sequence[Any],
    free_by_group: Mapping[str, Any] | None,
) -> FormulaDesign | None:
    """Return the design of `formula`, in which `predictors` are main effects on ability."""
    if isinstance(formula, FormulaDesign):
        split = formula.split
        is_split_by_group = split is not None and set(group_columns) <= set(split.person_columns)
        if (split is None or data.item_ids.tolist() == list(split.item_ids)) and (
            is_split_by_group or not free_by_group
        ):
            return formula
        formula = formula.formulas
    formulas = parse_formulas([] if formula is None else formula)
    if not formulas and not free_by_group:
        return None
    if formulas and (columns := data.columns(convert_to_list(() if predictors is None else predictors))):
        if any(entry.parameter == "ability" for entry in formulas):
            raise ModelError(
                "Both `predictors` and a formula are for ability. Put the predictors in the formula."
            )
        text = "ability ~ " + " + ".join(f"`{name}`" for name in columns)
        formulas.insert(0, Formula(text, "ability", ((), *((str(name),) for name in columns)), {}))
    return FormulaDesign.from_formulas(formulas, data, group_columns, bool(free_by_group))


def centre_random_effects(effects: Effects, design: FormulaDesign, data: Responses) -> Effects:
    """Centre each parameter's coarsest random intercept on its fixed effects, which decorrelates the two."""
    centres = {}
    for key in {(term.target, term.factor_index) for term in effects.fixed_terms}:
        candidates = [
            t
            for t in effects.random_terms
            if (t.target, t.factor_index) == key and t.coding is None and len(t.levels)
        ]
        if not candidates:
            continue
        term = min(candidates, key=lambda candidate: len(candidate.levels))
        if term.target in PERSON_TARGETS:
            table = data.persons
            matrix = build_known_design(effects, term.target, table, term.factor_index)
        else:
            table = build_item_table(data, design.split)
            matrix = effects.build_design(term.target, table, "rows")
        membership = term.build_design(table, "rows").T
        sums = membership @ matrix[:, : effects.coefficient_count]
        centres[term] = (sums / np.maximum(membership.sum(axis=1), 1)[:, None]).tocsr()
    return replace(effects, centres=centres)


def split_anchors(anchors: Anchors | None, split: ItemSplit | None) -> Anchors | None:
    """Return the anchors with a row for each of their virtual items."""
    if anchors is None or split is None:
        return anchors
    rows = anchors.table.index.get_indexer(split.item_ids)[split.item_indices]
    labels, rows = split.labels[rows >= 0], rows[rows >= 0]
    draws = anchors.draws and {name: np.asarray(values)[:, rows] for name, values in anchors.draws.items()}
    return Anchors(anchors.table.iloc[rows].set_axis(labels), None, draws)
