"""The item parameters as `Source`s, one for each reported parameter column."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pytensor.tensor as pt

from bayesirt.families.coordinates import condition_coordinates
from bayesirt.measurement.block import Block
from bayesirt.measurement.columns import get_parameter_columns, list_columns
from bayesirt.measurement.item_effects import ItemEffects
from bayesirt.measurement.model import MeasurementModel
from bayesirt.parameters import Effects, StartingPoint, Tensor, Tensors, Values
from bayesirt.parameters.linear_predictor import shift_values
from bayesirt.parameters.sources import FreeValues, ParameterSource

# The coordinates of an intercept depend on the slope, and those of both on the other parameters.
_COLUMN_ORDER = {"slope": 1, "intercept": 2}


def iterate_item_sources(
    measurement: MeasurementModel, effects: Effects, start: StartingPoint, coordinates: Values
) -> Iterator[ParameterSource]:
    """Yield each source after those that it depends on. `coordinates` has the mode, by free variable."""
    for parameter in measurement.loadings.parameters:
        yield ParameterSource.from_parameters(parameter.name, [parameter], start)
    curves = measurement.virtual_items
    masks = get_parameter_columns(curves.families, curves.max_score)
    layout = measurement.item_map.locate_columns(curves)
    for name in sorted(layout, key=lambda name: _COLUMN_ORDER.get(layout[name][0], 0)):
        column, rows = layout[name]
        fixed_values, codes = np.full(len(curves.labels), np.nan), np.full(len(curves.labels), -1)
        segments: list[FreeValues] = []
        for block in curves.blocks:
            key, indices = curves.parameter_names[column], block.item_indices
            columns = list_columns(block.family, key, block.step_count)
            if key not in block.parameters or column not in columns:
                continue
            parameter, k = block.parameters[key], columns.index(column)
            elements = slice(k * len(indices), (k + 1) * len(indices))
            block_codes = np.where(np.isin(indices, rows), parameter.free_codes[elements], -1)
            selection = np.unique(block_codes[block_codes >= 0])
            offset = sum(len(segment.selection) for segment in segments)
            codes[indices] = np.where(block_codes < 0, -1, offset + np.searchsorted(selection, block_codes))
            fixed_values[indices] = np.where(masks[column][indices], parameter.fixed_values[elements], np.nan)
            segment = FreeValues.from_parameter(parameter, start, selection)
            if (
                block.is_reparameterised
                and key in _COLUMN_ORDER
                and parameter.prior.support == (-np.inf, np.inf)
            ):
                segment = replace(
                    segment, standardise=partial(_standardise_values, block, key, start, coordinates)
                )
            segments.append(segment)
        source = ParameterSource(
            name,
            segments,
            fixed_values[rows],
            codes[rows],
            has_uncertain_values=measurement.has_uncertain_anchors,
        )
        item_effects = curves.item_effects
        if item_effects.find_affected_items(column).any() or (
            column == "intercept" and item_effects.difficulty_mask.any()
        ):
            write, read = (partial(_shift_column, item_effects, effects, column, sign) for sign in (1, -1))
            source = replace(source, write=write, read=read, has_varying_jacobian=True)
        yield source


def _shift_column(
    item_effects: ItemEffects, effects: Effects, column: str, sign: int, vector: Tensor, values: Tensors
) -> Tensor:
    """Add the effects to a column, or with `sign` -1 remove them, as `ItemEffects.remove_effects` does."""
    shift, mask = effects.build_product(item_effects.designs[column], values), item_effects.difficulty_mask
    if column != "intercept" or not mask.any():
        # An item without the column has NaN, which must not reach the gradient of the effects.
        is_absent = pt.isnan(vector)
        shifted = shift_values(
            item_effects.specs[column], pt.switch(is_absent, 0.5, vector), sign * shift, pt.exp
        )
        return pt.switch(is_absent, np.nan, shifted)
    factor = pt.exp(mask * effects.build_product(item_effects.designs["slope"], values))
    shift *= 1 - mask - pt.switch(mask, values["slope"], 0)
    is_absent = pt.isnan(vector)
    vector = pt.switch(is_absent, 0, vector)
    return pt.switch(is_absent, np.nan, vector * factor + shift if sign > 0 else (vector - shift) / factor)


def _standardise_values(
    block: Block, name: str, start: StartingPoint, coordinates: Values, values: Tensors
) -> tuple[Tensor, Tensor]:
    """Return the centre and scale of the free slopes or intercepts of a block, given its other parameters."""
    family_coordinates, slope = block.family.coordinates, block.parameters["slope"]
    assert family_coordinates is not None
    indices, slope_error = slope.label_indices, start.slope_error
    origin, constants = family_coordinates.initialize(
        start.values["slope"][indices],
        start.values["intercept"][indices],
        np.zeros(len(indices)) if slope_error is None else slope_error[indices],
    )
    mode = {key: origin[key] + coordinates[block.parameters[key].variable_name] for key in _COLUMN_ORDER}
    natural = {
        key: values[key][indices]
        for key in block.parameters
        if _COLUMN_ORDER.get(key, 0) < _COLUMN_ORDER[name]
    }
    settings = slope.compute_prior_settings(values) if slope.prior.is_nested_normal else None
    return condition_coordinates(family_coordinates, mode, constants, natural, settings)
