"""Maximum likelihood and Warm's weighted likelihood estimates, for all patterns at once."""

from dataclasses import dataclass

import numba
import numpy as np

from bayesirt._backend import compile_kernel
from bayesirt.latent.model_data import ModelData
from bayesirt.parameters import Values
from bayesirt.results import Fit

_NODE_COUNT, _HALF_WIDTH = 128, 5.0
_DEFAULT_RANGE = -6.0, 6.0


@dataclass(frozen=True)
class Roots:
    """Estimates by response pattern.

    `is_extreme` marks the patterns whose likelihood has no finite maximum.
    """

    ability: np.ndarray
    information: np.ndarray
    is_extreme: np.ndarray


def compute_information_terms(
    fit: Fit, draw: Values, theta: np.ndarray, order: int = 1, item: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return each score's derivative l′, each item's information ΣP′²/P and, with order 2, ΣP′P″/P."""
    log_p, slope, *second_derivatives = fit.model.curves.compute_log_probabilities(draw, theta, order, item)
    weighted = np.exp(log_p) * slope
    return [
        slope,
        (weighted * slope).sum(axis=0),
        *((weighted * (values + slope**2)).sum(axis=0) for values in second_derivatives),
    ]


def find_roots(fit: Fit, model_data: ModelData, draw: Values, weighted: bool) -> Roots:
    """Tabulate each pattern's estimating function, take its global maximum, and interpolate there.

    Unlike Newton's method, this does not converge to the local maxima that guessing causes.
    """
    lower, upper = _DEFAULT_RANGE if fit.grid is None else (fit.grid.lower, fit.grid.upper)
    centre, unit = (lower + upper) / 2, (upper - lower) / 5
    # The nodes are dense near `centre`, and have a wide range for persons with few, low-slope items.
    u = np.linspace(-1, 1, _NODE_COUNT) * np.arcsinh(2.5 * _HALF_WIDTH)
    theta = centre + unit * np.sinh(u)
    slope, information, warm = compute_information_terms(fit, draw, theta, order=2)
    tables = [slope, np.broadcast_to(information, slope.shape), np.broadcast_to(warm, slope.shape)]
    table = np.concatenate(tables, axis=-1).reshape(-1, 3 * _NODE_COUNT)
    parts = model_data.plan.map_row_sums(
        table, lambda _, sums: _find_maxima(sums.reshape(-1, 3, _NODE_COUNT), theta, weighted)
    )
    position, total, is_extreme = (np.concatenate(values) for values in zip(*parts, strict=True))
    ability = centre + unit * np.sinh(u[0] + position * (u[1] - u[0]))
    # A maximum with near-zero information is due to a score of probability 0, and is treated as infinite.
    if weighted or not (is_flat := total * unit**2 < 1e-3).any():
        return Roots(ability, total, is_extreme)
    wle = find_roots(fit, model_data, draw, weighted=True)
    return Roots(
        np.where(is_flat, wle.ability, ability),
        np.where(is_flat, wle.information, total),
        is_extreme | is_flat,
    )


@compile_kernel(error_model="numpy")
def _find_maxima(
    sums: np.ndarray, theta: np.ndarray, weighted: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each pattern's maximum as a fractional node index, its information, and `is_extreme`."""
    position, information, is_extreme = (
        np.empty(len(sums)),
        np.empty(len(sums)),
        np.empty(len(sums), np.bool_),
    )
    warm, log_information = np.empty(_NODE_COUNT), np.empty(_NODE_COUNT)
    for p in range(len(sums)):
        for q in range(_NODE_COUNT):
            warm[q] = sums[p, 0, q] + sums[p, 2, q] / (2 * max(sums[p, 1, q], 1e-300))
        position[p], is_extreme[p] = _find_global_maximum(warm if weighted else sums[p, 0], theta)
        if is_extreme[p] and not weighted:
            position[p] = _find_global_maximum(warm, theta)[0]
        first = _get_stencil_start(position[p])
        for q in range(first, first + 4):
            log_information[q] = np.log(max(sums[p, 1, q], 1e-300))
        information[p] = np.exp(_interpolate_cubic(log_information, first, position[p])[0])
    return position, information, is_extreme


@numba.njit(error_model="numpy")
def _find_global_maximum(slope: np.ndarray, theta: np.ndarray) -> tuple[float, bool]:
    """Return the fractional index that maximises the integral of `slope`, and whether an end is higher."""
    integral, max_integral, left = 0.0, -np.inf, -1
    for q in range(_NODE_COUNT - 1):
        integral += (slope[q] + slope[q + 1]) * (theta[q + 1] - theta[q])
        if slope[q] > 0 and slope[q + 1] <= 0 and integral > max_integral:
            max_integral, left = integral, q
    if left < 0:
        return (_NODE_COUNT - 1.0 if integral > 0 else 0.0), True
    # Newton's method, which bisects wherever it would leave the bracket.
    lower, upper, position = left + 0.0, left + 1.0, left + slope[left] / (slope[left] - slope[left + 1])
    for _ in range(30):
        value, derivative = _interpolate_cubic(slope, _get_stencil_start(left), position)
        lower, upper = (position, upper) if value > 0 else (lower, position)
        step = -value / derivative
        position = position + step if lower <= position + step <= upper else (lower + upper) / 2
        if abs(step) < 1e-6:
            break
    return position, not max_integral > max(integral, 0) + 1e-6


@numba.njit
def _get_stencil_start(position: float) -> int:
    return min(max(int(position) - 1, 0), _NODE_COUNT - 4)


@numba.njit(error_model="numpy")
def _interpolate_cubic(values: np.ndarray, first: int, position: float) -> tuple[float, float]:
    """Return the value and the derivative of the cubic through four `values` from index `first`."""
    t, a, b, c, d = position - first, values[first], values[first + 1], values[first + 2], values[first + 3]
    second, third = (c - 2 * b + a) / 2, (d - 3 * (c - b) - a) / 6
    inner = second + (t - 2) * third
    outer = b - a + (t - 1) * inner
    return a + t * outer, outer + t * (inner + (t - 1) * third)
