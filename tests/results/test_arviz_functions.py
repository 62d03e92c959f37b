"""Each plot and statistic of ArviZ runs on a fit without warnings, or docs/arviz.md says why it does not."""

import re
import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest

import bayesirt as birt
from tests.contracts.models import ignore_fit_warnings
from tests.support import load_dataset

ALL_GROUPS = "log_likelihood", "log_prior", "prior_predictive", "posterior_predictive"
# The reference group's mean is constant, and items with two scores have no second step.
SELECTION = {"var_names": ["mean", "step2"]}


@cache
def build_trees(method):
    data = load_dataset("timss")
    data = data.select(persons=np.arange(data.n_persons) % 6 == 0, items=data.item_ids[:5])
    with ignore_fit_warnings():
        fit = birt.IRT(data, "GPCM", groups="country").fit(method, seed=1, progressbar=False)
        binary_fit = birt.IRT(data.dichotomise(), "Rasch").fit("map", seed=1, progressbar=False)
    options = {"draws": 400, "seed": 1, "progressbar": False}
    response_groups = "log_likelihood", "posterior_predictive"
    return SimpleNamespace(
        idata=fit.idata,
        person=fit.idata_with(*ALL_GROUPS, **options),
        other=fit.idata_with(*ALL_GROUPS, **options | {"seed": 2}),
        response=fit.idata_with(*response_groups, unit="response", **options),
        binary=binary_fit.idata_with(*response_groups, unit="response", **options),
    )


def bind_tree(tree_name, function_names, *arguments, **options):
    return {
        name: lambda trees, name=name: getattr(az, name)(getattr(trees, tree_name), *arguments, **options)
        for name in function_names.split()
    }


def compare_trees(trees):
    return az.compare({"first": trees.person, "second": trees.other})


def subsample_loo(trees):
    return az.loo_subsample(trees.person, 50, pointwise=True)


CALLS = {
    **bind_tree("idata", "summary diagnose rhat ess mcse eti hdi mean median std var iqr mad kde thin"),
    **bind_tree("idata", "mode histogram qds", var_names="slope"),
    "ecdf": lambda trees: az.ecdf(trees.idata["posterior"]["slope"]),
    **bind_tree("idata", "ci_in_rope", (-0.1, 0.1)),
    **bind_tree("idata", "plot_dist plot_forest plot_ridge plot_trace plot_trace_dist", **SELECTION),
    **bind_tree("idata", "plot_autocorr plot_ess plot_ess_evolution plot_mcse", **SELECTION),
    **bind_tree("idata", "plot_dgof plot_dgof_dist plot_pair plot_parallel", var_names="slope"),
    "plot_pair_focus": lambda trees: az.plot_pair_focus(
        trees.idata,
        "sd",
        focus_var_coords={"group": trees.idata["posterior"]["group"][1].item()},
        var_names="slope",
    ),
    **bind_tree("person", "plot_prior_posterior", **SELECTION),
    **bind_tree("person", "bayes_factor", "slope_scale", 1.0),
    **bind_tree("person", "plot_bf", "slope_scale", ref_val=1.0),
    **bind_tree("person", "loo psense psense_summary"),
    **bind_tree("person", "plot_psense_dist plot_psense_quantities", var_names="mean"),
    **bind_tree("person", "loo_influence", "slope", group="posterior"),
    **bind_tree("person", "plot_ppc_dist plot_ppc_rootogram"),
    **bind_tree("person", "plot_ppc_tstat", t_stat="mean"),
    "combine_plots": lambda trees: az.combine_plots(
        trees.person,
        [(az.plot_ppc_tstat, {"t_stat": name}) for name in ("mean", "std")],
        group="posterior_predictive",
    ),
    "loo_i": lambda trees: az.loo_i(0, trees.person),
    "loo_subsample": subsample_loo,
    "update_subsample": lambda trees: az.update_subsample(subsample_loo(trees), trees.person, 20),
    "plot_khat": lambda trees: az.plot_khat(az.loo(trees.person, pointwise=True)),
    "compare": compare_trees,
    "plot_compare": lambda trees: az.plot_compare(compare_trees(trees)),
    "weight_predictions": lambda trees: az.weight_predictions([trees.person, trees.other]),
    "kl_divergence": lambda trees: az.kl_divergence(
        trees.person, trees.idata, var_names="slope", num_samples=200
    ),
    "wasserstein": lambda trees: az.wasserstein(trees.person, trees.idata, var_names="slope", num_samples=50),
    **bind_tree("response", "loo_pit loo_metrics loo_expectations loo_score loo_resample metrics"),
    **bind_tree("response", "plot_loo_pit plot_loo_interval text_loo_pit text_ppc_pit"),
    **bind_tree("response", "plot_ppc_pit plot_ppc_dist_pit plot_ppc_interval"),
    **bind_tree("response", "loo_r2", "responses", n_simulations=100),
    **bind_tree("response", "plot_ppc_pava", data_type="ordinal"),
    **bind_tree("binary", "plot_loo_pava"),
    "plot_ppc_pava_residuals": lambda trees: az.plot_ppc_pava_residuals(
        trees.binary, x_var=trees.binary["observed_data"]["response"]
    ),
}
CHAIN_CALLS = {
    **bind_tree("idata", "bfmi plot_energy plot_convergence_dist"),
    **bind_tree("idata", "plot_rank plot_rank_dist", var_names="slope"),
    **bind_tree("idata", "rhat_nested", superchain_ids=[0, 0, 1, 1]),
}
CHAIN_SENSITIVE_NAMES = "summary diagnose rhat ess mcse loo loo_pit psense_summary plot_prior_posterior"
# They decorate a plot, or serve ArviZ's own functions.
UTILITY_NAMES = {"add_bands", "add_lines", "get_function", "get_log_likelihood"}


def call_function(name, method):
    trees = build_trees(method)
    with warnings.catch_warnings(action="error"):
        # ArviZ's own use of a deprecated attribute of xarray, and its advice on the data.
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", ".*(look discrete|look binary|shape parameter of Pareto)")
        # `plot_ppc_rootogram` says this of its own table of three or more scores.
        warnings.filterwarnings("ignore", "Found chain dimension", module="arviz_base")
        (CALLS | CHAIN_CALLS)[name](trees)
    plt.close("all")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("summary", "diagnose"))) for name in CALLS],
)
def test_function_accepts_independent_draws(name):
    call_function(name, "map")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CHAIN_CALLS, *CHAIN_SENSITIVE_NAMES.split()])
def test_function_accepts_chains(name):
    call_function(name, "nuts")


def test_manual_lists_every_function_of_arviz():
    modules = {
        name: getattr(getattr(az, name), "__module__", None) or "" for name in dir(az) if name.islower()
    }
    names = {name for name, module in modules.items() if module.startswith(("arviz_plots.", "arviz_stats."))}
    page = (Path(__file__).parents[2] / "docs" / "arviz.md").read_text(encoding="utf-8")
    supported, unsupported = (
        set(re.findall(r"`(\w+)`", "\n".join(re.findall(r"^\|.*?\|", section, re.M))))
        for section in page.split("## Supported functions")[1].split("## Functions that do not apply")
    )
    assert supported == {*CALLS, *CHAIN_CALLS}
    assert names - UTILITY_NAMES == supported | unsupported
