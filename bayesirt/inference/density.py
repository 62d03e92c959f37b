"""A PyMC model's log density as a function of one vector, compiled once for each model structure."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.utils import rewrite_graph

from bayesirt._backend import CompiledGraph, compile_graph
from bayesirt._backend.native import Affine, BoundDensity, NativeDensity
from bayesirt.parallel import check_cancellation, map_chunks

type Backend = Literal["numpy", "numba"]

# If one gradient takes fewer seconds than this, GIL contention outweighs the speedup from threads.
_MIN_PARALLEL_SECONDS = 3e-4
_CHUNK_COUNT = 16
_MAX_CHUNK_ELEMENTS = 1_000_000
_BUILD_LOCK = threading.Lock()


@dataclass(frozen=True)
class ModelGraph:
    """A PyMC model, split into its graph structure and its data.

    `build` makes the model from shared variables named like `data`. Graphs with equal `cache_key` must
    build the same graph, and are compiled once. Free variables are vectors; `start` has their unconstrained
    values, in the order of the coordinates. Potentials whose names begin with "log_jacobian" are changes
    of variables.
    """

    cache_key: Hashable
    build: Callable[[Mapping[str, pt.TensorVariable]], pm.Model] = field(compare=False)
    data: Mapping[str, np.ndarray] = field(compare=False)
    start: Mapping[str, np.ndarray] = field(compare=False)
    #: Converts the model's deterministic vectors to the outputs, outside the compiled graph.
    convert_outputs: Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]] = field(
        default=dict, compare=False
    )
    #: The size of the largest intermediate result for one point, if it exceeds the number of coordinates.
    intermediate_size: int = field(default=0, compare=False)

    def build_model(self) -> pm.Model:
        return self.build({name: pytensor.shared(value, name) for name, value in self.data.items()})

    def with_data(self, data: Mapping[str, np.ndarray]) -> ModelGraph:
        """Return the graph with some of its inputs replaced by `data`."""
        return replace(self, data={**self.data, **data})

    @cached_property
    def slices(self) -> dict[str, slice]:
        """Each free variable's slice of the flat parameter vector."""
        ends = np.cumsum([len(values) for values in self.start.values()]).tolist()
        return {name: slice(*limits) for name, *limits in zip(self.start, [0, *ends], ends, strict=False)}

    def evaluate_outputs(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Evaluate the model's deterministic vectors at one point or an array of `points`."""
        names, compiled = _get_compiled_functions(_CacheKey(self)).get_output_function()
        rows = points.reshape(math.prod(points.shape[:-1]), points.shape[-1])

        def evaluate_chunk(chunk: np.ndarray) -> list[np.ndarray]:
            values = compiled(
                *[chunk[:, variable_slice] for variable_slice in self.slices.values()], data=self.data
            )
            return [np.broadcast_to(value, (len(chunk), value.shape[-1])) for value in values]

        # The graph keeps every intermediate result until it returns.
        element_count = max(rows.size, len(rows) * self.intermediate_size)
        chunk_count = min(element_count // _MAX_CHUNK_ELEMENTS + 1, max(len(rows), 1))
        chunk_results = map(evaluate_chunk, np.array_split(rows, chunk_count))
        values = (
            next(chunk_results) if chunk_count == 1 else map(np.concatenate, zip(*chunk_results, strict=True))
        )
        return self.convert_outputs(
            {
                name: value.reshape(*points.shape[:-1], value.shape[-1])
                for name, value in zip(names, values, strict=True)
            }
        )


class Density:
    """The log density and its gradient at a flat vector. Thread-safe.

    The "numpy" backend has no compilation delay. "numba" evaluates faster, and is required for sampling.
    """

    def __init__(
        self, graph: ModelGraph, backend: Backend, jacobian: bool = True, is_single_precision: bool = False
    ) -> None:
        self.start = np.concatenate([np.empty(0), *graph.start.values()])
        self._graph, self._backend, self._jacobian = graph, backend, jacobian
        self._is_single_precision = is_single_precision
        self._compiled = _get_compiled_functions(_CacheKey(graph)).get_density(backend, jacobian)

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        check_cancellation()
        return self._function(x)

    def bind_native_density(self, affine: Affine | None = None) -> BoundDensity:
        sizes = [*map(len, self._graph.start.values())]
        return self._compiled.bind_data(self._graph.data, sizes, affine, self._is_single_precision)

    def with_single_precision(self) -> Density:
        """Return a copy that uses any kernel's faster, single-precision form under the "numba" backend."""
        return Density(self._graph, self._backend, self._jacobian, is_single_precision=True)

    def with_data(self, data: Mapping[str, np.ndarray]) -> Density:
        """Return the density with some of the graph's inputs replaced by `data`."""
        return Density(self._graph.with_data(data), self._backend, self._jacobian, self._is_single_precision)

    @cached_property
    def _function(self) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """The data are bound at the first call, as a sampler uses only `bind_native_density`."""
        return self.bind_native_density() if self._backend == "numba" else self._build_numpy_function()

    def _build_numpy_function(self) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        function, arguments = self._compiled.function, self._compiled.build_arguments(self._graph.data)
        slices = list(self._graph.slices.values())

        def evaluate_density(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, *gradients = function(*[x[variable_slice] for variable_slice in slices], *arguments)
            return float(value), np.concatenate(gradients) if gradients else x

        return evaluate_density

    def evaluate_batch(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log densities and gradients at `points`, in parallel if one evaluation is slow."""
        # The timing must exclude the binding of the data.
        _, start_time = self._function, time.perf_counter()
        results = [self(points[0])]
        if time.perf_counter() - start_time < _MIN_PARALLEL_SECONDS:
            results += map(self, points[1:])
        else:
            chunk_results = map_chunks(
                lambda chunk: [*map(self, points[1:][chunk])],
                len(points) - 1,
                len(points) // _CHUNK_COUNT + 1,
            )
            results += chain.from_iterable(chunk_results)
        values, gradients = zip(*results, strict=True)
        return np.array(values), np.array(gradients)


class _CompiledFunctions:
    """The compiled functions of one model structure."""

    def __init__(self, graph: ModelGraph) -> None:
        with _BUILD_LOCK:
            self._model = graph.build_model()
        assert {variable.name for variable in self._model.free_RVs} == set(graph.start)
        self._value_variables = [self._model.rvs_to_values[self._model[name]] for name in graph.start]
        # The graph outlives this data set, and must not keep it in memory.
        for variable in pytensor.graph.graph_inputs([*self._model.potentials, *self._model.deterministics]):
            if isinstance(variable, pytensor.compile.SharedVariable) and variable.name in graph.data:
                value = variable.get_value(borrow=True)
                variable.set_value(value[:0].copy() if value.ndim else value)
        self.get_density = lru_cache(self._compile_density)
        self.get_output_function = lru_cache(self._compile_deterministics)

    def _compile_density(self, backend: Backend, jacobian: bool) -> Any:
        model = self._model
        potentials = [
            potential
            for potential in model.potentials
            if jacobian or not potential.name.startswith("log_jacobian")
        ]
        with _BUILD_LOCK:
            logp = pm.pytensorf.rewrite_pregrad(model.logp([*model.free_RVs, *potentials], jacobian=jacobian))
            gradients: Any = (
                pt.grad(logp, self._value_variables, disconnected_inputs="ignore")
                if self._value_variables
                else []
            )
            return (NativeDensity if backend == "numba" else compile_graph)(
                self._value_variables, [logp, *gradients]
            )

    def _compile_deterministics(self) -> tuple[list[str], CompiledGraph]:
        model = self._model
        with _BUILD_LOCK:
            batched = {value: pt.dmatrix(value.name) for value in self._value_variables}
            # Rewrite first, because an Op without a vectorised form falls back to a Python loop.
            simplified: Any = rewrite_graph(model.replace_rvs_by_values(model.deterministics))
            outputs: Any = vectorize_graph(simplified, batched)
            return [variable.name for variable in model.deterministics], compile_graph(
                [*batched.values()], outputs
            )


class _CacheKey:
    """A key that passes its graph to the cached function once, then retains only the `cache_key`."""

    def __init__(self, graph: ModelGraph) -> None:
        self.cache_key, self.graphs = graph.cache_key, [graph]

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _CacheKey) and self.cache_key == other.cache_key


@lru_cache(maxsize=128)
def _get_compiled_functions(key: _CacheKey) -> _CompiledFunctions:
    return _CompiledFunctions(key.graphs.pop())
