"""Convergence and calibration of NUTS for each family. All tests here are slow."""

import warnings

import arviz as az
import numpy as np
import pytest
from scipy import stats

import bayesirt as birt
from tests.support import create_responses, load_dataset, simulate_logistic_data, simulate_logistic_frame

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["fims", "pisa"])
@pytest.mark.parametrize("family", [*birt.FAMILIES, "Rasch", "GPCM", "GRM"])
def test_default_settings_converge_and_seeds_agree(family, name):
    data = load_dataset(name).dichotomise() if family in birt.FAMILIES else load_dataset(name)
    summaries = []
    for seed in (1, 2):
        fit = birt.IRT(data, family).fit(seed=seed, progressbar=False)
        raw = fit.idata["posterior_raw" if data.survey else "posterior"].to_dataset()
        summary = az.summary(raw, round_to="none").dropna(subset="mean")
        print(
            f"rhat {summary['r_hat'].max():.4f}, ess {summary[['ess_bulk', 'ess_tail']].min(axis=None):.0f}"
        )
        assert not fit.idata["sample_stats"]["diverging"].any()
        assert summary["r_hat"].max() <= 1.01
        assert summary[["ess_bulk", "ess_tail"]].min(axis=None) >= 400
        summaries.append(summary.filter(regex="^(?!difficulty|step)", axis=0))
    first, second = summaries
    assert (
        (first["mean"] - second["mean"]).abs() / np.hypot(first["mcse_mean"], second["mcse_mean"])
    ).max() < 4.5


@pytest.mark.parametrize("family", ["2PL", "3PL"])
def test_simulation_based_calibration(family):
    """The posterior ranks of parameters drawn from the priors must be uniform."""
    rng, item_count, ranks = np.random.default_rng(1), 8, []
    priors = {
        "slope": birt.Prior("Normal", mu=1.5, sigma=0.4),
        "intercept": birt.Prior("Normal", mu=0, sigma=1),
    }
    for seed in range(150):
        true_values = {"slope": rng.normal(1.5, 0.4, item_count), "intercept": rng.normal(0, 1, item_count)}
        true_values |= {"guessing": rng.beta(2, 10, item_count)} if family == "3PL" else {}
        with warnings.catch_warnings(action="ignore", category=birt.FitWarning):
            fit = birt.IRT(
                simulate_logistic_data(seed, 300, item_count, **true_values),
                family,
                priors=priors,
                hierarchical_priors=False,
            ).fit(seed=seed, chains=1, draws=495, progressbar=False)
        ranks.append(
            [(fit.get_values(name)[::5] < values).sum(axis=0) for name, values in true_values.items()]
        )
    for parameter_ranks in np.moveaxis(ranks, 1, 0):
        print(p_value := stats.chisquare(np.bincount(parameter_ranks.ravel() // 10, minlength=10)).pvalue)
        assert p_value > 0.005


@pytest.mark.parametrize("family", ["4PL", "4PLQ", "3PLRH", "4PGL"])
def test_zero_slope_item_causes_no_divergence_and_has_a_flat_curve(family):
    frame = simulate_logistic_frame(5, 2000, 12, slope=np.r_[0, np.full(11, 1.4)], guessing=0.15)
    fit = birt.IRT(create_responses(frame), family).fit(seed=1, progressbar=False)
    assert fit.model.curves.is_free["slope"].all() and all(
        free[0] for free in fit.model.curves.is_free.values()
    )
    assert not fit.idata["sample_stats"]["diverging"].any()
    # Slope and shape can offset each other, so the curve itself must be flat.
    curves = [
        fit.model.curves.compute_log_probabilities(draw, np.array([-1.0, 1.0]))[0][1, 0]
        for draw in fit.select_draws(50)
    ]
    assert abs(np.diff(np.exp(curves)).mean()) < 0.06
