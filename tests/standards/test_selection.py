"""Choosing the number of classes."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import log_softmax, logsumexp

import bayesirt as birt
from bayesirt.estimation import find_optimum
from bayesirt.standards import ratios, selection, split_half
from tests.standards.simulation import (
    compute_log_likelihoods,
    compute_numerical_gradient,
    simulate_class_data,
    simulate_class_frame,
)
from tests.support import create_responses, load_dataset, load_reference

FAST_OPTIONS = {"loo": False, "replication": False, "seed": 1}


@cache
def run_selection():
    return birt.select_classes(simulate_class_data(1), range(1, 6), 49, seed=1)


def test_the_true_number_is_chosen():
    result = run_selection()
    table = result.table
    assert result.chosen == 3 and result.reason.endswith("Chosen: 3 classes.")
    assert table["bootstrap_p"][[2, 3]].tolist() == [0.02, 0.02] and table["bootstrap_p"][4] > 0.02
    assert table["n_bootstraps"][3] == 49 > table["n_bootstraps"][5]
    assert table["vlmr_p"][3] < 1e-6 < 0.01 < table["vlmr_p"][4]
    assert table["elpd"][3] > table["elpd"][2] > table["elpd"][1]
    assert table["replicates"][3] and (result.balance["p"] > 0.01).all()
    np.testing.assert_allclose(result.shares.sum(axis=1), 1)


def test_min_share_overrides_information_criteria():
    data = simulate_class_data(2, 4000, location=[-3, -0.5, 1.5], share=[0.03, 0.5, 0.47])
    result = birt.select_classes(data, range(1, 5), 0, **FAST_OPTIONS)
    assert result.chosen == 2 and "lowest with 3 classes. With 3, the smallest class holds" in result.reason
    assert birt.select_classes(data, range(1, 5), 0, min_share=0.01, **FAST_OPTIONS).chosen == 3
    assert birt.select_classes(data, [3], 0, **FAST_OPTIONS).chosen is None


def test_failed_independent_replication_rejects_solution():
    independent_data = simulate_class_data(3, location=[-1, 1], share=[0.5, 0.5])
    result = birt.select_classes(simulate_class_data(1), [3], 0, replication=independent_data, loo=False)
    assert result.chosen is None and "does not replicate" in result.reason
    assert (
        birt.select_classes(
            simulate_class_data(1), [3], 0, replication=simulate_class_data(3), loo=False
        ).chosen
        == 3
    )


def test_reason_reports_replication_failure():
    fewer_items = create_responses(simulate_class_frame(3).drop(columns="q1"))
    with pytest.warns(birt.FitWarning, match="could not be replicated"):
        result = birt.select_classes(simulate_class_data(1), [3], 0, replication=fewer_items, loo=False)
    assert result.chosen == 3 and "the replication could not be fitted" in result.reason
    row = result.table.loc[3].copy()
    row["replicates"], row["replication_kappa"] = False, 0.9
    assert "one sample's classes are empty or coincide" in next(
        selection._describe_violations(row, 0.05, 0.7)
    )


def test_criteria_match_reference():
    table = birt.select_classes(load_dataset("fims"), [3, 4], 0, **FAST_OPTIONS).table
    loglik = {k: load_reference(f"fims_cmrm{k}")["loglik"] for k in (2, 3, 4)}
    assert table["abic"][4] == pytest.approx(-2 * loglik[4] + 20 * np.log(6373 / 24), abs=0.01)
    np.testing.assert_allclose(table["lr"], 2 * np.diff(list(loglik.values())), atol=0.01)


def test_unidentified_class_counts_are_unavailable_and_others_kept():
    with pytest.warns(birt.FitWarning, match="4, 5 classes are unavailable"):
        result = birt.select_classes(load_dataset("lsat"), range(1, 6), 19, **FAST_OPTIONS)
    assert result.table["available"].tolist() == [True] * 3 + [False] * 2
    assert list(result.fits) == [1, 2, 3] and result.chosen == 2
    assert "at most 3 classes" in result.table["note"][4]


def test_failed_fit_is_unavailable(monkeypatch):
    fit = birt.MixtureRasch.fit

    def fit_or_raise(model, *arguments, **options):
        if model.classes == 4:
            raise np.linalg.LinAlgError("singular")
        return fit(model, *arguments, **options)

    monkeypatch.setattr(birt.MixtureRasch, "fit", fit_or_raise)
    with pytest.warns(birt.FitWarning, match="4: singular"):
        result = birt.select_classes(simulate_class_data(1), range(2, 5), 0, **FAST_OPTIONS)
    assert result.chosen == 3 and np.isnan(result.table["abic"][4])


@pytest.mark.parametrize(
    "pool", [ThreadPoolExecutor, pytest.param(ProcessPoolExecutor, marks=pytest.mark.slow)]
)
def test_result_is_independent_of_executor(pool):
    with pool(2) as executor:
        result = birt.select_classes(simulate_class_data(1), [3, 4], 49, executor=executor, **FAST_OPTIONS)
    columns = ["loglik", "bootstrap_p", "n_bootstraps"]
    pd.testing.assert_frame_equal(result.table[columns], run_selection().table.loc[[3, 4], columns])


@pytest.mark.slow
def test_bootstrap_p_values_are_uniform_under_the_null():
    p = []
    for seed in range(40):
        null = birt.MixtureRasch(simulate_class_data(seed, 500, 12, location=[-1, 1], share=[0.4, 0.6]), 2)
        p.append(ratios.run_bootstrap_test(null, null.replace(classes=3), 39, 0.05, seed, None, False).p)
    assert stats.binomtest(int(np.sum(np.array(p) <= 0.25)), 40, 0.25).pvalue > 0.02


def test_replicates_reach_the_optimum_of_many_starts():
    null = ratios.NullModel.from_model(birt.MixtureRasch(simulate_class_data(1), 3))
    for seed in range(20):
        scores = ratios.draw_replicate(null.group, null.tables, np.random.default_rng(seed)).cells.score
        search = null.search.with_statistics(null.scores.compute_statistics(scores))
        expected = 2 * (search.find_best_solution(4, 40).loglik - search.find_best_solution(3, 10).loglik)
        assert null.draw_likelihood_ratio(np.random.default_rng(seed)) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("x", [0.01, 3, 25, 4000])
def test_weighted_chi_squares(x):
    assert ratios.compute_weighted_chi2_tail(x, np.full(3, 2.0)) == pytest.approx(
        stats.chi2.sf(x / 2, 3), abs=1e-7
    )
    # The difference of two χ²₂ is Laplace's distribution.
    assert ratios.compute_weighted_chi2_tail(x, np.array([1.0, 1, -1, -1])) == pytest.approx(
        np.exp(-x / 2) / 2, abs=1e-7
    )


def test_vlmr_by_brute_force():
    data = simulate_class_data(7, 300, 6, location=[-0.5, 0.5], share=[0.5, 0.5])
    models, scores = [birt.MixtureRasch(data, k) for k in (2, 1)], data.to_wide().to_numpy()

    def compute_person_loglik(x):
        location, log_odds = (np.append(0, x[k::2][3:]) for k in (0, 1))
        joint = compute_log_likelihoods(scores, np.ones(6), x[:6, None], location) + log_softmax(log_odds)
        return logsumexp(joint, axis=1)

    two_class_values, one_class_values = (find_optimum(model, "ml").values for model in models)
    points = [
        np.r_[
            two_class_values["difficulty"] - two_class_values["location"][0],
            np.diff(two_class_values["location"]),
            np.diff(np.log(two_class_values["share"])),
        ],
        one_class_values["difficulty"],
    ]
    inverses = [
        np.linalg.inv(
            compute_numerical_gradient(
                lambda y: compute_numerical_gradient(compute_person_loglik, y).sum(axis=1), x
            )
        )
        for x in points
    ]
    stacked = np.vstack([compute_numerical_gradient(compute_person_loglik, x) for x in points])
    blocks = np.block([[-inverses[0], np.zeros((8, 6))], [np.zeros((6, 8)), inverses[1]]])
    weights = np.linalg.eigvals(blocks @ stacked @ stacked.T).real
    null_draws = np.random.default_rng(0).chisquare(1, (400_000, 14)) @ weights
    ratio = 2 * (compute_person_loglik(points[0]).sum() - compute_person_loglik(points[1]).sum())
    expected = [np.mean(null_draws > x) for x in (ratio, ratio / (1 + 1 / (2 * np.log(300))))]
    np.testing.assert_allclose(
        ratios.run_vlmr_test(*models[::-1]), expected, atol=4 * np.sqrt(expected[1] / 400_000) + 1e-5
    )


def test_balance_detects_sample_differences():
    first, second = (
        create_responses(
            simulate_class_frame(k, 400).assign(age=np.arange(400) / 40 + k, sex=["f", "m"] * 200)
        )
        for k in (1, 2)
    )
    table = split_half.compute_balance(first, second)
    assert table["p"]["age"] == pytest.approx(
        stats.ttest_ind(first.persons["age"], second.persons["age"]).pvalue
    )
    assert table["effect_size"]["age"] == pytest.approx(-1 / first.persons["age"].std())
    assert table["p"]["sex"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": []}, "numbers of classes"),
        ({"classes": [0, 1]}, "numbers of classes"),
        ({"bootstraps": -1}, "whole number"),
        ({"bootstraps": 99, "alpha": 0.001}, "at least 999"),
        ({"min_share": 5}, "proportion"),
        ({"replication": "halves"}, "True, False"),
        ({"method": "em"}, "Unknown method"),
        ({"fixed": {"mean": 0}}, "Only item parameters"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(birt.ModelError, match=message):
        birt.select_classes(load_dataset("lsat"), **options)
