"""Simulated responses and prior predictions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesirt as birt
from tests.contracts.models import fit_model
from tests.support import (
    create_responses,
    get_cached_fit,
    load_dataset,
    simulate_logistic_data,
    simulate_logistic_frame,
)


@pytest.mark.parametrize("family", ["GPCM", "GRM"])
def test_parameters_are_recovered_from_simulated_responses(family):
    true_fit = get_cached_fit("timss", family, groups="country")
    data = true_fit.model.simulate(true_fit, seed=1)
    refit = birt.IRT(data, family, groups="country").fit("ml")
    for name in ("slope", "step1", "step2"):
        np.testing.assert_allclose(data.items[f"true_{name}"], true_fit.items()[name])
        assert (
            (refit.items()[name] - true_fit.items()[name]).abs() / refit.items()[f"{name}_sd"]
        ).max() < 3.5
    np.testing.assert_allclose(
        data.persons.groupby("country")["true_ability"].mean(), true_fit.point["mean"], atol=0.15
    )


def test_simulation_preserves_missing_responses_and_uses_the_given_parameters():
    frame = simulate_logistic_frame(1, 20_000, 3)
    model = birt.IRT(create_responses(frame.mask(np.random.default_rng(1).random(frame.shape) < 0.3)))
    table = pd.DataFrame({"slope": 0.0, "intercept": [-1, 0, 2]}, ["q1", "q2", "q3"])
    simulated = model.simulate(table, seed=1).to_wide()
    assert simulated.isna().equals(model.data.to_wide().isna())
    np.testing.assert_allclose(simulated.mean(), stats.logistic.cdf([-1, 0, 2]), atol=0.015)
    assert simulated.equals(model.simulate({"slope": 0, "intercept": [-1, 0, 2]}, seed=1).to_wide())


def test_prior_prediction_draws_from_the_priors():
    tree = birt.IRT(simulate_logistic_data(1, 50, 6), "3PL", hierarchical_priors=False).prior_predictive(
        400, seed=1
    )
    prior = tree["prior"]
    assert stats.kstest(prior["guessing"].to_numpy().ravel(), stats.beta(2, 10).cdf).pvalue > 0.01
    assert stats.kstest(prior["slope"].to_numpy().ravel(), stats.norm(1, 1.5).cdf).pvalue > 0.01
    # The logistic part is symmetric about one half, and guessing has a mean of 1/6.
    assert tree["prior_predictive"]["responses"].mean() == pytest.approx(7 / 12, abs=0.02)


def test_simulation_parameters_are_merged_with_the_fixed_values():
    model = birt.IRT(
        load_dataset("timss").dichotomise(), "3PL", groups="booklet", fixed={"guessing": {"M032166": 0}}
    )
    first, second, *_ = model.get_labels("mean")
    data = model.simulate({"mean": {second: 2}, "guessing": {"M032721": 0.2}}, seed=1)
    assert data.items["true_guessing"][["M032166", "M032721"]].tolist() == [0, 0.2]
    means = data.persons.groupby("booklet")["true_ability"].mean()
    np.testing.assert_allclose(means, 2 * (means.index == second), atol=0.2)
    assert means[first] < means[second]


def test_simulation_takes_the_fit_of_a_model_with_further_levels():
    fit = fit_model("crossed", "ml")
    simulated = birt.Crossed(fit.data, None).simulate(fit, seed=1)
    np.testing.assert_allclose(simulated.items["true_intercept"], fit.point["intercept"])
