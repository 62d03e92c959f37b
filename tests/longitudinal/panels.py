"""Simulated panels, whose abilities follow linear growth."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesirt as birt

ITEM_IDS = [f"q{number}" for number in range(1, 9)]
SLOPES, INTERCEPTS = np.tile([1.0, 1.8, 1.4, 1.2], 2), np.linspace(1, -1.5, 8)
FIT_OPTIONS = {"seed": 1, "progressbar": False}
COLUMNS = {"person": "student", "occasion": "wave"}
#: For the years 0 to 3. Treatment adds 0.5 to the change.
GROWTH = {"change_mean": 0.9, "change_sd": 0.6, "correlation": -0.3, "residual_sd": 0.4, "treatment": 0.5}


@cache
def simulate_frame(person_count=600, years=(0, 1, 3), seed=1):
    """A row for each student and year, of which 15% are missing. The first year lacks q8, and the last q1."""
    # Unlike Generator, RandomState keeps its stream in every NumPy release.
    rng, frames = np.random.RandomState(seed), []
    initial, independent = rng.normal(size=(2, person_count))
    treated, r = np.arange(person_count) % 2, GROWTH["correlation"]
    change = GROWTH["change_mean"] + GROWTH["treatment"] * treated
    change = change + GROWTH["change_sd"] * (r * initial + np.sqrt(1 - r**2) * independent)
    persons = {"student": np.arange(person_count) + 100, "treated": treated}
    persons |= {"school": np.arange(person_count) // 20, "weight": rng.uniform(0.5, 2, person_count)}
    for year in years:
        ability = initial + change * year / 3 + GROWTH["residual_sd"] * rng.normal(size=person_count)
        scores = rng.random_sample((person_count, 8)) < expit(ability[:, None] * SLOPES + INTERCEPTS)
        frame = pd.DataFrame(scores * 1.0, columns=ITEM_IDS).assign(**persons, wave=year, ability=ability)
        frame = frame.drop(columns={years[0]: "q8", years[-1]: "q1"}.get(year, []))
        frames.append(frame[rng.random_sample(person_count) > 0.15])
    frame = pd.concat(frames)
    return frame.iloc[rng.permutation(len(frame))].reset_index(drop=True)


def build_model(frame=None, family="2PL", **options):
    data = birt.Responses.from_wide(simulate_frame() if frame is None else frame, ITEM_IDS)
    return birt.Longitudinal(data, family, **COLUMNS | options)


@cache
def fit_model(years=(0, 1, 3), **options):
    return build_model(simulate_frame(years=years), **options).fit("ml", **FIT_OPTIONS)
