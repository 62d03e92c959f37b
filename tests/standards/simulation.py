"""Simulation of classes and reference likelihoods, independent of the package's curves and kernel."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit, log_softmax, logsumexp

import bayesirt as birt
from tests.support import create_responses, load_dataset

LOCATION, SHARE = np.array([-1.8, -0.1, 1.7]), np.array([0.2, 0.5, 0.3])


def simulate_class_frame(
    seed, person_count=2000, item_count=20, class_index=None, location=LOCATION, share=SHARE
):
    """Rasch responses, with each person's class, from 1, in the column `truth`."""
    rng = np.random.default_rng(seed)
    class_index = rng.choice(len(share), person_count, p=share) if class_index is None else class_index
    probability = expit(np.asarray(location)[class_index, None] - np.linspace(-1.5, 1.5, item_count))
    frame = pd.DataFrame(
        (rng.random(probability.shape) < probability) * 1.0, columns=[f"q{k + 1}" for k in range(item_count)]
    )
    return frame.assign(truth=class_index + 1)


def simulate_class_data(seed, *sizes, **settings):
    return create_responses(simulate_class_frame(seed, *sizes, **settings))


@cache
def fit_mixture(name, classes, method="ml", model_name="MixtureRasch"):
    data = simulate_class_data(1) if name == "simulated" else load_dataset(name)
    draw_count = 1000 if method in ("advi", "map") else None
    return getattr(birt, model_name)(data, classes).fit(method, draws=draw_count, seed=1, progressbar=False)


def compute_log_likelihoods(scores, slope, steps, theta):
    """Partial credit log-likelihoods as persons × abilities. `steps` has an array for each item."""
    total = np.zeros((len(scores), len(theta)))
    for item_scores, item_slope, item_steps in zip(np.transpose(scores), slope, steps, strict=True):
        step_logits = item_slope * (np.asarray(theta) - np.asarray(item_steps)[:, None])
        log_p = log_softmax(np.vstack([np.zeros(len(theta)), step_logits.cumsum(axis=0)]), axis=0)
        total[~np.isnan(item_scores)] += log_p[item_scores[~np.isnan(item_scores)].astype(int)]
    return total


def compute_numerical_gradient(function, x, step_size=1e-4):
    """Central differences, with a row for each coordinate."""
    return np.array([function(x + step) - function(x - step) for step in step_size * np.eye(len(x))]) / (
        2 * step_size
    )


def compute_log_joint(fit, log_shares=None):
    """The log joint density as persons × classes, from the tables of a MixtureRasch fit."""
    items, classes = fit.items(), birt.classes(fit)
    steps = items.filter(regex=r"^step\d$") if "step1" in items else items[["difficulty"]]
    steps = [row.dropna() for _, row in steps.iterrows()]
    likelihood = compute_log_likelihoods(
        fit.data.to_wide().to_numpy(), items["slope"], steps, classes["location"]
    )
    return likelihood + (np.log(classes["share"].to_numpy()) if log_shares is None else log_shares)


def compute_total_loglik(fit, log_shares=None):
    return logsumexp(compute_log_joint(fit, log_shares), axis=1).sum()
