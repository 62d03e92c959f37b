"""Plausible values of large groups without conditioning, against brute force and the Gibbs sampler."""

import numpy as np
import pytest
from scipy import special, stats

import bayesirt as birt
from bayesirt.likelihood import Plan
from bayesirt.likelihood.inversion import compute_quantiles
from bayesirt.likelihood.person_posteriors import PatternLikelihoods, Segments
from bayesirt.parallel import limit_cores
from bayesirt.scoring import chains
from tests.support import create_responses, simulate_logistic_frame

SEEDED = {"seed": 1, "progressbar": False}


@pytest.mark.parametrize(("item_count", "node_count"), [(3, 9), (20, 63), (20, 64), (3000, 201)])
def test_posteriors_match_brute_force(item_count, node_count):
    rng, nodes, count = np.random.default_rng(1), np.linspace(-4, 4, node_count), 101
    intercept = rng.normal(size=item_count)
    scores = (rng.random((count, item_count)) < special.expit(rng.normal(size=(count, 1)) + intercept)) * 1
    table = special.log_expit(np.array([-1, 1])[:, None, None] * (nodes + intercept[:, None]))
    log_prior, items = -(nodes**2) / 2, np.arange(item_count)
    expected = special.softmax(table[scores, items].sum(axis=1) + log_prior, axis=1)
    start, groups = np.arange(count + 1) * item_count, np.zeros(count, int)
    plan = Plan.from_responses(start, np.tile(items, count), scores.ravel(), groups, (2, item_count))
    likelihoods = PatternLikelihoods.from_table(plan, table.reshape(-1, node_count))

    weight, codes = rng.random(count), np.arange(count) % 3
    actual = likelihoods.sum_posteriors(plan.pattern, log_prior, weight, codes)
    np.testing.assert_allclose(actual, (np.eye(3)[codes].T * weight) @ expected, atol=0.002)
    actual = likelihoods.compute_expectations(plan.pattern, log_prior, nodes[None])
    np.testing.assert_allclose(actual[0], expected @ nodes, atol=2e-4)

    # Each person is a segment, over the nodes that have mass.
    is_used = expected > 1e-9
    upper = node_count + 1 - is_used[:, ::-1].argmax(axis=1)
    segments = Segments(np.arange(count + 1), is_used.argmax(axis=1), upper)
    actual = likelihoods.compute_quantiles(plan.pattern, log_prior, segments, np.full(count, 0.2))
    np.testing.assert_allclose(
        actual, compute_quantiles(expected, np.arange(node_count), [0.2])[0], atol=0.005
    )


@pytest.mark.parametrize(("shape", "item_count"), [("normal", 10), ("skewed", 20)])
def test_statistics_have_the_mean_and_the_imputation_error_of_the_gibbs_sampler(
    shape, item_count, monkeypatch
):
    rng = np.random.default_rng(2)
    ability = stats.zscore(rng.normal(size=2000) if shape == "normal" else rng.gamma(5, size=2000))
    frame = simulate_logistic_frame(2, 2000, item_count, slope=1.3, theta=ability)
    fit = birt.IRT(create_responses(frame)).fit("ml", **SEEDED)

    def compute_statistics():
        values = birt.plausible_values(fit, 200, **SEEDED).to_numpy()
        return np.vstack([values.mean(axis=0), values.std(axis=0), np.percentile(values, [5, 95], axis=0)])

    with monkeypatch.context() as patch:
        patch.delattr(chains, "AbilitySampler")
        actual = compute_statistics()
    monkeypatch.setattr(chains, "create_marginal_sampler", lambda *_: None)
    expected = compute_statistics()
    assert (np.abs(actual.mean(axis=1) - expected.mean(axis=1)) < 0.6 * expected.std(axis=1)).all()
    np.testing.assert_allclose(actual.std(axis=1), expected.std(axis=1), rtol=0.25)


def test_large_and_small_groups_and_untested_persons_keep_their_distributions():
    group = np.random.default_rng(3).permutation(np.repeat([0, 1, 2], [9000, 2000, 60]))
    ability = np.random.default_rng(4).normal(np.array([0, 1, -1])[group], np.array([1, 0.6, 1])[group])
    frame = simulate_logistic_frame(3, len(group), 20, slope=1.0, theta=ability)
    frame.iloc[:2000] = np.nan
    fit = birt.IRT(create_responses(frame.assign(group=group)), "Rasch", groups="group").fit("ml", **SEEDED)
    with limit_cores(1):
        values = birt.plausible_values(fit, **SEEDED)
    with limit_cores(3):
        assert values.equals(birt.plausible_values(fit, **SEEDED))
    is_untested = np.arange(len(group)) < 2000
    for level, tolerance in enumerate([0.04, 0.06, 0.2]):
        for is_selected in (group == level, (group == level) & is_untested)[: 1 + (level < 2)]:
            actual, expected = values[is_selected], ability[group == level]
            assert actual.mean() == pytest.approx(expected.mean(), abs=tolerance)
            assert actual.std() == pytest.approx(expected.std(), abs=tolerance)
    assert np.corrcoef(values[~is_untested].mean("pv"), ability[~is_untested])[0, 1] > 0.85


@pytest.mark.parametrize("perfect_share", [0.9, 1.0])
def test_a_large_new_cohort_with_mostly_perfect_scores_has_finite_values(perfect_share):
    frame = simulate_logistic_frame(5, 2000)
    fit = birt.IRT(create_responses(frame), "Rasch").fit("ml", **SEEDED)
    frame.iloc[: int(perfect_share * 2000)] = 1
    values = birt.plausible_values(fit, 3, data=create_responses(frame), **SEEDED)
    assert np.isfinite(values).all() and 2 < values.median() < 12


def test_values_of_a_new_cohort_with_many_zero_scores_do_not_accumulate_at_the_last_node():
    fit = birt.IRT(create_responses(simulate_logistic_frame(7, 250, 20))).fit("ml", **SEEDED)
    ability = np.random.default_rng(6).normal(-3, 1.5, 3000)
    data = create_responses(simulate_logistic_frame(7, 3000, 20, theta=ability))
    values = birt.plausible_values(fit, 20, data=data, **SEEDED)
    assert np.mean(values < -6.3) < np.mean(ability < -6.3) + 0.02


@pytest.mark.parametrize("columns", [(), "x"])
def test_values_of_a_bimodal_population_have_its_light_tails(columns):
    rng = np.random.default_rng(5)
    ability = stats.zscore(rng.normal(rng.choice([-1, 1], 5000), 0.5))
    frame = simulate_logistic_frame(7, 5000, 25, slope=1.3, theta=ability).assign(x=np.arange(5000) % 2)
    fit = birt.IRT(create_responses(frame)).fit("ml", **SEEDED)
    values = birt.plausible_values(fit, 20, columns, **SEEDED)
    assert stats.kurtosis(values).mean() == pytest.approx(stats.kurtosis(ability), abs=0.12)


@pytest.mark.parametrize(("mean", "sd"), [(-3, 1.5), (0, 3)])
def test_a_new_cohort_beyond_the_range_of_the_test_has_its_mean_and_sd(mean, sd):
    fit = birt.IRT(create_responses(simulate_logistic_frame(7, 10_000, 20))).fit("ml", **SEEDED)
    ability = np.random.default_rng(6).normal(mean, sd, 3000)
    data = create_responses(simulate_logistic_frame(7, 3000, 20, theta=ability))
    values = birt.plausible_values(fit, 5, data=data, **SEEDED).to_numpy()
    assert values.mean() == pytest.approx(ability.mean(), abs=0.15)
    assert values.std() == pytest.approx(ability.std(), rel=0.07)
