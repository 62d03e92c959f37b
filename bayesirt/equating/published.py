"""Tables of published item parameters, in their own conventions and as one side of a link."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesirt.aliases import ItemSelector
from bayesirt.data import Responses
from bayesirt.equating.calibrations import DRAW_COUNT, Calibration
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.measurement import Anchors, ItemCurves
from bayesirt.measurement.columns import is_step, list_step_columns
from bayesirt.measurement.fixed_values import get_fixable_columns, read_fixed_item_values
from bayesirt.models.anchors import validate_anchors

_COLUMN_PATTERN = re.compile(r"(?P<prefix>se_)?(?P<stem>[a-z]+)_?(?P<number>[0-9]*)(?P<suffix>_se|_sd)?")
_PARAMETER_NAMES = {
    **dict.fromkeys(("slope", "discrimination", "a"), "slope"),
    **dict.fromkeys(("difficulty", "location", "b"), "difficulty"),
    **dict.fromkeys(("guessing", "c"), "guessing"),
    "slipping": "slipping",
}
#: By stem of the numbered columns, the sign with which they are added to the difficulty. 0 marks whole steps.
_DEVIATION_SIGNS = {"d": -1, "tau": 1, "b": 0, "step": 0}
# Deviations that are printed with two decimals have a mean within this distance of 0.
_ROUNDING_TOLERANCE = 0.011
_FINITE_DIFFERENCE_STEP = 1e-6


def convert_item_parameters(table: pd.DataFrame, *, scaling_constant: float) -> pd.DataFrame:
    """Convert a published table of item parameters to the form that `link` and ``anchors`` read.

    Parameters
    ----------
    table : DataFrame
        Indexed by item, or with a column ``item``. Column names may be in either case:

        - ``slope``, ``discrimination`` or ``a``; by default 1
        - ``difficulty``, ``location`` or ``b``
        - ``guessing`` or ``c``, and ``slipping``
        - ``d1``, ``d2``, ... with step = difficulty − d, as in TIMSS, PISA and NAEP; or ``tau1``, ... with
          step = difficulty + tau, as in ConQuest and Winsteps; or the steps themselves, as ``b1``, ... or
          ``step1``, ...
        - standard errors, as ``a_se``, ``a_sd`` or ``se_a``
    scaling_constant : float
        D in the source's logit D·a·(θ − b): 1.7 in TIMSS, PISA since 2015 and NAEP, and 1 in the logistic
        metric.

    Returns
    -------
    DataFrame
        Like `Fit.items`, on the table's scale of ability. Slopes are multiplied by `scaling_constant`, which
        puts them in the logistic metric. Other columns are omitted.

    See Also
    --------
    link : Link a fit to the published scale.
    IRT : Fix the items with `anchors`.
    Scale.from_constants : A published reporting scale.

    Examples
    --------
    >>> import pandas as pd
    >>> published = pd.DataFrame({"item": ["q1", "q2"], "a": [1.0, 0.5], "b": [-0.5, 1.0]})
    >>> birt.convert_item_parameters(published, scaling_constant=1.7)
          slope  difficulty
    item
    q1     1.70        -0.5
    q2     0.85         1.0
    """
    if not isinstance(table, pd.DataFrame):
        raise DataError(f"`table` must be a DataFrame with a row for each item, not {type(table).__name__}.")
    if not (isinstance(scaling_constant, Real) and 0 < scaling_constant < np.inf):
        raise ModelError(f"`scaling_constant` must be above 0, such as 1.7 or 1, not {scaling_constant!r}.")
    item_columns = [name for name in table if str(name).lower() == "item"]
    columns = _parse_columns(table.set_index(item_columns[0]) if item_columns else table)
    steps = _convert_steps(columns)
    result = columns.filter(regex=r"^(slope|difficulty|guessing|slipping)(_sd)?$")
    if "slope" not in result:
        result.insert(0, "slope", 1.0)
    result[result.filter(like="slope").columns] *= scaling_constant
    step_means = steps.loc[:, list(map(is_step, steps))].mean(axis=1)
    result["difficulty"] = step_means.fillna(result.get("difficulty", np.nan))
    if (is_missing := result["difficulty"].isna()).any():
        raise DataError(
            f"The items {format_labels(result.index[is_missing])} have no difficulty or steps. Drop them, or "
            "name that column 'difficulty', 'location' or 'b'. `table` has "
            f"{format_labels(table.columns, 12)}."
        )
    return pd.concat([result, steps], axis=1).rename_axis("item")


def _parse_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return the recognised columns as numbers, under names such as "slope", "slope_sd" and "d1"."""
    columns: dict[str, pd.Series] = {}
    for label, column in table.items():
        if not (match := _COLUMN_PATTERN.fullmatch(str(label).strip().lower())):
            continue
        stem, number = match["stem"], match["number"]
        if number and stem in _PARAMETER_NAMES.keys() - _DEVIATION_SIGNS.keys():
            raise DataError(
                f"The column {label!r} is numbered, as in a table of slopes and intercepts. Convert that to "
                "one slope `a` and difficulties `b`, as mirt's coef(IRTpars = TRUE) does."
            )
        if stem not in (_DEVIATION_SIGNS if number else _PARAMETER_NAMES):
            if stem in ("g", "u", "d") and not column.isin([0] if stem == "g" else [0, 1]).all():
                raise DataError(
                    f"The column {label!r} has several meanings in published tables. Name a lower asymptote "
                    "'guessing', give 1 minus an upper asymptote as 'slipping', or drop the column."
                )
            continue
        name = stem + number if number else _PARAMETER_NAMES[stem]
        if (name := name + "_sd" * bool(match["prefix"] or match["suffix"])) in columns:
            raise DataError(f"The column {label!r} and an earlier one both give {name!r}. Drop one of them.")
        # Printed tables mark absent parameters by blanks or dashes, and use the typographic minus sign.
        text = column.astype("string").str.replace("−", "-").str.strip("() ")
        columns[name] = pd.to_numeric(text, errors="coerce").astype(float)
        if (is_text := columns[name].isna() & text.fillna("").str.contains(r"\w")).any():
            raise DataError(
                f"The column {label!r} must hold numbers, but has {format_labels(column[is_text])} for the "
                f"items {format_labels(table.index[is_text])}."
            )
    return pd.DataFrame(columns, table.index)


def _convert_steps(columns: pd.DataFrame) -> pd.DataFrame:
    """Return the columns "step1", "step1_sd", ... from the numbered ones among `columns`."""
    stems = [stem for stem in _DEVIATION_SIGNS if columns.columns.str.fullmatch(rf"{stem}\d+").any()]
    if not stems:
        return columns[[]]
    count = columns.columns.str.fullmatch(rf"{stems[0]}\d+").sum()
    names = [f"{stems[0]}{k + 1}" for k in range(count)]
    if len(stems) > 1 or not set(names) <= set(columns):
        raise DataError(
            f"The steps must be in one set of columns, numbered from 1, not in "
            f"{format_labels(columns.filter(regex=r'\d$').columns, 12)}."
        )
    steps, errors = columns[names], columns.reindex(columns=[f"{name}_sd" for name in names])
    location, location_sd = (
        column for _, column in columns.reindex(columns=["difficulty", "difficulty_sd"]).items()
    )
    sign = _DEVIATION_SIGNS[stems[0]]
    if (is_invalid := (steps.mean(axis=1) - (0 if sign else location)).abs() > _ROUNDING_TOLERANCE).any():
        problem = (
            "do not sum to 0, as deviations from the difficulty do. Add the last one if the source omits it"
            if sign
            else "do not average to the difficulty. If they are deviations from it, name them 'd1', ... "
            "(subtracted) or 'tau1', ... (added). Otherwise drop the difficulty"
        )
        raise DataError(
            f"The values {format_labels(names)} of the items {format_labels(steps.index[is_invalid])} "
            f"{problem}."
        )
    if sign:
        errors = errors.fillna(0).pow(2).add(location_sd**2, axis=0).pow(0.5).where(steps.notna().to_numpy())
        steps = (sign * steps).add(location, axis=0)
    step_names = list_step_columns(count)
    errors = errors.set_axis([f"{name}_sd" for name in step_names], axis=1).dropna(axis=1, how="all")
    return pd.concat([steps.set_axis(step_names, axis=1), errors], axis=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableCalibration(Calibration):
    """The rows of a table like `Fit.items` for the items of `fit`, in that fit's families."""

    table_data: Responses
    table_curves: ItemCurves

    @property
    def data(self) -> Responses:
        return self.table_data

    @property
    def curves(self) -> ItemCurves:
        return self.table_curves

    @property
    def is_identified(self) -> np.ndarray:
        return np.ones(self.table_data.n_items, bool)


def read_table_calibration(
    table: pd.DataFrame, other: Calibration, items: ItemSelector | None, rng: np.random.Generator
) -> TableCalibration:
    """Read `table` as `anchors` does. Its standard errors, if any, give independent normal draws."""
    data = other.data if items is None else other.data.select(items=items)
    labels = pd.Index(table["item"]) if "item" in table else table.index.get_level_values(-1)
    if not data.item_ids.isin(labels).any():
        raise DataError(
            f"The table and the fit have no item in common: the table has {format_labels(labels, 4)}, and "
            f"the fit {format_labels(data.item_ids, 4)}. Index the table by the fit's item names."
        )
    try:
        table = validate_anchors(table, data).table
        data = data.select(items=data.item_ids.isin(table.index)).with_items(table[["max_score"]])
        table = table.loc[data.item_ids].rename(columns=lambda name: re.sub("_se$", "_sd", name))
        families = [other.curves.declared_families[k] for k in other.data.item_ids.get_indexer(data.item_ids)]
        free_values = read_fixed_item_values({}, families, data.item_ids, data.max_score)
        free_curves = ItemCurves(data.item_ids, data.max_score, families, families, free_values, {})
        curves = Anchors(table).fix_items(free_curves)
    except ModelError as error:
        raise ModelError(
            f"`link` reads the table as anchors. {error} `convert_item_parameters` converts other "
            "conventions."
        ) from None
    values = {name: np.tile(column, (1 + DRAW_COUNT, 1)) for name, column in curves.fixed_values.items()}
    for source, errors in _draw_errors(table, get_fixable_columns(families, data.max_score), rng).items():
        # The draws are linear in the table's errors, so that the table is read once for each column.
        shifted = table.assign(**{source: table[source] + _FINITE_DIFFERENCE_STEP * errors.any(axis=0)})
        for name, column in Anchors(shifted).fix_items(free_curves).fixed_values.items():
            values[name][1:] += errors * (column - curves.fixed_values[name]) / _FINITE_DIFFERENCE_STEP
    for family in set(families):
        has_family = np.array([entry is family for entry in families])
        for name in values:
            if (parameter := curves.parameter_names[name]) in family.parameters:
                values[name][:, has_family] = values[name][:, has_family].clip(
                    *family.kind(parameter).support
                )
    return TableCalibration(other.fit, values, table_data=data, table_curves=curves)


def _draw_errors(
    table: pd.DataFrame, names: dict[str, Any], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return draws × items for each parameter column among `names` that has errors."""
    names_in_table, shape = [name for name in names if name in table], (DRAW_COUNT, len(table))
    sds = table.reindex(columns=[f"{name}_sd" for name in (*names_in_table, "difficulty")]).astype(float)
    sds = sds.loc[:, ~sds.columns.duplicated()].fillna(0)
    if (is_invalid := ~(sds.ge(0) & sds.lt(np.inf)).all(axis=1)).any():
        raise DataError(
            f"The standard errors of the items {format_labels(table.index[is_invalid])} must be finite and "
            "at least 0, or NaN."
        )
    location_sd = sds["difficulty_sd"].to_numpy()
    errors = {"difficulty": location_sd * rng.standard_normal(shape)}
    for name in names_in_table:
        variance = sds[f"{name}_sd"].to_numpy() ** 2 - location_sd**2 * is_step(name)
        errors.setdefault(name, np.sqrt(variance.clip(min=0)) * rng.standard_normal(shape))
    if steps := list(filter(is_step, names_in_table)):
        # An item's steps share the error of its difficulty, which is their mean.
        has_step = table[steps].notna().to_numpy().T[:, None]
        deviations = np.array([errors[name] for name in steps]) * has_step
        deviations -= (location_sd > 0) * deviations.sum(axis=0) / has_step.sum(axis=0).clip(min=1)
        errors |= dict(zip(steps, deviations + errors["difficulty"], strict=True))
    return {name: errors[name] for name in names_in_table if errors[name].any()}
