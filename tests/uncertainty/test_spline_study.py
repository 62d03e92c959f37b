"""The scaling study with a shape for each group."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import bayesirt as birt
from bayesirt.scoring.groups import GroupFit
from bayesirt.uncertainty.densities import compute_statistic
from tests.support import logistic_frame, responses
from tests.uncertainty.simulation import run_study

GROUP_SIZE = 6000


@pytest.fixture(scope="module")
def ability():
    """Groups × persons, with a negative, a positive and no skewness."""
    rng = np.random.default_rng(1)
    shapes = [-rng.gamma(6, size=GROUP_SIZE), rng.gamma(10, size=GROUP_SIZE), rng.normal(size=GROUP_SIZE)]
    return stats.zscore(shapes, axis=1) * [[1], [0.8], [0.9]] + [[0.3], [-0.4], [0.1]]


@pytest.fixture(scope="module")
def frame(ability):
    return logistic_frame(2, ability.size, 14, intercept=np.linspace(2.5, -2.5, 14), theta=ability.ravel())


def test_percentiles_of_skewed_groups_are_recovered(ability, frame):
    data = responses(frame.assign(country=np.repeat(list("ABC"), GROUP_SIZE)))
    scaled = 500 + 100 * stats.zscore(ability, axis=None)
    spline_study, normal_study = (
        run_study(data, ["2PL"], calibration_size=2000, distribution=name) for name in ("spline", "normal")
    )

    def compute_z(study):
        errors = [
            (study.by_model(f"p{level}")["2PL"] - np.percentile(scaled, level, axis=1))
            / study.standard_errors(f"p{level}")["2PL"]
            for level in (5, 50, 95)
        ]
        return np.abs(errors).max()

    assert "skewness" in spline_study.fits["2PL"].population()
    assert compute_z(spline_study) < 2.5 < 4 < compute_z(normal_study)
    values = spline_study.plausible_values("2PL").to_numpy().reshape(3, -1)
    assert_allclose(np.percentile(values, 95, axis=1), spline_study.by_model("p95")["2PL"], atol=2)


def test_newton_step_matches_a_refit(frame):
    nodes, scores = np.linspace(-7, 7, 141), frame.to_numpy()[:2000]
    p = expit(np.outer(frame.attrs["slope"], nodes) + np.array(frame.attrs["intercept"])[:, None])
    likelihood, rng = np.exp(scores @ np.log(p) + (1 - scores) @ np.log1p(-p)), np.random.default_rng(3)

    def fit_group(weight):
        return GroupFit.from_likelihoods(nodes, likelihood, weight).fit_spline(len(weight))

    fit, weights = fit_group(np.ones(2000)), rng.choice([0.5, 1.5], (10, 2000))
    steps = fit.apply_newton_step(weights / weights.sum(axis=1, keepdims=True) @ fit.compute_posteriors())
    refits = np.array([fit_group(weight).density for weight in weights])
    for statistic in ("mean", "sd", "p10", "p90"):
        actual, expected = (compute_statistic(statistic, nodes, densities) for densities in (steps, refits))
        assert_allclose(actual, expected, atol=0.3 * expected.std())


def test_unknown_distribution_is_named(frame):
    with pytest.raises(birt.ModelError, match="Unknown `distribution` 'skewed'"):
        run_study(responses(frame.assign(country=np.arange(len(frame)) % 2)), distribution="skewed")
