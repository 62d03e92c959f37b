"""A part of a graph that the interpreter has no instructions for, compiled by numba as a C function."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import Any

import numba
import numpy as np
from numba import types
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key
from pytensor.link.numba.linker import NumbaLinker

from bayesirt._backend.compiling import COMPILE_LOCK, compile_with_linker
from bayesirt._backend.interpreter import cast_to_pointer, compile_c_function
from bayesirt._backend.kernels import compile_helper, compute_source_hash
from bayesirt._backend.likelihood_op import LikelihoodOp

_TEMPLATE = """
def call(table_address, arena_address):
    table = carray(pointer(table_address), ({row_count}, {column_count}), np.int64)
    inputs = {inputs}
    try:
        results = function(*inputs)
    except Exception:
        return 1
    return {stores}
"""
_COMPILED_FUNCTIONS: dict[str, Any] = {}


class CompiledCall:
    """The function reads a table with a row for each input and each output.

    A row has an address in bytes, 1 if that is relative to the arena, and the shape or an output's size.
    """

    def __init__(
        self, function: Callable, cache_key: str | None, inputs: Sequence[Any], output_count: int
    ) -> None:
        self.dtypes = [variable.type.dtype for variable in inputs]
        self.column_count = 2 + max(1, *(variable.type.ndim for variable in inputs))

        def format_view(row: int, ndim: int, dtype: str) -> str:
            shape = "".join(f"table[{row}, {2 + axis}], " for axis in range(ndim))
            return (
                f"carray(pointer(table[{row}, 0] + table[{row}, 1] * arena_address), ({shape}), np.{dtype})"
            )

        views = [
            format_view(row, variable.type.ndim, variable.type.dtype) for row, variable in enumerate(inputs)
        ]
        source = _TEMPLATE.format(
            row_count=len(inputs) + output_count,
            column_count=self.column_count,
            # numba cannot compile a call or a tuple literal with more than 30 elements.
            inputs=" + ".join(f"({', '.join(batch)},)" for batch in batched(views, 25, strict=False)),
            stores=" + ".join(
                f"store(np.asarray(results[{k}]), {format_view(len(inputs) + k, 1, 'float64')})"
                for k in range(output_count)
            ),
        )
        cache_key = cache_key and f"{cache_key}_{compute_source_hash(__name__, extra=source)}"
        # numba loads a cached function only if its globals name a module.
        namespace = {"function": function, "carray": numba.carray, "np": np, "__name__": __name__}
        namespace |= {"pointer": cast_to_pointer, "store": _store_result}
        with COMPILE_LOCK:
            self.function = _COMPILED_FUNCTIONS.get(cache_key or "") or compile_c_function(
                compile_numba_function_src(source, "call", namespace),
                types.int64(types.int64, types.int64),
                cache_key,
            )
            if cache_key:
                _COMPILED_FUNCTIONS[cache_key] = self.function

    @classmethod
    def from_graph(cls, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> CompiledCall:
        function = compile_with_linker(_UncompiledLinker(), inputs, outputs)
        graph, cache_key = function.vm.jit_fn
        return cls(graph, cache_key, inputs, len(outputs))

    @classmethod
    def from_node(cls, node: Apply, is_single_precision: bool = False) -> CompiledCall:
        """The inputs are `list_call_inputs`."""
        if isinstance(node.op, LikelihoodOp):
            # Each level of a graph's wrappers would make LLVM optimise the large kernel again.
            op = (is_single_precision and node.op.single_precision_op) or node.op
            function, cache_key = numba_funcify_and_cache_key(op, node=node)
            return cls(function, cache_key, node.inputs, len(node.outputs))
        inputs = [x if isinstance(x, Constant) else x.type() for x in node.inputs]
        arguments = [x for x in inputs if not isinstance(x, Constant)]
        return cls.from_graph(arguments, node.clone_with_new_inputs(inputs).outputs)


def list_call_inputs(node: Apply) -> list[Variable]:
    return [x for x in node.inputs if isinstance(node.op, LikelihoodOp) or not isinstance(x, Constant)]


class _UncompiledLinker(NumbaLinker):
    def jit_compile(self, fn_and_cache: Any) -> Any:
        """Return the graph's function and cache key, for `CompiledCall` to wrap."""
        return fn_and_cache


@compile_helper()
def _store_result(result: np.ndarray, destination: np.ndarray) -> int:
    """Return 1 if the sizes differ, and otherwise 0."""
    if result.size != len(destination):
        return 1
    for k, value in enumerate(result.flat):
        destination[k] = value
    return 0
