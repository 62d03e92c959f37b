"""The error of expectation propagation, by randomised quasi-Monte Carlo around its normal posterior.

With that normal q, and each block's ratio r of its tilted distribution to its marginal under q, the exact
integrand over the approximate likelihood is q·Πr. The control variate q·(1 + Σ(r − 1)) has a known integral
and known first two moments, so only the terms of second order in r − 1 have a sampling error.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import stats

from bayesirt._backend import compile_helper, compile_kernel
from bayesirt._backend.elementary import exp, log
from bayesirt.likelihood.block_plan import LANE_COUNT, locate_prior_arrays
from bayesirt.likelihood.expectation_propagation import Posterior, add_loading_gradient
from bayesirt.likelihood.kernel import sum_pairs

#: The largest number of samples for one pattern.
MAX_SAMPLE_COUNT = 2**16
_POINT_BITS = 30
# A rare failure of the control variate could otherwise give a negative likelihood.
_MIN_LIKELIHOOD_RATIO = 0.05


class SampledErrors(NamedTuple):
    """The exact values minus those of expectation propagation. The first four are by slot."""

    loglik: np.ndarray
    #: Half the difference between two independent estimates of `loglik`.
    loglik_error: np.ndarray
    #: Of z in `FactorPrior`.
    mean: np.ndarray
    covariance: np.ndarray
    table_gradient: np.ndarray
    prior_gradient: np.ndarray


@lru_cache(maxsize=4)
def get_sobol_points(factor_count: int) -> np.ndarray:
    """Return factors × points, as integers below 2³⁰."""
    points = stats.qmc.Sobol(factor_count, bits=_POINT_BITS, rng=0).random(MAX_SAMPLE_COUNT // 2)
    return np.ascontiguousarray((points.T * 2**_POINT_BITS).astype(np.int32))


@compile_kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def sample_errors(
    log_table: np.ndarray,
    prior: np.ndarray,
    nodes: np.ndarray,
    plan: tuple,
    posterior: Posterior,
    cholesky_factors: np.ndarray,
    sampling: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> tuple:
    """`sampling` has the Sobol points, and by slot a sample count and 2 × factors random digital shifts.

    The result's `covariance` is about the approximate mean, and its gradients lack that in the correlations.
    """
    pairs, start, factors, covariate, _, weight, loading_start, loaded_factors, sizes = plan
    points, sample_counts, shifts = sampling
    slot_count, factor_count, block_count = len(weight), sizes[0], len(loading_start) - 1
    sd_offset, _, weight_offset = locate_prior_arrays(sizes)
    rows = sum_pairs(log_table, pairs)
    errors = SampledErrors(
        np.zeros(slot_count),
        np.zeros(slot_count),
        np.zeros((slot_count, factor_count)),
        np.zeros((slot_count, factor_count, factor_count)),
        np.zeros(rows.shape),
        np.zeros(len(prior)),
    )
    capacity, log_likelihood = max(sample_counts.max(), 2), np.empty(len(nodes))
    z, by_sample = np.empty((factor_count, capacity)), np.empty((4, capacity))
    by_block = np.empty((3, block_count, capacity))
    for slot in range(slot_count):
        count = sample_counts[slot]
        if not count:
            continue
        normal, exact, control = by_sample[0][:count], by_sample[1][:count], by_sample[2][:count]
        difference = by_sample[3][:count]
        _draw_normal(points, shifts[slot], posterior.mean[slot], cholesky_factors[slot], z, normal, exact)
        for s in range(count):
            exact[s], control[s] = normal[s], normal[s]
        first_segment = (slot - slot % LANE_COUNT) * block_count + slot % LANE_COUNT
        for block in range(block_count):
            segment = first_segment + block * LANE_COUNT
            if start[segment] == start[segment + 1]:
                continue
            ability, ratio, score = by_block[0, block][:count], by_block[1, block], by_block[2, block]
            ability[:], mean = 0.0, 0.0
            for factor in loaded_factors[loading_start[block] : loading_start[block + 1]]:
                index, block_weight = (
                    covariate[slot] * factor_count + factor,
                    prior[weight_offset + block * factor_count + factor],
                )
                offset, loading = block_weight * prior[index], block_weight * prior[sd_offset + index]
                mean += offset + loading * posterior.mean[slot, factor]
                _add_multiple(ability, offset, loading, z[factor])
            log_likelihood[:] = 0.0
            for row in factors[start[segment] : start[segment + 1]]:
                _add_multiple(log_likelihood, 0.0, 1.0, rows[row])
            _compute_ratios(log_likelihood, nodes, posterior.sites[slot, block], mean, ability, ratio, score)
            for s in range(count):
                exact[s] *= ratio[s]
                control[s] += normal[s] * (ratio[s] - 1)

        first, second, half = 0.0, 0.0, count // 2
        for s in range(half):
            first, second = first + (exact[s] - control[s]), second + (exact[half + s] - control[half + s])
        likelihood_ratio = max(1 + first + second, _MIN_LIKELIHOOD_RATIO)
        errors.loglik[slot] = math.log(likelihood_ratio)
        errors.loglik_error[slot] = (first - second) / likelihood_ratio
        for s in range(count):
            exact[s] /= likelihood_ratio
            difference[s] = exact[s] - control[s]
        _centre_weights(difference, normal)
        for j in range(factor_count):
            errors.mean[slot, j] = _sum_products(difference, z[j])
            for s in range(count):
                control[s] = difference[s] * (z[j, s] - posterior.mean[slot, j])
            for k in range(j + 1):
                moment = _sum_products(control, z[k]) - errors.mean[slot, j] * posterior.mean[slot, k]
                errors.covariance[slot, j, k] = errors.covariance[slot, k, j] = moment

        for block in range(block_count):
            segment = first_segment + block * LANE_COUNT
            if start[segment] == start[segment + 1]:
                continue
            ability, ratio, score = by_block[0, block][:count], by_block[1, block], by_block[2, block]
            for s in range(count):
                difference[s] = exact[s] - normal[s] * ratio[s]
            _centre_weights(difference, normal)
            _scatter_to_nodes(ability, difference, nodes, log_likelihood)
            for row in factors[start[segment] : start[segment + 1]]:
                _add_multiple(errors.table_gradient[row], 0.0, weight[slot], log_likelihood)
            total = 0.0
            for s in range(count):
                difference[s] *= score[s]
                total += difference[s]
            for factor in loaded_factors[loading_start[block] : loading_start[block + 1]]:
                scores = total, _sum_products(difference, z[factor])
                add_loading_gradient(plan, prior, (slot, block, factor), scores, errors.prior_gradient)
    for k in range(len(pairs) - 1, -1, -1):
        for row in pairs[k]:
            _add_multiple(errors.table_gradient[row], 0.0, 1.0, errors.table_gradient[len(log_table) + k])
    # numba crashes if Ctrl-C is pending while it returns a named tuple to Python.
    return errors[:]


@compile_helper()
def _add_multiple(target: np.ndarray, offset: float, factor: float, values: np.ndarray) -> None:
    for index in range(len(target)):
        target[index] += offset + factor * values[index]


@compile_helper(fastmath={"reassoc", "contract"})
def _sum_products(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@compile_helper(fastmath={"reassoc"})
def _centre_weights(difference: np.ndarray, normal: np.ndarray) -> None:
    """Subtract the multiple of `normal` that makes the sum 0, which is its expectation."""
    total, normal_total = 0.0, 0.0
    for index in range(len(difference)):
        total, normal_total = total + difference[index], normal_total + normal[index]
    _add_multiple(difference, 0.0, -total / normal_total, normal)


@compile_helper(fastmath=False)
def _draw_normal(
    points: np.ndarray,
    shifts: np.ndarray,
    mean: np.ndarray,
    cholesky_factor: np.ndarray,
    z: np.ndarray,
    weights: np.ndarray,
    exponents: np.ndarray,
) -> None:
    """Store two independent halves of samples `z`, and their `weights`, which sum to about 1.

    The standardised samples are logistic, as the exact posterior's tails are heavier than the normal's. In
    many dimensions, a larger scale would make the weights too variable.
    """
    count, factor_count = len(weights), len(mean)
    half, scale = count // 2, 0.56 + 0.5 / (factor_count + 1)
    for s in range(count):
        weights[s], exponents[s] = 1 / count, 0.0
    for j in range(factor_count):
        row, row_points = z[j], points[j]
        for part in range(2):
            part_row, shift = row[part * half :], shifts[part, j]
            for s in range(half):
                part_row[s] = (np.int32(row_points[s] ^ shift) + 0.5) * 2.0**-_POINT_BITS
        for s in range(count):
            weights[s] *= scale / math.sqrt(2 * math.pi) / (row[s] * (1 - row[s]))
        for s in range(count):
            row[s] = scale * log(row[s] / (1 - row[s]))
        for s in range(count):
            exponents[s] -= row[s] ** 2 / 2
    for s in range(count):
        weights[s] *= exp(exponents[s])
    for j in range(factor_count - 1, -1, -1):
        row = z[j][:count]
        for s in range(count):
            row[s] = mean[j] + cholesky_factor[j, j] * row[s]
        for k in range(j):
            _add_multiple(row, 0.0, cholesky_factor[j, k], z[k])


@compile_helper(forceinline=True, fastmath=False)
def _locate_ability(nodes: np.ndarray, inverse_spacing: float, ability: float) -> tuple[int, float, bool]:
    """Return the first of four adjacent nodes, the distance from the second, and a flag for the range."""
    position = (ability - nodes[0]) * inverse_spacing
    is_inside = (position >= -0.5) & (position <= len(nodes) - 0.5)
    index = min(max(int(position if is_inside else 1.0) - 1, 0), len(nodes) - 4)
    return index, position - index - 1, is_inside


@compile_helper(fastmath=False)
def _compute_ratios(
    log_likelihood: np.ndarray,
    nodes: np.ndarray,
    site: np.ndarray,
    mean: float,
    ability: np.ndarray,
    ratio: np.ndarray,
    score: np.ndarray,
) -> None:
    """Store the tilted density over the normal one, and the score, from a cubic through `log_likelihood`."""
    precision, site_score, inverse_spacing = site[0], site[1] - site[0] * mean, 1 / (nodes[1] - nodes[0])
    for s in range(len(ability)):
        index, t, is_inside = _locate_ability(nodes, inverse_spacing, ability[s])
        values = log_likelihood[np.uintp(index) :]
        quadratic = (values[0] + values[2]) * 0.5 - values[1]
        cubic = (values[3] - values[0]) * (1 / 6) + (values[1] - values[2]) * 0.5
        linear, distance = values[2] - values[1] - quadratic - cubic, ability[s] - mean
        exponent = values[1] + t * (linear + t * (quadratic + t * cubic))
        exponent += distance * (precision * distance * 0.5 - site_score) - site[2]
        ratio[s] = exponent if is_inside else -np.inf
        score[s] = (linear + t * (2 * quadratic + 3 * t * cubic)) * inverse_spacing if is_inside else 0.0
    for s in range(len(ability)):
        ratio[s] = exp(ratio[s])


@compile_helper(fastmath=False)
def _scatter_to_nodes(ability: np.ndarray, weights: np.ndarray, nodes: np.ndarray, out: np.ndarray) -> None:
    """Store the transpose of the cubic interpolation, applied to `weights`."""
    inverse_spacing = 1 / (nodes[1] - nodes[0])
    for q in range(len(out)):
        out[q] = 0.0
    for s in range(len(ability)):
        index, t, is_inside = _locate_ability(nodes, inverse_spacing, ability[s])
        if is_inside:
            values = out[np.uintp(index) :]
            outer, inner = weights[s] * t * (t - 1) * (1 / 6), weights[s] * (t + 1) * (t - 2) * 0.5
            values[0] -= outer * (t - 2)
            values[1] += inner * (t - 1)
            values[2] -= inner * t
            values[3] += outer * (t + 1)
