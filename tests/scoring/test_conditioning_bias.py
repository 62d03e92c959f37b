"""Biases that an approximation in the conditioning model would cause, against the generating abilities."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import bayesirt as birt
from tests.dimensions.simulation import build_exchangeable_matrix

SEEDED = {"seed": 1, "progressbar": False}


def draw_values(ability, persons, columns, item_count, survey=None):
    """Return persons × values × abilities, from the true items. `ability` is NaN for untested persons."""
    names, rng = list("ab"[: ability.shape[1]]), np.random.default_rng(99)
    intercept = np.tile(np.linspace(-1.5, 1.5, item_count), len(names))
    probability = expit(1.5 * ability.repeat(item_count, axis=1) + intercept)
    scores = np.where(np.isnan(probability), np.nan, rng.random(probability.shape) < probability)
    items = [f"{name}{index}" for name in names for index in range(item_count)]
    data = birt.Responses.from_wide(pd.DataFrame(scores, columns=items).join(persons), items, survey=survey)
    fixed = {"slope": 1.5, "intercept": intercept, "mean": None, "sd": None}
    if len(names) == 1:
        model = birt.IRT(data, "2PL", fixed=fixed)
    else:
        model = birt.Multidimensional(data, {name: f"{name}*" for name in names}, family="2PL", fixed=fixed)
    values = birt.plausible_values(model.fit("ml", **SEEDED), 10, columns, **SEEDED)
    return values.to_numpy().reshape(len(ability), 10, -1)


def compute_correlation(values):
    return np.mean([np.corrcoef(draw.T)[0, 1] for draw in values.swapaxes(0, 1)])


@pytest.mark.slow
def test_many_weak_covariates_do_not_inflate_the_correlation():
    rng, size = np.random.default_rng(1), 6000
    covariates = rng.normal(size=(size, 250))
    ability = rng.multivariate_normal([0, 0], 0.5 * build_exchangeable_matrix(2, 0.1), size)
    ability += covariates @ rng.normal(0, np.sqrt(0.5 / 250), (250, 1))
    values = draw_values(ability, pd.DataFrame(covariates).add_prefix("x"), "x*", 5)
    assert compute_correlation(values) == pytest.approx(compute_correlation(ability[:, None]), abs=0.03)


@pytest.mark.slow
def test_numeric_school_ids_have_correlated_effects():
    rng, school = np.random.default_rng(2), np.arange(3000) // 10
    ability = rng.normal(rng.normal(0, 0.7, (300, 1))[school], 0.7, (3000, 2))
    tested, is_untested = ability.copy(), school % 2 == 0
    tested[is_untested, 1] = np.nan
    values = draw_values(tested, pd.DataFrame({"school": school}), "school", 12)
    assert compute_correlation(values[is_untested]) == pytest.approx(
        compute_correlation(ability[is_untested, None]), abs=0.07
    )


def test_a_booklet_that_omits_a_dimension_has_the_mean_of_the_others():
    rng, booklet = np.random.default_rng(4), np.arange(3000) % 10
    ability = rng.multivariate_normal([0, 0], build_exchangeable_matrix(2, 0.7), 3000)
    ability[booklet < 2, 0] = ability[booklet > 6, 1] = np.nan
    values = draw_values(ability, pd.DataFrame({"booklet": booklet}), "booklet", 12)
    assert np.abs(values.reshape(300, 10, 10, 2).mean(axis=0)).max() < 0.3


@pytest.mark.parametrize("shape", ["skewed", pytest.param("bimodal", marks=pytest.mark.slow)])
def test_cluster_effects_leave_the_shape_of_the_residuals(shape):
    rng, school = np.random.default_rng(3), np.arange(18_000) // 6
    residual = (
        rng.gamma(6, size=18_000) if shape == "skewed" else rng.normal(rng.choice([-1, 1], 18_000), 0.5)
    )
    ability = (0.85 * stats.zscore(residual) + rng.normal(0, 0.5, 3000)[school])[:, None]
    values = draw_values(ability, pd.DataFrame({"school": school}), (), 20, birt.Survey(cluster="school"))

    def compute_moments(draws):
        between_sd = draws.reshape(3000, 6, -1).mean(axis=1).std()
        return np.array([draws.std(), between_sd, stats.skew(draws, None), stats.kurtosis(draws, None)])

    assert (np.abs(compute_moments(values) - compute_moments(ability)) < [0.02, 0.02, 0.07, 0.2]).all()
