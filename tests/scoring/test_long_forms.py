"""Sum scores and plausible values on long tests, against direct computations."""

from functools import cache, reduce

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import bayesirt as birt
from bayesirt.equating.score_equating import equate_percentile_ranks
from bayesirt.likelihood.sum_scores import compute_sum_distribution
from bayesirt.quadrature.interpolated_grid import InterpolatedGrid
from tests.scoring.sum_score_support import compute_binary_curves, fit_known_items

THETA = np.linspace(-7, 7, 281)


@cache
def fit_long_test():
    rng, labels = np.random.default_rng(1), [f"q{k}" for k in range(400)]
    columns = {"slope": rng.lognormal(0.2, 0.3, 400), "intercept": rng.normal(np.arange(400) % 2 / 2)}
    items = pd.DataFrame(columns | {"guessing": 0.1}, labels)
    return fit_known_items(items), items


def convolve_curves(curves):
    """Return sum scores × nodes, from an array of scores × nodes for each item."""
    return np.transpose([reduce(np.convolve, [c[:, q] for c in curves]) for q in range(curves[0].shape[1])])


@pytest.mark.parametrize("item_count", [1, 2, 37, 300])
def test_dropped_tails_are_within_the_tolerance(item_count):
    rng = np.random.default_rng(1)
    max_score = rng.integers(1, 7, item_count)
    curves = [rng.dirichlet(np.full(count + 1, 0.3), 11).T for count in max_score]
    padded = np.stack([np.pad(curve, [(0, 7 - len(curve)), (0, 0)]) for curve in curves], axis=1)
    actual = compute_sum_distribution(padded, max_score, 1e-12)
    np.testing.assert_allclose(actual, convolve_curves(curves), rtol=0, atol=1e-11)


def test_observed_score_equating_is_accurate_below_the_guessing_level():
    fit, items = fit_long_test()
    forms = items[::2], items[1::2]
    shares = [convolve_curves(compute_binary_curves(form, THETA)) @ stats.norm.pdf(THETA) for form in forms]
    expected = equate_percentile_ranks(*(values / values.sum() for values in shares))
    table = birt.equate_scores(fit, *(form.index for form in forms), "observed", group="a")
    np.testing.assert_allclose(table["equated"], expected, atol=1e-3)
    # The items are fixed, so every draw gives the estimate, but on fewer nodes.
    np.testing.assert_allclose(table["equated_upper"], expected, atol=0.02)


def test_true_score_equating_matches_the_roots():
    fit, items = fit_long_test()
    forms, scores = (items[::2], items[1::2]), [30, 77, 141, 195]

    def compute_excess(theta, form, score=0):
        return compute_binary_curves(form, np.array([theta]))[:, 1].sum() - score

    roots = [optimize.brentq(compute_excess, -9, 9, (forms[0], score)) for score in scores]
    expected = [compute_excess(root, forms[1]) for root in roots]
    table = birt.equate_scores(fit, *(form.index for form in forms)).loc[scores]
    for column in ("equated", "equated_upper"):
        np.testing.assert_allclose(table[column], expected, atol=1e-6)


def test_pass_rates_and_consistency_at_distant_cuts():
    (fit, items), cuts = fit_long_test(), [60, 230, 395]
    distribution, weights = convolve_curves(compute_binary_curves(items, THETA)), stats.norm.pdf(THETA)
    above, weights = np.array([distribution[cut:].sum(axis=0) for cut in cuts]), weights / weights.sum()
    table = birt.assess_cut_scores(fit, cuts, group="a").loc[cuts]
    np.testing.assert_allclose(table["pass_rate"], above @ weights, atol=1e-6)
    np.testing.assert_allclose(table["consistency"], (above**2 + (1 - above) ** 2) @ weights, atol=1e-5)


def test_plausible_values_follow_the_posteriors():
    fit, _ = fit_long_test()
    assert isinstance(fit.quadrature, InterpolatedGrid)
    values, table = birt.plausible_values(fit, 20, seed=1, progressbar=False), birt.abilities(fit)
    z = (values.to_numpy() - table[["ability"]].to_numpy()) / table[["ability_sd"]].to_numpy()
    assert abs(z.mean()) < 0.1 and z.std() == pytest.approx(1, abs=0.06)
