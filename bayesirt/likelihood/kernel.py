"""The sum over nodes, for every response pattern: P(pattern) = Σ_q prior[group, q] · Π_i table[row_i, q].

Rows are padded with zeros to a multiple of the tile width. See `plan.py` for `pairs`, `start` and `factors`.
"""

import numpy as np

from bayesirt._backend import compile_callee, compile_helper, compile_kernel
from bayesirt._backend.elementary import exp, log
from bayesirt._backend.simd import (
    VECTOR_WIDTH,
    add_tile,
    hide_from_optimizer,
    load_tile,
    store_tile,
    sum_tile,
)

# No factor exceeds one, so a sum above this has lost no significant term to underflow.
_UNDERFLOW_THRESHOLD, SINGLE_UNDERFLOW_THRESHOLD = 1e-250, 1e-29
# Each stage processes a batch of patterns, so that the CPU can pipeline their instructions.
_BATCH_SIZE = 32


@compile_kernel(error_model="numpy")
def sum_over_nodes(
    log_table: np.ndarray,
    log_prior: np.ndarray,
    pairs: np.ndarray,
    start: np.ndarray,
    factors: np.ndarray,
    group: np.ndarray,
    weight: np.ndarray,
    posterior: np.ndarray,
    compute_counts: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each pattern's log-likelihood, and the expected counts of the table's and prior's entries.

    The counts, zero unless `compute_counts` is set, are the gradient of the weighted log-likelihood with
    respect to the two log tables. If `posterior` has rows, each pattern's posterior is added to its row.
    """
    plan = pairs, start, factors, group, weight
    return sum_in_precision(weight, log_table, log_prior, *plan, posterior, compute_counts)


@compile_callee()
def sum_in_precision(
    like: np.ndarray,
    log_table: np.ndarray,
    log_prior: np.ndarray,
    pairs: np.ndarray,
    start: np.ndarray,
    factors: np.ndarray,
    group: np.ndarray,
    weight: np.ndarray,
    posterior: np.ndarray,
    compute_counts: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `sum_over_nodes`, with products and counts of the dtype of `like`."""
    tile_width, row_width, value, counts, terms = prepare_rows(
        log_table, log_prior, pairs, compute_counts, like
    )
    loglik, mass, log_value = np.zeros(len(group)), np.empty(len(group)), np.empty((0, log_table.shape[1]))
    plan, sums = (start, factors, group, len(log_table) + len(pairs), row_width), (terms, mass)
    for batch_start in range(0, len(group), _BATCH_SIZE):
        batch = range(batch_start, min(batch_start + _BATCH_SIZE, len(group)))
        if not gather_batch(tile_width, batch, plan, value, sums):
            if not len(log_value):
                log_value = sum_pairs(log_table, pairs)
            gather_in_log_space(batch, plan, log_value, log_prior, terms, mass, loglik)
        if len(posterior):
            _add_posteriors(batch, row_width, terms, mass, posterior)
        if compute_counts:
            scatter_batch(tile_width, batch, plan, weight, sums, counts)
    for p in range(len(group)):
        loglik[p] += log(mass[p])

    table_counts, prior_counts = np.zeros(log_table.shape), np.zeros(log_prior.shape)
    if compute_counts:
        collect_counts(pairs, counts, row_width, table_counts, prior_counts)
    return loglik, table_counts, prior_counts


@compile_callee()
def prepare_rows(
    log_table: np.ndarray, log_prior: np.ndarray, pairs: np.ndarray, compute_counts: bool, like: np.ndarray
) -> tuple[int, int, np.ndarray, np.ndarray, np.ndarray]:
    """Return the tile width, the row width, all rows, their zeroed counts, and a buffer for one batch.

    The arrays have the dtype of `like`.
    """
    n_rows = len(log_table) + len(pairs)
    tile_width, row_width = _choose_tile_width(log_table.shape[1])
    # The priors follow the products, as further rows of the same arrays.
    element_count = (n_rows + len(log_prior)) * row_width
    buffer = allocate_aligned(2 * element_count + _BATCH_SIZE * row_width, like)
    value, counts = buffer[:element_count], buffer[element_count : 2 * element_count]
    _exponentiate_rows(log_table, value, row_width)
    _exponentiate_rows(log_prior, value[n_rows * row_width :], row_width)
    _multiply_pairs(pairs, value, len(log_table), row_width)
    for index in range(element_count if compute_counts else 0):
        counts[index] = 0.0
    return tile_width, row_width, value, counts, buffer[2 * element_count :]


@compile_callee()
def allocate_aligned(size: int, like: np.ndarray) -> np.ndarray:
    """Return an uninitialised array of at least `size` elements like `like`, aligned for vectors."""
    buffer = np.empty(size + VECTOR_WIDTH, like.dtype)
    return buffer[-np.intp(buffer.ctypes.data) // like.itemsize % VECTOR_WIDTH :]


@compile_helper()
def gather_batch(tile_width: int, batch: range, plan: tuple, value: np.ndarray, sums: tuple) -> bool:
    """Run `_gather_products`, and return whether no pattern underflows."""
    # A literal tile width compiles to a specialised loop that keeps the whole tile in registers.
    if tile_width == 24:
        _gather_products(24, batch, plan, value, sums)
    elif tile_width == 32:
        _gather_products(32, batch, plan, value, sums)
    elif tile_width == 40:
        _gather_products(40, batch, plan, value, sums)
    else:
        _gather_products(8, batch, plan, value, sums)
    threshold, underflow_count = (
        _UNDERFLOW_THRESHOLD if value.itemsize == 8 else SINGLE_UNDERFLOW_THRESHOLD,
        0,
    )
    for p in batch:
        underflow_count += sums[1][np.uintp(p)] < threshold
    return not underflow_count


@compile_helper()
def scatter_batch(
    tile_width: int, batch: range, plan: tuple, weight: np.ndarray, sums: tuple, counts: np.ndarray
) -> None:
    if tile_width == 24:
        _scatter_posteriors(24, batch, plan, weight, sums, counts)
    elif tile_width == 32:
        _scatter_posteriors(32, batch, plan, weight, sums, counts)
    elif tile_width == 40:
        _scatter_posteriors(40, batch, plan, weight, sums, counts)
    else:
        _scatter_posteriors(8, batch, plan, weight, sums, counts)


@compile_helper()
def collect_counts(
    pairs: np.ndarray, counts: np.ndarray, row_width: int, table_counts: np.ndarray, prior_counts: np.ndarray
) -> None:
    """Backpropagate the `counts` of all rows, and store those of the table and of the priors."""
    _backpropagate_counts(pairs, counts, len(table_counts), row_width)
    _remove_padding(counts, table_counts, row_width)
    _remove_padding(counts[(len(table_counts) + len(pairs)) * row_width :], prior_counts, row_width)


@compile_kernel()
def sum_pairs(table: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return `table` with one row appended for the sum of each of `pairs`."""
    leaf_count, n_nodes = table.shape
    rows = np.empty((leaf_count + len(pairs), n_nodes))
    for k in range(leaf_count):
        for q in range(n_nodes):
            rows[k, q] = table[k, q]
    for k in range(len(pairs)):
        for q in range(n_nodes):
            rows[leaf_count + k, q] = rows[pairs[k, 0], q] + rows[pairs[k, 1], q]
    return rows


@compile_kernel()
def sum_factors(rows: np.ndarray, start: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return, for each pattern, the sum of the `rows` that its `factors` index."""
    sums = np.zeros((len(start) - 1, rows.shape[1]))
    for p in range(len(sums)):
        for j in range(start[p], start[p + 1]):
            for q in range(rows.shape[1]):
                sums[p, q] += rows[np.uintp(factors[j]), q]
    return sums


@compile_helper()
def _choose_tile_width(n_nodes: int) -> tuple[int, int]:
    """Return the tile width with the lowest cost per row, and the padded row width."""
    best_width, min_cost = 0, 1 << 62
    for tile_width in (8, 24, 32, 40):
        # Addressing a tile costs about as much as the arithmetic on one vector register.
        cost = -(-n_nodes // tile_width) * (tile_width + VECTOR_WIDTH - 1)
        if cost < min_cost:
            best_width, min_cost = tile_width, cost
    return best_width, -(-n_nodes // best_width) * best_width


@compile_helper()
def _gather_products(tile_width: int, batch: range, plan: tuple, value: np.ndarray, sums: tuple) -> None:
    """Store each pattern's product at each node, and the sum over nodes."""
    (start, factors, group, n_rows, row_width), (terms, mass) = plan, sums
    for q in range(0, row_width, tile_width):
        rows, priors, products, j = value[q:], value[n_rows * row_width + q :], terms[q:], start[batch.start]
        for p in batch:
            product, stop = (
                load_tile(priors, group[np.uintp(p)] * row_width, tile_width),
                start[np.uintp(p + 1)],
            )
            while j < stop:
                product *= load_tile(rows, factors[np.uintp(j)] * row_width, tile_width)
                j = hide_from_optimizer(j + 1)
            store_tile(products, (p - batch.start) * row_width, product)
            mass[np.uintp(p)] = sum_tile(product) + (mass[np.uintp(p)] if q else 0.0)


@compile_helper()
def _scatter_posteriors(
    tile_width: int, batch: range, plan: tuple, weight: np.ndarray, sums: tuple, counts: np.ndarray
) -> None:
    """Add each pattern's weighted posterior to the counts of its prior and its factors."""
    (start, factors, group, n_rows, row_width), (terms, mass) = plan, sums
    for q in range(0, row_width, tile_width):
        rows, priors, products, j = (
            counts[q:],
            counts[n_rows * row_width + q :],
            terms[q:],
            start[batch.start],
        )
        for p in batch:
            factor, stop = weight[np.uintp(p)] / mass[np.uintp(p)], start[np.uintp(p + 1)]
            increment = load_tile(products, (p - batch.start) * row_width, tile_width) * factor
            add_tile(priors, group[np.uintp(p)] * row_width, increment)
            while j < stop:
                add_tile(rows, factors[np.uintp(j)] * row_width, increment)
                j = hide_from_optimizer(j + 1)


@compile_helper()
def _multiply_pairs(pairs: np.ndarray, value: np.ndarray, leaf_count: int, row_width: int) -> None:
    for k in range(len(pairs)):
        product_offset, left_offset, right_offset = (
            (leaf_count + k) * row_width,
            pairs[k, 0] * row_width,
            pairs[k, 1] * row_width,
        )
        for q in range(0, row_width, VECTOR_WIDTH):
            store_tile(
                value,
                product_offset + q,
                load_tile(value, left_offset + q, VECTOR_WIDTH)
                * load_tile(value, right_offset + q, VECTOR_WIDTH),
            )


@compile_helper()
def _backpropagate_counts(pairs: np.ndarray, counts: np.ndarray, leaf_count: int, row_width: int) -> None:
    """Add the counts of each product row to both of its factor rows."""
    for k in range(len(pairs) - 1, -1, -1):
        product_offset, left_offset, right_offset = (
            (leaf_count + k) * row_width,
            pairs[k, 0] * row_width,
            pairs[k, 1] * row_width,
        )
        for q in range(0, row_width, VECTOR_WIDTH):
            increment = load_tile(counts, product_offset + q, VECTOR_WIDTH)
            add_tile(counts, left_offset + q, increment)
            add_tile(counts, right_offset + q, increment)


@compile_helper()
def gather_in_log_space(
    batch: range,
    plan: tuple,
    log_value: np.ndarray,
    log_prior: np.ndarray,
    terms: np.ndarray,
    mass: np.ndarray,
    offset: np.ndarray,
) -> None:
    """As `_gather_products`, relative to each pattern's maximum term, whose log is stored in `offset`."""
    start, factors, group, _, row_width = plan
    n_nodes = log_prior.shape[1]
    for p in batch:
        pattern_terms, max_term, running_sum = terms[(p - batch.start) * row_width :], -1e300, 0.0
        for q in range(n_nodes):
            pattern_terms[q] = log_prior[group[p], q]
        for j in range(start[p], start[p + 1]):
            row = log_value[factors[j]]
            for q in range(n_nodes):
                pattern_terms[q] += row[q]
        for q in range(n_nodes):
            max_term = pattern_terms[q] if pattern_terms[q] > max_term else max_term
        for q in range(n_nodes):
            pattern_terms[q] = exp(pattern_terms[q] - max_term)
        for q in range(n_nodes):
            running_sum += pattern_terms[q]
        mass[p], offset[p] = running_sum, max_term


@compile_helper()
def _add_posteriors(
    batch: range, row_width: int, terms: np.ndarray, mass: np.ndarray, posterior: np.ndarray
) -> None:
    for p in batch:
        pattern_terms, row, inverse_mass = terms[(p - batch.start) * row_width :], posterior[p], 1 / mass[p]
        for q in range(len(row)):
            row[q] += pattern_terms[q] * inverse_mass


@compile_helper()
def _exponentiate_rows(logs: np.ndarray, value: np.ndarray, row_width: int) -> None:
    """Pad, then exponentiate in a second pass, as the vectoriser needs one long loop."""
    for k in range(len(logs)):
        padded_row = value[k * row_width :]
        for q in range(row_width):
            padded_row[q] = logs[k, q] if q < logs.shape[1] else -np.inf
    for index in range(len(logs) * row_width):
        value[index] = exp(value[index])


@compile_helper()
def _remove_padding(rows: np.ndarray, out: np.ndarray, row_width: int) -> None:
    for k in range(len(out)):
        padded_row = rows[k * row_width :]
        for q in range(out.shape[1]):
            out[k, q] = padded_row[q]
