"""The longitudinal model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from pandas.api.types import is_list_like

from bayesirt.aliases import ColumnSelector, Label, ParameterValues, Seed
from bayesirt.core.checks import check_clusters, check_items, check_keying
from bayesirt.core.identification import check_anchored_population, check_degrees_of_freedom
from bayesirt.data import Responses, panel
from bayesirt.data.order import compute_times, order_occasions
from bayesirt.errors import DataError, ModelError, format_labels
from bayesirt.families import Family
from bayesirt.formulas import FormulaDesign
from bayesirt.labels import convert_to_list
from bayesirt.latent import ModelData, PersonDesign
from bayesirt.latent.factor_structures import FACTOR_SPECS, STRUCTURES
from bayesirt.latent.growth import GROWTH_FACTORS, GROWTH_SPECS, LinearGrowth, OccasionNormal
from bayesirt.latent.model_data import validate_responses
from bayesirt.measurement import Anchors, ItemCurves, ItemMap, MeasurementModel
from bayesirt.measurement.dimension_assignment import DimensionAssignment
from bayesirt.measurement.factor_loadings import FactorLoadings
from bayesirt.measurement.item_split import ItemSplit
from bayesirt.measurement.occasion_items import OccasionItems
from bayesirt.models.irt import IRT
from bayesirt.models.item_model import ItemModel, check_node_count
from bayesirt.models.longitudinal.identification import check_attendance, check_shared_items
from bayesirt.parameters import Prior
from bayesirt.parameters.settings import broadcast_to_labels
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from bayesirt.results import Fit


class Longitudinal(ItemModel):
    """A longitudinal model: one ability, measured in the same persons on several occasions.

    Each item has the same parameters on all occasions, so the shared items link them. A person's abilities on
    the occasions are jointly normal. Without anchors, the first occasion has mean 0 in the reference group,
    and SD 1 unless the slopes are fixed at 1.

    Parameters
    ----------
    data : Responses
        A row for each person and occasion. Persons may miss occasions. The columns of `groups`, `predictors`
        and any survey must be constant within a person.
    family : str, Family or mapping
        As in `IRT`. The default, "GPCM", is the 2PL on items scored 0 or 1.
    person : name or list of names, optional
        The person columns that identify a person. By default, the ids before `Responses.concat`.
    occasion : name
        The person column of occasions: numbers, dates, numbered labels or an ordered categorical.
    growth : {None, "linear"}
        None gives each occasion a mean and an SD, and each pair of occasions a correlation. "linear" is a
        latent growth curve model: each person has an ``initial`` level and a ``change`` from the first
        occasion to the last and, with three or more occasions, a residual on each.
    times : mapping, optional
        Each occasion's time, for linear growth. By default, the number in its label, or its date in years.
    priors, fixed : mapping, optional
        As in `Multidimensional`, with the occasions as dimensions. Linear growth has "growth_mean",
        "growth_sd", "growth_correlation" and "residual_sd" instead of "mean", "sd" and "correlation".
    nodes : int, optional
        The minimum number of samples for each person with which the integration error is corrected.
    groups, reference, predictors, anchors, monotone, layout, hierarchical_priors
        As in `IRT`. Each group has its own distribution. Each occasion has its own coefficients, or under
        linear growth ``initial`` and ``change`` do.

    Attributes
    ----------
    data : Responses
        A row for each person, with items such as "pre/q1" and the columns that are constant within persons.

    See Also
    --------
    estimate_change : The distribution of change.
    score_change : Each person's change.
    estimate_growth : The growth parameters.
    trend : Change between samples of different persons.

    References
    ----------
    Andersen, E. B. (1985). Estimating latent correlations between repeated testings. *Psychometrika*, 50,
    3-16.

    Examples
    --------
    >>> import numpy as np
    >>> items = {"difficulty": np.linspace(-1.5, 1.5, 12)}
    >>> ability = np.random.default_rng(0).normal(size=300)
    >>> before = birt.simulate_responses("Rasch", items, 300, mean=ability, sd=0.5, seed=1)
    >>> after = birt.simulate_responses("Rasch", items, 300, mean=ability + 0.5, sd=0.5, seed=2)
    >>> data = birt.Responses.concat({0: before, 1: after}, "occasion")
    >>> fit = birt.Longitudinal(data, "Rasch").fit("ml", seed=1)
    >>> fit.population()[["mean", "sd"]].round(1)
               mean   sd
    dimension
    0           0.0  1.1
    1           0.6  1.2
    """

    distribution: OccasionNormal

    def __init__(
        self,
        data: Responses,
        family: str | Family | Mapping[Any, str | Family] = "GPCM",
        *,
        person: ColumnSelector | None = None,
        occasion: Label = "occasion",
        growth: str | None = None,
        times: Mapping[Any, float] | None = None,
        groups: ColumnSelector | None = None,
        reference: Label | None = None,
        predictors: ColumnSelector = (),
        anchors: Fit | pd.DataFrame | Anchors | None = None,
        priors: Mapping[str, Prior] | None = None,
        fixed: Mapping[str, Any] | None = None,
        nodes: int | None = None,
        monotone: bool | None = None,
        layout: PersonDesign | None = None,
        hierarchical_priors: bool | Literal["invariant"] = True,
    ) -> None:
        person = list(person) if is_list_like(person) else person  # type: ignore[arg-type]
        _check_options(person, occasion, growth, times)
        check_node_count(nodes)
        self.person, self.occasion, self.growth, self.nodes = person, occasion, growth, nodes
        self.times = None if times is None else dict(times.items())
        self.reference, self.monotone, self.hierarchical_priors = reference, monotone, hierarchical_priors
        if not panel.is_pivoted(validate_responses(data)):
            data = self._pivot_responses(data, groups, predictors, layout)
        item_codes, item_ids = panel.get_source_codes(data, panel.SOURCE_ITEM)
        occasion_codes, occasions = panel.get_source_codes(data, panel.SOURCE_OCCASION)
        if len(occasions) < 2:
            raise DataError(
                f"{occasion!r} has responses on only the occasion {format_labels(occasions)}. For one "
                "occasion, use birt.IRT."
            )
        # The copies of an item are virtual items of the stacked responses, split by occasion.
        keys = (item_codes * len(occasions) + occasion_codes).tolist()
        split = ItemSplit(item_ids.tolist(), [panel.SOURCE_OCCASION], [], [occasions.tolist()], keys)
        self._stacked = stacked = self._set_design(
            panel.stack_occasions(data, person, occasion),
            family,
            groups,
            predictors,
            anchors,
            layout or PersonDesign.from_responses(data, groups, predictors),
            FormulaDesign([], [], [], [], [], split),
            None,
        )
        if (stacked.max_score[item_codes] > data.max_score).any():
            data = data.with_items(pd.DataFrame({"max_score": stacked.max_score[item_codes]}, data.item_ids))
        occasions = occasions.rename("dimension")
        names = STRUCTURES["correlated"].parameter_names
        specs = GROWTH_SPECS if growth else {name: FACTOR_SPECS[name] for name in names}
        measurement, effects = self._build_measurement(
            stacked, priors, fixed, None, specs, None, GROWTH_FACTORS if growth else occasions
        )
        is_member = occasion_codes[:, None] == np.arange(len(occasions))
        loadings = FactorLoadings(DimensionAssignment(data.item_ids, occasions, is_member))
        defaults = self._list_population_defaults(len(occasions))
        distribution = OccasionNormal.from_settings(
            "correlated", loadings, self.layout, effects, defaults, self.fixed, self.priors
        )
        if growth:
            distribution = LinearGrowth.from_occasions(
                distribution, _validate_times(self.times, occasions), self.fixed, self.priors
            )
        measurement = replace(measurement, item_map=OccasionItems(item_codes, item_ids), loadings=loadings)
        rule = ExpectationPropagation.from_data(data, loadings, nodes)
        super().__init__(data, self._add_invariant_priors(measurement), distribution, rule, effects)
        for parameter in self.parameters:
            parameter.check_prior()

    def simulate(self, parameters: ParameterValues | Fit | None = None, *, seed: Seed = None) -> Responses:
        """Simulate responses as `IRT.simulate` does, with a row for each person and attended occasion."""
        simulated = panel.stack_occasions(super().simulate(parameters, seed=seed), self.person, self.occasion)
        persons, columns = (
            simulated.persons,
            [f"true_ability_{name}" for name in self.distribution.dimensions],
        )
        ability = persons[columns].to_numpy()[np.arange(len(persons)), persons[self.occasion].cat.codes]
        return simulated.with_persons(pd.Series(ability, persons.index, name="true_ability"))

    def check_data(self) -> None:
        stacked, curves, distribution = self._stacked, self._item_curves, self.distribution
        check_items(stacked, MeasurementModel(curves), check_keys=False)
        check_attendance(distribution, self.model_data)
        self._check_scales(ModelData(stacked, self.layout.find_patterns(stacked, [], lambda _: {})), curves)
        check_degrees_of_freedom(self.model_data, self.measurement.virtual_items, self.parameter_count)
        check_clusters(self.model_data, self.layout.labels)

    def get_model_data(self, data: Responses | None) -> ModelData:
        """New persons may have a row for each person and occasion."""
        if data is not None and not panel.is_pivoted(validate_responses(data)):
            data = panel.pivot_occasions(data, self.person, self.occasion, data.grouping(self.occasion))
            if (is_observed := data.category_counts.any(axis=1)).any():
                data = data.select(items=is_observed)
        return super().get_model_data(data)

    def build_occasion_model(self, index: int) -> IRT:
        """Return the marginal model of one occasion's items, which has the same item parameters."""
        curves, distribution = self.measurement.virtual_items, self.distribution
        mask = distribution.factor_loadings.factor_mask[:, index]
        fixed = {name: values[mask] for name, values in curves.fixed_values.items()}
        fixed = {name: values for name, values in fixed.items() if not np.isnan(values).all()}
        for name in ("mean", "sd"):
            values = distribution.get_moment_parameter(name).fixed_values
            fixed[name] = values[index :: len(distribution.dimensions)]
        return IRT(
            self.data.select(items=mask),
            {curves.labels[k]: curves.families[k] for k in np.flatnonzero(mask).tolist()},
            fixed={name: values.tolist() for name, values in fixed.items()},
            monotone=False,
            layout=self.layout,
        )

    def _pivot_responses(
        self,
        data: Responses,
        groups: ColumnSelector | None,
        predictors: ColumnSelector | None,
        layout: PersonDesign | None,
    ) -> Responses:
        pivoted = panel.pivot_occasions(
            data, self.person, self.occasion, order_occasions(data, self.occasion)
        )
        if layout is not None:
            groups, predictors = list(layout.columns), list(layout.predictors.columns)
        for role, selector in (("`groups`", groups), ("`predictors`", predictors)):
            columns = data.columns(convert_to_list(() if selector is None else selector))
            panel.check_constant_columns(data, pivoted.persons, columns, role)
        return pivoted._validate_design()

    def _check_scales(self, model_data: ModelData, curves: ItemCurves) -> None:
        """`model_data` has the stacked responses."""
        stacked, distribution = model_data.data, self.distribution
        codes = model_data.covariates.person_groups * len(distribution.dimensions)
        check_shared_items(distribution, stacked, curves, codes + stacked.grouping(self.occasion)[0])
        check_anchored_population(
            self.model_data, distribution, slice(None, None, len(distribution.dimensions))
        )
        check_keying(
            stacked,
            curves.has_free_parameter,
            curves.is_nominal,
            lambda: IRT(stacked.with_survey(None), "GPCM", groups=self.occasion).estimate_slope_z(),
        )

    def _list_population_defaults(self, occasion_count: int) -> dict[str, np.ndarray]:
        """Return the means and SDs by group and occasion that identify the scale, with NaN for the others."""
        mean, sd = np.full((2, len(self.layout.groups), occasion_count), np.nan)
        reference = self.layout.get_reference_index(self.reference)
        if not self.anchors:
            mean[reference, 0] = 0
            sd[reference, 0] = np.nan if any(family.unit_slope for family in self._families) else 1
        return {"mean": mean, "sd": sd}

    def _get_fixable_item_ids(self) -> pd.Index:
        return self._stacked.item_ids

    def _read_draw(self, draw: xr.Dataset | xr.DataTree) -> dict[str, Any]:
        """Label the item parameters as `fixed` does, without the occasion."""
        values, sources = super()._read_draw(draw), self.data.items[panel.SOURCE_ITEM].to_dict()
        return values | {
            name: column.rename(sources).groupby(level=0).first()
            for name, column in values.items()
            if column.index.name == "item"
        }

    def _read_item_columns(self, table: pd.DataFrame) -> dict[str, Any]:
        return ItemMap().read_table(self._item_curves, table)


def _check_options(person: object, occasion: object, growth: object, times: object) -> None:
    if growth not in (None, "linear"):
        raise ModelError(f'`growth` must be None or "linear", not {growth!r}.')
    if not isinstance(occasion, str | int) or occasion in convert_to_list(person):
        raise ModelError(
            f"`person` and `occasion` must name different person columns, not {person!r} and {occasion!r}."
        )
    if times is not None and not (growth and hasattr(times, "items")):
        raise ModelError(
            '`times` needs growth="linear", and maps each occasion to a number, as in {"pre": 0}.'
        )


def _validate_times(times: Mapping[Any, float] | None, occasions: pd.Index) -> np.ndarray:
    values = (
        compute_times(occasions)
        if times is None
        else broadcast_to_labels("times", times, occasions, "occasion")
    )
    if values is None and len(occasions) == 2:
        return np.arange(2.0)
    if values is None or not (np.isfinite(values).all() and (np.diff(values) > 0).all()):
        raise ModelError(
            f"Linear growth needs an increasing time for each of the occasions {format_labels(occasions)}. "
            f"Give them all, as in times={dict(zip(occasions.tolist(), range(len(occasions)), strict=True))}."
        )
    return values
