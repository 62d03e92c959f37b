"""Bound-constrained L-BFGS, preconditioned by the diagonal blocks of the Hessian.

The blocks are estimated again as the point moves, because the curvature of an item with few responses changes
by orders of magnitude. L-BFGS learns the few directions in which the blocks are coupled.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from bayesirt.inference.blocks import BlockStructure, Stacks
from bayesirt.inference.density import Density
from bayesirt.inference.steps import (
    BACKTRACKING_FACTOR,
    Bounds,
    find_active_bounds,
    get_feasible_directions,
    run_line_search,
)

MEMORY_LENGTH = 16
_BLOCK_ERROR, _MAX_COLOUR_COUNT, _DIAGONAL_COLOUR_COUNT = 0.01, 48, 12
# A block moves by at most this in each coordinate, beyond which its quadratic model is unreliable.
# The relative limit lets an infinite estimate reach its bound in a few steps.
_MAX_BLOCK_STEP, _MAX_RELATIVE_STEP = 3.0, 0.5
# The step of a finite difference: in conditional SDs, and its limit in the coordinates.
_PROBE_STEP, _MAX_PROBE_DISPLACEMENT = 1e-5, 1e-3


def run_block_lbfgs(
    density: Density,
    point: np.ndarray,
    blocks: BlockStructure,
    bounds: Bounds,
    max_steps: int,
    tolerance: float,
    is_nearly_diagonal: bool = False,
) -> tuple[np.ndarray, float, np.ndarray, Stacks]:
    """Return a point near the mode, its value and gradient, and low-accuracy estimates of the blocks there.

    The optimiser stops at a step that improves the log density by less than `tolerance`. If
    `is_nearly_diagonal`, large blocks start as their diagonals, which take far fewer gradients.
    """
    value, gradient = density(point)
    stacks = [np.tile(np.eye(x.shape[1]), (len(x), 1, 1)) for x in blocks.stack_indices]
    colour_count = _count_colours(blocks, 1)
    # The estimates of the blocks take at most about half of the gradients.
    max_age = age = max(blocks.assign_colours(colour_count).max() + 1, 4)
    if is_nearly_diagonal and max_age > 3 * _DIAGONAL_COLOUR_COUNT:
        stacks, age = _estimate_diagonals(density, point, gradient, blocks, bounds), max_age // 2
    history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=MEMORY_LENGTH)

    def shorten_step(step: np.ndarray, trial_gradient: np.ndarray) -> np.ndarray:
        # A rejection shows that the curvature has changed, so the history is out of date.
        history.clear()
        return step * _compute_step_fractions(blocks, gradient * step, trial_gradient * step)

    for _ in range(max_steps):
        if age >= max_age:
            stacks, age = (
                _refine_blocks(density, point, gradient, blocks, bounds, stacks, colour_count, 0.2),
                0,
            )
        step = _compute_step(point, gradient, blocks, bounds, stacks, history)
        has_history = bool(history)
        accepted = run_line_search(
            density, point, value, gradient, step, bounds, tolerance / 100, shorten_step
        )
        if accepted is None:
            if not has_history:
                break
            history.clear()
            continue
        history.append((accepted[0] - point, gradient - accepted[2]))
        # After backtracking, the actual improvement understates what remains.
        improvement = max(accepted[1] - value, gradient @ step / 10)
        (point, value, gradient), age = accepted, age + 1
        # If a bound shortened `step`, a small `improvement` does not imply convergence.
        if improvement < tolerance and not find_active_bounds(point, step, bounds)[step != 0].any():
            break
    return point, value, gradient, stacks


def estimate_blocks(
    density: Density,
    point: np.ndarray,
    gradient: np.ndarray,
    blocks: BlockStructure,
    bounds: Bounds,
    stacks: Stacks,
) -> Stacks:
    """Return the blocks to about `_BLOCK_ERROR`, from the initial `stacks` of `run_block_lbfgs`."""
    refine = partial(_refine_blocks, density, point, gradient, blocks, bounds)
    first = refine(stacks, _count_colours(blocks, 1), 1e-3)
    second = refine(first, _count_colours(blocks, 2), 1e-3)
    # The error's variance is inversely proportional to the number of colours.
    log_ratios = [
        np.log(np.linalg.diagonal(x) / np.linalg.diagonal(y)) for x, y in zip(first, second, strict=True)
    ]
    error = np.quantile(np.abs(np.concatenate(log_ratios, axis=None)), 0.9) / 2
    return refine(
        second, _count_colours(blocks, np.clip((error / _BLOCK_ERROR) ** 2, 4, _MAX_COLOUR_COUNT)), 1e-3
    )


def _estimate_diagonals(
    density: Density, point: np.ndarray, gradient: np.ndarray, blocks: BlockStructure, bounds: Bounds
) -> Stacks:
    size = len(point)
    scalars, colour_count = (
        BlockStructure(np.arange(size), np.zeros(size, int)),
        np.full(size, _DIAGONAL_COLOUR_COUNT),
    )
    (diagonal,) = _refine_blocks(
        density, point, gradient, scalars, bounds, [np.ones((size, 1, 1))], colour_count, 0.2
    )
    return [diagonal[indices, 0] * np.eye(indices.shape[1]) for indices in blocks.stack_indices]


def _count_colours(blocks: BlockStructure, factor: float) -> np.ndarray:
    """Return each coordinate's number of colours, which is larger if the blocks are few or are scalars."""
    block_size, count = np.bincount(blocks.block)[blocks.block], np.bincount(blocks.variable)[blocks.variable]
    # The coordinates of one block must agree.
    colour_counts = np.ones(blocks.block.max() + 1)
    np.maximum.at(
        colour_counts, blocks.block, factor * np.maximum(64 / count / block_size, 4 / block_size**2)
    )
    return np.ceil(np.minimum(colour_counts, _MAX_COLOUR_COUNT)).astype(int)[blocks.block]


def _refine_blocks(
    density: Density,
    point: np.ndarray,
    gradient: np.ndarray,
    blocks: BlockStructure,
    bounds: Bounds,
    stacks: Stacks,
    colour_count: np.ndarray,
    min_ratio: float,
) -> Stacks:
    def multiply_precision(vectors: np.ndarray) -> np.ndarray:
        step = min(_PROBE_STEP, _MAX_PROBE_DISPLACEMENT / np.abs(vectors).max())
        return (gradient - density.evaluate_batch(np.clip(point + step * vectors, *bounds))[1]) / step

    directions = get_feasible_directions(point, bounds)
    return blocks.refine_stacks(stacks, multiply_precision, directions, colour_count, min_ratio)


def _compute_step(
    point: np.ndarray,
    gradient: np.ndarray,
    blocks: BlockStructure,
    bounds: Bounds,
    stacks: Stacks,
    history: Sequence[tuple[np.ndarray, np.ndarray]],
) -> np.ndarray:
    """Return the quasi-Newton step, shortened in each block until it is feasible and moderate."""
    is_free = ~find_active_bounds(point, gradient, bounds)
    while True:
        matrices = stacks if is_free.all() else blocks.decouple_coordinates(stacks, is_free)
        step = apply_inverse_hessian(gradient, partial(_solve_blocks, blocks, matrices), history, is_free)
        if not (is_blocked := is_free & (step != 0) & find_active_bounds(point, step, bounds)).any():
            break
        is_free &= ~is_blocked
    return limit_block_steps(point, step, blocks, bounds)


def limit_block_steps(
    point: np.ndarray, step: np.ndarray, blocks: BlockStructure, bounds: Bounds
) -> np.ndarray:
    """Shorten `step` in place in each block, until it is feasible and moderate."""
    max_step = np.maximum(_MAX_BLOCK_STEP, _MAX_RELATIVE_STEP * np.abs(point))
    max_displacement = np.minimum(np.where(step > 0, bounds[1] - point, point - bounds[0]), max_step)
    fraction = np.divide(
        max_displacement, np.abs(step), out=np.ones(len(step)), where=np.abs(step) > max_displacement
    )
    for indices in blocks.stack_indices:
        step[indices] *= fraction[indices].min(axis=1, keepdims=True)
    return step


def _compute_step_fractions(
    blocks: BlockStructure, at_start: np.ndarray, at_end: np.ndarray
) -> np.ndarray | float:
    """Return factors that shorten a step in the blocks that lose by it, or in all if none is identified.

    `at_start` and `at_end` are each coordinate's terms of the directional derivative.
    """
    first, last = (np.bincount(blocks.block, terms) for terms in (at_start, at_end))
    if not (np.isfinite(last).all() and (is_losing := first + last < 0).any()):
        return BACKTRACKING_FACTOR
    secant_fractions = np.clip(first, 0, None) / np.maximum(np.abs(first) + np.abs(last), 1e-300)
    return np.where(is_losing, np.maximum(secant_fractions, 0.1), 1)[blocks.block]


def _solve_blocks(blocks: BlockStructure, stacks: Stacks, vector: np.ndarray) -> np.ndarray:
    solution = np.empty(len(vector))
    for indices, stack in zip(blocks.stack_indices, stacks, strict=True):
        solution[indices] = np.linalg.solve(stack, vector[indices][..., None])[..., 0]
    return solution


def apply_inverse_hessian(
    gradient: np.ndarray,
    precondition: Callable[[np.ndarray], np.ndarray],
    history: Sequence[tuple[np.ndarray, np.ndarray]],
    is_free: np.ndarray,
) -> np.ndarray:
    """Run the two-loop recursion on the free coordinates, over the changes with a positive curvature."""
    changes = history if is_free.all() else [(s * is_free, y * is_free) for s, y in history]
    pairs = [(s, y, curvature) for s, y in changes if (curvature := s @ y) > 0]
    vector, weights = gradient * is_free, []
    for s, y, curvature in reversed(pairs):
        weights.append(s @ vector / curvature)
        vector -= weights[-1] * y
    vector = precondition(vector)
    for s, y, curvature in pairs:
        vector += (weights.pop() - y @ vector / curvature) * s
    return vector
