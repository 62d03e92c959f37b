"""The translation of a PyTensor graph to the interpreter's instructions, for the shapes of one data set."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.compile.ops import DeepCopyOp, ViewOp
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, elemwise, extra_ops, subtensor
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.type import TensorType

from bayesirt._backend.compiled_call import CompiledCall, list_call_inputs
from bayesirt._backend.interpreter import Opcode
from bayesirt._backend.likelihood_op import LikelihoodOp
from bayesirt._backend.linkers import convert_to_numpy
from bayesirt._backend.node_grid import NodeGrid
from bayesirt._backend.tape import Addresses, TapeBuilder

type Translation = Callable[..., Any]

_SHAPE_OPS = Shape, Shape_i
_UPDATE_OPS = subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor
#: The Ops that only move elements, with the number of their leading inputs that hold those, or None for all.
_SELECTION_OPS: dict[type, int | None] = {
    **dict.fromkeys([elemwise.DimShuffle, Reshape, SpecifyShape, basic.Alloc, basic.Split], 1),
    **dict.fromkeys([subtensor.Subtensor, subtensor.AdvancedSubtensor, basic.ExtractDiag], 1),
    **dict.fromkeys([DeepCopyOp, ViewOp, CheckAndRaise], 1),
    **dict.fromkeys(_UPDATE_OPS, 2),
    basic.Join: None,
}


class ShapeInferenceError(Exception):
    """An Op raised an error for random operands."""


class GraphTracer:
    """The first `varying_count` inputs of `fgraph` are vectors that change between evaluations."""

    def __init__(self, fgraph: FunctionGraph, varying_count: int) -> None:
        self._fgraph, self._nodes = fgraph, fgraph.toposort()
        self._varying = set(fgraph.inputs[:varying_count])
        for node in self._nodes:
            if self._varying.intersection(node.inputs) and not isinstance(node.op, _SHAPE_OPS):
                self._varying.update(node.outputs)
        nodes = [node for node in self._nodes if node.outputs[0] in self._varying]
        self._translations = {node: _find_translation(node, self._varying) for node in nodes}
        calls = [node for node, translation in self._translations.items() if translation is None]
        #: Whether all shapes and indices are the same at every point.
        self.is_static = all(_is_callable(node, self._varying) for node in calls)
        self._calls = {node: CompiledCall.from_node(node) for node in calls if self.is_static}
        self._functions = {node: convert_to_numpy(node.op, node) for node in self._nodes}

    def trace_graph(
        self, builder: TapeBuilder, inputs: Sequence[Any], is_single_precision: bool
    ) -> list[Any]:
        """Add the instructions to `builder`, and return the outputs."""
        values = dict(zip(self._fgraph.inputs, inputs, strict=True))
        use_counts = {variable: len(clients) for variable, clients in self._fgraph.clients.items()}

        def read_value(variable: Variable) -> Any:
            return variable.data if isinstance(variable, Constant) else values[variable]

        for node in self._nodes:
            arguments, function = [*map(read_value, node.inputs)], self._functions[node]
            with np.errstate(all="ignore"):
                if node in self._calls:
                    call, inputs = self._calls[node], [*map(read_value, list_call_inputs(node))]
                    if is_single_precision and isinstance(node.op, LikelihoodOp):
                        call = CompiledCall.from_node(node, is_single_precision)
                    results = builder.add_call(call, inputs, _infer_shapes(node, function, arguments))
                else:
                    if translate := self._translations.get(node):
                        results = translate(builder, node, function, *arguments)
                    else:
                        results = function(*(x.array if isinstance(x, Addresses) else x for x in arguments))
                    results = results if len(node.outputs) > 1 else [results]
            values |= zip(node.outputs, results, strict=True)
            for variable in node.inputs:
                use_counts[variable] -= 1
                if not use_counts[variable]:
                    values.pop(variable, None)
        return [*map(read_value, self._fgraph.outputs)]


def _find_translation(node: Apply, varying: set[Variable]) -> Translation | None:
    op, dtype = node.op, getattr(node.outputs[0].type, "dtype", "")
    if isinstance(op, elemwise.Elemwise):
        # The arena holds integers as doubles, so a cast to an integer must not need rounding.
        is_exact = dtype == "float64" or all(x.type.dtype == "bool" for x in node.inputs)
        if isinstance(op.scalar_op, ps.Cast | ps.AND | ps.OR | ps.Invert) and not is_exact:
            return None
        # PyTensor's sum of booleans is their disjunction.
        is_disjunction = isinstance(op.scalar_op, ps.Add) and dtype == "bool"
        function = _SCALAR_TRANSLATIONS.get("OR" if is_disjunction else type(op.scalar_op).__name__)
        return function and (lambda builder, _node, _function, *operands: function(builder, *operands))
    if isinstance(op, elemwise.CAReduce):
        return _translate_reduction if type(op.scalar_op).__name__ in _REDUCTIONS else None
    if isinstance(op, basic.MakeVector):
        return lambda builder, _node, _function, *values: Addresses(
            np.array([*map(builder.get_addresses, values)])
        )
    for op_class, count in _SELECTION_OPS.items():
        # These Ops convert their input to `dtype`, which would destroy the addresses.
        if isinstance(op, op_class) and (dtype == "float64" or not isinstance(op, basic.Join | basic.Alloc)):
            if varying.intersection(node.inputs[count:] if count else ()) or getattr(
                op, "ignore_duplicates", False
            ):
                return None
            is_increment = isinstance(op, _UPDATE_OPS) and not op.set_instead_of_inc
            return _translate_increment if is_increment else partial(_translate_selection, count)
    return None


def _is_callable(node: Apply, varying: set[Variable]) -> bool:
    """Return whether `node` can be a `CompiledCall`, which needs doubles of constant shapes."""
    has_dynamic_shape = isinstance(node.op, NodeGrid | basic.ARange | extra_ops.Unique) or getattr(
        getattr(node.op, "info", None), "as_while", False
    )
    return not has_dynamic_shape and all(
        isinstance(x.type, TensorType) and (x not in varying or x.type.dtype == "float64")
        for x in (*list_call_inputs(node), *node.outputs)
    )


def _infer_shapes(node: Apply, function: Callable, arguments: Sequence[Any]) -> list[tuple[int, ...]]:
    if isinstance(node.op, LikelihoodOp):
        return node.op.infer_shape(node, [x.shape for x in arguments[:2]])
    rng = np.random.default_rng(0)
    operands = [rng.uniform(0.1, 0.9, x.shape) if isinstance(x, Addresses) else x for x in arguments]
    try:
        results = function(*operands)
    except Exception as error:
        raise ShapeInferenceError from error
    return [*map(np.shape, results if len(node.outputs) > 1 else [results])]


def _translate_selection(
    count: int | None, builder: TapeBuilder, node: Apply, function: Callable, *arguments: Any
) -> Any:
    """Run the Op itself on the addresses, as doubles."""
    sources = [np.array(builder.get_addresses(x), float) for x in arguments[:count]]
    results = function(*sources, *arguments[len(sources) :])
    return [*map(Addresses, results)] if len(node.outputs) > 1 else Addresses(results)


def _translate_increment(
    builder: TapeBuilder, node: Apply, _function: Callable, base: Any, increment: Any, *indices: Any
) -> Addresses:
    result = builder.copy_values(base)
    targets = result.array[tuple(subtensor.unflatten_index_variables(indices, node.op.idx_list))]
    builder.accumulate_values(Opcode.ADD, targets, increment)
    return result


def _translate_reduction(
    builder: TapeBuilder, node: Any, _function: Callable, operand: Addresses
) -> Addresses:
    (opcode, initial, sign), axes = _REDUCTIONS[type(node.op.scalar_op).__name__], node.op.axis
    is_reduced = [axes is None or axis in axes for axis in range(len(operand.shape))]
    result = builder.copy_values(np.full(np.where(is_reduced, 1, operand.shape).astype(int), initial))
    builder.accumulate_values(opcode, result.array, operand if sign > 0 else _emit_negation(builder, operand))
    result = Addresses(result.array.squeeze(tuple(np.flatnonzero(is_reduced))))
    return result if sign > 0 else _emit_negation(builder, result)


def _make_operator(opcode: Opcode) -> Translation:
    def apply_operator(builder: TapeBuilder, *operands: Any) -> Any:
        # Small operands come first, as broadcasting makes every later operation as large as the result.
        if opcode in (Opcode.ADD, Opcode.MULTIPLY):
            operands = tuple(sorted(operands, key=lambda x: np.prod(np.shape(x))))
        return reduce(partial(builder.apply_operator, opcode), operands)

    return apply_operator


def _make_function(opcode: Opcode) -> Translation:
    return lambda builder, x: builder.apply_function(opcode, x)


_add, _subtract, _multiply, _divide, _maximum, _less, _equal, _mask, _power = (
    _make_operator(opcode) for opcode in Opcode if opcode < Opcode.CALL
)


def _emit_negation(builder: TapeBuilder, x: Any) -> Any:
    return _multiply(builder, x, -1.0)


def _emit_minimum(builder: TapeBuilder, *operands: Any) -> Any:
    return _emit_negation(builder, _maximum(builder, *(_emit_negation(builder, x) for x in operands)))


def _emit_less_equal(builder: TapeBuilder, x: Any, y: Any) -> Any:
    return _add(builder, _less(builder, x, y), _equal(builder, x, y))


def _emit_switch(builder: TapeBuilder, condition: Any, x: Any, y: Any) -> Any:
    if not isinstance(condition, Addresses):
        return Addresses(np.where(condition, builder.get_addresses(x), builder.get_addresses(y)))
    return _add(builder, _mask(builder, condition, x), _mask(builder, _equal(builder, condition, 0.0), y))


def _emit_log1mexp(builder: TapeBuilder, x: Any) -> Any:
    apply = builder.apply_function
    tail = apply(Opcode.LOG1P, _emit_negation(builder, apply(Opcode.EXP, x)))
    return _emit_switch(
        builder,
        _less(builder, x, -0.7),
        tail,
        apply(Opcode.LOG, _emit_negation(builder, apply(Opcode.EXPM1, x))),
    )


#: By the class name of a scalar Op, the opcode, its identity, and -1 if it applies to the negated values.
_REDUCTIONS = {
    "Add": (Opcode.ADD, 0.0, 1),
    "Maximum": (Opcode.MAXIMUM, -np.inf, 1),
    "Minimum": (Opcode.MAXIMUM, -np.inf, -1),
    "OR": (Opcode.MAXIMUM, 0.0, 1),
    "AND": (Opcode.MAXIMUM, -1.0, -1),
}
_SCALAR_TRANSLATIONS: dict[str, Translation] = {
    **{
        name: _make_function(Opcode[name.upper()])
        for name in ("Exp", "Log", "Log1p", "Softplus", "Sigmoid", "Sqrt", "Expm1", "GammaLn")
    },
    "Add": _add,
    "Sub": _subtract,
    "Mul": _multiply,
    "TrueDiv": _divide,
    "Pow": _power,
    "Neg": _emit_negation,
    "Maximum": _maximum,
    "Minimum": _emit_minimum,
    "Log1mexp": _emit_log1mexp,
    "Switch": _emit_switch,
    "LT": _less,
    "LE": _emit_less_equal,
    "EQ": _equal,
    "AND": _multiply,
    "OR": _maximum,
    "GT": lambda builder, x, y: _less(builder, y, x),
    "GE": lambda builder, x, y: _emit_less_equal(builder, y, x),
    "NEQ": lambda builder, x, y: _equal(builder, _equal(builder, x, y), 0.0),
    "Invert": lambda builder, x: _equal(builder, x, 0.0),
    "IsNan": lambda builder, x: _equal(builder, _equal(builder, x, x), 0.0),
    "IsInf": lambda builder, x: _add(builder, _equal(builder, x, np.inf), _equal(builder, x, -np.inf)),
    "Sqr": lambda builder, x: _multiply(builder, x, x),
    "Reciprocal": lambda builder, x: _divide(builder, 1.0, x),
    "Abs": lambda builder, x: _maximum(builder, x, _emit_negation(builder, x)),
    "Sign": lambda builder, x: _subtract(builder, _less(builder, 0.0, x), _less(builder, x, 0.0)),
    "Clip": lambda builder, x, lower, upper: _emit_switch(
        builder, _less(builder, x, lower), lower, _emit_minimum(builder, x, upper)
    ),
    "Second": lambda builder, x, y: Addresses(
        np.broadcast_arrays(builder.get_addresses(x), builder.get_addresses(y))[1]
    ),
    "Cast": lambda _builder, x: x,
    "Identity": lambda _builder, x: x,
}
