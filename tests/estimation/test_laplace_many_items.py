"""Laplace's method without dense matrices in the items, against the dense method."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesirt as birt
from bayesirt.estimation import objective
from bayesirt.estimation.estimators import check_parameter_count
from bayesirt.estimation.laplace import effect_hessian, rasch
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid
from tests.estimation.multilevel_reference import get_errors, simulate_multilevel_frame
from tests.support import create_responses
from tests.variance.support import FIT_OPTIONS, simulate_school_frame


def evaluate_likelihood(model, grid):
    likelihood = rasch.RaschLikelihood(model, grid)
    level_values = np.random.default_rng(0).normal(0, 0.7, len(model.effects.random_effects.is_free))
    return likelihood.bind_parameters({model.distribution.sd: np.array([0.9])}, np.zeros(1))(level_values)


def assert_same_estimates(actual, expected, tolerance):
    """Compare the estimates in standard errors, and the standard errors by their ratio."""
    assert actual.criteria()["loglik"] == pytest.approx(expected.criteria()["loglik"], abs=0.02)
    for name, errors in get_errors(expected).items():
        has_error = errors > 1e-3
        assert_allclose(get_errors(actual)[name][has_error], errors[has_error], rtol=tolerance, err_msg=name)
        differences = (actual.point[name] - expected.point[name])[has_error]
        assert np.all(np.abs(differences) < tolerance * errors[has_error]), name


@pytest.mark.parametrize("school", ["school", None])
def test_deflated_precision_matches_the_dense_one(monkeypatch, school):
    data = create_responses(simulate_school_frame(0, 30, 20, 200, administration_rate=0.1))
    model, grid = birt.Crossed(data, school), birt.Grid(-7, 7, 48)
    sd = np.full(200 + 30 * bool(school), 0.8)
    sd[-5:] = 0
    expected = evaluate_likelihood(model, grid).compute_hessian().factorize_precision(sd)
    monkeypatch.setattr(rasch, "MAX_EXPLICIT_LEVEL_COUNT", 0)
    actual = evaluate_likelihood(model, grid).compute_hessian().factorize_precision(sd)
    assert type(actual._schur_complement) is not type(expected._schur_complement)
    assert actual.log_pivots.sum() == pytest.approx(expected.log_pivots.sum(), abs=0.02)
    assert_allclose(actual.compute_variances(), expected.compute_variances(), rtol=0.015)
    factor = actual.transform_standard_normal(np.eye(len(sd)))
    assert_allclose(np.sum(factor**2, axis=0), actual.compute_variances())
    assert_allclose(actual.solve_system(sd), sd @ factor.T @ factor, atol=1e-10)


def test_likelihood_at_knots_matches_that_at_all_nodes():
    frame = simulate_school_frame(1, 6, 5, 300, administration_rate=0.9)
    data = create_responses(frame.assign(w=np.arange(1.0, 31)), survey=birt.Survey(weight="w"))
    model = birt.Crossed(data, "school")
    assert isinstance(model.quadrature, InterpolatedGrid)
    actual, expected = (
        evaluate_likelihood(model, grid) for grid in (InterpolatedGrid(-7, 7, 160, 32), birt.Grid(-7, 7, 160))
    )
    assert actual.loglik == pytest.approx(expected.loglik, abs=1e-3)
    assert_allclose(actual.level_gradient, expected.level_gradient, atol=1e-3)
    actual_hessian, expected_hessian = actual.compute_hessian(), expected.compute_hessian()
    assert_allclose(actual_hessian.get_diagonal(), expected_hessian.get_diagonal(), rtol=1e-4)
    assert_allclose(actual_hessian.border.toarray(), expected_hessian.border, atol=1e-5)


def test_many_items_are_within_the_parameter_limit():
    data = create_responses(simulate_school_frame(0, 3, 2, 10_100))
    check_parameter_count(birt.Crossed(data, "school"))
    check_parameter_count(birt.IRT(data, "Rasch", formula="difficulty ~ (1 | item)"))
    check_parameter_count(birt.MixtureRasch(data, 2))


@pytest.mark.slow
def test_many_random_items_in_a_formula_match_the_dense_method(monkeypatch):
    data = create_responses(simulate_school_frame(2, 10, 10, 150, administration_rate=0.4))
    model = birt.IRT(data, "Rasch", formula=["difficulty ~ (1 | item)", "ability ~ (1 | school)"])
    expected = model.fit("ml", **FIT_OPTIONS)
    monkeypatch.setattr(effect_hessian, "MAX_EXPLICIT_LEVEL_COUNT", 0)
    assert effect_hessian.has_implicit_hessian(model)
    assert_same_estimates(model.fit("ml", **FIT_OPTIONS), expected, 0.03)


@pytest.mark.slow
def test_low_rank_multilevel_fit_matches_the_dense_one(monkeypatch):
    data = create_responses(simulate_multilevel_frame(4, 100, 6, slope_sd=0.4, item_count=40))
    model = birt.IRT(data, "2PL", formula="ability ~ x + (1 + x | school)")
    expected = model.fit("ml", **FIT_OPTIONS)
    monkeypatch.setitem(objective._MAX_DENSE_SIZE, "ml", 0)
    actual = model.fit("ml", **FIT_OPTIONS)
    assert_same_estimates(actual, expected, 0.02)
    for name in ("slope", "sd_school_ability", "school_ability_effect"):
        assert_allclose(actual.get_values(name).std(axis=0), get_errors(expected)[name], rtol=0.15)
