import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, logsumexp, roots_hermitenorm, softmax

import bayesirt as birt
from tests.dimensions.simulation import (
    build_exchangeable_matrix,
    build_model,
    compute_z_scores,
    fit_model,
    simulate_frame,
)

CORRELATION_MATRIX = np.array([[1, 0.8, 0.3], [0.8, 1, 0.55], [0.3, 0.55, 1]])


def assert_recovered(table, name, truth, max_sd):
    assert np.abs(compute_z_scores(table, name, truth)).max() < 3.3
    assert table[f"{name}_sd"].max() < max_sd


def select_pairs(matrix):
    return matrix[np.triu_indices(len(matrix), 1)]


def integrate_by_brute_force(frame, items, slopes, covariance, point_count):
    """Return each person's log-likelihood, means and SDs by Gauss-Hermite. `slopes` is items × factors."""
    nodes, weight = roots_hermitenorm(point_count)
    index = np.indices([point_count] * len(covariance)).reshape(len(covariance), -1)
    theta = np.linalg.cholesky(covariance) @ nodes[index]
    sums = slopes @ theta
    terms = np.log(weight / weight.sum())[index].sum(axis=0)
    for k, (label, item) in enumerate(items.iterrows()):
        steps = sums[k] - item["slope"] * item[["step1", "step2"]].dropna().to_numpy()[:, None]
        log_p = log_softmax(np.vstack([0 * sums[k], steps.cumsum(axis=0)]), axis=0)
        terms = terms + (frame[label].to_numpy()[:, None] == np.arange(len(log_p))) @ log_p
    posterior = softmax(terms, axis=1)
    mean = posterior @ theta.T
    return logsumexp(terms, axis=1), mean, np.sqrt(posterior @ theta.T**2 - mean**2)


def assert_equals_brute_force(fit, frame, slopes, covariance, point_count):
    loglik, mean, sd = integrate_by_brute_force(frame[:8], fit.items(), slopes, covariance, point_count)
    # The fit's own rule has enough importance samples for the total, and this one for each person.
    rule = fit.quadrature.refine_for_scoring(fit.model.build_integrand(fit.point), is_new_data=False)
    actual = fit.model.compute_pattern_loglik(fit.point, rule)[fit.model.model_data.plan.pattern[:8]]
    assert_allclose(actual, loglik, atol=0.002)
    scores = birt.dimension_scores(fit, progressbar=False).head(mean.size)
    assert_allclose(scores[["ability", "ability_sd"]].T, [mean.ravel(), sd.ravel()], atol=0.005)


def compare_with_one_factor(fit):
    one_factor = fit.model.one_factor().fit("ml", seed=1, progressbar=False)
    return birt.compare({"several": fit, "one": one_factor}, draws=200, progressbar=False)


def test_a_simulated_second_dimension_is_detected():
    frame, dimensions, _ = simulate_frame(1, 1000, 6, build_exchangeable_matrix(2, 0.7))
    fit = fit_model(frame, dimensions)
    table = compare_with_one_factor(fit)
    assert table.index[0] == table["bic"].idxmin() == "several"
    assert table.loc["one", "elpd_diff"] < -2 * table.loc["one", "dse"]
    assert birt.dimension_correlations(fit)["correlation_upper"].item() < 0.85


def test_no_second_dimension_is_detected_in_unidimensional_data():
    frame, dimensions, _ = simulate_frame(1, 1000, 6, build_exchangeable_matrix(2, 1))
    fit = fit_model(frame, dimensions)
    assert compare_with_one_factor(fit)["bic"].idxmin() == "one"
    assert birt.dimension_correlations(fit)["correlation"].item() > 0.95


def test_a_small_node_count_does_not_bias_the_comparison():
    """With correlations fixed at 1 this is the one-factor model, so any difference is from integration."""
    frame, dimensions, _ = simulate_frame(2, 1000, 4, build_exchangeable_matrix(3, 1))
    fit = fit_model(frame, dimensions, fixed={"correlation": 1 - 1e-8}, nodes=30)
    table = compare_with_one_factor(fit)
    same_items = fit.model.one_factor().fix_parameters(fit.items()).fit("ml", progressbar=False)
    assert table.loc["several", "loglik"] == pytest.approx(same_items.criteria()["loglik"], abs=0.01)
    assert table["elpd_diff"].min() > -1


def test_three_dimensions_with_missing_responses_and_partial_credit_are_recovered():
    frame, dimensions, truth = simulate_frame(
        3, 3000, 5, CORRELATION_MATRIX, polytomous=[0, 6, 7], missing_rate=0.25
    )
    fit = fit_model(frame, dimensions)
    assert_recovered(birt.dimension_correlations(fit), "correlation", select_pairs(CORRELATION_MATRIX), 0.04)
    assert_recovered(fit.items(), "slope", truth["slope"], 0.25)
    assert_recovered(fit.items(), "intercept", truth["intercept"], 0.15)
    scores = birt.dimension_scores(fit, progressbar=False)
    assert compute_z_scores(scores, "ability", truth["theta"].ravel()).std() == pytest.approx(1, abs=0.04)
    assert scores["n_responses"].sum() == frame.count().sum()


@pytest.mark.slow
def test_five_rasch_dimensions_are_recovered():
    sd, correlation = np.array([0.9, 1.1, 1.3, 1.5, 1.2]), build_exchangeable_matrix(5, 0.8)
    frame, dimensions, _ = simulate_frame(4, 1200, 5, correlation, slope=sd.repeat(5))
    fit = fit_model(frame, dimensions, family="Rasch", method="map")
    assert_recovered(birt.dimension_correlations(fit), "correlation", 0.8, 0.07)
    assert_recovered(birt.dimension_table(fit), "sd", sd, 0.1)


def test_higher_order_loadings_are_recovered():
    loading = np.array([0.9, 0.8, 0.7, 0.6])
    correlation = np.outer(loading, loading) + np.diag(1 - loading**2)
    frame, dimensions, truth = simulate_frame(5, 2000, 4, correlation)
    fit = fit_model(frame, dimensions, "higher-order")
    table = birt.dimension_table(fit)
    assert_recovered(table, "loading", loading, 0.04)
    assert_recovered(fit.items(), "slope", truth["slope"], 0.25)
    products = select_pairs(np.outer(table["loading"], table["loading"]))
    assert_allclose(birt.dimension_correlations(fit)["correlation"], products)
    overall_share = np.average(loading.repeat(4) ** 2, weights=truth["slope"] ** 2)
    assert_recovered(birt.general_share(fit), "general_share", [overall_share, *loading**2], 0.06)

    new_data = fit.model.simulate(fit, seed=1)
    general = birt.dimension_scores(fit, data=new_data, progressbar=False).xs("general", level="dimension")
    assert compute_z_scores(
        general, "ability", new_data.persons["true_ability_general"]
    ).std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("structure", "r"), [("bifactor", 0), pytest.param("nested", 0.35, marks=pytest.mark.slow)]
)
def test_general_and_specific_slopes_are_recovered(structure, r):
    frame, dimensions, truth = simulate_frame(
        6, 3000, 6, build_exchangeable_matrix(3, r), has_general=True, polytomous=[2, 9]
    )
    fit = fit_model(frame, dimensions, structure)
    items, general, specific = fit.items(), truth["slope"], truth["specific_slope"]
    assert_recovered(items, "slope", general, 0.3)
    assert_recovered(items, "specific_slope", specific, 0.3)
    share = general @ general / (general @ general + specific @ specific)
    assert_recovered(birt.general_share(fit).loc[["all"]], "general_share", share, 0.07)
    covariance = np.eye(4)
    if structure == "nested":
        assert_recovered(birt.dimension_correlations(fit), "correlation", r, 0.13)
        covariance[[1, 1, 2], [2, 3, 3]] = covariance[[2, 3, 3], [1, 1, 2]] = fit.point["correlation"]

    slopes = np.column_stack([items["slope"], np.eye(3).repeat(6, axis=0) * items[["specific_slope"]].values])
    assert_equals_brute_force(fit, frame, slopes, covariance, 28)


def test_higher_order_with_missing_responses_equals_full_quadrature():
    frame, dimensions, _ = simulate_frame(
        12, 500, 3, build_exchangeable_matrix(3, 0.5), polytomous=[4], missing_rate=0.2
    )
    frame.iloc[0] = frame.iloc[1, :3] = np.nan
    fit = fit_model(frame, dimensions, "higher-order", family="Rasch")
    loading, sd = np.append(1, fit.point["loading"]), np.append(1, fit.point["sd"])
    covariance = (np.outer(loading, loading) + np.diag(1 - loading**2)) * np.outer(sd, sd)
    assert_equals_brute_force(fit, frame, np.eye(4)[1:].repeat(3, axis=0), covariance, 17)


def test_weights_are_equivalent_to_repeated_persons():
    frame, dimensions, _ = simulate_frame(7, 600, 4, build_exchangeable_matrix(2, 0.5), missing_rate=0.1)
    weight = np.where(frame.sum(axis=1) > 4, 3, 1)
    weighted = fit_model(frame.assign(weight=weight), dimensions, survey=birt.Survey(weight="weight"))
    repeated = fit_model(frame.loc[frame.index.repeat(weight)].reset_index(drop=True), dimensions)
    actual, expected = map(birt.dimension_correlations, (weighted, repeated))
    assert actual.attrs["weighted"]
    assert_allclose(actual["correlation"], expected["correlation"], atol=0.001)
    assert_allclose(weighted.items()["slope"], repeated.items()["slope"], atol=0.005)
    assert actual["correlation_sd"].item() > 1.2 * expected["correlation_sd"].item()


def test_slopes_are_positive_and_the_correlation_takes_the_sign():
    frame, dimensions, _ = simulate_frame(8, 1000, 4, build_exchangeable_matrix(2, -0.6))
    with pytest.warns(birt.FitWarning, match="reverse-keyed"):
        fit = fit_model(frame.assign(a1=1 - frame["a1"]), dimensions)
    assert (fit.items()["slope"] < 0).tolist() == [True] + [False] * 7
    assert_recovered(birt.dimension_correlations(fit), "correlation", -0.6, 0.06)


@pytest.mark.parametrize("structure", ["correlated", "nested", "bifactor", "higher-order"])
def test_resolving_signs_preserves_the_likelihood(structure):
    model = build_model(
        *simulate_frame(9, 30, 3, CORRELATION_MATRIX, polytomous=[0])[:2], structure, nodes=300
    )
    draws = model.draw_prior((12,), np.random.default_rng(1))
    draws["slope"] = draws["slope"] - 1
    resolved = model.resolve_symmetry(draws)
    assert (resolved["slope"] != draws["slope"]).any()
    assert (np.clip(model.measurement.loadings.compute_slope_matrix(resolved), -3, 3).sum(axis=1) > 0).all()
    assert "loading" not in resolved or (resolved["loading"].sum(axis=1) > 0).all()
    for index in range(12):
        before, after = (
            model.compute_pattern_loglik(
                {name: array[index] for name, array in values.items()}, model.quadrature
            )
            for values in (draws, resolved)
        )
        assert_allclose(before, after, atol=1e-6)


def test_insufficient_nodes_give_a_warning():
    frame, dimensions, _ = simulate_frame(10, 3000, 8, build_exchangeable_matrix(3, 0.2), slope=2.5)
    with pytest.warns(birt.FitWarning, match="Pass nodes="):
        fit_model(frame, dimensions, "higher-order", nodes=16, family="Rasch")


def test_twenty_testlet_sds_are_recovered():
    frame, dimensions, _ = simulate_frame(11, 1500, 3, np.eye(20), has_general=True, slope=1.3)
    fit = fit_model(frame, dimensions, "bifactor", family="Rasch")
    assert_recovered(birt.dimension_table(fit), "sd", [1.3] + [1.0] * 20, 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["bifactor", "higher-order", "nested"])
def test_nuts_recovers_a_general_factor(structure):
    general = structure != "higher-order"
    r = {"bifactor": 0, "higher-order": 0.6, "nested": 0.3}[structure]
    frame, dimensions, truth = simulate_frame(
        13, 1000, 5, build_exchangeable_matrix(3, r), has_general=general
    )
    fit = fit_model(frame, dimensions, structure, method="nuts")
    assert_recovered(fit.items(), "slope", truth["slope"], 0.5)
    if general:
        assert_recovered(fit.items(), "specific_slope", truth["specific_slope"], 0.6)
    if r:
        assert_recovered(birt.dimension_correlations(fit), "correlation", r, 0.3)


@pytest.mark.slow
def test_intervals_cover_the_correlations():
    tables = [
        birt.dimension_correlations(fit_model(*simulate_frame(seed, 600, 5, CORRELATION_MATRIX)[:2]))
        for seed in range(60)
    ]
    z = np.array(
        [compute_z_scores(table, "correlation", select_pairs(CORRELATION_MATRIX)) for table in tables]
    )
    print(f"z: mean {z.mean():.2f}, SD {z.std():.2f}")
    assert abs(z.mean()) < 0.3
    assert z.std() == pytest.approx(1, abs=0.17)
