"""A tile of floating-point numbers as one numba value, which LLVM keeps in SIMD registers.

The kernel's loops are too short for LLVM's loop vectoriser: its alias checks and remainder loops cost more
than the arithmetic. A tile's size must be a literal multiple of `VECTOR_WIDTH`. There are no bounds checks.
The arithmetic operators apply elementwise.
"""

import operator
import platform
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

# Typed as Any, because its type hints include the typing context, which callers do not pass.
intrinsic: Any = extending.intrinsic(prefer_literal=True)
#: The number of doubles in a cache line, and in the widest SIMD register.
VECTOR_WIDTH = 8
_VECTOR = ir.VectorType(ir.DoubleType(), VECTOR_WIDTH)
_LANE_INDICES = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)


class _Tile(types.Type):
    """An array of vectors: LLVM makes poor code for one long vector unless its size is a power of two."""

    def __init__(self, size: int, dtype: Any) -> None:
        self.n_vectors, self.dtype = size // VECTOR_WIDTH, dtype
        self.vector = ir.VectorType(ir.FloatType(), VECTOR_WIDTH) if dtype == types.float32 else _VECTOR
        super().__init__(name=f"Tile{size}_{dtype}")


@register_model(_Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: _Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, tile.n_vectors))


def _get_vector_addresses(
    context: Any, builder: Any, signature: Any, arguments: Any, tile: _Tile
) -> list[Any]:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    base_address = builder.bitcast(builder.gep(data, [arguments[1]]), tile.vector.as_pointer())
    return [cgutils.gep(builder, base_address, k) for k in range(tile.n_vectors)]


def _shuffle_lanes(builder: Any, vector: Any, lanes: Iterable[int]) -> Any:
    return builder.shuffle_vector(vector, vector, _LANE_INDICES(list(lanes)))


def _broadcast_number(builder: Any, number: Any) -> Any:
    first_lane = builder.insert_element(
        ir.VectorType(number.type, VECTOR_WIDTH)(ir.Undefined), number, ir.IntType(32)(0)
    )
    return _shuffle_lanes(builder, first_lane, [0] * VECTOR_WIDTH)


@intrinsic
def load_tile(_typing_context: Any, array: Any, offset: Any, size: Any) -> Any:
    """Load a tile of `size` elements from a contiguous `array`, starting at the flat index `offset`."""
    tile = _Tile(size.literal_value, array.dtype)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addresses = _get_vector_addresses(context, builder, signature, arguments, tile)
        return cgutils.pack_array(
            builder, [builder.load(address, align=4, typ=tile.vector) for address in addresses]
        )

    return tile(array, types.intp, size), generate_code


@intrinsic
def store_tile(_typing_context: Any, array: Any, offset: Any, tile: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for k, address in enumerate(_get_vector_addresses(context, builder, signature, arguments, tile)):
            builder.store(builder.extract_value(arguments[2], k), address, align=4)

    return types.void(array, types.intp, tile), generate_code


@intrinsic
def add_tile(_typing_context: Any, array: Any, offset: Any, tile: Any) -> Any:
    """Add `tile` to the elements of `array` from `offset` on."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for k, address in enumerate(_get_vector_addresses(context, builder, signature, arguments, tile)):
            previous = builder.load(address, align=4, typ=tile.vector)
            builder.store(builder.fadd(previous, builder.extract_value(arguments[2], k)), address, align=4)

    return types.void(array, types.intp, tile), generate_code


@intrinsic
def hide_from_optimizer(_typing_context: Any, index: Any) -> Any:
    """Return `index`. LLVM cannot then count a loop's iterations, and so does not unroll a short loop."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(arguments[0].type, [arguments[0].type])
        return builder.asm(function_type, "", "=r,0", arguments, side_effect=False)

    return index(index), generate_code


@intrinsic
def transpose_block(
    _typing_context: Any,
    source: Any,
    offset: Any,
    stride: Any,
    target: Any,
    target_offset: Any,
    target_stride: Any,
) -> Any:
    """Copy a square of `VECTOR_WIDTH` rows, which are a stride apart, to the columns of one in `target`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sources, targets = (
            [
                builder.bitcast(
                    builder.gep(
                        context.make_array(signature.args[k])(context, builder, arguments[k]).data,
                        [
                            builder.add(
                                arguments[k + 1], builder.mul(arguments[k + 2], arguments[k + 2].type(row))
                            )
                        ],
                    ),
                    _VECTOR.as_pointer(),
                )
                for row in range(VECTOR_WIDTH)
            ]
            for k in (0, 3)
        )
        rows = [builder.load(address, align=8, typ=_VECTOR) for address in sources]
        # Each pass exchanges one bit of the row index with the same bit of the column index.
        for bit in (1, 2, 4):
            rows = [
                builder.shuffle_vector(
                    rows[row & ~bit],
                    rows[row | bit],
                    _LANE_INDICES(
                        [(k & ~bit) + (row & bit) + VECTOR_WIDTH * bool(k & bit) for k in range(VECTOR_WIDTH)]
                    ),
                )
                for row in range(VECTOR_WIDTH)
            ]
        for vector, address in zip(rows, targets, strict=True):
            builder.store(vector, address, align=8)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), generate_code


def register_operation(functions: Iterable[Callable], emit_instruction: Callable) -> None:
    """Define binary `functions` elementwise, on two tiles or on a tile and a number."""

    def infer_type(left: Any, right: Any) -> Any:
        return next((operand for operand in (left, right) if isinstance(operand, _Tile)), None)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [
            cgutils.unpack_tuple(builder, value)
            if isinstance(value_type, _Tile)
            else [
                _broadcast_number(
                    builder, context.cast(builder, value, value_type, signature.return_type.dtype)
                )
            ]
            * signature.return_type.n_vectors
            for value, value_type in zip(arguments, signature.args, strict=True)
        ]
        return cgutils.pack_array(
            builder, [emit_instruction(builder, *pair) for pair in zip(*operands, strict=True)]
        )

    for function in functions:
        extending.type_callable(function)(lambda _context: infer_type)
        for operand_types in ((_Tile, _Tile), (_Tile, types.Number), (types.Number, _Tile)):
            extending.lower_builtin(function, *operand_types)(generate_code)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def take_maximum(left: Any, right: Any) -> Any:
    """Return the elementwise maximum, which is `right` where either is NaN. Only kernels call this."""
    return np.fmax(left, right)


register_operation((operator.add, operator.iadd), ir.IRBuilder.fadd)
register_operation((operator.sub, operator.isub), ir.IRBuilder.fsub)
register_operation((operator.mul, operator.imul), ir.IRBuilder.fmul)
register_operation((operator.truediv,), ir.IRBuilder.fdiv)
register_operation((take_maximum,), _emit_maximum)


def _emit_reduction(
    emit_instruction: Callable, _context: Any, builder: Any, _signature: Any, arguments: Any
) -> Any:
    combine_vectors = partial(emit_instruction, builder)
    vector = reduce(combine_vectors, cgutils.unpack_tuple(builder, arguments[0]))
    for distance in (4, 2, 1):
        vector = combine_vectors(
            vector, _shuffle_lanes(builder, vector, (k ^ distance for k in range(VECTOR_WIDTH)))
        )
    return builder.extract_element(vector, ir.IntType(32)(0))


@intrinsic
def sum_tile(_typing_context: Any, tile: Any) -> Any:
    """Sum the tile, in an order that is the same on every processor."""
    return tile.dtype(tile), partial(_emit_reduction, ir.IRBuilder.fadd)


@intrinsic
def find_tile_maximum(_typing_context: Any, tile: Any) -> Any:
    """Return the maximum of a tile without NaN."""
    return tile.dtype(tile), partial(_emit_reduction, _emit_maximum)


@intrinsic
def exchange_float_mode(_typing_context: Any, kept_bits: Any, set_bits: Any) -> Any:
    """Update this thread's MXCSR register, and return its previous value. Only x86 has one."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        integer = ir.IntType(32)
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return ir.IntType(64)(0)
        slot = cgutils.alloca_once(builder, integer)
        function_type = ir.FunctionType(ir.VoidType(), [slot.type])
        store, load = (
            cgutils.get_or_insert_function(builder.module, function_type, f"llvm.x86.sse.{name}")
            for name in ("stmxcsr", "ldmxcsr")
        )
        builder.call(store, [slot])
        previous = builder.zext(builder.load(slot), ir.IntType(64))
        builder.store(
            builder.trunc(builder.or_(builder.and_(previous, arguments[0]), arguments[1]), integer), slot
        )
        builder.call(load, [slot])
        return previous

    return types.int64(types.int64, types.int64), generate_code
