"""Optimal weights, projections, misspecification bias and clustering."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.cluster import hierarchy
from scipy.special import expit

import bayesirt as birt
from bayesirt.uncertainty.clustering import compute_ward_linkage
from tests.support import get_cached_fit

INTERCEPTS = np.linspace(-1.5, 1.5, 7)
CURVES_3PL = birt.Curves.of("3PL", slope=1.4, intercept=INTERCEPTS, guessing=0.2)
CURVES_2PL = birt.Curves.of("2PL", slope=1.0, intercept=INTERCEPTS + 0.4)
CURVES_4PL = birt.Curves.of("4PL", slope=1, intercept=0, guessing=0.25, slipping=0.1)


def compute_3pl_probability(theta):
    return 0.2 + 0.8 * expit(1.4 * theta + INTERCEPTS)


def compute_2pl_probability(theta):
    return expit(theta + INTERCEPTS + 0.4)


def compute_limiting_ability(true, working, theta):
    """Return the ability that maximises the expected log-likelihood."""
    p = true(theta)
    return optimize.minimize_scalar(
        lambda t: -np.sum(p * np.log(working(t)) + (1 - p) * np.log1p(-working(t))),
        bounds=(-9, 9),
        options={"xatol": 1e-8},
    ).x


def test_optimal_weights_follow_their_closed_forms():
    theta = np.linspace(-3, 3, 13)
    logistic, rate = expit(1.4 * theta + INTERCEPTS[0]), np.exp(theta)
    weights = birt.optimal_weights(CURVES_3PL, theta).loc[1]
    assert_allclose(weights["probability"], 0.2 + 0.8 * logistic)
    assert_allclose(weights["weight"], 1.4 * logistic / (0.2 + 0.8 * logistic))
    cloglog = birt.optimal_weights(birt.Curves.of("1PCL", slope=1, intercept=0), theta)
    assert_allclose(cloglog["weight"], rate / -np.expm1(-rate), rtol=1e-6)


def test_a_2pl_fits_weights_are_its_slopes():
    fit = get_cached_fit("lsat")
    weights = birt.optimal_weights(fit, [1.0])
    assert_allclose(weights["weight"], fit.items()["slope"])
    assert_allclose(weights["weight_sd"], fit.items()["slope_sd"], rtol=0.2)


@pytest.mark.parametrize("family", ["2PL", "3PL"])
def test_a_projection_is_the_closest_curve_with_the_same_mean(family):
    theta = np.linspace(-7, 7, 701)
    weight, target = stats.norm.pdf(theta) * 0.02, 0.25 + 0.65 * expit(theta)

    def compute_residual(x):
        guessing = x[2] if family == "3PL" else 0
        return guessing + (1 - guessing) * expit(x[0] * theta + x[1]) - target

    best = optimize.minimize(
        lambda x: 1e3 * weight @ compute_residual(x) ** 2,
        [1, 0, 0.1],
        constraints={"type": "eq", "fun": lambda x: weight @ compute_residual(x)},
        tol=1e-12,
    ).x
    *parameters, distance = birt.project_curves(CURVES_4PL, family).loc[1]
    assert_allclose(parameters, best[: len(parameters)], atol=1e-3)
    assert distance == pytest.approx(np.sqrt(weight @ compute_residual(best) ** 2), rel=1e-3)


@pytest.mark.parametrize("family", birt.FAMILIES)
def test_a_family_that_contains_the_curves_projects_them_exactly(family):
    logistic = birt.Curves.of("2PL", slope=1.2, intercept=[-1, 0.5])
    distance = birt.project_curves(logistic, family)["distance"].max()
    assert distance > 0.01 if family in ("1PCL", "1PLL") else distance < 1e-4


def test_exact_bias_maximises_the_expected_likelihood():
    theta = np.linspace(-1.5, 3, 7)
    for curves, functions in [
        ((CURVES_3PL, CURVES_2PL), (compute_3pl_probability, compute_2pl_probability)),
        ((CURVES_2PL, CURVES_3PL), (compute_2pl_probability, compute_3pl_probability)),
    ]:
        expected = [compute_limiting_ability(*functions, ability) for ability in theta]
        assert_allclose(birt.misspecification_bias(*curves, theta)["estimate"], expected, atol=1e-5)


@pytest.mark.parametrize("method", ["expected", "observed"])
def test_the_papers_formulas_approach_the_exact_bias_under_slight_misfit(method):
    working = birt.Curves.of("3PL", slope=1.39, intercept=INTERCEPTS - 0.02, guessing=0.2)
    exact, formula = (
        birt.misspecification_bias(CURVES_3PL, working, [-1, 0, 1], method=name)["bias"]
        for name in ("exact", method)
    )
    assert exact.min() > 0.005
    assert_allclose(formula, exact, rtol=0.01)


def test_bias_is_infinite_below_the_guessing_level():
    assert birt.misspecification_bias(CURVES_2PL, CURVES_3PL, [-4])["bias"].item() == -np.inf
    with pytest.warns(birt.FitWarning, match="no finite estimate"):
        assert np.isfinite(birt.group_bias(CURVES_2PL, CURVES_3PL)["p90"].item())


def test_group_bias_integrates_person_bias():
    z, weight = np.polynomial.hermite_e.hermegauss(21)
    estimates, weight = (
        np.array(
            [
                compute_limiting_ability(compute_3pl_probability, compute_2pl_probability, 0.3 + 0.8 * node)
                for node in z
            ]
        ),
        weight / weight.sum(),
    )
    p10 = stats.norm.ppf(0.1, 0.3, 0.8)
    expected = [
        weight @ estimates - 0.3,
        np.sqrt(weight @ (estimates - weight @ estimates) ** 2) - 0.8,
        compute_limiting_ability(compute_3pl_probability, compute_2pl_probability, p10) - p10,
    ]
    population = pd.DataFrame({"mean": [0.3, 1], "sd": [0.8, 1]}, ["A", "B"])
    table = birt.group_bias({"B": CURVES_2PL, "A": CURVES_3PL}, CURVES_2PL, population, ["mean", "sd", "p10"])
    assert_allclose(table, [expected, [0, 0, 0]], atol=2e-4)


def test_model_clusters_match_the_paper():
    means = pd.read_csv(Path(__file__).parents[1] / "survey/reference/paper_means.csv", index_col=[0, 1])
    reading = means.loc["reading"]
    distances = birt.model_distances(reading)
    assert distances.loc["1PL", "3PL"] == pytest.approx((reading["1PL"] - reading["3PL"]).abs().mean())
    cluster = hierarchy.fcluster(compute_ward_linkage(distances), 5, "maxclust")
    assert sorted(sorted(reading.columns[cluster == k]) for k in set(cluster)) == [
        ["1PCL"],
        ["1PGL", "1PL"],
        ["1PLL"],
        ["2PL", "3PL"],
        ["3PLQ", "3PLRH", "4PGL", "4PL", "4PLQ"],
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: birt.Curves.of("3PL", slope=1, intercept=0), "'guessing'"),
        (lambda: birt.Curves.of("2PL", slop=1, intercept=0), "'slope'"),
        (lambda: birt.Curves.of("2PL", slope=[1, 2], intercept=[0, 1, 2]), "slope"),
        (lambda: birt.Curves.of("3PL", slope=1, intercept=0, guessing=1.5), "guessing"),
        (lambda: birt.optimal_weights(get_cached_fit("timss", "GPCM")), "binary"),
        (lambda: birt.project_curves("2PL", "1PL"), "Curves.of"),
        (lambda: birt.misspecification_bias(CURVES_4PL, CURVES_2PL), "lack the items"),
        (lambda: birt.misspecification_bias(CURVES_2PL, CURVES_2PL, method="exac"), "'exact'"),
        (lambda: birt.group_bias(CURVES_2PL, CURVES_2PL, pd.DataFrame({"mean": [0], "sd": [0]})), "above 0"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(birt.ModelError, match=message):
        call()


def test_many_curves_project_onto_themselves_in_either_direction():
    rng = np.random.default_rng(1)
    parameters = {
        "slope": rng.choice([-1, 1], 60) * rng.uniform(0.7, 3, 60),
        "intercept": rng.normal(size=60),
    }
    parameters |= {"guessing": rng.uniform(0, 0.3, 60), "slipping": rng.uniform(0, 0.1, 60)}
    table = birt.project_curves(birt.Curves.of("4PL", **parameters), "4PL")
    assert_allclose(table[list(parameters)], pd.DataFrame(parameters), atol=1e-5)
