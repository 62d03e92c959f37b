"""Mixtures with many parameters, against dense matrices and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesirt as birt
from bayesirt.estimation import find_optimum, sandwich
from bayesirt.estimation.corrections import Corrections
from bayesirt.estimation.multistart import rasch
from bayesirt.estimation.multistart.general import _run_em
from bayesirt.standards import ratios
from benchmarks.workloads import simulate_sliders
from tests.standards.simulation import compute_numerical_gradient
from tests.support import create_responses
from tests.variance.support import simulate_school_frame


def simulate_data(person_count, item_count, administration_rate=1.0):
    frame = simulate_school_frame(0, person_count, 1, item_count, administration_rate=administration_rate)
    return create_responses(frame)


def test_newton_optimum_and_hessian_with_a_booklet_for_each_person():
    problem = rasch.get_rasch_problem(birt.MixtureRasch(simulate_data(800, 60, 0.09), 2, starts=0))
    point, evaluate = np.append(*problem.solution[1:]), problem.search.evaluate_derivatives
    _, gradient, precision = evaluate(point)
    assert_allclose(gradient, 0, atol=0.01)
    direction = np.random.default_rng(0).normal(size=len(point))
    assert_allclose(
        -precision @ direction,
        compute_numerical_gradient(lambda x: evaluate(x)[1] @ direction, point),
        atol=1e-3,
    )


@pytest.mark.parametrize(
    "model_type",
    [
        birt.MixtureRasch,
        pytest.param(birt.LatentClass, marks=pytest.mark.slow),
        pytest.param(birt.UnconstrainedMixtureRasch, marks=pytest.mark.slow),
    ],
)
def test_sparse_scores_match_finite_differences(monkeypatch, model_type):
    result = find_optimum(model_type(simulate_data(500, 48, 0.8), 2, starts=0), "ml")
    assert sandwich.has_sparse_scores(result.model, result.quadrature)
    actual = Corrections(result).sandwich_normal.sd
    monkeypatch.setattr(sandwich, "has_sparse_scores", lambda *_: False)
    assert_allclose(actual, Corrections(result).sandwich_normal.sd, rtol=1e-3)


def test_low_rank_errors_of_a_wide_table_match_the_dense_ones(monkeypatch):
    data = simulate_data(60, 320)
    expected = find_optimum(birt.MixtureRasch(data, 2, starts=0), "ml")
    monkeypatch.setattr(rasch, "_MAX_ALWAYS_DENSE_SIZE", 0)
    actual = find_optimum(birt.MixtureRasch(data, 2, starts=0), "ml")
    assert actual.mode.low_rank and not expected.mode.low_rank
    assert_allclose(*(Corrections(x).sandwich_normal.sd for x in (actual, expected)), rtol=0.005)


@pytest.mark.parametrize(("max_exact_row_count", "tolerance"), [(1000, 1e-3), (0, 0.05)])
def test_vlmr_weights_from_products_match_the_eigenvalues(monkeypatch, max_exact_row_count, tolerance):
    data = simulate_data(600, 100, 0.3)
    optima = [find_optimum(birt.MixtureRasch(data, count, starts=0), "ml") for count in (3, 2)]
    monkeypatch.setattr(ratios, "_MAX_EXACT_ROW_COUNT", max_exact_row_count)
    actual, expected = ratios._estimate_vlmr_weights(optima), ratios._compute_vlmr_weights(optima)
    for x in (5, 20):
        p = ratios.compute_weighted_chi2_tail(x, expected)
        assert ratios.compute_weighted_chi2_tail(x, actual) == pytest.approx(p, abs=tolerance)


def test_em_does_not_overflow_with_many_categories():
    data = birt.Responses.from_wide(simulate_sliders(np.random.default_rng(1), (500, 4), 101))
    model = birt.UnconstrainedMixtureRasch(data, 2, starts=3)
    with np.errstate(over="raise", invalid="raise"):
        assert np.isfinite([state.loglik for state in _run_em(model, model.distribution)]).all()
