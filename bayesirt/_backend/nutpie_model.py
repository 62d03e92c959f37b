"""A native density in the form that `nutpie.sample` takes."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from nutpie import _lib
from nutpie.sample import CompiledModel

from bayesirt._backend.native import BoundDensity


@dataclass(frozen=True)
class NativeModel(CompiledModel):
    """A nutpie model with one variable, "z". nutpie's class for PyMC would recompile for each data set."""

    density: BoundDensity

    @property
    def n_dim(self) -> int:
        return self.density.size

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"z": (self.n_dim,)}

    @property
    def coords(self) -> dict[str, Any]:
        return {}

    def _make_sampler(self, settings: Any, init_mean: Any, cores: int, *progress_arguments: Any) -> Any:
        size, density = self.n_dim, self.density
        # nutpie populates `sizes` and `dims`.
        sizes: dict[str, int] = {}
        dims: dict[str, Any] = {}
        model = _lib.PyMcModel(
            _lib.LogpFunc(density.address, density.data_address, self),
            _lib.ExpandFunc(size, size, _compile_expand_function().address, 0, self),
            _lib.PyVariable.new_variables(["z"], ["float64"], [(size,)], sizes, dims),
            size,
            sizes,
            {},
            lambda seed: np.random.default_rng(seed).uniform(-1, 1, size),
            None,
        )
        return _lib.PySampler.from_pymc(settings, cores, model, *progress_arguments)


@cache
def _compile_expand_function() -> Any:
    double_pointer = types.CPointer(types.float64)
    return numba.cfunc(
        types.int64(types.uint64, types.uint64, double_pointer, double_pointer, types.voidptr), cache=True
    )(_copy_point)


def _copy_point(size: int, _output_size: int, point: Any, output: Any, _data: Any) -> int:
    for k in range(size):
        output[k] = point[k]
    return 0
