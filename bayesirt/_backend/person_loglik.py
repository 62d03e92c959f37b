"""The log-likelihood by person as an Op, whose sum and gradient are each one pass of the kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.math import Sum
from pytensor.tensor.rewriting.basic import register_canonicalize

from bayesirt._backend.python_op import PythonOp

#: Takes the Op's inputs and a factor for each person, or None for 1. Returns the sum of the products.
type TotalBuilder = Callable[[Sequence[Any], Any], Any]


class PersonLoglik(PythonOp):
    """The inputs are `parameter_count` parameters, then the data of `build_total`.

    `compute_loglik` receives the parameters. The data are inputs, as a rewrite cannot add shared variables.
    """

    def __init__(
        self,
        compute_loglik: Callable[..., np.ndarray],
        build_total: TotalBuilder,
        parameter_count: int,
        person_count: int,
    ) -> None:
        super().__init__(compute_loglik, "float64", (person_count,))
        self.build_total, self.parameter_count = build_total, parameter_count

    def evaluate(self, *inputs: Any) -> np.ndarray:
        return super().evaluate(*inputs[: self.parameter_count])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index < self.parameter_count] for index in range(len(node.inputs))]

    def pullback(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Variable]:
        # Copies give partial derivatives, even if one parameter is a function of another.
        parameters, data = [x.copy() for x in inputs[: self.parameter_count]], inputs[self.parameter_count :]
        total = self.build_total([*parameters, *data], cotangents[0])
        gradients: Any = pt.grad(total, parameters, disconnected_inputs="ignore")
        return [*gradients, *(disconnected_type() for _ in data)]


@register_canonicalize
@node_rewriter([Sum])
def fuse_person_loglik_sum(fgraph: Any, node: Apply) -> list[Variable] | None:
    """PyMC canonicalises before it differentiates, so the value and the gradient then share one pass."""
    source = node.inputs[0].owner
    if source is None or not isinstance(source.op, PersonLoglik) or node.outputs[0].type.ndim:
        return None
    return [source.op.build_total(source.inputs, None).astype(node.outputs[0].type.dtype)]
