"""Longitudinal fits against mirt, a sum over a product grid, and known parameters."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesirt as birt
from tests.longitudinal.panels import (
    FIT_OPTIONS,
    GROWTH,
    INTERCEPTS,
    ITEM_IDS,
    SLOPES,
    build_model,
    fit_model,
    simulate_frame,
)

MIRT = {
    name: np.array(x) for name, x in json.loads(Path(__file__).with_name("mirt.json").read_text()).items()
}


def test_two_occasions_match_mirt():
    fit = fit_model(years=(0, 3))
    items, post, change = fit.items(), fit.population().loc[3], birt.estimate_change(fit).loc[0, 3]
    assert items.index.tolist() == ITEM_IDS
    assert fit.criteria()["n_parameters"] == 2 * 8 + 3
    assert fit.criteria()["loglik"] == pytest.approx(MIRT["loglik"].item(), abs=0.1)
    for name in ("slope", "intercept"):
        assert np.all(np.abs(items[name] - MIRT[name]) < 0.1 * items[f"{name}_sd"])
    assert [post["mean"], post["sd"] ** 2, change["covariance"]] == pytest.approx(
        [MIRT[name].item() for name in ("mean", "variance", "covariance")], abs=0.005
    )
    assert [post["mean_sd"], change["mean_sd"]] == pytest.approx([MIRT["mean_se"].item()] * 2, rel=0.08)
    assert change["sd"] == pytest.approx(
        np.sqrt(1 + MIRT["variance"] - 2 * MIRT["covariance"]).item(), abs=0.005
    )


def test_linear_growth_on_two_occasions_is_the_unrestricted_model():
    free, linear = fit_model(years=(0, 3)), fit_model(years=(0, 3), growth="linear")
    names = ["loglik", "n_parameters"]
    assert linear.criteria()[names].tolist() == pytest.approx(free.criteria()[names].tolist(), abs=0.05)
    growth, change = birt.estimate_growth(linear).iloc[0], birt.estimate_change(free).iloc[0]
    assert [3 * growth["rate_mean"], 3 * growth["rate_sd"]] == pytest.approx(
        [change["mean"], change["sd"]], abs=0.005
    )


def test_linear_growth_matches_a_sum_over_a_product_grid():
    fit, frame = fit_model(growth="linear", predictors="treated"), simulate_frame()
    point, nodes = fit.point, np.linspace(-5, 7, 49)
    basis, sd = np.vander([0, 1 / 3, 1], 2, increasing=True), point["growth_sd"]
    covariance = np.outer(sd, sd) * np.where(np.eye(2), 1, point["growth_correlation"])
    covariance = basis @ covariance @ basis.T + np.diag(point["residual_sd"] ** 2)
    grid = np.stack(np.meshgrid(nodes, nodes, nodes, indexing="ij"), axis=-1)
    means = [basis @ (point["growth_mean"] + treated * point["coefficient"]) for treated in (0, 1)]
    priors = [special.softmax(stats.multivariate_normal(mean, covariance).logpdf(grid)) for mean in means]
    correct = special.expit(nodes[:, None] * fit.items()["slope"].values + fit.items()["intercept"].values)
    change, expected, loglik = grid[..., 2] - grid[..., 0], {}, 0.0
    tables = [
        np.stack([prior, prior * change, prior * change**2]).reshape(-1, len(nodes)) for prior in priors
    ]
    for student, rows in frame.groupby("student"):
        scores = rows.set_index("wave")[ITEM_IDS].reindex([0, 1, 3]).to_numpy()[:, None]
        first, second, third = np.nanprod(scores * correct + (1 - scores) * (1 - correct), axis=-1)
        sums = (tables[rows["treated"].iloc[0]] @ third).reshape(3, len(nodes), -1) @ second @ first
        loglik, (_, mean, mean_square) = loglik + np.log(sums[0]), sums / sums[0]
        expected[student] = mean, np.sqrt(mean_square - mean**2)
    assert fit.criteria()["loglik"] == pytest.approx(loglik, abs=0.3)
    scores = birt.score_change(fit, progressbar=False)
    assert np.allclose(
        scores.loc[list(expected), ["change", "change_sd"]], list(expected.values()), atol=0.02
    )


def test_linear_growth_recovers_the_parameters_and_covers_each_change():
    frame = simulate_frame(4000, (0, 1, 2, 3))
    fit = build_model(frame, growth="linear", predictors="treated").fit("ml", **FIT_OPTIONS)
    growth = birt.estimate_growth(fit)
    for table, name, expected in [
        (growth, "rate_mean", GROWTH["change_mean"] / 3),
        (growth, "rate_sd", GROWTH["change_sd"] / 3),
        (growth, "correlation", GROWTH["correlation"]),
        (fit.population(), "residual_sd", GROWTH["residual_sd"]),
        (fit.coefficients(), "coefficient", [0, GROWTH["treatment"]]),
        (fit.items(), "slope", SLOPES),
        (fit.items(), "intercept", INTERCEPTS),
    ]:
        assert np.all(np.abs(table[name] - expected) < 3 * table[f"{name}_sd"]), name
    abilities = frame.pivot(index="student", columns="wave", values="ability")
    true_change = (abilities[3] - abilities[0]).dropna()
    scores = birt.score_change(fit, ci_prob=0.9, progressbar=False).loc[true_change.index]
    assert true_change.between(scores["change_lower"], scores["change_upper"]).mean() == pytest.approx(
        0.9, abs=0.03
    )


def test_an_occasion_has_the_coefficients_that_linear_growth_implies():
    fit = fit_model(growth="linear", predictors="treated")
    initial, change = fit.coefficients()["coefficient"]
    marginal = birt.select_dimension(fit, 1)
    assert marginal.coefficients()["coefficient"].item() == pytest.approx(initial + change / 3)
    assert marginal.population()["sd"].item() == pytest.approx(fit.population().loc[1, "sd"])
    assert np.allclose(marginal.items()["slope"], fit.items()["slope"])


def test_anchors_identify_the_scale():
    anchors = pd.DataFrame({"slope": SLOPES / 2, "intercept": INTERCEPTS - SLOPES * 5}, ITEM_IDS)
    fit = build_model(simulate_frame(years=(0, 3)), anchors=anchors[:6]).fit("ml", **FIT_OPTIONS)
    population = fit.population()
    assert np.all(np.abs(population["mean"] - [10, 12.3]) < 3 * population["mean_sd"])


def test_a_longitudinal_fit_anchors_another_sample():
    fit, frame = fit_model(years=(0, 3)), simulate_frame(years=(0, 3)).query("wave == 3")
    anchored = birt.IRT(birt.Responses.from_wide(frame, ITEM_IDS[1:]), anchors=fit).fit("ml", **FIT_OPTIONS)
    assert np.allclose(anchored.items()["slope"], fit.items()["slope"][1:])
    assert anchored.population()["mean"].item() == pytest.approx(fit.population().loc[3, "mean"], abs=0.05)


@pytest.mark.slow
def test_plausible_values_reproduce_the_distribution_of_change():
    fit = fit_model(growth="linear", predictors="treated")
    values = birt.plausible_values(fit, 10, **FIT_OPTIONS)
    gains = values.sel(dimension=3, drop=True) - values.sel(dimension=0, drop=True)
    table = birt.estimate(fit.data, gains, "mean", by="treated")
    expected = GROWTH["change_mean"] + GROWTH["treatment"] * np.arange(2)
    assert np.all(np.abs(table["estimate"] - expected) < 3 * table["se"])
    assert float(gains.std()) == pytest.approx(birt.estimate_change(fit).loc[(0, 3), "sd"], rel=0.2)


def test_survey_weights_act_as_frequencies_of_persons():
    frame = simulate_frame(years=(0, 3)).assign(weight=lambda rows: 1 + rows["treated"])
    copies = frame.query("treated == 1").assign(student=lambda rows: -rows["student"])
    expected = build_model(pd.concat([frame, copies], ignore_index=True)).fit("ml", **FIT_OPTIONS)
    data = birt.Responses.from_wide(frame, ITEM_IDS, survey=birt.Survey("weight", cluster="school"))
    fit = birt.Longitudinal(data, person="student", occasion="wave").fit("ml", **FIT_OPTIONS)
    assert fit.weighted
    assert np.allclose(fit.population()[["mean", "sd"]], expected.population()[["mean", "sd"]], atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "growth", "years"),
    [("nuts", "linear", (0, 1, 3)), ("advi", "linear", (0, 3)), ("map", None, (0, 1, 3))],
)
def test_bayesian_methods_recover_the_mean_change(method, growth, years):
    model = build_model(simulate_frame(years=years), growth=growth, predictors="treated")
    fit = model.fit(method, **FIT_OPTIONS)
    change = birt.estimate_change(fit).loc[0, 3]
    assert abs(change["mean"] - GROWTH["change_mean"]) < 3 * change["mean_sd"]
    assert birt.score_change(fit, progressbar=False)["change_sd"].between(0.3, 1.2).all()
