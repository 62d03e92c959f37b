import numpy as np
import pandas as pd
import pytest


@pytest.fixture(params=range(3))
def incomplete_scores(request):
    """A wide table of scores 0-2 with missing values, in which one person has no responses."""
    rng = np.random.default_rng(request.param)
    table = rng.binomial(2, rng.uniform(0.1, 0.9, (60, 1)), (60, 6)).astype(float)
    table[rng.random(table.shape) < 0.3] = np.nan
    table[7] = np.nan
    persons = pd.Index([f"p{n}" for n in rng.permutation(60)], name="person")
    return pd.DataFrame(table, persons, pd.Index(list("fbdace"), name="item"))
