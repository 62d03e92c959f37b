"""The assembly of the interpreter's instructions, from operations on arrays of addresses.

A value is the array of its elements' addresses, so indexing, reshaping and broadcasting need no instruction.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from bayesirt._backend.compiled_call import CompiledCall
from bayesirt._backend.interpreter import POINT_ADDRESS, RUN_FIELD_COUNT, Opcode, Tape
from bayesirt._backend.simd import VECTOR_WIDTH

# Until `build_tape`, an address has the index of its buffer in the bits above these.
_OFFSET_BITS = 32


class Addresses:
    """The addresses of an array that depends on the point. Anything else is a constant."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.asarray(array, np.int64)
        self.shape = self.array.shape


class TapeBuilder:
    """`point` is the input. `references` keeps alive what the calls of the tape read."""

    def __init__(self, size: int) -> None:
        self._sizes: list[int] = []
        self._constants: dict[int, np.ndarray] = {}
        self._instructions: list[tuple[Opcode, np.ndarray]] = []
        self._functions: list[int] = []
        self._scalars: dict[bytes, np.ndarray] = {}
        self.references: list[Any] = []
        self.point = self.allocate_buffer((size,))

    def allocate_buffer(self, shape: Sequence[int]) -> Addresses:
        self._sizes.append(size := math.prod(shape))
        start = len(self._sizes) - 1 << _OFFSET_BITS
        return Addresses(np.arange(start, start + size).reshape(shape))

    def get_addresses(self, value: Any) -> np.ndarray:
        """Return the addresses of `value`. A constant is added to the arena, once if it is uniform."""
        if isinstance(value, Addresses):
            return value.array
        value = np.asarray(value, float)
        if value.size and (value == value.flat[0]).all():
            if (key := value.flat[0].tobytes()) not in self._scalars:
                self._scalars[key] = self._add_constant(np.asarray(value.flat[0]))
            return np.broadcast_to(self._scalars[key], value.shape)
        return self._add_constant(value)

    def apply_operator(self, opcode: Opcode, left: Any, right: Any) -> Addresses:
        operands = np.broadcast_arrays(self.get_addresses(left), self.get_addresses(right))
        self._emit_instruction(opcode, (result := self.allocate_buffer(operands[0].shape)).array, *operands)
        return result

    def apply_function(self, opcode: Opcode, operand: Any) -> Addresses:
        operand = self.make_contiguous(operand)
        return self.apply_operator(opcode, operand, operand)

    def copy_values(self, value: Any) -> Addresses:
        return self.apply_operator(Opcode.ADD, value, 0.0)

    def make_contiguous(self, value: Any) -> Addresses:
        is_contiguous = isinstance(value, Addresses) and (np.diff(value.array.ravel()) == 1).all()
        return value if is_contiguous else self.copy_values(value)

    def accumulate_values(self, opcode: Opcode, targets: np.ndarray, value: Any) -> None:
        """Combine each element of `value` with the one at `targets`, which may repeat addresses."""
        targets, operand = np.broadcast_arrays(targets, self.get_addresses(value))
        self._emit_instruction(opcode, targets, targets, operand)

    def _emit_instruction(self, opcode: Opcode, out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        if out.size:
            self._instructions.append((opcode, _find_runs(np.array([out, left, right]).reshape(3, -1))))

    def add_call(self, call: CompiledCall, inputs: Sequence[Any], shapes: Sequence[Any]) -> list[Addresses]:
        """Return the outputs of `call`, which have `shapes`."""
        arguments = [
            self.make_contiguous(x) if isinstance(x, Addresses) else np.asarray(x, dtype, order="C")
            for x, dtype in zip(inputs, call.dtypes, strict=True)
        ]
        outputs = [self.allocate_buffer(shape) for shape in shapes]
        table = np.zeros((len(arguments) + len(outputs), call.column_count), np.int64)
        for row, x in zip(table, [*arguments, *(Addresses(x.array.ravel()) for x in outputs)], strict=True):
            row[:2] = (
                (x.array.flat[0] if x.array.size else 0, 1)
                if isinstance(x, Addresses)
                else (x.ctypes.data, 0)
            )
            row[2 : 2 + len(x.shape)] = x.shape
        self._instructions.append((Opcode.CALL, table))
        self._functions.append(call.function.address)
        self.references += [call, table, *(x for x in arguments if not isinstance(x, Addresses))]
        return outputs

    def build_tape(self, outputs: Sequence[Any]) -> Tape:
        """Return the tape that computes the concatenation of `outputs`."""
        result = self.copy_values(
            Addresses(np.concatenate([self.get_addresses(x) for x in outputs], axis=None))
        )
        starts, arena_size, constant_start, constants = self._assign_addresses()

        def relocate_addresses(addresses: np.ndarray) -> np.ndarray:
            return starts[addresses >> _OFFSET_BITS] + (addresses & (1 << _OFFSET_BITS) - 1)

        instructions: list[tuple[int, int, int]] = []
        runs, functions, run_count = [], iter(self._functions), 0
        for opcode, table in self._instructions:
            if opcode == Opcode.CALL:
                table[table[:, 1] == 1, 0] = 8 * relocate_addresses(_list_addresses(opcode, table))
                instructions.append((opcode, next(functions), table.ctypes.data))
            else:
                table[:, 1:4] = relocate_addresses(table[:, 1:4])
                instructions.append((opcode, run_count, run_count := run_count + len(table)))
                runs.append(table)
        addresses = np.array([arena_size, constant_start, relocate_addresses(result.array[0])])
        return Tape(np.array(instructions), np.concatenate(runs), addresses, constants)

    def _add_constant(self, value: np.ndarray) -> np.ndarray:
        self._constants[len(self._sizes)] = value
        return self.allocate_buffer(value.shape).array

    def _assign_addresses(self) -> tuple[np.ndarray, int, int, np.ndarray]:
        """Return each buffer's start, the arena's size, and the start and values of the constants.

        A buffer reuses the memory of an equally large one after its last use, so the arena stays in cache.
        """
        sizes = [-(-size // VECTOR_WIDTH) * VECTOR_WIDTH for size in self._sizes]
        starts, constant_start = np.full(len(sizes), -1), POINT_ADDRESS + sizes[0]
        constants = np.concatenate([np.resize(value, sizes[k]) for k, value in self._constants.items()])
        ends = np.cumsum([constant_start, *(sizes[k] for k in self._constants)])
        starts[0], starts[list(self._constants)], arena_size = POINT_ADDRESS, ends[:-1], int(ends[-1])
        used = [np.unique(_list_addresses(*x) >> _OFFSET_BITS).tolist() for x in self._instructions]
        last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
        free_starts = defaultdict[int, list[int]](list)
        for index, buffers in enumerate(used):
            for buffer in buffers:
                if starts[buffer] < 0 and free_starts[sizes[buffer]]:
                    starts[buffer] = free_starts[sizes[buffer]].pop()
                elif starts[buffer] < 0:
                    starts[buffer], arena_size = arena_size, arena_size + sizes[buffer]
            for buffer in buffers:
                if last_use[buffer] == index:
                    free_starts[sizes[buffer]].append(starts[buffer])
        return starts, arena_size, constant_start, constants


def _list_addresses(opcode: Opcode, table: np.ndarray) -> np.ndarray:
    """Return the addresses in the arena that an instruction's runs, or a call's table, begin at."""
    return table[table[:, 1] == 1, 0] if opcode == Opcode.CALL else table[:, 1:4]


def _find_runs(addresses: np.ndarray) -> np.ndarray:
    """Split the columns of (output, left, right) into runs with constant strides of 0 or 1."""
    strides = addresses[:, 1:] - addresses[:, :-1]
    first_strides = strides[:, 0].tolist() if strides.size else [1, 1, 1]
    # Most instructions are one run, for which the general case would take most of the time to bind a tape.
    if {*first_strides} <= {0, 1} and (strides == strides[:, :1]).all():
        return np.array([[addresses.shape[1], *addresses[:, 0].tolist(), *first_strides]])
    is_valid = (strides[0] | strides[1] | strides[2]) >> 1 == 0
    is_break, codes = ~is_valid, strides[0] + 2 * strides[1] + 4 * strides[2]
    changes = np.flatnonzero(is_valid[:-1] & (codes[1:] != codes[:-1])) + 1
    # A new run may have any strides, so only every other one of adjacent changes ends a run.
    first_adjacent = np.maximum.accumulate(changes * (np.diff(changes, prepend=-2) > 1))
    is_break[changes[(changes - first_adjacent) % 2 == 0]] = True
    starts = np.concatenate([[0], np.flatnonzero(is_break) + 1])
    runs = np.ones((len(starts), RUN_FIELD_COUNT), np.int64)
    runs[:, 0], runs[:, 1:4] = np.diff(starts, append=addresses.shape[1]), addresses[:, starts].T
    is_long = runs[:, 0] > 1
    runs[is_long, 4:] = strides[:, starts[is_long]].T
    return runs
