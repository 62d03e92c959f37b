"""Quantiles of densities that are known at equally spaced nodes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from bayesirt._backend import compile_helper, compile_inline, compile_kernel
from bayesirt._backend.simd import VECTOR_WIDTH, load_tile, store_tile, sum_tile
from bayesirt.likelihood.plan import Plan
from bayesirt.parallel import map_chunks

#: Maps a slice of patterns to their posteriors, as patterns × nodes.
type Rows = Callable[[slice], np.ndarray]

# Spreading each node over its cell adds spacing²/12 to the variance. Transferring this share of the
# difference between adjacent nodes to the larger one cancels that.
_DEBLUR_FACTOR = 1 / 24
_MAX_CHUNK_SIZE = 20_000
# The priors are interpolated between this many means for each node, and between equally spaced log SDs.
_PHASE_COUNT, _LOG_SD_STEP_BOUNDS, _PERSONS_PER_SD = 4, (0.01, 0.04), 100
#: Each stage of an inversion processes this many densities, so that the CPU can pipeline their instructions.
BATCH_SIZE = 16


class DensityTable(NamedTuple):
    """An unnormalised density at `origin`, `origin + step`, ..."""

    density: np.ndarray
    origin: float
    step: float


class Batch(NamedTuple):
    """The buffers for `BATCH_SIZE` densities of `width` nodes, which is a multiple of `VECTOR_WIDTH`.

    Density k starts at ``VECTOR_WIDTH + k * width`` in `mass`. Its last node has negligible mass. Row k of
    `cumulative` has the mass below each of its tiles, and then the total. The other fields are scratch space.
    """

    mass: np.ndarray
    cumulative: np.ndarray
    indices: np.ndarray
    scratch: np.ndarray

    @classmethod
    def from_width(cls, max_width: int, dtype: type = np.float64) -> Self:
        return cls(
            np.zeros(BATCH_SIZE * max_width + 2 * VECTOR_WIDTH, dtype),
            np.zeros((BATCH_SIZE, max_width // VECTOR_WIDTH + 1), dtype),
            np.empty(BATCH_SIZE, np.int64),
            np.empty(BATCH_SIZE * VECTOR_WIDTH, dtype),
        )


def compute_padded_width(node_count: int) -> int:
    return (node_count // VECTOR_WIDTH + 1) * VECTOR_WIDTH


def compute_quantiles(posterior: np.ndarray, nodes: np.ndarray, probabilities: Sequence[float]) -> np.ndarray:
    """Probabilities × rows of the posterior."""
    probability = np.broadcast_to(np.reshape(probabilities, (-1, 1)), (len(probabilities), len(posterior)))
    return _invert_plain_rows(posterior, np.arange(len(posterior)), nodes, probability)


def invert_patterns(plan: Plan, rows: Rows, nodes: np.ndarray, probability: np.ndarray) -> np.ndarray:
    """For each person, a quantile of the unnormalised density that is their pattern's row.

    A row without mass gives the ability nearest to 0.
    """
    (persons, first), result = plan.persons_by_pattern, np.empty(len(probability))

    def invert_chunk(chunk: slice) -> None:
        members = persons[first[chunk.start] : first[min(chunk.stop, len(first) - 1)]]
        row_index = plan.pattern[members] - chunk.start
        result[members] = _invert_plain_rows(rows(chunk), row_index, nodes, probability[None, members])[0]

    plan.map_chunks(invert_chunk, len(nodes))
    return np.nan_to_num(result, copy=False, nan=np.clip(0, nodes[0], nodes[-1]))


def invert_rows(
    rows: np.ndarray,
    row_index: np.ndarray,
    nodes: np.ndarray,
    mean: np.ndarray,
    sd: np.ndarray,
    probability: np.ndarray,
    shape: DensityTable,
) -> np.ndarray:
    """As `invert_patterns`, for the rows at `row_index` times a prior of any standardised `shape`.

    A `mean` beyond the nodes counts as the nearest node. It is the result if the product has no mass.
    """
    spacing, width = nodes[1] - nodes[0], compute_padded_width(len(nodes))
    mean = mean.clip(nodes[0], nodes[-1])
    position, log_sd = probability.astype(float), np.log(sd)
    if not len(position):
        return position
    # By SD, phase and distance from the mean. A person's prior is a blend of four shifted rows.
    min_log_sd, log_sd_range = log_sd.min(), np.ptp(log_sd)
    step = np.clip(log_sd_range * _PERSONS_PER_SD / len(sd), *_LOG_SD_STEP_BOUNDS)
    priors = np.empty((int(log_sd_range / step) + 2, _PHASE_COUNT + 1, len(nodes) + width))
    level_sd = np.exp(min_log_sd + step * np.arange(len(priors))) / spacing
    _fill_priors(shape, level_sd, len(nodes) - 1, priors)

    def invert_chunk(chunk: slice) -> None:
        offset, level = (nodes[-1] - mean[chunk]) / spacing, (log_sd[chunk] - min_log_sd) / step
        _invert_products(
            rows, row_index[chunk], priors, offset, level, Batch.from_width(width), position[chunk]
        )

    map_chunks(invert_chunk, len(mean), _MAX_CHUNK_SIZE)
    return np.where(np.isnan(position), mean, nodes[0] + spacing * position)


def invert_discrete_cdf(mass: np.ndarray, probability: np.ndarray | float) -> np.ndarray:
    """By row, the column at which the cumulative sum passes `probability` of the total."""
    cumulative = mass.cumsum(axis=1)
    return np.sum(cumulative[:, :-1] < (probability * cumulative[:, -1])[:, None], axis=1)


def _invert_plain_rows(
    rows: np.ndarray, row_index: np.ndarray, nodes: np.ndarray, probability: np.ndarray
) -> np.ndarray:
    position = probability.astype(float, "C")
    _invert_densities(rows, row_index, Batch.from_width(compute_padded_width(len(nodes))), position)
    return nodes[0] + (nodes[1] - nodes[0]) * position


@compile_kernel(error_model="numpy")
def _invert_densities(rows: np.ndarray, row_index: np.ndarray, batch: Batch, probability: np.ndarray) -> None:
    prior, width = np.ones(rows.shape[1]), (batch.cumulative.shape[1] - 1) * VECTOR_WIDTH
    for first in range(0, len(row_index), BATCH_SIZE):
        stop = min(first + BATCH_SIZE, len(row_index))
        for k in range(first, stop):
            _store_product(rows, row_index[k], prior, batch.mass, (k - first) * width)
        accumulate_mass(batch, stop - first, width)
        for level in range(len(probability)):
            invert_batch(batch, width, probability[level, first:stop], 0)


@compile_kernel(error_model="numpy")
def _invert_products(
    rows: np.ndarray,
    row_index: np.ndarray,
    priors: np.ndarray,
    offset: np.ndarray,
    level: np.ndarray,
    batch: Batch,
    probability: np.ndarray,
) -> None:
    """Person k's prior starts at the fractional indices `level[k]` and `offset[k]` of `priors`."""
    width = (batch.cumulative.shape[1] - 1) * VECTOR_WIDTH
    prior = np.empty(width)
    for first in range(0, len(row_index), BATCH_SIZE):
        stop = min(first + BATCH_SIZE, len(row_index))
        for k in range(first, stop):
            _blend_priors(priors, offset[k], level[k], prior)
            _store_product(rows, row_index[k], prior, batch.mass, (k - first) * width)
        accumulate_mass(batch, stop - first, width)
        invert_batch(batch, width, probability[first:stop], 0)


@compile_kernel(error_model="numpy", fastmath={"contract", "nnan"})
def _fill_priors(shape: DensityTable, level_sd: np.ndarray, centre: int, priors: np.ndarray) -> None:
    """The mean of phase 0 is at index `centre`. Beyond its table, the density keeps its last value."""
    table, limit = shape.density, len(shape.density) - 1.000001
    for level in range(len(priors)):
        slope = 1 / (level_sd[level] * shape.step)
        for phase in range(_PHASE_COUNT + 1):
            intercept = (phase / _PHASE_COUNT - centre) * slope - shape.origin / shape.step
            for q in range(priors.shape[2]):
                position = min(max(q * slope + intercept, 0.0), limit)
                index = np.int64(position)
                lower = table[np.uintp(index)]
                priors[level, phase, q] = lower + (position - index) * (table[np.uintp(index + 1)] - lower)


@compile_inline()
def _blend_priors(priors: np.ndarray, offset: float, level: float, prior: np.ndarray) -> None:
    _, row_count, stride = priors.shape
    # The bounds keep the indices valid even for NaN.
    step = min(max(int(offset * _PHASE_COUNT), 0), (stride - len(prior)) * _PHASE_COUNT)
    index = min(max(int(level), 0), len(priors) - 2)
    right, upper = offset * _PHASE_COUNT - step, level - index
    low = (index * row_count + step % _PHASE_COUNT) * stride + step // _PHASE_COUNT
    high = low + row_count * stride
    for q in range(0, len(prior), VECTOR_WIDTH):
        tile = load_tile(priors, low + q, VECTOR_WIDTH) * ((1 - right) * (1 - upper))
        tile += load_tile(priors, low + stride + q, VECTOR_WIDTH) * (right * (1 - upper))
        tile += load_tile(priors, high + q, VECTOR_WIDTH) * ((1 - right) * upper)
        store_tile(prior, q, tile + load_tile(priors, high + stride + q, VECTOR_WIDTH) * (right * upper))


@compile_inline()
def _store_product(rows: np.ndarray, row: int, prior: np.ndarray, mass: np.ndarray, offset: int) -> None:
    size = rows.shape[1]
    for q in range(0, size - size % VECTOR_WIDTH, VECTOR_WIDTH):
        tile = load_tile(rows, row * size + q, VECTOR_WIDTH) * load_tile(prior, q, VECTOR_WIDTH)
        store_tile(mass, VECTOR_WIDTH + offset + q, tile)
    for q in range(size - size % VECTOR_WIDTH, size):
        mass[np.uintp(VECTOR_WIDTH + offset + q)] = rows[np.uintp(row), np.uintp(q)] * prior[np.uintp(q)]


@compile_helper()
def accumulate_mass(batch: Batch, count: int, width: int) -> None:
    """Fill `cumulative` for the first `count` densities."""
    mass, cumulative = batch.mass, batch.cumulative
    for tile in range(1, width // VECTOR_WIDTH + 1):
        for k in range(count):
            tile_mass = sum_tile(load_tile(mass, k * width + tile * VECTOR_WIDTH, VECTOR_WIDTH))
            cumulative[np.uintp(k), np.uintp(tile)] = cumulative[np.uintp(k), np.uintp(tile - 1)] + tile_mass


@compile_helper()
def invert_batch(batch: Batch, width: int, values: np.ndarray, origin: int) -> None:
    """Replace the probabilities in `values` by the densities' quantiles, as node indices plus `origin`.

    The quantile of a density without mass is NaN.
    """
    (mass, cumulative, index, running_sums), tile_count = batch, width // VECTOR_WIDTH
    # First the tile and then the node, by counting: branches here could not be predicted.
    for k in range(len(values)):
        values[k] = min(values[k], 1 - 1e-14) * cumulative[np.uintp(k), np.uintp(tile_count)]
        index[k] = 0
    for tile in range(1, tile_count):
        for k in range(len(values)):
            index[k] += cumulative[np.uintp(k), np.uintp(tile)] <= values[k]
    for k in range(len(values)):
        tile_start, lane_count = k * width + (index[k] + 1) * VECTOR_WIDTH, 0
        running_sum, target = cumulative[np.uintp(k), np.uintp(index[k])], mass.dtype.type(values[k])
        running_sums[np.uintp(k * VECTOR_WIDTH)] = running_sum
        for lane in range(1, VECTOR_WIDTH):
            running_sum += mass[np.uintp(tile_start + lane - 1)]
            running_sums[np.uintp(k * VECTOR_WIDTH + lane)] = running_sum
            lane_count += running_sum <= target
        index[k] = tile_start + lane_count
    for k in range(len(values)):
        mass_below = running_sums[np.uintp(k * VECTOR_WIDTH + (index[k] & (VECTOR_WIDTH - 1)))]
        position = _interpolate_quantile(mass, index[k], np.float64(mass_below), values[k])
        has_mass = cumulative[np.uintp(k), np.uintp(tile_count)] > 0
        values[k] = position + (origin - VECTOR_WIDTH - k * width) if has_mass else np.nan


@compile_inline()
def _interpolate_quantile(mass: np.ndarray, q: int, mass_below: float, target: float) -> float:
    """Return the fractional index in `mass` at which the cumulative mass is `target`, near the index `q`."""
    # The transfer between cells may move the quantile into an adjacent cell.
    left, node_mass, right = mass[np.uintp(q - 1)], mass[np.uintp(q)], mass[np.uintp(q + 1)]
    low, high = (
        mass_below + (left - node_mass) * _DEBLUR_FACTOR,
        mass_below + node_mass + (node_mass - right) * _DEBLUR_FACTOR,
    )
    if target < low:
        q, low, high = q - 1, mass_below - left + (mass[np.uintp(q - 2)] - left) * _DEBLUR_FACTOR, low
    elif target > high:
        q, low, high = (
            q + 1,
            high,
            mass_below + node_mass + right + (right - mass[np.uintp(q + 2)]) * _DEBLUR_FACTOR,
        )
    fraction = (target - low) / (high - low)
    return q - 0.5 + (min(fraction, 1.0) if fraction > 0 else 0.0)
