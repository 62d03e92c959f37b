"""Simulated responses with known model violations."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesirt as birt
from tests.support import responses

FIT_OPTIONS = {"seed": 1, "progressbar": False}


def fit_ml(data, family="Rasch", **options):
    data = responses(data) if isinstance(data, pd.DataFrame) else data
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Higher scores on the items")
        return birt.IRT(data, family, **options).fit("ml", **FIT_OPTIONS)


def simulate_responses(rng, logit):
    scores = 1.0 * (rng.random(logit.shape) < expit(logit))
    return pd.DataFrame(scores, columns=[f"q{k + 1}" for k in range(logit.shape[1])])


def simulate_two_groups(seed, dif_sizes, group_size=1000, impact=-0.8, slopes=1.0):
    """Group "b" differs by `impact` in ability, and its item difficulties are higher by `dif_sizes`."""
    rng, is_focal = np.random.default_rng(seed), np.arange(2 * group_size) >= group_size
    theta = rng.normal(size=2 * group_size) + impact * is_focal
    difficulty = rng.permutation(np.linspace(-1.4, 1, len(dif_sizes))) + np.outer(is_focal, dif_sizes)
    return simulate_responses(rng, slopes * (theta[:, None] - difficulty)).assign(
        group=np.where(is_focal, "b", "a")
    )


def simulate_clustered(seed, n_schools=60, school_size=20, n_items=10):
    """Schools differ in ability and in their item effects, but the items are the same in both groups."""
    rng, school = np.random.default_rng(seed), np.repeat(np.arange(n_schools), school_size)
    theta = rng.normal(0, 0.7, n_schools)[school] + rng.normal(0, 0.7, len(school))
    school_item_effects = rng.normal(0, 0.5, (n_schools, n_items))[school]
    frame = simulate_responses(rng, theta[:, None] + school_item_effects + np.linspace(-1, 1, n_items))
    return frame.assign(school=school, group=school % 2, weight=rng.uniform(0.5, 2, n_schools)[school])


def simulate_groups(seed, group_size, means, sds, difficulty_dif, slope_dif=0.0, slopes=1.3):
    """2PL responses of the groups "a", "b", ... The DIF arguments are groups × items."""
    rng, (group_count, item_count) = np.random.default_rng(seed), np.shape(difficulty_dif)
    group = np.arange(group_count).repeat(group_size)
    theta = rng.normal(np.take(means, group), np.take(sds, group))
    difficulty = np.linspace(-1, 1, item_count)[np.argsort(np.arange(item_count) % 3)] + difficulty_dif
    slope = np.broadcast_to(slopes + slope_dif, difficulty.shape)
    frame = simulate_responses(rng, slope[group] * (theta[:, None] - difficulty[group]))
    return frame.assign(group=np.array(list("abcdefgh"))[group])


def plant_dif(shape, sizes):
    """An array of zeros, with `sizes` at their (group, item) indices."""
    values = np.zeros(shape)
    for index, size in sizes.items():
        values[index] = size
    return values
