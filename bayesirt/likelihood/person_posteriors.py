"""Persons' posteriors under one table and one prior, which are summed or sampled without being stored.

Single precision suffices for random draws. The items' factors are added as base-2 logs, which cannot
underflow on a long test.
"""

import math
from functools import reduce
from typing import NamedTuple, Self

import numpy as np

from bayesirt._backend import compile_helper, compile_inline, compile_kernel
from bayesirt._backend.simd import VECTOR_WIDTH, find_tile_maximum, load_tile, store_tile, sum_tile
from bayesirt.likelihood.inversion import (
    BATCH_SIZE,
    Batch,
    accumulate_mass,
    compute_padded_width,
    invert_batch,
)
from bayesirt.likelihood.plan import Plan
from bayesirt.parallel import map_chunks

_TILE_WIDTH, _MAX_CHUNK_SIZE = 24, 8_000
_LOG2_E = 1 / math.log(2)
_MIN_LOG_PROBABILITY, _PADDING_LOG_DENSITY = -700.0, -1e30
# Relative to a posterior's maximum. This lower bound avoids subnormal numbers, which are slow.
_MIN_LOG2_DENSITY = np.float32(-100)
# Adding this rounds to an integer, which is stored in the low bits of the mantissa.
_ROUNDING_CONSTANT = np.float32(1.5 * 2**23)
_EXP2_SERIES = tuple(np.float32(math.log(2) ** k / math.factorial(k)) for k in range(4, -1, -1))


class Segments(NamedTuple):
    """The persons ``start[k]:start[k + 1]`` have negligible mass outside the nodes ``lower[k]:upper[k]``."""

    start: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class PatternLikelihoods(NamedTuple):
    """A plan's `start` and `factors`, with the log of each of its `rows`.

    The rows are padded by at least one node, which has no mass.
    """

    rows: np.ndarray
    start: np.ndarray
    factors: np.ndarray

    @classmethod
    def from_table(cls, plan: Plan, log_table: np.ndarray) -> Self:
        leaf_count, node_count = log_table.shape
        width = max(compute_padded_width(node_count), _TILE_WIDTH)
        rows = np.empty((leaf_count + len(plan.pairs), width), np.float32)
        rows[:leaf_count, :node_count] = np.maximum(log_table, _MIN_LOG_PROBABILITY) * _LOG2_E
        rows[:leaf_count, node_count:] = 0
        _fill_pair_rows(rows, plan.pairs)
        return cls(rows, plan.start, plan.factors)

    def sum_posteriors(
        self, pattern: np.ndarray, log_prior: np.ndarray, weight: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        """Return the weighted sums of the persons' posteriors, as levels of `codes` × nodes."""
        return self._reduce_posteriors(pattern, log_prior, weight, codes, np.empty((0, len(log_prior))))[0]

    def compute_expectations(
        self, pattern: np.ndarray, log_prior: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Return the posterior means of `values`, which are functions × nodes, as functions × persons."""
        return self._reduce_posteriors(pattern, log_prior, np.empty(0), np.empty(0, int), values)[1]

    def compute_quantiles(
        self, pattern: np.ndarray, log_prior: np.ndarray, segments: Segments, probability: np.ndarray
    ) -> np.ndarray:
        """Return each person's posterior quantile at their `probability`, in spacings from the first node."""
        quantiles = probability.astype(float)
        _fill_quantiles(self, *self._create_workspace(log_prior), pattern, segments, quantiles)
        return quantiles

    def _reduce_posteriors(
        self,
        pattern: np.ndarray,
        log_prior: np.ndarray,
        weight: np.ndarray,
        codes: np.ndarray,
        values: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the results of `sum_posteriors` and of `compute_expectations`. Either may be empty."""
        shape = codes.max(initial=-1) + 1, self.rows.shape[1]
        padded = np.zeros((len(values), self.rows.shape[1]), np.float32)
        padded[:, : len(log_prior)] = values

        def reduce_chunk(chunk: slice) -> tuple[np.ndarray, np.ndarray]:
            sums, means = np.zeros(shape), np.empty((len(values), len(pattern[chunk])))
            persons = pattern[chunk], weight[chunk], codes[chunk]
            _fill_reductions(self, *self._create_workspace(log_prior), *persons, padded, sums, means)
            return sums[:, : len(log_prior)], means

        sums, means = zip(*map_chunks(reduce_chunk, len(pattern), _MAX_CHUNK_SIZE), strict=True)
        return reduce(np.add, sums), np.hstack(means)

    def _create_workspace(self, log_prior: np.ndarray) -> tuple[np.ndarray, Batch]:
        width = self.rows.shape[1]
        padded = np.full(width, _PADDING_LOG_DENSITY, np.float32)
        padded[: len(log_prior)] = log_prior * _LOG2_E
        return padded, Batch.from_width(width, np.float32)


@compile_kernel()
def _fill_pair_rows(rows: np.ndarray, pairs: np.ndarray) -> None:
    leaf_count, width = len(rows) - len(pairs), rows.shape[1]
    for k in range(len(pairs)):
        for q in range(0, width, VECTOR_WIDTH):
            left = load_tile(rows, pairs[k, 0] * width + q, VECTOR_WIDTH)
            right = load_tile(rows, pairs[k, 1] * width + q, VECTOR_WIDTH)
            store_tile(rows, (leaf_count + k) * width + q, left + right)


@compile_kernel(error_model="numpy", fastmath={"contract"})
def _fill_reductions(
    likelihoods: PatternLikelihoods,
    log_prior: np.ndarray,
    batch: Batch,
    pattern: np.ndarray,
    weight: np.ndarray,
    codes: np.ndarray,
    values: np.ndarray,
    sums: np.ndarray,
    means: np.ndarray,
) -> None:
    width, mass, cumulative = len(log_prior), batch.mass, batch.cumulative
    for first in range(0, len(pattern), BATCH_SIZE):
        for k in range(
            _evaluate_batch(likelihoods, log_prior, batch, pattern, first, len(pattern), 0, width)
        ):
            if len(sums):
                factor, level = weight[first + k] / cumulative[k, -1], codes[first + k]
                for q in range(width):
                    sums[level, q] += factor * mass[np.uintp(VECTOR_WIDTH + k * width + q)]
            for row in range(len(values)):
                total = load_tile(values, 0, VECTOR_WIDTH) * 0
                for q in range(0, width, VECTOR_WIDTH):
                    tile = load_tile(mass, VECTOR_WIDTH + k * width + q, VECTOR_WIDTH)
                    total += tile * load_tile(values, row * width + q, VECTOR_WIDTH)
                means[row, first + k] = sum_tile(total) / cumulative[k, -1]


@compile_kernel(error_model="numpy")
def _fill_quantiles(
    likelihoods: PatternLikelihoods,
    log_prior: np.ndarray,
    batch: Batch,
    pattern: np.ndarray,
    segments: Segments,
    values: np.ndarray,
) -> None:
    for segment in range(len(segments.lower)):
        tile_count = -((segments.lower[segment] - segments.upper[segment]) // VECTOR_WIDTH)
        width = max(tile_count * VECTOR_WIDTH, _TILE_WIDTH)
        lower, stop = min(segments.lower[segment], len(log_prior) - width), segments.start[segment + 1]
        for first in range(segments.start[segment], stop, BATCH_SIZE):
            count = _evaluate_batch(likelihoods, log_prior, batch, pattern, first, stop, lower, width)
            invert_batch(batch, width, values[first : first + count], lower)


@compile_helper(fastmath={"contract", "nnan"})
def _evaluate_batch(
    likelihoods: PatternLikelihoods,
    log_prior: np.ndarray,
    batch: Batch,
    pattern: np.ndarray,
    first: int,
    stop: int,
    lower: int,
    width: int,
) -> int:
    """Store the unnormalised posteriors of a batch of the persons `first:stop`, and return its size.

    They cover `width` nodes from index `lower`.
    """
    (rows, start, factors), mass, maxima = likelihoods, batch.mass, batch.scratch
    person_count, row_width = min(BATCH_SIZE, stop - first), len(log_prior)
    for k in range(person_count):
        p, maximum = np.uintp(pattern[np.uintp(first + k)]), np.float32(-np.inf)
        for tile_start in range(0, width, _TILE_WIDTH):
            # The last tile may overlap the previous one.
            q = min(tile_start, width - _TILE_WIDTH)
            total = load_tile(log_prior, lower + q, _TILE_WIDTH)
            for j in range(start[p], start[p + np.uintp(1)]):
                total += load_tile(rows, factors[np.uintp(j)] * row_width + lower + q, _TILE_WIDTH)
            store_tile(mass, VECTOR_WIDTH + k * width + q, total)
            maximum = max(maximum, find_tile_maximum(total))
        maxima[k] = maximum
    for q in range(VECTOR_WIDTH, width + 1, VECTOR_WIDTH):
        for k in range(person_count):
            store_tile(mass, k * width + q, load_tile(mass, k * width + q, VECTOR_WIDTH) - maxima[k])
    for index in range(person_count * width):
        mass[np.uintp(VECTOR_WIDTH + index)] = _exp2(mass[np.uintp(VECTOR_WIDTH + index)])
    accumulate_mass(batch, person_count, width)
    return person_count


@compile_inline(fastmath={"contract", "nnan"})
def _exp2(x: np.float32) -> np.float32:
    """Return 2^x for x ≤ 0, with a relative error below 6e-5."""
    x = x if x > _MIN_LOG2_DENSITY else _MIN_LOG2_DENSITY
    rounded = np.float32(x + _ROUNDING_CONSTANT)
    fraction, series = x - (rounded - _ROUNDING_CONSTANT), np.float32(0)
    for coefficient in _EXP2_SERIES:
        series = series * fraction + coefficient
    return np.int32(np.float32(series).view(np.int32) + (rounded.view(np.int32) << 23)).view(np.float32)
