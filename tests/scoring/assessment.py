"""PISA-like samples: schools, informative weights, half the pupils untested, and 100 covariates."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import optimize, stats
from scipy.special import expit, softmax

import bayesirt as birt
from bayesirt.survey import rubin

SLOPE, DIFFICULTY = np.tile([0.9, 1.3, 1.1, 1.6], 6), np.linspace(-1.8, 1.8, 24)
SEX_DIFFERENCE, COEFFICIENTS, SCHOOL_SD, RESIDUAL_SD = 0.3, np.array([0.25, -0.15, 0.1]), 0.55, 0.7


def draw_residuals(rng, size, skewness):
    if not skewness:
        return rng.normal(0, RESIDUAL_SD, size)
    shape = 4 / skewness**2
    return RESIDUAL_SD * skewness / 2 * (rng.gamma(shape, size=size) - shape)


def draw_informative_sample(rng, candidates, strength, size):
    """Candidates drawn with probabilities that depend on their values, and the inverse probabilities."""
    probability = softmax(strength * candidates + rng.normal(0, 0.2, len(candidates)))
    selected = rng.choice(len(candidates), size, p=probability)
    return candidates[selected], 1 / (len(candidates) * probability[selected])


def simulate_assessment(seed, school_count=200, school_size=24, skewness=0.0):
    rng, school = np.random.default_rng(seed), np.repeat(np.arange(school_count), school_size)
    size = len(school)
    effect, school_weight = draw_informative_sample(rng, rng.normal(0, SCHOOL_SD, 100_000), 0.7, school_count)
    residual, pupil_weight = draw_informative_sample(rng, draw_residuals(rng, 200_000, skewness), -0.3, size)
    sex, numbers = rng.integers(2, size=size), rng.normal(size=(size, 70))
    ability = effect[school] + SEX_DIFFERENCE * sex + numbers[:, :3] @ COEFFICIENTS + residual
    scores = rng.random((size, len(SLOPE))) < expit(SLOPE * (ability[:, None] - DIFFICULTY))
    # A tested pupil takes two of three item blocks.
    is_missing = (rng.integers(3, size=(size, 1)) == np.arange(len(SLOPE)) % 3) | (
        rng.random((size, 1)) < 0.5
    )
    labels = pd.DataFrame(rng.choice(["a", "b", "c", None], (size, 29), p=[0.5, 0.3, 0.15, 0.05]))
    persons = {"school": school, "weight": school_weight[school] * pupil_weight, "ability": ability}
    parts = [
        pd.DataFrame(np.where(is_missing, np.nan, scores)).add_prefix("q"),
        pd.DataFrame(numbers).add_prefix("x_number"),
        labels.add_prefix("x_label"),
        # The last column, so that column order does not prioritise it.
        pd.DataFrame({"x_sex": sex} | persons),
    ]
    survey = birt.Survey(weight="weight", cluster="school")
    return birt.Responses.from_wide(pd.concat(parts, axis=1), "q*", survey=survey)


@cache
def compute_population_statistics(skewness=0.0):
    rng, size = np.random.default_rng(0), 4_000_000
    normal_sd = np.sqrt(SCHOOL_SD**2 + COEFFICIENTS @ COEFFICIENTS)
    ability = rng.normal(SEX_DIFFERENCE * (np.arange(size) % 2), normal_sd) + draw_residuals(
        rng, size, skewness
    )
    p5, p95 = np.percentile(ability, [5, 95])
    share = SCHOOL_SD**2 / ability.var()
    return pd.Series(
        {
            "mean": SEX_DIFFERENCE / 2,
            "sd": ability.std(),
            "p5": p5,
            "p95": p95,
            "gap": SEX_DIFFERENCE,
            "share": share,
        }
    )


def link_to_true_scale(items, true_slope=SLOPE, true_difficulty=DIFFICULTY):
    """The shift and stretch that best match the estimated item curves to the true ones (Haebara)."""
    nodes, (slope, intercept) = (
        np.linspace(-3, 3, 31)[:, None],
        items[["slope", "intercept"]].to_numpy().T,
    )
    expected, weight = expit(true_slope * (nodes - true_difficulty)), np.exp(-(nodes**2) / 4)

    def compute_residuals(line):
        return (weight * (expit(slope * (nodes - line[0]) / line[1] + intercept) - expected)).ravel()

    return optimize.least_squares(compute_residuals, [0, 1]).x


def estimate_school_share(persons, values):
    """The between-school share of variance, with the jackknife's bias correction, error and 95% interval."""
    weight = persons["weight"].to_numpy()[:, None]
    sums = [
        pd.DataFrame(weight * part).groupby(persons["school"].to_numpy()).sum().to_numpy()
        for part in (1, weight, values, values**2)
    ]
    total, squared_weight, first, second = sums
    within = (second - first**2 / total) / (1 - squared_weight / total**2)
    # Row 0 is the full sample, and row j leaves out school j.
    total, first, second, within = (
        part.sum(axis=0) - np.vstack([0 * part[:1], part]) for part in (total, first, second, within)
    )
    share = 1 - within / (second - first**2 / total)
    unbiased = share[0] - np.sum(share[1:] - share[0], axis=0)
    pooled = rubin(unbiased[:, None], np.sum((share[1:] - share[0]) ** 2, axis=0)[:, None])
    estimate, se = pooled.estimate.item(), np.sqrt(pooled.total.item())
    margin = se * stats.t.ppf(0.975, min(pooled.df.item(), len(share) - 2))
    return pd.Series(
        {
            "estimate": estimate,
            "se": se,
            "estimate_lower": estimate - margin,
            "estimate_upper": estimate + margin,
        }
    )


def estimate_statistics(data, values):
    """By statistic: the estimate, its error and its 95% interval."""
    rows = {
        name: birt.estimate(data, values, name, ci_prob=0.95).iloc[0] for name in ("mean", "sd", "p5", "p95")
    }
    rows["gap"] = birt.estimate(data, values, by="x_sex", against=0, ci_prob=0.95).iloc[0]
    rows["share"] = estimate_school_share(data.persons, np.asarray(values).reshape(data.n_persons, -1))
    return pd.DataFrame(rows).T[rows["share"].index]


def run_replication(seed, method, skewness=0.0, distribution="normal"):
    data = simulate_assessment(seed, skewness=skewness)
    options = {"chains": 1, "draws": 400} if method == "nuts" else {}
    fit = birt.IRT(data, "2PL", distribution=distribution).fit(
        method, seed=seed, progressbar=False, **options
    )
    shift, stretch = link_to_true_scale(fit.items())
    values = birt.plausible_values(fit, 10, "x_*", seed=seed, progressbar=False)
    return estimate_statistics(data, values.copy(data=shift + stretch * values.to_numpy()))


def summarise_replications(tables, skewness=0.0):
    """By statistic: the bias in standard errors, and the coverage of the intervals."""
    table = pd.concat(tables)
    expected = compute_population_statistics(skewness)[table.index]
    is_covered = (table["estimate_lower"] < expected) & (expected < table["estimate_upper"])
    by_statistic = table.assign(error=table["estimate"] - expected, coverage=is_covered).groupby(
        level=0, sort=False
    )
    means = by_statistic[["error", "se", "coverage"]].mean()
    return means.assign(bias=means["error"] / means["se"], sd=by_statistic["error"].std())
