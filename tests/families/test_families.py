"""Each curve against its formula, and each change of coordinates against its numerical Jacobian."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import expit

import bayesirt as birt
from bayesirt._backend import compile_graph
from bayesirt.families import family_named

THETA = np.linspace(-4, 4, 17)
A, B, C, D, Q, DELTA, ALPHA1, ALPHA2 = 1.3, -0.4, 0.2, 0.1, -0.15, 0.7, 0.4, -0.3
VALUES = {
    "slope": A,
    "intercept": B,
    "guessing": C,
    "slipping": D,
    "quadratic": Q,
    "heterogeneity": DELTA,
    "alpha1": ALPHA1,
    "alpha2": ALPHA2,
}
ETA = A * THETA + B
STUKEL = np.where(ETA >= 0, np.expm1(ALPHA1 * ETA) / ALPHA1, np.log1p(-ALPHA2 * np.abs(ETA)) / ALPHA2)
FORMULAS = {
    "1PL": expit(ETA),
    "1PCL": 1 - np.exp(-np.exp(ETA)),
    "1PLL": np.exp(-np.exp(-ETA)),
    "1PGL": expit(STUKEL),
    "2PL": expit(ETA),
    "4PGL": expit(STUKEL),
    "3PL": C + (1 - C) * expit(ETA),
    "4PL": C + (1 - C - D) * expit(ETA),
    "3PLQ": expit(ETA + Q * THETA**2),
    "4PLQ": C + (1 - C) * expit(ETA + Q * THETA**2),
    "3PLRH": expit(ETA * np.sqrt(1 + np.exp(-DELTA * THETA))),
}


@pytest.mark.parametrize("name", birt.FAMILIES)
def test_curves_and_their_derivatives(name):
    def evaluate_curve(theta, order=0):
        return family_named(name).compute_log_probabilities(
            theta[None], {key: [value] for key, value in VALUES.items()}, order
        )

    log_p, first_derivative, second_derivative = evaluate_curve(THETA, 2)
    np.testing.assert_allclose(np.exp(log_p[:, 0]), [1 - FORMULAS[name], FORMULAS[name]], atol=1e-12)
    (log_p_above, derivative_above), (log_p_below, derivative_below) = (
        evaluate_curve(THETA + 1e-5, 1),
        evaluate_curve(THETA - 1e-5, 1),
    )
    np.testing.assert_allclose(first_derivative, (log_p_above - log_p_below) / 2e-5, rtol=1e-5, atol=1e-8)
    np.testing.assert_allclose(
        second_derivative, (derivative_above - derivative_below) / 2e-5, rtol=1e-5, atol=1e-8
    )
    assert np.isfinite(evaluate_curve(np.array([-300.0, 300.0]), 2)).all()


@pytest.mark.parametrize("name", ["3PL", "4PL", "4PLQ", "3PLRH", "4PGL"])
def test_log_jacobians(name):
    family = family_named(name).monotone or family_named(name)
    x, names = pt.dvector("x"), family.parameters
    _, constants = family.coordinates.initialize(np.array([1.2]), np.array([0.3]), np.array([0.1]))
    coordinates = {key: x[k : k + 1] for k, key in enumerate(names)}
    constants = {key: pt.as_tensor(value) for key, value in constants.items()}
    natural, log_jacobian = family.coordinates.to_natural(
        coordinates, dict.fromkeys(names, pt.ones(1)), constants
    )
    function = compile_graph([x], [pt.concatenate([natural[key] for key in names]), log_jacobian])
    for point in np.random.default_rng(0).normal(0, 0.8, (5, len(names))):
        jacobian = [
            (function(point + step)[0] - function(point - step)[0]) / 2e-6
            for step in 1e-6 * np.eye(len(names))
        ]
        assert function(point)[1].item() == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-6)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: birt.Prior("Lognormal"), "Did you mean 'LogNormal'"),
        (lambda: birt.Prior("Normal", sd=1), "no argument 'sd'"),
        (lambda: birt.Prior("Normal", mu="0"), "finite number"),
        (lambda: family_named("2-PL"), "Did you mean '2PL'"),
        (
            lambda: birt.Family("custom", lambda theta, rate: pm.math.sigmoid(rate * theta)),
            "needs a prior for 'rate'",
        ),
        (lambda: birt.Family("custom", lambda theta, sd: theta), "uses the reserved parameter name 'sd'"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(construct, message):
    with pytest.raises(birt.ModelError, match=message):
        construct()
