"""The observed information on the items' intercepts, in models whose sum scores are sufficient.

By Louis's identity it is the expected information minus the posterior covariance of the score.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from bayesirt._backend import compile_kernel
from bayesirt.core import LatentVariableModel
from bayesirt.labels import find_first_rows
from bayesirt.latent.model_data import find_booklets


class _Booklets(NamedTuple):
    """Booklet k has the response patterns ``patterns[start[k]:start[k + 1]]``."""

    patterns: np.ndarray
    start: np.ndarray
    #: By booklet, the range of cells of one of its persons, which lists its items.
    cell_limits: np.ndarray


def compute_item_information(
    model: LatentVariableModel,
    item_moments: tuple[np.ndarray, np.ndarray],
    posterior: np.ndarray,
    mean_score: np.ndarray,
    cluster_index: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the information between the clusters' means and the intercepts, and that among the intercepts.

    `item_moments` are the mean and the variance of each item's score at each node, and `posterior` is by
    pattern of `reduced_data`. `mean_score` is the derivative of the nodes' log weights in the mean of
    ability, with one row or with one for each covariate pattern, by which `cluster_index` is indexed too.
    """
    model_data, item_count = model.reduced_data, len(item_moments[0])
    group = model_data.plan.group
    border, dense = np.zeros((cluster_index.max() + 1, item_count)), np.zeros((item_count, item_count))
    _add_covariances(
        *item_moments,
        mean_score,
        group if len(mean_score) > 1 else np.zeros_like(group),
        posterior,
        model_data.plan.weight,
        cluster_index[group],
        *model.get_cached_value(_Booklets, partial(_group_patterns, model)),
        model_data.data.cells.item,
        border,
        dense,
    )
    return border, dense + np.tril(dense, -1).T


def _group_patterns(model: LatentVariableModel) -> _Booklets:
    """Group the response patterns by their set of administered items."""
    data, plan = model.reduced_data.data, model.reduced_data.plan
    person_booklet = find_booklets(data)
    pattern_booklet, first_person = (
        person_booklet[find_first_rows(plan.pattern)],
        find_first_rows(person_booklet),
    )
    return _Booklets(
        np.argsort(pattern_booklet, kind="stable"),
        np.cumsum([0, *np.bincount(pattern_booklet)]),
        np.column_stack([data.cells.start[first_person], data.cells.start[first_person + 1]]),
    )


@compile_kernel(fastmath={"reassoc", "contract"})
def _add_covariances(
    expected_score: np.ndarray,
    score_variance: np.ndarray,
    mean_score: np.ndarray,
    mean_score_index: np.ndarray,
    posterior: np.ndarray,
    weight: np.ndarray,
    cluster_index: np.ndarray,
    patterns: np.ndarray,
    start: np.ndarray,
    cell_limits: np.ndarray,
    cell_item: np.ndarray,
    border: np.ndarray,
    dense: np.ndarray,
) -> None:
    """Add Cov(`mean_score`, E_i) to `border`, and δ_ij·E[Var_i] − Cov(E_i, E_j) to `dense`, where j ≤ i."""
    node_count = posterior.shape[1]
    person_counts, moment, mean = np.empty(node_count), np.empty(node_count), np.empty(len(expected_score))
    for booklet in range(len(cell_limits)):
        item_indices = cell_item[cell_limits[booklet, 0] : cell_limits[booklet, 1]]
        products = np.zeros((len(item_indices), len(item_indices)))
        for q in range(node_count):
            person_counts[q] = 0.0
        for p in patterns[start[booklet] : start[booklet + 1]]:
            posterior_mean, score = 0.0, mean_score[mean_score_index[p]]
            for q in range(node_count):
                posterior_mean += posterior[p, q] * score[q]
            for q in range(node_count):
                person_counts[q] += weight[p] * posterior[p, q]
                moment[q] = posterior[p, q] * (score[q] - posterior_mean)
            for i in range(len(item_indices)):
                row, expectation, covariance = item_indices[i], 0.0, 0.0
                for q in range(node_count):
                    expectation += posterior[p, q] * expected_score[row, q]
                    covariance += moment[q] * expected_score[row, q]
                mean[i] = expectation
                border[cluster_index[p], row] += weight[p] * covariance
                expectation *= weight[p]
                for j in range(i + 1):
                    products[i, j] += expectation * mean[j]
        for i in range(len(item_indices)):
            row, information = item_indices[i], 0.0
            for q in range(node_count):
                moment[q] = person_counts[q] * expected_score[row, q]
                information += person_counts[q] * score_variance[row, q]
            dense[row, row] += information
            for j in range(i + 1):
                column, product_moment = item_indices[j], 0.0
                for q in range(node_count):
                    product_moment += moment[q] * expected_score[column, q]
                dense[row, column] += products[i, j] - product_moment
