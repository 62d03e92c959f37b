"""`GroupLikelihood` for a long test, whose curves are evaluated at the knots of an `InterpolatedGrid`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse, special

from bayesirt.diagnostics.group_likelihood import GroupLikelihood, TransformedCurves
from bayesirt.diagnostics.groups import GroupData, Groups
from bayesirt.labels import find_first_rows
from bayesirt.likelihood.score_covariance import ScoreExpansion
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid, build_pattern_plan


@dataclass(frozen=True, eq=False)
class InterpolatedLikelihood(GroupLikelihood):
    """The knots, followed by any steep knots, are divided into segments of ``grid.knot_count``.

    `TransformedCurves` has a row for each curve at segment 0, and then for each steep curve at each other
    segment. The rows of a steep curve replace its row at segment 0.
    """

    grid: InterpolatedGrid

    @cached_property
    def nodes(self) -> np.ndarray:
        knots = np.append(self.grid.knots, self.grid.steep_knots)
        return knots.reshape(-1, self.grid.knot_count)[self._row_segments]

    @cached_property
    def row_curves(self) -> np.ndarray:
        return np.append(
            np.arange(len(self.item_indices)), self._steep_curves.repeat(self._segment_count - 1)
        )

    def compute_counts(
        self, group_index: int, curves: TransformedCurves, group: GroupData
    ) -> tuple[float, np.ndarray]:
        log_joint = self._sum_responses(group_index, curves)
        log_joint += self.tables[group_index].log_weights[group.plan.group]
        loglik, weight = special.logsumexp(log_joint, axis=1), group.plan.weight
        knot_weights = (np.exp(log_joint - loglik[:, None]) * weight[:, None]) @ self._interpolation
        counts = self._response_matrices[group_index] @ knot_weights.reshape(-1, self.grid.knot_count)
        return weight @ loglik, counts.reshape(curves.log_p.shape)

    def expand_scores(self, group_index: int, curves: TransformedCurves) -> ScoreExpansion:
        group, knot_count = self.groups.group_data[group_index], self.grid.knot_count
        smooth, steep = np.split(curves.gradient, [len(self.item_indices)], axis=2)
        derivatives = [smooth.reshape(2, -1, knot_count)]
        if len(self._steep_curves):
            derivatives.append(steep.reshape(2, -1, len(self.grid.steep_knots)))
        return ScoreExpansion(
            build_pattern_plan(group.plan),
            group.cells,
            (self._sum_responses(group_index, curves), self.tables[group_index].log_weights),
            [values.swapaxes(0, 1).copy() for values in derivatives],
            self._steep_curves,
            self._interpolation,
            self.coordinates,
        )

    @cached_property
    def _steep_curves(self) -> np.ndarray:
        return self.grid.get_steep_items(self.groups.fit.model.measurement)

    @property
    def _segment_count(self) -> int:
        return self._interpolation.shape[1] // self.grid.knot_count

    @cached_property
    def _row_segments(self) -> np.ndarray:
        steep_segments = np.tile(np.arange(1, self._segment_count), len(self._steep_curves))
        return np.append(np.zeros_like(self.item_indices), steep_segments)

    @cached_property
    def _interpolation(self) -> np.ndarray:
        return self.grid.build_interpolation(self.groups.fit.model.measurement, self.grid.nodes)

    @cached_property
    def _response_matrices(self) -> list[sparse.csr_array]:
        """For each group, the indicators of the responses as (score, row) × (pattern, segment)."""
        row_count, score_count = len(self.row_curves), self.groups.fit.model.measurement.score_count
        rows = np.delete(np.arange(row_count), self._steep_curves)
        curve_rows = sparse.csr_array(
            (np.ones(len(rows), np.int8), (self.row_curves[rows], rows)), (len(self.item_indices), row_count)
        )
        matrices = []
        for group in self.groups.group_data:
            # Scores are stored plus 1, because a sparse product drops zeros.
            scores = group.cells._replace(score=group.cells.score + 1).to_sparse(len(self.item_indices))
            entries = (scores[find_first_rows(group.plan.pattern)] @ curve_rows).tocoo()
            indices = (
                (entries.data - np.int64(1)) * row_count + entries.col,
                entries.row * self._segment_count + self._row_segments[entries.col],
            )
            shape = score_count * row_count, entries.shape[0] * self._segment_count
            matrices.append(sparse.csr_array((np.ones(entries.nnz), indices), shape))
        return matrices

    def _sum_responses(self, group_index: int, curves: TransformedCurves) -> np.ndarray:
        """Return the log-likelihoods as patterns × nodes of the grid."""
        sums = self._response_matrices[group_index].T @ curves.log_p.reshape(-1, self.grid.knot_count)
        return sums.reshape(-1, self._interpolation.shape[1]) @ self._interpolation.T


def create_group_likelihood(groups: Groups) -> GroupLikelihood:
    grid = groups.quadrature
    return (
        InterpolatedLikelihood(groups, grid)
        if isinstance(grid, InterpolatedGrid)
        else GroupLikelihood(groups)
    )
