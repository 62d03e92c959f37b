"""`Model.pymc` as a generative PyMC model, against the fitted graph and the package's own simulation."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.traversal import ancestors

import bayesirt as birt
from bayesirt._backend import compile_graph
from bayesirt._backend.likelihood_op import LikelihoodOp
from bayesirt.estimation.estimators import find_posterior_mode
from bayesirt.estimation.from_trace import _find_graph_coordinates
from bayesirt.estimation.objective import Objective
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from tests.contracts.models import (
    DIMENSION_MODELS,
    DIMENSIONS,
    FORMULA_MODELS,
    define_formula_model,
    define_model,
    fit_model,
    ignore_fit_warnings,
)
from tests.contracts.models import MODELS as BASIC_MODELS

NESTED_PRIOR = birt.Prior(
    "LogNormal", mu=birt.Prior("Normal", sigma=0.5), sigma=birt.Prior("HalfNormal", sigma=0.5)
)
MODELS = {**BASIC_MODELS, **FORMULA_MODELS, **DIMENSION_MODELS} | {
    "3pl_groups": define_model(birt.IRT, "3PL", groups="group"),
    "4pgl_groups": define_model(birt.IRT, "4PGL", groups="group"),
    "1pl": define_model(birt.IRT, "1PL"),
    "4pl": define_model(birt.IRT, "4PL", fixed={"guessing": {"q1": 0, "q2": 0.2}}),
    "mixed_families": define_model(
        birt.IRT, {"*": "2PL", "q1": "3PL", "q2": "4PLQ", "q3": "3PLRH", "q4": "4PGL"}
    ),
    "nested_prior": define_model(birt.IRT, "2PL", priors={"slope": NESTED_PRIOR}),
    "weighted_crossed": define_model(
        birt.Crossed,
        "school",
        survey=True,
        predictors="age",
        item_predictors="format",
        fixed={"intercept": {"q1": 1}},
    ),
    "class_predictors": define_model(birt.MixtureRasch, 2, starts=1, predictors="age"),
    "polytomous_classes": define_model(birt.UnconstrainedMixtureRasch, 2, starts=1, max_score=2),
    "random_slopes": define_formula_model(
        "2PL", formula=["ability ~ age + (1 + age + is_y | school)", "sd ~ is_y"]
    ),
    "slope_formula": define_formula_model(
        "GPCM", 2, formula=["slope ~ item + is_y", "difficulty ~ item + rater"]
    ),
    "fixed_correlations": define_model(
        birt.Multidimensional, DIMENSIONS, nodes=256, fixed={"correlation": 0.5}
    ),
}
QUICK_MODELS = ["irt_groups"]
FAST = {"mode": "FAST_COMPILE"}


def build_model(name):
    with ignore_fit_warnings():
        model = MODELS[name]()
        return model, model.pymc, find_posterior_mode(model)


def compile_logp(pymc_model, name="responses"):
    """Return the terms of one variable as a function of the reported variables."""
    pymc_model = pm.model.transform.conditioning.remove_value_transforms(pymc_model)
    function = compile_graph(pymc_model.value_vars, pymc_model.logp(pymc_model[name], sum=False))
    return lambda values: function(*(values[variable.name] for variable in pymc_model.value_vars))[0]


def compute_loglik(model, values):
    rule, model_data = find_posterior_mode(model).quadrature, model.model_data
    rule = birt.Grid(-12, 12, 601) if isinstance(rule, birt.Grid) else rule
    return model_data.weight * model.compute_pattern_loglik(values, rule)[model_data.plan.pattern]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK_MODELS else pytest.mark.slow) for name in MODELS]
)
def test_density_and_reported_variables_match_the_fitted_graph(name):
    """The two densities differ by the Jacobian between their coordinates, which is computed numerically."""
    model, pymc_model, mode = build_model(name)
    assert set(pymc_model.named_vars) == {*model.posterior_variables, "responses"}
    assert not pymc_model.potentials
    names = [variable.name for variable in pymc_model.unobserved_RVs]
    logp = rewrite_pregrad(pymc_model.logp())
    function = compile_graph(pymc_model.value_vars, [logp, *pt.grad(logp, pymc_model.value_vars)])
    report = compile_graph(pymc_model.value_vars, pymc_model.replace_rvs_by_values(pymc_model.unobserved_RVs))
    limits = np.cumsum([variable.type.shape[0] for variable in pymc_model.value_vars])
    transforms = [(x, pymc_model.rvs_to_transforms[x]) for x in pymc_model.free_RVs]
    inputs = {x: x.type() for x in pymc_model.free_RVs}
    outputs = [transform.forward(x, *x.owner.inputs) if transform else x for x, transform in transforms]
    unconstrain = compile_graph([*inputs.values()], pm.pytensorf.replace_vars_in_graphs(outputs, inputs))

    def convert_values(values):
        return np.concatenate(unconstrain(*(values[x.name] for x in inputs)))

    def convert_point(point):
        return convert_values(objective.graph.evaluate_outputs(point))

    differences, rng = [], np.random.default_rng(0)
    objective = Objective(model, "map", mode.quadrature, mode.start)
    points = objective.density.start + rng.normal(0, 0.1, (3, limits[-1]))
    for point in points:
        z, expected = convert_point(point), objective.graph.evaluate_outputs(point)
        for key, actual in zip(names, report(*np.split(z, limits[:-1])), strict=True):
            np.testing.assert_allclose(actual, expected[key], atol=1e-6, err_msg=key)
        jacobian = [(convert_point(point + step) - z) / 1e-6 for step in 1e-6 * np.eye(len(z))]
        value, *gradients = function(*np.split(z, limits[:-1]))
        differences.append(value + np.linalg.slogdet(jacobian)[1] - objective.posterior_density(point)[0])
    assert np.ptp(differences) < 1e-3
    step = 1e-6 * rng.normal(size=len(z))
    upper, lower = (function(*np.split(z + sign * step, limits[:-1]))[0] for sign in (1, -1))
    assert np.concatenate(gradients) @ step == pytest.approx((upper - lower) / 2, rel=1e-4)

    by_person = compile_logp(pymc_model)(expected)
    np.testing.assert_allclose(by_person, compute_loglik(model, expected), atol=0.02)
    total = compile_graph(pymc_model.value_vars, [pymc_model.logp(pymc_model["responses"])])
    if isinstance(mode.quadrature, ExpectationPropagation):
        # Only the total extrapolates the rule's correction from the mode.
        z, by_person = convert_values(mode.values), compile_logp(pymc_model)(mode.values)
    assert total(*np.split(z, limits[:-1]))[0] == pytest.approx(by_person.sum(), abs=1e-5)
    recovered = _find_graph_coordinates(model, objective.graph.evaluate_outputs(points[None]))
    np.testing.assert_allclose(recovered[0], points, atol=1e-4)

    prior = pm.sample_prior_predictive(3, pymc_model, random_seed=1, compile_kwargs=FAST)
    scores = prior["prior_predictive"]["responses"].to_numpy()[0]
    assert np.all((scores == -1) == model.data.to_wide()[model.data.item_ids].isna().to_numpy())
    log_prior = pm.stats.compute_log_prior(
        {"posterior": prior["prior"]},
        model=pymc_model,
        extend_inferencedata=False,
        progressbar=False,
        compile_kwargs=FAST,
    )
    assert all(np.isfinite(array).all() for array in log_prior.values())


def evaluate_total(pymc_model, values):
    """Return the summed log-likelihood at the reported `values`, in the form that a sampler evaluates."""
    inputs = {x: pt.constant(values[x.name]) for x in pymc_model.free_RVs}
    outputs = [
        transform.forward(x, *x.owner.inputs) if (transform := pymc_model.rvs_to_transforms[x]) else x
        for x in inputs
    ]
    point = compile_graph([], pm.pytensorf.replace_vars_in_graphs(outputs, inputs))()
    return compile_graph(pymc_model.value_vars, [pymc_model.logp(pymc_model["responses"])])(*point)[0]


SLOPES, LOCATIONS = np.linspace(0, 4, 9), np.linspace(-2, 1, 9)


@pytest.mark.parametrize(
    ("name", "intervention", "compute_changes"),
    [
        ("irt_groups", {"difficulty": LOCATIONS}, lambda x: {"intercept": -x["slope"] * LOCATIONS}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("irt_rasch", {"slope": SLOPES}, None),
                ("1pl", {"slope": SLOPES}, None),
                ("irt_groups", {"mean": np.array([-3.0, 5.0]), "sd": np.array([0.2, 2.0])}, None),
                ("irt_3pl", {"guessing": np.zeros(9)}, None),
                (
                    "irt_grm",
                    {"step1": LOCATIONS, "step2": LOCATIONS + 2},
                    lambda x: {"intercept": -x["slope"] * (LOCATIONS + 1), "gap1": 2 * x["slope"]},
                ),
                ("lltm", {"coefficient": np.zeros(2)}, lambda _: {"intercept": np.zeros(9)}),
                ("crossed", {"intercept": LOCATIONS, "school_effect": np.zeros(12)}, None),
                ("mixture_rasch", {"location": np.array([1.0, 3.0])}, None),
            ]
        ),
    ],
)
def test_intervention_reaches_the_likelihood(name, intervention, compute_changes):
    model, pymc_model, mode = build_model(name)
    values = mode.values | intervention | (compute_changes(mode.values) if compute_changes else {})
    expected, intervened = compute_loglik(model, values), pm.do(pymc_model, intervention)
    np.testing.assert_allclose(compile_logp(intervened)(mode.values), expected, atol=2e-3)
    assert evaluate_total(intervened, mode.values) == pytest.approx(expected.sum(), abs=0.05)


@pytest.mark.slow
def test_intervention_without_an_effect_is_rejected():
    _, pymc_model, mode = build_model("crossed")
    with pytest.raises(birt.ModelError, match=r"do not depend on 'sd'.*'sd_school', 'sd_pupil'"):
        evaluate_total(pm.do(pymc_model, {"sd": np.array([2.0])}), mode.values)


@pytest.mark.slow
def test_observed_parameters_and_scores_reach_the_likelihood():
    model, pymc_model, mode = build_model("irt_rasch")
    table = pymc_model.rvs_to_values[pymc_model["responses"]].data
    observed = pm.observe(
        pymc_model, {"intercept": LOCATIONS, "responses": np.where(table < 0, table, 1 - table)}
    )
    reversed_model = birt.IRT(model.data.with_scores(1 - model.data.cells.score), "Rasch")
    expected = compute_loglik(reversed_model, mode.values | {"intercept": LOCATIONS})
    assert evaluate_total(observed, mode.values) == pytest.approx(expected.sum(), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["irt_rasch", "1pl"])
def test_sampler_evaluates_sum_scores_in_one_pass(name):
    model, pymc_model, _ = build_model(name)
    logp = rewrite_pregrad(pymc_model.logp())
    nodes = {variable.owner for variable in ancestors(pt.grad(logp, pymc_model.value_vars)) if variable.owner}
    (node,) = [node for node in nodes if isinstance(node.op, LikelihoodOp)]
    assert len(node.inputs[-1].get_value()) == len(model.reduced_data.plan.weight) < 30
    assert not any("ModelError" in str(node.op) for node in nodes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["irt_survey", "irt_rasch", "bifactor"])
def test_gradient_is_right_under_any_cotangent(name):
    model, pymc_model, _ = build_model(name)
    rng = np.random.default_rng(0)
    cost = rng.normal(size=model.data.n_persons) @ pymc_model.logp(pymc_model["responses"], sum=False)[0]
    gradients = pt.grad(cost, pymc_model.value_vars, disconnected_inputs="ignore")
    function = compile_graph(pymc_model.value_vars, [cost, *gradients])
    point, step = ([rng.normal(0, sd, x.type.shape) for x in pymc_model.value_vars] for sd in (0.5, 1e-6))
    upper, lower = (
        function(*(x + sign * h for x, h in zip(point, step, strict=True)))[0] for sign in (1, -1)
    )
    assert np.concatenate(function(*point)[1:]) @ np.concatenate(step) == pytest.approx(
        (upper - lower) / 2, rel=1e-4
    )


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("irt", "ml"),
        *(
            pytest.param(name, "map", marks=pytest.mark.slow)
            for name in ["irt_groups", "crossed", "partial_invariance", "latent_class", "correlated"]
        ),
    ],
)
def test_pymc_functions_take_a_fit(name, method):
    fit = fit_model(name, method)
    idata, options = (
        fit.idata.isel(draw=slice(20), missing_dims="ignore"),
        {"model": fit.model.pymc, "progressbar": False, "compile_kwargs": FAST},
    )
    actual = pm.compute_log_likelihood(idata, extend_inferencedata=False, **options)["responses"]
    values = {key: array.to_numpy() for key, array in idata["constant_data"].items()}
    values |= {key: array.to_numpy()[0, 3] for key, array in idata["posterior"].items()}
    np.testing.assert_allclose(actual[0, 3], compute_loglik(fit.model, values), atol=0.01)
    assert actual.indexes["person"].equals(fit.model.data.person_ids)
    log_prior = pm.stats.compute_log_prior(idata, extend_inferencedata=False, **options)
    assert all(np.isfinite(array).all() for array in log_prior.values())
    scores = pm.sample_posterior_predictive(idata, random_seed=1, **options)["posterior_predictive"][
        "responses"
    ]
    means = scores.where(scores >= 0).mean(scores.dims[:3])
    np.testing.assert_allclose(means, fit.model.data.to_wide()[fit.model.data.item_ids].mean(), atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [True, False])
def test_intervention_reaches_predictions_from_a_fit(is_shared):
    fit = fit_model("irt_groups")
    intervened = pm.do(fit.model.pymc, {"intercept": np.full(9, 30.0)}, make_interventions_shared=is_shared)
    predictions = pm.sample_posterior_predictive(
        fit.idata, intervened, progressbar=False, compile_kwargs=FAST
    )
    assert not (predictions["posterior_predictive"]["responses"] == 0).any()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["2PL", "3PL"])
def test_trace_is_corrected_like_a_fit(family):
    """Uncorrected draws of a weighted fit stand in for a trace, so the corrected draws must be the fit's."""
    model = define_model(birt.IRT, family, survey=True, groups="group")()
    with ignore_fit_warnings():
        fit = model.fit(draws=100, tune=200, chains=1, seed=1, progressbar=False)
        trace = xr.DataTree.from_dict({"posterior": fit.idata["posterior_raw"].to_dataset()})
        wrapped = birt.Fit(model, trace)
    expected = fit.idata["posterior"]["intercept"]
    errors = abs(wrapped.idata["posterior"]["intercept"] - expected) / expected.std(("chain", "draw"))
    assert errors.mean() < 0.02


def test_standard_multivariate_normal_has_no_mean():
    model, pymc_model, _ = build_model("correlated")
    assert set(pymc_model.named_vars) == {*model.posterior_variables, "responses"} - {"mean"}
