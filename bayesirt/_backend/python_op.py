"""An Op that calls a Python function under every backend."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify


class PythonOp(Op):
    """Maps arrays to one array of a constant `shape`. The function's cost should dwarf that of calling it."""

    def __init__(self, function: Callable[..., np.ndarray], dtype: str, shape: tuple[int, ...]) -> None:
        self.function, self.dtype, self.shape = function, dtype, shape

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, [*map(pt.as_tensor, inputs)], [pt.tensor(dtype=self.dtype, shape=self.shape)])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        output_storage[0][0] = self.evaluate(*inputs)

    def evaluate(self, *inputs: Any) -> np.ndarray:
        return np.array(self.function(*map(np.array, inputs)), self.dtype, order="C")

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [self.shape]


@numba_funcify.register(PythonOp)
def _build_numba_function(op: PythonOp, node: Apply, **_: Any) -> Callable:
    # The fallback warns of object mode, which is intended here.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return generate_fallback_impl(op, node)
