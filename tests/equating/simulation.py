"""Surveys over three occasions with a known trend, simulated without the package's curve functions."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from scipy.stats import norm

import bayesirt as birt

YEARS = (2000, 2005, 2010)
MEANS, SDS = (0.2, 0.0, -0.3), (1.0, 1.0, 1.2)
CHANGES = [-20, -50, -30]
SURVEY = birt.Survey(weight="weight", cluster="school", stratum="state")
FIT_OPTIONS = {"seed": 1, "progressbar": False}


def simulate_frames(seed, n_schools=40, size=20, drift=0.0, steps=1):
    """Each year has 20 items: q8-q19 link the first two, q16-q27 the last two, and q16-q19 all three.

    Schools account for 20% of the variance. State B has a lower mean and twice the weight.
    """
    rng = np.random.default_rng(seed)
    bank_difficulties, by_year = rng.permutation(np.linspace(-1.5, 1.5, 36)), {}
    for k, (year, mean, sd) in enumerate(zip(YEARS, MEANS, SDS, strict=True)):
        school, items = np.repeat(np.arange(n_schools), size), np.arange(20) + 8 * k
        effects = rng.normal(0, np.sqrt(0.2), n_schools)[school] + rng.normal(0, np.sqrt(0.72), len(school))
        effects += np.where(school % 2, -0.2, 0.4)
        theta, difficulty = mean + sd * effects, bank_difficulties[items] + rng.normal(0, drift, len(items))
        logit = theta[:, None] - difficulty
        uniform_draws = rng.random(logit.shape)
        scores = (uniform_draws < expit(logit)) * 1.0
        if steps == 2:
            p = softmax(np.stack([0 * logit, logit + 0.5, 2 * logit]), axis=0)
            scores[:, ::4] = ((uniform_draws > p[0]) * 1 + (uniform_draws > p[0] + p[1]))[:, ::4]
        frame = pd.DataFrame(scores, columns=[f"q{item}" for item in items])
        frame = frame.assign(school=school, state=np.where(school % 2, "B", "A"), weight=1.0 + school % 2)
        frame.attrs = {"origin": difficulty.mean()}
        by_year[year] = frame
    return by_year


def stack_frames(by_year, survey=SURVEY, **options):
    parts = {
        year: birt.Responses.from_wide(frame, "q*", survey=survey, **options)
        for year, frame in by_year.items()
    }
    return birt.Responses.concat(parts, "year")


@cache
def simulate_surveys(seed=0, **settings):
    return stack_frames(simulate_frames(seed, **settings))


@cache
def get_cached_trend(equating="concurrent", method="ml", by=None, **settings):
    """Return a trend that is cached across tests."""
    return birt.trend(simulate_surveys(**settings), "year", equating, by, method, **FIT_OPTIONS)


def simulate_gpcm_trend(seed, school_count=60, size=12, drift=0.0, mean=-0.3, sd=1.15, steps=2, guessing=0.0):
    """Two occasions of 24 items with 16 in common. Ability is N(0, 1) in 2000 and N(`mean`, `sd`²) in 2005.

    Every fourth item has `steps` steps. On each occasion, the difficulties drift with SD `drift`, and the
    log slopes with half of that. Schools account for 20% of the variance.
    """
    rng, frames = np.random.default_rng(seed), []
    bank_difficulties, bank_slopes = rng.permutation(np.linspace(-1.5, 1.5, 32)), rng.uniform(0.8, 1.8, 32)
    for k, (year, location, scale) in enumerate([(2000, 0, 1), (2005, mean, sd)]):
        school, items = np.repeat(np.arange(school_count), size), np.arange(24) + 8 * k
        z = rng.normal(0, np.sqrt(0.2), school_count)[school] + rng.normal(0, np.sqrt(0.8), len(school))
        slope = bank_slopes[items] * np.exp(rng.normal(0, drift / 2, 24))
        logit = slope * (location + scale * z[:, None] - bank_difficulties[items] - rng.normal(0, drift, 24))
        uniform_draws = rng.random(logit.shape)
        scores = (uniform_draws < guessing + (1 - guessing) * expit(logit)) * 1.0
        if steps == 2:
            p = softmax(np.stack([0 * logit, logit + 0.5, 2 * logit]), axis=0)
            scores[:, ::4] = ((uniform_draws > p[0]) * 1 + (uniform_draws > p[0] + p[1]))[:, ::4]
        frame = pd.DataFrame(scores, columns=[f"q{item}" for item in items])
        frames.append(frame.assign(year=year, school=school + k * school_count, weight=1.0 + school % 2))
    survey = birt.Survey(weight="weight", cluster="school", stratum="year")
    return birt.Responses.from_wide(pd.concat(frames, ignore_index=True), "q*", survey=survey)


def compute_true_changes(cuts, mean=-0.3, sd=1.15):
    """Return the changes of `simulate_gpcm_trend` in the mean, SD, p10, p50, p90 and the bands' shares."""
    first, second = norm(500, 100), norm(500 + 100 * mean, 100 * sd)
    edges, levels = [-np.inf, *cuts, np.inf], [0.1, 0.5, 0.9]
    shares = np.diff(second.cdf(edges) - first.cdf(edges))
    return np.array([100 * mean, 100 * (sd - 1), *second.ppf(levels) - first.ppf(levels), *shares])
