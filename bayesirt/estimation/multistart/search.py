"""A multi-start search for the global ML optimum of located classes, on sufficient statistics.

Local optima differ much more in their classes than in their items. Each start is therefore optimised with
the items fixed, which is fast, and only the best few are refined with all parameters free.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import logit, softmax

from bayesirt.estimation.multistart.newton import LinearItems, SufficientStatistics, run_levenberg_marquardt
from bayesirt.estimation.sparsity import choose_matrix_format
from bayesirt.measurement import ItemCurves
from bayesirt.parallel import check_cancellation

# Convergence tolerances on the log-likelihood, for ranking the starts and for the final optimum.
_START_TOLERANCE, _FINAL_TOLERANCE = 1e-3, 1e-6
_REFINED_START_COUNT = 3
# A start whose log-likelihood is further below the best is not refined, as freeing the items gains less.
_MAX_LOGLIK_DEFICIT = 3.0


class Solution(NamedTuple):
    """The free item parameters, and for each class its location and the coefficients of its log odds."""

    loglik: float
    items: np.ndarray
    classes: np.ndarray


@dataclass(frozen=True, eq=False)
class Search:
    """`columns` names the item parameters, and `is_free` (items × columns) marks those to estimate."""

    statistics: SufficientStatistics
    items: LinearItems
    columns: list[str]
    is_free: np.ndarray

    @classmethod
    def from_curves(cls, statistics: SufficientStatistics, curves: ItemCurves) -> Self:
        """Derive each parameter's effect from `curves` by a finite difference, exact for linear log odds."""
        columns = [name for name in curves.is_free if name != "slope"]
        fixed = {name: np.nan_to_num(values) for name, values in curves.fixed_values.items()}

        def compute_log_odds(**changes: np.ndarray) -> np.ndarray:
            log_probabilities = curves.compute_log_probabilities(fixed | changes, np.zeros(1))[0][..., 0].T
            return np.ascontiguousarray(log_probabilities - log_probabilities[:, :1])

        offset, is_free = compute_log_odds(), np.column_stack([curves.is_free[name] for name in columns])
        effect = np.stack([compute_log_odds(**{name: fixed[name] + 1}) - offset for name in columns], axis=1)
        parameter_start = np.append(0, is_free.sum(axis=1).cumsum())
        items = LinearItems(fixed["slope"], offset, parameter_start, effect[is_free])
        return cls(statistics, items, columns, is_free)

    def with_statistics(self, statistics: SufficientStatistics) -> Self:
        return replace(self, statistics=statistics)

    def find_best_solution(self, class_count: int, start_count: int) -> Solution:
        """Add one class at a time, then try `start_count` random starts from a constant seed."""
        counts, width = self.statistics.counts, self.statistics.design.shape[1] + 1
        scores = np.arange(counts.shape[1])
        max_score = np.maximum(np.max((counts > 0) * scores, axis=1), 1)
        items = np.zeros(self.is_free.shape)
        items[:, self.columns.index("intercept")] = logit(
            (counts @ scores + 0.5) / (counts.sum(axis=1) * max_score + 1)
        )
        solution = self.refine_solution(Solution(-np.inf, items[self.is_free], np.zeros((1, width))))
        for _ in range(class_count - 1):
            solution = self.add_class(solution)
        if class_count == 1 or not start_count:
            return solution
        rng, mean, sd = np.random.default_rng(0), *self._choose_start_distribution(solution)
        starts = np.zeros((start_count, class_count, width))
        starts[..., 0] = mean + rng.normal(0, sd, (start_count, class_count))
        starts[..., 1] = np.log(rng.dirichlet(np.full(class_count, 2.0), start_count))
        return self._optimize_starts(solution, [solution.classes, *starts])

    def add_class(self, solution: Solution) -> Solution:
        """Return the best optimum from splitting any class, or from adding a small one at either extreme."""
        classes, starts = solution.classes, []
        for index in range(len(classes)):
            split = np.vstack([classes, classes[index]])
            split[[index, -1], :2] += [[-0.4, -np.log(2)], [0.4, -np.log(2)]]
            starts.append(split)
        for extreme, shift in ((classes[:, 0].argmin(), -2), (classes[:, 0].argmax(), 2)):
            starts.append(np.vstack([classes, classes[extreme]]))
            starts[-1][-1, :2] += [shift, -3]
        return self._optimize_starts(solution, starts)

    def refine_solution(self, start: Solution) -> Solution:
        """Return the optimum nearest to `start`."""
        point, free_count = np.concatenate([start.items, start.classes.ravel()]), len(start.items)
        loglik = run_levenberg_marquardt(self.statistics, self.items, point, _FINAL_TOLERANCE)[0]
        return Solution(loglik, point[:free_count], point[free_count:].reshape(start.classes.shape))

    def evaluate_derivatives(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the log-likelihood, its gradient and the negative Hessian at `point`."""
        statistics, items = self.statistics, self.items
        loglik, derivatives = run_levenberg_marquardt(statistics, items, point, np.inf)
        gradient, row_start, arrowhead, expected, size_precision = derivatives
        columns = np.arange(len(arrowhead)) + (np.arange(1, len(point) + 1) - row_start[1:]).repeat(
            np.diff(row_start)
        )
        lower = sparse.csr_array((arrowhead, columns, row_start)).toarray()
        precision, item = lower + np.tril(lower, -1).T, np.nonzero(self.is_free)[0]
        shape = len(statistics.item_start) - 1, len(items.slope)
        booklets = sparse.csr_array(
            (np.ones(len(statistics.item)), statistics.item, statistics.item_start), shape
        )
        booklets = choose_matrix_format(booklets)
        # The rows of `size_precision` sum to 0, so it is a sum over the pairs of classes.
        for g, h in combinations(range(expected.shape[1] if len(item) else 0), 2):
            by_item = (booklets.T * size_precision[:, g, h]) @ booklets
            difference = expected[:, g] - expected[:, h]
            precision[: len(item), : len(item)] -= by_item[item][:, item] * np.outer(difference, difference)
        return loglik, gradient, precision

    def compute_shares(self, solution: Solution) -> np.ndarray:
        """Return each class's share of the sample."""
        statistics = self.statistics
        weight = np.bincount(statistics.pattern, statistics.weight, len(statistics.design))
        return weight @ softmax(statistics.design @ solution.classes[:, 1:].T, axis=1) / weight.sum()

    def _choose_start_distribution(self, solution: Solution) -> tuple[float, float]:
        """Return the mean and SD of random locations, from estimates that are robust to outlying classes."""
        share, location = self.compute_shares(solution), solution.classes[:, 0]
        median = np.quantile(location, 0.5, weights=share, method="inverted_cdf")
        return median, 1 + min(share @ np.abs(location - median), 3)

    def _fix_items(self, solution: Solution) -> LinearItems:
        items, offset = self.items, self.items.offset.copy()
        np.add.at(offset, np.nonzero(self.is_free)[0], solution.items[:, None] * items.effect)
        return LinearItems(items.slope, offset, np.zeros_like(items.parameter_start), items.effect[:0])

    def _optimize_starts(self, previous: Solution, starts: Iterable[np.ndarray]) -> Solution:
        """Return the best optimum from the classes in `starts` and the items of `previous`."""
        fixed_items, candidates = self._fix_items(previous), []
        for start in starts:
            check_cancellation()
            point = start.flatten()
            loglik = run_levenberg_marquardt(self.statistics, fixed_items, point, _START_TOLERANCE)[0]
            candidates.append(Solution(loglik, previous.items, point.reshape(start.shape)))
        candidates.sort(key=lambda candidate: -candidate.loglik)
        distinct, min_loglik = candidates[:1], candidates[0].loglik - _MAX_LOGLIK_DEFICIT
        for candidate in candidates[1:]:
            if min_loglik < candidate.loglik < distinct[-1].loglik - 10 * _START_TOLERANCE:
                distinct.append(candidate)
        refined = map(self.refine_solution, distinct[:_REFINED_START_COUNT])
        return max(refined, key=lambda solution: solution.loglik)
