"""The spline between knots."""

import numpy as np
import pytest

from bayesirt.likelihood.interpolation import interpolate_rows


@pytest.mark.parametrize("row_count", [3, 40], ids=["direct", "by_matrix"])
def test_polynomials_are_reproduced_and_constant_beyond_the_knots(row_count):
    coefficients = np.random.default_rng(0).normal(size=(8, row_count))
    knots, nodes = np.sinh(np.linspace(-1, 1, 16)), np.linspace(-1.5, 1.5, 31)
    values, expected = (
        np.polynomial.polynomial.polyval(x, coefficients) for x in (knots, nodes.clip(knots[0], knots[-1]))
    )
    np.testing.assert_allclose(interpolate_rows(values, knots, nodes), expected, atol=1e-9)
