"""The persons' scores, and the posterior covariance of their complete-data scores (Louis, 1982).

A complete-data score is a smooth function of ability, and is projected on a few polynomials that are
orthonormal under the person's posterior. The coefficient of degree 0 is the score of the marginal likelihood.
The outer products of the others sum to nearly the covariance, so each person adds a term of low rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from bayesirt._backend import compile_helper, compile_inline, compile_kernel
from bayesirt._backend.simd import VECTOR_WIDTH, load_tile, store_tile
from bayesirt.labels import find_first_rows
from bayesirt.likelihood.plan import Plan
from bayesirt.parallel import map_chunks

#: The coefficients of all degrees fill one vector register, so this is below `VECTOR_WIDTH`.
MAX_DEGREE = 4
# The second applies to long tests, whose information on the scale is a small difference of large terms.
_MIN_PROBABILITY, _MIN_INTERPOLATED_PROBABILITY = 1e-7, 1e-13
# Patterns share a matrix product while their items together exceed the first's by at most this factor.
_MAX_BATCH_SIZE, _MAX_UNION_RATIO = 60, 1.3
_PANEL_ROW_COUNT = 192
_CHUNK_PATTERN_COUNT, _CHUNK_ENTRY_COUNT = 7000, 2_000_000


@dataclass(frozen=True, eq=False)
class ScoreExpansion:
    """The complete-data scores of the response patterns of `plan`."""

    plan: Plan
    #: The persons' (start, item, score).
    responses: Sequence[np.ndarray]
    #: The log table and the log prior from which `plan` computes the posteriors.
    tables: Sequence[np.ndarray]
    #: The derivatives of the log-probabilities, as (score, item) × slots × abilities. A second array may have
    #: those of `steep_items` at further abilities, which replace theirs in the first.
    derivatives: Sequence[np.ndarray]
    steep_items: np.ndarray
    #: The weights of all those abilities, as nodes × abilities. It is empty if they are the nodes.
    interpolation: np.ndarray
    #: The coordinate of each item and slot, or -1.
    coordinates: np.ndarray

    def compute_covariance(self) -> np.ndarray:
        """Return the weighted sum over patterns, as a dense matrix up to the last of `coordinates`."""
        (begin, end), item, size = self._spans, self.responses[1], int(self.coordinates.max()) + 1

        def sum_chunk(chunk: slice) -> np.ndarray:
            indices = np.flatnonzero(end[chunk] > begin[chunk])
            first, last = begin[chunk][indices], end[chunk][indices] - 1
            # This makes the patterns of one booklet adjacent.
            order = indices[np.lexsort((item[last], item[first]))]
            # Index -1 addresses a last row and column, which are discarded.
            total = np.zeros((size + 1, size + 1))
            _add_covariances(order, *self._get_arguments(chunk, np.sqrt(self.plan.weight)), total)
            return total[:-1, :-1]

        chunk_size = max(_CHUNK_PATTERN_COUNT, len(begin) * size**2 // 50_000_000)
        total = sum(map_chunks(sum_chunk, len(begin), chunk_size), np.zeros((size, size)))
        return (total + total.T) / 2

    def build_coefficients(self, degrees: range, multipliers: np.ndarray, size: int) -> sparse.csr_array:
        """Return a row of `size` for each pattern and each of `degrees`, times the pattern's multiplier."""
        (begin, end), slot_counts = self._spans, np.count_nonzero(self.coordinates >= 0, axis=1)
        cumulative = np.cumulative_sum(slot_counts[self.responses[1]], include_initial=True)
        row_start = np.cumulative_sum(
            (cumulative[end] - cumulative[begin]).repeat(len(degrees)), include_initial=True
        ).astype(np.int32)
        entries, column = np.empty(row_start[-1]), np.empty(row_start[-1], np.int32)

        def fill_chunk(chunk: slice) -> None:
            matrix = row_start[chunk.start * len(degrees) :], column, entries
            _fill_rows(degrees.start, len(degrees), *self._get_arguments(chunk, multipliers), matrix)

        chunk_size = max(len(begin) * _CHUNK_ENTRY_COUNT // max(len(entries), 1), 1)
        map_chunks(fill_chunk, len(begin), min(chunk_size, 10 * _CHUNK_PATTERN_COUNT))
        return sparse.csr_array((entries, column, row_start), (len(row_start) - 1, size))

    @cached_property
    def _spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The range of each pattern's responses."""
        start, persons = self.responses[0], find_first_rows(self.plan.pattern)
        return start[persons], start[persons + 1]

    def _get_arguments(self, chunk: slice, multipliers: np.ndarray) -> tuple:
        posterior = self.plan.compute_posteriors(self.tables[0], self.tables[1], chunk)
        responses = self._spans[0][chunk], self._spans[1][chunk], *self.responses[1:]
        arrays = posterior, multipliers[chunk], self.interpolation
        steep_index = np.full(len(self.coordinates), -1)
        steep_index[self.steep_items] = np.arange(len(self.steep_items))
        derivatives = self.derivatives[0], self.derivatives[-1], steep_index, len(self.steep_items)
        return responses, arrays, derivatives, self.coordinates


@compile_kernel(error_model="numpy")
def _fill_rows(
    first_degree: int,
    degree_count: int,
    responses: tuple,
    posteriors: tuple,
    derivatives: tuple,
    coordinates: np.ndarray,
    matrix: tuple,
) -> None:
    (begin, end, item, score), (row_start, column, entries) = responses, matrix
    work, coefficients = _allocate_work(posteriors), np.zeros(VECTOR_WIDTH)
    for p in range(len(begin)):
        window, first = _compute_basis(posteriors, p, work), row_start[p * degree_count]
        row_length, entry_count = row_start[p * degree_count + 1] - first, 0
        for j in range(begin[p], end[p]):
            for slot in range(coordinates.shape[1]):
                coordinate = coordinates[item[j], slot]
                if coordinate >= 0:
                    _project_score(derivatives, (score[j], item[j], slot), work, window, coefficients)
                    for k in range(degree_count):
                        target = np.uintp(first + k * row_length + entry_count)
                        column[target], entries[target] = coordinate, coefficients[first_degree + k]
                    entry_count += 1


@compile_kernel(error_model="numpy")
def _add_covariances(
    order: np.ndarray,
    responses: tuple,
    posteriors: tuple,
    derivatives: tuple,
    coordinates: np.ndarray,
    total: np.ndarray,
) -> None:
    """Add a matrix whose symmetric part is the covariance to `total`."""
    (begin, end, item, score), (item_count, slot_count) = responses, coordinates.shape
    # `union` lists the items of a batch, and `position` is its inverse.
    position, union = np.full(item_count, -1), np.full(item_count, -1)
    work, coefficients = _allocate_work(posteriors), np.zeros(VECTOR_WIDTH)
    columns, stop = np.full(coordinates.size, -1), 0
    while stop < len(order):
        first, union_size = stop, 0
        max_union_size = _MAX_UNION_RATIO * (end[order[first]] - begin[order[first]])
        while stop < min(len(order), first + _MAX_BATCH_SIZE):
            p, new_count = order[stop], 0
            for j in range(begin[p], end[p]):
                new_count += position[item[j]] < 0
            if union_size + new_count > max_union_size:
                break
            for j in range(begin[p], end[p] if new_count else 0):
                if position[item[j]] < 0:
                    position[item[j]], union[union_size], union_size = union_size, item[j], union_size + 1
            stop += 1
        factors = np.zeros((union_size * slot_count, (stop - first) * MAX_DEGREE), np.float32)
        for k in range(stop - first):
            p = order[first + k]
            window = _compute_basis(posteriors, p, work)
            for j in range(begin[p], end[p]):
                offset = position[item[j]] * slot_count
                for slot in range(slot_count):
                    _project_score(derivatives, (score[j], item[j], slot), work, window, coefficients)
                    for degree in range(MAX_DEGREE):
                        index = np.uintp(offset + slot), np.uintp(k * MAX_DEGREE + degree)
                        factors[index] = coefficients[degree + 1]
        for k in range(union_size):
            position[union[k]] = -1
            for slot in range(slot_count):
                columns[k * slot_count + slot] = coordinates[union[k], slot] % len(total)
        # The entries left of a panel's diagonal block also count for their transposes, which are omitted.
        for top in range(0, len(factors), _PANEL_ROW_COUNT):
            product = np.dot(factors[top : top + _PANEL_ROW_COUNT], factors[: top + _PANEL_ROW_COUNT].T)
            for a in range(len(product)):
                target, source = total[columns[top + a]], product[a]
                for b in range(len(source)):
                    target[np.uintp(columns[b])] += source[b] * (2 if b < top else 1)


@compile_kernel()
def _allocate_work(posteriors: tuple) -> np.ndarray:
    return np.zeros((4, max(posteriors[0].shape[1], posteriors[2].shape[1]) * VECTOR_WIDTH))


@compile_helper(fastmath=True)
def _compute_basis(posteriors: tuple, p: int, work: np.ndarray) -> tuple[int, int]:
    """Store multiplier × posterior × each orthonormal polynomial in the node index (Stieltjes's recurrence).

    The first row of `work` gets them, as abilities × `VECTOR_WIDTH`. Return the range that matters.
    """
    posterior, multiplier, interpolation = posteriors[0][p], posteriors[1][p], posteriors[2]
    min_probability = _MIN_INTERPOLATED_PROBABILITY if len(interpolation) else _MIN_PROBABILITY
    lower, upper = 0, len(posterior)
    while lower < upper and posterior[lower] < min_probability:
        lower += 1
    while lower < upper and posterior[upper - 1] < min_probability:
        upper -= 1
    mass, basis, previous, current = posterior[lower:upper], work[0], work[1], work[2]
    at_nodes = (work[3] if len(interpolation) else basis)[lower * VECTOR_WIDTH :]
    total = moment = 0.0
    for q in range(len(mass)):
        total, moment = total + mass[q], moment + mass[q] * q
        previous[q], current[q] = 0.0, 1.0
    # `current` is the polynomial before its normalisation, so that each degree needs one pass.
    variance, multiplier = 1.0, multiplier / total
    for degree in range(MAX_DEGREE + 1):
        # With fewer nodes than polynomials, the norm is a rounding error.
        norm = np.sqrt(variance)
        scale = 1 / norm if norm > 1e-6 else 0.0
        centre, variance, moment = moment / total * scale**2, 0.0, 0.0
        for q in range(len(mass)):
            value = current[q] * scale
            at_nodes[q * VECTOR_WIDTH + degree] = multiplier * mass[q] * value
            following = (q - centre) * value - norm * previous[q]
            previous[q], current[q], term = value, following, mass[q] * following**2
            variance, moment = variance + term, moment + term * q
        variance /= total
    if not len(interpolation):
        return lower, upper
    for knot in range(interpolation.shape[1]):
        tile = load_tile(at_nodes, 0, VECTOR_WIDTH) * 0.0
        for q in range(len(mass)):
            tile += load_tile(at_nodes, q * VECTOR_WIDTH, VECTOR_WIDTH) * interpolation[lower + q, knot]
        store_tile(basis, knot * VECTOR_WIDTH, tile)
    return 0, interpolation.shape[1]


@compile_inline(fastmath={"contract"})
def _project_score(
    derivatives: tuple, indices: tuple, work: np.ndarray, window: tuple[int, int], coefficients: np.ndarray
) -> None:
    """Store the products of one response's derivative in one slot with each column of the basis in `work`."""
    (smooth, steep, steep_index, steep_count), (score, item, slot) = derivatives, indices
    tile, index = load_tile(work, 0, VECTOR_WIDTH) * 0.0, steep_index[np.uintp(item)]
    if index < 0:
        row = np.uintp(score * len(steep_index) + item)
        for q in range(window[0], min(window[1], smooth.shape[2])):
            tile += load_tile(work, q * VECTOR_WIDTH, VECTOR_WIDTH) * smooth[row, np.uintp(slot), np.uintp(q)]
    else:
        for q in range(steep.shape[2]):
            value = steep[score * steep_count + index, slot, q]
            tile += load_tile(work, (smooth.shape[2] + q) * VECTOR_WIDTH, VECTOR_WIDTH) * value
    store_tile(coefficients, 0, tile)
