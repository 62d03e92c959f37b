"""A two-level 2PL: simulated data, and its pseudo-likelihood by nested quadrature."""

import numpy as np
from scipy.special import log_expit, logsumexp, softmax

from tests.support import logistic_frame

SCHOOLS = "ability ~ (1 | school)"
_ABILITIES, _EFFECTS = np.linspace(-7, 7, 57), np.linspace(-5, 5, 61)


def simulate_multilevel_frame(seed, school_count, size, item_count=6, slope_sd=0.0, **settings):
    """Return 2PL scores. The schools' intercepts and slopes on `x` have the correlation 0.5."""
    rng, school = np.random.default_rng(seed), np.arange(school_count).repeat(size)
    intercept, slope = rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], school_count)[school].T
    x = rng.normal(size=len(school))
    theta = rng.normal(0.6 * intercept + slope_sd * slope * x)
    frame = logistic_frame(seed + 1, len(school), item_count, theta=theta, **settings)
    return frame.assign(school=school, x=x, sex=np.arange(len(school)) % 2)


def build_school_loglik(frame, within_weights=1.0):
    """Return each school's log-likelihood as a function of the slopes, the intercepts and the school SD."""
    patterns, pattern_index = np.unique(
        2 * frame.filter(like="q").to_numpy() - 1, axis=0, return_inverse=True
    )
    school_count = frame["school"].nunique()

    def compute_loglik(point):
        slope, intercept = point[:-1].reshape(2, -1)
        by_node = np.exp(log_expit(patterns[:, None] * (_ABILITIES[:, None] * slope + intercept)).sum(axis=2))
        by_effect = np.log(
            by_node @ softmax(-((_ABILITIES[:, None] - point[-1] * _EFFECTS) ** 2) / 2, axis=0)
        )
        by_person = by_effect[pattern_index] * np.reshape(within_weights, (-1, 1))
        by_school = by_person.reshape(school_count, -1, len(_EFFECTS)).sum(axis=1)
        return logsumexp(by_school + np.log(softmax(-(_EFFECTS**2) / 2)), axis=1)

    return compute_loglik


def differentiate_function(function):
    """Return the Jacobian of `function`, with a first axis for the coordinates."""
    return lambda x: np.array([function(x + h) - function(x - h) for h in 1e-3 * np.eye(len(x))]) / 2e-3


def get_errors(fit):
    return {name: errors.to_numpy() for name, errors in fit.idata["standard_error"].items()}


def get_estimates_and_errors(fit):
    """In the order of `build_school_loglik`."""
    names = "slope", "intercept", "sd_school_ability"
    return [np.concatenate([values[name] for name in names]) for values in (fit.point, get_errors(fit))]
