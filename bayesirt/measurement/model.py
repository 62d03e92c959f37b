"""The probability of each response, given a person's abilities and class."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pytensor.tensor as pt

from bayesirt.errors import ModelError
from bayesirt.measurement.anchors import Anchors
from bayesirt.measurement.cell_curves import compute_cell_log_probabilities
from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.measurement.item_map import ItemMap
from bayesirt.measurement.loadings import Loadings
from bayesirt.parameters import (
    GraphContext,
    GraphDeclaration,
    Independent,
    ReportedVariable,
    Tensor,
    Tensors,
    Values,
)
from bayesirt.parameters.stack import concatenate_vectors


class ItemTensors(NamedTuple):
    """Each block's arguments, and the variables of the curves and the loadings by name."""

    arguments: Sequence[Tensors]
    variables: Tensors


@dataclass(frozen=True, eq=False)
class MeasurementModel:
    """The curves of the virtual items, how they map to the data's items, and how abilities enter them."""

    virtual_items: ItemCurves
    item_map: ItemMap = field(default_factory=ItemMap)
    loadings: Loadings = field(default_factory=Loadings)
    #: The source of fixed values that are estimates themselves.
    anchors: Anchors | None = None

    @property
    def curves(self) -> ItemCurves:
        """The curves, for an analysis that needs exactly one for each item, on one ability."""
        self.check_one_curve()
        self.check_unidimensional()
        return self.virtual_items

    def check_one_curve(self) -> None:
        if not self.item_map.has_one_curve:
            raise ModelError(
                "This needs one curve for each item, and in this model each class has its own. Use "
                "birt.classify and birt.class_profiles, or fit birt.MixtureRasch or birt.IRT."
            )

    def check_unidimensional(self) -> None:
        if not self.loadings.is_unidimensional:
            raise ModelError(
                "This needs a model with one ability, and this model has several. Pass one dimension, "
                "birt.select_dimension(fit, name), or fit the one-factor model, fit.model.one_factor()."
            )

    @property
    def score_count(self) -> int:
        return self.virtual_items.score_count

    @property
    def has_free_parameter(self) -> np.ndarray:
        """A mask of the data's items that have any free value."""
        return self.virtual_items.has_free_parameter.reshape(self.item_map.copy_count, -1).any(axis=0)

    @property
    def slope_codes(self) -> np.ndarray | None:
        """`ItemCurves.slope_codes`, or None if sum scores are not sufficient for abilities and classes."""
        has_one_curve = self.item_map.has_one_curve and self.loadings.is_unidimensional
        return self.virtual_items.slope_codes if has_one_curve else None

    @property
    def parameters(self) -> list[Independent]:
        return [*self.virtual_items.parameters, *self.loadings.parameters]

    @cached_property
    def variables(self) -> dict[str, ReportedVariable]:
        return self.item_map.describe_variables(self.virtual_items) | self.loadings.variables

    @property
    def has_uncertain_anchors(self) -> bool:
        return self.anchors is not None and bool(self.anchors.draws)

    def with_curves(self, curves: ItemCurves) -> Self:
        """Return the model with other curves, whose fixed values count as exact."""
        return replace(self, virtual_items=curves, anchors=None)

    def iterate_anchor_draws(self) -> Iterator[Self]:
        """Yield this model with the anchors fixed at each of their draws."""
        yield from map(
            self.with_curves, self.anchors.iterate_curves(self.virtual_items) if self.anchors else ()
        )

    def declare_inputs(self, declaration: GraphDeclaration) -> None:
        # A map with one curve for each item of the recoded responses does not change the graph.
        map_key = None if self.item_map.has_one_curve else type(self.item_map)
        declaration.cache_key += [str(map_key), self.item_map.copy_count, str(type(self.loadings))]
        self.item_map.declare_inputs(declaration, self.virtual_items)
        self.loadings.declare_inputs(declaration)

    def add_variables(self, context: GraphContext) -> ItemTensors:
        """Add the free variables to the PyMC model in context."""
        # The intercepts' prior may depend on the further slopes.
        slopes = {p.name: p.add_variable(context) for p in self.loadings.parameters}
        given = {p.variable_name: slopes[p.name] for p in self.loadings.parameters}
        context = replace(context, slopes=slopes, given={**context.given, **given})
        return self._add_loadings(context, self.virtual_items.add_variables(context))

    def build_item_tensors(self, context: GraphContext, variables: Tensors) -> ItemTensors:
        """As `add_variables`, from the reported `variables` that `ItemMap.locate_columns` lists."""
        curves, parts = self.virtual_items, defaultdict(list)
        for name, (column, _) in self.item_map.locate_columns(curves).items():
            parts[column].append(variables[name])
        columns = {
            name: concatenate_vectors(parts[name])
            if name in parts
            else pt.constant(curves.fixed_values[name])
            for name in curves.is_free
        }
        return self._add_loadings(context, curves.build_arguments(columns))

    def build_log_table(self, context: GraphContext, items: ItemTensors, abilities: Tensor) -> Tensor:
        """Return the kernel's table: a row for each score and item, and a column for each node.

        `abilities` is a vector of nodes, or has a row of nodes for each dimension or class.
        """
        theta = self.loadings.build_item_abilities(items.variables, abilities)
        return self.build_item_log_table(context, items, theta)

    def build_item_log_table(self, context: GraphContext, items: ItemTensors, theta: Tensor) -> Tensor:
        """As `build_log_table`, from the θ of the curves: a vector of nodes, or a row for each item."""
        arguments = items.arguments
        if "is_composite" in items.variables:
            arguments = self.virtual_items.reset_slopes(context, arguments, items.variables["is_composite"])
        return self.item_map.build_log_table(context, self.virtual_items, arguments, theta)

    def compute_log_table(self, values: Values, abilities: np.ndarray) -> np.ndarray:
        """As `build_log_table`, for one draw."""
        return self.compute_item_log_table(values, self.loadings.compute_item_abilities(values, abilities))

    def compute_item_log_table(self, values: Values, theta: np.ndarray) -> np.ndarray:
        """As `build_item_log_table`, for one draw."""
        values = self.loadings.compute_curve_values(values)
        return self.item_map.compute_log_table(self.virtual_items, values, theta)

    def compute_response_log_probabilities(
        self, values: Values, item: np.ndarray, abilities: np.ndarray, class_index: np.ndarray | None = None
    ) -> np.ndarray:
        """Return scores × responses. The last axis of each argument after `values` runs over responses."""
        curves, copy_count = self.virtual_items, self.item_map.copy_count
        theta = self.loadings.compute_item_abilities(values, abilities, item)
        values = self.loadings.compute_curve_values(values)
        if class_index is not None and copy_count > 1:
            item = item + len(curves.labels) // copy_count * class_index
        return compute_cell_log_probabilities(
            curves, self.item_map.get_curve_values(curves, values), theta, item
        )

    def compute_log_priors(self, values: Values) -> dict[str, np.ndarray]:
        return self.item_map.compute_log_priors(self.virtual_items, values) | {
            parameter.name: parameter.compute_log_prior(values[parameter.name], values)
            for parameter in self.loadings.parameters
            if parameter.free_count
        }

    def format_description(self) -> Iterator[str]:
        yield from self.item_map.format_description(self.virtual_items)
        yield from self.loadings.format_description()

    def _add_loadings(self, context: GraphContext, arguments: Sequence[Tensors]) -> ItemTensors:
        columns = self.item_map.build_reported_variables(context, self.virtual_items, arguments)
        return ItemTensors(arguments, columns | self.loadings.add_variables(context, columns))
