"""The kernel against a brute-force sum for each person."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.special import log_softmax, logsumexp

from bayesirt._backend import compile_graph
from bayesirt._backend.native import NativeDensity
from bayesirt.likelihood import GridLikelihood, NormalLikelihood, Plan
from bayesirt.parallel import map_parallel


def make_test_case(seed, n_persons=300, n_items=11, n_scores=3, n_nodes=13, logit_sd=1.0, response_rate=0.8):
    rng = np.random.default_rng(seed)
    scores = rng.binomial(n_scores - 1, 0.25, (n_persons, n_items))
    is_observed = rng.random(scores.shape) < response_rate
    is_observed[0] = False
    group = rng.integers(3, size=n_persons)
    log_table = log_softmax(logit_sd * rng.normal(size=(n_scores, n_items, n_nodes)), axis=0)
    log_prior = log_softmax(rng.normal(size=(3, n_nodes)), axis=1)
    terms = log_prior[group] + (log_table[scores, np.arange(n_items)] * is_observed[..., None]).sum(axis=1)
    start = np.concatenate([[0], is_observed.sum(axis=1).cumsum()])
    plan = Plan.from_responses(
        start, np.nonzero(is_observed)[1], scores[is_observed], group, (n_scores, n_items)
    )
    return plan, log_table.reshape(-1, n_nodes), log_prior, terms


@pytest.mark.parametrize("seed", range(12))
def test_likelihoods_and_posteriors_match_brute_force(seed):
    rng = np.random.default_rng(seed)
    sizes = {"n_items": rng.integers(1, 40), "n_scores": rng.integers(2, 5), "n_nodes": rng.integers(1, 35)}
    plan, log_table, log_prior, terms = make_test_case(seed, response_rate=rng.choice([0.2, 0.9, 1]), **sizes)
    posterior = np.zeros((len(plan.group), terms.shape[1]))
    loglik = plan.compute_loglik(log_table, log_prior, add_to=posterior)
    np.testing.assert_allclose(loglik[plan.pattern], logsumexp(terms, axis=1), atol=1e-10)
    np.testing.assert_allclose(posterior[plan.pattern], np.exp(log_softmax(terms, axis=1)), atol=1e-12)


@pytest.mark.parametrize("n_nodes", [3, 16, 24, 27, 40, 47, 64, 79])
def test_counts_match_brute_force_for_every_tile_width(n_nodes):
    plan, log_table, log_prior, terms = make_test_case(n_nodes, n_persons=900, n_nodes=n_nodes)
    loglik, counts, group_counts = plan.compute_loglik_and_counts(log_table, log_prior)
    np.testing.assert_allclose(loglik[plan.pattern], logsumexp(terms, axis=1), atol=1e-12)
    posterior = np.exp(log_softmax(terms, axis=1))
    np.testing.assert_allclose(group_counts, np.eye(3)[:, plan.group[plan.pattern]] @ posterior)
    np.testing.assert_allclose(
        np.sum(counts * log_table) + np.sum(group_counts * log_prior), np.sum(posterior * terms)
    )


def test_products_are_shared():
    plan, *_ = make_test_case(1, n_persons=3000, n_items=16, n_scores=2, response_rate=1)
    assert len(plan.factors) < 16 * len(plan.group) / 4


def test_long_tests_do_not_underflow():
    plan, log_table, log_prior, terms = make_test_case(2, n_persons=40, n_items=1400, logit_sd=4)
    assert terms[1:].max() < -800
    np.testing.assert_allclose(
        plan.compute_loglik(log_table, log_prior)[plan.pattern], logsumexp(terms, axis=1), atol=1e-8
    )
    np.testing.assert_allclose(
        plan.compute_expected_counts(log_table, log_prior).sum(), np.diff(plan.start) @ plan.weight, rtol=0.2
    )


@pytest.mark.parametrize(
    "settings", [{}, {"n_items": 500, "logit_sd": 4, "n_persons": 6, "n_nodes": 2, "n_scores": 2}]
)
def test_gradient_matches_finite_differences(settings):
    plan, log_table, log_prior, _ = make_test_case(3, **{"n_items": 5, "n_nodes": 4} | settings)
    pytensor.gradient.verify_grad(
        lambda table, prior: GridLikelihood()(table, prior, *plan.arrays.values())[0],
        [log_table, log_prior],
        rng=np.random.default_rng(0),
        mode="FAST_COMPILE",
        n_tests=1,
    )


@pytest.mark.parametrize(("n_persons", "n_normals"), [(300, 3), (300, 300), (9000, 9000), (9000, 6000)])
def test_chunked_normal_likelihood_matches_grid_likelihood(n_persons, n_normals):
    rng, nodes = np.random.default_rng(n_normals), np.linspace(-5, 5, 27)
    plan, log_table, *_ = make_test_case(6, n_persons, n_nodes=len(nodes))
    group = rng.integers(n_normals, size=len(plan.group), dtype=np.int32)
    arrays = (plan.arrays | {"group": group}).values()
    inputs = table, normals = pt.dmatrices("table", "normals")
    weights = pt.special.log_softmax(
        -0.5 * ((nodes - normals[0, :, None]) / normals[1, :, None]) ** 2, axis=1
    )
    values = (
        NormalLikelihood()(table, normals, nodes, *arrays)[0],
        GridLikelihood()(table, weights, *arrays)[0],
    )
    point = log_table, np.array([rng.normal(0, 3, n_normals), rng.lognormal(0, 1, n_normals)])
    actual_outputs, expected_outputs = (
        compile_graph(inputs, [value, *pt.grad(value, inputs)])(*point) for value in values
    )
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-7)


def test_second_derivative_raises_not_implemented_error():
    plan, *_ = make_test_case(4)
    table, prior = pt.dmatrices("table", "prior")
    gradient = pt.grad(GridLikelihood()(table, prior, *plan.arrays.values())[0], table)
    with pytest.raises(NotImplementedError, match="second derivative"):
        pt.grad(gradient.sum(), table)


def test_both_backends_agree():
    plan, log_table, log_prior, terms = make_test_case(5)
    inputs = table, prior = pt.dvectors("table", "prior")
    arrays = [pytensor.shared(array) for array in plan.arrays.values()]
    value = GridLikelihood()(table.reshape(log_table.shape), prior.reshape(log_prior.shape), *arrays)[0]
    outputs, point = [value, *pt.grad(value, inputs)], [log_table.ravel(), log_prior.ravel()]
    numpy_value, *gradients = compile_graph(inputs, outputs)(*point)
    native_value, gradient = NativeDensity(inputs, outputs).bind_data({}, [*map(len, point)])(
        np.concatenate(point)
    )
    np.testing.assert_allclose([numpy_value, native_value], logsumexp(terms, axis=1).sum())
    np.testing.assert_allclose(np.concatenate(gradients), gradient)


def test_threads_can_share_a_numpy_function():
    """PyTensor's softmax has an inner function, whose shared storage would cause a data race."""
    x = pt.dmatrix("x")
    function = compile_graph([x], [pt.special.log_softmax(x, axis=1)])
    inputs = np.random.default_rng(0).normal(size=(400, 300, 30))
    np.testing.assert_allclose(np.concatenate(map_parallel(function, inputs)), log_softmax(inputs, axis=2))
