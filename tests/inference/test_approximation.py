"""ADVI and the importance sampling diagnostic, on targets whose best normal approximation is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

from bayesirt.inference.approximation import check_approximation, fit_advi
from bayesirt.inference.block_low_rank import approximate_block_low_rank
from bayesirt.inference.normal import BlockLowRankNormal, Normal
from tests.inference.problems import (
    NumpyDensity,
    compute_covariance,
    compute_sd,
    make_block_precision,
    make_blocks,
    make_normal_density,
    make_precision,
)

MEAN, PRECISION = np.linspace(-1, 1, 4), make_precision(0, [0.5, 1, 4, 10])
DENSITY, FACTOR = make_normal_density(MEAN, PRECISION), np.linalg.cholesky(linalg.inv(PRECISION))


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


def test_full_rank_advi_recovers_a_normal_target(rng):
    normal = fit_advi(DENSITY, Normal(np.zeros(4), np.eye(4)), rng, progressbar=False)
    assert_allclose(normal.centre, MEAN, atol=0.01)
    assert_allclose(compute_covariance(normal), linalg.inv(PRECISION), atol=0.01)


def test_advi_maximises_the_elbo_of_a_skewed_target(rng):
    # For the log density 5 x - exp(x), the optimum has variance 1 / 5 and mean log(5) - 1 / 10.
    density = NumpyDensity(lambda point: (np.sum(5 * point - np.exp(point)), 5 - np.exp(point)))
    normal = fit_advi(density, Normal(np.log([5.0]), np.eye(1)), rng, progressbar=False)
    assert_allclose(normal.centre, np.log(5) - 0.1, atol=0.02)
    assert_allclose(normal.sd, 5**-0.5, rtol=0.03)


def test_low_rank_advi_corrects_the_location_and_scale(rng):
    precision = make_block_precision(0, [2] * 20, [0.1])
    sd = compute_sd(precision)
    start = approximate_block_low_rank(sd, 3 * precision, make_blocks([2] * 20))
    normal = fit_advi(make_normal_density(np.zeros(40), precision), start, rng, progressbar=False)
    assert isinstance(normal, BlockLowRankNormal)
    assert_allclose(normal.centre / sd, 0, atol=0.01)
    assert_allclose(normal.sd, sd, rtol=0.03)


@pytest.mark.parametrize("scale", [1.0, 1.02])
def test_accurate_approximation_passes(rng, scale):
    assert check_approximation(DENSITY, Normal(MEAN, scale * FACTOR), rng)[1] is None


def test_gradient_error_identifies_the_inaccurate_coordinate(rng):
    # A shift of 5 SDs gives a constant gradient error of 5.
    density = make_normal_density(np.array([0, 10.0, 0]), np.eye(3) / 4)
    pareto_k, gradient_error = check_approximation(density, Normal(np.zeros(3), 2 * np.eye(3)), rng)
    assert pareto_k > 0.7
    assert_allclose(gradient_error, [0, 5, 0], atol=1e-10)
