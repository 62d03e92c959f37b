"""The ability at which the curve of each page of a booklet rises through a probability."""

from collections.abc import Callable, Sequence
from itertools import batched
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logit

from bayesirt._backend.ufuncs import compute_exp
from bayesirt.measurement import ItemCurves
from bayesirt.parameters import Values

# The grid search covers ±bound. Each refinement subdivides the bracketing interval.
SEARCH_BOUND, _SEARCH_NODE_COUNT, _REFINEMENT_COUNT = 20.0, 41, 3
# The secant method converges superlinearly, so its error is far below its last step.
_SECANT_TOLERANCE, _INITIAL_STEP, _MAX_STEP_COUNT = 1e-3, 0.01, 8
_BATCH_VALUE_COUNT = 1 << 15
# The pages of an item with at least as many pages share these abilities, and each uses the nearest few.
_KNOT_COUNT, _STENCIL_SIZE = 32, 5

#: Maps row indices, and abilities as rows × nodes, to the curves' values there.
type RowCurves = Callable[[np.ndarray, np.ndarray], np.ndarray]


def find_crossings(
    curves: ItemCurves,
    draws: Sequence[Values],
    items: np.ndarray,
    scores: np.ndarray,
    level: float,
    start: np.ndarray | None = None,
) -> np.ndarray:
    """Return as draws × pages the ability at which a curve rises through `level`, or else a search bound.

    The curve is P(score ≥ `scores`), or the expected proportion of the maximum where `scores` is 0. The
    result is the crossing near `start`, if there is one, and otherwise the first.
    """
    category = np.arange(curves.score_count)[:, None]
    credit = np.where(scores > 0, category >= scores, category / curves.max_score[items])

    knots = None if start is None else _SharedKnots.from_pages(items, scores, start)

    def solve_batch(batch: Sequence[Values]) -> np.ndarray:
        roots = np.full((len(batch), len(items)), np.nan)
        if knots is not None:
            roots[:, knots.pages] = [knots.interpolate_crossings(curves, draw, level) for draw in batch]
        if not len(rows := np.flatnonzero(np.isnan(roots))):
            return roots
        compute_log_probabilities = _bind_draws(curves, batch, items)

        def evaluate_curves(rows: np.ndarray, theta: np.ndarray) -> np.ndarray:
            probability = compute_exp(compute_log_probabilities(rows, theta))
            return np.einsum("kp,kpq->pq", credit[: len(probability), rows % len(items)], probability)

        if start is not None:
            roots.flat[rows] = _run_secant_method(evaluate_curves, level, rows, start[rows % len(items)])
        if len(rows := np.flatnonzero(np.isnan(roots))):
            roots.flat[rows] = _search_grid(evaluate_curves, level, rows)
        return roots

    has_one_family = type(curves) is ItemCurves and len(curves.blocks) == 1
    # Few of the interpolated pages need another method.
    page_count = len(items) - (0 if knots is None else len(knots.pages) - len(knots.pages) // _KNOT_COUNT)
    batch_size = _BATCH_VALUE_COUNT // max(len(credit) * page_count, 1) + 1 if has_one_family else 1
    return np.concatenate([*map(solve_batch, batched(draws, batch_size, strict=False))])


class _SharedKnots(NamedTuple):
    """The abilities `theta` of each of `items`, and by page its item's row, its score and its stencil."""

    items: np.ndarray
    theta: np.ndarray
    pages: np.ndarray
    row: np.ndarray
    score: np.ndarray
    stencil: np.ndarray

    @classmethod
    def from_pages(cls, items: np.ndarray, scores: np.ndarray, start: np.ndarray) -> Self | None:
        """Return None if no item has enough pages."""
        if not len(pages := np.flatnonzero(np.bincount(items)[items] >= _KNOT_COUNT)):
            return None
        distinct, row = np.unique(items[pages], return_inverse=True)
        # The outer pages of an item are far apart, so they get more knots.
        levels = np.sin(np.linspace(0, np.pi / 2, _KNOT_COUNT)) ** 2
        theta = np.array([np.quantile(start[items == item], levels) for item in distinct])
        nearest = np.abs(theta[row] - start[pages, None]).argmin(axis=1)
        first = np.clip(nearest - _STENCIL_SIZE // 2, 0, _KNOT_COUNT - _STENCIL_SIZE)
        return cls(distinct, theta, pages, row, scores[pages], first + np.arange(_STENCIL_SIZE)[:, None])

    @np.errstate(all="ignore")
    def interpolate_crossings(self, curves: ItemCurves, draw: Values, level: float) -> np.ndarray:
        """Interpolate ability in the logit, by Neville's algorithm. NaN marks an inaccurate result."""
        probability = compute_exp(curves.compute_log_probabilities(draw, self.theta, item=self.items)[0])
        upper_tail = probability[::-1].cumsum(axis=0)[::-1]
        excess = logit(upper_tail[self.score, self.row, self.stencil]) - logit(level)
        estimates = theta = self.theta[self.row, self.stencil]
        for order in range(1, _STENCIL_SIZE):
            previous, left, right = estimates, excess[:-order], excess[order:]
            estimates = (right * previous[:-1] - left * previous[1:]) / (right - left)
        (root,), slope = estimates, np.diff(excess, axis=0) / np.diff(theta, axis=0)
        is_accurate = np.abs(previous - root).max(axis=0) * slope.max(axis=0) < _SECANT_TOLERANCE
        return np.where(is_accurate & (slope > 0).all(axis=0) & (np.abs(root) < SEARCH_BOUND), root, np.nan)


def _bind_draws(curves: ItemCurves, draws: Sequence[Values], items: np.ndarray) -> RowCurves:
    """Return the log-probabilities of rows (draw, page). Several `draws` need `curves` with one block."""
    if len(draws) == 1:
        return lambda rows, theta: curves.compute_log_probabilities(draws[0], theta, item=items[rows])[0]
    (block,) = curves.blocks
    by_draw = [block.read_arguments(draw, items) for draw in draws]
    arguments = {name: np.concatenate([values[name] for values in by_draw], axis=-1) for name in by_draw[0]}
    return lambda rows, theta: block.family.compute_log_probabilities(
        theta, {name: values[..., rows] for name, values in arguments.items()}
    )[0]


@np.errstate(divide="ignore", invalid="ignore")
def _run_secant_method(
    evaluate_curves: RowCurves, level: float, rows: np.ndarray, start: np.ndarray
) -> np.ndarray:
    """Solve on the logit scale, where most curves are nearly linear. NaN marks a failure."""
    root, active = np.full(len(rows), np.nan), np.arange(len(rows))
    theta, step = start + _INITIAL_STEP, np.full(len(start), _INITIAL_STEP)
    previous, excess = logit(evaluate_curves(rows, np.column_stack([start, theta]))).T - logit(level)
    for _ in range(_MAX_STEP_COUNT):
        slope = (excess - previous) / step
        step = -excess / slope
        theta = theta + step
        is_valid = (slope > 0) & np.isfinite(slope) & (np.abs(theta) < SEARCH_BOUND)
        is_converged = is_valid & (np.abs(step) < _SECANT_TOLERANCE) & (np.abs(excess) < _SECANT_TOLERANCE)
        root[active[is_converged]] = theta[is_converged]
        active, theta, step, previous = (x[is_valid & ~is_converged] for x in (active, theta, step, excess))
        if not len(active):
            break
        excess = logit(evaluate_curves(rows[active], theta[:, None])[:, 0]) - logit(level)
    return root


def _search_grid(evaluate_curves: RowCurves, level: float, rows: np.ndarray) -> np.ndarray:
    positions, lower, width = np.arange(len(rows)), np.full(len(rows), -SEARCH_BOUND), 2 * SEARCH_BOUND
    for refinement in range(_REFINEMENT_COUNT):
        theta = lower[:, None] + np.linspace(0, width, _SEARCH_NODE_COUNT)
        excess = evaluate_curves(rows, theta) - level
        is_crossing = (excess[:, :-1] <= 0) & (excess[:, 1:] > 0)
        if not refinement:
            has_crossing = is_crossing.any(axis=1)
            bound = np.where(excess[:, _SEARCH_NODE_COUNT // 2] > 0, -SEARCH_BOUND, SEARCH_BOUND)
        left, width = is_crossing.argmax(axis=1), width / (_SEARCH_NODE_COUNT - 1)
        lower = theta[positions, left]
    before, after = excess[positions, left], excess[positions, left + 1]
    return np.where(has_crossing, lower - width * before / np.maximum(after - before, 1e-15), bound)
