"""Validation of the `anchors` argument."""

from typing import Any

import numpy as np
import pandas as pd

from bayesirt.core.data_items import PooledItems, get_facet_levels
from bayesirt.data import Responses
from bayesirt.errors import ModelError, format_labels, warn
from bayesirt.labels import factorize_groups
from bayesirt.measurement import Anchors
from bayesirt.measurement.columns import infer_max_score, is_intercept, is_step
from bayesirt.measurement.fixed_values import check_location_columns
from bayesirt.measurement.occasion_items import OccasionItems
from bayesirt.results import Fit

# A prime, so that evenly thinned draws of the new fit use different draws of the anchors.
_DRAW_COUNT = 199
_MAX_FINITE_LOGIT = 7


def validate_anchors(source: object, data: Responses) -> Anchors:
    """Return the anchors that a fit, or a table like `Fit.items`, has for the items of `data`."""
    if isinstance(source, Anchors):
        return source
    if not isinstance(source, Fit | pd.DataFrame):
        raise ModelError(f"`anchors` takes a Fit or a table like fit.items(), not {type(source).__name__}.")
    if not isinstance(source, Fit):
        table = _add_max_score(source, data)
        table = table.iloc[_select_anchors(table, data, np.ones(len(table), bool), _has_infinite_step(table))]
        check_location_columns(table)
        return Anchors(table)
    pooled = PooledItems(source.model, _find_reference_levels(source, data))
    table, is_infinite = _get_estimates(source, pooled), np.zeros(len(pooled.curve_indices), bool)
    if source.method == "ml":
        is_infinite = _has_infinite_step(source.build_table(source.get_names("item")))[pooled.curve_indices]
    if isinstance(item_map := source.model.measurement.item_map, OccasionItems):
        table.index = item_map.source_ids[item_map.codes]
    indices = _select_anchors(table, data, pooled.is_invariant & ~table.index.duplicated(), is_infinite)
    draws = [pooled.compute_values(draw) for draw in source.select_draws(_DRAW_COUNT)]
    by_column = {
        name: np.array([draw[name][indices] for draw in draws]) for name in table.columns.drop("max_score")
    }
    families = [pooled.curves.declared_families[index] for index in indices.tolist()]
    return Anchors(table.iloc[indices], families, by_column)


def _select_anchors(
    table: pd.DataFrame, data: Responses, is_invariant: np.ndarray, is_infinite: np.ndarray
) -> np.ndarray:
    """Return the indices of the rows of `table` that can anchor `data`."""
    is_shared = table.index.isin(data.item_ids)
    if not is_shared.any():
        raise ModelError(
            f"No anchor is among the items, so they cannot fix the scale. The anchors are "
            f"{format_labels(table.index, 4)}, and the items {format_labels(data.item_ids, 4)}."
        )
    if not (is_shared & is_invariant).any():
        raise ModelError(
            f"The fit in `anchors` frees all the common items, {format_labels(table.index[is_shared])}, by "
            "group, so they cannot fix the scale. Pass one group's rows of fit.items() instead."
        )
    is_shared &= is_invariant
    if (is_infinite := is_shared & is_infinite).any():
        items = format_labels(table.index[is_infinite])
        message = f"The anchors {items} had an empty category, so their ML estimates are not finite"
        if is_infinite.sum() == is_shared.sum():
            raise ModelError(f"{message}. Add other anchors, or calibrate by another method.")
        warn(f"{message}. They are estimated from these data instead.")
    table = table.iloc[indices := np.flatnonzero(is_shared & ~is_infinite)]
    if (has_more_scores := data.items["max_score"][table.index] > table["max_score"]).any():
        raise ModelError(
            f"Items {format_labels(table.index[has_more_scores])} have more scores here than their anchors. "
            "Score them alike."
        )
    return indices


def _find_reference_levels(fit: Fit, data: Responses) -> dict[Any, Any]:
    """Return the first level in `data` of each facet of `fit`, with which a formula contrasts the others."""
    return {
        name: factorize_groups(table[[name]].dropna(), sort=True)[1][0]
        for name in get_facet_levels(fit.model)
        for table in (data.persons, data.response_columns)
        if name in table and table[name].notna().any()
    }


def _get_estimates(fit: Fit, pooled: PooledItems) -> pd.DataFrame:
    """Return the item parameters without difficulties and steps, which are functions of the others."""
    names = [name for name in fit.get_names("item") if not fit.model.variables[name].is_item_location]
    values = pooled.compute_values(fit.point)
    columns = {name: values[name] for name in names if name in values}
    return pd.DataFrame(columns | {"max_score": pooled.curves.max_score}, pooled.curves.labels)


def _has_infinite_step(table: pd.DataFrame) -> np.ndarray:
    """Return by item whether an intercept or a step has an extreme logit and no standard error."""
    is_infinite = np.zeros(len(table), bool)
    for name in table:
        if (is_intercept(name) or is_step(name)) and f"{name}_sd" in table:
            logit = table[name] * (table.get("slope", 1) if is_step(name) else 1)
            is_extreme = (logit.abs() > _MAX_FINITE_LOGIT) & table[f"{name}_sd"].isna()
            is_infinite |= is_extreme.to_numpy(bool, na_value=False)
    return is_infinite


def _add_max_score(table: pd.DataFrame, data: Responses) -> pd.DataFrame:
    table = table.set_index("item") if "item" in table else table
    if table.index.nlevels > 1:
        raise ModelError(
            f"The anchors have a row for each combination of {format_labels(table.index.names)}. Pass the "
            f"fit itself, or one level's rows, as in table.loc[{table.index[0][:-1]!r}]."
        )
    if not table.index.is_unique:
        raise ModelError(
            f"The anchors list {format_labels(table.index[table.index.duplicated()])} more than once."
        )
    table = table.select_dtypes("number").rename(columns=str)
    return table.assign(max_score=infer_max_score(table, data.items["max_score"]))
