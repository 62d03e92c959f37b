"""The coverage of intervals in five and ten dimensions, for a fit and for its plausible values."""

from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bayesirt as birt
from tests.scoring.assessment import link_to_true_scale

SLOPE, DIFFICULTY = np.tile([1.2, 1.8, 1.5, 2.0], 2), np.linspace(-1.4, 1.4, 8)
SCHOOL_COUNT, SCHOOL_SIZE, SCHOOL_VARIANCE, SCHOOL_CORRELATION = 100, 10, 0.2, 0.5
QUIET = {"progressbar": False}


def build_population(size):
    """Return the coefficients of sex and x by dimension, and the covariances between and within schools."""
    loading = np.append([0.95, 0.95], np.linspace(0.85, 0.55, size - 2))
    within = np.outer(loading, loading) + np.diag(1 - loading**2)
    between = SCHOOL_CORRELATION + (1 - SCHOOL_CORRELATION) * np.eye(size)
    coefficients = np.column_stack([np.linspace(-0.4, 0.4, size), np.resize([0.4, 0.2], size)])
    return coefficients, SCHOOL_VARIANCE * between, (1 - SCHOOL_VARIANCE) * within


def simulate_sample(size, seed):
    """Each pupil has no item of one dimension."""
    rng, (coefficients, between, within) = np.random.default_rng([size, seed]), build_population(size)
    school = np.arange(SCHOOL_COUNT).repeat(SCHOOL_SIZE)
    persons = pd.DataFrame({"sex": rng.integers(2, size=len(school)), "x": rng.normal(size=len(school))})
    ability = persons.to_numpy() @ coefficients.T + rng.multivariate_normal(
        np.zeros(size), within, len(school)
    )
    ability += rng.multivariate_normal(np.zeros(size), between, SCHOOL_COUNT)[school]
    probability = expit(SLOPE * (ability[..., None] - DIFFICULTY))
    scores = (rng.random(probability.shape) < probability).astype(float)
    scores[np.arange(len(school)), rng.integers(size, size=len(school))] = np.nan
    items = [f"{name}{index}" for name in ascii_lowercase[:size] for index in range(len(SLOPE))]
    frame = pd.DataFrame(scores.reshape(len(school), -1), columns=items).join(persons.assign(school=school))
    return birt.Responses.from_wide(frame, items, survey=birt.Survey(cluster="school"))


def list_correlations(covariance):
    sd = np.sqrt(covariance.diagonal())
    return (covariance / np.outer(sd, sd))[np.triu_indices(len(sd), 1)]


def run_replication(size, seed):
    """Return a row for each interval, with its error and whether it covers the true value."""
    data, (coefficients, between, within) = simulate_sample(size, seed), build_population(size)
    dimensions = {name: f"{name}*" for name in ascii_lowercase[:size]}
    fit = birt.Multidimensional(data, dimensions, predictors=["sex", "x"]).fit("ml", seed=seed, **QUIET)
    items = fit.items()
    shift, stretch = np.transpose(
        [link_to_true_scale(items.filter(regex=f"^{name}", axis=0), SLOPE, DIFFICULTY) for name in dimensions]
    )
    values = birt.plausible_values(fit, 10, seed=seed, **QUIET)
    values = values.copy(data=shift + stretch * values.to_numpy())
    covariance = between + within + coefficients * [0.25, 1] @ coefficients.T

    def estimate_statistic(statistic, **options):
        return birt.estimate(data, values, statistic, ci_prob=0.95, **options)

    results = {
        ("fit correlation", "all"): (
            birt.dimension_correlations(fit, ci_prob=0.95),
            list_correlations(between + within),
        ),
        ("fit coefficient", "all"): (fit.coefficients(ci_prob=0.95), coefficients.ravel()),
        ("values", "mean"): (estimate_statistic("mean"), coefficients[:, 0] / 2),
        ("values", "sd"): (estimate_statistic("sd"), np.sqrt(covariance.diagonal())),
        ("values", "gap"): (estimate_statistic("mean", by="sex", against=0), coefficients[:, 0]),
        ("values", "slope"): (estimate_statistic("regression", on="x").iloc[1::2], coefficients[:, 1]),
        ("values", "icc"): (
            estimate_statistic("icc", cluster="school"),
            SCHOOL_VARIANCE / covariance.diagonal(),
        ),
        ("values' correlation", "all"): (estimate_statistic("correlation"), list_correlations(covariance)),
    }
    rows = []
    for (kind, statistic), (table, expected) in results.items():
        lower, upper = (table.filter(regex=f"_{bound}$").iloc[:, 0] for bound in ("lower", "upper"))
        error = table[lower.name.removesuffix("_lower")] - expected
        columns = {
            "error": error,
            "se": (upper - lower) / 3.92,
            "coverage": (lower < expected) & (expected < upper),
        }
        rows.append(
            pd.DataFrame(columns).reset_index(drop=True).assign(kind=kind, statistic=statistic, seed=seed)
        )
    return pd.concat(rows)


def summarise_coverage(table, keys):
    """The Monte Carlo error treats each replication as one observation."""
    by_seed = table.groupby([*keys, "seed"])[["error", "se", "coverage"]].mean().groupby(keys)
    means = by_seed.mean()
    return means[["coverage"]].assign(
        interval_count=table.groupby(keys).size(),
        mc_error=by_seed["coverage"].sem(),
        bias=means["error"] / means["se"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(("size", "replication_count"), [(5, 192), (10, 12)])
def test_intervals_cover_in_many_dimensions(size, replication_count):
    table = pd.concat([run_replication(size, seed) for seed in range(replication_count)])
    summary = summarise_coverage(table, ["kind"])
    by_statistic = summarise_coverage(table, ["kind", "statistic"]).loc["values"]
    print(summary.round(3), by_statistic.round(3), sep="\n")
    assert summary["coverage"].between(0.92, 0.98).all()
    # With fewer intervals, the Monte Carlo error is as large as the tolerance.
    assert by_statistic.query("interval_count >= 240")["coverage"].between(0.92, 0.98).all()
