"""Pupils in schools, simulated independently of the package's item response functions."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit, log_expit, logsumexp

import bayesirt as birt
from tests.support import create_responses, load_dataset

FIT_OPTIONS = {"seed": 1, "progressbar": False}
PREDICTORS = {"predictors": ["female", "hisei"], "item_predictors": "in_testlet"}
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(61)
LOG_WEIGHTS = np.log(WEIGHTS / WEIGHTS.sum())


def compute_pupil_loglik(scores, mean, sd, intercept):
    """Compute each pupil's marginal log-likelihood by Gauss-Hermite quadrature."""
    eta = (mean[:, None] + sd * NODES)[:, :, None] + intercept
    return logsumexp(np.nansum(log_expit((2 * scores[:, None] - 1) * eta), axis=2) + LOG_WEIGHTS, axis=1)


def simulate_school_frame(
    seed, n_schools=30, size=12, n_items=12, pupil=0.9, school=0.6, item=1.0, administration_rate=1.0
):
    rng = np.random.default_rng(seed)
    school_codes = np.arange(n_schools).repeat(size)
    theta = rng.normal(rng.normal(0, school, n_schools)[school_codes], pupil)
    probability = expit(theta[:, None] + rng.normal(0.3, item, n_items))
    scores = np.where(
        rng.random(probability.shape) < administration_rate,
        rng.random(probability.shape) < probability,
        np.nan,
    )
    frame = pd.DataFrame(scores, columns=[f"q{k + 1}" for k in range(n_items)])
    return frame.assign(school=school_codes, theta=theta)


def simulate_school_data(seed, *sizes, **settings):
    return create_responses(simulate_school_frame(seed, *sizes, **settings))


def simulate_countries_frame(seed, schools=(0.2, 0.5, 0.8, 1.1)):
    """Simulate countries A, B, ... with the school SDs in `schools`. All use the same school labels."""
    frames = [
        simulate_school_frame([seed, k], 20, 10, school=sd).assign(country="ABCDEF"[k])
        for k, sd in enumerate(schools)
    ]
    return pd.concat(frames, ignore_index=True)


@cache
def fit_austria(method="ml", predictors=False):
    model = birt.Crossed(load_dataset("pisa_math"), "school", **(PREDICTORS if predictors else {}))
    return model.fit(method, **FIT_OPTIONS)
