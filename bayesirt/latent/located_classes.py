"""Latent classes as ordered points on one ability scale."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt

from bayesirt.errors import ModelError
from bayesirt.latent.class_shares import ClassShares, read_class_values
from bayesirt.latent.classes import ClassDistribution
from bayesirt.latent.model_data import ModelData
from bayesirt.measurement import ItemTensors, MeasurementModel
from bayesirt.parameters import (
    PARAMETER_SPECS,
    GraphContext,
    GraphDeclaration,
    Independent,
    ParameterSpec,
    Prior,
    ReportedVariable,
    StartingPoint,
    Tensor,
    Tensors,
    Values,
)
from bayesirt.parameters.settings import broadcast_to_labels
from bayesirt.parameters.sources import ParameterSource, read_given_values

SPACING_SPEC = ParameterSpec(Prior("Gamma", alpha=2, beta=1), 1.0, (0, np.inf), (0, 40))
#: A larger ML estimate of a spacing is treated as infinite.
MAX_FINITE_SPACING = 10.0


@dataclass(frozen=True, eq=False)
class LocatedClasses(ClassDistribution):
    """`spacing` has the differences between adjacent locations.

    `origin` is the mean of the locations over the persons or, if `has_fixed_locations`, the first location.
    """

    spacing: Independent
    origin: Independent
    has_fixed_locations: bool

    is_ordered = True

    @classmethod
    def from_settings(
        cls,
        shares: ClassShares,
        start_count: int,
        fixed: Mapping[str, Any],
        priors: Mapping[str, Prior],
        has_fixed_item: bool,
    ) -> Self:
        """By default the mean is 0, or free if `has_fixed_item`, as that item identifies the scale."""
        labels, groups = shares.labels, shares.design.labels
        location = read_class_values("location", fixed, labels)
        if (np.diff(location) <= 0).any():
            raise ModelError(f"The locations must increase from class to class, unlike {location.tolist()}.")
        mean = broadcast_to_labels("mean", fixed.get("mean", None if has_fixed_item else 0), groups, "group")
        has_fixed_locations = not np.isnan(location).any()
        spacing = Independent.from_spec(
            "spacing", SPACING_SPEC, priors, np.diff(location), labels, label_subset=np.arange(1, len(labels))
        )
        origin = Independent.from_spec(
            "mean", PARAMETER_SPECS["mean"], priors, location[:1] if has_fixed_locations else mean, groups
        )
        return cls(shares, start_count, spacing, origin, has_fixed_locations)

    @property
    def parameters(self) -> dict[str, Independent]:
        return self.shares.parameters | {"spacing": self.spacing, "mean": self.origin}

    def describe_variables(self, measurement: MeasurementModel) -> dict[str, ReportedVariable]:
        is_sd_free, groups = self.shares.has_free_value or bool(self.spacing.free_count), self.design.labels
        is_origin_free = bool(self.origin.free_count)
        is_location_free = not self.has_fixed_locations and (is_sd_free or is_origin_free)
        return self.shares.describe_variables() | {
            "location": ReportedVariable(self.class_labels, is_location_free),
            "mean": ReportedVariable(groups, is_origin_free or (is_sd_free and self.has_fixed_locations)),
            "sd": ReportedVariable(groups, is_sd_free, PARAMETER_SPECS["sd"].support),
        }

    def get_parameter_values(self, values: Values) -> dict[str, np.ndarray]:
        spacing = np.diff(values["location"])
        return super().get_parameter_values(values) | {"spacing": spacing, "mean": values["mean"]}

    def declare_inputs(self, declaration: GraphDeclaration, model_data: ModelData) -> None:
        super().declare_inputs(declaration, model_data)
        declaration.add_inputs("locations", is_centred=float(not self.has_fixed_locations))

    def add_variables(
        self, context: GraphContext, model_data: ModelData, items: ItemTensors
    ) -> dict[str, Tensor]:
        return self._build_tensors(context)

    def list_sources(self, context: GraphContext, start: StartingPoint) -> list[ParameterSource]:
        sources = self.shares.list_sources(start)
        if not self.has_fixed_locations:
            sources.append(ParameterSource.from_parameters("mean", [self.origin], start))

        def build_locations(spacing: Tensor, values: Tensors) -> Tensor:
            given = {self.spacing.variable_name: spacing} | read_given_values(sources, values)
            if self.has_fixed_locations:
                return self.origin.fixed_values + pt.concatenate([pt.zeros(1), spacing]).cumsum()
            return self._build_tensors(replace(context, given=given))["location"]

        conversions = build_locations, lambda location, _: pt.diff(location)
        return [*sources, ParameterSource.from_parameters("location", [self.spacing], start, *conversions)]

    def _build_tensors(self, context: GraphContext) -> dict[str, Tensor]:
        tensors, is_centred = self.shares.add_variables(context), context.inputs["locations.is_centred"]
        spacing, origin = self.spacing.add_variable(context), self.origin.add_variable(context)
        offset = pt.concatenate([pt.zeros(1), spacing]).cumsum()
        mean_offset = pt.sum(tensors["share"] * offset)
        return tensors | {
            "location": origin.sum() + offset - is_centred * mean_offset,
            "mean": origin + (1 - is_centred) * mean_offset,
            "sd": pt.sqrt(pt.sum(tensors["share"] * (offset - mean_offset) ** 2, keepdims=True)),
        }

    def build_curve_abilities(self, tensors: Tensors, standard_nodes: Tensor) -> Tensor:
        return tensors["location"]

    def compute_curve_abilities(self, values: Values, standard_nodes: np.ndarray) -> np.ndarray:
        return values["location"]

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        log_priors = super().compute_log_priors(values)
        if "spacing" in log_priors:
            log_priors["location"] = np.insert(log_priors.pop("spacing"), 0, 0.0, axis=-1)
        return log_priors

    def format_description(self) -> Iterator[str]:
        yield "θ = location[class], each a spacing above the last"
        yield from super().format_description()

    def _draw_curve_abilities(
        self, values: Values, class_index: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return values["location"][class_index]
