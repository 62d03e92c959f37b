"""Fixed values of item parameters, from `fixed` or from a table of items."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from bayesirt.errors import ModelError, format_labels
from bayesirt.families import Family
from bayesirt.measurement.columns import (
    FIRST_STEP_COLUMN,
    get_family_masks,
    get_parameter_columns,
    get_parameter_name,
    is_gap,
    is_step,
    list_gap_columns,
    list_step_columns,
)
from bayesirt.parameters.settings import broadcast_to_labels

# The rounding error of a table with two decimals, and the standard error assumed if a table has none.
_ROUNDING_ERROR, _ASSUMED_ERROR = 0.0075, 0.15


def get_fixable_columns(families: Sequence[Family], max_score: np.ndarray) -> dict[str, np.ndarray]:
    """Return a mask of the items that have each column that `fixed` accepts."""
    fixable = get_parameter_columns(families, max_score)
    if "slope" in fixable and "intercept" in fixable:
        fixable["difficulty"] = fixable["slope"] & fixable["intercept"]
        has_steps = np.array([family.has_steps or not family.by_category for family in families], bool)
        fixable |= {
            name: fixable["difficulty"] & has_steps & (max_score > k)
            for k, name in enumerate(list_step_columns(max_score.max()))
        }
        if "bend" in fixable:
            fixable["quadratic"] = fixable.get("quadratic", False) | fixable["bend"]
    return fixable


def read_fixed_item_values(
    fixed: Mapping[str, Any], families: Sequence[Family], labels: pd.Index, max_score: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each item's fixed value or NaN, by parameter column."""
    fixable, values = get_fixable_columns(families, max_score), {}
    for name, item_mask in fixable.items():
        values[name] = broadcast_to_labels(name, fixed.get(name), labels, "item")
        if (is_unsupported := ~item_mask & ~np.isnan(values[name])).any() and is_list_like(fixed[name]):
            raise ModelError(
                f"Items {format_labels(labels[is_unsupported])} have no {name!r} in their family, so it "
                "cannot be fixed."
            )
        values[name][~item_mask] = np.nan
    if "slope" in values:
        values["slope"][np.array([family.unit_slope for family in families]) & np.isnan(values["slope"])] = 1
    if "difficulty" in values:
        _convert_locations(values, fixable, labels, max_score)
    if "bend" in values:
        _convert_quadratic(values, fixable["bend"], labels)
    fixed_values = {name: values[name] for name in get_parameter_columns(families, max_score)}
    _check_ranges(fixed_values, families, labels)
    return fixed_values


def _convert_locations(
    values: dict[str, np.ndarray], fixable: Mapping[str, np.ndarray], labels: pd.Index, max_score: np.ndarray
) -> None:
    """Convert the difficulties and steps in `values` to intercepts and gaps, in place."""
    steps = np.array([column for name, column in values.items() if is_step(name)])
    step_counts = (~np.isnan(steps)).sum(axis=0)
    if (is_incomplete := (step_counts > 0) & (step_counts < max_score)).any():
        raise ModelError(
            f"Only some steps of items {format_labels(labels[is_incomplete])} are given. Give all of them, "
            "or none."
        )
    for location in (
        np.where(step_counts > 0, np.nansum(steps, axis=0) / max_score, np.nan),
        values["difficulty"],
    ):
        is_known = ~np.isnan(location)
        if (lacks_slope := is_known & np.isnan(values["slope"])).any():
            raise ModelError(
                f"A difficulty or step of items {format_labels(labels[lacks_slope])} can be fixed only with "
                'the slope. Fix "slope" too, or fix "intercept" instead.'
            )
        intercept = -values["slope"] * location
        if (is_conflicting := np.abs(intercept - values["intercept"]) > 1e-8).any():
            raise ModelError(
                f"The intercept, difficulty and steps of items {format_labels(labels[is_conflicting])} "
                "disagree. Give one."
            )
        values["intercept"][is_known] = intercept[is_known]
    for name, factor in (("gap", values["slope"]), ("threshold_gap", 1)):
        for column, gap in zip(
            list_gap_columns(len(steps), name), factor * np.diff(steps, axis=0), strict=True
        ):
            if column in values:
                values[column] = np.where(fixable[column] & ~np.isnan(gap), gap, values[column])


def _convert_quadratic(values: dict[str, np.ndarray], is_monotone: np.ndarray, labels: pd.Index) -> None:
    quadratic = np.where(is_monotone, values["quadratic"], np.nan)
    with np.errstate(all="ignore"):
        bend = 0.5 + np.where(quadratic == 0, 0, 3 * quadratic / values["slope"])
    if (is_out_of_range := ~np.isnan(quadratic) & ~(np.abs(bend - 0.5) <= 0.5)).any():
        raise ModelError(
            f"The quadratic term of monotone items {format_labels(labels[is_out_of_range])} can be fixed "
            "only at 0, or with a slope at least six times its size. Pass monotone=False."
        )
    values["bend"] = np.where(np.isnan(bend), values["bend"], bend)
    values["quadratic"][is_monotone] = np.nan


def _check_ranges(
    fixed_values: Mapping[str, np.ndarray], families: Sequence[Family], labels: pd.Index
) -> None:
    for family, item_mask in get_family_masks(families).items():
        for column, values in fixed_values.items():
            if (name := get_parameter_name(column, [family])) in family.parameters:
                lower, upper = family.kind(name).support
                if (is_out_of_range := item_mask & ((values < lower) | (values > upper))).any():
                    rule = (
                        "The steps must not decrease"
                        if is_gap(column)
                        else f"It must lie between {lower:g} and {upper:g}"
                    )
                    raise ModelError(
                        f"The {name} given for items {format_labels(labels[is_out_of_range])} is out of "
                        f"range. {rule}."
                    )
    span = 1 - sum(
        np.nan_to_num(fixed_values[name]) for name in ("guessing", "slipping") if name in fixed_values
    )
    if np.any(span <= 0):
        raise ModelError(
            "Guessing and slipping must sum to less than 1, unlike those of "
            f"{format_labels(labels[span <= 0])}."
        )


def check_location_columns(table: pd.DataFrame) -> None:
    """Raise if a table like `Fit.items` gives an item's location in several columns that disagree."""
    table = table.select_dtypes("number").rename(columns=str).astype(float)
    slope, steps = table.get("slope", 1.0), list(filter(is_step, table.columns))
    # Each entry is an intercept, with the standard error that its columns state.
    intercepts = {}
    for names, factor in ((["intercept"], 1), (["difficulty"], -slope), (steps, -slope)):
        if names and names[0] in table:
            error = table.reindex(columns=[f"{name}_sd" for name in names]).mean(axis=1) * abs(factor)
            intercepts[format_labels(names)] = (
                factor * table[names].mean(axis=1),
                error.fillna(_ASSUMED_ERROR),
            )
    # A posterior's means and medians agree only to a fraction of their errors. An optimum's values are exact.
    error_share = 0 if table.attrs.get("method") in ("ml", "map") else 0.3
    for first, second in combinations(intercepts, 2):
        (a, a_error), (b, b_error) = intercepts[first], intercepts[second]
        tolerance = _ROUNDING_ERROR * (1 + abs(slope) + abs(a / slope)) + error_share * (a_error + b_error)
        if (is_conflicting := abs(a - b) > tolerance).any():
            raise ModelError(
                f"The columns {first} and {second} disagree for the items "
                f"{format_labels(table.index[is_conflicting])}: intercept = −slope·difficulty, and "
                "difficulty is the mean of the steps. Keep the columns that you mean, and drop the others."
            )


def read_item_table(
    table: pd.DataFrame, families: Sequence[Family], labels: pd.Index, max_score: np.ndarray
) -> dict[str, Any]:
    """Convert a table like `Fit.items` to the form of `fixed`."""
    table, fixable = table.reindex(labels), get_fixable_columns(families, max_score)
    # Use one of the intercept, the difficulty and the steps, as their posterior summaries differ slightly.
    by_steps = (max_score > 1) & table.reindex(columns=[FIRST_STEP_COLUMN]).notna().to_numpy()[:, 0]
    by_intercept = ~by_steps & (table["intercept"].notna().to_numpy() if "intercept" in table else False)
    source_masks = {
        "intercept": by_intercept,
        "difficulty": ~by_steps & ~by_intercept,
        "bend": "quadratic" not in table,
    }
    source_masks |= {
        name: by_steps if is_step(name) else ~by_steps for name in fixable if is_step(name) or is_gap(name)
    }
    return {
        name: np.where(item_mask & source_masks.get(name, True), table[name].to_numpy(), np.nan).tolist()
        for name, item_mask in fixable.items()
        if name in table
    }
