"""ArviZ's statistics without its warnings about constants, through its setting ``stats.module``.

A posterior keeps constants, such as the reference group's mean, because contrasts and PyMC need their values.
ArviZ's results for these, NaN for R-hat and an empty density, stay the same.
"""

# The signatures are those of ArviZ's functions.
# ruff: noqa: ANN401

import warnings
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

import numpy as np
from arviz_base import rcParams

# The functions that divide by the variance or the range of the draws.
_WRAPPED_FUNCTIONS = {"rhat", "rhat_nested", "mcse", "autocorr", "kde", "power_scale_sense"}


class _Backend:
    """Delegates to ArviZ's default backend, which is imported on first use because that takes a second."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "dataarray_stats":
            raise AttributeError(name)
        module = import_module("arviz_stats.base")
        if name == "array_stats":
            return module.array_stats
        function = getattr(module.dataarray_stats, name)
        return _allow_constants(function) if name in _WRAPPED_FUNCTIONS else function

    # ArviZ looks these two up when the setting changes.
    def eti(self, *arguments: Any, **options: Any) -> Any:
        return self.__getattr__("eti")(*arguments, **options)

    def rhat(self, *arguments: Any, **options: Any) -> Any:
        return self.__getattr__("rhat")(*arguments, **options)

    def __repr__(self) -> str:
        return "'base', without warnings about constants"


def register_arviz_backend() -> None:
    """Select the backend, unless the user has configured another one than ArviZ's default."""
    if rcParams["stats.module"] == "base":
        rcParams["stats.module"] = _Backend()


def _allow_constants(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call_function(*arguments: Any, **options: Any) -> Any:
        # Constants give 0/0. Constant chains with different values give x/0, which still warns.
        with np.errstate(invalid="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Your data appears to have a single value")
            return function(*arguments, **options)

    return call_function
