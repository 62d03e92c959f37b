"""Sum-score tables and score equating beside mirt, in CPU seconds.  python -m benchmarks.sum_scores

It needs Rscript with mirt and jsonlite. mirt has no equating or decision accuracy, so sum_scores.R builds
them from its functions, for one set of parameters. Their errors need that once for each draw.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesirt as birt
from bayesirt.parallel import limit_blas_threads
from bayesirt.scoring.sum_scores import DRAW_COUNT
from benchmarks.harness import Row, record_results, run_r_script
from benchmarks.workloads import draw_responses

PERSON_COUNT, ITEM_COUNT, CUT = 5000, 60, 30


def measure_cpu_time(function: Callable[[], Any]) -> tuple[float, Any]:
    start_time = time.process_time()
    result = function()
    return time.process_time() - start_time, result


def compare_with_mirt() -> list[Row]:
    rng = np.random.default_rng(1)
    logit = np.outer(rng.normal(size=PERSON_COUNT), rng.lognormal(0.1, 0.2, ITEM_COUNT))
    frame: pd.DataFrame = draw_responses(rng, expit(logit + rng.normal(size=ITEM_COUNT)))
    fit = birt.IRT(birt.Responses.from_wide(frame, "i*")).fit("ml", seed=1, progressbar=False)
    forms = fit.data.item_ids[::2], fit.data.item_ids[1::2]
    calls = {
        "score_table": lambda: birt.score_table(fit, method="eap")["ability"],
        "true": lambda: birt.equate_scores(fit, *forms)["equated"],
        "observed": lambda: birt.equate_scores(fit, *forms, "observed")["equated"],
        "consistency": lambda: birt.assess_cut_scores(fit, CUT)["consistency"],
    }
    mirt, rows = run_r_script(Path(__file__).with_suffix(".R"), frame, CUT), []
    for name, call in calls.items():
        with limit_blas_threads():
            (first_call, result), seconds = measure_cpu_time(call), measure_cpu_time(call)[0]
        set_count = 1 if name == "score_table" else DRAW_COUNT + 1
        rows.append(
            {
                "statistic": name,
                "parameter_sets": set_count,
                "first_call": first_call,
                "seconds": seconds,
                "mirt_seconds_per_set": mirt[name]["seconds"],
                "ratio": set_count * mirt[name]["seconds"] / seconds,
                "max_difference": np.abs(result.to_numpy() - mirt[name]["values"]).max(),
            }
        )
    return rows


if __name__ == "__main__":
    record_results("sum_scores", compare_with_mirt())
