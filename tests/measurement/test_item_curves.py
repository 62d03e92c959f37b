"""Monotone curves and user-defined families."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bayesirt as birt
from tests.support import get_cached_fit, load_dataset

PROBIT = birt.Family("probit", lambda theta, slope, intercept: pm.math.invprobit(slope * theta + intercept))


@pytest.mark.filterwarnings("ignore:The normal approximation")
@pytest.mark.parametrize(
    ("family", "settings"), [("3PLQ", {"monotone": True}), pytest.param("4PLQ", {}, marks=pytest.mark.slow)]
)
def test_monotone_curves_have_no_turning_point(family, settings):
    fit = birt.IRT(load_dataset("fims"), family, **settings).fit("map", seed=1)
    assert (np.abs(6 * fit.get_values("quadratic")) <= np.abs(fit.get_values("slope"))).all()
    free = get_cached_fit("fims", family).items()
    assert (6 * free["quadratic"].abs() > free["slope"].abs()).any()


def test_user_defined_family_recovers_its_parameters():
    rng, slope, intercept = np.random.default_rng(1), np.linspace(0.5, 1.2, 8), np.linspace(-1, 1, 8)
    scores = rng.normal(size=(3000, 8)) < np.outer(rng.normal(size=3000), slope) + intercept
    items = birt.IRT(birt.Responses.from_wide(pd.DataFrame(scores * 1)), PROBIT).fit("ml").items()
    assert ((items["slope"] - slope).abs() / items["slope_sd"]).max() < 3
    assert ((items["intercept"] - intercept).abs() / items["intercept_sd"]).max() < 3


def test_user_defined_parameters_match_the_equivalent_1pl():
    family = birt.Family(
        "located",
        lambda theta, rate, location: rate * (theta - location),
        returns="logit",
        priors={"rate": birt.Prior("LogNormal", sigma=1), "location": birt.Prior("Normal", sigma=3)},
        common=["rate"],
    )
    items, expected = (
        birt.IRT(load_dataset("lsat"), family).fit("ml").items(),
        get_cached_fit("lsat", "1PL").items(),
    )
    np.testing.assert_allclose(
        items[["rate", "location", "location_sd"]],
        expected[["slope", "difficulty", "difficulty_sd"]],
        atol=1e-3,
    )
