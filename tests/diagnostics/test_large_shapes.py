"""The code paths for long tests, sparse data and many categories, against direct computations."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesirt as birt
from bayesirt.diagnostics import empirical, person_statistics
from bayesirt.diagnostics.chunks import Booklets, get_upper_triangle
from bayesirt.diagnostics.group_likelihood import FINITE_DIFFERENCE_STEP, GroupLikelihood
from bayesirt.diagnostics.groups import Groups, is_long_test
from bayesirt.diagnostics.replication import _draw_missing_totals
from bayesirt.scoring import sum_scores
from bayesirt.scoring.densities import compute_posterior_densities
from tests.diagnostics.simulation import FIT_OPTIONS, fit_ml, simulate_two_groups
from tests.support import simulate_logistic_frame

THETA = np.linspace(-6, 6, 401)


@cache
def fit_long_test():
    """Return the fit, its scores, the probabilities as items × `THETA`, and the persons' posteriors."""
    frame = simulate_logistic_frame(3, 40, 600, 1.0)
    fit = fit_ml(
        frame, anchors=pd.DataFrame({"slope": 1.0, "intercept": frame.attrs["intercept"]}, frame.columns)
    )
    assert is_long_test(fit)
    scores, probability = frame.to_numpy(float), special.expit(THETA + fit.point["intercept"][:, None])
    log_joint = scores @ np.log(probability) + (1 - scores) @ np.log1p(-probability)
    log_joint += stats.norm.logpdf(THETA, fit.point["mean"], fit.point["sd"])
    return fit, scores, probability, special.softmax(log_joint, axis=1)


def test_mean_squares_of_a_long_test(monkeypatch):
    monkeypatch.setattr(person_statistics, "_MAX_TABLE_SIZE", 20_000)
    fit, scores, probability, posterior = fit_long_test()
    squares = scores * (posterior @ (1 - 2 * probability.T)) + posterior @ probability.T**2
    variance = posterior @ (probability * (1 - probability)).T
    items, persons = birt.item_fit(fit, draws=0), birt.person_fit(fit, draws=40, **FIT_OPTIONS)
    np.testing.assert_allclose(items["infit"], squares.sum(axis=0) / variance.sum(axis=0), atol=0.01)
    np.testing.assert_allclose(persons["infit"], squares.sum(axis=1) / variance.sum(axis=1), atol=1e-3)
    assert stats.kstest(persons["infit_p"], "uniform").pvalue > 0.01


def test_density_and_empirical_curves_of_a_long_test():
    fit, scores, _, posterior = fit_long_test()
    theta, (density,), _ = compute_posterior_densities(fit)
    np.testing.assert_allclose(np.interp(THETA, theta, density), posterior.sum(axis=0) / 0.03, atol=0.5)
    curves = birt.empirical_curves(fit, items=fit.data.item_ids[5]).xs(1, level="score")
    assert curves["n"] @ curves["observed"] == pytest.approx(scores[:, 5].sum())
    assert curves["n"] @ curves["ability"] == pytest.approx((posterior @ THETA).sum(), abs=0.1)


def test_pass_rate_of_a_long_form():
    fit, _, probability, _ = fit_long_test()
    mean, sd = probability.sum(axis=0), np.sqrt(np.sum(probability * (1 - probability), axis=0))
    prior = special.softmax(stats.norm.logpdf(THETA, fit.point["mean"], fit.point["sd"]))
    short_fit = birt.Fit(fit.model, fit.idata.isel(draw=slice(4), missing_dims="ignore"))
    table = birt.assess_cut_scores(short_fit, 350)
    assert table.iloc[0, 0] == pytest.approx(stats.norm.sf(349.5, mean, sd) @ prior, abs=1e-3)


def test_form_beyond_the_limit_raises(monkeypatch):
    monkeypatch.setattr(sum_scores, "_MAX_SUM_SCORE", 500)
    with pytest.raises(birt.ModelError, match="highest sum score 600, and the limit is 500"):
        birt.score_table(fit_long_test()[0], method="eap")


def test_item_curves_do_not_depend_on_the_chunks(monkeypatch):
    fit, _, probability, _ = fit_long_test()
    monkeypatch.setattr(empirical, "_CHUNK_VALUE_COUNT", 1)
    table = birt.item_curves(fit, THETA[::100], items=fit.data.item_ids[[7, 2]])
    np.testing.assert_allclose(table["probability"].xs(1, level="score"), probability[[7, 2], ::100].ravel())


@pytest.mark.parametrize("density", [0.05, 0.8])
def test_pair_products_equal_a_dense_sum(density):
    rng = np.random.default_rng(0)
    mask, weight = rng.random((700, 60)) < density, rng.random(700)
    mask[:, 7] = False
    layers = rng.normal(size=(2, *mask.shape)) * mask
    booklets = Booklets(np.r_[0, mask.sum(axis=1).cumsum()], mask.nonzero()[1], 60)
    actual = booklets.sum_cross_products(weight, 2, lambda chunk: layers[:, chunk.persons][..., chunk.items])
    expected = np.einsum("p,api,bpj->ijab", weight, layers, layers)
    np.testing.assert_allclose(actual, get_upper_triangle(expected), atol=1e-10)


def test_imputed_totals_of_a_large_bank_have_the_exact_moments():
    rng, person_count = np.random.default_rng(0), 20_000
    probability = rng.dirichlet([2, 2, 2], 400)
    tails = probability[:, :0:-1].cumsum(axis=1)[:, ::-1].T[None].copy()
    start, item = np.arange(person_count + 1) * 20, np.tile(np.arange(20, dtype=np.int32), person_count)
    start.flags.writeable = item.flags.writeable = False
    totals = _draw_missing_totals(start, item, np.zeros(person_count, int), tails, rng)
    mean, mean_square = (probability[20:] @ [[0, 0], [1, 1], [2, 4]]).T
    assert totals.mean() == pytest.approx(mean.sum(), abs=0.4)
    assert totals.var() == pytest.approx(np.sum(mean_square - mean**2), rel=0.04)


def test_dif_hessian_equals_finite_differences():
    fit = fit_ml(simulate_two_groups(1, np.zeros(6), 300))
    likelihood = GroupLikelihood(Groups.from_fit(fit, "group", fit_distributions=False))

    def evaluate_curves(point):
        shift, log_scale = point.reshape(2, -1, 1)
        scaled = np.exp(log_scale) * likelihood.nodes
        return likelihood.evaluate_curves(scaled - shift, [-1.0, scaled])

    curves, steps = evaluate_curves(np.zeros(12)), FINITE_DIFFERENCE_STEP * np.eye(12)
    perturbed = [evaluate_curves(step) for step in steps.reshape(2, 6, -1).sum(axis=1)]
    gradients = np.array([likelihood.compute_gradient(1, evaluate_curves(step)) for step in steps])
    expected = (likelihood.compute_gradient(1, curves) - gradients).reshape(12, 12) / FINITE_DIFFERENCE_STEP
    np.testing.assert_allclose(likelihood.compute_negative_hessian(1, curves, perturbed), expected, atol=0.01)
