"""Initial values for items with many categories."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import bayesirt as birt
from bayesirt.estimation.classical_start import compute_classical_start

TRUE_SD, SCORES = 0.035, np.arange(61)


@pytest.fixture(scope="module")
def data():
    """Partial credit responses, whose SD of ability is below the optimiser's usual bound of 0.05."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, TRUE_SD, (3000, 1, 1)) * SCORES - ((SCORES - [[25], [30], [35]]) / 40) ** 2
    scores = (softmax(logits, axis=2).cumsum(axis=2) < rng.random((3000, 3, 1))).sum(axis=2)
    return birt.Responses.from_wide(pd.DataFrame(scores, columns=["a", "b", "c"]))


@pytest.mark.parametrize("family", ["PCM", "GPCM", "GRM", "sequential"])
def test_start_approximates_the_cumulative_proportions(data, family):
    model = birt.IRT(data, family)
    values = {"slope": np.ones(3), "sd": np.ones(1), **compute_classical_start(model).values}
    if family == "PCM":
        values["slope"] = np.ones(3)
    z = np.linspace(-4, 4, 201)
    table = np.exp(model.measurement.compute_log_table(values, values["sd"] * z)) @ softmax(-(z**2) / 2)
    expected = data.category_counts.T.cumsum(axis=0) / data.n_persons
    np.testing.assert_allclose(table.reshape(-1, 3).cumsum(axis=0), expected, atol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ml", "map"])
def test_partial_credit_model_recovers_a_small_sd(data, method):
    fit = birt.IRT(data, "PCM").fit(method, seed=1, progressbar=False)
    error = float(fit.idata["standard_error"]["sd"][0])
    assert fit.point["sd"][0] == pytest.approx(TRUE_SD, abs=3 * error) and error < 0.003
