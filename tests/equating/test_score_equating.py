"""True-score and observed-score equating."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq

import bayesirt as birt
from bayesirt.equating.score_equating import equate_percentile_ranks
from bayesirt.likelihood.sum_scores import compute_sum_distribution
from tests.scoring.sum_score_support import (
    compute_binary_curves,
    compute_normal_weights,
    enumerate_sum_distribution,
    fit_known_items,
    fit_published_items,
    load_published_items,
)
from tests.support import create_responses, get_cached_fit, load_reference, simulate_logistic_frame

PUBLISHED = load_reference("kolen_brennan_equating")
OPTIONS = {"seed": 1, "progressbar": False}
FORM_X, FORM_Y = ["q1", "q2", "q3", "q4"], ["q5", "q6", "q7", "q8"]


def solve_true_score(items_x, items_y, score, bound=30):
    def compute_expected_score(items, theta):
        return compute_binary_curves(items, [theta])[:, 1].sum()

    theta = brentq(lambda theta: compute_expected_score(items_x, theta) - score, -bound, bound)
    return compute_expected_score(items_y, theta)


def test_true_scores_match_kolen_and_brennan():
    table = birt.equate_scores(fit_published_items(), "qx*", "qy*")
    assert table.index.name == "score" and (table["equated_sd"] == 0).all()
    np.testing.assert_allclose(table["equated"], PUBLISHED["true"]["equated"], atol=1e-4)


def test_observed_scores_match_kolen_and_brennan_on_their_quadrature():
    reference = PUBLISHED["observed"]
    curves = compute_binary_curves(load_published_items("observed"), reference["nodes"]).swapaxes(0, 1)
    weights = np.array(reference["weights"]) / sum(reference["weights"])
    shares = [compute_sum_distribution(form, np.ones(36, int)) @ weights for form in np.split(curves, 2, 1)]
    np.testing.assert_allclose(equate_percentile_ranks(*shares), reference["equated"], atol=1e-4)


def test_observed_scores_are_near_kolen_and_brennan_in_a_normal_population():
    reference = PUBLISHED["observed"]
    mean = np.average(reference["nodes"], weights=reference["weights"])
    sd = np.sqrt(np.cov(reference["nodes"], aweights=reference["weights"], ddof=0))
    fit = fit_known_items(load_published_items("observed"), mean=mean, sd=sd)
    table = birt.equate_scores(fit, "qx*", "qy*", "observed", group="a")
    # The published table has 10 nodes, which are further apart than the posterior SD.
    np.testing.assert_allclose(table["equated"], reference["equated"], atol=0.25)


def test_observed_scores_have_equal_percentile_ranks_on_forms_of_different_lengths():
    fit = get_cached_fit("fims")
    forms = fit.data.item_ids[:5], fit.data.item_ids[3:11]
    shares_x, shares_y = (
        enumerate_sum_distribution(compute_binary_curves(fit.items().loc[form])) @ compute_normal_weights()
        for form in forms
    )
    equated = birt.equate_scores(fit, *forms, method="observed")["equated"].to_numpy()
    ranks_y = np.clip(equated[:, None] - np.arange(9) + 0.5, 0, 1) @ shares_y
    np.testing.assert_allclose(ranks_y, shares_x.cumsum() - shares_x / 2, atol=1e-8)


@pytest.mark.parametrize("method", ["true", "observed"])
def test_polytomous_form_equates_to_itself(method):
    table = birt.equate_scores(get_cached_fit("timss", "GRM"), "*", "*", method)
    np.testing.assert_allclose(table["equated"], np.arange(16), atol=1e-8)
    np.testing.assert_allclose(table["equated_sd"], 0, atol=1e-8)


def test_percentile_ranks_keep_their_precision_in_both_tails():
    shares = np.array([1e-40, 1e-20, 0.5, 0.5, 1e-20, 1e-40])
    np.testing.assert_allclose(equate_percentile_ranks(shares, shares), np.arange(6), atol=1e-12)


def test_scores_beyond_the_asymptotes_are_interpolated_linearly():
    labels = [f"q{form}{k}" for form in "xy" for k in range(10)]
    columns = {"slope": 1.5, "intercept": np.linspace(-1, 1, 20), "guessing": np.repeat([0.25, 0.1], 10)}
    items = pd.DataFrame(columns | {"slipping": np.repeat([0.15, 0.05], 10)}, labels)
    equated = birt.equate_scores(fit_known_items(items, "4PL"), "qx*", "qy*")["equated"]
    np.testing.assert_allclose(equated[[0, 1, 2, 9, 10]], [0, 1 / 2.5, 2 / 2.5, 10 - 0.5 / 1.5, 10])


def test_negative_slope_leaves_the_increasing_range_of_the_curves():
    slope = [1.2] * 5 + [-0.2] + [1.0] * 5 + [-0.1]
    items = pd.DataFrame({"slope": slope, "intercept": np.linspace(-1, 1, 12)}).add_prefix("q", axis=0)
    fit = fit_known_items(items, "2PL")
    equated = birt.equate_scores(fit, items.index[:6], items.index[6:])["equated"]
    expected = [solve_true_score(items[:6], items[6:], score, 4) for score in range(1, 6)]
    np.testing.assert_allclose(equated[1:6], expected, atol=1e-4)
    with pytest.raises(birt.ModelError, match="`form_y` does not increase"):
        birt.equate_scores(fit, items.index[:6], ["q5", "q11"])


def create_disjoint_forms():
    frame = simulate_logistic_frame(1, 600, slope=1.0).assign(rater=["a", "b"] * 300)
    frame.loc[:299, FORM_X] = frame.loc[300:, FORM_Y] = np.nan
    return create_responses(frame)


@pytest.mark.parametrize("formula", [None, pytest.param("difficulty ~ item + rater", marks=pytest.mark.slow)])
def test_forms_without_a_common_scale_raise(formula):
    with pytest.warns(birt.FitWarning, match="No person links"):
        fit = birt.IRT(create_disjoint_forms(), "Rasch", formula=formula).fit("ml", **OPTIONS)
    prefix = "a/" if formula else ""
    for method in ("true", "observed"):
        with pytest.raises(birt.DataError, match=r"no common scale.*'q1'.*'q5'"):
            birt.equate_scores(fit, f"{prefix}q[1-4]", f"{prefix}q[5-8]", method)
    assert len(birt.equate_scores(fit, f"{prefix}q[12]", f"{prefix}q[34]")) == 3


@pytest.mark.parametrize(
    "options",
    [{"fixed": {"mean": 0}}, {"anchors": pd.DataFrame({"difficulty": [-1.2, 1.2]}, ["q1", "q8"])}],
)
def test_declared_population_or_anchors_give_a_common_scale(options):
    fit = birt.IRT(create_disjoint_forms(), "Rasch", **options).fit("ml", **OPTIONS)
    items = fit.items()
    expected = [solve_true_score(items.loc[FORM_X], items.loc[FORM_Y], score) for score in (1, 2, 3)]
    np.testing.assert_allclose(birt.equate_scores(fit, FORM_X, FORM_Y)["equated"][1:4], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("*", "absent"), {}, "absent"),
        (([], "*"), {}, "`form_x` selects no items"),
        (("*", "*", "linear"), {}, "Unknown `method`"),
        (("*", "*"), {"group": "all"}, "does not depend on `group`"),
    ],
)
def test_invalid_arguments_raise(arguments, options, message):
    with pytest.raises((birt.DataError, birt.ModelError), match=message):
        birt.equate_scores(get_cached_fit("fims"), *arguments, **options)


@pytest.mark.slow
def test_intervals_cover_the_true_equivalents_under_a_common_item_design():
    slope, intercept = np.tile([0.9, 1.5, 1.2], 5), np.linspace(1.2, -1.2, 15)
    items = pd.DataFrame({"slope": slope, "intercept": intercept}, [f"q{k + 1}" for k in range(15)])
    form_x, form_y = items.index[:10], items.index[5:]
    shares = [
        enumerate_sum_distribution(compute_binary_curves(items.loc[form])) @ compute_normal_weights()
        for form in (form_x, form_y)
    ]
    expected = {
        "true": [solve_true_score(items[:10], items[5:], score) for score in range(1, 10)],
        "observed": equate_percentile_ranks(*shares)[1:10],
    }
    is_covered = {method: [] for method in expected}
    for seed in range(100):
        theta = np.random.default_rng([seed, 1]).normal(np.repeat([0, 0.5], 800))
        frame = simulate_logistic_frame(seed, 1600, 15, slope, intercept, theta=theta)
        frame.iloc[:800, 10:] = frame.iloc[800:, :5] = np.nan
        data = create_responses(frame.assign(form=np.repeat(["x", "y"], 800)))
        fit = birt.IRT(data, groups="form").fit("ml", seed=seed, progressbar=False)
        for method, values in expected.items():
            group = "x" if method == "observed" else None
            table = birt.equate_scores(fit, form_x, form_y, method, group=group, ci_prob=0.95)[1:10]
            is_covered[method].append((table["equated_lower"] < values) & (values < table["equated_upper"]))
    for method in expected:
        assert 0.92 <= np.mean(is_covered[method]) <= 0.98
