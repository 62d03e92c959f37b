"""NUTS and ADVI on a user's PyMC model. Each graph takes half a minute to compile."""

import re
import subprocess
import sys
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr

import bayesirt as birt
from benchmarks.custom import build_custom_model
from tests.support import load_dataset

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::FutureWarning")]
ROOT, SEEDED = Path(__file__).parents[3], {"seed": 1, "progressbar": False}
COUNT_COMPILER_PASSES = """
from numba.core import event
import bayesirt as birt
from benchmarks.custom import build_custom_model
with event.install_recorder("numba:run_pass") as recorder:
    build_custom_model(birt.datasets.load("fims")).fit(seed=2, draws=10, progressbar=False)
print(len(recorder.buffer))
"""


@pytest.fixture(scope="module")
def fits():
    data = load_dataset("fims")
    return {"custom": build_custom_model(data).fit(**SEEDED), "built-in": birt.IRT(data, "2PL").fit(**SEEDED)}


def test_2pl_gives_the_built_in_posterior(fits):
    names = ["slope", "intercept", "slope_scale"]
    actual, expected = (az.summary(fit.idata, var_names=names).astype(float) for fit in fits.values())
    for statistic in ("mean", "sd"):
        error = np.hypot(actual[f"mcse_{statistic}"].to_numpy(), expected[f"mcse_{statistic}"].to_numpy())
        assert np.abs((actual[statistic].to_numpy() - expected[statistic].to_numpy()) / error).max() < 4
    assert actual["ess_bulk"].min() > expected["ess_bulk"].min() / 2


def test_2pl_gives_the_built_in_plausible_values_and_loo(fits):
    values = [birt.plausible_values(fit, 20, "country", **SEEDED) for fit in fits.values()]
    for statistic in ("mean", "sd"):
        actual, expected = (birt.estimate(fits["custom"].data, x, statistic, by="country") for x in values)
        assert actual["estimate"].to_numpy() == pytest.approx(expected["estimate"].to_numpy(), abs=0.01)
    assert birt.compare(fits, criteria=False, progressbar=False)["elpd_diff"].min() > -1.5


def test_advi_is_close_to_nuts(fits):
    actual, expected = fits["custom"].model.fit("advi", **SEEDED).items(), fits["custom"].items()
    assert ((actual["slope"] - expected["slope"]).abs() < 0.2 * expected["slope_sd"]).all()
    assert actual["slope_sd"].to_numpy() == pytest.approx(expected["slope_sd"], rel=0.12)


def test_survey_correction_equals_the_built_in_one():
    data = load_dataset("fims")
    ability_rank = data.to_wide()[data.item_ids].sum(axis=1).rank(method="first")
    rng = np.random.default_rng(1)
    school = (ability_rank + rng.normal(0, 3000, data.n_persons)).rank() // 60
    data = data.with_persons(school.to_frame("school").assign(weight=rng.uniform(0.2, 3, data.n_persons)))
    data = data.with_survey(birt.Survey("weight", cluster="school"))
    fit, expected = build_custom_model(data).fit(**SEEDED), birt.IRT(data, "2PL").fit(**SEEDED).items()
    raw = fit.idata["posterior_raw"].to_dataset()
    assert (fit.items()["intercept_sd"] / raw["intercept"].std(("chain", "draw")).to_numpy()).mean() > 1.5
    for table in (fit.items(), birt.Fit(fit.model, xr.DataTree.from_dict({"posterior": raw})).items()):
        assert table["intercept_sd"].to_numpy() == pytest.approx(expected["intercept_sd"], rel=0.08)
        assert table["slope"].to_numpy() == pytest.approx(expected["slope"], abs=0.01)


def test_new_process_compiles_nothing(fits):
    command = [sys.executable, "-W", "ignore", "-c", COUNT_COMPILER_PASSES]
    assert subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.strip() == "0"


def test_centred_sd_near_zero_has_no_divergences():
    data = birt.simulate_responses("Rasch", {"difficulty": np.linspace(-1.5, 1.5, 14)}, 400, seed=1)
    with pm.Model(coords={"item": data.item_ids}) as pymc_model:
        slope = pm.LogNormal("slope", 0, pm.HalfNormal("slope_sd", 0.5), dims="item")
        intercept = pm.Normal("intercept", 0, 2, dims="item")
        birt.ItemResponses("responses", data, "2PL", slope=slope, intercept=intercept)
    idata = birt.CustomModel(pymc_model).fit(**SEEDED).idata
    assert not idata["sample_stats"]["diverging"].any()
    assert idata["posterior"]["slope_sd"].quantile(0.1) < 0.05


def test_sampler_converges_where_the_mode_is_degenerate():
    """The SD of a centred random walk runs to 0 at the joint mode. A `FitWarning` fails the test."""
    truth = np.random.default_rng(1).normal(0, 0.15, 30).cumsum()
    data = birt.simulate_responses("Rasch", {"difficulty": truth}, 300, seed=1)
    with pm.Model() as pymc_model:
        start, sigma = pm.Normal.dist(), pm.HalfNormal("sigma", 0.5)
        walk = pm.GaussianRandomWalk("walk", sigma=sigma, init_dist=start, shape=30)
        birt.ItemResponses("responses", data, "Rasch", difficulty=walk)
    model = birt.CustomModel(pymc_model)
    with pytest.raises(birt.ModelError, match="'sigma'"):
        model.fit("map")
    sigma = model.fit(**SEEDED).idata["posterior"]["sigma"]
    assert sigma.quantile(0.005) < 0.15 < sigma.quantile(0.995)


def run_manual_page(name):
    """Return the page's variables. This includes the `py` blocks, which the site build does not run."""
    text, variables = (ROOT / "docs" / name).read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"^```py(?:thon)?\n(.*?)^```", text, re.M | re.S)), variables)
    return variables


def test_intervention_of_the_manual_gives_half_correct_responses():
    assert float(run_manual_page("pymc.md")["proportion_correct"]) == pytest.approx(0.5, abs=0.02)


def test_models_of_the_manual_recover_their_true_values():
    variables = run_manual_page("custom-models.md")
    curve = variables["true_curve"]
    for fit_name, name, expected in (
        ("dif_fit", "dif", variables["true_dif"]),
        ("dif_fit", "impact", -0.5),
        ("drift_fit", "drift_sd", 0.15),
        ("drift_fit", "difficulty", variables["true_steps"].cumsum(axis=0)),
        ("drift_fit", "mean", variables["true_trend"]),
        ("age_fit", "mean", curve - curve.mean()),
    ):
        draws = variables[fit_name].idata["posterior"][name]
        mean, sd = draws.mean(("chain", "draw")), draws.std(("chain", "draw"))
        assert (np.abs(mean - expected) <= 3.5 * sd).all() and sd.max() < 0.15
