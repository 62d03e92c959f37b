"""A PyTensor linker whose functions keep no state, so that threads can share them."""

import threading
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, cast

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.link.basic import JITLinker
from pytensor.link.utils import fgraph_to_python
from pytensor.scalar.basic import Add, Mul
from pytensor.scalar.math import Log1mexp, Sigmoid, Softplus
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.utils import import_func_from_string

from bayesirt._backend.ufuncs import compute_sigmoid, compute_softplus

_INNER_FUNCTION_LOCK = threading.RLock()


class NumpyLinker(JITLinker):
    """Links a graph as one Python function of NumPy calls: no compilation, a few microseconds per node."""

    required_rewrites = ("minimum_compile", "py_only")
    incompatible_rewrites = ("cxx_only", "BlasOpt", "fusion", "inplace")

    def fgraph_convert(self, fgraph: Any, *_: Any, **options: Any) -> Callable:
        return fgraph_to_python(fgraph, convert_to_numpy, **options)

    def jit_compile(self, fn: Callable) -> Callable:
        return np.errstate(all="ignore")(fn)

    def create_thunk_inputs(self, storage_map: Any) -> list[Any]:
        assert self.fgraph is not None
        return [storage_map[variable] for variable in self.fgraph.inputs]


def split_graph(fgraph: FunctionGraph, n_varying: int) -> tuple[Callable, Callable]:
    """Split `fgraph` into two NumPy functions, given that only its first `n_varying` inputs change.

    The second precomputes the invariants, which depend only on the other inputs. The first takes all inputs,
    followed by those invariants.
    """
    varying = set(fgraph.inputs[:n_varying])
    invariants: dict[Any, None] = {}
    for node in fgraph.toposort():
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
            invariants |= {
                variable: None for variable in node.inputs if variable.owner and variable not in varying
            }
    stages = ([*fgraph.inputs, *invariants], fgraph.outputs), (fgraph.inputs[n_varying:], list(invariants))
    linker = NumpyLinker()
    main_function, precompute_invariants = (
        linker.jit_compile(linker.fgraph_convert(FunctionGraph(*stage))) for stage in stages
    )
    return main_function, precompute_invariants if invariants else lambda *_: ()


# PyTensor evaluates these in a Python loop over elements, or has a ufunc for two operands only.
_NUMPY_IMPLEMENTATIONS: dict[type, Any] = {
    Softplus: compute_softplus,
    Sigmoid: compute_sigmoid,
    Log1mexp: lambda x: np.where(x < -0.7, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    Add: lambda *terms: reduce(np.add, terms),
    Mul: lambda *factors: reduce(np.multiply, factors),
}


def convert_to_numpy(op: Op, node: Apply, **_: Any) -> Callable:
    function: Any = None
    # On anything but doubles, NumPy's result type can differ from PyTensor's.
    if isinstance(op, Elemwise) and any(variable.type.dtype == "float64" for variable in node.inputs):
        function = _NUMPY_IMPLEMENTATIONS.get(type(op.scalar_op))
        spec = getattr(op.scalar_op, "nfunc_spec", None)
        if function is None and spec and spec[1] == len(node.inputs):
            function = import_func_from_string(spec[0])
    elif isinstance(op, OpFromGraph):
        # OpFromGraph and Blockwise would otherwise call a C compiler, and share storage between threads.
        function = fgraph_to_python(op.fgraph, convert_to_numpy, squeeze_output=True)
    elif isinstance(op, Blockwise) and not (op.gufunc_spec or getattr(op.core_op, "gufunc_spec", None)):
        core_function = convert_to_numpy(op.core_op, op._create_dummy_core_node(cast("Any", node.inputs)))
        function = np.vectorize(
            core_function, [output.type.dtype for output in node.outputs], signature=op.signature
        )
    elif isinstance(op, Sum) and op.axis is not None and node.inputs[0].type.dtype == "float64":
        function = partial(np.add.reduce, axis=op.axis)
    elif isinstance(op, DimShuffle) and not op.drop and list(op.shuffle) == sorted(op.shuffle):
        index = tuple(None if axis == "x" else slice(None) for axis in op.new_order)
        return lambda x: np.asarray(x)[index]
    elif isinstance(op, IfElse):
        count = op.n_outs
        branches = (slice(count), slice(count, None)) if count > 1 else (0, 1)
        return lambda condition, *values: values[branches[not condition]]
    elif isinstance(op, HasInnerGraph):
        function = partial(_perform_op_exclusively, op, node)
    implementation = function or partial(_perform_op, op, node)
    # PyTensor names each function by its `__name__`, which ufuncs share and partials lack.
    return lambda *inputs: implementation(*inputs)


def _perform_op_exclusively(op: Op, node: Apply, *inputs: Any) -> Any:
    """An Op such as Scan calls a compiled inner function, whose storage threads would share."""
    with _INNER_FUNCTION_LOCK:
        return _perform_op(op, node, *inputs)


def _perform_op(op: Op, node: Apply, *inputs: Any) -> Any:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    op.perform(node, [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs], storage)
    return storage[0][0] if len(storage) == 1 else [output[0] for output in storage]
