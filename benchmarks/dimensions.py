"""Several abilities: the bfi questionnaire beside mirt and TAM, and the cost of many dimensions.

"peers" needs Rscript on the path. Peers use one core, and compute no standard errors.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesirt as birt
from bayesirt.estimation import find_optimum
from benchmarks.formulas import summarise_chains
from benchmarks.harness import Row, record_results, run_isolated, run_r_script, time_call

SCRIPT = Path(__file__).with_suffix(".R")


def fit_questionnaire(data: birt.Responses, method: str) -> birt.Fit:
    dimensions = {name: f"{name}?" for name in "ACENO"}
    return birt.Multidimensional(data, dimensions, family="GRM").fit(method, seed=1, progressbar=False)


def time_questionnaire(method: str) -> Row:
    """Time the first and the second fit in a process."""
    job = partial(fit_questionnaire, birt.datasets.load("bfi"), method)
    first_seconds, start = time_call(job)[0], time.process_time()
    seconds, fit = time_call(job)
    row = {"method": method, "first_seconds": first_seconds, "seconds": seconds}
    row |= {"cpu_seconds": time.process_time() - start}
    row["correlation"] = birt.dimension_correlations(fit).loc[:, "correlation"].iloc[1]
    return row | (summarise_chains(fit) if method == "nuts" else {})


def time_gradient(dimension_count: int) -> Row:
    """Fit 3,000 persons on eight items for each dimension, with correlations of 0.5."""
    rng, item_count = np.random.default_rng(1), 8 * dimension_count
    abilities = rng.multivariate_normal(np.zeros(dimension_count), (1 + np.eye(dimension_count)) / 2, 3000)
    logit = rng.lognormal(0.3, 0.3, item_count) * abilities.repeat(8, axis=1) + rng.normal(size=item_count)
    data = birt.Responses.from_wide(pd.DataFrame(rng.random(logit.shape) < expit(logit), dtype=int))
    model = birt.Multidimensional(data, dict(enumerate(np.split(data.item_ids.to_numpy(), dimension_count))))
    seconds, result = time_call(partial(find_optimum, model, "ml"))
    durations = [time_call(partial(result.density, result.mode.point))[0] for _ in range(30)]
    return {
        "dimensions": dimension_count,
        "first_fit_seconds": seconds,
        "gradient_milliseconds": 1000 * min(durations),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.dimensions", description=__doc__)
    parser.add_argument("job", choices=["questionnaire", "peers", "size"])
    job = parser.parse_args().job
    if job == "questionnaire":
        rows = [run_isolated(time_questionnaire, method) for method in ("ml", "nuts")]
    elif job == "size":
        rows = [run_isolated(time_gradient, count) for count in (5, 20)]
    else:
        data = birt.datasets.load("bfi")
        scores = data.to_wide()[data.item_ids]
        rows = [{"peer": name} | run_r_script(SCRIPT, scores, name) for name in ("mhrm", "tam")]
    record_results(f"dimensions_{job}", rows)


if __name__ == "__main__":
    main()
