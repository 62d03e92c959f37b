"""The base class of Ops whose kernel computes a log-likelihood and its gradients in one pass."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key

from bayesirt._backend.kernels import compile_callee, compute_source_hash


class LikelihoodOp(Op):
    """Maps two matrices and any constant arrays to a scalar and its gradients in the two matrices.

    A subclass sets `compute_outputs` to a plain function that both Python and numba can run.
    """

    __props__ = ()
    compute_outputs: ClassVar[Any]
    #: A faster Op, whose rounding errors are too large for finite differences but not for sampling.
    single_precision_op: ClassVar[LikelihoodOp | None] = None

    def make_node(self, *inputs: Any) -> Apply:
        matrices = [pt.as_tensor(matrix).astype("float64") for matrix in inputs[:2]]
        constants = [pt.as_tensor(array) for array in inputs[2:]]
        return Apply(self, [*matrices, *constants], [pt.dscalar(), pt.dmatrix(), pt.dmatrix()])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        for storage, value in zip(output_storage, type(self).compute_outputs(*inputs), strict=True):
            storage[0] = value

    def build_jax_function(self, constants: Sequence[Any]) -> Callable | None:
        """Return `compute_outputs` in JAX, or None to call the kernel from JAX.

        `constants` has the value of each input after the two matrices, or None if that varies.
        """
        return None

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(), shapes[0], shapes[1]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index < 2] * 3 for index in range(len(node.inputs))]

    def pullback(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Variable]:
        if not all(isinstance(cotangent.type, DisconnectedType) for cotangent in cotangents[1:]):
            raise NotImplementedError(
                "The marginal likelihood has no symbolic second derivative. "
                'For standard errors use fit("ml") or fit("map"), or finite differences of the gradient.'
            )
        constants = [disconnected_type() for _ in inputs[2:]]
        return [cotangents[0] * outputs[1], cotangents[0] * outputs[2], *constants]


@register_funcify_default_op_cache_key(LikelihoodOp)
def _build_numba_function(op: LikelihoodOp, **_: Any) -> tuple[Callable, int]:
    function = type(op).compute_outputs
    return compile_callee(function), compute_source_hash(function.__module__)
