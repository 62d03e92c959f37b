"""The vectorised functions against NumPy's and SciPy's, and the native function that uses them."""

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.special import expit

from bayesirt._backend import elementary
from bayesirt._backend.native import Affine, NativeDensity

RNG = np.random.default_rng(0)
EDGE_CASES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 5e-324, 1e-310, 1e308, -1e308]
WIDE_RANGE_INPUTS = np.concatenate(
    [RNG.uniform(-708, 708, 5000), RNG.normal(size=5000), 10 ** RNG.uniform(-300, 0, 2000)]
)
POSITIVE_INPUTS = np.concatenate([10 ** RNG.uniform(-320, 308, 5000), 1 + RNG.normal(size=5000) / 100])


@pytest.mark.parametrize(
    ("name", "reference", "points"),
    [
        ("exp", np.exp, WIDE_RANGE_INPUTS),
        ("log", np.log, POSITIVE_INPUTS),
        ("log1p", np.log1p, np.append(POSITIVE_INPUTS, -(RNG.random(1000) ** 9))),
        ("softplus", lambda x: np.logaddexp(0, x), WIDE_RANGE_INPUTS),
        ("sigmoid", expit, WIDE_RANGE_INPUTS),
    ],
)
def test_values_are_within_a_few_units_in_the_last_place(name, reference, points):
    function, points = getattr(elementary, name), np.append(points, EDGE_CASES)
    with np.errstate(all="ignore"):
        actual = numba.vectorize(["f8(f8)"])(lambda x: function(x))(points)
        np.testing.assert_allclose(actual, reference(points), rtol=3 * np.finfo(float).eps, atol=1e-323)


def test_native_density_applies_the_affine_transform_and_reports_errors():
    x, data = pt.dvector("x"), pytensor.shared(np.ones((2, 3)), "data")
    value = pt.softplus(data * x).sum()
    native = NativeDensity([x], [value, pt.grad(value, x)])
    table, (centre, z, weights), (left, right) = (
        RNG.normal(size=(5, 4)),
        RNG.normal(size=(3, 4)),
        RNG.normal(size=(2, 2, 4)),
    )
    transform = left.T @ right
    transform[[0, 1, 2, 2], [0, 3, 2, 1]] += weights
    affine = Affine(centre, np.array([0, 1, 2, 2]), np.array([0, 3, 2, 1]), weights, left, right)
    actual, gradient = native.bind_data({"data": table}, [4], affine)(z)
    logits = table * (centre + transform @ z)
    assert actual == pytest.approx(np.logaddexp(0, logits).sum())
    np.testing.assert_allclose(gradient, (table * expit(logits)).sum(axis=0) @ transform)
    with pytest.raises(ValueError, match="broadcast"):
        native.bind_data({"data": table}, [3])
