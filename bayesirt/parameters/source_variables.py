"""Adding a `Source` to a PyMC model."""

from collections.abc import Sequence

import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from bayesirt._backend.random_variable import Law, build_random_variable, is_transformed_value
from bayesirt.parameters.graph import Tensor, Tensors, Values
from bayesirt.parameters.sources import Source

#: The coordinates of the variable "slope" are the value variable "slope_free__".
TRANSFORM_NAME = "free"


def add_source_variable(source: Source, variables: Tensors, estimates: Values, dim: str) -> Tensor:
    """Add a random, deterministic or constant variable. `variables` has the earlier ones."""
    pymc_model, name = pm.modelcontext(None), source.name
    law = _SourceLaw(source, list(variables), estimates)
    if not source.free_count:
        vector = law.backward(pt.zeros(0), None, *variables.values())
        if _find_parents([vector], variables):
            return pm.Deterministic(name, vector, dims=dim)
        constant = pt.constant(estimates[name].astype(float), name=name)
        pymc_model.register_data_var(constant, dims=(dim,))
        return constant
    if (distribution := source.build_standard_distribution(variables)) is not None:
        return pymc_model.register_rv(distribution, name, dims=(dim,))
    vector = law.backward(pt.dvector(), None, *variables.values())
    parents = _find_parents([vector, law.build_logp(vector, list(variables.values()))], variables)
    law = _SourceLaw(source, parents, estimates)
    variable = build_random_variable(law, [variables[parent] for parent in parents])
    return pymc_model.register_rv(variable, name, dims=(dim,), default_transform=law)


def _find_parents(outputs: Sequence[Tensor], variables: Tensors) -> list[str]:
    inputs = set(ancestors(outputs, blockers=variables.values()))
    return [name for name, variable in variables.items() if variable in inputs]


class _SourceLaw(Law, Transform):
    """The distribution of a source given `parents`, and its transform, whose first input is the generator."""

    name, event_ndim = TRANSFORM_NAME, 0

    def __init__(self, source: Source, parents: Sequence[str], estimates: Values) -> None:
        self.source, self.parents, self.estimates = source, parents, estimates
        self.title = source.title

    def build_draw(self, rng: Variable, parameters: Sequence[Tensor]) -> tuple[Variable, Tensor]:
        rng, vector = self.source.build_draw(rng, self._get_values(parameters))
        return rng, self._specify_length(vector)

    def build_logp(self, value: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        return self.source.build_logp(value, self._get_values(parameters), is_transformed_value(value))

    def build_initial_value(self, parameters: Sequence[Tensor]) -> Tensor:
        return self.backward(pt.constant(self.source.initial_coordinates), None, *parameters)

    def forward(self, value: Tensor, *inputs: Variable | None) -> Tensor:
        coordinates = self.source.unconstrain_vector(value, self._get_values(inputs[1:]))
        return pt.specify_shape(coordinates, self.source.free_count)

    def backward(self, value: Tensor, *inputs: Variable | None) -> Tensor:
        return self._specify_length(self.source.constrain_coordinates(value, self._get_values(inputs[1:]))[0])

    def log_jac_det(self, value: Tensor, *inputs: Variable | None) -> Tensor:
        return self.source.constrain_coordinates(value, self._get_values(inputs[1:]))[1]

    def _get_values(self, parameters: Sequence[Variable | None]) -> Tensors:
        """The estimates stand in for the variables that a source reads, but does not depend on."""
        constants = {name: pt.constant(values) for name, values in self.estimates.items()}
        return constants | dict(zip(self.parents, parameters, strict=True))

    def _specify_length(self, vector: Tensor) -> Tensor:
        return pt.specify_shape(vector, self.estimates[self.source.name].shape)
