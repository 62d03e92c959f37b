"""The secant method and the interpolation for the Bookmark's draws, against the grid search."""

import numpy as np
import pandas as pd
import pytest

from bayesirt.families import family_named
from bayesirt.measurement import ItemCurves
from bayesirt.measurement.columns import list_gap_columns
from bayesirt.standards.crossings import SEARCH_BOUND, find_crossings
from tests.support import get_cached_fit


@pytest.mark.parametrize("score", [0, 1])
def test_secant_method_matches_the_grid_search(score):
    fit = get_cached_fit("timss", "GPCM")
    draws, items = list(fit.select_draws(30)), np.arange(fit.data.n_items)
    draws[3] = {**draws[3], "slope": -draws[3]["slope"]}
    arguments = items, np.full(len(items), score), 0.67
    expected = np.concatenate([find_crossings(fit.model.curves, [draw], *arguments) for draw in draws])
    actual = find_crossings(fit.model.curves, draws, *arguments, start=expected[0] + 0.5)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert (np.abs(actual[3]) == SEARCH_BOUND).all()


@pytest.mark.parametrize("family", ["GRM", "GPCM"])
def test_interpolated_pages_match_the_grid_search(family):
    rng, max_score, families = np.random.default_rng(1), np.array([40, 3, 40]), [family_named(family)] * 3
    centre = {"slope": 0.5, "intercept": 0.2} | dict.fromkeys(list_gap_columns(40), 0.1)
    draws = [{name: rng.lognormal(0, 0.1, 3) * value for name, value in centre.items()} for _ in range(4)]
    curves = ItemCurves(pd.RangeIndex(3), max_score, families, families, draws[0], {})
    arguments = np.arange(3).repeat(max_score), np.r_[1:41, 1:4, 1:41], 0.67
    expected = np.concatenate([find_crossings(curves, [draw], *arguments) for draw in draws])
    np.testing.assert_allclose(find_crossings(curves, draws, *arguments, expected[0]), expected, atol=1e-3)
