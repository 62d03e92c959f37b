"""Responses are reduced to sum scores exactly where those are sufficient statistics."""

import numpy as np
import pytest

import bayesirt as birt
from bayesirt.inference import Density
from bayesirt.measurement import MeasurementModel
from bayesirt.parameters import StartingPoint
from tests.contracts.models import DIMENSIONS, define_model
from tests.support import create_responses, load_dataset, simulate_logistic_frame

HALF_SLOPES = {"slope": {"M032757": 0.5, "M032761": 0.5}}


@pytest.mark.parametrize(
    ("name", "family", "fixed", "is_reduced"),
    [
        ("pisa", "1PL", {"slope": {"R055Q01": 0.3}}, True),
        ("timss", "Rasch", HALF_SLOPES, True),
        ("timss", "GPCM", {"slope": 1.3}, True),
        ("timss", "GRM", {"slope": 1.3}, False),
        ("timss", {"*": "Rasch", "M032166": "2PL"}, None, True),
        ("timss", {"*": "Rasch", "M032166": "2PL", "M032721": "2PL"}, None, False),
    ],
)
def test_fitted_loglik_equals_that_of_the_unreduced_responses(name, family, fixed, is_reduced):
    data = load_dataset(name).dichotomise() if family == "1PL" else load_dataset(name)
    model = birt.IRT(data, family, groups="country", fixed=fixed)
    fit, plan = model.fit("ml", seed=1), model.model_data.plan
    assert (len(model.reduced_data.plan.group) < len(plan.group) / 2) == is_reduced
    expected = plan.weight @ model.compute_pattern_loglik(fit.point, fit.grid)
    np.testing.assert_allclose(fit.criteria()["loglik"], expected, atol=1e-6)


def test_empty_outer_categories_do_not_change_the_score_table():
    frame = simulate_logistic_frame(3, 800, 6, slope=1.0)
    expected = birt.score_table(birt.IRT(create_responses(frame), "Rasch").fit("ml", seed=1))
    padded = create_responses(frame.assign(q1=frame["q1"] + 1, q7=0), max_score={"q1": 2, "q2": 2, "q7": 1})
    with pytest.warns(birt.FitWarning):
        table = birt.score_table(birt.IRT(padded, "Rasch").fit("ml", seed=1))
    assert table.index.tolist() == (expected.index + 1).tolist()
    np.testing.assert_allclose(table.astype(float), expected.astype(float), atol=0.01)


def select_slopes(*slopes):
    return {"slope": np.resize(slopes, 9)}


@pytest.mark.parametrize("with_priors", [False, True])
@pytest.mark.parametrize(
    ("create_model", "is_reduced"),
    [
        (define_model(birt.IRT, "Rasch"), True),
        (define_model(birt.IRT, "Rasch", max_score=2, survey=True, groups="group"), True),
        (define_model(birt.IRT, "1PL", predictors="group"), True),
        (define_model(birt.IRT, "GPCM", max_score=2, fixed=select_slopes(0.5, 1, 2)), True),
        (define_model(birt.Crossed, "school"), True),
        (define_model(birt.MixtureRasch, 2), True),
        (define_model(birt.IRT, "2PL", fixed=select_slopes(0.5, 1, 1.5, 2)), False),
        (define_model(birt.IRT, "2PL"), False),
        (define_model(birt.IRT, "1PCL"), False),
        (define_model(birt.LatentClass, 2), False),
        (define_model(birt.UnconstrainedMixtureRasch, 2), False),
        (define_model(birt.Multidimensional, DIMENSIONS, family="Rasch", nodes=256), False),
    ],
)
def test_reduction_is_selected_and_preserves_the_density(create_model, is_reduced, with_priors, monkeypatch):
    model = create_model()
    assert (len(model.reduced_data.plan.group) < len(model.model_data.plan.group)) == is_reduced
    if not is_reduced:
        return
    reduced_graph = model.build_graph(model.quadrature, StartingPoint(), with_priors)
    monkeypatch.setattr(MeasurementModel, "slope_codes", None)
    general_graph = model.build_graph(model.quadrature, StartingPoint(), with_priors)
    assert "count_correction" in reduced_graph.data.keys() - general_graph.data.keys()
    reduced, general = Density(reduced_graph, "numpy"), Density(general_graph, "numpy")
    point = general.start + np.random.default_rng(1).uniform(0, 0.3, len(general.start))
    for actual, expected in zip(reduced(point), general(point), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-9)
