"""Loadings under which each item's θ is a weighted sum of several factors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from bayesirt.families import is_built_in
from bayesirt.labels import find_first_rows, join_labels
from bayesirt.measurement.columns import is_slope
from bayesirt.measurement.dimension_assignment import DimensionAssignment
from bayesirt.measurement.item_curves import ItemCurves
from bayesirt.measurement.loadings import Loadings
from bayesirt.parameters import (
    PARAMETER_SPECS,
    GraphContext,
    GraphDeclaration,
    Independent,
    Prior,
    ReportedVariable,
    Tensor,
    Tensors,
    Values,
)
from bayesirt.parameters.settings import broadcast_to_labels
from bayesirt.parameters.slope_layout import SlopeLayout

LOADING_SPECS = {
    # Reflecting the general factor leaves a specific slope unchanged, so it has no `reflection_point`.
    "specific_slope": replace(
        PARAMETER_SPECS["slope"], prior=Prior("Normal", mu=0.5, sigma=1), start=0.6, reflection_point=None
    ),
    "cross_slope": PARAMETER_SPECS["slope"],
}
# Slopes are clipped to this magnitude, so that one outlier does not determine a factor's sign.
_MAX_SLOPE = 3


class ItemBlocks(NamedTuple):
    """The sets of items that have the same θ: each item's block, and each block's first item."""

    codes: np.ndarray
    first_items: np.ndarray


@dataclass(frozen=True, eq=False)
class FactorLoadings(Loadings):
    """`slope` applies to an item's main factor: the general factor if any, or else its first dimension.

    `further_slopes` has the slopes on its other factors. Without it, those factors share `slope`. An item
    with several slopes is composite: its θ is the sum of slope·factor, and its curve has the slope 1.
    """

    assignment: DimensionAssignment
    #: 1 if a general factor precedes the dimensions, and otherwise 0.
    general_count: int = 0
    further_slopes: Independent | None = None
    #: By item, the fixed `slope`, or NaN if it varies.
    fixed_slopes: np.ndarray | None = None

    def with_further_slopes(
        self, name: str, curves: ItemCurves, item_ids: pd.Index, fixed: Mapping[str, Any]
    ) -> Self:
        """Add the parameter `name` of `LOADING_SPECS`. `item_ids` has the data's item of each virtual item.

        The slopes are free, but equal `slope` in a family with unit slopes.
        """
        item, factor = self._locate_further_slopes(name)
        slopes = curves.fixed_values.get("slope", np.full(len(curves.labels), np.nan))
        values = np.where([family.unit_slope for family in curves.families], slopes, np.nan)[item]
        slopes = np.where(curves.find_varying_items("slope"), np.nan, slopes)
        labels, keys = curves.labels, item_ids
        if name == "cross_slope":
            labels, keys = (
                join_labels(pd.DataFrame({0: ids[item], 1: self.assignment.dimensions[factor]})).rename(
                    "cross_loading"
                )
                for ids in (labels, keys)
            )
        if name in fixed:
            codes, distinct = keys.factorize()
            spec = fixed[name]
            if isinstance(spec, Mapping):
                spec = {
                    join_labels(pd.DataFrame([k]))[0] if isinstance(k, tuple) else k: v
                    for k, v in spec.items()
                }
            values = broadcast_to_labels(name, spec, distinct, "item", values[find_first_rows(codes)])[codes]
        values[~self.assignment.is_assigned[item]] = 0
        tie_codes = None
        if not item_ids.is_unique:
            # Virtual items share these slopes where they share `slope`.
            shared = np.column_stack(
                [item_ids.factorize()[0], curves.representatives.get("slope", 0 * slopes)]
            )[item]
            tie_codes = np.unique(np.column_stack([shared, factor]), axis=0, return_inverse=True)[1]
        parameter = Independent.from_spec(
            name, LOADING_SPECS[name], curves.priors, values, labels, tie_codes=tie_codes
        )
        return replace(self, further_slopes=parameter, fixed_slopes=slopes)

    @property
    def parameters(self) -> list[Independent]:
        return [self.further_slopes] if self.further_slopes else []

    @property
    def is_unidimensional(self) -> bool:
        return False

    @cached_property
    def factor_mask(self) -> np.ndarray:
        """Items × factors: whether the item loads on the factor."""
        is_member = self.assignment.is_member
        return np.insert(is_member, 0, True, axis=1) if self.general_count else is_member

    @cached_property
    def main_factors(self) -> np.ndarray:
        """The index of each item's main factor."""
        return self.factor_mask.argmax(axis=1)

    def get_main_mask(self, item_count: int) -> np.ndarray:
        return self.factor_mask[:, : self.general_count or None]

    @cached_property
    def is_composite(self) -> np.ndarray:
        return (self.factor_mask.sum(axis=1) > 1) & (self.further_slopes is not None)

    @cached_property
    def slope_layout(self) -> SlopeLayout:
        if not self.further_slopes:
            return SlopeLayout.from_main_mask(self.factor_mask)
        main_mask = np.eye(self.factor_mask.shape[1])[self.main_factors]
        indices = np.zeros(main_mask.shape, int)
        indices[self.further_indices] = np.arange(len(self.further_indices[0]))
        return SlopeLayout(main_mask, self.factor_mask - main_mask, indices)

    @cached_property
    def blocks(self) -> ItemBlocks:
        weights = self.factor_mask * 1.0
        if self.further_slopes:
            weights = np.where(self.is_composite[:, None], self.compute_fixed_slopes(), weights)
        # An item with a free weight is a block of its own.
        identity = np.where(np.isnan(weights).any(axis=1), np.arange(len(weights)), -1)
        keys = np.column_stack([identity, np.nan_to_num(weights)])
        _, first_items, codes = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        return ItemBlocks(codes, first_items)

    def compute_slope_matrix(self, values: Values) -> np.ndarray:
        """Return the slopes by draw, item and factor. A nominal item has that of its last category."""
        slope = np.full(len(self.factor_mask), np.nan)
        for name in sorted(filter(is_slope, values)):
            slope = np.where(np.isnan(values[name]), slope, values[name])
        slopes = np.where(self.factor_mask, slope[..., None], 0.0)
        if self.further_slopes:
            item, factor = self.further_indices
            is_loaded = self.assignment.is_assigned[item]
            slopes[..., item[is_loaded], factor[is_loaded]] = values[self.further_slopes.name][..., is_loaded]
        return slopes

    def compute_fixed_slopes(self) -> np.ndarray:
        """Return `compute_slope_matrix` with NaN for the free slopes, in a model with `further_slopes`."""
        assert self.further_slopes is not None and self.fixed_slopes is not None
        return self.compute_slope_matrix(
            {"slope": self.fixed_slopes, self.further_slopes.name: self.further_slopes.fixed_values}
        )

    def compute_weights(self, values: Values) -> np.ndarray:
        """Return the matrix from the factors to the items' θ."""
        if not self.further_slopes:
            return self.factor_mask * 1.0
        return np.where(self.is_composite[:, None], self.compute_slope_matrix(values), self.factor_mask)

    def find_reversed_factors(
        self, curves: ItemCurves, draws: Values, reference: Values | None
    ) -> np.ndarray:
        """Return by draw a mask of the factors whose slopes oppose `reference`, or are mostly negative.

        It excludes a factor whose sign a fixed value, a prior or a formula determines.
        """
        has_sign = self.factor_mask & _find_signed_items(curves)[:, None]
        if further := self.further_slopes:
            item, factor = self.further_indices
            has_sign[item, factor] = (np.nan_to_num(further.fixed_values) != 0) | (
                further.name in curves.priors
            )
            has_sign &= self.factor_mask
        else:
            # A factor that shares `slope` is symmetric by itself.
            has_sign[:, 1:] |= bool(self.general_count)
        slopes = np.clip(np.nan_to_num(self.compute_slope_matrix(draws)), -_MAX_SLOPE, _MAX_SLOPE)
        slopes *= 1 if reference is None else np.nan_to_num(self.compute_slope_matrix(reference))
        return (slopes.sum(axis=-2) < 0) & ~has_sign.any(axis=0)

    def reflect_items(
        self, variables: Mapping[str, ReportedVariable], draws: Values, signs: np.ndarray
    ) -> Values:
        """Return the curves' `variables` and the further slopes, for factors multiplied by `signs`."""
        is_reversed = signs[..., self.main_factors] < 0
        reflected = {
            name: np.where(is_reversed, 2 * variable.reflection_point - draws[name], draws[name])
            for name, variable in variables.items()
            if name in draws and not np.isnan(variable.reflection_point)
        }
        if further := self.further_slopes:
            item, factor = self.further_indices
            reflected[further.name] = draws[further.name] * np.where(
                self.assignment.is_assigned[item], signs[..., factor], 1
            )
        return reflected

    def declare_inputs(self, declaration: GraphDeclaration) -> None:
        super().declare_inputs(declaration)
        declaration.add_inputs("loadings", mask=self.factor_mask * 1.0)
        if self.further_slopes:
            declaration.add_inputs("loadings", is_composite=self.is_composite * 1.0)
            declaration.add_inputs("slope_layout", **self.slope_layout._asdict())

    def add_variables(self, context: GraphContext, columns: Tensors) -> dict[str, Tensor]:
        """Also return the unreported "slope_matrix" and "weights", which are items × factors."""
        tensors, inputs = super().add_variables(context, columns), context.get_inputs("loadings")
        mask, slope = inputs["mask"], pt.ones_like(inputs["mask"][:, 0])
        if "slope" in columns:
            slope = pt.switch(pt.isnan(columns["slope"]), 1, columns["slope"])
        if not self.further_slopes:
            return {"slope_matrix": slope[:, None] * mask, "weights": mask}
        layout = SlopeLayout(**context.get_inputs("slope_layout"))
        slopes = layout.build_matrix(slope, tensors[self.further_slopes.name])
        weights = pt.switch(inputs["is_composite"][:, None], slopes, mask)
        return tensors | {"slope_matrix": slopes, "weights": weights, "is_composite": inputs["is_composite"]}

    def build_item_abilities(self, variables: Tensors, abilities: Tensor) -> Tensor:
        return pt.dot(variables["weights"], abilities)

    def compute_item_abilities(
        self, values: Values, abilities: np.ndarray, item: np.ndarray | None = None
    ) -> np.ndarray:
        weights = self.compute_weights(values)
        return weights @ abilities if item is None else (weights[item] * abilities.T).sum(1, keepdims=True)

    def compute_curve_values(self, values: Values) -> Values:
        return (
            {**values, "slope": np.where(self.is_composite, 1, values["slope"])}
            if self.further_slopes
            else values
        )

    @cached_property
    def further_indices(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.further_slopes is not None
        return self._locate_further_slopes(self.further_slopes.name)

    def _locate_further_slopes(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the item and the factor of each value. An item in no dimension has a specific slope of 0."""
        if name == "specific_slope":
            return np.arange(len(self.factor_mask)), self.assignment.is_member.argmax(axis=1) + 1
        item, factor = np.nonzero(self.factor_mask)
        is_further = factor != self.main_factors[item]
        return item[is_further], factor[is_further]


def _find_signed_items(curves: ItemCurves) -> np.ndarray:
    """Return a mask of the items whose parameters cannot follow a reflection of their main factor."""
    has_sign = np.array([not is_built_in(family) for family in curves.declared_families])
    has_sign |= curves.is_difficulty_predicted
    for block in curves.blocks:
        for parameter in block.parameters.values():
            if (point := parameter.spec.reflection_point) is None:
                continue
            is_fixed = (np.nan_to_num(parameter.fixed_values, nan=point) != point).reshape(
                -1, len(block.item_indices)
            )
            unfixed = replace(parameter, fixed_values=np.full(len(parameter.fixed_values), np.nan))
            has_sign[block.item_indices] |= (
                is_fixed.any(axis=0) | (not unfixed.is_symmetric) | parameter.is_common
            )
    for column, variable in curves.variables.items():
        if not (is_slope(column) or np.isnan(variable.reflection_point)):
            has_sign |= curves.item_effects.find_affected_items(column)
    return has_sign
