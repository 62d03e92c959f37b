"""The correction of a whitening by the draws."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import linalg

from bayesirt.inference.block_low_rank import approximate_block_low_rank
from bayesirt.inference.nuts import _inflate_covariance
from tests.inference.problems import compute_covariance, make_block_precision, make_blocks


def test_inflated_whitening_has_the_covariance_of_the_draws():
    sizes, rng = [1, 2, 3] * 3, np.random.default_rng(0)
    whitening = approximate_block_low_rank(np.ones(18), make_block_precision(0, sizes), make_blocks(sizes))
    covariance = linalg.inv(make_block_precision(0, sizes, [0.002, 0.05]))
    inflated = _inflate_covariance(whitening, rng.multivariate_normal(np.ones(18), covariance, (4, 2000)))
    assert len(inflated.left) == 2
    assert_allclose(linalg.eigvalsh(compute_covariance(inflated), covariance), 1, atol=0.15)
