"""The kernel of expectation propagation, on plain arrays."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bayesirt.likelihood import Plan
from bayesirt.likelihood.block_integral import BlockIntegral
from bayesirt.likelihood.block_plan import BlockPlan, FactorPrior
from bayesirt.likelihood.expectation_propagation import PropagationLikelihood

NODES = np.linspace(-8, 8, 203)


def build_integral(log_table, scores, item_blocks, prior, covariates, groups):
    """`scores` is persons × items, with -1 for a missing response. Each person is a pattern."""
    person, item = np.nonzero(scores >= 0)
    start, shape = np.searchsorted(person, np.arange(len(scores) + 1)), (scores.max() + 1, scores.shape[1])
    plan = Plan.from_responses(start, item, scores[person, item], covariates, shape)
    assert len(plan.group) == len(scores)
    responses = plan.pattern[person], item, scores[person, item]
    blocks = BlockPlan.from_patterns(
        plan, responses, item_blocks, prior.weights != 0, groups, (shape[0], len(prior.correlation))
    )
    return BlockIntegral(blocks, log_table, prior, NODES), plan.pattern


def draw_prior(rng, covariate_count, block_count, correlation):
    matrices = np.array([value + (1 - value) * np.eye(3) for value in (correlation, -0.3)])
    weights = np.vstack([np.eye(3), rng.uniform(0.2, 0.7, (block_count - 3, 3))])
    return FactorPrior(
        rng.normal(0, 0.5, (covariate_count, 3)),
        rng.uniform(0.6, 1.1, (covariate_count, 3)),
        matrices,
        weights,
    )


@pytest.mark.parametrize(("correlation", "noise_sd"), [(0.5, 0.8), (0.9999, 0.8), (0.99, 0.15)])
def test_normal_likelihoods_are_integrated_exactly(correlation, noise_sd):
    rng = np.random.default_rng(1)
    observations, prior = rng.normal(0, 0.4, (2, 5)), draw_prior(rng, 21, 5, correlation)
    # The constant makes the products underflow, unless they are computed in logs.
    log_table = stats.norm.logpdf(observations[..., None], NODES, noise_sd).reshape(10, -1) - 600
    scores, groups = rng.integers(-1, 2, (21, 5)), np.arange(21) % 2
    integral, pattern = build_integral(log_table, scores, np.arange(5), prior, np.arange(21), groups)
    expected = []
    for person, row in enumerate(scores):
        (item,), sd = np.nonzero(row >= 0), prior.sd[person]
        weights, covariance = prior.weights[item], prior.correlation[groups[person]] * np.outer(sd, sd)
        covariance = weights @ covariance @ weights.T + noise_sd**2 * np.eye(len(item))
        logpdf = stats.multivariate_normal.logpdf(
            observations[row[item], item], weights @ prior.mean[person], covariance
        )
        expected.append(logpdf - 600 * len(item))
    assert_allclose(integral.compute_loglik()[pattern], expected, rtol=0, atol=1e-5)
    assert_allclose(integral.estimate_errors(64).loglik, 0, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_gradients_match_finite_differences(seed):
    rng = np.random.default_rng(seed)
    logit = rng.uniform(0.8, 2, (14, 1)) * NODES + rng.normal(size=(14, 1))
    probability = 0.15 + 0.85 / (1 + np.exp(-logit))
    log_table, prior = np.log(np.concatenate([1 - probability, probability])), draw_prior(rng, 37, 6, 0.8)
    scores = rng.integers(-1, 2, (37, 14))
    integral, _ = build_integral(
        log_table, scores, np.arange(14) % 6, prior, np.arange(37), np.arange(37) % 2
    )
    value, table_gradient, prior_gradient = PropagationLikelihood.compute_outputs(
        log_table, prior.flatten_arrays(), NODES, *integral.plan.arrays.values()
    )
    assert value == pytest.approx(integral.compute_loglik().sum())

    def differentiate_loglik(table_step, prior_step):
        values = [
            replace(
                integral,
                log_table=log_table + size * table_step,
                prior=FactorPrior(
                    *(array + size * step for array, step in zip(prior, prior_step, strict=True))
                ),
            ).compute_loglik()
            for size in (1e-5, -1e-5)
        ]
        return np.sum(values[0] - values[1]) / 2e-5

    zero, table_step = FactorPrior(*map(np.zeros_like, prior)), np.sin(rng.uniform(size=(28, 1)) * NODES + 1)
    assert differentiate_loglik(table_step, zero) == pytest.approx(
        np.sum(table_gradient * table_step), abs=2e-3
    )
    for name, array in prior._asdict().items():
        step = rng.normal(size=array.shape) * (array != 0)
        step = zero._replace(**{name: step + step.mT if name == "correlation" else step})
        assert differentiate_loglik(0, step) == pytest.approx(
            np.sum(prior_gradient * step.flatten_arrays()), abs=2e-3
        )
