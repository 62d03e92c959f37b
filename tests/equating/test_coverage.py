"""Repeated cluster samples with a known trend. Run with -s to see the table."""

from functools import cache
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import bayesirt as birt
from bayesirt.equating.estimators import Calibrator
from bayesirt.equating.occasions import Occasions
from tests.equating.simulation import CHANGES, compute_true_changes, simulate_frames, simulate_gpcm_trend

SAMPLE_COUNT, DISTRIBUTION_SAMPLE_COUNT = 300, 400
CUTS = [400, 500, 600]
SURVEY = birt.Survey(weight="weight", cluster="school", stratum="stratum")


def fit_trends(data, seed, equatings=("concurrent", "anchor", "difference"), **options):
    """Fit each equating method. Caching their shared separate calibrations halves the time."""
    calibrate, cached_calibrations = Calibrator.__call__, {}

    def get_cached_calibration(estimator, part, name, groups=None, anchors=None):
        key = part, anchors is None
        cached_calibrations[key] = cached_calibrations.get(key) or calibrate(
            estimator, part, name, groups, anchors
        )
        return cached_calibrations[key]

    with (
        patch.object(Occasions, "from_responses", cache(Occasions.from_responses)),
        patch.object(Calibrator, "__call__", get_cached_calibration),
    ):
        return {
            equating: birt.trend(
                data, "year", equating, method="ml", seed=seed, ci_prob=0.95, progressbar=False, **options
            )
            for equating in equatings
        }


def evaluate_sample(seed, drift):
    frame = pd.concat(
        simulate_frames(1000 + seed, n_schools=60, size=12, drift=drift), names=["year", "pupil"]
    )
    frame = frame.reset_index().assign(stratum=lambda table: 2 * table["year"] + table["school"] % 2)
    tables = {}
    for equating, result in fit_trends(birt.Responses.from_wide(frame, "q*", survey=SURVEY), seed).items():
        changes, error = result.changes, result.changes["change"] - CHANGES
        without_link = np.hypot(changes["se_sampling"], changes["se_calibration"])
        tables[equating] = changes[["se"]].assign(
            error=error,
            covers=(changes["change_lower"] < CHANGES) & (changes["change_upper"] > CHANGES),
            covers_if_fixed=error.abs() < 1.98 * without_link,
        )
    return pd.concat(tables, names=["equating"])


@pytest.mark.slow
@pytest.mark.parametrize("drift", [0.0, 0.3])
def test_intervals_cover_the_true_changes(drift):
    samples = pd.concat(evaluate_sample(seed, drift) for seed in range(SAMPLE_COUNT))
    grouped = samples.groupby(level=["equating", "earlier", "later"])
    table = grouped.mean().assign(sd=grouped["error"].std())
    print(table.round(3))
    assert table["covers"].between(0.92, 0.98).all()
    assert (table["error"].abs() < 3 * table["sd"] / np.sqrt(SAMPLE_COUNT)).all()


def evaluate_gpcm_sample(seed):
    data, expected = simulate_gpcm_trend(2000 + seed, drift=0.3), compute_true_changes(CUTS)
    options = {"family": "GPCM", "statistics": ["mean", "sd", "p10", "p50", "p90"], "cuts": CUTS}
    tables = {}
    for equating, result in fit_trends(data, seed, ("concurrent", "difference"), **options).items():
        changes, error = result.changes, result.changes["change"] - expected
        tables[equating] = changes[["se"]].assign(
            error=error,
            covers=(changes["change_lower"] < expected) & (changes["change_upper"] > expected),
            covers_if_fixed=error.abs() < 1.98 * np.hypot(changes["se_sampling"], changes["se_calibration"]),
        )
    return pd.concat(tables, names=["equating"])


@pytest.mark.slow
def test_intervals_cover_the_changes_in_percentiles_and_shares_under_drift():
    """The Monte Carlo error of each coverage is 1.1 points."""
    samples = pd.concat(map(evaluate_gpcm_sample, range(DISTRIBUTION_SAMPLE_COUNT)))
    grouped = samples.groupby(level=["equating", "statistic"], sort=False)
    table = grouped.mean().assign(sd=grouped["error"].std())
    print(table.round(4).to_string())
    assert table["covers"].between(0.92, 0.98).all()
