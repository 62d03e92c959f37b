"""Person predictors of the mean ability."""

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.support import create_responses, simulate_logistic_frame


@pytest.fixture(scope="module")
def predictor_data():
    rng, person_count = np.random.default_rng(5), 4000
    persons = pd.DataFrame(
        {"year": rng.normal(2000, 4, person_count), "track": rng.choice(["b", "c", "a"], person_count)}
    )
    theta = rng.normal(0.1 * (persons["year"] - 2000) + persons["track"].map({"a": 0, "b": 0.5, "c": -0.5}))
    extra = {
        "constant": 1,
        "collinear_year": 2 * persons["year"],
        "incomplete": persons["year"].mask(persons.index == 7),
    }
    return create_responses(
        simulate_logistic_frame(5, person_count, 12, theta=theta).join(persons).assign(**extra)
    )


def test_coefficients_are_in_the_units_of_the_predictors(predictor_data):
    fit = birt.IRT(predictor_data, predictors=["year", "track"]).fit("ml", seed=1)
    table = fit.coefficients()
    assert table.index.tolist() == ["year", "track[b]", "track[c]"]
    assert ((table["coefficient"] - [0.1, 0.5, -0.5]).abs() < 3 * table["coefficient_sd"]).all()
    regression = birt.estimate(
        predictor_data, birt.plausible_values(fit, 20, seed=1), "regression", on=["year", "track"]
    )
    np.testing.assert_allclose(regression["estimate"][1:], table["coefficient"], atol=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"predictors": "constant"}, "'constant' is the same for all"),
        ({"predictors": ["year", "collinear_year", "track"]}, "'year', 'collinear_year' are collinear"),
        ({"predictors": "track", "groups": "track"}, "collinear with each other or the groups"),
        ({"predictors": "incomplete"}, "'incomplete' has no value for the persons 7"),
        ({"predictors": "yaer"}, "Did you mean 'year'"),
    ],
)
def test_invalid_predictors_raise(predictor_data, settings, message):
    with pytest.raises(birt.DataError, match=message):
        birt.IRT(predictor_data, **settings)
