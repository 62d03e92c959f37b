"""A GPCM trend and links to a table, against TAM and sirt, in CPU seconds.  python -m benchmarks.family_trend

It needs Rscript with TAM, sirt and jsonlite.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

import bayesirt as birt
from benchmarks.harness import record_results, run_r_script

PERSON_COUNT, ITEM_COUNT, LINK_COUNT = 4000, 30, 20
OPTIONS = {"seed": 1, "progressbar": False}


def simulate_surveys() -> pd.DataFrame:
    """Two occasions of 100 schools. Every fourth item has three scores, and the link items drift."""
    rng, parts = np.random.default_rng(1), []
    slopes, difficulties = rng.uniform(0.8, 1.8, 2 * ITEM_COUNT), rng.normal(0, 0.8, 2 * ITEM_COUNT)
    for k, (mean, sd) in enumerate([(0, 1), (-0.3, 1.15)]):
        school = rng.integers(100, size=PERSON_COUNT)
        theta, columns = mean + sd * rng.normal(rng.normal(0, 0.45, 100)[school], 0.9), {}
        for item in np.arange(ITEM_COUNT) + k * (ITEM_COUNT - LINK_COUNT):
            logit = slopes[item] * (theta - rng.normal(difficulties[item], 0.1))
            logits = [0 * logit, logit] if item % 4 else [0 * logit, logit + 0.5, 2 * logit]
            columns[f"i{item}"] = (rng.random(PERSON_COUNT) > softmax(logits, 0).cumsum(0)).sum(0)
        parts.append(pd.DataFrame(columns).assign(occasion=k + 1, school=school, weight=1.0 + school % 2))
    return pd.concat(parts, ignore_index=True)


def measure_cpu_time[T](function: Callable[[], T]) -> tuple[float, float, T]:
    """Return the seconds of the first and the second call, and the result."""
    times = [time.process_time()]
    for _ in range(2):
        result = function()
        times.append(time.process_time())
    return *np.diff(times), result


def compare_with_r() -> list[dict]:
    frame = simulate_surveys()
    survey = birt.Survey(weight="weight", cluster="school", stratum="occasion")
    data = birt.Responses.from_wide(frame, "i*", survey=survey)
    options = {"family": "GPCM", "statistics": ["mean", "p10", "p90"], "cuts": [400, 600], **OPTIONS}
    *seconds, result = measure_cpu_time(partial(birt.trend, data, "occasion", method="ml", **options))
    script = Path(__file__).with_suffix(".R")
    cases = [
        ("trend", seconds, result.changes.loc["p10", "change"].item(), run_r_script(script, frame, "trend"))
    ]

    # sirt links binary items only.
    old, new = result.separate_fits.values()
    is_binary_link = old.items().index.isin(new.items().index) & old.items()["step2"].isna()
    table = old.items().loc[is_binary_link, ["slope", "difficulty"]]
    parameters = pd.concat({1: table, 2: new.items().loc[table.index, table.columns]}, names=["study"])
    peer = run_r_script(script, parameters.reset_index(), "link")
    for method in ("mean", "haebara"):
        *seconds, link = measure_cpu_time(partial(birt.link, table, new, method, error="jackknife"))
        cases.append((f"link_{method}", seconds, link.shift, peer[method]))
    return [
        {
            "call": name,
            "first_call": seconds[0],
            "seconds": seconds[1],
            "r_seconds": peer["seconds"],
            "ratio": peer["seconds"] / seconds[1],
            "estimate": estimate,
            "r_estimate": peer["estimate"],
        }
        for name, seconds, estimate, peer in cases
    ]


if __name__ == "__main__":
    record_results("family_trend", compare_with_r())
