"""Each group's likelihood under a fit's item curves, with ability transformed separately for each item."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import minimize

from bayesirt.core.data_items import get_item_indices
from bayesirt.diagnostics.groups import GroupData, Groups, compute_moments
from bayesirt.diagnostics.low_rank_errors import SparseHessian
from bayesirt.likelihood.score_covariance import MAX_DEGREE, ScoreExpansion
from bayesirt.progress import track_progress
from bayesirt.quadrature import NodeTable
from bayesirt.scoring.optimization import check_convergence

#: Arrays of groups × items × draws, which can be iterated once.
type ErrorBatches = Iterable[np.ndarray]

FINITE_DIFFERENCE_STEP = 1e-5
#: The number of Hessian draws per requested draw. They are cheap, as they need no pass over the responses.
HESSIAN_DRAW_FACTOR = 10
_GRADIENT_TOLERANCE = 0.1
_MAX_DENSE_ITEM_COUNT = 300
# The preconditioner is updated at each of these limits on the iterations.
_ITERATION_LIMITS = 10, 20, 40, 15_000


class TransformedCurves(NamedTuple):
    """One group's curves as scores × rows × nodes, with their `gradient` in a shift and a scale."""

    log_p: np.ndarray
    gradient: np.ndarray


@dataclass(frozen=True, eq=False)
class GroupLikelihood:
    """Parameters are by item of the data. All virtual items of an item share its transformation."""

    groups: Groups

    @cached_property
    def tables(self) -> list[NodeTable]:
        return self.groups.compute_tables()

    @cached_property
    def nodes(self) -> np.ndarray:
        """The abilities of the rows of `TransformedCurves`: one vector for all, or a matrix."""
        return self.tables[0].nodes

    @cached_property
    def group_moments(self) -> np.ndarray:
        """Each group's mean and SD of ability under the fit."""
        return np.array(
            [
                compute_moments(nodes, np.bincount(group.prior_index, group.weight) @ np.exp(log_weights))
                for group, (nodes, _, log_weights) in zip(self.groups.group_data, self.tables, strict=True)
            ]
        )

    @property
    def group_count(self) -> int:
        return len(self.groups.group_data)

    @property
    def item_count(self) -> int:
        return self.groups.fit.data.n_items

    @cached_property
    def item_indices(self) -> np.ndarray:
        return get_item_indices(self.groups.fit.model)

    @cached_property
    def row_curves(self) -> np.ndarray:
        """The virtual item of each row of `TransformedCurves`."""
        return np.arange(len(self.item_indices))

    @cached_property
    def row_items(self) -> np.ndarray:
        return self.item_indices[self.row_curves]

    @property
    def coordinates(self) -> np.ndarray:
        """The indices of each virtual item's shift and scale in the flattened gradient."""
        return self.item_indices[:, None] + np.array([0, self.item_count])

    @property
    def factor_entry_count(self) -> int:
        """The size of all groups' `SparseHessian.factor`."""
        return 2 * MAX_DEGREE * self.groups.model_data.data.n_responses

    @property
    def has_sparse_hessians(self) -> bool:
        """Whether dense Hessians would be slow to factorise, and larger than the sparse ones."""
        dense_entry_count = self.group_count * (2 * self.item_count) ** 2
        return self.item_count > _MAX_DENSE_ITEM_COUNT and dense_entry_count > self.factor_entry_count

    @cached_property
    def slope(self) -> np.ndarray:
        """Each item's mean slope in the fit, or 1 if its family has none."""
        ones = np.ones(len(self.item_indices))
        total = self.sum_by_item(np.nan_to_num(self.groups.fit.point.get("slope", ones), nan=1))
        return total / np.maximum(self.sum_by_item(ones), 1)

    @cached_property
    def respondent_count(self) -> np.ndarray:
        """The number of respondents, as groups × items."""
        return self.sum_by_item(self.groups.count_respondents()[0]).astype(int)

    def sum_by_item(self, values: np.ndarray) -> np.ndarray:
        """Sum over the virtual items of each item, along the last axis."""
        return values @ self._membership

    def evaluate_curves(self, theta: np.ndarray, theta_gradient: Sequence[np.ndarray]) -> TransformedCurves:
        """`theta` is rows × nodes. `theta_gradient` has its derivatives in the shift and in the scale."""
        fit = self.groups.fit
        log_p, derivative = fit.model.curves.compute_log_probabilities(fit.point, theta, 1, self.row_curves)
        gradient = np.empty((2, *derivative.shape))
        for factor, target in zip(theta_gradient, gradient, strict=True):
            np.multiply(factor, derivative, out=target)
        return TransformedCurves(log_p, gradient)

    def compute_counts(
        self, group_index: int, curves: TransformedCurves, group: GroupData
    ) -> tuple[float, np.ndarray]:
        """Return the log-likelihood and its gradient in ``curves.log_p``, under the weights of `group`."""
        loglik, counts, _ = group.plan.compute_loglik_and_counts(*self._build_tables(group_index, curves))
        return group.plan.weight @ loglik, group.reshape_by_item(counts)

    def expand_scores(self, group_index: int, curves: TransformedCurves) -> ScoreExpansion:
        group, tables = self.groups.group_data[group_index], self._build_tables(group_index, curves)
        derivatives = np.moveaxis(curves.gradient, 0, 2).reshape(len(tables[0]), 2, -1).copy()
        return ScoreExpansion(
            group.plan,
            group.cells,
            tables,
            [derivatives],
            np.empty(0, int),
            np.empty((0, 0)),
            self.coordinates,
        )

    def compute_loglik_and_gradient(
        self, group_index: int, curves: TransformedCurves, group: GroupData | None = None
    ) -> tuple[float, np.ndarray]:
        """The gradient is in each item's shift and scale, as 2 × items. `group` may have other weights."""
        loglik, counts = self.compute_counts(
            group_index, curves, group or self.groups.group_data[group_index]
        )
        return loglik, self._sum_products(curves.gradient, counts)

    def compute_gradient(
        self, group_index: int, curves: TransformedCurves, group: GroupData | None = None
    ) -> np.ndarray:
        return self.compute_loglik_and_gradient(group_index, curves, group)[1]

    def compute_information(self, group_index: int, curves: TransformedCurves) -> np.ndarray:
        """By item, the information at known abilities: on the shift, on the scale, and their cross term."""
        counts = self.compute_counts(group_index, curves, self.groups.group_data[group_index])[1]
        weighted = curves.gradient * np.exp(curves.log_p) * counts.sum(axis=0)
        (shift, cross), (_, scale) = (self._sum_products(curves.gradient, x) for x in weighted)
        # Interpolated counts can be negative.
        shift, scale = np.maximum([shift, scale], 0)
        return np.array([shift, scale, np.clip(cross, -np.sqrt(shift * scale), np.sqrt(shift * scale))])

    def compute_negative_hessian(
        self, group_index: int, curves: TransformedCurves, perturbed_curves: Sequence[TransformedCurves]
    ) -> np.ndarray:
        """Return the information at known abilities minus the scores' posterior covariance (Louis, 1982).

        `perturbed_curves` add `FINITE_DIFFERENCE_STEP` to all the shifts, and then to all the scales.
        """
        covariance = self.expand_scores(group_index, curves).compute_covariance()
        return self._compute_item_blocks(group_index, curves, perturbed_curves) - covariance

    def compute_sparse_hessian(
        self, group_index: int, curves: TransformedCurves, perturbed_curves: Sequence[TransformedCurves]
    ) -> SparseHessian:
        """As `compute_negative_hessian`, in memory proportional to the number of responses."""
        expansion = self.expand_scores(group_index, curves)
        factor = expansion.build_coefficients(
            range(1, MAX_DEGREE + 1), np.sqrt(expansion.plan.weight), 2 * self.item_count
        )
        return SparseHessian(self._compute_item_blocks(group_index, curves, perturbed_curves), factor)

    def draw_survey_gradients(
        self, curves: Sequence[TransformedCurves], draws: int, rng: np.random.Generator, progressbar: bool
    ) -> np.ndarray | None:
        """Under a survey, the flattened gradient's sampling errors, as groups × parameters × draws."""
        if not self.groups.model_data.has_survey:
            return None
        gradients = np.empty((len(curves), 2 * self.item_count, draws))
        for draw_index in track_progress(range(draws), "Sampling error", progressbar):
            perturbation = self.groups.draw_weight_perturbation(rng)
            for group_index, group in enumerate(self.groups.group_data):
                perturbed = group.with_weights(group.weight * perturbation[group.rows])
                gradient = self.compute_gradient(group_index, curves[group_index], perturbed)
                gradients[group_index, :, draw_index] = gradient.ravel()
        return gradients

    @cached_property
    def _membership(self) -> sparse.csr_array:
        return sparse.eye_array(self.item_count, format="csr")[self.item_indices]

    def _sum_products(self, derivatives: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Sum each of two `derivatives` times `counts` by item."""
        by_row = np.einsum("ksiq,siq->ki", derivatives, counts)
        return np.array([np.bincount(self.row_items, x, self.item_count) for x in by_row])

    def _compute_item_blocks(
        self, group_index: int, curves: TransformedCurves, perturbed_curves: Sequence[TransformedCurves]
    ) -> sparse.csr_array:
        """Return the negative Hessian at known abilities, which is zero between items."""
        counts = self.compute_counts(group_index, curves, self.groups.group_data[group_index])[1]
        rows = [self._sum_products(curves.gradient - other.gradient, counts) for other in perturbed_curves]
        blocks = sparse.block_array([list(map(sparse.diags_array, row)) for row in rows], format="csr")
        return (blocks + blocks.T) / (2 * FINITE_DIFFERENCE_STEP)

    def _build_tables(self, group_index: int, curves: TransformedCurves) -> tuple[np.ndarray, np.ndarray]:
        return curves.log_p.reshape(-1, curves.log_p.shape[-1]), self.tables[group_index].log_weights


def maximise_log_posterior(
    compute_log_posterior: Callable[[np.ndarray], tuple[float, np.ndarray]],
    compute_information: Callable[[np.ndarray], tuple[np.ndarray, sparse.sparray]],
    point: np.ndarray,
) -> np.ndarray:
    """Run L-BFGS-B from `point`. `compute_information` returns the arguments of `_build_preconditioner`."""

    def compute_loss(x: np.ndarray, origin: np.ndarray, factor: sparse.sparray) -> tuple[float, np.ndarray]:
        value, gradient = compute_log_posterior(origin + factor @ x)
        return -value, -gradient @ factor

    for iteration_limit in _ITERATION_LIMITS:
        factor = _build_preconditioner(*compute_information(point))
        # The coordinates are in standard errors, and so is the tolerance.
        options = {"gtol": 2e-3, "ftol": 0, "maxcor": 30, "maxiter": iteration_limit}
        result = minimize(
            compute_loss, 0 * point, (point, factor), jac=True, method="L-BFGS-B", options=options
        )
        point = point + factor @ result.x
        if result.nit < iteration_limit:
            break
    check_convergence(result, result.jac, _GRADIENT_TOLERANCE, "`dif`")
    return point


def _build_preconditioner(diagonal: np.ndarray, cross_terms: sparse.sparray) -> sparse.sparray:
    """Whiten a negative Hessian, which has `cross_terms` between its leading and trailing parameters."""
    leading, trailing = np.split(diagonal, [cross_terms.shape[0]])
    regression = sparse.diags_array(1 / leading) @ cross_terms
    schur_complement = trailing - (regression * cross_terms).sum(axis=0)
    elimination = [[sparse.eye_array(len(leading)), -regression], [None, sparse.eye_array(len(trailing))]]
    return sparse.block_array(elimination) @ sparse.diags_array(np.append(leading, schur_complement) ** -0.5)


def compute_matrix_root(matrix: np.ndarray) -> np.ndarray:
    """A square root of a symmetric matrix, with its negative eigenvalues set to 0."""
    eigenvalues, eigenvectors = linalg.eigh(matrix, driver="evd")
    return eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
