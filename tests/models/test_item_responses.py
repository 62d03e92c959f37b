"""`ItemResponses` against direct numerical integration."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.traversal import ancestors
from scipy import special, stats

import bayesirt as birt
from bayesirt._backend import compile_graph
from bayesirt._backend.likelihood_op import LikelihoodOp
from bayesirt._backend.person_loglik import PersonLoglik
from bayesirt.models.item_responses import find_item_responses

PERSON_COUNT, ITEM_COUNT = 40, 4
SLOPE, DIFFICULTY = np.array([0.6, 1.0, 1.5, 2.5]), np.array([-1.0, 0.3, 0.0, 1.2])
STEPS = DIFFICULTY[:, None] + np.array([-0.8, 0.1, 0.9])
ITEMS = [f"q{index}" for index in range(ITEM_COUNT)]


def create_data(max_score=1, **options):
    rng = np.random.default_rng(0)
    scores = rng.integers(0, np.add(max_score, 1), (PERSON_COUNT, ITEM_COUNT)).astype(float)
    scores[rng.random(scores.shape) < 0.15] = np.nan
    frame = pd.DataFrame(scores, columns=ITEMS)
    frame = frame.assign(group=np.resize(["a", "b", "c"], PERSON_COUNT), w=rng.uniform(1, 3, PERSON_COUNT))
    return birt.Responses.from_wide(frame, ITEMS, **options)


def compute_graded_probabilities(theta, slope, steps):
    cumulative = special.expit(slope * (theta - np.reshape(steps, (-1, 1))))
    return -np.diff(np.vstack([np.ones_like(theta), cumulative, np.zeros_like(theta)]), axis=0)


def integrate_persons(data, compute_probabilities, mean=0.0, sd=1.0):
    """`compute_probabilities` maps abilities, a person and an item to the probability of each score."""
    z, loglik = np.linspace(-9, 9, 901), []
    means, sds = (np.broadcast_to(x, data.n_persons) for x in (mean, sd))
    for person, scores in enumerate(data.to_wide()[data.item_ids].to_numpy(float)):
        theta, mass = means[person] + sds[person] * z, stats.norm.pdf(z) * (z[1] - z[0])
        for item in np.flatnonzero(~np.isnan(scores)):
            mass = mass * compute_probabilities(theta, person, item)[int(scores[item])]
        loglik.append(np.log(mass.sum()))
    return np.array(loglik)


def compute_2pl(theta, person, item):
    return compute_graded_probabilities(theta, SLOPE[item], DIFFICULTY[item])


def compute_logp(data, family, **arguments):
    with pm.Model() as model:
        birt.ItemResponses("responses", data, family, **arguments)
    return compile_graph([], model.logp(sum=False))()[0]


@pytest.mark.parametrize("level", ["scalar", "group", "person"])
def test_logp_matches_numerical_integration(level):
    data = create_data()
    codes = {"scalar": 0, "group": data.grouping("group")[0], "person": np.arange(PERSON_COUNT)}[level]
    mean, sd = np.resize([3.0, -1.0, 0.5], np.max(codes) + 1), np.resize([2.0, 0.1, 1.0], np.max(codes) + 1)
    actual = compute_logp(
        data, "2PL", slope=SLOPE, difficulty=DIFFICULTY, mean=mean.squeeze(), sd=sd.squeeze(), groups="group"
    )
    np.testing.assert_allclose(
        actual, integrate_persons(data, compute_2pl, mean[codes], sd[codes]), atol=1e-4
    )


def test_steps_beyond_the_highest_score_are_ignored():
    max_score = np.array([3, 2, 1, 3])
    data, steps = create_data(max_score), np.where(np.arange(3) < max_score[:, None], STEPS, np.nan)
    expected = integrate_persons(
        data,
        lambda theta, _, item: compute_graded_probabilities(
            theta, SLOPE[item], steps[item, : max_score[item]]
        ),
    )
    actual = compute_logp(data, {"*": "GRM", "q2": "2PL"}, slope=SLOPE, steps=steps)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert np.all(compute_logp(create_data(3), "GRM", slope=SLOPE, steps=STEPS[:, ::-1]) == -np.inf)


def test_item_parameters_can_differ_by_group():
    data, shift = create_data(), np.array([[0.0], [0.5], [-1.0]]) * [1, 0, 2, 1]
    codes = data.grouping("group")[0]
    expected = integrate_persons(
        data,
        lambda theta, p, item: compute_graded_probabilities(
            theta, SLOPE[item], (DIFFICULTY + shift[codes[p]])[item]
        ),
    )
    actual = compute_logp(data, "2PL", slope=SLOPE, difficulty=DIFFICULTY + shift, groups="group")
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_weights_multiply_the_logp_and_a_series_is_aligned():
    data = create_data(survey=birt.Survey(weight="w"))
    slope, weight = pd.Series(SLOPE, ITEMS)[::-1], data.persons["w"].to_numpy()
    expected = weight / weight.mean() * integrate_persons(data, compute_2pl)
    np.testing.assert_allclose(
        compute_logp(data, "2PL", slope=slope, difficulty=DIFFICULTY), expected, atol=1e-3
    )


def test_nodes_resolve_a_long_test_with_steep_items():
    rng = np.random.default_rng(0)
    difficulty = rng.normal(0, 0.3, 100)
    probability = special.expit(4 * (rng.normal(0, 0.5, (30, 1)) - difficulty))
    data = birt.Responses.from_wide(pd.DataFrame(1 * (rng.random((30, 100)) < probability)).add_prefix("q"))
    expected = integrate_persons(
        data, lambda theta, _, item: compute_graded_probabilities(theta, 4, difficulty[item])
    )
    np.testing.assert_allclose(compute_logp(data, "2PL", slope=4, difficulty=difficulty), expected, atol=1e-4)


def build_model(data, mean_dim="group"):
    coords = {"item": data.item_ids, "group": data.grouping("group")[1], "person": data.person_ids}
    with pm.Model(coords=coords) as model:
        slope, difficulty = pm.Normal("slope", 1, dims="item"), pm.Normal("difficulty", dims="item")
        mean = pm.Normal("mean", dims=mean_dim)
        birt.ItemResponses(
            "responses", data, "2PL", slope=slope, difficulty=difficulty, mean=mean, groups="group"
        )
    return model


@pytest.mark.parametrize("mean_dim", ["group", "person"])
def test_gradient_is_right_under_any_cotangent(mean_dim):
    data, rng = create_data(survey=birt.Survey(weight="w")), np.random.default_rng(1)
    model = build_model(data, mean_dim)
    # A nonlinear function gives cotangents that depend on the parameters, and have both signs.
    cost = (rng.normal(size=PERSON_COUNT) * model.logp(model["responses"], sum=False)[0] ** 2).sum()
    function = compile_graph(model.value_vars, [cost, *pt.grad(cost, model.value_vars)])
    point = [SLOPE, DIFFICULTY, rng.normal(size=len(model.coords[mean_dim]))]
    for index, gradient in enumerate(function(*point)[1:]):
        step = [1e-5 * rng.normal(size=len(x)) * (k == index) for k, x in enumerate(point)]
        upper, lower = (
            function(*(x + sign * h for x, h in zip(point, step, strict=True)))[0] for sign in (1, -1)
        )
        assert gradient @ step[index] == pytest.approx((upper - lower) / 2, rel=1e-3)


def test_summed_logp_and_its_gradient_take_one_pass():
    model = build_model(create_data())
    total = rewrite_pregrad(model.logp(model["responses"]))
    outputs = [total, *pt.grad(total, model.value_vars)]
    ops = [node.op for node in {variable.owner for variable in ancestors(outputs)} if node]
    assert [isinstance(op, LikelihoodOp) for op in ops if isinstance(op, LikelihoodOp | PersonLoglik)] == [
        True
    ]
    actual = compile_graph(model.value_vars, [total])(SLOPE, DIFFICULTY, np.zeros(3))[0]
    assert actual == pytest.approx(integrate_persons(create_data(), compute_2pl).sum(), abs=0.01)


def test_draws_follow_the_model_and_keep_the_missing_responses():
    data = create_data()
    model = pm.do(
        build_model(data), {"slope": SLOPE, "difficulty": DIFFICULTY, "mean": np.array([-1.0, 0, 2])}
    )
    draws = pm.draw(model["responses"], 400, random_seed=1, mode="FAST_COMPILE")
    is_missing = data.to_wide()[ITEMS].isna().to_numpy()
    assert np.all((draws == -1) == is_missing)
    theta = np.array([-1.0, 0, 2])[data.grouping("group")[0], None, None] + stats.norm.ppf(
        np.linspace(0.001, 0.999, 500)[:, None]
    )
    expected = special.expit(SLOPE * (theta - DIFFICULTY)).mean(axis=1)
    np.testing.assert_allclose(draws.mean(axis=0)[~is_missing], expected[~is_missing], atol=0.1)


def test_observe_replaces_the_scores():
    data = create_data()
    reversed_data, scores = data.with_scores(1 - data.cells.score), data.to_wide()[ITEMS].to_numpy(float)
    model = pm.observe(build_model(data), {"responses": np.nan_to_num(1 - scores, nan=-1).astype("int8")})
    logp = compile_graph(model.value_vars, model.logp(model["responses"], sum=False))
    point = {"slope": SLOPE, "difficulty": DIFFICULTY, "mean": np.zeros(3)}
    actual = logp(*(point[variable.name] for variable in model.value_vars))[0]
    np.testing.assert_allclose(actual, integrate_persons(reversed_data, compute_2pl), atol=1e-3)
    np.testing.assert_array_equal(find_item_responses(model)[0].data.cells.score, reversed_data.cells.score)
    with pytest.raises(birt.DataError, match="'responses' must have the shape"):
        pm.observe(model, {"responses": np.zeros(scores.shape, "int8")}).logp()


def test_sparse_data_have_a_column_for_each_position(monkeypatch):
    monkeypatch.setattr("bayesirt.core.response_law._MAX_TABLE_SIZE", 0)
    monkeypatch.setattr("bayesirt.core.response_law._MAX_ENTRIES_PER_RESPONSE", 0)
    model = build_model(data := create_data())
    assert model.named_vars_to_dims["responses"] == ("person", "item_position")
    assert find_item_responses(model)[0].data is data


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("2PL", {"slope": np.ones(3), "intercept": 0}, r"`slope` has the shape \(3,\).*\(item\) = \(4,\)"),
        ("2PL", {"slope": 1, "intercept": 0, "mean": np.ones(3)}, r"`mean` has the shape \(3,\)"),
        ("2PL", {"slope": 1}, "needs the parameters 'intercept'"),
        ("2PL", {"slope": 1, "intercept": 0, "difficulty": 0}, "Give only one"),
        ("2PL", {"slope": 1, "intercept": 0, "guessing": 0}, "no parameter `guessing`"),
        ("2PL", {"slope": "high", "intercept": 0}, "`slope` must be numbers"),
        ("GRM", {"slope": 1, "difficulty": 0}, "needs `steps`"),
        ("GRM", {"slope": 1, "steps": np.ones((4, 2))}, "last axis must have the length 3"),
    ],
)
def test_invalid_arguments_are_named(family, arguments, message):
    with pytest.raises(birt.ModelError, match=f"'responses'.*{message}"):
        compute_logp(create_data(3 if family == "GRM" else 1), family, **arguments)


@pytest.mark.parametrize(
    ("dim", "labels", "argument"),
    [
        ("item", ITEMS[::-1], "intercept"),
        ("task", ITEMS[::-1], "intercept"),
        ("country", ["c", "b", "a"], "mean"),
    ],
)
def test_labels_in_another_order_are_rejected(dim, labels, argument):
    with (
        pm.Model(coords={dim: labels}),
        pytest.raises(birt.ModelError, match=f"`{argument}` .from 'x'.*{dim}"),
    ):
        arguments = {"intercept": 0, argument: 2 * pm.Flat("x", dims=dim)}
        birt.ItemResponses("responses", create_data(), "Rasch", groups="group", **arguments)


@pytest.mark.slow
def test_pm_sample_matches_the_built_in_model():
    data = birt.datasets.load("lsat")
    with pm.Model(coords={"item": data.item_ids}):
        slope, intercept = pm.Normal("slope", 1, 1.5, dims="item"), pm.Normal("intercept", 0, 3, dims="item")
        birt.ItemResponses("responses", data, "2PL", slope=slope, intercept=intercept)
        trace = pm.sample(chains=2, random_seed=1, progressbar=False)
        pm.compute_log_likelihood(trace, progressbar=False)
        pm.sample_posterior_predictive(trace, extend_inferencedata=True, random_seed=1, progressbar=False)
    expected = birt.IRT(data, hierarchical_priors=False).fit("map", seed=1).items()
    np.testing.assert_allclose(
        trace["posterior"]["intercept"].median(("chain", "draw")), expected["intercept"], atol=0.1
    )
    assert trace["log_likelihood"]["responses"].dims == ("chain", "draw", "person")
    predicted = trace["posterior_predictive"]["responses"].mean(("chain", "draw", "person"))
    np.testing.assert_allclose(predicted, data.to_wide().mean(), atol=0.01)
