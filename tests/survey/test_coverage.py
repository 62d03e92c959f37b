"""95% intervals over repeated stratified cluster samples with informative weights."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bayesirt.survey import Survey, estimate

SAMPLE_COUNT, STRATUM_COUNT, CLUSTER_SIZE = 400, 20, 8
# Values are N(0, 1) in the population. Those above 0 are sampled at half the rate.
TRUE_VALUES = {"mean": 0, "sd": 1, "p25": stats.norm.ppf(0.25)}


@pytest.fixture(scope="module")
def samples():
    """The samples in one table, as groups that share the labels of their strata and clusters."""
    rng = np.random.default_rng(1)
    sample, stratum, cluster, _ = np.indices((SAMPLE_COUNT, STRATUM_COUNT, 2, CLUSTER_SIZE)).reshape(4, -1)
    value = 0.5 * rng.normal(size=len(sample) // CLUSTER_SIZE).repeat(CLUSTER_SIZE) + 0.75**0.5 * rng.normal(
        size=len(sample)
    )
    weight = np.where(value > 0, 2, 1)
    table = pd.DataFrame({"sample": sample, "stratum": stratum, "cluster": cluster, "x": value, "w": weight})
    return table[rng.random(len(table)) < 1 / weight]


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "half-sample"}, {"fay": 0.5}, {"method": "bootstrap", "n_replicates": 100}],
    ids=str,
)
def test_coverage(samples, options):
    survey = Survey("w", cluster="cluster", stratum="stratum", **options)
    for statistic, true_value in TRUE_VALUES.items():
        table = estimate(samples, "x", statistic, "sample", survey, ci_prob=0.95)
        covered = (table["estimate_lower"] < true_value) & (true_value < table["estimate_upper"])
        assert 0.92 <= covered.mean() <= 0.98, statistic
