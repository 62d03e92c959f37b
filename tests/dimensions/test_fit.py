"""A multidimensional fit is an ordinary Fit, except where one ability is assumed."""

from functools import cache
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesirt as birt
from bayesirt._backend import compile_graph
from bayesirt.estimation import find_posterior_mode
from bayesirt.inference import Density
from bayesirt.parameters import StartingPoint
from tests.dimensions.simulation import build_exchangeable_matrix, build_model, fit_model, simulate_frame
from tests.estimation.test_pymc_model import evaluate_total
from tests.support import load_dataset, mark_slow

STRUCTURES = ["correlated", "nested", "bifactor", "higher-order"]


@cache
def fit_pisa_halves(method="ml", **options):
    data = load_dataset("pisa_math")
    model = birt.Multidimensional(data, {"A": data.item_ids[:6], "B": data.item_ids[6:]})
    return model.fit(method, seed=1, progressbar=False, **options)


@cache
def fit_structure(structure, family):
    general = structure in ("nested", "bifactor")
    correlation = build_exchangeable_matrix(3, 0.2 if general else 0.6)
    frame, *_ = simulate_frame(1, 1500, 4, correlation, has_general=general, polytomous=[1])
    dimensions = {3: "a*", 1: "b*", 2: "c*"}
    return fit_model(frame, dimensions, structure, family=family)


@pytest.mark.parametrize("method", ["nuts", "advi", "map"])
def test_the_methods_agree(method):
    # The posterior mean is 0.46 SD from the ML optimum, which leaves 0.04 SD for Monte Carlo error.
    options = {"draws": 2000 if method == "nuts" else 4000}
    actual, optimum = (
        birt.dimension_correlations(fit).iloc[0]
        for fit in (fit_pisa_halves(method, **options), fit_pisa_halves())
    )
    assert actual["correlation"] == pytest.approx(optimum["correlation"], abs=optimum["correlation_sd"] / 2)
    assert actual["correlation_sd"] == pytest.approx(optimum["correlation_sd"], rel=0.15)
    assert fit_pisa_halves(method, **options).criteria()["loglik"] == pytest.approx(-3727.502, abs=0.01)


@pytest.mark.parametrize("structure", mark_slow(STRUCTURES, quick=["correlated", "bifactor"]))
def test_loaded_fit_gives_the_same_results(structure, tmp_path):
    fit = fit_structure(structure, "GPCM")
    fit.save(tmp_path / "fit.nc")
    fit.save(tmp_path / "items.nc", persons=False)
    loaded, calibration = birt.load(tmp_path / "fit.nc"), birt.load(tmp_path / "items.nc")
    assert repr(loaded) == repr(fit)
    for table in (birt.Fit.items, birt.dimension_table, birt.dimension_scores):
        pd.testing.assert_frame_equal(table(loaded), table(fit))
    assert_allclose(birt.dimension_scores(calibration, data=fit.data), birt.dimension_scores(fit), atol=0.01)
    assert_allclose(
        *(each.model.compute_pattern_loglik(each.get_draw(3), each.quadrature) for each in (loaded, fit))
    )


def test_format_1_file_loads():
    fit = birt.load(Path(__file__).parents[1] / "saved" / "multidimensional_format_1.nc")
    assert birt.dimension_correlations(fit).loc[("A", "B"), "correlation"] == pytest.approx(0.821, abs=0.001)
    loglik = fit.model.model_data.plan.weight @ fit.model.compute_pattern_loglik(fit.point, fit.quadrature)
    assert loglik == pytest.approx(-3727.502, abs=0.01)
    assert birt.dimension_scores(fit)["ability"].iloc[0] == pytest.approx(1.450, abs=0.001)


def test_arviz_groups_match_independent_values():
    fit = fit_pisa_halves()
    tree = fit.idata_with("log_likelihood", "log_prior", "prior", "posterior_predictive", draws=200, seed=1)
    assert az.loo(tree).elpd == pytest.approx(-fit.criteria()["aic"] / 2, abs=3)
    expected = stats.beta(2, 2).logpdf((1 + tree["posterior"]["correlation"]) / 2)
    assert_allclose(tree["log_prior"]["correlation"], expected)
    predicted = tree["posterior_predictive"]["responses"].to_numpy().reshape(200, -1, 11)
    assert_allclose(predicted.sum(axis=2).std(), fit.data.to_wide().sum(axis=1).std(), rtol=0.03)


def test_the_prior_of_the_correlations_is_lkj():
    """Under LKJ(2) in 4 dimensions every correlation has the variance 1/7, and the density is det(R)."""
    model = build_model(
        *simulate_frame(1, 20, 2, np.eye(4))[:2], fixed={"slope": 0, "intercept": 0}, nodes=16
    )
    draws = model.draw_prior((20_000,), np.random.default_rng(1))["correlation"]
    assert_allclose(draws.var(axis=0), 1 / 7, rtol=0.04)

    graph = model.build_graph(model.quadrature, StartingPoint(), with_priors=True)
    density, ratios = Density(graph, "numpy"), []
    for x in np.random.default_rng(1).normal(size=(3, 6)):
        r = graph.evaluate_outputs(np.vstack([x, x + 1e-6 * np.eye(6)]))["correlation"]
        matrix = model.distribution.compute_correlation_matrices({"correlation": r[0]})[0]
        ratios.append(density(x)[0] - np.linalg.slogdet(matrix)[1] - np.linalg.slogdet(r[1:] - r[0])[1])
    assert np.ptp(ratios) < 1e-4


@pytest.mark.parametrize("structure", mark_slow(["nested", "higher-order"], quick=["higher-order"]))
def test_pymc_has_the_same_likelihood(structure):
    model = fit_structure(structure, "GPCM").model
    pymc_model, result = model.pymc, find_posterior_mode(model)
    names = [variable.name for variable in pymc_model.unobserved_RVs]
    outputs = [
        pymc_model.logp(pymc_model["responses"]),
        *pymc_model.replace_rvs_by_values(pymc_model.unobserved_RVs),
    ]
    point = [np.full(variable.type.shape, 0.5) for variable in pymc_model.value_vars]
    loglik, *values = compile_graph(pymc_model.value_vars, outputs)(*point)
    at_mode = evaluate_total(pymc_model, result.values)
    by_pattern = result.quadrature.compute_loglik(model.build_integrand(result.values))
    assert at_mode == pytest.approx(model.model_data.plan.weight @ by_pattern, abs=1e-4)
    # Away from the mode, only the graphs extrapolate the correction of expectation propagation.
    starts = map(StartingPoint, (result.values | dict(zip(names, values, strict=True)), result.values))
    densities = [Density(model.build_graph(result.quadrature, x, with_priors=False), "numpy") for x in starts]
    expected, expected_at_mode = (density(density.start)[0] for density in densities)
    assert loglik - at_mode == pytest.approx(expected - expected_at_mode, abs=1e-4)
    assert {"slope", "correlation", "general_share"} <= set(names)


def test_simulate_and_prior_predictive_use_the_parameters():
    model = fit_structure("correlated", "GPCM").model
    parameters = {"slope": 1.5, "intercept": 0, "correlation": {(1, 3): 0.7, "3/2": -0.2, (1, 2): 0.1}}
    data = model.simulate(parameters, seed=1)
    abilities = data.persons[["true_ability_3", "true_ability_1", "true_ability_2"]]
    assert_allclose(abilities.corr().to_numpy()[[0, 0, 1], [1, 2, 2]], [0.7, -0.2, 0.1], atol=0.08)
    assert abilities.corrwith(data.to_wide().filter(like="c").sum(axis=1)).idxmax() == "true_ability_2"
    assert model.prior_predictive(20, seed=1)["prior"]["correlation"].shape == (1, 20, 3)
    nested = fit_structure("nested", "GPCM")
    for source in (nested, nested.items()):
        items = nested.model.simulate(source, seed=1).items
        assert_allclose(items["true_specific_slope"], nested.point["specific_slope"])
        assert_allclose(items["true_intercept"], nested.point["intercept"])


@pytest.mark.parametrize(
    "function",
    [birt.Bookmark, birt.optimal_weights, birt.reporting_scale, lambda fit: birt.link(fit, fit)],
)
def test_unidimensional_analysis_raises_model_error(function):
    with pytest.raises(birt.ModelError, match="select_dimension"):
        function(fit_pisa_halves())


def test_summary_error_names_the_supported_structures():
    with pytest.raises(birt.ModelError, match="no general factor"):
        birt.general_share(fit_pisa_halves())
    with pytest.raises(birt.ModelError, match="no correlations"):
        birt.dimension_correlations(fit_structure("bifactor", "GPCM"))
    with pytest.raises(birt.ModelError, match="not a fit of IRT"):
        birt.dimension_scores(fit_pisa_halves().model.one_factor().fit("ml", progressbar=False))


@pytest.mark.parametrize(
    ("structure", "family", "titles"),
    [
        ("correlated", "GPCM", ["Slope", "Correlation"]),
        ("nested", "GPCM", ["Slope", "Correlation", "Share of the general factor"]),
        ("bifactor", "Rasch", ["SD of the factor", "Share of the general factor"]),
    ],
)
def test_plot_has_a_panel_for_each_summary(structure, family, titles):
    fit = fit_structure(structure, family)
    axes = birt.plot_dimensions(fit).axes
    assert [ax.get_xlabel() for ax in axes] == titles
    expected = fit.point["correlation" if structure == "correlated" else "general_share"]
    assert_allclose(axes[-1].lines[0].get_xdata(), expected)
