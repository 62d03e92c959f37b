"""Items of one family, as parameters of a PyMC model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import sparse

from bayesirt.families import Family, curves
from bayesirt.families.coordinates import apply_slope_prior
from bayesirt.measurement.columns import (
    FIRST_STEP_COLUMN,
    get_common_codes,
    list_columns,
    list_parameter_columns,
    list_step_columns,
)
from bayesirt.measurement.item_effects import ItemEffects
from bayesirt.parameters import (
    GraphContext,
    GraphDeclaration,
    Independent,
    LinearPredictor,
    ParameterModel,
    Prior,
    Tensor,
    Tensors,
    Values,
)
from bayesirt.parameters.ability_levels import SLOPE_NAMES
from bayesirt.parameters.graph import add_map_potential


@dataclass(frozen=True, eq=False)
class Block:
    """The items at `item_indices`. The other arrays and mappings cover the whole test."""

    family: Family
    item_indices: np.ndarray
    labels: pd.Index
    max_score: np.ndarray
    fixed_values: Values
    priors: Mapping[str, Prior]
    item_effects: ItemEffects
    #: Whether the sampler uses the family's `Coordinates`.
    is_reparameterised: bool
    suffix: str

    @cached_property
    def step_mask(self) -> np.ndarray:
        """By step and item, 1 if the item has that step."""
        step_counts = self.max_score[self.item_indices]
        return (np.arange(step_counts.max())[:, None] < step_counts).astype(float)

    @property
    def step_count(self) -> int:
        return len(self.step_mask)

    @cached_property
    def step_counts(self) -> tuple[int, ...]:
        return self.family.list_step_counts(self.step_mask)

    @cached_property
    def parameters(self) -> dict[str, Independent]:
        """For a parameter with effects, this is the base of its linear predictor."""
        fixed_values, parameters = self.read_arguments(self.fixed_values), {}
        for name in self.family.parameters:
            spec, values = self.family.kind(name), fixed_values[name].ravel()
            if not all(map(self.item_effects.has_item_values, self._list_columns(name))):
                values = np.nan_to_num(values, nan=spec.link_origin)
            parameters[name] = Independent.from_spec(
                name,
                spec,
                self.priors,
                values,
                self.labels,
                tie_codes=self._compute_tie_codes(name),
                is_common=name in self.family.common and not self.item_effects.representatives,
                suffix=self.suffix,
                label_subset=self.item_indices,
                slope_columns=self._list_columns(SLOPE_NAMES[name]) if name in SLOPE_NAMES else (),
            )
        return parameters

    @cached_property
    def predictors(self) -> dict[str, LinearPredictor]:
        designs = self.item_effects.designs
        return {
            name: LinearPredictor(
                parameter,
                sparse.vstack([designs[column][self.item_indices] for column in columns], format="csr"),
            )
            for name, parameter in self.parameters.items()
            if (columns := self._list_columns(name)) and columns[0] in designs
        }

    @property
    def parameter_models(self) -> dict[str, ParameterModel]:
        return {**self.parameters, **self.predictors}

    def read_arguments(self, values: Values, rows: np.ndarray | slice = slice(None)) -> dict[str, np.ndarray]:
        """Return the family's arguments for `rows` of this block, from columns that cover the whole test."""
        indices = self.item_indices[rows]

        def read_column(name: str) -> np.ndarray:
            return values[name][..., indices] if name in values else np.full(len(indices), np.nan)

        family, present = self.family, self.step_mask[:, rows]
        arguments = {"present": present} if family.is_polytomous else {}
        for name in family.parameters:
            if name in family.category_axes:
                mask = family.select_category_mask(name, present)
                columns = [read_column(column) for column in self._list_columns(name)]
                arguments[name] = np.where(mask, np.reshape(columns, mask.shape), 0)
            else:
                arguments[name] = read_column(name)
        return arguments

    def build_arguments(self, columns: Tensors) -> dict[str, Tensor]:
        """As `read_arguments`, for tensors."""
        family, present = self.family, self.step_mask
        rows = slice(None) if len(self.item_indices) == len(self.labels) else self.item_indices
        arguments: dict[str, Tensor] = {"present": pt.constant(present)} if family.is_polytomous else {}
        for name in family.parameters:
            values = [columns[column][rows] for column in self._list_columns(name)]
            if name in family.category_axes:
                mask = family.select_category_mask(name, present)
                arguments[name] = pt.switch(mask, pt.stack(values), 0) if values else pt.constant(mask)
            else:
                arguments[name] = values[0]
        return arguments

    def declare_inputs(self, declaration: GraphDeclaration, base_values: Values) -> None:
        """`base_values` are the initial values without effects."""
        start, arguments = declaration.start, self.read_arguments(base_values)
        declaration.cache_key += [self.family, self.step_count, self.step_counts]
        declaration.add_inputs(self._prefix, step_mask=self.step_mask)
        if self._has_difficulty:
            declaration.add_inputs(
                self._prefix, difficulty_mask=self.item_effects.difficulty_mask[self.item_indices]
            )
        if not (self.is_reparameterised and declaration.with_priors):
            for name, model in self.parameter_models.items():
                model.declare_inputs(declaration, arguments[name])
            return
        assert self.family.coordinates is not None
        slope_error = np.zeros(len(self.labels)) if start.slope_error is None else start.slope_error
        origin, constants = self.family.coordinates.initialize(
            arguments["slope"], arguments["intercept"], slope_error[self.item_indices]
        )
        declaration.add_inputs(f"{self._prefix}.origin", **{name: origin[name] for name in self.parameters})
        declaration.add_inputs(f"{self._prefix}.constant", **constants)
        for parameter in self.parameters.values():
            parameter.declare_coordinates(declaration, np.zeros(parameter.free_count))

    def add_variables(self, context: GraphContext) -> dict[str, Tensor]:
        """Add the free variables to the PyMC model in context, and return the family's arguments."""
        if self.is_reparameterised and context.with_priors:
            arguments = self._add_reparameterised_variables(context)
        else:
            arguments = {}
            for name in sorted(self.parameters, key=lambda name: self.parameters[name].depends_on_slope):
                conditional = replace(context, slopes={**context.slopes, **arguments})
                arguments[name] = self.parameter_models[name].add_variable(conditional)
        if self._has_difficulty:
            arguments["intercept"] = self._apply_difficulty_effects(context, arguments)
        for name in sorted(arguments.keys() & {"guessing", "slipping"}) if context.with_priors else ():
            # MAP finds the mode of log(asymptote), which is near the mean even if the posterior is skewed.
            free_values = self.parameters[name].select_free_values(context, arguments[name])
            add_map_potential(f"{name}{self.suffix}", curves.compute_floored_log(free_values).sum())
        for name in self.family.category_axes:
            arguments["present"] = present = context.inputs[f"{self._prefix}.step_mask"]
            arguments[name] = arguments[name].reshape(self.family.select_category_mask(name, present).shape)
        return arguments

    def list_reported_columns(self, with_steps: bool) -> list[str]:
        """Return the keys of `build_reported_columns`."""
        names = list_parameter_columns(self.family, self.step_count)
        if "bend" in names and "slope" in names:
            names.append("quadratic")
        if "slope" in names and "intercept" in names:
            has_steps = self.family.has_steps or (with_steps and not self.family.is_polytomous)
            names += ["difficulty", *list_step_columns(self.step_count) * has_steps]
        return names

    def build_reported_columns(self, arguments: Tensors, with_steps: bool) -> dict[str, Tensor]:
        """Return the parameters and their functions. `with_steps` gives binary items a step too."""
        family, names = self.family, self.list_reported_columns(with_steps)
        columns = {name: arguments[name] for name in family.parameters if name not in family.category_axes}
        for name in family.category_axes:
            mask = family.select_category_mask(name, arguments["present"])
            columns |= _split_rows(pt.switch(mask, arguments[name], np.nan), self._list_columns(name))
        if "bend" in arguments and "quadratic" in names:
            columns["quadratic"] = curves.compute_quadratic_coefficient(arguments["slope"], arguments["bend"])
        if "difficulty" in names:
            columns["difficulty"] = columns[FIRST_STEP_COLUMN] = -arguments["intercept"] / arguments["slope"]
        if family.has_steps and "difficulty" in names:
            steps = -family.compute_step_intercepts(arguments) / arguments["slope"]
            columns |= _split_rows(
                pt.switch(arguments["present"], steps, np.nan), list_step_columns(self.step_count)
            )
        return {name: columns[name] for name in names}

    def _add_reparameterised_variables(self, context: GraphContext) -> dict[str, Tensor]:
        assert self.family.coordinates is not None
        origin = context.get_inputs(f"{self._prefix}.origin")
        coordinates = {
            name: origin[name] + parameter.add_variable(context, add_prior=False)
            for name, parameter in self.parameters.items()
        }
        free_masks = {name: parameter.get_free_mask(context) for name, parameter in self.parameters.items()}
        constants = context.get_inputs(f"{self._prefix}.constant")
        if (slope := self.parameters["slope"]).prior.is_nested_normal:
            constants, log_scale = apply_slope_prior(constants, *slope.build_prior_moments(context))
            add_map_potential(
                f"nested_slope{self.suffix}", slope.select_free_values(context, log_scale).sum()
            )
        arguments, log_jacobian = self.family.coordinates.to_natural(coordinates, free_masks, constants)
        pm.Potential(
            f"log_jacobian{self.suffix}",
            self.parameters["slope"].select_free_values(context, log_jacobian).sum(),
        )
        arguments["slope"] = slope.apply_learned_level(context, arguments["slope"])
        context = replace(context, slopes={**context.slopes, "slope": arguments["slope"]})
        arguments["intercept"] = self.parameters["intercept"].apply_learned_level(
            context, arguments["intercept"]
        )
        for name, parameter in self.parameters.items():
            parameter.add_prior_potential(context, arguments[name])
        return arguments

    def _apply_difficulty_effects(self, context: GraphContext, arguments: Tensors) -> Tensor:
        """Return the intercept, given one to which the effects on the difficulty were simply added."""
        mask = context.inputs[f"{self._prefix}.difficulty_mask"]
        shift, slope_shift = (self.predictors[name].build_shift(context) for name in ("intercept", "slope"))
        # Effects on the slope leave the item's own difficulty unchanged.
        base = (arguments["intercept"] - shift) * pt.exp(mask * slope_shift)
        return base + shift * (1 - mask - mask * arguments["slope"])

    def _list_columns(self, name: str) -> list[str]:
        return list_columns(self.family, name, self.step_count)

    def _compute_tie_codes(self, name: str) -> np.ndarray | None:
        representatives, columns = self.item_effects.representatives, self._list_columns(name)
        if not representatives and name not in self.family.common:
            return None
        common = get_common_codes(self.family, name, self.max_score)
        codes = [
            representatives.get(column, common)[self.item_indices] * len(columns) + k
            for k, column in enumerate(columns)
        ]
        return np.concatenate([np.empty(0, int), *codes])

    @property
    def _has_difficulty(self) -> bool:
        return {"slope", "intercept"} <= self.predictors.keys()

    @property
    def _prefix(self) -> str:
        return f"block{self.suffix}"


def _split_rows(matrix: Tensor, names: list[str]) -> dict[str, Tensor]:
    """Return the rows by name. Operate on `matrix` first: operations on 100 rows take seconds to compile."""
    return {name: matrix[index] for index, name in enumerate(names)}
