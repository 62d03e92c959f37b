"""A fit's abilities, items and groups on another scale."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesirt.aliases import Label, PersonValues
from bayesirt.core.requirements import check_ordered_scores
from bayesirt.display import format_ascii
from bayesirt.equating.calibrations import DRAW_COUNT, Calibration
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.intervals import Columns, Interval
from bayesirt.measurement.columns import is_gap

_LOCATION_COLUMNS, _DISPERSION_COLUMNS = (
    ("ability", "ability_lower", "ability_upper"),
    ("ability_sd", "increase"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Scale:
    """The linear transformation ``stretch·θ + shift`` from one ability scale to another.

    `reporting_scale` and `Scale.from_constants` create one. A scale that is defined from a fit has constants
    for each draw, so its tables include the uncertainty of the transformation.

    See Also
    --------
    reporting_scale : Define a scale.
    Link : The transformation between two calibrations.

    Examples
    --------
    >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
    >>> scale = birt.reporting_scale(fit, 500, 100)
    >>> scale.items()["difficulty"].round(1).tolist()
    [445.9, 553.6, 486.6, 580.5, 433.4]
    """

    _calibration: Calibration | None
    _coefficients: np.ndarray
    #: The part of the link error of the shift and the stretch that the draws do not include.
    _link_se: tuple[float, float] = field(default=(0.0, 0.0), kw_only=True)

    @staticmethod
    def from_constants(
        shift: float | Mapping[Any, float] | pd.Series, stretch: float | Mapping[Any, float] | pd.Series
    ) -> Scale:
        """Create the scale ``stretch·θ + shift`` from published constants, which are treated as exact.

        Parameters
        ----------
        shift, stretch : float, or mapping by dimension
            The additive and the multiplicative constant. `stretch` must be above 0.

        Returns
        -------
        Scale
            It supports `apply`, but has no items or population.

        Examples
        --------
        >>> birt.Scale.from_constants(500, 100).apply([-1, 0, 2]).tolist()
        [400.0, 500.0, 700.0]
        """
        constants = {"shift": shift, "stretch": stretch}
        by_dimension = {name: dict(x.items()) for name, x in constants.items() if hasattr(x, "items")}
        if labels := list(dict.fromkeys(label for mapping in by_dimension.values() for label in mapping)):
            if any(len(mapping) < len(labels) for mapping in by_dimension.values()):
                raise ModelError(
                    f"`shift` and `stretch` must both have the dimensions {format_labels(labels)}."
                )
            scales = {
                label: Scale.from_constants(
                    **constants | {name: x[label] for name, x in by_dimension.items()}
                )
                for label in labels
            }
            return ScaleByDimension(None, np.empty((0, 2)), scales)
        if not (
            isinstance(shift, Real)
            and isinstance(stretch, Real)
            and np.isfinite(float(shift) + float(stretch))
            and float(stretch) > 0
        ):
            raise ModelError(
                f"`shift` must be a number and `stretch` one above 0, not {shift!r} and {stretch!r}."
            )
        return Scale(None, np.tile(np.array([shift, stretch], float), (1 + DRAW_COUNT, 1)))

    def __repr__(self) -> str:
        return f"<Scale: {self._equation}>"

    __str__ = format_ascii

    @property
    def shift(self) -> float:
        """The additive constant: the value on this scale at θ = 0."""
        return float(self._coefficients[0, 0])

    @property
    def stretch(self) -> float:
        """The multiplicative constant: the points on this scale for one unit of θ."""
        return float(self._coefficients[0, 1])

    @property
    def draws(self) -> xr.Dataset:
        """``shift`` and ``stretch`` under 1,000 draws of the items."""
        shift, stretch = ((("chain", "draw"), values[None]) for values in self._coefficients[1:].T)
        return xr.Dataset({"shift": shift, "stretch": stretch})

    def apply(self, values: PersonValues) -> Any:  # noqa: ANN401 (the type depends on `values`)
        """Transform abilities from the original scale to this one.

        Parameters
        ----------
        values : number, array, Series, DataFrame or DataArray
            The abilities. Plausible values keep their record of conditioning. In a table from `abilities` or
            `score_table`, the abilities and their uncertainty are transformed, and the other columns are
            unchanged.

        Returns
        -------
        number, array, Series, DataFrame or DataArray
            The transformed values, under the same labels.

        Examples
        --------
        >>> fit = birt.IRT(birt.datasets.load("lsat"), "Rasch").fit("ml", seed=1)
        >>> scale = birt.Scale.from_constants(500, 100)
        >>> scale.apply(birt.abilities(fit))[["ability", "ability_sd"]].head(1).round(1)
                ability  ability_sd
        person
        1         307.4        71.2
        """
        if isinstance(values, pd.DataFrame) and "ability" in values:
            transformed = {name: self.apply(values[name]) for name in _LOCATION_COLUMNS if name in values}
            return values.assign(
                **transformed,
                **{name: self.stretch * values[name] for name in _DISPERSION_COLUMNS if name in values},
            )
        if isinstance(values, pd.DataFrame) and {"difficulty", "intercept", "sd"} & set(values):
            raise ModelError("`apply` takes abilities. For parameters, use `.items()` or `.population()`.")
        if isinstance(values, xr.DataArray):
            return values.copy(data=self.apply(values.to_numpy()))
        numbers = values if isinstance(values, pd.Series | pd.DataFrame) else np.asarray(values, float)
        return self.stretch * numbers + self.shift

    def items(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Summarise the item parameters on this scale, transforming each draw.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            Like `Fit.items`. Difficulties and steps are in points of this scale, and slopes are per point.
        """
        calibration = self._get_calibration()
        check_ordered_scores(calibration.fit.model, "Rescaling the items")
        fit, values = calibration.fit, calibration.values
        if len(item_ids := calibration.data.item_ids[~calibration.has_location]):
            raise ModelError(
                f"The curves of {format_labels(item_ids)} are not in their family "
                "after rescaling. Transform the abilities with `.apply` instead."
            )
        shift, stretch = np.hsplit(self._coefficients, 2)
        transformed = {name: values[name] for name in fit.get_names("item") if not is_gap(name)}
        transformed["slope"] = values["slope"] / stretch
        transformed["intercept"] = values["intercept"] - transformed["slope"] * shift
        ratio_names = [name for name in transformed if fit.model.variables[name].is_item_location]
        transformed |= {name: stretch * values[name] + shift for name in ratio_names}
        table = self._build_table(
            transformed, ci_prob, ratio_names if "slope" in fit.idata["posterior"] else []
        )
        table = fit.model.measurement.item_map.format_table(table)
        # Values that an empty category leaves without an estimate or a standard error stay NaN on every
        # scale.
        return table.mask(fit.items().isna().reindex(columns=table.columns, fill_value=False))

    def population(self, *, ci_prob: float | None = None) -> pd.DataFrame:
        """Summarise the distribution of ability on this scale, transforming each draw.

        Parameters
        ----------
        ci_prob : float, optional
            The probability of the intervals. By default, ArviZ's ``rcParams["stats.ci_prob"]``.

        Returns
        -------
        DataFrame
            Like `Fit.population`. Its errors include any link error.
        """
        values = self._get_calibration().values
        # A fixed seed gives the same table on every call.
        noise = np.random.default_rng(0).standard_normal((len(self._coefficients) - 1, 2))
        coefficients = (
            self._coefficients
            + np.vstack([[0, 0], (noise - noise.mean(axis=0)) / noise.std(axis=0)]) * self._link_se
        )
        shift, stretch = np.hsplit(coefficients, 2)
        return self._build_table(
            {"mean": stretch * values["mean"] + shift, "sd": stretch * values["sd"]}, ci_prob, []
        )

    @property
    def _equation(self) -> str:
        return f"{self.stretch:.4g}·θ {'+−'[self.shift < 0]} {abs(self.shift):.4g}"

    def _get_calibration(self) -> Calibration:
        if self._calibration is None:
            raise ModelError(
                "This scale does not start from a fit, so it has no items or population. Transform abilities "
                "with `.apply`."
            )
        return self._calibration

    def _build_table(
        self, transformed: Columns, ci_prob: float | None, ratio_names: list[str]
    ) -> pd.DataFrame:
        fit, interval = self._get_calibration().fit, Interval.from_probability(ci_prob)
        columns: Columns = {}
        for name, values in transformed.items():
            columns |= interval.summarise_draws(name, values[1:], name in ratio_names)
            if fit.is_optimum or name not in ratio_names:
                columns[name] = values[0]
        labels = fit.model.get_labels(next(iter(transformed)))
        return interval.build_table(columns, labels, method=fit.method, weighted=fit.weighted)


@dataclass(frozen=True, eq=False, repr=False)
class ScaleByDimension(Scale):
    """A `Scale` for each dimension. `shift` and `stretch` are Series by dimension."""

    _scales: Mapping[Any, Scale]

    @property
    def shift(self) -> pd.Series:
        return pd.Series([scale.shift for scale in self._scales.values()], self._labels, name="shift")

    @property
    def stretch(self) -> pd.Series:
        return pd.Series([scale.stretch for scale in self._scales.values()], self._labels, name="stretch")

    @property
    def draws(self) -> xr.Dataset:
        return xr.concat([scale.draws for scale in self._scales.values()], self._labels)

    def apply(self, values: PersonValues) -> Any:  # noqa: ANN401 (the type depends on `values`)
        """Transform abilities that have the coordinate or index level ``dimension``."""
        if isinstance(values, xr.DataArray) and "dimension" in values.coords:
            labels = values["dimension"].reset_coords(drop=True)
            indices = self._find_indices(labels.to_numpy().ravel()).reshape(labels.shape)
            shift, stretch = (
                labels.copy(data=x.to_numpy()[indices]).variable for x in (self.shift, self.stretch)
            )
            return values.copy(data=(values.variable * stretch + shift).to_numpy())
        if isinstance(values, pd.Series | pd.DataFrame) and "dimension" in values.index.names:
            indices = self._find_indices(values.index.get_level_values("dimension"))
            parts = [scale.apply(values[indices == k]) for k, scale in enumerate(self._scales.values())]
            return pd.concat(parts).iloc[np.argsort(np.argsort(indices, kind="stable"))]
        raise DataError(
            f"This scale differs between {format_labels(self._labels)}, so `values` needs a coordinate or an "
            "index level named 'dimension'."
        )

    @property
    def _labels(self) -> pd.Index:
        return pd.Index(list(self._scales), name="dimension")

    @property
    def _equation(self) -> str:
        return "; ".join(f"{label}: {scale._equation}" for label, scale in self._scales.items())

    def _find_indices(self, labels: np.ndarray | pd.Index) -> np.ndarray:
        indices = self._labels.get_indexer(labels)
        if (indices < 0).any():
            raise DataError(
                f"This scale has the dimensions {format_labels(self._labels)}, and not "
                f"{format_labels(pd.unique(labels[indices < 0]))}."
            )
        return indices


def select_dimension_scale(scale: Scale | None, dimension: Label | None) -> Scale | None:
    """Return the part of `scale` for `dimension`, which is None for a unidimensional fit."""
    if not isinstance(scale, ScaleByDimension):
        return scale
    if dimension is None:
        raise ModelError(
            f"`scale` differs between the dimensions {format_labels(scale._labels)}, but the fit has one "
            "ability. Pass a scale with one shift and one stretch."
        )
    return list(scale._scales.values())[scale._find_indices(pd.Index([dimension]))[0]]
