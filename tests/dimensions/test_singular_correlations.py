"""ML with a correlation matrix that is singular, or that the optimiser's first step would make singular."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import bayesirt as birt
from bayesirt.parameters.correlations import build_correlation_matrix
from tests.dimensions.simulation import fit_model, simulate_frame
from tests.scoring.test_joint_coverage import (
    DIFFICULTY,
    SLOPE,
    build_population,
    list_correlations,
    simulate_sample,
)

DIMENSIONS = {name: f"{name}*" for name in "abcde"}
FIT_OPTIONS = {"seed": 1, "progressbar": False}


def test_two_identical_dimensions_among_five():
    rng, loading = np.random.default_rng(0), np.array([1, 1, 0.95, 0.9, 0.6])
    correlation = np.outer(loading, loading) + np.diag(1 - loading**2)
    ability = rng.multivariate_normal(np.zeros(5), correlation, 1000)
    scores = rng.binomial(1, expit(SLOPE * (ability[..., None] - DIFFICULTY))).reshape(1000, -1)
    frame = pd.DataFrame(scores, columns=[f"{name}{k}" for name in DIMENSIONS for k in range(len(SLOPE))])
    fit = birt.Multidimensional(birt.Responses.from_wide(frame), DIMENSIONS).fit("ml", **FIT_OPTIONS)
    assert_allclose(fit.point["correlation"], list_correlations(correlation), atol=0.1)
    assert fit.point["correlation"][0] > 0.95
    assert fit.idata.attrs["n_on_bound"]
    assert birt.dimension_correlations(fit)["correlation_sd"].between(0.005, 0.05).all()


def test_optimiser_is_not_trapped_at_a_correlation_of_one():
    fit = birt.Multidimensional(simulate_sample(5, 16), DIMENSIONS, predictors=["sex", "x"]).fit(
        "ml", **FIT_OPTIONS
    )
    assert_allclose(fit.point["correlation"], list_correlations(sum(build_population(5)[1:])), atol=0.12)


def test_a_correlation_that_one_person_informs_gets_a_warning():
    frame, dimensions, _ = simulate_frame(1, 600, 6, 0.5 + 0.5 * np.eye(3))
    frame.iloc[1::2, :6] = frame.iloc[2::2, 6:12] = np.nan
    with pytest.warns(birt.FitWarning, match="correlations 'a/b' have standard errors above 0.5"):
        errors = birt.dimension_correlations(fit_model(frame, dimensions))["correlation_sd"]
    assert errors.iloc[0] > 0.5 and errors.iloc[1:].between(0.05, 0.1).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("structure", "expected", "survey"),
    [
        ("correlated", [0.995, 0.4, 0.4], None),
        ("correlated", [0.3, 0.8, 0.8], birt.Survey(cluster="school")),
        ("higher-order", [0.7, 0.6, 0.425], None),
    ],
)
def test_intervals_cover_when_estimates_are_often_on_a_bound(structure, expected, survey):
    """The second matrix has a partial correlation of −0.94, and the third a loading of 0.994."""
    tables = []
    for seed in range(80):
        frame, dimensions, _ = simulate_frame(seed, 600, 6, build_correlation_matrix(np.array(expected)))
        fit = fit_model(frame.assign(school=frame.index // 6), dimensions, structure, survey=survey)
        table = birt.dimension_correlations(fit, ci_prob=0.95)
        tables.append(table.assign(expected=expected, is_on_bound=fit.idata.attrs["n_on_bound"] > 0))
    table = pd.concat(tables)
    is_covered = table["expected"].between(table["correlation_lower"], table["correlation_upper"])
    errors = table.groupby(["first", "second", "is_on_bound"])["correlation_sd"].mean().unstack()
    print(table["is_on_bound"].mean(), is_covered.mean(), errors, sep="\n")
    assert table["is_on_bound"].mean() > 0.15 and table["correlation_sd"].notna().all()
    assert 0.92 <= is_covered.mean() <= 0.98
    assert_allclose(errors[True], errors[False], rtol=0.15)
