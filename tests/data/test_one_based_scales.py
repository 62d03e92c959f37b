"""Ratings from 1 to 4 with a declared `max_score`, but without `lowest`."""

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt

RNG = np.random.default_rng(0)
RATINGS = pd.DataFrame(1 + RNG.binomial(3, RNG.beta(3, 3, (300, 1)), (300, 5))).add_prefix("q")


def test_score_above_the_range_suggests_lowest():
    with pytest.raises(birt.DataError, match="starts at 1, pass `lowest=1`"):
        birt.Responses.from_wide(RATINGS, max_score=3)


def test_unused_zero_suggests_lowest():
    with pytest.warns(birt.FitWarning, match="starts at 1, pass `lowest=1`"):
        birt.IRT(birt.Responses.from_wide(RATINGS, max_score=4), "RSM").check_data()
