"""The statistics of `estimate`, beside R's survey package.  python -m benchmarks.survey_statistics FILE

FILE is a Parquet file of one PISA 2006 country, with SCHOOLID, the weights and the official plausible values.
R needs survey, mitools and jsonlite. Times are CPU seconds on one thread, with the design already declared.
"""

import sys
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import bayesirt as birt
from benchmarks.harness import Row, record_results, run_r_script


def compute_mean_deviation(values: np.ndarray, weights: np.ndarray) -> float:
    total = weights.sum()
    return weights @ np.abs(values - weights @ values / total) / total


CALLS = {
    "correlation": {"statistic": "correlation", "on": "PV*MATH"},
    "dimensions": {
        "statistic": "correlation",
        "values": {name: f"PV*{name}" for name in ("READ", "MATH", "SCIE")},
    },
    "variance_share": {"statistic": "variance_share", "cluster": "SCHOOLID"},
    "user_function": {"statistic": compute_mean_deviation},
    "statistic_list": {"statistic": ["mean", "sd", "p10", "p90"]},
    "paired_regression": {"statistic": "regression", "on": "PV*MATH"},
    "link_error": {"link_error": 4.5},
}


def compare_with_survey(path: Path) -> list[Row]:
    frame = pd.read_parquet(path).filter(regex=r"^(PV\d|W_FST|SCHOOLID)")
    r_results = run_r_script(Path(__file__).with_suffix(".R"), frame)
    data = birt.Responses.from_wide(frame.assign(item=frame.index % 2), "item", survey=birt.Survey.pisa())
    rows = []
    for name, options in CALLS.items():
        call = partial(birt.estimate, data, **{"values": "PV*READ"} | options)
        seconds = min(timeit.repeat(call, timer=time.process_time, repeat=5, number=1))
        result, r_result = call()[["estimate", "se"]].iloc[0], r_results[name]
        rows.append(
            {
                "statistic": name,
                **result,
                "max_difference": np.abs(result - r_result["result"]).max(),
                "seconds": seconds,
                "survey_seconds": r_result["seconds"],
                "ratio": r_result["seconds"] / seconds,
            }
        )
    return rows


if __name__ == "__main__":
    with threadpool_limits(1):
        record_results("survey_statistics", compare_with_survey(Path(sys.argv[1])))
