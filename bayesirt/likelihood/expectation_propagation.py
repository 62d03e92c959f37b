"""The likelihood of several abilities by expectation propagation (Minka 2001), with a site per block.

Each site replaces a segment's likelihood by exp(shift·u − precision·u²/2), in the block's ability u. An
update matches the mean and variance of the tilted distribution: the exact likelihood on a grid of u, times
the cavity, which is the normal posterior without that site. At the fixed point, the tilted distributions are
the gradient in the log table. No covariance matrix is inverted, so a correlation may be arbitrarily near 1.

Arrays of the workspace have a row of `LANE_COUNT` values, one for each pattern of a batch. Functions that
take the workspace are inlined, as passing its arrays would cost as much as their arithmetic.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from bayesirt._backend import compile_helper, compile_kernel
from bayesirt._backend.elementary import exp, log
from bayesirt._backend.kernels import compile_inline
from bayesirt._backend.likelihood_op import LikelihoodOp
from bayesirt._backend.simd import (
    VECTOR_WIDTH,
    load_tile,
    store_tile,
    sum_tile,
    take_maximum,
    transpose_block,
)
from bayesirt.likelihood.block_plan import LANE_COUNT, locate_prior_arrays
from bayesirt.likelihood.kernel import (
    allocate_aligned,
    collect_counts,
    gather_batch,
    gather_in_log_space,
    prepare_rows,
    scatter_batch,
    sum_pairs,
)
from bayesirt.likelihood.op import sum_weighted

# The root sum of squares, over a batch, of a sweep's changes in the moments. The next sweep's are far
# smaller.
_TOLERANCE = 3e-3
# Updates are halved after `_UNDAMPED_SWEEPS`, as a likelihood that is not log-concave can make them
# oscillate.
_UNDAMPED_SWEEPS, _MAX_SWEEPS = 8, 40
_MIN_CAVITY_PRECISION = 0.02
# The recurrence for the cavity's density restarts after this many of its SDs, which prevents underflow.
_MAX_RECURRENCE_RANGE = 28.0
# The rows of `_Workspace.scratch`. The first three are exponentiated together.
_DENSITY, _RATIO, _RATIO_STEP, _MASS, _FIRST_SUM, _SECOND_SUM, _SCRATCH_SIZE = range(7)


class Posterior(NamedTuple):
    """By slot, the normal approximation of z in `FactorPrior`. The arrays may be empty, to omit them."""

    mean: np.ndarray
    covariance: np.ndarray
    #: Slots × blocks × (precision, shift, the log of the factor that normalises the tilted distribution).
    sites: np.ndarray


class _Rows(NamedTuple):
    """The results of `prepare_rows`, and the buffers for gathering and scattering them."""

    tile_width: int
    row_width: int
    row_count: int
    value: np.ndarray
    counts: np.ndarray
    terms: np.ndarray
    mass: np.ndarray
    zeros: np.ndarray
    flat_prior: np.ndarray
    #: Empty until a product underflows.
    log_value: np.ndarray


class _Workspace(NamedTuple):
    mean: np.ndarray
    #: Only the lower triangle is valid.
    covariance: np.ndarray
    #: The covariance of z with one block's ability.
    column: np.ndarray
    #: A block's ability is offset + loading @ z.
    loading: np.ndarray
    offset: np.ndarray
    precision: np.ndarray
    shift: np.ndarray
    is_observed: np.ndarray
    log_scale: np.ndarray
    likelihood: np.ndarray
    tilted: np.ndarray
    scratch: np.ndarray
    #: A flat view of the first three rows of `scratch`.
    exponents: np.ndarray
    #: The terms of the gradient in the correlations: see `_add_correlation_gradient`.
    score: np.ndarray
    product: np.ndarray
    curvature: np.ndarray


@compile_kernel(error_model="numpy")
def propagate_expectations(
    log_table: np.ndarray,
    prior: np.ndarray,
    nodes: np.ndarray,
    plan: tuple,
    posterior: Posterior,
    compute_gradient: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each slot's log-likelihood, and the gradient of their weighted sum in `log_table` and `prior`.

    `prior` is a flat `FactorPrior`, and `plan` has the `BlockPlan.arrays`.
    """
    pairs, _, _, _, _, weight, loading_start, loaded_factors, sizes = plan
    flat_prior = np.zeros((1, len(nodes)))
    tile_width, row_width, value, counts, terms = prepare_rows(
        log_table, flat_prior, pairs, compute_gradient, log_table
    )
    work = _allocate_workspace(sizes[0], len(loading_start) - 1, len(loaded_factors), len(nodes))
    loglik, gradient = np.empty(len(weight)), np.zeros(len(prior) * compute_gradient)
    sizes = tile_width, row_width, len(log_table) + len(pairs)
    buffers = value, counts, terms, np.empty(LANE_COUNT), np.zeros(LANE_COUNT, np.int32), flat_prior
    first_slot, log_value = np.intp(0), np.empty((0, len(nodes)))
    while True:
        rows = _Rows(*sizes, *buffers, log_value)
        first_slot = _process_batches(
            work, rows, plan, prior, nodes, first_slot, (loglik, gradient, posterior)
        )
        if first_slot == len(weight):
            break
        log_value = sum_pairs(log_table, pairs)
    table_counts = np.zeros(log_table.shape)
    if compute_gradient:
        collect_counts(pairs, counts, row_width, table_counts, flat_prior)
    return loglik, table_counts, gradient


@compile_helper()
def _process_batches(
    work: _Workspace,
    rows: _Rows,
    plan: tuple,
    prior: np.ndarray,
    nodes: np.ndarray,
    start_slot: int,
    outputs: tuple,
) -> int:
    """Return the first slot that is left, because it underflows and `rows` has no logs."""
    (loglik, gradient, posterior), weight, block_count = outputs, plan[5], len(work.offset)
    for first_slot in range(start_slot, len(weight), LANE_COUNT):
        _initialize_batch(work, plan, prior, first_slot)
        for block in range(block_count):
            if _has_responses(work, block) and not _gather_likelihoods(work, rows, plan, block, first_slot):
                return first_slot
        _run_sweeps(work, plan, nodes, loglik[first_slot:])
        for block in range(block_count):
            if _has_responses(work, block):
                _finish_block(work, plan, nodes, block, loglik[first_slot:], rows.mass)
                if len(gradient):
                    _add_block_gradient(work, plan, prior, block, first_slot, gradient)
                    _scatter_tilted(work, rows, plan, block, first_slot)
        if len(gradient):
            _add_correlation_gradient(work, plan, first_slot, gradient)
        if len(posterior.mean):
            _store_posterior(work, first_slot, posterior)
    return len(weight)


@compile_inline()
def add_loading_gradient(
    plan: tuple, prior: np.ndarray, indices: tuple, scores: tuple, gradient: np.ndarray
) -> None:
    """Add the gradient in one mean, SD and weight. `indices` has the slot, the block and the factor.

    `scores` has the posterior means of a segment's score in its block's ability, and of that times z.
    """
    (slot, block, factor), (score, score_moment) = indices, scores
    covariate, weight, sizes = plan[3], plan[5][np.uintp(slot)], plan[8]
    sd_offset, _, weight_offset = locate_prior_arrays(sizes)
    index = covariate[np.uintp(slot)] * sizes[0] + factor
    mean_index, sd_index = np.uintp(index), np.uintp(sd_offset + index)
    weight_index = np.uintp(weight_offset + block * sizes[0] + factor)
    gradient[mean_index] += weight * prior[weight_index] * score
    gradient[sd_index] += weight * prior[weight_index] * score_moment
    gradient[weight_index] += weight * (prior[mean_index] * score + prior[sd_index] * score_moment)


@compile_kernel()
def _allocate_workspace(
    factor_count: int, block_count: int, loading_count: int, node_count: int
) -> _Workspace:
    # Blocks of `VECTOR_WIDTH` nodes are transposed at once, so the nodes are padded with zeros.
    node_count += -node_count % VECTOR_WIDTH
    pair_count, scratch = factor_count**2, _allocate_rows(_SCRATCH_SIZE)
    return _Workspace(
        _allocate_rows(factor_count),
        _allocate_rows(pair_count),
        _allocate_rows(factor_count),
        _allocate_rows(loading_count),
        _allocate_rows(block_count),
        _allocate_rows(block_count),
        _allocate_rows(block_count),
        _allocate_rows(block_count),
        _allocate_rows(block_count),
        _allocate_rows(block_count * node_count),
        _allocate_rows(node_count),
        scratch,
        scratch.ravel()[: _MASS * LANE_COUNT],
        _allocate_rows(factor_count),
        _allocate_rows(pair_count),
        _allocate_rows(pair_count),
    )


@compile_kernel()
def _allocate_rows(row_count: int) -> np.ndarray:
    rows = allocate_aligned(row_count * LANE_COUNT, np.empty(0))[: row_count * LANE_COUNT].reshape(
        row_count, LANE_COUNT
    )
    _clear_rows(rows)
    return rows


@compile_inline()
def _load_row(array: np.ndarray, row: int) -> Any:
    return load_tile(array, row * LANE_COUNT, LANE_COUNT)


@compile_inline()
def _store_row(array: np.ndarray, row: int, tile: Any) -> None:
    store_tile(array, row * LANE_COUNT, tile)


@compile_inline()
def _add_to_row(array: np.ndarray, row: int, tile: Any) -> None:
    _store_row(array, row, _load_row(array, row) + tile)


@compile_helper()
def _clear_rows(array: np.ndarray) -> None:
    values = array.flat
    for index in range(array.size):
        values[index] = 0.0


@compile_inline()
def _has_responses(work: _Workspace, block: int) -> bool:
    return sum_tile(_load_row(work.is_observed, block)) > 0


@compile_inline()
def _initialize_batch(work: _Workspace, plan: tuple, prior: np.ndarray, first_slot: int) -> None:
    """Set the posterior to the prior."""
    _, start, _, covariate, group, _, loading_start, loaded_factors, sizes = plan
    factor_count, block_count = sizes[0], len(work.offset)
    sd_offset, correlation_offset, weight_offset = locate_prior_arrays(sizes)
    for array in (
        work.mean,
        work.offset,
        work.precision,
        work.shift,
        work.log_scale,
        work.score,
        work.product,
        work.curvature,
    ):
        _clear_rows(array)
    for lane in range(LANE_COUNT):
        correlation = prior[correlation_offset + group[first_slot + lane] * factor_count**2 :]
        for j in range(factor_count):
            for index in range(j * factor_count, j * factor_count + j + 1):
                work.covariance[np.uintp(index), lane] = correlation[np.uintp(index)]
        mean = prior[covariate[first_slot + lane] * factor_count :]
        for block in range(block_count):
            segment = np.uintp(first_slot * block_count + block * LANE_COUNT + lane)
            work.is_observed[block, lane] = start[segment + np.uintp(1)] > start[segment]
            for index in range(loading_start[block], loading_start[block + 1]):
                factor = loaded_factors[np.uintp(index)]
                block_weight = prior[np.uintp(weight_offset + block * factor_count + factor)]
                work.offset[block, lane] += block_weight * mean[np.uintp(factor)]
                work.loading[np.uintp(index), lane] = block_weight * mean[np.uintp(sd_offset + factor)]


@compile_inline()
def _select_segments(work: _Workspace, rows: _Rows, plan: tuple, block: int, first_slot: int) -> tuple:
    """Return the one-dimensional kernel's plan, in which the block's segments are the first patterns."""
    start = plan[1][first_slot * len(work.offset) + block * LANE_COUNT :]
    return start, plan[2], rows.zeros, rows.row_count, rows.row_width


@compile_inline()
def _scatter_tilted(work: _Workspace, rows: _Rows, plan: tuple, block: int, first_slot: int) -> None:
    """Add the tilted distributions to the counts of the block's rows."""
    for lane in range(0, LANE_COUNT, VECTOR_WIDTH):
        for q in range(0, len(work.tilted), VECTOR_WIDTH):
            transpose_block(
                work.tilted,
                q * LANE_COUNT + lane,
                LANE_COUNT,
                rows.terms,
                lane * rows.row_width + q,
                rows.row_width,
            )
    segments, weight = _select_segments(work, rows, plan, block, first_slot), plan[5][first_slot:]
    scatter_batch(rows.tile_width, range(LANE_COUNT), segments, weight, (rows.terms, rows.mass), rows.counts)


@compile_inline()
def _gather_likelihoods(work: _Workspace, rows: _Rows, plan: tuple, block: int, first_slot: int) -> bool:
    """Store the block's normalised likelihoods by node. Return False if that needs `rows.log_value`."""
    segments, lanes, mass = (
        _select_segments(work, rows, plan, block, first_slot),
        range(LANE_COUNT),
        rows.mass,
    )
    if not gather_batch(rows.tile_width, lanes, segments, rows.value, (rows.terms, mass)):
        if not len(rows.log_value):
            return False
        gather_in_log_space(
            lanes, segments, rows.log_value, rows.flat_prior, rows.terms, mass, work.log_scale[block]
        )
    first_row, scale = block * len(work.tilted), 1 / _load_row(mass, 0)
    for lane in range(0, LANE_COUNT, VECTOR_WIDTH):
        for q in range(0, len(work.tilted), VECTOR_WIDTH):
            target = (first_row + q) * LANE_COUNT + lane
            transpose_block(
                rows.terms, lane * rows.row_width + q, rows.row_width, work.likelihood, target, LANE_COUNT
            )
    for row in range(first_row, first_row + len(work.tilted)):
        _store_row(work.likelihood, row, _load_row(work.likelihood, row) * scale)
    log_scale = work.log_scale[block]
    for lane in range(len(log_scale)):
        log_scale[lane] += log(mass[lane])
    return True


@compile_inline()
def _run_sweeps(work: _Workspace, plan: tuple, nodes: np.ndarray, loglik: np.ndarray) -> None:
    """Update the sites until they converge, and store half the log determinant ratio in `loglik`."""
    factor_count, min_variance = len(work.mean), ((nodes[1] - nodes[0]) / 4) ** 2
    determinant = _load_row(work.mean, 0) + 1.0
    for sweep in range(_MAX_SWEEPS):
        squared_change = 0.0
        for block in range(len(work.offset)):
            if not _has_responses(work, block):
                continue
            mean, variance = _compute_marginal(work, plan, block)
            precision = 1 / variance
            cavity_precision = take_maximum(
                precision - _load_row(work.precision, block), _MIN_CAVITY_PRECISION
            )
            _sum_tilted(work, nodes, block, mean, cavity_precision)
            # The sums weight each node by its distance, in nodes, from the end of the grid.
            inverse_mass = 1 / take_maximum(_load_row(work.scratch, _MASS), 1e-300)
            distance = _load_row(work.scratch, _FIRST_SUM) * inverse_mass
            spread = 2 * _load_row(work.scratch, _SECOND_SUM) * inverse_mass - distance * (distance + 1)
            spacing = nodes[1] - nodes[0]
            tilted_mean = nodes[-1] + spacing - spacing * distance
            tilted_precision = 1 / take_maximum(spacing**2 * spread, min_variance)

            step = _load_row(work.is_observed, block) * (1.0 if sweep < _UNDAMPED_SWEEPS else 0.5)
            precision_change = step * (tilted_precision - precision)
            shift_change = step * (tilted_mean * tilted_precision - mean * precision)
            _add_to_row(work.precision, block, precision_change)
            _add_to_row(work.shift, block, shift_change)
            variance_ratio = 1 / (1 + precision_change * variance)
            determinant *= variance_ratio
            mean_gain = (shift_change - precision_change * mean) * variance_ratio
            covariance_gain = precision_change * variance_ratio
            for j in range(factor_count):
                column = _load_row(work.column, j)
                _add_to_row(work.mean, j, mean_gain * column)
                column *= covariance_gain
                for k in range(j + 1):
                    index = j * factor_count + k
                    _store_row(
                        work.covariance,
                        index,
                        _load_row(work.covariance, index) - column * _load_row(work.column, k),
                    )
            change = (mean_gain * mean_gain + covariance_gain * covariance_gain * variance) * variance
            squared_change = max(squared_change, sum_tile(change))
        if squared_change < _TOLERANCE**2:
            break
    _store_row(loglik, 0, determinant)
    for lane in range(LANE_COUNT):
        loglik[lane] = log(loglik[lane]) / 2


@compile_inline()
def _compute_marginal(work: _Workspace, plan: tuple, block: int) -> tuple[Any, Any]:
    """Return the posterior mean and variance of the block's ability, and store its `column`."""
    loading_start, loaded_factors, factor_count = plan[6], plan[7], len(work.mean)
    loadings, mean = range(loading_start[block], loading_start[block + 1]), _load_row(work.offset, block)
    for index in loadings:
        factor, loading = loaded_factors[np.uintp(index)], _load_row(work.loading, index)
        mean += loading * _load_row(work.mean, factor)
        for k in range(factor_count):
            term = loading * _load_row(work.covariance, max(k, factor) * factor_count + min(k, factor))
            if index == loadings.start:
                _store_row(work.column, k, term)
            else:
                _add_to_row(work.column, k, term)
    variance = mean * 0
    for index in loadings:
        variance += _load_row(work.loading, index) * _load_row(work.column, loaded_factors[np.uintp(index)])
    return mean, variance


@compile_inline()
def _sum_tilted(work: _Workspace, nodes: np.ndarray, block: int, mean: Any, cavity_precision: Any) -> None:
    """Store the likelihood times the cavity, which is 1 at `mean`, and its three running sums over nodes.

    On equally spaced nodes, the ratios of a normal's successive densities are a geometric sequence.
    """
    scratch, node_count, spacing = work.scratch, len(nodes), nodes[1] - nodes[0]
    derivative = _load_row(work.precision, block) * mean - _load_row(work.shift, block)
    _store_row(scratch, _MASS, cavity_precision)
    max_precision = 1e-9
    for lane in range(LANE_COUNT):
        max_precision = scratch[_MASS, lane] if scratch[_MASS, lane] > max_precision else max_precision
    run_length = int(min(_MAX_RECURRENCE_RANGE / (spacing * math.sqrt(max_precision)), node_count)) + 1
    _clear_rows(scratch[_MASS:])
    for first_node in range(0, node_count, run_length):
        distance = nodes[first_node] - mean
        _store_row(scratch, _DENSITY, distance * (derivative - cavity_precision * distance * 0.5))
        _store_row(scratch, _RATIO, spacing * (derivative - cavity_precision * (distance + spacing / 2)))
        _store_row(scratch, _RATIO_STEP, cavity_precision * -(spacing**2))
        _exponentiate_values(work.exponents)
        # Half a row at a time, so that the loop's six tiles fit in the registers.
        for lane in range(0, LANE_COUNT, VECTOR_WIDTH):
            density = load_tile(scratch, _DENSITY * LANE_COUNT + lane, VECTOR_WIDTH)
            ratio = load_tile(scratch, _RATIO * LANE_COUNT + lane, VECTOR_WIDTH)
            ratio_step = load_tile(scratch, _RATIO_STEP * LANE_COUNT + lane, VECTOR_WIDTH)
            mass = load_tile(scratch, _MASS * LANE_COUNT + lane, VECTOR_WIDTH)
            first_sum = load_tile(scratch, _FIRST_SUM * LANE_COUNT + lane, VECTOR_WIDTH)
            second_sum = load_tile(scratch, _SECOND_SUM * LANE_COUNT + lane, VECTOR_WIDTH)
            for q in range(first_node, min(first_node + run_length, node_count)):
                index = (block * len(work.tilted) + q) * LANE_COUNT + lane
                term = density * load_tile(work.likelihood, index, VECTOR_WIDTH)
                store_tile(work.tilted, q * LANE_COUNT + lane, term)
                mass += term
                first_sum += mass
                second_sum += first_sum
                density *= ratio
                ratio *= ratio_step
            store_tile(scratch, _MASS * LANE_COUNT + lane, mass)
            store_tile(scratch, _FIRST_SUM * LANE_COUNT + lane, first_sum)
            store_tile(scratch, _SECOND_SUM * LANE_COUNT + lane, second_sum)


@compile_helper()
def _exponentiate_values(values: np.ndarray) -> None:
    """Exponentiate in place. The cap prevents an infinite ratio from multiplying a density of 0."""
    for index in range(len(values)):
        values[index] = exp(values[index] if values[index] < 700 else 700.0)


@compile_inline()
def _finish_block(
    work: _Workspace, plan: tuple, nodes: np.ndarray, block: int, loglik: np.ndarray, mass: np.ndarray
) -> None:
    """Add the block's term to `loglik`. Leave the tilted distribution, its `mass`, `column` and the score."""
    mean, variance = _compute_marginal(work, plan, block)
    _sum_tilted(work, nodes, block, mean, 1 / variance - _load_row(work.precision, block))
    _store_row(mass, 0, take_maximum(_load_row(work.scratch, _MASS), 1e-300))
    _store_row(work.scratch, _RATIO, variance * (2 * math.pi / (nodes[1] - nodes[0]) ** 2))
    log_scale, normaliser = work.log_scale[block], work.scratch[_RATIO]
    for lane in range(len(log_scale)):
        log_scale[lane] += log(mass[lane] / math.sqrt(normaliser[lane]))
    _store_row(work.log_scale, block, _load_row(work.log_scale, block) * _load_row(work.is_observed, block))
    score = _load_row(work.shift, block) - _load_row(work.precision, block) * mean
    _store_row(work.scratch, _DENSITY, score)
    _add_to_row(
        loglik, 0, _load_row(work.log_scale, block) - score * (mean - _load_row(work.offset, block)) * 0.5
    )


@compile_inline()
def _add_block_gradient(
    work: _Workspace, plan: tuple, prior: np.ndarray, block: int, first_slot: int, gradient: np.ndarray
) -> None:
    """Add the gradient in the block's means, SDs and weights, after `_finish_block`."""
    loading_start, loaded_factors, factor_count = plan[6], plan[7], len(work.mean)
    score, precision = _load_row(work.scratch, _DENSITY), _load_row(work.precision, block)
    for index in range(loading_start[block], loading_start[block + 1]):
        factor, loading = loaded_factors[index], _load_row(work.loading, index)
        moment = score * _load_row(work.mean, factor) - precision * _load_row(work.column, factor)
        _store_row(work.scratch, _RATIO, moment)
        for lane in range(LANE_COUNT):
            scores = work.scratch[_DENSITY, lane], work.scratch[_RATIO, lane]
            add_loading_gradient(plan, prior, (first_slot + lane, block, factor), scores, gradient)
        _add_to_row(work.score, factor, score * loading)
        for k in range(factor_count):
            _add_to_row(
                work.product, factor * factor_count + k, precision * loading * _load_row(work.column, k)
            )


@compile_inline()
def _add_correlation_gradient(work: _Workspace, plan: tuple, first_slot: int, gradient: np.ndarray) -> None:
    """Add (a·aᵀ + (ΛS − I)·Λ)/2, for the `score` a, the sites' precision Λ and the `product` ΛS."""
    _, _, _, _, group, weight, loading_start, loaded_factors, sizes = plan
    factor_count, zero = len(work.mean), _load_row(work.mean, 0) * 0
    for j in range(factor_count):
        _add_to_row(work.product, j * factor_count + j, zero - 1)
    for block in range(len(work.offset)):
        loadings = range(loading_start[block], loading_start[block + 1])
        for j in range(factor_count if _has_responses(work, block) else 0):
            total = zero
            for index in loadings:
                product = _load_row(work.product, j * factor_count + loaded_factors[index])
                total += product * _load_row(work.loading, index)
            total *= _load_row(work.precision, block)
            for index in loadings:
                row = j * factor_count + loaded_factors[index]
                _add_to_row(work.curvature, row, total * _load_row(work.loading, index))
    half_weight, correlation_offset = (
        load_tile(weight, first_slot, LANE_COUNT) * 0.5,
        locate_prior_arrays(sizes)[1],
    )
    for j in range(factor_count):
        for k in range(factor_count):
            row = j * factor_count + k
            term = _load_row(work.curvature, row) + _load_row(work.score, j) * _load_row(work.score, k)
            _store_row(work.curvature, row, half_weight * term)
    for lane in range(LANE_COUNT):
        group_gradient = gradient[correlation_offset + group[first_slot + lane] * factor_count**2 :]
        for row in range(factor_count**2):
            group_gradient[row] += work.curvature[row, lane]


@compile_inline()
def _store_posterior(work: _Workspace, first_slot: int, posterior: Posterior) -> None:
    factor_count = len(work.mean)
    for lane in range(LANE_COUNT):
        slot = first_slot + lane
        for j in range(factor_count):
            posterior.mean[slot, j] = work.mean[j, lane]
            for k in range(factor_count):
                posterior.covariance[slot, j, k] = work.covariance[max(j, k) * factor_count + min(j, k), lane]
        for block in range(len(work.offset)):
            posterior.sites[slot, block, 0] = work.precision[block, lane]
            posterior.sites[slot, block, 1] = work.shift[block, lane]
            posterior.sites[slot, block, 2] = work.log_scale[block, lane]


def _compute_value_and_gradients(
    log_table: np.ndarray, prior: np.ndarray, nodes: np.ndarray, *plan: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    posterior, weight = Posterior(np.empty((0, 0)), np.empty((0, 0, 0)), np.empty((0, 0, 0))), plan[5]
    # A literal flag would make numba compile the kernel again.
    loglik, counts, gradient = propagate_expectations(
        np.ascontiguousarray(log_table), prior[0].copy(), nodes.copy(), plan, posterior, len(weight) > 0
    )
    return sum_weighted(loglik, weight), counts, gradient.reshape(1, -1)


class PropagationLikelihood(LikelihoodOp):
    """Maps ``(log_table, prior, nodes, *plan.arrays.values())`` to the log-likelihood and two gradients."""

    compute_outputs = _compute_value_and_gradients
