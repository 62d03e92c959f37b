"""The EM algorithm from random starts, for classes with class-specific items."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesirt.likelihood import Plan
from bayesirt.parallel import check_cancellation

# For each stage, the fraction of the starts that continue, and their maximum number of iterations.
_STAGES = (1.0, 25), (0.3, 75), (0.1, 400)
_LOGLIK_TOLERANCE = 1e-3
# Where the nodes are too few for a long test, the log-likelihood oscillates and never converges.
_MAX_ITERATIONS_WITHOUT_IMPROVEMENT = 10
# Added to the count of each score, item and class, so that no probability is zero.
_PSEUDOCOUNT = 1e-3
# The log odds of a score above an item's maximum.
_MIN_LOG_ODDS = -1e30


class EMState(NamedTuple):
    """`log_odds` (scores × items × classes) has those of the scores at each class's location."""

    loglik: float
    log_odds: np.ndarray
    share: np.ndarray
    sd: np.ndarray


@dataclass(frozen=True, eq=False)
class EM:
    """`counts`, `is_valid_score` and `weighted_scores` (slope·score) are scores × items.

    The standardised ability in a class has `log_weights` on `nodes`.
    EM ignores predictors and fixed values.
    """

    plan: Plan
    counts: np.ndarray
    is_valid_score: np.ndarray
    weighted_scores: np.ndarray
    nodes: np.ndarray
    log_weights: np.ndarray

    def find_best_states(self, class_count: int, start_count: int) -> list[EMState]:
        """Return the best optima from `start_count` random starts and one with equally spaced locations."""
        rng = np.random.default_rng(0)
        log_odds = np.where(self.is_valid_score, np.log(self.counts + 0.5), _MIN_LOG_ODDS)[..., None]
        location = np.linspace(-1, 1, class_count) + np.zeros((self.counts.shape[1], 1))
        shifts = [location]
        shifts += [rng.random() * location + rng.normal(size=location.shape) for _ in range(start_count)]
        share, sd = np.full(class_count, 1 / class_count), np.ones(class_count)
        states = [
            EMState(-np.inf, log_odds + self.weighted_scores[..., None] * shift, share, sd)
            for shift in shifts
        ]
        for fraction, max_iterations in _STAGES:
            state_count = int(np.ceil(fraction * len(shifts)))
            states = [self._run_iterations(state, max_iterations) for state in states[:state_count]]
            states.sort(key=lambda state: -state.loglik)
        return states

    def _run_iterations(self, state: EMState, max_iterations: int) -> EMState:
        best, best_iteration = state, 0
        for iteration in range(max_iterations):
            check_cancellation()
            previous, state = state, self._update_state(state)
            if abs(state.loglik - previous.loglik) < _LOGLIK_TOLERANCE:
                break
            if state.loglik > best.loglik:
                best, best_iteration = state, iteration
            elif iteration - best_iteration >= _MAX_ITERATIONS_WITHOUT_IMPROVEMENT:
                return best
        return state

    def _update_state(self, state: EMState) -> EMState:
        """Scale the odds by observed over expected counts, and standardise ability within each class."""
        scores, pattern_count = self.weighted_scores[..., None], self.plan.group.max() + 1
        log_table = state.log_odds[..., None] + scores[..., None] * np.outer(state.sd, self.nodes)
        log_table -= log_table.max(axis=0)
        total = (probability := np.exp(log_table)).sum(axis=0)
        probability /= total
        log_table -= np.log(total)
        log_weights = np.tile((np.log(state.share)[:, None] + self.log_weights).ravel(), (pattern_count, 1))
        loglik, counts, node_counts = self.plan.compute_loglik_and_counts(
            log_table.reshape(-1, log_weights.shape[1]), log_weights
        )
        counts = counts.reshape(probability.shape)
        node_counts = node_counts.sum(axis=0).reshape(probability.shape[2:]) + 1e-9
        expected = np.einsum(
            "icq,sicq->sic", counts.sum(axis=0) + _PSEUDOCOUNT / len(self.nodes), probability
        )
        class_size = node_counts.sum(axis=1)
        mean, second_moment = node_counts @ self.nodes / class_size, node_counts @ self.nodes**2 / class_size
        ratio = (counts @ np.ones(len(self.nodes)) + _PSEUDOCOUNT) / (expected + 1e-300)
        log_odds = state.log_odds + np.log(ratio) + scores * state.sd * mean
        log_odds[~self.is_valid_score] = _MIN_LOG_ODDS
        sd = np.clip(state.sd * np.sqrt(np.maximum(second_moment - mean**2, 0)), 0.05, 5)
        return EMState(self.plan.weight @ loglik, log_odds, class_size / class_size.sum(), sd)
