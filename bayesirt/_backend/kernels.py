"""Numba kernels with a disk cache that tracks their callees' sources and recovers from damaged files."""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import caching
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

from bayesirt._backend.callees import CalleeCompiler

#: For a function that only compiled code calls.
compile_callee: Any = partial(
    cast("Any", numba.njit),
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    pipeline_class=CalleeCompiler,
)
#: As `compile_callee`. It must allocate no arrays, as reference counting is disabled.
compile_helper: Any = partial(compile_callee, _nrt=False)
#: As `compile_helper`, and inlined into its callers.
compile_inline: Any = partial(compile_helper, forceinline=True)


def compile_kernel(**options: Any) -> Callable[[Callable], Any]:
    """``numba.njit(cache=True, nogil=True, **options)``, recompiled when any kernel that it calls changes.

    Numba stamps a cache entry with the function's own file only, but the entry includes its callees' code.
    """

    def decorate_function(function: Callable) -> Any:
        settings: dict[str, Any] = {"cache": True, "nogil": True} | options
        kernel: Any = numba.njit(**settings)(function)
        kernel._cache._cache_file._source_stamp = compute_source_hash(function.__module__)
        return kernel

    return decorate_function


def compute_source_hash(*root_modules: str, extra: str = "") -> int:
    """Hash the source and numeric constants of `root_modules` and of the modules whose kernels they import.

    PyTensor's disk cache key needs it too, as that otherwise ignores an Op's code.
    """
    # This module holds the helpers' compiler options.
    digest, module_names = hashlib.sha256(extra.encode() + Path(__file__).read_bytes()), list(root_modules)
    for name in module_names:
        module = sys.modules[name]
        digest.update(Path(str(module.__file__)).read_bytes())
        for value in vars(module).values():
            if isinstance(value, int | float):
                digest.update(repr(value).encode())
            elif isinstance(value, Dispatcher | _Intrinsic) and value.__module__ not in module_names:
                module_names.append(value.__module__)
    return int.from_bytes(digest.digest()[:8])


class _RecoveringCacheFile(caching.IndexDataCacheFile):
    """Treats a truncated index or data file as a cache miss, and recreates a deleted cache directory."""

    def load(self, key: Any) -> Any:
        with suppress(pickle.UnpicklingError, EOFError):
            return super().load(key)

    def save(self, key: Any, data: Any) -> None:
        Path(self._cache_path).mkdir(parents=True, exist_ok=True)
        try:
            super().save(key, data)
        except pickle.UnpicklingError, EOFError:
            self.flush()
            super().save(key, data)


# Process-wide, because PyTensor creates the caches of the graphs' functions itself.
caching.IndexDataCacheFile = _RecoveringCacheFile  # type: ignore[misc]
