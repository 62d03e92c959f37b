"""`run_predictive_check` against known answers, planted misfit, routing and surveys."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayesirt as birt
from tests.diagnostics.routing_simulation import simulate_routed_test
from tests.support import create_responses, simulate_logistic_frame

OPTIONS = {"draws": 100, "seed": 1, "progressbar": False}


def fit_ml(frame, family="2PL", **options):
    return birt.IRT(create_responses(frame, **options), family).fit("ml", seed=1, progressbar=False)


@cache
def fit_dependent_items():
    frame = simulate_logistic_frame(1)
    frame["q2"] = frame["q2"].where(np.arange(len(frame)) % 3 > 0, frame["q1"])
    return fit_ml(frame.assign(half=np.where(frame.sum(axis=1) > 4, "upper", "lower")))


def test_predictions_of_fixed_items_are_binomial():
    data = birt.simulate_responses("Rasch", {"difficulty": [0.0, 0.0, 0.0]}, 400, seed=1)
    fit = birt.IRT(data, "Rasch", fixed={"difficulty": 0}).fit("ml", seed=1)
    table = birt.run_predictive_check(
        fit, lambda scores: scores.sum(), ci_prob=0.95, **OPTIONS | {"draws": 400}
    )
    assert table.index.equals(data.item_ids) and table["observed"].equals(data.to_wide().sum())
    np.testing.assert_allclose(table[["expected", "expected_sd"]], [[200, 10]] * 3, atol=1.5)
    np.testing.assert_allclose(table[["expected_lower", "expected_upper"]], [[180, 220]] * 3, atol=4)
    np.testing.assert_allclose(
        table["p"], [stats.binomtest(int(k), 400).pvalue for k in table["observed"]], atol=0.12
    )


def test_a_matrix_statistic_finds_the_dependent_pair():
    table = birt.run_predictive_check(fit_dependent_items(), lambda scores: scores.corr(), **OPTIONS)
    assert table.index.names == ["item1", "item2"] and table.loc[("q1", "q2"), "flag"]
    assert not table.loc[("q1", "q1"), "flag"] and table["flag"].mean() < 0.1


def test_groups_are_compared_with_the_model_as_it_is():
    fit = fit_dependent_items()
    table = birt.run_predictive_check(fit, lambda scores: scores.sum(axis=1).mean(), "half", **OPTIONS)
    totals = fit.data.to_wide().sum(axis=1)
    assert table.index.tolist() == [("lower", "value"), ("upper", "value")] and table["flag"].all()
    np.testing.assert_allclose(table["observed"], totals.groupby(fit.data.persons["half"]).mean())
    np.testing.assert_allclose(table["expected"], totals.mean(), atol=0.06)


def test_reordered_labels_undefined_values_and_mutation_are_handled():
    def compute_statistic(scores):
        means = scores.mean().sample(frac=1, random_state=int(scores.iloc[:, 0].sum()))
        result = {**means, "sometimes": 1.0 if scores.iloc[0, 3] else np.nan}
        scores.iloc[:] = 0
        return result

    fit = fit_dependent_items()
    table = birt.run_predictive_check(fit, compute_statistic, **OPTIONS)
    np.testing.assert_allclose(table.loc[fit.data.item_ids, "expected"], fit.data.to_wide().mean(), atol=0.01)
    assert table.loc["sometimes", "expected"] == 1


def test_routing_is_no_misfit():
    fit = fit_ml(simulate_routed_test("multistage", 1, 800), "Rasch")
    table = birt.run_predictive_check(fit, lambda scores: scores.mean(), **OPTIONS)
    assert table.attrs["routed"] and not table["flag"].any()
    # Only able persons get the hard module, so its raw means are far outside the predictive intervals.
    assert (fit.data.to_wide().mean() > table["expected"] + 4 * table["expected_sd"]).iloc[-6:].all()


def test_informative_weights_are_no_misfit():
    frame = simulate_logistic_frame(1, 3000)
    is_low = np.array(frame.attrs["theta"]) < 0
    frame = frame.assign(weight=1 + 3 * is_low)[~is_low | (np.arange(3000) % 4 == 0)]
    fit = fit_ml(frame, survey=birt.Survey("weight"))
    table = birt.run_predictive_check(fit, lambda scores: scores.mean(), **OPTIONS)
    np.testing.assert_allclose(
        table["observed"], np.average(frame.filter(like="q"), 0, frame["weight"]), atol=0.005
    )
    assert table.attrs["weighted"] and not table["flag"].any()


@pytest.mark.slow
def test_clusters_do_not_inflate_the_false_positive_rate():
    school, flags = np.arange(2000) // 20, []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        theta = 0.6 * rng.normal(size=100)[school] + 0.8 * rng.normal(size=2000)
        frame = simulate_logistic_frame(seed + 100, 2000, theta=theta).assign(
            school=school, region=school % 4
        )
        fit = fit_ml(frame, survey=birt.Survey(cluster="school"))
        flags += [*birt.run_predictive_check(fit, lambda s: s.to_numpy().mean(), "region", **OPTIONS)["flag"]]
    print(np.mean(flags))
    assert np.mean(flags) <= 0.08


@pytest.mark.parametrize(
    ("statistic", "message"),
    [
        ("mean", "must be a function"),
        (lambda scores: None, "must return a number"),
        (lambda scores: ["a"], "must return a number"),
        (lambda scores: pd.Series(), "no values"),
        (lambda scores: scores.value_counts(), "the same labels"),
    ],
)
def test_invalid_statistics_raise(statistic, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.run_predictive_check(fit_dependent_items(), statistic, **OPTIONS)
