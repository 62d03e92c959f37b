"""The algorithms for many items or scores, against the direct ones."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesirt as birt
from bayesirt.diagnostics import dif_anchors, item_pairs, sum_score_fit, table_derivatives
from bayesirt.diagnostics.chunks import Booklets
from bayesirt.diagnostics.group_likelihood import FINITE_DIFFERENCE_STEP, GroupLikelihood
from bayesirt.diagnostics.groups import Groups
from bayesirt.diagnostics.interpolated_likelihood import InterpolatedLikelihood
from bayesirt.diagnostics.replication import draw_scores_at_nodes
from tests.diagnostics.routing_simulation import simulate_routed_test
from tests.diagnostics.simulation import FIT_OPTIONS, fit_ml, simulate_clustered_sample, simulate_groups
from tests.diagnostics.test_large_shapes import THETA, fit_long_test
from tests.support import create_responses, simulate_logistic_frame

PAIR_CHECKS = [birt.q3, birt.odds_ratios, partial(birt.residuals, kind="bivariate")]


@cache
def fit_two_groups():
    return fit_ml(simulate_groups(1, 200, [0, 0.5], [1, 1.2], np.zeros((2, 30))), "2PL")


@cache
def fit_incomplete_test(design):
    return fit_ml(simulate_routed_test(design, 1, 400, max_score=2))


def compute_sd_ratios(fit, parameter, monkeypatch):
    """Return the low-rank standard errors of `dif` divided by the dense ones."""
    dense = birt.dif(fit, "group", parameter=parameter, draws=400, **FIT_OPTIONS)
    monkeypatch.setattr(GroupLikelihood, "has_sparse_hessians", True)
    return birt.dif(fit, "group", parameter=parameter, draws=400, **FIT_OPTIONS)["dif_sd"] / dense["dif_sd"]


@pytest.mark.parametrize("parameter", ["difficulty", "slope"])
def test_low_rank_dif_errors_equal_the_dense_ones(parameter, monkeypatch):
    ratios = compute_sd_ratios(fit_two_groups(), parameter, monkeypatch)
    assert ratios.mean() == pytest.approx(1, abs=0.02) and ratios.between(0.93, 1.07).all()


@pytest.mark.slow
@pytest.mark.parametrize("parameter", ["difficulty", "slope"])
def test_low_rank_dif_errors_include_the_design_effect(parameter, monkeypatch):
    survey = birt.Survey(weight="weight", cluster="school")
    fit = fit_ml(create_responses(simulate_clustered_sample(1), survey=survey))
    assert compute_sd_ratios(fit, parameter, monkeypatch).between(0.88, 1.12).all()


@pytest.mark.parametrize("steep_items", [(), (3, 250)])
def test_interpolated_likelihood_equals_the_plain_one(steep_items):
    fit = fit_long_test()[0]
    groups, steps = Groups.from_fit(fit), FINITE_DIFFERENCE_STEP * np.eye(2)
    shifts, vector = np.random.default_rng(0).normal(0, 0.2, (2, 600))

    def evaluate_likelihood(likelihood):
        def evaluate_curves(shift, log_scale):
            scaled = np.exp(log_scale) * likelihood.nodes
            return likelihood.evaluate_curves(
                scaled - shifts[likelihood.row_items, None] - shift, [-1, scaled]
            )

        curves = evaluate_curves(0, 0)
        blocks, factor = likelihood.compute_sparse_hessian(0, curves, [evaluate_curves(*x) for x in steps])
        product = blocks @ np.tile(vector, 2) - factor @ np.tile(vector, 2) @ factor
        return np.hstack([*map(np.ravel, likelihood.compute_loglik_and_gradient(0, curves)), product])

    actual = evaluate_likelihood(
        InterpolatedLikelihood(groups, replace(fit.quadrature, steep_items=steep_items))
    )
    np.testing.assert_allclose(actual, evaluate_likelihood(GroupLikelihood(groups)), atol=2e-3)


def test_anchors_of_a_large_bank_exclude_one_sided_dif():
    has_dif = np.arange(2000) % 3 == 0
    difference = np.random.default_rng(0).normal(0.3 + has_dif, 0.1)[None]
    arguments = np.full(difference.shape, 0.01), np.ones(difference.shape, bool), np.ones(2000), None
    (is_anchor,) = dif_anchors.select_anchors(difference, *arguments)
    assert not is_anchor[has_dif].any() and is_anchor[~has_dif].mean() > 0.95


@pytest.mark.parametrize("design", ["random", "multistage"])
@pytest.mark.parametrize("check", PAIR_CHECKS)
def test_cell_pairs_and_matrix_products_agree(check, design, monkeypatch):
    call = partial(check, fit_incomplete_test(design), draws=40, **FIT_OPTIONS)
    monkeypatch.setattr(Booklets, "is_dense", lambda *_: False)
    actual = call()
    monkeypatch.setattr(item_pairs, "_MAX_CELL_PAIR_COUNT", 0)
    pd.testing.assert_frame_equal(actual, call(), atol=1e-6)
    assert actual.attrs["routed"] == (design == "multistage")


@pytest.mark.parametrize("check", PAIR_CHECKS)
def test_one_item_per_person_gives_only_nan(check):
    frame = simulate_logistic_frame(5, 90, 3, 1.0)
    anchors = pd.DataFrame({"slope": 1.0, "intercept": frame.attrs["intercept"]}, frame.columns)
    frame = frame.where(np.arange(90)[:, None] % 3 == range(3))
    table = check(fit_ml(frame, anchors=anchors, fixed={"sd": 1}), draws=40, **FIT_OPTIONS)
    assert not table[["n", "flag"]].any(axis=None) and table.drop(columns=["n", "flag"]).isna().all(axis=None)


@pytest.mark.slow
def test_pair_with_one_respondent_has_no_design_effect():
    frame = simulate_clustered_sample(2, n_items=6)
    frame.loc[601:, "q1"] = frame.loc[:599, "q2"] = np.nan
    fit = fit_ml(create_responses(frame, survey=birt.Survey(weight="weight", cluster="school")))
    actual, expected = (
        birt.residuals(fit, kind="bivariate", draws=draws, **FIT_OPTIONS) for draws in (40, 0)
    )
    assert (actual["n"].iloc[:4] == 1).all()
    np.testing.assert_allclose(actual["z"].iloc[:4], expected["z"].iloc[:4])


@pytest.mark.parametrize("score_count", [2, 3, 5, 6, 101])
def test_drawn_scores_invert_the_distribution_function(score_count):
    rng, (group,) = np.random.default_rng(0), Groups.from_fit(fit_two_groups()).group_data
    probability = np.moveaxis(rng.dirichlet(np.ones(score_count), (30, 4)), 2, 0)
    node, uniform = rng.integers(4, size=400), rng.random(len(group.cells.item))
    distribution = probability.cumsum(axis=0)[:-1, group.cells.item, node[group.cells.person]]
    actual = draw_scores_at_nodes(group, np.log(probability).reshape(-1, 4), node, uniform)
    np.testing.assert_array_equal(actual, np.sum(1 - uniform > distribution, axis=0))


def test_m2_does_not_depend_on_the_grouping_of_finite_differences(monkeypatch):
    fit = fit_two_groups()
    assert table_derivatives.supports_item_scores(fit.model, fit.quadrature)
    actual = birt.assess_model_fit(fit)
    monkeypatch.setattr(table_derivatives, "supports_item_scores", lambda *_: False)
    pd.testing.assert_series_equal(actual, birt.assess_model_fit(fit), rtol=1e-4)


def test_sum_score_fit_of_a_long_test_omits_only_negligible_nodes(monkeypatch):
    frame = simulate_logistic_frame(4, 60, 260)
    anchors = pd.DataFrame({name: frame.attrs[name] for name in ("slope", "intercept")}, frame.columns)
    fit = fit_ml(frame, "2PL", anchors=anchors)
    assert sum_score_fit.is_long_test(fit)
    actual = birt.item_fit(fit, draws=0)["s_x2"]
    monkeypatch.setattr(sum_score_fit, "is_long_test", lambda _: False)
    np.testing.assert_allclose(actual, birt.item_fit(fit, draws=0)["s_x2"], rtol=1e-6)


def test_response_likelihoods_of_a_long_test():
    fit, scores, probability, _ = fit_long_test()
    idata = fit.idata_with("log_likelihood", unit="response", **FIT_OPTIONS, draws=1)
    mean, sd = (idata["posterior"][name].to_numpy().ravel()[0] for name in ("mean", "sd"))
    likelihoods = np.where(scores[0, :, None], probability, 1 - probability)
    posterior = special.softmax(np.log(likelihoods).sum(axis=0) + stats.norm.logpdf(THETA, mean, sd))
    (actual,) = idata["log_likelihood"].data_vars.values()
    np.testing.assert_allclose(
        actual.to_numpy().ravel()[:600], -np.log(1 / likelihoods @ posterior), atol=1e-5
    )
