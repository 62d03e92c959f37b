"""Scores of a sample of persons, and the statistics that the input validation computes from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesirt.data.cells import Cells

# Larger data are checked on a fixed random sample of persons, with about this many cells.
SAMPLE_CELL_COUNT, SAMPLE_CELLS_PER_ITEM = 60_000, 1_000
Z_THRESHOLD = 4
POWER_ITERATION_COUNT = 12


class RestScores(NamedTuple):
    """`counts`, `sums` and `squares` (items × scores) of the rest scores: the means over the other items.

    `correlation` has the item-rest correlations, and `loading_signs` the items' signs on the first principal
    component.
    """

    counts: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    correlation: np.ndarray
    loading_signs: np.ndarray


@dataclass(frozen=True)
class ScoreSample:
    """A sample of the scores before any reflection. Only items with `is_range_inferred` are validated."""

    all_cells: Cells
    max_score: np.ndarray
    is_range_inferred: np.ndarray

    @cached_property
    def table(self) -> sparse.csr_array:
        """The sampled persons × items, in their original order."""
        start, item, score = self.all_cells
        sampling_fraction = max(SAMPLE_CELL_COUNT, SAMPLE_CELLS_PER_ITEM * len(self.max_score)) / max(
            len(score), 1
        )
        # With indices of one dtype, SciPy does not copy the cells.
        start = start.astype(sparse.get_index_dtype(maxval=len(score)))
        table = sparse.csr_array((score, item, start), shape=(len(start) - 1, len(self.max_score)))
        return (
            table
            if sampling_fraction >= 1
            else table[np.random.default_rng(0).random(table.shape[0]) < sampling_fraction]
        )

    @cached_property
    def indicators(self) -> sparse.csr_array:
        """The sampled persons × (item, score) pairs, with 1 for each response."""
        table, width = self.table, int(self.max_score.max()) + 1
        entries = np.ones(table.nnz), table.indices * width + table.data, table.indptr
        return sparse.csr_array(entries, shape=(table.shape[0], table.shape[1] * width))

    @cached_property
    def transposed_indicators(self) -> sparse.csc_array:
        return self.indicators.T

    @cached_property
    def category_counts(self) -> np.ndarray:
        """The number of sampled persons with each score: items × scores."""
        return self.sum_by_category(np.ones(self.table.shape[0]))

    @cached_property
    def rest_scores(self) -> RestScores:
        """The result of `compute_rest_scores` with its default arguments."""
        return self.compute_rest_scores()

    def sum_by_category(self, weights: np.ndarray) -> np.ndarray:
        """Return the persons' `weights`, summed by item and score."""
        return (self.transposed_indicators @ weights).reshape(len(self.max_score), -1)

    def sum_by_person(self, values: np.ndarray) -> np.ndarray:
        """Return the `values` (items × scores) of each person's responses, summed."""
        return self.indicators @ values.ravel()

    def compute_rest_scores(
        self,
        values: np.ndarray | None = None,
        is_included: np.ndarray | None = None,
        signs: np.ndarray | None = None,
    ) -> RestScores:
        """Return rest scores from the standardised `values` (by default, the scores) times `signs`.

        `values` and `is_included` are items × scores. If `signs` is None, reverse-keyed items are detected
        and negated.
        """
        has_exclusions = is_included is not None
        included = np.ones(self.category_counts.shape) if is_included is None else is_included * 1.0
        weights = self.category_counts * included
        count = np.maximum(weights.sum(axis=1), 1)
        values = np.arange(weights.shape[1]) if values is None else values
        centred = (values - ((weights * values).sum(axis=1) / count)[:, None]) * included
        scores = centred / np.sqrt((weights * centred**2).sum(axis=1) / count + 1e-12)[:, None]
        included_count = self.sum_by_person(included) if has_exclusions else np.diff(self.table.indptr)

        def compute_weighted_sums(weights: np.ndarray) -> np.ndarray:
            if weights.size and weights.min() == weights.max():  # Complete data need no matrix product.
                return weights[0] * self.category_counts
            return self.sum_by_category(weights)

        def compute_moments(total: np.ndarray, term: np.ndarray | None) -> np.ndarray:
            """Return counts, sums and squares by category of the mean of `total`, excluding `term`."""
            term_count = included_count - (term is not None)
            factor = (term_count > 0) / np.maximum(term_count, 1)
            mean = total * factor
            counts, sums, squares = map(compute_weighted_sums, ((term_count > 0) * 1.0, mean, mean**2))
            if term is not None:
                sums = sums - term * compute_weighted_sums(factor)
                squares = squares + term * (
                    term * compute_weighted_sums(factor**2) - 2 * compute_weighted_sums(mean * factor)
                )
            return np.array([counts, sums, squares])

        def compute_signed_scores(signs: np.ndarray) -> RestScores:
            signed = scores * signs[:, None]
            total = self.sum_by_person(signed)
            moments = compute_moments(total, signed)
            paired_count, rest_sum, rest_squares = (moments * included).sum(axis=2)
            variation = np.maximum(rest_squares - rest_sum**2 / np.maximum(paired_count, 1), 1e-12)
            correlation = (scores * moments[1]).sum(axis=1) / np.sqrt(variation * count)
            if has_exclusions:
                moments = np.where(included, moments, compute_moments(total, None))
            return RestScores(moments[0], moments[1], moments[2], correlation, signs)

        rest = compute_signed_scores(np.ones(len(count)) if signs is None else signs)
        if signs is not None or (rest.correlation >= 0).all():
            return rest
        loadings = np.ones(len(count))
        for _ in range(POWER_ITERATION_COUNT):
            component = self.sum_by_person(scores * loadings[:, None])
            loadings = (scores * self.sum_by_category(component)).sum(axis=1) / count
            loadings /= abs(loadings).max() or 1
        if (loadings >= 0).all():
            return rest
        # Negating items on weaker evidence would create correlations from noise.
        is_reversed = compute_signed_scores(np.sign(loadings)).correlation * np.sqrt(count) < -Z_THRESHOLD
        rest = compute_signed_scores(np.where(is_reversed, -1, 1)) if is_reversed.any() else rest
        return rest._replace(loading_signs=np.sign(loadings))


def create_hash_weights(count: int) -> np.ndarray:
    """Return `count` random weights. Their dot product with a score vector is a linear hash modulo 2**64."""
    return np.random.default_rng(0).integers(2**63, size=count, dtype=np.uint64)
