"""The parts of a `CustomModel`, which are all that its saved fit needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
import pymc as pm

from bayesirt.aliases import Label, ParameterValues
from bayesirt.data import Responses
from bayesirt.errors import ModelError
from bayesirt.families import Family
from bayesirt.inference import ModelGraph
from bayesirt.inference.user_graph import UserGraph
from bayesirt.latent import LocationScale, Normal, PersonDesign
from bayesirt.latent.person_normal import PersonNormal
from bayesirt.latent.tabulated import Tabulated
from bayesirt.measurement import ItemCurves, ItemMap, MeasurementModel
from bayesirt.measurement.item_split import ItemSplit
from bayesirt.measurement.tabulated_curves import TabulatedCurves
from bayesirt.models.base import Model
from bayesirt.parameters import PARAMETER_SPECS, Independent, Prior, StartingPoint, Values
from bayesirt.quadrature import Grid, Quadrature
from bayesirt.quadrature.interpolated_grid import build_initial_grid
from bayesirt.results import Fit


class CustomCalibration(Model):
    """The curves and the population of a `CustomModel`, without its PyMC model.

    The parts' own parameters only record which values are constant, and their priors do not apply.

    Parameters
    ----------
    families : list of Family, or None
        By item. None means that the curves and the distribution are tables over `grid`.
    fixed : mapping
        By parameter column, "mean" and "sd": each constant value, and NaN for the others.
    split, representatives
        The virtual items, if parameters differ by group. See `ItemEffects`.
    moment_names : pair of str, optional
        See `PersonNormal`.
    stored_names : mapping
        The names in a DataTree of the variables and dimensions whose own names the user's model has taken.
    description : list of str
        The lines that describe the user's variables.
    """

    has_user_graph = True
    distribution: LocationScale

    def __init__(
        self,
        data: Responses,
        *,
        families: Sequence[Family] | None,
        fixed: Mapping[str, Any],
        grid: Grid | None,
        layout: PersonDesign,
        reference: Label | None,
        split: ItemSplit | None = None,
        representatives: Mapping[str, Any] | None = None,
        moment_names: Sequence[str] | None = None,
        stored_names: Mapping[str, str] | None = None,
        description: Sequence[str] = (),
        priors: Mapping[str, Prior] | None = None,
    ) -> None:
        self.families, self.grid, self.layout, self.reference = families, grid, layout, reference
        self.fixed, self.priors = {name: np.array(values, float) for name, values in fixed.items()}, {}
        self.split, self.representatives = split, representatives
        # A calibration without persons keeps nothing by person, and no name of the user's variables.
        self.moment_names = moment_names if data.n_persons else None
        self.description = list(description) if data.n_persons else []
        if stored_names is not None:
            self.stored_names = stored_names
        measurement = MeasurementModel(self._build_curves(data), split or ItemMap())
        super().__init__(
            data,
            measurement,
            self._build_distribution(data),
            grid or build_initial_grid(data),
            is_quadrature_fixed=grid is not None,
        )

    @property
    def pymc(self) -> pm.Model:
        _raise_missing_graph()

    def get_user_graph(self) -> UserGraph:
        _raise_missing_graph()

    def build_graph(
        self, quadrature: Quadrature | None, start: StartingPoint, with_priors: bool
    ) -> ModelGraph:
        _raise_missing_graph()

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        _raise_missing_graph()

    def draw_prior(self, shape: tuple[int, ...], rng: np.random.Generator) -> dict[str, np.ndarray]:
        _raise_missing_graph()

    def check_data(self) -> None:
        _raise_missing_graph()

    def fix_parameters(self, parameters: ParameterValues | Fit) -> NoReturn:
        raise ModelError("A CustomModel has no `fixed`. Fix variables of its PyMC model with pm.do.")

    def draw_parameters(
        self, parameters: ParameterValues | Fit | None, rng: np.random.Generator
    ) -> tuple[Self, Values]:
        return self, self._draw_values(parameters, rng)

    def _draw_values(self, parameters: object, rng: np.random.Generator) -> Values:
        """Return the variables of a fit that has the same ones."""
        if not isinstance(parameters, Fit):
            _raise_missing_graph()
        for name, variable in self.variables.items():
            if name not in parameters.point or not parameters.model.get_labels(name).equals(variable.labels):
                raise ModelError(
                    f"The fit is another model's: it lacks {name!r}, or has other labels for it."
                )
        return {name: parameters.point[name] for name in self.variables}

    def resolve_symmetry(self, draws: Values, reference: Values | None = None) -> Values:
        # The effect of a reflection on the user's variables is unknown.
        return draws

    def get_stored_variable(self, name: str) -> tuple[str, dict[Any, pd.Index]]:
        stored_name, coords = self._get_default_storage(name)
        renamed = {self.stored_names.get(dim, dim): labels for dim, labels in coords.items()}
        return self.stored_names.get(stored_name, stored_name), {d: v.rename(d) for d, v in renamed.items()}

    def format_description(self) -> Iterator[str]:
        names = dict.fromkeys(family.name for family in self.curves.families)
        columns = ", ".join(map(str, self.layout.columns))
        yield f"{', '.join(names)} items{f', by {columns}' * bool(self.split)}"
        shape = "Normal(mean, sd)" if self.families else "log_weights"
        level = (
            " by person"
            if self.moment_names
            else f" by {columns} ({len(self.layout.groups)} groups)" * bool(columns)
        )
        yield f"θ ~ {shape}{level}"
        yield from (f"  {line}" for line in self.description)

    @cached_property
    def stored_names(self) -> Mapping[str, str]:
        return {}

    def _get_default_storage(self, name: str) -> tuple[str, dict[Any, pd.Index]]:
        if self.families is None and name in ("log_odds", "log_weights"):
            assert self.grid is not None
            scores = pd.RangeIndex(1, self.curves.score_count)
            leading = (
                {"score": scores, "item": self.data.item_ids}
                if name == "log_odds"
                else self._get_default_storage("mean")[1]
            )
            return name, leading | {"node": pd.Index(self.grid.nodes)}
        return super().get_stored_variable(name)

    def _build_curves(self, data: Responses) -> ItemCurves:
        if self.families is None:
            assert self.grid is not None
            return TabulatedCurves.from_responses(data, self.grid.nodes)
        indices = self.split.item_indices if self.split else np.arange(data.n_items)
        families = [self.families[index] for index in indices.tolist()]
        curves = ItemCurves(
            self.split.labels if self.split else data.item_ids,
            data.max_score[indices],
            families,
            families,
            {name: values for name, values in self.fixed.items() if name not in ("mean", "sd")},
            {},
        )
        return replace(
            curves, representatives={n: np.array(v) for n, v in (self.representatives or {}).items()}
        )

    def _build_distribution(self, data: Responses) -> LocationScale:
        mean, sd = (
            Independent.from_spec(name, PARAMETER_SPECS[name], {}, self.fixed[name], self.layout.labels)
            for name in ("mean", "sd")
        )
        if self.families is None:
            assert self.grid is not None
            return Tabulated(self.layout, mean, sd, nodes=self.grid.nodes)
        if self.moment_names:
            return PersonNormal(self.layout, mean, sd, data=data, moment_names=self.moment_names)
        return Normal(self.layout, mean, sd)


def _raise_missing_graph() -> NoReturn:
    raise ModelError(
        "This needs the PyMC model, and a saved fit of a CustomModel holds only its draws. Build the model "
        "again, and use birt.Fit(birt.CustomModel(pymc_model), fit.idata)."
    )
