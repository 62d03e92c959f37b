"""Latent classes with class-specific items, and a normal or constant ability within each class."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from scipy.optimize import linear_sum_assignment
from scipy.special import expit

from bayesirt.errors import ModelError
from bayesirt.latent.class_shares import ClassShares
from bayesirt.latent.classes import ClassDistribution
from bayesirt.latent.model_data import ModelData
from bayesirt.measurement import ItemCurves, ItemTensors, MeasurementModel
from bayesirt.measurement.class_items import CLASS_LOCATION, ClassItems
from bayesirt.parameters import (
    PARAMETER_SPECS,
    GraphContext,
    Independent,
    Prior,
    ReportedVariable,
    StartingPoint,
    Tensor,
    Tensors,
    Values,
)
from bayesirt.parameters.settings import broadcast_to_labels
from bayesirt.parameters.sources import ParameterSource


@dataclass(frozen=True, eq=False)
class NormalMixture(ClassDistribution):
    """θ ~ Normal(location[class], sd[class]), or θ = location[class] if `sd` is None.

    The locations are functions of the `ClassItems`, whose curves take θ − location.
    """

    sd: Independent | None = None

    is_ordered = False

    @classmethod
    def from_settings(
        cls, shares: ClassShares, start_count: int, fixed: Mapping[str, Any], priors: Mapping[str, Prior]
    ) -> Self:
        """Return the mixture with an SD for each class."""
        values = broadcast_to_labels("sd", fixed.get("sd"), shares.labels, "class")
        if (values < 0).any():
            raise ModelError(f"The sd of a class cannot be below zero, unlike {values.tolist()}.")
        sd = Independent.from_spec("sd", PARAMETER_SPECS["sd"], priors, values, shares.labels)
        return cls(shares, start_count, sd)

    @property
    def parameters(self) -> dict[str, Independent]:
        return self.shares.parameters | ({"sd": self.sd} if self.sd else {})

    def describe_variables(self, measurement: MeasurementModel) -> dict[str, ReportedVariable]:
        location = ReportedVariable(self.class_labels, bool(measurement.has_free_parameter.any()))
        variables = self.shares.describe_variables() | {"location": location}
        return variables | ({"sd": self.sd.describe_variable()} if self.sd else {})

    def get_parameter_values(self, values: Values) -> dict[str, np.ndarray]:
        return super().get_parameter_values(values) | ({"sd": values["sd"]} if self.sd else {})

    def get_class_sds(self, values: Values) -> np.ndarray:
        return values["sd"] if self.sd else super().get_class_sds(values)

    def add_variables(
        self, context: GraphContext, model_data: ModelData, items: ItemTensors
    ) -> dict[str, Tensor]:
        tensors = self.shares.add_variables(context) | {"location": items.variables[CLASS_LOCATION]}
        return tensors | ({"sd": self.sd.add_variable(context)} if self.sd else {})

    def list_sources(self, context: GraphContext, start: StartingPoint) -> list[ParameterSource]:
        sources = self.shares.list_sources(start)
        return [*sources, ParameterSource.from_parameters("sd", [self.sd], start)] if self.sd else sources

    def build_curve_abilities(self, tensors: Tensors, standard_nodes: Tensor) -> Tensor:
        return tensors["sd"][:, None] * standard_nodes if self.sd else pt.zeros((len(self.class_labels), 1))

    def compute_curve_abilities(self, values: Values, standard_nodes: np.ndarray) -> np.ndarray:
        return np.outer(self.get_class_sds(values), standard_nodes)

    def resolve_symmetry(
        self, measurement: MeasurementModel, draws: Values, reference: Values | None
    ) -> Values:
        """Sort the classes by location, or match them to `reference` by their items, which differ more."""
        item_map, class_count = measurement.item_map, len(self.class_labels)
        if not (isinstance(item_map, ClassItems) and self._is_exchangeable(measurement.virtual_items)):
            return draws
        if reference is None:
            order = np.argsort(draws["location"])
        else:
            profiles, reference_profiles = (
                expit(item_map.stack_classes(values, "intercept")) for values in (draws, reference)
            )
            similarities = (profiles @ reference_profiles.T).reshape(-1, class_count, class_count)
            assignments = [linear_sum_assignment(matrix.T, maximize=True)[1] for matrix in similarities]
            order = np.reshape(assignments, profiles.shape[:-1])
        permuted = {
            name: np.take_along_axis(draws[name], order, axis=-1)
            if variable.labels.name == "class"
            else self.shares.permute_coefficients(draws[name], order)
            for name, variable in self.describe_variables(measurement).items()
        }
        return {**draws, **permuted, **item_map.permute_classes(draws, order)}

    def format_description(self) -> Iterator[str]:
        yield "θ ~ Normal(location[class], sd[class])" if self.sd else "θ = location[class]"
        yield from super().format_description()

    def _draw_curve_abilities(
        self, values: Values, class_index: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return rng.normal(0, self.get_class_sds(values)[class_index])

    def _is_exchangeable(self, curves: ItemCurves) -> bool:
        """Return whether no fixed value distinguishes one class from another."""
        return (
            not self.shares.has_fixed_value
            and (self.sd is None or len(np.unique(self.sd.fixed_values)) == 1)
            and all(np.isnan(values).all() for name, values in curves.fixed_values.items() if name != "slope")
        )
