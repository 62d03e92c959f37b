"""The negative Hessian of the conditional log-likelihood in the random effects of formulas."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
from scipy import linalg, sparse

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.laplace.bordered_hessian import BorderedHessian
from bayesirt.estimation.laplace.implicit_information import MAX_EXPLICIT_LEVEL_COUNT, InformationBuilder
from bayesirt.estimation.laplace.item_information import compute_item_information
from bayesirt.estimation.sparsity import choose_matrix_format
from bayesirt.parameters import Effects, RandomEffect, Values
from bayesirt.quadrature import Grid, Quadrature
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid

_MEAN_STEP, _SD_STEP = 1e-3, 1e-6
_CHUNK_ROW_COUNT = 256


class EliminationOrder(NamedTuple):
    """The indices of the levels in the order of the Cholesky factorisation: from the finest to the items."""

    #: The indices, by level and term, of the largest person factor, whose Hessian block is block diagonal.
    blocks: np.ndarray
    remainder: np.ndarray

    @classmethod
    def from_effects(cls, effects: Effects) -> EliminationOrder:
        factors: dict[RandomEffect, tuple[RandomEffect, ...]] = {
            term: (term,) for term in effects.random_terms
        }
        factors |= {term: tuple(block.terms) for block in effects.correlations for term in block.terms}
        # By factor, whether it has no effect on ability, and its indices by level and term.
        entries = [
            (
                all(term.target != "mean" for term in terms),
                np.column_stack([np.r_[effects.slices[term]] for term in terms]) - effects.coefficient_count,
            )
            for terms in dict.fromkeys(factors.values())
        ]
        entries.sort(key=lambda entry: (entry[0], -len(entry[1])))
        blocks = np.empty((0, 1), int) if entries[0][0] else entries.pop(0)[1]
        return cls(blocks, np.concatenate([np.empty(0, int), *(indices.ravel() for _, indices in entries)]))

    def build_block_sums(self) -> np.ndarray:
        """Return the matrix that sums over the levels of `blocks`, with a row for each of its terms."""
        return np.tile(np.eye(self.blocks.shape[1]), len(self.blocks))


class EffectHessian(NamedTuple):
    """A `NegativeHessian`. `concave_matrix` omits persons whose log-likelihood is convex in the mean."""

    matrix: sparse.csr_array
    concave_matrix: sparse.csr_array
    order: EliminationOrder

    def get_diagonal(self) -> np.ndarray:
        return self.concave_matrix.diagonal()

    def factorize_precision(self, factor: sparse.csr_array) -> EffectPrecision:
        try:
            return EffectPrecision(self.matrix, factor, self.order)
        except np.linalg.LinAlgError:
            return EffectPrecision(self.concave_matrix, factor, self.order)


class EffectPrecision:
    """The `Precision` I + Λᵀ·`hessian`·Λ, by the inverse G of its Cholesky factor: the covariance is GᵀG."""

    def __init__(self, hessian: sparse.csr_array, factor: sparse.csr_array, order: EliminationOrder) -> None:
        (blocks, remainder), size = order, hessian.shape[0]
        self.hessian, self._factor, self.order = hessian, factor, order
        precision = (sparse.eye_array(size) + factor.T @ hessian @ factor).tocsr()
        rows, columns = np.broadcast_arrays(blocks[:, :, None], blocks[:, None, :])
        entries = precision[rows.ravel(), columns.ravel()] if blocks.size else np.empty(0)
        inverses = np.linalg.inv(np.linalg.cholesky(entries.reshape(rows.shape)))
        #: The rows of G for `order.blocks`.
        self.block_rows = sparse.csr_array(
            (inverses.ravel(), columns.ravel(), np.arange(blocks.size + 1) * blocks.shape[1]),
            shape=(blocks.size, size),
        )
        dense_rows = precision[remainder].toarray()
        border = self.block_rows @ dense_rows.T
        cholesky_factor = np.linalg.cholesky(dense_rows[:, remainder] - border.T @ border)
        residuals = -(self.block_rows.T @ border).T
        residuals[np.arange(len(remainder)), remainder] = 1
        #: The rows of G for `order.remainder`.
        self.dense_rows = linalg.solve_triangular(cholesky_factor, residuals, lower=True, check_finite=False)
        self.log_pivots = np.empty(size)
        self.log_pivots[blocks] = -2 * np.log(np.diagonal(inverses, axis1=1, axis2=2))
        self.log_pivots[remainder] = 2 * np.log(np.diag(cholesky_factor))

    def solve_system(self, vector: np.ndarray) -> np.ndarray:
        return self.block_rows.T @ (self.block_rows @ vector) + self.dense_rows.T @ (self.dense_rows @ vector)

    def transform_standard_normal(self, noise: np.ndarray) -> np.ndarray:
        block_part, dense_part = np.split(noise, [self.order.blocks.size], axis=1)
        return block_part @ self.block_rows + dense_part @ self.dense_rows

    def compute_entry_gradient(
        self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return the gradient of −`weights`·`log_pivots`/2 in the entries of Λ, at a constant `hessian`."""
        gradient = np.zeros(len(rows))
        for part, hessian, levels in (
            (self.block_rows.T.tocsr(), self.hessian, self.order.blocks),
            (self.dense_rows.T, choose_matrix_format(self.hessian), self.order.remainder),
        ):
            gradient -= ((hessian @ (self._factor @ part))[rows] * part[columns]) @ weights[levels.ravel()]
        return gradient

    def iterate_variance_directions(self) -> Iterator[np.ndarray]:
        """Yield rows of changes in z. A variance is the sum of the squared derivatives along all of them."""
        # No reported value depends on two levels of the largest factor, so their rows can be summed.
        yield self.order.build_block_sums() @ self.block_rows
        for start in range(0, len(self.dense_rows), _CHUNK_ROW_COUNT):
            yield self.dense_rows[start : start + _CHUNK_ROW_COUNT]


class ImplicitEffectHessian(NamedTuple):
    """A `NegativeHessian` for a model that `has_implicit_hessian`. `bordered` has the levels in `order`."""

    bordered: BorderedHessian
    order: EliminationOrder

    def get_diagonal(self) -> np.ndarray:
        return self.bordered.get_diagonal()[np.argsort(np.append(*self.order))]

    def factorize_precision(self, factor: sparse.csr_array) -> ImplicitEffectPrecision:
        return ImplicitEffectPrecision(self, factor.diagonal())


class ImplicitEffectPrecision:
    """As `EffectPrecision`, for a diagonal Λ with the entries `sd`."""

    def __init__(self, hessian: ImplicitEffectHessian, sd: np.ndarray) -> None:
        self._hessian, self._sd, self.order = hessian, sd, hessian.order
        self._permutation = np.append(*self.order)
        self._inverse_permutation = np.argsort(self._permutation)
        self._bordered = hessian.bordered.factorize_precision(sd[self._permutation])
        self.log_pivots = self._bordered.log_pivots[self._inverse_permutation]

    def solve_system(self, vector: np.ndarray) -> np.ndarray:
        solution = np.apply_along_axis(self._bordered.solve_system, 0, vector[self._permutation])
        return solution[self._inverse_permutation]

    def transform_standard_normal(self, noise: np.ndarray) -> np.ndarray:
        return self._bordered.transform_standard_normal(noise)[:, self._inverse_permutation]

    def compute_entry_gradient(
        self, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Only the derivative in each term's SD is required, so its levels get equal shares of that."""
        gradient = np.zeros(len(rows))
        for levels in filter(len, self.order):
            step = np.zeros(len(rows))
            step[levels] = _SD_STEP / np.sqrt(weights[levels])
            change = ImplicitEffectPrecision(self._hessian, self._sd + step).log_pivots - self.log_pivots
            gradient[levels] = -(weights @ change) / (2 * len(levels) * step[levels])
        return gradient[rows]

    def iterate_variance_directions(self) -> Iterator[np.ndarray]:
        """One row suffices, as no reported value depends on two levels."""
        yield np.sqrt(self._bordered.compute_variances())[None, self._inverse_permutation]


def has_implicit_hessian(model: LatentVariableModel) -> bool:
    """Return whether each of many items has its own level of one term, with at most one term on ability."""
    effects = model.effects
    targets = sorted(term.target for term in effects.random_terms)
    if effects.correlations or targets not in (["intercept"], ["intercept", "mean"]):
        return False
    (term,) = (term for term in effects.random_terms if term.target == "intercept")
    design = model.measurement.virtual_items.item_effects.designs["intercept"][:, effects.slices[term]]
    return len(term.levels) > MAX_EXPLICIT_LEVEL_COUNT and bool(np.all(design.count_nonzero(axis=0) <= 1))


@dataclass(frozen=True, eq=False)
class HessianBuilder:
    """For effects on the mean of ability, and on the intercepts if sum scores are sufficient."""

    model: LatentVariableModel
    quadrature: Quadrature

    @cached_property
    def order(self) -> EliminationOrder:
        return EliminationOrder.from_effects(self.model.effects)

    def compute_hessian(self, values: Values) -> EffectHessian | ImplicitEffectHessian:
        model, design, rule = self.model, self._mean_design, self.quadrature
        integrand = model.build_integrand(values, model.reduced_data)
        plan, (nodes, log_table, log_weights) = (
            rule.compute_pattern_table(integrand)
            if isinstance(rule, InterpolatedGrid)
            else (model.reduced_data.plan, rule.compute_node_table(integrand))
        )
        posterior = np.zeros((len(plan.group), len(nodes)))
        plan.compute_loglik(log_table, log_weights, add_to=posterior)
        lower, upper = (
            model.distribution.compute_log_weights(  # type: ignore[attr-defined]
                {**values, "mean": values["mean"] + step}, model.model_data.covariates, nodes
            )
            for step in (-_MEAN_STEP, _MEAN_STEP)
        )
        score = (upper - lower) / (2 * _MEAN_STEP)
        second_derivative = (upper + lower - 2 * log_weights) / _MEAN_STEP**2
        mean_score, second_moment = (
            np.vecdot(posterior, table[plan.group]) for table in (score, score**2 + second_derivative)
        )
        information = np.bincount(plan.group, plan.weight * (mean_score**2 - second_moment), design.shape[0])
        matrix = concave_matrix = design.T @ sparse.diags_array(information) @ design
        if builder := self._information_builder:
            blocks, scale = self.order.blocks.ravel(), self._build_item_design(values).sum(axis=1)[:, None]
            expected_score, variance = self._compute_item_moments(values, builder.abilities)
            border, items = builder.compute_information(
                (scale * expected_score, scale**2 * variance),
                (plan, log_table, log_weights),
                posterior,
                score[plan.group],
                design[plan.group][:, blocks],
            )
            return ImplicitEffectHessian(
                BorderedHessian(matrix.diagonal()[blocks].clip(0), border, items), self.order
            )
        if any(term.target == "intercept" for term in model.effects.random_terms):
            matrix = concave_matrix = matrix + self._compute_item_terms(values, nodes, posterior, score)
        elif information.min() < 0:
            concave_matrix = design.T @ sparse.diags_array(np.maximum(information, 0)) @ design
        return EffectHessian(matrix.tocsr(), concave_matrix.tocsr(), self.order)

    def _compute_item_terms(
        self, values: Values, nodes: np.ndarray, posterior: np.ndarray, mean_score: np.ndarray
    ) -> sparse.csr_array:
        (first_patterns, cluster_index), design = self._clusters, self._build_item_design(values)
        border, dense = compute_item_information(
            self.model, self._compute_item_moments(values, nodes), posterior, mean_score, cluster_index
        )
        cross_terms = self._mean_design[first_patterns].T @ sparse.csr_array(border @ design)
        return cross_terms + cross_terms.T + sparse.csr_array(design.T @ dense @ design)

    def _compute_item_moments(self, values: Values, abilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of each item's score at each of `abilities`."""
        curves, log_table = (
            self.model.measurement.virtual_items,
            self.model.measurement.compute_log_table(values, abilities),
        )
        scores = np.arange(curves.score_count)
        probability = np.exp(log_table).reshape(len(scores), len(curves.labels), -1)
        probability *= (scores[:, None] <= curves.max_score)[..., None]
        expected_score, second_moment = np.tensordot([scores, scores**2], probability, 1)
        return expected_score, second_moment - expected_score**2

    def _build_item_design(self, values: Values) -> sparse.csr_array:
        """Return the derivatives of the intercepts in the random effects."""
        item_effects = self.model.measurement.virtual_items.item_effects
        mask, design = item_effects.difficulty_mask, item_effects.designs["intercept"]
        return sparse.diags_array(1 - mask - mask * values["slope"]) @ self._select_random_columns(design)

    @cached_property
    def _information_builder(self) -> InformationBuilder | None:
        if not has_implicit_hessian(self.model):
            return None
        design = self._select_random_columns(
            self.model.measurement.virtual_items.item_effects.designs["intercept"]
        )
        level_count = len(self.order.remainder)
        level_index = (design[:, self.order.remainder] != 0) @ np.arange(1, level_count + 1) - 1
        return InformationBuilder(
            self.model.reduced_data.data.cells, cast(Grid, self.quadrature), level_index, level_count
        )

    @cached_property
    def _mean_design(self) -> sparse.csr_array:
        return self._select_random_columns(self.model.model_data.covariates.designs["mean"])

    @cached_property
    def _clusters(self) -> tuple[np.ndarray, np.ndarray]:
        """A covariate pattern for each distinct row of `_mean_design`, and each pattern's row index."""
        row_hashes = self._mean_design @ np.random.default_rng(0).random(self._mean_design.shape[1])
        return np.unique(row_hashes, return_index=True, return_inverse=True)[1:]

    def _select_random_columns(self, design: sparse.csr_array) -> sparse.csr_array:
        return design[:, self.model.effects.coefficient_count :]
