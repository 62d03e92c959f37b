"""The Hessian of a model with many item parameters, from a few gradients and Louis's identity.

Between two items the precision is minus the posterior covariance of their scores. Once that is known, one
finite difference gives the remaining entries of the same parameter, or slot, of every item.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
from scipy import sparse

from bayesirt.core import LatentVariableModel
from bayesirt.estimation.item_scores import ItemScores, supports_item_scores
from bayesirt.estimation.segment_scores import SegmentScores, count_blocks, supports_segment_scores
from bayesirt.inference import BaseNormal, Density, Mode, ModelGraph, find_low_rank_mode, find_mode
from bayesirt.inference.block_low_rank import estimate_block_low_rank
from bayesirt.inference.blocks import (
    BlockStructure,
    PrecisionOperator,
    draw_probe_signs,
    multiply_sparse_product,
)
from bayesirt.inference.normal import BlockLowRankNormal
from bayesirt.inference.steps import (
    Bounds,
    compute_hessian_products,
    get_feasible_directions,
    make_infinite_bounds,
)
from bayesirt.likelihood.score_covariance import MAX_DEGREE, ScoreExpansion
from bayesirt.parameters.hyperpriors import SCALED_COUNT
from bayesirt.quadrature import Grid, Quadrature
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid

# The limit is on the precision in any direction, so no standard error is wrong by more than half of it.
_MAX_RELATIVE_ERROR, _POWER_ITERATION_COUNT = 0.04, 3
# Within the narrow posterior of a long test, a score is nearly quadratic.
_LONG_TEST_DEGREE = 2
# Beyond these, finite differences give a block low-rank Hessian with fewer gradients or less memory.
_MAX_GRADIENT_COUNT, _MAX_ENTRY_COUNT = 200, 60_000_000


@dataclass(frozen=True, eq=False)
class ItemHessian:
    """The precision is a term between items, plus a sparse one within items and in the other coordinates."""

    scores: ItemScores
    density: Density
    bounds: Bounds

    @classmethod
    def create_if_faster(
        cls,
        model: LatentVariableModel,
        rule: Quadrature,
        graph: ModelGraph,
        density: Density,
        bounds: Bounds | None,
    ) -> Self | None:
        if isinstance(rule, Grid) and supports_item_scores(model, rule):
            scores = ItemScores.from_model(model, rule, graph)
        elif isinstance(rule, ExpectationPropagation) and supports_segment_scores(model, rule):
            scores = SegmentScores.from_model(model, rule.grid, graph)
        else:
            return None
        return cls(scores, density, bounds or make_infinite_bounds(density.start))

    def find_mode(self, point: np.ndarray) -> Mode:
        """As `inference.find_mode`, which is used instead if this Hessian fails a check at the mode."""
        mode = find_mode(self.density, point, self.bounds, self.compute_precision)
        normal = mode.normal
        if mode.converged and normal.size and not (normal.is_fixed & ~mode.on_bound).any():
            gradient, start = self.density(mode.point)[1], draw_probe_signs(np.zeros(normal.size), seed=1)
            if self._is_accurate(normal, gradient, lambda vectors: vectors @ mode.precision, start):
                return mode
        return find_mode(self.density, mode.point, self.bounds)

    def find_low_rank_mode(self, point: np.ndarray, blocks: BlockStructure) -> Mode:
        approximate_precision = partial(self.approximate_precision, blocks)
        return find_low_rank_mode(self.density, point, blocks, self.bounds, approximate_precision)

    def compute_precision(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        covariance = self._expand_scores(point).compute_covariance()
        norm_factor = self._compute_norm_factor(point, gradient)
        precision = norm_factor.T @ norm_factor
        precision[: len(covariance), : len(covariance)] -= covariance
        return precision + self._compute_sparse_term(point, gradient, lambda vectors: vectors @ precision)

    def approximate_precision(
        self, blocks: BlockStructure, point: np.ndarray, gradient: np.ndarray
    ) -> BlockLowRankNormal | None:
        """Return None if finite differences would be cheaper, or if they contradict this Hessian."""
        scores, slot_count = self.scores, self.scores.coordinates.shape[1]
        model_data = scores.model.reduced_data
        degree = _LONG_TEST_DEGREE if isinstance(scores.grid, InterpolatedGrid) else MAX_DEGREE
        # With several abilities, the terms of degrees 1 and 2 are in the rows of every block.
        row_count = degree + (2 * count_blocks(scores.model) - 2 if isinstance(scores, SegmentScores) else 0)
        entry_count = model_data.data.n_responses * slot_count * row_count + 2 * len(scores.others) * len(
            point
        )
        if slot_count + len(scores.others) > _MAX_GRADIENT_COUNT or entry_count > _MAX_ENTRY_COUNT:
            return None
        factor = self._expand_scores(point).build_coefficients(
            range(1, degree + 1), np.sqrt(model_data.plan.weight), len(point)
        )
        norm_factor = self._compute_norm_factor(point, gradient)

        def multiply_between_items(vectors: np.ndarray) -> np.ndarray:
            return vectors @ norm_factor.T @ norm_factor - multiply_sparse_product(vectors, factor, factor)

        def multiply_precision(vectors: np.ndarray) -> np.ndarray:
            return multiply_between_items(vectors) + vectors @ sparse_term

        sparse_term = self._compute_sparse_term(point, gradient, multiply_between_items)
        entries = sparse_term[blocks.entry_indices] - blocks.compute_product_entries(factor, factor)
        stacks = blocks.split_stacks(entries + blocks.compute_product_entries(norm_factor, norm_factor))
        directions = get_feasible_directions(point, self.bounds)
        normal = estimate_block_low_rank(point, multiply_precision, blocks, directions, stacks)
        start = draw_probe_signs(0 * point, seed=1) / np.sqrt(len(point)) + normal.right.sum(axis=0)
        return normal if self._is_accurate(normal, gradient, multiply_precision, start) else None

    def _expand_scores(self, point: np.ndarray) -> ScoreExpansion:
        return self.scores.expand_scores(point, self._draw_signs(point), self.scores.model.reduced_data)

    def _draw_signs(self, point: np.ndarray) -> np.ndarray:
        return draw_probe_signs(get_feasible_directions(point, self.bounds))

    def _compute_sparse_term(
        self, point: np.ndarray, gradient: np.ndarray, multiply_between_items: PrecisionOperator
    ) -> sparse.csr_array:
        """Return the precision minus the term between items, which is zero in the other coordinates."""
        signs, others, size = self._draw_signs(point), self.scores.others, len(point)
        probes = self.scores.build_probes(signs)
        vectors = np.vstack([probes, others[:, None] == np.arange(size)])
        products, other_rows = np.split(
            compute_hessian_products(self.density, point, gradient, self.bounds[1], vectors), [len(probes)]
        )
        distinct = self.scores.distinct_coordinates
        item, first, second = np.nonzero((distinct >= 0)[:, :, None] & (distinct >= 0)[:, None])
        row, column = distinct[item, first], distinct[item, second]
        within_item = (products - multiply_between_items(probes))[first, column] * signs[row]
        # The transpose is added below, which doubles the entries that have both their row and their column.
        other_rows[:, others] /= 2
        half = sparse.coo_array(
            (
                np.append(within_item / 2, other_rows),
                (
                    np.append(row, others.repeat(size)),
                    np.append(column, np.tile(np.arange(size), len(others))),
                ),
            ),
            (size, size),
        ).tocsr()
        return half + half.T

    def _compute_norm_factor(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return a row for each scale. Their outer products are the mode potential's precision between items.

        A scale's potential is n/2·log Σ slope², so its term is 2/n times the outer product of its gradient.
        """
        factor = np.zeros((len(self._densities_without_scale), len(point)))
        for row, (count, density) in zip(factor, self._densities_without_scale, strict=True):
            row[:] = (gradient - density(point)[1]) * np.sqrt(2 / count)
        factor[:, self.scores.others] = 0
        return factor

    @cached_property
    def _densities_without_scale(self) -> list[tuple[float, Density]]:
        """By learned scale, its number of slopes and the density without its potential."""
        counts = np.asarray(self.scores.graph.data.get(SCALED_COUNT, 0))
        indices = np.arange(counts.size).reshape(counts.shape)
        return [
            (
                counts.flat[index],
                self.density.with_data({SCALED_COUNT: np.where(indices == index, 0, counts)}),
            )
            for index in np.flatnonzero(counts)
        ]

    def _is_accurate(
        self,
        normal: BaseNormal,
        gradient: np.ndarray,
        multiply_precision: PrecisionOperator,
        start: np.ndarray,
    ) -> bool:
        """Compare with finite differences, along the worst direction that power iteration finds."""
        error, centre = start, normal.centre
        for _ in range(_POWER_ITERATION_COUNT):
            vectors = normal.transform_standard_normal(error[None] / np.linalg.norm(error)) - centre
            expected = compute_hessian_products(self.density, centre, gradient, self.bounds[1], vectors)
            error = normal.whiten_gradient(expected - multiply_precision(vectors))[0]
            # An error of `_MAX_RELATIVE_ERROR` in any direction would almost always exceed this.
            if np.linalg.norm(error) < _MAX_RELATIVE_ERROR / 10 / np.sqrt(normal.size):
                break
        return bool(np.linalg.norm(error) < _MAX_RELATIVE_ERROR)
