"""Markov chain steps on each person's joint posterior of several factors, and on the scales of its prior."""

import math
from typing import NamedTuple

import numpy as np

from bayesirt._backend import compile_helper, compile_kernel

#: The standardised residuals at which `PersonPrior.log_shape` is tabulated. Beyond them, it is constant.
SHAPE_POINTS = np.linspace(-5, 5, 161)
_SHAPE_ORIGIN, _SHAPE_STEP = float(SHAPE_POINTS[0]), float(SHAPE_POINTS[1] - SHAPE_POINTS[0])
_MAX_SLICE_STEPS = 60
# The initial slice of a multiplier spans this many conditional SDs.
_SLICE_WIDTH, _MIN_MULTIPLIER = 8.0, 0.02


class BlockLikelihood(NamedTuple):
    """A block's ability is ``weights @ (factors − centre)``. A segment is one person's responses to a block.

    Person p has the segments ``start[p]:start[p + 1]``.
    """

    start: np.ndarray
    #: By segment: its block, its index in `rows`, and the precision and shift of its Gaussian approximation.
    block: np.ndarray
    row_index: np.ndarray
    sites: np.ndarray
    #: Log-likelihoods at the equally spaced `nodes`.
    rows: np.ndarray
    nodes: np.ndarray
    weights: np.ndarray
    centre: np.ndarray


class PersonPrior(NamedTuple):
    """factors = mean + sd·z, where (matrices[matrix_index] @ z − location)/scale has independent elements.

    `log_shape` has a row for each of those elements: its log density minus that of the standard normal.
    """

    mean: np.ndarray
    sd: np.ndarray
    matrices: np.ndarray
    matrix_index: np.ndarray
    location: np.ndarray
    scale: np.ndarray
    log_shape: np.ndarray


class Multipliers(NamedTuple):
    """By component, a multiplier m with a normal prior times (m² + prior_offset)^(prior_power/2)."""

    values: np.ndarray
    prior_mean: np.ndarray
    prior_precision: np.ndarray
    prior_power: np.ndarray
    prior_offset: np.ndarray


@compile_kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def update_factors(
    z: np.ndarray,
    persons: np.ndarray,
    likelihood: BlockLikelihood,
    prior: PersonPrior,
    step_count: int,
    rng: np.random.Generator,
) -> None:
    """Update `z` in place. Its rows, and those of `prior`, belong to `persons`.

    The reference distribution is the normal prior times the sites. A step is an
    elliptical slice step (Murray, Adams and MacKay 2010), which moves even where the
    reference is poor, followed by an independence Metropolis proposal from the reference.
    """
    size = z.shape[1]
    start, block, row_index, sites, rows, nodes, weights, centre = likelihood
    mean, sd, matrices, matrix_index, location, scale, log_shape = prior
    precision, mode, noise, loading = np.empty((size, size)), np.empty(size), np.empty(size), np.empty(size)
    # The residuals and the segments' abilities are linear in z. The rows hold them at the reference's mode,
    # then their deviations from it at the current state and for the noise.
    linear = np.empty((3, size + len(weights)))
    for index in range(len(z)):
        first, last = start[persons[index]], start[persons[index] + 1]
        matrix, state = matrices[matrix_index[index]], z[index]
        precision[:], mode[:] = 0.0, 0.0
        for term in range(size + last - first):
            if term < size:
                weight = 1 / scale[index, term] ** 2
                score = weight * location[index, term]
                for j in range(size):
                    loading[j] = matrix[term, j]
            else:
                segment, offset = first + term - size, 0.0
                for j in range(size):
                    loading[j] = weights[block[segment], j] * sd[index, j]
                    offset += weights[block[segment], j] * (mean[index, j] - centre[j])
                weight, score = sites[segment, 0], sites[segment, 1] - sites[segment, 0] * offset
            for j in range(size):
                if loading[j]:
                    mode[j] += score * loading[j]
                    for k in range(j + 1):
                        precision[j, k] += weight * loading[j] * loading[k]
        # The Cholesky factor overwrites `precision`.
        for j in range(size):
            for k in range(j + 1):
                total = precision[j, k]
                for m in range(k):
                    total -= precision[j, m] * precision[k, m]
                precision[j, k] = total / precision[k, k] if k < j else math.sqrt(max(total, 1e-12))
            for k in range(j):
                mode[j] -= precision[j, k] * mode[k]
            mode[j] /= precision[j, j]
        _solve_transposed_factor(precision, mode)

        for j in range(size):
            state[j] -= mode[j]
        current = 0.0
        for step in range(-2, 2 * step_count):
            row = min(step + 2, 2)
            if row == 2:
                for j in range(size):
                    noise[j] = rng.standard_normal()
                _solve_transposed_factor(precision, noise)
            else:
                for j in range(size):
                    noise[j] = state[j] if row else mode[j]
            for j in range(size):
                total = 0.0 if row else -location[index, j]
                for k in range(size):
                    total += matrix[j, k] * noise[k]
                linear[row, j] = total / scale[index, j]
            for k in range(size):
                loading[k] = sd[index, k] * noise[k] + (0.0 if row else mean[index, k] - centre[k])
            for segment in range(first, last):
                total = 0.0
                for k in range(size):
                    total += weights[block[segment], k] * loading[k]
                linear[row, size + segment - first] = total
            if not row:
                continue

            # At the angle 0 the state is unchanged, and at π/2 it is the independent proposal.
            is_slice = step >= 0 and step % 2 == 0
            angle = 0.0 if step < 0 else 2 * math.pi * rng.random() if is_slice else math.pi / 2
            lower, upper = angle - 2 * math.pi, angle
            threshold = current - rng.standard_exponential()
            for _ in range(_MAX_SLICE_STEPS if is_slice else 1):
                cosine, sine, log_ratio = math.cos(angle), math.sin(angle), 0.0
                for term in range(size + last - first):
                    value = linear[0, term] + cosine * linear[1, term] + sine * linear[row, term]
                    if term < size:
                        position = min(max((value - _SHAPE_ORIGIN) / _SHAPE_STEP, 0), log_shape.shape[1] - 1)
                        log_ratio += _interpolate_row(log_shape, term, position)
                    else:
                        segment, position = first + term - size, (value - nodes[0]) / (nodes[1] - nodes[0])
                        log_ratio += _interpolate_row(rows, row_index[segment], position)
                        log_ratio += value * (sites[segment, 0] * value / 2 - sites[segment, 1])
                if step < 0 or log_ratio > threshold:
                    current = log_ratio
                    for j in range(size):
                        state[j] = cosine * state[j] + sine * noise[j]
                    for term in range(size + last - first):
                        linear[1, term] = cosine * linear[1, term] + sine * linear[row, term]
                    break
                lower, upper = (angle, upper) if angle < 0 else (lower, angle)
                angle = lower + (upper - lower) * rng.random()
        for j in range(size):
            state[j] += mode[j]


@compile_kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def update_multipliers(
    z: np.ndarray,
    persons: np.ndarray,
    weight: np.ndarray,
    likelihood: BlockLikelihood,
    prior: PersonPrior,
    terms: np.ndarray,
    directions: np.ndarray,
    multipliers: Multipliers,
    rng: np.random.Generator,
) -> None:
    """Draw the multiplier of each row of `terms` given the row's unscaled values, and move `z` accordingly.

    A term contributes ``terms[j] * directions[prior.matrix_index, :, j]`` to `z`. `weight` and the columns of
    `terms` belong to the rows of `z`.
    """
    start, block, row_index, sites, rows, nodes, weights, centre = likelihood
    mean, sd, cell = prior.mean, prior.sd, prior.matrix_index
    values, prior_mean, prior_precision, prior_power, prior_offset = multipliers
    size, spacing, first = z.shape[1], nodes[1] - nodes[0], np.zeros(len(z) + 1, np.int64)
    for index in range(len(z)):
        first[index + 1] = first[index] + start[persons[index] + 1] - start[persons[index]]
    # By segment of these persons: its position among the nodes, and its derivative in a multiplier.
    segments, segment_weight = np.empty(first[-1], np.int64), np.empty(first[-1])
    position, derivative = np.empty(first[-1]), np.empty(first[-1])
    for index in range(len(z)):
        for i in range(first[index], first[index + 1]):
            segments[i], total = start[persons[index]] + i - first[index], -nodes[0]
            for k in range(size):
                total += weights[block[segments[i]], k] * (
                    mean[index, k] + sd[index, k] * z[index, k] - centre[k]
                )
            segment_weight[i], position[i] = weight[index], total / spacing

    for j in range(len(values)):
        precision = prior_precision[j]
        for index in range(len(z)):
            for i in range(first[index], first[index + 1]):
                total = 0.0
                for k in range(size):
                    total += weights[block[segments[i]], k] * sd[index, k] * directions[cell[index], k, j]
                total *= terms[j, index] / values[j]
                derivative[i] = total / spacing
                precision += weight[index] * sites[segments[i], 0] * total**2

        # A slice step, whose first pass evaluates the current state.
        width = _SLICE_WIDTH / math.sqrt(precision)
        upper = width * rng.random()
        lower, change, threshold = max(upper - width, _MIN_MULTIPLIER - values[j]), 0.0, 0.0
        for step in range(_MAX_SLICE_STEPS):
            value = values[j] + change
            log_density = (
                prior_power[j] * math.log(value**2 + prior_offset[j]) / 2
                - prior_precision[j] * (value - prior_mean[j]) ** 2 / 2
            )
            for i in range(len(segments)):
                if derivative[i]:
                    log_density += segment_weight[i] * _interpolate_row(
                        rows, row_index[segments[i]], position[i] + change * derivative[i]
                    )
            if not step:
                threshold = log_density - rng.standard_exponential()
            elif log_density > threshold:
                break
            else:
                lower, upper = (change, upper) if change < 0 else (lower, change)
            change = lower + (upper - lower) * rng.random()

        for i in range(len(segments)):
            position[i] += change * derivative[i]
        for index in range(len(z)):
            for k in range(size):
                z[index, k] += change / values[j] * terms[j, index] * directions[cell[index], k, j]
        values[j] += change


@compile_helper(forceinline=True)
def _solve_transposed_factor(factor: np.ndarray, values: np.ndarray) -> None:
    """Multiply `values` in place by the inverse of the transpose of the lower triangle of `factor`."""
    for j in range(len(values) - 1, -1, -1):
        values[j] /= factor[j, j]
        for k in range(j):
            values[k] -= factor[j, k] * values[j]


@compile_helper(forceinline=True)
def _interpolate_row(table: np.ndarray, row: int, position: float) -> float:
    """Interpolate linearly between columns, and extrapolate beyond them."""
    column = int(min(max(position, 0.0), table.shape[1] - 2.0))
    return table[row, column] + (position - column) * (table[row, column + 1] - table[row, column])
