"""Products with a sparse matrix as PyTensor Ops. The matrix is three plain input arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import _vectorize_node
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key
from scipy import sparse

from bayesirt._backend.kernels import compile_inline, compile_kernel, compute_source_hash
from bayesirt._backend.simd import VECTOR_WIDTH, add_tile, load_tile, store_tile

_WIDE_TILE_WIDTH = 3 * VECTOR_WIDTH


def get_sparse_inputs(matrix: sparse.csr_array) -> dict[str, np.ndarray]:
    """Return the arrays that `multiply_sparse_matrix` takes, in the dtypes for which it is compiled."""
    matrix = matrix.sorted_indices()
    return {
        "row_start": matrix.indptr.astype(np.int64),
        "column": matrix.indices.astype(np.int32),
        "entries": matrix.data.astype(float),
    }


def multiply_sparse_matrix(vector: Any, row_start: Any, column: Any, entries: Any) -> Any:
    """Return ``matrix @ vector`` for a matrix in CSR format."""
    return _SparseDot(False)(vector, row_start, column, entries, row_start[1:])


class _SparseDot(Op):
    """Multiplies along the first input's last axis. The result's last axis is as long as the last input's."""

    __props__ = ("transpose",)

    def __init__(self, transpose: bool) -> None:
        self.transpose = transpose

    def make_node(self, *inputs: Any) -> Apply:
        vector, *others = map(pt.as_tensor, inputs)
        output = pt.tensor(dtype="float64", shape=(*vector.type.shape[:-1], None))
        return Apply(self, [vector.astype("float64"), *others], [output])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        vector, *matrix, template = inputs
        batch_shape, size = vector.shape[:-1], template.shape[-1]
        rows = np.array(vector, order="C").reshape(math.prod(batch_shape), vector.shape[-1])
        output_storage[0][0] = _multiply_csr(rows, *matrix, size, self.transpose).reshape(*batch_shape, size)

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(*shapes[0][:-1], shapes[-1][-1])]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[index == 0] for index in range(len(node.inputs))]

    def pullback(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]
    ) -> list[Variable]:
        gradient: Any = type(self)(not self.transpose)(cotangents[0], *inputs[1:4], inputs[0])
        return [gradient, *(disconnected_type() for _ in inputs[1:])]


class SparseMatrixProduct(_SparseDot):
    """Multiplies a dense matrix from the left. The result has as many rows as the last input."""

    def make_node(self, *inputs: Any) -> Apply:
        matrix, *others = map(pt.as_tensor, inputs)
        return Apply(self, [matrix.astype("float64"), *others], [pt.dmatrix()])

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        dense, *matrix, template = inputs
        dense = np.ascontiguousarray(dense)
        output_storage[0][0] = multiply_csr_matrix(dense, *matrix, len(template), self.transpose)

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(shapes[-1][0], shapes[0][1])]


@_vectorize_node.register(_SparseDot)
def _vectorize_op(op: _SparseDot, node: Apply, *inputs: Any) -> Apply:
    return op.make_node(*inputs)


@register_funcify_default_op_cache_key(_SparseDot)
def _build_numba_function(op: _SparseDot, node: Apply, **_: Any) -> tuple[Callable, int]:
    transpose = op.transpose

    def multiply_vector(vector: Any, row_start: Any, column: Any, entries: Any, template: Any) -> np.ndarray:
        rows = vector.copy().reshape((1, len(vector)))
        # A literal flag would make numba compile the kernel again.
        return _multiply_csr(rows, row_start, column, entries, len(template), transpose and len(rows) > 0)[0]

    return numba_njit(multiply_vector), compute_source_hash(__name__)


@register_funcify_default_op_cache_key(SparseMatrixProduct)
def _build_numba_matrix_function(op: SparseMatrixProduct, **_: Any) -> tuple[Callable, int]:
    transpose = op.transpose

    def multiply_matrix(dense: Any, row_start: Any, column: Any, entries: Any, template: Any) -> np.ndarray:
        is_transposed = transpose and len(row_start) > 0
        return multiply_csr_matrix(
            np.ascontiguousarray(dense), row_start, column, entries, len(template), is_transposed
        )

    return numba_njit(multiply_matrix), compute_source_hash(__name__)


@compile_kernel()
def multiply_csr_matrix(
    dense: np.ndarray,
    row_start: np.ndarray,
    column: np.ndarray,
    entries: np.ndarray,
    size: int,
    transpose: bool,
) -> np.ndarray:
    """Return the product, of `size` rows. The width of `dense` must be a multiple of `VECTOR_WIDTH`."""
    width = dense.shape[1]
    result = np.zeros((size, width))
    for row in range(len(row_start) - 1):
        start, end, q = row_start[row], row_start[row + 1], 0
        while q + _WIDE_TILE_WIDTH <= width:
            _multiply_tile(_WIDE_TILE_WIDTH, dense, column, entries, (row, start, end, q), transpose, result)
            q += _WIDE_TILE_WIDTH
        while q < width:
            _multiply_tile(VECTOR_WIDTH, dense, column, entries, (row, start, end, q), transpose, result)
            q += VECTOR_WIDTH
    return result


@compile_inline()
def _multiply_tile(
    tile_width: int,
    dense: np.ndarray,
    column: np.ndarray,
    entries: np.ndarray,
    indices: tuple,
    transpose: bool,
    result: np.ndarray,
) -> None:
    """Add one sparse row's terms for `tile_width` columns, with that row's tile held in registers."""
    (row, start, end, q), width = indices, dense.shape[1]
    tile = load_tile(dense if transpose else result, row * width + q, tile_width)
    if transpose:
        for k in range(np.uintp(start), np.uintp(end)):
            index = column[k] * width + q
            add_tile(result, index, tile * entries[k])
    else:
        for k in range(np.uintp(start), np.uintp(end)):
            tile += load_tile(dense, column[k] * width + q, tile_width) * entries[k]
        store_tile(result, row * width + q, tile)


@compile_kernel(fastmath={"reassoc", "contract"})
def _multiply_csr(
    rows: np.ndarray,
    row_start: np.ndarray,
    column: np.ndarray,
    entries: np.ndarray,
    size: int,
    transpose: bool,
) -> np.ndarray:
    result = np.zeros((len(rows), size))
    for batch in range(len(rows)):
        source, target = rows[batch], result[batch]
        for row in range(len(row_start) - 1):
            start, end = row_start[row], row_start[row + 1]
            # Numeric predictors fill adjacent columns, which vector instructions can load.
            is_contiguous = end - start >= 8 and column[end - 1] - column[start] == end - start - 1
            if is_contiguous:
                weights = entries[start:end]
                segment = (target if transpose else source)[column[start] : column[start] + end - start]
                total = source[row] if transpose else 0.0
                if transpose:
                    for k in range(end - start):
                        segment[k] += weights[k] * total
                else:
                    for k in range(end - start):
                        total += weights[k] * segment[k]
                    target[row] = total
            elif transpose:
                for k in range(start, end):
                    target[column[k]] += entries[k] * source[row]
            else:
                for k in range(start, end):
                    target[row] += entries[k] * source[column[k]]
    return result
