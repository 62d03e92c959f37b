"""Standard errors and model errors are calibrated over repeated samples. Run with -s to print the figures."""

import numpy as np
import pandas as pd
import pytest

from tests.uncertainty.simulation import TRUE_STATISTICS, run_study, simulate_assessment

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::bayesirt.errors.FitWarning")]


def collect_uncertainty_tables(studies):
    return pd.concat(
        {
            (k, name): study.uncertainty(name, ci_prob=0.95).assign(truth=true_values)
            for k, study in enumerate(studies)
            for name, true_values in TRUE_STATISTICS.items()
        },
        names=["sample", "statistic"],
    )


@pytest.mark.parametrize(("method", "n_samples"), [("ml", 150), ("nuts", 40)])
def test_intervals_cover_in_cluster_samples_with_informative_weights(method, n_samples):
    options = {"calibration_size": 300, **({"chains": 1, "draws": 100} if method == "nuts" else {})}
    table = collect_uncertainty_tables(
        run_study(simulate_assessment(seed, 600, 16, schools=60), ["2PL"], method, seed=seed, **options)
        for seed in range(n_samples)
    )
    covered = table["truth"].between(table["composite_lower"], table["composite_upper"])
    print(coverage := covered.groupby("statistic").mean())
    assert coverage.between(0.92, 0.98).all()


@pytest.mark.parametrize(("method", "n_samples"), [("ml", 8), ("nuts", 1)])
def test_families_that_contain_a_true_2pl_have_negligible_model_error(method, n_samples):
    families = ["2PL", "3PL", "4PL", "3PLQ", "4PLQ", "3PLRH", "4PGL"]
    options = {"chains": 2, "draws": 200} if method == "nuts" else {}
    table = collect_uncertainty_tables(
        run_study(simulate_assessment(seed, 1000), families, method, seed=seed, **options)
        for seed in range(n_samples)
    )
    print(average := table.groupby("statistic")[["se", "me", "me_bc", "er"]].mean())
    # At a ratio of 0.2, model error widens an interval by 2%.
    assert average.loc["mean", "er"] < 0.2
    # The default priors keep asymptotes above 0, which shifts SDs and percentiles.
    assert method == "nuts" or (average["er"] < 0.2).all()


def test_under_a_true_3pl_model_error_averages_to_its_large_sample_value():
    families = ["1PL", "2PL", "3PL"]
    large = collect_uncertainty_tables(
        [run_study(simulate_assessment(1000, 40_000, guessing=0.2), families, calibration_size=None)]
    )
    table = collect_uncertainty_tables(
        run_study(simulate_assessment(seed, 2000, guessing=0.2), families, seed=seed) for seed in range(30)
    )
    limit, average = (result.groupby("statistic")["me_bc"].mean() for result in (large, table))
    print(pd.DataFrame({"limit": limit, "average": average}))
    np.testing.assert_allclose(average, limit, rtol=0.2)
