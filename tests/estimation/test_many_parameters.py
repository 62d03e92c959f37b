"""The block low-rank Hessian of a model with many parameters, against the dense Hessian."""

import numpy as np
import pytest
from scipy.special import expit

import bayesirt as birt
from bayesirt import validation
from bayesirt.estimation import find_optimum, objective
from bayesirt.inference import Density, find_mode
from bayesirt.models import item_model
from bayesirt.parameters import levels
from benchmarks.workloads import draw_booklet_mask, draw_responses, simulate_adaptive_test

FIT_OPTIONS = {"seed": 1, "progressbar": False}


def simulate_item_bank(cluster_count, person_count=5000, item_count=120, guessing=0.0):
    rng = np.random.default_rng(cluster_count)
    group = rng.integers(3, size=person_count)
    ability = rng.normal(0.3 * group)[:, None]
    probability = guessing + (1 - guessing) * expit(
        rng.lognormal(0.1, 0.3, item_count) * (ability - rng.normal(size=item_count))
    )
    is_administered = (
        draw_booklet_mask(rng, probability.shape, cluster_count, 2)
        if cluster_count
        else rng.random(probability.shape) < 0.2
    )
    return birt.Responses.from_wide(
        draw_responses(rng, probability, is_administered).assign(group=group), "i*"
    )


def fit_dense_and_low_rank(monkeypatch, model, method):
    options = FIT_OPTIONS | {"draws": 2000 if method == "nuts" else None}
    dense = model.fit(method, **options)
    monkeypatch.setattr(objective, "_MAX_DENSE_SIZE", dict.fromkeys(objective._MAX_DENSE_SIZE, 0))
    return dense, model.replace().fit(method, **options)


@pytest.mark.parametrize(
    ("cluster_count", "family", "groups", "method"),
    [
        (12, "2PL", None, "ml"),
        (0, "2PL", "group", "ml"),
        (2, "1PL", "group", "ml"),
        (8, "2PL", "group", "map"),
    ],
)
@pytest.mark.filterwarnings("ignore:The normal approximation is poor")
def test_estimates_and_errors_agree(monkeypatch, cluster_count, family, groups, method):
    dense, low_rank = fit_dense_and_low_rank(
        monkeypatch, birt.IRT(simulate_item_bank(cluster_count), family, groups=groups), method
    )
    for name, error in dense.idata["standard_error"].data_vars.items():
        np.testing.assert_allclose(
            low_rank.idata["optimum"][name],
            dense.idata["optimum"][name],
            atol=0.02 * error.max().item() + 1e-9,
        )
        np.testing.assert_allclose(low_rank.idata["standard_error"][name], error, rtol=0.03)
    draw_sd = low_rank.idata["posterior"]["intercept"].std(["chain", "draw"])
    np.testing.assert_allclose(draw_sd, dense.idata["standard_error"]["intercept"], rtol=0.1)


def test_asymptotes_stop_at_their_bound(monkeypatch):
    dense, low_rank = fit_dense_and_low_rank(
        monkeypatch, birt.IRT(simulate_item_bank(2, 8000, 30, guessing=0.1), "3PL"), "ml"
    )
    assert low_rank.criteria()["loglik"] == pytest.approx(dense.criteria()["loglik"], abs=0.01)
    assert (dense.point["guessing"] == 0).any()
    np.testing.assert_array_equal(low_rank.point["guessing"] == 0, dense.point["guessing"] == 0)
    np.testing.assert_allclose(*(fit.items()["guessing_sd"] for fit in (low_rank, dense)), rtol=0.06)


@pytest.mark.slow
def test_nuts_gives_the_same_posterior(monkeypatch):
    dense, low_rank = (
        fit.items()
        for fit in fit_dense_and_low_rank(monkeypatch, birt.IRT(simulate_item_bank(4, 1500, 40)), "nuts")
    )
    assert ((low_rank["slope"] - dense["slope"]).abs() / dense["slope_sd"]).max() < 0.1
    np.testing.assert_allclose(low_rank["slope_sd"], dense["slope_sd"], rtol=0.1)


def test_gap_stays_within_its_bound(monkeypatch):
    frame = simulate_item_bank(2, 1500, 40).to_wide()
    summed = frame.iloc[:, ::2] + frame.iloc[:, 1::2].to_numpy()
    summed.iloc[:, :6] = summed.iloc[:, :6].replace(1, 0)
    with pytest.warns(birt.FitWarning):
        dense, low_rank = fit_dense_and_low_rank(
            monkeypatch, birt.IRT(birt.Responses.from_wide(summed), "GRM"), "ml"
        )
    assert low_rank.criteria()["loglik"] == pytest.approx(dense.criteria()["loglik"], abs=0.01)


def test_unidentified_scale_warns(monkeypatch):
    monkeypatch.setitem(objective._MAX_DENSE_SIZE, "ml", 0)
    with pytest.warns(birt.FitWarning, match="do not determine"):
        fit = birt.IRT(simulate_item_bank(2, 1500), fixed={"sd": None}).fit("ml", **FIT_OPTIONS)
    assert fit.items()["slope_sd"].isna().all()


def test_variance_of_a_sum_over_items_matches_the_dense_hessian(monkeypatch):
    model = birt.IRT(simulate_item_bank(2, 1500, 200))
    dense = find_optimum(model, "ml").mode.normal
    monkeypatch.setitem(objective._MAX_DENSE_SIZE, "ml", 0)
    variances = [
        normal.compute_variances(lambda x: {"sum": x[:, :48:4].sum(axis=1) + x[:, 48:96:4].sum(axis=1)})[
            "sum"
        ]
        for normal in (find_optimum(model, "ml").mode.normal, dense)
    ]
    assert variances[0] == pytest.approx(variances[1], rel=0.05)


def test_errors_in_an_adaptive_bank_match_finite_differences(monkeypatch):
    frame = simulate_adaptive_test(np.random.default_rng(1), 1300, 200, 20)
    monkeypatch.setitem(objective._MAX_DENSE_SIZE, "ml", 0)
    result = find_optimum(birt.IRT(birt.Responses.from_wide(frame)), "ml")
    expected = find_mode(result.density, result.mode.point, result.bounds).normal.sd
    np.testing.assert_allclose(result.mode.normal.sd, expected, rtol=0.04)


@pytest.mark.parametrize("objective_type", ["ml", "map"])
def test_low_rank_hessian_needs_few_gradients(monkeypatch, objective_type):
    monkeypatch.setitem(objective._MAX_DENSE_SIZE, objective_type, 0)
    result = find_optimum(birt.IRT(simulate_item_bank(2, 200, 260)), objective_type)
    calls, evaluate_density = [], Density.__call__
    monkeypatch.setattr(Density, "__call__", lambda *args: calls.append(1) or evaluate_density(*args))
    result.find_mode(result.mode.point)
    assert len(calls) < 30


@pytest.mark.slow
def test_non_centred_slopes_have_the_same_mode_and_posterior(monkeypatch):
    data = simulate_item_bank(2, 300, 60)
    with monkeypatch.context() as patch:
        patch.setattr(levels, "_MIN_NON_CENTRED_COUNT", 0)
        result = find_optimum(birt.IRT(data), "map")
        slope, point = result.values["slope"], result.mode.point + 0.1
        values, log_density = result.evaluate_outputs(point), result.posterior_density(point)[0]
    centred = find_optimum(birt.IRT(data), "map", result.quadrature)
    np.testing.assert_allclose(slope, centred.values["slope"], atol=2e-3)
    expected = centred.with_start_values(values).posterior_density
    assert log_density == pytest.approx(expected(expected.start)[0] + 60 * np.log(values["slope_scale"][0]))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["2PL", "3PL"])
def test_non_centred_coordinates_have_their_jacobian(monkeypatch, family):
    monkeypatch.setattr(levels, "_MIN_NON_CENTRED_COUNT", 0)
    monkeypatch.setattr(item_model, "_MIN_INVARIANT_ITEM_RATIO", 0.01)
    model = birt.IRT(simulate_item_bank(2, 300, 6, guessing=0.1), family)
    result, names = (
        find_optimum(model, "sampling"),
        [*model.hyperpriors.variables, *birt.families.family_named(family).parameters],
    )

    def compute_discrepancy(point):
        outputs = result.evaluate_outputs(point + 1e-6 * np.eye(len(point) + 1, len(point), -1))
        natural, values = np.hstack([outputs[x] for x in names]), {k: x[0] for k, x in outputs.items()}
        log_prior = sum(x.sum() for x in model.compute_log_priors(values).values())
        loglik = model.model_data.plan.weight @ model.compute_pattern_loglik(values, result.quadrature)
        log_jacobian = np.linalg.slogdet((natural[1:] - natural[0]) / 1e-6)[1]
        return result.posterior_density(point)[0] - log_prior - loglik - log_jacobian

    points = result.mode.point + np.random.default_rng(0).normal(0, 0.3, (4, len(result.mode.point)))
    assert np.ptp([*map(compute_discrepancy, points)]) < 1e-3


@pytest.mark.slow
def test_3pl_of_few_persons_keeps_the_unit_of_the_scale():
    result = find_optimum(birt.IRT(simulate_item_bank(2, 50, 600, guessing=0.15), "3PL"), "sampling")
    means, _ = result.quadrature.compute_posterior_moments(result.build_integrand(result.values))
    assert 0.5 < means.std() < 1.5


def test_default_draws_fit_the_request_limit(monkeypatch):
    # 40 parameters have 160 values a draw, so only the 250 draws of an approximation are within this.
    monkeypatch.setattr(validation, "MAX_VALUES", 200_000)
    assert (
        birt.IRT(simulate_item_bank(2, 600, 20)).fit("ml", **FIT_OPTIONS).idata["posterior"].sizes["draw"]
        == 1000
    )


@pytest.mark.filterwarnings("ignore:The normal approximation is poor")
@pytest.mark.slow
@pytest.mark.parametrize("is_crossed", [False, True])
def test_low_rank_advi_agrees_with_nuts(monkeypatch, is_crossed):
    data = simulate_item_bank(4, 1500, 40)
    data = birt.Responses.from_wide(
        data.to_wide().filter(regex=r"^i\d").assign(school=np.arange(1500) // 20), "i*"
    )
    model = birt.Crossed(data, "school") if is_crossed else birt.IRT(data)
    nuts_fit = model.fit(draws=3000, **FIT_OPTIONS)
    monkeypatch.setattr(objective, "_MAX_DENSE_SIZE", dict.fromkeys(objective._MAX_DENSE_SIZE, 0))
    low_rank = model.replace().fit("advi", draws=3000, **FIT_OPTIONS)
    for name in ("intercept", "sd_pupil" if is_crossed else "slope"):
        actual, expected = low_rank.get_values(name), nuts_fit.get_values(name)
        np.testing.assert_allclose(
            (actual.mean(axis=0) - expected.mean(axis=0)) / expected.std(axis=0), 0, atol=0.15
        )
        np.testing.assert_allclose(actual.std(axis=0), expected.std(axis=0), rtol=0.1)


def test_low_rank_sds_match_the_dense_covariance_factor(monkeypatch):
    monkeypatch.setattr(objective, "_MAX_DENSE_SIZE", dict.fromkeys(objective._MAX_DENSE_SIZE, 0))
    low_rank = find_optimum(birt.IRT(simulate_item_bank(4, 1500, 40)), "ml").mode.low_rank
    for normal in (low_rank, low_rank.fix_coordinates(np.arange(low_rank.size) % 7 == 0)):
        np.testing.assert_allclose(normal.sd, np.linalg.norm(normal.covariance_factor, axis=1), atol=1e-10)
