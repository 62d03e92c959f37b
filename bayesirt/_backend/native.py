"""A log density as a C function, which nutpie calls without Python and so without the GIL."""

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import clone_replace

from bayesirt._backend.compiled_call import CompiledCall
from bayesirt._backend.compiling import COMPILE_LOCK, compile_with_linker, get_shared_values
from bayesirt._backend.interpreter import STATUS_FAILED, Tape, compile_interpreter
from bayesirt._backend.linkers import NumpyLinker
from bayesirt._backend.tape import Addresses, TapeBuilder
from bayesirt._backend.tracing import GraphTracer, ShapeInferenceError

_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)


class Affine(NamedTuple):
    """x = centre + A·z + left.T·right·z, where the sparse A has `weights` at `rows` and `columns`."""

    centre: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    weights: np.ndarray
    left: np.ndarray
    right: np.ndarray

    @classmethod
    def make_identity(cls, size: int) -> Affine:
        return cls(np.zeros(size), np.arange(size), np.arange(size), np.ones(size), *np.empty((2, 0, size)))


class NativeDensity:
    """A graph from vectors to a value and its gradients in them.

    The interpreter evaluates it, so only unusual Ops need compiling. A graph whose shapes or indices depend
    on the vectors is compiled whole.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        with COMPILE_LOCK:
            function = compile_with_linker(NumpyLinker(), inputs, outputs)
            fgraph, self._shared = function.maker.fgraph, function.get_shared()
            self._tracer = GraphTracer(_inline_inner_graphs(fgraph), len(inputs))
            self._compile_whole_graph = cache(lambda: _compile_whole_graph(inputs, outputs, self._shared))
            self._entry = compile_interpreter()

    def bind_data(
        self,
        data: Mapping[str, Any],
        sizes: Sequence[int],
        affine: Affine | None = None,
        is_single_precision: bool = False,
    ) -> BoundDensity:
        """Bind `data`, for concatenated inputs of lengths `sizes`, as a function of the z of `affine`."""
        builder = TapeBuilder(sum(sizes))
        vectors = [
            Addresses(builder.point.array[start:stop]) for start, stop in pairwise(np.cumsum([0, *sizes]))
        ]
        values = get_shared_values(self._shared, data)
        inputs = [*vectors, *(np.asarray(x, v.type.dtype) for x, v in zip(values, self._shared, strict=True))]
        outputs = None
        if self._tracer.is_static:
            # An Op may reject the random operands from which its shapes are inferred.
            with suppress(ShapeInferenceError):
                outputs = self._tracer.trace_graph(builder, inputs, is_single_precision)
        if outputs is None:
            builder = TapeBuilder(sum(sizes))
            shapes = [(), *(vector.shape for vector in vectors)]
            outputs = builder.add_call(self._compile_whole_graph(), inputs, shapes)
        tape = builder.build_tape(outputs)
        return BoundDensity(self._entry, tape, affine or Affine.make_identity(sum(sizes)), builder.references)


class BoundDensity:
    """The compiled function and references that keep its data alive. Thread-safe."""

    def __init__(self, entry: Any, tape: Tape, affine: Affine, references: Sequence[Any]) -> None:
        arrays = [
            np.ascontiguousarray(x, np.int64 if x.dtype.kind == "i" else float) for x in (*tape, *affine)
        ]
        self._table = np.array([(array.ctypes.data, array.size) for array in arrays], np.int64)
        self._references, self.size = (entry, arrays, references), len(affine.centre)
        self.address, self.data_address = entry.address, self._table.ctypes.data
        self._call = _PROTOTYPE(self.address)

    def __call__(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        buffer = np.empty(2 * self.size + 1)
        buffer[: self.size], address, stride = z, buffer.ctypes.data, buffer.itemsize * self.size
        if (
            self._call(self.size, address, address + stride, address + 2 * stride, self.data_address)
            == STATUS_FAILED
        ):
            raise FloatingPointError("The model's compiled graph raised an error.")
        return float(buffer[-1]), buffer[self.size : -1]


def _compile_whole_graph(
    inputs: Sequence[Variable], outputs: Sequence[Variable], shared: Sequence[Variable]
) -> CompiledCall:
    with COMPILE_LOCK:
        arguments = [variable.type() for variable in shared]
        outputs = clone_replace(list(outputs), dict(zip(shared, arguments, strict=True)))
        return CompiledCall.from_graph([*inputs, *arguments], outputs)


def _inline_inner_graphs(fgraph: FunctionGraph) -> FunctionGraph:
    fgraph = FunctionGraph(fgraph.inputs, fgraph.outputs)
    while nodes := [node for node in fgraph.toposort() if isinstance(node.op, OpFromGraph)]:
        for node in nodes:
            fgraph.replace_all(list(zip(node.outputs, inline_ofg_node(node), strict=True)))
    return fgraph
