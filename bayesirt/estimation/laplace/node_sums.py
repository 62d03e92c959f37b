"""The sums over ability in the likelihood of a binary Rasch model, given the intercepts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesirt.core import LatentVariableModel
from bayesirt.labels import find_first_rows
from bayesirt.latent.model_data import find_booklets
from bayesirt.likelihood import Plan
from bayesirt.likelihood.interpolation import build_interpolation_matrix
from bayesirt.quadrature import Grid
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid, build_pattern_plan


class NodeSums(NamedTuple):
    """The curves are evaluated at the nodes, or at the knots of an `InterpolatedGrid`."""

    loglik: float
    item_gradient: np.ndarray
    #: The expected number of persons, by covariate pattern and node.
    person_counts: np.ndarray
    #: The probability of a correct response, by item and node or knot.
    probability: np.ndarray
    #: The posteriors of the patterns of `reduced_data` follow from `plan` and `log_table`.
    plan: Plan
    log_table: np.ndarray


def create_integrator(model: LatentVariableModel, grid: Grid) -> Callable[[np.ndarray, np.ndarray], NodeSums]:
    """Return a function of the intercepts and of the nodes' log weights by covariate pattern."""
    if isinstance(grid, InterpolatedGrid):
        return _BookletIntegrator(model, grid.nodes, grid.knots)
    return partial(_sum_over_responses, model, grid.nodes)


def _sum_over_responses(
    model: LatentVariableModel, nodes: np.ndarray, intercept: np.ndarray, log_weights: np.ndarray
) -> NodeSums:
    plan, log_table = model.reduced_data.plan, _compute_log_table(model, intercept, nodes)
    loglik, response_counts, person_counts = plan.compute_loglik_and_counts(log_table, log_weights)
    incorrect_counts, correct_counts = np.split(response_counts, 2)
    probability, counts = np.exp(log_table[len(intercept) :]), correct_counts + incorrect_counts
    # By item, the number of correct responses that the reduction to sum scores removed.
    correction = model.reduced_data.graph_inputs["count_correction"][len(intercept) :]
    gradient = np.sum(correct_counts - counts * probability, axis=1) + correction
    loglik = plan.weight @ loglik + correction @ intercept
    return NodeSums(loglik, gradient, person_counts, probability, plan, log_table)


@dataclass(frozen=True, eq=False)
class _BookletIntegrator:
    """For long tests. Up to a constant, a log-likelihood is score·θ + the booklet's Σ log P(incorrect)."""

    model: LatentVariableModel
    nodes: np.ndarray
    knots: np.ndarray

    def __call__(self, intercept: np.ndarray, log_weights: np.ndarray) -> NodeSums:
        (pattern_booklets, booklet_items, score), plan = self._patterns, self._plan
        log_incorrect, log_correct = np.split(_compute_log_table(self.model, intercept, self.knots), 2)
        log_table = pattern_booklets @ (booklet_items @ log_incorrect) @ self._interpolation.T
        log_table += np.outer(score, self.nodes)
        loglik, pattern_counts, person_counts = plan.compute_loglik_and_counts(log_table, log_weights)
        counts = booklet_items.T @ (pattern_booklets.T @ pattern_counts @ self._interpolation)
        probability = np.exp(log_correct)
        return NodeSums(
            plan.weight @ loglik + self._correct_counts @ intercept,
            self._correct_counts - np.vecdot(counts, probability),
            person_counts,
            probability,
            plan,
            log_table,
        )

    @cached_property
    def _patterns(self) -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray]:
        """The indicators of each pattern's booklet and of each booklet's items, and each pattern's score."""
        data, persons = self.model.reduced_data.data, find_first_rows(self._plan.pattern)
        booklet, cells = find_booklets(data), data.cells
        administered = sparse.csr_array(
            (np.ones(len(cells.item)), cells.item, cells.start), (data.n_persons, data.n_items)
        )
        return (
            sparse.eye_array(booklet.max() + 1, format="csr")[booklet[persons]],
            administered[find_first_rows(booklet)],
            np.bincount(cells.person, cells.score, data.n_persons)[persons],
        )

    @cached_property
    def _correct_counts(self) -> np.ndarray:
        model_data = self.model.model_data
        cells = model_data.data.cells
        return np.bincount(cells.item, cells.score * model_data.weight[cells.person], model_data.data.n_items)

    @cached_property
    def _plan(self) -> Plan:
        return build_pattern_plan(self.model.reduced_data.plan)

    @cached_property
    def _interpolation(self) -> np.ndarray:
        return build_interpolation_matrix(self.knots, self.nodes)


def _compute_log_table(
    model: LatentVariableModel, intercept: np.ndarray, abilities: np.ndarray
) -> np.ndarray:
    return model.measurement.compute_log_table(
        {"slope": np.ones(len(intercept)), "intercept": intercept}, abilities
    )
