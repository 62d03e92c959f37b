"""The log-spline distribution, against numerical integration and known populations."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import interpolate, stats
from scipy.special import expit, softmax

import bayesirt as birt
from bayesirt.estimation.objective import Objective
from bayesirt.parameters import StartingPoint
from tests.support import create_responses, simulate_logistic_frame

ITEM_COUNT = 24
SLOPE, DIFFICULTY = np.resize([1.0, 1.4, 1.2, 1.8], ITEM_COUNT), np.linspace(-2, 2, ITEM_COUNT)
POINTS = np.linspace(-12, 12, 4801)
COEFFICIENTS = [-1.2, -1.5, 0.8, 1.0]
POPULATIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: -rng.gamma(8, size=size),
    "bimodal": lambda rng, size: rng.normal(size=size) + 3.5 * (rng.random(size) < 0.4),
}


def simulate_responses(ability, item_count=ITEM_COUNT, survey=None, **persons):
    slope, difficulty = (values[:: ITEM_COUNT // item_count] for values in (SLOPE, DIFFICULTY))
    frame = simulate_logistic_frame(7, len(ability), item_count, slope, -slope * difficulty, theta=ability)
    frame.attrs = {}
    return create_responses(frame.assign(**persons), survey=survey)


def fit_spline(data, method="ml", family="2PL", **settings):
    return birt.IRT(data, family, distribution="spline", **settings).fit(method, seed=1, progressbar=False)


@cache
def fit_population(name, distribution="spline"):
    """Return the standardised abilities, and their fit."""
    ability = stats.zscore(POPULATIONS[name](np.random.default_rng(1), 8000))
    model = birt.IRT(simulate_responses(ability), distribution=distribution)
    return ability, model.fit("ml", seed=1, progressbar=False)


def compute_reference_shape(coefficients):
    """Return standardised points and their weights, from the manual's definition and SciPy's B-splines."""
    powers = np.vander(np.clip(np.arange(-5.0, 6), -3, 3), 7, increasing=True)
    splines = interpolate.BSpline(np.arange(-7.0, 8), powers, 3)(np.clip(POINTS, -4, 4))
    upper = np.linalg.qr(splines * np.sqrt(softmax(-(POINTS**2) / 2))[:, None], mode="r")
    terms = (splines @ np.linalg.inv(upper) * np.sign(upper.diagonal()))[:, 3:] * [0.3, 0.2, 0.12, 0.08]
    weights = softmax(terms @ coefficients - POINTS**2 / 2)
    centred = POINTS - weights @ POINTS
    return centred / np.sqrt(weights @ centred**2), weights


def compute_ks_distance(sample, coefficients):
    points, weights = compute_reference_shape(coefficients)
    return stats.kstest(np.ravel(sample), lambda x: np.interp(x, points, weights.cumsum() - weights / 2))[0]


@pytest.fixture(scope="module")
def grouped_data():
    rng = np.random.default_rng(2)
    group, x = rng.integers(2, size=1500), rng.normal(size=1500)
    ability = 0.6 * group + 0.4 * x + (1 + 0.3 * group) * stats.zscore(POPULATIONS["skewed"](rng, 1500))
    return simulate_responses(ability, 12, group=group, x=x, school=np.arange(1500) % 30)


@pytest.fixture(scope="module")
def grouped_fit(grouped_data):
    return fit_spline(grouped_data, groups="group", predictors="x")


def test_likelihood_matches_numerical_integration(grouped_data, grouped_fit):
    values, persons = grouped_fit.point, grouped_data.persons
    points, weights = (array[::10] for array in compute_reference_shape(values["spline"]))
    shift = grouped_fit.coefficients()["coefficient"].item() * (persons["x"] - persons["x"].mean())
    loglik = 0.0
    for group, offset, scores in zip(persons["group"], shift, grouped_data.to_wide().to_numpy(), strict=True):
        ability = values["mean"][group] + offset + values["sd"][group] * points
        p = expit(np.outer(ability, values["slope"]) + values["intercept"])
        loglik += np.log(np.where(scores == 1, p, 1 - p).prod(axis=1) @ weights / weights.sum())
    assert grouped_fit.criteria()["loglik"] == pytest.approx(loglik, abs=0.02)
    assert grouped_fit.criteria()["n_parameters"] == 24 + 3 + 4


@pytest.mark.parametrize("settings", [{}, {"groups": "group", "predictors": "x"}])
def test_graph_matches_the_node_table_and_finite_differences(grouped_data, settings):
    model = birt.IRT(grouped_data, distribution="spline", **settings)
    # With predictors, this many nodes split the patterns into several chunks.
    grid = birt.Grid(-7, 7, 160)
    objective = Objective(model, "ml", grid, StartingPoint({"spline": np.array(COEFFICIENTS)}))
    point = objective.density.start

    def compute_loglik(point):
        loglik = model.compute_pattern_loglik(objective.evaluate_outputs(point), grid)
        return model.model_data.plan.weight @ loglik

    value, gradient = objective.density(point)
    steps = 1e-5 * np.eye(len(point))[22:]
    expected = [(compute_loglik(point + step) - compute_loglik(point - step)) / 2e-5 for step in steps]
    assert value == pytest.approx(compute_loglik(point), rel=1e-10)
    assert_allclose(gradient[22:], expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("coefficients", [COEFFICIENTS, [0, 0, 0, 0], [3, 3, -3, 3]])
def test_reported_moments_are_those_of_the_distribution(coefficients):
    fixed = {"slope": 1, "intercept": 0, "mean": 0.5, "sd": 1.5, "spline": coefficients}
    model = birt.IRT(simulate_responses(np.zeros(30), 4), distribution="spline", fixed=fixed)
    values, nodes = model.draw_prior((), np.random.default_rng(0)), 3 * POINTS
    weights = np.exp(model.distribution.compute_log_weights(values, model.model_data.covariates, nodes)[0])
    expected = [0, 1, values["skewness"].item(), values["kurtosis"].item() + 3]
    assert_allclose([weights @ ((nodes - 0.5) / 1.5) ** k for k in range(1, 5)], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["skewed", "bimodal"])
def test_shape_and_items_are_recovered(name):
    (ability, fit), normal_fit = fit_population(name), fit_population(name, "normal")[1]
    population = fit.population().iloc[0]
    assert (population["mean"], population["sd"]) == (0, 1)
    assert population["skewness"] == pytest.approx(stats.skew(ability), abs=0.15)
    assert compute_ks_distance(ability, fit.point["spline"]) < 0.02 < stats.kstest(ability, "norm")[0] / 2

    def compute_mean_square_z(table):
        errors = table[["slope", "intercept"]] - np.column_stack([SLOPE, -SLOPE * DIFFICULTY])
        return np.mean((errors.to_numpy() / table[["slope_sd", "intercept_sd"]].to_numpy()) ** 2)

    assert compute_mean_square_z(fit.items()) < 1.5 < 2 < compute_mean_square_z(normal_fit.items())
    assert fit.criteria()["bic"] < normal_fit.criteria()["bic"]


def test_normal_data_give_the_normal_fit():
    fit, normal_fit = fit_population("normal")[1], fit_population("normal", "normal")[1]
    assert 0 < 2 * (fit.criteria()["loglik"] - normal_fit.criteria()["loglik"]) < stats.chi2.ppf(0.99, 4)
    for name in ("slope", "intercept"):
        assert ((fit.items() - normal_fit.items())[name].abs() < normal_fit.items()[f"{name}_sd"]).all()
    fixed_fit = fit_spline(fit.data, fixed={"spline": 0})
    assert_allclose(fixed_fit.point["slope"], normal_fit.point["slope"], atol=2e-3)


def test_groups_and_predictors_are_recovered(grouped_fit):
    table = pd.concat([grouped_fit.population().iloc[1], grouped_fit.coefficients().iloc[0]])
    for name, expected in {"mean": 0.6, "sd": 1.3, "coefficient": 0.4, "skewness": -(0.5**0.5)}.items():
        assert abs(table[name] - expected) < 3 * table[f"{name}_sd"]


def test_reflecting_the_scale_preserves_the_likelihood(grouped_fit):
    model, values = grouped_fit.model, grouped_fit.point
    reflected = model.resolve_symmetry(values, {"slope": -values["slope"]})
    assert_allclose(reflected["skewness"], -values["skewness"])
    assert_allclose(reflected["kurtosis"], values["kurtosis"])
    grid = birt.Grid(-9, 9, 60)
    assert_allclose(*(model.compute_pattern_loglik(draw, grid) for draw in (values, reflected)))


def test_simulated_abilities_have_the_shape():
    model = birt.IRT(simulate_responses(np.zeros(20_000), 4), distribution="spline")
    ability = model.simulate({"spline": COEFFICIENTS, "mean": 1, "sd": 2}, seed=1).persons["true_ability"]
    assert compute_ks_distance((ability - 1) / 2, COEFFICIENTS) < 0.012
    assert stats.kstest(model.simulate({"slope": 1}, seed=1).persons["true_ability"], "norm")[0] < 0.012


def test_eap_matches_numerical_integration():
    fit = fit_population("bimodal")[1]
    points, weights = compute_reference_shape(fit.point["spline"])
    p = expit(np.outer(points, fit.point["slope"]) + fit.point["intercept"])
    joint = np.array(
        [np.where(row == 1, p, 1 - p).prod(axis=1) for row in fit.data.to_wide().to_numpy()[:20]]
    )
    joint *= weights
    assert_allclose(birt.abilities(fit)["ability"][:20], joint @ points / joint.sum(axis=1), atol=0.01)


@pytest.mark.parametrize("draw", [birt.ability_draws, birt.plausible_values])
def test_draws_of_ability_have_the_shape(draw):
    ability, fit = fit_population("bimodal")
    values = draw(fit, 5, seed=1, progressbar=False).to_numpy().ravel()
    assert stats.ks_2samp(values, ability)[0] < 0.02


def test_new_persons_without_responses_get_the_fitted_shape():
    fit = fit_population("bimodal")[1]
    data = create_responses(pd.DataFrame({"q12": np.full(5000, np.nan)}), max_score=1)
    values = birt.plausible_values(fit, 4, data=data, seed=1, progressbar=False)
    assert compute_ks_distance(values.to_numpy(), fit.point["spline"]) < 0.012


def test_anchors_free_the_mean_and_sd():
    ability = 0.5 + 0.8 * stats.zscore(POPULATIONS["skewed"](np.random.default_rng(3), 4000))
    population = fit_spline(simulate_responses(ability), anchors=fit_population("normal")[1]).population()
    expected = [0.5, 0.8, stats.skew(ability)]
    assert (np.abs(population[["mean", "sd", "skewness"]].iloc[0] - expected) < [0.05, 0.05, 0.25]).all()


@pytest.mark.slow
def test_weights_restore_the_shape_of_the_population():
    ability = np.random.default_rng(4).normal(size=12_000)
    probability = np.where(np.abs(ability) < 0.5, 0.2, 1)
    is_sampled = np.random.default_rng(5).random(len(ability)) < probability
    data = simulate_responses(
        ability[is_sampled], survey=birt.Survey(weight="weight"), weight=1 / probability[is_sampled]
    )
    weighted, unweighted = (fit_spline(d, "map").point["spline"] for d in (data, data.with_survey(None)))
    assert compute_ks_distance(ability, weighted) < 0.02 < 0.04 < compute_ks_distance(ability, unweighted)


@pytest.mark.parametrize("persons", [True, False])
def test_a_saved_fit_scores_like_the_original(grouped_data, grouped_fit, persons, tmp_path):
    grouped_fit.save(tmp_path / "fit.nc", persons=persons)
    loaded, data = birt.load(tmp_path / "fit.nc"), grouped_data.select(persons=np.arange(1500) < 40)
    pd.testing.assert_frame_equal(loaded.population(), grouped_fit.population())
    pd.testing.assert_frame_equal(*(birt.abilities(fit, data=data) for fit in (loaded, grouped_fit)))


def test_copies_keep_the_distribution(grouped_fit):
    model = grouped_fit.model
    for copy in (pickle.loads(pickle.dumps(model)), model.replace(family="Rasch")):
        assert copy.settings["distribution"] == "spline" and "spline ~ Normal" in repr(copy)


def test_invalid_arguments_are_named(grouped_data):
    with pytest.raises(birt.ModelError, match=r"`distribution` 'splines'.*spline"):
        birt.IRT(grouped_data, distribution="splines")
    with pytest.raises(birt.ModelError, match="`fixed` names 'spline'"):
        birt.IRT(grouped_data, fixed={"spline": 0})
    with pytest.raises(birt.ModelError, match="'spline' has 2 values for 4 terms"):
        birt.IRT(grouped_data, distribution="spline", fixed={"spline": [0, 1]})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nuts", "advi"])
def test_posterior_agrees_with_its_mode(method):
    data = simulate_responses(fit_population("bimodal")[0][:1500])
    fit, optimum = fit_spline(data, method), fit_spline(data, "map")
    for name in ("skewness", "kurtosis"):
        actual, expected = (f.population()[[name, f"{name}_sd"]].to_numpy()[0] for f in (fit, optimum))
        assert abs(actual[0] - expected[0]) < expected[1]
        assert actual[1] == pytest.approx(expected[1], rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ml", pytest.param("nuts", marks=pytest.mark.slow)])
def test_random_effects_and_new_clusters(method, tmp_path):
    rng, school = np.random.default_rng(6), np.arange(3000) // 50
    effect, residual = (
        0.5 * stats.zscore(rng.normal(size=60)),
        stats.zscore(POPULATIONS["bimodal"](rng, 3000)),
    )
    data = simulate_responses(effect[school] + residual, school=school)
    fit = fit_spline(data, method, formula="ability ~ (1 | school)")
    assert compute_ks_distance(residual, fit.point["spline"]) < 0.025
    assert fit.point["sd_school_ability"].item() == pytest.approx(0.5, abs=0.07)

    fit.save(tmp_path / "fit.nc", persons=False)
    model, values = (loaded := birt.load(tmp_path / "fit.nc")).model, loaded.point
    nodes, covariates = POINTS[::10], model.get_model_data(data).covariates
    weights = np.exp(model.distribution.compute_log_weights(values, covariates, nodes)[0])
    points, residual_weights = compute_reference_shape(values["spline"])
    expected = stats.norm.pdf(nodes[:, None], points, values["sd_school_ability"]) @ residual_weights
    assert_allclose(weights, expected / expected.sum(), atol=1e-6)
