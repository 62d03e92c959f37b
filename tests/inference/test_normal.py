"""Both representations of a normal distribution, against dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse

from bayesirt.inference.normal import BlockLowRankNormal, Normal

# `SIZE` exceeds the column count of one chunk in `BlockLowRankNormal.variances`.
SIZE = 150
_rng = np.random.default_rng(0)
CENTRE, Z = _rng.normal(size=SIZE), _rng.normal(size=(4, SIZE))
BLOCK_FACTOR = linalg.block_diag(*(np.eye(3) + _rng.uniform(-0.2, 0.2, (SIZE // 3, 3, 3))))
LEFT, RIGHT = _rng.normal(0, 0.1, (2, 2, SIZE))
FACTOR = BLOCK_FACTOR + LEFT.T @ RIGHT
COVARIANCE = FACTOR @ FACTOR.T
LOW_RANK_NORMAL = BlockLowRankNormal(CENTRE, sparse.csr_array(BLOCK_FACTOR), LEFT, RIGHT, np.zeros(2, bool))


@pytest.fixture(params=[Normal(CENTRE, FACTOR), LOW_RANK_NORMAL], ids=["dense", "low_rank"])
def normal(request):
    return request.param


def test_sd_and_covariance_factor(normal):
    assert normal.size == SIZE and not normal.is_fixed.any()
    assert_allclose(normal.covariance_factor, FACTOR)
    assert_allclose(normal.sd**2, np.diag(COVARIANCE))


@pytest.mark.parametrize("z", [Z[0], Z, Z.reshape(2, 2, SIZE)], ids=["vector", "matrix", "chains"])
def test_points_preserve_leading_axes(normal, z):
    assert_allclose(normal.transform_standard_normal(z), CENTRE + z @ FACTOR.T, strict=True)


def test_exact_gradient_whitens_to_negative_z_and_has_no_error(normal):
    gradients = linalg.solve(COVARIANCE, (CENTRE - normal.transform_standard_normal(Z)).T).T
    assert_allclose(normal.whiten_gradient(gradients), -Z, atol=1e-9)
    assert_allclose(normal.compute_gradient_error(gradients, Z), 0, atol=1e-9)


def test_affine_transform_composes_with_points(normal):
    matrix = sparse.diags_array([np.linspace(0.5, 2, SIZE), np.full(SIZE - 1, 0.3)], offsets=[0, 1]).tocsr()
    assert_allclose(
        normal.apply_affine_transform(Z[0], matrix).transform_standard_normal(Z),
        normal.transform_standard_normal(Z[0] + Z @ matrix.T),
    )


def test_delta_method_variances(normal):
    compute_variances = normal.compute_variances(
        lambda points: {"linear": points @ Z.T, "exponential": np.exp(points)}
    )
    assert_allclose(compute_variances["linear"], np.diag(Z @ COVARIANCE @ Z.T), rtol=1e-6)
    assert_allclose(compute_variances["exponential"], np.exp(2 * CENTRE) * np.diag(COVARIANCE), rtol=1e-5)


def test_fixed_coordinates_equal_the_centre():
    is_fixed = np.arange(SIZE) % 7 == 0
    normal = LOW_RANK_NORMAL.fix_coordinates(is_fixed)
    assert_array_equal(normal.is_fixed, is_fixed)
    assert_allclose(normal.transform_standard_normal(Z), np.where(is_fixed, CENTRE, CENTRE + Z @ FACTOR.T))


def test_outputs_that_mix_a_small_variable_need_no_step_in_every_coordinate():
    size, row_counts = 10_000, []
    colours, sd = (np.arange(size) < 5) * 1, np.linspace(1, 2, size)
    normal = BlockLowRankNormal(
        np.zeros(size), sparse.diags_array(sd).tocsr(), *np.empty((2, 0, size)), np.empty(0, bool), colours
    )

    def evaluate_outputs(points):
        row_counts.append(len(points))
        return {"all": points, "total": points[:, :5].sum(axis=1, keepdims=True)}

    variances = normal.compute_variances(evaluate_outputs)
    assert_allclose([*variances["all"], *variances["total"]], [*sd**2, sd[:5] @ sd[:5]])
    assert sum(row_counts) < size / 4


def test_offsets_are_standardised_despite_fixed_coordinates():
    factor = FACTOR * (np.arange(SIZE) % 7 > 0)[:, None]
    offsets = Z @ factor.T
    assert_allclose(Normal(CENTRE, factor).standardise_offsets(offsets), offsets @ linalg.pinv(factor).T)
