"""ArviZ functions accept `Fit.idata` unchanged, and `compare` agrees with `arviz.compare`."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesirt as birt
from bayesirt.inference.convergence import Convergence
from tests.support import get_cached_fit, load_dataset, load_reference, simulate_logistic_data


@pytest.fixture(scope="module")
def fit():
    return get_cached_fit("lsat", method="nuts")


@pytest.fixture(scope="module")
def tree(fit):
    return fit.idata_with("log_likelihood", "log_prior", "prior", "posterior_predictive", seed=1)


def test_arviz_summary_equals_the_item_table(fit):
    summary, items = az.summary(fit.idata, var_names="slope", round_to="none"), fit.items()
    assert summary.index[0] == "slope[item1]"
    actual = items[["slope", "slope_sd", "slope_lower", "slope_upper"]]
    np.testing.assert_allclose(summary[["mean", "sd", "eti89_lb", "eti89_ub"]], actual, rtol=1e-3)
    np.testing.assert_allclose(
        items["difficulty"], fit.idata["posterior"]["difficulty"].median(("chain", "draw"))
    )


def test_intervals_use_and_record_the_arviz_settings(fit):
    with az.rc_context({"stats.ci_prob": 0.5, "stats.ci_kind": "hdi"}):
        items = fit.items()
    assert (items.attrs["ci_prob"], items.attrs["ci_kind"], items.attrs["weighted"]) == (0.5, "hdi", False)
    np.testing.assert_allclose(items[["slope_lower", "slope_upper"]], az.hdi(fit.idata, prob=0.5)["slope"])
    assert (fit.items(ci_prob=0.99)["slope_lower"] < fit.items()["slope_lower"]).all()


def test_loo_is_by_person_and_compare_agrees_with_arviz(fit, tree):
    loo, other = az.loo(tree, pointwise=True), get_cached_fit("lsat", "1PL", "map")
    assert loo.elpd_i.dims == ("person",) and loo.pareto_k.max() < 0.7
    assert loo.elpd == pytest.approx(load_reference("lsat7_2pl")["loglik"] - 10, abs=1)
    expected = az.compare({"2PL": loo, "1PL": other.idata_with("log_likelihood")}, round_to="none")
    actual = birt.compare({"2PL": fit, "1PL": other})
    assert actual.attrs["unit"] == "person" and actual.index.tolist() == expected.index.tolist()
    np.testing.assert_allclose(
        actual[["elpd", "se", "p", "dse"]], expected[["elpd", "se", "p", "dse"]], atol=0.4
    )
    assert actual.loc["1PL", "loglik"] == pytest.approx(load_reference("lsat7_1pl")["loglik"], abs=0.01)


def test_compare_rejects_different_data_and_accepts_reordered_data(fit):
    data = load_dataset("lsat")
    reordered = birt.IRT(data.select(persons=data.person_ids[::-1], items=data.item_ids[::-1])).fit(
        "ml", seed=1
    )
    assert birt.compare({"a": get_cached_fit("lsat"), "b": reordered})["dse"].max() < 0.3
    for other in (
        data.drop(items="item1"),
        data.drop(persons=data.person_ids[:1]),
        fit.model.simulate(fit, seed=1),
    ):
        with pytest.raises(birt.ModelError, match="'b' are of other persons, items, scores or weights"):
            birt.compare({"a": fit, "b": birt.IRT(other).fit("ml")})


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_log_prior_supports_power_scaling_sensitivity(tree):
    scale = tree["posterior"]["slope_scale"].to_numpy()
    np.testing.assert_allclose(
        tree["log_prior"]["slope"], stats.norm.logpdf(tree["posterior"]["slope"], scale, 0.75 * scale)
    )
    fit = birt.IRT(load_dataset("lsat"), hierarchical_priors=False).fit(seed=1, progressbar=False)
    tree = fit.idata_with("log_likelihood", "log_prior", seed=1)
    table = az.psense_summary(tree, var_names=["slope"])
    assert (table["prior"] < table["likelihood"]).all()
    assert az.psense(tree, var_names=["slope"])["slope"].max() < 0.1


def test_predictions_reproduce_the_proportions_correct(tree):
    predicted, observed = (
        tree[group]["responses"].groupby("item") for group in ("posterior_predictive", "observed_data")
    )
    np.testing.assert_allclose(predicted.mean(...), observed.mean(), atol=0.005)


@pytest.mark.filterwarnings("ignore:.*look binary")
def test_arviz_plots_accept_a_fit(fit):
    small_tree = (
        birt.IRT(simulate_logistic_data(1, 200, 5))
        .fit("ml", seed=1)
        .idata_with("posterior_predictive", draws=40, seed=1)
    )
    for collection in (
        az.plot_trace(fit.idata, var_names="slope"),
        az.plot_ppc_pava(small_tree),
        az.plot_ppc_tstat(small_tree, t_stat="mean"),
    ):
        assert collection.viz["figure"].item().axes


def test_unknown_groups_and_oversized_requests_raise(fit):
    with pytest.raises(birt.ModelError, match="Did you mean 'log_likelihood'"):
        fit.idata_with("loglikelihood")
    with pytest.raises(birt.ModelError, match="at most 100,000 draws"):
        fit.idata_with("posterior_predictive", draws=10**6)
    assert fit.idata_with(draws=40)["posterior"]["slope"].shape == (4, 10, 5)


@pytest.mark.filterwarnings("ignore:The chains disagree")
def test_pymc_tree_depth_options_are_accepted():
    model, options = get_cached_fit("lsat").model, {"seed": 1, "draws": 50, "progressbar": False}
    with pytest.warns(birt.FitWarning, match="raise `max_treedepth`"):
        fit = model.fit(nuts={"max_treedepth": 1}, **options)
    assert fit.idata["sample_stats"]["depth"].max() == 1
    diagnostics = az.diagnose(fit.idata, show_diagnostics=False, return_diagnostics=True)[1]
    assert diagnostics["treedepth"]["n_max"] == fit.idata["sample_stats"]["maxdepth_reached"].sum() > 0
    for settings in ({"max_tree_depth": 5}, {"draws": 5}, {"max_treedepth": 0}):
        with pytest.raises(birt.ModelError, match=next(iter(settings))):
            model.fit(nuts=settings, **options)


def test_the_convergence_check_uses_the_effective_sample_size_that_arviz_shows():
    idata = get_cached_fit("lsat", method="nuts").idata
    ess = Convergence.from_posterior(idata["posterior"].to_dataset(), idata["sample_stats"].to_dataset()).ess
    expected = az.summary(idata, round_to="none")[["ess_bulk", "ess_tail"]].min(axis=1)
    np.testing.assert_allclose(ess, expected[ess.index])


def test_fitting_inside_a_pymc_model_adds_nothing_to_it():
    with pm.Model() as outer:
        pm.Normal("x")
        model = birt.IRT(load_dataset("lsat"), priors={"intercept": birt.Prior("Logistic", mu=0, s=2)})
        model.fit("map", seed=1)
        assert "x" not in model.pymc.named_vars
    assert list(outer.named_vars) == ["x"]
