"""Block diagonal plus low-rank approximations, against the dense precision and its inverse."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

from bayesirt.inference.block_low_rank import approximate_block_low_rank, estimate_block_low_rank
from tests.inference.problems import compute_covariance, compute_sd, make_block_precision, make_blocks

BLOCK_SIZES = [1, 2, 3, 4] * 30
BLOCKS, SIZE = make_blocks(BLOCK_SIZES), sum(BLOCK_SIZES)


def estimate_normal(precision, feasible_directions=0):
    return estimate_block_low_rank(
        np.zeros(SIZE),
        lambda vectors: vectors @ precision,
        BLOCKS,
        np.zeros(SIZE) + feasible_directions,
        BLOCKS.split_stacks(precision[BLOCKS.entry_indices]),
    )


@pytest.fixture(params=["dense", "lanczos"])
def build_normal(request):
    if request.param == "lanczos":
        return estimate_normal
    return lambda precision: approximate_block_low_rank(np.zeros(SIZE), precision, BLOCKS)


def test_block_diagonal_precision_is_inverted_exactly(build_normal):
    precision = make_block_precision(0, BLOCK_SIZES)
    normal = build_normal(precision)
    assert len(normal.left) == 0
    assert_allclose(compute_covariance(normal), linalg.inv(precision), atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_low_rank_terms_match_the_dense_inverse(build_normal, seed):
    precision = make_block_precision(seed, BLOCK_SIZES, [0.002, 0.3, 3])
    normal = build_normal(precision)
    assert len(normal.left) == 3 and not normal.is_singular.any()
    assert_allclose(normal.sd, compute_sd(precision), rtol=0.03)
    assert_allclose(
        linalg.eigvalsh(normal.covariance_factor.T @ precision @ normal.covariance_factor), 1, atol=0.15
    )


def test_coordinates_on_a_bound_are_excluded():
    precision = make_block_precision(0, BLOCK_SIZES, [0.02, 3])
    feasible_directions = np.resize([1, 0, 0, 0, -1, 0, 0], SIZE)
    normal, is_free = estimate_normal(precision, feasible_directions), feasible_directions == 0
    assert_array_equal(normal.is_fixed, ~is_free)
    assert_allclose(normal.sd[is_free], compute_sd(precision[np.ix_(is_free, is_free)]), rtol=0.03)


def test_singular_direction_fixes_only_its_coordinates():
    # Coordinates 0 and 10 are blocks of size 1, and only their sum is identified.
    precision = make_block_precision(0, BLOCK_SIZES)
    is_unidentified = np.isin(np.arange(SIZE), [0, 10])
    expected_sd = np.where(is_unidentified, 0, compute_sd(precision))
    precision[np.ix_(is_unidentified, is_unidentified)] = 50
    normal = estimate_normal(precision)
    assert normal.is_singular.sum() == 1
    assert_allclose(normal.fix_coordinates(np.zeros(SIZE, bool)).sd, expected_sd, rtol=1e-6)


def test_probe_count_is_independent_of_the_block_count():
    precision, probe_counts = make_block_precision(0, BLOCK_SIZES), []

    def multiply_precision(vectors):
        probe_counts.append(len(vectors))
        return vectors @ precision

    entries = BLOCKS.estimate_entries(multiply_precision, np.zeros(SIZE), colour_count=4)
    assert probe_counts == [4 * max(BLOCK_SIZES)]
    assert_allclose(entries, precision[BLOCKS.entry_indices])


def test_weak_coupling_of_large_blocks_keeps_the_variance_of_a_sum():
    """Each block's sum is coupled to the others', and only the eigenvector of their total is kept."""
    sums = np.kron(np.eye(8), np.full(30, 30**-0.5))
    precision, blocks = np.eye(240) - 0.1 * sums.T @ (1 - np.eye(8)) @ sums, make_blocks([30] * 8)
    covariance = compute_covariance(approximate_block_low_rank(np.zeros(240), precision, blocks))
    assert_allclose(sums @ covariance @ sums.T, sums @ linalg.inv(precision) @ sums.T, atol=0.015)
