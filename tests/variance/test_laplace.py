"""The Rasch fast path of the Laplace estimator, against the general graph and direct quadrature."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import bayesirt as birt
from bayesirt.estimation import find_optimum
from bayesirt.estimation.estimators import select_estimator
from bayesirt.estimation.laplace import Laplace
from bayesirt.estimation.laplace.rasch import RaschLikelihood
from bayesirt.families import family_named
from bayesirt.inference import Density
from bayesirt.latent import PersonDesign
from bayesirt.parameters import StartingPoint
from tests.support import create_responses
from tests.variance.support import compute_pupil_loglik, simulate_school_frame

PREDICTORS = {"predictors": "age", "item_predictors": "length"}


def simulate_data(seed):
    """Return 40 pupils in 5 schools on 6 items, with a predictor of each."""
    rng = np.random.default_rng(seed)
    frame = simulate_school_frame(seed, 5, 8, 6, school=1.0, administration_rate=0.7)
    data = create_responses(frame.assign(age=rng.normal(size=40)))
    return data.with_items(pd.DataFrame({"length": rng.normal(size=6)}, data.item_ids))


def compute_numeric_jacobian(function, point):
    steps = 1e-5 * np.eye(len(point))
    return np.array([function(point + step) - function(point - step) for step in steps]) / 2e-5


@pytest.mark.parametrize("school", ["school", None])
@pytest.mark.parametrize("options", [{}, PREDICTORS])
def test_fast_path_is_selected_and_agrees_with_general_graph(school, options):
    model = birt.Crossed(simulate_data(0), school, **options)
    assert isinstance(select_estimator(model), Laplace)
    result = find_optimum(model, "ml")
    # Without sites, the last coordinates of the graph are the effects divided by their SDs.
    graph = model.build_graph(result.quadrature, StartingPoint(result.values), with_priors=False)
    density, level_count = Density(graph, "numpy"), sum(len(t.levels) for t in model.effects.random_terms)
    parameters = density.start[:-level_count]

    def compute_gradient(z):
        return density(np.concatenate([parameters, z]))[1][-level_count:] - z

    z = optimize.root(compute_gradient, np.zeros(level_count), tol=1e-12).x
    point, precision = np.concatenate([parameters, z]), -compute_numeric_jacobian(compute_gradient, z)
    expected = density(point)[0] - (z @ z + np.linalg.slogdet(precision)[1]) / 2
    assert result.mode.value == pytest.approx(expected, abs=1e-5)
    for name, values in graph.evaluate_outputs(point).items():
        assert_allclose(result.values[name], values, atol=1e-5, err_msg=name)


def test_fast_path_is_not_selected_for_other_parts():
    data = simulate_data(0)
    model = birt.Crossed(data, "school")
    curves = model.curves.with_families([family_named("2PL")] * 6)
    free_slopes = model.measurement.with_curves(curves.with_fixed_values({"slope": np.full(6, np.nan)}))
    groups = replace(model.distribution, design=PersonDesign.from_responses(data, "school", None))
    assert not Laplace().supports_model(birt.IRT(data, "Rasch"))
    assert not Laplace().supports_model(model.replace_parts(measurement=free_slopes))
    assert not Laplace().supports_model(model.replace_parts(distribution=groups))


@pytest.mark.parametrize("seed", range(3))
def test_derivatives_match_finite_differences_of_direct_quadrature(seed):
    data = simulate_data(seed)
    model, age = birt.Crossed(data, "school", predictors="age"), data.persons["age"].to_numpy()
    evaluate_likelihood = RaschLikelihood(model, birt.Grid(-8, 8, 64)).bind_parameters(
        {model.distribution.sd: np.array([0.8])}, np.array([0, 0.4 * age.std()])
    )
    level_values = np.random.default_rng(seed).normal(0, 0.7, 11)
    actual = evaluate_likelihood(level_values)
    mean = level_values[data.persons["school"]] + 0.4 * (age - age.mean())
    expected = compute_pupil_loglik(data.to_wide().to_numpy(), mean, 0.8, level_values[5:]).sum()
    assert actual.loglik == pytest.approx(expected, abs=1e-5)

    gradient = compute_numeric_jacobian(lambda x: evaluate_likelihood(x).loglik, level_values)
    hessian = compute_numeric_jacobian(lambda x: evaluate_likelihood(x).level_gradient, level_values)
    diagonal, border, dense = actual.compute_hessian()
    assert_allclose(actual.level_gradient, gradient, atol=1e-5)
    assert_allclose(np.block([[np.diag(diagonal), border], [border.T, dense]]), -hessian, atol=1e-5)
