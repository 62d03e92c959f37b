"""An interpreter of vector instructions, which is compiled once and evaluates the density of any model.

All values of one evaluation are in one array, the arena. An instruction applies one operation to a list of
runs. A run has a length, and for the output and each operand an address and a stride of 0 or 1.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import carray, types
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS

from bayesirt._backend import elementary
from bayesirt._backend.kernels import compile_helper, compile_inline, compute_source_hash
from bayesirt._backend.simd import (
    VECTOR_WIDTH,
    intrinsic,
    load_tile,
    register_operation,
    store_tile,
    sum_tile,
)

# nutpie treats a positive status as a divergence, and aborts on a negative one.
STATUS_NOT_FINITE, STATUS_FAILED = 3, -1
#: The arena begins with a tile of scratch space, and then the point.
POINT_ADDRESS = VECTOR_WIDTH
RUN_FIELD_COUNT = 7
_DOUBLE_POINTER = types.CPointer(types.float64)
#: nutpie's signature: (size, point, gradient, value, user data) -> status.
_SIGNATURE = types.int64(types.uint64, _DOUBLE_POINTER, _DOUBLE_POINTER, _DOUBLE_POINTER, types.voidptr)


class Opcode(IntEnum):
    """MASK is the second operand where the first is not 0, or else 0. From EXP on, there is one operand.

    ADD and MAXIMUM reduce a run whose output has the stride 0. CALL has a function and its table for runs.
    """

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    MAXIMUM = 4
    LESS = 5
    EQUAL = 6
    MASK = 7
    POWER = 8
    CALL = 9
    EXP = 10
    LOG = 11
    LOG1P = 12
    SOFTPLUS = 13
    SIGMOID = 14
    SQRT = 15
    EXPM1 = 16
    GAMMALN = 17


class Tape(NamedTuple):
    """`instructions` has an opcode, and the first and last index in `runs`. `constants` follow the point.

    `addresses` has the arena's size, the address of the constants, and that of the value and the gradient.
    """

    instructions: np.ndarray
    runs: np.ndarray
    addresses: np.ndarray
    constants: np.ndarray


@cache
def compile_interpreter() -> Any:
    """Return the C function. Its user data is a table with the address and size of each array it reads."""
    return compile_c_function(
        _evaluate_density, _SIGNATURE, str(compute_source_hash(__name__, elementary.__name__))
    )


def compile_c_function(function: Callable, signature: Any, cache_key: str | None) -> Any:
    """Compile `function`, and keep it in PyTensor's disk cache unless `cache_key` is None."""
    if cache_key is not None:
        CACHED_SRC_FUNCTIONS[function] = cache_key
    return numba.cfunc(signature, cache=cache_key is not None, error_model="numpy")(function)


@intrinsic
def cast_to_pointer(_typing_context: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate_code


@intrinsic
def _call_function(_typing_context: Any, address: Any, table_address: Any, arena_address: Any) -> Any:
    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        integer = ir.IntType(64)
        function = builder.inttoptr(arguments[0], ir.FunctionType(integer, [integer] * 2).as_pointer())
        return builder.call(function, arguments[1:])

    return types.int64(types.int64, types.int64, types.int64), generate_code


def _evaluate_density(size: int, z_pointer: Any, gradient_pointer: Any, value: Any, data: Any) -> int:
    """The table lists the fields of a `Tape`, then those of an `Affine`, which maps z to the point."""
    table = carray(data, (10, 2), np.int64)
    instructions, addresses = _view_array(table, 0, np.int64), _view_array(table, 2, np.int64)
    runs = carray(cast_to_pointer(table[1, 0]), (table[1, 1] // RUN_FIELD_COUNT, RUN_FIELD_COUNT), np.int64)
    constants, centre, weights = (
        _view_array(table, 3, np.float64),
        _view_array(table, 4, np.float64),
        _view_array(table, 7, np.float64),
    )
    rows, columns = _view_array(table, 5, np.int64), _view_array(table, 6, np.int64)
    left, right = _view_array(table, 8, np.float64), _view_array(table, 9, np.float64)
    z, gradient = carray(z_pointer, size), carray(gradient_pointer, size)
    # The arena starts a cache line, and tiles may read beyond its last value.
    buffer = np.empty(addresses[0] + 2 * VECTOR_WIDTH)
    arena = buffer[-np.intp(buffer.ctypes.data) // 8 % VECTOR_WIDTH :]
    for k in range(len(constants)):
        arena[np.uintp(addresses[1] + k)] = constants[k]
    for k in range(len(centre)):
        arena[POINT_ADDRESS + k], gradient[k] = centre[k], 0.0
    _add_product(rows, columns, weights, left, right, z, arena[POINT_ADDRESS : POINT_ADDRESS + len(z)])
    if not _run_tape(instructions, runs, arena):
        return STATUS_FAILED
    result = arena[addresses[2] :]
    _add_product(columns, rows, weights, right, left, result[1 : 1 + len(z)], gradient)
    # Reading `buffer` keeps it allocated while the helpers use its address.
    value[0] = total = buffer[len(buffer) - len(result)]
    for k in range(len(gradient)):
        total += gradient[k]
    return 0 if np.isfinite(total) else STATUS_NOT_FINITE


@numba.njit(inline="always")
def _view_array(table: np.ndarray, row: int, dtype: Any) -> np.ndarray:
    return carray(cast_to_pointer(table[row, 0]), (table[row, 1],), dtype)


@compile_helper(fastmath={"reassoc", "contract"})
def _add_product(
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    vector: np.ndarray,
    out: np.ndarray,
) -> None:
    for k in range(len(rows)):
        out[np.uintp(rows[k])] += weights[k] * vector[np.uintp(columns[k])]
    for start in range(0, len(left), max(len(out), 1)):
        left_row, right_row, projection = left[start:], right[start:], 0.0
        for j in range(len(vector)):
            projection += right_row[j] * vector[j]
        for j in range(len(out)):
            out[j] += projection * left_row[j]


@compile_helper()
def _run_tape(instructions: np.ndarray, runs: np.ndarray, arena: np.ndarray) -> bool:
    """Return whether every call succeeded."""
    for index in range(0, len(instructions), 3):
        opcode, first, last = instructions[index], instructions[index + 1], instructions[index + 2]
        if opcode == Opcode.CALL.value:
            if _call_function(first, last, np.int64(arena.ctypes.data)):
                return False
            continue
        for k in range(np.uintp(first), np.uintp(last)):
            length, out, left, right = runs[k, 0], runs[k, 1], runs[k, 2], runs[k, 3]
            out_stride, left_stride, right_stride = runs[k, 4], runs[k, 5], runs[k, 6]
            if opcode >= Opcode.EXP.value:
                _apply_function(opcode, arena[left : left + length], arena[out : out + length])
            elif opcode == Opcode.POWER.value:
                for q in range(length):
                    arena[out + q] = arena[left + q * left_stride] ** arena[right + q * right_stride]
            elif out_stride:
                _apply_operator(opcode, arena, length, out, left, left_stride, right, right_stride)
            else:
                _reduce_run(opcode, arena, length, out, right, right_stride)
    return True


@compile_inline()
def _apply_operator(
    opcode: int,
    arena: np.ndarray,
    length: int,
    out: int,
    left: int,
    left_stride: int,
    right: int,
    right_stride: int,
) -> None:
    for q in range(0, length, VECTOR_WIDTH):
        x, y = _load_operand(arena, left, left_stride, q), _load_operand(arena, right, right_stride, q)
        if opcode == Opcode.ADD.value:
            result = x + y
        elif opcode == Opcode.MULTIPLY.value:
            result = x * y
        elif opcode == Opcode.SUBTRACT.value:
            result = x - y
        elif opcode == Opcode.DIVIDE.value:
            result = x / y
        elif opcode == Opcode.MAXIMUM.value:
            result = _propagate_maximum(x, y)
        elif opcode == Opcode.LESS.value:
            result = _indicate_less(x, y)
        elif opcode == Opcode.EQUAL.value:
            result = _indicate_equal(x, y)
        else:
            result = _apply_mask(x, y)
        if q + VECTOR_WIDTH <= length:
            store_tile(arena, out + q, result)
        else:
            store_tile(arena, 0, result)
            for lane in range(length - q):
                arena[np.uintp(out + q + lane)] = arena[lane]


@compile_inline()
def _load_operand(arena: np.ndarray, address: int, stride: int, offset: int) -> Any:
    tile = load_tile(arena, address + offset * stride, VECTOR_WIDTH)
    return tile if stride else _take_second(tile, arena[np.uintp(address)])


@compile_inline()
def _reduce_run(opcode: int, arena: np.ndarray, length: int, out: int, operand: int, stride: int) -> None:
    total, q = arena[np.uintp(out)], 0
    if opcode == Opcode.ADD.value and stride and length >= VECTOR_WIDTH:
        sums, q = load_tile(arena, operand, VECTOR_WIDTH), VECTOR_WIDTH
        while q + VECTOR_WIDTH <= length:
            sums, q = sums + load_tile(arena, operand + q, VECTOR_WIDTH), q + VECTOR_WIDTH
        total += sum_tile(sums)
    for k in range(q, length):
        x = arena[np.uintp(operand + k * stride)]
        total = total + x if opcode == Opcode.ADD.value else x if x > total or x != x else total
    arena[np.uintp(out)] = total


@compile_helper()
def _apply_function(opcode: int, x: np.ndarray, out: np.ndarray) -> None:
    # Each function has its own loop, which LLVM vectorises.
    if opcode == Opcode.EXP.value:
        for k in range(len(x)):
            out[k] = elementary.exp(x[k])
    elif opcode == Opcode.LOG.value:
        for k in range(len(x)):
            out[k] = elementary.log(x[k])
    elif opcode == Opcode.LOG1P.value:
        for k in range(len(x)):
            out[k] = elementary.log1p(x[k])
    elif opcode == Opcode.SOFTPLUS.value:
        for k in range(len(x)):
            out[k] = elementary.softplus(x[k])
    elif opcode == Opcode.SIGMOID.value:
        for k in range(len(x)):
            out[k] = elementary.sigmoid(x[k])
    elif opcode == Opcode.SQRT.value:
        for k in range(len(x)):
            out[k] = np.sqrt(x[k])
    else:
        for k in range(len(x)):
            out[k] = math.expm1(x[k]) if opcode == Opcode.EXPM1.value else math.lgamma(x[k])


def _define_tile_function(emit_instruction: Callable) -> Callable:
    """Return a function of two tiles that only kernels can call."""

    def apply_elementwise(left: Any, right: Any) -> Any:
        raise NotImplementedError

    register_operation([apply_elementwise], emit_instruction)
    return apply_elementwise


def _emit_indicator(comparison: str, builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, left, right), left.type(1.0), left.type(0.0))


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    is_left = builder.or_(builder.fcmp_ordered(">", left, right), builder.fcmp_unordered("!=", left, left))
    return builder.select(is_left, left, right)


def _emit_mask(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_unordered("!=", left, left.type(0.0)), right, left.type(0.0))


_propagate_maximum, _apply_mask = _define_tile_function(_emit_maximum), _define_tile_function(_emit_mask)
_indicate_less = _define_tile_function(partial(_emit_indicator, "<"))
_indicate_equal = _define_tile_function(partial(_emit_indicator, "=="))
_take_second = _define_tile_function(lambda _builder, _left, right: right)
