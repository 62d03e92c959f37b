"""Compile a graph once, and run it on any data."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.basic import Linker

from bayesirt._backend.linkers import NumpyLinker, split_graph
from bayesirt.parallel import check_cancellation

# PyTensor's rewrites read and change global settings.
COMPILE_LOCK = threading.RLock()
# These optional rewrites analyse the whole graph, which takes a quarter of the time to compile it.
_SLOW_REWRITES = [
    "dot_diag_to_elemwise",
    "selection_dot_to_indexing",
    "useless_symmetric_transpose",
    "local_greedy_distributor",
]


@dataclass(frozen=True)
class CompiledGraph:
    """A compiled function whose arguments are the graph's inputs, then the values of `shared`."""

    function: Callable[..., Any]
    shared: Sequence[Any]
    precompute_invariants: Callable[..., Any] = lambda: ()

    def build_arguments(self, data: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return the arguments after the inputs: the shared values and the precomputed invariants."""
        values = get_shared_values(self.shared, data)
        return *values, *self.precompute_invariants(*values)

    def __call__(self, *inputs: Any, data: Mapping[str, Any] | None = None) -> Any:
        check_cancellation()
        return self.function(*inputs, *self.build_arguments(data or {}))


def compile_graph(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> CompiledGraph:
    """Return the graph as a function of NumPy calls, with no compilation delay.

    Inputs are not checked or converted: pass arrays of exactly the graph's types.
    """
    with COMPILE_LOCK:
        function = compile_with_linker(NumpyLinker(), inputs, outputs)
        if shared := function.get_shared():
            main_function, precompute_invariants = split_graph(function.maker.fgraph, len(inputs))
            return CompiledGraph(main_function, shared, precompute_invariants)
    return CompiledGraph(function.vm.jit_fn, shared)


def compile_with_linker(
    linker: Linker, inputs: Sequence[Variable], outputs: Sequence[Variable], *rewrites: str
) -> Any:
    query = RewriteDatabaseQuery(
        include=["fast_run", "local_check_parameter_to_ninf_switch", *rewrites], exclude=_SLOW_REWRITES
    )
    with COMPILE_LOCK:
        return pytensor.function(
            list(inputs), list(outputs), mode=Mode(linker, query), on_unused_input="ignore"
        )


def get_shared_values(shared: Sequence[Any], data: Mapping[str, Any]) -> list[Any]:
    """Return each shared variable's value from `data`, defaulting to its stored value."""
    return [data[variable.name] if variable.name in data else variable.get_value() for variable in shared]
