"""The conversion of the package's Ops to JAX. `jax_loading.py` imports this when PyTensor compiles to JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant
from pytensor.link.jax.dispatch import jax_funcify

from bayesirt._backend.likelihood_op import LikelihoodOp
from bayesirt._backend.node_grid import NodeGrid
from bayesirt._backend.python_op import PythonOp
from bayesirt._backend.sparse_dot import SparseMatrixProduct, _SparseDot


@jax.custom_jvp
def _attach_gradients(value: Any, gradients: Any, matrices: Any) -> Any:
    return value


@_attach_gradients.defjvp
def _compute_tangent(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return primals[0], sum(jnp.sum(x * y) for x, y in zip(primals[1], tangents[2], strict=True))


@jax_funcify.register(LikelihoodOp)
def _convert_likelihood(op: LikelihoodOp, node: Apply, **_: Any) -> Callable:
    def call_kernel(*inputs: Any) -> Any:
        shapes = [jax.ShapeDtypeStruct(shape, np.float64) for shape in ((), inputs[0].shape, inputs[1].shape)]
        return jax.pure_callback(run_kernel, shapes, *inputs, vmap_method="sequential")

    def run_kernel(*inputs: Any) -> list[np.ndarray]:
        return list(type(op).compute_outputs(*map(np.array, inputs)))

    # A plan never changes, so a shared one can be read now.
    constants = [
        x.get_value() if isinstance(x, SharedVariable) else x.data if isinstance(x, Constant) else None
        for x in node.inputs[2:]
    ]
    function = op.build_jax_function(constants) or call_kernel

    def compute_outputs(*inputs: Any) -> tuple[Any, Any, Any]:
        value, *gradients = function(*(jax.lax.stop_gradient(jnp.asarray(x)) for x in inputs))
        return _attach_gradients(value, gradients, [*inputs[:2]]), gradients[0], gradients[1]

    return compute_outputs


@jax_funcify.register(PythonOp)
def _convert_python_op(op: PythonOp, **_: Any) -> Callable:
    result = jax.ShapeDtypeStruct(op.shape, op.dtype)
    return lambda *inputs: jax.pure_callback(op.evaluate, result, *inputs, vmap_method="sequential")


@jax_funcify.register(NodeGrid)
def _convert_node_grid(op: NodeGrid, **_: Any) -> Callable:
    return lambda settings: jax.lax.stop_gradient(jnp.linspace(settings[0], settings[1], op.static_count))


@jax_funcify.register(_SparseDot)
def _convert_sparse_dot(op: _SparseDot, **_: Any) -> Callable:
    def multiply_vector(vector: Any, row_start: Any, column: Any, entries: Any, template: Any) -> Any:
        row = jnp.repeat(jnp.arange(len(row_start) - 1), jnp.diff(row_start), total_repeat_length=len(column))
        source, target = (row, column) if op.transpose else (column, row)
        result = jnp.zeros((*vector.shape[:-1], template.shape[-1]))
        return result.at[..., target].add(entries * jnp.asarray(vector)[..., source])

    return multiply_vector


@jax_funcify.register(SparseMatrixProduct)
def _convert_sparse_matrix_product(op: SparseMatrixProduct, **_: Any) -> Callable:
    multiply = _convert_sparse_dot(op)
    return lambda dense, *inputs: multiply(dense.T, *inputs[:-1], inputs[-1].T).T
