"""`Model.pymc`: the priors of the reported variables, and the responses as an observed variable."""

from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise

from bayesirt.core import SpecifiedModel
from bayesirt.errors import ModelError, format_labels
from bayesirt.estimation.estimators import find_posterior_mode
from bayesirt.estimation.model_responses import ModelResponses
from bayesirt.measurement.columns import get_parameter_columns, is_step
from bayesirt.measurement.item_sources import iterate_item_sources
from bayesirt.measurement.locations import build_location_columns
from bayesirt.parameters import Tensor, Tensors
from bayesirt.parameters.effect_sources import iterate_effect_sources
from bayesirt.parameters.source_variables import add_source_variable
from bayesirt.parameters.sources import ParameterSource, Source


def get_pymc_model(model: SpecifiedModel) -> pm.Model:
    """Return the model in PyMC, with the quadrature rule and the coordinates of its posterior mode."""
    return model.get_cached_value(get_pymc_model, lambda: _build_pymc_model(model))


def _build_pymc_model(model: SpecifiedModel) -> pm.Model:
    law, estimates = ModelResponses(model), find_posterior_mode(model).values
    with pm.Model(model=None) as pymc_model:
        sources: dict[str, Tensor] = {}
        for source in _iterate_sources(model, law):
            sources[source.name] = add_source_variable(
                source, sources, estimates, _add_dim(model, source.name)
            )
        # PyMC recomputes what depends on an unnamed shared variable, instead of reading it from a trace.
        # A value from before an intervention would otherwise count as an intervention itself.
        trigger, expressions = 0 * pytensor.shared(0.0), law.derive_variables(sources)
        derived = {
            name: pm.Deterministic(
                name,
                pt.specify_shape(expression + trigger, estimates[name].shape),
                dims=_add_dim(model, name),
            )
            for name, expression in expressions.items()
        }
        tensors = sources | expressions
        locations = _select_locations(model, derived)
        tensors |= _apply_location_interventions(model, sources, locations, expressions)
        parameters = [tensors[name] for name in law.parameter_names]
        # Any other variable that the responses do not depend on must keep its value.
        used = set(ancestors([tensors[name] for name in law.parameter_names if name in sources]))
        unused = {
            name: v for name, v in sources.items() if v not in used and isinstance(v, pt.TensorConstant)
        }
        for name, variable in (unused | derived).items():
            if name not in locations:
                expected = expressions.get(name, estimates[name])
                parameters[-1] = _reject_intervention(parameters[-1], variable, expected, sources)
        law.add_variable(parameters, _choose_response_dims(pymc_model, model))
    return pymc_model


def _iterate_sources(model: SpecifiedModel, law: ModelResponses) -> Iterator[Source]:
    mode = find_posterior_mode(model)
    for parameter in model.hyperpriors.parameters:
        if parameter.free_count:
            yield ParameterSource.from_parameters(parameter.name, [parameter], mode.start)
    yield from iterate_effect_sources(model.effects, mode.start, mode.values)
    coordinates = {name: mode.mode.point[rows] for name, rows in mode.graph.slices.items()}
    yield from iterate_item_sources(model.measurement, model.effects, mode.start, coordinates)
    yield from law.latent_sources


def _add_dim(model: SpecifiedModel, name: str) -> str:
    ((dim, labels),) = model.get_stored_variable(name)[1].items()
    pm.modelcontext(None).add_coord(dim, labels)
    return dim


def _choose_response_dims(pymc_model: pm.Model, model: SpecifiedModel) -> tuple[str, str]:
    """The parameters' dimension "item" may run over virtual items, which the data do not have."""

    def choose_name(dim: str, labels: pd.Index) -> str:
        return dim if list(pymc_model.coords.get(dim, labels)) == labels.tolist() else f"data_{dim}"

    return choose_name("person", model.data.person_ids), choose_name("item", model.data.item_ids)


def _select_locations(model: SpecifiedModel, derived: Tensors) -> dict[str, Tensor]:
    """Return the difficulties and steps, on which an intervention changes the intercepts and gaps."""
    names = [
        name for name in model.measurement.virtual_items.variables if name == "difficulty" or is_step(name)
    ]
    return {name: derived[name] for name in names if name in derived}


def _apply_location_interventions(
    model: SpecifiedModel, sources: Tensors, locations: Tensors, expressions: Tensors
) -> dict[str, Tensor]:
    """Return the columns that `locations` imply. Without an intervention, PyTensor removes every switch."""
    if not locations:
        return {}
    curves, slope = model.measurement.virtual_items, sources["slope"]
    is_changed = {
        name: pt.neq(variable, expressions[name]) & ~pt.isnan(expressions[name])
        for name, variable in locations.items()
    }
    columns = {"intercept": sources["intercept"]}
    if steps := list(filter(is_step, locations)):
        has_new_step = is_changed[steps[0]]
        for name in steps[1:]:
            has_new_step |= is_changed[name]
        implied = build_location_columns(slope, [locations[name] for name in steps], curves.max_score)
        columns = {
            name: pt.switch(has_new_step & mask, implied[name], sources[name])
            for name, mask in get_parameter_columns(curves.families, curves.max_score).items()
            if name in implied
        }
    intercept = pt.switch(is_changed["difficulty"], -slope * locations["difficulty"], columns["intercept"])
    return columns | {"intercept": intercept}


def _reject_intervention(
    parameter: Tensor, variable: Tensor, expected: Tensor | np.ndarray, sources: Mapping[str, Tensor]
) -> Tensor:
    """Return `parameter`, whose evaluation raises unless `variable` equals `expected`."""
    inputs = set(ancestors([pt.as_tensor(expected)], blockers=sources.values()))
    names: Sequence[str] = [name for name, source in sources.items() if source in inputs]
    message = (
        f"The responses do not depend on {variable.name!r}, so an intervention on it has no effect. "
        + (
            f"Intervene on {format_labels(names)} instead."
            if names
            else "Create a model with another fixed value."
        )
    )
    return cast(
        "Tensor",
        CheckAndRaise(ModelError, message)(parameter, pt.all(pt.eq(variable, expected) | pt.isnan(expected))),
    )
