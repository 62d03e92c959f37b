"""Equally spaced nodes whose number depends on the parameters."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

from bayesirt._backend.kernels import compute_source_hash
from bayesirt._backend.simd import VECTOR_WIDTH


class NodeGrid(Op):
    """Maps (lower, upper, spacing) to at most `max_count` nodes, which have no gradient.

    JAX needs constant shapes, so it ignores the spacing and uses `static_count` nodes.
    """

    __props__ = ("max_count", "static_count")

    def __init__(self, max_count: int, static_count: int) -> None:
        self.max_count, self.static_count = max_count, static_count

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, [pt.stack(inputs).astype("float64")], [pt.dvector()])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        output_storage[0][0] = _build_function(self.max_count)(inputs[0])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False]]

    def pullback(self, inputs: Sequence[Any], outputs: Any, cotangents: Any) -> list[Variable]:
        return [disconnected_type()]


def _build_function(max_count: int) -> Callable[[np.ndarray], np.ndarray]:
    def compute_nodes(settings: np.ndarray) -> np.ndarray:
        size = (settings[1] - settings[0]) / max(settings[2], 1e-300) + 1
        # A NaN size fails the comparison.
        count = math.ceil(min(size, max_count) / VECTOR_WIDTH) * VECTOR_WIDTH if size > 1 else VECTOR_WIDTH
        return np.linspace(settings[0], settings[1], count)

    return compute_nodes


@register_funcify_default_op_cache_key(NodeGrid)
def _build_numba_function(op: NodeGrid, **_: Any) -> tuple[Callable, int]:
    return numba_njit(_build_function(op.max_count)), compute_source_hash(__name__)
