"""A fit with several abilities, saved with persons=False, reveals no individual's result on any of them."""

import re

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from tests.dimensions.test_by_dimension import (
    ITEMS,
    OPTIONS,
    SIMPLE,
    build_prior_fit,
    fit_frame,
    simulate_frame,
)
from tests.saved.test_disclosure import save_calibration

pytestmark = [pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning"), pytest.mark.slow]


def simulate_small_cells():
    """The group "secret small" has 6 persons. "secret partial" has 60, of whom 6 took dimension b."""
    frame = simulate_frame(600)
    frame.loc[:5, "group"], frame.loc[6:65, "group"] = "secret small", "secret partial"
    frame.loc[12:65, ITEMS[6:]] = np.nan
    return frame


@pytest.mark.parametrize(
    "arguments",
    [{}, {"fixed": {"correlation": {"secret small": 0.5, "secret partial": 0.5, "x": 0.4, "y": 0.3}}}],
)
def test_groups_that_are_small_on_any_dimension_are_omitted(arguments, tmp_path):
    fit = fit_frame(simulate_small_cells(), groups="group", reference="y", **arguments)
    loaded = save_calibration(fit, tmp_path)
    for get_table in (birt.Fit.population, birt.dimension_correlations):
        pd.testing.assert_frame_equal(get_table(loaded), get_table(fit).loc[["x", "y"]])
    data = fit.data.select(persons=np.arange(600) >= 500)
    pd.testing.assert_frame_equal(
        birt.abilities(loaded, data=data), birt.abilities(fit, data=data), atol=0.01
    )
    pd.testing.assert_frame_equal(birt.information(loaded), birt.information(fit))
    pd.testing.assert_frame_equal(save_calibration(loaded, tmp_path).population(), loaded.population())
    birt.write_report(fit, tmp_path / "report.html", progressbar=False)
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "secret small" not in text and "<h4>Dimension b</h4>" in text
    # The other group is large enough for the Wright map of dimension a.
    assert all(part.startswith(">Dimension a<") for part in re.split("<h[34]", text) if "secret" in part)


def test_rare_levels_of_a_predictor_are_omitted(tmp_path):
    frame = simulate_small_cells()
    frame["group"] = frame["group"].replace("x", "a")
    fit = fit_frame(frame, predictors="group")
    coefficients = save_calibration(fit, tmp_path).coefficients()
    pd.testing.assert_frame_equal(coefficients, fit.coefficients().iloc[[2, 5]])


def test_schools_are_omitted_and_their_covariance_is_kept(tmp_path):
    frame = simulate_frame(600).assign(school=[f"secret {k // 20}" for k in range(600)])
    data = birt.Responses.from_wide(frame, ITEMS)
    fit = build_prior_fit(birt.Multidimensional(data, SIMPLE, formula="ability ~ group + (1 | school)"))
    loaded = save_calibration(fit, tmp_path)
    assert not [name for name in loaded.get_names() if name.endswith("_effect")]
    pd.testing.assert_frame_equal(birt.summarise_variances(loaded), birt.summarise_variances(fit))
    data = birt.Responses.from_wide(frame.drop(columns="school"), ITEMS)
    assert birt.abilities(loaded, data=data).notna().all(axis=None)
    assert len(birt.item_fit(loaded, data=data, draws=0)) == len(ITEMS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": "group", "reference": "secret partial"}, "other means are relative"),
        ({"formula": "ability ~ group"}, "have their own effects"),
        ({"predictors": "outlier"}, "leverage"),
    ],
)
def test_estimates_that_cannot_be_omitted_raise(arguments, message, tmp_path):
    frame = simulate_small_cells().iloc[6:].assign(outlier=0.0)
    # Of the persons with a large value, only one took dimension b.
    frame.loc[11:65, "outlier"] = 7.5
    data = birt.Responses.from_wide(frame, ITEMS)
    fit = birt.Multidimensional(data, SIMPLE, **arguments).fit("ml", **OPTIONS)
    with pytest.raises(birt.ModelError, match=message):
        fit.save(tmp_path / "fit.nc", persons=False)
    assert not list(tmp_path.iterdir())
