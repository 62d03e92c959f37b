"""M2 and S-X² against mirt and against the enumeration of all response patterns."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import block_diag, null_space
from scipy.special import softmax

import bayesirt as birt
from bayesirt.diagnostics.sum_score_fit import count_item_parameters
from bayesirt.likelihood.sum_scores import compute_scores_given_sums
from tests.contracts.models import ANALYSED_MODELS
from tests.diagnostics.routing_simulation import simulate_routed_test
from tests.diagnostics.simulation import fit_ml, simulate_clustered_sample
from tests.support import create_responses, get_cached_fit, load_reference, simulate_logistic_frame

NODES = np.linspace(-8, 8, 81)


@pytest.mark.parametrize(
    "expected", load_reference("model_fit")["fits"], ids=lambda fit: f"{fit['data']}-{fit['family']}"
)
def test_statistics_match_mirt(expected):
    fit = get_cached_fit(expected["data"], expected["family"])
    result, items = birt.assess_model_fit(fit), birt.item_fit(fit, draws=0)
    assert result.to_dict() == pytest.approx({name: expected[name] for name in result.index}, rel=2e-4)
    np.testing.assert_allclose(items["s_x2"], expected["s_x2"], rtol=1e-3)
    # mirt subtracts the Rasch model's ability SD from each item, although S-X² does not depend on it.
    np.testing.assert_array_equal(items["s_x2_df"] - (expected["family"] == "Rasch"), expected["s_x2_df"])
    if expected["family"] != "Rasch":
        np.testing.assert_allclose(items["s_x2_p"], expected["s_x2_p"], atol=1e-3)


def compute_partial_credit(slope, steps, theta):
    """Scores × items × abilities. A step of NaN is beyond the item's range."""
    logits = np.nan_to_num(slope[:, None] * (theta - steps[..., None]), nan=-1e3).cumsum(axis=0)
    return softmax(np.concatenate([0 * logits[:1], logits]), axis=0)


def test_m2_matches_enumeration_with_booklets_groups_and_partial_credit():
    rng, max_score = np.random.default_rng(1), np.array([2, 1, 1, 2, 1])
    forms, index = [[0, 1, 2, 3], [1, 2, 3, 4], [0, 2, 4]], np.arange(1800)
    steps = np.array([[-0.5, 0, 0.4, -0.2, 0.1], [0.6, np.nan, np.nan, 0.9, np.nan]])
    probability = compute_partial_credit(np.full(5, 1.2), steps, rng.normal(0.5 * (index % 2)))
    scores = (rng.random((5, len(index))) > probability.cumsum(axis=0)).sum(axis=0).T
    is_administered = np.array([np.isin(range(5), form) for form in forms])[index % 3]
    frame = pd.DataFrame(np.where(is_administered, scores, np.nan)).add_prefix("q").assign(group=index % 2)
    fit = fit_ml(frame, "GPCM", groups="group")
    items, population = fit.items(), fit.population()
    point = np.r_[items[["slope", "step1", "step2"]].to_numpy().T.ravel(), population.iloc[1][["mean", "sd"]]]

    def compute_probabilities(values, group):
        mean, sd = values[-2:] if group else (0, 1)
        return compute_partial_credit(values[:5], values[5:15].reshape(2, 5), mean + sd * NODES)

    def compute_moments(patterns, form, centre):
        full = np.full((len(patterns), 5), np.nan)
        full[:, form] = patterns
        indicators = [full[:, i] == k for i in range(5) for k in range(1, max_score[i] + 1)]
        products = [(full - centre)[:, i] * (full - centre)[:, j] for i, j in combinations(range(5), 2)]
        return np.nan_to_num(np.column_stack(indicators + products))

    def sum_forms(values, group):
        prior, table, results = softmax(-(NODES**2) / 2), compute_probabilities(values, group), []
        centre = np.arange(3) @ (compute_probabilities(point, group) @ prior)
        for number, form in enumerate(forms):
            observed = scores[(index % 3 == number) & (index % 2 == group)][:, form]
            patterns = np.array(list(product(*(range(max_score[i] + 1) for i in form))))
            weight, moments = (
                table[patterns, form].prod(axis=1) @ prior,
                compute_moments(patterns, form, centre),
            )
            residual = np.sum(compute_moments(observed, form, centre) - weight @ moments, axis=0)
            results.append((residual, len(observed) * np.cov(moments.T, aweights=weight, ddof=0)))
        return [sum(parts) for parts in zip(*results, strict=True)]

    def compute_residual(values):
        return np.concatenate([sum_forms(values, group)[0] for group in (0, 1)])

    shifts = 1e-5 * np.eye(len(point))[np.isfinite(point)]
    basis = null_space(
        [compute_residual(point + shift) - compute_residual(point - shift) for shift in shifts]
    )
    covariance = basis.T @ block_diag(*(sum_forms(point, group)[1] for group in (0, 1))) @ basis
    residual, result = compute_residual(point) @ basis, birt.assess_model_fit(fit)
    assert result["df"] == len(residual) == 20
    assert result["m2"] == pytest.approx(residual @ np.linalg.solve(covariance, residual), rel=1e-3)


def test_scores_given_sums_match_enumeration():
    rng, max_score = np.random.default_rng(2), np.array([1, 3, 1, 2, 1, 1])
    table = rng.random((4, 6, 3)) * (np.arange(4)[:, None] <= max_score)[..., None]
    table, prior = table / table.sum(axis=0), rng.dirichlet(np.ones(3), 2)
    forms, profiles = [[0, 1, 2, 3, 5], [4], [1, 3]], [(0, 3, 0), (0, 7, 1), (1, 1, 0), (2, 2, 1)]
    expected = []
    for form, total, row in profiles:
        patterns = np.array([x for x in product(range(4), repeat=len(forms[form])) if sum(x) == total])
        weight = table[patterns, forms[form]].prod(axis=1) @ prior[row]
        expected += [np.bincount(scores, weight / weight.sum(), 4) for scores in patterns.T]
    form_arrays = np.array([0, 5, 6, 8]), np.concatenate(forms)
    result = compute_scores_given_sums(
        table, max_score, form_arrays, tuple(np.array(profiles).T.copy()), prior
    )
    np.testing.assert_allclose(result, expected, atol=1e-14)


def test_results_do_not_depend_on_order_or_persons_without_responses():
    frame = simulate_logistic_frame(3, 900, 10)
    frame = frame.mask(np.random.default_rng(3).random(frame.shape) < 0.2)
    fits = [fit_ml(table, "2PL") for table in (frame, frame.reindex(range(920)).iloc[::-1, ::-1])]
    pd.testing.assert_series_equal(*map(birt.assess_model_fit, fits), rtol=2e-3)
    first, second = (birt.item_fit(fit, draws=0)["s_x2"] for fit in fits)
    np.testing.assert_allclose(first, second[::-1], rtol=0.01)


def test_fixed_parameters_cost_no_degrees_of_freedom():
    frame = simulate_logistic_frame(4, 3000, 6)
    fit = fit_ml(frame, "2PL")
    anchored = fit_ml(frame, "2PL", anchors=fit.items()[["slope", "intercept"]])
    assert [birt.assess_model_fit(each)["df"] for each in (fit, anchored)] == [21 - 12, 21 - 2]
    tables = [birt.item_fit(fit, draws=0, data=data) for data in (None, create_responses(frame))]
    assert [set(table["s_x2_df"]) for table in (*tables, birt.item_fit(anchored, draws=0))] == [{3}, {5}, {5}]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("irt_3pl", 3),
        ("irt_gpcm", 3),
        ("lltm", 0),
        ("facets", 1),
        ("partial_invariance", 2),
        ("hierarchical", 2),
    ],
)
def test_item_parameter_counts(name, expected):
    assert set(count_item_parameters(ANALYSED_MODELS[name]())) == {expected}


def test_weights_are_relative_and_can_exclude_persons():
    frame = simulate_clustered_sample(5)
    results = []
    for table in (
        frame.assign(weight=frame["weight"] * (frame["school"] < 50) * 1000),
        frame.query("school < 50"),
    ):
        fit = fit_ml(create_responses(table, survey=birt.Survey("weight", cluster="school")))
        results.append(np.r_[birt.assess_model_fit(fit), birt.item_fit(fit, draws=0)["s_x2_p"]])
    np.testing.assert_allclose(*results, rtol=2e-3)


def test_routing_is_not_misfit():
    fit = fit_ml(simulate_routed_test("multistage", 1))
    result = birt.assess_model_fit(fit)
    assert result.attrs == {"adjusted": True, "routed": True}
    assert result["p"] > 0.05
    assert birt.item_fit(fit, draws=0)["s_x2"].isna().all()


def test_unusable_input_raises():
    with pytest.raises(birt.ModelError, match="needs a Fit"):
        birt.assess_model_fit(None)
    fit = fit_ml(simulate_logistic_frame(6, 500, 3), "2PL")
    with pytest.raises(birt.ModelError, match="no degrees of freedom"):
        birt.assess_model_fit(fit)
    assert birt.item_fit(fit, draws=0)["s_x2_p"].isna().all()
    frame = simulate_clustered_sample(7, n_schools=5, school_size=60)
    with pytest.warns(birt.FitWarning, match="fewer than 8"):
        fit = fit_ml(create_responses(frame, survey=birt.Survey("weight", cluster="school")))
    with pytest.raises(birt.ModelError, match="at least 8 clusters"):
        birt.assess_model_fit(fit)
