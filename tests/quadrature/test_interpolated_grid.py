"""The rule for long tests, against a plain grid."""

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import bayesirt as birt
from bayesirt.estimation.objective import Objective
from bayesirt.parameters import StartingPoint
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid

FIT_OPTIONS = {"seed": 1, "progressbar": False}
PLAIN_GRID = birt.Grid(-8, 8, 320)


def simulate_long_test(max_score=1, person_count=80, item_count=280):
    rng = np.random.default_rng(max_score)
    group = np.arange(person_count) % 2
    logits = rng.lognormal(0, 0.2, item_count) * rng.normal(0.5 * group - 0.2)[:, None]
    scores = rng.binomial(max_score, expit(logits + rng.normal(0, 0.5, item_count))).astype(float)
    scores[rng.random(scores.shape) < 0.05] = np.nan
    return birt.Responses.from_wide(pd.DataFrame(scores).add_prefix("i").assign(group=group), "i*")


@pytest.mark.parametrize(
    ("family", "max_score", "options"),
    [
        ("2PL", 1, {"groups": "group"}),
        ("Rasch", 1, {"predictors": "group"}),
        pytest.param("GRM", 2, {}, marks=pytest.mark.slow),
    ],
)
def test_estimates_errors_and_abilities_match_a_plain_grid(family, max_score, options):
    model = birt.IRT(simulate_long_test(max_score), family, **options)
    actual, expected = (x.fit("ml", **FIT_OPTIONS) for x in (model, model.replace(grid=PLAIN_GRID)))
    assert isinstance(actual.quadrature, InterpolatedGrid) and actual.quadrature.knot_count <= 48
    assert actual.criteria()["loglik"] == pytest.approx(expected.criteria()["loglik"], abs=0.05)
    for name, error in expected.idata["standard_error"].data_vars.items():
        if name in ("slope", "intercept", "mean", "sd"):
            assert (np.abs(actual.point[name] - expected.point[name]) <= 0.05 * error).all()
            assert_allclose(actual.idata["standard_error"][name], error, rtol=0.02)
    assert_allclose(*(birt.abilities(fit)["ability"] for fit in (actual, expected)), atol=0.01)


def simulate_complete_test(has_omission=False):
    """The first item separates the persons by their true ability, and the second almost does."""
    rng = np.random.default_rng(2)
    ability = np.sort(rng.normal(size=60))
    frame = pd.DataFrame(1.0 * (ability[:, None] + rng.normal(0, 0.5, 400) > rng.logistic(size=(60, 400))))
    frame[0], frame[1] = 1.0 * (ability > ability[-2]), 1.0 * (ability + rng.normal(0, 0.2, 60) > 0)
    frame.iloc[0, -1] = np.nan if has_omission else frame.iloc[0, -1]
    return birt.Responses.from_wide(frame.add_prefix("i"))


@pytest.mark.parametrize(("family", "has_omission"), [("2PL", False), ("2PL", True), ("Rasch", False)])
def test_density_with_steep_items_matches_a_plain_grid(family, has_omission):
    model = birt.IRT(simulate_complete_test(has_omission), family)
    start = StartingPoint({"slope": np.append([20, 8], np.ones(398)), "intercept": np.linspace(-1, 1, 400)})
    actual, expected = (
        Objective(model, "ml", rule, start).density
        for rule in (InterpolatedGrid(-5, 5, 200, 24, steep_items=(0, 1)), birt.Grid(-5, 5, 200))
    )
    for result, reference in zip(actual(actual.start), expected(actual.start), strict=True):
        assert_allclose(result, reference, atol=0.01)


@pytest.mark.filterwarnings("ignore:The data do not determine")
def test_steep_items_get_their_own_knots(tmp_path):
    model = birt.IRT(simulate_complete_test())
    actual, expected = (x.fit("ml", **FIT_OPTIONS) for x in (model, model.replace(grid=PLAIN_GRID)))
    assert actual.quadrature.knot_count == 24 and {0, 1} <= set(actual.quadrature.steep_items)
    assert actual.criteria()["loglik"] == pytest.approx(expected.criteria()["loglik"], abs=0.05)
    assert_allclose(actual.items()["slope_sd"][1:], expected.items()["slope_sd"][1:], rtol=0.02)
    actual.save(tmp_path / "fit.nc")
    assert birt.load(tmp_path / "fit.nc").quadrature == actual.quadrature


def test_saved_fit_keeps_its_rule(tmp_path):
    fit = birt.IRT(simulate_long_test(), "Rasch").fit("ml", **FIT_OPTIONS)
    fit.save(tmp_path / "fit.nc")
    loaded = birt.load(tmp_path / "fit.nc")
    assert loaded.quadrature == fit.quadrature
    pd.testing.assert_frame_equal(birt.abilities(loaded), birt.abilities(fit))


def test_curve_with_a_kink_gets_a_plain_grid():
    def compute_logit(theta, intercept):
        return pt.clip(3 * theta, -0.7, 0.7) + 0.5 * theta + intercept

    model = birt.IRT(simulate_long_test(), birt.Family("kinked", compute_logit, returns="logit"))
    integrand = model.build_integrand({"intercept": np.zeros(280), "mean": np.zeros(1), "sd": np.ones(1)})
    assert type(model.quadrature.refine_nodes(integrand)) is birt.Grid


@pytest.mark.slow
def test_posterior_matches_a_plain_grid():
    model = birt.IRT(simulate_long_test())
    actual, expected = (x.fit(**FIT_OPTIONS).items() for x in (model, model.replace(grid=PLAIN_GRID)))
    assert ((actual["slope"] - expected["slope"]).abs() / expected["slope_sd"]).max() < 0.15
    assert_allclose(actual["intercept_sd"], expected["intercept_sd"], rtol=0.15)
