"""The first- and second-order moments that M2 tests, with their expectations, covariance and Jacobian.

A *unit* is one curve in one group. The moments are sums over persons: of the indicator of each score of each
unit but its most probable one, and of the product of the centred scores of each pair of units.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np
import pandas as pd
from scipy import sparse

from bayesirt.diagnostics.forms import MAX_CLUSTER_COUNT, Forms
from bayesirt.diagnostics.groups import Groups, divide_or_nan
from bayesirt.diagnostics.pair_sums import (
    Pairs,
    average_cell_curves,
    integrate_products,
    multiply_pair_covariance,
    sum_cell_products,
    sum_node_weights,
)
from bayesirt.diagnostics.table_derivatives import TableDerivative
from bayesirt.validation import check_memory_limit

#: Smaller groups share their moments.
MIN_GROUP_SIZE = 100
#: A moment needs this many respondents.
MIN_RESPONDENT_COUNT = 10
# A moment whose unweighted variance given ability is smaller is a rare event, and far from normal.
_MIN_VARIANCE = 0.25


class MomentModel:
    """The moments of the fitted persons. A vector has the scores' moments, then the pairs'.

    If `is_routed`, abilities have their posterior distributions, and only the pairs have moments.
    """

    def __init__(self, groups: Groups, is_routed: bool) -> None:
        (group,), (tables,) = groups.group_data, groups.compute_tables()
        self.weight, self.cells, self.is_routed = group.weight, group.cells, is_routed
        self.person, item_count = group.cells.person, group.booklets.n_items
        person_group = groups.model_data.covariates.person_groups
        is_large = np.bincount(person_group, self.weight > 0) >= MIN_GROUP_SIZE
        keys = (
            np.where(is_large[person_group], person_group + 1, 0)[self.person] * item_count + self.cells.item
        )
        self.unit, unit_keys = pd.factorize(keys, sort=True)
        self.unit_group, self.unit_item = np.divmod(unit_keys, item_count)
        self.forms = Forms.from_cells(self.cells.start, self.unit, len(unit_keys))
        entries = np.ones(len(self.forms.item)), self.forms.item, self.forms.start
        self.form_units = sparse.csr_array(entries, shape=(len(self.forms.start) - 1, len(unit_keys)))
        self.density, self.density_index = (
            (group.compute_posterior(tables), group.plan.pattern)
            if is_routed
            else (np.exp(tables.log_weights), group.prior_index)
        )
        self.form_patterns = self._sum_by_form(self.weight)
        form_weights = self.form_patterns @ self.density
        self.unit_weights = self.form_units.T @ form_weights

        self.scores = np.arange(len(tables.log_table) // item_count)
        is_possible = self.scores[:, None] <= groups.model_data.data.max_score
        probability = group.compute_probabilities(tables) * is_possible[..., None]
        self.probability = probability[:, self.unit_item]
        counts = np.einsum("suq,uq->su", self.probability, self.unit_weights)
        self.shares = np.nan_to_num(divide_or_nan(counts, counts.sum(axis=0)))
        self.centre = self.scores @ self.shares
        self.mean = np.tensordot(self.scores, self.probability, 1) - self.centre[:, None]
        self.deviation = (self.scores[:, None] - self.centre)[..., None] - self.mean
        self.variance = np.sum(self.probability * self.deviation**2, axis=0)
        self._select_moments(form_weights)

    @property
    def count(self) -> int:
        return self.score_moment_count + len(self.pairs.first)

    @cached_property
    def score_moment_count(self) -> int:
        return int(self.has_score_moment.sum())

    @cached_property
    def conditional_variance(self) -> np.ndarray:
        """For each moment, the part of its variance that is uncorrelated with the other items' moments."""
        weights = self._sum_by_form(self.weight**2) @ self.density
        by_score = np.einsum(
            "suq,uq->su", self.probability * (1 - self.probability), self.form_units.T @ weights
        )
        by_pair = self._integrate_products(np.arange(len(weights)), weights, self.variance)
        return np.concatenate([by_score[self.has_score_moment], by_pair])

    def compute_residuals(self, cluster: np.ndarray) -> np.ndarray:
        """Return the observed minus the expected moments of each person's `cluster`: clusters × moments."""
        cluster_count, form_count = cluster.max() + 1, self.form_units.shape[0]
        score, weight = self.cells.score - self.centre[self.unit], self.weight[self.person]
        by_pair = np.zeros((cluster_count, len(self.pairs.first)))
        # E[(x − m)(y − n)] = xy − x·E n − y·E m + E mn, where m and n are the means given ability.
        right = score - 2 * self._compute_posterior_means() if self.is_routed else score
        sum_cell_products(self.cells.start, self.unit, self.pairs, score * weight, right, cluster, by_pair)
        indices = np.ravel_multi_index(
            (cluster[self.person], self.cells.score, self.unit), shape := (cluster_count, *self.shares.shape)
        )
        by_score = np.bincount(indices, weight, np.prod(shape)).reshape(shape)[:, self.has_score_moment]
        residuals = np.hstack([by_score, by_pair])
        row, keys = pd.factorize(cluster * form_count + self.forms.person_form, sort=True)
        shape = len(keys), len(self.density)
        weights = sparse.csr_array((self.weight, (row, self.density_index)), shape) @ self.density
        bounds = np.searchsorted(keys, np.arange(cluster_count + 1) * form_count)
        for residual, rows in zip(residuals, starmap(slice, pairwise(bounds)), strict=True):
            expected = self._compute_expectations(keys[rows] % form_count, weights[rows])
            residual += expected if self.is_routed else -expected
        return residuals

    def multiply_covariance(self, vector: np.ndarray) -> np.ndarray:
        """Return the product of the unweighted moments' covariance matrix and `vector`, without the matrix.

        That is their covariance with g = Σ u_i(y_i) + Σ x_ij·y_i·y_j, where `vector` has u and x. Given
        ability, y_i has the mean m_i and the residual e_i, and g = f + Σ (u_i − E u_i + h_i·e_i) +
        Σ x_ij·e_i·e_j, with f = E g and h_i = Σ_j x_ij·m_j. The terms of these sums are uncorrelated.
        """
        u, x = np.zeros(self.shares.shape), vector[self.score_moment_count :]
        u[self.has_score_moment] = vector[: self.score_moment_count]
        u_mean = np.einsum("su,suq->uq", u, self.probability)
        u_covariance = np.einsum("su,suq,suq->uq", u, self.probability, self.deviation)
        counts = self.form_patterns
        by_pair, h_sums, f_sums = multiply_pair_covariance(
            *self.forms[:2],
            self.pairs,
            (counts.indptr.astype(np.int64), counts.indices.astype(np.int64), counts.data),
            self.density,
            (self.mean, self.variance, u_mean, u_covariance),
            x,
        )
        terms = (u[..., None] - u_mean) * self.unit_weights + self.deviation * h_sums + f_sums
        by_score = np.einsum("suq,suq->su", self.probability, terms)[self.has_score_moment]
        return np.concatenate([by_score, by_pair + x * self.conditional_variance[self.score_moment_count :]])

    def build_jacobian(self, derivatives: Iterable[TableDerivative]) -> sparse.csr_array:
        """Return the derivatives of the expected moments, as moments × parameters."""
        entries: list[tuple[np.ndarray, ...]] = [(np.empty(0), np.empty(0, int), np.empty(0, int))]
        by_item, parameter_count = defaultdict(list), 0
        for column, (items, probability, density) in enumerate(derivatives):
            parameter_count += 1
            for index, item in enumerate(items.tolist()):
                by_item[item].append((column, probability[:, index]))
            if density is not None:
                weights = self.form_patterns @ density
                forms = np.flatnonzero(weights.any(axis=1))
                rows = np.flatnonzero(values := self._compute_expectations(forms, weights[forms]))
                entries.append((values[rows], rows, np.full(len(rows), column)))
        ends, other_ends = np.concatenate(self.pairs[1:]), np.concatenate(self.pairs[:0:-1])
        order = np.argsort(ends, kind="stable")
        bounds = np.searchsorted(ends[order], np.arange(len(self.unit_item) + 1))
        score_rows = self.has_score_moment.cumsum().reshape(self.shares.shape) - 1
        for unit, item in enumerate(self.unit_item.tolist()):
            if item not in by_item:
                continue
            columns, probability = map(np.array, zip(*by_item[item], strict=True))
            incident, has_moment = order[bounds[unit] : bounds[unit + 1]], self.has_score_moment[:, unit]
            pairs = incident % max(len(self.pairs.first), 1)
            by_pair = (
                self.scores @ probability @ (self.pair_weights[pairs] * self.mean[other_ends[incident]]).T
            )
            values = np.hstack([probability[:, has_moment] @ self.unit_weights[unit], by_pair])
            rows = np.concatenate([score_rows[has_moment, unit], self.score_moment_count + pairs])
            entries.append((values.ravel(), np.tile(rows, len(columns)), columns.repeat(len(rows))))
        values, *indices = map(np.concatenate, zip(*entries, strict=True))
        return sparse.csr_array((values, tuple(indices)), shape=(self.count, parameter_count))

    def compute_correlation_residuals(self, residual: np.ndarray) -> np.ndarray:
        """Return each pair's observed minus expected correlation, given the moments' total `residual`."""
        (_, first, second), pair_weight = self.pairs, self.pair_weights.sum(axis=1)
        covariance_residual = residual[self.score_moment_count :] / pair_weight
        expected_sd = np.sqrt(np.sum(self.shares * (self.scores[:, None] - self.centre) ** 2, axis=0))
        if self.is_routed:
            return covariance_residual / (expected_sd[first] * expected_sd[second])
        score, weight = self.cells.score - self.centre[self.unit], self.weight[self.person]
        total, *sums = (np.bincount(self.unit, weight * score**power) for power in range(3))
        mean, mean_square = divide_or_nan(np.array(sums), total)
        sd = np.sqrt(np.where(mean_square - mean**2 > 1e-12, mean_square - mean**2, np.inf))
        expected = (
            np.einsum("pq,pq,pq->p", self.pair_weights, self.mean[first], self.mean[second]) / pair_weight
        )
        observed = (expected + covariance_residual - mean[first] * mean[second]) / (sd[first] * sd[second])
        return observed - expected / (expected_sd[first] * expected_sd[second])

    def _select_moments(self, form_weights: np.ndarray) -> None:
        """Set the scores and pairs that have enough respondents and variance, and the pairs' node weights."""
        form_sizes = np.bincount(self.forms.person_form, self.weight > 0)
        max_length = int(np.diff(self.forms.start).max())
        _check_pair_count(max_length * (max_length - 1) // 2, 8)
        sizes = sparse.csr_array((self.form_units.T * form_sizes) @ self.form_units)
        unit_sizes, unit_count = sizes.diagonal(), sizes.shape[0]
        pair_sizes = sparse.triu(sizes, 1, "csr").sorted_indices().tocoo()
        first, second, size = (
            values[pair_sizes.data >= MIN_RESPONDENT_COUNT]
            for values in (*pair_sizes.coords, pair_sizes.data)
        )
        _check_pair_count(len(first), 3 * max(self.density.shape[1], MAX_CLUSTER_COUNT))
        pairs = Pairs.from_sorted_items(first, second, unit_count)
        weights = sum_node_weights(*self.forms[:2], pairs, form_weights)
        variance = np.einsum("pq,pq,pq->p", weights, self.variance[first], self.variance[second])
        is_kept = size * variance >= _MIN_VARIANCE * weights.sum(axis=1)
        self.pairs = Pairs.from_sorted_items(first[is_kept], second[is_kept], unit_count)
        self.pair_weights, self.pair_sizes = weights[is_kept], size[is_kept]
        self.has_score_moment = (
            (unit_sizes * self.shares >= _MIN_VARIANCE)
            & (unit_sizes >= MIN_RESPONDENT_COUNT)
            & (self.scores[:, None] != self.shares.argmax(axis=0))
            & (not self.is_routed)
        )

    def _sum_by_form(self, weight: np.ndarray) -> sparse.csr_array:
        """Return the sums of the persons' `weight` by form and row of `density`."""
        shape = self.form_units.shape[0], len(self.density)
        return sparse.csr_array((weight, (self.forms.person_form, self.density_index)), shape)

    def _integrate_products(self, forms: np.ndarray, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        return integrate_products(*self.forms[:2], self.pairs, forms, weights, values)

    def _compute_expectations(self, forms: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the expected moments of `forms`, which have `weights` on the nodes."""
        by_score = np.einsum("suq,uq->su", self.probability, self.form_units[forms].T @ weights)
        return np.concatenate(
            [by_score[self.has_score_moment], self._integrate_products(forms, weights, self.mean)]
        )

    def _compute_posterior_means(self) -> np.ndarray:
        """Return the posterior mean of each cell's expected centred score."""
        arguments = self.cells.start, self.unit, self.density_index, self.density, self.mean[None]
        return average_cell_curves(*arguments)[:, 0]


def _check_pair_count(pair_count: int, values_per_pair: int) -> None:
    check_memory_limit(
        f"`assess_model_fit` on {pair_count:,} pairs of items",
        pair_count * values_per_pair,
        "Check a fit of fewer items or groups.",
    )
