"""The programs that give point estimates: PyPI's mirt, and R's packages through `estimators.R`."""

import os
from functools import partial
from pathlib import Path

from benchmarks.contests import format_answer, get_model_name
from benchmarks.harness import Row, run_r_script, time_repeated_calls
from benchmarks.workloads import create_workload

# Its default of 21 is too few to agree with the others.
_NODES, _LONG_TEST_NODES = 49, 301


def run_pypi_mirt(acceleration: str, job: str, name: str, seed: int, _chains: int) -> Row:
    import mirt

    scores = create_workload(name, seed).fillna(-1).to_numpy(int)
    node_count = _LONG_TEST_NODES if name == "wide" else _NODES
    estimate = partial(mirt.fit_mirt, scores, model=get_model_name(name), n_quadpts=node_count)
    if job == "ml":
        row, fit = time_repeated_calls(partial(estimate, accelerate=acceleration))
        slopes = (
            format_answer(fit.model.parameters["discrimination"]) if get_model_name(name) == "2PL" else ""
        )
        return row | {"loglik": fit.log_likelihood, "answer": slopes}
    fit = estimate(compute_standard_errors=False)
    if job == "values":
        row, values = time_repeated_calls(
            lambda: mirt.generate_plausible_values(fit, scores, 10, n_quadpts=_NODES, seed=1)
        )
        return row | {"answer": format_answer([values.mean(), values.std()])}
    score = partial(mirt.fscores, fit, scores, job.upper(), _NODES)
    runs = [time_repeated_calls(partial(score, n_jobs=n_jobs)) for n_jobs in {1, os.process_cpu_count()}]
    row, found = min(runs, key=lambda run: run[0]["seconds"])
    return row | {"answer": format_answer(found.theta)}


def run_r_package(package: str, job: str, name: str, seed: int, _chains: int) -> Row:
    script = Path(__file__).with_suffix(".R")
    row = run_r_script(
        script, create_workload(name, seed), package, job, get_model_name(name), os.process_cpu_count()
    )
    return row | {"answer": format_answer(row.get("answer", []))}
