"""Checks that reject analyses which the conditioning model omits, because their results would be biased."""

import json
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from bayesirt.errors import ModelError, format_labels, warn
from bayesirt.survey.design import Design
from bayesirt.survey.samples import is_function_of

#: Per-person residuals of the values' location and spread under the conditioning model. Each has a mean
#: square of 1 among the persons with responses, and is 0 for the others.
RESIDUAL_COORDINATES = ("location_residual", "spread_residual")
#: By dimension, an identifier of the call that drew several abilities jointly. Unlike an attribute, a
#: coordinate still differs by dimension after `xarray.concat`.
DRAW_COORDINATE = "draw_id"
#: The probability of rejecting a subset that is independent of ability.
FALSE_POSITIVE_RATE = 0.0005
_MAX_BANDS, _MAX_TURNING_POINTS = 60, 2


def has_conditioning_record(values: object) -> TypeGuard[xr.DataArray]:
    return isinstance(values, xr.DataArray) and "conditioned_on" in values.attrs


def check_joint_draw(value_sets: Sequence[object]) -> None:
    """Raise if some of `value_sets`, which are to be paired, come from different calls or sources."""
    arrays = [values for values in value_sets if isinstance(values, xr.DataArray)]
    if len(value_sets) < 2 or not any(map(has_conditioning_record, arrays)):
        return
    if len(arrays) < len(value_sets) or not all(
        DRAW_COORDINATE in array.coords
        and np.array_equal(array[DRAW_COORDINATE], arrays[0][DRAW_COORDINATE])
        and array.attrs == arrays[0].attrs
        for array in arrays
    ):
        raise ModelError(
            "These sets of values were drawn separately, so their association would be attenuated. Pair only "
            "values that were drawn jointly: the dimensions of one call of `plausible_values`, or a study's "
            "official values."
        )


def check_conditioning(
    values: xr.DataArray,
    persons: pd.DataFrame,
    design: Design,
    columns: Sequence[Any],
    groups: Sequence[np.ndarray],
    cluster_columns: Sequence[Any] = (),
) -> None:
    """Raise unless `values` are valid for an analysis by `columns`. `groups` contains row indices.

    `cluster_columns` define clusters whose variance is estimated.
    """
    _check_value_count(values)
    _check_design(values, design)
    recoded_columns = _check_columns(values, persons, columns)
    # The conditioning model has an effect for each sampling unit.
    has_unit_effects = design.clustered and values.attrs.get("clustered", False)
    if not (has_unit_effects and all(is_function_of(persons[name], design.unit) for name in cluster_columns)):
        recoded_columns += _check_columns(values, persons, cluster_columns)
    is_subset = len(persons) < values.attrs.get("n_persons", 0)
    subsets = [np.arange(len(persons))] if is_subset else []
    # The conditioning model may omit interactions of `columns`, so each of `groups` is tested.
    if len(groups) > 1 and (is_subset or len(columns) > 1):
        subsets += groups
    # The conditioning model also omits functions of a cluster variable, such as a school's type.
    for name in recoded_columns:
        column = persons[name]
        if column.nunique() > _MAX_BANDS and column.dtype.kind in "iufmM":
            column = column.rank() > column.count() / 2
        subsets += column.groupby(pd.factorize(column, use_na_sentinel=False)[0]).indices.values()
    if subsets and set(RESIDUAL_COORDINATES) <= set(values.coords):
        _check_subsets(values, persons.index, design.weight, subsets)


def _check_value_count(values: xr.DataArray) -> None:
    if "pv" not in {*values.dims, *values.coords}:
        raise ModelError(
            "These plausible values were averaged over `pv`, which biases their statistics and errors. Pass "
            "all of them: `estimate` analyses each and pools the results."
        )
    if values.sizes.get("pv") == 1:
        warn("The standard errors from one plausible value omit the imputation variance. Draw at least 5.")


def _check_design(values: xr.DataArray, design: Design) -> None:
    """Raise if the values were drawn without the weights or clusters of `design`."""
    for feature, ignored in (("weighted", "weights"), ("clustered", "clusters")):
        if getattr(design, feature) and not values.attrs.get(feature, True):
            raise ModelError(
                f"These values were drawn without the survey's {ignored}, so its results would be wrong. "
                "Declare it before the fit, or draw them again: "
                f"`{_format_call(values, [], ', data=data.with_survey(survey)')}`."
            )


def _check_columns(values: xr.DataArray, persons: pd.DataFrame, names: Sequence[Any]) -> list[Any]:
    """Raise unless each of `names` was conditioned on or recodes such a column. Return the recodings."""
    conditioned_columns = json.loads(values.attrs["conditioned_on"])
    other_columns = [
        name
        for name in dict.fromkeys(names)
        if name not in conditioned_columns and str(name) not in conditioned_columns
    ]
    conditioned_columns += json.loads(values.attrs.get("cluster_columns", "[]"))
    sources = (
        [name for name in persons.columns if name in conditioned_columns or str(name) in conditioned_columns]
        if other_columns
        else []
    )
    if unknown := [
        name for name in other_columns if not any(_is_recoding(persons[name], persons[s]) for s in sources)
    ]:
        raise ModelError(
            f"These values were not conditioned on {format_labels(unknown)}, so differences by it would be "
            f"too small. Draw them again: `{_format_call(values, unknown)}`."
        )
    return other_columns


def _check_subsets(
    values: xr.DataArray,
    ids: pd.Index,
    weight: np.ndarray,
    subsets: Sequence[np.ndarray],
) -> None:
    """Raise if the weighted mean residual of any of `subsets` differs significantly from 0."""
    rows = values.indexes["person"].get_indexer(ids)
    residuals = np.column_stack(
        [values[name].transpose("person", ...).to_numpy()[rows] for name in RESIDUAL_COORDINATES]
    )
    critical_value = -special.ndtri(FALSE_POSITIVE_RATE / (2 * residuals.shape[1] * len(subsets)))
    for subset in subsets:
        terms, squared_weight = residuals[subset] * weight[subset, None], weight[subset] ** 2
        # Use the maximum of the observed and the expected variance, as the observed one is unstable in small
        # subsets.
        variance = np.maximum(np.sum(terms**2, axis=0), squared_weight @ (residuals[subset] != 0))
        if (is_significant := np.abs(terms.sum(axis=0)) > critical_value * np.sqrt(variance)).any():
            location, table = "", "values.to_pandas()"
            if "dimension" in values[RESIDUAL_COORDINATES[0]].dims:
                labels = values.get_index("dimension")[is_significant.reshape(2, -1).any(axis=0)]
                location, table = f", in the dimension {format_labels(labels)},", "values.drop_attrs()"
            raise ModelError(
                f"These {len(subset):,} persons differ in ability from the others{location} in a way that "
                "the values were not conditioned on, so their statistics would be biased. Put what selects "
                "them in one person column, list it first in `condition_on`, and draw the values again. If "
                f"they are selected by their responses, pass `{table}`, which is not checked."
            )


def _is_recoding(column: pd.Series, source: pd.Series) -> bool:
    """Return whether `column` merges the levels of `source`, bins it, or transforms it smoothly."""
    source_codes, codes = (pd.factorize(series, use_na_sentinel=False)[0] for series in (source, column))
    if len(pd.unique(source_codes * (codes.max() + 1) + codes)) > source_codes.max() + 1:
        return False
    # The functional dependence is trivial if `source` has mostly unique values.
    if 4 * source_codes.max() < len(source):
        return True
    if source.dtype.kind not in "iufmM":
        return False
    order = source.reset_index(drop=True).dropna().sort_values().index
    if codes.max() < _MAX_BANDS:
        return bool(np.count_nonzero(np.diff(codes[order])) <= codes.max() + _MAX_TURNING_POINTS)
    directions = np.sign(np.diff(pd.factorize(column, sort=True)[0][order]))
    return bool(np.count_nonzero(np.diff(directions[directions != 0])) <= _MAX_TURNING_POINTS)


def _format_call(values: xr.DataArray, added_columns: Sequence[Any], options: str = "") -> str:
    conditioned_columns = json.loads(values.attrs["conditioned_on"])
    columns = (
        repr([*conditioned_columns, *added_columns])
        if len(conditioned_columns) <= 12
        else f"[..., {repr(list(added_columns))[1:]}"
    )
    source = values.attrs.get("source", "plausible_values")
    return f"birt.{source}(fit, {values.sizes.get('pv', 1)}, condition_on={columns}{options})"
