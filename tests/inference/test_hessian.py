"""Normal approximations and whitening factors, against dense matrix inverses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg

from bayesirt.inference.hessian import MAX_SD, build_normal_approximation, compute_whitening_factor
from tests.inference.problems import compute_covariance, make_precision

PRECISION = make_precision(0, np.logspace(0, 3, 5))


def test_covariance_is_the_inverse_for_badly_scaled_coordinates():
    scale = np.outer(*[np.logspace(-1, 6, 5)] * 2)
    normal = build_normal_approximation(np.zeros(5), PRECISION * scale, np.zeros(5, bool))
    assert_allclose(compute_covariance(normal) * scale, linalg.inv(PRECISION), atol=1e-10)


def test_covariance_is_conditional_on_active_bounds():
    on_bound = np.array([True, True, False, False, False])
    normal = build_normal_approximation(np.zeros(5), PRECISION, on_bound)
    expected = linalg.block_diag(np.zeros((2, 2)), linalg.inv(PRECISION[2:, 2:]))
    assert_array_equal(normal.is_fixed, on_bound)
    assert_allclose(compute_covariance(normal), expected, atol=1e-10)


@pytest.mark.parametrize(
    "unidentified_block",
    [np.zeros((2, 2)), np.ones((2, 2)), [[1, 2], [2, 1]], [[1, 1 - MAX_SD**-2 / 4], [1 - MAX_SD**-2 / 4, 1]]],
    ids=["zero", "singular", "indefinite", "sd_above_maximum"],
)
def test_only_unidentified_coordinates_have_zero_variance(unidentified_block):
    precision = linalg.block_diag(unidentified_block, PRECISION)
    normal = build_normal_approximation(np.zeros(7), precision, np.zeros(7, bool))
    expected = linalg.block_diag(np.zeros((2, 2)), linalg.inv(PRECISION))
    assert_array_equal(normal.is_fixed, np.arange(7) < 2)
    assert_allclose(compute_covariance(normal), expected, atol=1e-10)


def test_whitening_factor_is_the_sd_times_the_square_root_of_the_correlation():
    precisions = np.stack([make_precision(seed, np.logspace(0, 3, 5)) for seed in range(3)])
    for factor, covariance in zip(compute_whitening_factor(precisions), linalg.inv(precisions), strict=True):
        sd = np.sqrt(np.diag(covariance))
        assert_allclose(factor, sd[:, None] * linalg.sqrtm(covariance / np.outer(sd, sd)), atol=1e-10)


def test_whitening_factor_uses_absolute_eigenvalues():
    factor = compute_whitening_factor(np.array([[1.0, 2], [2, 1]]))
    assert_allclose(factor @ factor.T, linalg.inv([[2, 1], [1, 2]]))


@pytest.mark.parametrize("entry", [0.0, 1.0])
def test_whitening_factor_of_a_singular_precision_has_full_rank(entry):
    assert np.linalg.matrix_rank(compute_whitening_factor(np.full((3, 3), entry))) == 3
