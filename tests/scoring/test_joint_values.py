"""Joint plausible values and ability draws, against brute force and simulated abilities."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, softmax

import bayesirt as birt
from bayesirt.scoring.alignment import ScaleAligner
from bayesirt.scoring.conditioning.factor_draws import (
    SHAPE_POINTS,
    BlockLikelihood,
    Multipliers,
    update_factors,
    update_multipliers,
)
from bayesirt.scoring.conditioning.factors import BaseDistribution
from tests.dimensions.simulation import build_exchangeable_matrix, fit_model, simulate_frame

SEEDED = {"seed": 1, "progressbar": False}


@pytest.fixture(scope="module")
def assessment():
    return run_assessment(1)


def run_assessment(seed):
    """Dimensions correlate .9 within schools and .2 between them, and half the pupils have no item of b."""
    rng, size = np.random.default_rng(seed), 2000
    school, sex = np.arange(size) // 20, rng.integers(2, size=size)
    theta = rng.multivariate_normal([0, 0], 0.7 * build_exchangeable_matrix(2, 0.9), size)
    theta += rng.multivariate_normal([0, 0], 0.25 * build_exchangeable_matrix(2, 0.2), 100)[school]
    theta = stats.zscore(theta + np.outer(sex, [0.2, -0.3]))
    scores = rng.random((size, 24)) < expit(
        1.8 * theta.repeat(12, axis=1) + np.tile(np.linspace(-2, 2, 12), 2)
    )
    frame = pd.DataFrame(scores * 1.0, columns=[f"{name}{k}" for name in "ab" for k in range(12)])
    frame.iloc[::2, 12:] = np.nan
    frame = frame.assign(school=school, sex=sex, other=rng.normal(size=size))
    fit = fit_model(frame, {"a": "a*", "b": "b*"}, survey=birt.Survey(cluster="school"))
    return fit, theta, birt.plausible_values(fit, 5, "sex", **SEEDED)


def compute_structure(theta, persons):
    """Return the SDs, the gaps, and the correlations between and within schools."""
    table = pd.DataFrame(theta, persons.index)
    means = table.groupby(persons["school"]).transform("mean")
    gaps = table.groupby(persons["sex"]).mean().diff().iloc[1]
    return [*table.std(), *gaps, means.corr().iloc[0, 1], (table - means).corr().iloc[0, 1]]


def compute_errors(fit, theta, values):
    actual = [compute_structure(draw, fit.data.persons) for draw in values.values.swapaxes(0, 1)]
    return np.mean(actual, axis=0) - compute_structure(theta, fit.data.persons)


@pytest.mark.slow
def test_both_levels_are_unbiased_over_samples():
    bias = np.mean([compute_errors(*run_assessment(seed)) for seed in range(1, 11)], axis=0)
    assert (np.abs(bias) < [0.015, 0.015, 0.04, 0.04, 0.04, 0.02]).all()


def test_values_recover_both_levels_with_a_missing_dimension(assessment):
    _, theta, values = assessment
    assert values.dims == ("person", "pv", "dimension") and values["dimension"].values.tolist() == ["a", "b"]
    # The error of the correlation between schools has an SD of 0.045 over samples.
    assert (np.abs(compute_errors(*assessment)) < [0.04, 0.04, 0.07, 0.07, 0.135, 0.04]).all()
    untested = values.values[::2, :, 1]
    z = (theta[::2, 1] - untested.mean(axis=1)) / np.sqrt(1.2 * untested.var(axis=1, ddof=1).mean())
    assert z.std() == pytest.approx(1, abs=0.12)


def test_estimate_checks_the_conditioning(assessment):
    fit, theta, values = assessment
    table = birt.estimate(fit.data, values, "correlation")
    assert table["estimate"].item() == pytest.approx(np.corrcoef(theta.T)[0, 1], abs=0.04)
    assert len(birt.estimate(fit.data, values, by="sex")) == 4
    with pytest.raises(birt.ModelError, match="not conditioned on 'other'"):
        birt.estimate(fit.data, values, by="other")
    with pytest.raises(birt.ModelError, match="differ in ability"):
        birt.estimate(fit.data, values, where=pd.Series(theta[:, 1] > 0, fit.data.person_ids))


def test_concatenated_separate_draws_are_rejected(assessment):
    fit = assessment[0]
    data = fit.data.select(persons=np.arange(fit.data.n_persons) < 60)
    first, second = (
        birt.plausible_values(fit, 2, data=data, seed=seed, progressbar=False) for seed in (1, 2)
    )
    marginal = birt.select_dimension(fit, "a")
    single = birt.plausible_values(marginal, 2, data=data.select(items="a*"), **SEEDED)

    def estimate_correlation(arrays, dim="dimension"):
        return birt.estimate(data, xr.concat(arrays, dim, coords="different", compat="equals"), "correlation")

    estimate_correlation([first.sel(dimension="a"), first.sel(dimension="b")])
    estimate_correlation([first, second.assign_coords(pv=[3, 4])], "pv")
    for arrays in (
        [first.sel(dimension="a"), second.sel(dimension="b")],
        [single.assign_coords(dimension=name) for name in "ab"],
    ):
        with pytest.raises(birt.ModelError, match="drawn separately"):
            estimate_correlation(arrays)


def test_new_persons_without_responses_have_the_fitted_population(assessment):
    fit = assessment[0]
    data = birt.Responses.from_wide(pd.DataFrame({"a1": [np.nan] * 3000 + [1]}), "a1")
    values = birt.plausible_values(fit, 1, data=data.select(persons=np.arange(3001) < 3000), **SEEDED)
    expected = build_exchangeable_matrix(2, fit.point["correlation"].item())
    assert_allclose(np.cov(values.values[:, 0].T), expected, atol=0.12)


def test_alignment_recovers_each_dimensions_line(assessment):
    fit, shift, stretch = assessment[0], np.array([0.1, -0.05]), np.array([0.95, 1.1])
    slope = fit.point["slope"] / stretch.repeat(12)
    draw = {**fit.point, "slope": slope, "intercept": fit.point["intercept"] - slope * shift.repeat(12)}
    alignment = ScaleAligner(fit, np.zeros(2), np.ones(2), np.ones(24)).find_alignment(draw)
    assert_allclose(alignment, [shift, stretch], atol=1e-3)


def test_factor_steps_match_brute_force_from_poor_sites():
    """One block has a cross-loading and guessing, and the first component is skewed."""
    size, nodes, weights = 40_000, np.linspace(-7, 7, 141), np.array([[1.0, 0.0], [0.6, 0.8]])

    def compute_loglik(u):
        return np.stack([3 * np.log(expit(2 * u[0])), np.log(0.2 + 0.8 * expit(3 * u[1] - 3))])

    whitening = np.linalg.inv(np.linalg.cholesky(build_exchangeable_matrix(2, 0.9)))
    base = BaseDistribution(
        np.full((size, 2), -0.5), np.full((size, 2), 1.2), whitening[None], np.zeros(size, int)
    )
    prior, block = base.build_prior(), np.arange(2)
    prior.log_shape[0], prior.location[:], prior.scale[:] = np.tanh(SHAPE_POINTS), 0.3, 0.9
    rows, sites = compute_loglik([nodes, nodes]).astype(np.float32), np.array([[0.5, 0.2], [0.0, 0.0]])
    likelihood = BlockLikelihood(np.array([0, 2]), block, block, sites, rows, nodes, weights, np.zeros(2))
    update_factors(
        z := np.zeros((size, 2)), np.zeros(size, int), likelihood, prior, 40, np.random.default_rng(1)
    )

    grid = np.stack(np.meshgrid(nodes, nodes)).reshape(2, -1)
    residual = (whitening @ grid - 0.3) / 0.9
    log_density = compute_loglik(weights @ (1.2 * grid - 0.5)) - residual**2 / 2
    probability = softmax(log_density.sum(axis=0) + np.tanh(residual[0]))
    assert_allclose(z.mean(axis=0), grid @ probability, atol=0.015)
    assert_allclose(np.cov(z.T), np.cov(grid, aweights=probability, ddof=0), atol=0.015)


def test_multiplier_steps_match_brute_force():
    """A term moves both factors, and each person has a weight and a Gaussian likelihood on either factor."""
    rng, size, nodes, block = np.random.default_rng(1), 20, np.linspace(-7, 7, 141), np.tile([0, 1], 20)
    terms, direction, weight = rng.normal(size=(1, size)), np.array([1, 0.5]), rng.uniform(0.5, 1.5, size)
    observed, z = rng.normal(0.4 * terms.T * direction), terms.T * direction
    rows, sites = -((nodes - observed.reshape(-1, 1)) ** 2).astype(np.float32) / 2, np.ones((2 * size, 2))
    segments = 2 * np.arange(size + 1), block, np.arange(2 * size), sites
    likelihood = BlockLikelihood(*segments, rows, nodes, np.eye(2), np.zeros(2))
    prior = BaseDistribution(0 * z, 0 * z + 1, np.eye(2)[None], np.zeros(size, int)).build_prior()
    multipliers, directions, drawn = (
        Multipliers(np.ones(1), np.zeros(1), np.full(1, 2.0), np.ones(1), np.zeros(1)),
        direction.reshape(1, 2, 1),
        [],
    )
    for _ in range(4000):
        scaled = multipliers.values * terms
        update_multipliers(
            z, np.arange(size), weight, likelihood, prior, scaled, directions, multipliers, rng
        )
        drawn.append(multipliers.values.item())

    grid = np.linspace(0.02, 3, 300)
    squares = np.sum((observed - grid[:, None, None] * terms.T * direction) ** 2, axis=2)
    probability = softmax(np.log(grid) - grid**2 - squares @ weight / 2)
    expected = grid @ probability, np.sqrt(np.cov(grid, aweights=probability, ddof=0))
    assert_allclose([np.mean(drawn), np.std(drawn)], expected, atol=0.015)
    assert_allclose(z, drawn[-1] * terms.T * direction)


def simulate_correlated_pair(seed, person_count, r):
    return simulate_frame(seed, person_count, 6, np.array([[1, r, 0.4], [r, 1, 0.4], [0.4, 0.4, 1]]))


def compute_first_correlations(values):
    return np.array([np.corrcoef(draw.T)[0, 1] for draw in values.values.swapaxes(0, 1)])


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "r"), [(1, 0.97), (2, 0.97), (3, 1.0)])
def test_a_correlation_near_one_varies_between_values_and_keeps_the_sds(seed, r):
    """The values follow the normal approximation of the likelihood, truncated at a correlation of 1."""
    fit = fit_model(*simulate_correlated_pair(seed, 1500, r)[:2])
    values = birt.plausible_values(fit, 80, **SEEDED)
    estimate, se = birt.dimension_correlations(fit).iloc[0, :2]
    drawn, expected = (
        compute_first_correlations(values),
        stats.truncnorm(-np.inf, (1 - estimate) / se, estimate, se),
    )
    assert drawn.mean() == pytest.approx(expected.mean(), abs=se / 2)
    assert drawn.std(ddof=1) == pytest.approx(expected.std(), rel=0.3)
    assert_allclose(values.std(("person", "pv")), 1, atol=0.04)


@pytest.mark.slow
def test_a_new_cohort_gets_its_own_correlation_under_a_fit_on_the_bound():
    frame, dimensions, _ = simulate_correlated_pair(1, 3000, 0.85)
    fit = fit_model(frame, dimensions)
    fixed = {"correlation": {("a", "b"): 0.999, ("a", "c"): 0.4, ("b", "c"): 0.4}}
    on_bound = fit_model(frame, dimensions, fixed=fixed, anchors=fit)
    cohort = birt.Responses.from_wide(frame.head(2900), "?[0-9]*")
    drawn = compute_first_correlations(birt.plausible_values(on_bound, 10, data=cohort, **SEEDED))
    assert drawn.mean() == pytest.approx(fit.point["correlation"][0], abs=0.025)


def test_ability_draws_have_the_posterior_moments(assessment):
    fit = assessment[0]
    draws = birt.ability_draws(fit, 40, **SEEDED).values.reshape(40, -1)
    scores = birt.dimension_scores(fit, progressbar=False)
    z = (draws - scores["ability"].to_numpy()) / scores["ability_sd"].to_numpy()
    assert z.std() == pytest.approx(1, abs=0.04) and z.mean(axis=0).std() < 0.19


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["bifactor", "testlet", "higher-order"])
def test_general_factor_keeps_its_spread_and_gap(structure):
    frame, dimensions, truth = simulate_frame(1, 3000, 6, np.eye(4), has_general=True, slope=1.3)
    general = stats.zscore(truth["general"])
    is_high = general + np.random.default_rng(2).normal(0, 2, len(frame)) > 0
    fit = fit_model(frame.assign(group=is_high * 1), dimensions, structure)
    values = birt.plausible_values(fit, 10, "group", **SEEDED)
    gaps = birt.estimate(fit.data, values, by="group", against=0)["estimate"].to_numpy()
    assert values["dimension"][0] == "general"
    assert gaps[0] == pytest.approx(general[is_high].mean() - general[~is_high].mean(), abs=0.07)
    assert values[..., 0].std().item() == pytest.approx(1, abs=0.04)
    assert structure == "higher-order" or np.abs(gaps[1:]).max() < 0.15
