"""The default priors where items are many for the persons."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import expit

import bayesirt as birt

pytestmark = pytest.mark.filterwarnings("ignore::bayesirt.FitWarning")
OPTIONS = {"seed": 1, "progressbar": False}


def simulate_easy_test(item_count, easiness=1.5):
    """Return the responses of 50 persons, whose abilities have a mean of exactly 0 and an SD of 1."""
    rng = np.random.default_rng(1)
    logits = stats.zscore(rng.normal(size=(50, 1))) + rng.normal(easiness, 1, item_count)
    scores = rng.random(logits.shape) < expit(logits)
    return birt.Responses.from_wide(pd.DataFrame(scores * 1).add_prefix("i"))


def test_persons_set_the_origin(tmp_path):
    fit = birt.IRT(data := simulate_easy_test(200), "Rasch").fit("map", **OPTIONS)
    abilities = birt.abilities(fit, "eap")["ability"]
    assert abilities.mean() == pytest.approx(0, abs=0.03)
    assert fit.point["sd"][0] == pytest.approx(1, abs=0.07)
    assert fit.point["intercept"].mean() == pytest.approx(1.5, abs=0.2)
    for persons in (True, False):
        fit.save(tmp_path / "fit.nc", persons=persons)
        loaded = birt.load(tmp_path / "fit.nc")
        np.testing.assert_allclose(birt.abilities(loaded, "eap", data=data)["ability"], abilities, atol=1e-3)


@pytest.mark.parametrize(
    "arguments",
    [{"hierarchical_priors": False}, {"priors": {"intercept": birt.Prior("Normal", mu=0, sigma=2)}}],
)
def test_independent_priors_remain_available(arguments):
    data = simulate_easy_test(60)
    assert "intercept_location" in str(birt.IRT(data))
    assert "intercept_location" not in str(birt.IRT(data, **arguments))
    assert "intercept_location" not in str(birt.IRT(data.select(items=data.item_ids[:30])))


def test_prior_draws_and_log_priors_are_conditional_on_the_slopes():
    model = birt.IRT(simulate_easy_test(60), "3PL")
    draws = model.draw_prior((200,), np.random.default_rng(0))
    prior = stats.norm(-draws["slope"] * draws["intercept_location"], draws["intercept_sd"])
    assert stats.kstest(prior.cdf(draws["intercept"]).ravel(), "uniform").pvalue > 0.01
    np.testing.assert_allclose(model.compute_log_priors(draws)["intercept"], prior.logpdf(draws["intercept"]))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Rasch", "2PL", "3PL"])
def test_pymc_model_has_the_same_prior(family):
    fit = birt.IRT(simulate_easy_test(60), family).fit("map", **OPTIONS)
    draws = fit.idata.isel(draw=slice(3))
    log_prior = pm.stats.compute_log_prior(
        draws, model=fit.model.pymc, var_names=["intercept"], extend_inferencedata=False, progressbar=False
    )
    posterior = draws["posterior"].to_dataset()
    location, sd = (
        posterior.get(f"intercept_{x}", 3 + 0 * posterior["intercept_location"]) for x in ("location", "sd")
    )
    slope = posterior["slope"].to_numpy() if "slope" in posterior else 1
    expected = stats.norm(-slope * location.to_numpy(), sd).logpdf(posterior["intercept"])
    np.testing.assert_allclose(log_prior["intercept"], expected)


@pytest.mark.slow
def test_3pl_finds_almost_no_guessing_where_there_is_none():
    fit = birt.IRT(simulate_easy_test(300, easiness=0), "3PL").fit(draws=100, chains=2, **OPTIONS)
    assert fit.point["guessing"].mean() < 0.05


def simulate_model(name, item_count=90):
    """Return a model of an easy test and 60 persons, whose abilities have a mean of 0 and an SD of 1."""
    rng, third = np.random.default_rng(1), np.arange(item_count) % 3
    abilities = stats.zscore(np.linalg.qr(stats.zscore(rng.normal(size=(60, 4))))[0])
    slope, intercept = rng.lognormal(0.4, 0.2, item_count), rng.normal(1.5, 1, item_count)
    if name in ("correlated", "bifactor"):
        intercept *= third - 0.5
    if name == "correlated":
        slope *= 0.6 + 0.35 * third
    logits = slope * abilities[:, third * (name == "correlated")] + intercept
    logits += 0.8 * abilities[:, 1 + third] * (name == "bifactor")
    logits = logits[..., None] * ([0, 0.5, 1] if name == "nominal" else [0, 1])
    frame = pd.DataFrame((logits + rng.gumbel(size=logits.shape)).argmax(axis=-1)).add_prefix("i")
    frame = frame.assign(school=np.arange(60) // 5, half=np.arange(60) % 2)
    data = birt.Responses.from_wide(frame, "i*", max_score=logits.shape[-1] - 1)
    thirds = {k: list(data.item_ids[k::3]) for k in range(3)}
    anchors = pd.DataFrame({"slope": slope, "difficulty": -intercept / slope}, data.item_ids)[:20]
    return {
        "anchors": lambda: birt.IRT(data, "2PL", anchors=anchors),
        "multilevel": lambda: birt.IRT(data, "2PL", formula="ability ~ (1 | school)"),
        "item formula": lambda: birt.IRT(data, "2PL", formula="slope ~ item + half"),
        "nominal": lambda: birt.IRT(data, "nominal"),
        "correlated": lambda: birt.Multidimensional(data, thirds, family="2PL"),
        "bifactor": lambda: birt.Multidimensional(data, thirds, "bifactor", family="2PL"),
    }[name]()


@pytest.mark.parametrize(
    "name",
    ["anchors", *(pytest.param(x, marks=pytest.mark.slow) for x in ("multilevel", "nominal", "correlated"))],
)
def test_persons_set_the_origin_and_the_unit_of_every_model(name, tmp_path):
    fit = simulate_model(name, 240).fit("map", draws=20, **OPTIONS)
    for part in [birt.select_dimension(fit, k) for k in range(3)] if name == "correlated" else [fit]:
        abilities = birt.abilities(part, "eap")
        assert abilities["ability"].mean() == pytest.approx(0, abs=0.1)
        assert abilities["ability"].std(ddof=0) == pytest.approx(0.97, abs=0.08)
    fit.save(tmp_path / "fit.nc", persons=False)
    pd.testing.assert_frame_equal(birt.load(tmp_path / "fit.nc").population(), fit.population())


def compute_expected_priors(name, draws):
    """Return the distribution of some variables, given the others."""
    location, scale = draws[f"{'category_' * (name == 'nominal')}intercept_location"], draws["slope_scale"]
    if name == "nominal":
        return {
            "category_slope2": stats.norm(0, 1.5 * scale),
            "category_intercept2": stats.norm(-draws["category_slope2"] * location, 5),
        }
    third = np.arange(draws["slope"].shape[-1]) % 3
    main = third * (name == "correlated")
    shift, main_scale = draws["slope"] * location[..., main], scale[..., main]
    priors = {"slope": stats.norm(main_scale, 0.75 * main_scale)}
    if name == "bifactor":
        shift += draws["specific_slope"] * location[..., 1 + third]
        priors["specific_slope"] = stats.norm(0.5 * scale[..., 1 + third], scale[..., 1 + third])
    return priors | {"intercept": stats.norm(-shift, 3)}


@pytest.mark.parametrize("name", ["nominal", "correlated", "bifactor"])
def test_each_ability_has_a_location_and_a_scale(name):
    model = simulate_model(name)
    draws = model.draw_prior((50,), np.random.default_rng(0))
    log_priors = model.compute_log_priors(draws)
    for variable, prior in compute_expected_priors(name, draws).items():
        assert stats.kstest(prior.cdf(draws[variable]).ravel(), "uniform").pvalue > 0.001
        np.testing.assert_allclose(log_priors[variable], prior.logpdf(draws[variable]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nominal", "item formula", "correlated", "bifactor"])
def test_pymc_model_has_the_log_priors_of_every_model(name):
    fit = simulate_model(name, 45).fit("map", draws=10, **OPTIONS)
    variable = "category_intercept2" if name == "nominal" else "intercept"
    log_prior = pm.stats.compute_log_prior(
        fit.idata, model=fit.model.pymc, var_names=[variable], extend_inferencedata=False, progressbar=False
    )
    draws = fit.point | {key: values.to_numpy() for key, values in fit.idata["posterior"].data_vars.items()}
    np.testing.assert_allclose(log_prior[variable], fit.model.compute_log_priors(draws)[variable])
