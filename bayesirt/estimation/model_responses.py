"""The responses of a built-in model as an observed PyMC variable, given its reported variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from bayesirt._backend import compile_graph
from bayesirt._backend.person_loglik import PersonLoglik
from bayesirt._backend.random_variable import find_value_name, get_fixed_value, has_named_shared_input
from bayesirt.core import SpecifiedModel
from bayesirt.core.response_law import ResponseLaw, build_pattern_weights
from bayesirt.core.simulation import draw_persons, draw_scores
from bayesirt.data import Responses
from bayesirt.errors import ModelError
from bayesirt.estimation.estimators import find_posterior_mode
from bayesirt.latent import ModelData
from bayesirt.measurement import ItemTensors
from bayesirt.parameters import GraphContext, GraphDeclaration, StartingPoint, Tensor, Tensors, Values
from bayesirt.parameters.source_variables import TRANSFORM_NAME
from bayesirt.parameters.sources import ParameterSource, read_given_values
from bayesirt.quadrature import Quadrature, SymbolicIntegrand


class ModelResponses(ResponseLaw):
    """The parameters are the reported variables `parameter_names`. Each person's term has their weight."""

    def __init__(self, model: SpecifiedModel) -> None:
        super().__init__("responses", model.data)
        self.model, mode = model, find_posterior_mode(model)
        self.estimates, measurement, distribution = mode.values, model.measurement, model.distribution
        declaration = GraphDeclaration(
            StartingPoint(mode.values), False, model.effects.pack_values(mode.values)
        )
        measurement.declare_inputs(declaration)
        distribution.declare_inputs(declaration, model.model_data)
        self._context = GraphContext({name: pt.constant(x) for name, x in declaration.inputs.items()}, False)
        self.latent_sources: list[ParameterSource] = distribution.list_sources(self._context, mode.start)
        designs = model.model_data.covariates.designs.values() if model.effects.terms else ()
        self._effect_names = list(dict.fromkeys(n for x in designs for n in model.effects.find_variables(x)))
        self._source_names = [
            *measurement.item_map.locate_columns(measurement.virtual_items),
            *measurement.loadings.variables,
            *self._effect_names,
        ]
        self.parameter_names = [*self._source_names, *distribution.describe_variables(measurement)]

    def build_integrand(self, tensors: Tensors, inputs: Tensors) -> SymbolicIntegrand:
        """Return the integrand at the sources in `tensors`. `inputs` are those of the quadrature rule."""
        model, measurement = self.model, self.model.measurement
        given = {
            parameter.variable_name: tensors[parameter.name] for parameter in measurement.loadings.parameters
        }
        given |= read_given_values(self.latent_sources, tensors)
        effects = model.effects.pack_tensors({name: tensors[name] for name in self._effect_names})
        context = replace(
            self._context, inputs={**self._context.inputs, **inputs}, effects=effects, given=given
        )
        items: ItemTensors = measurement.build_item_tensors(context, tensors)
        latent = model.distribution.add_variables(context, model.model_data, items)
        latent |= {source.name: tensors[source.name] for source in self.latent_sources}
        return SymbolicIntegrand(measurement, model.distribution, context, items, latent)

    def derive_variables(self, sources: Tensors) -> dict[str, Tensor]:
        """Return the reported variables that are not among `sources`."""
        integrand = self.build_integrand(sources, {})
        tensors = {**integrand.items.variables, **integrand.latent, **sources}
        tensors |= self.model.distribution.derive_variables(tensors)
        return {name: tensors[name] for name in self.model.variables if name not in sources}

    def get_values(self, parameters: Sequence[np.ndarray]) -> Values:
        return {**self.estimates, **dict(zip(self.parameter_names, parameters, strict=True))}

    def draw_scores(self, parameters: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        model, values = self.model, self.get_values(parameters)
        persons, items = draw_persons(model, values, rng), np.arange(model.model_data.data.n_items)
        probe = persons.abilities[..., 0 * items]
        if np.isnan(model.measurement.compute_response_log_probabilities(values, items, probe)).any():
            raise ModelError(
                "'responses' cannot be drawn, because a parameter is NaN or outside its range. The steps of "
                "a graded item must increase."
            )
        return draw_scores(model, values, persons, rng)

    def build_person_loglik(self, data: Responses, parameters: Sequence[Tensor]) -> Tensor:
        likelihood = self._select_likelihood(data, parameters)
        op = PersonLoglik(likelihood.compute_loglik, likelihood.build_total, len(parameters), data.n_persons)
        return cast("Tensor", op(*parameters, *likelihood.shared_inputs.values()))

    def _select_likelihood(self, data: Responses, parameters: Sequence[Tensor]) -> _Likelihood:
        """Adapt the rule and the reduction to sum scores to any intervention or observation."""
        model, tensors = self.model, dict(zip(self.parameter_names, parameters, strict=True))
        changes = {
            name: value
            for name, tensor in tensors.items()
            if (value := get_fixed_value(tensor)) is not None
            and not np.allclose(value, self.estimates[name], equal_nan=True)
        }
        slope = tensors.get("slope")
        has_model_slopes = find_value_name(slope) == f"slope_{TRANSFORM_NAME}__" or (
            isinstance(slope, pt.TensorConstant) and "slope" not in changes
        )
        model_data, rule = model.get_model_data(data), find_posterior_mode(model).quadrature
        if (
            changes or data is not self.data or has_named_shared_input(parameters)
        ) and not model.is_quadrature_fixed:
            rule = rule.refine_for_scoring(model.build_integrand(self.estimates | changes, model_data), True)
        codes = model.measurement.slope_codes if has_model_slopes else None
        return _Likelihood(
            self, rule, model_data, model_data if codes is None else model_data.reduce_to_sum_scores(codes)
        )


@dataclass(frozen=True, eq=False)
class _Likelihood:
    """The likelihood of `model_data` under `rule`. The sum over persons uses `reduced_data`."""

    law: ModelResponses
    rule: Quadrature
    model_data: ModelData
    reduced_data: ModelData

    def compute_loglik(self, *parameters: np.ndarray) -> np.ndarray:
        values, model_data = self.law.get_values(parameters), self.model_data
        loglik = self.law.model.compute_pattern_loglik(values, self.rule, model_data)
        return model_data.weight * loglik[model_data.plan.pattern]

    @cached_property
    def shared_inputs(self) -> dict[str, Tensor]:
        """The plan, which unlike constants is not compiled into the function."""
        inputs = self._declare_inputs(self.reduced_data)
        return {name: pytensor.shared(x, name) for name, x in inputs.items() if name.startswith("plan.")}

    def build_total(self, inputs: Sequence[Tensor], factors: Tensor | None) -> Tensor:
        count, model_data = len(self.law.parameter_names), self.model_data
        plan = dict(zip(self.shared_inputs, inputs[count:], strict=True))
        if factors is None:
            return self._build_sum(inputs[:count], self.reduced_data, plan) + self._compute_offset()
        weight = build_pattern_weights(model_data.plan.pattern, model_data.weight, factors)
        weights = {
            name: weight
            for name, array in self._declare_inputs(model_data).items()
            if name.endswith(".weight") and np.array_equal(array, model_data.plan.weight)
        }
        if not weights:
            raise NotImplementedError(
                f"{type(self.rule).__name__} has a gradient only for the sum over persons."
            )
        return self._build_sum(
            inputs[:count], model_data, (plan if model_data is self.reduced_data else {}) | weights
        )

    def _build_sum(self, parameters: Sequence[Tensor], model_data: ModelData, inputs: Tensors) -> Tensor:
        constants = {name: pt.constant(x) for name, x in self._declare_inputs(model_data).items()}
        tensors = dict(zip(self.law.parameter_names, parameters, strict=True))
        with pm.Model(model=None) as scratch_model:
            self.rule.add_likelihood(self.law.build_integrand(tensors, {**constants, **inputs}))
        return pt.add(0, *(potential.sum() for potential in scratch_model.potentials))

    def _compute_offset(self) -> float:
        """Return the constant by which a rule with its own `compute_loglik` corrects the graph's sum."""
        if type(self.rule).compute_loglik is Quadrature.compute_loglik:
            return 0.0
        estimates = [self.law.estimates[name] for name in self.law.parameter_names]
        inputs = [pt.dvector() for _ in estimates]
        function = compile_graph(inputs, [self._build_sum(inputs, self.reduced_data, self.shared_inputs)])
        return float(self.compute_loglik(*estimates).sum() - function(*estimates)[0])

    def _declare_inputs(self, model_data: ModelData) -> Mapping[str, np.ndarray]:
        declaration = GraphDeclaration(StartingPoint(self.law.estimates), False)
        self.rule.declare_inputs(declaration, self.law.model.build_integrand(self.law.estimates, model_data))
        return declaration.inputs
