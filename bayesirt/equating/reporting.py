"""Linear reporting scales."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, overload

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.aliases import Label, ValueSelector
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.data import Responses
from bayesirt.equating.calibrations import Calibration
from bayesirt.equating.scales import Scale
from bayesirt.equating.trends import Trend
from bayesirt.errors import DataError, ModelError, format_labels, suggest_name
from bayesirt.latent.model_data import validate_responses
from bayesirt.results import Fit
from bayesirt.survey.conditioning_checks import has_conditioning_record
from bayesirt.survey.numeric import validate_finite_numbers
from bayesirt.survey.values import build_value_table
from bayesirt.validation import check_choice

_ORIGINS = ("items", "persons")
_LOGIT_UNIT_MESSAGE = 'Only a Rasch fit, with all slopes 1, has logits for its unit. Use origin="persons".'

type NumberByDimension = float | Mapping[Any, float] | pd.Series


@overload
def reporting_scale(  # type: ignore[overload-overlap]
    source: Trend,
    centre: float = ...,
    unit: float = ...,
    *,
    origin: str | None = ...,
    group: Label = ...,
    mean: float | None = ...,
    sd: float | None = ...,
) -> Trend: ...
@overload
def reporting_scale(
    source: Fit | ValueSelector,
    centre: float = ...,
    unit: float = ...,
    *,
    origin: str | None = ...,
    group: Label = ...,
    mean: NumberByDimension | None = ...,
    sd: NumberByDimension | None = ...,
    data: Responses | None = ...,
) -> Scale: ...
def reporting_scale(
    source: Fit | Trend | ValueSelector,
    centre: float = 500,
    unit: float = 100,
    *,
    origin: str | None = None,
    group: Label | None = None,
    mean: NumberByDimension | None = None,
    sd: NumberByDimension | None = None,
    data: Responses | None = None,
) -> Scale | Trend:
    """Define a linear reporting scale, such as one with a mean of 500 and an SD of 100.

    ``reporting_scale(fit, 0, 1)`` of a Rasch fit is the logit scale on which the item difficulties average 0.

    Parameters
    ----------
    source : Fit, Trend or plausible values
        What defines the scale. Plausible values get the mean `centre` and the SD `unit` in each dimension.
        They may also be named as columns of `data`.
    centre, unit : float
        The origin of the new scale, and its points per logit or per SD, depending on `origin`.
    origin : {"items", "persons"}, optional
        "items" puts the mean difficulty at `centre` and makes a logit `unit` points: the default for Rasch
        fits and trends. "persons" gives a group the mean `centre` and the SD `unit`.
    group : label, optional
        The group or occasion that origin="persons" standardises. By default the fit's reference group, or the
        first.
    mean, sd : float or mapping, optional
        Pass these instead of `centre` and `unit` to imply origin="persons". For plausible values, each may be
        a mapping by dimension.
    data : Responses, optional
        For plausible values: the persons to standardise, with their weights. Select a reference population
        with ``data.select(persons=...)``. Values that were drawn with weights require it.

    Returns
    -------
    Scale or Trend
        For a fit, the transformation to the new scale, with ``apply``, ``items`` and ``population``. For
        plausible values, the same with ``apply`` only. For a trend, the same trend on the new scale.

    See Also
    --------
    Scale : The result.
    Scale.from_constants : A scale with published constants.
    link : The scale of another calibration.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("fims"), "Rasch", groups="country").fit("ml", seed=1)
    >>> scale = birt.reporting_scale(fit, mean=500, sd=100)
    >>> scale.population()[["mean", "sd"]].round(1)
            mean     sd
    group
    AUS    500.0  100.0
    JPN    613.6  141.2
    """
    if isinstance(mean, Mapping | pd.Series) or isinstance(sd, Mapping | pd.Series):
        if not (isinstance(source, xr.DataArray) and "dimension" in source.dims):
            raise ModelError("A mapping in `mean` or `sd` needs plausible values with several dimensions.")
        return _combine_scales(
            {
                label: reporting_scale(
                    source.sel(dimension=label),
                    centre,
                    unit,
                    origin=origin,
                    group=group,
                    mean=_get_dimension_value("mean", mean, label),
                    sd=_get_dimension_value("sd", sd, label),
                    data=data,
                )
                for label in source["dimension"].to_numpy().tolist()
            }
        )
    if mean is not None or sd is not None:
        if origin == "items" or (mean is not None and centre != 500) or (sd is not None and unit != 100):
            raise ModelError("`mean` and `sd` replace `centre`, `unit` and `origin`. Pass only one set.")
        centre, unit, origin = (
            centre if mean is None else mean,
            unit if sd is None else sd,
            origin or "persons",
        )
    if not (isinstance(centre, Real) and isinstance(unit, Real) and np.isfinite(centre + unit) and unit > 0):
        raise ModelError(f"`centre` must be a number and `unit` one above 0, not {centre!r} and {unit!r}.")
    if origin is not None:
        check_choice("origin", origin, _ORIGINS)
    if not isinstance(source, Fit | Trend):
        if origin == "items" or group is not None:
            raise ModelError(
                'origin="items" and `group` need a fit. To standardise the plausible values of one group, '
                "pass data=data.select(persons=...)."
            )
        return _standardise_values(source, centre, unit, data)
    if data is not None:
        raise ModelError(
            "`data` is for plausible values. The scale of a fit or a trend uses its own persons."
        )
    calibration = None if isinstance(source, Trend) else Calibration.from_fit(source)
    use_item_origin = origin == "items" or (
        origin is None and group is None and (not calibration or calibration.is_rasch)
    )
    if use_item_origin and group is not None:
        raise ModelError('`group` requires origin="persons".')
    if calibration:
        means, sds = (
            _compute_item_origin(calibration) if use_item_origin else _get_group_moments(calibration, group)
        )
        return Scale(calibration, np.column_stack([centre - unit * means / sds, unit / sds]))
    assert isinstance(source, Trend)
    if not source.is_rasch and origin == "items":
        raise ModelError(_LOGIT_UNIT_MESSAGE)
    if not use_item_origin:
        table = source.report(by=None, centre=0, unit=1, grade_gain=None, statistics=None, cuts=None).means
        moments = table.iloc[_get_group_index(group, table.index)]
        centre, unit = centre - unit * moments["mean"] / moments["sd"], unit / moments["sd"]
    return source.report(centre=centre, unit=unit)


def _get_dimension_value(name: str, value: NumberByDimension | None, dimension: Label) -> float | None:
    if not isinstance(value, Mapping | pd.Series):
        return value
    if dimension not in value:
        raise ModelError(
            f"`{name}` has {format_labels(list(value.keys()))}, but not the dimension {dimension!r}."
        )
    return value[dimension]


def _combine_scales(scales: Mapping[Any, Scale]) -> Scale:
    return Scale.from_constants(
        {label: scale.shift for label, scale in scales.items()},
        {label: scale.stretch for label, scale in scales.items()},
    )


def _standardise_values(values: object, mean: float, sd: float, data: Responses | None) -> Scale:
    """Return the scale on which `estimate` gives `values` that `mean` and `sd`."""
    if isinstance(values, xr.DataArray) and "dimension" in values.dims:
        labels = values["dimension"].to_numpy().tolist()
        return _combine_scales(
            {x: _standardise_values(values.sel(dimension=x), mean, sd, data) for x in labels}
        )
    is_labelled = isinstance(values, xr.DataArray | pd.DataFrame | pd.Series)
    if not is_labelled and (data is None or not isinstance(values, str | list | tuple | pd.Index)):
        raise ModelError(
            "`reporting_scale` takes a Fit, a Trend, plausible values labelled by person, or their column "
            f"names in `data`, not {type(values).__name__}."
        )
    design = None if data is None else validate_responses(data).design
    if isinstance(values, xr.DataArray):
        if values.attrs.get("weighted") and not (design and design.weighted):
            raise DataError("These values were drawn with sampling weights. Pass their Responses as `data=`.")
        if has_conditioning_record(values) and "pv" not in {*values.dims, *values.coords}:
            raise ModelError(
                "These plausible values were averaged over `pv`, which shrinks their SD. Pass all."
            )
    if data is not None:
        persons = data.persons
    else:
        ids = values.indexes.get("person") if isinstance(values, xr.DataArray) else values.index  # type: ignore[attr-defined]
        persons = pd.DataFrame(index=ids)
    weight = design.weight if design else np.ones(len(persons))
    table = build_value_table(persons[weight > 0], values)
    numbers = validate_finite_numbers(table, "The value", "Exclude those persons from `data`.")
    if len(numbers) < 2 or not np.ptp(numbers, axis=0).all():
        raise DataError("The values do not vary between persons, so they cannot be standardised.")
    proportions = weight[weight > 0] / weight.sum()
    means = proportions @ numbers
    stretch = sd / np.sqrt(proportions @ (numbers - means) ** 2).mean()
    return Scale.from_constants(mean - stretch * means.mean(), stretch)


def _compute_item_origin(calibration: Calibration) -> tuple[np.ndarray, np.ndarray]:
    check_ordered_scores(calibration.fit.model, 'origin="items"')
    if not calibration.is_rasch:
        raise ModelError(_LOGIT_UNIT_MESSAGE)
    mean = calibration.compute_mean_difficulty()
    return mean, np.ones_like(mean)


def _get_group_moments(calibration: Calibration, group: Label) -> tuple[np.ndarray, np.ndarray]:
    model = calibration.fit.model
    if model.distribution.predictor_columns or model.effects.get_terms("sd"):
        raise ModelError(
            "With predictors or effects on the SD, a fit has no marginal mean and SD for a group. Fit the "
            "model without them."
        )
    group_index = _get_group_index(
        model.settings.get("reference") if group is None else group, model.get_labels("mean")
    )
    values = calibration.values
    variance = sum(values[t.sd.name][:, 0] ** 2 for t in model.effects.random_terms if t.target == "mean")
    return values["mean"][:, group_index], np.sqrt(values["sd"][:, group_index] ** 2 + variance)


def _get_group_index(group: Label, labels: pd.Index) -> int:
    if group is not None and group not in labels:
        raise ModelError(f"There is no group {group!r}. {suggest_name(group, labels)}")
    return 0 if group is None else labels.get_loc(group)
