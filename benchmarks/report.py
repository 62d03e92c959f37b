"""The CPU time and file size of `write_report` for 300 items: python -m benchmarks.report [persons]."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.special import expit

import bayesirt as birt
from benchmarks.workloads import draw_booklet_mask, draw_responses

ITEM_COUNT = 300


def fit_booklet_sample(person_count: int) -> birt.Fit:
    """Fit the 2PL to a design in which each person takes two of 15 blocks of items."""
    rng, size = np.random.default_rng(1), (person_count, ITEM_COUNT)
    logit = rng.lognormal(0.1, 0.2, ITEM_COUNT) * rng.normal(size=(person_count, 1))
    probability = expit(logit + rng.normal(size=ITEM_COUNT))
    frame = draw_responses(rng, probability, draw_booklet_mask(rng, size, 15, 2))
    return birt.IRT(birt.Responses.from_wide(frame)).fit("ml", seed=1, progressbar=False)


if __name__ == "__main__":
    fit = fit_booklet_sample(int(sys.argv[1]) if sys.argv[1:] else 6000)
    with TemporaryDirectory() as directory:
        start_time, path = time.process_time(), Path(directory, "report.html")
        birt.write_report(fit, path, progressbar=False)
        print(f"{fit.data}: {time.process_time() - start_time:.1f} CPU s, {path.stat().st_size / 1e6:.2f} MB")
