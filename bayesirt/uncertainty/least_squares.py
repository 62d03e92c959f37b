"""Many small bounded least-squares problems at once, by the Levenberg-Marquardt method."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_MAX_ITERATIONS, _TOLERANCE = 500, 1e-10
_DIFFERENCE_STEP, _INITIAL_DAMPING, _MIN_DAMPING = 1e-7, 1e-3, 1e-14

#: Maps problem indices, and their parameters as problems × items × parameters, to the items' residuals.
type ResidualFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Solution(NamedTuple):
    """`x` is problems × items × parameters, and `is_converged` is by problem."""

    x: np.ndarray
    is_converged: np.ndarray


def solve_least_squares(
    compute_residuals: ResidualFunction, start: np.ndarray, bounds: np.ndarray, is_common: np.ndarray
) -> Solution:
    """Minimise each problem's sum of squares. `bounds` has a row of lower and a row of upper bounds.

    An item's residuals depend only on its parameters. Those in `is_common` are equal within a problem.
    """
    x, active, damping = start.copy(), np.arange(len(start)), np.full(len(start), _INITIAL_DAMPING)
    residuals, scale = compute_residuals(active, x), np.zeros(x.shape)
    for _ in range(_MAX_ITERATIONS):
        point, current = x[active], residuals[active]
        # The differences point away from the nearest upper bound.
        shifts = _DIFFERENCE_STEP * np.where(point + _DIFFERENCE_STEP > bounds[1], -1, 1)
        jacobian = np.stack(
            [compute_residuals(active, point + shifts * unit) - current for unit in np.eye(x.shape[2])],
            axis=2,
        )
        jacobian /= shifts[..., None]
        gradient = np.matvec(jacobian, current)
        total_gradient = np.where(is_common, gradient.sum(axis=1, keepdims=True), gradient)
        is_free = np.where(total_gradient > 0, point > bounds[0], point < bounds[1])
        matrix = jacobian @ jacobian.mT * (is_free[..., None] & is_free[..., None, :])
        scale[active] = np.maximum(scale[active], np.vecdot(jacobian, jacobian))
        matrix += (damping[active, None, None] * (scale[active] + _MIN_DAMPING))[..., None] * np.eye(
            x.shape[2]
        )
        candidate = np.clip(point - _solve_arrow_system(matrix, gradient * is_free, is_common), *bounds)
        proposed = compute_residuals(active, candidate)
        before, after = (np.sum(values**2, axis=(1, 2)) for values in (current, proposed))
        is_better = after < before
        x[active[is_better]], residuals[active[is_better]] = candidate[is_better], proposed[is_better]
        damping[active] = np.maximum(damping[active] * np.where(is_better, 1 / 3, 4), _MIN_DAMPING)
        is_converged = np.abs(before - after) <= _TOLERANCE * before
        active = active[~is_converged & (np.abs(candidate - point).max(axis=(1, 2)) > _TOLERANCE)]
        if not len(active):
            break
    return Solution(x, ~np.isin(np.arange(len(x)), active))


def _solve_arrow_system(matrix: np.ndarray, gradient: np.ndarray, is_common: np.ndarray) -> np.ndarray:
    """Return the Newton step from the items' terms, by eliminating the parameters that are not common."""
    augmented = np.concatenate([matrix[..., is_common], gradient[..., None]], axis=-1)
    specific_columns, step = matrix[..., ~is_common], np.empty(gradient.shape)
    eliminated = np.linalg.solve(specific_columns[:, :, ~is_common], augmented[:, :, ~is_common])
    reduced = (augmented[:, :, is_common] - specific_columns[:, :, is_common] @ eliminated).sum(
        1, keepdims=True
    )
    common_step = np.linalg.solve(reduced[..., :-1], reduced[..., -1:])
    step[..., is_common] = common_step[..., 0]
    step[..., ~is_common] = eliminated[..., -1] - (eliminated[..., :-1] @ common_step)[..., 0]
    return step
