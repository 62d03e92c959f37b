"""R-hat and ESS against ArviZ's."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from bayesirt.inference.rhat_ess import compute_rhat_and_ess


@pytest.mark.parametrize(
    ("chains", "draws", "ci_prob"), [(4, 500, 0.89), (2, 101, 0.95), (3, 10, 0.9), (4, 15, 0.89)]
)
def test_rhat_and_ess_match_arviz(chains, draws, ci_prob):
    rng = np.random.default_rng(draws)
    noise = rng.standard_t(4, (40, chains, draws))
    series = np.array(
        [
            lfilter([1], [1, -autocorrelation], innovations)
            for autocorrelation, innovations in zip(np.linspace(-0.8, 1, 40), noise, strict=True)
        ]
    )
    series[::3] = series[::3].round(1)
    series[::4, 0] += 1
    rhat, ess = compute_rhat_and_ess(series, ci_prob)
    np.testing.assert_allclose(rhat, array_stats.rhat(series))
    tail_ess = array_stats.ess(series, method="tail", prob=ci_prob / 2 + 0.5)
    np.testing.assert_allclose(ess, np.minimum(array_stats.ess(series), tail_ess))
