"""The selection and the accuracy check of the grid."""

import numpy as np
import pytest

import bayesirt as birt
from tests.support import create_responses, load_dataset, simulate_logistic_frame


@pytest.mark.parametrize(
    ("item_count", "slope"), [pytest.param(1400, 1.0, marks=pytest.mark.slow), (200, 4.0)]
)
def test_long_and_steep_tests_need_no_finer_grid(item_count, slope):
    intercept = np.linspace(-1, 1, item_count) * slope
    frame = simulate_logistic_frame(7, 200, item_count, slope=slope, intercept=intercept)
    model = birt.IRT(
        create_responses(frame), fixed={"slope": slope, "intercept": intercept, "mean": None, "sd": None}
    )
    fit = model.fit("ml")
    finer = model.replace(grid=birt.Grid(-8, 8, 1000)).fit("ml")
    assert fit.criteria()["loglik"] == pytest.approx(finer.criteria()["loglik"], abs=0.05)
    for method in ("eap", "wle"):
        table = birt.abilities(fit, method)
        assert ((table["ability"] - frame.attrs["theta"]) / table["ability_sd"]).std() == pytest.approx(
            1, abs=0.15
        )


def test_a_coarse_grid_is_reported():
    with pytest.warns(birt.FitWarning, match="finer or wider grid"):
        birt.IRT(load_dataset("fims"), grid=birt.Grid(-4, 4, 7)).fit("ml")


@pytest.mark.slow
def test_the_largest_grid_can_be_checked_and_scored():
    model = birt.IRT(load_dataset("lsat"), "Rasch")
    default_fit, largest_fit = (
        model.replace(grid=grid).fit("ml") for grid in (None, birt.Grid(-7, 7, 100_000))
    )
    np.testing.assert_allclose(
        *(birt.abilities(fit)["ability"] for fit in (default_fit, largest_fit)), atol=1e-3
    )
