"""M2, S-X² and distractor analysis beside mirt and TAM, in CPU seconds.  python -m benchmarks.model_fit

Set OMP_NUM_THREADS=1. Each time is the least of three calls on a fitted model, and the fit is not timed.
"""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesirt as birt
from benchmarks.harness import Row, record_results, run_r_script

#: Persons and items.
SIZES = (6000, 14), (5000, 40)


def measure_cpu_time(function: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start_time = time.process_time()
        function()
        times.append(time.process_time() - start_time)
    return min(times)


def compare_programs(person_count: int, item_count: int) -> list[Row]:
    """Each item has four options, of which 1 is the key."""
    rng = np.random.default_rng(1)
    logit = rng.normal(size=(person_count, 1)) * rng.uniform(0.7, 1.6, item_count) + rng.normal(
        size=item_count
    )
    choices = np.where(rng.random(logit.shape) < expit(logit), 1, rng.integers(2, 5, logit.shape))
    frame = pd.DataFrame(choices).add_prefix("q")
    data = birt.Responses.from_wide(frame, key={"q*": 1})
    fit = birt.IRT(data, "2PL").fit("ml", seed=1, progressbar=False)
    calls: dict[str, Callable[[], object]] = {
        "m2": lambda: birt.assess_model_fit(fit),
        "s_x2": lambda: birt.item_fit(fit, draws=0),
        "distractors": lambda: birt.analyse_distractors(data),
        "alpha": data.describe,
    }
    peer_seconds = run_r_script(Path(__file__).with_suffix(".R"), frame)
    sizes = {"persons": person_count, "items": item_count}
    return [
        {"call": name, **sizes, "seconds": (seconds := measure_cpu_time(call))}
        | {"peer_seconds": peer_seconds[name], "ratio": peer_seconds[name] / seconds}
        for name, call in calls.items()
    ]


if __name__ == "__main__":
    record_results("model_fit", [row for size in SIZES for row in compare_programs(*size)])
