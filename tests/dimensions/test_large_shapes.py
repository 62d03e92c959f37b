"""Several abilities with long tests or many item parameters."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayesirt as birt
from bayesirt.estimation import Objective, find_optimum
from bayesirt.estimation.item_hessian import ItemHessian
from bayesirt.inference import find_mode
from bayesirt.parameters import StartingPoint
from bayesirt.quadrature.block_grid import SegmentGrid
from bayesirt.quadrature.expectation_propagation import ExpectationPropagation
from bayesirt.quadrature.grid import choose_grid
from bayesirt.quadrature.two_tier import TwoTier
from benchmarks import calls
from tests.dimensions.simulation import (
    build_exchangeable_matrix,
    build_model,
    compute_z_scores,
    fit_model,
    simulate_frame,
)

FIT_OPTIONS = {"seed": 1, "progressbar": False}


@pytest.mark.parametrize("correlation", [0.5, 0.99])
def test_narrow_posteriors_match_a_sum_over_a_lattice(correlation):
    matrix = build_exchangeable_matrix(2, correlation)
    frame, dimensions, truth = simulate_frame(1, 8, 1000, matrix, missing_rate=0.1)
    frame.iloc[0, 1000:], frame.iloc[1, 3:1000] = np.nan, np.nan
    model = build_model(frame, dimensions, family="2PL")
    values = {name: truth[name] for name in ("slope", "intercept")}
    integrand = model.build_integrand(values | {"sd": np.ones(2), "correlation": np.array([correlation])})
    rule = model.quadrature.refine_nodes(integrand, may_coarsen=True)
    assert isinstance(rule.grid, SegmentGrid) and rule.grid.knot_count <= 48

    nodes = np.linspace(-6, 6, 601)
    logits, lattice = np.outer(values["slope"], nodes) + values["intercept"][:, None], np.ix_(nodes, nodes)
    first, second = (
        (frame.iloc[:, items] == 1).to_numpy() @ special.log_expit(logits[items])
        + (frame.iloc[:, items] == 0).to_numpy() @ special.log_expit(-logits[items])
        for items in (slice(1000), slice(1000, None))
    )
    log_prior = stats.multivariate_normal(cov=matrix).logpdf(np.dstack(np.broadcast_arrays(*lattice)))
    log_joint = first[:, :, None] + second[:, None] + log_prior + 2 * np.log(nodes[1] - nodes[0])
    posterior, pattern = special.softmax(log_joint, axis=(1, 2)), model.model_data.plan.pattern
    assert_allclose(rule.compute_loglik(integrand)[pattern], special.logsumexp(log_joint, (1, 2)), atol=2e-3)
    expected = [[(posterior * x**power).sum(axis=(1, 2)) for x in lattice] for power in (1, 2)]
    assert_allclose(rule.compute_posterior_moments(integrand)[:, pattern].mT, expected, atol=1e-3)


def test_a_truncated_posterior_widens_the_grid_without_refining_it():
    def compute_loglik(grid):
        return np.log([stats.norm.pdf(grid.nodes, 4.95, 0.05).sum() * grid.spacing])

    grid = choose_grid(compute_loglik, np.ones(1), np.zeros(1), np.ones(1), 0.05)
    assert grid.upper == 5.5 and grid.size < 300


@pytest.mark.slow
def test_density_with_steep_items_matches_a_plain_grid():
    frame, dimensions, truth = simulate_frame(2, 40, 300, build_exchangeable_matrix(2, 0.6), missing_rate=0.1)
    model = build_model(frame.assign(group=np.arange(40) % 2), dimensions, groups="group")
    truth["slope"][[3, 400]], truth["intercept"][[3, 400]] = 9, 0
    start = StartingPoint({name: truth[name] for name in ("slope", "intercept")})
    objective = Objective(model, "ml", model.quadrature, start)
    point = objective.density.start
    integrand = model.build_integrand(objective.evaluate_outputs(point))
    rule = model.quadrature.refine_nodes(integrand, may_coarsen=True)
    assert {3, 400} <= set(rule.grid.steep_items)
    actual, expected = (
        np.append(*objective.with_quadrature(x).density(point))
        for x in (rule, replace(rule, grid=birt.Grid(-7, 7, 400)))
    )
    assert_allclose(actual, expected, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("person_count", "item_count", "missing_rate"), [(60, 280, 0), (3000, 50, 0.85)])
def test_standard_errors_match_dense_finite_differences(person_count, item_count, missing_rate):
    matrix = build_exchangeable_matrix(3, 0.7)
    frame, dimensions, _ = simulate_frame(3, person_count, item_count, matrix, missing_rate=missing_rate)
    result = find_optimum(build_model(frame, dimensions), "map")
    point, density = result.mode.point, result.density
    expected = find_mode(density, point).normal.sd
    assert_allclose(result.mode.normal.sd, expected, rtol=0.03)
    hessian = ItemHessian.create_if_faster(result.model, result.quadrature, result.graph, density, None)
    # This is None if the linear response contradicts finite differences.
    assert_allclose(hessian.approximate_precision(result.blocks, point, density(point)[1]).sd, expected, 0.03)


@pytest.mark.slow
def test_a_fit_above_the_dense_limit_recovers_the_parameters_and_scores(tmp_path):
    frame, dimensions, truth = simulate_frame(4, 100, 2600, build_exchangeable_matrix(2, 0.6))
    fit, theta = fit_model(frame, dimensions, method="map"), truth["theta"]
    assert fit.model.parameter_count > 10_000
    assert fit.point["correlation"] == pytest.approx(np.corrcoef(theta.T)[0, 1], abs=0.07)
    intercept = truth["intercept"] + truth["slope"] * theta.mean(axis=0).repeat(2600)
    # These intercepts have the sample's origin, so the origin's sampling variance is not part of their error.
    items = fit.items()
    items["intercept_sd"] = np.sqrt(items["intercept_sd"] ** 2 - items["slope"] ** 2 / 100)
    assert compute_z_scores(items, "intercept", intercept).std() == pytest.approx(1, abs=0.15)

    scores = birt.dimension_scores(fit, progressbar=False)
    assert np.corrcoef(scores["ability"][::2], theta[:, 0])[0, 1] > 0.995
    variance = np.asarray(birt.plausible_values(fit, 10, **FIT_OPTIONS)).var(axis=1, ddof=1)
    assert np.median(variance.ravel() / scores["ability_sd"] ** 2) == pytest.approx(1, abs=0.25)
    for persons in (True, False):
        fit.save(path := tmp_path / f"{persons}.nc", persons=persons)
        loaded = birt.load(path)
        assert loaded.quadrature.grid == fit.quadrature.grid
        assert_allclose(birt.dimension_scores(loaded, data=fit.data, progressbar=False), scores, atol=1e-3)


@pytest.mark.slow
def test_an_empty_category_on_all_occasions_leaves_the_other_errors_finite():
    rng, occasions = np.random.default_rng(5), {}
    ability = rng.multivariate_normal([0, 0.4], build_exchangeable_matrix(2, 0.7), 400)
    for index in range(2):
        scores = rng.binomial(3, special.expit(ability[:, [index] * 5]))
        scores[:, 0] = scores[:, 0].clip(1)
        scores[:, 1] = scores[:, 1].clip(1 - index)
        occasions[index] = birt.Responses.from_wide(pd.DataFrame(scores).add_prefix("i"), max_score=3)
    with pytest.warns(birt.FitWarning, match="Nobody has the score '0 on i0'"):
        items = (
            birt.Longitudinal(birt.Responses.concat(occasions, "occasion")).fit("ml", **FIT_OPTIONS).items()
        )
    assert items["intercept_sd"].isna().tolist() == [True] + [False] * 4
    assert items["slope_sd"].notna().all()


@pytest.mark.parametrize(
    ("structure", "item_count", "missing_rate", "expected_rule"),
    [
        ("bifactor", 90, 0, ExpectationPropagation),
        ("higher-order", 90, 0, ExpectationPropagation),
        ("bifactor", 200, 0.7, TwoTier),
        ("higher-order", 200, 0.7, ExpectationPropagation),
    ],
)
def test_the_shape_of_the_data_selects_the_rule(structure, item_count, missing_rate, expected_rule):
    frame, dimensions, _ = simulate_frame(6, 60, item_count, np.eye(3), missing_rate=missing_rate)
    assert type(build_model(frame, dimensions, structure).quadrature) is expected_rule


@pytest.mark.parametrize(("missing_rate", "reason"), [(0, "more than 100 dimensions"), (0.95, "a bifactor")])
def test_a_bifactor_model_keeps_the_lower_parameter_limit(missing_rate, reason):
    frame, dimensions, _ = simulate_frame(7, 30, 1200, np.eye(3), missing_rate=missing_rate)
    data = birt.Responses.from_wide(frame, max_score=1)
    with pytest.raises(birt.ModelError, match=f"the limit is 10,000 with {reason}"):
        birt.Multidimensional(data, dimensions, "bifactor").fit("map")


@pytest.mark.slow
def test_a_long_higher_order_fit_keeps_its_rule_without_the_persons(tmp_path):
    frame, dimensions, truth = simulate_frame(8, 150, 100, build_exchangeable_matrix(3, 0.6))
    fit = fit_model(frame, dimensions, "higher-order")
    expected = np.corrcoef(truth["theta"].T)[np.triu_indices(3, 1)]
    assert_allclose(fit.point["correlation"], expected, atol=0.05)
    fit.save(path := tmp_path / "fit.nc", persons=False)
    actual, expected = (
        birt.dimension_scores(x, data=fit.data, progressbar=False) for x in (birt.load(path), fit)
    )
    assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ml", "map"])
@pytest.mark.filterwarnings("ignore:The normal approximation is poor")
def test_growth_on_a_long_test_reaches_a_regular_optimum(method):
    """In this sample, ML passes a saddle, and MAP tries SDs at which the interpolation overshoots."""
    panel = calls.INPUTS["panel"](calls.INPUTS["long"](calls.simulate_frame("wide", (50, 1400))))
    fit = birt.Longitudinal(panel, "2PL", growth="linear").fit(method, **FIT_OPTIONS)
    assert_allclose(fit.point["sd"], 1.2, atol=0.2)
    assert fit.idata["standard_error"]["residual_sd"].notnull().all()
    assert fit.items()["slope_sd"].notna().all()
