"""Responses to several abilities, simulated without the package's own curves."""

from string import ascii_lowercase

import numpy as np
import pandas as pd
from scipy.special import softmax

import bayesirt as birt


def build_exchangeable_matrix(size, correlation):
    return correlation + (1 - correlation) * np.eye(size)


def simulate_frame(
    seed,
    person_count,
    items_per_dimension,
    correlation,
    *,
    has_general=False,
    slope=None,
    polytomous=(),
    missing_rate=0.0,
):
    """Return a frame of items a1, a2, ..., b1, ..., the mapping of dimensions, and the true values.

    With `has_general`, `correlation` is that of the specific factors. Items at `polytomous` score 0 to 2.
    """
    rng, dimension_count = np.random.default_rng(seed), len(correlation)
    names, item_count = ascii_lowercase[:dimension_count], dimension_count * items_per_dimension
    theta = rng.multivariate_normal(np.zeros(dimension_count), correlation, person_count, method="eigh")
    item_theta = theta.repeat(items_per_dimension, axis=1)
    truth = {"slope": rng.uniform(1, 2, item_count) if slope is None else np.broadcast_to(slope, item_count)}
    sums = truth["slope"] * item_theta
    if has_general:
        # Correlated specific factors are identified only if the two slopes are not proportional.
        truth["specific_slope"] = np.tile(np.linspace(0.6, 1.5, items_per_dimension), dimension_count)
        truth["general"] = rng.normal(size=person_count)
        sums = truth["slope"] * truth["general"][:, None] + truth["specific_slope"] * item_theta
    truth |= {"intercept": rng.uniform(-1, 1, item_count), "theta": theta}
    eta, is_polytomous = sums + truth["intercept"], np.isin(np.arange(item_count), polytomous)
    logits = [0 * eta, eta + 0.5 * is_polytomous, np.where(is_polytomous, 2 * eta, -np.inf)]
    scores = (rng.random(eta.shape) > softmax(logits, axis=0).cumsum(axis=0)[:2]).sum(axis=0).astype(float)
    scores[rng.random(eta.shape) < missing_rate] = np.nan
    columns = [f"{name}{k + 1}" for name in names for k in range(items_per_dimension)]
    return pd.DataFrame(scores, columns=columns), {name: f"{name}*" for name in names}, truth


def build_model(frame, dimensions, *structure, survey=None, **options):
    data = birt.Responses.from_wide(frame, "?[0-9]*", survey=survey)
    return birt.Multidimensional(data, dimensions, *structure, **options)


def fit_model(*arguments, method="ml", **options):
    return build_model(*arguments, **options).fit(method, seed=1, progressbar=False)


def compute_z_scores(table, name, truth):
    return ((table[name] - truth) / table[f"{name}_sd"]).to_numpy()
