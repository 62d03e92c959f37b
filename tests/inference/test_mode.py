"""The optimisers, on log densities whose modes are known in closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize

from bayesirt.inference.blocks import BlockStructure
from bayesirt.inference.mode import (
    estimate_hessian_diagonal,
    find_approximate_mode,
    find_low_rank_mode,
    find_mode,
)
from tests.inference.problems import (
    NumpyDensity,
    compute_covariance,
    compute_sd,
    make_block_precision,
    make_blocks,
    make_normal_density,
    make_precision,
)

ROSENBROCK = NumpyDensity(lambda point: (-optimize.rosen(point), -optimize.rosen_der(point)))


@pytest.fixture(params=["dense", "low_rank"])
def maximise_density(request):
    if request.param == "dense":
        return find_mode
    return lambda density, start, bounds=None: find_low_rank_mode(
        density, start, make_blocks([len(start)]), bounds
    )


@pytest.mark.parametrize("seed", range(3))
def test_ill_conditioned_quadratic(maximise_density, seed):
    mean, precision = np.linspace(-2, 2, 10), make_precision(seed, np.logspace(0, 5, 10))
    mode = maximise_density(make_normal_density(mean, precision), np.zeros(10))
    assert mode.converged and not mode.on_bound.any()
    assert mode.value == pytest.approx(0, abs=1e-6)
    assert_allclose(mode.point, mean, atol=1e-3)
    assert_allclose(compute_covariance(mode.normal), linalg.inv(precision), atol=1e-4)
    assert_allclose(compute_covariance(mode.whitening), linalg.inv(precision), atol=1e-4)


def test_coordinates_whose_scales_differ_by_a_factor_of_10000(maximise_density):
    sd = np.logspace(-3, 1, 8)
    precision = make_precision(0, np.linspace(1, 5, 8)) / np.outer(sd, sd)
    mode = maximise_density(make_normal_density(3 * sd, precision), np.zeros(8))
    assert_allclose(mode.point / sd, 3, atol=1e-3)
    assert_allclose(mode.normal.sd, compute_sd(precision), rtol=1e-3)


# The Hessian is indefinite at (0, 1).
@pytest.mark.parametrize("start", [(-1.2, 1.0), (0.0, 1.0), (3.0, -3.0)])
def test_rosenbrock_function(maximise_density, start):
    mode = maximise_density(ROSENBROCK, np.array(start))
    assert mode.converged
    assert_allclose(mode.point, 1, atol=2e-3)
    assert_allclose(mode.normal.sd, compute_sd([[802, -400], [-400, 200]]), rtol=0.02)


@pytest.mark.parametrize("sign", [1, -1], ids=["upper", "lower"])
def test_mode_on_a_bound_is_the_conditional_mean(maximise_density, sign):
    mean, precision = sign * np.linspace(2, -2, 10), make_precision(1, np.linspace(5, 100, 10))
    bounds = np.full(10, -np.inf), np.full(10, np.inf)
    bounds[0][0], bounds[1][0] = -1, 1
    unbounded_density = make_normal_density(mean, precision)

    def evaluate_density(point):
        assert abs(point[0]) <= 1 + 1e-12
        return unbounded_density(point)

    mode = maximise_density(NumpyDensity(evaluate_density), np.zeros(10), bounds)
    expected = mean[1:] - linalg.solve(precision[1:, 1:], precision[1:, 0] * (sign - mean[0]))
    assert mode.converged and mode.point[0] == sign
    assert_array_equal(mode.on_bound, np.arange(10) == 0)
    assert_allclose(mode.point[1:], expected, atol=1e-3)
    assert_allclose(mode.normal.sd, [0, *compute_sd(precision[1:, 1:])], rtol=1e-3)


def test_start_on_inactive_bounds(maximise_density):
    mean, precision = np.array([0.3, 0.6]), np.array([[20.0, 5], [5, 10]])
    bounds = np.zeros(2), np.ones(2)
    mode = maximise_density(make_normal_density(mean, precision), np.array([0.0, 1.0]), bounds)
    assert not mode.on_bound.any()
    assert_allclose(mode.point, mean, atol=1e-3)


def test_every_coordinate_on_a_bound(maximise_density):
    density = make_normal_density(np.array([3.0, -3.0]), np.eye(2))
    mode = maximise_density(density, np.zeros(2), (-np.ones(2), np.ones(2)))
    assert mode.converged and mode.on_bound.all()
    assert_array_equal(mode.point, [1, -1])
    assert_array_equal(mode.normal.sd, 0)


def test_unidentified_coordinates_have_zero_variance(maximise_density):
    # The density depends on the first two coordinates only through their sum.
    precision = linalg.block_diag(np.full((2, 2), 9.0), 4.0)
    mode = maximise_density(make_normal_density(np.array([1.0, 2, 3]), precision), np.zeros(3))
    assert mode.converged
    assert_allclose([mode.point[:2].sum(), mode.point[2]], 3, atol=1e-3)
    assert_allclose(mode.normal.sd, [0, 0, 0.5], rtol=1e-3)


def test_line_search_backtracks_from_a_non_finite_density(maximise_density):
    def evaluate_gamma_density(point):
        if (point <= 0).any():
            return np.nan, np.full(2, np.nan)
        return np.sum(4 * np.log(point) - 10 * point), 4 / point - 10

    mode = maximise_density(NumpyDensity(evaluate_gamma_density), np.array([3.0, 0.9]))
    assert mode.converged
    assert_allclose(mode.point, 0.4, atol=1e-3)
    assert_allclose(mode.normal.sd, 0.2, rtol=0.01)


def test_density_without_a_maximum_does_not_converge():
    assert not find_mode(NumpyDensity(lambda point: (point.sum(), np.ones(1))), np.zeros(1)).converged


def test_low_rank_mode_with_many_blocks():
    block_sizes = [2, 3] * 40
    mean, precision = np.linspace(-2, 2, 200), make_block_precision(0, block_sizes, [0.02, 0.3, 3])
    mode = find_low_rank_mode(make_normal_density(mean, precision), np.zeros(200), make_blocks(block_sizes))
    assert mode.converged and mode.precision.size == 0
    assert_allclose(mode.normal.centre, mean, atol=1e-3)
    # Whitened eigenvalues within 0.15 of 1 get no low-rank term, which permits SD errors of about 7%.
    assert_allclose(mode.normal.sd, compute_sd(precision), rtol=0.05)


def test_approximate_mode_preconditions_badly_scaled_coordinates():
    density = make_normal_density(np.ones(40), np.diag(np.logspace(0, 8, 40)))
    bounds = np.full(40, -np.inf), np.where(np.arange(40) % 5 == 0, 0.7, np.inf)
    point = find_approximate_mode(density, np.zeros(40), lambda: make_blocks([1] * 40), bounds)
    assert_array_equal(point[::5], 0.7)
    assert_allclose(point, np.minimum(1, bounds[1]), atol=1e-3)


def test_approximate_mode_requests_no_blocks_for_a_well_conditioned_density():
    density = make_normal_density(np.ones(5), make_precision(0, np.linspace(10, 20, 5)))
    point = find_approximate_mode(density, np.zeros(5), lambda: pytest.fail("get_blocks was called"))
    assert_allclose(point, 1, atol=0.01)


def test_hessian_diagonal_is_in_the_order_of_the_coordinates():
    precision = make_precision(0, np.linspace(1, 50, 7))
    blocks = BlockStructure(np.array([0, 1, 2, 0, 1, 3, 1]), np.array([0, 0, 0, 1, 1, 2, 3]))
    diagonal = estimate_hessian_diagonal(make_normal_density(np.zeros(7), precision), np.ones(7), blocks)
    assert_allclose(diagonal, np.diag(precision), rtol=1e-6)


def test_hessian_ignores_a_tiny_jump_in_the_gradient():
    precision = np.array([[4.0, 1], [1, 3]])

    class JumpingDensity:
        def __call__(self, x):
            return -x @ precision @ x / 2, -precision @ x + 5e-6 * (x[0] > 5e-7)

        def evaluate_batch(self, points):
            return [np.array(values) for values in zip(*map(self, points), strict=True)]

    assert_allclose(find_mode(JumpingDensity(), np.zeros(2)).precision, precision, atol=0.06)
