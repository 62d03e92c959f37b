"""The information on many item effects, from an expansion of the expected scores in polynomials."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesirt.data import Cells
from bayesirt.estimation.laplace.deflation import ImplicitInformation
from bayesirt.likelihood import Plan
from bayesirt.likelihood.interpolation import build_interpolation_matrix
from bayesirt.likelihood.score_covariance import ScoreExpansion
from bayesirt.quadrature import Grid
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid

#: With more effects on the items, the information among them is not stored.
MAX_EXPLICIT_LEVEL_COUNT = 500
# The polynomials have the degrees from 0.
_POLYNOMIAL_COUNT = 3


@dataclass(frozen=True, eq=False)
class InformationBuilder:
    """`level_index` has each item's level, or -1. No two items share one of the `level_count` levels."""

    cells: Cells
    grid: Grid
    level_index: np.ndarray
    level_count: int
    # Holds `ImplicitInformation.basis`, from the first call on.
    _bases: list[np.ndarray] = field(default_factory=list, init=False)

    @property
    def abilities(self) -> np.ndarray:
        """The abilities at which the items' moments are required."""
        return self.grid.knots if isinstance(self.grid, InterpolatedGrid) else self.grid.nodes

    def compute_information(
        self,
        item_moments: tuple[np.ndarray, np.ndarray],
        kernel_arguments: tuple[Plan, np.ndarray, np.ndarray],
        posterior: np.ndarray,
        mean_score: np.ndarray,
        cluster_design: sparse.csr_array,
    ) -> tuple[sparse.csr_array, ImplicitInformation]:
        """As `compute_item_information`, by level. `cluster_design` is patterns × clusters.

        `kernel_arguments` are the plan, the log table and the log weights that give `posterior`.
        `mean_score` has one row, or one for each pattern.
        """
        (expected_score, score_variance), (plan, *tables) = item_moments, kernel_arguments
        root_weight, interpolation, nodes = np.sqrt(plan.weight), self._interpolation, self.grid.nodes
        derivatives = np.tile(expected_score, (int(self.cells.score.max()) + 1, 1))[:, None]
        coefficients = ScoreExpansion(
            plan,
            self.cells,
            tables,
            [derivatives],
            np.empty(0, int),
            interpolation,
            self.level_index[:, None],
        ).build_coefficients(range(_POLYNOMIAL_COUNT), root_weight, self.level_count)
        is_mean = np.arange(coefficients.shape[0]) % _POLYNOMIAL_COUNT == 0
        means, factor = coefficients[is_mean], coefficients[~is_mean]

        # The diagonal E[variance] − Var(expected score) needs only the coefficients of degree 0.
        counts = plan.weight[:, None] * (posterior @ interpolation if len(interpolation) else posterior)
        counts = sparse.csr_array((np.ones(means.nnz), means.indices, means.indptr), means.shape).T @ counts
        by_item = np.vecdot(counts[self.level_index], score_variance - expected_score**2)
        diagonal = np.bincount(self.level_index + 1, by_item, self.level_count + 1)[1:] + _sum_squares(means)
        information = ImplicitInformation(diagonal, factor, _sum_squares(factor), np.empty(0))
        if not self._bases:
            self._bases.append(information.find_basis())

        # The polynomial of degree 1 is the standardised ability, in which `mean_score` is nearly linear.
        deviation = nodes - (posterior @ nodes)[:, None]
        weighted = posterior * deviation
        loading = np.vecdot(weighted, mean_score) / np.sqrt(
            np.maximum(np.vecdot(weighted, deviation), 1e-300)
        )
        scaled_design = (cluster_design.T @ sparse.diags_array(root_weight * loading)).tocsr()
        border = scaled_design @ factor[:: _POLYNOMIAL_COUNT - 1]
        return border, information._replace(basis=self._bases[0])

    @cached_property
    def _interpolation(self) -> np.ndarray:
        is_interpolated = isinstance(self.grid, InterpolatedGrid)
        return (
            build_interpolation_matrix(self.abilities, self.grid.nodes)
            if is_interpolated
            else np.empty((0, 0))
        )


def _sum_squares(matrix: sparse.csr_array) -> np.ndarray:
    return np.bincount(matrix.indices, matrix.data**2, matrix.shape[1])
