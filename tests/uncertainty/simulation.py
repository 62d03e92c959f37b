"""Simulated assessments with known parameters."""

import numpy as np

import bayesirt as birt
from tests.support import create_responses, simulate_logistic_frame

MEANS = np.array([-0.6, -0.3, -0.1, 0.1, 0.3, 0.6])
SDS = np.array([1.0, 0.85, 1.1, 0.9, 1.0, 0.9])
_SELECTION_BIAS = np.array([0.3, -0.3, 0.2, -0.2, 0.3, 0])
CENTRED_SD = np.sqrt(np.mean(SDS**2 + MEANS**2))
TRUE_STATISTICS = {
    "mean": 500 + 100 * MEANS / CENTRED_SD,
    "sd": 100 * SDS / CENTRED_SD,
    "p10": 500 + 100 * (MEANS - 1.281552 * SDS) / CENTRED_SD,
}


def simulate_assessment(seed, size, n_items=24, guessing=0.0, schools=None):
    """Simulate six countries of `size` pupils. Any `schools` are sampled by ability and weighted."""
    rng, item_rng = np.random.default_rng(seed), np.random.default_rng(0)
    country = np.repeat(np.arange(6), size)
    z = rng.normal(size=len(country))
    if schools:
        school = np.arange(len(country)) * schools // size
        # Sampling from N(0, 1) in proportion to exp(selection_bias·effect) gives N(selection_bias, 1).
        selection_bias = np.repeat(_SELECTION_BIAS, schools)
        effect = rng.normal(selection_bias)[school]
        z = 0.8 * z + 0.6 * effect
    slope = item_rng.uniform(0.8, 2.2, n_items)
    intercept = slope * item_rng.permutation(np.linspace(-1.5, 1.5, n_items))
    theta = MEANS[country] + SDS[country] * z
    frame = simulate_logistic_frame(rng, len(theta), n_items, slope, intercept, guessing, theta)
    frame.attrs = {}
    frame["country"] = np.array(list("ABCDEF"))[country]
    if not schools:
        return create_responses(frame)
    frame = frame.assign(school=school, weight=np.exp(-selection_bias[school] * effect) * (1 + country))
    return create_responses(frame, survey=birt.Survey(weight="weight", cluster="school", stratum="country"))


def run_study(data, families=("1PL", "2PL"), method="ml", **options):
    return birt.scaling_study(
        data, "country", families, method, **{"seed": 1, "progressbar": False} | options
    )
