"""The covariance of the complete-data scores under expectation propagation, by its linear response.

A segment's score is projected on polynomials that are orthonormal under its tilted distribution. The sites
transmit only two moments, so only the terms of degrees 1 and 2 covary between a pattern's segments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import sparse, special

from bayesirt.likelihood.block_integral import BlockIntegral
from bayesirt.likelihood.block_plan import LANE_COUNT
from bayesirt.likelihood.expectation_propagation import Posterior
from bayesirt.likelihood.kernel import sum_pairs
from bayesirt.likelihood.plan import Plan
from bayesirt.likelihood.score_covariance import MAX_DEGREE, ScoreExpansion
from bayesirt.parallel import map_parallel, map_parallel_lazily

_CHUNK_ELEMENT_COUNT = 5_000_000
# With a larger share of nonzero entries, a dense matrix product is faster.
_MAX_SPARSE_DENSITY = 0.07
# Keeps a tilted distribution on fewer than three nodes from having a singular covariance.
_MIN_VARIANCE = 1e-6


@dataclass(frozen=True, eq=False)
class SegmentExpansion:
    """The counterpart of `ScoreExpansion` for several abilities."""

    integral: BlockIntegral
    #: The (start, item, score) of every pattern's segment of every block, in that order.
    responses: Sequence[np.ndarray]
    #: The fields of `ScoreExpansion` from `derivatives` to `interpolation`.
    derivatives: tuple[Sequence[np.ndarray], np.ndarray, np.ndarray]
    coordinates: np.ndarray

    def compute_covariance(self) -> np.ndarray:
        plan, size = self.integral.plan, int(self.coordinates.max()) + 1
        degrees, multipliers = range(1, MAX_DEGREE + 1), np.sqrt(plan.weight[plan.slots])

        def sum_chunk(patterns: np.ndarray) -> np.ndarray:
            factor = self._build_rows(degrees, multipliers, size, patterns)
            if factor.nnz < _MAX_SPARSE_DENSITY * factor.shape[0] * size:
                return (factor.T @ factor).toarray()
            dense_factor = factor.toarray()
            return dense_factor.T @ dense_factor

        chunks = self._split_patterns(MAX_DEGREE * size)
        return sum(map_parallel_lazily(sum_chunk, chunks, buffer_size=4), np.zeros((size, size)))

    def build_coefficients(self, degrees: range, multipliers: np.ndarray, size: int) -> sparse.csr_array:
        """Return rows whose outer products sum to the covariance. `degrees` must begin with 1 and 2."""
        build_rows = partial(self._build_rows, degrees, multipliers, size)
        return sparse.vstack(map_parallel(build_rows, self._split_patterns(0)), format="csr")

    @cached_property
    def _posterior(self) -> Posterior:
        return self.integral.compute_posterior()

    @cached_property
    def _rows(self) -> tuple[sparse.csr_array, np.ndarray]:
        """The product of these has the log-likelihood of each segment of the plan."""
        plan = self.integral.plan
        rows = sum_pairs(np.ascontiguousarray(self.integral.log_table), plan.pairs)
        shape = len(plan.start) - 1, len(rows)
        return sparse.csr_array((np.ones(len(plan.factors)), plan.factors, plan.start), shape), rows

    def _split_patterns(self, segment_size: int) -> list[np.ndarray]:
        """`segment_size` is the caller's number of elements for each segment."""
        # The threads would otherwise all compute these cached properties.
        (pattern_count, block_count, _), rows = self._posterior.sites.shape, self._rows[1]
        pattern_size = block_count * (segment_size + 4 * rows.shape[1] + MAX_DEGREE**2 * block_count)
        chunk_count = min(pattern_count * pattern_size // _CHUNK_ELEMENT_COUNT + 1, pattern_count)
        return np.array_split(np.arange(pattern_count), chunk_count)

    def _build_rows(
        self, degrees: range, multipliers: np.ndarray, size: int, patterns: np.ndarray
    ) -> sparse.csr_array:
        log_tilted, standardised, correlation = self._compute_tilted(patterns)
        pattern_count, block_count, node_count = log_tilted.shape
        mixing = np.tile(np.eye(block_count * len(degrees)), (pattern_count, 1, 1))
        coupled = np.flatnonzero(np.arange(mixing.shape[1]) % len(degrees) < 2)
        mixing[:, coupled[:, None], coupled] = _factorise_response(
            np.exp(log_tilted), standardised, correlation
        )
        indices = np.arange(pattern_count + 1)
        mixing_matrix = sparse.bsr_array((mixing, indices[:-1], indices)).tocsr()
        mixing_matrix.eliminate_zeros()

        # A plan without factors has the posteriors of its priors, of which each segment has its own.
        segments = np.arange(pattern_count * block_count, dtype=np.int32)
        source, start = self.integral.plan, np.zeros(len(segments) + 1, np.int64)
        plan = Plan(source.pairs[:0], start, source.factors[:0], segments, np.ones(len(segments)), segments)
        responses = self.responses[0][patterns[0] * block_count :], *self.responses[1:]
        tables = np.zeros((1, node_count)), log_tilted.reshape(-1, node_count)
        expansion = ScoreExpansion(plan, responses, tables, *self.derivatives, self.coordinates)
        segment_multipliers = multipliers[patterns].repeat(block_count)
        return mixing_matrix @ expansion.build_coefficients(degrees, segment_multipliers, size)

    def _compute_tilted(self, patterns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the log tilted distributions, the standardised nodes, and the blocks' correlations."""
        plan, prior, nodes = self.integral.plan, self.integral.prior, self.integral.nodes
        (z, covariance, sites), slots = (x[patterns] for x in self._posterior), plan.slots[patterns]
        loadings = prior.sd[plan.covariate[slots], None] * prior.weights
        mean = prior.mean[plan.covariate[slots]] @ prior.weights.T + np.matvec(loadings, z)
        covariance = loadings @ covariance @ loadings.mT
        sd = np.sqrt(np.maximum(np.linalg.diagonal(covariance), 1e-30))[..., None]
        standardised = (nodes - mean[..., None]) / sd

        (batch, lane), block_count = np.divmod(slots[:, None], LANE_COUNT), len(prior.weights)
        segments = (batch * block_count + np.arange(block_count)) * LANE_COUNT + lane
        log_tilted = (self._rows[0][segments.ravel()] @ self._rows[1]).reshape(standardised.shape)
        log_tilted += nodes * (sites[..., :1] * nodes / 2 - sites[..., 1:2]) - standardised**2 / 2
        return special.log_softmax(log_tilted, axis=2), standardised, covariance / sd / sd.mT


def _factorise_response(tilted: np.ndarray, standardised: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """Return R, such that RᵀR is the covariance of the polynomials of degrees 1 and 2, by (block, degree).

    In the Hermite polynomials, its inverse is that under the normal posterior, plus for each block the
    difference between the inverses under the tilted distribution and under the normal one.
    """
    weighted = tilted * standardised * standardised
    skewness, kurtosis = np.vecdot(weighted, standardised), np.vecdot(weighted * standardised, standardised)
    # The Cholesky factor of the Hermite polynomials' covariance under the tilted distributions.
    lower, diagonal = skewness / 2**0.5, np.sqrt(np.maximum((kurtosis - 1 - skewness**2) / 2, _MIN_VARIANCE))
    cholesky_factor, inverse = (
        _build_triangular(lower, diagonal),
        _build_triangular(-lower / diagonal, 1 / diagonal),
    )
    normal, identity = np.zeros_like(inverse), np.eye(inverse.shape[1])
    normal[:, ::2, ::2], normal[:, 1::2, 1::2] = correlation, correlation**2
    normal = inverse @ normal @ inverse.mT
    covariance = np.linalg.solve(
        identity + normal @ (identity - cholesky_factor.mT @ cholesky_factor), normal
    )
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return np.sqrt(eigenvalues.clip(0))[..., None] * eigenvectors.mT


def _build_triangular(lower: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """Return by pattern the block diagonal matrix with the blocks [[1, 0], [lower, diagonal]]."""
    identity = np.eye(lower.shape[1])
    matrices = np.tile(np.eye(2 * len(identity)), (len(lower), 1, 1))
    matrices[:, 1::2, ::2], matrices[:, 1::2, 1::2] = identity * lower[:, None], identity * diagonal[:, None]
    return matrices
