"""Vectorised elementwise functions for the NumPy backend, where SciPy's and PyTensor's are scalar loops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bayesirt._backend.elementary import exp, sigmoid, softplus
from bayesirt._backend.kernels import compile_kernel


@compile_kernel(error_model="numpy")
def _apply_softplus(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = softplus(values[index])


@compile_kernel(error_model="numpy")
def _apply_sigmoid(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = sigmoid(values[index])


@compile_kernel(error_model="numpy")
def _apply_exp(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = exp(values[index])


def _apply_to_copy(kernel: Callable[[np.ndarray], None], values: Any) -> np.ndarray:
    """The copy has one layout and dtype, so that `kernel` is compiled once."""
    result = np.array(values, float, order="C")
    kernel(result.reshape(-1))
    return result


compute_softplus, compute_sigmoid = (partial(_apply_to_copy, x) for x in (_apply_softplus, _apply_sigmoid))
compute_exp = partial(_apply_to_copy, _apply_exp)
