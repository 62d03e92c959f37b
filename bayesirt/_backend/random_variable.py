"""A PyMC random variable whose draws and density a plain object defines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable, _support_point
from pymc.logprob.abstract import ValuedRV, _logprob
from pymc.logprob.transform_value import TransformedValue
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.shape import SpecifyShape


class Law(ABC):
    """The distribution of an array, given parameters. All arguments and results are tensors."""

    #: The name that graphs and printed models show.
    title: str
    #: The number of trailing axes that one term of the density covers.
    event_ndim: int

    @abstractmethod
    def build_draw(self, rng: Any, parameters: Sequence[Any]) -> tuple[Any, Any]:
        """Return the next state of `rng`, and a draw."""

    @abstractmethod
    def build_logp(self, value: Any, parameters: Sequence[Any]) -> Any: ...

    def build_initial_value(self, parameters: Sequence[Any]) -> Any:
        raise NotImplementedError(f"{self.title} must be observed.")


class _LawVariable(SymbolicRandomVariable):
    default_output = 1
    law: Law


def build_random_variable(law: Law, parameters: Sequence[Any]) -> Any:
    """Return a variable for `pm.Model.register_rv`."""
    rng = pt.random.shared_rng(seed=None)
    inner_rng, inner_parameters = rng.type(), [parameter.type() for parameter in parameters]
    op = _LawVariable(
        [inner_rng, *inner_parameters],
        list(law.build_draw(inner_rng, inner_parameters)),
        ndim_supp=law.event_ndim,
        name=law.title,
    )
    op.law, op._print_name = law, (law.title, f"\\operatorname{{{law.title}}}")
    return op(rng, *parameters)


def get_law(variable: Any) -> Law | None:
    """Return the law of a result of `build_random_variable`, and None for any other variable."""
    return variable.owner.op.law if variable.owner and isinstance(variable.owner.op, _LawVariable) else None


def get_law_parameters(variable: Any) -> list[Any]:
    return variable.owner.inputs[1:]


def is_transformed_value(value: Any) -> bool:
    """Return whether the argument of `Law.build_logp` is the result of the variable's own transform."""
    return value.owner is not None and isinstance(value.owner.op, TransformedValue)


def find_value_name(parameter: Any) -> str | None:
    """If a parameter of `Law.build_logp` is a transformed free variable, return its value variable's name."""
    if parameter is None or parameter.owner is None or not isinstance(parameter.owner.op, ValuedRV):
        return None
    value = parameter.owner.inputs[1]
    return value.owner.inputs[1].name if is_transformed_value(value) else None


def get_fixed_value(parameter: Any) -> np.ndarray | None:
    """Return the value of a parameter of `Law.build_logp` that is a constant, data or an observation."""
    while parameter.owner and isinstance(parameter.owner.op, ValuedRV | SpecifyShape | CheckAndRaise):
        parameter = parameter.owner.inputs[isinstance(parameter.owner.op, ValuedRV)]
    if isinstance(parameter, SharedVariable):
        return parameter.get_value()
    return parameter.data if isinstance(parameter, Constant) else None


def has_named_shared_input(parameters: Sequence[Any]) -> bool:
    """Return whether any parameter depends on data, as those after `pm.do` do."""
    return any(isinstance(root, SharedVariable) and root.name for root in graph_inputs(parameters))


@_logprob.register(_LawVariable)
def _build_logp(op: _LawVariable, values: Sequence[Any], rng: Any, *parameters: Any, **_: Any) -> Any:
    return op.law.build_logp(values[0], parameters)


@_support_point.register(_LawVariable)
def _build_initial_value(op: _LawVariable, variable: Any, rng: Any, *parameters: Any) -> Any:
    return op.law.build_initial_value(parameters)
