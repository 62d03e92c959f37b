"""Fits with known items, and sum-score distributions by enumeration of the response patterns."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import bayesirt as birt
from tests.support import create_responses, load_reference, simulate_logistic_frame

NODES = np.linspace(-12, 12, 4801)


def compute_normal_weights(mean=0.0, sd=1.0):
    return softmax(-0.5 * ((NODES - mean) / sd) ** 2)


def compute_binary_curves(items, theta=NODES):
    """Return items × scores × abilities, from a table with slope, intercept and optionally guessing."""
    guessing = items[["guessing"]].to_numpy() if "guessing" in items else 0
    logit = np.outer(items["slope"], theta) + items[["intercept"]].to_numpy()
    correct = guessing + (1 - guessing) * expit(logit)
    return np.stack([1 - correct, correct], axis=1)


def enumerate_sum_distribution(curves):
    """Return sum scores × nodes. `curves` has an array of scores × nodes for each item."""
    distribution = np.zeros((sum(len(curve) - 1 for curve in curves) + 1, curves[0].shape[1]))
    for pattern in product(*(range(len(curve)) for curve in curves)):
        distribution[sum(pattern)] += np.prod([c[k] for c, k in zip(curves, pattern, strict=True)], axis=0)
    return distribution


def load_published_items(method):
    """Return Kolen and Brennan's forms, as the items qx0 to qx35 and qy0 to qy35."""
    reference = load_reference("kolen_brennan_equating")[method]
    table = pd.concat([pd.DataFrame(reference[form]).add_prefix(f"q{form}", axis=0) for form in "xy"])
    slope = 1.7 * table["a"]
    return pd.DataFrame({"slope": slope, "intercept": -slope * table["b"], "guessing": table["c"]})


def fit_known_items(items, family="3PL", mean=0.0, sd=1.0):
    """Fix the items and the population of the group "a". The free group "b" gives the fit a parameter."""
    frame = simulate_logistic_frame(1, 100, len(items), *items[["slope", "intercept"]].to_numpy().T, 0.1)
    data = create_responses(frame.set_axis(items.index, axis=1).assign(group=["a", "b"] * 50))
    fixed = {name: column.to_dict() for name, column in items.items()} | {
        "mean": {"a": mean},
        "sd": {"a": sd},
    }
    return birt.IRT(data, family, groups="group", fixed=fixed).fit("ml", draws=10, seed=1, progressbar=False)


@cache
def fit_published_items():
    return fit_known_items(load_published_items("true"))
