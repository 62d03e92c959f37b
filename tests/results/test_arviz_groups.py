"""Chains, constants, the dimension of groups, and the log-likelihood of single responses."""

import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy import special, stats

import bayesirt as birt
from bayesirt.results import response_predictions
from tests.contracts.models import fit_model
from tests.support import get_cached_fit, simulate_logistic_data

OPTIONS = {"seed": 1, "progressbar": False}
RESPONSE_GROUPS = "log_likelihood", "posterior_predictive"


@pytest.mark.parametrize("method", ["ml", "map"])
def test_independent_draws_form_one_chain(method):
    fit = get_cached_fit("lsat", method=method)
    assert fit.idata["posterior"]["slope"].shape == (1, 1000, 5)
    assert az.summary(fit.idata)["r_hat"].isna().all()
    assert not az.diagnose(fit.idata, show_diagnostics=False)


@pytest.mark.parametrize(("name", "chain_count"), [("crossed_survey", 1), ("anchored", 1), ("nuts", 2)])
def test_loading_concatenates_the_chains_of_independent_draws(name, chain_count):
    path = Path(__file__).parents[1] / "saved" / f"{name}_format_1.nc"
    stored, loaded = xr.load_datatree(path), birt.load(path).idata
    assert stored["posterior"].sizes["chain"] > 1
    for group in {"posterior", "posterior_raw"} & set(stored.children):
        for variable_name, variable in stored[group].data_vars.items():
            expected = variable.to_numpy().reshape(chain_count, -1, variable.shape[-1])
            np.testing.assert_array_equal(loaded[group][variable_name], expected)


def test_constants_keep_their_values_and_raise_no_warning_but_stuck_chains_do():
    posterior = fit_model("irt_groups").idata["posterior"].to_dataset()
    chains = xr.concat([posterior.isel(chain=0), posterior.isel(chain=0).roll(draw=7)], "chain")
    with warnings.catch_warnings(action="error"):
        summary = az.summary(chains, var_names=["mean", "sd"], round_to="none")
    assert summary.loc[["mean[x]", "sd[x]"], "mean"].tolist() == [0, 1]
    assert summary["r_hat"].notna().tolist() == [False, True, False, True]
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        az.rhat(chains["slope"] * 0 + xr.DataArray([0.0, 1.0], dims="chain"), method="split")


def test_only_a_tree_with_a_prior_renames_the_dimension_group():
    fit = fit_model("irt_groups")
    assert fit.idata_with("log_prior")["posterior"]["mean"].dims[-1] == "group"
    tree = fit.idata_with("prior", seed=1)
    assert tree["posterior"]["mean"].dims == tree["prior"]["mean"].dims == ("chain", "draw", "population")
    assert az.plot_prior_posterior(tree, var_names="mean").viz["figure"].item().axes
    assert birt.Fit(fit.model, tree).population().equals(fit.population())
    assert fit.idata["posterior"]["mean"].dims[-1] == "group"


def test_conditional_log_likelihood_equals_brute_force_integration(monkeypatch):
    monkeypatch.setattr(response_predictions, "_CHUNK_CELL_COUNT", 20_000)
    fit = birt.IRT(fit_model("irt_grm").data, "GRM", groups="group").fit("ml", **OPTIONS)
    tree = fit.idata_with("log_likelihood", unit="response", draws=3, **OPTIONS)
    draw, observed = tree["posterior"].isel(chain=0, draw=2), tree["observed_data"].to_dataset()
    theta, scores = np.linspace(-9, 9, 601), fit.data.to_wide()
    steps = np.array([draw["step1"], draw["step2"]])[..., None]
    tails = special.expit(draw["slope"].to_numpy()[:, None] * (theta - steps))
    probabilities = -np.diff(tails, axis=0, prepend=1, append=0)
    expected = []
    for person, row in scores.iterrows():
        group = draw.sel(group=fit.data.persons.loc[person, "group"])
        items = np.flatnonzero(row.notna())
        factors = probabilities[row.dropna().to_numpy(int), items]
        joint = stats.norm.pdf(theta, group["mean"].item(), group["sd"].item()) * factors.prod(axis=0)
        expected += list(np.log(joint.sum() / (joint / factors).sum(axis=1)))
    np.testing.assert_allclose(tree["log_likelihood"]["responses"][0, 2], expected, atol=2e-3)
    assert observed["responses"].to_numpy().tolist() == scores.stack().dropna().tolist()
    assert tree["log_likelihood"]["responses"]["item"].equals(observed["item"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_name",
    ["facets", "crossed", "latent_class", "unconstrained_mixture", "correlated", "bifactor", "spline"],
)
def test_conditional_log_likelihood_is_the_difference_from_omitting_the_item(model_name):
    fit = fit_model(model_name)
    tree = fit.idata_with(*RESPONSE_GROUPS, unit="response", draws=20, **OPTIONS)
    samples = fit.get_model_data(None), fit.get_model_data(fit.data.drop(items="q2"))
    full, reduced = (
        fit.model.compute_pattern_loglik(fit.get_draw(0, raw=True), fit.quadrature, sample)[
            sample.plan.pattern
        ]
        for sample in samples
    )
    loglik = tree["log_likelihood"]["responses"]
    # The rules for several abilities correct each pattern's error separately.
    tolerance = 1e-6 if fit.model.measurement.loadings.is_unidimensional else 1e-3
    np.testing.assert_allclose(loglik[0, 0][loglik["item"] == "q2"], full - reduced, atol=tolerance)
    # A prediction equals the observed score with the probability that the log-likelihood states.
    is_match = tree["posterior_predictive"]["responses"] == tree["observed_data"]["responses"]
    for mask in (loglik < loglik.median(), loglik >= loglik.median()):
        assert abs((is_match - np.exp(loglik)).where(mask).mean()) < 0.012


@pytest.mark.slow
def test_loo_by_response_is_calibrated_and_beats_the_prediction_for_a_new_person():
    fit = birt.IRT(simulate_logistic_data(1, 300, 8)).fit("map", **OPTIONS)
    tree = fit.idata_with(*RESPONSE_GROUPS, unit="response", draws=400, **OPTIONS)
    assert stats.kstest(az.loo_pit(tree, random_state=1)["responses"], "uniform").pvalue > 0.05
    residual = 1 - np.exp(az.loo(tree, pointwise=True).elpd_i)
    mse = az.loo_metrics(tree, "mse", round_to="none").mean
    assert mse == pytest.approx((residual**2).mean().item(), abs=0.003)
    assert mse < fit.data.to_wide().var().mean() - 0.02


def test_unknown_unit_raises():
    with pytest.raises(birt.ModelError, match=r"`unit` 'responses'\. Did you mean 'response'"):
        fit_model("irt").idata_with("log_likelihood", unit="responses")
