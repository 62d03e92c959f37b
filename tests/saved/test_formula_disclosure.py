"""A model with formulas or `free_by_group`, saved with persons=False, reveals no individual's result."""

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.saved.test_disclosure import OPTIONS, save_calibration, simulate_data

pytestmark = pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")
SCHOOLS = [f"secret school {k // 15}" for k in range(300)]


def add_raters(data, raters):
    columns = pd.DataFrame({"rater": raters})
    return birt.Responses(data.cells, data.persons, data.items, response_columns=columns)


def test_schools_and_small_groups_are_omitted(tmp_path):
    data = simulate_data(school=SCHOOLS, group=["secret"] * 3 + ["b"] * 100 + ["a"], x=[0, 1] * 150)
    fit = birt.IRT(data, groups="group", formula="ability ~ x + (1 + x | school)").fit("map", **OPTIONS)
    loaded = save_calibration(fit, tmp_path)
    pd.testing.assert_frame_equal(loaded.population(), fit.population().loc[["a", "b"]])
    pd.testing.assert_frame_equal(loaded.coefficients(), fit.coefficients())
    frame = pd.DataFrame({data.item_ids[0]: [np.nan, np.nan, 1, 0], "group": "a", "x": [0, 1, 0, 1]})
    table = birt.abilities(loaded, data=birt.Responses.from_wide(frame, [data.item_ids[0]]))
    names = "sd_school_ability", "sd_school_ability_x", "correlation_school"
    intercept_sd, slope_sd, correlation = (fit.point[name].item() for name in names)
    variance = 1 + intercept_sd**2 + np.array([0, slope_sd**2 + 2 * correlation * intercept_sd * slope_sd])
    np.testing.assert_allclose(table["ability_sd"][:2], np.sqrt(variance), atol=1e-3)


@pytest.mark.parametrize(
    "arguments",
    [
        {"formula": "difficulty ~ item + rater"},
        {"formula": "difficulty ~ item + group"},
        {"groups": "group", "free_by_group": {"difficulty": ["q1"]}, "predictors": "flag"},
    ],
)
def test_calibration_scores_new_persons_by_their_curves(arguments, tmp_path):
    data = simulate_data(group=["a", "b"] * 150, flag=["a", "a", "b", "b"] * 75)
    data = add_raters(data, np.random.default_rng(1).choice(["A", "B"], data.n_responses))
    fit = birt.IRT(data, "Rasch", **arguments).fit("ml", **OPTIONS)
    loaded = save_calibration(fit, tmp_path)
    pd.testing.assert_frame_equal(loaded.items(), fit.items())
    np.testing.assert_allclose(birt.abilities(loaded, data=data), birt.abilities(fit), atol=0.01)
    pd.testing.assert_frame_equal(*(birt.IRT(data, anchors=f).anchors.table for f in (loaded, fit)))
    pd.testing.assert_frame_equal(save_calibration(loaded, tmp_path).items(), fit.items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "ability ~ rare"}, "'secret'.*fewer than 10"),
        ({"formula": "sd ~ flag"}, "'flag'.*fewer than 10"),
        ({"formula": "ability ~ a * b"}, "1/1.*fewer than 10"),
        ({"formula": "difficulty ~ item + rare"}, "'secret'.*fewer than 10"),
        ({"groups": "rare", "free_by_group": {"difficulty": ["q1"]}}, "'secret'.*fewer than 10"),
        ({"formula": "difficulty ~ item + rater"}, "'A'.*fewer than 3 persons"),
    ],
)
def test_estimates_from_few_persons_are_refused(arguments, message, tmp_path):
    data = simulate_data(
        rare=["secret"] * 4 + ["rest"], flag=[1] * 4 + [0], a=[1] * 100 + [0], b=[0] * 97 + [1] * 100 + [0]
    )
    data = add_raters(data, ["A"] * 6 + ["B"] * (data.n_responses - 6))
    fit = birt.IRT(data, "Rasch", **arguments).fit("map", **OPTIONS)
    with pytest.raises(birt.ModelError, match=message):
        fit.save(tmp_path / "calibration.nc", persons=False)
    assert not list(tmp_path.iterdir())
