"""The two quadrature rules over several abilities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesirt as birt
from bayesirt.estimation import Objective
from bayesirt.estimation.estimators import select_estimator
from bayesirt.estimation.joint import Joint
from bayesirt.estimation.node_placement import NodePlacement
from bayesirt.parameters import StartingPoint
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from bayesirt.quadrature.normal_nodes import get_normal_nodes
from bayesirt.quadrature.two_tier import TwoTier
from tests.dimensions.simulation import build_exchangeable_matrix, build_model, fit_model, simulate_frame

FRAME, DIMENSIONS, _ = simulate_frame(
    1, 200, 3, build_exchangeable_matrix(3, 0.5), polytomous=[4], missing_rate=0.2
)


def test_nodes_integrate_a_normal_density():
    nodes, log_weights = get_normal_nodes(5**-0.5, 21)
    (weights,) = np.exp(log_weights)
    assert len(weights) == pytest.approx(21, abs=2)
    assert weights @ nodes**2 == pytest.approx(1, abs=1e-12)
    assert weights @ np.exp(-((2 * nodes - 1) ** 2) / 2) == pytest.approx(np.exp(-0.1) / 5**0.5, rel=1e-4)


@pytest.mark.parametrize(
    ("structure", "options", "is_two_tier"),
    [
        ("correlated", {}, False),
        ("nested", {}, False),
        ("testlet", {}, False),
        ("bifactor", {}, True),
        ("higher-order", {}, True),
        ("higher-order", {"fixed": {"mean": 0.5}}, False),
    ],
)
def test_structure_selects_the_rule_and_the_estimator(structure, options, is_two_tier):
    model = build_model(FRAME, DIMENSIONS, structure, **options)
    assert type(model.quadrature) is (TwoTier if is_two_tier else ExpectationPropagation)
    assert type(select_estimator(model)) is (NodePlacement if is_two_tier else Joint)


@pytest.mark.parametrize(
    ("structure", "dimensions"), [("bifactor", {"a": "a*", "b": "b*"}), ("higher-order", DIMENSIONS)]
)
def test_two_tier_agrees_with_expectation_propagation(structure, dimensions):
    model = build_model(FRAME, dimensions, structure)
    start = StartingPoint({"slope": np.linspace(0.7, 1.6, 9), "loading": np.array([0.8, 0.4, 0.6])})
    objective = Objective(model, "ml", model.quadrature, start)
    point = objective.density.start
    integrand = model.build_integrand(objective.evaluate_outputs(point))
    rules = (
        model.quadrature.with_size(2000).place_nodes(integrand),
        ExpectationPropagation(birt.Grid(-8, 8, 80), 2**14, integrand),
    )
    for method in ("compute_loglik", "compute_posterior_moments"):
        assert_allclose(*(getattr(rule, method)(integrand) for rule in rules), atol=3e-4)
    assert_allclose(
        *(np.append(*objective.with_quadrature(rule).density(point)) for rule in rules), atol=3e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("structure", "attribute"), [("correlated", "block_grid"), ("higher-order", "node_placement")]
)
def test_a_fit_without_recorded_nodes_places_them_at_its_estimates(structure, attribute):
    fit = fit_model(FRAME, DIMENSIONS, structure, method="map", nodes=300)
    assert fit.grid is None
    assert fit.idata.attrs.get("sample_count", fit.idata.attrs["node_count"]) == 300
    idata = fit.idata.copy()
    del idata.attrs[attribute]
    actual, expected = (
        fit.model.compute_pattern_loglik(fit.get_draw(0), rule)
        for rule in (birt.Fit(fit.model, idata).quadrature, fit.quadrature)
    )
    assert_allclose(actual, expected, atol=1e-3)


def test_two_tier_rule_reports_an_error_that_varies_between_draws():
    frame, dimensions, _ = simulate_frame(2, 500, 8, np.eye(3))
    model = build_model(frame, dimensions, "higher-order", fixed={"intercept": 0, "loading": 0.1})
    values = model.draw_prior((), np.random.default_rng(1))
    integrands = [model.build_integrand(values | {"slope": np.full(24, slope)}) for slope in (0.5, 2.0)]
    assert "Pass nodes=64" in model.quadrature.with_size(16).check_draws(integrands)[0]
    assert not model.quadrature.with_size(8000).check_draws(integrands)


def test_expectation_propagation_reports_an_error_that_its_correction_misses():
    frame, dimensions, _ = simulate_frame(2, 5000, 3, build_exchangeable_matrix(3, 0.9))
    model = build_model(frame, dimensions, fixed={"intercept": 0, "correlation": 0.9})
    values = model.draw_prior((), np.random.default_rng(1))
    centre, near, far = (
        model.build_integrand(values | {"slope": np.full(9, slope)}) for slope in (1, 1.1, 4.0)
    )
    rule = ExpectationPropagation(birt.Grid(-6, 6, 80), centre=centre)
    assert not rule.check_draws([centre, near])
    assert "varies by" in rule.check_draws([centre, far])[0]
