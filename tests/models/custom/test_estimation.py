"""A user's PyMC model against the built-in models, and against PyMC's own density."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr

import bayesirt as birt
from bayesirt.estimation.estimators import select_estimator
from bayesirt.estimation.methods import _check_optimum
from bayesirt.inference import Density
from bayesirt.inference.user_graph import USER_PREFIX
from bayesirt.parameters import GaussianSite, StartingPoint
from tests.contracts.models import ignore_fit_warnings, simulate_responses

OPTIONS = {"seed": 1, "draws": 50, "progressbar": False}


def define_2pl(data, slope_mean=1.0, **arguments):
    with pm.Model(coords={"item": data.item_ids}) as pymc_model:
        slope = pm.Normal("slope", pm.Data("slope_mean", slope_mean), 1.5, dims="item")
        intercept = pm.Normal("intercept", 0, 3, dims="item")
        arguments = {name: build() for name, build in arguments.items()}
        birt.ItemResponses("responses", data, "2PL", slope=slope, intercept=intercept, **arguments)
    return pymc_model


def assert_equal_tables(actual, expected, tolerance=2e-3):
    pd.testing.assert_frame_equal(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.fixture(scope="module")
def model():
    return birt.CustomModel(define_2pl(simulate_responses()))


@pytest.mark.parametrize("survey", [False, True])
@pytest.mark.parametrize("method", ["ml", "map"])
def test_2pl_equals_the_built_in_model(model, method, survey):
    data = simulate_responses(survey=survey)
    with ignore_fit_warnings():
        fit = model.replace(data=data).fit(method, **OPTIONS)
        expected = birt.IRT(data, "2PL", hierarchical_priors=False).fit(method, **OPTIONS)
    assert_equal_tables(fit.items()[["slope", "intercept"]], expected.items()[["slope", "intercept"]])
    # Each Hessian is from the optimiser's last but one iterate.
    assert_equal_tables(fit.items().filter(like="_sd"), expected.items().filter(like="_sd"), 0.01)
    assert fit.weighted == survey
    assert fit.criteria().to_numpy() == pytest.approx(expected.criteria().to_numpy(), abs=0.05)


@pytest.mark.slow
def test_symmetric_priors_give_rising_curves(model):
    fit = birt.CustomModel(define_2pl(simulate_responses(), slope_mean=0.0)).fit("ml", **OPTIONS)
    assert_equal_tables(fit.items(), model.fit("ml", **OPTIONS).items(), 5e-3)


@pytest.mark.slow
def test_graded_steps_and_a_distant_scale_equal_the_built_in_model():
    data = simulate_responses(max_score=2)
    with pm.Model(coords={"item": data.item_ids}) as pymc_model:
        ordered = {"transform": pm.distributions.transforms.ordered, "initval": np.tile([19.0, 21.0], (9, 1))}
        steps = pm.Normal("steps", 20, 3, shape=(9, 2), **ordered)
        slope, mean = pm.LogNormal("slope", dims="item"), pt.stack([20, pm.Normal("other_mean", 20)])
        birt.ItemResponses("responses", data, "GRM", slope=slope, steps=steps, mean=mean, groups="group")
    fit = birt.CustomModel(pymc_model).fit("ml", **OPTIONS)
    expected = birt.IRT(data, "GRM", groups="group", fixed={"sd": 1}).fit("ml", **OPTIONS)
    assert fit.criteria()["loglik"] == pytest.approx(expected.criteria()["loglik"], abs=0.02)
    assert fit.items()["step2"].to_numpy() - 20 == pytest.approx(expected.items()["step2"], abs=0.01)
    assert fit.idata["posterior"]["steps"].dims == ("chain", "draw", "steps_dim_0", "steps_dim_1")


def test_items_by_group_equal_free_by_group():
    data = simulate_responses()
    with pm.Model(coords={"item": data.item_ids}) as pymc_model:
        base = pm.Normal("base", dims="item")
        difficulty = pt.stack([base, base[0].inc(pm.Normal("dif"))])
        population = {"mean": pt.stack([0, pm.Normal("impact")]), "sd": pm.LogNormal("sd", shape=2)}
        birt.ItemResponses("y", data, "Rasch", difficulty=difficulty, groups="group", **population)
    fit = birt.CustomModel(pymc_model).fit("ml", **OPTIONS)
    built_in = birt.IRT(data, "Rasch", groups="group", free_by_group={"difficulty": "q1"})
    expected = built_in.fit("ml", **OPTIONS)
    assert_equal_tables(fit.items(), expected.items(), 5e-3)
    assert_equal_tables(fit.population(), expected.population(), 5e-3)
    posterior = fit.idata["posterior"]
    assert (posterior["base"].dims[-1], posterior["difficulty"].dims[-1]) == ("item", "y_item")
    assert (posterior["sd"].dims[-1], posterior["y_sd"].dims[-1]) == ("sd_dim_0", "group")


@pytest.mark.slow
def test_mean_by_person_equals_a_latent_regression():
    data = simulate_responses()
    age = data.persons["age"].to_numpy() - data.persons["age"].mean()
    fit = birt.CustomModel(define_2pl(data, mean=lambda: pm.Normal("beta") * age)).fit("ml", **OPTIONS)
    expected = birt.IRT(data, "2PL", predictors="age").fit("ml", **OPTIONS)
    beta = expected.coefficients()["coefficient"].item()
    assert fit.idata["optimum"]["beta"].item() == pytest.approx(beta, abs=2e-3)
    assert fit.population()["sd"].item() == pytest.approx(np.hypot(1, beta * age.std()), abs=2e-3)
    ability = birt.abilities(fit)["ability"]
    assert ability.to_numpy() == pytest.approx(birt.abilities(expected)["ability"], abs=0.04)
    # New persons with the same ids have the marginal distribution, which does not depend on age.
    difference = ability - birt.abilities(fit, data=data.with_scores(data.cells.score))["ability"]
    assert np.corrcoef(difference, age)[0, 1] > 0.8
    values = birt.plausible_values(fit, 20, seed=1, progressbar=False)
    assert np.polyfit(age, values.mean("pv"), 1)[0] == pytest.approx(beta, abs=0.04)


@pytest.mark.slow
def test_tables_over_nodes_equal_the_same_family():
    data, nodes = simulate_responses(max_score=2), np.linspace(-6, 6, 49)
    with pm.Model() as pymc_model:
        slope, steps = pm.LogNormal("slope", shape=9), pm.Normal("steps", shape=(2, 9))
        logits = (slope[:, None] * (nodes - steps[..., None])).cumsum(axis=0)
        log_table = pt.special.log_softmax(pt.concatenate([0 * logits[:1], logits]), axis=0)
        birt.marginal_likelihood("x", data, log_table=log_table, log_weights=-(nodes**2) / 2, nodes=nodes)
    # The term is found in a copy of the model too.
    fit = birt.CustomModel(pymc_model.copy()).fit("ml", **OPTIONS)
    expected = birt.IRT(data, "GPCM").fit("ml", **OPTIONS)
    assert fit.criteria().to_numpy() == pytest.approx(expected.criteria().to_numpy(), abs=0.03)
    assert_equal_tables(birt.abilities(fit, "wle"), birt.abilities(expected, "wle"), 5e-3)
    assert birt.abilities(fit)["ability"].to_numpy() == pytest.approx(
        birt.abilities(expected)["ability"], abs=0.04
    )
    abilities = fit.model.simulate(fit, seed=1).persons["true_ability"]
    assert (abilities.mean(), abilities.std()) == pytest.approx((0, 1), abs=0.2)


def define_complex_model():
    """Transforms that change the shape, a recursion, a potential and a second observed variable."""
    data = simulate_responses()
    with pm.Model(coords={"item": data.item_ids}) as pymc_model:
        factor = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.LogNormal.dist(-1, 0.3, shape=2))[0]
        effects = pm.Normal("z", shape=(9, 2)) @ factor.T
        shares, zero_sum = pm.Dirichlet("shares", np.full(9, 5.0)), pm.ZeroSumNormal("zero_sum", dims="item")
        walk = pytensor.scan(lambda x, y: x + y / 2, zero_sum, pt.zeros((), "float64"), return_updates=False)
        guessing = pm.Uniform("guessing", 0, pm.Beta("limit", 3, 9))
        pm.Potential("penalty", -(effects.sum() ** 2))
        pm.Normal("outcome", effects[:, 0], 1, observed=np.linspace(0, 1, 9))
        parameters = {"slope": 9 * shares * pt.exp(effects[:, 0]), "intercept": walk + effects[:, 1]}
        birt.ItemResponses("responses", data, "3PL", guessing=guessing, **parameters)
    return pymc_model


@pytest.mark.slow
def test_density_equals_that_of_pymc():
    pymc_model, rng = define_complex_model(), np.random.default_rng(1)
    model = birt.CustomModel(pymc_model)
    density = Density(model.build_graph(birt.Grid(-7, 7, 80), StartingPoint(), with_priors=True), "numpy")
    point = {name: x + rng.normal(0, 0.2, x.shape) for name, x in pymc_model.initial_point().items()}
    expected = pymc_model.compile_logp(mode="FAST_COMPILE")(point)
    assert density(np.concatenate([np.ravel(x) for x in point.values()]))[0] == pytest.approx(
        expected, abs=0.01
    )
    with ignore_fit_warnings():
        tree = model.fit("map", **OPTIONS).idata_with("log_prior", "prior", draws=8, progressbar=False)
    priors = pm.stats.compute_log_prior(
        tree,
        model=pymc_model,
        extend_inferencedata=False,
        progressbar=False,
        compile_kwargs={"mode": "FAST_COMPILE"},
    )
    for name, expected in priors.data_vars.items():
        assert tree["log_prior"][name].sum().item() == pytest.approx(expected.sum().item())
    assert tree["prior"]["factor_corr"].shape[2:] == (2, 2)


@pytest.mark.slow
def test_partial_centring_is_a_change_of_variables():
    data, rng = simulate_responses(), np.random.default_rng(1)
    with pm.Model() as pymc_model:
        scale, location = pm.HalfNormal("scale"), pm.Normal("location")
        slope, shift = pm.LogNormal("slope", 0, scale, shape=9), pm.ZeroSumNormal("shift", scale, shape=9)
        intercept = pm.StudentT("intercept", 4, mu=location, sigma=scale, shape=9) + shift
        birt.ItemResponses("responses", data, "2PL", slope=slope, intercept=intercept)
    model, sizes = birt.CustomModel(pymc_model), {"slope": 9, "shift": 8, "intercept": 9}
    sites = {name: GaussianSite(*rng.uniform(1, 9, (2, size))) for name, size in sizes.items()}
    graph = model.build_graph(birt.Grid(-7, 7, 80), StartingPoint(prior_sites=sites), with_priors=True)
    user_graph, point = model.get_user_graph(), rng.normal(0, 0.5, 28)
    outputs = graph.evaluate_outputs(point + 1e-6 * np.eye(29, 28, -1))
    values = {name: outputs[USER_PREFIX + name] for name in user_graph.slices}
    assert user_graph.compute_coordinates(values, sites)[0] == pytest.approx(point)
    origin, *shifted = user_graph.compute_coordinates(values, None)
    pymc_point = {
        name: origin[index].reshape(x.shape)
        for (name, x), index in zip(
            pymc_model.initial_point().items(), user_graph.slices.values(), strict=True
        )
    }
    log_jacobian = np.linalg.slogdet((shifted - origin) / 1e-6)[1]
    expected = pymc_model.compile_logp(mode="FAST_COMPILE")(pymc_point) + log_jacobian
    assert Density(graph, "numpy")(point)[0] == pytest.approx(expected, abs=0.01)


def test_set_data_changes_neither_the_model_nor_its_copies():
    pymc_model = define_2pl(simulate_responses())
    names, model = list(pymc_model.named_vars), birt.CustomModel(pymc_model)
    expected = model.fit("map", **OPTIONS).items()
    pm.set_data({"slope_mean": 30.0}, model=pymc_model)
    assert_equal_tables(pickle.loads(pickle.dumps(model)).fit("map", **OPTIONS).items(), expected, 1e-9)
    assert model.prior_predictive(20, seed=1)["prior"]["slope"].mean() < 2
    assert list(pymc_model.named_vars) == names


@pytest.mark.slow
def test_fit_many_resumes_only_the_same_graph(model, tmp_path):
    def fit_model(model):
        return birt.fit_many({"a": model}, "map", folder=tmp_path, **OPTIONS)["a"]

    expected = fit_model(model)
    resumed = fit_model(same_model := birt.CustomModel(define_2pl(simulate_responses())))
    assert resumed.model is same_model and len(list(tmp_path.glob("*.nc"))) == 1
    assert_equal_tables(resumed.items(), expected.items(), 1e-12)
    other = fit_model(birt.CustomModel(define_2pl(simulate_responses(), slope_mean=3.0)))
    assert (other.items()["slope"] > expected.items()["slope"]).all()


def test_trace_of_the_free_variables_becomes_a_fit(model):
    fit = model.fit("map", **OPTIONS)
    trace = fit.idata["posterior"].to_dataset()[["slope", "intercept"]].isel(item=slice(None, None, -1))
    wrapped = birt.Fit(model, xr.DataTree.from_dict({"posterior": trace}))
    assert wrapped.get_values("difficulty") == pytest.approx(fit.get_values("difficulty"))


def test_simulation_uses_the_given_free_variables(model):
    intercept = pd.Series(np.arange(9.0), model.data.item_ids)
    items = model.simulate({"slope": 2.0, "intercept": intercept[::-1]}, seed=1).items
    assert items["true_difficulty"].to_numpy() == pytest.approx(-intercept / 2)
    assert model.simulate({"slope": 2.0}, seed=1).items["true_intercept"].std() > 1


@pytest.mark.slow
def test_asymptote_at_zero_has_valid_draws_by_ml():
    data = birt.simulate_responses("2PL", {"slope": [1.0] * 5, "intercept": [2, 1, 0, -1, -4]}, 800, seed=3)
    with pm.Model() as pymc_model:
        intercept, guessing = pm.Normal("intercept", shape=5), pm.Beta("guessing", 2, 10)
        birt.ItemResponses("responses", data, "3PL", slope=0.7, intercept=intercept, guessing=guessing)
    fit = birt.CustomModel(pymc_model).fit("ml", **OPTIONS)
    assert fit.get_values("guessing").max() < 1e-6


def test_prior_draws_are_the_same_in_threads(model):
    def draw_slopes(seed):
        return model.draw_prior((3,), np.random.default_rng(seed))["slope"]

    expected, interval = [*map(draw_slopes, range(24))], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as executor:
            np.testing.assert_array_equal([*executor.map(draw_slopes, range(24))], expected)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(("method", "tolerance"), [("ml", 0.01), ("advi", 0.1)])
def test_model_fit_equals_that_of_the_built_in_model(model, method, tolerance):
    actual, expected = (
        birt.assess_model_fit(x.fit(method, **OPTIONS))
        for x in (model, birt.IRT(model.data, hierarchical_priors=False))
    )
    assert actual["df"] == expected["df"] == 27
    assert actual["m2"] == pytest.approx(expected["m2"], rel=tolerance)


def test_warning_advises_an_intervention_instead_of_fixed(model):
    result = select_estimator(model).find_optimum(model, "ml")
    result = replace(result, mode=replace(result.mode, converged=False))
    (message,) = _check_optimum(result, result.mode.normal)
    assert "with pm.do," in message and "`fixed`" not in message
