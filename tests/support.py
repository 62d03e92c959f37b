"""Reference values, and data simulated without the package's own curves."""

import json
import runpy
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import bayesirt as birt

REFERENCE = Path(__file__).with_name("reference")
load_dataset = cache(birt.datasets.load)


def mark_slow(values, quick=()):
    """Return `values` for `parametrize`, each marked as slow unless it is in `quick`."""
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


def load_reference(name):
    return json.loads((REFERENCE / f"{name}.json").read_text(encoding="utf-8"))


def load_reference_items(name):
    return pd.DataFrame(load_reference(name)["items"]).T


def simulate_logistic_frame(
    seed, n_persons=600, n_items=8, slope=None, intercept=None, guessing=0.0, theta=None
):
    """Scores from a 3PL, with the true values in `attrs`."""
    rng = np.random.default_rng(seed)
    slope = rng.uniform(0.8, 1.8, n_items) if slope is None else np.broadcast_to(slope, n_items)
    intercept = np.linspace(1.2, -1.2, n_items) if intercept is None else intercept
    theta = rng.normal(size=n_persons) if theta is None else theta
    p = guessing + (1 - guessing) * expit(np.outer(theta, slope) + intercept)
    frame = pd.DataFrame((rng.random(p.shape) < p) * 1.0, columns=[f"q{k + 1}" for k in range(n_items)])
    frame.attrs = {"slope": slope.tolist(), "intercept": list(intercept), "theta": theta.tolist()}
    return frame


def create_responses(frame, **options):
    return birt.Responses.from_wide(frame, "q*", **options)


def simulate_logistic_data(seed, *sizes, **settings):
    return create_responses(simulate_logistic_frame(seed, *sizes, **settings))


@cache
def get_cached_fit(name, family="2PL", method="ml", groups=None):
    """A fit of a bundled data set, shared between tests."""
    return birt.IRT(load_dataset(name), family, groups=groups).fit(method, seed=1, progressbar=False)


def run_example(name, *arguments):
    """Run a script of examples/, and return its variables."""
    with patch.object(sys, "argv", [name, *map(str, arguments)]):
        return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
