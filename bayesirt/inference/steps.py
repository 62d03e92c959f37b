"""What the optimisers share: bounds, line searches, and Hessian-vector products by finite differences."""

from collections.abc import Callable

import numpy as np

from bayesirt.inference.density import Density
from bayesirt.inference.normal import FINITE_DIFFERENCE_STEP

type Bounds = tuple[np.ndarray, np.ndarray]

#: The improvement in log density below which an optimiser has converged.
MIN_IMPROVEMENT = 1e-7
#: The factor by which a rejected step is shortened.
BACKTRACKING_FACTOR = 0.4
# A step may double a coordinate, but its limit is within this range.
_DISPLACEMENT_LIMITS = 5.0, 25.0
_MAX_TRIAL_COUNT, _CUSTOM_TRIAL_COUNT = 25, 2


def make_infinite_bounds(point: np.ndarray) -> Bounds:
    return np.full(len(point), -np.inf), np.full(len(point), np.inf)


def clip_to_bounds(point: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Clip `point` to `bounds`, and snap coordinates within rounding error (1e-12) of a bound onto it."""
    return np.where(
        point < bounds[0] + 1e-12, bounds[0], np.where(point > bounds[1] - 1e-12, bounds[1], point)
    )


def find_active_bounds(point: np.ndarray, direction: np.ndarray, bounds: Bounds) -> np.ndarray:
    return ((point <= bounds[0]) & (direction <= 0)) | ((point >= bounds[1]) & (direction >= 0))


def get_feasible_directions(point: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Return 1 or -1 where a finite-difference step is feasible in that direction only, otherwise 0."""
    return np.where(
        point >= bounds[1] - FINITE_DIFFERENCE_STEP, -1.0, point <= bounds[0] + FINITE_DIFFERENCE_STEP
    )


def compute_hessian_products(
    density: Density,
    point: np.ndarray,
    gradient: np.ndarray,
    upper: np.ndarray,
    vectors: np.ndarray,
    step_size: float = FINITE_DIFFERENCE_STEP,
) -> np.ndarray:
    """Multiply each row of `vectors` by the precision, by finite differences (backward at `upper`)."""
    if not len(vectors):
        return vectors
    steps = step_size / np.maximum(np.abs(vectors).max(axis=1, keepdims=True), 1e-300)
    steps[(point + steps * vectors > upper).any(axis=1)] *= -1
    return (gradient - density.evaluate_batch(point + steps * vectors)[1]) / steps


def run_line_search(
    density: Density,
    point: np.ndarray,
    value: float,
    gradient: np.ndarray,
    step: np.ndarray,
    bounds: Bounds,
    min_improvement: float = MIN_IMPROVEMENT,
    shorten_step: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda step, _: BACKTRACKING_FACTOR * step,
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """Backtrack from `step` to the Armijo condition, and return the point, value and gradient.

    `shorten_step` takes a rejected step and the gradient at its end. Return None if the predicted improvement
    is at most `min_improvement` or no step is accepted.
    """
    if not gradient @ step > min_improvement:
        return None
    step = step / max(1, np.max(np.abs(step) / np.clip(np.abs(point), *_DISPLACEMENT_LIMITS)))
    for trial_index in range(_MAX_TRIAL_COUNT):
        trial = clip_to_bounds(point + step, bounds)
        trial_value, trial_gradient = density(trial)
        if trial_value >= value + 1e-4 * (gradient @ step) and np.isfinite(trial_gradient).all():
            return trial, trial_value, trial_gradient
        # Only shortening the whole step is certain to succeed eventually.
        is_custom = trial_index < _CUSTOM_TRIAL_COUNT
        step = shorten_step(step, trial_gradient) if is_custom else BACKTRACKING_FACTOR * step
        if gradient @ step < min_improvement / 10:
            break
    return None
