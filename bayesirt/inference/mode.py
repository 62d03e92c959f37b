"""Bound-constrained maximisation of a log density, and its Hessian at the mode."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import linalg, optimize

from bayesirt.inference.block_lbfgs import (
    MEMORY_LENGTH,
    apply_inverse_hessian,
    estimate_blocks,
    limit_block_steps,
    run_block_lbfgs,
)
from bayesirt.inference.block_low_rank import estimate_block_low_rank
from bayesirt.inference.blocks import BlockStructure
from bayesirt.inference.density import Density
from bayesirt.inference.hessian import (
    MAX_SD,
    build_normal_approximation,
    compute_whitening_factor,
    decompose_scaled_matrix,
    is_well_conditioned,
)
from bayesirt.inference.normal import BaseNormal, BlockLowRankNormal, Normal
from bayesirt.inference.steps import (
    MIN_IMPROVEMENT,
    Bounds,
    clip_to_bounds,
    compute_hessian_products,
    find_active_bounds,
    get_feasible_directions,
    make_infinite_bounds,
    run_line_search,
)

# The improvement in log density below which the Hessian need not be recomputed.
_CONVERGENCE_TOLERANCE = 5e-3
_MAX_ASYMMETRY, _LARGE_STEP = 2e-3, 1e-4
_MAX_ITERATIONS, _MAX_INNER_STEPS, _MAX_UNSCALED_STEPS = 25, 200, 25
# With more coordinates, their scales differ too much for an optimiser without a preconditioner.
_MAX_UNSCALED_SIZE = 500
_MAX_CHANGED_FRACTION = 1e-4
# An unidentified direction has an eigenvalue of either sign, but a far smaller one.
_MIN_SADDLE_CURVATURE = 1e-3


@dataclass(frozen=True)
class Mode:
    """A maximum. `precision` is the negative Hessian, and `on_bound` marks the active bounds.

    With too many coordinates, `precision` is empty and `low_rank` holds a block low-rank approximation.
    """

    point: np.ndarray
    value: float
    precision: np.ndarray
    on_bound: np.ndarray
    converged: bool
    low_rank: BlockLowRankNormal | None = None

    @cached_property
    def normal(self) -> BaseNormal:
        """The normal approximation. Coordinates that are on a bound or unidentified have zero variance."""
        if self.low_rank:
            low_rank = self.low_rank.fix_coordinates(self.on_bound)
            return low_rank.fix_coordinates(low_rank.sd > MAX_SD)
        return build_normal_approximation(self.point, self.precision, self.on_bound)

    @cached_property
    def whitening(self) -> BaseNormal:
        """The normal approximation with no fixed coordinates, for an unbounded density."""
        return self.low_rank or Normal(self.point, compute_whitening_factor(self.precision))


def find_approximate_mode(
    density: Density,
    start: np.ndarray,
    get_blocks: Callable[[], BlockStructure],
    bounds: Bounds | None = None,
    is_ill_conditioned: bool = False,
    is_nearly_diagonal: bool = False,
) -> np.ndarray:
    """Return a point near the mode by L-BFGS, without computing the full Hessian.

    Unless `is_ill_conditioned`, a small problem first runs without a preconditioner.
    """
    point, converged = start, not len(start)
    if 0 < len(start) <= _MAX_UNSCALED_SIZE and not is_ill_conditioned:
        point, converged = _run_lbfgs(density, start, bounds)
    if converged:
        return point
    bounds = bounds or make_infinite_bounds(start)
    # Few coordinates have a tight tolerance, for slow progress along the ridges of a few items.
    tolerance = _CONVERGENCE_TOLERANCE * (1 / 200 if len(start) <= _MAX_UNSCALED_SIZE else len(start) / 5000)
    return run_block_lbfgs(
        density, point, get_blocks(), bounds, _MAX_INNER_STEPS, tolerance, is_nearly_diagonal
    )[0]


def estimate_hessian_diagonal(
    density: Density,
    point: np.ndarray,
    blocks: BlockStructure,
    bounds: Bounds | None = None,
    coordinates: slice = slice(None),
) -> np.ndarray:
    """Estimate the diagonal of the negative Hessian at `coordinates`, from products with random vectors."""
    bounds, gradient = bounds or make_infinite_bounds(point), density(point)[1]

    def multiply_precision(probes: np.ndarray) -> np.ndarray:
        products, is_needed = np.zeros_like(probes), probes[:, coordinates].any(axis=1)
        products[is_needed] = compute_hessian_products(density, point, gradient, bounds[1], probes[is_needed])
        return products

    entries = blocks.estimate_entries(multiply_precision, get_feasible_directions(point, bounds), 8)
    return blocks.join_stacks([entries]).diagonal()[coordinates]


def _run_lbfgs(density: Density, start: np.ndarray, bounds: Bounds | None) -> tuple[np.ndarray, bool]:
    """Run L-BFGS-B. Return the last iterate, and whether it converged within `_MAX_UNSCALED_STEPS`."""

    # The lowest objective so far, with its point and gradient.
    best: list[Any] = [1e30, start, np.zeros(len(start))]

    def evaluate_objective(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = density(x.copy())
        if not np.isfinite(value + gradient.sum()):
            # L-BFGS-B terminates at a non-finite value, and backtracks to a step of 0 from a huge one.
            return best[0] + abs(best[2] @ (x - best[1])), -3 * best[2]
        if -value < best[0]:
            best[:] = -value, x.copy(), -gradient
        return -value, -gradient

    objective_values = [np.inf]

    def check_convergence(intermediate_result: optimize.OptimizeResult) -> None:
        # SciPy's `ftol` is relative, so it is too strict for small samples and too loose for large ones.
        objective_values.append(intermediate_result.fun)
        if objective_values[-2] - objective_values[-1] < _CONVERGENCE_TOLERANCE / 10:
            raise StopIteration

    result = optimize.minimize(
        evaluate_objective,
        start,
        method="L-BFGS-B",
        jac=True,
        bounds=None if bounds is None else optimize.Bounds(*bounds),
        callback=check_convergence,
        options={"maxiter": _MAX_UNSCALED_STEPS, "ftol": 0, "maxcor": 20},
    )
    point = result.x if bounds is None else clip_to_bounds(result.x, bounds)
    return point, result.get("nit", 0) < _MAX_UNSCALED_STEPS


def find_mode(
    density: Density,
    start: np.ndarray,
    bounds: Bounds | None = None,
    compute_precision: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
    min_improvement: float = MIN_IMPROVEMENT,
) -> Mode:
    """Restart BFGS from the Hessian until it improves by under `_CONVERGENCE_TOLERANCE`.

    `compute_precision` takes a point and its gradient. The default uses finite differences.
    """
    bounds = bounds or make_infinite_bounds(start)
    compute_precision = compute_precision or partial(_compute_precision, density, bounds[1])
    point, (value, gradient) = start, density(start)
    for _ in range(_MAX_ITERATIONS):
        precision, previous_value = compute_precision(point, gradient), value
        point, value, gradient = _run_bfgs(
            density, point, value, gradient, _make_positive_definite(precision), bounds, min_improvement
        )
        if value - previous_value < _CONVERGENCE_TOLERANCE:
            break
    return Mode(
        point,
        value,
        precision,
        find_active_bounds(point, gradient, bounds),
        value - previous_value < _CONVERGENCE_TOLERANCE,
    )


def find_low_rank_mode(
    density: Density,
    start: np.ndarray,
    blocks: BlockStructure,
    bounds: Bounds | None = None,
    approximate_precision: Callable[[np.ndarray, np.ndarray], BlockLowRankNormal | None] = lambda *_: None,
) -> Mode:
    """As `find_mode`, with a block low-rank approximation of the Hessian.

    `approximate_precision` takes a point and its gradient. If it returns None, finite differences are used.
    """
    point, bounds = start, bounds or make_infinite_bounds(start)
    # An improvement distributed over this many coordinates leaves the Hessian effectively unchanged.
    tolerance = _CONVERGENCE_TOLERANCE * len(point) / 100
    min_improvement = max(MIN_IMPROVEMENT, tolerance / 1e4)
    for _ in range(_MAX_ITERATIONS):
        point, value, gradient, stacks = run_block_lbfgs(
            density, point, blocks, bounds, 10 * _MAX_INNER_STEPS, tolerance / 1000
        )
        feasible_directions, previous_value = get_feasible_directions(point, bounds), value
        if approximation := approximate_precision(point, gradient):
            low_rank = approximation
        else:
            multiply_precision = partial(compute_hessian_products, density, point, gradient, bounds[1])
            stacks = estimate_blocks(density, point, gradient, blocks, bounds, stacks)
            low_rank = estimate_block_low_rank(point, multiply_precision, blocks, feasible_directions, stacks)
        # From a saddle, steps with a constant Hessian would make little progress.
        is_saddle = _has_negative_curvature(low_rank)
        history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=MEMORY_LENGTH * is_saddle)
        for _ in range(_MAX_INNER_STEPS):
            step = apply_inverse_hessian(
                gradient, low_rank.multiply_covariance, history, feasible_directions == 0
            )
            step = limit_block_steps(point, step, blocks, bounds)
            if accepted := run_line_search(density, point, value, gradient, step, bounds, min_improvement):
                history.append((accepted[0] - point, gradient - accepted[2]))
                point, value, gradient = accepted
            elif history:
                history.clear()
            else:
                break
        converged = value - previous_value < tolerance
        # In a very large model, a few degenerate items reach their bounds in every iteration.
        is_changed = feasible_directions != get_feasible_directions(point, bounds)
        # The improvement from a saddle is concentrated in a few coordinates, and changes their Hessian.
        has_left_saddle = is_saddle and value - previous_value > tolerance / 100
        if converged and not has_left_saddle and is_changed.mean() < _MAX_CHANGED_FRACTION:
            break
    return Mode(
        point,
        value,
        np.empty((0, 0)),
        (feasible_directions != 0) | is_changed,
        converged,
        replace(low_rank, centre=point),
    )


def _has_negative_curvature(normal: BlockLowRankNormal) -> bool:
    """Return whether a singular direction's block-whitened eigenvalue is below `-_MIN_SADDLE_CURVATURE`."""
    # `left` scales the block factor's direction by about the inverse square root of the absolute eigenvalue.
    block_directions = normal.right[normal.is_singular] @ normal.block_factor.T
    block_norm, norm = (linalg.norm(x, axis=1) for x in (block_directions, normal.left[normal.is_singular]))
    return bool((block_norm**2 > _MIN_SADDLE_CURVATURE * norm**2).any())


def _compute_precision(
    density: Density, upper: np.ndarray, point: np.ndarray, gradient: np.ndarray
) -> np.ndarray:
    compute_products = partial(compute_hessian_products, density, point, gradient, upper, np.eye(len(point)))
    products = compute_products()
    # An iteration inside a density makes tiny jumps in its gradient. A step across one corrupts a whole row,
    # by an error that is inversely proportional to the step.
    if _compute_asymmetry(products) > _MAX_ASYMMETRY:
        products = min(products, compute_products(_LARGE_STEP), key=_compute_asymmetry)
    return (products + products.T) / 2


def _compute_asymmetry(matrix: np.ndarray) -> float:
    """Return the largest difference from the transpose, relative to the diagonal."""
    scale = np.sqrt(np.maximum(np.abs(matrix.diagonal()), 1))
    with np.errstate(invalid="ignore"):
        return (np.abs(matrix - matrix.T) / np.outer(scale, scale)).max(initial=0)


def _make_positive_definite(precision: np.ndarray) -> np.ndarray:
    """Return `precision` with its scaled eigenvalues replaced by their absolute values, at least 1e-7."""
    if (is_flat := (np.abs(precision) < 1e-8).all(axis=1)).any():
        # A constant item's coordinates would otherwise force an eigendecomposition of the whole matrix.
        result, indices = np.diag(np.maximum(np.abs(np.diag(precision)), 1e-15)), np.ix_(~is_flat, ~is_flat)
        result[indices] = _make_positive_definite(precision[indices])
        return result
    if len(precision) and np.diag(precision).min() > 1e-8 and is_well_conditioned(precision, 1e-7):
        return precision
    scale, eigenvalues, eigenvectors = decompose_scaled_matrix(precision, 1e-8)
    eigenvectors *= scale[:, None]
    return (eigenvectors * np.maximum(np.abs(eigenvalues), 1e-7)) @ eigenvectors.T


def _compute_newton_step(
    point: np.ndarray, gradient: np.ndarray, precision: np.ndarray, bounds: Bounds
) -> np.ndarray:
    """Return the step to the quadratic model's maximum. Coordinates that would cross a bound stop at it."""
    step, is_free = np.zeros(len(point)), ~find_active_bounds(point, gradient, bounds)
    while is_free.any():
        cholesky_factor = linalg.cho_factor(precision[np.ix_(is_free, is_free)], check_finite=False)
        full_step = step.copy()
        full_step[is_free] += linalg.cho_solve(
            cholesky_factor, (gradient - precision @ step)[is_free], check_finite=False
        )
        clipped_step = np.clip(full_step, bounds[0] - point, bounds[1] - point)
        crossing_indices = np.flatnonzero(clipped_step != full_step)
        if not len(crossing_indices):
            return full_step
        step_fractions = (clipped_step - step)[crossing_indices] / (full_step - step)[crossing_indices]
        blocking_index = crossing_indices[step_fractions.argmin()]
        step += step_fractions.min() * (full_step - step)
        step[blocking_index], is_free[blocking_index] = clipped_step[blocking_index], False
    return step


def _run_bfgs(
    density: Density,
    point: np.ndarray,
    value: float,
    gradient: np.ndarray,
    precision: np.ndarray,
    bounds: Bounds,
    min_improvement: float,
) -> tuple[np.ndarray, float, np.ndarray]:
    """Run BFGS with `precision` as the initial negative Hessian."""
    for _ in range(_MAX_INNER_STEPS):
        try:
            step = _compute_newton_step(point, gradient, precision, bounds)
        except linalg.LinAlgError:
            break
        if not (accepted := run_line_search(density, point, value, gradient, step, bounds, min_improvement)):
            break
        trial, trial_value, trial_gradient = accepted
        point_change, gradient_change = trial - point, gradient - trial_gradient
        predicted_change = precision @ point_change
        # Powell's damping keeps `precision` positive definite where the log density is not concave.
        if point_change @ gradient_change < 0.2 * (point_change @ predicted_change):
            damping = (
                0.8
                * (point_change @ predicted_change)
                / (point_change @ (predicted_change - gradient_change))
            )
            gradient_change = damping * gradient_change + (1 - damping) * predicted_change
        precision = precision + np.outer(gradient_change, gradient_change / (point_change @ gradient_change))
        precision -= np.outer(predicted_change, predicted_change / (point_change @ predicted_change))
        point, value, gradient = trial, trial_value, trial_gradient
    return point, value, gradient
